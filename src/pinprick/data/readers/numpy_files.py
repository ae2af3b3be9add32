"""`.npy` and `.npz` files, read in row slices and never unpickled."""

import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from pinprick.data.limits import check_compression_ratio
from pinprick.data.readers.arrays import open_array, resolve_axes
from pinprick.data.readers.fields import select_fields
from pinprick.data.source import ImageSource, LabelColumn, ReadContext
from pinprick.errors import InputError
from pinprick.spool import SpoolFile

_CHUNK_BYTES = 2**20
_CORRUPT_FILE_ERRORS = (
    OSError,
    EOFError,
    ValueError,
    RuntimeError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


@dataclass(frozen=True)
class _NpyHeader:
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype[Any]
    offset: int

    def check_readable(self, name: str, file_size: int) -> None:
        if self.dtype.hasobject:
            raise InputError(
                f"{name} contains pickled Python objects, which are never loaded because they can "
                "execute code. Save numeric arrays, and names as np.array(names, dtype=str)."
            )
        if self.offset + math.prod(self.shape) * self.dtype.itemsize > file_size:
            raise InputError(f"{name} is truncated. Save or copy it again.")


@dataclass(frozen=True)
class _FileBackedArray:
    """An array in a file, which supports slices of consecutive rows."""

    spool: SpoolFile
    header: _NpyHeader

    @property
    def shape(self) -> tuple[int, ...]:
        return self.header.shape

    def __getitem__(self, rows: slice) -> NDArray[Any]:
        header = self.header
        if header.fortran_order:
            # Each image is strided over the whole file. The memory map lasts for this call only.
            mapped = np.memmap(self.spool.file, header.dtype, "r", header.offset, self.shape, "F")
            return np.array(mapped[rows])
        start, stop, _ = rows.indices(self.shape[0])
        row_bytes = math.prod(self.shape[1:]) * header.dtype.itemsize
        data = self.spool.read_bytes(header.offset + start * row_bytes, (stop - start) * row_bytes)
        return np.frombuffer(data, header.dtype).reshape(-1, *self.shape[1:])


def open_npy(path: Path, context: ReadContext) -> ImageSource:
    with _translate_errors(path):
        return open_array(_open_npy_array(path), str(path), context, on_disk=True)


def read_npy_labels(path: Path) -> LabelColumn:
    with _translate_errors(path):
        _open_npy_array(path)  # validates the header
        return LabelColumn.from_rows(np.load(path, allow_pickle=False), str(path))


def open_npz(path: Path, context: ReadContext) -> ImageSource:
    with _translate_errors(path), zipfile.ZipFile(path) as archive:
        members = {m.filename[:-4]: m for m in archive.infolist() if m.filename.endswith(".npy")}
        if not members:
            raise InputError(f"{path} contains no arrays. Save it with np.savez(path, images=...).")
        headers = {}
        for key, member in members.items():
            with archive.open(member) as file:
                headers[key] = _read_header(file)
        image_candidates = [key for key, header in headers.items() if len(header.shape) > 2]
        keys = select_fields(list(members), str(path), context, image_candidates)

        names = {key: f"{key!r} in {path}" for key in (keys.image, keys.label, keys.target)}
        for key in filter(None, names):
            headers[key].check_readable(names[key], members[key].file_size)
            check_compression_ratio(names[key], path.stat().st_size, members[key].file_size)
        name, header = names[keys.image], headers[keys.image]
        resolve_axes(header.shape, name, context)  # rejects an invalid shape before decompression

        def read_column(key: str | None) -> LabelColumn | None:
            if key is None:
                return None
            with archive.open(members[key]) as file:
                return LabelColumn.from_rows(npy.read_array(file, allow_pickle=False), names[key])

        spool = SpoolFile.create_temporary(members[keys.image].file_size)
        with archive.open(members[keys.image]) as file:
            while chunk := file.read(_CHUNK_BYTES):
                spool.append_bytes(chunk)
        source = open_array(_FileBackedArray(spool, header), name, context, on_disk=True)
        return replace(source, labels=read_column(keys.label), targets=read_column(keys.target))


def _open_npy_array(path: Path) -> _FileBackedArray:
    spool = SpoolFile(path.open("rb"))
    header = _read_header(spool.file)
    header.check_readable(str(path), path.stat().st_size)
    return _FileBackedArray(spool, header)


def _read_header(file: IO[bytes]) -> _NpyHeader:
    is_version_1 = npy.read_magic(file)[0] == 1
    read_fields = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
    return _NpyHeader(*read_fields(file), file.tell())


@contextmanager
def _translate_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except _CORRUPT_FILE_ERRORS as error:
        raise InputError(
            f"Could not read {path} as a NumPy file: {error}. Save or copy it again."
        ) from None
