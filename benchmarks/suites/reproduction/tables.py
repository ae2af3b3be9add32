"""Tables of published results beside measured ones."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from benchmarks.formatting import (
    NOT_MEASURED,
    format_cost,
    format_estimate,
    format_ratio,
    format_success,
    format_table,
)
from benchmarks.models import VGG16
from benchmarks.outcome import AttackOutcome, compute_cost_ratio, pair_outcomes
from benchmarks.store import ResultStore
from benchmarks.suite import Table
from benchmarks.suites.reproduction import cases, published
from benchmarks.suites.reproduction.cases import TableEntry
from pinprick.stats.intervals import Interval, estimate_median
from pinprick.stats.paired import estimate_ratio_of_means

_RESULT_HEADERS = ["n", "Success %, paper", "Ours", "Mean queries, paper", "Ours"]
_MIN_SUCCESSES_FOR_INTERVAL = 5


def _format_published(value: float | None, interval: Interval | None = None) -> str:
    """Mark `value` with a dagger if it lies outside the measured `interval`."""
    if value is None:
        return "-"
    is_outside = interval is not None and not interval[0] <= value <= interval[1]
    return f"**{value:g}**†" if is_outside else f"{value:g}"


def _estimate_mean_queries(outcome: AttackOutcome) -> tuple[str, Interval | None]:
    queries = outcome.success_queries
    if len(queries) < _MIN_SUCCESSES_FOR_INTERVAL:
        return f"{queries.mean():.1f} (of {len(queries)})" if len(queries) else "-", None
    mean = estimate_ratio_of_means(queries, np.ones(len(queries)))
    return format_estimate(mean.value, mean.interval, ".1f"), mean.interval


def _build_row(entry: TableEntry, store: ResultStore) -> list[object]:
    percent, mean_queries = entry.published_result
    outcome = entry.load_outcome(store)
    if outcome is None:
        columns = [_format_published(percent), NOT_MEASURED, _format_published(mean_queries)]
        return [*entry.row_titles, "-", *columns, NOT_MEASURED]
    low, high = outcome.success_rate.interval
    queries_text, queries_interval = _estimate_mean_queries(outcome)
    return [
        *entry.row_titles,
        outcome.attacked_count,
        _format_published(percent, (low * 100, high * 100)),
        format_success(outcome),
        _format_published(mean_queries, queries_interval),
        queries_text,
    ]


def render_entries(
    headers: Sequence[str], entries: Sequence[TableEntry], store: ResultStore
) -> str:
    return format_table([*headers, *_RESULT_HEADERS], (_build_row(e, store) for e in entries))


def render_summary(attack: str, entries: Sequence[TableEntry], store: ResultStore) -> str:
    """Render the entries of `attack` at the full budget, except VGG16-bn's."""
    selected = [
        replace(
            entry, row_titles=(f"{c.model.title}, {c.radius_title}{', targeted' * c.targeted}",)
        )
        for entry in entries
        if (c := entry.cell).attack == attack
        and c.model != VGG16
        and entry.budget in (None, c.budget)
    ]
    return render_entries(["Setting"], selected, store)


def render_square_medians(store: ResultStore) -> str:
    rows = []
    for entry in (entry for entry in cases.SQUARE_TABLE if entry.budget == entry.cell.budget):
        text, interval = NOT_MEASURED, None
        if outcome := entry.load_outcome(store):
            median = estimate_median(outcome.success_queries.tolist())
            text, interval = format_estimate(median.value, median.interval, "g"), median.interval
        published_text = _format_published(published.SQUARE_MEDIANS[entry.cell.norm], interval)
        rows.append([entry.cell.radius_title, published_text, text])
    return format_table(["Radius", "Median queries, paper", "Ours"], rows)


def render_acquisition_ablation(store: ResultStore) -> str:
    rows: list[list[object]] = []
    for cells in cases.ACQUISITION_PAIRS:
        gaussian_process, random_search = (cell.load_outcome(store) for cell in cells)
        columns: list[object] = [NOT_MEASURED]
        if gaussian_process and random_search:
            pair = pair_outcomes(gaussian_process, random_search)
            columns = [pair[0].attacked_count, *map(format_success, pair), *map(format_cost, pair)]
            columns.append(format_ratio(compute_cost_ratio(*pair)))
        rows.append([cells[0].setting_title, *columns])
    headers = ["Success %, GP", "Random", "Mean cost, GP", "Random", "Cost ratio"]
    return format_table(["Setting", "n", *headers], rows)


SUMMARIES = {
    "bayes-paper": partial(render_summary, "bayes", cases.TABLE_1 + cases.TABLE_2 + cases.TABLE_3),
    "square-paper": partial(render_summary, "square", cases.SQUARE_TABLE),
}
TABLES = [
    Table(
        "Table 1: ImageNet, L∞ 0.05",
        """Tables 1 to 5 are those of the Bayes paper. † marks a published value outside our 95%
        interval; [reproduction.md](../../docs/reproduction.md) has the protocol and the likely
        causes. A mean of fewer than five successes has no interval.

        Here `bayes` has a 3x18x18 latent, upsampled by nearest neighbor.""",
        partial(render_entries, ["Model", "Attack"], cases.TABLE_1),
    ),
    Table(
        "Table 2: MNIST and CIFAR-10, L∞",
        """The latent's side, tuned on `tune`, is 14 on MNIST (targeted: 7) and 11 on CIFAR-10
        (targeted: 16). Targets are random and the same for all attacks; `opt` and `sign-opt` start
        from the `tune` images of the target class.""",
        partial(render_entries, ["Model, radius", "Attack"], cases.TABLE_2),
    ),
    Table(
        "Table 3: ImageNet, L2",
        """`bayes` has a 3x12x12x2 latent of cosines and sines. The other attacks ignore the radius,
        so one run of each gives all three radii.""",
        partial(render_entries, ["Model", "L2", "Attack"], cases.TABLE_3),
    ),
    Table(
        "Table 4: bases, ResNet-50 at L2 20",
        "The latent is 3x12x12x2 for `fft` (cosines and sines) and 3x18x18 for the others.",
        partial(render_entries, ["Basis"], cases.TABLE_4),
    ),
    Table(
        "Table 5: each basis under each norm, ResNet-50",
        "The latents are those of Table 4.",
        partial(render_entries, ["Radius", "Basis"], cases.TABLE_5),
    ),
    Table(
        "Gaussian process against random search",
        """This ablation is not in the paper. Random search (`acquisition="random"`) samples the
        same subspace. A cost ratio below 1 means that the Gaussian process (GP) helps.""",
        render_acquisition_ablation,
    ),
    Table(
        "Square on ResNet-50",
        """Scores, untargeted. The paper's rates at 100 and 1000 queries were computed from the
        result files that its authors published.""",
        partial(render_entries, ["Radius", "Budget"], cases.SQUARE_TABLE),
    ),
    Table("Square's median queries", "Over successes, with budget 10,000.", render_square_medians),
]
