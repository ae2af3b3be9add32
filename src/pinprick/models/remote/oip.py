"""Open Inference Protocol v2 over HTTP: KServe, Triton and MLServer."""

import re
import struct
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from pinprick.models.options import ModelOptions
from pinprick.models.remote.base import (
    TENSOR_OPTIONS,
    InputMetadata,
    TensorEndpoint,
    match_path,
    resolve_input_format,
    select_input,
)
from pinprick.models.remote.client import JSON_HEADERS, HttpClient, HttpResponse
from pinprick.models.remote.options import EndpointOptions
from pinprick.pixels import Pixels

OIP_PATH_PATTERN = re.compile(
    r"(?P<model>(?P<root>.*/v2)/models/[^/]+(?P<version>/versions/[^/]+)?)(/infer)?/?"
)

_JSON_LENGTH_HEADER = "inference-header-content-length"
_NUMPY_DTYPES = {"BOOL": "bool", "BYTES": "png"} | {
    f"{oip_prefix}{bit_count}": f"{numpy_prefix}{bit_count}"
    for oip_prefix, numpy_prefix in (("UINT", "uint"), ("INT", "int"), ("FP", "float"))
    for bit_count in (8, 16, 32, 64)
}
_OIP_DATATYPES = {dtype: datatype for datatype, dtype in _NUMPY_DTYPES.items()}
_MIN_KSERVE_BINARY_VERSION = [0, 20]
"""The earliest KServe version known to support binary tensors."""


class OipEndpoint(TensorEndpoint):
    runtime = "Open Inference Protocol"
    protocol_options = (*TENSOR_OPTIONS, "binary")

    def __init__(
        self, client: HttpClient, endpoint_options: EndpointOptions, model_options: ModelOptions
    ) -> None:
        path_match = match_path(client, OIP_PATH_PATTERN, "/v2/models/NAME")
        model_metadata = client.fetch_metadata(path_match["model"]) or {}
        server_metadata = client.fetch_metadata(path_match["root"]) or {}
        config = client.fetch_metadata(path_match["model"] + "/config") or {}
        inputs = [
            InputMetadata(
                item["name"], _NUMPY_DTYPES.get(item["datatype"], item["datatype"]), item["shape"]
            )
            for item in model_metadata.get("inputs") or ()
        ]
        max_batch_size = int(config["max_batch_size"]) if "max_batch_size" in config else None
        self._metadata = metadata = select_input(
            client.redacted_url, inputs, endpoint_options.input_name
        )
        # Triton's DALI backend takes an encoded file as one UINT8 vector of any length.
        is_vector = metadata.shape in ([-1], [-1, -1], [1, -1]) and not endpoint_options.input_shape
        if metadata.dtype == "uint8" and is_vector:
            metadata = metadata._replace(dtype="png")
        input_format = resolve_input_format(
            client.redacted_url, [metadata], endpoint_options, model_options, max_batch_size
        )
        self._use_binary = (
            _supports_binary_tensors(server_metadata)
            if endpoint_options.binary is None
            else endpoint_options.binary
        )
        self._inference_path = path_match["model"] + "/infer"
        versions = None if path_match["version"] else model_metadata.get("versions")
        super().__init__(client, endpoint_options, input_format, versions)
        self._takes_byte_vector = input_format.transform is None and self._metadata.dtype == "uint8"
        if self._takes_byte_vector:
            # Files differ in length, so they cannot share a tensor.
            self.max_batch_size = 1

    def _run_inference(self, batch: Pixels) -> Any:
        tensor, binary_data = self._encode_input(batch)
        request: dict[str, Any] = {
            "inputs": [{"name": self._input_format.name or "input", **tensor}]
        }
        if self._options.output_name is not None:
            request["outputs"] = [{"name": self._options.output_name}]
        if self._use_binary:
            request["inputs"][0]["parameters"] = {"binary_data_size": len(binary_data)}
            request["parameters"] = {"binary_data_output": True}
        json_data = orjson.dumps(request, option=orjson.OPT_SERIALIZE_NUMPY)
        headers = (
            {"content-type": "application/octet-stream", _JSON_LENGTH_HEADER: str(len(json_data))}
            if self._use_binary
            else JSON_HEADERS
        )
        output = self._decode_output(
            self._client.post_request(
                self._inference_path, headers, content=json_data + binary_data
            )
        )
        return output if self._input_format.has_batch_axis else output.reshape(1, -1)

    def _encode_input(self, batch: Pixels) -> tuple[dict[str, Any], bytes]:
        if self._input_format.transform is not None:
            return self._encode_tensor(self._input_format.build_tensor(batch))
        unit_axes = [1] * (len(self._metadata.shape or ()) - 1)
        if self._takes_byte_vector:
            file = np.frombuffer(self._encoder.encode_file(batch[0]), np.uint8)
            return self._encode_tensor(file.reshape(*unit_axes, -1))
        tensor = {"shape": [len(batch), *unit_axes], "datatype": "BYTES"}
        if self._use_binary:
            files = map(self._encoder.encode_file, batch)
            return tensor, b"".join(struct.pack("<I", len(file)) + file for file in files)
        base64_files = list(map(self._encoder.encode_base64, batch))
        return tensor | {"data": base64_files, "parameters": {"content_type": "base64"}}, b""

    def _encode_tensor(self, values: NDArray[Any]) -> tuple[dict[str, Any], bytes]:
        tensor = {"shape": values.shape, "datatype": _OIP_DATATYPES[values.dtype.name]}
        if self._use_binary:
            return tensor, values.astype(values.dtype.newbyteorder("<"), copy=False).tobytes()
        return tensor | {"data": values.reshape(-1)}, b""

    def _decode_output(self, response: HttpResponse) -> NDArray[Any]:
        end = int(response.headers.get(_JSON_LENGTH_HEADER, len(response.body)))
        outputs = {}
        for output in self._client.parse_json(response.body[:end])["outputs"]:
            start, end = end, end + (output.get("parameters") or {}).get("binary_data_size", 0)
            outputs[output["name"]] = output, response.body[start:end]
        is_float_by_name = {
            name: output["datatype"].startswith("FP") for name, (output, _) in outputs.items()
        }
        output, binary_data = outputs[self._select_output(is_float_by_name)]
        if output["datatype"] == "BYTES":
            values = np.array(
                _decode_strings(binary_data) if binary_data else output["data"], dtype=str
            )
        else:
            dtype = np.dtype(_NUMPY_DTYPES[output["datatype"]]).newbyteorder("<")
            # MLServer serializes NaN as null, which NumPy converts back to NaN.
            values = (
                np.frombuffer(binary_data, dtype)
                if binary_data
                else np.array(output["data"], dtype)
            )
        return values.reshape(output["shape"])


def _supports_binary_tensors(server_metadata: dict[str, Any]) -> bool:
    if server_metadata.get("name") == "kserve":
        # KServe implements the extension, but omits it from its metadata.
        version = [int(part) for part in re.findall(r"\d+", server_metadata.get("version", ""))]
        return version >= _MIN_KSERVE_BINARY_VERSION
    return "binary_tensor_data" in (server_metadata.get("extensions") or ())


def _decode_strings(binary_data: bytes) -> list[str]:
    """Decode a BYTES tensor, in which each element has a 4-byte little-endian length prefix."""
    strings, end = [], 0
    while end < len(binary_data):
        start = end + 4
        end = start + int.from_bytes(binary_data[end:start], "little")
        strings.append(binary_data[start:end].decode())
    return strings
