"""Per-image outcomes as column arrays, from which every metric is computed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from pinprick.labels import ABSTAIN
from pinprick.runs.run import Run
from pinprick.runs.schema import Header, Record
from pinprick.stats.intervals import Rate
from pinprick.threat import Goal

type Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Outcomes:
    status: NDArray[np.str_]
    has_prediction: Mask
    """The model returned a prediction for the clean image."""
    abstained: Mask
    clean_correct: Mask
    wrong_label_seen: Mask
    untargeted_unfinished: Mask
    """The image survived its own attacks, and an untargeted attempt is unfinished."""
    inherited: Mask
    """The example came from another cell of a sweep, at no query."""
    queries: NDArray[np.int64]
    """Summed over the attacks."""
    success_queries: NDArray[np.float64]
    """The fewest queries with which any one attack succeeded; infinite if none did."""
    distance: NDArray[np.float64]
    attack_budget: int
    attack_count: int
    has_labels: bool
    is_white_box: bool
    goal: Goal
    search_kind: Literal["untargeted", "targeted", "minimising"]
    """Is "untargeted" only if no image remained correct without the untargeted attack at eps."""

    @property
    def budget(self) -> int:
        """The maximum query count of one image, summed over the attacks."""
        return self.attack_budget * self.attack_count

    @property
    def robust_metric_name(self) -> str:
        """What `compute_robust_accuracy` measures."""
        noun = "accuracy" if self.has_labels else "prediction stability"
        if self.goal.top_k > 1:
            noun = f"{self.goal.name} {noun}"
        elif self.goal.function_name:
            noun += " by the custom criterion"
        if self.search_kind != "untargeted":
            return f"{noun} under the {self.search_kind} attack"
        return "robust " * self.has_labels + noun

    @property
    def success(self) -> Mask:
        return self.status == "fooled"

    @property
    def attacked(self) -> Mask:
        return self.success | (self.status == "not_found")

    @property
    def has_query_cost(self) -> Mask:
        """Attacked in this run by queries. A gradient attack's queries only confirm examples."""
        return self.attacked & ~self.inherited & (not self.is_white_box)

    @property
    def unfinished(self) -> Mask:
        return (
            (self.status == "not_attacked") | (self.status == "error") | self.untargeted_unfinished
        )

    @property
    def pending(self) -> Mask:
        """Unfinished, and the clean image is not known to be misclassified."""
        return self.unfinished & (self.clean_correct | ~self.has_prediction)

    @property
    def remained_correct(self) -> Mask:
        """Attacked, and no query inside the ball was misclassified."""
        return (self.status == "not_found") & ~self.wrong_label_seen & ~self.unfinished

    @property
    def cost(self) -> NDArray[np.int64]:
        """`queries` for a success and `budget` for a failure. Valid where `has_query_cost`."""
        return np.where(self.success, self.queries, self.budget)

    def compute_clean_accuracy(self) -> Rate:
        pending_count = _count_true(~self.has_prediction)
        return Rate(_count_true(self.clean_correct), len(self.status), pending_count)

    def compute_abstention_rate(self) -> Rate:
        pending_count = _count_true(~self.has_prediction)
        return Rate(_count_true(self.abstained), len(self.status), pending_count)

    def compute_robust_accuracy(self) -> Rate:
        pending_count = _count_true(self.pending & ~self.wrong_label_seen)
        return Rate(_count_true(self.remained_correct), len(self.status), pending_count)

    def compute_success_rate(self, max_queries: float = math.inf) -> Rate:
        """The fraction of correctly classified images that one attack fooled in `max_queries`."""
        return Rate(
            count=_count_true(self.success & (self.success_queries <= max_queries)),
            of=_count_true(self.clean_correct),
            pending_count=_count_true(self.unfinished & self.clean_correct & ~self.attacked),
            unclassified_count=_count_true(~self.has_prediction),
        )


def collect_outcomes(run: Run) -> Outcomes:
    """The per-image worst case for the model over all attacks of `run`."""
    return _tabulate_records(run.records, run.header, len(run.header.attacks))


def collect_outcomes_by_attack(run: Run) -> dict[str, Outcomes]:
    return {
        attack.name: _tabulate_records(
            [restrict_to_attack(record, attack.name) for record in run.records], run.header, 1
        )
        for attack in run.header.attacks
    }


def restrict_to_attack(record: Record, attack_name: str) -> Record:
    """`record` as it would be in an ungated run with `attack_name` as its only attack."""
    attempts = [attempt for attempt in record.attempts if attempt.attack == attack_name]
    if len(attempts) == len(record.attempts) <= 1:
        return replace(record, untargeted_attempts=[])
    status = attempts[0].status if attempts else "not_attacked"
    return replace(record, attempts=attempts, untargeted_attempts=[], status=status)


def _tabulate_records(records: Sequence[Record], header: Header, attack_count: int) -> Outcomes:
    threat, closest_attempts = header.threat, [record.closest for record in records]
    # Targeted and minimising searches miss examples that the untargeted attack at eps finds.
    is_weaker_search = (threat.targeted or threat.minimize) and (
        threat.eps is None
        or any(_may_remain_correct(r) and not r.untargeted_attempts for r in records)
    )
    search_kind: Literal["targeted", "minimising"] = "targeted" if threat.targeted else "minimising"
    return Outcomes(
        status=np.array([record.status for record in records], dtype="U16"),
        has_prediction=np.array([record.prediction is not None for record in records], dtype=bool),
        abstained=np.array([record.prediction == ABSTAIN for record in records], dtype=bool),
        clean_correct=np.array([record.clean_correct for record in records], dtype=bool),
        wrong_label_seen=np.array([record.wrong_label_seen for record in records], dtype=bool),
        untargeted_unfinished=np.array(list(map(has_unfinished_untargeted_attempt, records)), bool),
        inherited=np.array([bool(find_note(r, "inherited")) for r in records], dtype=bool),
        success_queries=np.array(
            [
                min((a.queries for a in record.attempts if a.status == "fooled"), default=math.inf)
                for record in records
            ],
            dtype=np.float64,
        ),
        queries=np.array([record.queries for record in records], dtype=np.int64),
        distance=np.array(
            [attempt.distance if attempt else math.inf for attempt in closest_attempts],
            dtype=np.float64,
        ),
        attack_budget=header.budget,
        attack_count=attack_count,
        has_labels=header.has_labels,
        is_white_box=threat.access == "gradients",
        goal=threat.goal,
        search_kind=search_kind if is_weaker_search else "untargeted",
    )


def find_note(record: Record, key: str) -> Any:
    """The first true value of `notes[key]` among the attempts of `record`, or None."""
    attempts = (*record.attempts, *record.untargeted_attempts)
    return next(filter(None, (attempt.notes.get(key) for attempt in attempts)), None)


def has_unfinished_untargeted_attempt(record: Record) -> bool:
    is_survivor = record.status == "not_found" and not record.wrong_label_seen
    return is_survivor and any(a.status != "not_found" for a in record.untargeted_attempts)


def _may_remain_correct(record: Record) -> bool:
    return record.status not in ("fooled", "wrong_when_clean") and not record.wrong_label_seen


def _count_true(mask: Mask) -> int:
    return int(np.count_nonzero(mask))
