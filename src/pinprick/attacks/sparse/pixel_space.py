"""L0: `positions` are flat pixel indices, and `colors` has one row of channels per pixel."""

import numpy as np

from pinprick.attacks.sparse.region import Array, IndexSampler, Region
from pinprick.attacks.sparse.space import Perturbation
from pinprick.pixels import Image

_CENTER_SPREAD = 0.22
_SMALL_IMAGE_SIDE = 64
_LARGE_CENTER_SPREAD = 0.3
_MIN_CENTER_WEIGHT = 0.02
_CONTRAST_WEIGHT = 4.0
_GRAY_PROBABILITY, _FARTHEST_PROBABILITY = 0.5, 0.3
_SHIFT_PROBABILITY, _RECOLOR_PROBABILITY, _CLUSTER_PROBABILITY = 0.15, 0.1, 0.2
_NEIGHBORHOOD_PROBABILITY = 0.4
_INITIAL_FRACTION, _HALVING_STEP = 0.55, 15
_MAX_CROSSOVER_FRACTION = 0.6
_MAX_STALL_COUNT = 80
_GRID_SIDE = 6
_HASH_SIZE = 1024
_COLOR_WEIGHT, _IDENTITY_WEIGHT = 0.5, 1.5
_MAX_PROPOSAL_COUNT, _MAX_PROPOSED_PIXELS = 24, 10_000


