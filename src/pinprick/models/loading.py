"""Resolve the `model` argument to a format and open the adapter for it."""

import os
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pinprick.errors import InputError
from pinprick.imports import import_object
from pinprick.models.base import Model
from pinprick.models.checkpoints import Checkpoint, find_checkpoint, open_checkpoint
from pinprick.models.function import FunctionModel
from pinprick.models.options import ModelOptions
from pinprick.models.preprocessing import TRANSFORM_OPTIONS
from pinprick.models.wrappers import TagSelector

if TYPE_CHECKING:
    from pinprick.models.remote import EndpointOptions

_SUPPORTED_FORMATS = (
    "Pass model.onnx, model.pt2, model.tflite, timm:NAME, hf:NAME, a checkpoint directory, "
    "package.module:object, file.py:object or a URL; in Python, also a function or a module."
)
_URL_WITHOUT_SCHEME = re.compile(r"([^/@]+@)?(localhost|[\w-]+(\.[\w-]+)+)(:\d|/)")
_BUILD_HINT = "Build the model and load the weights in a Python file, then pass file.py:object"
_PICKLE_HINT = (
    f"is a state_dict or pickle, which can execute code and is never loaded. {_BUILD_HINT}"
)
_MODEL_SUFFIXES = (".onnx", ".pt2", ".tflite", ".lite")
_KERAS_SUFFIXES = (".keras", ".h5", ".hdf5")
_HINTS_BY_SUFFIX = {
    **dict.fromkeys(
        (".pt", ".pth", ".ckpt", ".bin", ".tar", ".th"), f"{_PICKLE_HINT}, or export ONNX."
    ),
    **dict.fromkeys((".pkl", ".pickle", ".joblib"), f"{_PICKLE_HINT}."),
    ".pb": f"requires its own framework. {_BUILD_HINT}.",
    ".safetensors": f"has weights only. Pass a directory with a config.json. {_BUILD_HINT}.",
    ".py": "has no object name. Add the model's variable name, as in file.py:model.",
}


def open_model(
    model: Any,
    options: ModelOptions | None = None,
    endpoint: "EndpointOptions | None" = None,
    classes: Sequence[str] | None = None,
) -> Model:
    """Open a spec string, a path, a `torch.nn.Module` or a function. The caller closes it.

    `classes` names the model's outputs for `options.tag`, in place of the model's own names.
    """
    options = options or ModelOptions()
    adapter = _open_adapter(model, options, endpoint)
    if options.tag is None:
        return adapter
    try:
        return TagSelector(adapter, options.tag, classes)
    except InputError:
        adapter.close()
        raise


def _open_adapter(model: Any, options: ModelOptions, endpoint: "EndpointOptions | None") -> Model:
    if is_url(model):
        from pinprick.models import remote

        options.reject_options(
            "runtime",
            "device",
            "onnx_output",
            "fixed_batch_size",
            reason="the server runs the model",
        )
        return remote.open_endpoint(
            model, endpoint or remote.EndpointOptions.model_validate({}), options
        )
    name, source = resolve_source(model)
    for option, value in (endpoint.model_dump(exclude_unset=True) if endpoint else {}).items():
        if value not in (None, ()):
            # The value is omitted because it may contain a credential.
            raise InputError(f"Leave out the option {option}: {name} is not a URL.")
    return open_source(source, name, options)


def open_source(source: Any, name: str, options: ModelOptions) -> Model:
    """Open a `source` returned by `resolve_source`."""
    if isinstance(source, Model):
        return source
    if isinstance(source, Checkpoint | Path):
        options.reject_options("fixed_batch_size", reason=f"{name} declares its batch size")
    if isinstance(source, Checkpoint):
        return open_checkpoint(source, options)
    if isinstance(source, Path) and source.suffix.lower() == ".onnx":
        from pinprick.models.onnx.model import OnnxModel

        return OnnxModel(source, name, options)
    if isinstance(source, Path) and source.suffix.lower() != ".pt2":
        from pinprick.models.litert.model import LiteRtModel

        return LiteRtModel(source, name, options)
    if isinstance(source, Path) or is_module(source):
        from pinprick.models.pytorch.loaders import load_network
        from pinprick.models.pytorch.module import open_network

        return open_network(load_network(source, name, options), options)
    return FunctionModel(source, name, options)


