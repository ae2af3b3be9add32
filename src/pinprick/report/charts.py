"""Chart specifications, shared by the SVG and Matplotlib renderers, and their SVG coordinates."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pinprick.report.formatting import escape_control_characters
from pinprick.runs.schema import Header
from pinprick.stats.curves import Curve, compute_accuracy_curve, compute_success_curve
from pinprick.stats.outcomes import Outcomes
from pinprick.stats.summary import AttackMetrics, Summary
from pinprick.threat import NORMS, Threat

# Mid-tones are legible on light and dark backgrounds. Dash patterns work in grayscale.
_COLORS = ("#e0483e", "#2f86d6", "#1a9c78", "#c98a12", "#9a68d6", "#7d8794")
_DASH_PATTERNS = ((), (6, 3), (2, 3), (9, 3, 2, 3), (4, 5))


class SeriesSource(NamedTuple):
    name: str
    outcomes: Outcomes
    threat: Threat


class Series(NamedTuple):
    name: str
    curve: Curve
    color: str
    dash_pattern: tuple[int, ...]


@dataclass(frozen=True)
class Chart:
    """A line chart whose y axis is a proportion in [0, 1]."""

    title: str
    x_label: str
    series: list[Series]
    x_range: tuple[float, float]
    x_ticks: dict[float, str]
    is_log_scale: bool = False
    eps: float | None = None
    min_measured_radius: float = 0.0
    """Nothing was measured between 0 and this radius."""
    caption: str = ""
    connects_points: bool = False
    """Straight lines join the points of each discrete curve."""

    @property
    def interval_width(self) -> float:
        """Of the bar that shows a discrete point's confidence interval, in display units."""
        return min(8.0, 12 / len(self.series))

    def get_interval_offset(self, series_index: int) -> float:
        """Bars at one radius are drawn side by side, since their colors would blend."""
        return (series_index - (len(self.series) - 1) / 2) * self.interval_width


def build_run_charts(header: Header, summary: Summary) -> list[Chart]:
    threat, attacks = header.threat, summary.attacks
    sources = [SeriesSource(name, metrics.outcomes, threat) for name, metrics in attacks.items()]
    captions = [
        f"{name}: " * (len(attacks) > 1) + _describe_success_trend(metrics)
        for name, metrics in attacks.items()
    ]
    if len(attacks) > 1:
        sources.insert(0, SeriesSource("combined", summary.overall.outcomes, threat))
        captions.append("The combined curve counts an image once any attack has succeeded.")
    return [*build_success_charts(sources, " ".join(captions)), *build_accuracy_charts(sources)]


def _describe_success_trend(metrics: AttackMetrics) -> str:
    """States whether the success rate was still rising at the end of the budget."""
    success_count, late_count = metrics.success.count, metrics.late_success_count
    if metrics.attacked_count == 0:
        return "No image was attacked."
    if success_count == metrics.attacked_count:
        return "The attack succeeded on every attacked image within the query budget."
    if late_count:
        return (
            f"Still rising at the end of the query budget: its second half had {late_count:,} of "
            f"{success_count:,} successes, so more queries may find more adversarial examples."
        )
    return "Flat at the end of the query budget: its second half had no successes."


def build_success_charts(sources: Sequence[SeriesSource], caption: str = "") -> list[Chart]:
    """One chart, or none if every source has examples that its queries did not find."""
    series = [
        build_series(index, name, compute_success_curve(outcomes))
        for index, (name, outcomes, _) in enumerate(sources)
        if not (outcomes.is_white_box or outcomes.inherited.any())
    ]
    max_queries = max(2, *(source.outcomes.attack_budget for source in sources))
    factors = (1, 2, 5) if max_queries <= 200 else (1,)
    ticks = [factor * 10**power for power in range(len(str(max_queries))) for factor in factors]
    ticks = [*(tick for tick in ticks if tick < 0.6 * max_queries), max_queries]
    has_several_attacks = any(source.outcomes.attack_count > 1 for source in sources)
    chart = Chart(
        title="Success against queries",
        x_label=f"Queries per image{' and attack' * has_several_attacks} (log scale)",
        series=series,
        x_range=(1, max_queries),
        x_ticks={tick: f"{tick:,}" for tick in ticks},
        is_log_scale=True,
        caption=caption,
    )
    return [chart] if series else []


def build_accuracy_charts(sources: Sequence[SeriesSource]) -> list[Chart]:
    """One chart per norm, since radii in different norms are not comparable."""
    return [
        _build_accuracy_chart(
            {index: source for index, source in enumerate(sources) if source.threat.norm == norm}
        )
        for norm in dict.fromkeys(source.threat.norm for source in sources)
    ]


