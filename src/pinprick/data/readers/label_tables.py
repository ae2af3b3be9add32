"""Label tables (CSV): parsing them, and matching their records to image files by name."""

import csv
import io
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from pinprick.data.decoding import has_image_suffix
from pinprick.data.readers.directories import (
    filter_images,
    list_files,
    open_files,
    scan_directory,
    to_file_id,
)
from pinprick.data.readers.fields import count_known_keys, select_fields
from pinprick.data.source import ImageSource, LabelColumn, ReadContext
from pinprick.data.text import format_list, normalize_text, read_text
from pinprick.errors import InputError

_DELIMITERS = "\t;|, "
"""In tie-breaking order: names contain commas and spaces more often than the others."""
_SAMPLE_ROW_COUNT = 100


class _Record(NamedTuple):
    line_number: int
    file: str
    label: str | None
    target: str | None


class _Row(NamedTuple):
    line_number: int
    cells: list[str]


class _FileIndex:
    """Looks up files by exact name, then ignoring case, directory and extension."""

    def __init__(self, file_ids: Iterable[str]) -> None:
        self._file_ids = set(file_ids)
        self._ids_by_alias: dict[str, set[str]] = defaultdict(set)
        for file_id in self._file_ids:
            for name in (file_id, posixpath.basename(file_id)):
                for alias in (name, posixpath.splitext(name)[0]):
                    self._ids_by_alias[normalize_text(alias).casefold()].add(file_id)

    def find_files(self, name: str) -> list[str]:
        if name in self._file_ids:
            return [name]
        return sorted(self._ids_by_alias.get(name.casefold(), ()))


def open_table(table_path: Path, context: ReadContext) -> ImageSource:
    """The files that the table lists, in its order. Paths are relative to the table."""
    paths: dict[str, str] = {}

    @cache
    def index_directory(parent: str) -> _FileIndex:
        directory = table_path.parent / parent
        entries = scan_directory(directory) if os.path.isdir(directory) else []  # noqa: PTH112 (never raises)
        images = {to_file_id(e.name): e.path for e in entries if has_image_suffix(e.name)}
        paths.update({posixpath.join(parent, name): path for name, path in images.items()})
        return _FileIndex(images)

    def find_files(name: str) -> list[str]:
        parent, basename = posixpath.split(name)
        if matches := index_directory(parent).find_files(basename):
            return [posixpath.join(parent, match) for match in matches]
        if os.path.isfile(table_path.parent / name):  # noqa: PTH113 (never raises)
            paths[name] = str(table_path.parent / name)
            return [name]
        return []

    hint = (
        "Paths are relative to the CSV. If the images are elsewhere, pass their directory as the "
        "data and the CSV as --labels."
    )
    records = _match_records(table_path, "images", find_files, hint, context)
    if unlisted_ids := sorted(paths.keys() - records.keys()):
        context.add_notice(
            f"Skipped images that {table_path} does not list: {format_list(unlisted_ids)}."
        )
    return _create_source(table_path, records, paths, context)


def open_directory_with_table(
    directory: Path, table_path: Path, context: ReadContext
) -> ImageSource:
    """Every image in `directory`. The table must have a record for each."""
    images = filter_images(list_files(directory), directory, context)
    file_index = _FileIndex(images)
    directory_part = f"/{to_file_id(Path(os.path.abspath(directory)).name)}/"  # noqa: PTH100 (keeps symlinks)

    def find_files(name: str) -> list[str]:
        # A path may also start at an ancestor of the directory, even on another machine.
        return file_index.find_files(name) or file_index.find_files(
            f"/{name}".rpartition(directory_part)[2]
        )

    hint = f"Correct those rows, or add the files to {directory}."
    records = _match_records(table_path, "labels", find_files, hint, context)
    if unlabeled_ids := [file_id for file_id in images if file_id not in records]:
        raise InputError(
            f"{table_path} has no label for these images in {directory}: "
            f"{format_list(unlabeled_ids)}. Add their rows or, to evaluate only the listed images, "
            "pass the CSV as the data."
        )
    return _create_source(table_path, {name: records[name] for name in images}, images, context)


