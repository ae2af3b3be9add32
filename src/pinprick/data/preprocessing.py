"""Converting each image to the size, channel count and pixel grid at which it is attacked."""

import threading
from dataclasses import replace
from itertools import cycle

import numpy as np
from PIL import Image

from pinprick.data.dataset import DataOptions
from pinprick.data.limits import check_pixel_count
from pinprick.data.source import ImageSource, ReadContext, sample_rows
from pinprick.errors import InputError
from pinprick.pixels import InputSize, Pixels, to_uint8

_GRID_TOLERANCE = 1e-4
"""In 8-bit levels: several times the rounding error of k / 255 in float32."""
_MIN_16_BIT_MAXIMUM = 4096
"""16-bit files whose maximum is lower probably contain 8-, 10- or 12-bit data."""
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)
_FLOAT_ROUNDING_NOTICE = (
    "Pixel values between 8-bit levels were rounded to the nearest, once, before the clean "
    'pass. To keep them, use --pixels float (pixels="float" in Python).'
)
_UINT16_ROUNDING_NOTICE = (
    "Images with more than 8 bits were rounded to 8 bits, so the model did not receive their "
    "original values and robust accuracy may be too high. To keep the values, use --pixels float "
    '(pixels="float" in Python).'
)


class ImagePreprocessor:
    def __init__(
        self, source: ImageSource, size: InputSize, max_quantized_depth: int, context: ReadContext
    ) -> None:
        """Pixels are rounded to 8 bits if the data's bit depth is at most `max_quantized_depth`."""
        self._source, self._context = source, context
        self._required_size = size = _apply_size_options(size, context.options)

        # Dimensions that neither the model nor the options specify are inferred from the images.
        first_image = source.read_image(0)
        channels, height, width = self._get_input_shape(first_image)
        self._height, self._width = size.height or height, size.width or width
        check_pixel_count("The attacked size", self._height, self._width)
        for row in [] if source.has_uniform_shape else sample_rows(len(source.ids))[1:]:
            if size.height and size.width and (size.channels or channels > 1):
                break
            shape = self._get_input_shape(source.read_image(row))
            self._check_size(row, *shape[1:])
            channels = max(channels, shape[0])
        self._channels = size.channels or channels
        # One channel cannot represent the padding of a model whose border color is not gray.
        has_gray_border = len(set(size.border or [0])) == 1
        is_rgb_implicit = size.channels == 3 and context.options.channels is None
        if is_rgb_implicit and channels == 1 and has_gray_border and _is_grayscale(source):
            self._channels = 1
            context.add_notice(
                "The images are grayscale, so the attack perturbs one channel, which is replicated "
                "for the model. To attack RGB images, pass --channels 3 (channels=3 in Python)."
            )

        self._has_known_bit_depth = context.options.bit_depth is not None
        self._bit_depth_lock = threading.Lock()
        self.bit_depth = context.options.bit_depth or (16 if first_image.dtype == np.uint16 else 8)
        self.quantizes = self.bit_depth <= max_quantized_depth
        rows = range(1 if source.has_uniform_shape else len(source.ids))
        if self._has_known_bit_depth and all(source.read_image(i).dtype != np.uint16 for i in rows):
            raise InputError(
                f"bit_depth={self.bit_depth} has no effect: every image is 8-bit or float. "
                "Remove it."
            )

    def load_image(self, row: int) -> Pixels:
        pixels = self._source.read_image(row)
        if pixels.dtype == np.uint16:
            pixels = self._quantize_pixels(self._scale_uint16(pixels, row), _UINT16_ROUNDING_NOTICE)
        else:
            pixels = self._quantize_pixels(pixels, _FLOAT_ROUNDING_NOTICE)
        if len(pixels) != self._channels:
            pixels = self._convert_channels(pixels, row)
        return self.resize_image(pixels, row)

    def resize_image(self, pixels: Pixels, row: int) -> Pixels:
        size = self._required_size
        if size.resize and pixels.shape[1:] != (size.height, size.width):
            pixels = self._apply_model_resize(pixels, row)
        if pixels.shape[1:] != (self._height, self._width):
            self._check_size(row, *pixels.shape[1:])
            pixels = self._resize_and_crop(pixels, row)
        # Always a copy, so that no caller can write to the user's array.
        return np.array(pixels, order="C")

    def _get_input_shape(self, image: Pixels) -> tuple[int, ...]:
        """Return the shape of `image`, after the model's resizing if that determines the size."""
        size = self._required_size
        if size.resize and not size.height:
            return len(image), *size.resize(np.zeros_like(image[:1], np.uint8)).shape[1:]
        return image.shape

    def _apply_model_resize(self, pixels: Pixels, row: int) -> Pixels:
        assert self._required_size.resize is not None
        self._compute_checked_shape(pixels, row)
        resized = self._required_size.resize(pixels)
        if resized.shape != pixels.shape:
            self._context.add_notice(
                "Images were resized by the model's image processor before the attack; eps and "
                f"the examples are at {self._height}x{self._width}."
            )
        return resized

    def _check_size(self, row: int, height: int, width: int) -> None:
        required, ids = self._required_size, self._source.ids
        if (required.height or height, required.width or width) != (self._height, self._width):
            raise InputError(
                f"The images have mixed sizes: {ids[0]!r} is {self._height}x{self._width} and "
                f"{ids[row]!r} is {height}x{width}. The model declares no input size, so pass one, "
                "such as --size 224 (size=224 in Python)."
            )

    def _scale_uint16(self, pixels: Pixels, row: int) -> Pixels:
        bit_depth, maximum = self._context.options.bit_depth or 16, int(pixels.max())
        with self._bit_depth_lock:
            if not self._has_known_bit_depth and maximum < _MIN_16_BIT_MAXIMUM:
                self._check_16_bit_range()
            self._has_known_bit_depth = True
        if maximum >= 2**bit_depth:
            raise InputError(
                f"bit_depth={bit_depth} allows values from 0 to {2**bit_depth - 1}, but image "
                f"{self._source.ids[row]!r} has the value {maximum}. Correct bit_depth or the data."
            )
        return np.divide(pixels, 2**bit_depth - 1, dtype=np.float32)

    def _check_16_bit_range(self) -> None:
        """Scan the whole dataset, so that the result does not depend on `limit` or `seed`."""
        maximum = 0
        for pixels in map(self._source.read_image, range(len(self._source.ids))):
            if pixels.dtype == np.uint16:
                maximum = max(maximum, int(pixels.max()))
            if maximum >= _MIN_16_BIT_MAXIMUM:
                return
        raise InputError(
            f"The images are stored with 16 bits, but their maximum value is {maximum}, so they "
            "would be nearly black on a scale of 0 to 65535. Pass the number of significant bits: "
            "--bit-depth 8, 10, 12 or 16 (bit_depth= in Python)."
        )

    def _quantize_pixels(self, pixels: Pixels, notice: str) -> Pixels:
        if pixels.dtype == np.uint8:
            return pixels
        levels = to_uint8(pixels)
        if np.abs(pixels * 255 - levels).max() <= _GRID_TOLERANCE:
            return levels
        if not self.quantizes:
            return pixels
        self._context.add_notice(notice)
        return levels

    def _convert_channels(self, pixels: Pixels, row: int) -> Pixels:
        image_id = self._source.ids[row]
        if (len(pixels), self._channels) == (1, 3):
            self._context.add_notice("Grayscale images were converted to RGB.")
            return np.broadcast_to(pixels, (3, *pixels.shape[1:]))
        if (len(pixels), self._channels) != (3, 1):
            raise InputError(
                f"Image {image_id!r} has {len(pixels)} channels where {self._channels} are "
                "expected. Convert the images, or specify the axis order with --layout."
            )
        if self._required_size.channels is None and (pixels != pixels[0]).any():
            raise InputError(
                f"Image {image_id!r} is RGB, but the sampled images are grayscale. Specify the "
                "model's input with --channels 1 or --channels 3 (channels= in Python)."
            )
        self._context.add_notice("RGB images were converted to grayscale for a one-channel model.")
        if pixels.dtype == np.uint8:
            return np.asarray(Image.fromarray(pixels.transpose(1, 2, 0)).convert("L"))[None]
        return np.tensordot(_LUMA_WEIGHTS, pixels, 1).clip(0, 1)[None]

    def _compute_checked_shape(self, pixels: Pixels, row: int) -> tuple[int, int]:
        """Return the shape before cropping, which an extreme aspect ratio makes too large."""
        shape = _compute_resized_shape(
            pixels.shape[1], pixels.shape[2], self._height, self._width, self._required_size
        )
        check_pixel_count(f"Resized for cropping, image {self._source.ids[row]!r}", *shape)
        return shape

    def _resize_and_crop(self, pixels: Pixels, row: int) -> Pixels:
        height, width, size = self._height, self._width, self._required_size
        resized_height, resized_width = self._compute_checked_shape(pixels, row)
        is_cropped = size.keep_aspect or size.crop_fraction != 1
        operation = " and padded" if size.border else " and center-cropped" if is_cropped else ""
        self._context.add_notice(
            f"Images were resized{operation} to {height}x{width} ({size.interpolation}) "
            "before the attack; eps and the examples are at that size."
        )

        top, left = (
            round(margin / 2) if margin >= 0 else -(-margin // 2)
            for margin in (resized_height - height, resized_width - width)
        )
        resample = Image.Resampling[size.interpolation.upper()]
        planes = []
        # Pillow filters each channel independently, so this equals resizing the RGB image.
        for plane, border_level in zip(pixels, cycle(size.border or [0])):
            resized = Image.fromarray(plane).resize((resized_width, resized_height), resample)
            fill = border_level if resized.mode == "L" else border_level / 255
            canvas = Image.new(resized.mode, (width, height), fill)
            canvas.paste(resized, (-left, -top))
            planes.append(np.asarray(canvas))
        return np.stack(planes) if pixels.dtype == np.uint8 else np.stack(planes).clip(0, 1)


def _is_grayscale(source: ImageSource) -> bool:
    """Checks every image: a sample could miss the few RGB files among grayscale ones."""
    count_channels = source.read_channel_count or (lambda row: len(source.read_image(row)))
    return source.has_uniform_shape or all(count_channels(i) == 1 for i in range(len(source.ids)))


def _compute_resized_shape(
    source_height: int, source_width: int, height: int, width: int, size: InputSize
) -> tuple[int, int]:
    """The shape before the crop to `height` x `width`, rounded as in timm and torchvision."""
    # The tolerance prevents an off-by-one result when crop_fraction is crop size / resize size.
    height, width = (int(side / size.crop_fraction + 1e-9) for side in (height, width))
    if not size.keep_aspect:
        return height, width
    if height == width and not size.border:
        shorter_side = min(source_height, source_width)
        return height * source_height // shorter_side, width * source_width // shorter_side
    ratio = (max if size.border else min)(source_height / height, source_width / width)
    return max(1, round(source_height / ratio)), max(1, round(source_width / ratio))


def _apply_size_options(size: InputSize, options: DataOptions) -> InputSize:
    height, width = options.size or (None, None)
    for name, value in {"height": height, "width": width, "channels": options.channels}.items():
        model_value = getattr(size, name)
        if value and model_value and value != model_value:
            option = "--channels" if name == "channels" else "--size"
            raise InputError(
                f"The model's input has {name}={model_value}, not {value}. Remove {option}."
            )
    return replace(
        size,
        height=size.height or height,
        width=size.width or width,
        channels=size.channels or options.channels,
    )
