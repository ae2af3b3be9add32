"""Markdown formatting of tables and estimates."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from benchmarks.outcome import AttackOutcome
from benchmarks.store import ResultStore
from benchmarks.suite import Renderer
from pinprick.stats.intervals import Interval
from pinprick.stats.paired import Ratio

type Rows = Iterable[Sequence[object]]

NOT_MEASURED = "not measured"


def format_table(headers: Sequence[str], rows: Rows) -> str:
    """Rows shorter than `headers` are padded with empty strings."""
    lines = [headers, ["---"] * len(headers), *rows]
    padded_lines = ([*map(str, line), *[""] * (len(headers) - len(line))] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in padded_lines)


def format_estimate(value: float, interval: Interval, format_spec: str) -> str:
    return f"{value:{format_spec}} [{interval[0]:{format_spec}}, {interval[1]:{format_spec}}]"


def format_success(outcome: AttackOutcome) -> str:
    low, high = outcome.success_rate.interval
    return format_estimate(outcome.success_rate.value * 100, (low * 100, high * 100), ".1f")


def format_ratio(ratio: Ratio) -> str:
    return format_estimate(ratio.value, ratio.interval, ".2f")


def format_cost(outcome: AttackOutcome) -> str:
    return f"{outcome.mean_cost:.1f}"


def create_renderer(
    name: str, headers: Sequence[str], build_rows: Callable[[Any], Rows]
) -> Renderer:
    """Render the `Measurement` called `name` as a table. `build_rows` receives its saved values."""

    def render_table(store: ResultStore) -> str:
        values = store.load_values(name)
        return format_table(headers, [[NOT_MEASURED]] if values is None else build_rows(values))

    return render_table
