"""Thread-safe file-backed byte storage, so that memory use is independent of the image count."""

import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from pinprick.errors import InputError


class TemporaryFileError(InputError, OSError):
    """The temporary directory is full or not writable."""


class SpoolFile:
    """Owns an open file. Uses reads instead of `mmap`, since mapped pages count as resident."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self._lock = threading.Lock()
        weakref.finalize(self, file.close)

    @classmethod
    def create_temporary(cls, required_bytes: int = 0) -> "SpoolFile":
        with _translate_write_errors():
            free_bytes = shutil.disk_usage(tempfile.gettempdir()).free
            if required_bytes > free_bytes:
                raise OSError(f"{required_bytes:,} bytes are required, and {free_bytes:,} are free")
            # Unbuffered, so that a write fails in `append` and not in a later `read`.
            return cls(tempfile.TemporaryFile(prefix="pinprick-", buffering=0))

    def append_bytes(self, data: bytes) -> tuple[int, int]:
        """Write `data` at the end of a temporary file, and return its offset and length."""
        with self._lock, _translate_write_errors():
            offset, written_bytes = self.file.seek(0, 2), 0
            while written_bytes < len(data):  # an unbuffered write may be partial
                written_bytes += self.file.write(data[written_bytes:])
            return offset, written_bytes

    def read_bytes(self, offset: int, length: int) -> bytes:
        with self._lock:
            self.file.seek(offset)
            return self.file.read(length)


@contextmanager
def _translate_write_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        # `tempdir` is None if `gettempdir` failed; its error then lists the candidates.
        directory = f" {tempfile.tempdir}" if tempfile.tempdir else ""
        raise TemporaryFileError(
            f"Could not write to the temporary directory{directory}: {error.strerror or error}. "
            "Set TMPDIR to a writable directory with more free space."
        ) from None
