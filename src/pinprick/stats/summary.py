"""The aggregate metrics of a run, overall and per class, and the release gate on them."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pinprick.errors import InputError
from pinprick.labels import ABSTAIN, Label
from pinprick.runs.run import Run
from pinprick.stats.intervals import Z_SCORE, Median, Rate, estimate_median
from pinprick.stats.outcomes import (
    Outcomes,
    collect_outcomes,
    collect_outcomes_by_attack,
    find_note,
)

type GateOutcome = Literal[
    "passed",
    "incomplete",
    "single_class",
    "no_untargeted_attack",
    "below_threshold",
    "inconclusive",
]


@dataclass(frozen=True)
class AttackMetrics:
    """The metrics of one attack, or of all attacks combined.

    Query statistics cover the images in `outcomes.has_query_cost`. A mean over none is NaN.
    """

    outcomes: Outcomes
    success: Rate
    attacked_count: int
    mean_queries: float
    """Over successes only, as in the literature. With several attacks, each image's minimum."""
    mean_total_queries: float
    """Over successes, summed over the attacks, failed ones included."""
    median_queries: float
    mean_cost: float
    """Mean queries over attacked images, with a failure counted as the full budget."""
    late_success_count: int
    """Successes in the second half of the budget, which suggest that it is too small."""
    median_distance: Median | None
    """None unless `threat.minimize` is set, since other runs stop at eps."""


@dataclass(frozen=True)
class Summary:
    image_count: int
    status_counts: Counter[str]
    clean_accuracy: Rate | None
    """None without true labels."""
    robust_accuracy: Rate
    """Without true labels, this is prediction stability."""
    overall: AttackMetrics
    attacks: dict[str, AttackMetrics]
    off_target_count: int
    """Images that were misclassified inside the ball, but never as the target class."""
    donor_start_count: int
    """Images whose attack was initialized from a donor."""
    untargeted_success_count: int
    """Images that only the gate's untargeted attempts made misclassified."""
    misleading_score_count: int
    """Attacked images on which the search stopped using the scores."""
    masking_counts: Counter[str]
    """Images by the sign of gradient masking that was detected on them."""
    is_single_class: bool
    """Every recorded reply of the model has the same label."""

    @property
    def unfinished_count(self) -> int:
        return int(self.overall.outcomes.unfinished.sum())

    @property
    def inherited_count(self) -> int:
        return int(self.overall.outcomes.inherited.sum())

    @property
    def complete(self) -> bool:
        return self.unfinished_count == 0

    @property
    def robust_metric_name(self) -> str:
        return self.overall.outcomes.robust_metric_name


def summarize_run(run: Run) -> Summary:
    header = run.header
    outcomes = collect_outcomes(run)
    overall = _compute_attack_metrics(outcomes, header.threat.minimize)
    if len(header.attacks) == 1:
        attacks = {header.attacks[0].name: overall}
    else:
        attacks = {
            name: _compute_attack_metrics(attack_outcomes, header.threat.minimize)
            for name, attack_outcomes in collect_outcomes_by_attack(run).items()
        }
    all_attempts = [(*r.attempts, *r.untargeted_attempts) for r in run.records]
    returned_labels = {record.prediction for record in run.records}
    returned_labels |= {attempt.label for attempts in all_attempts for attempt in attempts}
    is_misclassified = outcomes.wrong_label_seen & ~outcomes.success
    # Under criterion="abstain", a success shows no second class.
    is_misclassified_once = (
        is_misclassified if header.threat.goal.forces_abstention else outcomes.wrong_label_seen
    ).any()
    is_off_target = np.array(
        [any(a.wrong_label_seen for a in r.attempts) for r in run.records], bool
    )
    return Summary(
        image_count=len(run.records),
        status_counts=Counter(record.status for record in run.records),
        clean_accuracy=outcomes.compute_clean_accuracy() if header.has_labels else None,
        robust_accuracy=outcomes.compute_robust_accuracy(),
        overall=overall,
        attacks=attacks,
        off_target_count=int((is_misclassified & is_off_target).sum()),
        untargeted_success_count=int((is_misclassified & ~is_off_target).sum()),
        misleading_score_count=sum(
            bool(find_note(run.records[row], "misleading_scores"))
            for row in np.flatnonzero(outcomes.attacked)
        ),
        masking_counts=Counter(
            str(sign) for record in run.records if (sign := find_note(record, "gradient_masking"))
        ),
        is_single_class=len(returned_labels - {None, ABSTAIN}) == 1 and not is_misclassified_once,
        donor_start_count=sum(
            any(attempt.notes.get("donor") for attempt in record.attempts) for record in run.records
        ),
    )


