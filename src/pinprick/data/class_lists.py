"""Parsing class lists, and looking up a class index by name or synonym."""

import ast
import csv
import difflib
import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pinprick.data.imagenet import match_wordnet_ids
from pinprick.data.text import format_list, normalize_class_name, normalize_text, read_text
from pinprick.errors import InputError
from pinprick.labels import PartialClasses, TagClasses

_MAX_PARTIAL_INDEX = 100_000
_DELIMITERS = "\t;|,"
_INDEX = re.compile(r"\d{1,9}(\.0)?")
_INDEXED_LINE = re.compile(r"(\d{1,9})(?:\s*:\s*|[.)]?\s+)(\S.*)")
_IGNORED_LINE = re.compile(r"# .*|sep=.|```\w*")
"""A comment, Excel's delimiter declaration, or a Markdown code fence."""
_WORDNET_LINE = re.compile(r"(n\d{8})[\s,]+(.+)")
_INDEX_HEADER = re.compile(r"(.*[\W_]|class|label|category|train)?(id|idx|index)", re.I)
_NAME_HEADERS = (
    re.compile(r"(.*[\W_]|class|label|category|display|sign)?names?", re.I),
    re.compile(r"(class(es)?|labels?|categor(y|ies))([ _]?list)?|description", re.I),
)
"""In descending priority."""
_SINGLE_HEADER = re.compile(
    r"((wnid|synset|id|index|idx)\W+)?"
    r"(class(es)?|labels?|(display|sign)?[ _]?names?|categor(y|ies))"
    r"([ _]?(names?|list|id|idx|index))?:?|index|idx",
    re.I,
)


class _Line(NamedTuple):
    number: int
    text: str
    cells: list[str]


