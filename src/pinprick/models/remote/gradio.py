"""A Gradio application. A call joins its queue, and the result arrives as a server-sent event."""

import re
from typing import Any

from pinprick.errors import (
    InputError,
    ModelError,
    RetryableError,
    ServerStartingError,
    UnreachableError,
)
from pinprick.models.options import ModelOptions
from pinprick.models.remote.base import FileEndpoint, select_api
from pinprick.models.remote.client import HttpClient
from pinprick.models.remote.options import EndpointOptions
from pinprick.models.remote.replies import ReplyReader
from pinprick.pixels import Pixels

API_PREFIX = "/gradio_api"

_RESULT_PATTERN = re.compile(rb"^event: ?(complete|error)\r?\ndata: ?(.*)", re.MULTILINE)
_IMAGE_COMPONENTS = ("image", "file")
_IMAGE_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def fetch_gradio_config(client: HttpClient) -> dict[str, Any] | None:
    config = client.fetch_metadata(_get_root_path(client) + "/config")
    return config if isinstance(config, dict) and config.get("api_prefix") == API_PREFIX else None


class GradioEndpoint(FileEndpoint):
    runtime = "Gradio"
    protocol_options = ("reply_path",)

    def __init__(
        self, client: HttpClient, endpoint_options: EndpointOptions, model_options: ModelOptions
    ) -> None:
        self._api_path = _get_root_path(client) + API_PREFIX
        # Without the config, as behind a gateway that exposes one route, assume the simplest API.
        self._call_path, self._output_index = client.path.rstrip("/"), 0
        self._inputs: list[dict[str, Any]] = [{"type": "image", "props": {}}]
        if config := fetch_gradio_config(client):
            self._read_config(client, config)
        elif not self._call_path.startswith(self._api_path + "/call/"):
            raise InputError(
                f"{client.redacted_url} has no config of Gradio 5 or later. Check the URL, or end "
                f"it in {API_PREFIX}/call/NAME."
            )
        self._reader = ReplyReader(client, endpoint_options)
        super().__init__(client, endpoint_options, model_options, endpoint_options.reply_path)

    def _read_config(self, client: HttpClient, config: dict[str, Any]) -> None:
        components = {component["id"]: component for component in config["components"]}
        apis = {}
        for api in config["dependencies"]:
            path = f"{self._api_path}/call/{api['api_name']}"
            # An Interface's unlisted Flag API takes the image too, and would store every query.
            is_listed = api.get("api_visibility", "public") == "public" and api.get(
                "show_api", True
            )
            types = [components[key]["type"] for key in api["inputs"]]
            if sum(map(types.count, _IMAGE_COMPONENTS)) == 1 and (
                is_listed or path == self._call_path
            ):
                apis[path] = api
        self._call_path = select_api(client, list(apis))
        self._inputs = [components[key] for key in apis[self._call_path]["inputs"]]
        output_types = [components[key]["type"] for key in apis[self._call_path]["outputs"]]
        indices = [index for index, name in enumerate(output_types) if name == "label"] or [
            index
            for index, name in enumerate(output_types)
            if name in ("textbox", "json", "number")
        ]
        self._output_index = indices[0] if len(indices) == 1 else -1

    def _run_inference(self, batch: Pixels) -> Any:
        (image,) = batch
        client = self._client
        data = [
            self._encode_image(image, component)
            if component["type"] in _IMAGE_COMPONENTS
            else component["props"].get("value")
            for component in self._inputs
        ]
        call = client.parse_json(client.post_json(self._call_path, {"data": data}).body)
        body = self._fetch_result(call["event_id"])
        outputs = client.parse_json(body)
        if self._options.reply_path is not None:
            return [self._reader.read_document(outputs, body)]
        if self._output_index < 0:
            raise ModelError(
                f"{self.name} has no single Label output. Set --reply-path to the label or scores "
                f"among its outputs, such as [0].confidences: {client.sanitize_text(body)}"
            )
        output = outputs[self._output_index]
        if isinstance(output, dict) and output.keys() >= {"label", "confidences"}:
            output = output["confidences"] or output["label"]
        return [self._reader.read_document(output, body)]

    def _encode_image(self, image: Pixels, component: dict[str, Any]) -> Any:
        """Upload the file, as a browser does, unless a data URI gives the model the same pixels.

        Gradio re-encodes a data URI as lossy WebP for a `filepath` input, and does not convert it
        to the input's `image_mode`.
        """
        properties, encoder = component["props"], self._encoder
        is_same_mode = properties.get("image_mode") in (None, _IMAGE_MODES.get(len(image)))
        if component["type"] == "image" and properties.get("type") != "filepath" and is_same_mode:
            return {"url": encoder.data_uri_prefix + encoder.encode_base64(image)}
        part = encoder.encode_part(image)
        response = self._client.post_request(self._api_path + "/upload", {}, files={"files": part})
        (path,) = self._client.parse_json(response.body)
        file = {"path": path, "orig_name": part[0], "meta": {"_type": "gradio.FileData"}}
        return file if properties.get("file_count", "single") == "single" else [file]

    def _fetch_result(self, event_id: str) -> bytes:
        if not re.fullmatch(r"[\w-]+", event_id):
            raise ValueError("event_id is not an identifier")
        try:
            stream = self._client.get_request(f"{self._call_path}/{event_id}").body
        except (UnreachableError, ServerStartingError) as error:
            # The image was sent, so it stays counted.
            raise RetryableError(str(error)) from None
        result = _RESULT_PATTERN.search(stream)
        if result is None:
            raise RetryableError(f"The event stream of {self.name} ended without a result.")
        if result[1] == b"error":
            raise ModelError(f"{self.name} failed: {self._client.sanitize_text(result[2])}")
        return result[2]


def _get_root_path(client: HttpClient) -> str:
    return client.path.partition(API_PREFIX)[0].rstrip("/")
