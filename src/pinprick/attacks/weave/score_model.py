"""Bayesian linear regression of the scores on the pixels, and the search that it drives."""

import math

import numpy as np

from pinprick.attacks.protocol import Answer
from pinprick.attacks.weave.gradient_basis import GradientBasis
from pinprick.attacks.weave.patterns import (
    compute_nonzero_norm,
    compute_saturated_fraction,
    normalize_rms,
)
from pinprick.attacks.weave.posterior import GaussianPosterior, Vector
from pinprick.attacks.weave.probes import ProbeSize, sample_neighbor, sample_offsets
from pinprick.attacks.weave.rivals import RivalLosses
from pinprick.attacks.weave.state import QueryGenerator, SearchState
from pinprick.pixels import Image, Pixels, to_float

# An estimated gradient is shorter than the true one, so it understates the attainable decrease.
_GAIN_FACTOR = 1.2
# The weight on the predicted gain grows to this limit; it is zero up to the given query count.
_MAX_GAIN_WEIGHT, _MIN_PREDICTION_QUERIES = 1.1, 22
_SELECTION_QUERY_RATIO = 1.3
_MIN_BATCH_SIZE, _MAX_BATCH_SIZE, _BATCH_SIZE_RATIO = 4, 24, 1 / 8
# Standard deviations of the linear model's error, relative to the prior's for the same offset: for
# a probe, a move of the center and an earlier query; then for the bias that all probes share, and
# its drift per batch.
_PROBE_NOISE, _MOVE_NOISE, _HISTORY_NOISE = 0.1, 0.03, 0.25
_CURVATURE_STD, _CURVATURE_DRIFT = 0.3, 0.2
_MIN_NOISE_VARIANCE = 1e-14
# The gradient changes as the center moves, so observations lose weight with the distance moved.
_DISCOUNT_RATE = 0.02
_MOMENTUM = 0.3
_SHARPNESS = 3
# The search stops after this many queries without improvement, plus half of its query count.
_STALL_LIMIT = 50
# Clipping rectifies the probes on saturated pixels, as on a black background, so the linear model
# fits worse there. It then gets larger probes, more noise, and more frequent moves of the center.
_MIN_SATURATED_FRACTION, _SATURATED_NOISE, _SATURATED_BATCH_SIZE_RATIO = 0.25, 0.3, 1 / 50


