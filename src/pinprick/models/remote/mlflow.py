"""MLflow's scoring server."""

import re
from typing import Any

from pinprick.errors import ModelError
from pinprick.models.options import ModelOptions
from pinprick.models.remote.base import (
    TENSOR_OPTIONS,
    InputMetadata,
    TensorEndpoint,
    resolve_input_format,
)
from pinprick.models.remote.client import BadRequestError, HttpClient
from pinprick.models.remote.options import EndpointOptions
from pinprick.models.remote.replies import ReplyReader
from pinprick.pixels import Pixels

_SCHEMA_PATTERN = re.compile(r"with schema '\[(.*?)\]'\. Error")
_INPUT_PATTERN = re.compile(
    r"(?:'(?P<name>[^']*)': )?"
    r"(?:Tensor\('(?P<dtype>\w+)', \((?P<shape>[-\d, ]*)\)\)|(?P<column_type>\w+) \(required\))"
)
_FILE_TYPES = ("binary", "string", "str", "bytes", "object")


def is_mlflow_server(client: HttpClient) -> bool:
    version = client.fetch_document(_get_root_path(client) + "/version")
    return bool(version and re.fullmatch(rb"\d+\.\d+\.\d+\S*", version))


class MlflowEndpoint(TensorEndpoint):
    runtime = "MLflow"
    protocol_options = (*TENSOR_OPTIONS, "reply_path")

    def __init__(
        self, client: HttpClient, endpoint_options: EndpointOptions, model_options: ModelOptions
    ) -> None:
        self._inference_path = _get_root_path(client) + "/invocations"
        inputs = _fetch_inputs(client, self._inference_path) if is_mlflow_server(client) else []
        self._is_tensor_signature = any(metadata.shape for metadata in inputs)
        input_format = resolve_input_format(
            client.redacted_url, inputs, endpoint_options, model_options
        )
        self._reader = ReplyReader(client, endpoint_options)
        super().__init__(client, endpoint_options, input_format, endpoint_options.reply_path)

    def _run_inference(self, batch: Pixels) -> Any:
        try:
            response = self._client.post_json(self._inference_path, self._build_request(batch))
        except BadRequestError as error:
            raise ModelError(
                f"{error} If the model takes another input, set --input-shape and --input-dtype."
            ) from None
        rows = self._client.parse_json(response.body)["predictions"]
        if isinstance(rows, dict):
            # Named outputs, each with one row per image.
            rows = [dict(zip(rows, row, strict=True)) for row in zip(*rows.values(), strict=True)]
        if not self._input_format.has_batch_axis:
            rows = [rows]
        return [self._read_row(row, response.body) for row in rows]

    def _build_request(self, batch: Pixels) -> dict[str, Any]:
        name = self._input_format.name
        inputs: Any
        if self._input_format.transform is not None:
            inputs = self._input_format.build_tensor(batch)
        else:
            inputs = list(map(self._encoder.encode_base64, batch))
            if not self._is_tensor_signature:
                # Only in a data frame does MLflow decode the base64 of a binary column.
                table = {"data": [[text] for text in inputs]}
                return {"dataframe_split": table if name is None else table | {"columns": [name]}}
        return {"inputs": inputs if name is None else {name: inputs}}

    def _read_row(self, row: Any, body: bytes) -> Any:
        if isinstance(row, dict) and row and self._options.reply_path is None:
            has_vectors = any(isinstance(value, list) for value in row.values())
            if self._options.output_name or has_vectors or len(row) == 1:
                row = self._select_row_output(row)
        return self._reader.read_document(row, body)


def _get_root_path(client: HttpClient) -> str:
    return client.path.rstrip("/").removesuffix("/invocations")


def _fetch_inputs(client: HttpClient, inference_path: str) -> list[InputMetadata]:
    """MLflow has no metadata route, but quotes the signature when it rejects an empty input."""
    empty_inputs: Any
    for empty_inputs in ([], {}):
        if schema := _SCHEMA_PATTERN.search(
            client.fetch_rejection(inference_path, {"inputs": empty_inputs})
        ):
            return list(map(_parse_input, _INPUT_PATTERN.finditer(schema[1])))
    return []


def _parse_input(match: re.Match[str]) -> InputMetadata:
    dtype = match["dtype"] or match["column_type"]
    shape = [int(length) for length in re.findall(r"-?\d+", match["shape"] or "")] or None
    return InputMetadata(match["name"], "png" if dtype in _FILE_TYPES else dtype, shape)
