"""Comparison of two or more runs, in every output format."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import batched, zip_longest
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pinprick.errors import InputError
from pinprick.report import charts, sections, tables, text
from pinprick.report.baseline import BaselineComparison, NamedRun
from pinprick.report.export import write_csv
from pinprick.report.formatting import MISSING_VALUE, format_ball
from pinprick.report.html import write_page
from pinprick.report.json_summary import build_json_summary
from pinprick.report.junit import Verdict, format_junit
from pinprick.report.regression import RegressionGate
from pinprick.runs.run import Run
from pinprick.runs.serialization import to_json_value
from pinprick.stats.paired import compare_paired_runs, split_by_attack
from pinprick.stats.summary import summarize_run

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_RUNS_PER_TEXT_TABLE = 2
_OPTIONAL_SETTINGS = {"Surrogates": "0", "Goal": "untargeted"}


@dataclass(frozen=True, repr=False)
class Comparison:
    """`named_runs[0]` is the baseline, against which every other run is tested."""

    named_runs: list[NamedRun]
    baseline_comparisons: list[BaselineComparison]
    fail_on_regression: bool = False

    @cached_property
    def gates(self) -> list[RegressionGate]:
        """One per entry of `baseline_comparisons`, or none without `fail_on_regression`."""
        return list(map(RegressionGate, self.baseline_comparisons * self.fail_on_regression))

    @property
    def complete(self) -> bool:
        return all(named_run.summary.complete for named_run in self.named_runs)

    @property
    def passed(self) -> bool:
        """Whether every run is complete and, given `fail_on_regression`, passes the gate."""
        return self.complete and all(gate.passed for gate in self.gates)

    @property
    def table(self) -> sections.Table:
        """One column per run, computed over all of its images, shared or not."""
        runs = zip(self._describe_settings(), self.named_runs, strict=True)
        by_run = tables.merge_rows([row | _format_metrics(r) for row, r in runs], MISSING_VALUE)
        rows = list(map(list, zip(by_run.column_names, *by_run.rows, strict=True)))
        return sections.Table(["", *(named_run.name for named_run in self.named_runs)], rows)

    @property
    def limitations(self) -> list[str]:
        note = "Each run is tested against the first, with no correction for multiple comparisons."
        return [
            "Values in parentheses are 95% intervals. Robustness is an upper bound at each run's "
            "query budget.",
            *[note] * (len(self.baseline_comparisons) > 1),
        ]

    @property
    def gate_warnings(self) -> list[str]:
        return [warning for gate in self.gates for warning in gate.warnings]

    def __str__(self) -> str:
        paragraphs = [
            text.wrap_lines(f"{name}: {run.header.model.name}" for name, run, _ in self.named_runs),
            *self._format_text_tables(),
        ]
        for pair in self.baseline_comparisons:
            warnings = (f"Warning: {warning}" for warning in pair.warnings)
            paragraphs.append(text.wrap_lines([pair.conclusion, *pair.statistics, *warnings]))
        paragraphs.append(text.wrap_lines(self.limitations))
        paragraphs.append(text.wrap_lines(f"Warning: {warning}" for warning in self.gate_warnings))
        for gate in self.gates:
            paragraphs.append(text.fit_table(gate.pair.regression_table))
            paragraphs.append(text.wrap_lines([gate.message]))
        return text.join_paragraphs(*paragraphs)

    def __repr__(self) -> str:
        outcomes = "".join(f", {gate.outcome}" for gate in self.gates)
        return f"<Comparison: {len(self.named_runs)} runs{outcomes}>"

    def to_dict(self) -> dict[str, Any]:
        """The object that `--json` prints."""
        runs = [{"name": name, **build_json_summary(run)} for name, run, _ in self.named_runs]
        comparisons = [
            pair.to_dict() | {"gate": self.gates[index].to_dict() if self.gates else None}
            for index, pair in enumerate(self.baseline_comparisons)
        ]
        summary = {"complete": self.complete, "passed": self.passed if self.gates else None}
        return to_json_value(summary | {"runs": runs, "comparisons": comparisons})

    def to_markdown(self) -> str:
        """The summary, for a pull request."""
        paragraphs = [
            "### Robustness comparison",
            *(f"**{text.escape_markdown(gate.message)}**" for gate in self.gates),
            text.format_markdown_table(*self.table),
        ]
        for pair in self.baseline_comparisons:
            warnings = (f"Warning: {warning}" for warning in pair.warnings)
            paragraphs.append(text.escape_markdown(pair.conclusion))
            paragraphs.append(text.format_markdown_list([*pair.statistics, *warnings]))
            if self.gates and pair.regression_table.rows:
                paragraphs.append(text.format_markdown_table(*pair.regression_table))
        paragraphs.append(text.format_markdown_list(f"Warning: {w}" for w in self.gate_warnings))
        return (
            text.join_paragraphs(*paragraphs, text.escape_markdown(" ".join(self.limitations)))
            + "\n"
        )

    def to_junit(self) -> str:
        """JUnit XML, with one test case per candidate run."""
        verdicts = [
            gate.verdict._replace(name=gate.verdict.name + f" {number}" * (number > 1))
            for number, gate in enumerate(self.gates, 1)
        ]
        default = Verdict.without_gate("regression gate", "--fail-on-regression", self.complete)
        return format_junit(verdicts or [default], str(self))

    def to_latex(self) -> str:
        """A booktabs `tabular` with one row per run. Settings that all runs share are left out."""
        settings = self._describe_settings()
        names = [named_run.name for named_run in self.named_runs]
        titles = [
            title
            for title in settings[0]
            if title not in ("Model", "Fingerprint", "Attacked")
            and len(set(values := [row[title] for row in settings])) > 1
            and values != names
        ]
        rows = [
            {"Run": r.name, **{title: row[title] for title in titles}, **_format_metrics(r, False)}
            for r, row in zip(self.named_runs, settings, strict=True)
        ]
        return tables.format_latex_table(tables.merge_rows(rows, MISSING_VALUE), 1 + len(titles))

    def to_csv(self, path: str | PathLike[str]) -> Path:
        """Write one row per run, with its paired test against the first."""
        rows = []
        for (name, run, summary), pair in zip(
            self.named_runs, [None, *self.baseline_comparisons], strict=True
        ):
            test = pair and pair.paired.test
            values = (
                (test.pair_count, test.difference, *test.interval, test.p_value) if test else ()
            )
            titles = ("paired_images", "difference", "difference_low", "difference_high", "p_value")
            paired = dict(zip_longest(titles, values))
            rows.append({"run": name, **tables.build_summary_row(run.header, summary), **paired})
        return write_csv(rows, path)

    def to_pdf(self, path: str | PathLike[str]) -> Path:
        """Write the charts, one per page."""
        from pinprick.report.plot import write_pdf

        return write_pdf(self._build_charts(), path)

    def plot(self) -> "Figure":
        """Plot the curves of all runs, overlaid."""
        from pinprick.report.plot import plot_charts

        return plot_charts(self._build_charts())

    def report(self, path: str | PathLike[str]) -> Path:
        """Write one self-contained HTML page with the curves of all runs overlaid."""
        return write_page("comparison.html", path, comparison=self, charts=self._build_charts())

    def _describe_settings(self) -> list[dict[str, str]]:
        """Omits an optional setting that every run leaves at its default."""
        rows = list(map(_describe_run, self.named_runs))
        for title, default in _OPTIONAL_SETTINGS.items():
            if all(row[title] == default for row in rows):
                rows = [{key: row[key] for key in row if key != title} for row in rows]
        return rows

    def _build_charts(self) -> list[charts.Chart]:
        sources = [
            charts.SeriesSource(name, summary.overall.outcomes, run.header.threat)
            for name, run, summary in self.named_runs
        ]
        return [*charts.build_success_charts(sources), *charts.build_accuracy_charts(sources)]

    def _format_text_tables(self) -> list[str]:
        """Model names, which are often long, are left to the lines above the tables."""
        table = self.table
        columns = list(
            zip(table.column_names, *(r for r in table.rows if r[0] != "Model"), strict=True)
        )
        blocks = []
        for group in batched(columns[1:], _RUNS_PER_TEXT_TABLE):
            names, *rows = map(list, zip(columns[0], *group, strict=True))
            blocks.append(text.fit_table(sections.Table(names, rows)))
        return blocks


def compare(
    runs: Sequence[Run], names: Sequence[str] | None = None, *, fail_on_regression: bool = False
) -> Comparison:
    """Compare each run with `runs[0]` or, given a single run, each of its attacks with the first.

    `names` defaults to the run directories or the attack names.
    """
    if fail_on_regression and len(runs) < 2:
        raise InputError(
            f"fail_on_regression needs two runs, the baseline first, but got {len(runs)}."
        )
    if len(runs) == 1:
        runs_by_attack = split_by_attack(runs[0])
        runs, names = list(runs_by_attack.values()), names or list(runs_by_attack)
    if len(runs) < 2:
        raise InputError(
            f"A comparison needs at least two runs, but got {len(runs)}. Pass another run, or one "
            "run that has several attacks."
        )
    if names is None:
        names = [str(run.directory or f"run {number}") for number, run in enumerate(runs, 1)]
    if len(names) != len(runs):
        raise InputError(
            f"names={list(names)!r} has length {len(names)}, but there are {len(runs)} runs. "
            "Pass one name per run."
        )
    named_runs = [
        NamedRun(name, run, summarize_run(run)) for name, run in zip(names, runs, strict=True)
    ]
    baseline, *candidates = named_runs
    baseline_comparisons = [
        BaselineComparison(baseline, candidate, compare_paired_runs(baseline.run, candidate.run))
        for candidate in candidates
    ]
    return Comparison(named_runs, baseline_comparisons, fail_on_regression)


def _describe_run(named_run: NamedRun) -> dict[str, str]:
    header, summary = named_run.run.header, named_run.summary
    goal_kind = "targeted" if header.threat.targeted else "untargeted"
    return {
        "Model": header.model.name,
        "Fingerprint": sections.get_short_fingerprint(header),
        "Attack": ", ".join(attack.name for attack in header.attacks),
        "Surrogates": str(len(header.surrogates)),
        "Goal": ", ".join([goal_kind, *sections.describe_goal(header.threat.goal)]),
        "Perturbation": format_ball(header.threat)
        + (f" inside mask {header.mask.name}" if header.mask else ""),
        "Access": header.threat.access,
        "Budget": f"{header.budget:,}",
        "Seed": str(header.seed),
        "Images": f"{summary.image_count:,}",
        "Attacked": f"{summary.overall.attacked_count:,}",
    }


def _format_metrics(named_run: NamedRun, is_detailed: bool = True) -> dict[str, str]:
    """Without `is_detailed`, only robustness has an interval, so that a row fits a printed page."""
    header, summary = named_run.run.header, named_run.summary
    metrics = {}
    cost_rows = sections.build_cost_rows(summary.overall)
    for row in [*sections.build_metric_rows(header, summary), *cost_rows]:
        has_interval = is_detailed or row.name not in ("Clean accuracy", "Attack success")
        metrics[row.name] = row.value + f" ({row.interval})" * bool(row.interval and has_interval)
    if header.threat.access == "gradients" and is_detailed:
        metrics["Forward passes"] = f"{header.queries.forward_passes:,}"
        metrics["Backward passes"] = f"{header.queries.backward_passes:,}"
    return metrics
