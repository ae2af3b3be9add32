"""Choosing the batch size from throughput and from memory errors."""

from types import SimpleNamespace

import numpy as np
import pytest

from pinprick.engine.querying.batch_size import BatchSizeTuner
from pinprick.models import open_model
from tests.engine.step_models import (
    make_images,
    predict_step_label,
    run_evaluation,
)


@pytest.mark.parametrize(
    ("image_size", "speedup", "model_time_fraction", "expected_size"),
    [(32, 1.1, 1, 128), (224, 1.1, 1, 2), (224, 1.5, 1, 128), (224, 1.5, 0.2, 2)],
)
def test_batch_size_grows_only_if_speedup_justifies_memory(
    image_size, speedup, model_time_fraction, expected_size, monkeypatch
):
    """Each doubling of the batch size, up to 128, multiplies throughput by `speedup`."""
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr("pinprick.engine.querying.batch_size.time", clock)
    tuner = BatchSizeTuner(open_model(predict_step_label), 3 * image_size * image_size, None, None)
    for _ in range(500):
        clock.now += tuner.size / 100 / speedup ** np.log2(min(tuner.size, 128))
        tuner.record_success(tuner.size, model_time_fraction * clock.now)
    assert tuner.size == expected_size


def test_memory_error_reduces_batch_size_permanently():
    def predict_small_batch(batch):
        if len(batch) > 2:
            raise MemoryError
        return predict_step_label(batch)

    result = run_evaluation(predict_small_batch, make_images(*range(100, 110)))
    assert result.complete
    assert result.query_counts["retries"] <= 8 + 4 + 4
