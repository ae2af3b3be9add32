import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import onnxruntime
import pytest

from pinprick.errors import InputError
from pinprick.models.onnx.sessions import AdaptiveThreading, open_session


@pytest.mark.parametrize(
    ("error", "min_seconds", "expected_call_count"), [(0, 0, 4), (1e-6, 0, 1), (0, 1e9, 0)]
)
def test_multithreading_requires_slow_calls_and_identical_outputs(
    error, min_seconds, expected_call_count
):
    calls = []
    run_inference = AdaptiveThreading(
        np.negative, lambda: lambda x: calls.append(x) or error - x, min_seconds
    )
    assert [run_inference(np.ones(1))[0] for _ in range(6)] == [-1] * 6
    assert len(calls) == expected_call_count


def test_concurrent_calls_stay_single_threaded():
    barrier, opened = threading.Barrier(2, timeout=60), []
    run_inference = AdaptiveThreading(
        lambda x: barrier.wait(), lambda: opened.append(True), min_seconds=0
    )
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run_inference, np.ones((10, 1))))
    assert not opened


def test_gpu_libraries_are_preloaded_before_the_session_opens(monkeypatch, capsys):
    providers = ["CUDAExecutionProvider"]
    library = Mock(SessionOptions=onnxruntime.SessionOptions)
    library.get_available_providers.return_value = providers
    library.InferenceSession.return_value.get_providers.return_value = providers
    library.preload_dlls.side_effect = lambda: print("Failed to load")
    monkeypatch.setattr("pinprick.models.onnx.sessions.onnxruntime", library)
    open_session(b"", device="cuda")
    names = [name for name, *_ in library.method_calls]
    assert names.index("preload_dlls") < names.index("InferenceSession")
    assert capsys.readouterr() == ("", "Failed to load\n")


def test_mps_is_rejected():
    with pytest.raises(InputError, match="device='mps' is for PyTorch models"):
        open_session(b"", device="mps")
