"""Norm-specific operations: scaling a direction to a radius, and proposing local updates."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter

import numpy as np

from pinprick.attacks.weave.move_model import Move, MoveModel
from pinprick.attacks.weave.patterns import (
    FULL_WINDOW,
    Pattern,
    PatternGenerator,
    compute_nonzero_norm,
)
from pinprick.pixels import UINT8_STEP, Image, Pixels, Uint8Image, to_uint8
from pinprick.threat import NORMS, Threat

type Proposals = Iterator[tuple[Image, float]]
"""`(direction, radius_factor)` for an update and then, optionally, for the opposite update."""


_REFERENCE_QUERY_COUNT, _SHARPNESS_EXPONENT, _MIN_LOG_WEIGHT = 300, 0.45, -5.5
_MOVE_SAMPLE_COUNT = 3


@dataclass
class StepSize:
    value: float
    min_value: float
    max_value: float
    growth_factor: float = 1.6
    decay_factor: float = 0.87

    def update_value(self, is_accepted: bool) -> None:
        factor = self.growth_factor if is_accepted else self.decay_factor
        self.value = min(max(self.value * factor, self.min_value), self.max_value)


class Geometry(ABC):
    """Operations on directions, which are unnormalized arrays with the shape of the image."""

    step_size: StepSize

    def __init__(self, generator: PatternGenerator, threat: Threat) -> None:
        self._generator = generator
        self._threat = threat
        self._step_count = 0

    @cached_property
    def _lower_bound(self) -> Image:
        return self._generator.apply_mask(-self._generator.image)

    @cached_property
    def _upper_bound(self) -> Image:
        return self._generator.apply_mask(1 - self._generator.image)

    def create_candidate(self, direction: Image, radius: float) -> Pixels:
        image, delta = self._generator.image, self.compute_perturbation(direction, radius)
        if radius == self._threat.radius and self._threat.norm != "linf":
            # A success requires a norm of at most eps after quantization.
            return self._threat.stretch(image, delta, radius)
        delta += image
        return delta

    def clip_to_box(self, delta: Image) -> Image:
        clipped = np.maximum(delta, self._lower_bound)
        return np.minimum(clipped, self._upper_bound, out=clipped)

    def compute_nearest_direction(self, delta: Image, radius: float) -> Image:
        """Return the direction whose perturbation at `radius` is nearest to `delta`."""
        return NORMS[self._threat.norm].project(delta, radius) / radius

    def compute_steepest_direction(self, gradient: Image) -> Image:
        return gradient

    def compute_probe_weights(
        self, gradient: Image, sharpness: float, query_count: int
    ) -> Pixels | None:
        """Return how much each pixel's uncertainty affects the steepest direction, or None if
        equally. `gradient` was estimated from `query_count` queries, and `sharpness` is its RMS
        over that of its error after `_REFERENCE_QUERY_COUNT`."""
        return self._generator.mask

    def create_initial_direction(self, sample: Image) -> Image:
        return sample * self._sample_envelope(concentration=5, width=0.3)

    @abstractmethod
    def compute_perturbation(self, direction: Image, radius: float) -> Image:
        """Scale `direction` to a perturbation whose norm is approximately `radius`."""

    @abstractmethod
    def propose_directions(self, direction: Image, radius: float, pattern: Pattern) -> Proposals:
        """Yield local updates of `direction` that use one sample of `pattern`."""

    def observe_outcome(self, is_accepted: bool) -> None:
        """Adapt to the outcome of the last proposals."""
        self.step_size.update_value(is_accepted)

    def _sample_envelope(self, concentration: float, width: float) -> Image:
        generator = self._generator
        width *= math.exp(generator.rng.random() - 0.5) * math.sqrt(generator.mask_fraction)
        return generator.create_envelope(*generator.sample_center(concentration), width)


class LinfGeometry(Geometry):
    """Directions are in [-1, 1], as floats or as int8 signs. A proposal overwrites a window with
    the signs of a pattern."""

    def __init__(self, generator: PatternGenerator, threat: Threat) -> None:
        super().__init__(generator, threat)
        self.step_size = StepSize(0.03, 0.003, 0.15)
        self._last_move: Move

    @cached_property
    def _move_model(self) -> MoveModel:
        return MoveModel(self._generator.image.shape)

    @cached_property
    def _thresholds(self) -> Uint8Image:
        """A rounding threshold per pixel distinguishes radii between two quantization levels."""
        return self._generator.rng.integers(3, 253, self._generator.image.shape, np.uint8)

    @cached_property
    def _levels(self) -> Uint8Image:
        return to_uint8(self._generator.image)

    @cached_property
    def _inverted_levels(self) -> Uint8Image:
        return ~self._levels

    def compute_perturbation(self, direction: Image, radius: float) -> Image:
        if self._threat.pixels != "uint8":
            return self._generator.apply_mask(direction * np.float32(radius))
        delta = self._thresholds * np.float32(-UINT8_STEP / 256)
        delta += radius + UINT8_STEP * 127.5 / 256
        delta *= direction
        return self._generator.apply_mask(delta)

    def create_candidate(self, direction: Image, radius: float) -> Pixels:
        """Signs in int8 take an integer path, which reads a quarter of the memory."""
        signs: Pixels = self._generator.apply_mask(direction)
        if signs.dtype != np.int8 or self._threat.pixels != "uint8":
            return super().create_candidate(direction, radius)
        whole, fraction = divmod(min(round(radius * 255 * 256), 255 * 256), 256)
        steps = (self._thresholds < fraction).view(np.uint8)
        steps += whole
        # The distance to the end of the range is `255 - level` upward and `level` downward.
        capacity = (signs >> 1).view(np.uint8)
        capacity ^= self._inverted_levels
        np.minimum(steps, capacity, out=steps)
        # Arithmetic modulo 256 applies the signs.
        steps *= signs.view(np.uint8)
        steps += self._levels
        return steps

    def create_initial_direction(self, sample: Image) -> Image:
        """Add a random contrast reduction, since saturated pixels can change in no other way."""
        generator, rms = self._generator, compute_nonzero_norm(sample) / math.sqrt(sample.size)
        is_positive = sample > generator.low_contrast_direction * (-rms * generator.rng.random())
        signs: Pixels = is_positive.view(np.int8)
        signs -= (~is_positive).view(np.int8)
        return signs

    def compute_steepest_direction(self, gradient: Image) -> Image:
        """Return `sign(gradient)`, made linear near zero so that it is continuous."""
        return self._normalize_in_mask(gradient, rms=10).clip(-1, 1)

    def compute_probe_weights(self, gradient: Image, sharpness: float, query_count: int) -> Image:
        """Only the sign matters, which is uncertain where `gradient` is near zero."""
        rms = sharpness * (query_count / _REFERENCE_QUERY_COUNT) ** _SHARPNESS_EXPONENT
        z = self._normalize_in_mask(gradient, rms)
        return self._generator.apply_mask(np.exp(np.maximum(-0.5 * z * z, _MIN_LOG_WEIGHT)))

    def _normalize_in_mask(self, array: Image, rms: float) -> Image:
        array = self._generator.apply_mask(array)
        count = array.size * self._generator.mask_fraction
        return array * (rms * math.sqrt(count) / compute_nonzero_norm(array))

    def propose_directions(self, direction: Image, radius: float, pattern: Pattern) -> Proposals:
        """Propose the move with the highest score among a few samples."""
        self._step_count += 1
        moves = [self._sample_move(direction, pattern) for _ in range(_MOVE_SAMPLE_COUNT)]
        if best := max(filter(None, moves), key=attrgetter("score"), default=None):
            self._last_move, proposal = best, direction.copy()
            proposal[:, *best.window] = best.patch
            yield proposal, 1 - self.step_size.value

    def observe_outcome(self, is_accepted: bool) -> None:
        super().observe_outcome(is_accepted)
        self._move_model.observe_outcome(self._last_move, is_accepted)

    def _sample_move(self, direction: Image, pattern: Pattern) -> Move | None:
        """Return None if the sample would change nothing."""
        generator = self._generator
        side = math.sqrt(0.25 * generator.mask_fraction / (1 + self._step_count / 20))
        aspect = math.exp(1.2 * (2 * generator.rng.random() - 1))
        row, column = generator.sample_center(concentration=2)
        window = (
            _compute_window_slice(row, side * aspect, generator.height),
            _compute_window_slice(column, side / aspect, generator.width),
        )
        old_patch = direction[:, *window]
        sample = generator.apply_mask(pattern(window, direction), window)
        signs = (sample > 0).view(np.int8) - (sample < 0).view(np.int8)
        # `count_nonzero` is several times faster than `all` and `any`.
        is_dense = np.count_nonzero(signs) == signs.size
        patch: Pixels = signs if is_dense else np.where(signs, signs, old_patch)
        if not np.count_nonzero(patch != old_patch):
            return None
        return self._move_model.score_move(window, old_patch, patch)


class L2Geometry(Geometry):
    """A proposal rotates the direction toward a pattern under a Gaussian envelope."""

    def __init__(self, generator: PatternGenerator, threat: Threat) -> None:
        super().__init__(generator, threat)
        self.step_size = StepSize(0.55, 0.03, 0.75, growth_factor=1.2, decay_factor=0.96)

    def compute_perturbation(self, direction: Image, radius: float) -> Image:
        direction = self._generator.apply_mask(direction)
        delta = self.clip_to_box(direction * (radius / compute_nonzero_norm(direction)))
        # Rescale to compensate for the norm lost to clipping.
        return delta * min(3.0, radius / compute_nonzero_norm(delta))

    def propose_directions(self, direction: Image, radius: float, pattern: Pattern) -> Proposals:
        """The step size is the tangent of the rotation angle, and the radius factor its cosine,
        which is the factor that the rotation loses on a boundary orthogonal to `direction`."""
        tangent = self.step_size.value
        direction = self._generator.apply_mask(direction)
        direction = direction / compute_nonzero_norm(direction)
        offset = pattern(FULL_WINDOW, direction) * self._sample_envelope(3, width=0.25)
        offset -= direction * np.vdot(offset, direction)
        offset *= tangent / compute_nonzero_norm(offset)
        cosine = 1 / math.hypot(1, tangent)
        yield direction + offset, cosine
        yield direction - offset, cosine


class L1Geometry(Geometry):
    """The direction ranks the pixels, which are set to 0 or 1 in that order up to the radius."""

    def __init__(self, generator: PatternGenerator, threat: Threat) -> None:
        super().__init__(generator, threat)
        self.step_size = StepSize(0.03, 0.02, 0.3)

    def compute_perturbation(self, direction: Image, radius: float) -> Image:
        bounds = np.where(direction > 0, self._upper_bound, self._lower_bound).ravel()
        capacity = np.abs(bounds)
        priority = np.abs(direction).ravel() * np.sqrt(capacity)
        top_count = min(priority.size, 16 + int(4 * radius))
        indices = np.argpartition(priority, -top_count)[-top_count:]
        if capacity[indices].sum() < radius:
            indices = np.arange(priority.size)
        indices = indices[np.argsort(-priority[indices], kind="stable")]
        remaining_norm = radius - np.cumsum(capacity[indices]) + capacity[indices]
        delta = np.zeros_like(bounds)
        delta[indices] = np.copysign(remaining_norm.clip(0, capacity[indices]), bounds[indices])
        return delta.reshape(direction.shape)

    def compute_nearest_direction(self, delta: Image, radius: float) -> Image:
        return delta

    def propose_directions(self, direction: Image, radius: float, pattern: Pattern) -> Proposals:
        """Replace up to half of the perturbed pixels with the pattern's largest entries."""
        rng = self._generator.rng
        self._step_count += 1
        delta = self.compute_perturbation(direction, radius).ravel()
        is_kept = delta != 0
        if rng.random() < 0.5:
            # A pixel short of its bound would absorb the freed norm, and leave none to the pattern.
            is_kept &= (delta == self._upper_bound.ravel()) | (delta == self._lower_bound.ravel())
        support = rng.permutation(np.flatnonzero(is_kept))
        retained = support[
            math.ceil(len(support) * 0.5 * rng.random() / (1 + self._step_count / 40)) :
        ]
        proposal = (pattern(FULL_WINDOW, direction) * self._sample_envelope(3, width=0.2)).ravel()
        proposal /= 1000 * compute_nonzero_norm(proposal)
        proposal[retained] = delta[retained] * (1 + rng.random(len(retained)))
        yield proposal.reshape(direction.shape), 1 - self.step_size.value


GEOMETRIES: dict[str, type[Geometry]] = {"linf": LinfGeometry, "l2": L2Geometry, "l1": L1Geometry}


def _compute_window_slice(center: float, extent: float, size: int) -> slice:
    """Return a nonempty slice within `size`; `center` and `extent` are fractions of `size`."""
    length = max(1, min(size, round(extent * size)))
    start = min(size - length, max(0, round(center * size - length / 2)))
    return slice(start, start + length)
