"""A low-dimensional basis for the classifier's input gradient, with a prior scale per vector."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pinprick.attacks.subspaces import compute_cosine_basis
from pinprick.attacks.weave.filters import apply_blur
from pinprick.attacks.weave.patterns import (
    PatternGenerator,
    compute_nonzero_norm,
    normalize_rms,
)
from pinprick.attacks.weave.posterior import Vector
from pinprick.pixels import Image

_MAX_FREQUENCY_COUNT, _MODULATION_FREQUENCY_COUNT = 32, 10
_MAX_VECTOR_COUNT = 700
_MIN_ENERGY_FRACTION = 0.6
_ENVELOPE_WIDTH = 0.35
_PRIOR_GRADIENT_SCALE = 0.25
# A batch is processed in chunks whose temporary arrays fit in the CPU's cache.
_MAX_CHUNK_VALUES = 40_000


class GradientBasis:
    """Three kinds of vectors: DCT vectors under an envelope, low-frequency modulations of
    carriers, and `prior_gradients`. The carriers are filtered copies of the image, since a
    network's gradient follows the image's edges, and the current `perturbation`.

    `compute_features` is the transpose of `compute_gradients`. Standard normal weights give a
    gradient with an L2 norm of about 1.
    """

    def __init__(
        self,
        generator: PatternGenerator,
        perturbation: Image,
        prior_gradients: Sequence[Image] = (),
    ) -> None:
        channels, height, width = self._shape = perturbation.shape
        self.envelope = normalize_rms(generator.create_envelope(0.5, 0.5, _ENVELOPE_WIDTH))
        self._channel_dct = compute_cosine_basis(channels, channels)

        windowed = normalize_rms(perturbation * self.envelope)
        frequency = _compute_frequencies(height, width)
        is_fine = is_fine_scale(generator, perturbation)
        high_band_weight = 1.0 if is_fine else estimate_high_band_weight(generator, perturbation)
        self.high_band_weight = high_band_weight
        """Near 1 if `perturbation` is mainly at high frequencies, and near 0 if at low ones."""

        filtered, edge_energy = generator.fine_edges if is_fine else generator.coarse_edges
        self._dct_envelope = normalize_rms(
            self.envelope * edge_energy ** (-0.15 if is_fine else 0.2 * (1 - high_band_weight))
        )
        carrier_envelope = self.envelope * edge_energy ** -(0.4 if is_fine else 0.2)
        chroma = generator.image - generator.image[:, :1, :1]
        chroma -= chroma.mean(axis=0)
        chroma_edges = normalize_rms((apply_blur(chroma, 3) - chroma) * self.envelope)
        self._gray_carriers = np.array([normalize_rms(x * carrier_envelope) for x in filtered])
        self._color_carriers = np.array([chroma_edges, windowed]) / channels**0.5

        dct_variance, modulation_variance = (
            _compute_fine_prior(frequency, channels)
            if is_fine
            else _compute_coarse_prior(frequency, channels, high_band_weight)
        )
        variances = np.concatenate([dct_variance.ravel(), modulation_variance.ravel()])
        is_selected = np.zeros(len(variances), bool)
        is_selected[np.argsort(-variances, kind="stable")[:_MAX_VECTOR_COUNT]] = True
        total = variances[is_selected].sum()
        dct_selection, modulation_selection = np.split(is_selected, [dct_variance.size])
        self._dct = _CosineVectors(
            (height, width), dct_variance / total, dct_selection.reshape(dct_variance.shape), 0
        )
        self._modulation = _CosineVectors(
            (height, width),
            modulation_variance / total,
            modulation_selection.reshape(modulation_variance.shape),
            len(self._dct.scales),
        )

        masked = (generator.apply_mask(gradient).ravel() for gradient in prior_gradients)
        self._prior_gradients = np.array(
            [x * (_PRIOR_GRADIENT_SCALE / compute_nonzero_norm(x)) for x in masked], np.float32
        ).reshape(-1, perturbation.size)
        scales = np.append(self._dct.scales, self._modulation.scales)
        self.relative_variances = np.append(
            (scales / scales.max()) ** 2, np.ones(len(prior_gradients), np.float32)
        )
        """Each vector's prior variance over the largest one, with 1 for `prior_gradients`."""
        self.size = len(self.relative_variances)

    def compute_features(self, deltas: Image) -> Vector:
        """Return the inner product of each image of `deltas` with each scaled basis vector."""
        features = np.empty((len(deltas), self.size), np.float32)
        for rows in self._split_batch(len(deltas)):
            batch = deltas[rows].swapaxes(0, 1)
            planes = np.empty((len(self._gray_carriers) + 2, *batch.shape[1:]), np.float32)
            mixed = _mix_channels(self._channel_dct, batch)
            np.multiply(self._gray_carriers[:, None], mixed[0], out=planes[:-2])
            np.einsum("kcyx,cnyx->knyx", self._color_carriers, batch, out=planes[-2:])
            mixed *= self._dct_envelope
            self._dct.compute_features(mixed, features[rows])
            self._modulation.compute_features(planes, features[rows])
        if len(self._prior_gradients):
            flat = deltas.reshape(len(deltas), -1)
            features[:, -len(self._prior_gradients) :] = flat @ self._prior_gradients.T
        return features

    def compute_gradients(self, weights: Vector) -> Image:
        """Return the linear combination of the scaled basis vectors with each row of `weights`."""
        gradients = np.empty((len(weights), *self._shape), np.float32)
        for rows in self._split_batch(len(weights)):
            mixed = self._dct.compute_planes(weights[rows])
            mixed *= self._dct_envelope
            planes = self._modulation.compute_planes(weights[rows])
            mixed[0] += np.einsum("kyx,knyx->nyx", self._gray_carriers, planes[:-2])
            np.einsum("kcyx,knyx->ncyx", self._color_carriers, planes[-2:], out=gradients[rows])
            gradients[rows] += _mix_channels(self._channel_dct.T, mixed).swapaxes(0, 1)
        if len(self._prior_gradients):
            combination = weights[:, -len(self._prior_gradients) :] @ self._prior_gradients
            gradients += combination.reshape(gradients.shape)
        return gradients

    def compute_gradient(self, weights: Vector) -> Image:
        return self.compute_gradients(weights[None])[0]

    def _split_batch(self, count: int) -> list[slice]:
        size = max(1, _MAX_CHUNK_VALUES // math.prod(self._shape))
        return [slice(start, start + size) for start in range(0, count, size)]


class _CosineVectors:
    """Selected and scaled DCT vectors on several planes, for batches (plane, image, H, W).

    The spectrum's axes are (horizontal frequency, plane, image, vertical frequency), so that each
    of the two passes is one matrix product for the whole batch.
    """

    def __init__(
        self, size: tuple[int, int], variance: Image, is_selected: NDArray[np.bool_], start: int
    ) -> None:
        """`variance` is (plane, vertical, horizontal). The weights begin at the index `start`."""
        self._plane_count, self._size = len(variance), size
        self._vertical, self._horizontal = map(compute_cosine_basis, size, variance.shape[1:])
        planes, self._vertical_indices, horizontals = np.nonzero(is_selected)
        self._row_indices = horizontals * self._plane_count + planes
        self._indices_by_count: dict[int, NDArray[np.intp]] = {}
        self.scales = np.sqrt(variance[is_selected], dtype=np.float32)
        self._columns = slice(start, start + len(self.scales))

    def compute_features(self, planes: Image, features: Vector) -> None:
        """Write this set's columns of `features`."""
        height, width = self._size
        rows = self._horizontal @ planes.reshape(-1, width).T
        spectrum = rows.reshape(-1, height) @ self._vertical.T
        selected = spectrum.take(self._get_flat_indices(len(features)))
        np.multiply(selected, self.scales, out=features[:, self._columns])

    def compute_planes(self, weights: Vector) -> Image:
        shape = len(self._horizontal), self._plane_count, len(weights), len(self._vertical)
        spectrum = np.zeros(shape, np.float32)
        coefficients = weights[:, self._columns] * self.scales
        spectrum.ravel()[self._get_flat_indices(len(weights))] = coefficients
        rows = spectrum.reshape(-1, shape[-1]) @ self._vertical
        return (rows.reshape(shape[0], -1).T @ self._horizontal).reshape(*shape[1:3], *self._size)

    def _get_flat_indices(self, count: int) -> NDArray[np.intp]:
        """Return the index of each image's vectors in the spectrum of `count` images."""
        if count not in self._indices_by_count:
            rows = self._row_indices * count + np.arange(count)[:, None]
            self._indices_by_count[count] = rows * len(self._vertical) + self._vertical_indices
        return self._indices_by_count[count]


def _mix_channels(matrix: Image, batch: Image) -> Image:
    return (matrix @ batch.reshape(len(batch), -1)).reshape(batch.shape)


def is_fine_scale(generator: PatternGenerator, perturbation: Image) -> bool:
    """Whether the image is large and much of `perturbation` is above the DCT vectors' band."""
    if generator.is_small_image:
        return False
    band_norm = compute_nonzero_norm(_compute_low_band(perturbation))
    return (band_norm / compute_nonzero_norm(perturbation)) ** 2 < _MIN_ENERGY_FRACTION


def _compute_low_band(planes: Image) -> Image:
    vertical, horizontal = (
        compute_cosine_basis(size, min(size, _MAX_FREQUENCY_COUNT)) for size in planes.shape[-2:]
    )
    return vertical @ planes @ horizontal.T


def _compute_frequencies(height: int, width: int) -> Image:
    """Return each DCT index's distance from the origin."""
    return np.hypot(*np.indices(np.minimum((height, width), _MAX_FREQUENCY_COUNT).tolist()))


def estimate_high_band_weight(generator: PatternGenerator, perturbation: Image) -> float:
    """Return a weight near 1 if `perturbation` is mainly at high frequencies, as is typical against
    undefended models, and near 0 if at low frequencies, as against adversarially trained ones."""
    luminance = perturbation.sum(axis=0) * generator.create_envelope(0.5, 0.5, _ENVELOPE_WIDTH)
    energy = _compute_low_band(normalize_rms(luminance)) ** 2
    frequency = _compute_frequencies(*luminance.shape)
    high, low = energy[frequency > 22.4], energy[frequency < 11.5]
    log_ratio = np.log((high.sum() / max(1, high.size) + 1e-12) / (low.mean() + 1e-12))
    return float(np.interp(log_ratio, (-0.8, 1.0), (0.05, 0.95)))


# Each prior is a pair of variances: of the DCT coefficients (luminance, then chrominance), and of
# each carrier's modulation.


def _compute_coarse_prior(
    frequency: Image, channels: int, high_band_weight: float
) -> tuple[Image, Image]:
    low = 0.03 + 1 / (1 + (frequency / 11) ** 3), 1 / (1 + (frequency / 5) ** 2.5)
    high = 0.02 + (frequency / 32) ** 2.5, 0.2 / (1 + (frequency / 16) ** 4)
    variance = np.zeros((channels, *frequency.shape))
    for weight, (luminance, chrominance) in ((1 - high_band_weight, low), (high_band_weight, high)):
        planes = np.array([luminance, *[chrominance] * (channels - 1)])
        variance += weight * planes / planes.sum()
    scales = np.array([0.11 * (1 + high_band_weight), 0.15, 0.15, 0.1, 0.12, 0.07, 0])
    scales *= 1 - 0.7 * high_band_weight
    scales[-1] = 0.03 + 0.07 * high_band_weight
    bandwidths = np.array([3.5, 3.5, 3.5, 3.5, 2, 3, 4.5])
    return variance, _compute_modulation_variance(frequency, scales, bandwidths)


def _compute_fine_prior(frequency: Image, channels: int) -> tuple[Image, Image]:
    band = (frequency > 3) / (1 + (frequency / 30) ** 4)
    variance = np.resize([0.1, 0.3, 0.6], channels)[:, None, None] * band
    scales = np.array([1, 1, 1, 0.9, 0.7, 0.7, 1])
    return variance, _compute_modulation_variance(frequency, scales, np.full(7, 8.0))


def _compute_modulation_variance(frequency: Image, scales: Vector, bandwidths: Vector) -> Image:
    frequency = frequency[:_MODULATION_FREQUENCY_COUNT, :_MODULATION_FREQUENCY_COUNT]
    return (scales[:, None, None] / (1 + (frequency / bandwidths[:, None, None]) ** 2)) ** 2
