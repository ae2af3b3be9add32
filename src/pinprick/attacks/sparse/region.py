"""The pixels that a sparse perturbation may occupy."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pinprick.attacks.protocol import Task
from pinprick.pixels import Image

type Array = NDArray[Any]


class Region:
    def __init__(self, task: Task) -> None:
        self.image = task.image
        self.mask = np.ones(task.image.shape[1:], bool) if task.mask is None else task.mask
        self.pixel_count = int(self.mask.sum())
        self._spans = [np.flatnonzero(self.mask.any(axis))[[0, -1]] for axis in (1, 0)]

    def normalize_coordinates(self, axis: int, coordinates: Array) -> Array:
        """Map rows (`axis=0`) or columns so that the mask's bounding box spans -0.5 to 0.5."""
        first, last = self._spans[axis]
        return np.asarray((coordinates - (first + last) / 2) / (last - first + 1))

    def compute_center_prior(self, rows: Array, columns: Array, spread: float) -> Array:
        """Return a Gaussian weight on the grid, because objects tend to be near the center."""
        y, x = self.normalize_coordinates(0, rows), self.normalize_coordinates(1, columns)
        return np.asarray(np.exp(-np.add.outer(y**2, x**2) / (2 * spread**2)))

    def paste_patch(self, image: Image, content: Array, position: Array) -> Image:
        """Return a copy of `image` with `content` at (top, left), except outside the mask."""
        (top, left), side = position, content.shape[-1]
        window = np.s_[..., top : top + side, left : left + side]
        result = image.copy()
        np.copyto(result[window], content, where=self.mask[window])
        return result


class IndexSampler:
    """Draws flat indices in proportion to `weights`."""

    def __init__(self, weights: Array, rng: np.random.Generator) -> None:
        self._totals, self._rng = weights.cumsum(dtype=np.float64), rng

    def sample_indices(self, *shape: int) -> Array:
        return self._totals.searchsorted(self._rng.random(shape) * self._totals[-1], "right")
