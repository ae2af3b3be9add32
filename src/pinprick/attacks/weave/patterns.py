"""The random patterns from which weave builds directions, and their selection per image."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pinprick.attacks.weave.filters import Edges, apply_blur, compute_edges
from pinprick.pixels import Image
from pinprick.threat import NormName, norms

type Window = tuple[slice, slice]
type Pattern = Callable[[Window, Image], Image]
"""Maps a window and the current direction to an unnormalized (C, h, w) sample."""

FULL_WINDOW: Window = (slice(None), slice(None))

_MAX_SMALL_IMAGE_SIDE = 64
_GRAY_PROBABILITY = 0.8
_AXIS_ALIGNED_PROBABILITY = 0.4
_NOISE_OFFSET_COUNT = 2**17


def compute_nonzero_norm(array: Image) -> float:
    """Return the L2 norm plus 1e-20, so that it is safe to divide by."""
    return norms.compute_l2_norm(array.astype(np.float32, copy=False)) + 1e-20


def normalize_rms(array: Image) -> Image:
    return array * np.float32(math.sqrt(array.size) / compute_nonzero_norm(array))


def compute_saturated_fraction(image: Image) -> float:
    return float(((image == 0) | (image == 1)).mean())


def is_mostly_saturated(image: Image) -> bool:
    return compute_saturated_fraction(image) > 0.5


@lru_cache(maxsize=1)
def _create_noise_table(value_count: int) -> Image:
    """A slice at a random offset is as good as new white noise, and costs no time."""
    table = np.random.default_rng(0).standard_normal(value_count + _NOISE_OFFSET_COUNT, np.float32)
    table.flags.writeable = False
    return table


class PatternGenerator:
    """Generates patterns for one image. Each public method that takes a window is a `Pattern`."""

    def __init__(
        self, image: Image, rng: np.random.Generator, mask: NDArray[np.bool_] | None = None
    ) -> None:
        self.image = image
        self.mask = mask
        self.rng = rng
        self.donor_deltas: Sequence[Image] = ()
        """`donor - image` for each selected donor."""
        channels, self.height, self.width = image.shape
        self._side = math.sqrt(self.height * self.width)
        self.is_small_image = self._side <= _MAX_SMALL_IMAGE_SIDE
        self._rows = np.arange(self.height, dtype=np.float32)[:, None]
        self._columns = np.arange(self.width, dtype=np.float32)
        self._gray = np.ones((channels, 1, 1), np.float32)
        self.mask_fraction = 1.0 if mask is None else float(mask.mean())
        """The fraction of the pixels that may change."""
        self._mask_indices = None if mask is None else np.flatnonzero(mask)

    def apply_mask(self, array: Image, window: Window = FULL_WINDOW) -> Image:
        """Return `array`, which covers `window`, with zeros outside the mask."""
        return array if self.mask is None else array * self.mask[window]

    def sample_center(self, concentration: float) -> tuple[float, float]:
        """Return a row and a column as fractions of the sides: a pixel of the mask, or without a
        mask, a point whose `concentration` near the image's center is a Beta parameter."""
        if self._mask_indices is None:
            row, column = self.rng.beta(concentration, concentration, 2).tolist()
            return row, column
        row, column = divmod(int(self.rng.choice(self._mask_indices)), self.width)
        return (row + 0.5) / self.height, (column + 0.5) / self.width

    @cached_property
    def low_contrast_direction(self) -> Image:
        return normalize_rms(self.image.mean(axis=(1, 2), keepdims=True) - self.image)

    @cached_property
    def _intensity(self) -> Image:
        return self.image.mean(axis=0)

    @cached_property
    def blur_direction(self) -> Image:
        return -self.apply_high_pass(self.image)

    @cached_property
    def fine_edges(self) -> Edges:
        return compute_edges(self.image, blur_sigma=0.1, energy_sigma=3)

    @cached_property
    def coarse_edges(self) -> Edges:
        return compute_edges(self.image, blur_sigma=0.7, energy_sigma=1.2)

    def apply_high_pass(self, array: Image) -> Image:
        """Return `array` minus its Gaussian blur, normalized to unit RMS."""
        return normalize_rms(array - apply_blur(array, max(1.5, self._side / 32)))

    def create_envelope(self, row: float, column: float, sigma: float) -> Image:
        """Return a masked Gaussian envelope; all arguments are fractions of the image's sides."""
        y = (self._rows - (row * self.height - 0.5)) / (sigma * self.height)
        x = (self._columns - (column * self.width - 0.5)) / (sigma * self.width)
        # Clamping the exponents avoids subnormal floats, on which arithmetic is slow.
        return self.apply_mask(
            np.exp(np.maximum(-0.5 * y * y, -12)) * np.exp(np.maximum(-0.5 * x * x, -12))
        )

    # Gratings in several frequency bands, since the most sensitive band differs between networks.

    def sample_nyquist_grating(self, window: Window, direction: Image) -> Image:
        return self._sample_sinusoid(window, math.sqrt(2), 2.2) * self._gray

    def sample_high_frequency_grating(self, window: Window, direction: Image) -> Image:
        return self._sample_grating(window, 2.2, 4, _GRAY_PROBABILITY)

    def sample_mid_frequency_grating(self, window: Window, direction: Image) -> Image:
        return self._sample_grating(window, 4, 8, _GRAY_PROBABILITY)

    def sample_low_frequency_grating(self, window: Window, direction: Image) -> Image:
        return self._sample_grating(window, 8, max(24, self._side / 2), gray_probability=0.5)

    def sample_concentric_grating(self, window: Window, direction: Image) -> Image:
        row, column, period, phase = self.rng.random(4).tolist()
        rows, columns = self._rows[window[0]], self._columns[window[1]]
        y = rows - (rows[0] + len(rows) * (0.2 + 0.6 * row))
        x = columns - (columns[0] + len(columns) * (0.2 + 0.6 * column))
        distance = np.sqrt(y * y + x * x)
        return np.cos(distance * (math.tau / (2.5 + 2 * period)) + math.tau * phase) * self._gray

    def sample_constant(self, window: Window, direction: Image) -> Image:
        color = self._sample_color(0.3) * (1 if self.rng.random() < 0.5 else -1)
        sample = np.empty(self.image[:, *window].shape, np.float32)
        sample[...] = color
        return sample

    def sample_noise(self, window: Window, direction: Image) -> Image:
        shape = self.image[:, *window].shape
        start = int(self.rng.integers(_NOISE_OFFSET_COUNT))
        return _create_noise_table(self.image.size)[start : start + math.prod(shape)].reshape(shape)

    # Patterns derived from the image, for robust models that are insensitive to high frequencies.

    def get_contrast_reduction(self, window: Window, direction: Image) -> Image:
        return self.low_contrast_direction[:, *window]

    def sample_masked_constant(self, window: Window, direction: Image) -> Image:
        """Return a constant on the pixels either above or below the window's mean intensity."""
        intensity = self._intensity[window]
        mask = (intensity > float(intensity.sum()) / intensity.size) ^ (self.rng.random() < 0.5)
        return self.sample_constant(window, direction) * mask

    def sample_partial_fade(self, window: Window, direction: Image) -> Image:
        """Return a coarse grating on the pixels above the mean, and darken the others."""
        wave = self._sample_sinusoid(window, self._side / 2, 1.5 * self._side)
        return np.where(self.low_contrast_direction[:, *window] < 0, wave, np.float32(-0.3))

    def get_blur(self, window: Window, direction: Image) -> Image:
        return self.blur_direction[:, *window]

    def sample_modulated_edges(self, window: Window, direction: Image) -> Image:
        filtered, energy = self.fine_edges
        carrier = filtered[int(self.rng.integers(4))][window] / np.sqrt(energy[window])
        return carrier * self._sample_sinusoid(window, self._side / 4, 2 * self._side) * self._gray

    def sample_chroma_grating(self, window: Window, direction: Image) -> Image:
        color = self.rng.standard_normal(self._gray.shape, dtype=np.float32)
        return self._sample_sinusoid(window, 10, 40) * (color - color.mean() * (len(color) > 1))

    def sample_shifted_image(self, window: Window, direction: Image) -> Image:
        return self._sample_shifted_delta(self.image, window)

    # Patterns derived from the current direction, which preserve its frequency band.

    def sample_shifted_direction(self, window: Window, direction: Image) -> Image:
        return self._crop_with_random_shift(direction, window, self._side / 3, "wrap")

    def sample_modulated_direction(self, window: Window, direction: Image) -> Image:
        return direction[:, *window] * self._sample_sinusoid(window, self._side / 6, self._side)

    def crop_direction(self, window: Window, direction: Image) -> Image:
        """Amplify `direction` in `window`; the opposite update attenuates it."""
        return direction[:, *window]

    # Patterns derived from donors, which are images of the target class.

    def sample_donor(self, window: Window, direction: Image) -> Image:
        return self.donor_deltas[int(self.rng.integers(len(self.donor_deltas)))][:, *window]

    def sample_high_pass_donor(self, window: Window, direction: Image) -> Image:
        return self.apply_high_pass(self.sample_donor(FULL_WINDOW, direction))[:, *window]

    def sample_shifted_donor(self, window: Window, direction: Image) -> Image:
        return self._sample_shifted_delta(
            self.image + self.sample_donor(FULL_WINDOW, direction), window
        )

    def _sample_grating(
        self, window: Window, min_period: float, max_period: float, gray_probability: float
    ) -> Image:
        sinusoid = self._sample_sinusoid(window, min_period, max_period, _AXIS_ALIGNED_PROBABILITY)
        return sinusoid * self._sample_color(gray_probability)

    def _sample_sinusoid(
        self, window: Window, min_period: float, max_period: float, axis_probability: float = 0
    ) -> Image:
        """Return a plane wave with a log-uniform period in pixels, and random angle and phase."""
        exponent, angle, phase, axis_sample = self.rng.random(4).tolist()
        frequency = math.tau / (min_period * (max_period / min_period) ** exponent)
        angle = math.pi * (0.5 * (angle < 0.5) if axis_sample < axis_probability else angle)
        row_phases = self._rows[window[0]] * (frequency * math.sin(angle))
        column_phases = self._columns[window[1]] * (frequency * math.cos(angle)) + math.tau * phase
        phases = row_phases + column_phases
        return np.cos(phases, out=phases)

    def _sample_color(self, gray_probability: float) -> Image:
        if len(self._gray) == 1 or self.rng.random() < gray_probability:
            return self._gray
        return self.rng.standard_normal(self._gray.shape, dtype=np.float32)

    def _sample_shifted_delta(self, source: Image, window: Window) -> Image:
        shifted = self._crop_with_random_shift(source, window, self._side / 10, "clip")
        return shifted - self.image[:, *window]

    def _crop_with_random_shift(
        self, source: Image, window: Window, max_shift: float, edge_mode: Literal["clip", "wrap"]
    ) -> Image:
        dy, dx = (round(max(2, max_shift) * (2 * u - 1)) for u in self.rng.random(2).tolist())
        rows = np.arange(*window[0].indices(self.height)) + dy
        columns = np.arange(*window[1].indices(self.width)) + (dx or int(not dy))
        return source.take(rows, 1, mode=edge_mode).take(columns, 2, mode=edge_mode)


