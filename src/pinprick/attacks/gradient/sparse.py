"""Gradient descent under L0 and for a patch: dense values, applied on a selected support.

Like Sparse-PGD (Zhong, Huang and Liu, ICML 2024), it keeps a value and a score for every pixel,
and updates those outside the support too.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pinprick.attacks.gradient.objective import ANY_CLASS, Array, Incumbents, Objective
from pinprick.attacks.protocol import GradientModel, GradientOutcome, Task
from pinprick.threat.norms import sum_windows

_STEP_COUNT = 30
_MIN_RESTART_COUNT = 6
_BISECTION_COUNT = 10
_INITIAL_SUPPORT_FACTOR = 4.0
"""Under L0 the support starts this many times too large, and shrinks over half of the steps."""
_VISITED_GAIN_FACTOR = 0.3
"""Discounts the pixels of earlier patches, so that restarts try other positions."""


class _SparseObjective(Objective):
    def compute_distances(self, deltas: Tensor) -> Array:
        images = deltas.cpu().numpy().reshape(-1, *self._image_shape)
        return np.array([self.threat.size(delta) for delta in images])


def run_sparse_descents(
    model: GradientModel,
    tasks: Sequence[Task],
    rngs: Sequence[np.random.Generator],
    pass_count: int,
    rival_count: int,
    effort: float,
) -> list[GradientOutcome]:
    objective = _SparseObjective(model, tasks, rngs, pass_count)
    threat, (_, height, width) = objective.threat, tasks[0].image.shape
    descent = _Descent(objective, tasks[0].image.shape, math.ceil(effort * _STEP_COUNT))
    rival_table = np.full((len(tasks), 1), ANY_CLASS)
    if not threat.targeted:
        rival_table = np.hstack([rival_table, objective.rank_rivals(rival_count)])

    # Each image's largest size that failed, and smallest that succeeded.
    max_size = height * width if threat.norm == "l0" else max(height, width)
    lower = np.full(len(tasks), 0 if threat.minimize else threat.limit - 1)
    upper = np.full(len(tasks), 1 + (max_size if threat.minimize else threat.limit))
    min_size = 1 if threat.minimize else threat.limit
    bisection_count = _BISECTION_COUNT * threat.minimize
    for restart in range(-bisection_count, max(_MIN_RESTART_COUNT, rival_table.shape[1])):
        indices = np.flatnonzero(upper > min_size)
        if not len(indices):
            break
        sizes = np.minimum(np.floor(np.sqrt((lower + 1) * upper)), upper - 1)
        rivals = rival_table[:, max(0, restart) % rival_table.shape[1]]
        is_solved = descent.run_steps(indices, sizes, rivals)
        upper, lower = np.where(is_solved, sizes, upper), np.where(is_solved, lower, sizes)
    return [
        GradientOutcome(
            objective.get_candidates(index),
            int(objective.forward_counts[index]),
            int(objective.backward_counts[index]),
            "zero gradients" if is_zero and upper[index] > min_size else None,
        )
        for index, is_zero in enumerate(~objective.clean.gradients.any(1).cpu().numpy())
    ]


class _Descent:
    def __init__(self, objective: Objective, shape: tuple[int, ...], step_count: int) -> None:
        self._objective, self._shape, self._step_count = objective, shape, step_count
        self._is_patch = objective.threat.norm == "patch"
        self._novelty = np.ones((len(objective.indices), *shape[1:]), np.float32)

    def run_steps(self, indices: Array, sizes: Array, rivals: Array) -> Array:
        """Descend on the images `indices`. Other arrays, and the result, cover all images."""
        objective, best = self._objective, Incumbents(self._objective, sizes)
        ball = objective.create_ball(indices, np.ones(len(indices)))
        start = ball.project_deltas(0.1 * ball.sample_noise(objective.get_rngs(indices)))
        gradients = objective.evaluate_rows(indices, start, rivals[indices], record=False).gradients
        values = ball.minimize_linear(gradients)
        scores = self._compute_gains(values, gradients)
        if self._is_patch:
            scores = self._select_patches(indices, scores, sizes[indices])
        for step in range(self._step_count):
            progress = step / self._step_count
            factor = 1.0 if self._is_patch else _INITIAL_SUPPORT_FACTOR ** max(0, 1 - 2 * progress)
            support = (
                scores if self._is_patch else self._select_pixels(scores, factor * sizes[indices])
            )
            deltas = ball.round_deltas(values * support.repeat(1, self._shape[0]))
            current = objective.evaluate_rows(indices, deltas, rivals[indices], record=factor == 1)
            if factor == 1:
                best.update_rows(indices, deltas, current.margins)
            values = ball.take_step(values, current.gradients, 0.5 * (1 - progress) + 0.05)
            if not self._is_patch:
                scores = scores + self._compute_gains(values, current.gradients)
            if (is_solved := best.is_solved[indices]).all():
                break
            rows = objective.to_tensor(np.flatnonzero(~is_solved))
            indices, ball = indices[~is_solved], ball.select_rows(rows)
            values, scores = values[rows], scores[rows]
        return best.is_solved

    def _compute_gains(self, values: Tensor, gradients: Tensor) -> Tensor:
        """Return each pixel's linearized decrease of the loss, relative to the largest."""
        gains = -(values * gradients).view(len(values), self._shape[0], -1).sum(1)
        return gains / gains.abs().amax(1, keepdim=True).clamp_min(1e-30)

    def _select_pixels(self, scores: Tensor, counts: Array) -> Tensor:
        if self._objective.masks is not None:
            # A pixel outside the mask has a score of exactly zero, and must not take a slot.
            scores = scores.masked_fill(scores == 0, -math.inf)
        order = scores.argsort(dim=1, descending=True, stable=True)
        ranks = torch.arange(scores.shape[1], device=scores.device)
        is_selected = ranks < self._objective.to_tensor(np.floor(counts))[:, None]
        return torch.empty_like(is_selected).scatter_(1, order, is_selected)

    def _select_patches(self, indices: Array, gains: Tensor, sides: Array) -> Tensor:
        planes = gains.cpu().numpy().reshape(-1, *self._shape[1:])
        supports = np.zeros(planes.shape, bool)
        for index, plane, support, side in zip(
            indices, planes, supports, sides.astype(int), strict=True
        ):
            totals = sum_windows(plane * self._novelty[index], side)
            top, left = np.unravel_index(totals.argmax(), totals.shape)
            support[top : top + side, left : left + side] = True
            self._novelty[index, support] *= _VISITED_GAIN_FACTOR
        return self._objective.to_tensor(supports).flatten(1)
