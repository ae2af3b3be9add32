"""A patch: `positions` is (top, left), and `colors` is (C, n, n), upsampled to the patch's side."""

import numpy as np

from pinprick.attacks.sparse.region import Array, IndexSampler, Region
from pinprick.attacks.sparse.space import Perturbation
from pinprick.attacks.sparse.textures import sample_textures
from pinprick.pixels import Image
from pinprick.threat.norms import sum_windows

_MIN_RESOLUTION, _MAX_RESOLUTION = 10, 32
"""Between these, a cell is two pixels wide: finer detail is not worth its dimensions."""
_CENTER_SPREADS = (0.085, 0.2, 1.0)
"""For the first start, for jumps, and for restarts and a growing share of the jumps."""
_BROADENING_STEP = 30
_MIN_CENTER_WEIGHT = 1e-3
_SHIFT_PROBABILITY, _JUMP_PROBABILITY = 0.15, 0.1
_RETEXTURE_PROBABILITY, _RESAMPLE_PROBABILITY = 0.07, 0.07
_SHIFT, _JUMP, _RETEXTURE, _RESAMPLE, _OVERWRITE = range(5)
_SLIDE_PROBABILITY = 0.5
_INITIAL_WINDOW, _HALVING_STEP = 0.6, 40
_FLAT_PROBABILITY, _INVERT_PROBABILITY = 0.4, 0.1
_POSITION_WEIGHT, _TEXTURE_WEIGHT, _LAYOUT_WEIGHT = 4.0, 0.7, 0.7
_ADDITIVE_FRACTION = 0.5
_PROPOSAL_COUNT = 24
_STALL_FACTOR, _MAX_STALL_COUNT = 5, 80


