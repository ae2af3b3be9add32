"""Prints CPU microseconds per query outside the model, for the `pinprick` on the import path.

It runs as a script and imports nothing from `benchmarks`, so that it can time another source tree.
"""

import json
import sys
import time
from typing import Any

import numpy as np

import pinprick
from pinprick.models.base import Model


class LinearModel(Model):
    """Its scores depend on every pixel, but class 0 always wins. It measures its own CPU time."""

    name = fingerprint = runtime = "linear"

    def __init__(self, value_count: int) -> None:
        weights = np.random.default_rng(0).standard_normal((value_count, 10), np.float32)
        self._weights = weights / np.float32(255 * value_count**0.5)
        self._bias = 100 * np.eye(10, dtype=np.float32)[0]
        self.cpu_seconds = 0.0

    def predict_batch(self, batch: Any) -> Any:
        start = time.process_time()
        scores = batch.reshape(len(batch), -1).astype(np.float32) @ self._weights + self._bias
        self.cpu_seconds += time.process_time() - start
        return scores


def measure_overhead(side: int, image_count: int, **settings: Any) -> float:
    images = np.random.default_rng(0).integers(0, 256, (image_count, 3, side, side), np.uint8)
    model, start = LinearModel(images[0].size), time.process_time()
    result = pinprick.evaluate(model, images, workers=1, **settings)
    return 1e6 * (time.process_time() - start - model.cpu_seconds) / result.total_queries


if __name__ == "__main__":
    runs = json.loads(sys.argv[1])
    for run in runs:
        measure_overhead(**run | {"image_count": 1, "budget": 3})  # Imports and compilation.
    print(json.dumps([measure_overhead(**run) for run in runs]))
