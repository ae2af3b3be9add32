"""Selecting the reader for the input, and assembling the `Dataset`."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image

from pinprick.data.class_lists import ClassList
from pinprick.data.dataset import DataOptions, Dataset
from pinprick.data.decoding import has_image_suffix
from pinprick.data.labels import resolve_labels
from pinprick.data.limits import check_image_count
from pinprick.data.masks import MaskReader
from pinprick.data.preprocessing import ImagePreprocessor
from pinprick.data.readers import batches
from pinprick.data.readers.arrays import open_array
from pinprick.data.readers.directories import list_files, open_directory, open_files, to_file_id
from pinprick.data.readers.label_tables import open_directory_with_table, open_table
from pinprick.data.readers.numpy_files import open_npy, open_npz, read_npy_labels
from pinprick.data.readers.parquet import open_parquet
from pinprick.data.readers.sequences import open_sequence
from pinprick.data.source import ImageSource, LabelColumn, Normalization, ReadContext
from pinprick.data.tags import select_tag_labels
from pinprick.errors import InputError
from pinprick.imports import import_object
from pinprick.labels import TagClasses
from pinprick.pixels import InputSize
from pinprick.threat import PixelFormat

_TABLE_SUFFIXES = (".csv", ".tsv", ".txt")


def open_data(
    images: Any,
    labels: Any,
    targets: Any,
    *,
    size: InputSize,
    classes: Sequence[str] | None,
    pixels: PixelFormat,
    options: DataOptions,
    mask: Any = None,
    normalization: Normalization | None = None,
    keep_bit_depth: bool = False,
) -> Dataset:
    """Validate the data and read its labels. Images are read lazily, by `Dataset.load_image`.

    `labels` overrides the labels in the data: one per image, a `.npy` file, or a CSV that labels
    the files of a directory. `targets` is None, "file" for the data's own, or one class per image.
    With `keep_bit_depth`, data deeper than 8 bits is not rounded, whatever `pixels` is.
    """
    table_path, explicit_labels = _parse_labels_argument(labels)
    if isinstance(targets, str) and targets != "file":
        raise InputError(f'targets={targets!r} must be "random", "file" or one class per image.')
    context = ReadContext(
        options,
        needs_labels=explicit_labels is None,
        needs_targets=isinstance(targets, str),
        normalization=normalization,
    )

    name = os.fspath(images) if _is_path(images) else _get_type_name(images)
    if isinstance(images, str) and re.fullmatch(r".+\.py:[^\W\d][\w.]*", images):
        images = import_object(images)
    if table_path is not None:
        if not (_is_path(images) and _resolve_path(images, "images").is_dir()):
            raise InputError(
                f"labels='{table_path}' labels files by name, so images must be a directory, not "
                f"{name}. For other data, pass one label per image in an array or a .npy file."
            )
        source = open_directory_with_table(_resolve_path(images, "images"), table_path, context)
        if source.labels is None and source.targets is None:
            raise InputError(
                f"labels='{table_path}' has no label column. Add one with the header 'label'."
            )
    elif _is_path(images):
        source = _open_path(_resolve_path(images, "images"), context)
    else:
        source = _open_object(images, _get_type_name(images), context)
    check_image_count(name, len(source.ids))

    if context.needs_targets and source.targets is None:
        raise InputError(
            f"targets='file': {table_path or name} has no targets. Add a column or key named "
            "'target', or use --targets random."
        )
    target_column = source.targets if context.needs_targets else _create_column(targets, "targets")
    if explicit_labels or (target_column and not context.needs_targets):
        _check_order(source, "labels and targets")
    class_list = None if classes is None else ClassList(classes)
    columns = {"label": explicit_labels or source.labels, "target": target_column}
    if isinstance(classes, TagClasses):
        columns = {
            role: c and select_tag_labels(c, classes, context) for role, c in columns.items()
        }
    resolved = resolve_labels(columns, len(source.ids), class_list, context)
    labels, targets = resolved.get("label"), resolved.get("target")
    max_quantized_depth = 0 if pixels == "float" else 8 if keep_bit_depth else 16
    preprocessor = ImagePreprocessor(source, size, max_quantized_depth, context)
    preprocessor.load_image(0)  # raises for incompatible data before the first query
    layout = source.layout
    if layout.top > 255 and preprocessor.quantizes:
        # 8-bit examples are not on the grid of the input's bit depth.
        layout = replace(layout, dtype="float32", top=1)
    dataset = Dataset(
        name,
        source.ids,
        preprocessor.load_image,
        layout,
        labels,
        targets,
        context.notices,
        preprocessor.bit_depth,
    )
    if mask is None:
        return dataset
    masks = MaskReader(mask, source, preprocessor)
    if not masks.is_shared:
        _check_order(source, "masks")
    return replace(dataset, mask_name=masks.name, load_mask=masks.load_mask)


def _check_order(source: ImageSource, parameter: str) -> None:
    if source.is_reordered:
        raise InputError(
            f"Separate {parameter} cannot be paired with images whose order is random. Do not "
            "shuffle the images."
        )


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _resolve_path(path: str | os.PathLike[str], parameter: str) -> Path:
    expanded = os.path.expanduser(path)  # noqa: PTH111 (never raises)
    if not os.path.exists(expanded):  # noqa: PTH110 (never raises, and "" does not exist)
        raise InputError(
            f"{parameter}='{os.fspath(path)}': no such file or directory. Check the path."
        )
    return Path(expanded)


def _create_column(values: Any, parameter: str) -> LabelColumn | None:
    if values is None:
        return None
    # A single image may have a scalar label.
    return LabelColumn.from_rows([values] if isinstance(values, int) else values, parameter)


def _parse_labels_argument(labels: Any) -> tuple[Path | None, LabelColumn | None]:
    """The path of a label table, or the labels themselves."""
    if not _is_path(labels):
        return None, _create_column(labels, "labels")
    path = _resolve_path(labels, "labels")
    return (None, read_npy_labels(path)) if path.suffix.lower() == ".npy" else (path, None)


def _open_path(path: Path, context: ReadContext) -> ImageSource:
    if path.is_dir():
        files = list_files(path)
        shards = [Path(file) for name, file in files.items() if name.lower().endswith(".parquet")]
        # A dataset repository may contain an image for its README next to the shards.
        if shards and sum(map(has_image_suffix, files)) <= len(shards):
            return open_parquet(path, shards, context)
        return open_directory(path, files, context)
    suffix = path.suffix.lower()
    if suffix == ".npz":
        return open_npz(path, context)
    if suffix == ".npy":
        return open_npy(path, context)
    if suffix == ".parquet":
        return open_parquet(path, [path], context)
    if suffix in _TABLE_SUFFIXES:
        return open_table(path, context)
    if has_image_suffix(path.name):
        return open_files({to_file_id(path.name): str(path)}, context)
    raise InputError(
        f"images='{path}' has an unsupported format. Pass a directory, an image, or a .csv, .npz, "
        ".npy or .parquet file: extract an archive, and save a spreadsheet as CSV. "
        "Pickles, including .pt files, are never loaded because they can execute code."
    )


def _get_type_name(images: Any) -> str:
    return "array" if _is_array(images) else type(images).__name__


def _is_array(images: Any) -> bool:
    return hasattr(images, "shape") and hasattr(images, "dtype")


def _open_object(images: Any, name: str, context: ReadContext) -> ImageSource:
    if isinstance(images, Image.Image):
        return open_sequence([images], name, context)
    if getattr(getattr(images, "dtype", None), "kind", "") in ("O", "U", "T"):
        return open_sequence(list(images), name, context)  # an array or Series of paths or images
    if _is_array(images):
        return open_array(images, "the array", context)
    if batches.is_data_loader(images):
        return batches.open_data_loader(images, f"the {name}", context)
    if batches.is_indexable(images) and not batches.holds_batches(images, f"the {name}", context):
        return open_sequence(images, f"the {name}", context)
    if batches.is_indexable(images) or (
        isinstance(images, Iterable) and not isinstance(images, Mapping | Set)
    ):
        return batches.open_iterable(images, f"the {name}", context)
    raise InputError(
        f"images has the unsupported type {name}. Pass an array, a path, a list, a dataset or an "
        "iterable of batches."
    )
