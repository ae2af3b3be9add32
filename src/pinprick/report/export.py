"""File exports: the per-image CSV table and the directory of adversarial examples."""

import csv
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

from pinprick.errors import InputError
from pinprick.labels import Label
from pinprick.report.formatting import escape_control_characters
from pinprick.runs.image_store import DirectoryImageStore
from pinprick.runs.run import Run
from pinprick.runs.schema import Record
from pinprick.stats.outcomes import find_note

_MAX_CLASS_NAME_LENGTH = 48


@contextmanager
def guard_output_path(path: str | PathLike[str]) -> Iterator[Path]:
    """Create the parent directories of `path`, and convert any `OSError` to `InputError`."""
    output_path = Path(path).expanduser()
    try:
        output_path.parent.mkdir(parents=True, exist_ok=True)
        yield output_path
    except OSError as error:
        raise InputError(
            f"Could not write {output_path}: {error.strerror or error}. Choose another path."
        ) from error


def write_text(text: str, path: str | PathLike[str]) -> Path:
    with guard_output_path(path) as output_path:
        output_path.write_text(text, encoding="utf-8")
    return output_path


def build_image_rows(run: Run) -> list[dict[str, Any]]:
    has_inherited = any(find_note(record, "inherited") for record in run.records)
    return [_build_image_row(run, record, has_inherited) for record in run.records]


def _build_image_row(run: Run, record: Record, has_inherited: bool) -> dict[str, Any]:
    closest = record.closest
    labels: dict[str, Label | None] = {"label": record.label, "prediction": record.prediction}
    if run.header.threat.targeted:
        labels["target"] = record.target
    labels["adversarial_label"] = closest.label if closest else None
    row = {
        "index": record.index,
        "id": record.id,
        "status": record.status,
        "success": record.status == "fooled",
        "queries": record.queries,
        "distance": closest and closest.distance,
        "attack": closest and closest.attack,
        **labels,
    }
    if run.header.classes is not None:
        for column, label in labels.items():
            row[f"{column}_name"] = None if label is None else run.get_class_name(label)
    if has_inherited:
        row["inherited"] = bool(find_note(record, "inherited"))
    if run.header.threat.access == "gradients":
        for field in ("forward_passes", "backward_passes"):
            row[field] = sum(getattr(attempt, field) for attempt in record.attempts)
        row["gradient_masking"] = find_note(record, "gradient_masking")
    if len(run.header.attacks) > 1:
        attempts = {attempt.attack: attempt for attempt in record.attempts}
        for attack in run.header.attacks:
            for field in ("status", "queries", "distance"):
                row[f"{attack.name}_{field}"] = getattr(attempts.get(attack.name), field, None)
    return row | {"message": record.message}


def write_csv(rows: Iterable[Mapping[str, Any]], path: str | PathLike[str]) -> Path:
    # Excel needs the byte order mark to read UTF-8, and quoting to not split at semicolons.
    with (
        guard_output_path(path) as output_path,
        output_path.open("w", encoding="utf-8-sig", newline="") as file,
    ):
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        for row_index, row in enumerate(rows):
            if row_index == 0:
                writer.writerow(map(_escape_csv_cell, row))
            writer.writerow(map(_escape_csv_cell, row.values()))
    return output_path


def _escape_csv_cell(value: Any) -> Any:
    """A leading apostrophe prevents a spreadsheet from evaluating a string as a formula."""
    if not isinstance(value, str):
        return value
    text = escape_control_characters(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def export_examples(run: Run, output_directory: str | PathLike[str]) -> dict[str, Label]:
    """Write the adversarial examples into one subdirectory per true class, as `ImageFolder` reads.

    Returns the label for each subdirectory name.
    """
    labels_by_index = {
        record.index: record.label
        for record in run.records
        if record.status == "fooled" and record.label is not None
    }
    directory_names = _build_directory_names(run, set(labels_by_index.values()))
    with guard_output_path(output_directory) as root:
        root.mkdir(exist_ok=True)
        if any(root.iterdir()):
            raise InputError(
                f"The output directory {root} is not empty. Export the examples to a new one."
            )
        for name in directory_names.values():
            (root / name).mkdir()
        image_store = DirectoryImageStore(root, run.header.shape)
        for index, label in labels_by_index.items():
            image_store.write_image(directory_names[label], index, run.images.load_example(index))
    return {name: label for label, name in directory_names.items()}


def _build_directory_names(run: Run, labels: set[Label]) -> dict[Label, str]:
    """A zero-padded index prefix makes the names unique and sorts them in the model's order."""
    indices: dict[Label, int] = {label: label for label in labels if isinstance(label, int)}
    string_labels = sorted(label for label in labels if isinstance(label, str))
    next_index = max(indices.values(), default=-1) + 1
    indices |= {label: index for index, label in enumerate(string_labels, next_index)}
    digit_count = len(str(max([len(run.header.classes or ()) - 1, *indices.values()])))
    directory_names = {}
    for label in sorted(indices, key=indices.__getitem__):
        index, class_name = indices[label], run.get_class_name(label)
        suffix = "" if class_name == str(index) else class_name[:_MAX_CLASS_NAME_LENGTH]
        slug = re.sub(r"[\W_]+", "_", suffix).lstrip("_")
        directory_names[label] = f"{index:0{digit_count}}_{slug}".rstrip("_")
    return directory_names
