"""A model wrapper that attributes each of a peer's queries to the image under attack."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from pinprick.pixels import Image
from pinprick.threat import Threat


class BudgetExhausted(Exception):
    """Stops a peer's attack, since peers limit steps rather than queries."""


@dataclass
class ImageStats:
    """Every query within the budget counts, whether or not the peer returns it."""

    query_count: int = 0
    min_distance: float = math.inf
    fooled_at: int | None = None


class QueryCounter(torch.nn.Module):
    def __init__(
        self,
        model: Callable[[torch.Tensor], torch.Tensor],
        images: Image,
        labels: np.ndarray,
        threat: Threat,
        budget: int,
    ) -> None:
        super().__init__()
        self.model, self.images, self.labels = model, images, labels
        self.threat, self.budget = threat, budget
        self.image_stats = [ImageStats() for _ in images]
        self.total_queries = 0
        self.overhead_seconds = 0.0
        """Time spent counting, which is subtracted from the peer's time."""
        # Peers infer the device from the first parameter.
        self.dummy_parameter = torch.nn.Parameter(torch.zeros(1), requires_grad=False)
        self.eval()

    def forward(self, batch: torch.Tensor) -> torch.Tensor:
        start = time.perf_counter()
        batch = batch.float()  # Under NumPy 2, some of ART's queries are float64.
        queries = batch.numpy()
        indices = self._find_image_indices(queries)
        if all(self.image_stats[index].query_count >= self.budget for index in indices):
            raise BudgetExhausted
        model_start = time.perf_counter()
        logits = self.model(batch)
        model_end = time.perf_counter()
        self.total_queries += len(queries)
        for index, query, label in zip(indices, queries, logits.argmax(1).tolist(), strict=True):
            self._record_query(index, query, label)
        self.overhead_seconds += model_start - start + time.perf_counter() - model_end
        return logits

    def _find_image_indices(self, queries: Image) -> list[int]:
        """A batch covers one image, or all in order, or (Square) a subset, matched by distance."""
        if len(self.images) == 1:
            return [0] * len(queries)
        if len(queries) == len(self.images):
            return list(range(len(queries)))
        distances = torch.cdist(*(torch.from_numpy(x).flatten(1) for x in (queries, self.images)))
        return distances.argmin(1).tolist()

    def _record_query(self, index: int, query: Image, label: int) -> None:
        stats, image = self.image_stats[index], self.images[index]
        # As in pinprick's budget, the clean image is not counted.
        if stats.query_count >= self.budget or np.array_equal(query, image):
            return
        stats.query_count += 1
        if label != self.labels[index]:
            stats.min_distance = min(stats.min_distance, self.threat.distance(query, image))
            # Peers project L2 candidates onto the sphere, so allow for rounding error.
            is_within_eps = self.threat.is_within_limit(stats.min_distance * (1 - 1e-5))
            if stats.fooled_at is None and is_within_eps:
                stats.fooled_at = stats.query_count
