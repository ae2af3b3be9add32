"""The coordinator of a search pass: it assigns images, leases queries and saves outcomes."""

import math
import mmap
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from pinprick.engine.querying.client import ModelClient, QueryCounter
from pinprick.engine.querying.jobs import count_unsent_queries
from pinprick.engine.search.stage import AttackStage, SearchPass
from pinprick.errors import RunStopped
from pinprick.parallel.messages import Assignment, Grant, Report, SearchConfig, Stop
from pinprick.parallel.model_server import ModelServer
from pinprick.parallel.pool import WorkerHandle, WorkerPool
from pinprick.parallel.process_pool import ProcessPool, ProcessWorker
from pinprick.runs.schema import Record
from pinprick.runs.sent_counts import SentCountFile, read_counts
from pinprick.runs.store import STORAGE_ERRORS

_POLL_TIMEOUT = 0.05
_MIN_ASSIGNMENT_COUNT, _MAX_ASSIGNMENT_COUNT = 8, 64
_BATCHES_IN_PROGRESS = 4
"""For a model in this process: one running, one queued, and two that the workers are building."""
_CAP_RETRY_SECONDS = 0.01


@dataclass
class _WorkerState:
    records: dict[int, Record] = field(default_factory=dict)
    """Its unfinished images."""
    granted_count: int = 0
    """The queries that the counter includes for this worker."""
    spare_count: int = 0
    """The part of its lease that no batch needed yet."""
    config: SearchConfig | None = None
    memory: mmap.mmap | None = None


