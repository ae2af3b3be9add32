"""Subprocess tests: file descriptors, signals, terminals and imports."""

import json
import os
import pty
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest

import pinprick

PRINTING_MODEL = """
import atexit, ctypes, os, sys

print("on import")
atexit.register(print, "at exit")

def model(batch):
    print("through Python")
    print("through the original stdout", file=sys.__stdout__)
    os.write(1, b"through the descriptor")
    ctypes.CDLL(None).printf(b"through C's buffer")
    return (batch.mean(axis=(1, 2, 3)) > 0.3).astype(int)
"""
SIGNALING_MODEL = """
import os, signal

query_count = 0

def model(batch):
    global query_count
    query_count += len(batch)
    if query_count > 60 and "SIGNAL" in os.environ:
        signal.raise_signal(signal.Signals[os.environ.pop("SIGNAL")])
    return (batch[:, 0, 14, 14] > 0.5).astype(int)
"""


@pytest.fixture
def unlabeled_dataset():
    with np.load("images.npz") as data:
        np.savez("unlabeled.npz", images=data["images"][:8])


def run_subprocess(
    line, *python_options, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **environment
):
    return subprocess.run(
        [sys.executable, *python_options, "-m", "pinprick", *line.split()],
        stdout=stdout,
        stderr=stderr,
        text=True,
        env=os.environ | environment,
        timeout=120,
    )


def get_imported_packages(process):
    return {line.split("|")[-1].strip().partition(".")[0] for line in process.stderr.splitlines()}


def test_help_imports_no_heavy_dependency():
    process = run_subprocess("run --help", "-X", "importtime")
    assert "--budget" in process.stdout
    assert "typer" in get_imported_packages(process)
    assert not get_imported_packages(process) & {
        "numpy",
        "pydantic",
        "PIL",
        "httpx",
        "onnxruntime",
        "jinja2",
    }


def test_demo_imports_no_extra_or_http_client():
    process = run_subprocess("demo", "-X", "importtime")
    assert process.returncode == 0
    assert "onnxruntime" in get_imported_packages(process)
    assert not get_imported_packages(process) & {"torch", "httpx", "matplotlib", "pandas", "ray"}


def test_installed_script_prints_version():
    script = Path(sys.executable).with_name("pinprick")
    output = subprocess.check_output([script, "--version"], text=True)
    assert output == f"pinprick {version('pinprick')}\n"


def test_model_output_does_not_corrupt_json(unlabeled_dataset):
    Path("printing.py").write_text(PRINTING_MODEL)
    process = run_subprocess(
        "run printing.py:model unlabeled.npz --budget 3 --json", PYTHONUNBUFFERED=""
    )
    assert json.loads(process.stdout)["images"] == 8
    assert all(text in process.stderr for text in ("on import", "at exit", "descriptor", "buffer"))


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_interrupted_run_exits_3_and_resumes(invoke_cli, unlabeled_dataset, name):
    Path("signaling.py").write_text(SIGNALING_MODEL)
    line = "run signaling.py:model unlabeled.npz --budget 40 --batch-size 4 --fail-under 0 --out"
    process = run_subprocess(f"{line} interrupted", SIGNAL=name)
    assert (process.returncode, process.stdout) == (3, "")
    assert "same command again to resume from interrupted" in process.stderr
    assert "Traceback" not in process.stderr
    assert not pinprick.load("interrupted").complete

    invoke_cli(f"{line} interrupted")
    invoke_cli(f"{line} uninterrupted")
    assert pinprick.load("interrupted").run.records == pinprick.load("uninterrupted").run.records


def test_terminal_shows_progress_bar_and_restores_cursor():
    master_fd, terminal_fd = pty.openpty()
    line = "run model.onnx images.npz --limit 4 --budget 5 --json"
    process = run_subprocess(
        line, stderr=terminal_fd, TERM="xterm", TTY_COMPATIBLE="1", TTY_INTERACTIVE="1"
    )
    os.close(terminal_fd)
    terminal_output = b""
    with suppress(OSError), open(master_fd, "rb", buffering=0) as master_file:  # noqa: PTH123
        while chunk := master_file.read(4096):
            terminal_output += chunk
    assert json.loads(process.stdout)["images"] == 4
    assert b"Attack: 4/4 images" in terminal_output
    assert terminal_output.rindex(b"\x1b[?25h") > terminal_output.rindex(b"\x1b[?25l")


def test_killed_run_leaves_no_earlier_verdict(invoke_run, unlabeled_dataset):
    invoke_run("--fail-under 0 --markdown gate.md")
    Path("signaling.py").write_text(SIGNALING_MODEL)
    process = run_subprocess(
        "run signaling.py:model unlabeled.npz --markdown gate.md", SIGNAL="SIGKILL"
    )
    assert process.returncode == -9
    assert "was killed" in Path("gate.md").read_text()


@pytest.mark.parametrize("package", ["typer", "numpy"])
def test_failed_import_exits_3_and_leaves_no_earlier_verdict(invoke_run, package):
    invoke_run("--fail-under 0 --markdown gate.md")
    # `python -m` puts the working directory first on the import path.
    Path(f"{package}.py").write_text("raise MemoryError")
    process = run_subprocess("run model.onnx images.npz --markdown gate.md")
    assert process.returncode == 3
    assert process.stderr.startswith("Stopped: out of memory")
    assert "out of memory" in Path("gate.md").read_text()


@pytest.mark.parametrize(
    ("line", "stream_names"),
    [
        ("--help", ["stdout"]),
        ("--version", ["stdout"]),
        ("attacks", ["stdout", "stderr"]),
        ("run --unknown", ["stderr"]),
    ],
)
def test_broken_pipe_exits_3(line, stream_names):
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    process = run_subprocess(line, **dict.fromkeys(stream_names, write_fd), PYTHONUNBUFFERED="")
    os.close(write_fd)
    assert process.returncode == 3
    assert process.stderr in (None, "Stopped: the output pipe was closed.\n")
