"""Loss functions that score-based attacks minimize."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal, cast

import numpy as np
from numpy.typing import NDArray

from pinprick.attacks.protocol import Answer, Scores, Task
from pinprick.labels import Label

type LossName = Literal["margin", "cross-entropy"]


def compute_loss(answer: Answer, task: Task, name: LossName | None = None) -> float:
    """Return the loss `name`, which defaults to "margin", or to "cross-entropy" if targeted.

    "cross-entropy" is computed as log-odds: the margin with log-sum-exp instead of the maximum
    over the other classes. This preserves the ordering, even when a probability rounds to 1.
    It describes only a change of the top class, so every other criterion keeps its margin.
    """
    margin = cast(float, answer.margin)
    if name == "margin" or (name is None and task.target is None) or not task.threat.goal.is_argmax:
        return margin
    scores = cast(Scores, answer.scores)
    if task.target is None:
        return margin - _compute_logsumexp_gap(scores, task.label)
    return margin + _compute_logsumexp_gap(scores, task.target)


def find_runner_up(scores: Scores, label: Label) -> Label | None:
    """Return the highest-scoring class other than `label`, or None if `scores` has no other."""
    labels, other_scores = _exclude_label(scores, label)
    return labels[int(other_scores.argmax())] if len(other_scores) else None


def _compute_logsumexp_gap(scores: Scores, label: Label) -> float:
    """Return log-sum-exp minus maximum, over the scores of all classes except `label`."""
    _, other_scores = _exclude_label(scores, label)
    max_score = other_scores.max(initial=-math.inf)
    return math.log(np.exp(other_scores - max_score).sum()) if math.isfinite(max_score) else 0.0


def _exclude_label(scores: Scores, label: Label) -> tuple[Sequence[Label], NDArray[np.float64]]:
    """Return labels and scores, with `label` removed from a mapping or set to -inf in an array."""
    if isinstance(scores, Mapping):
        labels = [other for other in scores if other != label]
        return labels, np.array([scores[other] for other in labels])
    masked_scores = scores.astype(np.float64)
    masked_scores[cast(int, label)] = -math.inf
    return range(len(masked_scores)), masked_scores
