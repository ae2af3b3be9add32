"""The summary of a run as plain text for a terminal, and as Markdown for a pull request."""

import io
import re
import textwrap
from collections.abc import Iterable, Sequence

from pinprick.report import sections
from pinprick.report.formatting import escape_control_characters
from pinprick.report.junit import Verdict
from pinprick.report.warnings import collect_warnings, describe_limitations, format_gate_result
from pinprick.runs.run import Run
from pinprick.stats.summary import Gate, summarize_run

_TERMINAL_WIDTH = 80
# Matches anything that GitHub could parse as markup, a link, a mention, a formula or an emoji.
_MARKDOWN_SYNTAX_PATTERN = re.compile(
    r"[\\`*\[\]<>|~&$#@!]|\b_|_\b|://|www\.|:[\w+-]+:", re.IGNORECASE
)


def format_text_summary(run: Run, fail_under: float | None = None) -> str:
    """The result has no terminal markup, so print it verbatim."""
    header, summary = run.header, summarize_run(run)
    metric_rows = [
        (name, value, f"{sample} (95% interval {interval})" if interval else sample)
        for name, value, sample, interval in (
            *sections.build_metric_rows(header, summary),
            *sections.build_cost_rows(summary.overall),
        )
    ]
    attack_table = sections.build_attack_table(header, summary)
    details = sections.describe_settings(header) | sections.describe_resource_usage(header)
    notices = [f"Note: {notice}" for notice in header.notices]
    return join_paragraphs(
        join_lines([sections.format_headline(header, summary)]),
        format_columns(metric_rows),
        format_columns([attack_table.column_names, *attack_table.rows]) if attack_table else "",
        format_columns(list(details.items())),
        join_lines([*describe_limitations(header, summary), *notices]),
        join_lines(f"Warning: {warning}" for warning in collect_warnings(run, summary)),
        "" if fail_under is None else format_gate_result(Gate(summary, fail_under)),
    )


def build_verdict(gate: Gate) -> Verdict:
    message = format_gate_result(gate)
    if gate.outcome == "incomplete":
        return Verdict("robustness gate", "error", message)
    return Verdict("robustness gate", "passed" if gate.passed else "failure", message)


def join_paragraphs(*paragraphs: str) -> str:
    return "\n\n".join(paragraph for paragraph in paragraphs if paragraph)


def join_lines(lines: Iterable[str]) -> str:
    return "\n".join(map(escape_control_characters, lines))


def wrap_lines(lines: Iterable[str]) -> str:
    """Like `join_lines`, within 80 columns."""
    return "\n".join(
        textwrap.fill(escape_control_characters(line), _TERMINAL_WIDTH, break_on_hyphens=False)
        for line in lines
    )


def fit_table(table: sections.Table) -> str:
    """`table` within 80 columns, with long cells wrapped. Empty if it has no rows."""
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    columns = (Column(overflow="fold") for _ in table.column_names)
    grid = Table.grid(*columns, padding=(0, 0, 0, 2), collapse_padding=False, pad_edge=True)
    for row in (table.column_names, *table.rows):
        grid.add_row(*(Text(escape_control_characters(cell)) for cell in row))
    output = io.StringIO()
    Console(file=output, width=_TERMINAL_WIDTH, color_system=None, force_jupyter=False).print(grid)
    return "\n".join(map(str.rstrip, output.getvalue().splitlines())) if table.rows else ""


def format_columns(rows: Sequence[Sequence[str]]) -> str:
    cells = [[escape_control_characters(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def format_markdown_summary(run: Run, fail_under: float | None = None) -> str:
    header, summary = run.header, summarize_run(run)
    metric_rows = [
        *sections.build_metric_rows(header, summary),
        *sections.build_cost_rows(summary.overall),
    ]
    attack_table = sections.build_attack_table(header, summary)
    details = sections.describe_settings(header) | sections.describe_resource_usage(header)
    command = sections.format_command(header)
    collapsed_section = join_paragraphs(
        format_markdown_list(
            [*(f"{name}: {value}" for name, value in details.items()), *header.notices]
        ),
        f"To reproduce the run: {_format_code_span(escape_control_characters(command))}"
        if command
        else "",
    )
    gate_result = "" if fail_under is None else format_gate_result(Gate(summary, fail_under))
    warnings = [f"Warning: {warning}" for warning in collect_warnings(run, summary)]
    kind = "White-box" if header.threat.access == "gradients" else "Black-box"
    document = join_paragraphs(
        f"### {kind} robustness of {escape_markdown(header.model.name)}",
        gate_result and f"**{escape_markdown(gate_result)}**",
        escape_markdown(sections.format_headline(header, summary)),
        format_markdown_table(["Metric", "Value", "Sample", "95% interval"], metric_rows),
        format_markdown_table(*attack_table) if attack_table else "",
        format_markdown_list([*warnings, *describe_limitations(header, summary)]),
        format_markdown_details(collapsed_section),
    )
    return document + "\n"


def escape_markdown(text: str) -> str:
    """Uses code spans, because a backslash does not disable GitHub's autolinks and mentions."""
    return " ".join(
        _format_code_span(word) if _MARKDOWN_SYNTAX_PATTERN.search(word) else word
        for word in escape_control_characters(text).split()
    )


def _format_code_span(text: str) -> str:
    delimiter = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{delimiter} {text} {delimiter}" if "`" in text else f"`{text}`"


def format_markdown_details(content: str) -> str:
    return f"<details><summary>Settings and queries</summary>\n\n{content}\n\n</details>"


def format_markdown_list(items: Iterable[str]) -> str:
    return "\n".join(f"- {escape_markdown(item)}" for item in items)


def format_markdown_table(column_names: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(
        "| " + " | ".join(escape_markdown(cell).replace("|", r"\|") for cell in row) + " |"
        for row in (column_names, ["---"] * len(column_names), *rows)
    )
