"""The model as the coordinator of a cluster queries it, so that its own machine needs no GPU."""

from collections.abc import Sequence

import numpy as np

from pinprick.errors import RetryableError
from pinprick.labels import Reply
from pinprick.models import Model
from pinprick.models.wrappers import ModelWrapper
from pinprick.parallel.messages import Predict
from pinprick.parallel.pool import WorkerPool
from pinprick.pixels import Pixels


class ClusterModel(ModelWrapper):
    """Has the metadata of the local copy, and divides each batch among the idle workers."""

    def __init__(self, wrapped: Model, pool: WorkerPool) -> None:
        super().__init__(wrapped)
        self.runtime, self._pool = pool.runtime or wrapped.runtime, pool
        self.concurrency, self.is_accelerated = 1, False

    def wrap_model(self, other: Model) -> Model:
        return other

    def predict_batch(self, batch: Pixels) -> Sequence[Reply]:
        part_count = min(len(batch), len(self._pool.list_workers("idle")) or 1)
        messages = map(Predict, np.array_split(batch, part_count))
        answers = dict(self._pool.map_messages(messages, retry=False))
        replies: list[Reply] = []
        for _, answer in sorted(answers.items()):
            if answer is None:
                raise RetryableError("A worker was lost.")
            if isinstance(answer, BaseException):
                raise answer
            replies.extend(answer)
        return replies
