"""The TensorFlow Serving REST API, which KServe's v1 protocol also implements."""

import re
from typing import Any

from pinprick.errors import InputError
from pinprick.models.options import ModelOptions
from pinprick.models.remote.base import (
    TENSOR_OPTIONS,
    InputMetadata,
    TensorEndpoint,
    match_path,
    resolve_input_format,
    select_input,
)
from pinprick.models.remote.client import HttpClient
from pinprick.models.remote.options import EndpointOptions
from pinprick.pixels import Pixels

TF_SERVING_PATH_PATTERN = re.compile(
    r"(?P<model>.*/v1/models/[^/:]+(/(versions|labels)/[^/:]+)?|.*(?=:predict))(:predict)?/?"
)

_NUMPY_DTYPES = {
    "DT_UINT8": "uint8",
    "DT_HALF": "float16",
    "DT_FLOAT": "float32",
    "DT_DOUBLE": "float64",
    "DT_STRING": "png",
}


class TfServingEndpoint(TensorEndpoint):
    runtime = "TensorFlow Serving"
    protocol_options = (*TENSOR_OPTIONS, "signature")

    def __init__(
        self, client: HttpClient, endpoint_options: EndpointOptions, model_options: ModelOptions
    ) -> None:
        model_path = match_path(client, TF_SERVING_PATH_PATTERN, "/v1/models/NAME")["model"]
        signature, inputs, version = endpoint_options.signature, [], None
        if model_metadata := client.fetch_metadata(model_path + "/metadata"):
            signatures = model_metadata["metadata"]["signature_def"]["signature_def"]
            if signature not in signatures:
                raise InputError(
                    f"--signature {signature!r} does not exist at {client.redacted_url}. "
                    f"Set it to one of {list(signatures)}."
                )
            inputs = [_parse_tensor_info(*item) for item in signatures[signature]["inputs"].items()]
            version = model_metadata.get("model_spec", {}).get("version")
        if (
            select_input(client.redacted_url, inputs, endpoint_options.input_name).dtype
            == "float16"
        ):
            raise InputError(
                f"--signature {signature!r} of {client.redacted_url} takes DT_HALF, which "
                "TensorFlow Serving's REST API cannot read from JSON. Export a signature with a "
                "float32 input, and select it with --signature."
            )
        input_format = resolve_input_format(
            client.redacted_url, inputs, endpoint_options, model_options
        )
        self._inference_path = model_path + ":predict"
        super().__init__(client, endpoint_options, input_format, signature, version)

    def _run_inference(self, batch: Pixels) -> Any:
        instances: Any
        if self._input_format.transform is None:
            instances = [{"b64": self._encoder.encode_base64(image)} for image in batch]
        else:
            instances = self._input_format.build_tensor(batch)
        if self._options.input_name is not None:
            instances = [{self._options.input_name: instance} for instance in instances]
        request = {"instances": instances}
        if self._options.is_set("signature"):
            request["signature_name"] = self._options.signature
        response = self._client.post_json(self._inference_path, request)
        predictions = self._client.parse_json(response.body)["predictions"]
        predictions = [
            self._select_row_output(row) if isinstance(row, dict) and row else row
            for row in predictions
        ]
        return predictions if self._input_format.has_batch_axis else [predictions]


def _parse_tensor_info(name: str, tensor: dict[str, Any]) -> InputMetadata:
    shape = [int(dimension["size"]) for dimension in tensor["tensor_shape"].get("dim", ())]
    return InputMetadata(name, _NUMPY_DTYPES.get(tensor["dtype"], tensor["dtype"]), shape or None)
