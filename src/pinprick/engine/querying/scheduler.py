"""Packs the requests of many jobs into full batches, and keeps the model busy."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from pinprick.engine.querying.batch_size import BatchSizeTuner, round_batch_size
from pinprick.engine.querying.client import ModelClient, PendingQuery
from pinprick.engine.querying.jobs import Job, QueryRequest
from pinprick.engine.querying.ranking import rank_replies
from pinprick.errors import InvalidReplyError, ModelError, RunStopped
from pinprick.labels import Reply
from pinprick.pixels import Pixels
from pinprick.runs.journal import JournalEntry

_MAX_CONSECUTIVE_FAILURES = 16
_MAX_SUSPENDED_JOBS = 32


class _ActiveJob:
    """A started job and its pending request."""

    __slots__ = ("error", "job", "pending_count", "replies", "request", "reserved_queries")
    request: QueryRequest
    replies: list[Any]
    pending_count: int

    def __init__(self, job: Job) -> None:
        self.job = job
        self.reserved_queries = job.worst_case
        self.error: ModelError | None = None


type _Batch = list[tuple[_ActiveJob, int]]
"""Each query as its job and its index in that job's request."""
type _Call = Future[Sequence[Reply]] | PendingQuery


class _ModelQueue:
    """The queries that wait for one model."""

    def __init__(self, client: ModelClient) -> None:
        self.client = client
        self.queries: deque[tuple[_ActiveJob, int]] = deque()
        self.split_batches: deque[_Batch] = deque()
        """Halves of failed batches, retried so that one bad image fails no other."""


