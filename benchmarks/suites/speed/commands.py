"""Whole commands, each in a subprocess: start-up time, peak memory and report generation."""

import statistics
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.formatting import Rows, create_renderer
from benchmarks.models import RESNET20
from benchmarks.suite import BenchmarkConfig, Measurement, Table

_PINPRICK = (sys.executable, "-m", "pinprick")
_DISTINCT_IMAGE_COUNT = 50

# A child's ru_maxrss starts from its parent's, so a small intermediate process measures it.
_PEAK_KILOBYTES_SCRIPT = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
_STUB_MODEL_SOURCE = """
def predict_labels(batch):
    return (batch[:, 0, 0, 0] > batch[:, 0, 0, 1]).astype(int)
"""
_API_SCRIPT = """
import sys, pinprick
model, data, limit, out = sys.argv[1:]
print(pinprick.evaluate(model, data, limit=int(limit), out=out))
"""


def _run_command(directory: Path | str, *command: object) -> str:
    arguments = list(map(str, command))
    process = subprocess.run(arguments, cwd=directory, capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(f"{arguments} exited with {process.returncode}:\n{process.stderr}")
    return process.stdout


def _time_command(directory: Path | str, *command: object) -> float:
    start = time.perf_counter()
    _run_command(directory, *command)
    return time.perf_counter() - start


def measure_commands(config: BenchmarkConfig) -> dict[str, float]:
    model, data = RESNET20.resolve_model(config), RESNET20.get_data_path(config)
    limit, repeats = config.select_size(1000, 4), range(config.select_size(7, 1))
    with TemporaryDirectory() as directory:
        help_seconds = [_time_command(directory, *_PINPRICK, "--help") for _ in repeats]
        cli_command = [*_PINPRICK, "run", model, data, "--limit", limit, "--out", "cli"]
        api_command = [sys.executable, "-c", _API_SCRIPT, model, data, limit, "api"]
        return {
            "help": statistics.median(help_seconds),
            "demo": _time_command(directory, *_PINPRICK, "demo"),
            "cli": _time_command(directory, *cli_command),
            "api": _time_command(directory, *api_command),
        }


def _build_command_rows(values: dict[str, float]) -> Rows:
    return [
        ["`pinprick --help`, median of 7", f"{values['help']:.2f}"],
        ["`pinprick demo`", f"{values['demo']:.1f}"],
        ["`pinprick run`: ResNet-20, 1000 images, defaults", f"{values['cli']:.1f}"],
        ["The same through `pinprick.evaluate`", f"{values['api']:.1f}"],
    ]


def _write_images(directory: Path, image_count: int) -> None:
    """Images of constant blocks encode quickly, and decode to the same size as any others."""
    directory.mkdir()
    rng = np.random.default_rng(0)
    for index in range(image_count):
        path = directory / f"{index}.png"
        if index < _DISTINCT_IMAGE_COUNT:
            blocks = Image.fromarray(rng.integers(0, 256, (7, 7, 3), dtype=np.uint8))
            blocks.resize((224, 224), Image.Resampling.NEAREST).save(path)
        else:
            path.write_bytes((directory / f"{index % _DISTINCT_IMAGE_COUNT}.png").read_bytes())


def measure_large_runs(config: BenchmarkConfig) -> list[dict[str, Any]]:
    results = []
    command = [*_PINPRICK, "run", "stub.py:predict_labels", "images", "--budget", 2, "--out", "run"]
    for image_count in config.select_size((1000, 10_000), (4, 8)):
        with TemporaryDirectory() as directory_name:
            directory = Path(directory_name)
            _write_images(directory / "images", image_count)
            (directory / "stub.py").write_text(_STUB_MODEL_SOURCE, encoding="utf-8")
            output = _run_command(directory, sys.executable, "-c", _PEAK_KILOBYTES_SCRIPT, *command)
            results.append(
                {
                    "images": image_count,
                    "peak_mb": int(output) * 1024 / 1e6,
                    "report_seconds": _time_command(directory, *_PINPRICK, "report", "run"),
                    "report_mb": (directory / "run" / "report.html").stat().st_size / 1e6,
                }
            )
    return results


def _build_large_run_rows(values: list[dict[str, Any]]) -> Rows:
    format_specs = {"images": ",", "peak_mb": ".0f", "report_seconds": ".1f", "report_mb": ".1f"}
    return [[format(run[key], spec) for key, spec in format_specs.items()] for run in values]


CASES = [
    Measurement("speed-commands", measure_commands),
    Measurement("speed-large-runs", measure_large_runs),
]
TABLES = [
    Table(
        "Commands",
        "From process start to exit, including saving the run.",
        create_renderer("speed-commands", ["Command", "Seconds"], _build_command_rows),
    ),
    Table(
        "Large runs",
        """`pinprick run --out` on 224x224 PNG files, with budget 2 and a zero-cost model, so that
        the memory is pinprick's own. The report is then regenerated by a separate command.""",
        create_renderer(
            "speed-large-runs",
            ["Images", "Peak memory, MB", "`pinprick report`, seconds", "Report, MB"],
            _build_large_run_rows,
        ),
    ),
]
