"""Locate and open timm and transformers checkpoints.

On a CPU they run as a cached ONNX export, so a cache hit imports neither library nor PyTorch.
"""

import json
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

from pinprick.errors import InputError
from pinprick.imports import import_optional
from pinprick.models.base import Model
from pinprick.models.cache import ensure_cache_entry, get_package_version
from pinprick.models.fingerprints import compute_fingerprint, fingerprint_files
from pinprick.models.image_processor import ImageProcessor
from pinprick.models.options import ModelOptions
from pinprick.models.preprocessing import TRANSFORM_OPTIONS
from pinprick.pixels import InputSize

_EXPORT_FORMAT_VERSION = 4
"""Increment this to invalidate cached exports."""
_EXPORT_PACKAGES = ("torch", "onnxscript", "onnx", "onnxruntime")
_FILE_PATTERNS = (
    "config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "model*.safetensors",
    "model*.index.json",
)


@dataclass(frozen=True)
class Checkpoint:
    name: str
    directory: Path
    library: Literal["timm", "transformers"]
    is_multi_label: bool = False

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint_files(
            path
            for pattern in _FILE_PATTERNS
            for path in sorted(self.directory.glob(pattern))
            # transformers reads only this entry, and prefers it to preprocessor_config.json.
            if path.name != "processor_config.json" or b'"image_processor"' in path.read_bytes()
        )


def find_checkpoint(spec: str) -> Checkpoint | None:
    """Return None unless `spec` is `timm:NAME`, `hf:NAME` or a directory."""
    prefix, _, name = spec.partition(":")
    if prefix not in ("timm", "hf"):
        directory = Path(spec).expanduser()
        return _read_checkpoint(spec, directory) if spec and directory.is_dir() else None
    if not name:
        raise InputError(f"model={spec!r} has no model name. Add one, as in timm:resnet50.tv_in1k.")
    # A local directory never shadows a timm architecture name.
    if ("/" in name or prefix == "hf") and Path(name).expanduser().is_dir():
        return _read_checkpoint(spec, Path(name).expanduser())
    name = name.removeprefix("hf-hub:").removeprefix("hf_hub:")
    repository = _find_timm_repository(name) if prefix == "timm" and "/" not in name else name
    return _read_checkpoint(spec, _download_snapshot(repository, prefix))


def _find_timm_repository(name: str) -> str:
    def write_repository_id(directory: Path) -> None:
        timm = import_optional("timm", "timm")
        try:
            config = timm.models.get_pretrained_cfg(name)
        except RuntimeError:  # timm raises this for an unknown tag.
            config = None
        if config is None or not config.hf_hub_id:
            import difflib

            matches = " or ".join(difflib.get_close_matches(name, timm.list_pretrained()))
            hint = f"Did you mean {matches}?" if matches else "See timm.list_pretrained()."
            raise InputError(f"timm has no pretrained model named {name!r}. {hint}")
        (directory / "repository").write_text(config.hf_hub_id, encoding="utf-8")

    cache_key = compute_fingerprint("timm name", name, get_package_version("timm"))
    directory = ensure_cache_entry(cache_key, write_repository_id)
    return (directory / "repository").read_text(encoding="utf-8")


def _download_snapshot(repository: str, extra: str) -> Path:
    """Download the latest revision of `repository`; when offline, return the cached revision."""
    hub = import_optional("huggingface_hub", extra)

    class DelayedProgressBar(import_optional("huggingface_hub.utils", extra).tqdm):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"delay": 2})

    try:
        return Path(
            hub.snapshot_download(
                repository,
                allow_patterns=list(_FILE_PATTERNS),
                tqdm_class=DelayedProgressBar,
                # A second connection raises OverflowError if HF_HUB_ETAG_TIMEOUT is very large.
                max_workers=1,
            )
        )
    except Exception as error:
        raise InputError(
            f"Could not download {repository} from the Hugging Face Hub ({type(error).__name__}). "
            "Check the repository name and the connection; a private repository requires HF_TOKEN."
        ) from error


