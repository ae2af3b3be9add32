"""Parse a model's raw output into one reply per image."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from pinprick.errors import InputError, InvalidReplyError, ModelError, RunStopped
from pinprick.labels import EMPTY_REPLY, Reply, is_empty_reply, merge_duplicate_scores

_FORMAT_HINT = "Return one label, one row of scores or one dict of scores per image."
_SCORE_NAME_PATTERNS = ("^logits$", "logit", "prob|score|softmax")
"""In order of priority."""
_UNQUALIFIED_NAME = re.compile(
    r"((class|cls|pred|output|final|main)_?)?(logits?|prob(a|s|ability|abilities)?|scores?|softmax)"
    r"(_output)?([_:]\d+)?",
    re.IGNORECASE,
)
_MAIN_NAME = re.compile("(main|out|output|pred|prediction)s?", re.IGNORECASE)
_AUXILIARY_NAME = re.compile("aux|feat|embed|hidden|latent|pre_?logit|att(n|ention)", re.IGNORECASE)


@contextmanager
def wrap_model_errors() -> Iterator[None]:
    try:
        yield
    except (ModelError, RunStopped, InputError):
        raise
    except Exception as error:
        raise ModelError(f"The model raised {type(error).__name__}: {error}") from error


def find_score_name(names: Iterable[str]) -> str | None:
    """Return the output name that identifies the class scores, or None if there is none."""
    names = [name for name in names if not _AUXILIARY_NAME.search(name)]
    for pattern in _SCORE_NAME_PATTERNS:
        matches = [name for name in names if re.search(pattern, name, re.IGNORECASE)]
        if len(matches) == 1:
            # A qualified name such as "quality_score" may belong to another head.
            is_certain = len(names) == 1 or _UNQUALIFIED_NAME.fullmatch(matches[0])
            return matches[0] if is_certain else None
    return None


def select_main_output(output: Any, *, is_module: bool = False) -> Any:
    """Select the class scores from multiple outputs: by name, or else by dtype and shape.

    A function's list, or its tuple or dict of 1-D arrays, is the replies and not multiple outputs.
    """
    if hasattr(output, "logits"):
        return output.logits
    fields = output._asdict() if hasattr(output, "_asdict") else output
    if isinstance(fields, Mapping) and "logits" in fields:
        return fields["logits"]
    if isinstance(fields, tuple) or (is_module and isinstance(fields, list)):
        fields = dict(enumerate(fields))
    if not isinstance(fields, Mapping):
        return output
    fields = {str(key): value for key, value in fields.items() if value is not None}
    arrays = {name: value for name, value in fields.items() if hasattr(value, "ndim")}
    if len(arrays) == 1 and next(iter(fields)) in arrays:
        (array,) = arrays.values()
        return array if is_module or array.ndim >= 2 else output
    if not any(array.ndim >= (1 if is_module else 2) for array in arrays.values()):
        return output

    names = [name for name, array in arrays.items() if _may_be_scores(array)]
    label_names = [name for name, value in fields.items() if _may_be_labels(value)]
    main_names = [name for name in names if _MAIN_NAME.fullmatch(name)]
    name = find_score_name(names) or (main_names[0] if len(main_names) == 1 else None)
    # After labels, an unnamed matrix may be features.
    if name is None and len(names) == 1 and next(iter(fields)) not in label_names:
        name = None if _AUXILIARY_NAME.search(names[0]) else names[0]
    if name is None and names[:1] == ["0"] and _is_main_output(*(arrays[key] for key in names)):
        name = "0"
    # Beside labels of the same shape, floats may be the confidences of the top classes.
    label_shapes = [arrays[key].squeeze().shape for key in label_names if key in arrays]
    if name is not None and arrays[name].squeeze().shape not in label_shapes:
        return arrays[name]
    raise InvalidReplyError(
        f"The model returned the outputs {list(arrays)} with shapes "
        f"{[tuple(array.shape) for array in arrays.values()]}, so the class scores are ambiguous. "
        "Return only the scores, or a dict that names them 'logits'."
    )


def _is_main_output(first: Any, *others: Any) -> bool:
    """Whether each other matrix is wider, as features are, or has the same top classes."""

    def is_consistent(other: Any) -> bool:
        if first.shape != other.shape:
            return math.prod(other.shape) > math.prod(first.shape) and first.ndim > 1
        return (
            first.ndim == 2
            and first.shape[1] > 1
            and bool((first.argmax(1) == other.argmax(1)).all())
        )

    return all(map(is_consistent, others))


def _may_be_scores(array: Any) -> bool:
    """False for labels, a scalar loss and feature maps."""
    is_matrix = array.ndim > 0 and sum(length != 1 for length in array.shape[1:]) <= 1
    return is_matrix and "float" in str(array.dtype)


def _may_be_labels(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return not all(hasattr(item, "ndim") for item in value)
    return hasattr(value, "ndim") and "float" not in str(value.dtype)


class OutputConverter:
    """Parses outputs into copies, because a model may reuse its output buffer."""

    def __init__(self) -> None:
        self._column_count: int | None = None
        self._has_named_scores = False

    def __call__(self, output: Any, input_shape: tuple[int, ...]) -> Sequence[Reply]:
        """`input_shape` is the shape of the batch that produced `output`."""
        try:
            return self._parse_output(select_main_output(output), input_shape)
        except (TypeError, ValueError, KeyError) as error:
            raise InvalidReplyError(
                f"The model's output could not be parsed ({error}). {_FORMAT_HINT}"
            ) from error

    def _parse_output(self, output: Any, input_shape: tuple[int, ...]) -> Sequence[Reply]:
        if isinstance(output, np.ndarray) and output.dtype == object:
            output = output.tolist()
        if isinstance(output, Mapping):
            output = [output]
        if isinstance(output, list | tuple) and any(map(is_empty_reply, output)):
            _check_row_count((len(output),), input_shape)
            rows = [row for row in output if not is_empty_reply(row)]
            replies = iter(self._parse_output(rows, (len(rows), *input_shape[1:])) if rows else ())
            return [EMPTY_REPLY if is_empty_reply(row) else next(replies) for row in output]
        if isinstance(output, list | tuple) and output and _is_named_scores(output[0]):
            _check_row_count((len(output),), input_shape)
            score_dicts = [_parse_named_scores(row) for row in output]
            # Keys other than 0 to n - 1, as from a ZipMap, are class labels and not indices.
            self._has_named_scores |= any(row.keys() != set(range(len(row))) for row in score_dicts)
            if self._has_named_scores:
                return [{str(name): score for name, score in row.items()} for row in score_dicts]
            output = [[row[index] for index in range(len(row))] for row in score_dicts]

        array = _to_array(output)
        if input_shape[0] == 1 and array.ndim <= 1:
            # squeeze() removes the batch axis of a single image.
            array = array[None]
        _check_row_count(array.shape, input_shape)
        if sum(length != 1 for length in array.shape[1:]) > 1 or array.size == 0:
            raise InvalidReplyError(f"The model's output has shape {array.shape}. {_FORMAT_HINT}")
        array = array.reshape(input_shape[0], -1)

        if array.dtype.kind == "f":
            return self._copy_scores(array)
        if array.shape[1] == 1:
            return _convert_labels(array[:, 0])
        if array.dtype.kind in "biu" and _is_one_hot(array):
            return _convert_labels(array.argmax(axis=1))
        if array.dtype in (np.uint8, np.int8):
            return self._copy_scores(array)  # The scores of a quantized model.
        raise InvalidReplyError(
            f"The model's output is {array.dtype} with shape {array.shape}, which could be scores "
            "or top-k labels. Return scores as floats, or one label per image."
        )

    def _copy_scores(self, array: NDArray[Any]) -> Sequence[Reply]:
        if self._column_count not in (None, array.shape[1]):
            raise InvalidReplyError(
                f"The model returned {array.shape[1]} scores per image, but {self._column_count} "
                "in earlier calls."
            )
        self._column_count = array.shape[1]
        dtype = np.float64 if array.dtype == np.float64 else np.float32
        return cast(Sequence[Reply], np.array(array, dtype=dtype, order="C"))


def _check_row_count(shape: tuple[int, ...], input_shape: tuple[int, ...]) -> None:
    if shape[:1] != input_shape[:1]:
        raise InvalidReplyError(
            f"The model received a batch of shape {input_shape} and returned shape {shape}. "
            f"{_FORMAT_HINT} If it accepts one image per call, set batch_size=1."
        )


def _to_array(output: Any) -> NDArray[Any]:
    if output is None:
        raise TypeError("it is None")
    if hasattr(output, "detach"):
        tensor = output.detach().cpu()
        is_low_precision = tensor.is_floating_point() and tensor.element_size() < 4
        return (tensor.float() if is_low_precision else tensor).numpy()
    if isinstance(output, list | tuple) and output and hasattr(output[0], "detach"):
        output = [_to_array(row) for row in output]
    array = np.asarray(output)
    if array.dtype == object:
        array = np.array(array.tolist())
    # NumPy represents the bfloat16 of JAX and Keras as a void dtype.
    return array.astype(np.float32) if array.dtype.kind == "V" else array


def _convert_labels(column: NDArray[Any]) -> list[Reply]:
    if column.dtype.kind in "biu":
        return column.astype(np.int64).tolist()
    if column.dtype.kind == "S":
        return np.strings.decode(column, "utf-8").tolist()
    if column.dtype.kind in "UT":
        return column.tolist()
    raise TypeError(f"it contains {', '.join(sorted({type(item).__name__ for item in column}))}")


def _is_one_hot(array: NDArray[Any]) -> bool:
    return bool((np.count_nonzero(array, axis=1) == 1).all() and (array.max(axis=1) == 1).all())


def _is_named_scores(row: Any) -> bool:
    first = row[0] if isinstance(row, list) and row else row
    return isinstance(first, Mapping)


def _parse_named_scores(row: Any) -> dict[Any, float]:
    """Parse a dict of name to score, or a transformers pipeline's {"label", "score"} entries."""
    if isinstance(row, Mapping) and row.keys() != {"label", "score"}:
        return {name: float(score) for name, score in row.items()}
    return parse_ranked_scores([row] if isinstance(row, Mapping) else row)


def parse_ranked_scores(entries: Iterable[Mapping[str, Any]]) -> dict[str, float]:
    return merge_duplicate_scores((str(entry["label"]), float(entry["score"])) for entry in entries)
