"""The summary of a sweep: robust accuracy by radius and access level, in every format."""

import os
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import numpy as np

from pinprick.report import formatting, sections, tables, text
from pinprick.report.charts import Chart, build_series
from pinprick.report.html import write_page
from pinprick.report.json_summary import build_json_summary
from pinprick.report.text import format_columns, join_lines, join_paragraphs
from pinprick.report.warnings import (
    collect_warnings,
    describe_abstention_limitations,
    describe_setting_limitations,
)
from pinprick.runs.directory import REPORT_FILE
from pinprick.runs.run import Run
from pinprick.runs.schema import QueryCounts
from pinprick.stats.curves import build_curve
from pinprick.stats.summary import Summary
from pinprick.threat import NORMS

_MIN_TICK_SPACING = 0.11
"""As a fraction of the x axis; closer labels would overlap."""


class Cell(NamedTuple):
    eps: float
    run: Run
    summary: Summary

    @property
    def access(self) -> str:
        return self.run.header.threat.access

    @property
    def radius_label(self) -> str:
        return formatting.format_distance(self.run.header.threat.limit, self.run.header.threat)

    def format_accuracy(self) -> str:
        rate = self.summary.robust_accuracy
        return f"{formatting.format_rate(rate)} ({formatting.format_percent_range(rate.interval)})"

    def get_report_url(self, page_directory: Path) -> str | None:
        """Relative, so that the sweep's directory can be moved."""
        if self.run.directory is None or not (self.run.directory / REPORT_FILE).exists():
            return None
        path = os.path.relpath(self.run.directory.resolve() / REPORT_FILE, page_directory.resolve())
        return quote(os.fsencode(Path(path).as_posix()))


