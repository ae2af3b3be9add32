"""Load a `torch.export` archive without unpickling anything.

`torch.export.load` unpickles sample inputs, tensor subclasses and custom objects, loads compiled
libraries, and evaluates the text of guards and size expressions. It therefore receives a sanitized
archive that contains only the graph and the raw tensors, never the user's file.
"""

import io
import json
import re
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch.export.passes import move_to_device_pass

from pinprick.errors import InputError
from pinprick.models.fingerprints import compute_fingerprint
from pinprick.models.onnx.signature import parse_input_spec
from pinprick.models.options import ModelOptions
from pinprick.models.pytorch.network import Network, validate_device

_GRAPH_ENTRY = "models/model.json"
_CONFIGS_BY_DIRECTORY = {
    "data/weights/": "model_weights_config.json",
    "data/constants/": "model_constants_config.json",
}
_VERSION_ENTRIES = ("archive_format", "archive_version", "byteorder", ".data/version")
_RAW_TENSOR = re.compile(r"(weight|tensor)_\d+")
# The form of sympy.srepr: no attribute access, and no text but symbol names and numbers.
_SIZE_TOKEN = r"[A-Z][A-Za-z]*\b|[a-z]+=|'[a-z]{0,2}[-+\d.e]+'|(?:oo|int_oo|true|false)\b|[-\d(), ]"
_SIZE_EXPRESSION = re.compile(f"(?:{_SIZE_TOKEN})*+")


def load_pt2(path: Path, name: str, options: ModelOptions) -> Network:
    device = options.device and validate_device(options.device)
    try:
        with zipfile.ZipFile(path) as archive:
            entries = _read_sanitized_entries(archive, path.stat().st_size)
        sanitized_file = io.BytesIO()
        with zipfile.ZipFile(sanitized_file, "w") as archive:
            for entry, content in entries.items():
                archive.writestr(f"model/{entry}", content)
        sanitized_file.seek(0)
        program = torch.export.load(sanitized_file)
        if device:
            # Devices are written into the graph too, not only into its tensors.
            program = move_to_device_pass(program, device)
        module = program.module()
        (input_name,) = program.graph_signature.user_inputs
        example_input = next(n.meta["val"] for n in program.graph.nodes if n.name == input_name)
        batch_size, *dims = (dim if isinstance(dim, int) else None for dim in example_input.shape)
    except Exception as error:
        raise InputError(
            f"Could not load {name}: {error}. It must be saved by torch.export.save, in PyTorch "
            "2.9 or later, from a model whose one input is a batch of images."
        ) from error
    if len(dims) != 3 or not example_input.is_floating_point():
        raise InputError(f"{name} does not take a batch of float images. Wrap it in a function.")
    if _is_training_graph(program):
        raise InputError(f"{name} was exported in training mode. Call eval() and export it again.")

    transform, size = parse_input_spec(dims, "float32", name, options)
    batch_size_range = (
        (batch_size, batch_size)
        if batch_size
        else _get_batch_size_range(program, example_input.shape[0])
    )
    # The graph entry's node metadata contains file paths, which do not affect outputs.
    tensors = (content for entry, content in entries.items() if entry != _GRAPH_ENTRY)
    fingerprint = compute_fingerprint(module.code, *tensors, transform.identity)
    return Network(module, name, fingerprint, transform, size, batch_size_range=batch_size_range)


def _read_sanitized_entries(archive: zipfile.ZipFile, file_size: int) -> dict[str, bytes]:
    # PyTorch stores entries uncompressed, so a large ratio indicates a decompression bomb.
    if sum(entry.file_size for entry in archive.infolist()) > 10 * file_size:
        raise ValueError("its uncompressed size is over 10 times its file size")
    names = {name.partition("/")[2]: name for name in archive.namelist()}
    if "archive_format" not in names or _GRAPH_ENTRY not in names:
        raise ValueError("it contains no exported program")
    entries = {entry: archive.read(names[entry]) for entry in _VERSION_ENTRIES if entry in names}
    graph = json.loads(archive.read(names[_GRAPH_ENTRY]), object_hook=_strip_code)
    entries[_GRAPH_ENTRY] = json.dumps(graph).encode()
    entries["data/sample_inputs/model.pt"] = b""
    for directory, config_name in _CONFIGS_BY_DIRECTORY.items():
        config = json.loads(archive.read(names[directory + config_name]))
        for tensor, payload in config["config"].items():
            if payload["use_pickle"] is not False or not _RAW_TENSOR.fullmatch(
                payload["path_name"]
            ):
                raise ValueError(f"{tensor} is stored as a pickle, which could execute code")
            entry = directory + payload["path_name"]
            entries[entry] = archive.read(names[entry])
        entries[directory + config_name] = json.dumps(config).encode()
    return entries


def _strip_code(node: dict[str, Any]) -> dict[str, Any]:
    if "guards_code" in node:
        node["guards_code"] = []
    if "expr_str" in node and not _SIZE_EXPRESSION.fullmatch(node["expr_str"]):
        raise ValueError("a symbolic size contains more than arithmetic")
    return node


def _is_training_graph(program: Any) -> bool:
    """Detect training-mode dropout or batch normalization, which eval() cannot disable here."""
    for node in program.graph.nodes:
        if any(word in str(node.target) for word in ("dropout", "batch_norm")) and (
            schema := getattr(node.target, "_schema", None)
        ):
            arguments = dict(zip((a.name for a in schema.arguments), node.args, strict=False))
            is_active = arguments.get("p", 1) and arguments.get("running_mean", True) is not None
            if is_active and (arguments.get("train") or arguments.get("training")):
                return True
    return False


def _get_batch_size_range(program: Any, batch_dim: Any) -> tuple[int, int | None]:
    bounds = program.range_constraints[batch_dim.node.expr]
    # The exporter records a lower bound of 2 even if batch size 1 is valid.
    min_batch_size = int(bounds.lower) if bounds.lower > 2 else 1
    return min_batch_size, int(bounds.upper) if bounds.upper.is_Integer else None
