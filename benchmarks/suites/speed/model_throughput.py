"""The throughput of the model alone, which is the upper bound for any attack."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import onnxruntime

from pinprick.pixels import Image


def find_max_throughput(onnx_path: Path, images: Image, trial_seconds: float) -> dict[str, Any]:
    """Search batch sizes up to `len(images)`, and every even split of cores between sessions."""
    core_count = os.cpu_count() or 1
    trials = []
    for session_count in (n for n in range(1, core_count + 1) if core_count % n == 0):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = thread_count = core_count // session_count
        sessions = [onnxruntime.InferenceSession(onnx_path, options) for _ in range(session_count)]
        for batch_size in (2**power for power in range(len(images).bit_length())):
            rate = _measure_total_rate(sessions, images[:batch_size], trial_seconds)
            trials.append(
                {"rate": rate, "batch": batch_size, "calls": session_count, "threads": thread_count}
            )
    return max(trials, key=lambda trial: trial["rate"])


def _measure_total_rate(sessions: list[Any], batch: Image, trial_seconds: float) -> float:
    def measure_session_rate(session: Any) -> float:
        inputs = {session.get_inputs()[0].name: batch}
        session.run(None, inputs)
        start, image_count = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < trial_seconds:
            session.run(None, inputs)
            image_count += len(batch)
        return image_count / elapsed

    with ThreadPoolExecutor(len(sessions)) as pool:
        return sum(pool.map(measure_session_rate, sessions))
