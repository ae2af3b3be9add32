"""Probes: random offsets along which a linear model of the classifier is most uncertain."""

import math

import numpy as np

from pinprick.attacks.protocol import Task
from pinprick.attacks.weave.gradient_basis import GradientBasis
from pinprick.attacks.weave.patterns import compute_nonzero_norm
from pinprick.attacks.weave.posterior import GaussianPosterior, Vector
from pinprick.pixels import UINT8_STEP, Image

# A probe's L2 norm, relative to the perturbation's.
_MIN_NORM_RATIO, _INITIAL_NORM_RATIO, _MAX_NORM_RATIO = 0.16, 0.3, 0.55
_LARGE_NORM_RATIO = 0.5
_MIN_RMS_LEVELS = 1
_MIN_SIGNAL_TO_NOISE, _ROUNDING_NOISE_RATIO = 6, 0.3
_NEIGHBOR_FRACTION = 0.001
_FIRST_TEST_BATCH = 4


def sample_offsets(
    basis: GradientBasis,
    posterior: GaussianPosterior,
    rng: np.random.Generator,
    count: int,
    pixel_weights: Image | None,
    norm: float,
) -> Image:
    """Return `count` offsets with the L2 norm `norm`. The posterior's first weights are those of
    `basis`, and `pixel_weights` multiplies each offset."""
    noise = rng.random((count, posterior.mean.shape[1]), np.float32)
    noise -= 0.5
    noise[:, : basis.size] *= basis.relative_variances
    noise[:, basis.size :] = 0
    offsets = basis.compute_gradients(posterior.apply_covariance(noise)[:, : basis.size])
    if pixel_weights is not None:
        offsets *= pixel_weights
    rows = offsets.reshape(count, -1)
    rows *= (norm / np.sqrt(np.vecdot(rows, rows) + np.float32(1e-30)))[:, None]
    return offsets


def sample_neighbor(center: Image, pixel_weights: Image | None, rng: np.random.Generator) -> Image:
    """Change a few values of `center` by one level, among those with a high weight."""
    weights = np.broadcast_to(1 if pixel_weights is None else pixel_weights, center.shape)
    indices = np.flatnonzero(weights >= 0.9 * weights.max())
    indices = rng.choice(indices, min(len(indices), math.ceil(_NEIGHBOR_FRACTION * center.size)))
    neighbor = center.copy()
    neighbor.flat[indices] += np.copysign(UINT8_STEP, 0.5 - center.flat[indices])
    return neighbor


class ProbeSize:
    """The smallest probes whose effect on a score stands out from its noise.

    Small probes measure a gradient best, but quantized models, rounded scores and JPEG files add
    noise. Its measure is the effect of a negligible change to the image.
    """

    def __init__(self, task: Task, *, is_large: bool) -> None:
        self.noise_ratio = 0.0
        """The noise's standard deviation, relative to that of a probe's effect."""
        self._task = task
        self._min_norm_ratio = _LARGE_NORM_RATIO if is_large else _MIN_NORM_RATIO
        self._norm_ratio = max(_INITIAL_NORM_RATIO, self._min_norm_ratio)
        self._batch_count = 0
        self._noise_variances: list[float] = []

    def compute_norm(self, center: Image) -> float:
        threat, mask = self._task.threat, self._task.mask
        value_count = center.size if mask is None else len(center) * np.count_nonzero(mask)
        min_rms = _MIN_RMS_LEVELS / threat.max_level if threat.max_level else 0
        perturbation_norm = compute_nonzero_norm(center - self._task.image)
        return max(self._norm_ratio * perturbation_norm, min_rms * math.sqrt(value_count))

    def is_test_due(self) -> bool:
        """Call once per batch. The noise is measured whenever their count has doubled."""
        self._batch_count += 1
        return self._batch_count >= _FIRST_TEST_BATCH and self._batch_count.bit_count() == 1

    def update_ratio(self, neighbor_effect: float, probe_effects: Vector) -> None:
        signal = float(probe_effects.std()) + 1e-12
        # No effect at all means that the score is rounded.
        self._noise_variances.append((neighbor_effect or _ROUNDING_NOISE_RATIO * signal) ** 2 / 2)
        noise_ratio = min(math.sqrt(np.mean(self._noise_variances)) / signal, 1)
        ratio = self._norm_ratio * noise_ratio * _MIN_SIGNAL_TO_NOISE
        ratio = min(max(ratio, self._min_norm_ratio), _MAX_NORM_RATIO)
        self.noise_ratio, self._norm_ratio = noise_ratio * self._norm_ratio / ratio, ratio