def derive_auxiliary_options(source: Any, options: ModelOptions) -> ModelOptions:
    """Return the options that an auxiliary model (search copy or surrogate) inherits.

    It shares the target model's input transform, unless it is a checkpoint that defines its own.
    """
    inherited_fields = {"threads", "tag"}
    if not isinstance(source, Checkpoint):
        inherited_fields |= set(TRANSFORM_OPTIONS)
    if isinstance(source, Checkpoint | Path) or is_module(source):
        inherited_fields.add("device")
    return ModelOptions(**options.model_dump(include=inherited_fields))


def is_url(model: object) -> bool:
    return isinstance(model, str) and model.lower().startswith(("http://", "https://"))


def is_module(source: object) -> bool:
    # A module implies that torch is imported. A Keras model can subclass Module but takes arrays.
    torch = sys.modules.get("torch")
    is_keras = any(base.__module__.startswith("keras.") for base in type(source).__mro__)
    return torch is not None and isinstance(source, torch.nn.Module) and not is_keras


def resolve_source(model: Any) -> tuple[str, Any]:
    """Return a local model's name and source: a `Checkpoint`, file path, `Model` or callable."""
    if not isinstance(model, str | os.PathLike):
        name = getattr(model, "__name__", type(model).__name__)
        return name, _validate_model_object(model, name)
    spec = os.fspath(model)
    if "://" in spec:
        # The rest of the URL may contain a credential.
        raise InputError(
            f"The URL scheme {spec.partition('://')[0]}:// is unsupported. {_SUPPORTED_FORMATS}"
        )
    if checkpoint := find_checkpoint(spec):
        return spec, checkpoint
    path = Path(spec).expanduser()
    if not path.is_file():
        if re.fullmatch(r"(.+\.py|[\w.]+):[^\W\d][\w.]*", spec):
            return spec, _validate_model_object(import_object(spec), spec)
        if _URL_WITHOUT_SCHEME.match(spec) and path.suffix.lower() not in (
            *_MODEL_SUFFIXES,
            *_KERAS_SUFFIXES,
            *_HINTS_BY_SUFFIX,
        ):
            # `spec` is omitted because it may contain a credential.
            raise InputError(
                "There is no such model file. If it is a URL, prefix it with https://."
            )
        raise InputError(f"There is no model file {spec!r}. {_SUPPORTED_FORMATS}")
    if path.suffix.lower() in _KERAS_SUFFIXES:
        raise InputError(_describe_keras_export(path))
    if path.suffix.lower() not in _MODEL_SUFFIXES:
        raise InputError(
            f"{spec} "
            + _HINTS_BY_SUFFIX.get(path.suffix.lower(), f"is not a model. {_SUPPORTED_FORMATS}")
        )
    return spec, path


def _describe_keras_export(path: Path) -> str:
    if path.name.lower().endswith(".weights.h5"):
        return f"{path} has weights only. {_BUILD_HINT}."
    code = (
        "import sys, keras; model = keras.saving.load_model(sys.argv[1], compile=False); "
        "model(keras.ops.zeros([1, *(side or 224 for side in model.input_shape[1:])])); "
        'model.export(sys.argv[2], format="onnx")'
    )
    output_path = path.with_suffix(".onnx")
    return (
        f"{path} is a Keras file, which can execute code and is never loaded. Export it where "
        f"Keras is installed, then pass {output_path}:\n"
        + shlex.join(["python", "-c", code, str(path), str(output_path)])
    )


def _validate_model_object(source: Any, name: str) -> Any:
    if isinstance(source, dict):
        raise InputError(
            f"{name} is a dict. If it is a state_dict, load it into the model and pass the model."
        )
    if isinstance(source, type):
        raise InputError(f"{name} is a class. Instantiate it, load the weights and pass that.")
    if callable(source) or isinstance(source, Model):
        return source
    if hasattr(source, "predict"):
        raise InputError(
            f"{name} is not callable. Wrap it in a function, such as "
            "lambda x: model.predict_proba(x.reshape(len(x), -1))."
        )
    raise InputError(f"{name} is not a model. {_SUPPORTED_FORMATS}")