class ScoreModel:
    """Estimates each rival's gradient at a center, from the losses of probes around it.

    One query measures all rivals, so the search can turn to the class that it can best reach,
    which need not be the one with the highest score.
    """

    def __init__(
        self, state: SearchState, basis: GradientBasis, clean: Answer, rng: np.random.Generator
    ) -> None:
        self._state, self._basis, self._rng = state, basis, rng
        best_candidate, best_answer = state.best_evaluation
        self._rivals = RivalLosses(state.task, clean, best_answer)
        self._center = self._convert_to_image(best_candidate)
        self._center_losses = self._rivals.compute_losses([best_answer])[0]
        self._rival_index = self._rivals.find_leader(self._center_losses)
        self._is_saturated = compute_saturated_fraction(state.task.image) > _MIN_SATURATED_FRACTION
        self._probe_size = ProbeSize(state.task, is_large=self._is_saturated)
        self._posterior = GaussianPosterior(basis.size + 1, len(self._center_losses))
        # The last move is observed together with the next batch of probes.
        self._move = self._center - state.task.image
        self._move_losses = self._center_losses - self._rivals.compute_losses([clean])[0]
        if history := [item for item in state.history if item[0] is not best_candidate]:
            candidates, answers = zip(*history, strict=True)
            images = np.array(list(map(self._convert_to_image, candidates)))
            features = self._compute_features(images - self._center)
            variances = _HISTORY_NOISE**2 * np.vecdot(features, features) + _MIN_NOISE_VARIANCE
            losses = self._rivals.compute_losses(answers) - self._center_losses
            self._posterior.observe_values(features, losses, np.diag(variances))

    def run_until_stalled(self) -> QueryGenerator[None]:
        """Alternate batches of probes with moves to the estimated steepest direction."""
        state, geometry = self._state, self._state.geometry
        start_query, query_count, selection_query = state.query_count, 0, 0.0
        gradient = normalize_rms(self._move)
        ratio = _SATURATED_BATCH_SIZE_RATIO if self._is_saturated else _BATCH_SIZE_RATIO
        while state.query_count - max(start_query, state.last_improvement_query) < (
            _STALL_LIMIT + query_count / 2
        ):
            count = int(min(max(query_count * ratio, _MIN_BATCH_SIZE), _MAX_BATCH_SIZE))
            weights = geometry.compute_probe_weights(gradient, _SHARPNESS, query_count)
            yield from self._query_probes(count, weights)
            query_count = state.query_count - start_query
            if query_count >= selection_query:
                selection_query = _SELECTION_QUERY_RATIO * query_count
                confidence = max(0, 1 - _MIN_PREDICTION_QUERIES / query_count)
                self._select_rival(_MAX_GAIN_WEIGHT * confidence)
            estimate = self._basis.compute_gradient(self._posterior.mean[self._rival_index, :-1])
            estimate *= (_MOMENTUM - 1) * math.sqrt(estimate.size) / compute_nonzero_norm(estimate)
            gradient *= _MOMENTUM
            gradient += estimate
            yield from self._move_center(geometry.compute_steepest_direction(gradient))

    def _select_rival(self, gain_weight: float) -> None:
        """Select the rival with the lowest loss that the linear model predicts inside the ball."""
        state, geometry = self._state, self._state.geometry
        indices = self._rivals.list_eligible(self._center_losses)
        if len(indices) == 1 or not gain_weight:
            self._rival_index = self._rivals.find_leader(self._center_losses)
            return
        delta = self._center - state.task.image

        def predict_loss(index: int) -> float:
            gradient = self._basis.compute_gradient(-self._posterior.mean[index, :-1])
            direction = geometry.compute_steepest_direction(gradient)
            best = geometry.clip_to_box(geometry.compute_perturbation(direction, state.eps))
            gain = _GAIN_FACTOR * np.vdot(gradient, best) - np.vdot(gradient, delta)
            return float(self._center_losses[index] - gain_weight * gain)

        self._rival_index = min(indices, key=predict_loss)

    def _move_center(self, direction: Image) -> QueryGenerator[None]:
        state = self._state
        candidate, answer = yield from state.evaluate_direction(direction, state.eps)
        center, losses = self._convert_to_image(candidate), self._rivals.compute_losses([answer])[0]
        self._move, self._move_losses = center - self._center, losses - self._center_losses
        self._center, self._center_losses = center, losses
        distance = compute_nonzero_norm(self._move) / max(
            compute_nonzero_norm(center - state.task.image), compute_nonzero_norm(self._move) / 2
        )
        self._posterior.discount_observations(math.exp(-_DISCOUNT_RATE * distance))

    def _query_probes(self, count: int, pixel_weights: Image | None) -> QueryGenerator[None]:
        state, center, size = self._state, self._center, self._probe_size
        norm = size.compute_norm(center)
        deltas = np.empty((count + 1, *center.shape), np.float32)
        probes = sample_offsets(self._basis, self._posterior, self._rng, count, pixel_weights, norm)
        probes += center
        sent = state.task.threat.as_sent(probes)
        sent.flags.writeable = False
        # The features describe the images as sent, so rounding adds no error.
        np.subtract(to_float(sent), center, out=deltas[:-1])
        deltas[-1] = self._move
        features = self._compute_features(deltas)
        del probes, deltas  # Every image in the run's batch is suspended here.
        answers = []
        for probe in sent:
            answers.append((yield from state.query_candidate(probe)))
        losses = self._rivals.compute_losses(answers) - self._center_losses
        self._rivals.detect_rounding(answers)
        if size.is_test_due():
            answer = yield from state.query_candidate(
                sample_neighbor(center, pixel_weights, self._rng)
            )
            noise = self._rivals.compute_losses([answer])[0] - self._center_losses
            size.update_ratio(noise.item(self._rival_index), losses[:, self._rival_index])
        variances = np.vecdot(features, features)
        mean_variance = float(variances[:-1].mean())
        variances[:-1] *= (_SATURATED_NOISE if self._is_saturated else _PROBE_NOISE) ** 2
        variances[-1] *= (_SATURATED_NOISE if self._is_saturated else _MOVE_NOISE) ** 2
        covariance = np.diag(
            variances + (size.noise_ratio**2 * mean_variance + _MIN_NOISE_VARIANCE)
        )
        covariance[:-1, :-1] += size.noise_ratio**2 * mean_variance
        features[:-1, -1] = _CURVATURE_STD * math.sqrt(mean_variance)
        self._posterior.add_variance(-1, _CURVATURE_DRIFT**2)
        self._posterior.observe_values(features, np.vstack([losses, self._move_losses]), covariance)

    def _compute_features(self, deltas: Image) -> Vector:
        """The last weight is a bias on all probes, due to curvature. Its feature is zero here."""
        features = np.zeros((len(deltas), self._basis.size + 1), np.float32)
        features[:, :-1] = self._basis.compute_features(deltas)
        return features

    def _convert_to_image(self, candidate: Pixels) -> Image:
        return to_float(self._state.task.threat.as_sent(candidate))
