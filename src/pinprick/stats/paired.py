"""Paired comparison of two runs on their shared images. Importing this loads `scipy.stats`."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import stats

from pinprick.labels import Label
from pinprick.runs.run import Run
from pinprick.runs.schema import Header, Record, recount_queries
from pinprick.stats.curves import compute_adversarial_radii
from pinprick.stats.intervals import TAIL_PROBABILITY, Z_SCORE, Interval
from pinprick.stats.outcomes import Mask, collect_outcomes, restrict_to_attack

_RESAMPLE_COUNT = 9999
_MAX_VALUES_PER_BATCH = 1_000_000


@dataclass(frozen=True)
class McNemarTest:
    """Tests whether two paired boolean samples have different proportions of True."""

    pair_count: int
    first_only_count: int
    second_only_count: int

    @property
    def difference(self) -> float:
        """The second proportion minus the first."""
        return (self.second_only_count - self.first_only_count) / self.pair_count

    @property
    def interval(self) -> Interval:
        """Bonett and Price's adjusted Wald interval: nonzero width without discordant pairs."""
        n = self.pair_count + 2
        first, second = (self.first_only_count + 1) / n, (self.second_only_count + 1) / n
        margin = Z_SCORE * math.sqrt((first + second - (second - first) ** 2) / n)
        return max(-1.0, second - first - margin), min(1.0, second - first + margin)

    @property
    def p_value(self) -> float:
        """Exact and two-sided."""
        discordant_count = self.first_only_count + self.second_only_count
        if discordant_count == 0:
            return 1.0
        return float(stats.binomtest(self.second_only_count, discordant_count).pvalue)

    @property
    def is_significant(self) -> bool:
        """`p_value` is below 0.05 and `interval` excludes 0."""
        low, high = self.interval
        return self.p_value < 2 * TAIL_PROBABILITY and not low <= 0 <= high

    def is_conclusive(self, max_drop: float) -> bool:
        """The difference is significant, or `interval` excludes a decrease of `max_drop`."""
        return self.is_significant or self.interval[0] > -max_drop


def estimate_required_pair_count(test: McNemarTest, max_drop: float) -> int:
    """The sample size, to within 5%, at which `test` would be conclusive at the same rates."""
    scaled = test
    while not scaled.is_conclusive(max_drop):
        pair_count = math.ceil(1.05 * scaled.pair_count)
        scale = pair_count / test.pair_count
        scaled = McNemarTest(
            pair_count, int(scale * test.first_only_count), int(scale * test.second_only_count)
        )
    return scaled.pair_count


def run_mcnemar_test(first: Mask, second: Mask) -> McNemarTest:
    return McNemarTest(len(first), int((first & ~second).sum()), int((second & ~first).sum()))


@dataclass(frozen=True)
class Ratio:
    value: float
    interval: Interval
    pair_count: int


