"""Progress snapshots for the user's callback."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from pinprick.engine.querying.client import QueryCounter

type Stage = Literal["clean", "attack"]

_REPORT_INTERVAL = 0.1


@dataclass(frozen=True)
class Progress:
    stage: Stage
    done: int
    total: int
    """Images in this stage: all of them, then those that were classified correctly."""
    fooled: int
    queries: int
    """Sent so far, including earlier invocations."""
    worst_case: int
    """The maximum for the whole run, if no call or verification fails."""
    seconds: float
    """Since this invocation began."""
    warning: str | None = None
    """Set if `max_queries` may end the run early; names the settings that fit under it."""


class ProgressReporter:
    """Stages update `done_count` and `fooled_count`; snapshots are sent at a limited rate."""

    def __init__(self, callback: Callable[[Progress], None] | None, counter: QueryCounter) -> None:
        self.done_count = self.fooled_count = 0
        self.leased_count = 0
        """Queries that the counter includes, but that workers may not have sent yet."""
        self.warning: str | None = None
        self.on_tick: Callable[[], None] | None = None
        """Called between batches, after each periodic snapshot."""
        self._callback, self._counter = callback, counter
        self._start_time = self._report_time = time.perf_counter()

    @property
    def elapsed_seconds(self) -> float:
        return time.perf_counter() - self._start_time

    def start_stage(self, stage: Stage, image_count: int, remaining_queries: int) -> None:
        self._stage, self._image_count = stage, image_count
        counter = self._counter
        self._worst_case = int(min(counter.sent + remaining_queries, counter.cap or math.inf))
        self.report_now()

    def report_if_due(self) -> None:
        if time.perf_counter() - self._report_time > _REPORT_INTERVAL:
            self.report_now()
            if self.on_tick is not None:
                self.on_tick()

    def report_now(self) -> None:
        self._report_time = time.perf_counter()
        if self._callback is not None:
            self._callback(
                Progress(
                    self._stage,
                    self.done_count,
                    self._image_count,
                    self.fooled_count,
                    self._counter.sent - self.leased_count,
                    self._worst_case,
                    self.elapsed_seconds,
                    self.warning,
                )
            )
