import pytest

from pinprick.engine.search import runner


@pytest.fixture
def low_cache_hit_limit(monkeypatch):
    """End an attack sooner once it only repeats candidates, as it does in a small search space."""
    monkeypatch.setattr(runner, "_MAX_CONSECUTIVE_CACHE_HITS", 100)
