"""Decision-based local search.

A label compares two perturbations only near the decision boundary. So the background is blended
towards an adversarial *endpoint* until the label changes, and the search minimizes the blend weight
at which it does. At weight zero the background is the clean image, and the query is within eps.
"""

from collections import deque
from collections.abc import Generator, Iterator
from itertools import count

import numpy as np

from pinprick.attacks.protocol import Answer, Task
from pinprick.attacks.sparse.space import Perturbation, Space
from pinprick.attacks.subspaces import NearestSubspace
from pinprick.pixels import Image

type _Steps[T] = Generator[Image, Answer, T]

_DIRECT_COUNT = 8
_RESAMPLE_COUNT = 8
_BISECTION_COUNT = 5
_INITIAL_DECREMENT, _MIN_DECREMENT = 0.06, 1e-3
_GROWTH, _DECAY = 1.3, 0.97
_MAX_DONOR_COUNT = 10
_MARGIN_COUNT = 24


class LabelSearch:
    def __init__(
        self, task: Task, space: Space, start: Perturbation | None, rng: np.random.Generator
    ) -> None:
        self._task, self._space, self._start, self._rng = task, space, start, rng
        self._direction = np.zeros_like(task.image)
        self._restart_count = 0
        self.boundary_margins: deque[float] = deque(maxlen=_MARGIN_COUNT)
        """With scores, the margins of recent rejected queries, which lie near the boundary."""
        self.solution: Perturbation | None = None

    def run_search(self) -> _Steps[None]:
        """Set `solution` when it is found. The caller then stops iterating."""
        for _ in range(_DIRECT_COUNT):
            yield from self._is_adversarial(self._sample_perturbation(), 0)
        for endpoint in self._generate_endpoints():
            self._direction = endpoint - self._task.image
            perturbation = self._sample_perturbation()
            if (yield from self._is_adversarial(perturbation, 1)):
                yield from self._minimize_weight(perturbation)
                self._restart_count += 1
            else:
                # A small mask may leave no endpoint adversarial.
                yield from self._is_adversarial(self._sample_neighbor(perturbation, 0), 0)

    def _minimize_weight(self, best: Perturbation) -> _Steps[None]:
        lower, weight = 0.0, 1.0
        for _ in range(_BISECTION_COUNT):
            middle = (lower + weight) / 2
            is_adversarial = yield from self._is_adversarial(best, middle)
            lower, weight = (lower, middle) if is_adversarial else (middle, weight)
        decrement, step, rejection_count = _INITIAL_DECREMENT * weight, 0, 0
        while rejection_count < (1.5 + self._restart_count / 2) * self._space.max_stall_count:
            step, rejection_count = step + 1, rejection_count + 1
            trial = (
                self._sample_perturbation()
                if step <= _RESAMPLE_COUNT
                else self._sample_neighbor(best, step)
            )
            stride, previous_weight = decrement, weight
            while weight > 0 and (yield from self._is_adversarial(trial, weight - stride)):
                best, weight, stride, rejection_count = trial, weight - stride, 2 * stride, 0
            if weight <= 0:
                return
            decrement *= _GROWTH if weight < previous_weight else _DECAY
            decrement = max(decrement, _MIN_DECREMENT)

    def _is_adversarial(self, perturbation: Perturbation, weight: float) -> _Steps[bool]:
        background = self._task.image
        if weight > 0:
            background = background + np.float32(weight) * self._direction
        answer = yield self._space.render_image(perturbation, background)
        if answer.fooled and weight <= 0:
            self.solution = perturbation
        if 0 < weight < 1 and not answer.fooled and answer.margin is not None:
            self.boundary_margins.append(answer.margin)
        return answer.fooled

    def _sample_perturbation(self) -> Perturbation:
        if self._start is None or self._restart_count:
            return self._space.sample_batch(1, self._restart_count).select_row(0)
        return self._space.shrink_perturbation(self._start)

    def _sample_neighbor(self, parent: Perturbation, step: int) -> Perturbation:
        return self._space.sample_neighbors(parent, 1, step).select_row(0)

    def _generate_endpoints(self) -> Iterator[Image]:
        """Fading to a flat color comes first: it removes evidence without adding a texture."""
        task, rng, image = self._task, self._rng, self._task.image
        donor_count = min(len(task.donors), _MAX_DONOR_COUNT)
        for attempt in count():
            if donor_count:
                task.notes["donor"] = True
                yield task.donors[attempt % donor_count]
            else:
                yield np.broadcast_to(image.mean((1, 2), keepdims=True), image.shape)
            subspace = NearestSubspace(image.shape, int(rng.integers(1, 3 + min(attempt, 14))))
            levels = rng.random(subspace.shape, np.float32)
            yield subspace.to_perturbation(np.rint(levels) if attempt % 2 else levels)
