"""Hugging Face's image classification task."""

from typing import Any

from pinprick.labels import is_empty_reply
from pinprick.models.options import ModelOptions
from pinprick.models.outputs import parse_ranked_scores
from pinprick.models.remote.base import FileEndpoint
from pinprick.models.remote.client import HttpClient
from pinprick.models.remote.options import EndpointOptions
from pinprick.pixels import Pixels


class HuggingFaceEndpoint(FileEndpoint):
    runtime = "Hugging Face endpoint"
    protocol_options = ("top_k",)

    def __init__(
        self, client: HttpClient, endpoint_options: EndpointOptions, model_options: ModelOptions
    ) -> None:
        super().__init__(client, endpoint_options, model_options, endpoint_options.top_k)

    def _run_inference(self, batch: Pixels) -> Any:
        (image,) = batch
        request = {
            "inputs": self._encoder.encode_base64(image),
            "parameters": {"top_k": self._options.top_k},
        }
        entries = self._client.parse_json(self._client.post_json(self._client.path, request).body)
        return [None if is_empty_reply(entries) else parse_ranked_scores(entries)]
