"""Adapters that give every supported model format the same batch prediction interface."""

from pinprick.models.base import Model
from pinprick.models.loading import open_model
from pinprick.models.options import ModelOptions
from pinprick.models.wrappers import replicate_channels

__all__ = ["Model", "ModelOptions", "open_model", "replicate_channels"]
