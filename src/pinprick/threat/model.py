"""The threat model as one value."""

import math
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from pinprick.pixels import Image, Pixels, to_float, to_uint8
from pinprick.threat.goal import Goal
from pinprick.threat.norms import NORMS, NormName

type Access = Literal["label", "scores", "gradients"]
type PixelFormat = Literal["uint8", "float"]
type Mask = NDArray[np.bool_]
"""(H, W), True where pixels may change."""

# A float32 pixel plus eps is off by up to 6e-8, so an exact test would refuse the ball's corners.
_FLOAT32_TOLERANCE = 1e-7
_MAX_SCALING_STEPS = 12


@dataclass(frozen=True)
class Threat:
    norm: NormName = "linf"
    eps: float | None = None
    """As the user gave it, on the [0, 1] scale or, if `is_sparse`, in pixels. Only a minimising
    run may have none."""
    targeted: bool = False
    access: Access = "label"
    pixels: PixelFormat = "uint8"
    minimize: bool = False
    bit_depth: int | None = None
    """For data deeper than 8 bits, whose queries are floats rounded to this depth."""
    goal: Goal = field(default_factory=Goal, kw_only=True)
    jpeg: bool = field(default=False, kw_only=True)
    """Queries and examples are JPEG files, and distances are those of their decoded pixels."""

    @cached_property
    def max_level(self) -> int | None:
        """The level of white on the grid that queries are rounded to, if there is one."""
        return 255 if self.pixels == "uint8" else self.bit_depth and 2**self.bit_depth - 1

    @property
    def is_sparse(self) -> bool:
        return NORMS[self.norm].is_sparse

    def with_mask(self, mask: Mask) -> "Threat":
        """This threat model for one image, whose projections leave pixels outside `mask` alone."""
        return _MaskedThreat(**{f.name: getattr(self, f.name) for f in fields(Threat)}, mask=mask)

    @cached_property
    def limit(self) -> float:
        """The largest distance that counts as a success."""
        if self.eps is None:
            return math.inf
        if self.norm == "linf" and self.max_level:
            return math.floor(self.eps * self.max_level + 1e-4) / self.max_level
        return self.eps

    @cached_property
    def radius(self) -> float:
        """The distance that an attack should aim for: zero when minimising."""
        return 0.0 if self.minimize else self.limit

    def is_within_limit(self, distance: float) -> bool:
        return distance <= self.limit + _FLOAT32_TOLERANCE

    def size(self, delta: Image) -> float:
        return NORMS[self.norm].size(delta)

    def as_sent(self, candidate: Pixels) -> Pixels:
        """The pixels that the model would receive: clipped, and rounded to the pixel grid."""
        if self.pixels == "uint8":
            return to_uint8(candidate)
        values = to_float(candidate).clip(0, 1)
        if self.max_level is None:
            return values
        return np.rint(values * np.float32(self.max_level)) / np.float32(self.max_level)

    def distance(self, a: Pixels, b: Pixels) -> float:
        """The exact distance between two images."""
        if a.dtype == b.dtype == np.uint8:
            if self.is_sparse:
                return self.size(np.subtract(a, b, dtype=np.float32))
            if self.norm == "linf":
                return int((np.maximum(a, b) - np.minimum(a, b)).max()) / 255
            return self.size(np.subtract(a, b, dtype=np.float64)) / 255
        return self.size(np.subtract(to_float(a), to_float(b), dtype=np.float64))

    def project(self, image: Image, delta: Image) -> Image:
        """`image + delta`, brought inside the ball even after clipping and rounding."""
        delta = NORMS[self.norm].project(delta, self.limit)
        if self.norm == "linf" or self.is_sparse:
            return (image + delta).clip(0, 1)
        return self._scale_to_radius(image, delta, self.limit, scale=1.0, max_scale=1.0)

    def stretch(self, image: Image, direction: Image, radius: float) -> Image:
        """The point along `direction` that lies at `radius`, or just inside, once it is sent.

        Under L-infinity it is not rescaled: clipping may shorten it, and rounding takes a radius
        between two levels to the nearer one. Under L0 and for a patch, the largest entries of
        `direction` that fit are moved to 0 or 1.
        """
        if self.is_sparse:
            return (image + np.sign(NORMS[self.norm].project(direction, radius))).clip(0, 1)
        size = self.size(direction)
        if size == 0:
            return image
        if self.norm == "linf":
            return (image + direction * (radius / size)).clip(0, 1)
        return self._scale_to_radius(
            image, direction, radius, scale=radius / size, max_scale=math.inf
        )

    def _scale_to_radius(
        self, image: Image, delta: Image, radius: float, scale: float, max_scale: float
    ) -> Image:
        """Rescale `delta`, up to `max_scale`, until the sent image is just within `radius`."""
        origin = self.as_sent(image)
        best, min_scale = origin, 0.0
        for _ in range(_MAX_SCALING_STEPS):
            sent = self.as_sent(image + delta * scale)
            distance = self.distance(sent, origin)
            if distance <= radius:
                best, min_scale = sent, scale
                if distance >= 0.99 * radius or scale >= max_scale:
                    break
            else:
                max_scale = scale
            scale *= min(2.0, 0.998 * radius / max(distance, 1e-12))
            if not min_scale < scale < max_scale:
                # Rounding makes the distance a step function, so the ratio can overshoot.
                scale = (min_scale + max_scale) / 2
        return to_float(best)


@dataclass(frozen=True)
class _MaskedThreat(Threat):
    mask: Mask = field(kw_only=True, compare=False, repr=False)

    def project(self, image: Image, delta: Image) -> Image:
        return super().project(image, delta * self.mask)

    def stretch(self, image: Image, direction: Image, radius: float) -> Image:
        return super().stretch(image, direction * self.mask, radius)