class ClassList:
    """Looks up a class by full name, then by synonym, then by either after normalization."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names, self._is_tag = list(names), isinstance(names, TagClasses)
        self._lookup_tables: list[dict[str, list[int]]] = [defaultdict(list) for _ in range(4)]
        wordnet_ids = match_wordnet_ids(self.names) or []
        for index, name in enumerate(map(normalize_text, self.names)):
            exact_keys = ({name}, {*_split_synonyms(name), *wordnet_ids[index : index + 1]})
            normalized_keys = (set(map(normalize_class_name, keys)) for keys in exact_keys)
            for table, keys in zip(
                self._lookup_tables, (*exact_keys, *normalized_keys), strict=True
            ):
                for key in keys:
                    table[key].append(index)

    def find_indices(self, name: str) -> list[int]:
        """All indices that match `name` in the strictest lookup table that has a match."""
        exact, normalized = normalize_text(name), normalize_class_name(name)
        lookups = zip(self._lookup_tables, (exact, exact, normalized, normalized), strict=True)
        return next((table[key] for table, key in lookups if key in table), [])

    def get_index(self, name: str) -> int:
        """The only index that matches `name`. Raises `InputError` for none or several."""
        indices = self.find_indices(name)
        if len(indices) == 1:
            return indices[0]
        if indices:
            raise InputError(
                f"{name!r} is ambiguous: it matches classes {format_list(indices)}. "
                "Use the index, or give those classes different names in the class list."
            )
        table = self._lookup_tables[-1]
        similar_keys = difflib.get_close_matches(normalize_class_name(name), list(table), n=1)
        hint = (
            f"Did you mean {self.names[table[similar_keys[0]][0]]!r}?"
            if similar_keys
            else f"Use an index or one of {format_list(self.names, 5)}, or pass --classes."
        )
        if self._is_tag:
            hint = (
                f"Use {self.names[1]!r} or {self.names[0]!r}, or 1 or 0. Other names count as "
                f"{self.names[0]!r} only if some label is {self.names[1]!r}."
            )
        raise InputError(f"{name!r} is not in the class list. {hint}")


def _split_synonyms(name: str) -> set[str]:
    if wordnet := _WORDNET_LINE.fullmatch(name):
        return {wordnet[1], wordnet[2], *_split_synonyms(wordnet[2])}
    return {part.strip() for part in re.split("[,/]", name)} - {""}


def read_classes(source: str | os.PathLike[str] | Iterable[Any]) -> list[str]:
    """Class names in index order, from a file, a sequence, or a mapping of names and indices."""
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        location, text = f"classes='{path}'", read_text(path, "classes")
        # A first name such as "[background]" does not start a JSON list.
        if re.match(r"\s*(\{|\[\s*[\"'\d\[\]{])", text) or path.suffix.lower() == ".json":
            names = _extract_names(_parse_literal(text, location), location)
        else:
            names = _parse_lines(text, location, path.suffix.lower() in (".csv", ".tsv"))
    else:
        location = "classes"
        names = _extract_names(source, location)
    if len(names) < 2:
        raise InputError(
            f"{location} has fewer than two classes. List every class of the model, one per line."
        )
    return names


def _parse_literal(text: str, location: str) -> Any:
    try:
        if re.match(r"\s*(\{\s*[\d']|\[\s*')", text):
            return ast.literal_eval(text.strip())  # the `repr` of a list or dict
        return json.loads(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise InputError(
            f"{location} is not valid JSON: {error}. Correct it, or write one class name per line."
        ) from None


def _extract_names(value: Any, location: str) -> list[str]:
    if isinstance(value, Mapping):
        for key in ("id2label", "classes", "names", "labels"):
            if isinstance(value.get(key), Mapping | list):
                return _extract_names(value[key], location)
        if all(str(key).strip().isdecimal() for key in value) and not _maps_names_to_indices(value):
            return _sort_by_index(
                [(int(index), _parse_name(name, location)) for index, name in value.items()],
                location,
            )
        if all(str(index).isdecimal() for index in value.values()):
            pairs = [(int(index), _parse_name(name, location)) for name, index in value.items()]
            names = dict(pairs)
            if len(names) == len(pairs) <= max(names) < _MAX_PARTIAL_INDEX:
                return PartialClasses(names.get(i, str(i)) for i in range(max(names) + 1))
            return _sort_by_index(pairs, location)
    elif isinstance(value, Iterable) and not isinstance(value, str | set | frozenset):
        return [_parse_name(name, location) for name in value]
    raise InputError(f"{location} must be a list of names in index order, or map indices to names.")


def _maps_names_to_indices(mapping: Mapping[Any, Any]) -> bool:
    return all(isinstance(key, str) and isinstance(index, int) for key, index in mapping.items())


def _parse_name(value: Any, location: str) -> str:
    if isinstance(value, list | tuple) and all(isinstance(part, str) for part in value):
        value = " ".join(value)  # Keras pairs each name with its WordNet id
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if (isinstance(value, str) or hasattr(value, "__index__")) and normalize_text(str(value)):
        return normalize_text(str(value))
    raise InputError(f"{location}: {value!r:.60} is not a class name. Give each class a name.")


def _sort_by_index(indexed_names: list[tuple[int, str]], location: str) -> list[str]:
    names = dict(indexed_names)
    for index in range(len(indexed_names)):
        if index not in names:
            raise InputError(
                f"{location} has no class {index}. Index the classes from 0, as the model does, "
                "with no gaps or duplicates."
            )
    return [names[index] for index in range(len(indexed_names))]


def _parse_lines(text: str, location: str, is_table: bool) -> list[str]:
    lines = [(number, normalize_text(line)) for number, line in enumerate(text.split("\n"), 1)]
    lines = [(number, line) for number, line in lines if not _IGNORED_LINE.fullmatch(line)]
    # The empty delimiter splits lines such as "0 cat" and "0: cat".
    tables = {delimiter: _split_lines(lines, delimiter) for delimiter in (*_DELIMITERS, "")}
    delimiter = max(tables, key=lambda key: max(_count_indices(tables[key]).values(), default=0))
    if names := _parse_indexed_rows(tables[delimiter], delimiter, location):
        return names
    for delimiter in _DELIMITERS:
        _check_single_column(tables[delimiter], location, is_table)
    return _parse_unindexed_lines(lines, location)


def _split_lines(lines: list[tuple[int, str]], delimiter: str) -> list[_Line]:
    """Non-empty rows, without the trailing empty cells that spreadsheets add."""
    rows = []
    for number, text in lines:
        if delimiter and len(text) <= csv.field_size_limit():
            cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))
        else:
            cells = list(match.groups()) if (match := _INDEXED_LINE.fullmatch(text)) else [text]
        cells = [cell.strip() for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            rows.append(_Line(number, text, cells))
    return rows


def _has_index(row: _Line, column: int) -> bool:
    return len(row.cells) > max(column, 1) and _INDEX.fullmatch(row.cells[column]) is not None


def _count_indices(rows: list[_Line]) -> Counter[int]:
    """The number of integer cells in each column."""
    return Counter(i for row in rows for i in range(len(row.cells)) if _has_index(row, i))


def _parse_indexed_rows(rows: list[_Line], delimiter: str, location: str) -> list[str] | None:
    """The names of a table with an index column. None if `rows` are names in index order."""
    counts = _count_indices(rows)
    integer_columns = sorted(i for i, count in counts.items() if count == max(counts.values()))
    if not integer_columns:
        return None
    column = integer_columns[0]
    data_rows = [row for row in rows if _has_index(row, column)]
    min_index = min(float(row.cells[column]) for row in data_rows)
    # "1 euro" and "Boeing, 737" are names; an index 0 or punctuation after it marks an index.
    has_punctuation = delimiter or any(re.match(r"\d+\s*:", row.text) for row in data_rows)
    is_index_column = min_index <= 1 or column == 0 if has_punctuation else min_index == 0
    preamble = rows[: rows.index(data_rows[0])]
    body = rows[len(preamble) :]
    header = preamble[-1].cells if preamble else []
    has_column_names = len(header) > 1
    if not is_index_column or len(data_rows) < 2:
        return None
    if not has_column_names and len(data_rows) <= len(rows) / 2:
        return None
    # Several lines above the indexed ones may be titles only if column names follow them.
    invalid_rows = [row for row in body if not _has_index(row, column) and row.cells != header]
    if invalid_rows := invalid_rows or ([] if has_column_names else preamble[1:]):
        raise InputError(
            f"{location}, line {invalid_rows[0].number}: {invalid_rows[0].text!r:.60} is not an "
            f"index and a name, like line {data_rows[0].number}. Correct or delete it, or write "
            "the classes as a JSON list."
        )

    if len(header) > 2:
        column, name_column = _select_columns(preamble[-1], integer_columns, data_rows, location)
    else:
        name_column = 0 if column else 1
    indexed_names = []
    for row in data_rows:
        name = row.cells[name_column] if name_column < len(row.cells) else ""
        if len(header) <= 2 < len(row.cells):  # an unquoted name that contains the delimiter
            text = row.text.rstrip(delimiter + " ")
            name = text.rpartition(delimiter)[0] if column else text.partition(delimiter)[2]
        if not _has_index(row, column) or not name:
            raise InputError(f"{location}, line {row.number} has no index or no name. Add it.")
        indexed_names.append((int(float(row.cells[column])), _remove_quotes(name.strip())))
    return _sort_by_index(indexed_names, location)


def _select_columns(
    header: _Line, integer_columns: list[int], data_rows: list[_Line], location: str
) -> tuple[int, int]:
    """The index column and the name column of a table with more than two columns."""
    keys = dict(enumerate(header.cells))
    index_columns = [i for i in integer_columns if _INDEX_HEADER.fullmatch(keys.get(i, ""))]
    # An unnamed column is the row index that pandas writes.
    named_columns = [i for i in integer_columns if keys.get(i)]
    index_columns = index_columns or named_columns or integer_columns
    text_columns = [i for i in keys if i not in integer_columns]
    name_columns = next(
        filter(None, ([i for i in text_columns if p.fullmatch(keys[i])] for p in _NAME_HEADERS)),
        text_columns,
    )
    indices = {tuple(tuple(row.cells[i : i + 1]) for row in data_rows) for i in index_columns}
    if len(indices) > 1 or len(name_columns) != 1:
        raise InputError(
            f"{location}, line {header.number}: it is ambiguous which of "
            f"{format_list(header.cells)} contains the model's indices and which the names. "
            "Keep only those two columns."
        )
    return index_columns[0], name_columns[0]


def _check_single_column(rows: list[_Line], location: str, is_table: bool) -> None:
    """Without indices, the header of a table with several columns would become class 0."""
    if len(rows) < 2 or len(rows[0].cells) < 2 or _WORDNET_LINE.fullmatch(rows[0].text):
        return
    patterns = (_INDEX_HEADER, *_NAME_HEADERS)
    has_header = all(any(p.fullmatch(cell) for p in patterns) for cell in rows[0].cells)
    if has_header or (is_table and all(len(row.cells) == len(rows[0].cells) for row in rows)):
        raise InputError(
            f"{location}, line {rows[0].number}: {rows[0].text!r:.60} has several columns, but the "
            "rows are not pairs of an index and a name. Write rows such as 0,cat, or one name per "
            "line without a header, in quotes if it contains a delimiter."
        )


def _parse_unindexed_lines(lines: list[tuple[int, str]], location: str) -> list[str]:
    # Spreadsheets pad every line, blank ones included, with the delimiters of empty columns.
    if all(line[-1] in _DELIMITERS for _, line in lines if line):
        lines = [(number, line.rstrip(_DELIMITERS + " ")) for number, line in lines]
    lines = [(number, "" if line == '""' else line) for number, line in lines]  # CSV's empty row
    nonblank = [(number, line) for number, line in lines if line]
    # The line position is the index, so one ambiguous line would shift all later indices.
    if nonblank and _SINGLE_HEADER.fullmatch(nonblank[0][1].replace('"', "")):
        raise InputError(
            f"{location}, line {nonblank[0][0]}: {nonblank[0][1]!r} looks like a header. Delete it "
            "or, if it is a class, write the classes as a JSON list."
        )
    for number, line in lines:
        if nonblank and not line and nonblank[0][0] < number < nonblank[-1][0]:
            raise InputError(
                f"{location}, line {number} is blank, so the indices after it are ambiguous. "
                "Delete the line, or name that class."
            )
        if re.fullmatch('"[^"]+', line):
            raise InputError(f"{location}, line {number} has an unclosed quote. Close it.")
    return [_remove_quotes(line) for _, line in nonblank]


def _remove_quotes(name: str) -> str:
    """Spreadsheets quote a name that contains a comma."""
    quoted = re.fullmatch(r'"((?:[^"]|"")+)"', name)
    return quoted[1].replace('""', '"') if quoted else name
