"""Split a transformers image processor into resizing and normalization.

Resizing runs once, before the attack; normalization runs inside the model. Attribute names vary by
processor, so both are derived from its output.
"""

import threading
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pinprick.errors import InputError
from pinprick.imports import import_optional
from pinprick.models.preprocessing import InputTransform
from pinprick.pixels import InputSize, Pixels, to_uint8

_PROBE_SIZES = ((300, 400), (450, 250))
_PROBE_COLOR = (51, 102, 204)
_MAX_LEVEL_ERROR = 0.51
"""In 8-bit levels: the rounding of a resized or padded pixel, plus float32 error."""
_LOCK = threading.Lock()
"""Images are decoded on several threads, and the lazy imports of transformers are not atomic."""


class ImageProcessor:
    """Loads the processor on first use, so images at the input size need no transformers import."""

    def __init__(self, directory: Path, name: str, channel_count: int) -> None:
        self._directory, self._name, self._channel_count = directory, name, channel_count

    @cached_property
    def processor(self) -> Any:
        return import_optional("transformers", "hf").AutoImageProcessor.from_pretrained(
            self._directory, local_files_only=True, trust_remote_code=False
        )

    @cached_property
    def transform(self) -> InputTransform:
        """The normalization and channel order, from the outputs for three solid colors."""
        color = np.array(_PROBE_COLOR[: self._channel_count])
        black, white, processed = map(self._process_solid_color, (0, 255, color))
        if (white > black).all():
            std = 1 / (white - black)
            mean = -black * std
            for channel_order, expected in {"rgb": color, "bgr": color[::-1]}.items():
                if np.allclose((processed * std + mean) * 255, expected, atol=0.01):
                    return InputTransform(
                        tuple(mean.tolist()), tuple(std.tolist()), channel_order=channel_order
                    )
        raise self._create_error("does more than resize and normalize")

    def infer_input_size(self) -> InputSize:
        """Check that resizing followed by `transform` reproduces the processor's output."""
        rng, output_sizes = np.random.default_rng(0), set()
        std = np.reshape(self.transform.std, (-1, 1, 1))
        for size in _PROBE_SIZES:
            image = rng.integers(0, 256, (self._channel_count, *size), np.uint8)
            expected, actual = self._process_image(image), self.transform(self(image)[None])[0]
            if (
                not (level_error := np.abs((actual - expected) * std).max() * 255)
                <= _MAX_LEVEL_ERROR
            ):
                raise self._create_error(
                    f"does more than resize and normalize (error: {level_error:.3g} of 255 levels)"
                )
            output_sizes.add(expected.shape[1:])
        height, width = output_sizes.pop() if len(output_sizes) == 1 else (None, None)
        return InputSize(self._channel_count, height, width, resize=self)

    def __call__(self, image: Pixels) -> Pixels:
        """Resize, crop and pad a (C, H, W) `image`: run the processor and invert `transform`."""
        with _LOCK:
            transform = self.transform
        if len(image) < self._channel_count:
            return self(np.repeat(image, self._channel_count, axis=0))[:1]
        is_uint8 = image.dtype == np.uint8
        values = self._process_image(image if is_uint8 else image * np.float32(255))
        values *= np.reshape(transform.std, (-1, 1, 1))
        values += np.reshape(transform.mean, (-1, 1, 1))
        values = values[::-1] if transform.channel_order == "bgr" else values
        return to_uint8(values) if is_uint8 else values.clip(0, 1).astype(np.float32)

    def _process_solid_color(self, color: Any) -> NDArray[np.float64]:
        shape = (self._channel_count, *_PROBE_SIZES[0])
        values = self._process_image(np.full(shape, np.reshape(color, (-1, 1, 1)), np.uint8))
        return values[:, values.shape[1] // 2, values.shape[2] // 2]

    def _process_image(self, levels: Pixels) -> NDArray[np.float64]:
        processor = self.processor
        try:
            inputs = processor(
                np.array(levels), return_tensors="pt", input_data_format="channels_first"
            )
        except (ValueError, RuntimeError) as error:
            raise self._create_error(f"failed on shape {levels.shape} ({error})") from error
        shapes = {name: tuple(tensor.shape) for name, tensor in inputs.items()}
        if list(shapes) != ["pixel_values"] or shapes["pixel_values"][:-2] != (1, len(levels)):
            raise self._create_error(f"returns {shapes}, not one batch of images")
        return inputs["pixel_values"][0].double().numpy()

    def _create_error(self, problem: str) -> InputError:
        return InputError(
            f"The image processor of {self._name} {problem}. Wrap processor and model in a "
            "function, and pass that as file.py:function."
        )
