"""A run on several workers equals a single-process run."""

import os
import signal
import subprocess
import sys
import threading

import numpy as np
import psutil
import pytest
from PIL import Image

import pinprick
from pinprick.errors import InputError
from pinprick.parallel import pool
from pinprick.runs.directory import read_run
from tests.models.remote.mocks import MockServer
from tests.parallel.helpers import (
    IMAGES,
    SETTINGS,
    assert_same_run,
    count_logged_images,
    make_logging_model,
)
from tests.synthetic_models import make_gray_images, make_linear_model

UNGUARDED_SCRIPT = """
import os, signal, sys
import pinprick
from tests.parallel.helpers import IMAGES, SETTINGS, make_logging_model
from pathlib import Path

print("started", flush=True)
directory = Path(sys.argv[1])
model = make_logging_model(directory / "log")

def search_corners(task, rng):
    for step in range(task.budget):
        if step == 20 and (directory / "kill").exists():
            (directory / "kill").unlink(missing_ok=True)
            os.kill(os.getppid(), signal.SIGKILL)
        yield task.image + rng.choice([-1, 1], task.image.shape) * 12 / 255

settings = SETTINGS | {"attack": search_corners, "eps": "12/255", "workers": int(sys.argv[3])}
pinprick.evaluate(model, IMAGES, **settings, out=directory / sys.argv[2])
"""


def test_killed_worker_resends_at_most_one_batch(tmp_path):
    expected = pinprick.evaluate(
        make_logging_model(tmp_path / "a.log"), IMAGES, **SETTINGS, out=tmp_path / "a"
    )
    log_path = tmp_path / "b.log"
    result = pinprick.evaluate(
        make_logging_model(log_path, kill_threshold=60),
        IMAGES,
        **SETTINGS,
        out=tmp_path / "b",
        workers=2,
    )
    assert log_path.with_suffix(".killed").exists()
    assert_same_run(tmp_path / "a", tmp_path / "b")
    assert result.total_queries == count_logged_images(log_path)
    assert 0 < result.total_queries - expected.total_queries <= SETTINGS["batch_size"]


def test_targeted_run_receives_donors_without_output_directory(tmp_path):
    settings = {"attack": "hopskipjump", "targets": "random", "eps": "24/255", "budget": 60}
    expected = pinprick.evaluate(make_linear_model((1, 8, 8)), IMAGES, **settings)
    result = pinprick.evaluate(make_logging_model(tmp_path / "log"), IMAGES, **settings, workers=2)
    assert expected.success.any()
    assert np.array_equal(expected.adversarial, result.adversarial)
    assert np.array_equal(expected.distance, result.distance)
    assert expected.total_queries == result.total_queries == count_logged_images(tmp_path / "log")


def test_max_queries_rate_and_concurrency_hold_across_workers_with_faults(tmp_path):
    images = make_gray_images(12, (3, 8, 8))
    settings = SETTINGS | {"eps": "2/255", "batch_size": 1, "concurrency": 3}
    with MockServer(fault_rate=0.1, faults=("429", "reset"), latency=0.002) as server:
        url = server.get_url("oip")
        result = pinprick.evaluate(url, images, **settings, workers=2, rate=100, max_queries=200)
    assert not result.complete
    assert 100 < server.images == result.total_queries <= 200
    assert server.max_in_flight <= 3
    request_times = [time for time, method, *_ in server.requests if method == "POST"][20:]
    assert request_times[-1] - request_times[0] > 0.8 * len(request_times) / 100


def test_keyboard_interrupt_loses_no_reply(tmp_path):
    expected = pinprick.evaluate(
        make_logging_model(tmp_path / "a.log"), IMAGES, **SETTINGS, out=tmp_path / "a"
    )

    def interrupt_once(progress):
        if progress.queries > 60 and progress.done < progress.total and not interruptions:
            interruptions.append(progress.queries)
            raise KeyboardInterrupt

    interruptions, model = [], make_logging_model(tmp_path / "b.log")
    settings = SETTINGS | {"out": tmp_path / "b"}
    with pytest.raises(KeyboardInterrupt):
        pinprick.evaluate(model, IMAGES, **settings, workers=2, rate=100, progress=interrupt_once)
    assert pinprick.load(tmp_path / "b").total_queries == count_logged_images(tmp_path / "b.log")
    resumed = pinprick.evaluate(model, IMAGES, **settings)
    assert_same_run(tmp_path / "a", tmp_path / "b")
    # Resuming queries 8 clean images again to check that the model is unchanged.
    assert resumed.total_queries == expected.total_queries + 8


def test_worker_with_different_model_is_refused(tmp_path):
    source = tmp_path / "model.py"
    source.write_text(
        f"import os\nsign = 1 if os.getpid() == {os.getpid()} else -1\n"
        "def predict_scores(batch, sign=sign): return sign * 9 * batch[:, 0, 0, :3]\n"
    )
    with pytest.raises(InputError, match="not the model"):
        pinprick.evaluate(f"{source}:predict_scores", IMAGES, **SETTINGS, workers=2)


