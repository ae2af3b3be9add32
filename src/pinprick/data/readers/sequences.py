"""Indexable collections of images: lists, and PyTorch or Hugging Face datasets."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pinprick.data.decoding import decode_image, has_image_suffix
from pinprick.data.limits import check_image_count
from pinprick.data.readers import arrays
from pinprick.data.readers.fields import select_fields
from pinprick.data.source import (
    FILE_LAYOUT,
    ImageSource,
    LabelColumn,
    ReadContext,
    create_row_ids,
    sample_rows,
)
from pinprick.errors import InputError
from pinprick.pixels import Layout, Pixels

type Key = str | int | None

_DETERMINISM_TRIAL_COUNT = 16
"""Enough to detect a random flip, which gives two equal reads with probability 0.5."""


class _SequenceReader:
    """An item is an image, an (image, label) pair, or a dict that contains both."""

    def __init__(self, items: Any, name: str, context: ReadContext) -> None:
        self._items, self._name, self._context = items, name, context
        self._lock = threading.RLock()  # `items` need not be thread-safe
        self._denormalize: Callable[[NDArray[Any]], NDArray[Any]] = np.asarray
        keys = find_item_keys(self.get_field(0, None), name, context)
        self.image_key, self.label_key, self.target_key = keys

        image = self.get_field(0, self.image_key)
        on_disk = isinstance(image, str | os.PathLike) or not isinstance(items, list | tuple)
        if is_file_or_pillow_image(image):
            self.layout = replace(FILE_LAYOUT, on_disk=on_disk)
            return
        values = self._to_array(image, 0)
        axes = arrays.resolve_axes((len(items), *values.shape), name, context)

        def iterate_sample() -> Iterator[NDArray[Any]]:
            rows = sample_rows(len(items))
            return (self._to_array(self.get_field(row, self.image_key), row) for row in rows)

        self._denormalize, name = arrays.create_denormalizer(iterate_sample(), axes, name, context)
        sample = iterate_sample()
        white_level = (
            255 if values.dtype == np.uint8 else arrays.infer_white_level(sample, name, context)
        )
        self.layout = Layout(axes, values.dtype.name, white_level, on_disk)

    def get_field(self, row: int, key: Key) -> Any:
        """The field `key` of an item, or the whole item if `key` is None."""
        try:
            with self._lock:
                return self._items[row] if key is None else self._items[row][key]
        except Exception as error:
            raise InputError(
                f"Could not get item {row} of {self._name}: {type(error).__name__}: {error}"
            ) from error

    def read_image(self, row: int) -> Pixels:
        image, name = self.get_field(row, self.image_key), f"item {row} of {self._name}"
        if isinstance(image, str | os.PathLike):
            return decode_image(Path(image).expanduser(), os.fspath(image), self._context)
        if isinstance(image, Image.Image):
            with self._lock:  # Pillow reads an opened file lazily
                return decode_image(image, name, self._context)
        values, axes, white_level = self._to_array(image, row), self.layout.axes, self.layout.top
        if (values.dtype.kind == "f") != ("float" in self.layout.dtype):
            raise InputError(
                f"The dtype of {name} is {values.dtype.name}, and that of item 0 is "
                f"{self.layout.dtype}. Use one dtype and value range for all images."
            )
        arrays.check_value_range(*arrays.compute_value_range(values, name), white_level, name)
        return arrays.to_pixels(
            values, "nhw" if values.ndim == 2 else axes, white_level, self._context
        )

    def _to_array(self, image: Any, row: int) -> NDArray[Any]:
        try:
            values = arrays.to_numpy(image)
        except ValueError:  # ragged lists
            values = np.empty(0)
        if values.ndim not in (2, 3) or values.size == 0:
            raise InputError(
                f"Item {row} of {self._name} is not an image: {image!r:.60}. Each must be a path, "
                "a Pillow image or an array with 2 or 3 axes, optionally paired with its label."
            )
        return self._denormalize(values)


def open_sequence(items: Any, name: str, context: ReadContext) -> ImageSource:
    check_image_count(name, len(items))
    reader = _SequenceReader(items, name, context)
    if not isinstance(items, list | tuple):
        _check_deterministic(reader, len(items), name)
    labels, targets = (
        None
        if key is None
        else LabelColumn.from_rows(
            _read_labels(items, reader, key), name, _get_class_names(items, key)
        )
        for key in (reader.label_key, reader.target_key)
    )
    return ImageSource(
        create_row_ids(len(items)), reader.read_image, reader.layout, labels, targets
    )


def find_item_keys(item: Any, name: str, context: ReadContext) -> tuple[Key, Key, Key]:
    """The keys of the image, label and target. The image's is None if it is the whole item."""
    if isinstance(item, Mapping):
        keys = select_fields(list(map(str, item)), f"Each item of {name}", context)
        return keys.image, keys.label, keys.target
    has_images = isinstance(item, tuple | list) and item and _holds_images(item[0])
    if has_images and (len(item) == 1 or not _is_same_kind(item[0], item[1])):
        return 0, 1 if len(item) > 1 and context.needs_labels else None, None
    return None, None, None


def is_file_or_pillow_image(value: Any) -> bool:
    return isinstance(value, str | os.PathLike | Image.Image)


def _holds_images(value: Any) -> bool:
    """True for an image, or a batch as an array or list. A nested list of numbers is neither."""
    first = value[0] if isinstance(value, list | tuple) and value else value
    return is_file_or_pillow_image(first) or getattr(first, "ndim", 0) > 1


def _is_same_kind(first: Any, second: Any) -> bool:
    """True for two images of a batch that is a list, unlike an image and its label."""
    if isinstance(first, str | os.PathLike):
        return isinstance(second, str | os.PathLike) and has_image_suffix(os.fspath(second))
    return isinstance(second, Image.Image) or 1 < getattr(second, "ndim", 0) == getattr(
        first, "ndim", 0
    )


def _check_deterministic(reader: _SequenceReader, item_count: int, name: str) -> None:
    rows = sample_rows(item_count)
    for trial in range(_DETERMINISM_TRIAL_COUNT):
        row = rows[trial % len(rows)]
        if not np.array_equal(reader.read_image(row), reader.read_image(row)):
            raise InputError(
                f"{name} returns a different image each time item {row} is read. "
                "Remove its random transforms."
            )


def _read_labels(items: Any, reader: _SequenceReader, key: str | int) -> list[Any]:
    def read_label(row: int) -> Any:
        return arrays.to_numpy(reader.get_field(row, key)).tolist()

    # torchvision's `targets` attribute gives the labels without decoding every image.
    targets = getattr(items, "targets", None)
    if key == 1 and hasattr(targets, "__len__") and not getattr(items, "target_transform", None):
        labels: list[Any] = arrays.to_numpy(targets).tolist()
        if len(labels) == len(items) and all(
            labels[row] == read_label(row) for row in sample_rows(len(labels))
        ):
            return labels
    return [read_label(row) for row in range(len(items))]


def _get_class_names(items: Any, key: str | int) -> list[str] | None:
    while hasattr(items, "dataset") and hasattr(items, "indices"):  # a Subset
        items = items.dataset
    if getattr(items, "target_transform", None):
        return None  # transformed labels do not index the dataset's class list
    features = getattr(items, "features", None)
    if isinstance(features, Mapping):
        names = getattr(features.get(key), "names", None)
    else:
        names = getattr(items, "classes", None)
    if isinstance(names, list | tuple) and all(isinstance(name, str) for name in names):
        return list(names)
    return None
