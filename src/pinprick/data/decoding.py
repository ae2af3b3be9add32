"""Decoding image files and Pillow images to grayscale or RGB, with EXIF orientation applied."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from pinprick.data.limits import MAX_PIXELS, check_pixel_count
from pinprick.data.source import ReadContext
from pinprick.errors import InputError
from pinprick.pixels import Pixels

_FORMATS = {
    "JPEG": (".jpg", ".jpeg", ".jpe", ".jfif"),
    "PNG": (".png",),
    "BMP": (".bmp",),
    "GIF": (".gif",),
    "PPM": (".ppm", ".pgm", ".pbm", ".pnm"),
    "TIFF": (".tif", ".tiff"),
    "WEBP": (".webp",),
    "AVIF": (".avif",),
}
"""Raster formats only: Pillow decodes some others, such as EPS, in an external program."""
_SUFFIXES = tuple(suffix for suffixes in _FORMATS.values() for suffix in suffixes)
TRANSPARENCY_NOTICE = "Transparent pixels were composited over white."
_BYTE_SWAPS = {"16B": "16L", "16L": "16B", "16N": "16B" if sys.byteorder == "little" else "16L"}


def has_image_suffix(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def decode_image(file: Path | IO[bytes] | Image.Image, name: str, context: ReadContext) -> Pixels:
    """(C, H, W) with one or three channels: uint8, unscaled uint16, or float32 in [0, 1]."""
    try:
        if isinstance(file, Image.Image):
            return _extract_pixels(file, name, context)
        with Image.open(file, formats=list(_FORMATS)) as image:
            if _is_16_bit_color(image):
                return _decode_16_bit_color(image, file, name, context)
            return _extract_pixels(image, name, context)
    except InputError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise InputError(
            f"{name} is over the limit of {MAX_PIXELS:,} pixels per image. "
            "Downscale or crop it first."
        ) from None
    except UnidentifiedImageError:
        raise InputError(
            f"{name} is empty, corrupt, or not in a supported format ({', '.join(_FORMATS)}). "
            "Replace or remove it."
        ) from None
    except Exception as error:  # Pillow's decoders raise many exception types for a corrupt file
        raise InputError(f"Could not read {name}: {error}. Replace or remove it.") from None


def read_channel_count(path: Path, name: str, context: ReadContext) -> int:
    """Reads only the header of a grayscale file."""
    # `decode_image` reports unreadable files.
    with suppress(Exception), Image.open(path, formats=list(_FORMATS)) as image:
        if image.mode.startswith(("1", "L", "I", "F")) and image.mode != "LAB":
            return 1
    return len(decode_image(path, name, context))


def _apply_orientation(image: Image.Image, name: str, context: ReadContext) -> Image.Image:
    check_pixel_count(name, image.height, image.width)
    # Phones store a thumbnail as a second MPO frame, which needs no notice.
    if getattr(image, "is_animated", False) and image.format != "MPO":
        context.add_notice("Only the first frame of each multi-frame image was used.")
    if image.getexif().get(ExifTags.Base.Orientation, 1) == 1:
        return image
    context.add_notice("The EXIF orientation of images was applied.")
    return ImageOps.exif_transpose(image)


def _extract_pixels(image: Image.Image, name: str, context: ReadContext) -> Pixels:
    image = _apply_orientation(image, name, context)
    if image.mode.startswith(("I", "F")):
        return _extract_high_bit_depth(image, name)[None]

    if image.mode in ("1", "P", "PA"):
        kind = "1-bit" if image.mode == "1" else "Palette"
        context.add_notice(
            f"{kind} images were attacked as 8-bit images, so an example may use pixel values "
            "that the original format cannot store."
        )
    mode = "L" if image.mode in ("1", "L", "LA", "La") else "RGB"
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if image.getchannel("A").getextrema()[0] != 255:
            context.add_notice(TRANSPARENCY_NOTICE)
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    pixels = np.asarray(image if image.mode == mode else image.convert(mode))
    return np.atleast_3d(pixels).transpose(2, 0, 1)


def _extract_high_bit_depth(image: Image.Image, name: str) -> Pixels:
    """Pillow's `convert` would clip these values to 255."""
    white_level = 1 if image.mode == "F" else 65535
    values = np.asarray(image)
    if not 0 <= values.min() <= values.max() <= white_level:
        raise InputError(
            f"{name} has values from {values.min():g} to {values.max():g}, outside 0 to "
            f"{white_level}. Save it as an 8-bit or 16-bit image."
        )
    return values.astype(np.float32 if image.mode == "F" else np.uint16)


def _get_raw_mode(tile: Any) -> str:
    return tile.args if isinstance(tile.args, str) else tile.args[0]


def _is_16_bit_color(image: ImageFile.ImageFile) -> bool:
    return (
        image.format in ("PNG", "TIFF")
        and len(image.getbands()) > 1
        and ";16" in _get_raw_mode(image.tile[0])
    )


def _decode_16_bit_color(
    image: ImageFile.ImageFile, file: Path | IO[bytes], name: str, context: ReadContext
) -> Pixels:
    """Pillow keeps only the high bytes, so a second, byte-swapped pass decodes the low bytes."""
    raw_mode = _get_raw_mode(image.tile[0])
    is_planar = getattr(image, "tag_v2", {}).get(ExifTags.Base.PlanarConfiguration) == 2
    if is_planar or not raw_mode.startswith(("RGB;", "RGBA;", "RGBX;", "LA;")):
        raise InputError(
            f"{name} is a 16-bit planar, CMYK or premultiplied TIFF, which cannot be decoded "
            "without loss. Save it as a grayscale or RGB PNG."
        )
    bands, _, byte_order = raw_mode.partition(";")
    # Pillow has no LA;16L. Read as RGBA, the low bytes are channels 1 and 3.
    swapped_mode = "RGBA" if bands == "LA" else f"{bands};{_BYTE_SWAPS[byte_order]}"
    high_bytes = np.asarray(_apply_orientation(image, name, context), np.uint16)
    with Image.open(file, formats=list(_FORMATS)) as swapped:
        swapped.tile = [
            tile._replace(
                args=(swapped_mode, *tile.args[1:])
                if isinstance(tile.args, tuple)
                else swapped_mode
            )
            for tile in swapped.tile
        ]
        low_bytes = np.asarray(_apply_orientation(swapped, name, context))
    if bands == "LA":
        high_bytes, low_bytes = high_bytes[..., ::3], low_bytes[..., 1::2]
    values = (high_bytes << 8 | low_bytes).transpose(2, 0, 1)
    if len(values) == 3:
        return values
    white_level = 2 ** (context.options.bit_depth or 16) - 1
    alpha = np.minimum(values[-1] / white_level, 1)
    if alpha.min() < 1:
        context.add_notice(TRANSPARENCY_NOTICE)
    return np.rint(values[:-1] * alpha + white_level * (1 - alpha)).astype(np.uint16)
