"""The progress display, on stderr."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from pinprick.cli.process import print_message
from pinprick.engine.progress import Progress
from pinprick.report import formatting

LOG_INTERVAL_SECONDS = 15
_STAGE_LABELS = {"clean": "Clean pass", "attack": "Attack"}


def format_progress(current: Progress, start: Progress) -> str:
    """Rates are measured from `start`, which excludes the work that a resumed run loaded."""
    parts = [f"{_STAGE_LABELS[current.stage]}: {current.done:,}/{current.total:,} images"]
    if current.stage == "attack" and current.done:
        parts.append(f"{current.fooled:,} fooled")
    elapsed_seconds = current.seconds - start.seconds
    query_count, image_count = current.queries - start.queries, current.done - start.done
    if elapsed_seconds > 0 and query_count > 0:
        parts.append(f"{query_count / elapsed_seconds:,.0f} queries/s")
        # Failed attacks all finish late, so the image completion rate alone overestimates.
        remaining_seconds = elapsed_seconds * min(
            (current.total - current.done) / image_count if image_count > 0 else math.inf,
            (current.worst_case - current.queries) / query_count,
        )
        if remaining_seconds > 0:
            parts.append(f"about {formatting.format_seconds(remaining_seconds)} left")
    return ", ".join(parts)


class _ProgressDisplay:
    def __init__(self, live: Live | None, is_sweep: bool = False) -> None:
        self._live, self._is_sweep = live, is_sweep
        self._reset_state()

    def _reset_state(self) -> None:
        self._start: Progress | None = None
        self._max_query_count = 0
        self._last_log_seconds = 0.0

    def __call__(self, current: Progress) -> None:
        if self._start is not None and (self._start.stage, current.stage) == ("attack", "clean"):
            self._reset_state()  # The next cell of a sweep has begun.
        if current.worst_case > self._max_query_count:
            self._max_query_count = current.worst_case
            scope = "in this cell" if self._is_sweep else "in all"
            print_message(f"Worst case: {formatting.format_queries(current.worst_case)} {scope}.")
            if self._start is None and current.warning:
                print_message(f"Warning: {current.warning}")
        if self._start is None or self._start.stage != current.stage:
            self._start = current
            # A sweep's cell also starts with its inherited examples done.
            if current.stage == "attack" and current.done and not self._is_sweep:
                print_message(
                    f"Resuming: {current.done:,} of {current.total:,} attacks already saved."
                )
        line = format_progress(current, self._start)
        if self._live is not None:
            row = Table.grid(padding=(0, 1))
            row.add_row(ProgressBar(current.total, current.done, width=12), Text(line))
            self._live.update(row)
            # Started lazily: a model download draws its own progress bar.
            self._live.start()
        elif current.seconds - self._last_log_seconds >= LOG_INTERVAL_SECONDS:
            self._last_log_seconds = current.seconds
            print_message(line)


@contextmanager
def display_progress(is_sweep: bool = False) -> Iterator[Callable[[Progress], None]]:
    """Yield a callback for `evaluate`: a bar on a terminal, otherwise periodic log lines."""
    console = Console(stderr=True)
    live = Live(console=console, transient=True) if console.is_interactive else None
    try:
        yield _ProgressDisplay(live, is_sweep)
    finally:
        if live is not None:
            live.stop()
