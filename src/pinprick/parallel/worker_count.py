"""Choosing the number of workers by timing the start of a search in the calling process."""

import math
import time
from typing import NamedTuple

MAX_MEASURED_SECONDS = 10.0
"""After this long, a search that has not needed workers stays in the calling process."""
_MAX_WORKER_COUNT = 32
_MIN_SPEEDUP = 1.15
# Workers take CPU time from a model on the CPU while they start, but not from one on a GPU.
_MIN_MEASURED_SECONDS, _MIN_MEASURED_GPU_SECONDS = 1.0, 0.1
_MIN_SAVED_SECONDS, _MIN_SAVED_GPU_SECONDS = 3.0, 0.5
_MIN_GPU_VALUE_COUNT = 100_000_000
_GIL_WAIT_FACTOR = 1.3
"""A thread that shares the GIL with the model's threads takes this multiple of its CPU time."""
_SUPPLY_MARGIN = 3
"""A worker waits while the model answers it, and the model is faster on larger batches."""


class Timings(NamedTuple):
    """CPU times, unlike wall-clock time, do not grow with other programs' load."""

    wall_seconds: float
    thread_seconds: float
    process_seconds: float
    model_seconds: float
    query_count: int

    @classmethod
    def measure_now(cls, model_seconds: float, query_count: int) -> "Timings":
        clocks = time.perf_counter(), time.thread_time(), time.process_time()
        return cls(*clocks, model_seconds, query_count)

    def subtract(self, start: "Timings") -> "Timings":
        return Timings._make(now - then for now, then in zip(self, start, strict=True))


def estimate_gpu_worker_count(value_count: int, core_count: int) -> int:
    """Before any timing, from the number of pixel values in all of a run's possible queries."""
    is_long = value_count >= _MIN_GPU_VALUE_COUNT
    return min(_MAX_WORKER_COUNT, core_count - 1) if is_long else 0


def choose_worker_count(
    elapsed: Timings, remaining_queries: float, core_count: int, serves_model: bool, on_gpu: bool
) -> int:
    """0 if workers would not save enough time. With `serves_model`, they only build candidates."""
    wall, thread, process, model, query_count = elapsed
    if not query_count or wall < (_MIN_MEASURED_GPU_SECONDS if on_gpu else _MIN_MEASURED_SECONDS):
        return 0
    if on_gpu:
        # Overlapping calls hide the GPU's idle time, so this thread's load is the evidence.
        serial, parallel, count = thread, min(model, thread / 2), core_count - 1
    elif serves_model:
        outside = max(0.0, wall - model) * min(1.0, process / wall)
        serial, parallel = model + outside, max(model, process / core_count)
        count = min(core_count, math.ceil(_SUPPLY_MARGIN * outside / max(model, 1e-6)))
    else:
        serial = min(wall, _GIL_WAIT_FACTOR * thread)
        parallel, count = process / core_count, core_count
    scale = remaining_queries / query_count
    min_saved_seconds = _MIN_SAVED_GPU_SECONDS if on_gpu else _MIN_SAVED_SECONDS
    if serial < _MIN_SPEEDUP * parallel or (serial - parallel) * scale < min_saved_seconds:
        return 0
    # A worker with less than a second of work would spend most of its time starting.
    max_count = _MAX_WORKER_COUNT if on_gpu else min(_MAX_WORKER_COUNT, int(serial * scale))
    return max(2, min(count, max_count))
