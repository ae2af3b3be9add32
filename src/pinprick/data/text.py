"""Reading text files, normalizing text for comparison, and formatting values for messages."""

import io
import json
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from pinprick.data.limits import MAX_TEXT_LENGTH
from pinprick.errors import InputError

_INVALID_CHARACTER = re.compile("[\0\ufffd]")
"""NUL, or the replacement for an undecodable byte."""


def read_text(path: Path, parameter: str) -> str:
    """Read a Unicode file with universal newlines. `parameter` names it in error messages."""
    name = f"{parameter}='{path}'"
    try:
        with path.open("rb") as file:
            # Excel's "Unicode text" and PowerShell's redirection write UTF-16.
            encoding = json.detect_encoding(file.peek(4))
            text = io.TextIOWrapper(file, encoding, "replace").read(MAX_TEXT_LENGTH + 1)
    except OSError as error:
        raise InputError(f"Could not read {name}: {error.strerror}. Check the path.") from None
    if len(text) > MAX_TEXT_LENGTH:
        raise InputError(
            f"{name} is over the limit of {MAX_TEXT_LENGTH:,} characters. Pass a subset."
        )
    if invalid := _INVALID_CHARACTER.search(text):
        line_number = text.count("\n", 0, invalid.start()) + 1
        raise InputError(
            f"{name}: line {line_number} is not valid UTF-8. Save it as UTF-8 "
            '(in a spreadsheet, as "CSV UTF-8").'
        )
    # Concatenated files contain one byte order mark per part.
    return text.replace("\ufeff", "")


def normalize_text(text: str) -> str:
    """Remove invisible differences: surrounding whitespace and Unicode composition."""
    return unicodedata.normalize("NFC", text.replace("\u200b", "").replace("\u00a0", " ")).strip()


def normalize_class_name(name: str) -> str:
    """Remove differences in case, word separators and a trailing period."""
    casefolded = unicodedata.normalize("NFKC", normalize_text(name)).casefold()
    # A directory name cannot contain the slash of "T-shirt/top".
    words = " ".join(re.sub("[_/]", " ", casefolded).replace("\u2019", "'").split())
    return words.removesuffix(".") or casefolded


def format_list(items: Iterable[object], max_count: int = 8) -> str:
    """The `repr` of the first `max_count` items, and the count of the remaining ones."""
    quoted = [repr(item) for item in items]
    suffix = f" and {len(quoted) - max_count:,} more" if len(quoted) > max_count else ""
    return ", ".join(quoted[:max_count]) + suffix