def _match_records(
    table_path: Path,
    parameter: str,
    find_files: Callable[[str], list[str]],
    missing_file_hint: str,
    context: ReadContext,
) -> dict[str, _Record]:
    """Read the table, and map the id of each listed file to its record."""
    records: dict[str, _Record] = {}
    missing_records, duplicate_files = [], []
    for record in _read_records(table_path, parameter, context):
        if not record.file:
            raise InputError(
                f"{table_path}, line {record.line_number} has no file name. Add it or "
                "delete the row."
            )
        matches = find_files(posixpath.normpath(record.file.replace("\\", "/")))
        if not matches:
            missing_records.append(record)
            continue
        if len(matches) > 1:
            raise InputError(
                f"{table_path}, line {record.line_number}: {record.file!r} matches several files, "
                f"{format_list(matches)}. Write its full path."
            )
        first_record = records.setdefault(matches[0], record)
        if (first_record.label, first_record.target) != (record.label, record.target):
            raise InputError(
                f"{table_path} gives {record.file!r} different classes on line "
                f"{first_record.line_number} and line {record.line_number}. Delete the wrong row."
            )
        if first_record is not record:
            duplicate_files.append(record.file)
    if missing_records:
        raise InputError(
            f"{table_path} lists files that are missing, the first on line "
            f"{missing_records[0].line_number}: "
            f"{format_list(record.file for record in missing_records)}. {missing_file_hint}"
        )
    if duplicate_files:
        context.add_notice(
            f"Skipped duplicate rows in {table_path}: {format_list(duplicate_files)}."
        )
    return records


def _create_source(
    table_path: Path,
    records: Mapping[str, _Record],
    paths: Mapping[str, str],
    context: ReadContext,
) -> ImageSource:
    line_numbers, _, *columns = zip(*records.values(), strict=True)
    labels, targets = (
        None
        if values[0] is None
        else LabelColumn(values, lambda row: f"{table_path}, line {line_numbers[row]}")
        for values in columns
    )
    return open_files({file_id: paths[file_id] for file_id in records}, context, labels, targets)


def _read_records(path: Path, parameter: str, context: ReadContext) -> list[_Record]:
    """`parameter` is the argument that named `path`, for error messages."""
    text = read_text(path, parameter)
    delimiter = max(_DELIMITERS, key=lambda delimiter: _score_delimiter(text, delimiter, context))
    try:
        rows = list(_iterate_rows(text, delimiter))
    except csv.Error as error:
        raise InputError(f"{path} is not a valid CSV: {error}. Check its quotes.") from None
    header, data_rows = _split_header(rows, context)
    if not data_rows:
        raise InputError(
            f"{path} lists no image files. Write a header such as file,label and then one row "
            "per image, such as cat.png,3."
        )
    keys = header or _infer_column_names(data_rows[0], path, context)
    image_candidates = [
        key
        for column, key in enumerate(keys)
        if any(has_image_suffix(_get_cell(row, column)) for row in data_rows[:_SAMPLE_ROW_COUNT])
    ]
    fields = select_fields([key for key in keys if key], str(path), context, image_candidates)
    selected_keys = (fields.image, fields.label, fields.target)
    if duplicates := [key for key in selected_keys if key and keys.count(key) > 1]:
        raise InputError(f"{path} has two columns named {duplicates[0]!r}. Rename or delete one.")
    file_column, *class_columns = (None if k is None else keys.index(k) for k in selected_keys)

    records = []
    for row in data_rows:
        if len(row.cells) > len(keys):
            raise InputError(
                f"{path}, line {row.line_number} has {len(row.cells)} fields where {len(keys)} are "
                f"expected: {format_list(row.cells)}. Put quotes around a value that contains "
                f"{delimiter!r}."
            )
        classes = (None if column is None else _get_cell(row, column) for column in class_columns)
        record = _Record(row.line_number, _get_cell(row, file_column or 0), *classes)
        if any("\n" in cell for cell in record[1:] if cell):
            raise InputError(
                f"{path}, line {row.line_number} has an unclosed quote, or a line break inside a "
                "file name or label. Close the quote or remove the break."
            )
        records.append(record)
    return records


