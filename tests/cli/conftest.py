import shlex
import shutil

import pytest
from typer.testing import CliRunner

from pinprick import demo
from pinprick.cli import app


@pytest.fixture(autouse=True)
def _enter_demo_directory(tmp_path, monkeypatch):
    shutil.copy(demo.MODEL, tmp_path)
    shutil.copy(demo.IMAGES, tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def invoke_cli():
    """Runs a command line in this process, and asserts its exit status."""

    def invoke_command(command_line, status=0):
        invocation = CliRunner().invoke(app, shlex.split(command_line), catch_exceptions=False)
        assert invocation.exit_code == status, invocation.output
        return invocation

    return invoke_command


@pytest.fixture
def invoke_run(invoke_cli):
    """Invokes a small run on the demo files, in which some attacks succeed and some fail."""
    base_command = "run model.onnx images.npz --eps 32/255 --limit 12 --budget 20"
    return lambda extra_arguments="", status=0: invoke_cli(
        f"{base_command} {extra_arguments}", status
    )
