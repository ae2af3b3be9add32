"""Online Gaussian process regression with maximum a posteriori (MAP) hyperparameters.

The process has a constant `mean` and the covariance `amplitude * (correlation + noise * I)`.
`mean` and `amplitude` have closed-form optima, so L-BFGS optimizes only `log_params`: the
logarithms of the length scales, followed by the logarithm of `noise`.
"""

import math
from typing import NamedTuple

import numpy as np

from pinprick.attacks.bayes.acquisitions import Acquisition
from pinprick.attacks.bayes.lbfgs import Array, maximize_objective

# The prior median of the noise variance, relative to the amplitude.
PRIOR_NOISE = 1e-3

# The inverse-gamma prior keeps the amplitude positive when all values are equal.
_AMPLITUDE_SHAPE = 1.0
_AMPLITUDE_SCALE = 0.1
# Standard deviations of the normal priors on `log_params`.
_LOG_LENGTH_SCALE_STD = 1.0
_LOG_NOISE_STD = 2.0
_MAX_FIT_ITERATIONS = 10
_REFIT_FRACTION = 0.25
_MIN_REFIT_COUNT = 5
_MIN_VARIANCE = 1e-12
_DUPLICATE_SQUARED_DISTANCE = 1e-8


class ClosedFormFit(NamedTuple):
    mean: float
    amplitude: float
    weights: Array
    """`inv(correlation + noise * I) @ (values - mean)`."""


def compute_matern(squared_distance: Array) -> tuple[Array, Array]:
    """Return the correlation and its derivative; `squared_distance` is in length scales."""
    s = np.sqrt(5 * np.maximum(squared_distance, 0))
    decay = np.exp(-s)
    linear_term = (1 + s) * decay
    return linear_term + s * s * decay / 3, linear_term * (-5 / 6)


def factorize_correlation(scaled_points: Array, noise: float) -> tuple[Array, Array]:
    """Return the inverse Cholesky factor and the pairwise derivatives of `compute_matern`."""
    gram = scaled_points @ scaled_points.T
    squared_norms = gram.diagonal()
    correlation, derivatives = compute_matern(squared_norms[:, None] + squared_norms - 2 * gram)
    np.fill_diagonal(correlation, 1 + noise)
    return np.tril(np.linalg.inv(np.linalg.cholesky(correlation))), derivatives


def fit_mean_and_amplitude(inverse_cholesky: Array, values: Array) -> ClosedFormFit:
    # Subtracting values[0] makes the residual exactly zero when all values are equal.
    whitened_ones = inverse_cholesky.sum(axis=1)
    whitened_values = inverse_cholesky @ (values - values[0])
    offset = float(whitened_ones @ whitened_values / (whitened_ones @ whitened_ones))
    residual = whitened_values - offset * whitened_ones
    amplitude = (2 * _AMPLITUDE_SCALE + residual @ residual) / (
        len(values) + 2 * _AMPLITUDE_SHAPE + 2
    )
    return ClosedFormFit(float(values[0]) + offset, float(amplitude), residual @ inverse_cholesky)


def compute_log_likelihood(
    points: Array, values: Array, log_params: Array
) -> tuple[float, Array, ClosedFormFit]:
    """Return the log marginal likelihood, its gradient, and the closed-form fit that both use.

    The gradient is with respect to `log_params`, with the mean and amplitude held constant.
    """
    scaled_points, noise = points * np.exp(-log_params[:-1]), math.exp(log_params[-1])
    inverse_cholesky, derivatives = factorize_correlation(scaled_points, noise)
    mean, amplitude, weights = fit = fit_mean_and_amplitude(inverse_cholesky, values)
    value = (
        np.log(inverse_cholesky.diagonal()).sum()
        - (values - mean) @ weights / (2 * amplitude)
        - len(values) * math.log(2 * math.pi * amplitude) / 2
    )
    # Rasmussen and Williams (2006), equation 5.9, vectorized over the length scales.
    grad_correlation = (
        np.outer(weights, weights) / amplitude - inverse_cholesky.T @ inverse_cholesky
    ) / 2
    grad_distances = grad_correlation * derivatives
    weighted_differences = (
        grad_distances.sum(axis=1)[:, None] * scaled_points - grad_distances @ scaled_points
    )
    grad_length_scales = -4 * np.einsum("ij,ij->j", scaled_points, weighted_differences)
    return float(value), np.append(grad_length_scales, noise * grad_correlation.trace()), fit


def compute_log_posterior(
    points: Array, values: Array, log_params: Array, prior_mean: Array
) -> tuple[float, Array]:
    """Return the unnormalized log posterior density of `log_params` and its gradient."""
    value, gradient, fit = compute_log_likelihood(points, values, log_params)
    # `fit` maximizes this sum, so its dependence on `log_params` has no effect on the gradient.
    value -= (_AMPLITUDE_SHAPE + 1) * math.log(fit.amplitude) + _AMPLITUDE_SCALE / fit.amplitude
    grad_prior = (prior_mean - log_params) / _get_prior_stds(prior_mean) ** 2
    return value - float(grad_prior @ (prior_mean - log_params)) / 2, gradient + grad_prior


def fit_log_params(points: Array, values: Array, log_params: Array, prior_mean: Array) -> Array:
    """Maximize the log posterior from `log_params`, within 3 standard deviations of the prior."""
    max_offset = 3 * _get_prior_stds(prior_mean)
    return maximize_objective(
        lambda trial: compute_log_posterior(points, values, trial, prior_mean),
        log_params,
        lambda trial: trial.clip(prior_mean - max_offset, prior_mean + max_offset),
        max_step_norm=2.0,
        max_iterations=_MAX_FIT_ITERATIONS,
        tolerance=1e-2,
    )[0]


