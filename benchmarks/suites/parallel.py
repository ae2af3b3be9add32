"""Worker processes and Ray clusters: throughput, start-up, and recovery from kills."""

import json
import os
import random
import resource
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import psutil

import pinprick
from benchmarks.formatting import Rows, create_renderer
from benchmarks.models import RESNET18, ROBUST
from benchmarks.suite import BenchmarkConfig, Measurement, Suite, Table
from pinprick.models import Model
from pinprick.result import Result
from pinprick.runs.directory import read_run, read_sent_count

_PINPRICK = (sys.executable, "-m", "pinprick")
_RAY = (sys.executable, "-u", "-m", "ray.scripts.scripts")
_HEAD_ADDRESS, _NODE_ADDRESS = "10.77.0.1", "10.77.0.2"
_REPEAT_COUNT = 3
_SCORE_ROW_COUNT = 4096
_WAIT_TIMEOUT = 300


class FreeModel(Model):
    """Stands for an infinitely fast GPU. Its scores vary with the pixels, but its label is 0."""

    name = fingerprint = runtime = "free"
    is_accelerated = is_self_contained = True

    def __init__(self, class_count: int) -> None:
        self._scores = np.random.default_rng(0).random((_SCORE_ROW_COUNT, class_count), np.float32)
        self._scores[:, 0] += 5

    def predict_batch(self, batch: Any) -> Any:
        values = batch.reshape(len(batch), -1)
        return self._scores[values[:, :: values.shape[1] // 31].sum(axis=1) % _SCORE_ROW_COUNT]


def predict_checksum(batch: Any) -> Any:
    """Almost any perturbation of the top rows changes this label, so the first query succeeds."""
    return np.rint(batch[:, 0, :4] * 255).sum(axis=(1, 2)).astype(int)


def measure_run(*arguments: Any, **keywords: Any) -> tuple[np.ndarray, Result]:
    """Returns the wall-clock seconds, this process's CPU seconds and the workers'."""

    def read_clocks() -> np.ndarray:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return np.array([time.perf_counter(), time.process_time(), usage.ru_utime + usage.ru_stime])

    start = read_clocks()
    result = pinprick.evaluate(*arguments, **keywords)
    seconds = read_clocks() - start
    if not result.complete:
        raise RuntimeError(f"{result!r} is incomplete: {result.warnings}")
    return seconds, result


def measure_speedup(config: BenchmarkConfig) -> list[dict[str, Any]]:
    inputs = ROBUST.resolve_model(config), ROBUST.get_data_path(config)
    settings = {"eps": "2/255", "limit": config.select_size(200, 8)}
    settings["budget"] = config.select_size(500, 10)
    pinprick.evaluate(*inputs, limit=2, budget=2)  # Imports are not timed.
    variants = {
        "One core": {"workers": 1, "threads": 1},
        "`--workers 2`": {"workers": 2, "threads": 2},
        "Default, on two cores": {"threads": 2},
    }
    timings: dict[str, list[float]] = {name: [] for name in variants}
    expected = None
    # The variants alternate, so that a change in the machine's speed affects all of them.
    for name in list(variants) * config.select_size(_REPEAT_COUNT, 1):
        (seconds, *_), result = measure_run(*inputs, **settings, **variants[name])
        if (expected := expected or result.run.records) != result.run.records:
            raise RuntimeError(f"{variants[name]} changed a record")
        timings[name].append(seconds)
    return [
        {"name": name, "seconds": median(seconds), "queries": result.total_queries}
        for name, seconds in timings.items()
    ]


def build_speedup_rows(rows: list[dict[str, Any]]) -> Rows:
    for row in rows:
        rate, speedup = row["queries"] / row["seconds"], rows[0]["seconds"] / row["seconds"]
        yield [row["name"], f"{row['seconds']:.1f}", f"{rate:,.0f}", f"{speedup:.2f}"]


def measure_overheads(config: BenchmarkConfig) -> dict[str, float]:
    inputs = ROBUST.resolve_model(config), ROBUST.load_images(config, 2)
    startup_seconds = [
        measure_run(*inputs, budget=1, workers=2)[0][0]
        - measure_run(*inputs, budget=1, workers=1)[0][0]
        for _ in range(config.select_size(_REPEAT_COUNT, 1))
    ]
    images = RESNET18.load_images(config, config.select_size(600, 8))

    def measure_cpu_seconds(image_count: int) -> float:
        with TemporaryDirectory() as directory:
            settings = {"out": directory, "batch_size": 32, "workers": 2}
            return measure_run(predict_checksum, images[:image_count], **settings)[0][1]

    small_count = len(images) // 4
    measure_cpu_seconds(2)  # Imports are not timed.
    image_seconds = median(
        measure_cpu_seconds(len(images)) - measure_cpu_seconds(small_count)
        for _ in range(config.select_size(_REPEAT_COUNT, 1))
    )
    return {
        "startup": median(startup_seconds),
        "image": image_seconds / (len(images) - small_count),
    }


def build_overhead_rows(values: dict[str, float]) -> Rows:
    yield ["Starting two workers, wall-clock", f"{values['startup']:.2f} s"]
    yield ["The coordinator's CPU time per image", f"{1000 * values['image']:.2f} ms"]


def measure_supply(config: BenchmarkConfig) -> list[dict[str, Any]]:
    rows = []
    for side, image_count, class_count, attack, budget in (
        (32, 1024, 10, "square", 100),
        (32, 512, 10, "auto", 60),
        (224, 64, 1000, "square", 200),
        (224, 64, 1000, "auto", 60),
    ):
        shape = (config.select_size(image_count, 4), 3, side, side)
        images = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
        pinprick.evaluate(FreeModel(2), images[:1], budget=1, attack=attack)
        (short_seconds, short), (long_seconds, long) = (
            measure_run(FreeModel(class_count), images, budget=count, attack=attack, workers=2)
            for count in (2, budget)
        )
        query_count = long.total_queries - short.total_queries
        _, coordinator, worker = (long_seconds - short_seconds) / query_count
        rows.append({"attack": attack, "side": side, "worker": worker, "coordinator": coordinator})
    return rows


def build_supply_rows(rows: list[dict[str, Any]]) -> Rows:
    for row in rows:
        rates = (f"{1 / row[process]:,.0f}" for process in ("worker", "coordinator"))
        yield [f"`{row['attack']}`", f"{row['side']}x{row['side']}", *rates]


def build_command(config: BenchmarkConfig, output_directory: Path, *options: object) -> list[str]:
    command = [*_PINPRICK, "run", ROBUST.resolve_model(config), ROBUST.get_data_path(config)]
    command += ["--eps", "4/255", "--limit", 64, "--budget", 1000, "--batch-size", 8]
    command += ["--attack", "square"]
    return list(map(str, [*command, "--out", output_directory, *options]))


def start_command(
    cleanup: ExitStack, *command: object, stdout: int = subprocess.DEVNULL
) -> subprocess.Popen[bytes]:
    process = subprocess.Popen(list(map(str, command)), stdout=stdout)
    cleanup.enter_context(process)
    cleanup.callback(kill_process_tree, process)
    return process


def start_ray_node(cleanup: ExitStack, *command: object) -> subprocess.Popen[bytes]:
    process = start_command(cleanup, *command, stdout=subprocess.PIPE)
    if not any(b"Ray runtime started" in line for line in process.stdout or ()):
        raise RuntimeError(f"{process.args} did not start a node")
    return process


def kill_process_tree(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        parent = psutil.Process(process.pid)
        for member in [parent, *parent.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                member.kill()


def wait_until(condition: Callable[[], object], process: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + _WAIT_TIMEOUT
    while not condition():
        if process.poll() is not None or time.monotonic() > deadline:
            raise RuntimeError(f"{process.args} ended or timed out, with {process.returncode}")
        time.sleep(0.01)


def compare_runs(expected_directory: Path, directory: Path) -> dict[str, int]:
    expected, actual = read_run(expected_directory), read_run(directory)
    changed_count = 0
    for first, second in zip(expected.records, actual.records, strict=True):
        changed_count += first != second or (
            first.status == "fooled"
            and not np.array_equal(
                *(r.images.load_example(first.index) for r in (expected, actual))
            )
        )
    return {
        "changed": changed_count,
        "queries": expected.header.queries.total,
        "extra": actual.header.queries.total - expected.header.queries.total,
    }


def check_kills(config: BenchmarkConfig) -> dict[str, dict[str, int]]:
    """Kills are spread evenly over the run's queries; about one in three hits the coordinator."""
    kill_count, rng = config.select_size(20, 2), random.Random(0)
    with TemporaryDirectory() as directory, ExitStack() as cleanup:
        expected, output = Path(directory, "expected"), Path(directory, "killed")
        start_command(cleanup, *build_command(config, expected, "--workers", 1)).wait()
        interval = read_sent_count(expected) // (kill_count + 4)
        command = build_command(config, output, "--workers", 2)
        process, coordinator_kill_count = start_command(cleanup, *command), 0
        for index in range(kill_count):
            # Absolute targets, since the run could otherwise finish before the last kill.
            target = max((index + 1) * interval, read_sent_count(output) + interval // 4)
            wait_until(lambda target=target: read_sent_count(output) >= target, process)
            workers = psutil.Process(process.pid).children()
            if rng.random() < 1 / 3:
                process.kill()
                process, coordinator_kill_count = (
                    start_command(cleanup, *command),
                    coordinator_kill_count + 1,
                )
            else:
                rng.choice(workers).kill()
        process.wait()
        name = f"{kill_count} kills, {coordinator_kill_count} of them of the coordinator"
        return {name: compare_runs(expected, output)}


@contextmanager
def create_namespaces() -> Iterator[list[list[str]]]:
    """Two linked network namespaces with no route out. Yields a command prefix for each."""

    def run_ip(*arguments: str) -> None:
        subprocess.run(["ip", *arguments], check=True)

    names = [f"pinprick-{os.getpid()}-{role}" for role in ("head", "node")]
    with ExitStack() as cleanup:
        for name in names:
            run_ip("netns", "add", name)
            cleanup.callback(run_ip, "netns", "delete", name)
        peer = ("peer", "name", "eth0", "netns", names[1])
        run_ip("-n", names[0], "link", "add", "eth0", "type", "veth", *peer)
        for name, address in zip(names, (_HEAD_ADDRESS, _NODE_ADDRESS), strict=True):
            run_ip("-n", name, "address", "add", f"{address}/24", "dev", "eth0")
            run_ip("-n", name, "link", "set", "eth0", "up")
            run_ip("-n", name, "link", "set", "lo", "up")
        yield [["ip", "netns", "exec", name] for name in names]


def check_two_nodes(config: BenchmarkConfig) -> dict[str, dict[str, int]]:
    """Needs root and iproute2. Each node has one CPU, so each runs one worker."""
    with create_namespaces() as (on_head, on_node), ExitStack() as cleanup:
        directory = Path(cleanup.enter_context(TemporaryDirectory()))
        address, expected = f"{_HEAD_ADDRESS}:6379", directory / "expected"
        common = ["start", "--block", "--num-cpus=1", "--disable-usage-stats"]
        common += ["--object-store-memory=100000000", "--resources", json.dumps({"TPU": 0})]
        head_options = ["--head", "--include-dashboard=false", f"--temp-dir={directory}/ray"]
        head_options += [f"--node-ip-address={_HEAD_ADDRESS}"]
        head = start_ray_node(cleanup, *on_head, *_RAY, *common, *head_options)
        node_options = [f"--address={address}", f"--node-ip-address={_NODE_ADDRESS}"]
        node = start_ray_node(cleanup, *on_node, *_RAY, *common, *node_options)
        start_command(cleanup, *build_command(config, expected, "--workers", 1)).wait()

        def list_actors(process: subprocess.Popen[bytes]) -> list[psutil.Process]:
            with suppress(psutil.NoSuchProcess):
                children = psutil.Process(process.pid).children(recursive=True)
                return [child for child in children if "WorkerActor" in "".join(child.cmdline())]
            return []

        def run_on_cluster(ray_address: str, kills_node: bool) -> dict[str, int]:
            output = directory / "actual"
            shutil.rmtree(output, ignore_errors=True)
            options = ["--ray", ray_address, "--workers", 2]
            process = start_command(cleanup, *on_head, *build_command(config, output, *options))
            wait_until(lambda: list_actors(head) and list_actors(node), process)
            if kills_node:
                wait_until(lambda: 2 * read_sent_count(output) > read_sent_count(expected), process)
                kill_process_tree(node)
            if process.wait(_WAIT_TIMEOUT):
                raise RuntimeError(f"{process.args} exited with {process.returncode}")
            return compare_runs(expected, output)

        return {
            "Two nodes": run_on_cluster(address, False),
            "Two nodes, through `ray://`": run_on_cluster(f"ray://{_HEAD_ADDRESS}:10001", False),
            "Two nodes, one of them killed halfway": run_on_cluster(address, True),
        }


def build_recovery_rows(values: dict[str, dict[str, int]]) -> Rows:
    return [[n, r["changed"], f"{r['extra']:,} of {r['queries']:,}"] for n, r in values.items()]


_RECOVERY_COLUMNS = ["Run", "Records changed", "Extra queries"]
SUITE = Suite(
    "Workers and clusters",
    [
        Measurement("parallel-speedup", measure_speedup),
        Measurement("parallel-overheads", measure_overheads),
        Measurement("parallel-supply", measure_supply),
        Measurement("parallel-kills", check_kills),
        Measurement("parallel-two-nodes", check_two_nodes),
    ],
    [
        Table(
            "Two workers against one core",
            """`auto` on the robust CIFAR-10 model: 200 images, L∞ 2/255, budget 500. Times are
            medians of three, and include starting the workers.""",
            create_renderer(
                "parallel-speedup", ["Run", "Seconds", "Queries/s", "Speedup"], build_speedup_rows
            ),
        ),
        Table(
            "Fixed costs",
            """The time per image is for a saved run on a 224x224 array in which the first query
            succeeds. It includes the clean pass and writing both PNG files. Medians of three.""",
            create_renderer("parallel-overheads", ["Measure", "Time"], build_overhead_rows),
        ),
        Table(
            "Supply of candidates for a GPU",
            """Queries per CPU second, with a model that costs nothing and stays in the calling
            process. Start-up and the clean pass are subtracted.""",
            create_renderer(
                "parallel-supply", ["Attack", "Size", "A worker", "The caller"], build_supply_rows
            ),
        ),
        Table(
            "Kills",
            """`--workers 2` against an uninterrupted process: `square`, 64 images, budget 1000,
            batch 8. A killed coordinator is run again.""",
            create_renderer("parallel-kills", _RECOVERY_COLUMNS, build_recovery_rows),
        ),
        Table(
            "A Ray cluster",
            "The same run on two Ray nodes, each in its own network namespace.",
            create_renderer("parallel-two-nodes", _RECOVERY_COLUMNS, build_recovery_rows),
        ),
    ],
)