def _build_accuracy_chart(sources_by_index: dict[int, SeriesSource]) -> Chart:
    threats = [source.threat for source in sources_by_index.values()]
    norm = threats[0].norm
    metric_names = {
        index: source.outcomes.robust_metric_name.removeprefix("robust ")
        for index, source in sources_by_index.items()
    }
    metric_name, *other_metric_names = set(metric_names.values())
    series = [
        build_series(
            index,
            name + f": {metric_names[index]}" * bool(other_metric_names),
            compute_accuracy_curve(outcomes, threat),
        )
        for index, (name, outcomes, threat) in sources_by_index.items()
    ]
    max_radius = max(float(line.curve.x[-1]) for line in series)
    limits = {threat.limit for threat in threats if threat.eps is not None}
    is_quantized = norm == "linf" and all(threat.pixels == "uint8" for threat in threats)
    captions = {
        "A line is an upper bound, from the smallest perturbation found for each image."
        if threat.minimize
        else "Points are measured at radius 0 and at eps. Only --minimize searches other radii."
        for threat in threats
    }
    ticks = (_compute_uint8_ticks if is_quantized else _compute_decimal_ticks)(max_radius)
    title = "Images not fooled" if other_metric_names else metric_name.capitalize()
    return Chart(
        title=f"{title} against radius (upper bound)",
        x_label=NORMS[norm].axis_title or f"{NORMS[norm].title} radius",
        series=series,
        x_range=(0, max_radius),
        x_ticks={
            x: text for x, text in ticks.items() if x.is_integer() or not NORMS[norm].is_sparse
        },
        eps=limits.pop() if len(limits) == 1 else None,
        min_measured_radius=min(threat.radius for threat in threats),
        caption=" ".join(sorted(captions)),
    )


def build_series(index: int, name: str, curve: Curve) -> Series:
    color, dash_pattern = _COLORS[index % len(_COLORS)], _DASH_PATTERNS[index % len(_DASH_PATTERNS)]
    return Series(escape_control_characters(name), curve, color, dash_pattern)


def _compute_uint8_ticks(max_radius: float) -> dict[float, str]:
    max_level = int(max_radius * 255 + 1e-6)
    step = 2 ** math.ceil(math.log2(max(1, max_level / 6)))
    levels = range(0, max_level + 1, step)
    return {level / 255: f"{level}/255" if level else "0" for level in levels}


def _compute_decimal_ticks(max_radius: float) -> dict[float, str]:
    unit = 10.0 ** math.floor(math.log10(max_radius / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10) if max_radius / (unit * factor) < 6)
    return {n * step: f"{n * step:g}" for n in range(int(max_radius / step + 1e-6) + 1)}


@dataclass(frozen=True)
class SvgCanvas:
    """Maps the data coordinates of `chart` to SVG coordinates, for the chart template."""

    chart: Chart

    width, height = 440, 270
    left, right, top, bottom = 44, 416, 18, 224

    def scale_x(self, value: float | NDArray[np.float64]) -> Any:
        transform = np.log if self.chart.is_log_scale else np.asarray
        x_range = transform(self.chart.x_range)
        return np.interp(transform(value), x_range, (self.left, self.right)).round(1)

    def scale_y(self, proportion: float | NDArray[np.float64]) -> Any:
        return np.interp(proportion, (0, 1), (self.bottom, self.top)).round(1)

    def format_line_points(self, curve: Curve) -> str:
        if curve.is_discrete:
            points = zip(self.scale_x(curve.x), self.scale_y(curve.y), strict=True)
            return " ".join(f"{x:g},{y:g}" for x, y in points)
        return " ".join(self._format_step_points(curve.x, curve.y))

    def format_band_points(self, curve: Curve) -> str:
        upper_edge = self._format_step_points(curve.x, curve.high)
        return " ".join(upper_edge + self._format_step_points(curve.x, curve.low)[::-1])

    def _format_step_points(self, xs: NDArray[np.float64], ys: NDArray[np.float64]) -> list[str]:
        # Of the steps that round to the same x coordinate, only the last is kept.
        y_by_x = dict(zip(self.scale_x(xs).tolist(), self.scale_y(ys).tolist(), strict=True))
        step_ends = [*y_by_x][1:] + [*y_by_x][-1:]
        return [
            f"{x:g},{y:g}"
            for (start, y), end in zip(y_by_x.items(), step_ends, strict=True)
            for x in (start, end)
        ]
