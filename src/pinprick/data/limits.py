"""Input size limits. Each is checked from a header, before the allocation that it bounds."""

from pinprick.errors import InputError

MAX_PIXELS = 64_000_000
MAX_IMAGES = 5_000_000
MAX_TEXT_LENGTH = 256 * 2**20
MAX_COMPRESSION_RATIO = 100
RATIO_EXEMPT_BYTES = 2**30
"""Uniform images compress very well, so the ratio is limited only above this uncompressed size."""


def check_pixel_count(name: str, height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise InputError(
            f"{name} is {height}x{width} pixels, over the limit of {MAX_PIXELS:,} per image. "
            "Downscale or crop it first."
        )


def check_image_count(name: str, image_count: int) -> None:
    if image_count == 0:
        raise InputError(f"{name} contains no images. Pass data with at least one.")
    if image_count > MAX_IMAGES:
        raise InputError(
            f"{name} contains {image_count:,} images, over the limit of {MAX_IMAGES:,}. "
            "Pass a subset."
        )


def check_compression_ratio(name: str, compressed_bytes: int, uncompressed_bytes: int) -> None:
    if uncompressed_bytes > max(RATIO_EXEMPT_BYTES, MAX_COMPRESSION_RATIO * compressed_bytes):
        raise InputError(
            f"{name} would decompress from {compressed_bytes:,} to {uncompressed_bytes:,} bytes. "
            f"Above {RATIO_EXEMPT_BYTES:,} bytes the limit is {MAX_COMPRESSION_RATIO} times the "
            "compressed size. If the file is valid, save it without compression."
        )
