"""Runs on a Ray cluster of one node, which binds to loopback."""

import logging
import os
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch

import pinprick
from pinprick import demo
from pinprick.parallel import ray_cluster
from pinprick.parallel.ray_cluster import ray
from pinprick.runs.directory import read_run
from tests.parallel.helpers import IMAGES, SETTINGS, assert_same_run, make_logging_model

# Despite its name, this makes Ray on any system bind to loopback, and not look for a route out.
LOOPBACK_ENVIRONMENT = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}


@pytest.fixture(scope="module")
def address():
    environment = LOOPBACK_ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    with ExitStack() as cleanup:
        cleanup.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        cleanup.enter_context(patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
        cleanup.callback(ray.shutdown)
        # Ray's API server and its search for TPUs would query cloud metadata addresses.
        with patch.dict(os.environ, environment), patch("ray._private.node.Node.start_api_server"):
            ray.init(
                "local",
                num_cpus=2,
                resources={"TPU": 0},
                include_dashboard=False,
                logging_level=logging.ERROR,
                log_to_driver=False,
            )
        yield ray.get_runtime_context().gcs_address


def test_workers_answer_every_query_and_one_is_replaced(address, tmp_path):
    pinprick.evaluate(
        make_logging_model(tmp_path / "a.log"), IMAGES, **SETTINGS, out=tmp_path / "a"
    )
    model = make_logging_model(tmp_path / "b.log", kill_threshold=60)
    result = pinprick.evaluate(model, IMAGES, **SETTINGS, out=tmp_path / "b", ray=address)
    assert (tmp_path / "b.killed").exists()
    assert_same_run(tmp_path / "a", tmp_path / "b")
    process_ids = (tmp_path / "b.log").read_text().split()
    assert str(os.getpid()) not in process_ids
    # The lost worker's last lease counts as sent.
    assert result.total_queries >= len(process_ids)
    assert np.array_equal(result.run.images.load_original(3), IMAGES[3])


def test_unschedulable_workers_stop_the_run(address, monkeypatch):
    monkeypatch.setattr(ray_cluster, "SCHEDULING_TIMEOUT", 0.2)
    surrogate = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(28 * 28, 10))
    options = {"surrogates": [surrogate], "search_on": demo.MODEL, "device": "cuda"}
    # Neither this process nor the cluster has a GPU, and only the workers need one.
    with pytest.raises(pinprick.RunStopped, match="2 pending workers needs CPU=1 and GPU=1"):
        pinprick.evaluate(demo.MODEL, demo.IMAGES, ray=address, workers=2, **options)


def test_command_matches_single_process_and_logs_no_token(address, tmp_path):
    settings = {"attack": "square", "eps": "40/255", "budget": 40, "limit": 12}
    expected = pinprick.evaluate(demo.MODEL, demo.IMAGES, **settings)
    command = [sys.executable, "-m", "pinprick", "run", demo.MODEL, demo.IMAGES]
    command += [f"--{name}={value}" for name, value in settings.items()]
    # Ray would log the command line, where a header or URL may hold a token.
    command += ["--ray", address, "--out", tmp_path / "run", "--markdown", tmp_path / "s3cr3t.md"]
    completed = subprocess.run(
        command, env=os.environ | LOOPBACK_ENVIRONMENT, capture_output=True, text=True
    )
    assert completed.returncode == 0, completed.stderr
    assert read_run(tmp_path / "run").records == expected.run.records
    assert read_run(tmp_path / "run").header.queries == expected.run.header.queries
    log_directory = Path(ray._private.worker._global_node.get_logs_dir_path())
    files = [path for path in log_directory.rglob("*") if path.is_file()]
    assert files
    assert not [path for path in files if b"s3cr3t" in path.read_bytes()]
