"""Parsing a model's raw replies into labels and logits."""

import math
import re
import reprlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from pinprick.data.class_lists import ClassList
from pinprick.errors import ModelError
from pinprick.labels import (
    ABSTAIN,
    EMPTY_REPLY,
    Label,
    ModelOutput,
    PartialClasses,
    Reply,
    merge_duplicate_scores,
)
from pinprick.runs.schema import Header, OutputKind
from pinprick.threat import Goal
from pinprick.threat.criteria import compute_logit_threshold

_MIN_PROBABILITY = 1e-45
_UNLISTED_SCORE_GAP = 1e-3
_INTEGER = re.compile(r"-?[0-9]{1,18}")


class NotAClassError(ModelError):
    """A reply was received and journaled, but it is no class, as during a service's outage."""


class TopScores(dict[Label, float]):
    """The classes that a reply lists. Any other class scores just below the lowest of them."""

    def __missing__(self, label: Label) -> float:
        return min(self.values(), default=0) - _UNLISTED_SCORE_GAP


class OutputParser:
    """How this run parses replies. The clean pass determines it, once."""

    def __init__(
        self,
        kind: OutputKind,
        classes: Sequence[str] | None = None,
        integers_are_names: bool = False,
        goal: Goal = Goal(),  # noqa: B008 (frozen)
        access: str = "label",
        has_unlisted_classes: bool = False,
    ) -> None:
        """With `integers_are_names`, the reply 7 is the class named "7", not index 7."""
        self.kind, self.integers_are_names = kind, integers_are_names
        self._classes = None if classes is None else ClassList(classes)
        self._has_unlisted_classes = has_unlisted_classes or isinstance(classes, PartialClasses)
        self._labels_by_name: dict[str, Label] = {}
        self._abstain_names = {_normalize_text(name): name for name in goal.abstain_labels if name}
        abstain_classes = [
            label
            for name in goal.abstain_labels
            for label in self._find_indices(name) or [self.resolve_name(name)]
        ]
        self.goal = replace(goal, abstain_classes=tuple(abstain_classes))
        has_function = goal.function_name is not None
        self._criterion_reads_scores = kind != "labels" and (
            goal.top_k > 1 or (has_function and access != "label")
        )
        self._normalizes_scores = has_function or goal.min_confidence is not None

    @classmethod
    def from_header(cls, header: Header, goal: Goal | None = None) -> Self:
        """`goal` replaces the saved one, which lacks a user's function."""
        goal, access = goal or header.threat.goal, header.threat.access
        return cls(
            header.output,
            header.classes,
            header.integers_are_names,
            goal,
            access,
            header.has_unlisted_classes,
        )

    def parse_reply(self, reply: Reply, with_scores: bool = False) -> ModelOutput:
        """The output has scores if `with_scores` is set or the criterion reads them."""
        if self.goal.abstain_labels:
            reply = decode_sentinel(reply, self.goal)
        if self.kind != "labels" and isinstance(reply, int | str):
            if self._resolve_reply(reply) not in self.goal.abstain_classes:
                raise NotAClassError(
                    f"The model returned {reprlib.repr(reply)} where scores were expected."
                )
            reply = EMPTY_REPLY
        label = self.parse_label(reply)
        has_scores = with_scores or self._criterion_reads_scores
        return ModelOutput(label, self._parse_logits(reply) if has_scores else None)

    def parse_label(self, reply: Reply) -> Label:
        """The model's decision: a class, or `ABSTAIN`.

        Raises `ModelError` for scores that are not finite, and for a label that is no class.
        """
        if isinstance(reply, np.ndarray):
            index = int(reply.argmax())
            score = _require_finite(reply[index])
            if len(reply) > 1 or self.kind != "labels":
                if self._is_unconfident(reply):
                    return ABSTAIN
                index = self._decide_binary(reply) if len(reply) <= 2 else index
                return ABSTAIN if index in self.goal.abstain_classes else index
            reply = round(score)
        elif isinstance(reply, dict):
            _require_finite(sum(reply.values()))
            if not reply or self._is_unconfident(reply):
                return ABSTAIN
            reply = max(reply, key=reply.__getitem__)
        label = self._resolve_reply(reply)
        if label in self.goal.abstain_classes:
            return ABSTAIN
        advice = "; if it is an abstention, list it in --abstain-labels."
        if self._classes is not None and not self._has_unlisted_classes:
            if isinstance(label, str) or not 0 <= label < len(self._classes.names):
                raise NotAClassError(
                    f"The model returned {reprlib.repr(reply)}, which is not one of the "
                    f"{len(self._classes.names)} classes. If it is a class, add it to --classes"
                    + advice
                )
        elif label < 0 if isinstance(label, int) else not label.strip():
            raise NotAClassError(
                f"The model returned {reprlib.repr(reply)}, which is not a class. If it is one, "
                "list the classes with --classes" + advice
            )
        return label

    def canonicalize_label(self, label: Label, name: str | None = None) -> Label:
        """The label that `parse_label` gives this class when the model returns names.

        Classes with one name, such as ImageNet's two "crane"s, all map to the first of them.
        `name` is the model's name for the class, if that may differ from the class list's.
        """
        if isinstance(label, str):
            return self.resolve_name(label)
        if self._classes is None or label >= len(self._classes.names):
            return label
        indices = self._classes.find_indices(name or self._classes.names[label])
        return indices[0] if label in indices else label

    def resolve_name(self, name: str) -> Label:
        if name not in self._labels_by_name:
            indices = self._find_indices(name)
            is_index = _INTEGER.fullmatch(name) and not self.integers_are_names
            # A language model may write the declared "unsure" as "Unsure."
            text = self._abstain_names.get(_normalize_text(name), name)
            unlisted = int(name) if is_index else text
            self._labels_by_name[name] = indices[0] if indices else unlisted
        return self._labels_by_name[name]

    def _find_indices(self, name: str) -> Sequence[Label]:
        return self._classes.find_indices(name) if self._classes else []

    def _resolve_reply(self, reply: int | str) -> Label:
        is_name = isinstance(reply, str) or self.integers_are_names
        return self.resolve_name(str(reply)) if is_name else reply

    def _decide_binary(self, scores: Any) -> int:
        """Compares in the scores' dtype, so that a float32 0.7 meets a threshold of 0.7."""
        goal, is_probability = self.goal, self.kind == "probabilities"
        if goal.threshold is None:
            rival = scores[0] if len(scores) == 2 else 0.5 if is_probability else 0
            return int(scores[-1] > rival)
        if is_probability:
            return int(_convert_percentages(scores)[-1] >= goal.threshold)
        lead = scores[1] - scores[0] if len(scores) == 2 else scores[0]
        return int(lead >= compute_logit_threshold(goal))

    def _is_unconfident(self, reply: Any) -> bool:
        if self.goal.min_confidence is None:
            return False
        scores = self._list_scores(reply)
        if self.kind == "probabilities":
            return bool(_convert_percentages(scores).max() < self.goal.min_confidence)
        return math.exp(self.convert_to_logits(scores).max()) < self.goal.min_confidence

    def _list_scores(self, reply: Any) -> Any:
        """One score per listed class."""
        if isinstance(reply, dict):
            return np.array(list(reply.values()))
        if len(reply) > 1:
            return reply
        return np.array([1 - reply[0] if self.kind == "probabilities" else 0, reply[0]])

    def _parse_logits(self, reply: Any) -> Any:
        if not len(reply):
            return TopScores()
        logits = self.convert_to_logits(self._list_scores(reply))
        if not isinstance(reply, dict):
            return logits
        labels = map(self.resolve_name, reply)
        return TopScores(merge_duplicate_scores(zip(labels, logits.tolist(), strict=True)))

    def convert_to_logits(self, scores: Any) -> Any:
        """These are log-probabilities wherever the criterion depends on their scale."""
        if self.kind == "probabilities":
            scores = _convert_percentages(scores) if self._normalizes_scores else scores
            return np.log(np.maximum(scores, _MIN_PROBABILITY, dtype=np.float64))
        if not self._normalizes_scores:
            return scores
        shifted = np.subtract(scores, scores.max(), dtype=np.float64)
        return shifted - np.logaddexp.reduce(shifted)


def decode_sentinel(reply: Reply, goal: Goal) -> Reply:
    """A model with one float per image can abstain only with a float, such as -1.0."""
    if isinstance(reply, np.ndarray) and len(reply) == 1 and reply[0] < 0:
        name = repr(float(reply[0])).removesuffix(".0")
        return EMPTY_REPLY if name in goal.abstain_labels else reply
    return reply


def _normalize_text(text: str) -> str:
    return text.strip().rstrip(".!").casefold()


def _convert_percentages(scores: Any) -> Any:
    return scores / 100 if scores.max() > 1.001 or scores.sum() > 50 else scores


def _require_finite(score: Any) -> float:
    if not math.isfinite(score):
        raise NotAClassError("The model returned NaN or infinite scores.")
    return float(score)