def test_unpicklable_attack_is_refused_before_any_query():
    lock, calls = threading.Lock(), []

    def search_with_lock(task, rng):
        with lock:
            yield task.image

    with pytest.raises(InputError, match="attack cannot be sent"):
        pinprick.evaluate(calls.append, IMAGES, attack=search_with_lock, workers=2)
    assert not calls


def test_unguarded_script_resumes_after_its_coordinator_is_killed(tmp_path):
    def run_script(output_name, worker_count):
        command = [sys.executable, tmp_path / "script.py", tmp_path, output_name, str(worker_count)]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        # The pipe closes only when the workers have exited too.
        return subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True)

    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    run_script("a", 1).check_returncode()
    expected_count = count_logged_images(tmp_path / "log")
    (tmp_path / "log").unlink()
    (tmp_path / "kill").touch()
    killed = run_script("b", 2)
    assert (killed.returncode, killed.stdout) == (-signal.SIGKILL, "started\n")
    run_script("b", 1).check_returncode()
    assert_same_run(tmp_path / "a", tmp_path / "b")
    # Each worker may end between counting a batch and journaling it. Resuming adds 8 probes.
    logged_count, slack = count_logged_images(tmp_path / "log"), 2 * SETTINGS["batch_size"]
    assert 0 <= pinprick.load(tmp_path / "b").total_queries - logged_count <= slack
    assert 0 <= logged_count - expected_count - 8 <= slack
    assert not list((tmp_path / "b").glob("journal-*"))


def test_cap_and_gate_give_the_single_process_records_with_image_files(tmp_path):
    (tmp_path / "images").mkdir()
    for index, image in enumerate(IMAGES):
        Image.fromarray(image[0]).save(tmp_path / "images" / f"{index}.png")
    model, children = make_logging_model(tmp_path / "log"), psutil.Process().children()
    settings = SETTINGS | {"targets": "random", "fail_under": 0.1, "eps": "6/255"}
    for cap in (250, None):
        expected, result = (
            pinprick.evaluate(
                model, tmp_path / "images", **settings, max_queries=cap, out=out, workers=workers
            )
            for workers, out in ((1, tmp_path / "a"), (2, tmp_path / "b"))
        )
        assert result.complete == (cap is None)
        assert result.run.records == expected.run.records
        assert result.query_counts == expected.query_counts
    assert any(record.untargeted_attempts for record in result.run.records)
    assert 2 * result.total_queries == count_logged_images(tmp_path / "log")
    originals = map(read_run(tmp_path / "b").images.load_original, range(len(IMAGES)))
    assert np.array_equal(list(originals), IMAGES[sorted(range(len(IMAGES)), key=str)])
    assert psutil.Process().children() == children


def test_attack_that_always_crashes_its_worker_stops_the_run(monkeypatch):
    monkeypatch.setattr(pool, "_MAX_LOSSES_WITHOUT_PROGRESS", -3)

    def exit_process(task, rng):
        yield os._exit(7)

    result = pinprick.evaluate(make_linear_model((1, 8, 8)), IMAGES, attack=exit_process, workers=2)
    assert not result.complete
    assert any("exited with status 7" in warning for warning in result.warnings)


def test_workers_load_attack_file_and_search_copy(tmp_path):
    source = tmp_path / "custom_attack.py"
    source.write_text(
        "def sample_signs(rng, shape): return rng.choice([-1, 1], shape)\n"
        "def search_corners(task, rng, *, step=0.0):\n"
        "    while True: yield task.image + step * sample_signs(rng, task.image.shape)\n"
    )
    model = make_linear_model((1, 8, 8))
    settings = SETTINGS | {
        "attack": f"{source}:search_corners",
        "options": {"step": 12 / 255},
        "eps": "12/255",
    }
    settings |= {"search_on": make_linear_model((1, 8, 8))}
    expected = pinprick.evaluate(model, IMAGES, **settings, out=tmp_path / "a")
    result = pinprick.evaluate(model, IMAGES, **settings, out=tmp_path / "b", workers=2)
    assert_same_run(tmp_path / "a", tmp_path / "b")
    assert result.total_queries == expected.total_queries


def test_criterion_in_a_closure_reaches_workers():
    def is_target_class(output, label):
        return output.label == target_class != label

    target_class, model = 1, make_linear_model((1, 8, 8))
    expected, result = (
        pinprick.evaluate(model, IMAGES, **SETTINGS, criterion=is_target_class, workers=workers)
        for workers in (1, 2)
    )
    assert expected.success.any()
    assert result.run.records == expected.run.records


def test_workers_find_a_tag_in_replies_that_list_only_the_top_tags():
    def list_top_tags(batch):
        is_bright = batch.mean(axis=(1, 2, 3)) > 0.51
        return [{"gray": 0.2, "bright": 0.9} if value else {"gray": 0.2} for value in is_bright]

    settings = {"tag": "bright", "classes": ["gray", "bright"], "eps": "32/255", "budget": 30}
    images = np.full((4, 3, 6, 6), 130, np.uint8)
    expected, result = (
        pinprick.evaluate(list_top_tags, images, workers=workers, **settings) for workers in (1, 2)
    )
    assert expected.success.any()
    assert result.run.records == expected.run.records
