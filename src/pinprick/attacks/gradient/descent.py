"""Projected gradient descent with momentum on a batch of rows."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pinprick.attacks.gradient.geometry import FULL_STEP
from pinprick.attacks.gradient.objective import ANY_CLASS, Array, Incumbents, Objective

_SMOOTHING = 0.1
"""Per unit of step size, so that it vanishes as a descent converges."""


class Descents(NamedTuple):
    """The point of lowest loss in each of several descents."""

    indices: Array
    rivals: Array
    losses: Array
    deltas: Tensor
    gradients: Tensor

    def select_rows(self, rows: Array) -> "Descents":
        row_tensor = torch.as_tensor(rows, device=self.deltas.device)
        return Descents(
            self.indices[rows],
            self.rivals[rows],
            self.losses[rows],
            self.deltas[row_tensor],
            self.gradients[row_tensor],
        )

    def assign_rows(self, rows: Array, source: "Descents") -> None:
        row_tensor = torch.as_tensor(rows, device=self.deltas.device)
        self.losses[rows] = source.losses
        self.deltas[row_tensor], self.gradients[row_tensor] = source.deltas, source.gradients

    def append_rows(self, other: "Descents") -> "Descents":
        return Descents(
            np.concatenate([self.indices, other.indices]),
            np.concatenate([self.rivals, other.rivals]),
            np.concatenate([self.losses, other.losses]),
            torch.cat([self.deltas, other.deltas]),
            torch.cat([self.gradients, other.gradients]),
        )


def create_schedule(step_count: int, initial_size: float = FULL_STEP) -> list[float]:
    """Return step sizes, in radii, that decay quadratically towards zero."""
    return [initial_size * (1 - step / step_count) ** 2 for step in range(step_count)]


def create_clean_descents(objective: Objective, indices: Array) -> Descents:
    """Start on the margin against all classes, from the cached pass on the clean images."""
    gradients = objective.clean.gradients[objective.to_tensor(indices)]
    rivals, losses = np.full(len(indices), ANY_CLASS), objective.clean.losses[indices]
    return Descents(indices, rivals, losses, torch.zeros_like(gradients), gradients)


def start_descents(
    objective: Objective, best: Incumbents, indices: Array, rivals: Array, deltas: Tensor
) -> Descents:
    start = objective.evaluate_rows(indices, deltas, rivals)
    best.update_rows(indices, deltas, start.margins)
    return Descents(indices, rivals, start.losses, deltas, start.gradients)


def sample_starts(objective: Objective, indices: Array, radii: Array, is_guided: bool) -> Tensor:
    """Return random extreme points of the ball.

    Noise barely changes the logits. With `is_guided`, each point instead minimizes a random
    combination of logits, linearized at a noisy point (Tashiro, Song and Ermon, NeurIPS 2020).
    """
    ball, rngs = objective.create_ball(indices, radii), objective.get_rngs(indices)
    deltas = ball.round_deltas(ball.minimize_linear(ball.sample_noise(rngs)))
    if not is_guided:
        return deltas
    weights = np.stack([rng.normal(size=objective.clean.logits.shape[1]) for rng in rngs])
    # Weights that sum to zero ignore a shift of all logits.
    weight_tensor = objective.to_tensor(weights - weights.mean(1, keepdims=True))
    gradients = objective.evaluate_rows(
        indices,
        deltas,
        np.arange(len(indices)),
        loss=lambda logits, _, rows: (logits * weight_tensor[rows]).sum(1),
        record=False,
    ).gradients
    return ball.round_deltas(ball.minimize_linear(gradients))


def continue_descents(
    objective: Objective,
    best: Incumbents,
    starts: Descents,
    step_sizes: Sequence[float],
    *,
    momentum: float = 0.3,
    stop_when_solved: bool = True,
    record: bool = True,
) -> Descents:
    """Take one step per entry of `step_sizes`, and return every row's point of lowest loss.

    The iterate stays continuous, so that steps below one 8-bit level accumulate. The model is
    evaluated at its rounded copy.
    """
    result = starts._replace(
        losses=starts.losses.copy(),
        deltas=starts.deltas.clone(),
        gradients=starts.gradients.clone(),
    )
    rows = np.arange(len(starts.indices))
    ball = objective.create_ball(starts.indices, best.radii[starts.indices])
    deltas, velocity = starts.deltas, starts.gradients
    for step_size in step_sizes:
        if stop_when_solved and (is_solved := best.is_solved[starts.indices[rows]]).any():
            kept = objective.to_tensor(np.flatnonzero(~is_solved))
            rows, ball = rows[~is_solved], ball.select_rows(kept)
            deltas, velocity = deltas[kept], velocity[kept]
        if not len(rows):
            break
        deltas = ball.take_step(deltas, velocity, step_size)
        indices, rounded = starts.indices[rows], ball.round_deltas(deltas)
        loss = partial(objective.compute_margin_loss, smoothing=_SMOOTHING * step_size)
        rivals = starts.rivals[rows]
        current = objective.evaluate_rows(indices, rounded, rivals, loss=loss, record=record)
        best.update_rows(indices, rounded, current.margins)
        velocity = current.gradients.lerp(velocity, momentum)
        improved = np.flatnonzero(current.losses < result.losses[rows])
        result.losses[rows[improved]] = current.losses[improved]
        source, destination = objective.to_tensor(np.stack([improved, rows[improved]]))
        result.deltas[destination] = rounded[source]
        result.gradients[destination] = current.gradients[source]
    return result
