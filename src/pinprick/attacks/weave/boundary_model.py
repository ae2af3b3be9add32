"""A Bayesian linear model of the decision boundary, and the search by labels that it drives."""

import numpy as np

from pinprick.attacks.weave.gradient_basis import GradientBasis
from pinprick.attacks.weave.patterns import compute_nonzero_norm
from pinprick.attacks.weave.posterior import GaussianPosterior, ProjectedPosterior, Vector
from pinprick.attacks.weave.probes import sample_offsets
from pinprick.attacks.weave.state import QueryGenerator, SearchState
from pinprick.pixels import Image

# The prior L2 norm of the residual gradient, relative to that of the anchor gradient, which is
# parallel to the best perturbation and explains all of its progress.
_RESIDUAL_RATIO = 4.9
_GAIN_MEAN = 0.3
# Standard deviations in units of progress: of the anchor gradient's gain, the bias, its drift per
# query, the curvature bias, and the observation noise.
_GAIN_STD, _BIAS_STD, _DRIFT_STD, _CURVATURE_STD, _NOISE_STD = 0.3, 0.1, 0.008, 0.1, 0.04
_GAIN_INDEX, _BIAS_INDEX = -3, -2

_PROBE_NORM_RATIO, _MAX_PROBE_SHIFT = 0.4, 0.5
# Larger batches take less time per query, but follow a curved boundary less well.
_MIN_BATCH_SIZE, _MAX_BATCH_SIZE, _BATCH_SIZE_RATIO = 3, 12, 1 / 10
_SHARPNESS = 2
_EVALUATION_INTERVAL, _GOAL_TOLERANCE = 10, 0.02
_MAX_RADIUS_FACTOR = 1.4
# The search stops after this many queries without improvement, plus a quarter of its query count.
_STALL_LIMIT = 150