@dataclass(frozen=True)
class SweepSummary:
    cells: list[Cell]
    """At least one, by ascending eps and then access."""
    is_finished: bool

    @property
    def complete(self) -> bool:
        return self.is_finished and all(cell.summary.complete for cell in self.cells)

    @property
    def queries(self) -> QueryCounts:
        counts = [cell.run.header.queries.model_dump() for cell in self.cells]
        return QueryCounts(**{key: sum(count[key] for count in counts) for key in counts[0]})

    @property
    def access_levels(self) -> list[str]:
        return [a for a in sections.ACCESS_TITLES if any(c.access == a for c in self.cells)]

    @property
    def metric_name(self) -> str:
        """A targeted sweep's cells may differ in name, and the weaker claim is the longer one."""
        return max((cell.summary.robust_metric_name for cell in self.cells), key=len).capitalize()

    @property
    def x_label(self) -> str:
        norm = NORMS[self.cells[0].run.header.threat.norm]
        return norm.axis_title or f"{norm.title} eps"

    @property
    def headline(self) -> str:
        cell = min(reversed(self.cells), key=lambda cell: cell.summary.robust_accuracy.bounds[1])
        clean = cell.summary.clean_accuracy
        return (
            f"{self.metric_name} falls "
            + (f"from {formatting.format_rate(clean)} on clean images " if clean else "")
            + f"to {formatting.format_rate(cell.summary.robust_accuracy)} at "
            f"{formatting.format_ball(cell.run.header.threat)} under a "
            f"{sections.ACCESS_TITLES[cell.access]} attack."
        )

    @property
    def rows(self) -> list[tuple[str, list[Cell | None]]]:
        """Each radius with one entry per access level: None for a cell that has not run."""
        cells = {(cell.eps, cell.access): cell for cell in self.cells}
        return [
            (label, [cells.get((eps, access)) for access in self.access_levels])
            for eps, label in {cell.eps: cell.radius_label for cell in self.cells}.items()
        ]

    @property
    def table(self) -> sections.Table:
        rows = [
            [label, *(cell.format_accuracy() if cell else "not run" for cell in cells)]
            for label, cells in self.rows
        ]
        return sections.Table([self.x_label, *self.access_levels], rows)

    @property
    def details(self) -> dict[str, str]:
        header, queries = self.cells[0].run.header, self.queries
        details = sections.describe_settings(header)
        del details["Threat"], details["Attack"]
        if goal := ", ".join(sections.describe_goal(header.threat.goal)):
            details["Goal"] = goal
        names = dict.fromkeys(a.name for cell in self.cells for a in cell.run.header.attacks)
        details["Attack"] = (
            f"{', '.join(names)}; {'targeted' if header.threat.targeted else 'untargeted'}; "
            f"{formatting.format_queries(header.budget)} per image, attack and cell; "
            f"{sections.describe_seeds(header)}"
        )
        usage = sections.describe_resource_usage(header.model_copy(update={"queries": queries}))
        del usage["Time"]
        return details | usage

    @property
    def limitations(self) -> list[str]:
        return [
            "Each value is an upper bound: an adversarial example may exist where none was found. "
            "An example counts in every cell with at least its eps and access.",
            *dict.fromkeys(
                line
                for _, run, summary in self.cells
                for line in (
                    *describe_abstention_limitations(run.header, summary),
                    *describe_setting_limitations(run.header),
                )
            ),
        ]

    @property
    def warnings(self) -> list[str]:
        """Each distinct warning once, prefixed with its cells unless all of them have it."""
        cell_names = defaultdict(list)
        for cell in self.cells:
            for warning in collect_warnings(cell.run, cell.summary):
                cell_names[warning].append(f"{cell.access} at {cell.radius_label}")
        return ["The sweep stopped early, so its later cells are missing."] * (
            not self.is_finished
        ) + [
            f"{', '.join(names)}: " * (len(names) < len(self.cells)) + warning
            for warning, names in cell_names.items()
        ]

    def build_chart(self) -> Chart:
        series = []
        for access in self.access_levels:
            cells = [cell for cell in self.cells if cell.access == access]
            radii = np.array([0, *(cell.run.header.threat.limit for cell in cells)])
            clean = cells[0].summary.overall.outcomes.compute_clean_accuracy()
            curve = build_curve(radii, [clean, *(cell.summary.robust_accuracy for cell in cells)])
            # Indexed by level, so that a level has the same color in every sweep.
            index = list(reversed(sections.ACCESS_TITLES)).index(access)
            name = f"{access} ({sections.ACCESS_TITLES[access]})"
            series.append(build_series(index, name, replace(curve, is_discrete=True)))
        max_radius, ticks = self.cells[-1].run.header.threat.limit, {0.0: "0"}
        for cell in reversed(self.cells):
            radius = cell.run.header.threat.limit
            if min(abs(radius - tick) for tick in ticks) >= _MIN_TICK_SPACING * max_radius:
                ticks[radius] = cell.radius_label
        return Chart(
            title=f"{self.metric_name} against eps (upper bound)",
            x_label=self.x_label,
            series=series,
            x_range=(0, max_radius),
            x_ticks=ticks,
            caption="Only the marked radii were measured.",
            connects_points=True,
        )

    @property
    def notices(self) -> list[str]:
        return list(dict.fromkeys(n for cell in self.cells for n in cell.run.header.notices))

    def format_text(self) -> str:
        return join_paragraphs(
            self.headline,
            f"{self.metric_name} (95% interval) by access:\n"
            + format_columns([self.table.column_names, *self.table.rows]),
            format_columns(list(self.details.items())),
            join_lines([*self.limitations, *(f"Note: {notice}" for notice in self.notices)]),
            join_lines(f"Warning: {warning}" for warning in self.warnings),
        )

    def format_markdown(self) -> str:
        details = [*(f"{name}: {value}" for name, value in self.details.items()), *self.notices]
        document = join_paragraphs(
            f"### Robustness sweep of {text.escape_markdown(self.cells[0].run.header.model.name)}",
            text.escape_markdown(self.headline),
            f"{self.metric_name} (95% interval) by access:",
            text.format_markdown_table(*self.table),
            text.format_markdown_list(
                [*(f"Warning: {w}" for w in self.warnings), *self.limitations]
            ),
            text.format_markdown_details(text.format_markdown_list(details)),
        )
        return document + "\n"

    def format_latex(self) -> str:
        return tables.format_latex_table(self.table)

    def build_csv_rows(self) -> list[dict[str, Any]]:
        return [tables.build_summary_row(cell.run.header, cell.summary) for cell in self.cells]

    def to_dict(self) -> dict[str, Any]:
        return {
            "complete": self.complete,
            "total_queries": self.queries.total,
            "query_counts": self.queries.model_dump(),
            "cells": [build_json_summary(cell.run) for cell in self.cells],
            "warnings": self.warnings,
        }

    def write_report(self, path: str | os.PathLike[str]) -> Path:
        page_directory = Path(path).expanduser().parent
        return write_page("sweep.html", path, sweep=self, page_directory=page_directory)
