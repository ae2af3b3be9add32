"""The search copy: a faster approximation of the target model, used only to guide the search."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pinprick.errors import InputError
from pinprick.models.base import DERIVED_COPIES, Model
from pinprick.models.cache import ensure_cache_entry, get_package_version
from pinprick.models.fingerprints import compute_fingerprint
from pinprick.models.loading import derive_auxiliary_options, is_url, open_source, resolve_source
from pinprick.models.onnx.model import LazyExportModel, OnnxModel
from pinprick.models.options import ModelOptions
from pinprick.models.wrappers import ModelWrapper
from pinprick.pixels import Pixels


def open_search_copy(spec: Any, model: Model, options: ModelOptions, samples: Pixels) -> Model:
    """`spec` is "bf16", "int8" or another local model; `samples` are clean calibration images."""
    if isinstance(spec, str) and spec in DERIVED_COPIES:
        if isinstance(model, ModelWrapper):
            samples = model.convert_batch(samples)
            return model.wrap_model(open_search_copy(spec, model.wrapped, options, samples))
        if isinstance(model, LazyExportModel):
            model = model.ensure_exported(samples)
        if not isinstance(model, OnnxModel):
            raise InputError(
                f"search_on={spec!r} requires an ONNX graph, and {model.name} has none. For a "
                "PyTorch model set runtime='onnx'; otherwise pass another model as search_on."
            )
        options = model.options  # An export includes the preprocessing, which must not run twice.
        options.reject_options("precision", reason="the target model must run at full precision")
        if options.on_gpu:
            options.reject_options("device", reason=f"search_on={spec!r} runs on the CPU")
        return _open_bf16_copy(model) if spec == "bf16" else _open_int8_copy(model, samples)

    if is_url(spec):
        raise InputError("search_on is a URL. Pass 'bf16', 'int8' or a local model.")
    name, source = resolve_source(spec)
    search_copy = open_source(source, name, derive_auxiliary_options(source, options))
    search_copy = _apply_wrappers(model, search_copy)
    size = search_copy.input_size
    input_shape, image_shape = (size.channels, size.height, size.width), samples.shape[1:]
    if any(dim not in (None, actual) for dim, actual in zip(input_shape, image_shape, strict=True)):
        search_copy.close()
        raise InputError(
            f"search_on={name!r} has input shape {input_shape}, but the attacked images have shape "
            f"{image_shape}. Pass a model with the same input shape, or use it as a surrogate."
        )
    return search_copy


def _apply_wrappers(model: Model, search_copy: Model) -> Model:
    if not isinstance(model, ModelWrapper):
        return search_copy
    return model.wrap_model(_apply_wrappers(model.wrapped, search_copy))


def _open_bf16_copy(model: OnnxModel) -> Model:
    options = model.options.model_copy(update={"runtime": "openvino", "precision": "bf16"})
    search_copy = OnnxModel(model.graph, f"{model.name} (bf16)", options, model.fingerprint)
    return _copy_metadata(model, search_copy)


def _open_int8_copy(model: OnnxModel, samples: Pixels) -> Model:
    def write_quantized_graph(directory: Path) -> None:
        from pinprick.models.onnx.quantization import quantize_graph

        batches = (model.prepare_input(image[None].copy()) for image in samples)
        try:
            quantize_graph(model.graph, batches, directory / "model.onnx")
        except OSError:
            raise
        except Exception as error:
            raise InputError(
                f"search_on='int8': could not quantize {model.name}; try 'bf16'. {error}"
            ) from error

    runtime_version, options = get_package_version("onnxruntime"), model.options
    cache_key = compute_fingerprint(
        "int8, 7-bit weights", model.fingerprint, samples, runtime_version
    )
    if options.runtime == "auto" and find_spec("openvino"):
        options = options.model_copy(update={"runtime": "openvino"})
    path = ensure_cache_entry(cache_key, write_quantized_graph) / "model.onnx"
    search_copy = OnnxModel(path, f"{model.name} (int8)", options, cache_key)
    search_copy.runtime += " (int8)"
    # ONNX Runtime and OpenVINO round an int8 graph differently enough to change labels.
    search_copy.fingerprint = compute_fingerprint(search_copy.fingerprint, search_copy.runtime)
    return _copy_metadata(model, search_copy)


def _copy_metadata(model: Model, search_copy: Model) -> Model:
    search_copy.input_size, search_copy.classes = model.input_size, model.classes
    return search_copy
