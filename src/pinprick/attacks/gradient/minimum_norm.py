"""Minimum-norm search: minimize the margin at the current distance, then shrink to the boundary."""

import numpy as np
import torch
from torch import Tensor

from pinprick.attacks.gradient.descent import Descents, continue_descents, create_schedule
from pinprick.attacks.gradient.geometry import compute_dot_products
from pinprick.attacks.gradient.objective import ANY_CLASS, Array, Incumbents, Objective
from pinprick.attacks.gradient.stages import Cascade

_MIN_IMPROVEMENT = 0.003
_MAX_ROUND_COUNT = 40
_BISECTION_COUNT = 10
_STEP_SIZES = create_schedule(12)
_MIN_RADIUS_FRACTION = 1e-6


class _ClosestExamples:
    def __init__(self, objective: Objective) -> None:
        self.distances = np.full(len(objective.indices), np.inf)
        self.deltas = torch.zeros_like(objective.origins)
        self._objective = objective

    def shrink_solved(self, best: Incumbents, indices: Array) -> Array:
        """Bisect each solved image's perturbation, and return the indices of those images."""
        objective, indices = self._objective, indices[best.is_solved[indices]]
        if not len(indices):
            return indices
        deltas = best.deltas[objective.to_tensor(indices)]
        distances = objective.compute_distances(deltas)
        self._keep_closer(indices, deltas, np.ones(len(indices), bool))
        scales = np.ones(len(indices))
        for step in range(1, _BISECTION_COUNT + 1):
            trial_scales = scales - 0.5**step
            ball = objective.create_ball(indices, distances * trial_scales)
            scaled = deltas * objective.to_tensor(trial_scales[:, None])
            trials = ball.round_deltas(ball.project_deltas(scaled))
            margins = objective.evaluate_rows(indices, trials, differentiate=False).margins
            is_adversarial = margins < -objective.tolerances[indices]
            self._keep_closer(indices, trials, is_adversarial)
            scales = np.where(is_adversarial, trial_scales, scales)
        return indices

    def refine_examples(self, indices: Array) -> None:
        objective, deltas = self._objective, self.deltas[self._objective.to_tensor(indices)]
        best = Incumbents(objective, self.distances * (1 + 1e-6))
        start = objective.evaluate_rows(indices, deltas)
        rivals = np.full(len(indices), ANY_CLASS)
        starts = Descents(indices, rivals, start.losses, deltas, start.gradients)
        continue_descents(objective, best, starts, _STEP_SIZES, stop_when_solved=False)
        self.shrink_solved(best, indices)

    def _keep_closer(self, indices: Array, deltas: Tensor, is_adversarial: Array) -> None:
        distances = self._objective.compute_distances(deltas)
        rows = np.flatnonzero(is_adversarial & (distances < self.distances[indices]))
        self.distances[indices[rows]] = distances[rows]
        source, destination = self._objective.to_tensor(np.stack([rows, indices[rows]]))
        self.deltas[destination] = deltas[source]


def minimize_distances(cascade: Cascade) -> Incumbents:
    """Return each image's failed attack at the largest radius below its closest example."""
    objective = cascade.objective
    closest = _ClosestExamples(objective)
    max_radius = objective.compute_distances(torch.ones_like(objective.origins[:1]))[0]
    _find_initial_examples(cascade, closest, max_radius)
    failures = Incumbents(objective, np.minimum(closest.distances, max_radius))

    def run_cascade(indices: Array, radii: Array) -> Array:
        """Return the solved images among `indices`, and add the others to `failures`."""
        best = cascade.run_stages(indices, radii)
        failed = indices[~best.is_solved[indices]]
        failures.radii[failed] = radii[failed]
        failures.update_rows(failed, best.deltas[objective.to_tensor(failed)], best.margins[failed])
        return closest.shrink_solved(best, indices)

    def reduce_distances(indices: Array) -> None:
        for _ in range(_MAX_ROUND_COUNT):
            if not len(indices):
                break
            radii = np.minimum(closest.distances * (1 - _MIN_IMPROVEMENT), max_radius)
            if len(found := indices[np.isfinite(closest.distances[indices])]):
                closest.refine_examples(found)
            is_stalled = closest.distances[indices] > radii[indices]
            indices = np.union1d(indices[~is_stalled], run_cascade(indices[is_stalled], radii))

    reduce_distances(objective.indices)
    # Robust accuracy at eps must be no higher than a fixed-radius run's.
    outside = np.flatnonzero(closest.distances > objective.limits * (1 + 1e-6))
    reduce_distances(run_cascade(outside, np.minimum(objective.limits, failures.radii)))
    return failures


def _find_initial_examples(cascade: Cascade, closest: _ClosestExamples, max_radius: float) -> None:
    """Start at the linearized distance to the boundary, and double the radius until solved."""
    objective, indices = cascade.objective, cascade.objective.indices
    min_radius = max_radius * _MIN_RADIUS_FRACTION
    gradients = objective.clean.gradients
    # Any radius that rounds to a nonzero perturbation gives the slope.
    unit_deltas = objective.create_ball(indices, np.full(len(indices), 1 / 255))
    slopes = -255 * compute_dot_products(gradients, unit_deltas.minimize_linear(gradients))
    estimates = np.abs(objective.clean.margins) / np.maximum(slopes.cpu().numpy(), 1e-30)
    radii = np.clip(1.25 * estimates, min_radius, max_radius)
    while len(indices):
        best = Incumbents(objective, radii)
        cascade.run_first_stage(best, indices)
        closest.shrink_solved(best, indices)
        indices = indices[~best.is_solved[indices] & (radii[indices] < max_radius)]
        radii = np.minimum(2 * radii, max_radius)
