"""Read the input format, output name and class names that an ONNX file declares."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pinprick.errors import InputError
from pinprick.models.options import ModelOptions
from pinprick.models.outputs import find_score_name
from pinprick.models.preprocessing import InputTransform
from pinprick.pixels import InputSize

_DTYPES = {
    "tensor(float)": "float32",
    "tensor(float16)": "float16",
    "tensor(double)": "float64",
    "tensor(uint8)": "uint8",
}
_PIXEL_FORMATS = {
    "Gray8": ("rgb", 1),
    "Rgb8": ("rgb", 3),
    "Bgr8": ("bgr", 3),
    "Rgba8": ("rgb", 4),
    "Bgra8": ("bgr", 4),
}
"""The channel order and count for each value of `Image.BitmapPixelFormat`."""
_PIXEL_RANGES: dict[str, dict[str, Any]] = {
    "NominalRange_0_255": {"pixel_range": 255},
    "Normalized_0_1": {},
    "Normalized_1_1": {"mean": (0.5,), "std": (0.5,)},
    "NominalRange_16_235": {"mean": (-16 / 219,), "std": (1 / 219,)},
}
"""The `InputTransform` fields for each value of `Image.NominalPixelRange`."""


@dataclass(frozen=True)
class Signature:
    transform: InputTransform
    input_size: InputSize
    fixed_batch_size: int | None
    output_name: str
    classes: list[str] | None
    has_map_output: bool


def read_signature(session: Any, name: str, options: ModelOptions) -> Signature:
    inputs = session.get_inputs()
    if len(inputs) != 1 or not _is_image_batch(inputs[0]):
        description = ", ".join(f"{item.name} ({item.type}, shape {item.shape})" for item in inputs)
        raise InputError(
            f"{name} takes {description or 'no input'}, not one batch of float or uint8 images. "
            "Wrap it in a function that builds its inputs, and pass that as file.py:function."
        )
    batch_size, *dims = (
        dim if isinstance(dim, int) and dim > 0 else None for dim in inputs[0].shape
    )
    metadata = session.get_modelmeta().custom_metadata_map
    transform, size = _parse_image_input(dims, _DTYPES[inputs[0].type], metadata, name, options)
    output_name = _select_output(session.get_outputs(), name, options.onnx_output)
    has_map_output = any("map(" in output.type for output in session.get_outputs())
    classes = _read_classes(metadata, name)
    return Signature(transform, size, batch_size, output_name, classes, has_map_output)


def _parse_image_input(
    dims: Sequence[int | None],
    dtype: str,
    metadata: Mapping[str, str],
    name: str,
    options: ModelOptions,
) -> tuple[InputTransform, InputSize]:
    """Apply the image metadata of ONNX's MetadataProps.md, except where `options` override it."""

    def read_value(key: str, valid_values: Iterable[str], option: str) -> str | None:
        value = next((text for item, text in metadata.items() if item.lower() == key.lower()), "")
        match = next((item for item in valid_values if item.lower() == value.lower()), None)
        if value and match is None and getattr(options, option) is None:
            raise InputError(
                f"{name} declares {key}={value!r}, but its input allows only "
                f"{', '.join(valid_values)}. Correct the metadata, or set the option {option}."
            )
        return match

    formats = {
        key: item for key, item in _PIXEL_FORMATS.items() if _may_have_channels(dims, item[1])
    }
    pixel_format = read_value("Image.BitmapPixelFormat", formats, "channel_order")
    channel_order, channel_count = formats.get(pixel_format or "", (None, None))
    options = options.model_copy(update={"channel_order": options.channel_order or channel_order})
    transform, size = parse_input_spec(dims, dtype, name, options, channel_count)

    # mean and std are relative to pixel_range, so they define the input range too.
    if not (options.pixel_range or options.mean or options.std):
        ranges = [key for key in _PIXEL_RANGES if dtype != "uint8" or "Nominal" in key]
        pixel_range = read_value("Image.NominalPixelRange", ranges, "pixel_range")
        if pixel_range and (dtype, pixel_range) != ("uint8", "NominalRange_0_255"):
            transform = replace(transform, **_PIXEL_RANGES[pixel_range])
    return transform, size


