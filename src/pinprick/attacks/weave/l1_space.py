"""Score-based L1 search on small images, with the sparse attack's Gaussian process search."""

import math

import numpy as np

from pinprick.attacks.protocol import Search
from pinprick.attacks.sparse.region import Array, Region
from pinprick.attacks.sparse.score_search import ScoreSearch
from pinprick.attacks.sparse.space import Perturbation
from pinprick.attacks.weave.filters import create_blur_matrix
from pinprick.attacks.weave.state import SearchState
from pinprick.pixels import Image, to_float

_CENTER_SPREAD, _CONTRAST_WEIGHT = 0.22, 4.0
# Standard deviations of a cluster, as fractions of the image's side.
_MIN_CLUSTER_STD, _MAX_CLUSTER_STD = 0.047, 0.19
# Cumulative probabilities of a lattice with stride 2, and of a checkerboard.
_LATTICE_PROBABILITY, _CHECKERBOARD_PROBABILITY = 0.5, 0.8
# Black or white, whichever is farther; the farthest corner of the color cube; white; black.
_COLOR_PROBABILITIES = (0.6, 0.3, 0.05, 0.05)
_AMPLITUDES = (1, 1, 0.5, 0.3)
_SINGLE_CHANNEL_PROBABILITY, _NEIGHBORHOOD_PROBABILITY, _RESCALE_PROBABILITY = 0.25, 0.4, 0.2
_INITIAL_FRACTION, _MIN_FRACTION, _HALVING_STEP = 0.5, 0.08, 25
_MAX_CROSSOVER_FRACTION = 0.7
_GRID_SIDE, _GRID_WEIGHT, _PHASE_WEIGHT = 8, 16, 0.5


def run_l1_search(state: SearchState, rng: np.random.Generator) -> Search:
    """Run `ScoreSearch` indefinitely, and record its candidates in `state` for the audits."""
    search = ScoreSearch(state.task, L1Space(state, rng), start=None)
    while True:
        descent = search.run_until_stalled()
        try:
            candidate = next(descent)
            while True:
                direction = to_float(candidate) - state.task.image
                answer = yield from state.evaluate_candidate(candidate, direction, state.eps)
                candidate = descent.send(answer)
        except StopIteration:
            continue


