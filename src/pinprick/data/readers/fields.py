"""Selecting the columns or keys that contain the images, the labels and the targets."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from pinprick.data.source import ReadContext
from pinprick.data.text import format_list
from pinprick.errors import InputError

type KeyPatterns = tuple[str, ...]
"""Regular expressions for a normalized key, in descending priority."""

_SPLIT = "(train|test|val|valid)?"
_IMAGE_PATTERNS: KeyPatterns = (
    "(image|img)?(file|path|filename|filepath)s?|images?|imgs?|(image|img)(name|id)",
    f"{_SPLIT}(x|images?|data|inputs?|pixelvalues){_SPLIT}|arr0|fname|photo|picture",
    "id|name",
)
_LABEL_PATTERNS: KeyPatterns = (
    "labels?",
    f"{_SPLIT}(y|labels?){_SPLIT}|arr1|(true|gt)(label|class)|ytrue|groundtruth|gt"
    "|(label|class|category)(id|idx|index|name)?",
)
_TARGET_PATTERNS: KeyPatterns = ("targets?", "target(class|label)(es|s)?|ytarget")


@dataclass(frozen=True)
class FieldKeys:
    image: str
    label: str | None
    target: str | None


def count_known_keys(keys: Sequence[str], context: ReadContext) -> int:
    """The number of keys that are conventional, or equal to `image_key` or `label_key`."""
    explicit_keys = {context.options.image_key, context.options.label_key}
    pattern = "|".join(_IMAGE_PATTERNS + _LABEL_PATTERNS + _TARGET_PATTERNS)
    return sum(
        key in explicit_keys or bool(re.fullmatch(pattern, _normalize_key(key))) for key in keys
    )


def select_fields(
    keys: Sequence[str], name: str, context: ReadContext, image_candidates: Sequence[str] = ()
) -> FieldKeys:
    """`image_candidates` are the keys whose values could be images."""
    options = context.options
    for parameter, key in (("image_key", options.image_key), ("label_key", options.label_key)):
        if key is not None and key not in keys:
            raise InputError(
                f"{parameter}={key!r}: {name} has no such key. Choose from {format_list(keys, 20)}."
            )

    def create_ambiguity_error(role: str) -> InputError:
        return InputError(
            f"{name} has {format_list(keys, 20)}, and it is ambiguous which contains the {role}s. "
            f"Specify it with --{role}-key ({role}_key= in Python)."
        )

    candidates = [options.image_key] if options.image_key else image_candidates or keys
    image_keys = _match_keys(candidates, _IMAGE_PATTERNS) or candidates
    if len(image_keys) != 1:
        raise create_ambiguity_error("image")
    other_keys = [key for key in keys if key not in (image_keys[0], options.label_key)]
    target_keys = _match_keys(other_keys, _TARGET_PATTERNS) if context.needs_targets else []
    if len(target_keys) > 1:
        raise InputError(f"{name} has several target fields, {format_list(target_keys)}. Keep one.")
    target_key = target_keys[0] if target_keys else None
    if not context.needs_labels or options.label_key:
        return FieldKeys(
            image_keys[0], options.label_key if context.needs_labels else None, target_key
        )

    other_keys = [key for key in other_keys if key != target_key]
    label_keys = _match_keys(other_keys, _LABEL_PATTERNS)
    if not label_keys:
        # Many datasets name the label "target".
        label_keys = _match_keys(other_keys, _TARGET_PATTERNS[:1]) or [
            key
            for key in other_keys
            if key not in image_candidates and not count_known_keys([key], context)
        ]
        if len(label_keys) == 1:
            context.add_notice(f"The labels were read from {label_keys[0]!r} in {name}.")
    if len(label_keys) > 1:
        raise create_ambiguity_error("label")
    return FieldKeys(image_keys[0], label_keys[0] if label_keys else None, target_key)


def _match_keys(keys: Sequence[str], patterns: KeyPatterns) -> list[str]:
    """The keys that match the first pattern that has any match."""
    for pattern in patterns:
        if matches := [key for key in keys if re.fullmatch(pattern, _normalize_key(key))]:
            return matches
    return []


def _normalize_key(key: str) -> str:
    return re.sub(r"[\W_]+", "", key.casefold())
