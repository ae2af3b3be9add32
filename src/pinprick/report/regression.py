"""The regression gate: whether a candidate run is significantly less robust than its baseline."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from pinprick.report.baseline import BaselineComparison
from pinprick.report.formatting import format_count
from pinprick.report.junit import Verdict, VerdictStatus
from pinprick.report.warnings import collect_model_warnings
from pinprick.stats.paired import estimate_required_pair_count

type RegressionOutcome = Literal[
    "passed",
    "incomplete",
    "not_comparable",
    "weaker_attack",
    "single_class",
    "regression",
    "inconclusive",
]

MAX_UNDETECTED_DROP = 0.1
"""A sample is too small if its 95% interval includes a drop of this size."""
_STATUSES: dict[RegressionOutcome, VerdictStatus] = {
    "passed": "passed",
    "regression": "failure",
    "single_class": "failure",
}


@dataclass(frozen=True)
class RegressionGate:
    pair: BaselineComparison

    @cached_property
    def outcome(self) -> RegressionOutcome:
        """Either "passed", or the first other outcome that applies."""
        baseline, candidate, test = self.pair.baseline, self.pair.candidate, self.pair.paired.test
        if not (baseline.summary.complete and candidate.summary.complete):
            return "incomplete"
        if test is None or self.pair.task_differences:
            return "not_comparable"
        outcomes: dict[RegressionOutcome, bool] = {
            "weaker_attack": any(self._describe_weaker_attack()),
            "single_class": candidate.summary.is_single_class,
            "regression": test.is_significant and test.difference < 0,
            "inconclusive": not test.is_conclusive(MAX_UNDETECTED_DROP),
        }
        return next((outcome for outcome, applies in outcomes.items() if applies), "passed")

    @property
    def verdict(self) -> Verdict:
        return Verdict("regression gate", _STATUSES.get(self.outcome, "error"), self.message)

    @property
    def passed(self) -> bool:
        return self.outcome == "passed"

    @property
    def required_image_count(self) -> int | None:
        test = self.pair.paired.test
        if test is None or self.outcome != "inconclusive":
            return None
        return estimate_required_pair_count(test, MAX_UNDETECTED_DROP)

    @property
    def message(self) -> str:
        pair, test = self.pair, self.pair.paired.test
        old, new = pair.baseline.name, pair.candidate.name
        if self.outcome == "incomplete":
            name = new if pair.baseline.summary.complete else old
            return f"Gate failed: an incomplete run never passes. Resume {name}."
        if test is None or self.outcome == "not_comparable":
            reasons = " ".join(pair.task_differences) or "They share no image."
            return (
                f"Gate failed: the runs are not comparable. {reasons} Repeat {new} with the data, "
                f"threat model and --sample-seed of {old}."
            )
        if self.outcome == "weaker_attack":
            reasons = "; ".join(self._describe_weaker_attack())
            return (
                f"Gate failed: a weaker attack can hide a regression. Unlike {old}, {new} "
                f"{reasons}. Repeat one run with the attack settings of the other."
            )
        if self.outcome == "single_class":
            return (
                f"Gate failed: the model of {new} returned only one class, so it may be constant."
            )
        counts = (
            f"{test.first_only_count:,} regressed and {test.second_only_count:,} improved, of "
            f"{format_count(test.pair_count, 'shared image')}"
        )
        if self.outcome == "regression":
            return (
                f"Gate failed: {new} is significantly less robust than {old}: {counts}."
                + f" The attack in {new} is also stronger." * bool(pair.confounders)
            )
        max_drop = f"{-100 * test.interval[0]:.1f} percentage points"
        if self.outcome == "inconclusive":
            return (
                f"Gate inconclusive: the sample is too small to tell whether {new} is less robust "
                f"than {old}: {counts}, which allows a drop of up to {max_drop}. At these rates, "
                f"about {self.required_image_count:,} shared images would settle it."
            )
        return (
            f"Gate passed: {new} is not significantly less robust than {old}: {counts}."
            + f" Any drop is at most {max_drop}, at 95% confidence." * (test.interval[0] < 0)
        )

    @property
    def warnings(self) -> list[str]:
        """The candidate's own, such as output noise, which can make it seem more robust."""
        name, run, summary = self.pair.candidate
        return [f"{name}: {warning}" for warning in collect_model_warnings(run.header, summary)]

    def to_dict(self) -> dict[str, Any]:
        return {
            "passed": self.passed,
            "outcome": self.outcome,
            "images_needed": self.required_image_count,
            "message": self.message,
        }

    def _describe_weaker_attack(self) -> Iterator[str]:
        """Any attack setting that cannot be shown to be at least as strong counts as weaker."""
        baseline, candidate = self.pair.baseline, self.pair.candidate
        old, new = baseline.run.header, candidate.run.header
        if new.budget < old.budget:
            yield f"has a budget of {new.budget:,}, not {old.budget:,}"
        for attack in old.attacks:
            if attack.name not in [other.name for other in new.attacks]:
                yield f"lacks the attack {attack.name}"
            elif attack not in new.attacks:
                yield f"runs {attack.name} with other options, or another version of it"
        if new.surrogates != old.surrogates:
            yield "has other surrogates"
        if new.search_on not in (None, old.search_on):
            yield f"searches on a copy of the model ({new.search_on})"
        if len(new.donor_indices) < len(old.donor_indices):
            yield "has fewer donors"
        if old.known_examples and not new.known_examples:
            yield "has no known examples"
        if baseline.summary.inherited_count and not (
            candidate.summary.inherited_count
            or Path(candidate.run.directory or "").match("*-eps-*")
        ):
            yield "inherits no examples from other cells of a sweep"
        if candidate.summary.overall.outcomes.search_kind != "untargeted" and any(
            record.untargeted_attempts for record in baseline.run.records
        ):
            yield "lacks the untargeted attack that --fail-under adds"
