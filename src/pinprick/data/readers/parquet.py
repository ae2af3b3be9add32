"""Parquet files in the Hugging Face image layout: a {bytes, path} column and a label column."""

import io
import json
import re
import threading
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any

from pinprick.data.decoding import decode_image
from pinprick.data.limits import check_compression_ratio, check_image_count
from pinprick.data.readers.directories import SPLIT_NAMES
from pinprick.data.readers.fields import select_fields
from pinprick.data.source import ImageSource, LabelColumn, ReadContext, create_row_ids
from pinprick.data.text import format_list
from pinprick.errors import InputError
from pinprick.imports import import_optional
from pinprick.pixels import Pixels
from pinprick.spool import SpoolFile

type _RowGroup = tuple[Path, int, int]
"""The shard, the index of the row group in it, and the row count."""
type _ImageLocation = tuple[int, int] | Path | None
"""An offset and length in the spool file, or an external file. None for a null value."""

_BATCH_ROW_COUNT = 16
_SHARD_WORDS = "|".join([*SPLIT_NAMES, "dev", "eval", "part", "shard", "chunk", "batch", "data"])
_SHARD_NAME_PATTERNS = (
    r"(.*?)\d+(-of-\d+).*",  # Hugging Face; a different total means a different revision
    r"(part)-\d+(-.*)[-.]c\d{3}.*",  # Spark
    r"(.*)_\d{6}_\d{6}(?:-\d+)?",  # Ray Data
    # Without a separator, digits may be part of a name, as in cifar10 and cifar100.
    rf"(|.*[-_. ]|.*(?:{_SHARD_WORDS}))\d+(?:\.[a-z]+)?",
)
"""File stems with a shard number. The groups capture what all shards of a split share."""


class _ParquetImageReader:
    """Parquet has no random row access, so each row group is spooled to disk on first use."""

    def __init__(self, row_groups: list[_RowGroup], key: str, context: ReadContext) -> None:
        self._row_groups, self._key, self._context = row_groups, key, context
        self._start_rows = [0, *accumulate(row_count for _, _, row_count in row_groups)]
        self._locations: dict[int, list[_ImageLocation]] = {}
        self._spool = SpoolFile.create_temporary()
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return self._start_rows[-1]

    def read_image(self, row: int) -> Pixels:
        group = bisect_right(self._start_rows, row) - 1
        with self._lock:
            if group not in self._locations:
                self._locations[group] = list(self._spool_row_group(*self._row_groups[group][:2]))
        location = self._locations[group][row - self._start_rows[group]]
        name = f"the image in row {row} ({self._row_groups[group][0].name})"
        if location is None:
            raise InputError(
                f"The value of {name} is null, or neither an encoded file nor a path. Remove "
                "that row, or save raw pixels as .npz."
            )
        file = (
            location
            if isinstance(location, Path)
            else io.BytesIO(self._spool.read_bytes(*location))
        )
        return decode_image(file, name, self._context)

    def _spool_row_group(self, shard: Path, group: int) -> Iterator[_ImageLocation]:
        compressed_bytes, uncompressed_bytes = shard.stat().st_size, 0
        with _open_shard(shard) as file:
            for batch in file.iter_batches(
                _BATCH_ROW_COUNT, [group], [self._key], use_threads=False
            ):
                # With dictionary encoding, the metadata can understate the uncompressed size.
                uncompressed_bytes += batch.nbytes
                check_compression_ratio(str(shard), compressed_bytes, uncompressed_bytes)
                for cell in batch.column(0).to_pylist():
                    value = (
                        cell.get("bytes") or cell.get("path") if isinstance(cell, dict) else cell
                    )
                    if isinstance(value, bytes):
                        yield self._spool.append_bytes(value)
                    else:
                        yield shard.parent / value if isinstance(value, str) else None


def open_parquet(path: Path, shards: Sequence[Path], context: ReadContext) -> ImageSource:
    _check_single_split(path, shards, context)
    with _open_shard(shards[0]) as file:
        schema = file.schema_arrow
    image_candidates = [field.name for field in schema if "binary" in str(field.type)]
    keys = select_fields(schema.names, str(path), context, image_candidates)
    columns: dict[str, list[Any]] = {key: [] for key in (keys.label, keys.target) if key}
    class_names = {key: _get_class_names(schema, key) for key in columns}

    row_groups, row_count = [], 0
    for shard in shards:
        with _open_shard(shard) as file:
            if file.schema_arrow.names != schema.names or any(
                _get_class_names(file.schema_arrow, key) != class_names[key] for key in columns
            ):
                raise InputError(
                    f"{shard} and {shards[0]} differ in their columns or class names. "
                    "Pass a directory with the shards of one dataset."
                )
            groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
            uncompressed_bytes = sum(group.total_byte_size for group in groups)
            check_compression_ratio(str(shard), shard.stat().st_size, uncompressed_bytes)
            row_count += file.metadata.num_rows
            check_image_count(str(path), max(row_count, 1))
            row_groups += [(shard.absolute(), i, group.num_rows) for i, group in enumerate(groups)]
            for key, values in columns.items():
                values += file.read([key], use_threads=False).column(0).to_pylist()

    labels, targets = (
        LabelColumn.from_rows(columns[key], f"{key!r} in {path}", class_names[key]) if key else None
        for key in (keys.label, keys.target)
    )
    if labels and all(label in (-1, None) for label in labels.values):
        context.add_notice(f"The labels in {path} are all -1 or null, so none are used.")
        labels = None
    reader = _ParquetImageReader(row_groups, keys.image, context)
    return ImageSource(
        create_row_ids(len(reader)), reader.read_image, labels=labels, targets=targets
    )


def _check_single_split(path: Path, shards: Sequence[Path], context: ReadContext) -> None:
    """Shards are one split if they share a directory and differ only in their shard number."""
    names = [shard.relative_to(path) for shard in shards] if len(shards) > 1 else []
    splits = {(name.parent, _remove_shard_number(name.stem)): name.as_posix() for name in names}
    if len(splits) > 1:
        raise InputError(
            f"{path} mixes splits: {format_list(splits.values())} differ in their directory or in "
            "more than the shard number. Pass one file, or a directory with the shards of one "
            "split, named like test-0.parquet and test-1.parquet."
        )
    if any("-of-" not in name.stem for name in names):
        # The number might be a year or a version instead.
        context.add_notice(
            f"These files were read as shards of one split: {format_list(map(str, names))}."
        )


def _remove_shard_number(stem: str) -> tuple[str, ...]:
    matches = (re.fullmatch(pattern, stem, re.IGNORECASE) for pattern in _SHARD_NAME_PATTERNS)
    return next((match.groups() for match in matches if match), (stem,))


def _get_class_names(schema: Any, key: str) -> list[str] | None:
    try:
        names = json.loads(schema.metadata[b"huggingface"])["info"]["features"][key]["names"]
        return [str(name) for name in names]
    except (KeyError, TypeError, ValueError):
        return None  # not a ClassLabel column, or not written by Hugging Face


@contextmanager
def _open_shard(shard: Path) -> Iterator[Any]:
    arrow = import_optional("pyarrow", "parquet")
    parquet = import_optional("pyarrow.parquet", "parquet")
    try:
        # Without buffer_size, a whole row group is read into memory at once.
        with parquet.ParquetFile(shard, buffer_size=2**20, pre_buffer=False) as file:
            yield file
    except InputError:
        raise
    except (arrow.ArrowException, OSError) as error:
        raise InputError(f"Could not read {shard} as Parquet: {error} Copy it again.") from None
