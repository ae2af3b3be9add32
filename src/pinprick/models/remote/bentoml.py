"""A BentoML service, whose schema describes the parameters of each API method."""

from typing import Any

from pinprick.errors import InputError
from pinprick.models.options import ModelOptions
from pinprick.models.remote.base import (
    InputMetadata,
    TensorEndpoint,
    resolve_input_format,
    select_api,
)
from pinprick.models.remote.client import HttpClient
from pinprick.models.remote.options import EndpointOptions
from pinprick.models.remote.replies import ReplyReader
from pinprick.pixels import Pixels


def fetch_bentoml_routes(client: HttpClient) -> dict[str, Any]:
    """Map each API's path to its schema. The URL may be the service's root or one API."""
    root_path = client.path.rstrip("/")
    while True:
        schema = client.fetch_metadata(root_path + "/schema.json")
        if isinstance(schema, dict) and schema.get("type") == "service":
            return {root_path + route["route"]: route for route in schema["routes"]}
        if not root_path:
            return {}
        root_path = root_path.rpartition("/")[0]


class BentomlEndpoint(TensorEndpoint):
    runtime = "BentoML"
    protocol_options = ("input_name", "input_shape", "input_dtype", "reply_path")

    def __init__(
        self, client: HttpClient, endpoint_options: EndpointOptions, model_options: ModelOptions
    ) -> None:
        if not (routes := fetch_bentoml_routes(client)):
            raise InputError(
                f"{client.redacted_url} has no BentoML schema.json. Check the URL, or replace "
                "--protocol with --request-field PARAMETER --reply-path @."
            )
        inputs_by_path = {path: _list_image_inputs(route) for path, route in routes.items()}
        self._inference_path = select_api(
            client, [path for path, inputs in inputs_by_path.items() if inputs]
        )
        input_format = resolve_input_format(
            client.redacted_url,
            inputs_by_path[self._inference_path],
            endpoint_options,
            model_options,
        )
        self._reader = ReplyReader(client, endpoint_options)
        super().__init__(client, endpoint_options, input_format, endpoint_options.reply_path)
        if input_format.transform is None or endpoint_options.reply_path is not None:
            self.max_batch_size = 1

    def _run_inference(self, batch: Pixels) -> Any:
        client, name = self._client, self._input_format.name
        if self._input_format.transform is None:
            files = {name: self._encoder.encode_part(batch[0])}
            response = client.post_request(self._inference_path, {}, files=files)
        else:
            request = {name: self._input_format.build_tensor(batch)}
            response = client.post_json(self._inference_path, request)
        if self.max_batch_size == 1:
            return [self._reader.read_response(response)]
        return client.parse_json(response.body)


def _list_image_inputs(route: dict[str, Any]) -> list[InputMetadata]:
    inputs = []
    for name, parameter in route["input"].get("properties", {}).items():
        if "file" in (parameter.get("type"), parameter.get("items", {}).get("type")):
            inputs.append(InputMetadata(name, "png"))
        elif parameter.get("type") == "tensor":
            dtype = parameter.get("dtype") or "float32"
            inputs.append(InputMetadata(name, dtype, parameter.get("shape")))
    return inputs
