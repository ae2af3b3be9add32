"""Build a `Network` from a module, a .pt2 file, or a timm or transformers checkpoint."""

from pathlib import Path
from typing import Any

import torch

from pinprick.errors import InputError
from pinprick.imports import import_optional
from pinprick.models.checkpoints import Checkpoint
from pinprick.models.fingerprints import compute_fingerprint, fingerprint_code
from pinprick.models.image_processor import ImageProcessor
from pinprick.models.library_output import suppress_library_output
from pinprick.models.options import ModelOptions
from pinprick.models.preprocessing import InputTransform
from pinprick.models.pytorch.network import Network, iter_tensors
from pinprick.pixels import InputSize


def load_network(source: Any, name: str, options: ModelOptions) -> Network:
    """`source` is a module or the path of a .pt2 file."""
    options.reject_options("onnx_output", reason=f"{name} is not an ONNX file")
    if isinstance(source, Path):
        from pinprick.models.pytorch.pt2 import load_pt2

        return load_pt2(source, name, options)
    transform = InputTransform.from_options(options)
    fingerprint = compute_fingerprint(_fingerprint_module(source), transform.identity)
    return Network(
        source,
        name,
        fingerprint,
        transform,
        transform.resolve_input_size(InputSize()),
        is_self_contained=False,
        batch_size_range=(options.fixed_batch_size or 1, options.fixed_batch_size),
    )


def _fingerprint_module(module: Any) -> str:
    module_types = [type(submodule) for submodule in module.modules()]
    parts: list[object] = [cls.__qualname__ for cls in module_types]
    # PyTorch's own layers are identified by name, so that upgrading it changes nothing.
    custom_types = (
        cls for cls in dict.fromkeys(module_types) if not cls.__module__.startswith("torch.")
    )
    parts += [fingerprint_code(vars(cls).get("forward")) for cls in custom_types]
    for tensor in iter_tensors(module):
        # An integer scalar is a counter, not a weight.
        if not torch.nn.parameter.is_lazy(tensor) and (
            tensor.is_floating_point() or tensor.numel() > 1
        ):
            # view() needs stride 1, which contiguous() does not ensure for a single element.
            values = (
                tensor.detach()
                .to_dense()
                .cpu()
                .reshape(-1)
                .clone(memory_format=torch.contiguous_format)
            )
            parts.append(compute_fingerprint(values.view(torch.uint8).numpy()))
    return compute_fingerprint(*parts)


def load_checkpoint(checkpoint: Checkpoint) -> Network:
    load_function = _load_timm if checkpoint.library == "timm" else _load_transformers
    try:
        # Weight initialization would advance the caller's global RNG.
        with torch.random.fork_rng(devices=[]):
            return load_function(checkpoint)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{checkpoint.library} could not load {checkpoint.name} as an image classifier: "
            f"{type(error).__name__}: {error}"
        ) from error


def _load_timm(checkpoint: Checkpoint) -> Network:
    timm = import_optional("timm", "timm")
    # Without an explicit file, older timm versions unpickle the weights whatever their suffix.
    weights_path = str(checkpoint.directory / "model.safetensors")
    module = timm.create_model(
        f"local-dir:{checkpoint.directory}",
        pretrained=True,
        pretrained_cfg_overlay={"source": None, "file": weights_path, "custom_load": False},
    ).eval()
    if not module.num_classes:
        raise InputError(f"{checkpoint.name} has no classifier head. Choose a fine-tuned model.")
    transform, size = _parse_timm_config(timm.data.resolve_model_data_config(module))
    classes = module.pretrained_cfg.get("label_names")
    if isinstance(classes, dict):
        classes = [classes.get(str(index), str(index)) for index in range(module.num_classes)]
    elif not classes and (subset := timm.data.infer_imagenet_subset(module)):
        info = timm.data.ImageNetInfo(subset)
        classes = [info.index_to_description(index) for index in range(module.num_classes)]
        # `ClassList` knows the WordNet ids of ImageNet-1k only.
        if subset != "imagenet-1k":
            classes = [
                f"{id_} {name}" for id_, name in zip(info.label_names(), classes, strict=True)
            ]
    return Network(
        module,
        checkpoint.name,
        checkpoint.fingerprint,
        transform,
        size,
        classes or None,
        module.num_classes,
    )


def _parse_timm_config(config: dict[str, Any]) -> tuple[InputTransform, InputSize]:
    channels, height, width = config["input_size"]
    mean_color = [round(255 * mean) for mean in config["mean"]]
    size = InputSize(
        channels,
        height,
        width,
        crop_fraction=config["crop_pct"],
        keep_aspect=config["crop_mode"] != "squash",
        interpolation=config["interpolation"],
        border=mean_color if config["crop_mode"] == "border" else None,
    )
    return InputTransform(tuple(config["mean"]), tuple(config["std"])), size


def _load_transformers(checkpoint: Checkpoint) -> Network:
    transformers = import_optional("transformers", "hf")
    with suppress_library_output():
        module, loading_info = transformers.AutoModelForImageClassification.from_pretrained(
            checkpoint.directory,
            use_safetensors=True,
            output_loading_info=True,
            dtype=torch.float32,
            local_files_only=True,
            trust_remote_code=False,
        )
    if missing_keys := sorted(loading_info["missing_keys"]):
        # transformers would initialize them randomly.
        raise InputError(
            f"{checkpoint.name} has no weights for {', '.join(missing_keys[:3])}. "
            "Choose a model that was fine-tuned for image classification."
        )
    channel_count = getattr(module.config, "num_channels", 3)
    processor = ImageProcessor(checkpoint.directory, checkpoint.name, channel_count)
    if hasattr(processor.processor, "data_config"):
        transform, size = _parse_timm_config(processor.processor.data_config)
    else:
        transform, size = processor.transform, processor.infer_input_size()
    names = [module.config.id2label[index] for index in range(module.config.num_labels)]
    classes = None if names[0] == "LABEL_0" else names
    return Network(
        module.eval(), checkpoint.name, checkpoint.fingerprint, transform, size, classes, len(names)
    )
