"""The fixed-radius cascade: which descents run, and when each is abandoned.

The unit of work is a pair of an image and a rival class. Four measurements, all in logits, estimate
how much further a pair's margin can fall:
- the Frank-Wolfe *gap*: the decrease that the gradient at the best point still predicts;
- the *progress*: the decrease so far;
- the *nonlinearity*: the progress times the cosine distance between that gradient and the one at
  the clean image;
- the *roughness*: the progress times a factor that grows with the disagreement between descents
  from different starts. The factor is shared by an image's pairs, because each has few restarts.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pinprick.attacks.gradient.descent import (
    Descents,
    continue_descents,
    create_clean_descents,
    create_schedule,
    sample_starts,
    start_descents,
)
from pinprick.attacks.gradient.geometry import FULL_STEP, compute_dot_products, normalize_rows
from pinprick.attacks.gradient.objective import ANY_CLASS, Array, Incumbents, Objective


class _Stage(NamedTuple):
    """A pair enters if its margin is below the weighted sum of its measurements."""

    step_sizes: list[float]
    momentum: float
    restart_count: int
    """Of each kind, noise and guided. The pair's best descent continues beside them."""
    gap: float
    progress: float = 0.0
    nonlinearity: float = 0.0
    roughness: float = 0.0


_FIRST_STEP_SIZES = [FULL_STEP, FULL_STEP, 1.0]
_STAGES = (
    _Stage([FULL_STEP], 0.0, 0, gap=5),
    _Stage([FULL_STEP], 0.0, 0, gap=3, progress=1),
    _Stage(create_schedule(6), 0.1, 1, gap=2, progress=0.05, nonlinearity=5),
    _Stage(create_schedule(16), 0.2, 1, gap=1.5, progress=0.02, roughness=3),
    _Stage(create_schedule(16), 0.2, 3, gap=1, progress=0.005, roughness=2),
    _Stage(create_schedule(10), 0.1, 6, gap=0, roughness=1),
    _Stage(create_schedule(60), 0.4, 1, gap=1, progress=0.003, roughness=0.1),
)
_PROBED_PAIR_COUNT = 2
"""Nonlinearity counts only for this many pairs per image, whose restarts measure its roughness."""
_CONVERGED_SPREAD = 0.02
"""Short descents into one minimum differ by about this fraction of the progress."""
_BASIN_SPREAD = 0.03
"""Roughness is the square of the spread in excess of `_CONVERGED_SPREAD`, divided by this."""
_MAX_ROUGHNESS = 1.5
"""The roughness term is at most this multiple of the progress."""


def _compute_cosine_distances(a: Tensor, b: Tensor) -> Array:
    return 1 - torch.cosine_similarity(normalize_rows(a), normalize_rows(b)).cpu().numpy()


@dataclass(frozen=True)
class Cascade:
    objective: Objective
    rival_count: int
    effort: float

    def run_stages(self, indices: Array, radii: Array) -> Incumbents:
        """Attack the images `indices`. `radii` has one entry per image of the objective."""
        best = Incumbents(self.objective, radii)
        self.run_first_stage(best, indices)
        indices = indices[~best.is_solved[indices]]
        if not len(indices):
            return best
        clean = self._start_pairs(best, indices)
        pairs = clean.select_rows(np.arange(len(clean.indices)))
        gaps, cosine_distances = self._compute_gaps(best, pairs), np.zeros(len(pairs.indices))
        spreads = np.zeros(len(radii))
        for stage in _STAGES:
            roughness = spreads[pairs.indices] ** 2 / _BASIN_SPREAD
            ranks = pairs.losses.reshape(len(indices), -1).argsort(1).argsort(1).ravel()
            weights = stage.progress + stage.nonlinearity * cosine_distances * (
                ranks < _PROBED_PAIR_COUNT
            )
            weights += np.minimum(stage.roughness * roughness, _MAX_ROUGHNESS)
            max_decreases = stage.gap * gaps + weights * (clean.losses - pairs.losses)
            is_promising = pairs.losses < self.effort * max_decreases
            rows = np.flatnonzero(is_promising & ~best.is_solved[pairs.indices])
            if not len(rows):
                continue
            ends, loss_ranges = self._run_stage(best, pairs.select_rows(rows), stage)
            pairs.assign_rows(rows, ends)
            gaps[rows] = self._compute_gaps(best, ends)
            clean_gradients = clean.gradients[self.objective.to_tensor(rows)]
            cosine_distances[rows] = _compute_cosine_distances(clean_gradients, ends.gradients)
            if stage.restart_count:
                disagreements = np.maximum(loss_ranges, gaps[rows])
                progress = np.maximum(clean.losses[rows] - ends.losses, disagreements).clip(1e-100)
                np.maximum.at(spreads, ends.indices, disagreements / progress - _CONVERGED_SPREAD)
        return best

    def run_first_stage(self, best: Incumbents, indices: Array) -> None:
        """Take a few steps on the margin against all classes, which solves most images."""
        starts = create_clean_descents(self.objective, indices)
        continue_descents(self.objective, best, starts, _FIRST_STEP_SIZES)

    def _start_pairs(self, best: Incumbents, indices: Array) -> Descents:
        objective = self.objective
        rivals = objective.rank_rivals(0 if objective.threat.targeted else self.rival_count)[
            indices
        ]
        if rivals.shape[1] < objective.clean.logits.shape[1] - 1:
            rivals = np.column_stack([rivals, np.full(len(indices), ANY_CLASS)])
        rows = indices.repeat(rivals.shape[1])
        deltas = objective.origins.new_zeros(len(rows), objective.origins.shape[1])
        return start_descents(objective, best, rows, rivals.ravel(), deltas)

    def _compute_gaps(self, best: Incumbents, pairs: Descents) -> Array:
        ball = self.objective.create_ball(pairs.indices, best.radii[pairs.indices])
        steps = pairs.deltas - ball.minimize_linear(pairs.gradients)
        return compute_dot_products(pairs.gradients, steps).cpu().numpy()

    def _run_stage(
        self, best: Incumbents, pairs: Descents, stage: _Stage
    ) -> tuple[Descents, Array]:
        """Return each pair's best descent, and the range of its descents' losses."""
        objective, starts, pair_count = self.objective, pairs, len(pairs.indices)
        if stage.restart_count:
            indices = np.tile(pairs.indices, stage.restart_count)
            deltas = [
                sample_starts(objective, indices, best.radii[indices], g) for g in (False, True)
            ]
            rivals = np.tile(pairs.rivals, 2 * stage.restart_count)
            restarts = start_descents(
                objective, best, np.tile(indices, 2), rivals, torch.cat(deltas)
            )
            starts = pairs.append_rows(restarts)
        ends = continue_descents(objective, best, starts, stage.step_sizes, momentum=stage.momentum)
        losses = ends.losses.reshape(-1, pair_count)
        best_rows = losses.argmin(0) * pair_count + np.arange(pair_count)
        return ends.select_rows(best_rows), np.ptp(losses, axis=0)
