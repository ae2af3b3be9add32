"""The one definition of an adversarial output."""

import math
import reprlib
from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from pinprick.errors import ModelError
from pinprick.labels import ABSTAIN, Label, ModelOutput
from pinprick.threat.goal import Goal

_MIN_MARGIN, _MAX_MARGIN = 1e-9, 1e30
_MAX_EXPONENT = 60
_UNLISTED_WINNER_MARGIN = 20.0
"""Ranks a reply that lists no wrong class behind every reply that lists one."""


class Criterion(NamedTuple):
    """The attacker's goal for one image: by default any class but `label`, or else `target`."""

    label: Label
    target: Label | None = None
    goal: Goal = Goal()

    @property
    def is_specific(self) -> bool:
        """Whether an output can meet `untargeted` without meeting this criterion."""
        return self.target is not None or self.goal.forces_abstention

    @property
    def untargeted(self) -> "Criterion":
        """What counts against robust accuracy without being a success."""
        goal = self.goal
        return Criterion(
            self.label,
            goal=replace(goal, forces_abstention=False) if goal.forces_abstention else goal,
        )

    def is_correct(self, output: ModelOutput) -> bool:
        """Whether a clean image with this output is attacked, and so can count as robust."""
        if output.label == ABSTAIN or self.label in self.goal.abstain_classes:
            return False
        return self._is_predicted(self.label, output) and not self.is_adversarial(output)

    def is_adversarial(self, output: ModelOutput) -> bool:
        if output.label == ABSTAIN or self.goal.forces_abstention:
            return output.label == ABSTAIN and self.goal.forces_abstention
        if self.goal.function_name:
            verdict = self._call_function(output)
            return verdict if isinstance(verdict, bool) else verdict < 0
        if self.target is None:
            return not self._is_predicted(self.label, output)
        return self._is_predicted(self.target, output)

    def compute_margin(self, output: ModelOutput) -> float:
        """The distance to the goal in logits, negative once it is met. Needs `output.scores`."""
        scores: Any = output.scores
        if not len(scores):
            # An abstention without scores lies between the correct and the adversarial outputs.
            return -1.0 if self.goal.forces_abstention else _MIN_MARGIN
        if self.goal.is_argmax:
            return _clip_margin(self._compute_rank_margin(scores))
        if self.goal.forces_abstention:
            margin = self._compute_abstention_margin(scores)
        elif self.goal.function_name:
            margin = self._compute_function_margin(output)
        else:
            margin = self._compute_decision_margin(scores)
        # At ties, and for classes that a reply omits, the decision overrules the arithmetic.
        sign = -1 if self.is_adversarial(output) else 1
        return _clip_margin(margin if sign * margin > 0 else sign * _MIN_MARGIN)

    def compute_exit_margin(self, output: ModelOutput) -> float:
        """The distance to any output but `label`: a wrong class or an abstention."""
        if not len(output.scores):  # type: ignore[arg-type]
            return -1.0
        sign = 1 if output.label == self.label else -1
        return sign * _clip_margin(abs(self._compute_confident_lead(output.scores)))

    def _is_predicted(self, label: Label, output: ModelOutput) -> bool:
        if self.goal.top_k == 1:
            return output.label == label
        return label in list_top_classes(output.scores, self.goal.top_k)

    def _compute_rank_margin(self, scores: Any) -> float:
        label = self.label if self.target is None else self.target
        lead = _compute_lead(scores, label, self.goal.top_k)
        if self.goal.threshold is not None:
            lead += compute_logit_threshold(self.goal) * (1 if label == 0 else -1)
        return lead if self.target is None else -lead

    def _compute_decision_margin(self, scores: Any) -> float:
        """The largest deficit among the conditions of success, so it falls through abstentions."""
        goal, margin = self.goal, self._compute_rank_margin(scores)
        if not goal.declares_abstention:
            return margin
        rivals = _list_scored(scores, goal.abstain_classes)
        if self.target is None and goal.threshold is None:
            rivals.append(self.label)
        is_fixed = self.target is not None and goal.top_k == 1
        winner = self.target if is_fixed else _find_top_class(scores, rivals)
        if winner is None:
            return margin + _UNLISTED_WINNER_MARGIN
        deficits = [float(scores[rival]) - float(scores[winner]) for rival in rivals]
        return max(margin, -self._compute_confidence_lead(scores[winner]), *deficits)

    def _compute_abstention_margin(self, scores: Any) -> float:
        if classes := _list_scored(scores, self.goal.abstain_classes):
            margin = min(-_compute_lead(scores, label) for label in classes)
            top_score = scores[_find_top_class(scores, ())]
            return min(margin, self._compute_confidence_lead(top_score))
        lead = self._compute_confident_lead(scores)
        # Beyond a band of abstentions lies a wrong class, from which the band is behind.
        if self.goal.min_confidence is None:
            return abs(lead)
        return self._compute_confidence_lead(scores[_find_top_class(scores, ())])

    def _compute_confident_lead(self, scores: Any) -> float:
        return min(
            self._compute_rank_margin(scores), self._compute_confidence_lead(scores[self.label])
        )

    def _compute_confidence_lead(self, log_probability: float) -> float:
        """The log-odds of a class minus those of `min_confidence`; infinite without one."""
        if self.goal.min_confidence is None:
            return math.inf
        log_probability = min(float(log_probability), -1e-300)
        log_odds = log_probability - math.log(-math.expm1(log_probability))
        return log_odds - compute_log_odds(self.goal.min_confidence)

    def _compute_function_margin(self, output: ModelOutput) -> float:
        verdict = False if output.label == ABSTAIN else self._call_function(output)
        if not isinstance(verdict, bool):
            return verdict
        # A boolean gives no direction, so the search lowers the true class. Softplus keeps the
        # order of the margins, and keeps them positive until the function is satisfied.
        margin = self._compute_decision_margin(output.scores)
        return margin if verdict else float(np.logaddexp(0, margin / 4) * 4)

    def _call_function(self, output: ModelOutput) -> bool | float:
        function, name = self.goal.function, self.goal.function_name
        try:
            verdict = function(output, self.label)
            verdict = verdict.item() if hasattr(verdict, "item") else verdict
        except Exception as error:
            hint = " With access='label', output.scores is None." * (output.scores is None)
            raise ModelError(
                f"criterion={name!r}, called as function(output, label), raised "
                f"{type(error).__name__}: {error}.{hint}"
            ) from error
        if not isinstance(verdict, bool | float) or math.isnan(verdict):
            raise ModelError(
                f"criterion={name!r} returned {reprlib.repr(verdict)}. Return a bool that is True "
                "for an adversarial output, or a float margin that is negative for one."
            )
        return verdict


