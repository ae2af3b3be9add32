"""Mapping the data's labels and targets to the model's classes."""

import json
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from pinprick.data.dataset import Dataset
from pinprick.data.imagenet import infer_wordnet_classes
from pinprick.engine.querying.output_parser import OutputParser
from pinprick.engine.setup.output_profile import OutputProfile
from pinprick.engine.setup.sampling import Sample, create_rng
from pinprick.errors import InputError
from pinprick.labels import ABSTAIN, Label, PartialClasses
from pinprick.threat.criteria import list_top_classes

_MAX_LISTED_NAMES = 12


@dataclass(frozen=True)
class ModelClasses:
    """What the clean pass shows about the model's classes."""

    names: Sequence[str] | None
    count: int | None
    predicted: Collection[Label]


def check_class_count(names: Sequence[str] | None, count: int | None) -> None:
    if names is None or count is None:
        return
    if len(names) > count or (len(names) < count and not isinstance(names, PartialClasses)):
        raise InputError(
            f"The class list has {len(names)} names, but the model scores {count} classes. "
            "Give one name per line for every class, in the model's order, or map some names to "
            'their indices, as in {"cat": 3, "dog": 5}.'
        )


def complete_class_list(names: Sequence[str], count: int | None) -> list[str]:
    """A class that a partial list omits is named by its index."""
    return [*names, *map(str, range(len(names), count or 0))]


def infer_class_list(
    data: Dataset, model: ModelClasses, predictions: Mapping[int, Label]
) -> list[str] | None:
    """The data's names in sorted order, if the data has names and the model returns indices."""
    given = {*(data.labels or ()), *(data.targets or ())}
    predicted_names = [label for label in model.predicted if isinstance(label, str)]
    if not any(isinstance(label, str) for label in given):
        if given and predicted_names:
            raise InputError(
                f"The labels are numbers, but the model answers {min(predicted_names)!r}, which is "
                "in no class list. Give --classes: one name per line, in the order of the numbers."
            )
        return None
    if predicted_names:
        return None
    names = sorted(map(str, given))
    names = infer_wordnet_classes(names, model.count) or names
    if model.count not in (None, len(names)) or max(map(int, model.predicted), default=0) >= len(
        names
    ):
        raise InputError(
            f"The data names {len(names)} classes ({_abbreviate_list(names)}), but the model has "
            f"{model.count or 'more'} and does not name them. "
            "Give --classes: one name per line, in the model's order, or a JSON map from these "
            f"names to indices. The most frequent predictions are "
            f"{_suggest_mapping(data, predictions)}."
        )
    return names


def _suggest_mapping(data: Dataset, predictions: Mapping[int, Label]) -> str:
    """Only a suggestion: applying it would count a consistent error as correct."""
    labels = data.labels or data.targets or ()
    counts = Counter(
        (str(labels[i]), label) for i, label in predictions.items() if label != ABSTAIN
    )
    mapping = dict(pair for pair, _ in reversed(counts.most_common()))
    return json.dumps(dict(sorted(mapping.items())[:_MAX_LISTED_NAMES]), ensure_ascii=False)


def describe_mapping(names: Sequence[str]) -> str:
    pairs = _abbreviate_list([f"{name} = {index}" for index, name in enumerate(names)])
    return f"Class names were numbered in sorted order: {pairs}. --classes overrides this."


def map_labels_and_targets(
    sample: Sample,
    profile: OutputProfile,
    parser: OutputParser,
    model: ModelClasses,
    inferred_names: Sequence[str] | None,
    random_target_seed: int | None,
) -> tuple[dict[int, Label], dict[int, Label]]:
    """Labels and targets by image index, in the form that `parser` returns."""
    data, predicted_names = sample.data, profile.get_names("clean")
    indices: dict[Label, Label] = {name: index for index, name in enumerate(inferred_names or ())}

    def map_label(label: Label, name: str | None = None) -> Label:
        label = indices.get(str(label), label)
        return parser.canonicalize_label(label, name) if predicted_names else label

    if inferred_names is None:
        _check_label_range("labels", data.labels, model.count)
        _check_label_range("targets", data.targets, model.count)
    if data.labels is None:
        labels = profile.parse_predictions("clean", parser)
    else:
        labels = {i: map_label(data.labels[i], predicted_names.get(i)) for i in sample.order}
    if data.targets is not None:
        targets = {i: map_label(data.targets[i]) for i in sample.order}
        check_targets(data.ids, labels, targets)
        if invalid := set(targets.values()) & set(parser.goal.abstain_classes):
            raise InputError(
                f"targets: {min(invalid, key=str)!r} is one of abstain_labels, and an abstention "
                "is no success. To force one, use criterion='abstain' without targets."
            )
        return labels, targets
    if random_target_seed is None:
        return labels, {}
    choices: Sequence[Label]
    if count := model.count or len(model.names or ()):
        choices = list(dict.fromkeys(map(map_label, range(count))))
    else:
        named = map(map_label, {*(data.labels or ()), *(profile.common_names or ())})
        choices = sorted({*named, *model.predicted}, key=str)
    choices = [label for label in choices if label not in (ABSTAIN, *parser.goal.abstain_classes)]
    excluded = {index: {label} for index, label in labels.items()}
    if parser.goal.top_k > 1:
        for index, output in profile.parse_outputs("clean", parser):
            excluded[index].update(
                list_top_classes(
                    output.scores if output.label != ABSTAIN else {}, parser.goal.top_k
                )
            )
    return labels, _draw_targets(data.ids, excluded, choices, random_target_seed)


def check_targets(
    ids: Sequence[str], labels: Mapping[int, Label], targets: Mapping[int, Label]
) -> None:
    for index in sorted(targets):
        if targets[index] == labels.get(index):
            raise InputError(
                f"targets: image {ids[index]} has its own label, {targets[index]!r}, as its "
                "target. Choose another class."
            )


def _check_label_range(parameter: str, labels: Sequence[Label] | None, count: int | None) -> None:
    indices = [label for label in labels or () if isinstance(label, int)]
    if count is not None and indices and max(indices) >= count:
        hint = (
            "They may be 1-based: subtract 1 from each."
            if min(indices) >= 1 and max(indices) == count
            else "Check that they belong to this model."
        )
        raise InputError(
            f"The {parameter} go up to {max(indices)}, but the model's {count} classes are "
            f"0 to {count - 1}. {hint}"
        )


def _draw_targets(
    ids: Sequence[str],
    excluded: Mapping[int, Collection[Label]],
    choices: Sequence[Label],
    seed: int,
) -> dict[int, Label]:
    if len(choices) < 2:
        raise InputError(
            "targets='random' needs two classes, and only one was seen. Give --classes, or targets."
        )
    targets = {}
    for index, labels in excluded.items():
        draw_count = min(len(choices), len(labels) + 1)
        draws = create_rng(seed, ids[index], "target").choice(len(choices), draw_count, False)
        # Only the top classes of an image that is wrong when clean can exclude every choice.
        targets[index] = min((choices[draw] for draw in draws), key=labels.__contains__)
    return targets


def _abbreviate_list(items: Sequence[str]) -> str:
    omitted_count = len(items) - _MAX_LISTED_NAMES
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    return ", ".join(items[:_MAX_LISTED_NAMES]) + suffix
