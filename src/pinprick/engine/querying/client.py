"""Sending one batch to the model: counted first, rate-limited and retried."""

import random
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from threading import Event, Lock

import numpy as np

from pinprick.errors import (
    ModelError,
    QueryCapReached,
    RetryableError,
    RunStopped,
    ServerStartingError,
    UnreachableError,
)
from pinprick.labels import Reply
from pinprick.models.base import InputAdjustedError, Model
from pinprick.pixels import Pixels

_INITIAL_BACKOFF = 0.1
_MAX_BACKOFF = 10.0
_MAX_RETRY_AFTER = 600.0
_RETRIES_BEFORE_SPLIT = 2


class QueryCounter:
    """Counts every image sent, and enforces the cap and the rate limit. Thread-safe."""

    def __init__(
        self,
        sent: int = 0,
        cap: int | None = None,
        rate: float | None = None,
        save_count: Callable[[int], None] = lambda sent: None,
    ) -> None:
        self.sent, self.cap, self.rate = sent, cap, rate
        self._save_count = save_count
        self._next_send_time = 0.0
        self._lock = Lock()

    def acquire_queries(self, count: int) -> float:
        """Count `count` images as sent and return 0, or return the seconds to wait first."""
        with self._lock:
            now = time.monotonic()
            if now < self._next_send_time:
                return self._next_send_time - now
            if self.cap is not None and self.sent + count > self.cap:
                raise QueryCapReached(f"the cap of {self.cap:,} queries was reached")
            self._save_count(self.sent + count)
            self.sent += count
            if self.rate is not None:
                self._next_send_time = now + count / self.rate
            return 0.0

    def create_cap_error(self) -> QueryCapReached:
        return QueryCapReached(
            f"no further image's budget fits under the cap of {self.cap:,} queries"
        )

    def refund_queries(self, count: int) -> None:
        with self._lock:
            self.sent -= count
            self._save_count(self.sent)

    def pause_queries(self, seconds: float) -> None:
        """Delay every call, since a server's Retry-After applies to all of them."""
        with self._lock:
            self._next_send_time = max(self._next_send_time, time.monotonic() + seconds)


class PendingQuery:
    """A batch that a GPU is computing. It has the two `Future` methods that the scheduler calls."""

    def __init__(self, wait_for_replies: Callable[[], Sequence[Reply]]) -> None:
        self.result = wait_for_replies

    def cancelled(self) -> bool:
        return False


class ModelClient:
    def __init__(self, model: Model, counter: QueryCounter, retries: int) -> None:
        self.model, self.counter = model, counter
        self.busy_seconds = 0.0
        """Wall-clock time with at least one call in flight, up to the last idle moment."""
        self.stop_event = Event()
        self.create_call_context: Callable[[], AbstractContextManager[object]] = nullcontext
        self._retries = retries
        self._jitter = random.Random()
        self._active_count = self._success_count = 0
        self._max_successful_size = 1
        self._busy_since = 0.0
        self._lock = Lock()

    def query_model(self, images: Sequence[Pixels]) -> Sequence[Reply]:
        replies = self._send_batch(self.model.predict_batch, images)
        self._max_successful_size = max(self._max_successful_size, len(images))
        return replies

    def start_query(self, images: Sequence[Pixels]) -> PendingQuery:
        """Only the time spent starting and waiting counts as busy, not the overlapped time."""
        wait_for_replies = self._send_batch(self.model.start_batch, images)
        return PendingQuery(lambda: self._call_timed(wait_for_replies))

    def _send_batch[T](self, predict: Callable[[Pixels], T], images: Sequence[Pixels]) -> T:
        failure_count = previous_success_count = 0
        while True:
            while delay := self.counter.acquire_queries(len(images)):
                self._sleep_unless_stopped(delay)
            try:
                return self._call_timed(predict, np.array(images))
            except InputAdjustedError:
                continue  # Counted again, but no failure: the adapter has changed its input.
            except ServerStartingError as error:
                if not error.was_sent:
                    self.counter.refund_queries(len(images))
                self._sleep_unless_stopped(error.retry_after)
            except RetryableError as error:
                failure_count += 1
                if isinstance(error, UnreachableError):
                    self.counter.refund_queries(len(images))
                elif self._may_be_too_large(len(images), error, failure_count):
                    raise ModelError(str(error)) from None  # The scheduler splits the batch.
                if failure_count == self._retries // 2 + 1:
                    previous_success_count = self._success_count
                if failure_count > self._retries and self._success_count > previous_success_count:
                    # Other batches still succeed, so these images cause the failure.
                    raise ModelError(str(error)) from None
                self._wait_before_retry(error, failure_count)

    def measure_busy_seconds(self) -> float:
        """Includes calls in flight: with concurrent calls the model may never be idle."""
        with self._lock:
            current = time.perf_counter() - self._busy_since if self._active_count else 0.0
            return self.busy_seconds + current

    def _call_timed[T](self, function: Callable[..., T], *arguments: Pixels) -> T:
        with self._lock:
            if not self._active_count:
                self._busy_since = time.perf_counter()
            self._active_count += 1
        try:
            with self.create_call_context():
                result = function(*arguments)
            self._success_count += 1
            return result
        finally:
            with self._lock:
                self._active_count -= 1
                if not self._active_count:
                    self.busy_seconds += time.perf_counter() - self._busy_since

    def _may_be_too_large(self, size: int, error: RetryableError, failure_count: int) -> bool:
        """Out of memory, a server answers 429 or 500. Retry-After suggests a rate limit instead."""
        retry_count = _RETRIES_BEFORE_SPLIT if error.retry_after is None else self._retries
        return size > self._max_successful_size and failure_count > min(retry_count, self._retries)

    def _wait_before_retry(self, error: RetryableError, failure_count: int) -> None:
        if failure_count > self._retries:
            raise RunStopped(f"{failure_count} tries in a row failed. {error}") from None
        if error.retry_after is not None:
            if error.retry_after > _MAX_RETRY_AFTER:
                raise RunStopped(f"the server's Retry-After is {error.retry_after:.0f} s. {error}")
            self.counter.pause_queries(error.retry_after)
        backoff = min(_MAX_BACKOFF, _INITIAL_BACKOFF * 2 ** min(failure_count - 1, 16))
        self._sleep_unless_stopped(backoff * self._jitter.uniform(0.5, 1))

    def _sleep_unless_stopped(self, seconds: float) -> None:
        if self.stop_event.wait(seconds):
            raise RunStopped("the run is stopping")