def _compute_attack_metrics(outcomes: Outcomes, minimize: bool) -> AttackMetrics:
    is_counted = outcomes.success & outcomes.has_query_cost
    query_counts, total_counts = outcomes.success_queries[is_counted], outcomes.queries[is_counted]
    distances = outcomes.distance[outcomes.attacked]
    return AttackMetrics(
        outcomes=outcomes,
        success=outcomes.compute_success_rate(),
        attacked_count=len(distances),
        mean_queries=_compute_mean(query_counts),
        mean_total_queries=_compute_mean(total_counts),
        median_queries=float(np.median(query_counts)) if len(query_counts) else math.nan,
        mean_cost=_compute_mean(outcomes.cost[outcomes.has_query_cost]),
        late_success_count=int((query_counts > outcomes.attack_budget / 2).sum()),
        median_distance=estimate_median(distances.tolist()) if minimize else None,
    )


def _compute_mean(values: NDArray[Any]) -> float:
    return float(values.mean()) if len(values) else math.nan


class ClassSuccessRate(NamedTuple):
    label: Label
    success: Rate
    """Over the attacked images of the class."""
    mean_cost: float


def rank_classes_by_success(run: Run, outcomes: Outcomes) -> list[ClassSuccessRate]:
    """True classes by descending attack success rate, then by ascending mean cost."""
    rows_by_label = defaultdict(list)
    for row in np.flatnonzero(outcomes.attacked):
        if (label := run.records[row].label) is not None:
            rows_by_label[label].append(row)
    success, costs, has_cost = outcomes.success, outcomes.cost, outcomes.has_query_cost
    class_rates = [
        ClassSuccessRate(
            label,
            Rate(int(success[rows].sum()), len(rows)),
            _compute_mean(costs[rows][has_cost[rows]]),
        )
        for label, rows in rows_by_label.items()
    ]
    return sorted(
        class_rates, key=lambda entry: (-entry.success.value, np.nan_to_num(entry.mean_cost))
    )


class AdversarialLabelFrequency(NamedTuple):
    label: Label
    frequency: Rate
    """Over all adversarial examples."""
    top_true_label: Label
    """The most frequent true label among the adversarial examples predicted as `label`."""


def rank_adversarial_labels(run: Run) -> list[AdversarialLabelFrequency]:
    """The labels predicted for the adversarial examples, by descending frequency."""
    confusion: defaultdict[Label, Counter[Label]] = defaultdict(Counter)
    for record in run.records:
        attempt = record.closest if record.status == "fooled" else None
        if attempt and attempt.label is not None and record.label is not None:
            confusion[attempt.label][record.label] += 1
    example_count = sum(counts.total() for counts in confusion.values())
    frequencies = [
        AdversarialLabelFrequency(
            label, Rate(counts.total(), example_count), counts.most_common(1)[0][0]
        )
        for label, counts in confusion.items()
    ]
    return sorted(frequencies, key=lambda entry: -entry.frequency.count)


def validate_gate_threshold(threshold: float, eps: float | None) -> None:
    """Raise `InputError` unless `threshold` is in [0, 1] and `eps` is set."""
    if not 0 <= threshold <= 1:
        raise InputError(f"--fail-under {threshold:g} is not in [0, 1]. For 40%, write 0.4.")
    if eps is None:
        raise InputError(
            f"--fail-under {threshold:g} is a threshold on robust accuracy, which is undefined "
            "without eps. Add --eps, or remove --fail-under."
        )


@dataclass(frozen=True)
class Gate:
    """The release gate: the 95% interval of robust accuracy must not extend below `threshold`."""

    summary: Summary
    threshold: float

    @property
    def outcome(self) -> GateOutcome:
        """Either "passed", or the first reason for failing."""
        summary, rate = self.summary, self.summary.robust_accuracy
        failures: dict[GateOutcome, bool] = {
            "incomplete": not summary.complete,
            "single_class": summary.is_single_class,
            "no_untargeted_attack": summary.overall.outcomes.search_kind != "untargeted",
            "below_threshold": rate.value < self.threshold,
            "inconclusive": rate.interval[0] < self.threshold,
        }
        return next((reason for reason, applies in failures.items() if applies), "passed")

    @property
    def passed(self) -> bool:
        return self.outcome == "passed"

    @property
    def required_image_count(self) -> int | None:
        """The sample size at which an inconclusive estimate would pass, if there is one."""
        margin = self.summary.robust_accuracy.value - self.threshold
        if self.outcome != "inconclusive" or margin == 0:
            return None
        # The Wilson interval inverts the score test: margin >= z * sqrt(t * (1 - t) / n).
        return math.ceil(Z_SCORE**2 * self.threshold * (1 - self.threshold) / margin**2)