def _may_have_channels(dims: Sequence[int | None], count: int) -> bool:
    if len(dims) == 3:
        return count in (dims[0], dims[2]) or not {dims[0], dims[2]} & {1, 3, 4}
    return len(dims) == 1 or count == 1


def parse_input_spec(
    dims: Sequence[int | None],
    dtype: str,
    name: str,
    options: ModelOptions,
    channel_count: int | None = None,
) -> tuple[InputTransform, InputSize]:
    """Return the transform and image size for an input tensor of shape (batch, *dims)."""
    transform = replace(
        InputTransform.from_options(options),
        dtype=dtype,
        rank=len(dims) + 1,
        has_alpha=channel_count == 4,
    )
    if dtype == "uint8":
        options.reject_options("mean", "std", reason=f"{name} takes unnormalized 8-bit pixels")
    size = InputSize(1, dims[0], dims[1]) if len(dims) == 2 else InputSize(channel_count)
    if len(dims) == 3:
        channel_counts = [channel_count] if channel_count else [1, 3]
        channels_last = _is_channels_last(dims, channel_counts, name, options.channels_last)
        transform = replace(transform, channels_last=channels_last)
        channels, height, width = (dims[2], *dims[:2]) if channels_last else dims
        size = InputSize(channels or channel_count, height, width)
    size = transform.resolve_input_size(size)
    return transform, replace(size, channels=None) if transform.has_alpha else size


def find_score_output(outputs: Mapping[str, bool]) -> str | None:
    """Return the score output's name, or None if ambiguous. `outputs` maps name to is_float."""
    names = [name for name, is_float in outputs.items() if is_float] or list(outputs)
    if len(names) == 1:
        return names[0]
    return find_score_name(name for name in names if outputs[name])


def _is_image_batch(tensor: Any) -> bool:
    shape = tensor.shape
    is_unbatched_rgb = len(shape) == 3 and 3 in (shape[0], shape[2])
    return tensor.type in _DTYPES and len(shape) in (2, 3, 4) and not is_unbatched_rgb


def _is_channels_last(
    dims: Sequence[int | None], channel_counts: Sequence[int], name: str, requested: bool | None
) -> bool:
    may_be_first, may_be_last = dims[0] in channel_counts, dims[2] in channel_counts
    if may_be_first != may_be_last and requested not in (None, may_be_last):
        raise InputError(
            f"Leave out the option channels_last={requested}: the input of {name} is channels "
            f"{'last' if may_be_last else 'first'}."
        )
    if may_be_first and may_be_last and requested is None:
        raise InputError(
            f"{name} takes images of shape {tuple(dims)}, so the channel axis is ambiguous. "
            "Set channels_last to true or false."
        )
    return may_be_last if requested is None else requested


def _select_output(outputs: list[Any], name: str, requested: str | None) -> str:
    is_float = {item.name: "float" in item.type or "double" in item.type for item in outputs}
    output_name = requested or find_score_output(is_float)
    shapes = {
        item.name: [dim for dim in item.shape[1:] if dim != 1] for item in outputs if item.shape
    }
    # Beside labels of the same shape, floats may be the confidences of the top classes.
    label_shapes = [shapes[key] for key in shapes if not is_float[key] and key != output_name]
    is_certain = requested or shapes.get(output_name) not in label_shapes
    if output_name is not None and output_name in is_float and is_certain:
        return output_name
    description = ", ".join(f"{output.name} (shape {output.shape})" for output in outputs)
    raise InputError(
        f"The outputs of {name} are {description}. Set onnx_output to the one that contains "
        "the class scores or labels."
    )


def _read_classes(metadata: Mapping[str, str], name: str) -> list[str] | None:
    text = metadata.get("classes")
    if text is None:
        return None
    try:
        classes = json.loads(text)
    except ValueError:
        classes = None
    if not isinstance(classes, list):
        raise InputError(
            f'The metadata "classes" in {name} is not a JSON list such as ["cat", "dog"]. '
            "Correct or remove it."
        )
    return [str(item) for item in classes]
