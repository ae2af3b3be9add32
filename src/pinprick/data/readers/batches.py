"""Iterables of batches or of single images: a PyTorch `DataLoader`, a generator, `tf.data`."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pinprick.data.decoding import decode_image
from pinprick.data.limits import check_image_count
from pinprick.data.readers.arrays import to_numpy
from pinprick.data.readers.sequences import find_item_keys, is_file_or_pillow_image, open_sequence
from pinprick.data.source import ImageSource, LabelColumn, ReadContext
from pinprick.errors import InputError
from pinprick.pixels import compute_digest
from pinprick.spool import SpoolFile

_ORDER_CHECK_IMAGE_COUNT = 32


class _Row(NamedTuple):
    image: Any
    label: Any
    target: Any


class _SpooledImage(NamedTuple):
    identity: bytes
    offset: int
    length: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class _SpooledImages:
    """Arrays in a temporary file, so that memory use is independent of the image count."""

    def __init__(self) -> None:
        self._file = SpoolFile.create_temporary()
        self.entries: list[_SpooledImage | str] = []

    def append_image(self, image: NDArray[Any] | str) -> None:
        if isinstance(image, str):
            self.entries.append(image)
            return
        location = self._file.append_bytes(image.tobytes())
        self.entries.append(_SpooledImage(_identify(image), *location, image.shape, image.dtype))

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, row: int) -> NDArray[Any] | str:
        if isinstance(entry := self.entries[row], str):
            return entry
        content = self._file.read_bytes(entry.offset, entry.length)
        return np.frombuffer(content, entry.dtype).reshape(entry.shape)


class _CollatedItems:
    """The items of a dataset, each as a custom `collate_fn` presents it in a batch of one."""

    def __init__(self, dataset: Any, collate_fn: Any, name: str, context: ReadContext) -> None:
        self._dataset, self._collate_fn = dataset, collate_fn
        self._splitter = _BatchSplitter(collate_fn([dataset[0]]), name, context, is_batched=True)

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> dict[str, Any]:
        (row,) = self._splitter.split_item(self._collate_fn([self._dataset[index]]))
        return {key: value for key, value in row._asdict().items() if value is not None}


class _BatchSplitter:
    """Splits items into rows. `first_item` decides the fields, and whether items are batches."""

    def __init__(
        self, first_item: Any, name: str, context: ReadContext, is_batched: bool | None = None
    ) -> None:
        self._name, self._context = name, context
        self._keys = find_item_keys(first_item, name, context)
        self.is_batched = self._is_batch(first_item) if is_batched is None else is_batched

    def split_item(self, item: Any) -> list[_Row]:
        images, *columns = self._select_fields(item)
        if not self.is_batched:
            images, columns = [images], [None if c is None else [c] for c in columns]
        elif hasattr(images, "shape"):
            images = to_numpy(images)
        for role, column in zip(("labels", "targets"), columns, strict=True):
            if column is not None and len(column) != len(images):
                raise InputError(
                    f"A batch of {self._name} has {len(images)} images and {len(column)} {role}. "
                    "Yield one for each image."
                )
        return [
            _Row(
                self._convert_image(image),
                *(None if c is None else to_numpy(c[index]).tolist() for c in columns),
            )
            for index, image in enumerate(images)
        ]

    def _select_fields(self, item: Any) -> list[Any]:
        image_key, *other_keys = self._keys
        images = item if image_key is None else item[image_key]
        return [images, *(None if key is None else item[key] for key in other_keys)]

    def _is_batch(self, item: Any) -> bool:
        images, labels, _ = self._select_fields(item)
        if not hasattr(images, "shape"):
            return isinstance(images, list | tuple)
        shape, layout = tuple(images.shape), self._context.options.layout
        if len(shape) != 3:
            return len(shape) > 3
        label_shape = None if labels is None else to_numpy(labels).shape
        if label_shape is not None and label_shape[:1] != shape[:1]:
            return False
        if layout is not None:
            return layout == "nhw"
        if label_shape is not None and shape[0] == 3:
            raise InputError(
                f"An item of {self._name} has shape {shape} and 3 labels, so it is ambiguous. Pass "
                "layout='nhw' for three grayscale images, or layout='nchw' for a one-hot label."
            )
        return not {shape[0], shape[2]} & {1, 3}

    def _convert_image(self, image: Any) -> NDArray[Any] | str:
        if isinstance(image, Image.Image):
            return decode_image(image, f"an image of {self._name}", self._context).transpose(
                1, 2, 0
            )
        if is_file_or_pillow_image(image):
            return str(os.fspath(image))
        values = to_numpy(image)
        if values.ndim not in (2, 3) or values.dtype.hasobject:
            raise InputError(
                f"{self._name} yields {image!r:.60}, which is not an image. Yield batches of shape "
                "(n, C, H, W), (n, H, W, C) or (n, H, W), optionally paired with their labels."
            )
        return values


def is_data_loader(value: Any) -> bool:
    # If `value` is a DataLoader, PyTorch is already imported.
    return isinstance(value, getattr(sys.modules.get("torch.utils.data"), "DataLoader", ()))


def holds_batches(items: Any, name: str, context: ReadContext) -> bool:
    """Whether an indexable collection holds batches, as a Keras `PyDataset` does."""
    with _translate_errors(name):
        if len(items) == 0:
            return False
        first_item = items[0]
        image_key, label_key, _ = find_item_keys(first_item, name, context)
        images = first_item if image_key is None else first_item[image_key]
        shape: Sequence[int] = getattr(images, "shape", ())
        if len(shape) != 3 or label_key is None:
            return len(shape) == 4
        is_grayscale = context.options.layout == "nhw" or not {shape[0], shape[2]} & {1, 3}
        return is_grayscale and to_numpy(first_item[label_key]).shape[:1] == shape[:1]


def open_data_loader(loader: Any, name: str, context: ReadContext) -> ImageSource:
    """Reads the items that `loader` samples in dataset order and on demand, if it can."""
    import torch
    from torch.utils import data

    is_overridden = type(loader).__iter__ is not data.DataLoader.__iter__
    if (
        is_overridden
        or isinstance(loader.dataset, data.IterableDataset)
        or loader.batch_sampler is None
    ):
        return open_iterable(loader, name, context)
    with _translate_errors(name):
        # A random sampler would advance the caller's global RNG.
        with torch.random.fork_rng(devices=[]):
            indices, repeated_indices = (_list_sampled_indices(loader) for _ in range(2))
        if indices != repeated_indices:
            raise InputError(
                f"The sampler of {name} draws other images on each pass, so the run could not be "
                "repeated. Remove the sampler, and use limit for a random sample."
            )
        check_image_count(name, len(indices))
        items = loader.dataset
        if indices != list(range(len(items))):
            items = data.Subset(items, indices)
        if loader.drop_last and len(indices) % loader.batch_size:
            context.add_notice(f"The images that drop_last omits from {name} were included.")
        if loader.collate_fn is not data.default_collate:
            items = _CollatedItems(items, loader.collate_fn, name, context)
            keyless_options = context.options.model_copy(
                update={"image_key": None, "label_key": None}
            )
            context = replace(context, options=keyless_options)
    return open_sequence(items, name, context)


def _list_sampled_indices(loader: Any) -> list[int]:
    has_batch_sampler = loader.batch_size is None
    indices = chain.from_iterable(loader.batch_sampler) if has_batch_sampler else loader.sampler
    return sorted(set(map(int, indices)))


def open_iterable(items: Iterable[Any], name: str, context: ReadContext) -> ImageSource:
    """Copies every image to a temporary file, since an iterator can be read only once."""
    images, labels, targets = _SpooledImages(), [], []
    for image, label, target in _iterate_rows(items, name, context):
        images.append_image(image)
        labels.append(label)
        targets.append(target)
        check_image_count(name, len(images))
    if not images:
        raise InputError(f"{name} yields no images. If it was already consumed, create it again.")

    identities = [_identify(e) if isinstance(e, str) else e.identity for e in images.entries]
    is_shuffled = not isinstance(items, Iterator) and _is_shuffled(items, identities, name, context)
    if is_shuffled:
        order = sorted(range(len(images)), key=lambda row: (identities[row], repr(labels[row])))
        images.entries = [images.entries[row] for row in order]
        labels, targets = ([column[row] for row in order] for column in (labels, targets))
        context.add_notice(f"The order of {name} is random, so its images were sorted by a hash.")
    label_column, target_column = (
        None if column[0] is None else LabelColumn.from_rows(column, name)
        for column in (labels, targets)
    )
    return replace(
        open_sequence(images, name, context),
        labels=label_column,
        targets=target_column,
        is_reordered=is_shuffled,
    )


def _iterate_rows(items: Any, name: str, context: ReadContext) -> Iterator[_Row]:
    splitter = None
    with _translate_errors(name):
        if is_indexable(items):
            # Iterating over a Keras generator never ends.
            items = map(items.__getitem__, range(len(items)))
        for item in items:
            splitter = splitter or _BatchSplitter(item, name, context)
            yield from splitter.split_item(item)


def is_indexable(value: Any) -> bool:
    # PyTorch's and Hugging Face's streams have a `__getitem__` that cannot read a row.
    is_stream = any(base.__name__ == "IterableDataset" for base in type(value).__mro__)
    has_methods = hasattr(value, "__len__") and hasattr(value, "__getitem__")
    return has_methods and not isinstance(value, Mapping) and not is_stream


def _is_shuffled(items: Any, identities: Sequence[bytes], name: str, context: ReadContext) -> bool:
    """Compares the start of a second pass with the first pass."""
    rows = islice(_iterate_rows(items, name, context), _ORDER_CHECK_IMAGE_COUNT)
    repeated = [_identify(row.image) for row in rows]
    if repeated == identities[: len(repeated)]:
        return False
    if not set(repeated) <= set(identities):
        raise InputError(
            f"{name} yields other images on each pass. Remove its random transforms, and do not "
            "drop its last batch."
        )
    return True


def _identify(image: NDArray[Any] | str) -> bytes:
    return image.encode() if isinstance(image, str) else compute_digest(image)


@contextmanager
def _translate_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"Could not read {name}: {type(error).__name__}: {error}") from error
