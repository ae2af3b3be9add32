"""Adapters for models served over HTTP."""

from typing import TYPE_CHECKING

from pinprick.models.base import Model
from pinprick.models.remote.credentials import redact_url
from pinprick.models.remote.options import EndpointOptions

if TYPE_CHECKING:
    from pinprick.models.options import ModelOptions

__all__ = ["EndpointOptions", "open_endpoint", "redact_url"]


def open_endpoint(
    url: str, endpoint_options: EndpointOptions, model_options: "ModelOptions"
) -> Model:
    """Fetch the model's metadata and return its adapter. Sends no query."""
    # Imported lazily, so that a local run does not import httpx.
    from pinprick.models.remote.protocols import create_endpoint

    return create_endpoint(url, endpoint_options, model_options)
