"""The one route to the model, for every stage, `verify` and the workers."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np

from pinprick.engine.config import RunModels
from pinprick.engine.querying.batch_size import BatchSizeTuner
from pinprick.engine.querying.client import ModelClient, QueryCounter
from pinprick.engine.querying.jobs import (
    Job,
    query_once,
)
from pinprick.engine.querying.scheduler import Scheduler
from pinprick.errors import ModelError
from pinprick.labels import Reply
from pinprick.pixels import Pixels
from pinprick.runs.journal import JournalEntry
from pinprick.settings import Settings

_HEAP_RESERVE_BYTES = 31 * 2**20


class QueryExecutor:
    """Owns the query counter, retries, batching and the journal."""

    def __init__(
        self,
        models: RunModels,
        settings: Settings,
        shape: Sequence[int],
        counter: QueryCounter,
        append_journal: Callable[[list[JournalEntry]], None] | None = None,
        on_step: Callable[[], None] = lambda: None,
    ) -> None:
        # glibc keeps free memory up to twice the largest block it has unmapped (mallopt(3), at
        # most 32 MiB). Otherwise each candidate of a large image is page-faulted in again.
        np.empty(_HEAP_RESERVE_BYTES, np.uint8)
        self.models, self.counter = models, counter
        self.client = ModelClient(models.model, counter, settings.retries)
        copy = models.search_copy
        self._search_client = ModelClient(copy, QueryCounter(), settings.retries) if copy else None
        self._tuner = BatchSizeTuner(
            models.model, math.prod(shape), settings.batch_size, settings.rate
        )
        self._append_journal = append_journal
        self._on_step = on_step

    @property
    def model_seconds(self) -> float:
        return max(client.busy_seconds for client in (self.client, self._search_client) if client)

    def run_jobs(self, jobs: Iterable[Job], *, fail_fast: bool = False) -> None:
        scheduler = Scheduler(
            self.client, self._search_client, self._tuner, self._append_journal, self._on_step
        )
        scheduler.run_jobs(jobs, fail_fast)

    def query_images(
        self, images: Iterable[Pixels], on_reply: Callable[[int, Reply | ModelError], None]
    ) -> None:
        """Call `on_reply(index, reply)` for each image, in any order. Nothing is journaled."""
        self.run_jobs(
            Job(query_once(pixels, partial(on_reply, index))) for index, pixels in enumerate(images)
        )
