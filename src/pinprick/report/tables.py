"""Summary tables of several runs: CSV rows with unrounded numbers, and LaTeX for papers."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pinprick.report import sections
from pinprick.report.formatting import escape_control_characters
from pinprick.runs.schema import Header
from pinprick.stats.summary import Summary

_LATEX_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "#$%&_{}"}
    # After the previous row's line break, LaTeX would read these as its arguments.
    | {character: f"{{{character}}}" for character in "[]*"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
    }
)


def build_summary_row(header: Header, summary: Summary) -> dict[str, Any]:
    """Every run has the same keys. An undefined value is None, and rates are fractions."""
    threat, metrics = header.threat, summary.overall
    row: dict[str, Any] = {
        "model": header.model.name,
        "fingerprint": sections.get_short_fingerprint(header),
        "data": header.data.name,
        "attack": ",".join(attack.name for attack in header.attacks),
        "surrogates": ",".join(header.surrogates),
        "threat": sections.describe_threat(threat),
        "mask": header.mask and header.mask.name,
        "norm": threat.norm,
        "eps": threat.eps,
        "access": threat.access,
        "budget": header.budget,
        "seed": header.seed,
        "sample_seed": header.get_sample_seed(),
        "images": summary.image_count,
        "complete": summary.complete,
        "measure": summary.robust_metric_name,
    }
    estimates = {
        "clean_accuracy": summary.clean_accuracy,
        "robust_accuracy": None if threat.eps is None else summary.robust_accuracy,
        "success_rate": metrics.success,
        "median_distance": metrics.median_distance,
    }
    for name, estimate in estimates.items():
        values = (None,) * 3 if estimate is None else (estimate.value, *estimate.interval)
        row |= zip((name, f"{name}_low", f"{name}_high"), values, strict=True)
    row |= {
        "mean_queries": metrics.mean_queries,
        "median_queries": metrics.median_queries,
        "mean_cost": metrics.mean_cost,
        "images_inherited": summary.inherited_count,
        "total_queries": header.queries.total,
    }
    return {k: None if isinstance(v, float) and math.isnan(v) else v for k, v in row.items()}


def merge_rows(rows: Sequence[Mapping[str, str]], missing_value: str) -> sections.Table:
    """A table with a column for each key of any row."""
    titles = list(dict.fromkeys(title for row in rows for title in row))
    return sections.Table(titles, [[row.get(t, missing_value) for t in titles] for row in rows])


def format_latex_table(table: sections.Table, text_column_count: int = 1) -> str:
    """A `tabular` for the booktabs package. Columns after the text columns are right-aligned."""
    alignment = ("l" * text_column_count).ljust(len(table.column_names), "r")
    lines = [
        rf"\begin{{tabular}}{{{alignment}}}",
        r"\toprule",
        _format_latex_row(table.column_names),
        r"\midrule",
        *map(_format_latex_row, table.rows),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"


def _format_latex_row(cells: Iterable[str]) -> str:
    return " & ".join(map(_escape_latex, cells)) + r" \\"


def _escape_latex(text: str) -> str:
    escaped = escape_control_characters(text).translate(_LATEX_ESCAPES)
    # Empty groups break the ligatures for dashes, quotation marks and inverted punctuation.
    return re.sub(r"(?<=[-`'!?,])(?=[-`',])", "{}", escaped)
