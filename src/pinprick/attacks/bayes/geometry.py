"""The feasible set of latents under each norm, in units of the radius, and their decoding."""

import math
from abc import ABC, abstractmethod

import numpy as np

from pinprick.attacks.bayes.lbfgs import Array
from pinprick.attacks.protocol import Task
from pinprick.attacks.subspaces import NearestSubspace, Subspace
from pinprick.pixels import Image
from pinprick.threat import NORMS

# Bases other than "nearest" are scaled to this RMS, in radii, so that most pixels saturate.
_SATURATION_RMS = 4.0
# The distance from a pixel value to the bounds 0 and 1, averaged over both bounds.
_MEAN_DISTANCE_TO_BOUND = 0.5


class LatentGeometry(ABC):
    max_l2_norm: float
    """The scale of the feasible set: an upper bound on the L2 norm of its latents."""

    def __init__(self, task: Task, subspace: Subspace) -> None:
        self._task, self._subspace = task, subspace
        self.dimension = math.prod(subspace.shape)

    @abstractmethod
    def project_latent(self, latent: Array) -> Array:
        """Return the feasible point nearest to `latent`."""

    def project_sample(self, sample: Array) -> Array:
        """Convert a random `sample` in pixel units to a feasible latent."""
        return self.project_latent(sample)

    def create_candidate(self, latent: Array) -> Image:
        task = self._task
        return task.threat.stretch(task.image, self._decode_latent(latent), task.threat.radius)

    def _decode_latent(self, latent: Array) -> Image:
        return self._subspace.to_perturbation(latent.reshape(self._subspace.shape))


class LinfGeometry(LatentGeometry):
    def __init__(self, task: Task, subspace: Subspace) -> None:
        super().__init__(task, subspace)
        self.max_l2_norm = math.sqrt(self.dimension)

    def project_latent(self, latent: Array) -> Array:
        return np.minimum(np.maximum(latent, -1), 1)

    def project_sample(self, sample: Array) -> Array:
        return self.project_latent(sample / self._task.threat.radius)

    def create_candidate(self, latent: Array) -> Image:
        task = self._task
        delta = self._decode_latent(latent * task.threat.radius)
        if not isinstance(self._subspace, NearestSubspace) and (norm := NORMS["l2"].size(delta)):
            delta *= _SATURATION_RMS * task.threat.radius * math.sqrt(delta.size) / norm
        return task.threat.project(task.image, delta)


class L2Geometry(LatentGeometry):
    max_l2_norm = 1.0

    def project_latent(self, latent: Array) -> Array:
        return latent / (math.sqrt(latent @ latent) or 1)


class L1Geometry(LatentGeometry):
    """The unit L1 sphere, with entries bounded so that a typical block of pixels is not clipped."""

    def __init__(self, task: Task, subspace: Subspace) -> None:
        super().__init__(task, subspace)
        capacity = _MEAN_DISTANCE_TO_BOUND * task.image.size / self.dimension / task.threat.radius
        self._max_entry = min(1.0, max(capacity, 1 / self.dimension))
        self.max_l2_norm = math.sqrt(self._max_entry)

    def project_latent(self, latent: Array) -> Array:
        magnitude = np.abs(latent)
        # The L1 norm after soft thresholding and clipping is piecewise linear in the threshold.
        # Each entry contributes a slope of 1 between `magnitude - max_entry` and `magnitude`.
        knots = np.concatenate([magnitude, magnitude - self._max_entry])
        order = np.argsort(-knots)
        knots = knots[order]
        slopes = np.where(order < len(latent), 1, -1).cumsum()
        norms = np.append(0, (slopes[:-1] * (knots[:-1] - knots[1:])).cumsum())
        threshold = np.interp(1, norms, knots)
        return np.copysign((magnitude - threshold).clip(0, self._max_entry), latent)


def create_geometry(task: Task, subspace: Subspace) -> LatentGeometry:
    if task.threat.norm == "linf":
        return LinfGeometry(task, subspace)
    # Only nearest-neighbor upsampling keeps the L1 norms of latent and image proportional.
    if task.threat.norm == "l1" and isinstance(subspace, NearestSubspace):
        return L1Geometry(task, subspace)
    return L2Geometry(task, subspace)
