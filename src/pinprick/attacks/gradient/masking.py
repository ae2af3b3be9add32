"""Gradient masking checks for the images that an attack did not solve.

The checks follow the warning signs of Athalye, Carlini and Wagner, "Obfuscated gradients give a
false sense of security", ICML 2018. A false alarm only costs a query attack.
"""

from dataclasses import dataclass

import numpy as np

from pinprick.attacks.gradient.descent import continue_descents, create_clean_descents
from pinprick.attacks.gradient.geometry import FULL_STEP, compute_dot_products
from pinprick.attacks.gradient.objective import Array, Incumbents, Objective
from pinprick.attacks.protocol import GradientOutcome
from pinprick.pixels import UINT8_STEP

_PROBE_COUNT = 3
_PROBE_SIZES = (UINT8_STEP, UINT8_STEP / 32)
_MAX_SLOPE_ERROR = 0.2
_REALIZED_FRACTION_RANGE = (0.4, 3.0)
_RADIUS_DOUBLING_COUNT = 4
_LARGE_RADIUS_STEP_SIZES = (FULL_STEP, FULL_STEP, 1.0)
_BISECTION_COUNT = 5
_MAX_RISE_FRACTION = 0.25
"""Of the clean margin."""


def collect_outcomes(objective: Objective, best: Incumbents) -> list[GradientOutcome]:
    diagnoses = _MaskingDetector(objective, best).diagnose_images()
    return [
        GradientOutcome(
            objective.get_candidates(index),
            int(objective.forward_counts[index]),
            int(objective.backward_counts[index]),
            diagnoses.get(index),
        )
        for index in objective.indices.tolist()
    ]


@dataclass(frozen=True)
class _MaskingDetector:
    """Each check returns a boolean mask over its `indices`, true where it finds masking."""

    objective: Objective
    best: Incumbents

    def diagnose_images(self) -> dict[int, str]:
        """Map each unsolved image that fails a check to the first such check's diagnosis."""
        objective = self.objective
        checks = {
            "noisy gradients": lambda indices: np.full(len(indices), objective.model.is_randomized),
            "zero gradients": lambda indices: objective.has_zero_gradient[indices],
            "incorrect gradients": self._check_finite_differences,
            "uninformative gradients": self._check_progress,
            "misleading gradients": self._check_large_radius,
        }
        diagnoses: dict[int, str] = {}
        indices = np.flatnonzero(~self.best.is_solved)
        for diagnosis, run_check in checks.items():
            if len(indices):
                is_masked = run_check(indices)
                diagnoses |= dict.fromkeys(indices[is_masked], diagnosis)
                indices = indices[~is_masked]
        return diagnoses

    def _check_finite_differences(self, indices: Array) -> Array:
        """Flag a gradient that mispredicts central differences at every probe size.

        A correct gradient can fail the large size through curvature, and the small one through
        rounding.
        """
        is_masked = np.ones(len(indices), bool)
        for size in _PROBE_SIZES:
            if is_masked.any():
                errors = self._measure_slope_errors(indices[is_masked], size)
                is_masked[is_masked.copy()] = errors > _MAX_SLOPE_ERROR
        return is_masked

    def _measure_slope_errors(self, indices: Array, size: float) -> Array:
        """Return relative RMS errors along random directions, which reveal detached paths."""
        objective, rows = self.objective, indices.repeat(_PROBE_COUNT)
        ball = objective.create_ball(rows, self.best.radii[rows])
        steps = ball.sample_noise(objective.get_rngs(rows)).sign_().mul_(size)
        ends = [step.clamp(-ball.origins, 1 - ball.origins) for step in (steps, -steps)]
        # The gradient is that of the clean image's top rival, which one step may displace.
        rivals = None if objective.threat.targeted else objective.rank_rivals(1)[rows, 0]
        upper, lower = (
            objective.evaluate_rows(rows, end, rivals, differentiate=False, record=False).losses
            for end in ends
        )
        terms = objective.clean.gradients[objective.to_tensor(rows)] * (ends[0] - ends[1])
        term_array = terms.cpu().numpy().astype(float)
        squared_errors = np.square(upper - lower - term_array.sum(1))
        variances = np.einsum("ij,ij->i", term_array, term_array).clip(min=1e-200)
        return np.sqrt((squared_errors / variances).reshape(-1, _PROBE_COUNT).mean(1))

    def _check_progress(self, indices: Array) -> Array:
        """Flag a decrease far from its prediction, or one that an uphill or random point beats."""
        objective, best_margins = self.objective, self.best.margins[indices]
        ball = objective.create_ball(indices, self.best.radii[indices])
        gradients = objective.clean.gradients[objective.to_tensor(indices)]
        first_steps = ball.round_deltas(ball.minimize_linear(gradients))
        predicted = -compute_dot_products(gradients, first_steps).cpu().numpy()
        realized = objective.clean.margins[indices] - best_margins
        min_fraction, max_fraction = _REALIZED_FRACTION_RANGE
        is_masked = (realized < min_fraction * predicted) | (realized > max_fraction * predicted)
        for directions in (-gradients, ball.sample_noise(objective.get_rngs(indices))):
            deltas = ball.round_deltas(ball.minimize_linear(directions))
            margins = objective.evaluate_rows(indices, deltas, differentiate=False).margins
            is_masked |= margins < best_margins
        # A radius below one 8-bit level allows no perturbation at all.
        return is_masked & first_steps.any(1).cpu().numpy()

    def _check_large_radius(self, indices: Array) -> Array:
        """Flag a margin that does not fall steadily through zero as the radius grows."""
        objective, best = self.objective, self.best
        progress = objective.clean.margins - best.margins
        attacked = indices[progress[indices] > 0]
        far = Incumbents(objective, best.radii)
        far.radii[attacked] *= (
            1.5 * np.maximum(objective.clean.margins / progress.clip(1e-100), 1)[attacked]
        )
        starts = create_clean_descents(objective, attacked)
        for _ in range(_RADIUS_DOUBLING_COUNT):
            starts = continue_descents(
                objective, far, starts, _LARGE_RADIUS_STEP_SIZES, record=False
            )
            starts = starts.select_rows(np.flatnonzero(~far.is_solved[starts.indices]))
            far.radii *= 2
        flipped = attacked[far.is_solved[attacked]]
        irregular = flipped[self._check_continuity(flipped, far)] if len(flipped) else flipped
        return np.isin(indices, [*starts.indices, *irregular])

    def _check_continuity(self, indices: Array, far: Incumbents) -> Array:
        """Bisect towards `far`'s examples, and flag a margin that rises or jumps across zero."""
        objective, rows = self.objective, self.objective.to_tensor(indices)
        inner, outer = self.best.margins[indices], far.margins[indices]
        max_rises = _MAX_RISE_FRACTION * objective.clean.margins[indices]
        fractions, has_risen, jumps = np.zeros(len(indices)), np.zeros(len(indices), bool), []
        for step in range(1, _BISECTION_COUNT + 1):
            weights = objective.to_tensor(fractions[:, None] + 0.5**step)
            deltas = self.best.deltas[rows].lerp(far.deltas[rows], weights)
            margins = objective.evaluate_rows(
                indices, deltas, differentiate=False, record=False
            ).margins
            has_risen |= margins > inner + max_rises
            fractions += 0.5**step * (margins > 0)
            inner, outer = np.where(margins > 0, (margins, outer), (inner, margins))
            jumps.append(inner - outer)
        # Three bisections divide a continuous margin's difference by about 8.
        return has_risen | (jumps[-1] > jumps[-4] / 2)
