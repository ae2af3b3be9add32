"""The losses toward several wrong classes, which one reply with scores gives at once."""

from collections.abc import Sequence
from typing import cast

import numpy as np
from numpy.typing import NDArray

from pinprick.attacks.losses import compute_loss
from pinprick.attacks.protocol import Answer, Task
from pinprick.attacks.weave.posterior import Vector

_RIVAL_COUNT = 5
_MAX_RELATIVE_LOSS, _MAX_TIE_FRACTION = 100, 0.3
# A class that trails the runner-up by more logits may have a probability that was rounded to zero.
_MAX_CLEAN_DEFICIT = 50


class RivalLosses:
    """The margins over the likeliest wrong classes, or else the task's loss alone. Each is divided
    by its value at the clean image."""

    def __init__(self, task: Task, clean: Answer, best: Answer) -> None:
        self._task = task
        self._rivals: NDArray[np.intp] | None = None
        if task.target is None and task.threat.goal.is_argmax and _has_all_scores([clean, best]):
            order = np.argsort(-np.add(cast(Vector, clean.scores), cast(Vector, best.scores)))
            self._rivals = order[order != task.label][:_RIVAL_COUNT]
        self._scales = self._compute_unscaled([clean, best]).max(axis=0).clip(1e-9, 1e30)
        self._is_precise = self._scales <= self._scales.min() + _MAX_CLEAN_DEFICIT

    def compute_losses(self, answers: Sequence[Answer]) -> Vector:
        """Return a row per answer, and a column per rival."""
        losses = self._compute_unscaled(answers) / self._scales
        return losses.clip(-_MAX_RELATIVE_LOSS, _MAX_RELATIVE_LOSS).astype(np.float32)

    def find_leader(self, losses: Vector) -> int:
        """Return the column of the rival with the highest score."""
        return int((losses * self._scales).argmin())

    def list_eligible(self, losses: Vector) -> list[int]:
        """Return the leader's column, and those of the rivals whose scores are not too coarse."""
        return sorted({self.find_leader(losses), *np.flatnonzero(self._is_precise).tolist()})

    def detect_rounding(self, answers: Sequence[Answer]) -> None:
        """Ties among `answers`, which are to distinct images, make a rival ineligible."""
        if self._rivals is not None and _has_all_scores(answers):
            scores = np.sort([cast(Vector, a.scores)[self._rivals] for a in answers], axis=0)
            self._is_precise &= (scores[1:] == scores[:-1]).mean(axis=0) < _MAX_TIE_FRACTION

    def _compute_unscaled(self, answers: Sequence[Answer]) -> Vector:
        if self._rivals is None:
            return np.array([[compute_loss(answer, self._task)] for answer in answers])
        if not _has_all_scores(answers):
            return np.array([[answer.margin] * len(self._rivals) for answer in answers])
        scores = np.array([answer.scores for answer in answers], np.float64)
        return scores[:, cast(int, self._task.label), None] - scores[:, self._rivals]


def _has_all_scores(answers: Sequence[Answer]) -> bool:
    return all(isinstance(answer.scores, np.ndarray) for answer in answers)
