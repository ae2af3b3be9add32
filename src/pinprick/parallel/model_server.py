"""Answering the workers' batches with a model that stays in the coordinator's process."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np

from pinprick.engine.querying.batch_size import BatchSizeTuner, round_batch_size
from pinprick.engine.querying.client import ModelClient
from pinprick.errors import ModelError
from pinprick.labels import Reply
from pinprick.pixels import Pixels
from pinprick.settings import Settings

_POLL_SECONDS = 0.0002


@dataclass(slots=True)
class _Request:
    owner: Any
    pixels: Pixels
    """A view of the owner's shared memory."""
    unanswered_count: int
    parts: dict[int, Sequence[Reply]] = field(default_factory=dict)
    """By the index of their first row."""
    error: ModelError | None = None


type _Slice = tuple[_Request, int, int]
type Answer = tuple[Any, list[Sequence[Reply]] | ModelError]
"""A request's owner, and its replies in consecutive parts."""


class _SlicedBatch:
    """`np.array` gathers it in a single copy, with no work per image."""

    def __init__(self, slices: Sequence[_Slice]) -> None:
        self._parts = [request.pixels[start:stop] for request, start, stop in slices]

    def __len__(self) -> int:
        return sum(map(len, self._parts))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Pixels:
        return np.concatenate(self._parts, dtype=dtype)


class ModelServer:
    """Packs requests into batches. Its work is per request, never per query."""

    def __init__(self, client: ModelClient, settings: Settings, shape: Sequence[int]) -> None:
        model, value_count = client.model, math.prod(shape)
        self.client = client
        # A GPU computes one batch while the next is transferred and queued.
        self._max_in_flight = max(model.concurrency, 1 + model.is_accelerated)
        self.tuner = BatchSizeTuner(model, value_count, settings.batch_size, settings.rate)
        self._threads = ThreadPoolExecutor(model.concurrency, "pinprick")
        self._queue: deque[_Slice] = deque()
        self._isolated: deque[_Slice] = deque()
        """The slices of a failed batch, retried alone so that a bad image fails no other's."""
        self._in_flight: deque[tuple[Future[Sequence[Reply]], list[_Slice]]] = deque()
        self._is_waiting = False
        self.request_count = 0
        """Unanswered requests."""
        client.stop_event.clear()

    @property
    def is_busy(self) -> bool:
        """Whether `run_step` can make progress without a new request."""
        return bool(self._isolated or self._in_flight or (self._queue and not self._is_waiting))

    def add_request(self, owner: Any, pixels: Pixels) -> None:
        self.request_count += 1
        self._queue.append((_Request(owner, pixels, len(pixels)), 0, len(pixels)))

    def run_step(self, expects_requests: bool) -> Iterator[Answer]:
        """Start a batch if there is room, and yield the answers that are complete."""
        is_full = len(self._in_flight) >= self._max_in_flight
        if not is_full and (slices := self._take_slices(expects_requests)):
            self._in_flight.append((self._start_batch(slices), slices))
        elif self._in_flight:
            wait([self._in_flight[0][0]], 0.1 if is_full else _POLL_SECONDS)
        while self._in_flight and self._in_flight[0][0].done():
            self._is_waiting = False
            yield from self._complete_batch(*self._in_flight.popleft())

    def drain_batches(self) -> Iterator[Answer]:
        """Batches in flight are counted, so their replies are still delivered."""
        with suppress(Exception):
            # A worker receives replies only for a whole request.
            if self._queue and self._queue[0][1]:
                request, start, stop = self._queue.popleft()
                for first in range(start, stop, self.tuner.size):
                    slices = [(request, first, min(stop, first + self.tuner.size))]
                    self._in_flight.append((self._start_batch(slices), slices))
        self.client.stop_event.set()
        while self._in_flight:
            with suppress(Exception):
                yield from self._complete_batch(*self._in_flight.popleft())

    def close(self) -> None:
        self._threads.shutdown()

    def _take_slices(self, expects_requests: bool) -> list[_Slice]:
        if self._isolated:
            request, start, stop = self._isolated.popleft()
            end = start + round_batch_size(stop - start)
            if self.client.model.is_accelerated and end < stop:
                self._isolated.appendleft((request, end, stop))
                stop = end
            return [(request, start, stop)]
        size = sum(stop - start for _, start, stop in self._queue)
        self._is_waiting = False
        if self.client.model.is_accelerated and size < self.tuner.size:
            # A small batch costs as many kernel launches as a large one.
            may_grow = expects_requests or bool(self._in_flight)
            self._is_waiting = may_grow and size < self.tuner.min_overlap_size
            size = 0 if self._is_waiting else round_batch_size(size)
        size, slices = min(size, self.tuner.size), []
        while size:
            request, start, stop = self._queue.popleft()
            if stop - start > size:
                self._queue.appendleft((request, start + size, stop))
                stop = start + size
            slices.append((request, start, stop))
            size -= stop - start
        return slices

    def _start_batch(self, slices: list[_Slice]) -> Future[Sequence[Reply]]:
        client, batch = self.client, cast(Sequence[Pixels], _SlicedBatch(slices))
        if client.model.concurrency > 1:
            return self._threads.submit(client.query_model, batch)
        future: Future[Sequence[Reply]] = Future()
        try:
            if client.model.is_accelerated:
                # The model is called on this thread; the other only waits for the device.
                return self._threads.submit(client.start_query(batch).result)
            future.set_result(client.query_model(batch))
        except ModelError as error:
            future.set_exception(error)
        return future

    def _complete_batch(
        self, future: Future[Sequence[Reply]], slices: list[_Slice]
    ) -> Iterator[Answer]:
        size = len(_SlicedBatch(slices))
        try:
            replies = future.result()
        except ModelError as error:
            self.tuner.record_failure(size)
            if len(slices) > 1:
                self._isolated += slices
                return
            slices[0][0].error, replies = error, []
        else:
            self.tuner.record_success(size, self.client.measure_busy_seconds())
        offset = 0
        for request, start, stop in slices:
            request.parts[start] = replies[offset : offset + stop - start]
            offset += stop - start
            request.unanswered_count -= stop - start
            if not request.unanswered_count:
                self.request_count -= 1
                parts = [request.parts[row] for row in sorted(request.parts)]
                yield request.owner, request.error or parts
