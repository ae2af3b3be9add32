"""The leaderboard's tables and figure."""

from matplotlib.figure import Figure

from benchmarks.formatting import (
    NOT_MEASURED,
    format_cost,
    format_ratio,
    format_success,
    format_table,
)
from benchmarks.outcome import compute_cost_ratio, pair_outcomes
from benchmarks.plots import plot_success_curves
from benchmarks.store import ResultStore
from benchmarks.suite import Table
from benchmarks.suites.leaderboard import cases
from benchmarks.suites.leaderboard.comparison import Comparison, get_title_suffix


def render_best_baselines(store: ResultStore) -> str:
    rows: list[list[object]] = []
    for comparison in cases.COMPARISONS:
        auto, best = comparison.cell.load_outcome(store), comparison.find_best_baseline(store)
        columns: list[object] = [NOT_MEASURED]
        if auto and best:
            pair = pair_outcomes(auto, best.outcome)
            auto_text, best_text = (f"{format_cost(o)} ({o.success_rate.value:.1%})" for o in pair)
            ratio = format_ratio(compute_cost_ratio(*pair))
            columns = [pair[0].attacked_count, auto_text, f"{best.title} {best_text}", ratio]
        rows.append([comparison.cell.setting_title, *columns])
    return format_table(["Setting", "n", "`auto`", "Best baseline", "Cost ratio"], rows)


def build_loss_rows(comparison: Comparison, store: ResultStore) -> list[list[object]]:
    """Return a row per baseline with more successes or a lower mean cost than `auto`."""
    rows: list[list[object]] = []
    auto_outcome = comparison.cell.load_outcome(store)
    if auto_outcome is None:
        return [[comparison.cell.setting_title, NOT_MEASURED]]
    for baseline in comparison.load_baselines(store):
        auto, other = pair_outcomes(auto_outcome, baseline.outcome)
        extra_successes = len(other.success_queries) - len(auto.success_queries)
        advantages = []
        if extra_successes > 0:
            advantages.append(f"fools {extra_successes} more of {auto.attacked_count}")
        if other.mean_cost < auto.mean_cost:
            advantages.append("lower mean cost")
        if advantages:
            rows.append([comparison.cell.setting_title, baseline.title, "; ".join(advantages)])
    return rows


def render_losses(store: ResultStore) -> str:
    rows = (row for c in cases.COMPARISONS for row in build_loss_rows(c, store))
    return format_table(["Setting", "Baseline", "Advantage"], rows)


def render_all_baselines(store: ResultStore) -> str:
    rows: list[list[object]] = []
    for comparison in cases.COMPARISONS:
        auto = comparison.cell.load_outcome(store)
        for case in (comparison.auto_case, *comparison.baseline_cases):
            is_baseline = case is not comparison.auto_case
            row: list[object] = [comparison.cell.setting_title, case.cell.attack_title]
            if is_baseline:
                row = ["", case.cell.attack_title + get_title_suffix(case)]
            if outcome := case.cell.load_outcome(store, comparison.cell.eps):
                row += [outcome.attacked_count, format_success(outcome), format_cost(outcome)]
                if auto and is_baseline:
                    row.append(format_ratio(compute_cost_ratio(auto, outcome)))
            else:
                row.append(NOT_MEASURED)
            rows.append(row)
    return format_table(["Setting", "Attack", "n", "Success %", "Mean cost", "Cost ratio"], rows)


def render_robust_model(store: ResultStore) -> str:
    rows: list[list[object]] = []
    for comparison in cases.ROBUST_COMPARISONS:
        auto, best = comparison.cell.load_outcome(store), comparison.find_best_baseline(store)
        columns: list[object] = [NOT_MEASURED]
        if auto and best:
            pair = pair_outcomes(auto, best.outcome)
            budgets = (f"{o.find_min_budget(pair[1].success_rate.value):g}" for o in pair)
            columns = [pair[0].attacked_count, best.title, *budgets]
        rows.append([comparison.cell.setting_title, *columns])
    headers = ["Setting", "n", "Best baseline", "Budget, `auto`", "Budget, baseline"]
    return format_table(headers, rows)


def render_bayes_paper(store: ResultStore) -> str:
    rows: list[list[object]] = []
    for cell, budget, published_percent in cases.BAYES_PAPER_SETTINGS:
        columns: list[object] = [NOT_MEASURED]
        if outcome := cell.load_outcome(store):
            columns = [outcome.attacked_count, format_success(outcome.truncate_to_budget(budget))]
        rows.append([cell.radius_title, f"{published_percent:g}", budget, *columns])
    headers = ["Radius", "Success %, paper", "Budget, `auto`", "n", "Success %, `auto`"]
    return format_table(headers, rows)


def plot_leaderboard(store: ResultStore) -> Figure:
    figure = Figure((14, 8.5), layout="constrained")
    for axes, comparison in zip(figure.subplots(3, 3).flat, cases.PLOTTED_COMPARISONS, strict=True):
        outcomes = {
            case.attack: case.cell.load_outcome(store, comparison.cell.eps)
            for case in (comparison.auto_case, *comparison.baseline_cases)
        }
        plot_success_curves(axes, comparison.cell.setting_title, outcomes)
    return figure


SUMMARIES = {"leaderboard": render_best_baselines, "losses": render_losses}
TABLES = [
    Table(
        "All baselines",
        """The cost ratio is `auto`'s mean cost over the baseline's, on their common images.
        Each baseline shows its options tuned on `tune`. On ImageNet only Square, CGBA and DPAttack
        were tuned, on ResNet-18; the others use their authors' options or the small models'.
        Targeted attacks get the same random targets, and the `tune` images as donors.
        Decision-based attacks are omitted from the settings with scores. Under L0 and for a patch,
        the baseline of a row with labels is Sparse-RS with scores.""",
        render_all_baselines,
    ),
    Table(
        "Robust model",
        "The smallest budget at which each attack reaches the baseline's final success rate.",
        render_robust_model,
    ),
    Table(
        "Against the Bayes paper",
        """`auto` with labels on the paper's ResNet-50, in float32.
        The paper used other images, float pixels and a budget of 1000.""",
        render_bayes_paper,
    ),
]
