"""Detecting what kind of output a model returns, from its replies to clean images."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pinprick.engine.querying.output_parser import OutputParser, decode_sentinel
from pinprick.errors import InputError, ModelError
from pinprick.labels import Label, ModelOutput, Reply, is_empty_reply
from pinprick.runs.journal import JournalKey
from pinprick.runs.schema import OutputKind
from pinprick.threat import Goal

_RELATIVE_SCORE_TOLERANCE = 2e-3
# Rounded or noisy probabilities sum to about 1; independent sigmoids miss it by more on average.
_MAX_MEAN_SUM_ERROR = 0.15
_MAX_MEAN_PERCENT_ERROR = 0.05
_MAX_CHANCE_OF_SORTED_ROWS = 0.01


class OutputProfile:
    """Keeps only what `goal` needs of each reply: by default its label, which saves memory."""

    def __init__(self, goal: Goal = Goal()) -> None:  # noqa: B008 (frozen)
        self.goal = goal
        self.max_score_count = 0
        self.errors: dict[JournalKey, str] = {}
        self.first_error: ModelError | None = None
        self.score_counts: set[int] = set()
        self.common_names: set[str] | None = None
        """The names that every reply scored: all classes, unless replies list only the top ones."""
        self._reduced_replies: dict[JournalKey, Reply] = {}
        self._score_replies: dict[JournalKey, Reply] = {}
        self._score_row_count = 0
        self._min_score, self._max_score = math.inf, -math.inf
        self._sum_error = self._percent_error = self._unexplained_sum_error = 0.0
        self._is_descending = self._is_ascending = True
        self._first_row: np.ndarray | None = None
        self._varying_columns: set[int] = set()

    @property
    def reply_count(self) -> int:
        return len(self._reduced_replies)

    @property
    def is_two_class_score(self) -> bool:
        return self.score_counts == {1}

    @property
    def has_scores(self) -> bool:
        return self._score_row_count > 0

    @property
    def has_replies_without_scores(self) -> bool:
        return self._score_row_count < self.reply_count

    @property
    def empty_count(self) -> int:
        return sum(map(is_empty_reply, self._reduced_replies.values()))

    def add_reply(self, key: JournalKey, reply: Reply | ModelError) -> None:
        if isinstance(reply, ModelError):
            return self._add_error(key, reply)
        reply = decode_sentinel(reply, self.goal)
        if isinstance(reply, int | str) or is_empty_reply(reply):
            self._reduced_replies[key] = reply
            return None
        scores = reply if isinstance(reply, np.ndarray) else np.array(list(reply.values()))
        if not math.isfinite(scores.max(initial=-math.inf)):
            return self._add_error(key, ModelError("The model returned NaN or infinite scores."))
        self._add_score_row(scores, is_complete=isinstance(reply, np.ndarray))
        self.max_score_count = max(self.max_score_count, len(scores))
        if not self.goal.is_argmax:
            self._score_replies[key] = reply.copy()
        if isinstance(reply, dict):
            names = self.common_names
            self.common_names = set(reply) if names is None else names & reply.keys()
            self._reduced_replies[key] = max(reply, key=reply.__getitem__)
        else:
            self.score_counts.add(len(reply))
            self._reduced_replies[key] = reply.copy() if len(reply) == 1 else int(reply.argmax())
        return None

    def detect_kind(self, declared: OutputKind | None) -> OutputKind:
        if len(self.score_counts) > 1:
            raise InputError(
                f"The model returned rows of {sorted(self.score_counts)} scores. "
                "It must return one score per class for every image."
            )
        if not self.has_scores:
            return "labels"
        if declared is not None:
            return declared
        self.check_unsorted_rows()
        row_count = self._score_row_count
        is_in_unit_range = self._min_score >= -1e-6 and self._max_score <= 1 + 1e-6
        if self.is_two_class_score:
            replies = self._reduced_replies.values()
            values = {float(reply[0]) for reply in replies if isinstance(reply, np.ndarray)}
            if max(values) > 1 and all(v >= 0 and v.is_integer() for v in values):
                raise InputError(
                    "The model returns one float per image, and all are whole numbers. If they are "
                    "classes, return integers or set --output labels; if they are two-class "
                    "logits, set --output logits."
                )
            return "probabilities" if is_in_unit_range else "logits"
        if not is_in_unit_range:
            # The logarithms of percentages and of probabilities differ only by a constant.
            sums_to_100 = self._percent_error < _MAX_MEAN_PERCENT_ERROR * row_count
            return "probabilities" if sums_to_100 and self._min_score >= 0 else "logits"
        # One varying score beside constant ones is a logit and its reference, not several tags.
        has_several_tags = len(self._varying_columns) > 1 or self.common_names is not None
        if has_several_tags and self._unexplained_sum_error > _MAX_MEAN_SUM_ERROR * row_count:
            raise InputError(
                "The model's scores lie in [0, 1] but do not sum to 1, as a multi-label model's "
                "sigmoids do, so the highest one is not its decision. Select one output with "
                "--tag NAME. If the highest score is the prediction, set --output probabilities "
                "or --output logits."
            )
        sums_to_one = self._sum_error <= _MAX_MEAN_SUM_ERROR * row_count
        return "probabilities" if sums_to_one or self.common_names is not None else "logits"

    def check_unsorted_rows(self) -> None:
        """Sorted top-k scores would read as a model that always predicts the same class."""
        score_count, row_count = max(self.score_counts, default=1), self._score_row_count
        # The chance that rows with the same top class all have their other scores in order.
        log_chance = -row_count * math.lgamma(score_count)
        is_sorted = self._is_descending or self._is_ascending
        is_constant = row_count > 1 and len(self._varying_columns) < 2
        if is_sorted and not is_constant and log_chance < math.log(_MAX_CHANCE_OF_SORTED_ROWS):
            raise InputError(
                f"Every row of the model's {score_count} scores is sorted, so they look like top-k "
                "scores without class ids. Return one score per class in a fixed order, or a dict "
                "of class name to score. If they already are in class order, set --output logits "
                "or --output probabilities."
            )

    def create_parser(
        self, kind: OutputKind, classes: Sequence[str] | None, access: str = "label"
    ) -> OutputParser:
        """A label-only model's integers are class names if the class list holds every one."""
        replies = self._reduced_replies.values()
        integers = {str(reply) for reply in replies if isinstance(reply, int)}
        integers -= set(self.goal.abstain_labels)
        names = list(classes or ())
        is_numeric = all(name.removeprefix("-").isdecimal() for name in names)
        # A list of all the indices, in any order, leaves them indices.
        are_indices = set(names) == set(map(str, range(len(names))))
        are_names = is_numeric and not are_indices and bool(integers) and integers <= set(names)
        return OutputParser(kind, classes, are_names and not self.has_scores, self.goal, access)

    def count_classes(self, kind: OutputKind) -> int | None:
        if not self.score_counts or (self.is_two_class_score and kind == "labels"):
            return None
        return max(2, *self.score_counts)

    def get_names(self, purpose: str) -> dict[int, str]:
        """By image index. Empty unless the model returns class names."""
        replies = self._reduced_replies.items()
        return {i: name for (p, i), name in replies if p == purpose and isinstance(name, str)}

    def parse_predictions(self, purpose: str, parser: OutputParser) -> dict[int, Label]:
        return {index: output.label for index, output in self.parse_outputs(purpose, parser)}

    def parse_outputs(
        self, purpose: str, parser: OutputParser
    ) -> Iterator[tuple[int, ModelOutput]]:
        """Yield (image index, output). A reply that is no class goes to `errors` instead."""
        for key, reply in self._reduced_replies.items():
            try:
                if key[0] == purpose and key in self._score_replies:
                    yield key[1], parser.parse_reply(self._score_replies[key])
                elif key[0] == purpose:
                    yield key[1], ModelOutput(parser.parse_label(reply))
            except ModelError as error:
                self._add_error(key, error)

    def _add_error(self, key: JournalKey, error: ModelError) -> None:
        self.errors[key] = str(error)
        self.first_error = self.first_error or error

    def _add_score_row(self, scores: np.ndarray, is_complete: bool) -> None:
        self._score_row_count += 1
        min_score, total = float(scores.min()), float(scores.sum())
        self._min_score = min(self._min_score, min_score)
        self._max_score = max(self._max_score, float(scores.max()))
        # A row that omits or zeroes its smallest probabilities may sum to less than 1.
        is_truncated = not is_complete or min_score == 0
        self._unexplained_sum_error += max(0, total - 1) if is_truncated else abs(total - 1)
        self._sum_error += abs(total - 1)
        self._percent_error += abs(total / 100 - 1)
        self._is_descending = self._is_descending and bool((scores[1:] <= scores[:-1]).all())
        self._is_ascending = self._is_ascending and bool((scores[1:] >= scores[:-1]).all())
        if self._first_row is None:
            self._first_row = scores.copy()
        elif len(self._varying_columns) < 2 and scores.shape == self._first_row.shape:
            self._varying_columns.update(np.flatnonzero(scores != self._first_row).tolist())


def align_scores(replies: Sequence[Any]) -> np.ndarray | None:
    """One row per reply, over the classes that all of them score. None if there are none."""
    if all(isinstance(reply, dict) for reply in replies):
        names = [name for name in replies[0] if all(name in reply for reply in replies)]
        replies = [np.array([reply[name] for name in names]) for reply in replies]
    shapes = {reply.shape if isinstance(reply, np.ndarray) else (0,) for reply in replies}
    return np.array(replies) if len(shapes) == 1 and shapes != {(0,)} else None


def is_same_reply(first: Reply, second: Reply) -> bool:
    """Equal within the float error that another batch size or thread count can cause."""
    if (scores := align_scores([first, second])) is None:
        has_no_scores = isinstance(first, int | str) or is_empty_reply(first)
        return has_no_scores and type(first) is type(second) and first == second
    scale = np.abs(scores[0][np.isfinite(scores[0])]).max(initial=1e-3)
    return np.allclose(
        scores[0], scores[1], rtol=0, atol=_RELATIVE_SCORE_TOLERANCE * scale, equal_nan=True
    )