def _get_prior_stds(prior_mean: Array) -> Array:
    return np.append(np.full(len(prior_mean) - 1, _LOG_LENGTH_SCALE_STD), _LOG_NOISE_STD)


class GaussianProcess:
    """A constant mean and a Matern-5/2 kernel with one length scale per dimension.

    Each observation appends a row to the inverse Cholesky factor and refits the mean and amplitude.
    The length scales and noise are refitted when a quarter of the observations are new, unless all
    values are equal, in which case the length scales would diverge. At `capacity` observations, the
    half with the lowest values is evicted; ties evict the oldest.
    """

    def __init__(self, dimension: int, length_scale: float, capacity: int) -> None:
        self._prior_mean = np.log(np.append(np.full(dimension, length_scale), PRIOR_NOISE))
        self._points = np.empty((capacity, dimension))
        self._values = np.empty(capacity)
        self._squared_norms = np.empty(capacity)
        self._inverse_cholesky = np.zeros((capacity, capacity))
        self._count = 0
        self._count_since_refit = 0
        self._set_log_params(self._prior_mean)
        self.fit = ClosedFormFit(0.0, 1.0, np.empty(0))

    @property
    def points(self) -> Array:
        return self._points[: self._count]

    @property
    def values(self) -> Array:
        return self._values[: self._count]

    @property
    def has_constant_values(self) -> bool:
        return bool(self.values.min() == self.values.max())

    def add_observation(self, point: Array, value: float) -> None:
        if self._count == len(self._values):
            self._evict_lowest_half()
        self._append_row(point, value)
        self._count_since_refit += 1
        if (
            self._count_since_refit >= max(_MIN_REFIT_COUNT, _REFIT_FRACTION * self._count)
            and not self.has_constant_values
        ):
            self._set_log_params(
                fit_log_params(self.points, self.values, self.log_params, self._prior_mean)
            )
            self._recompute_factorization()
            self._count_since_refit = 0
        self.fit = fit_mean_and_amplitude(
            self._inverse_cholesky[: self._count, : self._count], self.values
        )

    def contains_point(self, point: Array) -> bool:
        return bool(self._compute_squared_distances(point).min() < _DUPLICATE_SQUARED_DISTANCE)

    def predict_moments(self, points: Array) -> tuple[Array, Array]:
        """Return the noise-free posterior mean and standard deviation at each row of `points`."""
        correlation, _ = compute_matern(self._compute_squared_distances(points))
        whitened = correlation @ self._inverse_cholesky[: self._count, : self._count].T
        relative_variance = np.maximum(1 - np.vecdot(whitened, whitened), _MIN_VARIANCE)
        mean, amplitude, weights = self.fit
        return mean + correlation @ weights, np.sqrt(amplitude * relative_variance)

    def evaluate_acquisition(self, acquisition: Acquisition, point: Array) -> tuple[float, Array]:
        """Return the value and the gradient of `acquisition` at `point`."""
        inverse_cholesky = self._inverse_cholesky[: self._count, : self._count]
        mean, amplitude, weights = self.fit
        correlation, derivatives = compute_matern(self._compute_squared_distances(point))
        whitened = inverse_cholesky @ correlation
        std = math.sqrt(amplitude * max(1 - float(whitened @ whitened), _MIN_VARIANCE))
        value, grad_mean, grad_std = acquisition(mean + float(correlation @ weights), std)
        grad_correlation = grad_mean * weights - grad_std * amplitude / std * (
            whitened @ inverse_cholesky
        )
        coefficients = 2 * grad_correlation * derivatives
        return value, self._precisions * (coefficients.sum() * point - coefficients @ self.points)

    def _compute_squared_distances(self, points: Array) -> Array:
        weighted_points = points * self._precisions
        squared_norms = np.vecdot(weighted_points, points)[..., None]
        return (
            squared_norms
            + self._squared_norms[: self._count]
            - 2 * (weighted_points @ self.points.T)
        )

    def _append_row(self, point: Array, value: float) -> None:
        n = self._count
        inverse_cholesky = self._inverse_cholesky[:n, :n]
        row = inverse_cholesky @ compute_matern(self._compute_squared_distances(point))[0]
        # The squared pivot is at least the noise; the clamp keeps that true under rounding errors.
        pivot = math.sqrt(max(1 - float(row @ row), 0) + self._noise)
        self._inverse_cholesky[n, :n] = row @ inverse_cholesky / -pivot
        self._inverse_cholesky[n, n] = 1 / pivot
        self._points[n], self._values[n] = point, value
        self._squared_norms[n] = (point * point) @ self._precisions
        self._count += 1

    def _evict_lowest_half(self) -> None:
        retained = np.sort(np.argsort(self.values, kind="stable")[self._count // 2 :])
        self._count = len(retained)
        self.points[:], self.values[:] = self._points[retained], self._values[retained]
        self._recompute_factorization()

    def _set_log_params(self, log_params: Array) -> None:
        self.log_params = log_params
        """The logarithms of the length scales, followed by the logarithm of the noise."""
        self._precisions, self._noise = np.exp(-2 * log_params[:-1]), math.exp(log_params[-1])

    def _recompute_factorization(self) -> None:
        n = self._count
        scaled_points = self.points * np.sqrt(self._precisions)
        self._squared_norms[:n] = np.vecdot(scaled_points, scaled_points)
        self._inverse_cholesky[:n, :n] = factorize_correlation(scaled_points, self._noise)[0]
