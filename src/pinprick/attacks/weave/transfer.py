"""Transfer attacks and gradient steps, which share the budget with the plain search by progress."""

import math
from collections.abc import Callable
from itertools import cycle
from typing import cast

import numpy as np

from pinprick.attacks.losses import find_runner_up
from pinprick.attacks.protocol import Scores, Search
from pinprick.attacks.weave.geometry import StepSize
from pinprick.attacks.weave.patterns import normalize_rms
from pinprick.attacks.weave.resumable import ResumableSearch
from pinprick.attacks.weave.state import QueryGenerator, SearchState
from pinprick.attacks.weave.surrogates import Computation, RivalTracker, SurrogateGradients
from pinprick.pixels import UINT8_STEP, Image

# Ascent steps before the first transfer attempt, and before each later one.
_STEP_COUNTS, _TARGETED_STEP_COUNTS = (12, 16), (40, 20)
_ATTEMPT_COUNT, _TARGETED_ATTEMPT_COUNT = 4, 12
# An untargeted ascent of this length has converged, and restarts toward another class.
_MAX_ASCENT_STEPS = 120
_MIN_DECAY = 0.02
# At the full radius, the surrogates are so far past their boundaries that gradients transfer less.
_ASCENT_RADIUS_REDUCTION = 0.4
# A surrogate that closely resembles the model needs no augmentation.
_AUGMENTATIONS = (1, 1, 1, 1, 1, 1, 0.2)
# In units of eps. A label is informative only near the boundary, which may lie beyond eps.
_PROBE_RADII = (1.4, 2.2)
_RADIUS_FACTOR = 0.88

_GRADIENTS_PER_STEP, _STEPS_PER_ATTEMPT, _MAX_PRIOR_GRADIENTS = 2, 5, 8
# By norm: the initial and minimum step sizes, and the decrease of the radius per squared step.
_STEP_PARAMETERS = {"linf": (0.7, 0.4, 0.07), "l2": (0.35, 0.1, 0.5), "l1": (0.7, 0.3, 0.1)}
_MAX_STEP_SIZE, _STEP_GROWTH, _STEP_DECAY = 1.5, 1.2, 0.94

# A guided phase earns a query for each one that the plain search would need for its progress.
_TRIAL_CREDIT, _MAX_CREDIT = 2, 16
_MIN_PROGRESS_RATE = 0.002
_PLAIN_QUERY_COUNT = 16
_RESTART_PROGRESS = 0.1


