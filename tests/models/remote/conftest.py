import os
from contextlib import ExitStack, closing

import numpy as np
import pytest

from pinprick.models import ModelOptions, open_model
from pinprick.models.remote import EndpointOptions
from tests.models.remote.mocks import MockServer


@pytest.fixture(autouse=True)
def _clear_environment(monkeypatch):
    """Unset the developer's tokens and proxies, so that requests to the mocks never use them."""
    for name in list(os.environ):
        is_credential = name in ("HF_TOKEN", "PINPRICK_TOKEN", "PINPRICK_HEADERS")
        if is_credential or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


@pytest.fixture
def start_server():
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(MockServer(**settings))


@pytest.fixture
def open_remote_model():
    def open_with_cleanup(url, model_options=None, classes=None, **endpoint_options):
        model = open_model(
            url,
            ModelOptions(**model_options or {}),
            EndpointOptions(**endpoint_options).bind_class_names(classes),
        )
        return stack.enter_context(closing(model))

    with ExitStack() as stack:
        yield open_with_cleanup


@pytest.fixture
def image_batch():
    return np.random.default_rng(1).integers(0, 256, (3, 3, 8, 8), dtype=np.uint8)
