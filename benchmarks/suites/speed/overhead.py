"""Time per query outside the model, for this source tree and another one in the same run."""

import io
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import pinprick
from benchmarks import REPOSITORY_ROOT
from benchmarks.formatting import Rows, create_renderer
from benchmarks.suite import BenchmarkConfig, Measurement, Table

_PROBE = Path(__file__).with_name("overhead_probe.py")
_REPEAT_COUNT = 3
_RUNS = [
    {"attack": attack, "access": access, "side": side, "image_count": count, "batch_size": count}
    for attack, access in (("weave", "label"), ("weave", "scores"), ("square", "scores"))
    for side, count in ((32, 32), (224, 4))
]


def _locate_sources(baseline: str, scratch_directory: Path) -> Path:
    """Return the `src` directory of `baseline`: a checkout, or else a git revision."""
    if (Path(baseline) / "src" / "pinprick").is_dir():
        return Path(baseline).resolve() / "src"
    archive = subprocess.check_output(["git", "archive", baseline, "src"], cwd=REPOSITORY_ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(scratch_directory, filter="data")
    return scratch_directory / "src"


def _run_probe(source_directory: Path, runs: list[dict[str, Any]]) -> list[float]:
    environment = os.environ | {"PYTHONPATH": str(source_directory), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-P", str(_PROBE), json.dumps(runs)]
    return json.loads(subprocess.check_output(command, env=environment))


def measure_overhead(config: BenchmarkConfig) -> dict[str, Any]:
    runs = [run | {"budget": config.select_size(300, 4)} for run in _RUNS]
    with TemporaryDirectory() as scratch_directory:
        trees = [Path(pinprick.__file__).parents[1]]
        if config.baseline:
            trees.append(_locate_sources(config.baseline, Path(scratch_directory)))
        # The trees alternate, so that a change in the machine's speed affects both.
        repeats = [
            [_run_probe(tree, runs) for tree in trees]
            for _ in range(config.select_size(_REPEAT_COUNT, 1))
        ]
    for index, run in enumerate(runs):
        run["microseconds"] = [
            median(repeat[tree][index] for repeat in repeats) for tree in range(len(trees))
        ]
    return {"baseline": config.baseline and Path(config.baseline).name, "runs": runs}


def _build_rows(values: dict[str, Any]) -> Rows:
    for run in values["runs"]:
        current, *baseline = run["microseconds"]
        row = [f"`{run['attack']}`", run["access"], "{side}x{side}".format(**run), f"{current:.0f}"]
        if baseline:
            row += [f"{baseline[0]:.0f} ({values['baseline']})", f"{current / baseline[0]:.2f}"]
        yield row


CASES = [Measurement("speed-overhead", measure_overhead)]
TABLES = [
    Table(
        "Time per query outside the model",
        """CPU time of a whole run in one process, minus that of its linear model: budget 300, on 32
        images of 32x32 or 4 of 224x224, as the median of three. `--baseline` names a checkout or
        git revision to time in the same run.""",
        create_renderer(
            "speed-overhead",
            ["Attack", "Access", "Size", "µs per query", "Baseline", "Ratio"],
            _build_rows,
        ),
    )
]
