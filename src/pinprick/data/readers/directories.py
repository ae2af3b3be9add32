"""Image directories: one subdirectory per class, or flat and unlabeled."""

import os
import unicodedata
from collections.abc import Iterator, Mapping
from pathlib import Path

from pinprick.data.decoding import decode_image, has_image_suffix, read_channel_count
from pinprick.data.source import ImageSource, LabelColumn, ReadContext
from pinprick.data.text import format_list
from pinprick.errors import InputError

SPLIT_NAMES = frozenset({"train", "training", "val", "valid", "validation", "test", "testing"})

_IGNORED_NAMES = frozenset(
    {"thumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir", "$recycle.bin", "icon\r"}
)


def scan_directory(directory: Path) -> list[os.DirEntry[str]]:
    """The entries of `directory`, except hidden files and operating system metadata."""
    try:
        with os.scandir(directory) as entries:
            return [e for e in entries if e.name[0] != "." and e.name.lower() not in _IGNORED_NAMES]
    except OSError as error:
        raise InputError(f"Could not list {directory}: {error.strerror}. Check the path.") from None


def to_file_id(name: str) -> str:
    """A platform-independent id. macOS stores file names in Unicode form NFD."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))


def list_files(directory: Path) -> dict[str, str]:
    """Map the id of every file under `directory` to its path, in locale-independent order."""
    files: dict[str, str] = {}
    for file_id, path in sorted(_iterate_files(directory, "", frozenset())):
        if files.setdefault(file_id, path) != path:
            raise InputError(f"Two files in {directory} are both named {file_id!r}. Rename one.")
    return files


def _iterate_files(
    directory: Path, prefix: str, ancestors: frozenset[Path]
) -> Iterator[tuple[str, str]]:
    real_path = directory.resolve()
    if real_path in ancestors:  # a symbolic link cycle
        return
    for entry in scan_directory(directory):
        file_id = prefix + to_file_id(entry.name)
        if entry.is_dir():
            yield from _iterate_files(Path(entry.path), f"{file_id}/", ancestors | {real_path})
        else:
            yield file_id, entry.path


def filter_images(
    files: Mapping[str, str], directory: Path, context: ReadContext
) -> dict[str, str]:
    images = {file_id: path for file_id, path in files.items() if has_image_suffix(file_id)}
    other_ids = [file_id for file_id in files if file_id not in images]
    if not images:
        detail = f", only {format_list(other_ids, 3)}" if other_ids else ""
        raise InputError(
            f"{directory} contains no images{detail}. Pass a directory with PNG or JPEG files."
        )
    if other_ids:
        context.add_notice(f"Skipped non-image files in {directory}: {format_list(other_ids)}.")
    return images


def open_files(
    files: Mapping[str, str],
    context: ReadContext,
    labels: LabelColumn | None = None,
    targets: LabelColumn | None = None,
) -> ImageSource:
    # Paths are made absolute because the user's model may change the working directory.
    working_directory, paths = Path.cwd(), list(files.values())
    return ImageSource(
        ids=list(files),
        read_image=lambda row: decode_image(working_directory / paths[row], paths[row], context),
        read_channel_count=lambda row: read_channel_count(
            working_directory / paths[row], paths[row], context
        ),
        labels=labels,
        targets=targets,
    )


def open_directory(directory: Path, files: Mapping[str, str], context: ReadContext) -> ImageSource:
    images = filter_images(files, directory, context)
    if not context.needs_labels:
        context.add_notice(
            f"Labels were paired with the files in lexicographic order: {format_list(images, 3)}."
        )
        return open_files(images, context)
    top_level_ids = [file_id for file_id in images if "/" not in file_id]
    if len(top_level_ids) == len(images):
        return open_files(images, context)
    if top_level_ids:
        raise InputError(
            f"{directory} has images in subdirectories and also at the top level: "
            f"{format_list(top_level_ids, 3)}. Move each into the subdirectory of its class, or "
            "label them all with --labels FILE.csv."
        )

    labels = [file_id.partition("/")[0] for file_id in images]
    if {label.lower() for label in labels} <= SPLIT_NAMES:
        raise InputError(
            f"The subdirectories of {directory} are splits, not classes: "
            f"{format_list(sorted(set(labels)))}. Pass one, such as {directory / labels[0]}."
        )
    tables = [name for name in files if "/" not in name and name.lower().endswith((".csv", ".tsv"))]
    if tables and len(set(labels)) == 1:
        raise InputError(
            f"{directory} has one subdirectory and a table, so the source of the labels is "
            f"ambiguous. Pass {directory / tables[0]} as the data or, if {labels[0]!r} is a class, "
            "move the table elsewhere."
        )
    # An empty class would be missing from the sorted names and shift all later indices.
    class_names = {to_file_id(entry.name) for entry in scan_directory(directory) if entry.is_dir()}
    if empty_classes := sorted(class_names - set(labels)):
        raise InputError(
            f"In {directory}, these class directories contain no images: "
            f"{format_list(empty_classes)}. Add images or remove the directories."
        )
    return open_files(
        images, context, LabelColumn(labels, lambda row: str(directory / labels[row]))
    )