def estimate_ratio_of_means(numerator: ArrayLike, denominator: ArrayLike, seed: int = 0) -> Ratio:
    """The ratio of the means of two paired samples, with a percentile bootstrap interval."""
    samples = np.asarray(numerator, dtype=np.float64), np.asarray(denominator, dtype=np.float64)
    pair_count = len(samples[0])
    value = float(_divide_means(*samples)) if pair_count else math.nan
    if pair_count < 2:
        return Ratio(value, (math.nan, math.nan), pair_count)
    low, high = stats.bootstrap(
        samples,
        _divide_means,
        paired=True,
        method="percentile",
        n_resamples=_RESAMPLE_COUNT,
        batch=max(1, _MAX_VALUES_PER_BATCH // pair_count),
        rng=np.random.default_rng(seed),
    ).confidence_interval
    return Ratio(value, (float(low), float(high)), pair_count)


def _divide_means(
    numerator: NDArray[np.float64], denominator: NDArray[np.float64], axis: int = -1
) -> NDArray[np.float64]:
    return numerator.mean(axis) / denominator.mean(axis)


@dataclass(frozen=True)
class PairedComparison:
    shared_image_count: int
    pixel_mismatch_count: int
    """Shared images matched by name only, as when two models resize one file differently."""
    label_mismatch_count: int
    """Shared images whose true label or target differs."""
    mask_mismatch_count: int
    """Shared images whose masks differ, or that have one in only one run."""
    is_same_model: bool
    """A function's fingerprint excludes its weights, so the clean predictions must match too."""
    measure: Literal["survival", "distance"]
    """What `test` counts: images that remained correct or, without eps, had the larger distance."""
    test: McNemarTest | None
    """Over the shared images that both runs finished. None if no image is comparable."""
    regressed_records: list[Record]
    """The second run's records of the images in `test.first_only_count`."""
    cost_ratio: Ratio
    """The second run's mean cost divided by the first's, over images with a cost in both.

    NaN if the budgets differ, since each run's failures would be counted at another cost.
    """


def compare_paired_runs(run_a: Run, run_b: Run) -> PairedComparison:
    row_pairs = _match_rows(run_a, run_b)
    record_pairs = [(run_a.records[i], run_b.records[j]) for i, j in row_pairs]
    rows_a, rows_b = np.array(row_pairs, dtype=np.intp).reshape(-1, 2).T
    outcomes_a, outcomes_b = collect_outcomes(run_a), collect_outcomes(run_b)
    threat_a, threat_b = run_a.header.threat, run_b.header.threat

    both_attacked = outcomes_a.has_query_cost[rows_a] & outcomes_b.has_query_cost[rows_b]
    both_attacked &= run_a.header.budget == run_b.header.budget
    cost_ratio = estimate_ratio_of_means(
        outcomes_b.cost[rows_b[both_attacked]], outcomes_a.cost[rows_a[both_attacked]]
    )

    both_finished = ~outcomes_a.unfinished[rows_a] & ~outcomes_b.unfinished[rows_b]
    rows_a, rows_b = rows_a[both_finished], rows_b[both_finished]
    has_eps = threat_a.eps is not None and threat_b.eps is not None
    samples = None
    if both_finished.any() and has_eps:
        samples = outcomes_a.remained_correct[rows_a], outcomes_b.remained_correct[rows_b]
    elif both_finished.any() and _have_comparable_distances(run_a.header, run_b.header):
        radii_a = compute_adversarial_radii(outcomes_a, threat_a)[rows_a]
        radii_b = compute_adversarial_radii(outcomes_b, threat_b)[rows_b]
        samples = radii_a > radii_b, radii_b > radii_a
    regressed_rows = rows_b[samples[0] & ~samples[1]] if samples else rows_b[:0]

    both_labeled = run_a.header.has_labels and run_b.header.has_labels
    both_targeted = threat_a.targeted and threat_b.targeted
    return PairedComparison(
        shared_image_count=len(row_pairs),
        pixel_mismatch_count=sum(a.digest != b.digest for a, b in record_pairs),
        label_mismatch_count=sum(
            (both_labeled and _are_different_classes(run_a, a.label, run_b, b.label))
            or (both_targeted and _are_different_classes(run_a, a.target, run_b, b.target))
            for a, b in record_pairs
        ),
        mask_mismatch_count=sum(a.mask_digest != b.mask_digest for a, b in record_pairs),
        is_same_model=run_a.header.model.fingerprint == run_b.header.model.fingerprint
        and (run_a.header.randomised or all(_have_same_prediction(a, b) for a, b in record_pairs)),
        measure="survival" if has_eps else "distance",
        test=samples and run_mcnemar_test(*samples),
        regressed_records=[run_b.records[row] for row in regressed_rows],
        cost_ratio=cost_ratio,
    )


def split_by_attack(run: Run) -> dict[str, Run]:
    """One single-attack run for each attack of `run`, so that the attacks can be compared."""
    runs_by_attack = {}
    for attack in run.header.attacks:
        records = [restrict_to_attack(record, attack.name) for record in run.records]
        header = recount_queries(
            run.header.model_copy(update={"attacks": [attack]}), records, sent=0
        )
        runs_by_attack[attack.name] = replace(run, header=header, records=records)
    return runs_by_attack


def _have_same_prediction(a: Record, b: Record) -> bool:
    return a.prediction == b.prediction or None in (a.prediction, b.prediction)


def _have_comparable_distances(a: Header, b: Header) -> bool:
    return a.threat.minimize and b.threat.minimize and a.threat.norm == b.threat.norm


def _are_different_classes(
    run_a: Run, label_a: Label | None, run_b: Run, label_b: Label | None
) -> bool:
    """Compares class names too, since two models may give one class different indices."""
    if label_a is None or label_b is None or label_a == label_b:
        return False
    return run_a.get_class_name(label_a) != run_b.get_class_name(label_b)


def _match_rows(run_a: Run, run_b: Run) -> list[tuple[int, int]]:
    """Match images by pixel digest. Matching by `id` alone would pair row 0 of any two arrays."""
    key_functions: list[Callable[[Record], Hashable]] = [
        lambda record: (record.digest, record.id),
        lambda record: record.digest,
    ]
    if _is_same_data_preprocessed_differently(run_a.header, run_b.header):
        key_functions.append(lambda record: record.id)
    row_pairs: dict[int, int] = {}
    for get_key in key_functions:
        matched_rows = set(row_pairs.values())
        unmatched_rows: defaultdict[Hashable, deque[int]] = defaultdict(deque)
        for j, record in enumerate(run_b.records):
            if j not in matched_rows:
                unmatched_rows[get_key(record)].append(j)
        for i, record in enumerate(run_a.records):
            if i not in row_pairs and (rows := unmatched_rows.get(get_key(record))):
                row_pairs[i] = rows.popleft()
    return sorted(row_pairs.items())


def _is_same_data_preprocessed_differently(a: Header, b: Header) -> bool:
    return (
        PurePath(a.data.name).name == PurePath(b.data.name).name
        and a.model.fingerprint != b.model.fingerprint
        and (a.shape != b.shape or (a.layout.on_disk and b.layout.on_disk))
    )