class Scheduler:
    """Jobs run on the calling thread; concurrent model calls run on a thread pool.

    A GPU needs no thread, which would contend for the GIL at every kernel launch: its calls are
    asynchronous, so one batch is built while the device computes another.
    """

    def __init__(
        self,
        client: ModelClient,
        search_client: ModelClient | None,
        tuner: BatchSizeTuner,
        append_journal: Callable[[list[JournalEntry]], None] | None,
        on_step: Callable[[], None],
    ) -> None:
        self._main = _ModelQueue(client)
        self._search = _ModelQueue(search_client) if search_client else self._main
        self._tuner, self._append_journal, self._on_step = tuner, append_journal, on_step
        self._concurrency = min(client.model.concurrency, self._search.client.model.concurrency)
        self._is_asynchronous = self._concurrency == 1 and self._search.client.model.is_accelerated
        if self._is_asynchronous:
            self._concurrency = 2
        self._in_flight: dict[_Call, tuple[_ModelQueue, _Batch]] = {}
        self._completed: SimpleQueue[_Call] = SimpleQueue()
        self._active_jobs: set[_ActiveJob] = set()
        self._suspended_jobs: list[_ActiveJob] = []
        self._next_job: Job | None = None
        self._failure_count = 0

    def run_jobs(self, jobs: Iterable[Job], fail_fast: bool) -> None:
        """Run every job to its end. With `fail_fast`, the first `InvalidReplyError` is raised."""
        self._fail_fast = fail_fast
        remaining = iter(jobs)
        self._main.client.stop_event.clear()
        with ThreadPoolExecutor(self._concurrency, "pinprick") as self._pool:
            try:
                self._start_jobs(remaining)
                while self._active_jobs:
                    if not (self._submit_batch() or self._resume_jobs()):
                        call = self._completed.get()
                        self._complete_batch(*self._in_flight.pop(call), call.result)
                    self._on_step()
                    self._start_jobs(remaining)
            finally:
                self._shut_down()
        if self._next_job is not None:
            raise self._main.client.counter.create_cap_error()

    def _start_jobs(self, jobs: Iterator[Job]) -> None:
        queue_size = self._tuner.size * max(1, self._concurrency - len(self._in_flight))
        while max(len(self._search.queries), len(self._main.queries)) < queue_size:
            if len(self._suspended_jobs) >= _MAX_SUSPENDED_JOBS:
                return
            self._next_job = self._next_job or next(jobs, None)
            if self._next_job is None or not self._fits_under_cap(self._next_job):
                return
            active, self._next_job = _ActiveJob(self._next_job), None
            self._active_jobs.add(active)
            self._advance_job(active, None)

    def _resume_jobs(self) -> bool:
        """Resume the suspended jobs, unless replies in flight may add to them."""
        jobs = self._suspended_jobs
        if self._in_flight and len(jobs) < _MAX_SUSPENDED_JOBS:
            return False
        self._suspended_jobs = []
        for active in jobs:
            self._advance_job(active, [])
        return True

    def _fits_under_cap(self, job: Job) -> bool:
        counter = self._main.client.counter
        if counter.cap is None or not job.worst_case:
            return True
        reserved = sum(active.reserved_queries for active in self._active_jobs)
        return counter.sent + reserved + job.worst_case <= counter.cap

    def _submit_batch(self) -> bool:
        queue = self._main if self._main.queries or self._main.split_batches else self._search
        batch = self._take_batch(queue)
        if not batch:
            return False
        images = [active.request.images[index] for active, index in batch]
        is_only_query = not self._in_flight and not queue.queries and len(batch) == 1
        if self._is_asynchronous:
            self._start_asynchronous_batch(queue, batch, images)
        elif self._concurrency == 1 or (is_only_query and not queue.client.model.is_remote):
            self._complete_batch(queue, batch, lambda: queue.client.query_model(images))
        else:
            future = self._pool.submit(queue.client.query_model, images)
            self._in_flight[future] = (queue, batch)
            future.add_done_callback(self._completed.put)
        return True

    def _start_asynchronous_batch(
        self, queue: _ModelQueue, batch: _Batch, images: Sequence[Pixels]
    ) -> None:
        try:
            call = queue.client.start_query(images)
        except ModelError as error:
            self._handle_failure(queue, batch, error)
        else:
            self._in_flight[call] = (queue, batch)
            self._completed.put(call)

    def _take_batch(self, queue: _ModelQueue) -> _Batch:
        model, queued_count = queue.client.model, len(queue.queries)
        idle_count = self._concurrency - len(self._in_flight)
        size = full_size = min(self._tuner.size, model.max_batch_size or self._tuner.size)
        if idle_count > 0 and queue.split_batches:
            return queue.split_batches.popleft()
        if self._is_asynchronous:
            overlap_count = queued_count // min(size, self._tuner.min_overlap_size)
            idle_count = min(idle_count, overlap_count if self._in_flight else overlap_count or 1)
        if idle_count > 0:
            # With few queries left, a small batch in each slot beats a full one in one slot.
            size = min(size, -(-queued_count // idle_count))
        elif idle_count < 0 or queued_count < size or model.is_remote or self._is_asynchronous:
            # Otherwise one full batch is prefetched, so that no pool thread waits for this one.
            return []
        if model.is_accelerated and size < full_size:
            size = round_batch_size(size)
        return [queue.queries.popleft() for _ in range(size)]

    def _complete_batch(
        self, queue: _ModelQueue, batch: _Batch, get_replies: Callable[[], Sequence[Reply]]
    ) -> None:
        try:
            replies = get_replies()
        except ModelError as error:
            self._handle_failure(queue, batch, error)
        else:
            self._failure_count = 0
            self._journal_replies(batch, replies)
            self._tuner.record_success(len(batch), self._search.client.measure_busy_seconds())
            self._deliver_replies(queue, batch, rank_replies(replies))

    def _handle_failure(self, queue: _ModelQueue, batch: _Batch, error: ModelError) -> None:
        if self._fail_fast and isinstance(error, InvalidReplyError):
            raise error
        self._tuner.record_failure(len(batch))
        if len(batch) > 1:
            queue.split_batches.extend((batch[: len(batch) // 2], batch[len(batch) // 2 :]))
            return
        # Each image counts once, however many of its candidates fail.
        self._failure_count += batch[0][0].error is None
        if self._failure_count > _MAX_CONSECUTIVE_FAILURES:
            raise RunStopped(f"the model keeps failing. {error}") from None
        batch[0][0].error = error
        self._deliver_replies(queue, batch, [None])

    def _deliver_replies(self, queue: _ModelQueue, batch: _Batch, replies: Sequence[Any]) -> None:
        is_reserved = queue is self._main and queue.client.counter.cap is not None
        for (active, index), reply in zip(batch, replies, strict=True):
            if is_reserved and active.reserved_queries:
                active.reserved_queries -= 1
            if active.request.accepts_ranking:
                self._advance_job(active, [reply])
                continue
            active.replies[index] = reply[0] if type(reply) is tuple else reply
            active.pending_count -= 1
            if not active.pending_count:
                self._advance_job(active, active.replies)

    def _advance_job(self, active: _ActiveJob, replies: Any) -> None:
        steps, error, active.error = active.job.steps, active.error, None
        try:
            active.request = request = steps.throw(error) if error else steps.send(replies)
        except StopIteration:
            self._active_jobs.remove(active)
            return
        queue = self._search if request.is_search else self._main
        if request.accepts_ranking:
            queue.queries.append((active, 0))
            return
        active.pending_count = count = len(request.images)
        if not count:
            self._suspended_jobs.append(active)
        active.replies = [None] * count
        queue.queries.extend([(active, index) for index in range(count)])

    def _journal_replies(self, batch: _Batch, replies: Sequence[Any]) -> None:
        if self._append_journal is not None:
            self._append_journal(
                [
                    (active.job.key, active.request.digests[index], reply)
                    for (active, index), reply in zip(batch, replies, strict=True)
                    if active.job.key is not None
                ]
            )

    def _shut_down(self) -> None:
        """Queries in flight are already counted, so wait for their replies and journal them."""
        self._main.client.stop_event.set()
        self._pool.shutdown(wait=False, cancel_futures=True)
        for call, (_, batch) in self._in_flight.items():
            with suppress(Exception):
                if not call.cancelled():
                    self._journal_replies(batch, call.result())
        for active in self._active_jobs:
            active.job.steps.close()
