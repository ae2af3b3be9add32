"""Converting values to JSON, and writing files atomically."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from os import PathLike, fspath
from pathlib import Path
from typing import Any, BinaryIO


def to_json_value(value: Any) -> Any:
    """A non-finite float becomes None, and any other object the name of its type."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, Mapping):
        return {str(key): to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_value(item) for item in value]
    return str(fspath(value)) if isinstance(value, PathLike) else type(value).__name__


def encode_json(value: Any, indent: int | None = None) -> bytes:
    # The lone surrogates of an undecodable file name are written as JSON's own escapes.
    text = json.dumps(value, ensure_ascii=False, indent=indent, separators=(",", ":"))
    return text.encode(errors="backslashreplace")


@contextmanager
def write_atomically(path: Path) -> Iterator[BinaryIO]:
    temporary_path = Path(f"{path}.part")
    try:
        with temporary_path.open("wb") as file:
            yield file
        temporary_path.replace(path)
    except OSError:
        temporary_path.unlink(missing_ok=True)
        raise
