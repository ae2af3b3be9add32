"""Lazy loading of images and labels from every supported format into one `Dataset`."""

from pinprick.data.dataset import DataOptions, Dataset
from pinprick.data.loading import open_data

__all__ = ["DataOptions", "Dataset", "open_data"]
