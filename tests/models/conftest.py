import numpy as np
import pytest


@pytest.fixture(autouse=True)
def isolate_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PINPRICK_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def uint8_images():
    return np.random.default_rng(0).integers(0, 256, (6, 3, 8, 10), dtype=np.uint8)
