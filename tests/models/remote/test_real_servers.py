"""CLI runs against real model servers, which tests/servers/install.sh installs."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest

import pinprick
from pinprick import demo
from pinprick.runs.directory import read_run

TESTS_DIRECTORY = Path(__file__).parents[2]
SERVERS_DIRECTORY = Path(
    os.environ.get("PINPRICK_TEST_SERVERS") or TESTS_DIRECTORY.parent / ".venv-servers"
)
SERVERS = {
    "mlserver": ("mlserver", "/v2/models/demo/ready"),
    "kserve": ("kserve", "/v2/models/demo/ready"),
    "mlflow": ("shared", "/ping"),
    "gradio": ("shared", "/config"),
    "bentoml": ("shared", "/readyz"),
}
"""The environment and the readiness path of each server."""
OFFLINE_ENVIRONMENT = {
    "BENTOML_DO_NOT_TRACK": "True",
    "DO_NOT_TRACK": "true",
    "GRADIO_ANALYTICS_ENABLED": "False",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "OTEL_SDK_DISABLED": "true",
}
RUN_OPTIONS = {"attack": "square", "eps": "40/255", "budget": 60, "limit": 12}


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until_ready(url, process, log_path):
    deadline = time.monotonic() + 180
    with httpx.Client(trust_env=False) as client:
        while process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if client.get(url).is_success:
                    return
            time.sleep(0.1)
    pytest.fail(f"The server did not start:\n{log_path.read_text()}")


@pytest.fixture(scope="module")
def running_servers(tmp_path_factory):
    """Map each server name to its root URL and a file whose size is its query count."""
    subprocess.run([TESTS_DIRECTORY / "servers/install.sh"], check=True)
    processes = {}
    with ExitStack() as stack:
        for name, (environment_name, _) in SERVERS.items():
            directory, port = tmp_path_factory.mktemp(name), find_free_port()
            (directory / "query_count").touch()
            environment = {
                "SERVED_MODEL": str(demo.MODEL),
                "QUERY_COUNT_FILE": str(directory / "query_count"),
                "BENTOML_HOME": str(directory),
                "GRADIO_TEMP_DIR": str(directory / "cache"),
            }
            process = subprocess.Popen(
                [
                    SERVERS_DIRECTORY.resolve() / environment_name / "bin/python",
                    TESTS_DIRECTORY / f"servers/run_{name}.py",
                    str(port),
                ],
                cwd=directory,
                env=os.environ | OFFLINE_ENVIRONMENT | environment,
                stdout=stack.enter_context((directory / "log").open("wb")),
                stderr=subprocess.STDOUT,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            processes[name] = f"http://127.0.0.1:{port}", process, directory
        for name, (root_url, process, directory) in processes.items():
            wait_until_ready(root_url + SERVERS[name][1], process, directory / "log")
            connections = psutil.Process(process.pid).net_connections("inet")
            assert {connection.laddr.ip.removeprefix("::ffff:") for connection in connections} == {
                "127.0.0.1"
            }
        yield {
            name: (root_url, directory / "query_count")
            for name, (root_url, _, directory) in processes.items()
        }


@pytest.fixture(scope="module")
def local_run(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("local")
    pinprick.evaluate(demo.MODEL, demo.IMAGES, **RUN_OPTIONS, out=output_directory)
    return read_run(output_directory)


@pytest.mark.parametrize(
    ("server_name", "path", "options"),
    [
        ("mlserver", "/v2/models/demo/infer", []),
        ("kserve", "/v2/models/demo", []),
        ("kserve", "/v2/models/demo", ["--no-binary"]),
        ("kserve", "/v1/models/demo:predict", []),
        ("mlflow", "", []),
    ],
)
def test_remote_run_matches_local_run(
    running_servers, local_run, tmp_path, server_name, path, options
):
    root_url, counter_path = running_servers[server_name]
    initial_count = counter_path.stat().st_size
    command = [sys.executable, "-m", "pinprick", "run", root_url + path, demo.IMAGES, *options]
    command += [
        *(f"--{name}={value}" for name, value in RUN_OPTIONS.items()),
        "--out",
        tmp_path,
        "--json",
    ]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr
    assert (
        json.loads(process.stdout)["total_queries"] == counter_path.stat().st_size - initial_count
    )

    remote_run = read_run(tmp_path)
    assert remote_run.records == local_run.records
    assert {"fooled", "not_found"} <= {record.status for record in local_run.records}
    for index in (record.index for record in local_run.records if record.status == "fooled"):
        assert np.array_equal(
            remote_run.images.load_example(index), local_run.images.load_example(index)
        )


@pytest.mark.parametrize("server_name", ["mlserver", "kserve"])
def test_unknown_model_name_is_rejected(running_servers, server_name):
    with pytest.raises(pinprick.InputError, match=r"404.*Check the URL"):
        pinprick.evaluate(
            running_servers[server_name][0] + "/v2/models/typo", demo.IMAGES, **RUN_OPTIONS
        )


SHORT_RUN_OPTIONS = {"attack": "square", "eps": "80/255", "budget": 6, "limit": 4}
LABEL_RUN_OPTIONS = SHORT_RUN_OPTIONS | {"attack": "weave", "access": "label"}
CLASS_NAMES = [f"c{index}" for index in range(10)]


@pytest.mark.parametrize(
    ("server_name", "path", "options"),
    [
        ("mlflow", "/unsigned/invocations", SHORT_RUN_OPTIONS),
        ("mlflow", "/named/invocations", SHORT_RUN_OPTIONS),
        ("mlflow", "/files", LABEL_RUN_OPTIONS),
        ("gradio", "", SHORT_RUN_OPTIONS),
        ("gradio", "/blocks/gradio_api/call/classify_path", SHORT_RUN_OPTIONS),
        ("gradio", "/blocks/gradio_api/call/classify_rgb", LABEL_RUN_OPTIONS),
        ("bentoml", "/classify", LABEL_RUN_OPTIONS),
        ("bentoml", "/score_files", SHORT_RUN_OPTIONS),
        ("bentoml", "/score_tensor", SHORT_RUN_OPTIONS),
    ],
)
def test_url_alone_gives_local_results(running_servers, server_name, path, options):
    root_url, counter_path = running_servers[server_name]
    initial_count = counter_path.stat().st_size
    with np.load(demo.IMAGES) as arrays:
        images = arrays["images"][: options["limit"]]
    expected = pinprick.evaluate(demo.MODEL, images, **options, threads=1)
    result = pinprick.evaluate(root_url + path, images, **options, classes=CLASS_NAMES)
    assert expected.success.any()
    assert result.status.tolist() == expected.status.tolist()
    assert np.array_equal(result.queries, expected.queries)
    assert np.array_equal(result.adversarial, expected.adversarial)
    assert result.total_queries == counter_path.stat().st_size - initial_count


def test_gradio_file_path_input_receives_exact_pixels(running_servers, open_remote_model):
    """As a data URI, the image would reach the model as a lossy WebP file."""
    image = np.random.default_rng(0).integers(0, 256, (1, 1, 28, 28), dtype=np.uint8)
    root_url, _ = running_servers["gradio"]
    model = open_remote_model(root_url + "/blocks/gradio_api/call/classify_path")
    (scores,) = model.predict_batch(image)
    (expected,) = open_remote_model(demo.MODEL).predict_batch(image)
    assert [scores[name] for name in CLASS_NAMES] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("server_name", "path", "expected_message"),
    [
        ("gradio", "/blocks", "one of .*/call/classify_path, .*/call/classify_rgb"),
        ("gradio", "/blocks/gradio_api/call/raise_error", "GPU quota is exceeded"),
        ("bentoml", "", "one of /classify, /score_files, /score_tensor"),
        ("bentoml", "/typo", "one of /classify"),
    ],
)
def test_unusable_api_is_rejected(running_servers, server_name, path, expected_message):
    url = running_servers[server_name][0] + path
    with pytest.raises(pinprick.InputError, match=expected_message):
        pinprick.evaluate(url, demo.IMAGES, limit=1)
