"""A worker's side of a search: its reports, its lease of queries and its journal."""

import mmap
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from multiprocessing.connection import Connection
from threading import RLock
from typing import Any, cast

import numpy as np

from pinprick.engine.querying.client import QueryCounter
from pinprick.errors import ModelError, RunStopped
from pinprick.labels import Reply
from pinprick.models import Model
from pinprick.parallel.messages import Assignment, Grant, Report, SearchConfig, SharedBatch, Stop
from pinprick.pixels import Image, Pixels
from pinprick.runs.image_store import EncodedImage
from pinprick.runs.journal import Journal, JournalEntry
from pinprick.runs.schema import Record
from pinprick.runs.sent_counts import SentCountFile

_MIN_REPORT_INTERVAL, _MAX_REPORT_INTERVAL = 0.1, 2.0
_INTERVAL_IN_ROUND_TRIPS = 20
"""On a slow network, reports are rare enough to take a twentieth of the worker's time."""


class CoordinatorClient(QueryCounter):
    """As a counter, it sends only queries that the coordinator has counted. Thread-safe."""

    def __init__(self, connection: Connection, config: SearchConfig) -> None:
        super().__init__()
        self.assignments: deque[Assignment] = deque()
        self.leases_blocks = False
        """False under a rate limit or for an endpoint, where each batch needs its own lease."""
        self._connection, self._config = connection, config
        self._count_file = config.count_line and SentCountFile(config.count_line[0])
        self._journal: Journal | None = None
        self._outcomes: list[tuple[Record, Pixels | EncodedImage | None]] = []
        self._journal_entries: list[JournalEntry] = []
        self._final_indices: list[int] = []
        self._saved_final_count = 0
        """How many of `_final_indices` the coordinator has saved."""
        self._lease = self._reported_count = 0
        self._next_report_time = 0.0
        self._needs_images = self._is_stopped = False
        self._report_lock = RLock()

    def acquire_queries(self, count: int) -> float:
        with self._report_lock:
            if count > self._lease and (delay := self.send_report(count).delay):
                # Reporting at least once a second is how a waiting worker learns of a stop.
                return min(1.0, delay)
            self._lease -= count
            self._add_sent_count(count)
            return 0.0

    def refund_queries(self, count: int) -> None:
        with self._report_lock:
            self._add_sent_count(-count)

    def pause_queries(self, seconds: float) -> None:
        self.send_report(pause_seconds=seconds)

    def take_assignment(self) -> Assignment | None:
        # If the last request was refused, the next periodic report repeats it.
        if not self.assignments and not self._needs_images:
            self._needs_images = True
            self.send_report()
        return self.assignments.popleft() if self.assignments else None

    def load_donor(self, index: int, donor_index: int) -> Image:
        donor = self.send_report(donor_key=(index, donor_index)).donor
        assert donor is not None
        return donor

    def add_outcome(
        self, record: Record, example: Pixels | EncodedImage | None, keeps_replies: bool
    ) -> None:
        with self._report_lock:
            self._outcomes.append((record, example))
            if self._journal is not None and not keeps_replies:
                self._final_indices.append(record.index)

    @contextmanager
    def open_journal(self) -> Iterator[None]:
        """The segment is closed whenever the worker is idle, so that it can be ended at once."""
        if self._config.segment_path is None:
            yield
            return
        self._journal = Journal(self._config.segment_path)
        with closing(self._journal):
            yield

    def append_journal(self, entries: list[JournalEntry]) -> None:
        if self._journal is not None:
            self._journal.append_entries(entries)
        else:
            with self._report_lock:
                self._journal_entries += entries

    def report_if_due(self) -> None:
        if time.monotonic() > self._next_report_time:
            self.send_report()
        if self._journal is not None and self._saved_final_count:
            with self._report_lock:
                for index in self._final_indices[: self._saved_final_count]:
                    self._journal.discard_replies((self._config.purpose, index))
                del self._final_indices[: self._saved_final_count]
                self._saved_final_count = 0

    def send_report(self, required_count: int = 0, **requests: Any) -> Grant:
        """Raises `RunStopped` once the coordinator has stopped the run."""
        with self._report_lock:
            if not self._is_stopped:
                start_time = time.monotonic()
                self._connection.send(self.create_report(required_count, **requests))
                grant: Grant | Stop = self._connection.recv()
                now = time.monotonic()
                interval = max(_MIN_REPORT_INTERVAL, _INTERVAL_IN_ROUND_TRIPS * (now - start_time))
                self._next_report_time = now + min(interval, _MAX_REPORT_INTERVAL)
                if isinstance(grant, Grant):
                    self._lease, self._saved_final_count = grant.lease, len(self._final_indices)
                    self.assignments += grant.assignments
                    self._needs_images &= not grant.assignments or "batch" in requests
                    return grant
            self._is_stopped = True
            raise RunStopped("the run is stopping")

    def create_report(self, required_count: int = 0, **fields: Any) -> Report:
        block_size = 2 * (self.sent - self._reported_count + required_count) * self.leases_blocks
        report = Report(
            self._outcomes,
            self._journal_entries,
            self.sent,
            (required_count, max(required_count, block_size)),
            self._needs_images,
            **fields,
        )
        self._outcomes, self._journal_entries, self._lease = [], [], 0
        self._reported_count = self.sent
        return report

    def close(self) -> None:
        if self._count_file:
            self._count_file.close()

    def _add_sent_count(self, count: int) -> None:
        self.sent += count
        if self._count_file and self._config.count_line:
            self._count_file.write_count(self._config.count_line[1], self.sent)


class SharedMemoryModel(Model):
    """Stands for a model in the coordinator's process, which also counts its queries."""

    def __init__(
        self, client: CoordinatorClient, memory: mmap.mmap, is_search: bool = False
    ) -> None:
        self._client, self._memory, self._is_search = client, memory, is_search

    def predict_batch(self, batch: Pixels) -> Sequence[Reply]:
        np.ndarray(batch.shape, batch.dtype, self._memory)[:] = batch
        request = SharedBatch(len(batch), batch.dtype.str, self._is_search)
        parts = self._client.send_report(batch=request).replies
        if isinstance(parts, ModelError):
            raise parts
        widths = {part.shape[1:] if isinstance(part, np.ndarray) else None for part in parts}
        if len(widths) == 1 and None not in widths:
            return cast(Sequence[Reply], np.concatenate(cast(Any, parts)))
        return [reply for part in parts for reply in part]
