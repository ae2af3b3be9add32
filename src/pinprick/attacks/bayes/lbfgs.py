"""Projected L-BFGS.

SciPy's L-BFGS-B supports only box constraints, and its setup for a thousand bounds takes longer
than the attack should spend per query.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[np.float64]
type Objective = Callable[[Array], tuple[float, Array]]
"""Returns the value and the gradient at a point."""

_MAX_LINE_SEARCH_STEPS = 6
_FINITE_DIFFERENCE_STEP = 1e-6


def maximize_objective(
    objective: Objective,
    initial_point: Array,
    project: Callable[[Array], Array],
    *,
    max_step_norm: float,
    max_iterations: int,
    tolerance: float,
) -> tuple[Array, float]:
    """Return the best point found from a feasible `initial_point`, and its value.

    A step without curvature information has the norm `max_step_norm`. The iteration stops when a
    step contributes at most the fraction `tolerance` of the total increase, so the result is
    invariant to the scale of `objective`.
    """
    point = initial_point
    value, raw_gradient = objective(point)
    initial_value = value
    gradient = _project_gradient(raw_gradient, point, project, max_step_norm)
    history: list[tuple[Array, Array, float]] = []
    for _ in range(max_iterations):
        step = _compute_quasi_newton_step(gradient, history) if history else gradient
        step_norm = math.sqrt(step @ step)
        if not step_norm > 0:
            break
        if not history or step_norm > max_step_norm:
            step = step * (max_step_norm / step_norm)
        for _ in range(_MAX_LINE_SEARCH_STEPS):
            trial_point = project(point + step)
            trial_value, raw_gradient = objective(trial_point)
            if trial_value > value:
                break
            step = step / 2
        else:
            break
        if trial_value - value <= tolerance * (trial_value - initial_value):
            return trial_point, trial_value
        trial_gradient = _project_gradient(raw_gradient, trial_point, project, max_step_norm)
        s, y = trial_point - point, gradient - trial_gradient
        curvature = float(s @ y)
        # The quadratic model has no maximum where the objective is convex, so reset it there.
        history = [*history[-7:], (s, y, curvature)] if curvature > 0 else []
        point, value, gradient = trial_point, trial_value, trial_gradient
    return point, value


def _project_gradient(
    gradient: Array, point: Array, project: Callable[[Array], Array], max_step_norm: float
) -> Array:
    """Project `gradient` onto the tangent cone of the feasible set at `point`."""
    gradient_norm = math.sqrt(gradient @ gradient)
    if not gradient_norm > 0:
        return np.zeros_like(gradient)
    scale = _FINITE_DIFFERENCE_STEP * max_step_norm / gradient_norm
    return (project(point + scale * gradient) - point) / scale


def _compute_quasi_newton_step(gradient: Array, history: list[tuple[Array, Array, float]]) -> Array:
    """Run the two-loop recursion (Nocedal, 1980); coordinates at an active bound stay fixed."""
    step, alphas = gradient.copy(), []
    for s, y, curvature in reversed(history):
        alphas.append(s @ step / curvature)
        step -= alphas[-1] * y
    _, y, curvature = history[-1]
    step *= curvature / (y @ y)
    for (s, y, curvature), alpha in zip(history, reversed(alphas), strict=True):
        step += (alpha - y @ step / curvature) * s
    return step * (gradient != 0)