class GuidedSearch:
    """Improves `state` with surrogate gradients while that is faster than the plain search.

    A surrogate that does not transfer costs the opening queries, and two more each time the plain
    search doubles its query count.
    """

    def __init__(
        self, state: SearchState, create_search: Callable[[], Search], rng: np.random.Generator
    ) -> None:
        self._state, self._task = state, state.task
        self._create_search = create_search
        self._plain_search = ResumableSearch(state, create_search())
        self._gradients = SurrogateGradients(state.task, rng)
        self._augmentations, self._radii = cycle(_AUGMENTATIONS), cycle((1, *_PROBE_RADII))
        self._ascent_rivals, self._step_rivals = RivalTracker(), RivalTracker()
        self._gradient_sum = np.zeros_like(state.task.image)
        self._ascent_step_count = self._step_count = 0
        step_size, min_step_size, self._radius_slope = _STEP_PARAMETERS[state.task.threat.norm]
        self._step_size = StepSize(
            step_size, min_step_size, _MAX_STEP_SIZE, _STEP_GROWTH, _STEP_DECAY
        )
        self._base_radius = state.eps or state.task.threat.size(
            np.full_like(state.task.image, 4 * UINT8_STEP)
        )

    def run_search(self) -> Search:
        state, gradients = self._state, self._gradients
        plain_count, rate, credit = 2 * _PLAIN_QUERY_COUNT, 0.0, _TRIAL_CREDIT
        if not gradients.is_transfer_likely:
            rate = yield from self._run_plain_search(_PLAIN_QUERY_COUNT)
        self._gradient_sum = yield from gradients.compute_clean_gradient()
        while not gradients.surrogates:
            yield from self._run_plain_search(_PLAIN_QUERY_COUNT)
        if gradients.is_transfer_likely:
            yield from self._run_opening()
            credit = _MAX_CREDIT // (2 if state.radius < math.inf else 4)
        while True:
            start_query = state.query_count
            if (yield from self._run_guided_phase(credit, rate)) > _RESTART_PROGRESS:
                # The plain search's model of the boundary describes a point that was left behind.
                self._plain_search = ResumableSearch(state, self._create_search())
            if state.query_count - start_query > credit + _TRIAL_CREDIT:
                plain_count, credit = _PLAIN_QUERY_COUNT, _MAX_CREDIT // 2
            else:
                credit = max(_TRIAL_CREDIT, credit // 2)
            rate = yield from self._run_plain_search(plain_count)
            if self._task.target is not None and state.radius == math.inf:
                # Without a donor, only a longer ascent is likely to reach the target.
                credit = plain_count * gradients.is_transfer_likely + _TRIAL_CREDIT
            plain_count *= 2

    def _measure_gap(self) -> float:
        """Return the quantity to minimize, on a logarithmic scale."""
        state = self._state
        return math.log(max(state.loss, 0) + 1 if state.is_score_based else state.radius)

    def _measure_progress(self, previous_gap: float) -> float:
        progress = previous_gap - self._measure_gap()
        return max(progress, 0) if math.isfinite(progress) else 0

    def _run_plain_search(self, query_count: int) -> QueryGenerator[float]:
        """Return the progress per query."""
        gap = self._measure_gap()
        yield from self._plain_search.run_until(self._plain_search.query_count + query_count)
        return self._measure_progress(gap) / query_count

    def _run_opening(self) -> QueryGenerator[None]:
        is_targeted = self._task.target is not None
        for _ in range(_TARGETED_ATTEMPT_COUNT if is_targeted else _ATTEMPT_COUNT):
            direction = yield from self._run_ascent()
            is_accepted = yield from self._shrink_direction(direction, self._base_radius)
            if is_accepted and not self._state.is_score_based:
                return
        for factor in _PROBE_RADII if self._state.radius == math.inf else ():
            if (yield from self._shrink_direction(direction, factor * self._base_radius)):
                return

    def _run_guided_phase(self, credit: float, plain_rate: float) -> QueryGenerator[float]:
        """Return the progress made before `credit` ran out."""
        state, start_gap = self._state, self._measure_gap()
        while credit > 0:
            gap, query_count = self._measure_gap(), state.query_count
            is_far = state.radius > _PROBE_RADII[-1] * self._base_radius
            if (
                state.radius == math.inf
                or self._step_count % (2 if is_far else _STEPS_PER_ATTEMPT) == 1
            ):
                yield from self._attempt_transfer()
            else:
                yield from self._try_gradient_step()
            self._step_count += 1
            earned = self._measure_progress(gap) / max(plain_rate, _MIN_PROGRESS_RATE)
            credit = min(credit + earned, max(credit, _MAX_CREDIT))
            credit -= state.query_count - query_count
        return self._measure_progress(start_gap)

    def _attempt_transfer(self) -> QueryGenerator[None]:
        """Extend the ascent on the surrogates, and try its direction."""
        state = self._state
        # Enlarging a direction that was optimized near eps often weakens it.
        radius = min(_RADIUS_FACTOR * state.radius, self._base_radius * next(self._radii))
        radius = max(state.eps, radius)
        yield from self._shrink_direction((yield from self._run_ascent()), radius)

    def _shrink_direction(self, direction: Image, radius: float) -> QueryGenerator[bool]:
        """Reduce the radius while `direction` is accepted. Return whether it ever was."""
        state, is_accepted = self._state, False
        while (yield from state.try_direction(direction, radius)):
            if radius <= state.eps or state.is_score_based:
                return True
            radius, is_accepted = max(state.eps, _RADIUS_FACTOR * radius), True
        return is_accepted

    def _update_rival(self) -> bool:
        """Set the rival to the runner-up of the best evaluation. Return whether it changed."""
        state, previous_rival = self._state, self._gradients.rival
        if state.is_score_based and state.radius < math.inf and self._task.target is None:
            scores = cast(Scores, state.best_evaluation[1].scores)
            self._gradients.rival = find_runner_up(scores, self._task.label)
        return self._gradients.rival != previous_rival

    def _run_ascent(self) -> Computation[Image]:
        """Follow the steepest direction of a sum of gradients that favors the recent ones."""
        geometry, augmentation = self._state.geometry, next(self._augmentations)
        if self._update_rival():
            self._gradient_sum, self._ascent_step_count = np.zeros_like(self._gradient_sum), 0
        radius = self._base_radius * (1 - _ASCENT_RADIUS_REDUCTION * augmentation)
        if self._task.target is None and self._ascent_step_count >= _MAX_ASCENT_STEPS:
            self._ascent_rivals.abandon_rival()
            self._gradient_sum, self._ascent_step_count = np.zeros_like(self._gradient_sum), 0
        step_counts = _STEP_COUNTS if self._task.target is None else _TARGETED_STEP_COUNTS
        for _ in range(step_counts[self._ascent_step_count > 0]):
            direction = geometry.compute_steepest_direction(self._gradient_sum)
            delta = geometry.compute_perturbation(direction, radius)
            gradient = yield from self._gradients.compute_gradient(
                delta, self._ascent_rivals, augmentation
            )
            self._ascent_step_count += 1
            decay = max(_MIN_DECAY, 1 / (self._ascent_step_count + 1))
            self._gradient_sum = (1 - decay) * self._gradient_sum + gradient
        return geometry.compute_steepest_direction(self._gradient_sum)

    def _try_gradient_step(self) -> QueryGenerator[None]:
        """Rotate the best direction toward a gradient there, and reduce the radius at once."""
        state, step_size = self._state, self._step_size.value
        delta, gradient = state.perturbation, np.zeros_like(self._task.image)
        self._update_rival()
        for _ in range(_GRADIENTS_PER_STEP):
            gradient += yield from self._gradients.compute_gradient(delta, self._step_rivals)
        direction = normalize_rms(state.direction)
        offset = normalize_rms(gradient - direction * (np.vdot(gradient, direction) / delta.size))
        is_accepted = yield from state.try_direction(
            state.geometry.compute_steepest_direction(direction + step_size * offset),
            state.radius / (1 + self._radius_slope * step_size**2),
        )
        self._step_size.update_value(is_accepted)
        state.prior_gradients = [gradient, *state.prior_gradients][:_MAX_PRIOR_GRADIENTS]