class Coordinator:
    def __init__(
        self,
        pool: WorkerPool,
        stage: AttackStage,
        search: SearchPass,
        config: SearchConfig,
        serves_model: bool,
    ) -> None:
        """With `serves_model` the workers have no model, and pass their batches to this process."""
        self._pool, self._stage, self._search, self._config = pool, stage, search, config
        self._counter, self._store = stage.executor.counter, stage.store
        self._worker_count, self._serves_model = len(pool.workers), serves_model
        self._unassigned = deque(search.records)
        self._unfinished_count = len(search.records)
        self._states: dict[WorkerHandle, _WorkerState] = {}
        self._reserved_queries: dict[int, int] = {}
        """Under a cap, the worst case of each assigned image."""
        self._servers: list[ModelServer] = []
        self._count_file: SentCountFile | None = None
        self._inputs = stage.inputs
        if config.image_loader is not None:
            sample = copy(stage.inputs.sample)
            sample.data = replace(sample.data, load_image=lambda index: np.empty(0, np.uint8))
            self._inputs = replace(stage.inputs, sample=sample)

    def run_search(self) -> None:
        with ExitStack() as cleanup:
            if self._serves_model:
                self._open_servers(cleanup)
            elif isinstance(self._pool, ProcessPool):
                delegation = self._store.delegate_sent_count(lambda: self._counter.sent)
                self._count_file = cleanup.enter_context(delegation)
            try:
                while self._unfinished_count or self._pool.list_workers("busy"):
                    self._run_step()
            except BaseException:
                try:
                    with suppress(RunStopped, *STORAGE_ERRORS):
                        self._stop_workers()
                finally:
                    self._pool.close()
                    for state in self._states.values():
                        self._settle_final_count(state)
                raise

    def _open_servers(self, cleanup: ExitStack) -> None:
        executor, settings = self._stage.executor, self._config.settings
        clients = [executor.client]
        if search_copy := executor.models.search_copy:
            clients.append(ModelClient(search_copy, QueryCounter(), settings.retries))
        for client in clients:
            server = ModelServer(client, settings, self._config.shape)
            self._servers.append(cleanup.enter_context(closing(server)))
        self._capacity = self._divide_batches(self._servers[-1].tuner.max_size)
        update = {"batch_size": self._capacity, "rate": None}
        self._config = self._config._replace(settings=settings.model_copy(update=update))

    def _divide_batches(self, batch_size: int) -> int:
        return math.ceil(_BATCHES_IN_PROGRESS * batch_size / self._worker_count)

    def _run_step(self) -> None:
        if self._unassigned:
            self._start_idle_workers()
        timeout = 0 if any(server.is_busy for server in self._servers) else _POLL_TIMEOUT
        for worker, message in self._pool.receive_messages(timeout):
            if message is None:
                self._recover_images(worker)
            elif error := self._record_message(worker, message):
                raise error
            elif worker.state == "busy":
                self._answer_report(worker, message)
        for server in self._servers:
            request_count = sum(other.request_count for other in self._servers)
            is_building = len(self._pool.list_workers("busy")) > request_count
            for worker, replies in server.run_step(is_building):
                if worker in self._states:
                    worker.send_message(Grant(self._assign_images(worker), replies=replies))
        self._stage.progress.report_if_due()

    def _start_idle_workers(self) -> None:
        for worker in self._pool.list_workers("idle"):
            state = self._states.setdefault(worker, _WorkerState())
            if assignments := self._assign_images(worker):
                config = None if state.config else self._create_config(worker, state)
                worker.state = "busy"
                worker.send_message(Grant(assignments, config))
            elif not self._pool.list_workers("busy"):
                raise self._counter.create_cap_error()

    def _create_config(self, worker: WorkerHandle, state: _WorkerState) -> SearchConfig:
        config = self._config
        if isinstance(worker, ProcessWorker):
            config = config._replace(segment_path=self._store.create_segment_path())
            if self._servers:
                # Pages that 8-bit pixels leave untouched take no memory.
                byte_count = self._capacity * math.prod(config.shape) * np.float32().itemsize
                state.memory = worker.allocate_memory(byte_count)
        if file := self._count_file:
            config = config._replace(count_line=(file.path.resolve(), file.append_line()))
        state.config = config
        return config

    def _assign_images(self, worker: WorkerHandle) -> list[Assignment]:
        """The next images, up to an even share, as far as their whole budgets fit under the cap."""
        records, counter = self._states[worker].records, self._counter
        if self._servers:
            limit = self._divide_batches(self._servers[-1].tuner.size)
        else:
            growth = min(max(len(records), _MIN_ASSIGNMENT_COUNT), _MAX_ASSIGNMENT_COUNT)
            limit = len(records) + growth
        limit = min(limit, math.ceil(self._unfinished_count / self._worker_count))
        assignments = []
        while self._unassigned and len(records) < limit:
            record = self._unassigned[0]
            saved_replies = self._store.read_journal((self._search.purpose, record.index))
            if counter.cap is not None:
                count = count_unsent_queries(self._search.sequence.worst_case, saved_replies)
                if counter.sent + sum(self._reserved_queries.values()) + count > counter.cap:
                    break
                self._reserved_queries[record.index] = count
            records[record.index] = self._unassigned.popleft()
            image = self._inputs.load_input(record)
            portable_image = image._replace(donors=(), surrogates=())
            assignments.append(Assignment(portable_image, saved_replies, len(image.donors)))
        return assignments

    def _record_message(
        self, worker: WorkerHandle, report: Report | BaseException
    ) -> BaseException | None:
        """Save a worker's results. Returns the error that stopped it, if any."""
        if isinstance(report, BaseException):
            worker.state = "idle"
            return report
        state = self._states[worker]
        if report.seconds is not None:
            worker.state = "idle"
            self._add_seconds(*report.seconds)
        self._end_lease(state, report.sent_count)
        if report.journal_entries:
            self._store.append_journal(report.journal_entries)
        for record, example in report.outcomes:
            self._search.on_outcome(record, example)
            del state.records[record.index]
            self._reserved_queries.pop(record.index, None)
            self._unfinished_count -= 1
            self._pool.loss_count = 0
        return report.error

    def _answer_report(self, worker: WorkerHandle, report: Report) -> None:
        state = self._states[worker]
        if batch := report.batch:
            pixels = np.ndarray((batch.size, *self._config.shape), batch.dtype, state.memory)
            self._servers[batch.is_search].add_request(worker, pixels)
            return
        if report.pause_seconds:
            self._counter.pause_queries(report.pause_seconds)
        donor = None
        if report.donor_key is not None:
            index, donor_index = report.donor_key
            donor = self._inputs.donors.get_donors(state.records[index].target)[donor_index]
        assignments = self._assign_images(worker) if report.needs_images else []
        lease, delay = self._lease_queries(state, *report.lease_range)
        worker.send_message(Grant(assignments, None, lease, delay, donor))

    def _lease_queries(self, state: _WorkerState, minimum: int, size: int) -> tuple[int, float]:
        """Returns the size of the lease, or 0 and the seconds to wait."""
        counter, progress = self._counter, self._stage.progress
        if counter.cap is not None:
            available = counter.cap - counter.sent
            if available < minimum <= available + progress.leased_count:
                return 0, _CAP_RETRY_SECONDS  # Other workers may return part of their leases.
            size = max(minimum, min(size, available // (2 * self._worker_count)))
        if size and (delay := counter.acquire_queries(size)):
            return 0, delay
        state.granted_count += size
        state.spare_count = size - minimum
        progress.leased_count += state.spare_count
        return size, 0.0

    def _end_lease(self, state: _WorkerState, sent_count: int) -> None:
        if sent_count != state.granted_count:
            self._counter.refund_queries(state.granted_count - sent_count)
        self._stage.progress.leased_count -= state.spare_count
        state.granted_count, state.spare_count = sent_count, 0

    def _settle_final_count(self, state: _WorkerState) -> None:
        """For an ended worker. On a cluster its last lease stays counted, as it may be spent."""
        line = state.config and state.config.count_line
        self._end_lease(state, read_counts(line[0])[line[1]] if line else state.granted_count)

    def _recover_images(self, worker: WorkerHandle) -> None:
        if (state := self._states.pop(worker, None)) is None:
            return
        self._settle_final_count(state)
        if state.config and state.config.segment_path:
            self._store.merge_segment(state.config.segment_path)
        self._unassigned.extendleft(reversed(state.records.values()))
        for index in state.records:
            self._reserved_queries.pop(index, None)

    def _add_seconds(self, model_seconds: float, *surrogate_seconds: float) -> None:
        """Times are averaged over workers, so that they compare with the run's wall-clock time."""
        executor = self._stage.executor
        if not self._servers:
            executor.client.busy_seconds += model_seconds / self._worker_count
        surrogates: Sequence[Any] = executor.models.surrogates
        for surrogate, seconds in zip(surrogates, surrogate_seconds, strict=True):
            surrogate.seconds += seconds / self._worker_count

    def _stop_workers(self) -> None:
        """Allow no new lease, and save the replies to the queries that are already counted."""
        for server in self._servers:
            for worker, replies in server.drain_batches():
                if worker in self._states:
                    worker.send_message(Grant(replies=replies))
        for worker in self._pool.list_workers("busy"):
            worker.send_message(Stop())
        while self._pool.list_workers("busy"):
            for worker, message in self._pool.receive_messages(_POLL_TIMEOUT, replace_lost=False):
                if message is not None:
                    self._record_message(worker, message)
