"""Score-based local search, in which a Gaussian process picks the proposal to query."""

import math
from collections import deque
from collections.abc import Generator
from typing import NamedTuple, cast

import numpy as np

from pinprick.attacks.losses import compute_loss
from pinprick.attacks.protocol import Answer, Task
from pinprick.attacks.sparse.region import Array
from pinprick.attacks.sparse.space import Perturbation, Space, stack_perturbations
from pinprick.pixels import Image

_FIRST_SAMPLE_COUNT, _RESTART_SAMPLE_COUNT = 3, 12
_MEMORY = 64
_ELITE_COUNT = 8
_NOISE_VARIANCE = 0.01
_MIN_RELATIVE_DECREASE = 0.02
_MAX_CONSTANT_COUNT = 6
_LOGISTIC_SCALE = 1.7
"""Matches the logistic function to the normal distribution function."""


class _Observation(NamedTuple):
    perturbation: Perturbation
    features: Array
    loss: float
    step: int


class ScoreSearch:
    def __init__(self, task: Task, space: Space, start: Perturbation | None) -> None:
        """`start` is a solution of a larger size, if one is known."""
        self._task, self._space, self._start = task, space, start
        self._history: deque[_Observation] = deque(maxlen=_MEMORY)
        self._turn = 0
        self._best: _Observation | None = None
        self.first_margins: list[float] = []
        """Of the first random perturbations."""
        self.solution: Perturbation | None = None

    def run_until_stalled(self) -> Generator[Image, Answer, int]:
        """Descend until the loss stops falling or `solution` is set, and return the step count.

        Calls alternate between a new start and, with a longer stall limit, the best point so far.
        """
        restart_count, is_resumed = divmod(self._turn, 2)
        self._turn += 1
        best = self._best if is_resumed else None
        sample_count = _RESTART_SAMPLE_COUNT if restart_count else _FIRST_SAMPLE_COUNT
        max_stall_count = self._space.max_stall_count * (2 + restart_count if best else 1)
        reference_loss = best.loss if best else math.inf
        step = first_step = best.step + sample_count if best else 0
        stall_count = constant_count = 0
        while stall_count < max_stall_count and constant_count < _MAX_CONSTANT_COUNT:
            if best is None or step < sample_count:
                trial = self._sample_start(restart_count)
            else:
                trial = self._select_neighbor(best, step)
            answer = yield self._space.render_image(trial, self._task.image)
            if answer.fooled:
                self.solution = trial
                break
            if len(self.first_margins) < _FIRST_SAMPLE_COUNT:
                self.first_margins.append(cast(float, answer.margin))
            loss = compute_loss(answer, self._task)
            features = self._space.compute_features(stack_perturbations([trial]))[0]
            self._history.append(_Observation(trial, features, loss, step))
            step, stall_count = step + 1, stall_count + 1
            constant_count += all(loss == other.loss for other in self._history)
            if loss + _MIN_RELATIVE_DECREASE * abs(loss) < reference_loss:
                stall_count, reference_loss = 0, loss
            if best is None or loss <= best.loss:
                best = self._history[-1]
            if self._best is None or loss <= self._best.loss:
                self._best = best
        return step - first_step

    def _sample_start(self, restart_count: int) -> Perturbation:
        if self._start is None or restart_count:
            return self._space.sample_batch(1, restart_count).select_row(0)
        return self._space.shrink_perturbation(self._start)

    def _select_neighbor(self, best: _Observation, step: int) -> Perturbation:
        """Pick a mutation of `best`, then its best crossover with a good earlier query."""
        history = [best, *(other for other in self._history if other is not best)]
        space, model = self._space, _LossModel(self._space, history, best.loss)
        mutation = model.select_best(
            space.sample_neighbors(best.perturbation, space.proposal_count, step)
        )
        elite = [o.perturbation for o in sorted(history, key=lambda o: o.loss)[:_ELITE_COUNT]]
        # A crossover with itself leaves the mutation unchanged.
        others = [mutation, *(elite[i % len(elite)] for i in range(space.proposal_count - 1))]
        return model.select_best(space.sample_crossovers(mutation, stack_perturbations(others)))


class _LossModel:
    """Gaussian process regression of the loss on recent observations."""

    def __init__(self, space: Space, history: list[_Observation], best_loss: float) -> None:
        self._space = space
        self._points = np.array([observation.features for observation in history])
        losses = np.array([observation.loss for observation in history])
        kernel = space.compute_kernel(self._points, self._points).astype(np.float64)
        self._scale = kernel.diagonal().mean() or 1.0
        # The added 1 is the prior variance of the unknown mean.
        covariance = kernel / self._scale + 1 + _NOISE_VARIANCE * np.eye(len(losses))
        self._precision = np.linalg.inv(covariance)
        residuals = losses - losses.mean()
        self._weights, self._best_residual = self._precision @ residuals, best_loss - losses.mean()
        self._amplitude = math.sqrt(max(0, residuals @ self._weights / len(losses))) or 1.0

    def select_best(self, batch: Perturbation) -> Perturbation:
        """Return the row with the largest expected improvement, in its softplus approximation."""
        features = self._space.compute_features(batch)
        cross = self._space.compute_kernel(features, self._points) / self._scale + 1
        priors = self._space.compute_kernel(features, features).diagonal() / self._scale + 1
        variances = priors - np.vecdot(cross @ self._precision, cross)
        deviations = self._amplitude * np.sqrt(variances.clip(1e-9))
        improvements = self._best_residual - cross @ self._weights
        values = deviations * np.logaddexp(0, _LOGISTIC_SCALE * improvements / deviations)
        # Only a point that was already queried is this certain.
        return batch.select_row(int(np.where(variances > _NOISE_VARIANCE, values, -1).argmax()))
