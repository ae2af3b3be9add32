"""Hard-label queries, binary search and normal estimation for the decision-based attacks.

The attacks store floating-point perturbations, and the engine quantizes each query. Three
adaptations keep them effective on 8-bit pixels:

- A probe has an RMS of at least `probe_levels` levels, because quantization erases a smaller one.
- A binary search stops at the resolution of such a probe.
- Under L-infinity a fixed random dither is added to each pixel before quantization, so a radius
  between two levels is attained on average. A radius of an integer number of levels stays exact.
"""

import math
from collections.abc import Callable, Generator
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from pinprick.attacks.protocol import Task
from pinprick.pixels import UINT8_STEP, Image, Pixels
from pinprick.threat.norms import compute_l2_norm

type Subsearch[T] = Generator[Pixels, Any, T]
"""A subgenerator of a search that returns T; call it with `yield from`."""

type SearchPath = Callable[[float], Image]
"""Maps a scalar parameter, such as a radius or an angle, to a perturbation."""

type Count = Annotated[int, Field(ge=1)]
type Fraction = Annotated[float, Field(gt=0, le=1)]
type PixelLevels = Annotated[float, Field(gt=0, le=255)]

FLOAT_RESOLUTION = 1e-6
"""The smallest pixel change used with float32 pixels: about ten times the machine epsilon."""

_MAX_BATCH_ELEMENTS = 2**19
_MAX_BATCH_SIZE = 64


class DecisionOracle:
    """Reports whether perturbations of `task.image` are adversarial."""

    def __init__(self, task: Task, rng: np.random.Generator, probe_levels: float = 1.0) -> None:
        self.image = task.image
        self.compute_norm = task.threat.size
        self.is_linf = task.threat.norm == "linf"
        self.is_quantized = task.threat.pixels == "uint8"
        self.min_probe_rms = probe_levels * UINT8_STEP if self.is_quantized else FLOAT_RESOLUTION
        self.min_probe_l2_norm = self.min_probe_rms * math.sqrt(self.image.size)
        self._dithered_image = self.image
        if self.is_quantized and self.is_linf:
            dither = rng.random(self.image.shape, dtype=np.float32) - 0.5
            # Slightly under half a level, so rounding error cannot change an integer radius.
            self._dithered_image = self.image + dither * (0.998 * UINT8_STEP)
        self._lower_bound, self._upper_bound = -self.image, 1 - self.image

    def is_adversarial(self, perturbation: Image) -> Subsearch[bool]:
        return (yield self._dithered_image + perturbation).fooled

    def query_batch(self, perturbations: Image) -> Subsearch[list[bool]]:
        """Return whether each of `perturbations` is adversarial."""
        return [answer.fooled for answer in (yield self._dithered_image + perturbations)]

    def clip_perturbation(self, perturbation: Image) -> Image:
        """Clip `perturbation` so that the perturbed image is in [0, 1]."""
        clipped = np.maximum(perturbation, self._lower_bound)
        return np.minimum(clipped, self._upper_bound, out=clipped)

    def normalize_direction(self, direction: Image) -> Image:
        """Scale `direction` to unit length in the threat model's norm."""
        return direction / (self.compute_norm(direction) or 1.0)

    def clamp_tolerance(self, tolerance: float) -> float:
        """Raise a distance `tolerance`, in the threat model's norm, to the probe resolution."""
        # A random probe's component along the boundary normal is about its RMS in any dimension.
        divisor = math.sqrt(self.image.size) if self.is_linf else 1.0
        return max(tolerance, self.min_probe_rms / divisor)

    def bisect_boundary(
        self, path: SearchPath, benign: float, adversarial: float, tolerance: float
    ) -> Subsearch[float]:
        """Binary-search the parameter of `path` between `benign` and `adversarial`.

        Returns the adversarial endpoint once the interval is no wider than `tolerance`.
        """
        while abs(adversarial - benign) > tolerance:
            midpoint = (benign + adversarial) / 2
            if (yield from self.is_adversarial(path(midpoint))):
                adversarial = midpoint
            else:
                benign = midpoint
        return adversarial

    def estimate_normal(
        self,
        sample_probes: Callable[[int], tuple[Image, Image]],
        sample_count: int,
        *,
        subtract_baseline: bool,
    ) -> Subsearch[Image]:
        """Estimate the boundary normal as the mean of directions, negated where not adversarial.

        `sample_probes(n)` returns n perturbations to query and the direction of each. With
        `subtract_baseline`, the mean sign is subtracted from every sign, unless all are equal.
        """
        batch_size = min(_MAX_BATCH_SIZE, max(1, _MAX_BATCH_ELEMENTS // self.image.size))
        weighted_sum = np.zeros(self.image.size, np.float32)
        direction_sum = np.zeros_like(weighted_sum)
        sign_sum = 0.0
        for offset in range(0, sample_count, batch_size):
            probes, directions = sample_probes(min(batch_size, sample_count - offset))
            signs = np.array((yield from self.query_batch(probes)), np.float32) * 2 - 1
            directions = directions.reshape(len(signs), -1)
            weighted_sum += signs @ directions
            if subtract_baseline:
                direction_sum += directions.sum(axis=0)
                sign_sum += float(signs.sum())
        if abs(sign_sum) < sample_count:
            weighted_sum -= (sign_sum / sample_count) * direction_sum
        return weighted_sum.reshape(self.image.shape) / sample_count


def normalize_l2(vector: Image) -> Image:
    """Scale `vector` to unit L2 norm. A zero vector stays zero."""
    return vector / (compute_l2_norm(vector) or 1.0)


def compute_batch_norms(batch: Image, *, is_linf: bool = False) -> Image:
    """Return each image's L2 or L-infinity norm, at least 1e-30, with shape (n, 1, 1, 1)."""
    rows = batch.reshape(len(batch), -1)
    norms = np.abs(rows).max(axis=1) if is_linf else np.sqrt(np.vecdot(rows, rows))
    return np.maximum(norms, 1e-30).reshape(-1, 1, 1, 1)
