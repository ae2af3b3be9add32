"""Open a surrogate: a white-box model whose gradients propose search directions."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pinprick.errors import InputError
from pinprick.imports import import_optional
from pinprick.models.checkpoints import Checkpoint
from pinprick.models.loading import derive_auxiliary_options, is_module, is_url, resolve_source
from pinprick.models.options import ModelOptions
from pinprick.models.wrappers import find_tag_index

if TYPE_CHECKING:
    from pinprick.models.pytorch.network import Network
    from pinprick.models.pytorch.surrogate import TorchSurrogate

AUTO_SURROGATES = (
    "timm:resnet18.tv_in1k",
    "timm:deit_tiny_patch16_224.fb_in1k",
    "timm:convnext_atto.d2_in1k",
    "timm:mobilenetv2_100.ra_in1k",
    "timm:efficientnet_b0.ra_in1k",
)
"""Small ImageNet networks of five families, since gradients transfer best within a family."""


def expand_surrogates(specs: Sequence[Any]) -> list[Any]:
    """Replace "auto" in `specs` with the public backbones."""
    return [
        item
        for spec in specs
        for item in (AUTO_SURROGATES if isinstance(spec, str) and spec == "auto" else [spec])
    ]


def open_surrogate(
    spec: Any, options: ModelOptions | None = None, classes: Sequence[str] | None = None
) -> "TorchSurrogate":
    """`spec` is timm:NAME, hf:NAME, a directory, a .pt2 or .onnx file, or a module.

    `classes` names the outputs for `options.tag` if the surrogate has no names of its own.
    """
    name, source = ("A URL", None) if is_url(spec) else resolve_source(spec)
    if not (isinstance(source, Checkpoint | Path) or is_module(source)):
        raise InputError(
            f"{name} provides no gradients, so it cannot be a surrogate. "
            "Use auto, timm:NAME, hf:NAME, a .pt2 or .onnx file, or a torch.nn.Module."
        )
    import_optional("torch", "torch")
    from pinprick.models.pytorch.loaders import load_checkpoint, load_network
    from pinprick.models.pytorch.surrogate import TorchSurrogate

    options = derive_auxiliary_options(source, options or ModelOptions())
    if isinstance(source, Checkpoint):
        network = load_checkpoint(source)
        # The tag is no output of a single-label checkpoint, which gets a fitted head instead.
        tag = options.tag if source.is_multi_label else None
    elif isinstance(source, Path) and source.suffix.lower() == ".onnx":
        network, tag = _convert_onnx_file(source, name, options), options.tag
    else:
        network, tag = load_network(source, name, options), options.tag
    tag_index = None if tag is None else find_tag_index(tag, network.classes or classes)
    if tag is not None and tag_index is None:
        raise InputError(
            f"tag={tag!r}: the outputs of the surrogate {name} have no names. "
            "Pass classes, or the tag's index."
        )
    return TorchSurrogate(network, options, tag_index, isinstance(source, Checkpoint))


def _convert_onnx_file(path: Path, name: str, options: ModelOptions) -> "Network":
    from pinprick.models.onnx.conversion import convert_graph, find_gradient_obstacle
    from pinprick.models.onnx.model import OnnxModel

    if obstacle := find_gradient_obstacle(path, None):
        raise InputError(f"The surrogate {name} {obstacle}. Use a float graph that returns scores.")
    with closing(OnnxModel(path, name, options.model_copy(update={"device": None}))) as model:
        return convert_graph(model, "surrogates")