def compute_log_odds(probability: float) -> float:
    return math.log(probability / (1 - probability))


def compute_logit_threshold(goal: Goal) -> float:
    """The lead over class 0 that class 1 needs, in logits."""
    threshold = goal.threshold or 0.0
    return compute_log_odds(threshold) if goal.is_probability_threshold else threshold


def list_top_classes(scores: Any, count: int) -> list[Label]:
    """Of equal scores the earlier comes first, as in `argmax`."""
    if isinstance(scores, dict):
        return sorted(scores, key=scores.__getitem__, reverse=True)[:count]
    return np.argsort(-scores, kind="stable")[:count].tolist()


def _find_top_class(scores: Any, excluded: Collection[Label]) -> Label | None:
    top_classes = list_top_classes(scores, len(excluded) + 1)
    return next((label for label in top_classes if label not in excluded), None)


def _list_scored(scores: Any, labels: Collection[Label]) -> list[Label]:
    scored = scores if isinstance(scores, dict) else range(len(scores))
    return [label for label in labels if label in scored]


def _clip_margin(margin: float) -> float:
    return max(-_MAX_MARGIN, min(_MAX_MARGIN, margin))


def _compute_lead(scores: Any, label: Any, rank: int = 1) -> float:
    """The score of `label` minus the `rank`-th highest other score."""
    if isinstance(scores, dict):
        others = sorted(score for name, score in scores.items() if name != label)
        if len(others) < rank:
            # If a reply lists too few other classes, this one's probability is the only signal.
            return math.exp(min(scores[label], _MAX_EXPONENT))
        return scores[label] - others[-rank]
    if len(scores) <= label:
        raise ModelError(f"The model returned {len(scores)} scores, too few for class {label}.")
    masked = scores.copy()
    masked[label] = -np.inf
    other = masked[masked.argmax()] if rank == 1 else np.partition(masked, -rank)[-rank]
    return float(scores[label]) - float(other)
