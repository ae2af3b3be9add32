"""Rendering of charts as a Matplotlib figure, or as a PDF file."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path

from matplotlib import pyplot, rc_context
from matplotlib.axes import Axes
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from matplotlib.transforms import ScaledTranslation

from pinprick.report.charts import Chart
from pinprick.report.export import guard_output_path

_POINTS_PER_INCH = 72
_WIDTH_INCHES, _HEIGHT_INCHES = 5, 3.6


def plot_charts(charts: Sequence[Chart]) -> Figure:
    figure = pyplot.figure(
        figsize=(_WIDTH_INCHES * len(charts), _HEIGHT_INCHES), layout="constrained"
    )
    for subplot_index, chart in enumerate(charts, 1):
        _draw_chart(chart, figure.add_subplot(1, len(charts), subplot_index))
    return figure


def write_pdf(charts: Sequence[Chart], path: str | PathLike[str]) -> Path:
    """One vector page per chart, with TrueType fonts, since publishers reject Type 3."""
    metadata = {"Creator": "pinprick", "CreationDate": None}
    with (
        rc_context({"pdf.fonttype": 42, "text.usetex": False}),
        guard_output_path(path) as output_path,
        PdfPages(output_path, metadata=metadata) as pages,
    ):
        for chart in charts:
            figure = Figure((_WIDTH_INCHES, _HEIGHT_INCHES), layout="constrained")
            _draw_chart(chart, figure.add_subplot())
            pages.savefig(figure)
    return output_path


def _draw_chart(chart: Chart, axes: Axes) -> None:
    lines = []
    for index, (_, curve, color, dash_pattern) in enumerate(chart.series):
        if curve.is_discrete:
            bars = axes.vlines(curve.x, curve.low, curve.high, color, alpha=0.4, clip_on=False)
            shift = ScaledTranslation(
                chart.get_interval_offset(index) / _POINTS_PER_INCH, 0, axes.figure.dpi_scale_trans
            )
            bars.set(linewidth=chart.interval_width, transform=axes.transData + shift)
            style = (0, dash_pattern) if chart.connects_points else "none"
            lines += axes.plot(curve.x, curve.y, marker="o", ls=style, color=color, clip_on=False)
            continue
        axes.fill_between(curve.x, curve.low, curve.high, step="post", fc=color, alpha=0.15)
        lines += axes.step(curve.x, curve.y, where="post", color=color, linestyle=(0, dash_pattern))
    if chart.eps is not None:
        axes.axvline(chart.eps, color="gray", linestyle=":")
    if chart.min_measured_radius:
        axes.axvspan(0, chart.min_measured_radius, facecolor="gray", alpha=0.1)
    axes.set_xscale("log" if chart.is_log_scale else "linear")
    axes.set_xticks(list(chart.x_ticks), list(chart.x_ticks.values()))
    axes.minorticks_off()
    axes.set(title=chart.title, xlabel=chart.x_label, xlim=chart.x_range, ylim=(-0.02, 1.02))
    axes.title.set_wrap(True)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
    if len(lines) > 1:
        legend = axes.legend(lines, [series.name for series in chart.series], frameon=False)
        for text in legend.get_texts():
            text.set_parse_math(False)
