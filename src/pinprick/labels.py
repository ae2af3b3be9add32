"""Class labels, and a model's reply for one image before and after parsing."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

type Label = int | str
"""A class index, or a name if the model returns names and no class list is known."""

type Reply = int | str | NDArray[np.floating] | dict[str, float]
"""A raw reply: a label, a row of scores, or the top class names with their scores."""

EMPTY_REPLY: Reply = {}
"""A reply that lists no class, such as an endpoint's null or empty list. It is an abstention."""

ABSTAIN = -1
"""The label of an abstention. No class has it, since negative replies are not class indices."""


class ModelOutput(NamedTuple):
    """A parsed reply."""

    label: Label
    scores: NDArray[np.floating] | Mapping[Label, float] | None = None
    """Logits, indexed by label. None unless they were requested."""


class PartialClasses(list[str]):
    """A class list that names only some of the model's classes. The others are their index."""


class TagClasses(list[str]):
    """The two classes of one output of a multi-label model, which is at `tag_index` if known."""

    def __init__(self, name: str, tag_index: int | None, tag_count: int | None) -> None:
        super().__init__([f"not {name}", name])
        self.tag_index, self.tag_count = tag_index, tag_count


def is_empty_reply(reply: object) -> bool:
    return reply is None or (isinstance(reply, dict | list) and not reply)


def merge_duplicate_scores[Name](pairs: Iterable[tuple[Name, float]]) -> dict[Name, float]:
    """A duplicate name, such as ImageNet's "crane", keeps its higher score, or a NaN."""
    scores: dict[Name, float] = {}
    for name, score in pairs:
        if name not in scores or score > scores[name] or math.isnan(score):
            scores[name] = score
    return scores