def _read_checkpoint(name: str, directory: Path) -> Checkpoint:
    try:
        config = json.loads((directory / "config.json").read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(
            f"{name} has no readable config.json, so it is not a timm or transformers checkpoint. "
            "Pass the model as the first argument and the images as the second."
        ) from error
    is_transformers = isinstance(config, dict) and "model_type" in config
    is_sharded = is_transformers and (directory / "model.safetensors.index.json").is_file()
    if not (is_sharded or (directory / "model.safetensors").is_file()):
        raise InputError(
            f"{name} has no model.safetensors. Pickled weights can execute code and are never "
            "loaded. Save the model in safetensors format."
        )
    if is_transformers:
        is_multi_label = config.get("problem_type") == "multi_label_classification"
        return Checkpoint(name, directory, "transformers", is_multi_label)
    if isinstance(config, dict) and "architecture" in config:
        return Checkpoint(name, directory, "timm")
    raise InputError(
        f'The config.json of {name} has neither "model_type" (transformers) nor "architecture" '
        "(timm). Build the model in Python and pass it as file.py:object."
    )


def open_checkpoint(checkpoint: Checkpoint, options: ModelOptions) -> Model:
    options.reject_options(
        *TRANSFORM_OPTIONS,
        "onnx_output",
        reason=f"{checkpoint.name} defines its own preprocessing",
    )
    if checkpoint.is_multi_label and options.tag is None:
        raise InputError(
            f"{checkpoint.name} has problem_type='multi_label_classification', so its highest "
            "score is not its prediction. Set the option tag to the name or index of one output."
        )
    if options.runtime == "torch" or (options.runtime == "auto" and options.on_gpu):
        return _open_with_pytorch(checkpoint, options)

    versions = [get_package_version(package) for package in (checkpoint.library, *_EXPORT_PACKAGES)]
    cache_key = compute_fingerprint(_EXPORT_FORMAT_VERSION, checkpoint.fingerprint, versions)
    directory = ensure_cache_entry(cache_key, partial(_export_checkpoint, checkpoint))
    metadata = json.loads((directory / "export.json").read_bytes())
    if failure := metadata.get("failure"):
        if options.runtime != "auto":
            raise InputError(
                f"Leave out runtime={options.runtime!r} for {checkpoint.name}: {failure}"
            )
        return _open_with_pytorch(checkpoint, options)

    from pinprick.models.onnx.model import OnnxModel

    model = OnnxModel(directory / "model.onnx", checkpoint.name, options, checkpoint.fingerprint)
    model.input_size, model.classes = InputSize(**metadata["size"]), metadata["classes"]
    if metadata["has_processor"]:
        processor = ImageProcessor(checkpoint.directory, model.name, metadata["size"]["channels"])
        model.input_size = replace(model.input_size, resize=processor)
    return model


def _open_with_pytorch(checkpoint: Checkpoint, options: ModelOptions) -> Model:
    from pinprick.models.pytorch.loaders import load_checkpoint
    from pinprick.models.pytorch.module import ModuleModel

    return ModuleModel(load_checkpoint(checkpoint), options)


def _export_checkpoint(checkpoint: Checkpoint, directory: Path) -> None:
    from pinprick.models.pytorch.export import ExportError, export_network
    from pinprick.models.pytorch.loaders import load_checkpoint

    network = load_checkpoint(checkpoint)
    metadata = {
        "name": network.name,
        "size": asdict(replace(network.input_size, resize=None)),
        "has_processor": network.input_size.resize is not None,
        "classes": network.classes,
    }
    try:
        if network.input_size.height is None:
            raise ExportError("its input size depends on the image.")
        export_network(network, directory / "model.onnx")
    except ExportError as error:
        # The failure is cached too, so that later runs do not repeat a slow export.
        metadata["failure"] = str(error)
    (directory / "export.json").write_text(json.dumps(metadata), encoding="utf-8")
