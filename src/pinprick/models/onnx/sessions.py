"""ONNX Runtime sessions, and the per-call choice between one thread and all cores."""

import sys
import threading
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from pinprick.errors import InputError

type Graph = Path | bytes
"""A file, or a serialized graph with embedded weights."""
type InferenceFunction = Callable[[NDArray[Any]], Any]
"""Maps a graph's input to its output. Thread-safe."""

_MIN_MULTITHREADED_SECONDS = 0.003
"""Single-threaded duration below which waking the thread pool costs more than it saves."""


def open_session(graph: Graph, thread_count: int = 1, device: str | None = None) -> Any:
    onnxruntime.disable_telemetry_events()
    session_options = onnxruntime.SessionOptions()
    session_options.intra_op_num_threads = thread_count
    session_options.log_severity_level = 4  # Failures are also raised as exceptions.
    # Spin-waiting threads would compete with the attacks for CPU time.
    session_options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(
        graph, session_options, providers=_select_providers(device), enable_fallback=False
    )
    if device not in (None, "cpu") and "CUDAExecutionProvider" not in session.get_providers():
        raise InputError(
            f"device={device!r}: ONNX Runtime could not initialize CUDA. Check the CUDA libraries."
        )
    return session


def _select_providers(device: str | None) -> list[Any]:
    if device is None or device == "cpu":
        return ["CPUExecutionProvider"]
    if device == "mps":
        raise InputError(
            f"device={device!r} is for PyTorch models; ONNX Runtime runs on 'cpu', 'cuda' or "
            "'cuda:N'. Leave out the option device."
        )
    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        raise InputError(
            f"device={device!r}: this ONNX Runtime build has no CUDA support. Replace the package "
            "onnxruntime with onnxruntime-gpu, or leave out the option device."
        )
    # CUDA and cuDNN may be installed as Python packages, which are not on the library path.
    with redirect_stdout(sys.stderr):  # It prints its failures, and stdout may hold --json.
        onnxruntime.preload_dlls()
    cuda_options = {
        "device_id": int(device.partition(":")[2] or 0),
        "use_tf32": 0,
        # The default benchmarks every algorithm for each new batch size.
        "cudnn_conv_algo_search": "HEURISTIC",
    }
    return [("CUDAExecutionProvider", cuda_options), "CPUExecutionProvider"]


def bind_session(session: Any, output_name: str) -> InferenceFunction:
    input_name, output_names = session.get_inputs()[0].name, [output_name]
    return lambda inputs: session.run(output_names, {input_name: inputs})[0]


class AdaptiveThreading:
    """Runs concurrent calls on one core each, and a slow call with no concurrent ones on all cores.

    Independent batches need no synchronization, so they have higher throughput than one
    multithreaded batch. At the end of a run, however, only one batch remains.
    """

    def __init__(
        self,
        single_threaded: InferenceFunction,
        open_multithreaded: Callable[[], InferenceFunction],
        min_seconds: float = _MIN_MULTITHREADED_SECONDS,
    ) -> None:
        self._single_threaded, self._min_seconds = single_threaded, min_seconds
        self._open_multithreaded: Callable[[], InferenceFunction] | None = open_multithreaded
        self._multithreaded: InferenceFunction | None = None
        self._seconds_per_image = 0.0
        self._lock = threading.Lock()
        self._active_call_count = 0
        self._serial_call_count = 0

    def __call__(self, inputs: NDArray[Any]) -> Any:
        with self._lock:
            self._active_call_count += 1
            self._serial_call_count = (
                self._serial_call_count + 1 if self._active_call_count == 1 else 0
            )
            # The first call of a concurrent burst also looks serial, so require three in a row.
            use_all_cores = (
                self._serial_call_count > 2
                and self._seconds_per_image * len(inputs) >= self._min_seconds
            )
        try:
            if use_all_cores and self._multithreaded:
                return self._multithreaded(inputs)
            start_time = time.perf_counter()
            output = self._single_threaded(inputs)
            # The minimum is the measurement least affected by other load.
            seconds = (time.perf_counter() - start_time) / len(inputs)
            self._seconds_per_image = min(seconds, self._seconds_per_image or seconds)
            if use_all_cores:
                self._try_multithreading(inputs, output)
            return output
        finally:
            with self._lock:
                self._active_call_count -= 1

    def _try_multithreading(self, inputs: NDArray[Any], expected: Any) -> None:
        """Enable it only if its output is bit-identical, so that timing cannot change a result."""
        open_function, self._open_multithreaded = self._open_multithreaded, None
        if open_function and np.array_equal((function := open_function())(inputs), expected):
            self._multithreaded = function
