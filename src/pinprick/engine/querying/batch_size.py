"""Tuning the batch size by timing the run's own batches, which costs no extra query."""

import math
import time

from pinprick.models.base import Model

_INITIAL_BATCH_VALUES = 100_000
_MAX_BATCH_VALUES = 40_000_000
_MAX_BATCH_SIZE = 1024
_WARMUP_SECONDS = 1.0
_TRIAL_SECONDS = 0.25
_TRIAL_BATCHES = 8
_MIN_SPEEDUP = 1.03
# Above this many values a batch dominates memory use, so timing noise must not double it.
_LARGE_BATCH_VALUES = 500_000
_MIN_LARGE_SPEEDUP = 1.15
_LARGE_TRIAL_SECONDS = 1.0
_MIN_MODEL_TIME_FRACTION = 0.4
_INITIAL_GPU_BATCH_VALUES = 20_000_000
# On a smaller batch, launching the kernels takes longer than a GPU needs to run them.
_MIN_OVERLAP_VALUES = 400_000
_MIN_OVERLAP_SIZE = 32


def round_batch_size(size: int) -> int:
    """Round down to 1, 2, 3, 4, 6, 8, 12, ..., so that a GPU plans kernels for few sizes."""
    shift = max(0, size.bit_length() - 2)
    return size >> shift << shift


class BatchSizeTuner:
    """Doubles the size while that raises throughput; if it never did, tries halving.

    On a GPU it starts large, and shrinks only after a failure such as running out of memory.
    """

    def __init__(
        self, model: Model, values_per_image: int, requested: int | None, rate: float | None
    ) -> None:
        max_size = requested or min(_MAX_BATCH_SIZE, max(1, _MAX_BATCH_VALUES // values_per_image))
        # A batch holds at most one second's queries under a rate limit.
        self.max_size = min(max_size, model.max_batch_size or max_size, math.ceil(rate or max_size))
        estimate = 2 ** round(math.log2(min(64, max(2, _INITIAL_BATCH_VALUES / values_per_image))))
        if model.is_accelerated:
            estimate = round_batch_size(max(1, _INITIAL_GPU_BATCH_VALUES // values_per_image))
        self.min_overlap_size = max(_MIN_OVERLAP_SIZE, _MIN_OVERLAP_VALUES // values_per_image)
        """The smallest batch that is worth queuing on a GPU behind another one."""
        self._may_halve = not model.is_accelerated
        self.size = self._initial_size = self._best_size = min(requested or estimate, self.max_size)
        self._factor = None if requested or model.is_remote or rate else 2.0
        self._values_per_image = values_per_image
        self._best_throughput = 0.0
        self._max_successful_size = 0
        self._size_before_failures: int | None = None
        self._start_trial(time.perf_counter() + _WARMUP_SECONDS, 0.0)

    def record_success(self, image_count: int, busy_seconds: float) -> None:
        """`busy_seconds` is the model's total time so far."""
        # The first batch of a size also pays for allocating memory and planning kernels.
        is_new_size = image_count > self._max_successful_size
        self._max_successful_size = max(self._max_successful_size, image_count)
        if self._factor is None:
            return
        now = time.perf_counter()
        if now < self._trial_start or image_count != self.size or is_new_size:
            self._start_trial(max(now, self._trial_start), busy_seconds)
            return
        self._batch_count += 1
        seconds, next_is_large = now - self._trial_start, self._is_large(2 * image_count)
        min_seconds = _LARGE_TRIAL_SECONDS if next_is_large else _TRIAL_SECONDS
        if self._batch_count >= _TRIAL_BATCHES and seconds >= min_seconds:
            model_seconds = busy_seconds - self._initial_busy_seconds
            if next_is_large and model_seconds < _MIN_MODEL_TIME_FRACTION * seconds:
                # The model is not the bottleneck, so a larger batch would only cost memory.
                self.max_size = max(image_count, self._best_size)
            self._choose_next_size(self._batch_count * image_count / seconds, self._factor)
            self._start_trial(now, busy_seconds)

    def record_failure(self, image_count: int) -> None:
        """Shrink after a failure at an untested size; restore it if one image fails alone."""
        if image_count == 1:
            self.size, self._size_before_failures = self._size_before_failures or self.size, None
        elif image_count > self._max_successful_size:
            self._size_before_failures = self._size_before_failures or self.size
            self.size = min(self.size, max(1, self._max_successful_size, image_count // 2))
            self._factor = None

    def _start_trial(self, start_time: float, busy_seconds: float) -> None:
        self._trial_start, self._initial_busy_seconds = start_time, busy_seconds
        self._batch_count = 0

    def _is_large(self, size: int) -> bool:
        return size * self._values_per_image > _LARGE_BATCH_VALUES

    def _choose_next_size(self, throughput: float, factor: float) -> None:
        costs_memory = factor > 1 and self._is_large(self.size)
        min_speedup = _MIN_LARGE_SPEEDUP if costs_memory else _MIN_SPEEDUP
        if improved := throughput > self._best_throughput * min_speedup:
            self._best_size, self._best_throughput = self.size, throughput
        if improved and 1 <= self._best_size * factor <= self.max_size:
            self.size = int(self._best_size * factor)
        elif factor > 1 and self._may_halve and self._best_size == self._initial_size > 1:
            self._factor, self.size = 0.5, self._best_size // 2
        else:
            self._factor, self.size = None, self._best_size
