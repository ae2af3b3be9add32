"""The two forms of an image, 8-bit levels and floats in [0, 1], always channels first."""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import PIL.Image
import xxhash
from numpy.typing import NDArray

type Image = NDArray[np.floating[Any]]
"""float32 in [0, 1]."""
type Uint8Image = NDArray[np.uint8]
type Pixels = NDArray[Any]
"""Either form; the dtype tells which."""

UINT8_STEP = 1 / 255

_MAX_LEVEL = np.float32(255)
_ZERO = np.float32(0)


def to_float(pixels: Pixels) -> Image:
    if pixels.dtype == np.uint8:
        return np.divide(pixels, _MAX_LEVEL, dtype=np.float32)
    return pixels.astype(np.float32, copy=False)


def to_uint8(pixels: Pixels) -> Uint8Image:
    """Clip and round to the nearest 8-bit image."""
    if pixels.dtype == np.uint8:
        return pixels
    scaled = pixels * _MAX_LEVEL
    scaled.clip(_ZERO, _MAX_LEVEL, out=scaled)
    return np.rint(scaled, out=scaled).astype(np.uint8)


def encode_png(pixels: Pixels) -> bytes:
    levels = to_uint8(pixels)
    rows = levels[0] if len(levels) == 1 else levels.transpose(1, 2, 0)
    file = io.BytesIO()
    # Perturbed images hardly compress, so a higher level would only cost time.
    PIL.Image.fromarray(rows).save(file, "png", compress_level=1)
    return file.getvalue()


def compute_digest(pixels: Pixels) -> bytes:
    """A 16-byte hash of the pixel values."""
    return xxhash.xxh3_128_digest(np.ascontiguousarray(pixels))


@dataclass(frozen=True)
class InputSize:
    """A model's input size (None means any), and how other sizes are resized to it."""

    channels: int | None = None
    height: int | None = None
    width: int | None = None
    crop_fraction: float = 1.0
    """The fraction of the resized image's side that the centre crop keeps."""
    keep_aspect: bool = True
    """Resize the shorter side and crop; otherwise resize both sides, then crop."""
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos"] = "bilinear"
    border: Sequence[int] | None = None
    """Resize the longer side instead, and fill the rest with this 8-bit color."""
    resize: Callable[[Pixels], Pixels] | None = field(default=None, compare=False)
    """The model's own resizing of one image. If `height` is None, it determines the size."""


@dataclass(frozen=True)
class Layout:
    """The user's axis order and dtype, in which adversarial examples are returned."""

    axes: Literal["nchw", "nhwc", "nhw"]
    dtype: str
    top: int
    """The value of white: 1 or 255."""
    on_disk: bool = False

    def restore_images(self, images: Pixels) -> NDArray[Any]:
        """Convert (N, C, H, W) pixels to this layout."""
        dtype = np.dtype(self.dtype)
        if images.dtype != np.uint8 and (dtype.kind != "f" or dtype.itemsize < 4):
            # A narrower type would round a float example away.
            dtype = np.dtype(np.float32)
        if images.dtype == np.uint8:
            values = images if self.top == 255 else images.astype(dtype) / dtype.type(255)
        else:
            values = images * self.top
        if self.axes == "nhw" and values.shape[1] == 1:
            values = values[:, 0]
        elif self.axes != "nchw":
            values = values.transpose(0, 2, 3, 1)
        return np.ascontiguousarray(values, dtype=dtype)
