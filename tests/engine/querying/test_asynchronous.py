"""Scheduling for a model whose calls return before the replies are ready, as on a GPU."""

import numpy as np
import pytest

import pinprick
from pinprick.engine.querying.batch_size import BatchSizeTuner, round_batch_size
from pinprick.errors import ModelError
from pinprick.models.base import Model

IMAGES = np.random.default_rng(0).integers(0, 256, (100, 3, 64, 66), np.uint8)
WEIGHTS = np.random.default_rng(1).integers(-3, 4, (3 * 8 * 9, 3))
SETTINGS = {"attack": "square", "budget": 12, "eps": "16/255", "workers": 1}


class LinearModel(Model):
    name = fingerprint = runtime = "linear"
    is_self_contained = True

    def predict_batch(self, batch):
        features = batch[:, :, ::8, ::8].reshape(len(batch), -1).astype(int) - 128
        return (features @ WEIGHTS).astype(np.float32)


class AsynchronousModel(LinearModel):
    is_accelerated = True

    def __init__(self, check_start=lambda batch: None, check_wait=lambda batch: None):
        self.check_start, self.check_wait = check_start, check_wait
        self.batch_sizes, self.pending_count, self.max_pending_count = [], 0, 0

    def start_batch(self, batch):
        def wait_for_replies():
            self.pending_count -= 1
            self.check_wait(batch)
            return self.predict_batch(batch)

        self.batch_sizes.append(len(batch))
        self.check_start(batch)
        self.pending_count += 1
        self.max_pending_count = max(self.max_pending_count, self.pending_count)
        return wait_for_replies


@pytest.fixture(scope="module")
def expected():
    return pinprick.evaluate(LinearModel(), IMAGES, **SETTINGS)


def test_two_batches_overlap_in_few_sizes_and_records_are_unchanged(expected):
    model = AsynchronousModel()
    result = pinprick.evaluate(model, IMAGES, **SETTINGS)
    assert 10 < result.success.sum() < 90
    assert result.run.records == expected.run.records
    assert result.total_queries == sum(model.batch_sizes) == expected.total_queries
    assert (model.max_pending_count, model.pending_count) == (2, 0)
    assert set(model.batch_sizes) <= {1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96}


def test_few_queries_are_not_split_into_overlapping_batches():
    model = AsynchronousModel()
    assert pinprick.evaluate(model, IMAGES[:30], **SETTINGS).complete
    assert model.max_pending_count == 1


@pytest.mark.parametrize("stage", ["check_start", "check_wait"])
def test_out_of_memory_reduces_batch_size(stage, expected):
    def check_memory(batch):
        if len(batch) > 20:
            raise ModelError("out of memory")

    model = AsynchronousModel(**{stage: check_memory})
    result = pinprick.evaluate(model, IMAGES, **SETTINGS)
    assert result.run.records == expected.run.records
    assert result.total_queries == sum(model.batch_sizes) < expected.total_queries + 200


def test_interrupted_run_journals_the_batch_in_flight(expected, tmp_path):
    def interrupt_with_batch_in_flight(batch):
        if len(model.batch_sizes) > 8 and model.pending_count:
            raise KeyboardInterrupt

    model, resumed_model = AsynchronousModel(interrupt_with_batch_in_flight), AsynchronousModel()
    with pytest.raises(KeyboardInterrupt):
        pinprick.evaluate(model, IMAGES[:80], out=tmp_path, **SETTINGS)
    result = pinprick.evaluate(resumed_model, IMAGES[:80], out=tmp_path, **SETTINGS)
    assert result.queries.tolist() == expected.queries[:80].tolist()
    assert result.query_counts["retries"] == model.batch_sizes[-1]


@pytest.mark.parametrize(("side", "expected_size"), [(32, 1024), (224, 128), (4000, 1)])
def test_initial_batch_size_is_large(side, expected_size):
    assert BatchSizeTuner(AsynchronousModel(), 3 * side * side, None, None).size == expected_size


def test_rounding_keeps_two_thirds_of_a_batch():
    rounded = {size: round_batch_size(size) for size in range(1, 1025)}
    assert all(2 * size / 3 < result <= size for size, result in rounded.items())
    assert len(set(rounded.values())) == 20
