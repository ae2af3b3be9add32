"""Converting labels and targets (indices, names or one-hot rows) to the model's labels."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pinprick.data.class_lists import ClassList
from pinprick.data.readers.arrays import is_tensor, to_numpy
from pinprick.data.source import LabelColumn, ReadContext
from pinprick.data.text import format_list, normalize_class_name, normalize_text
from pinprick.errors import InputError
from pinprick.labels import Label

_NUMBER_PATTERN = re.compile(r"[-+]?\d{1,18}(?:[.,](\d+))?(?:[eE]\+(\d\d))?")
_MISSING_VALUES = frozenset({"n/a", "#n/a", "<na>", "nan", "null"})


@dataclass(frozen=True)
class _ParsedColumn:
    column: LabelColumn
    role: str
    """For error messages: label or target."""
    values: list[Any]
    """One integer per image, or one normalized string."""
    numbers: dict[Any, int | None]
    """The integer that each distinct value denotes. Empty if the values are known to be indices."""


def resolve_labels(
    columns: Mapping[str, LabelColumn | None],
    image_count: int,
    classes: ClassList | None,
    context: ReadContext,
) -> dict[str, Sequence[Label]]:
    """Convert the column of each role, "label" or "target". Numbers mean the same in both."""
    parsed_columns = [
        _parse_column(column, role, image_count, classes)
        for role, column in columns.items()
        if column
    ]
    index_by_value = _match_class_values(parsed_columns, classes, context) if classes else {}
    return {
        parsed.role: _resolve_column(parsed, index_by_value, classes, context)
        for parsed in parsed_columns
    }


def _parse_column(
    column: LabelColumn, role: str, image_count: int, classes: ClassList | None
) -> _ParsedColumn:
    array = _convert_to_array(column, role, image_count)
    if array.ndim == 2:
        return _ParsedColumn(column, role, _decode_one_hot(array, column, role, classes), {})
    if array.dtype.kind != "U":
        integers = _convert_to_integers(array, column, role)
        return _ParsedColumn(
            column, role, integers, {} if column.class_names else {n: n for n in integers}
        )
    names = [normalize_text(name) for name in array.tolist()]
    if "" in names:
        raise InputError(
            f"{column.describe_location(names.index(''))}: the {role} is empty. "
            "Add it or remove the image."
        )
    numbers = {name: _parse_integer(name) for name in dict.fromkeys(names)}
    return _ParsedColumn(column, role, names, numbers)


def _match_class_values(
    parsed_columns: Sequence[_ParsedColumn], classes: ClassList, context: ReadContext
) -> dict[int | str, int]:
    """The index of each numeric value if all of them are class names; else they are indices."""
    numbers = {
        v: n for parsed in parsed_columns for v, n in parsed.numbers.items() if n is not None
    }
    class_values = [_parse_integer(name) for name in classes.names]
    # "3", "03" and "3.0" denote the same class, unless the list distinguishes them.
    canonical_classes = ClassList([str(value) for value in class_values])
    matches = {
        value: classes.find_indices(str(value)) or canonical_classes.find_indices(str(number))
        for value, number in numbers.items()
    }
    if all(matches[value] == [number] for value, number in numbers.items()):
        return {}
    class_names = format_list(classes.names, 5)
    if unlisted_values := [value for value, match in matches.items() if not match]:
        if None not in class_values:
            context.add_notice(
                f"Labels were read as indices, because {unlisted_values[0]!r} is not among the "
                f"numeric class names ({class_names})."
            )
        return {}

    # Integers are often indices. Only a fully numeric list without 0, such as 1 to 10, rules that
    # out: as indices, they would omit index 0 and happen to be class values too.
    are_valid_indices = all(0 <= number < len(class_values) for number in numbers.values())
    may_be_indices = are_valid_indices and (0 in class_values or None in class_values)
    for value, match in matches.items():
        if len(match) > 1:
            problem = f"it matches classes {format_list(match)}. Give them different names."
        elif may_be_indices and isinstance(value, int) and match != [value]:
            problem = (
                f"it is the name of class {match[0]}, and also the index of the class named "
                f"{classes.names[value]!r}. For names, pass the values as strings, such as "
                "labels.astype(str). For indices, pass classes with non-numeric names."
            )
        else:
            continue
        parsed = next(parsed for parsed in parsed_columns if value in parsed.numbers)
        raise InputError(
            f"{parsed.column.describe_location(parsed.values.index(value))}: with the classes "
            f"{class_names}, the {parsed.role} {value!r} is ambiguous: {problem}"
        )
    pairs = [f"{value} = {matches[value][0]}" for value in sorted(numbers, key=numbers.__getitem__)]
    context.add_notice(
        f"Labels were matched to numeric class names, not read as indices: {format_list(pairs)}."
    )
    return {value: match[0] for value, match in matches.items()}


def _resolve_column(
    parsed: _ParsedColumn,
    index_by_value: Mapping[int | str, int],
    classes: ClassList | None,
    context: ReadContext,
) -> Sequence[Label]:
    column, indices = parsed.column, parsed.values
    if parsed.numbers:
        index_by_name = {}
        if None in parsed.numbers.values():
            if classes is None:
                _check_unlisted_names(parsed.values, parsed.numbers, column)
                return parsed.values
            index_by_name = _look_up_names(parsed, classes, context)
        mapping = {**parsed.numbers, **index_by_value, **index_by_name}
        indices = [mapping[value] for value in parsed.values]
    elif column.class_names:
        _check_index_range(indices, len(column.class_names), column, parsed.role)
        return _remap_indices(indices, column.class_names, classes, context)
    _check_index_range(indices, len(classes.names) if classes else None, column, parsed.role)
    return indices


def _convert_to_array(column: LabelColumn, role: str, image_count: int) -> NDArray[Any]:
    """Shape (N,) for one number or string per image, or (N, K) for rows of several values."""
    raw_values = column.values
    try:
        if isinstance(raw_values, list | tuple):
            raw_values = [to_numpy(value) if is_tensor(value) else value for value in raw_values]
        values = to_numpy(raw_values)
        if values.dtype.kind == "O" and values.ndim == 1:
            # None forces the object dtype. As an empty string, it is reported with its row.
            values = np.array(["" if value is None else value for value in values])
    except ValueError:  # ragged rows
        values = np.empty(())
    if values.ndim not in (1, 2):
        raise InputError(f"The {role}s must be one index, name or one-hot row for each image.")
    if len(values) != image_count:
        raise InputError(
            f"There are {image_count:,} images and {len(values):,} {role}s. "
            "Pass one for each image."
        )
    if values.dtype.kind == "S":
        values = np.char.decode(values, errors="replace")
    if values.dtype.kind not in "biuf":
        values = values.astype(str)
    return values.reshape(image_count) if values.size == image_count else values


def _decode_one_hot(
    values: NDArray[Any], column: LabelColumn, role: str, classes: ClassList | None
) -> list[int]:
    is_one = values == 1
    is_invalid = (is_one.sum(axis=1) != 1) | (~is_one & (values != 0)).any(axis=1)
    if is_invalid.any():
        raise InputError(
            f"{column.describe_location(int(is_invalid.argmax()))}: the {role}s have shape "
            f"{values.shape}, but this row is not one-hot. Pass one class for each image, for "
            "example with argmax."
        )
    if classes and values.shape[1] != len(classes.names):
        raise InputError(
            f"The one-hot {role}s have {values.shape[1]} columns, and there are "
            f"{len(classes.names)} classes. Pass the model's class indices or names instead."
        )
    return is_one.argmax(axis=1).tolist()


def _convert_to_integers(values: NDArray[Any], column: LabelColumn, role: str) -> list[int]:
    if values.dtype.kind == "f":
        is_invalid = ~np.isfinite(values) | (values != np.rint(values))
        if is_invalid.any():
            row = int(is_invalid.argmax())
            raise InputError(
                f"{column.describe_location(row)}: the {role} {values[row]} is not a class. "
                "Use an integer or a class name."
            )
    return [int(value) for value in values.tolist()]


def _parse_integer(text: str) -> int | None:
    """Also accepts 3.0 and 3.00e+00, which pandas and NumPy write."""
    match = _NUMBER_PATTERN.fullmatch(text)
    if match is None:
        return None
    decimal_count, exponent = len(match[1] or ""), int(match[2] or 0)
    # 1.000 may have a thousands separator, and 1.2E+03 has lost its last digits.
    if (decimal_count == 3 and match[2] is None) or decimal_count < exponent:
        return None
    value = float(text.replace(",", "."))
    return int(value) if value.is_integer() else None


def _check_unlisted_names(
    names: list[str], numbers: dict[str, int | None], column: LabelColumn
) -> None:
    """Without a class list, a missing value or a spelling variant would become an extra class."""
    non_numeric_names = [name for name, number in numbers.items() if number is None]
    first_spellings: dict[str, str] = {}
    for name in non_numeric_names:
        if len(non_numeric_names) < len(numbers):
            problem = "is not an integer, but other values are class indices"
        elif name.lower() in _MISSING_VALUES or _NUMBER_PATTERN.fullmatch(name):
            problem = "is not a class index or name"
        elif (spelling := first_spellings.setdefault(normalize_class_name(name), name)) != name:
            problem = f"is also spelled {spelling!r}"
        else:
            continue
        raise InputError(
            f"{column.describe_location(names.index(name))}: {name!r} {problem}. Correct or remove "
            "it or, if it is a separate class, pass the class list with --classes."
        )


def _look_up_names(
    parsed: _ParsedColumn, classes: ClassList, context: ReadContext
) -> dict[str, int]:
    """The index of each non-numeric value."""
    index_by_name = {}
    for name in [name for name, number in parsed.numbers.items() if number is None]:
        try:
            index_by_name[name] = classes.get_index(name)
        except InputError as error:
            location = parsed.column.describe_location(parsed.values.index(name))
            raise InputError(f"{location}: {error}") from None
    pairs = [f"{name} = {index}" for name, index in sorted(index_by_name.items())]
    context.add_notice(f"Names were looked up in the class list: {format_list(pairs, 10)}.")
    return index_by_name


def _check_index_range(
    indices: list[int], class_count: int | None, column: LabelColumn, role: str
) -> None:
    min_index, max_index = min(indices), max(indices)
    if min_index < 0:
        raise InputError(
            f"{column.describe_location(indices.index(min_index))}: the {role} {min_index} is "
            "negative. Class indices start at 0; remove images that have no class."
        )
    if class_count is not None and max_index >= class_count:
        hint = (
            f"The {role}s range from {min_index} to {max_index}, so they may be 1-based: "
            "if so, subtract 1."
            if min_index > 0 and max_index == class_count
            else "Check that the data and the class list belong to this model."
        )
        raise InputError(
            f"{column.describe_location(indices.index(max_index))}: the {role} {max_index} is out "
            f"of range for {class_count} classes, indexed 0 to {class_count - 1}. {hint}"
        )


def _remap_indices(
    indices: list[int], data_names: Sequence[str], classes: ClassList | None, context: ReadContext
) -> Sequence[Label]:
    """Convert indices into `data_names`, the data's own class list, to the model's labels."""
    used_indices = sorted(set(indices))
    if classes is None:
        is_non_numeric = all(_parse_integer(name) is None for name in data_names)
        is_sorted = list(data_names) == sorted(set(data_names))
        if is_non_numeric and is_sorted and len(used_indices) == len(data_names):
            # Sorting the names restores the indices, and names can be checked against the model.
            return [data_names[index] for index in indices]
    else:
        matches = {index: classes.find_indices(data_names[index]) for index in used_indices}
        model_indices = {
            index: index if index in candidates else candidates[0]
            for index, candidates in matches.items()
            if len(candidates) == 1 or index in candidates
        }
        match_counts = Counter(model_indices.values())
        unmatched_names = [
            data_names[index]
            for index in used_indices
            if index not in model_indices or match_counts[model_indices[index]] > 1
        ]
        if not unmatched_names:
            if any(index != model_index for index, model_index in model_indices.items()):
                context.add_notice(
                    "The data's class order differs from the model's; classes were matched by name."
                )
            return [model_indices[index] for index in indices]
        has_conflict = any(match and index not in match for index, match in matches.items())
        if has_conflict or len(data_names) != len(classes.names):
            raise InputError(
                "The data's classes are not the model's, and these have no unique match in the "
                f"class list: {format_list(unmatched_names)}. Pass --classes with the data's names "
                "in the model's order, or pass the labels as the model's indices."
            )
    context.add_notice(
        f"The data's class order ({format_list(data_names, 5)}) was assumed to be the model's. "
        "If it is not, pass --classes with these names in the model's order."
    )
    return indices