class PatternSet(NamedTuple):
    initial: list[Pattern]
    """The initializer cycles through these. Consecutive patterns are in different bands."""
    local: list[Pattern]
    preferred: list[Pattern]
    """Patterns of the local search that are listed here have a higher prior acceptance rate."""


def select_patterns(generator: PatternGenerator, norm: NormName) -> PatternSet:
    """Return the patterns for `norm` and the image. The lists were tuned jointly for all models."""
    # Networks for large images start with a strided layer, which suppresses the Nyquist band.
    primary, secondary = (
        (generator.sample_nyquist_grating, generator.sample_high_frequency_grating)
        if generator.is_small_image
        else (generator.sample_high_frequency_grating, generator.sample_concentric_grating)
    )
    mid, low = generator.sample_mid_frequency_grating, generator.sample_low_frequency_grating
    constant, noise = generator.sample_constant, generator.sample_noise
    contrast, blur = generator.get_contrast_reduction, generator.get_blur
    shift, modulated = generator.sample_shifted_image, generator.sample_modulated_direction
    preferred: list[Pattern] = [modulated, generator.sample_shifted_direction]
    if norm == "l1":
        initial: list[Pattern] = [noise, noise, primary]
        local: list[Pattern] = [noise, primary]
    elif norm == "l2":
        initial = [primary, secondary, primary, low, secondary, primary, mid, shift]
        local = [primary, secondary, low, blur, generator.crop_direction, *preferred]
        if not generator.is_small_image:
            edges = generator.sample_modulated_edges
            local[3:4] = edges, generator.sample_chroma_grating
            preferred.append(edges)
    elif generator.is_small_image:
        initial = [primary, secondary, contrast, primary, constant, secondary, low, shift]
        local = [primary, constant, constant, low, shift, blur, modulated]
    else:
        initial = [primary, secondary, primary, low, primary, mid, secondary, contrast]
        local = [primary, secondary, low, constant, blur, *preferred]
    if norm == "linf" and is_mostly_saturated(generator.image):
        # On saturated pixels, as in line art, clipping removes half of a grating.
        local = [generator.sample_masked_constant, constant, contrast]
        initial[3:] = [generator.sample_partial_fade] * 5
    if generator.donor_deltas:
        local += [
            generator.sample_donor,
            generator.sample_high_pass_donor,
            generator.sample_shifted_donor,
        ]
        local += [generator.crop_direction] * (norm == "linf")
        preferred.append(generator.sample_donor)
    return PatternSet(initial, local, preferred)
