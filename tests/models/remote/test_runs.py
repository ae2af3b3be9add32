"""End-to-end runs with server failures and process interruptions."""

import json
import multiprocessing
import os
import random
import signal
import time
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest

import pinprick
from pinprick.engine.querying.client import ModelClient
from pinprick.errors import InputError, ServerStartingError
from pinprick.runs.directory import read_run
from tests.models.remote.mocks import MockServer, make_linear_model, make_post_hook, write_response
from tests.synthetic_models import make_gray_images

IMAGES = make_gray_images(16, (3, 8, 8))
RUN_OPTIONS = {"attack": "square", "eps": "2/255", "budget": 60, "batch_size": 2}
MAX_IN_FLIGHT_QUERIES = 4 * RUN_OPTIONS["batch_size"]
RESUME_QUERY_COUNT = 8
"""The number of clean images that a resumed run queries again to detect a changed model."""


@pytest.fixture(scope="module")
def reference_run(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("clean")
    pinprick.evaluate(make_linear_model(), IMAGES, **RUN_OPTIONS, out=output_directory)
    run = read_run(output_directory)
    assert {"fooled", "not_found"} <= {record.status for record in run.records}
    return run


@pytest.fixture
def start_run():
    """Start a run in a subprocess, with the imports preloaded by the fork server."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pinprick.api", "pinprick.models.remote.protocols", "httpcore"])
    processes = []

    def start_process(url, **options):
        process = context.Process(
            target=pinprick.evaluate, args=(url, IMAGES), kwargs=RUN_OPTIONS | options
        )
        processes.append(process)
        process.start()
        return process

    yield start_process
    for process in processes:
        process.kill()
        process.join()


def wait_until_received(server, image_count, process):
    while server.images < image_count and process.is_alive():
        time.sleep(0.001)
    assert process.is_alive()


def assert_runs_equal(output_directory, reference_run):
    run = read_run(output_directory)
    assert run.records == reference_run.records
    for index in (record.index for record in run.records if record.status == "fooled"):
        assert np.array_equal(
            run.images.load_example(index), reference_run.images.load_example(index)
        )


@pytest.mark.parametrize(
    ("protocol", "options"),
    [("tf-serving", {}), ("huggingface", {}), ("png", {"reply_path": "result.best"})],
)
def test_each_protocol_matches_local_results(start_server, protocol, options):
    server, run_options = (
        start_server(),
        {"attack": "rays", "eps": "4/255", "budget": 30, "access": "label"},
    )
    local_result = pinprick.evaluate(make_linear_model(), IMAGES, **run_options)
    remote_result = pinprick.evaluate(
        server.get_url(protocol), IMAGES, protocol=protocol, **run_options, **options
    )
    assert local_result.success.any()
    assert np.array_equal(remote_result.adversarial, local_result.adversarial)
    assert np.array_equal(remote_result.queries, local_result.queries)
    assert remote_result.total_queries == server.images


def test_transient_failures_do_not_change_results(
    start_server, reference_run, tmp_path, monkeypatch
):
    monkeypatch.setattr("pinprick.engine.querying.client._INITIAL_BACKOFF", 0.001)
    server = start_server(fault_rate=0.2)
    options = {"timeout": 0.5, "concurrency": 16, "out": tmp_path}
    result = pinprick.evaluate(server.get_url("oip"), IMAGES, **RUN_OPTIONS, **options)
    assert set(server.injected_faults) == {"429", "503", "reset", "hang"}
    assert_runs_equal(tmp_path, reference_run)
    # On a stalled machine, a request can time out before the server has read it.
    assert server.images <= result.total_queries <= server.images + options["concurrency"]
    assert (
        result.query_counts["retries"] == result.total_queries - reference_run.header.queries.total
    )


def test_resuming_after_sigkill_does_not_change_results(
    start_server, start_run, reference_run, tmp_path
):
    server, rng = start_server(latency=0.002), random.Random(0)
    for _ in range(20):
        process = start_run(server.get_url("oip"), out=tmp_path)
        wait_until_received(server, server.images + rng.randint(1, 35), process)
        process.kill()
        process.join()
    result = pinprick.evaluate(server.get_url("oip"), IMAGES, **RUN_OPTIONS, out=tmp_path)
    assert_runs_equal(tmp_path, reference_run)
    assert server.images <= reference_run.header.queries.total + 20 * (
        MAX_IN_FLIGHT_QUERIES + RESUME_QUERY_COUNT
    )
    # A batch is counted just before it is sent, so a kill can only make the count too high.
    assert server.images <= result.total_queries <= server.images + 20 * MAX_IN_FLIGHT_QUERIES


def test_sigint_saves_in_flight_replies(start_server, start_run, reference_run, tmp_path):
    server = start_server(latency=0.01)
    process = start_run(server.get_url("oip"), out=tmp_path)
    wait_until_received(server, 100, process)
    os.kill(process.pid, signal.SIGINT)
    process.join()
    partial_result = pinprick.load(tmp_path)
    assert not partial_result.complete
    assert partial_result.total_queries == server.images
    server.latency = 0
    pinprick.evaluate(server.get_url("oip"), IMAGES, **RUN_OPTIONS, out=tmp_path)
    assert_runs_equal(tmp_path, reference_run)
    assert (
        server.images
        <= reference_run.header.queries.total + RESUME_QUERY_COUNT + RUN_OPTIONS["batch_size"]
    )


def test_run_stops_on_server_shutdown_and_resumes(reference_run, tmp_path):
    def stop_server(handler):
        if first_server.images > 150:
            first_server.__exit__()

    with MockServer(request_hook=stop_server) as first_server:
        partial_result = pinprick.evaluate(
            first_server.get_url("oip"), IMAGES, **RUN_OPTIONS, retries=1, out=tmp_path
        )
    assert not partial_result.complete
    assert "error" not in partial_result.status
    assert any("resume" in warning for warning in partial_result.warnings)
    with MockServer(port=first_server.port) as second_server:
        pinprick.evaluate(second_server.get_url("oip"), IMAGES, **RUN_OPTIONS, out=tmp_path)
    assert_runs_equal(tmp_path, reference_run)
    assert (
        first_server.images + second_server.images
        <= reference_run.header.queries.total + MAX_IN_FLIGHT_QUERIES + RESUME_QUERY_COUNT
    )


@pytest.mark.parametrize("max_queries", [100, 250])
def test_max_queries_includes_retries(start_server, tmp_path, monkeypatch, max_queries):
    monkeypatch.setattr("pinprick.engine.querying.client._INITIAL_BACKOFF", 0.001)
    server = start_server(fault_rate=0.3, faults=("429", "503", "reset"))
    for _ in range(2):
        result = pinprick.evaluate(
            server.get_url("oip"), IMAGES, **RUN_OPTIONS, max_queries=max_queries, out=tmp_path
        )
        assert not result.complete
        assert server.images == result.total_queries <= max_queries


def test_rate_and_concurrency_limits_are_enforced(start_server):
    server, start_time = start_server(latency=0.02), time.monotonic()
    run_options = RUN_OPTIONS | {"budget": 5, "batch_size": 1}
    pinprick.evaluate(server.get_url("oip"), IMAGES, **run_options, rate=100, concurrency=3)
    timestamps = [timestamp for timestamp, method, *_ in server.requests if method == "POST"]
    assert all(timestamp - start_time >= index / 100 for index, timestamp in enumerate(timestamps))
    assert 1 < server.max_in_flight <= 3


def test_retry_after_delays_next_request(start_server):
    def throttle_third_request(handler):
        if len(server.requests) == 3:
            write_response(handler, 429, b"", {"Retry-After": "1"})
            return True
        return False

    server, run_options = (
        start_server(request_hook=throttle_third_request),
        RUN_OPTIONS | {"budget": 1, "concurrency": 1},
    )
    assert pinprick.evaluate(
        server.get_url("png"), IMAGES, **run_options, reply_path="result.ranking"
    ).complete
    intervals = [later[0] - earlier[0] for earlier, later in pairwise(server.requests)]
    assert intervals[2] >= 1


def test_output_directory_is_locked_against_second_process(start_server, start_run, tmp_path):
    server = start_server(latency=0.05)
    process = start_run(server.get_url("oip"), out=tmp_path)
    wait_until_received(server, 1, process)
    with pytest.raises(InputError, match="Another process"):
        pinprick.evaluate(server.get_url("oip"), IMAGES, **RUN_OPTIONS, out=tmp_path)


def test_output_directory_contains_no_credentials(start_server, tmp_path):
    def revoke_token(handler):
        if server.images > 100:
            write_response(handler, 401, {"error": f"{handler.path} {handler.headers}"})
        return server.images > 100

    server = start_server(request_hook=revoke_token)
    np.savez(tmp_path / "images.npz", images=IMAGES)
    url = server.get_url("oip").replace("//", "//me:s3cr3t-one@") + "?key=s3cr3t-two"
    options = {"headers": {"X-Key": "s3cr3t-three"}, "out": tmp_path / "run"}
    result = pinprick.evaluate(url, tmp_path / "images.npz", **RUN_OPTIONS, **options)
    assert any("401" in warning for warning in result.warnings)
    assert read_run(tmp_path / "run").header.command
    files = [path for path in (tmp_path / "run").rglob("*") if path.is_file()]
    assert not [path for path in files if b"s3cr3t" in path.read_bytes()]


@pytest.mark.parametrize("method", ["GET", "POST"])
def test_cold_start_of_five_minutes_is_waited_for(
    start_server, reference_run, tmp_path, monkeypatch, caplog, method
):
    """The client's clock advances only when it sleeps."""
    clock = SimpleNamespace(seconds=0.0)

    def advance_clock(seconds):
        clock.seconds += seconds

    fake_time = SimpleNamespace(monotonic=lambda: clock.seconds, sleep=advance_clock)
    monkeypatch.setattr("pinprick.models.remote.startup.time", fake_time)
    monkeypatch.setattr("pinprick.models.remote.client.time", fake_time)
    monkeypatch.setattr(ModelClient, "_sleep_unless_stopped", staticmethod(advance_clock))
    rejected_methods = []

    def reject_while_starting(handler):
        if is_starting := clock.seconds < 300 and handler.command == method:
            rejected_methods.append(method)
            write_response(handler, 503, b"Scaling up")
        return is_starting

    server = start_server(request_hook=reject_while_starting)
    options = RUN_OPTIONS | {"concurrency": 1, "out": tmp_path}
    result = pinprick.evaluate(server.get_url("oip"), IMAGES, **options)
    assert_runs_equal(tmp_path, reference_run)
    assert 10 < len(rejected_methods) < 50
    rejected_image_count = RUN_OPTIONS["batch_size"] * rejected_methods.count("POST")
    assert result.total_queries == server.images + rejected_image_count
    messages = [text for text in caplog.messages if "Waiting for the server to start" in text]
    assert 10 <= len(messages) <= 21


def test_only_one_request_polls_a_starting_server(start_server, open_remote_model, image_batch):
    response = 503, b"", {"Retry-After": "300"}
    server = start_server(request_hook=make_post_hook(lambda _: response))
    model = open_remote_model(server.get_url("png"), reply_path="@")
    for expected_was_sent in (True, False, False):
        with pytest.raises(ServerStartingError) as raised:
            model.predict_batch(image_batch[:1])
        assert raised.value.was_sent == expected_was_sent
    assert len(server.requests) == 1


def test_startup_timeout_ends_the_wait(start_server):
    server = start_server(request_hook=make_post_hook(lambda _: (503, b"Scaling up")))
    with pytest.raises(InputError, match=r"--startup-timeout 0\.2 s.*Scaling up"):
        pinprick.evaluate(server.get_url("oip"), IMAGES, **RUN_OPTIONS, startup_timeout=0.2)


def test_explicit_startup_timeout_waits_for_refused_connection(start_server, monkeypatch):
    with MockServer() as stopped_server:
        pass
    servers = []
    monkeypatch.setattr(
        "pinprick.models.remote.startup._logger.warning",
        lambda *_: servers.append(start_server(port=stopped_server.port)),
    )
    options = RUN_OPTIONS | {"budget": 1, "retries": 0, "reply_path": "result.ranking"}
    result = pinprick.evaluate(stopped_server.get_url("png"), IMAGES, **options, startup_timeout=60)
    assert result.complete
    assert result.total_queries == servers[0].images


@pytest.mark.parametrize("status", [413, 429, 500])
def test_batch_too_large_for_server_is_split(
    start_server, reference_run, tmp_path, monkeypatch, status
):
    monkeypatch.setattr("pinprick.engine.querying.client._INITIAL_BACKOFF", 0.001)
    rejected_sizes = []

    def reject_batches(handler):
        size = len(json.loads(handler.body)["instances"]) if handler.command == "POST" else 0
        if size > 1:
            rejected_sizes.append(size)
            write_response(handler, status, {"error": "OOM when allocating tensor"})
        return size > 1

    server = start_server(request_hook=reject_batches)
    options = RUN_OPTIONS | {"batch_size": 8, "concurrency": 1, "out": tmp_path}
    result = pinprick.evaluate(server.get_url("tf-serving"), IMAGES, **options)
    assert_runs_equal(tmp_path, reference_run)
    assert result.total_queries == server.images + sum(rejected_sizes)
    assert 0 < sum(rejected_sizes) <= 3 * 3 * 8
