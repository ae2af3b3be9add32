"""Selects and constructs the protocol adapter for a URL."""

from contextlib import ExitStack
from typing import Any
from urllib.parse import SplitResult

from pinprick.errors import InputError, RunStopped
from pinprick.models.options import ModelOptions
from pinprick.models.remote.base import SCHEMA_ERRORS, Endpoint
from pinprick.models.remote.bentoml import BentomlEndpoint, fetch_bentoml_routes
from pinprick.models.remote.client import HttpClient
from pinprick.models.remote.credentials import is_hugging_face_url, parse_url
from pinprick.models.remote.generic import FieldEndpoint, TemplateEndpoint
from pinprick.models.remote.gradio import API_PREFIX, GradioEndpoint, fetch_gradio_config
from pinprick.models.remote.hugging_face import HuggingFaceEndpoint
from pinprick.models.remote.mlflow import MlflowEndpoint, is_mlflow_server
from pinprick.models.remote.oip import OIP_PATH_PATTERN, OipEndpoint
from pinprick.models.remote.options import EndpointOptions, ProtocolName
from pinprick.models.remote.tf_serving import TF_SERVING_PATH_PATTERN, TfServingEndpoint

_ADAPTER_CLASSES: dict[ProtocolName, Any] = {
    "oip": OipEndpoint,
    "tf-serving": TfServingEndpoint,
    "mlflow": MlflowEndpoint,
    "gradio": GradioEndpoint,
    "bentoml": BentomlEndpoint,
    "huggingface": HuggingFaceEndpoint,
    "png": FieldEndpoint,
    "template": TemplateEndpoint,
}


def create_endpoint(
    url: str, endpoint_options: EndpointOptions, model_options: ModelOptions
) -> Endpoint:
    url_parts = parse_url(url)
    protocol = endpoint_options.protocol or _infer_protocol(url_parts, endpoint_options)
    client = HttpClient(url_parts, endpoint_options)
    with ExitStack() as cleanup:
        cleanup.callback(client.close)
        try:
            protocol = protocol or _detect_server(client)
            _check_options(protocol, endpoint_options)
            model = _ADAPTER_CLASSES[protocol](client, endpoint_options, model_options)
        except (InputError, RunStopped) as error:
            # The message may contain server metadata.
            message = client.sanitize_text(error, max_length=1000)
        except SCHEMA_ERRORS as error:
            message = (
                f"The metadata of {client.redacted_url} does not match the {protocol or 'bentoml'} "
                f"schema: {client.sanitize_text(repr(error))}. Check the URL and --protocol."
            )
        else:
            cleanup.pop_all()
            return model
    raise InputError(message)


def _infer_protocol(url: SplitResult, options: EndpointOptions) -> ProtocolName | None:
    if options.request_template is not None:
        return "template"
    if f"{API_PREFIX}/" in url.path:
        return "gradio"
    if any(map(options.is_set, FieldEndpoint.protocol_options)):
        return "png"
    if OIP_PATH_PATTERN.fullmatch(url.path):
        return "oip"
    if TF_SERVING_PATH_PATTERN.fullmatch(url.path):
        return "tf-serving"
    if url.path.rstrip("/").endswith("/invocations"):
        return "mlflow"
    return "huggingface" if is_hugging_face_url(url) else None


def _detect_server(client: HttpClient) -> ProtocolName:
    """Recognize a server by its metadata routes, which costs no query."""
    if fetch_gradio_config(client):
        return "gradio"
    if fetch_bentoml_routes(client):
        return "bentoml"
    return "mlflow" if is_mlflow_server(client) else "png"


def _check_options(protocol: ProtocolName, options: EndpointOptions) -> None:
    for other_class in _ADAPTER_CLASSES.values():
        for name in other_class.protocol_options:
            if options.is_set(name) and name not in _ADAPTER_CLASSES[protocol].protocol_options:
                # A template may contain a credential.
                value = "" if name == "request_template" else f"={getattr(options, name)!r}"
                raise InputError(
                    f"{name}{value} does not apply to the protocol {protocol}. Remove the option, "
                    "or set another --protocol."
                )