class PixelSpace:
    def __init__(self, region: Region, size: int, rng: np.random.Generator) -> None:
        channel_count, height, width = region.image.shape
        self._region, self._rng, self._size = region, rng, min(size, region.pixel_count)
        self.proposal_count = max(1, min(_MAX_PROPOSAL_COUNT, _MAX_PROPOSED_PIXELS // self._size))
        self.max_stall_count = _MAX_STALL_COUNT
        self._clean = region.image.reshape(channel_count, -1).T
        rows, columns = np.arange(height), np.arange(width)
        is_small = max(height, width) <= _SMALL_IMAGE_SIDE
        spread = _CENTER_SPREAD if is_small else _LARGE_CENTER_SPREAD
        weights = region.compute_center_prior(rows, columns, spread) + _MIN_CENTER_WEIGHT
        # A pixel near black or white can change the most.
        weights *= np.exp(_CONTRAST_WEIGHT * np.abs(region.image - 0.5).mean(0)) * region.mask
        self._weights = weights.ravel()
        self._sampler = IndexSampler(self._weights, rng)
        self._row_basis = _create_basis(region.normalize_coordinates(0, rows))
        self._column_basis = _create_basis(region.normalize_coordinates(1, columns))
        self._hashes = rng.integers(2 * _HASH_SIZE, size=self._clean.shape, dtype=np.int16)

    def sample_batch(self, count: int, restart_count: int) -> Perturbation:
        # The exponential race draws without replacement.
        keys = -(self._weights ** (1 / (1 + restart_count))) / self._rng.exponential(
            size=(count, len(self._weights))
        )
        positions = keys.argpartition(self._size - 1)[:, : self._size]
        return Perturbation(positions, self._sample_colors(positions, allow_random=False))

    def sample_neighbors(self, parent: Perturbation, count: int, step: int) -> Perturbation:
        """Shift, recolor or resample some pixels: a random subset, or a spatial neighborhood."""
        rng, shape = self._rng, (count, self._size)
        height, width = self._region.mask.shape
        y, x = np.divmod(parent.positions, width)
        centers = rng.integers(self._size, size=(count, 1))
        is_local = rng.random((count, 1)) < _NEIGHBORHOOD_PROBABILITY
        keys = rng.random(shape) + is_local * ((y - y[centers]) ** 2 + (x - x[centers]) ** 2)
        fractions = (
            _INITIAL_FRACTION / (1 + step / _HALVING_STEP) * rng.uniform(0.2, 1.5, (count, 1))
        )
        is_changed = keys.argsort(1).argsort(1) < np.maximum(1, fractions * self._size)

        def to_positions(rows: Array, columns: Array) -> Array:
            coordinates = np.rint(rows).astype(int), np.rint(columns).astype(int)
            return np.asarray(np.ravel_multi_index(coordinates, (height, width), "clip"))

        drawn = self._sampler.sample_indices(*shape)
        members = parent.positions[rng.integers(self._size, size=(count, 1))]
        cluster_y, cluster_x = np.divmod(
            np.where(rng.random((count, 1)) < 0.5, drawn[:, :1], members), width
        )
        spreads = np.sqrt(self._region.pixel_count) * rng.uniform(0.04, 0.12, (count, 1))
        offsets, shifts = spreads * rng.normal(size=(2, *shape)), rng.integers(-1, 2, (2, *shape))
        thresholds = np.cumsum([_SHIFT_PROBABILITY, _RECOLOR_PROBABILITY, _CLUSTER_PROBABILITY])
        moves = thresholds.searchsorted(rng.random((count, 1)))
        shifted = to_positions(y + shifts[0], x + shifts[1])
        clustered = to_positions(cluster_y + offsets[0], cluster_x + offsets[1])
        positions = np.choose(moves, [shifted, parent.positions, clustered, drawn])
        is_moved = is_changed & self._find_free(parent)[positions]
        positions = np.where(is_moved, positions, parent.positions)
        is_recolored = (is_changed & (moves > 0))[..., None]
        return Perturbation(
            positions, np.where(is_recolored, self._sample_colors(positions), parent.colors)
        )

    def sample_crossovers(self, parent: Perturbation, others: Perturbation) -> Perturbation:
        fractions = _MAX_CROSSOVER_FRACTION * self._rng.random((len(others.positions), 1))
        is_taken = self._rng.random(others.positions.shape) < fractions
        is_taken &= self._find_free(parent)[others.positions] | (
            others.positions == parent.positions
        )
        return Perturbation(
            np.where(is_taken, others.positions, parent.positions),
            np.where(is_taken[..., None], others.colors, parent.colors),
        )

    def shrink_perturbation(self, larger: Perturbation) -> Perturbation:
        kept = self._rng.choice(len(larger.positions), self._size, replace=False)
        return Perturbation(larger.positions[kept], larger.colors[kept])

    def render_image(self, perturbation: Perturbation, background: Image) -> Image:
        image = background.copy()
        image.reshape(len(image), -1)[:, perturbation.positions] = perturbation.colors.T
        return image

    def compute_features(self, batch: Perturbation) -> Array:
        """Sum, over pixels, the change on a smooth grid and a hash of each changed value."""
        count, channel_count = len(batch.positions), self._clean.shape[1]
        deltas = (batch.colors - self._clean[batch.positions]) / channel_count**0.5
        magnitudes = np.linalg.norm(deltas, axis=2, keepdims=True)
        planes = np.concatenate([magnitudes, _COLOR_WEIGHT * deltas], 2)
        y, x = np.divmod(batch.positions, len(self._column_basis))
        by_row = (planes[..., None] * self._row_basis[y][:, :, None]).reshape(count, self._size, -1)
        smooth = (by_row.mT @ self._column_basis[x]).reshape(count, -1)
        # Many pixels share each grid cell, which would swamp the other features.
        smooth /= max(1, 3 * self._size / _GRID_SIDE**2) ** 0.25
        bins, is_negative = np.divmod(self._hashes[batch.positions], 2)
        bins = bins + _HASH_SIZE * np.arange(count)[:, None, None]
        signed = _IDENTITY_WEIGHT * np.where(is_negative, -deltas, deltas)
        hashed = np.bincount(bins.ravel(), signed.ravel(), count * _HASH_SIZE)
        return np.hstack([smooth, hashed.reshape(count, -1)], dtype=np.float32)

    def compute_kernel(self, a: Array, b: Array) -> Array:
        """Linear, so that the effects of pixels add up."""
        return np.asarray(a @ b.T)

    def _find_free(self, perturbation: Perturbation) -> Array:
        is_free = self._region.mask.flatten()
        is_free[perturbation.positions] = False
        return is_free

    def _sample_colors(self, positions: Array, allow_random: bool = True) -> Array:
        """Per row: black or white, the farthest corner of the color cube, or any distant one."""
        clean = self._clean[positions]
        thresholds = np.cumsum([_GRAY_PROBABILITY, _FARTHEST_PROBABILITY])
        draws = self._rng.random((len(clean), 1, 1)) * (1 if allow_random else thresholds[-1])
        corners = self._rng.random((len(clean), 1, clean.shape[2])) < 0.5
        corners = corners ^ (np.abs(corners - clean).mean(2, keepdims=True) < 0.3)
        choices = [clean.mean(2, keepdims=True) < 0.5, clean < 0.5, corners]
        return np.asarray(np.choose(thresholds.searchsorted(draws), choices))


def _create_basis(coordinates: Array) -> Array:
    """Return unit rows of Gaussian bumps that are evenly spaced from -0.5 to 0.5."""
    centers = (np.arange(_GRID_SIDE) + 0.5) / _GRID_SIDE - 0.5
    bumps = np.exp(-np.square(_GRID_SIDE * (coordinates.clip(-1, 1)[:, None] - centers)))
    return np.asarray(bumps / np.linalg.norm(bumps, axis=1, keepdims=True), np.float32)
