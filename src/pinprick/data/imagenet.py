"""The WordNet ids of ImageNet-1k, by which its directories are named."""

from collections.abc import Collection, Sequence
from functools import cache
from pathlib import Path

_CLASS_COUNT = 1000
_KNOWN_NAMES = {0: "tench", 1: "goldfish", 500: "cliff", 999: "toilet"}
"""Words that every common spelling of the class list has at these indices."""


@cache
def list_wordnet_ids(class_count: int | None) -> list[str] | None:
    """None unless `class_count` is ImageNet's; TensorFlow's models add a background class."""
    if class_count not in (_CLASS_COUNT, _CLASS_COUNT + 1):
        return None
    ids = Path(__file__).with_name("imagenet_ids.txt").read_text(encoding="ascii").split()
    return ["background"] * (class_count - _CLASS_COUNT) + ids


def match_wordnet_ids(names: Sequence[str]) -> list[str] | None:
    """The id of each name, if `names` are ImageNet's classes in their standard order."""
    ids = list_wordnet_ids(len(names))
    is_standard = ids and all(
        word in names[index - _CLASS_COUNT].lower() for index, word in _KNOWN_NAMES.items()
    )
    return ids if is_standard else None


def infer_wordnet_classes(labels: Collection[str], class_count: int | None) -> list[str] | None:
    """The class list of a model that has none, if it and `labels` are ImageNet's."""
    ids = list_wordnet_ids(class_count)
    return list(ids) if ids and set(labels) <= set(ids) else None