def _iterate_rows(text: str, delimiter: str) -> Iterator[_Row]:
    """Non-empty rows, without the trailing empty cells that spreadsheets add."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    line_number = 1
    for raw_cells in reader:
        cells = [normalize_text(cell) for cell in raw_cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield _Row(line_number, cells)
        line_number = reader.line_num + 1


def _score_delimiter(text: str, delimiter: str, context: ReadContext) -> int:
    """Count the leading rows that `delimiter` splits into column names or a file name and more."""
    try:
        rows = [row.cells for row in islice(_iterate_rows(text, delimiter), _SAMPLE_ROW_COUNT)]
    except csv.Error:
        return -1
    # A space may be part of a file name, so for that delimiter only the first cell is evidence.
    stop = 1 if delimiter == " " else None
    return sum(
        len(cells) > 1
        and (
            any(map(has_image_suffix, cells[:stop])) or count_known_keys(cells[:stop], context) > 0
        )
        for cells in rows
    )


def _split_header(rows: list[_Row], context: ReadContext) -> tuple[list[str] | None, list[_Row]]:
    """The header, if there is one, and the data rows. Titles and comments are dropped."""
    sample = rows[:_SAMPLE_ROW_COUNT]
    start = _find_conventional_header(sample, context)
    data_start = next((i for i in range(start, len(sample)) if _is_data_row(sample[i])), None)
    preamble = sample[:data_start]
    column_count = 0 if data_start is None else len(rows[data_start].cells)
    # A title may be a word such as "Labels", so one cell cannot be the header of several columns.
    scores = [
        count_known_keys(row.cells, context) * (len(row.cells) > 1 or column_count < 2)
        for row in preamble
    ]
    if any(scores):
        index = max(range(len(preamble)), key=lambda i: (scores[i], i if column_count else -i))
    elif preamble and len(preamble[-1].cells) == column_count > 1 and not _is_comment(preamble[-1]):
        index = len(preamble) - 1  # a header with custom column names
    else:
        data_rows = [] if data_start is None else rows[data_start:]
        return None, [row for row in data_rows if not _is_comment(row)]
    header = rows[index].cells
    return header, [
        row for row in rows[index + 1 :] if row.cells != header and not _is_comment(row)
    ]


def _find_conventional_header(rows: list[_Row], context: ReadContext) -> int:
    """The index of a row with several known column names, else 0. Rows before it are titles."""
    for index, row in enumerate(rows):
        if len(row.cells) > 1 and any(map(has_image_suffix, row.cells)):
            break
        if count_known_keys(row.cells, context) > 1:
            return index
    return 0


def _is_data_row(row: _Row) -> bool:
    """Also true for a file in an unsupported format, so that its row is reported, not skipped."""
    return not _is_comment(row) and (
        any(map(has_image_suffix, row.cells))
        or (len(row.cells) > 1 and row.cells[0] != "" and row.cells[1].isdecimal())
        or (len(row.cells) > 1 and re.fullmatch(r"\S+\.[A-Za-z]{3,4}", row.cells[0]) is not None)
    )


def _is_comment(row: _Row) -> bool:
    cell = row.cells[0]
    # A table copied from a README keeps its Markdown code fence.
    return cell.startswith("# ") or (cell.startswith(("#", "```")) and not has_image_suffix(cell))


def _infer_column_names(row: _Row, path: Path, context: ReadContext) -> list[str]:
    is_file_first = has_image_suffix(row.cells[0]) or not any(map(has_image_suffix, row.cells))
    if len(row.cells) == 2 and not is_file_first:
        return ["label", "file"]
    if len(row.cells) > 3 or not is_file_first:
        raise InputError(
            f"{path} has no header, so the columns of line {row.line_number} are ambiguous: "
            f"{format_list(row.cells)}. Add a header line, such as file,label,target."
        )
    if len(row.cells) == 3:
        context.add_notice(f"{path} has no header; its columns were read as file, label, target.")
    return ["file", "label", "target"][: len(row.cells)]


def _get_cell(row: _Row, column: int) -> str:
    return row.cells[column] if column < len(row.cells) else ""
