from concurrent.futures import ThreadPoolExecutor

import pytest

from pinprick.models.cache import ensure_cache_entry


def test_cache_builds_once_and_discards_partial_entries():
    build_calls = []

    def build_entry(directory):
        build_calls.append(directory)
        (directory / "part").write_text(str(len(build_calls)))
        if len(build_calls) == 1:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ensure_cache_entry("key", build_entry)
    with ThreadPoolExecutor(4) as pool:
        contents = pool.map(
            lambda _: (ensure_cache_entry("key", build_entry) / "part").read_text(), range(4)
        )
    assert list(contents) == ["2"] * 4 and len(build_calls) == 2
