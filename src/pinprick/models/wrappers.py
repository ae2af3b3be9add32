"""Wrappers around any model: one output of a multi-label model, and grayscale input."""

import inspect
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from pinprick.errors import InputError, InvalidReplyError
from pinprick.labels import PartialClasses, Reply, TagClasses
from pinprick.models.base import Model
from pinprick.models.fingerprints import compute_fingerprint
from pinprick.pixels import Pixels

_MAX_LISTED_NAMES = 20


class ModelWrapper(Model):
    """Starts with the attributes of the `wrapped` model."""

    def __init__(self, wrapped: Model) -> None:
        self.wrapped = wrapped
        for name in inspect.get_annotations(Model):
            setattr(self, name, getattr(wrapped, name))

    @abstractmethod
    def wrap_model(self, other: Model) -> Model:
        """Apply the same wrapper to `other`, such as a search copy."""

    def convert_batch(self, batch: Pixels) -> Pixels:
        """Return the batch that the `wrapped` model receives."""
        return batch

    def predict_batch(self, batch: Pixels) -> Sequence[Reply]:
        return self.wrapped.predict_batch(self.convert_batch(batch))

    def close(self) -> None:
        self.wrapped.close()


class ChannelReplicator(ModelWrapper):
    def __init__(self, wrapped: Model, channel_count: int) -> None:
        super().__init__(wrapped)
        self.channel_count = channel_count
        self.input_size = replace(wrapped.input_size, channels=1)

    def wrap_model(self, other: Model) -> Model:
        return replicate_channels(other, other.input_size.channels or self.channel_count)

    def convert_batch(self, batch: Pixels) -> Pixels:
        return np.repeat(batch, self.channel_count, axis=1)


def replicate_channels(model: Model, channel_count: int) -> Model:
    """Return a model that takes 1-channel batches and repeats the channel for `model`."""
    return ChannelReplicator(model, channel_count)


def adapt_to_channels(model: Model, image_channels: int) -> Model:
    """Let an RGB model take grayscale images."""
    is_gray_for_rgb = (image_channels, model.input_size.channels) == (1, 3)
    return replicate_channels(model, 3) if is_gray_for_rgb else model


class TagSelector(ModelWrapper):
    """Returns one output of a multi-label model as the single column of a binary classifier."""

    def __init__(self, wrapped: Model, tag: int | str, classes: Sequence[str] | None) -> None:
        super().__init__(wrapped)
        self._tag, self._names = tag, classes or wrapped.classes
        self.tag_index = find_tag_index(tag, self._names)
        """None if `tag` is a name and there is no class list, so only dicts can be read."""
        self._tag_name = str(
            self._names[self.tag_index] if self._names and self.tag_index is not None else tag
        )
        self._tag_count = 0 if isinstance(self._names, PartialClasses) else len(self._names or ())
        self.classes = TagClasses(self._tag_name, self.tag_index, self._tag_count or None)
        self.fingerprint = compute_fingerprint(
            wrapped.fingerprint, "tag", tag if self.tag_index is None else self.tag_index
        )

    def wrap_model(self, other: Model) -> Model:
        return TagSelector(other, self._tag, self._names)

    def predict_batch(self, batch: Pixels) -> Sequence[Reply]:
        scores = [self._select_score(reply) for reply in self.wrapped.predict_batch(batch)]
        return cast(Sequence[Reply], np.array(scores)[:, None])

    def _select_score(self, reply: Reply) -> float:
        if isinstance(reply, dict):
            # A reply without any tag is the decision that none applies, and not an abstention.
            return self._select_named_score(reply) if reply else 0.0
        if not isinstance(reply, np.ndarray):
            raise InputError(
                f"tag={self._tag!r}: {self.name} returns labels, not one score per tag. "
                "Return the scores, or leave out the option tag."
            )
        if self.tag_index is None:
            raise InputError(
                f"tag={self._tag!r}: the outputs of {self.name} have no names. Pass classes, or "
                f"an index from 0 to {len(reply) - 1}."
            )
        if self._tag_count not in (0, len(reply)):
            raise InputError(
                f"tag={self._tag!r}: {self.name} returns {len(reply)} scores, but classes has "
                f"{self._tag_count} names. List every tag, in the model's order."
            )
        if self.tag_index >= len(reply):
            raise InputError(
                f"tag={self._tag!r}: {self.name} returns {len(reply)} scores. Pass an index from "
                f"0 to {len(reply) - 1}."
            )
        return cast(float, reply[self.tag_index])

    def _select_named_score(self, scores: dict[str, float]) -> float:
        names = list(scores)
        if (index := _match_name(self._tag_name, names)) is not None:
            return scores[names[index]]
        if not self._names:
            raise InputError(
                f"tag={self._tag!r} is not in the reply of {self.name}. Pass one of "
                f"{_format_names(names)}; if replies list only the top tags, pass classes too."
            )
        # A tag outside the top k scores at most the lowest listed probability. Returning that
        # bound would keep the tag above a lower threshold, although the reply no longer has it.
        if 0 <= min(scores.values()) < 0.5:
            return 0.0
        raise InvalidReplyError(
            f"tag={self._tag!r} is not in the reply of {self.name}. Return every tag's score."
        )


def find_tag_index(tag: int | str, names: Sequence[str] | None) -> int | None:
    index = _match_name(tag, names or ()) if isinstance(tag, str) else None
    if index is None and str(tag).isdecimal():
        index = int(tag)
    if names and (index is None or index >= len(names)):
        raise InputError(
            f"tag={tag!r} is not an output of the model. Pass an index from 0 to "
            f"{len(names) - 1}, or one of {_format_names(names)}."
        )
    return index


def _match_name(name: str, names: Sequence[str]) -> int | None:
    """Return the index of the exact match, or else of the case-insensitive match."""
    matches = [index for index, item in enumerate(names) if item == name] or [
        index for index, item in enumerate(names) if item.casefold() == name.casefold()
    ]
    if len(matches) > 1:
        raise InputError(f"tag={name!r} matches the outputs at indices {matches}. Pass an index.")
    return matches[0] if matches else None


def _format_names(names: Sequence[str]) -> str:
    suffix = f", ... ({len(names)} in all)" if len(names) > _MAX_LISTED_NAMES else ""
    return ", ".join(map(repr, names[:_MAX_LISTED_NAMES])) + suffix
