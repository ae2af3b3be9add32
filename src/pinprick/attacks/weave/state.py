"""The search state that all stages of weave share, and their query methods."""

import math
from collections import deque
from collections.abc import Generator

import numpy as np

from pinprick.attacks.losses import compute_loss
from pinprick.attacks.protocol import Answer, Task
from pinprick.attacks.weave.geometry import Geometry
from pinprick.pixels import Image, Pixels

type QueryGenerator[T] = Generator[Pixels, Answer, T]

_HISTORY_LENGTH = 20


class SearchState:
    """The best `direction` found, with its `radius` and `loss`.

    Decision-based: the direction that is adversarial at the smallest radius; the search reduces
    that radius to `eps`. Score-based: the direction with the lowest loss at `eps`.
    """

    def __init__(self, task: Task, geometry: Geometry, is_score_based: bool) -> None:
        self.task = task
        self.geometry = geometry
        self.eps = task.threat.radius
        self.is_score_based = is_score_based
        self.direction = np.zeros_like(task.image)
        self.prior_gradients: list[Image] = []
        """Estimates of the gradient from elsewhere, which extend the boundary model's basis."""
        self.history: deque[tuple[Pixels, Answer]] = deque(maxlen=_HISTORY_LENGTH)
        """The latest evaluations of a score-based search, as `(candidate, answer)`."""
        self.best_evaluation: tuple[Pixels, Answer]
        """Unset until a direction is accepted."""
        self.radius = self.loss = self.last_loss = math.inf
        self.label = self.excluded_label = task.label
        self.query_count = self.last_improvement_query = self.exclusion_end_query = 0

    @property
    def perturbation(self) -> Image:
        geometry = self.geometry
        return geometry.clip_to_box(geometry.compute_perturbation(self.direction, self.radius))

    @property
    def gap(self) -> float:
        """The remaining distance to success: the loss, or the logarithm of `radius / eps`."""
        if self.is_score_based:
            return max(self.loss, 0)
        return math.log(max(self.radius, 1e-20) / (self.eps or 1))

    def is_adversarial(self, answer: Answer) -> bool:
        """`excluded_label` does not count before `exclusion_end_query`, which steers a restart."""
        return answer.fooled and not (
            self.query_count < self.exclusion_end_query and answer.label == self.excluded_label
        )

    def query_candidate(self, candidate: Pixels) -> QueryGenerator[Answer]:
        self.query_count += 1
        return (yield candidate)

    def try_direction(self, direction: Image, radius: float) -> QueryGenerator[bool]:
        yield from self.evaluate_direction(direction, radius)
        return self.last_improvement_query == self.query_count

    def evaluate_direction(
        self, direction: Image, radius: float
    ) -> QueryGenerator[tuple[Pixels, Answer]]:
        """Query `direction` once, store it if it is the best, and return `(candidate, answer)`.

        The query is at `eps` if score-based, otherwise at `max(radius, eps)`.
        """
        radius = self.eps if self.is_score_based else max(radius, self.eps)
        candidate = self.geometry.create_candidate(direction, radius)
        return candidate, (yield from self.evaluate_candidate(candidate, direction, radius))

    def evaluate_candidate(
        self, candidate: Pixels, direction: Image, radius: float
    ) -> QueryGenerator[Answer]:
        """Query `candidate`, and store `direction` and `radius` if it is the best."""
        answer = yield from self.query_candidate(candidate)
        if self.is_score_based:
            self.history.append((candidate, answer))
        if self._process_answer(answer, radius):
            self.direction, self.radius, self.label = direction, radius, answer.label
            self.last_improvement_query = self.query_count
            self.best_evaluation = candidate, answer
        return answer

    def _process_answer(self, answer: Answer, radius: float) -> bool:
        """Update `loss` and return whether `answer` improves on the best direction."""
        if not self.is_score_based:
            return self.is_adversarial(answer) and radius <= self.radius
        self.last_loss = compute_loss(answer, self.task)
        best_loss, self.loss = self.loss, min(self.last_loss, self.loss)
        return self.loss < best_loss