class PatchSpace:
    def __init__(self, region: Region, size: int, rng: np.random.Generator) -> None:
        self._region, self._side, self._rng = region, size, rng
        self.proposal_count = _PROPOSAL_COUNT
        self.max_stall_count = min(_MAX_STALL_COUNT, _STALL_FACTOR * size)
        self._resolution = min(size, max(_MIN_RESOLUTION, size // 2), _MAX_RESOLUTION)
        self._cells = np.arange(size) * self._resolution // size
        coverage = sum_windows(region.mask, size)
        # Squares that the mask covers fully come first, but any part of the mask can be reached.
        self._coverage = (coverage / coverage.max()) ** 4
        self._samplers = [self._create_sampler(spread) for spread in _CENTER_SPREADS]
        self._bases = [_create_basis(self._resolution, count) for count in (4, 10)]

    def sample_batch(self, count: int, restart_count: int) -> Perturbation:
        sampler = self._samplers[-1 if restart_count else 0]
        textures = self._sample_textures(count, np.zeros(count))
        return Perturbation(self._sample_positions(sampler, count), textures)

    def sample_neighbors(self, parent: Perturbation, count: int, step: int) -> Perturbation:
        """Change the position, the content, both, or one window of the content."""
        rng, resolution = self._rng, self._resolution
        probabilities = [
            _SHIFT_PROBABILITY,
            _JUMP_PROBABILITY,
            _RETEXTURE_PROBABILITY,
            _RESAMPLE_PROBABILITY,
        ]
        moves = np.cumsum(probabilities).searchsorted(rng.random(count))
        shifts = rng.normal(size=(count, 2)) * (0.7 * self._side) ** rng.random((count, 1))
        shifted = parent.positions + np.rint(shifts).astype(int)
        shifted = shifted.clip(0, np.subtract(self._coverage.shape, 1))
        is_shifted = (moves == _SHIFT) & (self._coverage[*shifted.T] > 0)
        positions = np.where(is_shifted[:, None], shifted, parent.positions)
        has_jumped = (moves == _JUMP) | (moves == _RESAMPLE)
        sampler = self._samplers[1 + (rng.random() < step / (step + _BROADENING_STEP))]
        positions[has_jumped] = self._sample_positions(sampler, has_jumped.sum())

        scale = _INITIAL_WINDOW * resolution / np.sqrt(1 + step / _HALVING_STEP)
        sizes = (
            np.rint(scale * rng.uniform(0.25, 1.2, (count, 2, 1))).astype(int).clip(1, resolution)
        )
        offsets = np.arange(resolution) - rng.integers(
            -(sizes // 3), resolution - sizes + sizes // 3 + 1
        )
        is_inside = (offsets >= 0) & (offsets < sizes)
        is_inside[(moves == _RETEXTURE) | (moves == _RESAMPLE)] = True
        is_inside[(moves == _SHIFT) | (moves == _JUMP)] = False
        windows = is_inside[:, None, 0, :, None] & is_inside[:, None, 1, None, :]

        textures = self._sample_textures(count, _FLAT_PROBABILITY * (moves == _OVERWRITE))
        inverted = parent.colors ^ (rng.random((count, len(parent.colors), 1, 1)) < 0.6)
        textures = np.where(rng.random((count, 1, 1, 1)) < _INVERT_PROBABILITY, inverted, textures)
        colors = np.where(windows, textures, parent.colors)
        # Half of the shifts slide the square over its content, which stays aligned with the image.
        for row in np.flatnonzero(is_shifted & (rng.random(count) < _SLIDE_PROBABILITY)):
            offset = (parent.positions - positions[row]) * resolution // self._side
            colors[row] = np.roll(parent.colors, offset, (1, 2))
        return Perturbation(positions, colors)

    def sample_crossovers(self, parent: Perturbation, others: Perturbation) -> Perturbation:
        """Take another patch's position, its content, or the half on one side of a random line."""
        count = len(others.positions)
        takes_position, takes_content, takes_half = (
            self._rng.multinomial(1, [0.25, 0.25, 0.5], count).T > 0
        )
        y, x = np.indices(parent.colors.shape[1:]) - (self._resolution - 1) / 2
        normal_y, normal_x = self._rng.normal(size=(2, count, 1, 1, 1))
        is_taken = (normal_y * y + normal_x * x > 0) & takes_half[:, None, None, None]
        is_taken[takes_content] = True
        return Perturbation(
            np.where(takes_position[:, None], others.positions, parent.positions),
            np.where(is_taken, others.colors, parent.colors),
        )

    def shrink_perturbation(self, larger: Perturbation) -> Perturbation:
        # The offset in cells is at most the difference of the sides, so the square stays inside.
        offset = self._rng.integers(larger.colors.shape[-1] - self._resolution + 1, size=2)
        rows, columns = (slice(start, start + self._resolution) for start in offset)
        return Perturbation(larger.positions + offset, larger.colors[:, rows, columns])

    def render_image(self, perturbation: Perturbation, background: Image) -> Image:
        content = perturbation.colors[:, self._cells[:, None], self._cells]
        return self._region.paste_patch(background, content, perturbation.positions)

    def compute_features(self, batch: Perturbation) -> Array:
        """Return the position in two columns, then texture statistics and the blurred content."""
        colors = batch.colors.astype(np.float32)
        luma = colors.mean(1, keepdims=True)
        planes = np.concatenate([luma, 0.7 * (colors - luma)], 1)
        statistics = [planes.mean((2, 3))]
        for lag in sorted({1, 2, self._resolution // 4} & set(range(1, self._resolution))):
            statistics += [
                np.abs(p[:, :, lag:] - p[:, :, :-lag]).mean((2, 3)) for p in (planes, planes.mT)
            ]
        layouts = [(basis.T @ planes @ basis).reshape(len(planes), -1) for basis in self._bases]
        positions = batch.positions * (_POSITION_WEIGHT / np.sqrt(self._region.pixel_count))
        return np.hstack(
            [
                positions,
                _TEXTURE_WEIGHT * np.hstack(statistics),
                _LAYOUT_WEIGHT * np.hstack(layouts),
            ],
            dtype=np.float32,
        )

    def compute_kernel(self, a: Array, b: Array) -> Array:
        """Position and content each have an effect of their own, and interact."""
        position = _compute_exponential_kernel(a[:, :2], b[:, :2])
        content = _compute_exponential_kernel(a[:, 2:], b[:, 2:])
        additive, interaction = (position + content) / 2, position * content
        return np.asarray(_ADDITIVE_FRACTION * additive + (1 - _ADDITIVE_FRACTION) * interaction)

    def _create_sampler(self, spread: float) -> IndexSampler:
        centers = (np.arange(length) + (self._side - 1) / 2 for length in self._coverage.shape)
        weights = self._region.compute_center_prior(next(centers), next(centers), spread)
        return IndexSampler((weights + _MIN_CENTER_WEIGHT) * self._coverage, self._rng)

    def _sample_positions(self, sampler: IndexSampler, count: int) -> Array:
        return np.stack(np.divmod(sampler.sample_indices(count), self._coverage.shape[1]), 1)

    def _sample_textures(self, count: int, flat_probabilities: Array) -> Array:
        shape = count, len(self._region.image), self._resolution
        return sample_textures(self._rng, *shape, flat_probabilities)


def _create_basis(resolution: int, max_count: int) -> Array:
    """Return Gaussian averaging weights, with one column per output sample."""
    count = min(resolution, max_count)
    offsets = (np.arange(resolution)[:, None] + 0.5) * count / resolution - np.arange(count) - 0.5
    bumps = np.exp(-2 * offsets**2)
    return np.asarray(bumps / bumps.sum(0) / np.sqrt(count), np.float32)


def _compute_exponential_kernel(a: Array, b: Array) -> Array:
    squares = np.vecdot(a, a)[:, None] + np.vecdot(b, b) - 2 * a @ b.T
    return np.asarray(np.exp(-np.sqrt(squares.clip(0))))
