"""Square Attack: the random search, its size schedule and the proposal sampler for each norm."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain, repeat
from typing import Annotated, Literal

import numpy as np
from pydantic import Field, PositiveInt

from pinprick.attacks.losses import LossName, compute_loss
from pinprick.attacks.protocol import Search, Task, attack
from pinprick.errors import InputError
from pinprick.pixels import Image, Pixels

type Window = tuple[slice, slice, slice]

_SCHEDULE_MILESTONES = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)
"""The iterations after which the square's area is halved, for a horizon of 10,000."""

_MAX_RESAMPLES = 32
_TILES_PER_AXIS = 5
_RANDOM_BLOCK_SIZE = 128


@attack("square", norms=("linf", "l2"), needs_scores=True, fixed_radius=True, paced_by_budget=True)
def square(
    task: Task,
    rng: np.random.Generator,
    *,
    loss: LossName | None = None,
    fraction: Annotated[float, Field(gt=0, le=1)] | None = None,
    horizon: PositiveInt | None = None,
    start: Literal["pattern", "clean"] = "pattern",
    update: Literal["full", "uniform"] = "full",
) -> Search:
    """Random search that resamples one square window of the perturbation per query.

    Andriushchenko, Croce, Flammarion and Hein, "Square Attack: a query-efficient black-box
    adversarial attack via random search", ECCV 2020.

    Options:
    - `loss`: "margin" (the untargeted default) or "cross-entropy" (the targeted default).
    - `fraction`: p, the initial fraction of pixels in a square. The default is 0.1 under L2; under
      L-infinity it is 0.3 for images of up to 64x64 pixels and 0.05 otherwise.
    - `horizon`: N, the number of iterations to which the schedule of p is scaled; by default the
      budget. The paper uses 10,000.
    - `start`: "pattern" initializes with the paper's vertical stripes (L2: tiles), "clean" with a
      zero perturbation.
    - `update`: "full" is the paper's update. "uniform" (L-infinity only) adds a uniform offset of
      up to twice the radius per channel; with `start="clean"` it is a common simplified variant.

    Score-based: each iteration uses one query.

    Departures from the paper:
    - Squares may cover the last row and column, which the reference implementation never updates.
    - A square is cropped if it exceeds the image's height or width.
    - Under L2 the perturbation's norm equals the radius after clipping and quantization instead of
      before.
    """
    sampler: SquareSampler
    if task.threat.norm == "linf":
        sampler = (UniformSampler if update == "uniform" else LinfSampler)(task, rng)
    elif update == "uniform":
        raise InputError(
            f"attack='square': update='uniform' requires norm='linf', not {task.threat.norm!r}. "
            "Remove the option."
        )
    else:
        sampler = L2Sampler(task, rng)
    pixel_count = math.prod(task.image.shape[1:])
    default_fraction = 0.1 if task.threat.norm == "l2" else 0.3 if pixel_count <= 64 * 64 else 0.05
    initial_area = (fraction or default_fraction) * pixel_count

    best_image = sampler.sample_initial_image() if start == "pattern" else sampler.get_clean_image()
    best_loss = compute_loss((yield best_image), task, loss)
    for side in generate_side_lengths(horizon or task.budget, initial_area):
        candidate = sampler.sample_candidate(best_image, side)
        candidate_loss = compute_loss((yield candidate), task, loss)
        if candidate_loss < best_loss:
            best_image, best_loss = candidate, candidate_loss


