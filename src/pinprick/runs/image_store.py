"""A run's images. In a directory they are PNG, .npy for floats, or JPEG if sent as JPEG."""

import io
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import PIL.Image

from pinprick.errors import InputError
from pinprick.jpeg import encode_jpeg
from pinprick.pixels import Pixels, encode_png
from pinprick.runs.serialization import write_atomically
from pinprick.spool import SpoolFile
from pinprick.threat import Mask

_PNG_CHANNELS = (1, 3)
_MAX_IN_MEMORY_BYTES = 8 << 20


class EncodedImage(NamedTuple):
    """The content of an image's file."""

    suffix: str
    content: bytes


def encode_image(pixels: Pixels, as_jpeg: bool = False) -> EncodedImage:
    if as_jpeg:
        return EncodedImage(".jpg", encode_jpeg(pixels))
    if pixels.dtype == np.uint8 and len(pixels) in _PNG_CHANNELS:
        return EncodedImage(".png", encode_png(pixels))
    np.save(file := io.BytesIO(), pixels)
    return EncodedImage(".npy", file.getvalue())


class DirectoryImageStore:
    """Files are named by index alone, so user input never reaches a path."""

    def __init__(self, directory: Path, shape: tuple[int, int, int]) -> None:
        self._directory = directory
        self._shape = shape
        self.has_jpeg_examples = False

    def load_original(self, index: int) -> Pixels:
        return self._read_image("originals", index)

    def load_example(self, index: int) -> Pixels:
        return self._read_image("examples", index)

    def load_near_miss(self, index: int) -> Pixels:
        return self._read_image("near_misses", index)

    def load_mask(self, index: int) -> Mask:
        return self._read_image("masks", index, (1, *self._shape[1:]))[0] > 0

    def write_mask(self, index: int, mask: Mask) -> None:
        (self._directory / "masks").mkdir(exist_ok=True)
        self.write_image("masks", index, mask[None] * np.uint8(255))

    def create_directories(self, keep_originals: bool) -> None:
        """Without `keep_originals`, remove those of a run that stopped in its clean pass."""
        for kind in ("originals", "examples", "near_misses"):
            (self._directory / kind).mkdir(exist_ok=True)
        for path in [] if keep_originals else self._directory.glob("originals/[0-9]*"):
            path.unlink()

    def write_image(self, kind: str, index: int, image: Pixels | EncodedImage) -> None:
        if not isinstance(image, EncodedImage):
            image = encode_image(
                image, self.has_jpeg_examples and kind in ("examples", "near_misses")
            )
        suffix, content = image
        with write_atomically(self._get_path(kind, index, suffix)) as file:
            file.write(content)

    def remove_example(self, index: int) -> None:
        for suffix in (".png", ".jpg", ".npy"):
            self._get_path("examples", index, suffix).unlink(missing_ok=True)

    def _get_path(self, kind: str, index: int, suffix: str) -> Path:
        return self._directory / f"{kind}/{index:06d}{suffix}"

    def _read_image(self, kind: str, index: int, shape: tuple[int, ...] = ()) -> Pixels:
        path, shape = self._get_path(kind, index, ".npy"), shape or self._shape
        try:
            if path.exists():
                pixels = np.load(path, allow_pickle=False)
            else:
                is_jpeg = path.with_suffix(".jpg").exists()
                path = path.with_suffix(".jpg" if is_jpeg else ".png")
                with PIL.Image.open(path) as image:
                    pixels = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
                # Queries are encoded from pixels, so this makes each the very file that was saved.
                if is_jpeg and encode_jpeg(pixels) != path.read_bytes():
                    raise ValueError("it is not the JPEG file that was sent")
        except (OSError, ValueError, EOFError, PIL.Image.DecompressionBombError) as error:
            raise InputError(f"{path} is missing or damaged: {error}") from None
        if pixels.shape != shape or pixels.dtype not in (np.uint8, np.float32):
            raise InputError(
                f"{path} holds {pixels.dtype} pixels of shape {pixels.shape}, "
                f"but the run's {kind if kind == 'masks' else 'images'} have shape {shape}."
            )
        return np.ascontiguousarray(pixels)


class TemporaryImageStore:
    """For a run without a directory: originals come from the data, examples spill to a file."""

    def __init__(self, load_image: Callable[[int], Pixels]) -> None:
        self._load_image = load_image
        self._spool = SpoolFile(tempfile.SpooledTemporaryFile(_MAX_IN_MEMORY_BYTES))  # noqa: SIM115
        self._entries: dict[int, tuple[tuple[int, int], np.dtype, tuple[int, ...]]] = {}

    def load_original(self, index: int) -> Pixels:
        return self._load_image(index)

    def load_example(self, index: int) -> Pixels:
        extent, dtype, shape = self._entries[index]
        return np.frombuffer(self._spool.read_bytes(*extent), dtype).reshape(shape).copy()

    load_near_miss = load_example

    def add_example(self, index: int, pixels: Pixels) -> None:
        self._entries[index] = (
            self._spool.append_bytes(pixels.tobytes()),
            pixels.dtype,
            pixels.shape,
        )
