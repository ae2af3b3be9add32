"""Moving each candidate to a nearby image that a JPEG file can hold, without leaving the ball."""

from typing import Any

import numpy as np

from pinprick.attacks.protocol import SUSPEND, Search, Task
from pinprick.engine.search.candidates import CandidateGenerator
from pinprick.errors import InputError
from pinprick.jpeg import FixedPointSearch, encode_jpeg
from pinprick.pixels import Pixels, Uint8Image, to_uint8
from pinprick.threat import Threat

_MAX_SHRINK_STEPS = 8
_SHRINK_MARGIN = 0.995
_GOLDEN_RATIO = 0.618034


class JpegProjector:
    def __init__(self, threat: Threat, original: Pixels) -> None:
        self._threat, self._original = threat, to_uint8(original)
        self._search = FixedPointSearch(original.shape)
        self._max_distance = threat.limit
        """Before encoding, under L1 and L2. It only falls, so like candidates are scaled alike."""

    def project_candidate(self, candidate: Uint8Image) -> Uint8Image:
        """Return a fixed point of the JPEG codec, inside the ball if `candidate` is."""
        threat, original = self._threat, self._original
        distance = threat.distance(candidate, original)
        if threat.norm == "linf":
            # Beyond the radius, or when minimising, a candidate keeps its own distance.
            return self._find_within_levels(
                candidate, max(1, round(255 * max(distance, threat.radius)))
            )
        if not threat.is_within_limit(distance):
            return self._find_within_levels(candidate, 255)
        for _ in range(_MAX_SHRINK_STEPS):
            scale = min(1.0, self._max_distance / distance) if distance else 1.0
            result = self._find_within_levels(self._scale_perturbation(candidate, scale), 255)
            result_distance = threat.distance(result, original)
            if threat.is_within_limit(result_distance):
                break
            shrink_factor = _SHRINK_MARGIN * threat.limit / result_distance
            self._max_distance = max(scale * distance * shrink_factor, threat.limit / 4)
        return result

    def _find_within_levels(self, candidate: Uint8Image, level_count: int) -> Uint8Image:
        levels = self._original.astype(np.int16)
        lower, upper = (
            (levels + offset).clip(0, 255).astype(np.uint8)
            for offset in (-level_count, level_count)
        )
        return self._search.find_fixed_point(candidate, lower, upper)

    def _scale_perturbation(self, candidate: Uint8Image, scale: float) -> Uint8Image:
        """Dithers, because rounding would leave a perturbation of a few levels as it is."""
        if scale == 1:
            return candidate
        dither = (np.arange(candidate.size) * _GOLDEN_RATIO % 1).reshape(candidate.shape)
        delta = np.subtract(candidate, self._original, dtype=np.float64)
        return (self._original + np.floor(delta * scale + dither)).astype(np.uint8)


class JpegCandidateGenerator(CandidateGenerator):
    def __init__(self, attack_name: str, search: Search, task: Task) -> None:
        super().__init__(attack_name, search, task)
        self._projector = JpegProjector(task.threat, task.image)

    def generate_next(self, answer: Any) -> Pixels | None:
        candidate = super().generate_next(answer)
        if candidate is None or candidate is SUSPEND:
            return candidate
        if candidate.ndim == 3:
            return self._projector.project_candidate(candidate)
        return np.array(list(map(self._projector.project_candidate, candidate)), np.uint8).reshape(
            candidate.shape
        )


def check_jpeg_support(threat: Threat, image: Pixels, has_mask: bool) -> None:
    """Refuse a threat model in which the encoder's rounding alone would defeat the attack."""
    encode_jpeg(image)
    if has_mask or threat.norm not in ("linf", "l2", "l1"):
        option = "mask" if has_mask else f"norm={threat.norm!r}"
        raise InputError(
            f"{option} cannot be used with image_format='jpeg', because the encoder also changes "
            "the pixels that must stay fixed. Use linf or l2, without a mask."
        )
    if threat.norm != "linf":
        image = to_uint8(image)
        nearest = FixedPointSearch(image.shape).find_fixed_point(
            image, np.zeros_like(image), np.full_like(image, 255)
        )
        if (error := threat.distance(nearest, image)) > threat.limit / 2:
            raise InputError(
                f"eps={threat.eps:g} is too small for image_format='jpeg': the encoder's rounding "
                f"alone has an {threat.norm} norm of {error:.3g}. Use at least twice that, or linf."
            )
