"""The model adapter for TensorFlow Lite files."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pinprick.errors import InputError
from pinprick.imports import import_optional
from pinprick.labels import Reply
from pinprick.models.base import Model
from pinprick.models.fingerprints import compute_fingerprint
from pinprick.models.onnx.signature import find_score_output, parse_input_spec
from pinprick.models.options import ModelOptions
from pinprick.models.outputs import OutputConverter, wrap_model_errors
from pinprick.models.padding import pad_batch
from pinprick.models.preprocessing import InputTransform
from pinprick.pixels import Pixels

type TensorDetails = Mapping[str, Any]

_STANDARD_RANGES = ((0, 255), (-1, 1), (-128, 127))
"""Real input ranges, other than the default [0, 1], that a converter is commonly calibrated on."""
_RANGE_TOLERANCE = 0.02
_MIN_INPUT_LEVEL_COUNT = 16


class LiteRtModel(Model):
    """Runs the file at its own batch size, since dynamic quantization can depend on the batch."""

    is_self_contained = True

    def __init__(self, path: Path, name: str, options: ModelOptions) -> None:
        options.reject_options("runtime", reason=f"{name} runs on LiteRT")
        if options.on_gpu:
            options.reject_options("device", reason=f"{name} runs on LiteRT's CPU interpreter")
        self._litert = import_optional("ai_edge_litert.interpreter", "litert")
        from pinprick.models.litert.metadata import read_metadata

        self.name, self._content, self._thread_state = name, path.read_bytes(), threading.local()
        try:
            interpreter = self._get_interpreter()
            self._input = _select_input(interpreter.get_input_details(), name)
            output_index = _select_output(interpreter, name, options.onnx_output)
            metadata = read_metadata(self._content, output_index)
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"LiteRT could not load {name}: {error} Check that the file is not truncated, and "
                "that it uses only built-in operators."
            ) from error
        self._output = interpreter.get_output_details()[output_index]
        self._batch_size = int(self._input["shape"][0])

        dtype = np.dtype(self._input["dtype"]).name
        is_quantized = bool(self._input["quantization"][0]) and "float" not in dtype
        if not (options.pixel_range or options.mean or options.std):
            if metadata.mean and metadata.std and (is_quantized or "float" in dtype):
                update = {"pixel_range": 255, "mean": metadata.mean, "std": metadata.std}
                options = options.model_copy(update=update)
            elif is_quantized:
                options = options.model_copy(update=_infer_input_scaling(self._input))
        dims = [int(dim) if dim > 0 else None for dim in self._input["shape_signature"][1:]]
        self._transform, self.input_size = parse_input_spec(
            dims, "float32" if is_quantized else dtype, name, options
        )
        self.runtime, self._is_quantized = "LiteRT", is_quantized
        if is_quantized:
            self.runtime += f" ({dtype} input, {_describe_range(self._transform)})"
            self._check_input_levels()

        self.fingerprint = compute_fingerprint(
            self._content, self._transform.identity, output_index
        )
        self.classes, self.concurrency = metadata.classes, options.core_count
        self.requires_uint8 = np.dtype(dtype).itemsize == 1
        self._parse_output = OutputConverter()

    def predict_batch(self, batch: Pixels) -> Sequence[Reply]:
        inputs = self._quantize_input(self._transform(batch))
        with wrap_model_errors():
            interpreter, size = self._get_interpreter(), self._batch_size
            shape = (size, *inputs.shape[1:])
            if shape != self._thread_state.input_shape:
                interpreter.resize_tensor_input(self._input["index"], shape)
                interpreter.allocate_tensors()
                self._thread_state.input_shape = shape
            outputs = []
            for start in range(0, len(inputs), size):
                interpreter.set_tensor(self._input["index"], pad_batch(inputs[start:][:size], size))
                interpreter.invoke()
                outputs.append(np.atleast_1d(interpreter.get_tensor(self._output["index"])))
        output = np.stack(outputs) if size == 1 else np.concatenate(outputs)[: len(batch)]
        scale, zero_point = self._output["quantization"]
        if scale and output.dtype.kind != "f":
            output = (output.astype(np.float32) - zero_point) * np.float32(scale)
        return self._parse_output(output, inputs.shape)

    def _get_interpreter(self) -> Any:
        """One per thread, since an interpreter holds its tensors."""
        state = self._thread_state
        if not hasattr(state, "interpreter"):
            interpreter = self._litert.Interpreter(model_content=self._content, num_threads=1)
            interpreter.allocate_tensors()
            state.interpreter, state.input_shape = interpreter, None
        return state.interpreter

    def _quantize_input(self, values: NDArray[Any]) -> NDArray[Any]:
        if not self._is_quantized:
            return values
        (scale, zero_point), limits = self._input["quantization"], np.iinfo(self._input["dtype"])
        levels = np.rint(values / np.float32(scale)) + zero_point
        return levels.clip(limits.min, limits.max).astype(limits.dtype)

    def _check_input_levels(self) -> None:
        """A wrong input scale would round perturbations away, and the model would seem robust."""
        ramp = np.arange(256, dtype=np.uint8).reshape(1, 1, 1, -1)
        ramp = ramp.repeat(self.input_size.channels or 3, axis=1)
        transform = replace(self._transform, rank=4, channels_last=False)
        level_count = len(np.unique(self._quantize_input(transform(ramp))))
        if level_count < _MIN_INPUT_LEVEL_COUNT:
            low, high = _compute_real_range(self._input)
            raise InputError(
                f"The quantized input of {self.name} spans {low:.3g} to {high:.3g}, so "
                f"{_describe_range(transform)} would use only {level_count} of its levels. Set "
                "pixel_range, mean and std as for the float model."
            )


def _select_input(inputs: Sequence[TensorDetails], name: str) -> TensorDetails:
    if len(inputs) == 1 and len(inputs[0]["shape"]) in (2, 3, 4):
        shape, dtype = inputs[0]["shape"], np.dtype(inputs[0]["dtype"])
        is_unbatched_rgb = len(shape) == 3 and 3 in (shape[0], shape[2])
        has_pixels = dtype.kind == "f" or dtype == np.uint8 or inputs[0]["quantization"][0]
        if has_pixels and not is_unbatched_rgb:
            return inputs[0]
    description = ", ".join(
        f"{item['name']} ({np.dtype(item['dtype'])}, shape {item['shape'].tolist()})"
        for item in inputs
    )
    raise InputError(
        f"{name} takes {description or 'no input'}, not one batch of float, uint8 or quantized "
        "images. Wrap it in a function that builds its inputs, and pass that as file.py:function."
    )


def _select_output(interpreter: Any, name: str, requested: str | None) -> int:
    outputs = interpreter.get_output_details()
    # The converter names tensors "StatefulPartitionedCall:0"; a signature has the user's names.
    names_by_index = {item["index"]: item["name"] for item in outputs}
    if len(interpreter.get_signature_list()) == 1:
        details = interpreter.get_signature_runner().get_output_details()
        names_by_index |= {item["index"]: key for key, item in details.items()}
    names = [names_by_index[item["index"]] for item in outputs]
    is_float = [np.dtype(o["dtype"]).kind == "f" or bool(o["quantization"][0]) for o in outputs]
    selected = requested or find_score_output(dict(zip(names, is_float, strict=True)))
    if selected in names:
        return names.index(selected)
    description = ", ".join(
        f"{key} (shape {item['shape'].tolist()})" for key, item in zip(names, outputs, strict=True)
    )
    raise InputError(
        f"The outputs of {name} are {description}. Set onnx_output to the one that contains the "
        "class scores or labels."
    )


def _compute_real_range(tensor: TensorDetails) -> tuple[float, float]:
    (scale, zero_point), limits = tensor["quantization"], np.iinfo(tensor["dtype"])
    return scale * (limits.min - zero_point), scale * (limits.max - zero_point)


def _infer_input_scaling(tensor: TensorDetails) -> dict[str, Any]:
    """The options that map 8-bit pixels one to one onto a tensor with a standard range."""
    low, high = _compute_real_range(tensor)
    is_standard = np.dtype(tensor["dtype"]).itemsize == 1 and any(
        np.allclose((low, high), limits, rtol=0, atol=_RANGE_TOLERANCE * (high - low))
        for limits in _STANDARD_RANGES
    )
    scale = tensor["quantization"][0]
    return {"pixel_range": 255, "mean": (-low / scale,), "std": (1 / scale,)} if is_standard else {}


def _describe_range(transform: InputTransform) -> str:
    values = (np.array([[0], [transform.pixel_range]]) - transform.mean) / transform.std
    return f"pixels scaled to [{values.min():.3g}, {values.max():.3g}]"
