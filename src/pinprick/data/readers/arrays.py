"""Arrays and tensors: inferring their axis order and their value range."""

import math
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from pinprick.data.limits import check_image_count, check_pixel_count
from pinprick.data.source import ImageSource, ReadContext, create_row_ids
from pinprick.errors import InputError
from pinprick.pixels import Layout, Pixels

type Axes = Literal["nchw", "nhwc", "nhw"]

_RANGE_TOLERANCE = 1e-5
"""Values that exceed their range by at most this fraction of it are clipped."""
_UNIT_SCALE_THRESHOLD = 32
"""Floats with a maximum between 1 and this are more likely misscaled than dark 0-255 images."""
_NORMALIZED_MINIMUM = -0.1
"""As a fraction of white. Resizing overshoots by less."""
_CHUNK_VALUE_COUNT = 2**20


def is_tensor(value: Any) -> bool:
    # If `value` is a tensor, PyTorch is already imported.
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def to_numpy(value: Any) -> NDArray[Any]:
    """Shares memory with `value` where possible."""
    if not is_tensor(value):
        return np.asarray(value)
    return (value.float() if "bfloat" in str(value.dtype) else value).numpy(force=True)


def open_array(
    array: Any, name: str, context: ReadContext, *, on_disk: bool = False
) -> ImageSource:
    """`array` needs only `shape` and row slicing; it is never converted as a whole."""
    shape = tuple(array.shape)
    axes = resolve_axes(shape, name, context)
    dtype = to_numpy(array[:1]).dtype
    step = max(1, _CHUNK_VALUE_COUNT // math.prod(shape[1:]))

    def iterate_chunks() -> Iterator[NDArray[Any]]:
        return (to_numpy(array[start : start + step]) for start in range(0, shape[0], step))

    restore, name = create_denormalizer(iterate_chunks(), axes, name, context)
    chunks = map(restore, iterate_chunks())
    white_level = 255 if dtype == np.uint8 else infer_white_level(chunks, name, context)
    return ImageSource(
        ids=create_row_ids(shape[0]),
        read_image=lambda row: to_pixels(
            restore(to_numpy(array[row : row + 1]))[0], axes, white_level, context
        ),
        layout=Layout(axes, dtype.name, white_level, on_disk),
        has_uniform_shape=True,
    )


def resolve_axes(shape: tuple[int, ...], name: str, context: ReadContext) -> Axes:
    if len(shape) not in (3, 4) or 0 in shape[1:]:
        raise InputError(
            f"{name} has shape {shape}. Reshape it to (N, C, H, W), (N, H, W, C) or (N, H, W)."
        )
    check_image_count(name, shape[0])
    axes = context.options.layout or _infer_axes(shape, name, context)
    if len(axes) != len(shape):
        raise InputError(f"layout={axes!r} does not match {name}, of shape {shape}. Correct it.")
    check_pixel_count(f"Each image of {name}", shape[axes.index("h")], shape[axes.index("w")])
    return axes


def _infer_axes(shape: tuple[int, ...], name: str, context: ReadContext) -> Axes:
    if len(shape) == 3:
        if shape[2] == 3 and shape[1] > 3:
            raise InputError(
                f"{name} has shape {shape}, which looks like one RGB image. Add a batch axis "
                "(image[None]) or, if these are grayscale images, pass --layout nhw."
            )
        if shape[0] == 3:
            context.add_notice(f"Shape {shape} was read as three grayscale images, not one RGB.")
        return "nhw"
    for channel_counts in ((1, 3), (2, 4)):
        channels_first, channels_last = shape[1] in channel_counts, shape[3] in channel_counts
        if channels_first != channels_last:
            return "nchw" if channels_first else "nhwc"
        if channels_first:
            break
    raise InputError(
        f"{name} has shape {shape}, so the channel axis is ambiguous. "
        'Pass --layout nchw or --layout nhwc (layout="nchw" in Python).'
    )


def create_denormalizer(
    chunks: Iterable[NDArray[Any]], axes: Axes, name: str, context: ReadContext
) -> tuple[Callable[[NDArray[Any]], NDArray[Any]], str]:
    """The inverse of `context.normalization` if `chunks` are normalized, else the identity.

    Also returns the name of the converted values, for error messages.
    """
    if context.normalization is None or not any(
        chunk.dtype.kind == "f" and chunk.min() < _NORMALIZED_MINIMUM for chunk in chunks
    ):
        return np.asarray, name
    mean, std = (
        np.array(values, np.float32).reshape((-1, 1, 1) if axes == "nchw" else -1)
        for values in context.normalization
    )
    context.add_notice(
        "The images were already normalized, so mean and std were undone; eps and the examples "
        "refer to the unnormalized pixels."
    )

    def denormalize(values: NDArray[Any]) -> NDArray[Any]:
        channel_count = 1 if axes == "nhw" else values.shape[axes.index("c") - 4]
        if max(mean.size, std.size) not in (1, channel_count):
            raise InputError(
                f"mean and std do not fit {name}, which is normalized and has {channel_count} "
                "channels. Pass the values that it was normalized with."
            )
        return values * std + mean

    return denormalize, f"{name}, with mean and std undone,"


def infer_white_level(chunks: Iterable[NDArray[Any]], name: str, context: ReadContext) -> int:
    """The value of white, inferred once for all images: one dark image fits any scale."""
    minimum, maximum, is_float = math.inf, -math.inf, False
    for chunk in chunks:
        chunk_minimum, chunk_maximum = compute_value_range(chunk, name)
        minimum, maximum = min(minimum, chunk_minimum), max(maximum, chunk_maximum)
        is_float = is_float or chunk.dtype.kind == "f"
    if context.options.bit_depth and not is_float:
        white_level = 2**context.options.bit_depth - 1
    else:
        white_level = 1 if is_float and maximum <= _UNIT_SCALE_THRESHOLD else 255
    check_value_range(minimum, maximum, white_level, name)
    if is_float and white_level == 255:
        context.add_notice(
            f"The maximum float pixel value is {maximum:g}, so the range 0 to 255 was assumed."
        )
    return white_level


def compute_value_range(values: NDArray[Any], name: str) -> tuple[float, float]:
    if values.dtype.kind not in "uif":
        raise InputError(
            f"{name} has dtype {values.dtype.name}. Pixels must be uint8, or floats from 0 to 1."
        )
    minimum, maximum = float(values.min()), float(values.max())
    if not math.isfinite(minimum + maximum):
        raise InputError(f"{name} contains NaN or infinite pixels. Correct or remove those images.")
    return minimum, maximum


def check_value_range(minimum: float, maximum: float, white_level: int, name: str) -> None:
    if (
        -_RANGE_TOLERANCE * white_level
        <= minimum
        <= maximum
        <= (1 + _RANGE_TOLERANCE) * white_level
    ):
        return
    if white_level > 255:
        raise InputError(
            f"bit_depth={white_level.bit_length()} allows values from 0 to {white_level}, but "
            f"{name} has values from {minimum:.6g} to {maximum:.6g}. Correct bit_depth or the data."
        )
    if minimum < _NORMALIZED_MINIMUM * white_level:
        hint = (
            "They look normalised. Pass the --mean and --std that they were normalised with (mean= "
            "and std= in Python) or, if the model normalises its input, the unnormalised images."
        )
    elif maximum >= 256:
        hint = (
            "For integer pixels with more than 8 bits, pass --bit-depth, such as 12 or 16 "
            "(bit_depth= in Python). Otherwise scale them to 0 to 1."
        )
    else:
        hint = (
            "Scale them to 0 to 1, or clip them if resizing overshot. "
            "Normalise inside the model, or with --mean and --std."
        )
    raise InputError(
        f"Pixels in {name} range from {minimum:.6g} to {maximum:.6g}, not 0 to 1 or 0 to 255. "
        f"{hint}"
    )


def to_pixels(image: NDArray[Any], axes: Axes, white_level: int, context: ReadContext) -> Pixels:
    """Convert one image whose value range has been checked."""
    if axes != "nchw":
        image = np.atleast_3d(image).transpose(2, 0, 1)
    if image.dtype.kind != "f":
        is_high_bit_depth = context.options.bit_depth and image.itemsize > 1
        return image.astype(np.uint16 if is_high_bit_depth else np.uint8, copy=False)
    return np.divide(image, white_level, dtype=np.float32).clip(0, 1)
