"""Batched geometry of a norm ball intersected with the pixel range.

Perturbations are flattened to (row count, dimension), and each row has its own radius.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from pinprick.threat import NormName, Threat

FULL_STEP = 2.0
"""The ball's diameter in radii. A step of this size goes to the linearized loss's minimum."""

_TINY = 1e-30
_ROUNDING_BISECTION_COUNT = 9
_MAX_ROUNDING_OCTAVES = 6


def normalize_rows(values: Tensor) -> Tensor:
    """Scale each row to a largest magnitude of 1, so that its squares cannot underflow."""
    return values / values.abs().amax(1, keepdim=True).clamp_min(_TINY)


def compute_dot_products(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(1)


class Ball(ABC):
    order: ClassVar[float]
    step_scale: ClassVar[float] = 1.0
    """Lengthens steps where the projection undoes most of each."""

    def __init__(
        self, origins: Tensor, radii: Tensor, is_quantized: bool, masks: Tensor | None = None
    ) -> None:
        """`masks` is true for the values that may change."""
        self.origins, self.radii, self.is_quantized = origins, radii, is_quantized
        self.lower, self.upper, self.masks = -origins, 1 - origins, masks
        if masks is not None:
            self.lower.mul_(masks)
            self.upper.mul_(masks)

    @classmethod
    def compute_norms(cls, deltas: Tensor) -> Tensor:
        return torch.linalg.vector_norm(deltas, cls.order, dim=1, keepdim=True)

    @classmethod
    def compute_safe_radius(cls, threat: Threat) -> float:
        """Return a radius whose points stay within `threat.limit` despite float32 error."""
        if threat.pixels == "float" or threat.eps is None:
            return threat.limit * (1 - 1e-5)
        # The sum of powers of 8-bit differences is an integer, so half a unit is a safe slack.
        level_budget = math.floor((255 * (threat.limit + 5e-8)) ** cls.order) + 0.5
        return (level_budget * (1 - 1e-6)) ** (1 / cls.order) / 255

    def select_rows(self, rows: Tensor) -> Self:
        masks = None if self.masks is None else self.masks[rows]
        return type(self)(self.origins[rows], self.radii[rows], self.is_quantized, masks)

    @abstractmethod
    def project_deltas(self, deltas: Tensor) -> Tensor:
        """Return the nearest feasible perturbations."""

    @abstractmethod
    def minimize_linear(self, gradients: Tensor) -> Tensor:
        """Return the feasible perturbations with the lowest dot product with `gradients`."""

    @abstractmethod
    def compute_direction(self, gradients: Tensor) -> Tensor:
        """Return the ascent step that corresponds to a step size of 1."""

    def take_step(self, deltas: Tensor, gradients: Tensor, step_size: float) -> Tensor:
        if step_size >= FULL_STEP:
            return self.minimize_linear(gradients)
        directions = self.compute_direction(gradients)
        return self.project_deltas(deltas.sub(directions, alpha=step_size * self.step_scale))

    def sample_noise(self, rngs: Sequence[np.random.Generator]) -> Tensor:
        """Return uniform noise in [-1, 1], with row i drawn from `rngs[i]`."""
        noise = np.stack([rng.random(self.origins.shape[1], np.float32) for rng in rngs])
        values = torch.from_numpy(noise).to(self.origins.device).mul_(2).sub_(1)
        return values if self.masks is None else values.mul_(self.masks)

    def round_deltas(self, deltas: Tensor) -> Tensor:
        """With 8-bit pixels, round to the grid and use as much of the radius as fits.

        Rounding `scale * deltas` at the largest feasible scale is the Lagrangian solution for a
        linear loss. The remaining budget goes to the coordinates that would round up next.
        """
        if not self.is_quantized:
            return deltas
        levels, budget = deltas.abs() * 255, (self.radii * 255) ** self.order
        max_levels = (self._get_headroom(deltas) * 255).round_()

        def round_levels(octaves: Tensor) -> Tensor:
            return (levels * octaves.exp2()).round_().clamp_(max=max_levels)

        # Rounding at most doubles a value, so a scale of 1/2 is always feasible.
        octaves, width = torch.full_like(budget, -1.0), float(_MAX_ROUNDING_OCTAVES)
        for _ in range(_ROUNDING_BISECTION_COUNT):
            width /= 2
            cost = round_levels(octaves + width).pow_(self.order).sum(1, keepdim=True)
            octaves += width * (cost <= budget)
        inner, outer = round_levels(octaves), round_levels(octaves + width)
        inner_costs = inner**self.order
        extra_costs = (outer**self.order - inner_costs).cumsum(1)
        fits = extra_costs <= budget - inner_costs.sum(1, keepdim=True)
        return torch.where(fits, outer, inner).copysign_(deltas).div_(255)

    def _get_headroom(self, directions: Tensor) -> Tensor:
        """Return how far each pixel can move along the sign of `directions`."""
        return torch.where(directions > 0, self.upper, -self.lower)


class LinfBall(Ball):
    order = math.inf

    def __init__(
        self, origins: Tensor, radii: Tensor, is_quantized: bool, masks: Tensor | None = None
    ) -> None:
        if is_quantized:
            radii = (radii * 255 + 1e-3).floor() / 255
        super().__init__(origins, radii, is_quantized, masks)
        self.lower.clamp_(min=-radii)
        self.upper.clamp_(max=radii)

    @classmethod
    def compute_norms(cls, deltas: Tensor) -> Tensor:
        return deltas.abs().amax(1, keepdim=True)

    @classmethod
    def compute_safe_radius(cls, threat: Threat) -> float:
        return threat.limit

    def project_deltas(self, deltas: Tensor) -> Tensor:
        return deltas.clamp(self.lower, self.upper)

    def minimize_linear(self, gradients: Tensor) -> Tensor:
        return gradients.sign().neg_().clamp_(self.lower, self.upper)

    def compute_direction(self, gradients: Tensor) -> Tensor:
        return gradients.sign().mul_(self.radii)

    def round_deltas(self, deltas: Tensor) -> Tensor:
        return deltas.mul(255).round_().div_(255) if self.is_quantized else deltas


class L2Ball(Ball):
    order = 2
    step_scale = 6.0

    def project_deltas(self, deltas: Tensor) -> Tensor:
        return self._scale_to_radius(deltas, max_scale=1.0, iteration_count=2)

    def minimize_linear(self, gradients: Tensor) -> Tensor:
        return self._scale_to_radius(-normalize_rows(gradients), max_scale=1e9, iteration_count=5)

    def compute_direction(self, gradients: Tensor) -> Tensor:
        gradients = normalize_rows(gradients)
        return gradients * (self.radii / self.compute_norms(gradients).clamp_min(1))

    def _scale_to_radius(self, deltas: Tensor, max_scale: float, iteration_count: int) -> Tensor:
        """Solve ||clip(scale * deltas)|| = radius by Newton's method on the squared scale.

        The squared norm is concave in it, so every iterate is feasible.
        """
        squares, max_squares = deltas.square(), self._get_headroom(deltas).square_()
        squared_scale = torch.zeros_like(self.radii)
        for _ in range(iteration_count + 1):
            clipped = (squares * squared_scale).clamp_(max=max_squares)
            slack = (self.radii.square() - clipped.sum(1, keepdim=True)).clamp_min(0)
            slope = (max_squares - clipped).sign_().mul_(squares).sum(1, keepdim=True)
            squared_scale = (squared_scale + slack / slope.clamp_min(_TINY)).clamp_max(max_scale**2)
        return (deltas * squared_scale.sqrt()).clamp_(self.lower, self.upper)


class L1Ball(Ball):
    order = 1
    step_scale = 10.0
    _BISECTION_COUNT = 22

    def project_deltas(self, deltas: Tensor) -> Tensor:
        """Soft-threshold and clip, at the smallest threshold that is feasible."""
        magnitudes, headroom = deltas.abs(), self._get_headroom(deltas)
        width = magnitudes.amax(1, keepdim=True)
        threshold = width.clone()
        for _ in range(self._BISECTION_COUNT):
            width = width / 2
            shrunk = (magnitudes - (threshold - width)).relu_().clamp_(max=headroom)
            threshold -= width * (shrunk.sum(1, keepdim=True) <= self.radii)
        threshold *= magnitudes.clamp(max=headroom).sum(1, keepdim=True) > self.radii
        return (magnitudes - threshold).relu_().clamp_(max=headroom).copysign_(deltas)

    def minimize_linear(self, gradients: Tensor) -> Tensor:
        """Saturate pixels in descending order of gradient magnitude until the radius is used."""
        order = gradients.abs().argsort(dim=1, descending=True, stable=True)
        headroom = self._get_headroom(-gradients).gather(1, order)
        amounts = (self.radii - (headroom.cumsum(1) - headroom)).relu_().clamp_(max=headroom)
        return torch.empty_like(amounts).scatter_(1, order, amounts).mul_(-gradients.sign())

    def compute_direction(self, gradients: Tensor) -> Tensor:
        return normalize_rows(gradients) * self.radii.clamp_max(1)


BALLS: dict[NormName, type[Ball]] = {"linf": LinfBall, "l2": L2Ball, "l1": L1Ball}
# The value of a sparse perturbation's pixel is bounded only by the pixel range.
BALLS |= {"l0": LinfBall, "patch": LinfBall}