def generate_side_lengths(horizon: int, initial_area: float) -> Iterator[int]:
    """Return the side length of each iteration's square, without end."""
    stages, start = [], 0
    for milestone in _SCHEDULE_MILESTONES:
        # The first iteration i with 10,000 * i // horizon > milestone.
        stop = -(-(milestone + 1) * horizon // 10_000)
        stages.append(repeat(round(math.sqrt(initial_area)), stop - start))
        start, initial_area = stop, initial_area / 2
    return chain(*stages, repeat(round(math.sqrt(initial_area))))


class SquareSampler(ABC):
    """The initialization and the proposal distribution for one norm."""

    def __init__(self, task: Task, rng: np.random.Generator) -> None:
        self.image, self.threat, self.rng = task.image, task.threat, rng
        self.shape = task.image.shape

    def get_clean_image(self) -> Pixels:
        return self.image

    @abstractmethod
    def sample_initial_image(self) -> Pixels: ...

    @abstractmethod
    def sample_candidate(self, best_image: Pixels, side: int) -> Pixels:
        """Return a copy of `best_image` updated in a window of about `side` x `side` pixels."""

    def _sample_window(self, side: int) -> Window:
        return slice(None), *self._locate_square(side, self.rng.random(), self.rng.random())

    def _locate_square(self, side: int, y: float, x: float) -> tuple[slice, slice]:
        """Return the rows and columns of the square at the relative position (y, x) in [0, 1)."""
        _, height, width = self.shape
        rows = (side if side < height else height - 1) or 1
        columns = (side if side < width else width - 1) or 1
        top, left = int(y * (height - rows + 1)), int(x * (width - columns + 1))
        return slice(top, top + rows), slice(left, left + columns)

    def _sample_sign_mask(self, columns: int = 1) -> Pixels:
        """Sample a Bernoulli(0.5) mask of shape (channels, 1, `columns`); True means positive."""
        return self.rng.random((len(self.image), 1, columns)) < 0.5


class LinfSampler(SquareSampler):
    """Sets each pixel to its lower or upper bound. The bounds are quantized once, in advance."""

    def __init__(self, task: Task, rng: np.random.Generator) -> None:
        super().__init__(task, rng)
        self._lower = self.threat.as_sent(self.image - self.threat.radius)
        self._upper = self.threat.as_sent(self.image + self.threat.radius)
        # The stream of `rng.random()`, drawn lazily in blocks, at a tenth of the cost per number.
        blocks = (rng.random(_RANDOM_BLOCK_SIZE).data for _ in repeat(None))
        self._uniforms: Iterator[float] = chain.from_iterable(blocks)

    def get_clean_image(self) -> Pixels:
        return self.threat.as_sent(self.image)

    def sample_initial_image(self) -> Pixels:
        return np.where(self._sample_sign_mask(self.image.shape[2]), self._upper, self._lower)

    def sample_candidate(self, best_image: Pixels, side: int) -> Pixels:
        uniforms, candidate = self._uniforms, best_image.copy()
        rows, columns = self._locate_square(side, next(uniforms), next(uniforms))
        corner = 0, rows.start, columns.start
        # The loop is bounded because a radius below the pixel precision never changes the patch.
        for _ in range(_MAX_RESAMPLES):
            for channel in range(len(candidate)):
                bound = self._upper if next(uniforms) < 0.5 else self._lower
                window = channel, rows, columns
                candidate[window] = bound[window]
            # One pixel usually settles it, and is far cheaper to compare than the square.
            if candidate.item(corner) != best_image.item(corner) or (
                candidate[:, rows, columns].tobytes() != best_image[:, rows, columns].tobytes()
            ):
                break
        candidate.setflags(write=False)  # The engine does not copy a read-only candidate.
        return candidate


class UniformSampler(SquareSampler):
    """The L-infinity sampler for `update="uniform"`: pixels may lie between their bounds."""

    def sample_initial_image(self) -> Pixels:
        sign_mask = self._sample_sign_mask(self.image.shape[2])
        return self.threat.project(self.image, np.where(sign_mask, np.float32(1), np.float32(-1)))

    def sample_candidate(self, best_image: Pixels, side: int) -> Pixels:
        perturbation = best_image - self.image
        offsets = self.rng.uniform(-2, 2, (len(perturbation), 1, 1)) * self.threat.radius
        perturbation[self._sample_window(side)] += offsets
        return self.threat.project(self.image, perturbation)


class L2Sampler(SquareSampler):
    def sample_initial_image(self) -> Pixels:
        perturbation = np.zeros_like(self.image)
        for rows in _partition_axis(perturbation.shape[1]):
            for columns in _partition_axis(perturbation.shape[2]):
                cell = perturbation[:, rows, columns]
                cell[:] = self._sample_tile(cell)
        return self.threat.stretch(self.image, perturbation, self.threat.radius)

    def sample_candidate(self, best_image: Pixels, side: int) -> Pixels:
        """Zero a source window and transfer its squared norm to a tile in a destination window."""
        side = max(3, side) | 1
        destination, source = self._sample_window(side), self._sample_window(side)
        perturbation = best_image - self.image
        slack = max(0.0, self.threat.radius**2 - float(np.vdot(perturbation, perturbation)))

        old_patch = perturbation[destination]
        old_energy = _compute_channel_energy(old_patch)
        patch = self._sample_tile(old_patch) + old_patch / (np.sqrt(old_energy) + 1e-10)
        # Zero the destination first, so that pixels in both windows are counted once.
        perturbation[destination] = 0
        energy = old_energy + _compute_channel_energy(perturbation[source]) + slack / len(patch)
        perturbation[source] = 0
        perturbation[destination] = patch * np.sqrt(
            energy / (_compute_channel_energy(patch) + 1e-20)
        )
        return self.threat.stretch(self.image, perturbation, self.threat.radius)

    def _sample_tile(self, patch: Image) -> Image:
        """Return a tile shaped like `patch`, with a random orientation and per-channel sign."""
        _, rows, columns = patch.shape
        tile = build_tile(rows, columns) if self.rng.random() < 0.5 else build_tile(columns, rows).T
        return np.where(self._sample_sign_mask(), tile, -tile)


@lru_cache(maxsize=64)
def build_tile(rows: int, columns: int) -> Image:
    """Return the paper's eta: a positive kernel stacked on a negative one, with unit L2 norm."""
    tile = np.vstack([_build_kernel(rows // 2, columns), -_build_kernel(rows - rows // 2, columns)])
    return (tile / np.linalg.norm(tile)).astype(np.float32)


def _build_kernel(rows: int, columns: int) -> Image:
    """Return a unit-norm kernel that decreases with the Chebyshev distance from its center."""
    ring_count = max(rows, columns) // 2 + 1
    ring_values = np.cumsum(1 / np.arange(ring_count, 0, -1) ** 2)[::-1]
    row_offsets, column_offsets = (np.abs(np.arange(n) - n // 2) for n in (rows, columns))
    kernel = ring_values[np.maximum.outer(row_offsets, column_offsets)]
    return kernel / (np.linalg.norm(kernel) or 1)


def _partition_axis(length: int) -> list[slice]:
    """Return up to `_TILES_PER_AXIS` adjacent slices of equal size, centered in `range(length)`."""
    tile_count = min(_TILES_PER_AXIS, length)
    size = length // tile_count
    offset = (length - tile_count * size) // 2
    return [slice(offset + i * size, offset + (i + 1) * size) for i in range(tile_count)]


def _compute_channel_energy(patch: Image) -> Image:
    """Return the squared L2 norm of each channel of `patch`, with shape (channels, 1, 1)."""
    return np.einsum("chw,chw->c", patch, patch)[:, None, None]
