"""HTML output from auto-escaped templates: self-contained pages and the notebook view."""

import errno
from functools import cache
from os import PathLike
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from pinprick.report import formatting, sections
from pinprick.report.charts import SvgCanvas, build_run_charts
from pinprick.report.export import guard_output_path
from pinprick.report.gallery import build_gallery
from pinprick.report.junit import Verdict
from pinprick.report.warnings import collect_warnings, describe_limitations
from pinprick.runs.run import Run
from pinprick.stats.summary import (
    Summary,
    rank_adversarial_labels,
    rank_classes_by_success,
    summarize_run,
)

_MAX_LISTED_CLASSES = 10
_OUT_OF_SPACE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def write_report(run: Run, path: str | PathLike[str], verdict: Verdict | None = None) -> Path:
    header, summary = run.header, summarize_run(run)
    return write_page(
        "report.html",
        path,
        **_build_summary_context(run, summary),
        run=run,
        verdict=verdict,
        is_white_box=summary.overall.outcomes.is_white_box,
        class_rates=rank_classes_by_success(run, summary.overall.outcomes)[:_MAX_LISTED_CLASSES],
        adversarial_labels=rank_adversarial_labels(run)[:_MAX_LISTED_CLASSES],
        gallery=build_gallery(run),
        settings=sections.describe_settings(header)
        | {"Time": sections.format_elapsed_time(header)},
        attack_options=sections.describe_attack_options(header),
        query_counts=sections.count_queries_by_purpose(header),
        command=sections.format_command(header),
    )


def render_notebook_view(run: Run) -> str:
    """An HTML fragment that inherits its colors and fonts from the enclosing page."""
    return _render_template("notebook.html", **_build_summary_context(run, summarize_run(run)))


def _build_summary_context(run: Run, summary: Summary) -> dict[str, Any]:
    header = run.header
    return {
        "header": header,
        "headline": sections.format_headline(header, summary),
        "metric_rows": sections.build_metric_rows(header, summary),
        "cost_rows": sections.build_cost_rows(summary.overall),
        "attack_table": sections.build_attack_table(header, summary),
        "charts": build_run_charts(header, summary),
        "limitations": list(describe_limitations(header, summary)),
        "warnings": list(collect_warnings(run, summary)),
    }


def write_page(template_name: str, path: str | PathLike[str], **context: Any) -> Path:
    page = _render_template(template_name, **context)
    with guard_output_path(path) as output_path:
        try:
            output_path.write_text(page, encoding="utf-8")
        except OSError as error:
            if error.errno in _OUT_OF_SPACE_ERRNOS:
                # A truncated page still renders, and could be mistaken for a complete report.
                output_path.unlink(missing_ok=True)
            raise
    return output_path


def _render_template(template_name: str, **context: Any) -> str:
    return _get_environment().get_template(template_name).render(context)


@cache
def _get_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("pinprick.report"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=lambda value: (
            value if isinstance(value, Markup) else formatting.escape_control_characters(value)
        ),
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(formatting=formatting, SvgCanvas=SvgCanvas)
    return environment
