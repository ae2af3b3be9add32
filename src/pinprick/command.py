"""The command line that repeats a call of `evaluate`."""

import csv
import io
from collections.abc import Iterator, Mapping
from os import PathLike, fspath
from typing import Any

from pinprick.models.remote import redact_url

_REPEATABLE = {"surrogates": "surrogate", "options": "option", "known_examples": "known_examples"}
_NEVER_SAVED = ("headers", "ray", "out")


class _NotRepresentable(Exception):
    """A value, such as an array, that has no command-line form."""


def build_command(model: Any, images: Any, keywords: Mapping[str, Any]) -> list[str] | None:
    try:
        arguments = ["pinprick", "run", _format_value(model), _format_value(images)]
        for name, value in keywords.items():
            if value is not None and name not in _NEVER_SAVED:
                arguments += _format_option(name, value)
    except _NotRepresentable:
        return None
    return arguments


def _format_option(name: str, value: Any) -> Iterator[str]:
    flag = "--" + _REPEATABLE.get(name, name).replace("_", "-")
    if isinstance(value, bool):
        if value or name in ("binary", "channels_last"):
            yield flag if value else flag.replace("--", "--no-")
    elif name == "options":
        for key, setting in value.items():
            yield from (flag, f"{key}={_format_value(setting)}")
    elif name == "abstain_labels" and isinstance(value, list | tuple):
        row = io.StringIO()
        csv.writer(row, lineterminator="").writerow(map(_format_value, value))
        yield from (flag, row.getvalue())
    elif name in _REPEATABLE:
        for item in value:
            yield from (flag, _format_value(item))
    elif isinstance(value, list | tuple) and name not in (
        "labels",
        "targets",
        "classes",
        "donors",
        "mask",
    ):
        yield from (flag, ",".join(map(_format_value, value)))
    else:
        yield from (flag, _format_value(value))


def _format_value(value: Any) -> str:
    if isinstance(value, str | PathLike):
        text = str(fspath(value))
        return redact_url(text) if "://" in text else text
    if isinstance(value, int | float):
        return str(value)
    raise _NotRepresentable