class BoundaryModel:
    """Models `progress = gradient . delta + bias`, which is 0 at the clean image and 1 on the
    boundary. A label tells only whether the progress exceeds 1.

    The gradient is a multiple of the best perturbation plus a residual in `basis`. The posterior
    has three more weights than the basis: that multiple, a bias that drifts as the search moves,
    and a bias on all probes that accounts for the curvature of the boundary.
    """

    def __init__(self, state: SearchState, basis: GradientBasis, rng: np.random.Generator) -> None:
        self._state, self._basis, self._rng = state, basis, rng
        self._evaluation_query = state.query_count
        delta = state.perturbation
        windowed = delta * basis.envelope
        anchor = windowed / float(np.vdot(windowed, delta))
        self._residual_scale = _RESIDUAL_RATIO * compute_nonzero_norm(anchor)
        self._anchor = anchor * _GAIN_STD
        self._posterior = GaussianPosterior(basis.size + 3)
        # Labels are too weak to relearn a high-frequency anchor, which lies outside the basis.
        gain = _GAIN_MEAN + (1 - _GAIN_MEAN) * basis.high_band_weight
        self._posterior.mean[0, _GAIN_INDEX] = gain / _GAIN_STD
        features = self._compute_features(delta[None])
        features[0, _BIAS_INDEX] = _BIAS_STD
        self._posterior.observe_values(features, np.ones((1, 1)), np.full((1, 1), _NOISE_STD**2))

    def run_until_stalled(self) -> QueryGenerator[None]:
        """Alternate probes around the estimated steepest direction with evaluations of it."""
        state, geometry, mean = self._state, self._state.geometry, self._posterior.mean[0]
        radius, start_query = state.radius, state.query_count
        while state.query_count - max(start_query, state.last_improvement_query) < (
            _STALL_LIMIT + (query_count := state.query_count - start_query) / 4
        ):
            gradient = self._basis.compute_gradient(mean[:_GAIN_INDEX] * self._residual_scale)
            gradient += self._anchor * mean[_GAIN_INDEX]
            direction = geometry.compute_steepest_direction(gradient)
            center = geometry.clip_to_box(geometry.compute_perturbation(direction, radius))
            slope, bias = float(np.vdot(gradient, center)), _BIAS_STD * mean.item(_BIAS_INDEX)
            factor = min(_estimate_boundary_factor(slope, bias), 3 * state.radius / radius)
            radius *= factor
            center *= factor
            count = int(min(max(query_count * _BATCH_SIZE_RATIO, _MIN_BATCH_SIZE), _MAX_BATCH_SIZE))
            weights = geometry.compute_probe_weights(gradient, _SHARPNESS, query_count + count)
            probes, projected = self._create_probes(center, weights, count)
            yield from self._evaluate_direction_if_due(projected, direction, radius)
            yield from self._query_probes(probes, center, projected)
            projected.commit_updates()

    def _create_probes(
        self, center: Image, pixel_weights: Image | None, count: int
    ) -> tuple[Image, ProjectedPosterior]:
        """Return images, and the posterior of the progress at each, its slope along `center`, and
        the bias, in that order."""
        state, posterior = self._state, self._posterior
        norm = _PROBE_NORM_RATIO * compute_nonzero_norm(center)
        probes = sample_offsets(self._basis, posterior, self._rng, count, pixel_weights, norm)
        probes += center
        probes = state.geometry.clip_to_box(probes)
        features = np.zeros((count + 2, posterior.mean.shape[1]), np.float32)
        features[:-1] = self._compute_features(np.concatenate([probes, center[None]]))
        features[:-2, _BIAS_INDEX:] = _BIAS_STD, _CURVATURE_STD
        features[-1, _BIAS_INDEX] = _BIAS_STD
        posterior.add_variance(_BIAS_INDEX, (count + 1) * (_DRIFT_STD / _BIAS_STD) ** 2)
        probes += state.task.image
        return probes, ProjectedPosterior(posterior, features, max_count=count + 1)

    def _query_probes(
        self, probes: Image, center: Image, projected: ProjectedPosterior
    ) -> QueryGenerator[None]:
        for index, combination in enumerate(np.eye(len(probes), len(probes) + 2)):
            # A hard label has maximum entropy on the estimated boundary, so move onto it.
            shift = (1 - projected.mean.item(index)) / max(projected.mean.item(-2), 1e-3)
            combination[-2] = shift = min(max(shift, -_MAX_PROBE_SHIFT), _MAX_PROBE_SHIFT)
            answer = yield from self._state.query_candidate(probes[index] + shift * center)
            projected.observe_inequality(combination, 1, answer.fooled, _NOISE_STD)

    def _evaluate_direction_if_due(
        self, projected: ProjectedPosterior, direction: Image, radius: float
    ) -> QueryGenerator[None]:
        """Query `direction` at the estimated boundary, or at eps if that is near."""
        state, combination = self._state, np.zeros_like(projected.mean)
        tested_radius = radius * _estimate_boundary_factor(*projected.mean[-2:].tolist())
        if tested_radius < state.eps * (1 + _GOAL_TOLERANCE):
            tested_radius = state.eps
        elif state.query_count < self._evaluation_query + _EVALUATION_INTERVAL:
            return
        self._evaluation_query = state.query_count
        _, answer = yield from state.evaluate_direction(direction, tested_radius)
        combination[-2:] = tested_radius / radius, 1
        projected.observe_inequality(combination, 1, answer.fooled, _NOISE_STD)

    def _compute_features(self, deltas: Image) -> Vector:
        """The features of the two biases are zero."""
        features = np.zeros((len(deltas), self._posterior.mean.shape[1]), np.float32)
        features[:, :_GAIN_INDEX] = self._basis.compute_features(deltas) * self._residual_scale
        features[:, _GAIN_INDEX] = deltas.reshape(len(deltas), -1) @ self._anchor.ravel()
        return features


def _estimate_boundary_factor(slope: float, bias: float) -> float:
    """Return the multiple of a perturbation at which `slope * multiple + bias` is 1."""
    factor = max(0.1, 1 - bias) / max(slope, 1e-3)
    return min(max(factor, 1 / _MAX_RADIUS_FACTOR), _MAX_RADIUS_FACTOR)
