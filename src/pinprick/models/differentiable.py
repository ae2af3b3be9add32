"""Open the differentiable counterpart of the target model. Importing this does not import torch."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, cast

from pinprick.errors import InputError
from pinprick.imports import import_optional
from pinprick.models.base import Model
from pinprick.models.checkpoints import Checkpoint
from pinprick.models.loading import is_module, is_url, resolve_source
from pinprick.models.options import ModelOptions
from pinprick.models.wrappers import ModelWrapper, TagSelector
from pinprick.pixels import Pixels, to_float

if TYPE_CHECKING:
    from pinprick.models.pytorch.gradients import GradientModel


def check_gradient_support(model_spec: Any, options: ModelOptions) -> None:
    """Raise `InputError` if the model has no gradients. Sends no query.

    `model_spec` may be the opened model, which avoids executing a file.py:object a second time.
    """
    if is_url(model_spec) or (isinstance(model_spec, Model) and model_spec.is_remote):
        _reject_model("the model is a URL, which provides no gradients", "Pass its weights")
    if options.precision == "bf16":
        _reject_model("precision='bf16' in OpenVINO has no gradients", "Leave out precision")
    name, source = resolve_source(model_spec)
    if isinstance(source, Model):
        adapter = _list_wrapped_models(source)[-1]
        name, source = adapter.name, getattr(adapter, "graph", None)
        if hasattr(adapter, "network"):
            return
        if adapter.runtime.startswith("LiteRT"):
            _reject_model(f"{name} runs on LiteRT, which has no gradients", "Pass an ONNX export")
    if not (isinstance(source, Checkpoint | Path | bytes) or is_module(source)):
        _reject_model(
            f"{name} is a function, which provides no gradients",
            "Pass a torch.nn.Module, a .pt2 or .onnx file, timm:NAME or hf:NAME",
        )
    packages = ["torch"]
    if isinstance(source, bytes) or (isinstance(source, Path) and source.suffix.lower() == ".onnx"):
        from pinprick.models.onnx.conversion import find_gradient_obstacle

        packages.append("onnx2pytorch")
        if obstacle := find_gradient_obstacle(source, options.onnx_output):
            _reject_model(f"{name} {obstacle}", "Pass a float graph that returns class scores")
    for package in packages:
        if find_spec(package) is None:
            import_optional(package, "torch")


@contextmanager
def open_gradient_model(
    model_spec: Any,
    opened: Model,
    options: ModelOptions,
    samples: Pixels,
    output_kind: str,
    is_randomized: bool,
) -> Iterator["GradientModel"]:
    """Yield the differentiable logits of `opened`, with autograd enabled until the context exits.

    `samples` are a few clean (n, C, H, W) images; the clean pass detected `output_kind`.
    """
    check_gradient_support(opened, options)
    *wrappers, adapter = _list_wrapped_models(opened)
    if output_kind == "labels":
        _reject_model(f"{opened.name} returns labels, which have no gradients", "Return its scores")
    tag_index = next((item.tag_index for item in wrappers if isinstance(item, TagSelector)), None)
    if options.tag is not None and tag_index is None:
        _reject_model(f"tag={options.tag!r} has no output index", "Pass classes")

    for wrapper in wrappers:
        samples = cast(ModelWrapper, wrapper).convert_batch(samples)

    from pinprick.models.onnx import conversion
    from pinprick.models.onnx.model import OnnxModel
    from pinprick.models.pytorch.gradients import GradientModel, enable_autograd
    from pinprick.models.pytorch.loaders import load_checkpoint
    from pinprick.models.pytorch.network import use_evaluation_mode

    with enable_autograd(options):
        # Resolving file.py:object again would build a second module, possibly with other weights.
        network, converted = getattr(adapter, "network", None), None
        if network is None and isinstance(source := resolve_source(model_spec)[1], Checkpoint):
            network = load_checkpoint(source)
        elif network is None:
            converted = cast(OnnxModel, adapter)
            network = conversion.convert_graph(converted)
        with use_evaluation_mode(network.module):
            model = GradientModel(
                network, options, tag_index, adapter.max_batch_size, is_randomized
            )
            if converted is not None:
                conversion.validate_conversion(model, converted, samples)
            model.probe_network(to_float(samples), output_kind)
            yield model


def _list_wrapped_models(model: Model) -> list[Model]:
    """Return `model` and each model inside it, with the adapter last."""
    inner = _list_wrapped_models(model.wrapped) if isinstance(model, ModelWrapper) else []
    return [model, *inner]


def _reject_model(reason: str, fix: str) -> NoReturn:
    raise InputError(f"access='gradients': {reason}. {fix}, or use access='auto'.")
