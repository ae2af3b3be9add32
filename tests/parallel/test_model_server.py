"""Workers that build candidates for a model in the calling process."""

import os
import threading

import numpy as np
import psutil
import pytest

import pinprick
from pinprick.errors import ModelError
from pinprick.models import Model, ModelOptions
from pinprick.parallel import dispatcher
from pinprick.parallel.worker_count import Timings, choose_worker_count
from pinprick.pixels import to_float
from tests.parallel.helpers import IMAGES, SETTINGS, assert_same_run
from tests.synthetic_models import CountingModel, make_linear_model


class LockedModel(CountingModel):
    """Cannot be pickled. Records its calling threads, and calls `on_batch` first."""

    def __init__(self, on_batch=lambda model, batch: None):
        super().__init__(make_linear_model((1, 8, 8)))
        self.lock, self.threads, self.on_batch = threading.Lock(), set(), on_batch

    def __call__(self, batch):
        self.threads.add(threading.get_ident())
        scores = super().__call__(batch)
        self.on_batch(self, batch)
        return scores


def list_workers():
    return [p for p in psutil.Process().children() if "run_local_worker" in " ".join(p.cmdline())]


def test_unpicklable_model_sees_every_query_and_outlives_its_workers(tmp_path):
    def kill_workers(model, batch):
        if model.images > 100 and not killed:
            killed.extend(list_workers())
            for process in killed:
                process.kill()

    killed = []
    model = LockedModel(kill_workers)
    pinprick.evaluate(LockedModel(), IMAGES, **SETTINGS, out=tmp_path / "a")
    result = pinprick.evaluate(model, IMAGES, **SETTINGS, out=tmp_path / "b", workers=2)
    assert len(killed) == 2
    assert_same_run(tmp_path / "a", tmp_path / "b")
    assert result.total_queries == model.images
    assert max(model.batch_sizes) == SETTINGS["batch_size"]
    assert model.threads == {threading.get_ident()}


def test_failing_image_fails_no_other_with_float_pixels_and_search_copy():
    def reject_first_image(model, batch):
        distances = np.abs(batch - IMAGES[0] / 255).max(axis=(1, 2, 3))
        if ((distances > 1e-4) & (distances < 5 / 255)).any():
            raise ValueError("rejected")

    settings = SETTINGS | {"pixels": "float", "batch_size": 16}
    expected, result = (
        pinprick.evaluate(
            LockedModel(), IMAGES, **settings, search_on=LockedModel(reject_first_image), workers=n
        )
        for n in (1, 2)
    )
    assert np.flatnonzero(result.status == "error").tolist() == [0]
    assert result.run.records == expected.run.records
    assert result.total_queries == expected.total_queries


class AsynchronousModel(Model):
    """Follows a GPU adapter's protocol, and runs out of memory above 6 images."""

    name = fingerprint = runtime = "asynchronous"
    is_accelerated = True

    def __init__(self):
        self.function = LockedModel()

    def predict_batch(self, batch):
        return self.start_batch(batch)()

    def start_batch(self, batch):
        scores = self.function(to_float(batch))
        if len(batch) > 6:
            raise ModelError("out of memory")
        return lambda: scores


def test_gpu_model_is_called_on_the_calling_thread_with_few_batch_sizes():
    model, settings = AsynchronousModel(), SETTINGS | {"batch_size": None}
    expected = pinprick.evaluate(LockedModel(), IMAGES, **settings)
    result = pinprick.evaluate(model, IMAGES, **settings, workers=2)
    assert result.run.records == expected.run.records
    assert result.total_queries == model.function.images
    assert set(model.function.batch_sizes) <= {1, 2, 3, 4, 6, 8, 12}
    assert model.function.threads == {threading.get_ident()}


@pytest.fixture
def eager_workers(monkeypatch):
    """Every run that may choose workers does so at its second batch."""
    monkeypatch.setattr(ModelOptions, "core_count", 2)
    monkeypatch.setattr("pinprick.engine.progress._REPORT_INTERVAL", 0)
    monkeypatch.setattr(dispatcher, "choose_worker_count", lambda *arguments: 2)
    start_processes = dispatcher._WorkerDispatcher._start_processes

    def start_and_wait(self, *arguments):
        start_processes(self, *arguments)
        self._pool.wait_until_ready()

    monkeypatch.setattr(dispatcher._WorkerDispatcher, "_start_processes", start_and_wait)


@pytest.mark.usefixtures("eager_workers")
def test_chosen_workers_take_over_without_repeating_a_query():
    worker_counts = set()
    model = LockedModel(lambda model, batch: worker_counts.add(len(list_workers())))
    expected = pinprick.evaluate(LockedModel(), IMAGES, **SETTINGS, workers=1)
    result = pinprick.evaluate(model, IMAGES, **SETTINGS)
    assert worker_counts == {0, 2}
    assert result.run.records == expected.run.records
    assert result.total_queries == expected.total_queries == model.images
    assert model.threads == {threading.get_ident()}


@pytest.mark.usefixtures("eager_workers")
def test_own_attack_stays_in_the_calling_process_by_default():
    process_ids = []

    def record_process(task, rng):
        process_ids.append(os.getpid())
        yield task.image + 1 / 255

    pinprick.evaluate(LockedModel(), IMAGES, **SETTINGS | {"attack": record_process})
    assert process_ids == [os.getpid()] * len(IMAGES)


@pytest.mark.parametrize(
    ("timings", "remaining_queries", "serves_model", "on_gpu", "expected"),
    [
        pytest.param((1, 1, 1.4, 0.4), 1e6, False, False, 16, id="small graph"),
        pytest.param((1, 1, 1.4, 0.4), 2e3, False, False, 0, id="short run"),
        pytest.param((1, 0.8, 12, 1), 1e6, False, False, 16, id="GIL contention"),
        pytest.param((1, 0.1, 2, 1), 1e6, False, False, 0, id="other programs' load"),
        pytest.param((1, 0.1, 16, 1), 1e6, False, False, 0, id="graph fills the cores"),
        pytest.param((1, 1, 1, 0.5), 1e6, True, False, 3, id="function"),
        pytest.param((1, 1, 1, 0.95), 1e6, True, False, 0, id="slow function"),
        pytest.param((0.2, 0.2, 0.2, 0.05), 1e4, True, True, 15, id="GPU"),
    ],
)
def test_worker_count_follows_timings(timings, remaining_queries, serves_model, on_gpu, expected):
    elapsed = Timings(*timings, query_count=1000)
    assert choose_worker_count(elapsed, remaining_queries, 16, serves_model, on_gpu) == expected
