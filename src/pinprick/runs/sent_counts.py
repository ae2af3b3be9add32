"""The file of query counts: one line for the coordinator, and one for each running local worker."""

from pathlib import Path

from pinprick.errors import InputError

_LINE_FORMAT = b"%19d\n"
_LINE_LENGTH = 20


class SentCountFile:
    """Lines have a fixed width and are overwritten in place, which works on a full disk."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = path.open("r+b", buffering=0)

    def write_count(self, line_index: int, count: int) -> None:
        self._file.seek(line_index * _LINE_LENGTH)
        self._file.write(_LINE_FORMAT % count)

    def append_line(self) -> int:
        """Returns the index of a new line with the count 0."""
        line_index = self._file.seek(0, 2) // _LINE_LENGTH
        self.write_count(line_index, 0)
        return line_index

    def replace_counts(self, total: int) -> None:
        """One write moves every count to the first line, so a kill counts no query twice."""
        other_line_count = self._file.seek(0, 2) // _LINE_LENGTH - 1
        self._file.seek(0)
        self._file.write(_LINE_FORMAT % total + (_LINE_FORMAT % 0) * other_line_count)
        self._file.truncate(_LINE_LENGTH)

    def close(self) -> None:
        self._file.close()


def read_counts(path: Path) -> list[int]:
    try:
        return list(map(int, path.read_bytes().split())) if path.exists() else []
    except ValueError:
        raise InputError(f"{path} is damaged: each line must hold one integer.") from None
