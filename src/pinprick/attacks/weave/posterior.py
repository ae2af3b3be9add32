"""Online Bayesian linear regression with Gaussian and probit likelihoods."""

import math

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.floating]

_MAX_PENDING_UPDATES = 384
_JITTER = 1e-5


class GaussianPosterior:
    """The posterior over `size` weights per output, with a standard normal prior.

    All outputs are observed at the same features, so they share one covariance. Each observation
    subtracts a rank-one term from it. The terms are buffered as vectors and summed in batches,
    since a product with a few vectors is faster than one with a dense matrix.
    """

    def __init__(self, size: int, output_count: int = 1) -> None:
        self.mean = np.zeros((output_count, size), np.float32)
        self._prior_variance = np.ones(size, np.float32)
        self._summed_updates: Vector | None = None
        self._pending_updates = np.empty((_MAX_PENDING_UPDATES, size), np.float32)
        self._pending_count = 0
        self._update_weight = 1.0
        """The factor on all stored terms, which makes `discount_observations` free."""

    def apply_covariance(self, vectors: Vector) -> Vector:
        """Multiply each row of `vectors` by the covariance."""
        updates = self._pending_updates[: self._pending_count]
        reduction = (updates @ vectors.T).T @ updates
        if self._summed_updates is not None:
            reduction += vectors @ self._summed_updates
        reduction *= -self._update_weight
        reduction += self._prior_variance * vectors
        return reduction

    def add_variance(self, index: int, variance: float) -> None:
        """Add process noise to the weight at `index`."""
        self._prior_variance[index] += variance

    def discount_observations(self, factor: float) -> None:
        """Move the covariance toward the prior's, keeping `factor` of their difference."""
        self._update_weight *= factor
        if self._update_weight < 1e-6:
            self._sum_updates()

    def observe_values(self, features: Vector, values: Vector, noise_covariance: Vector) -> None:
        """Condition on `features @ mean.T + noise == values`, which has a row per observation."""
        cross_covariance = self.apply_covariance(features)
        try:
            factor = np.linalg.cholesky(cross_covariance @ features.T + noise_covariance)
        except np.linalg.LinAlgError:
            return  # The observations are redundant, to within rounding.
        whitening = np.linalg.inv(factor).astype(np.float32)
        residuals = whitening @ (values - features @ self.mean.T)
        self.apply_updates(whitening @ cross_covariance, residuals)

    def apply_updates(self, updates: Vector, mean_gains: Vector) -> None:
        """Subtract `updates.T @ updates` from the covariance; add `mean_gains.T @ updates`."""
        self.mean += mean_gains.T @ updates
        if self._pending_count + len(updates) > _MAX_PENDING_UPDATES:
            self._sum_updates()
        start, self._pending_count = self._pending_count, self._pending_count + len(updates)
        self._pending_updates[start : self._pending_count] = updates / self._update_weight**0.5

    def _sum_updates(self) -> None:
        updates = self._pending_updates[: self._pending_count]
        total = updates.T @ updates
        if self._summed_updates is not None:
            total += self._summed_updates
        total *= self._update_weight
        self._summed_updates, self._pending_count, self._update_weight = total, 0, 1.0


class ProjectedPosterior:
    """The joint posterior of a few linear functions of one output's weights.

    Inequalities on their combinations are absorbed one at a time by moment matching, in this small
    space. `commit_updates` then changes the full posterior once.
    """

    def __init__(self, posterior: GaussianPosterior, features: Vector, max_count: int) -> None:
        """Function i is `features[i] @ weights`. `max_count` limits the observations."""
        self._posterior = posterior
        self._cross_covariance = posterior.apply_covariance(features)
        self._covariance = (self._cross_covariance @ features.T).astype(np.float64)
        # The covariance is a difference of float32 terms, which rounding could make indefinite.
        self._covariance.flat[:: len(features) + 1] += _JITTER * np.vecdot(features, features)
        self.mean = (features @ posterior.mean[0]).astype(np.float64)
        # Update i is `_combinations[i] @ _cross_covariance`, and its features are `_updates[i]`.
        self._combinations, self._updates = np.zeros((2, max_count, len(features)))
        self._mean_gains: list[float] = []

    def observe_inequality(
        self, combination: Vector, threshold: float, is_above: bool, noise_std: float
    ) -> None:
        """Condition on `(combination @ functions + noise > threshold) == is_above`."""
        # On arrays this small, `dot` takes half the time of `@`.
        remainder = combination - self._updates.dot(combination).dot(self._combinations)
        cross_covariance = self._covariance.dot(remainder)
        variance = max(float(cross_covariance.dot(combination)), 0) + noise_std**2
        scale = (1 if is_above else -1) / math.sqrt(variance)
        z = (float(self.mean.dot(combination)) - threshold) * scale
        ratio = _compute_inverse_mills_ratio(z)
        root_precision = math.sqrt(max(ratio * (ratio + z), 1e-12) / variance)
        index = len(self._mean_gains)
        self._combinations[index] = remainder * root_precision
        self._updates[index] = cross_covariance * root_precision
        self._mean_gains.append(ratio * scale / root_precision)
        self.mean += cross_covariance * (ratio * scale)

    def commit_updates(self) -> None:
        combinations = self._combinations[: len(self._mean_gains)].astype(np.float32)
        gains = np.array(self._mean_gains, np.float32)[:, None]
        self._posterior.apply_updates(combinations @ self._cross_covariance, gains)


def _compute_inverse_mills_ratio(z: float) -> float:
    if z < -20:
        return -z - 1 / z
    return math.sqrt(2 / math.pi) * math.exp(-z * z / 2) / math.erfc(-z / math.sqrt(2))