class L1Space:
    """A `Space` in which `colors` is a dense (C, H * W) perturbation and `positions` is empty."""

    proposal_count = 12
    max_stall_count = 50

    def __init__(self, state: SearchState, rng: np.random.Generator) -> None:
        region = Region(state.task)
        height, width = region.mask.shape
        self._state, self._rng, self._region = state, rng, region
        self._clean = clean = region.image.reshape(len(region.image), -1)
        self._mask = region.mask.ravel()
        rows, columns = np.divmod(np.arange(height * width), width)
        self._rows, self._columns = rows.astype(np.float32), columns.astype(np.float32)
        self._phases = rows % 2 * 2 + columns % 2
        self._phase_matrix = _PHASE_WEIGHT * np.eye(4, dtype=np.float32)[self._phases]
        corners = np.broadcast_arrays(clean.mean(0) < 0.5, clean < 0.5, True, False)
        self._corner_deltas = (np.array(corners) - clean) * self._mask
        self._log_weights = _CONTRAST_WEIGHT * np.abs(clean - 0.5).mean(0)
        prior = region.compute_center_prior(np.arange(height), np.arange(width), _CENTER_SPREAD)
        self._center_weights = prior.ravel() ** 2 * self._mask
        self._row_basis, self._column_basis = (
            create_blur_matrix(size, 0.08 * size)[
                ((np.arange(_GRID_SIDE) + 0.5) * size / _GRID_SIDE).astype(int)
            ]
            for size in (height, width)
        )

    def sample_batch(self, count: int, restart_count: int) -> Perturbation:
        norms = np.full((count, 1), self._state.eps)
        return _wrap_deltas(self._sample_clusters(norms, np.zeros_like(self._mask)))

    def sample_neighbors(self, parent: Perturbation, count: int, step: int) -> Perturbation:
        """Free a fraction of the norm, by removing pixels or rescaling, for a new cluster."""
        rng, eps, delta = self._rng, self._state.eps, parent.colors
        draws = _INITIAL_FRACTION / (1 + step / _HALVING_STEP) * rng.uniform(0.2, 1.5, count)
        fractions = draws.clip(_MIN_FRACTION, 1).astype(np.float32)[:, None]
        support = delta.any(0)
        distances = self._compute_squared_distances(self._sample_pixels(support, count))
        is_local = rng.random((count, 1)) < _NEIGHBORHOOD_PROBABILITY
        keys = rng.random(distances.shape, np.float32) + is_local * distances
        retained = np.where(
            rng.random((count, 1, 1)) < _RESCALE_PROBABILITY,
            delta * (1 - fractions[:, None]),
            _truncate_deltas(np.tile(delta, (count, 1, 1)), keys, eps * (1 - fractions)),
        )
        return _wrap_deltas(retained + self._sample_clusters(eps * fractions, support))

    def sample_crossovers(self, parent: Perturbation, others: Perturbation) -> Perturbation:
        count, _, pixel_count = others.colors.shape
        fractions = _MAX_CROSSOVER_FRACTION * self._rng.random((count, 1, 1))
        is_taken = self._rng.random((count, 1, pixel_count), np.float32) < fractions
        deltas = np.where(is_taken, others.colors, parent.colors)
        deltas *= self._state.eps / np.abs(deltas).sum((1, 2), keepdims=True).clip(1e-9)
        return _wrap_deltas(deltas.clip(-self._clean, 1 - self._clean))

    def shrink_perturbation(self, larger: Perturbation) -> Perturbation:
        """`render_image` scales any perturbation to `eps`."""
        return larger

    def render_image(self, perturbation: Perturbation, background: Image) -> Image:
        delta = perturbation.colors.reshape(background.shape)
        return to_float(self._state.task.threat.stretch(background, delta, self._state.eps))

    def compute_features(self, batch: Perturbation) -> Array:
        """Return each change, and its magnitude per pixel, grid cell and lattice phase."""
        count, magnitudes = len(batch.colors), np.abs(batch.colors).mean(1)
        planes = magnitudes.reshape(count, *self._region.mask.shape)
        grid = _GRID_WEIGHT * (self._row_basis @ planes @ self._column_basis.T)
        parts = batch.colors, magnitudes, grid, magnitudes @ self._phase_matrix
        return np.hstack([part.reshape(count, -1) for part in parts])

    def compute_kernel(self, a: Array, b: Array) -> Array:
        return np.asarray(a @ b.T)

    def _sample_clusters(self, norms: Array, support: Array) -> Array:
        """Return a cluster per row of `norms`, outside `support` and sometimes adjacent to it.

        Most are lattices, which a network's strided layers alias to a strong low frequency.
        """
        rng, count = self._rng, len(norms)
        centers = self._sample_pixels(self._center_weights, count)
        if support.any():
            is_adjacent = rng.random((count, 1)) < _NEIGHBORHOOD_PROBABILITY
            centers = np.where(is_adjacent, self._sample_pixels(support, count), centers)
        stds = _MIN_CLUSTER_STD * (_MAX_CLUSTER_STD / _MIN_CLUSTER_STD) ** rng.random((count, 1))
        stds = (stds * math.sqrt(self._region.pixel_count)).astype(np.float32)
        offsets, draws = self._phases ^ self._phases[centers], rng.random((count, 1))
        is_on_lattice = (offsets == 0) | (offsets == 3) & (draws > _LATTICE_PROBABILITY)
        is_on_lattice |= draws > _CHECKERBOARD_PROBABILITY
        # Gumbel noise makes the ranking a weighted sample without replacement.
        keys = self._log_weights - np.log(
            rng.standard_exponential(offsets.shape, np.float32) + 1e-9
        )
        keys -= self._compute_squared_distances(centers) / (2 * stds**2) + 99 * ~is_on_lattice
        amplitudes = rng.choice(_AMPLITUDES, (count, 1, 1)).astype(np.float32)
        deltas = self._corner_deltas[rng.choice(4, count, p=_COLOR_PROBABILITIES)]
        channels = np.arange(len(self._clean))[:, None]
        is_changed = channels == rng.integers(len(channels), size=(count, 1, 1))
        is_changed |= rng.random((count, 1, 1)) > _SINGLE_CHANNEL_PROBABILITY
        deltas = deltas.clip(-amplitudes, amplitudes) * (is_changed & ~support)
        return _truncate_deltas(deltas, keys, norms)

    def _sample_pixels(self, weights: Array, count: int) -> Array:
        weights = weights + 1e-12 * self._mask
        return self._rng.choice(len(weights), (count, 1), p=weights / weights.sum())

    def _compute_squared_distances(self, centers: Array) -> Array:
        rows, columns = self._rows, self._columns
        return np.asarray((rows - rows[centers]) ** 2 + (columns - columns[centers]) ** 2)


def _truncate_deltas(deltas: Array, keys: Array, norms: Array) -> Array:
    """Keep each row's pixels in order of decreasing `keys`, up to an L1 norm of `norms`."""
    order = np.argsort(-keys)
    pixel_norms = np.take_along_axis(np.abs(deltas).sum(1), order, 1)
    remaining_norms = norms - pixel_norms.cumsum(1) + pixel_norms
    weights = np.empty_like(pixel_norms)
    np.put_along_axis(weights, order, (remaining_norms / (pixel_norms + 1e-9)).clip(0, 1), 1)
    return np.asarray(deltas * weights[:, None])


def _wrap_deltas(deltas: Array) -> Perturbation:
    return Perturbation(np.empty((len(deltas), 0), int), deltas)
