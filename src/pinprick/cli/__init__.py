"""The `pinprick` command.

Its modules import the rest of the package inside functions, so that `--help` starts quickly.
"""

import signal
import sys
from importlib import import_module
from typing import Any

from pinprick.cli.process import exit_on_error, reserve_stdout


def __getattr__(name: str) -> Any:
    """Loads `app` on first use, so that `main` also handles a failure to import Typer."""
    if name != "app":
        raise AttributeError(f"module 'pinprick.cli' has no attribute {name!r}")
    return import_module("pinprick.cli.commands").app


def main() -> None:
    # CI runners and batch schedulers stop jobs with SIGTERM; save the run as on Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with exit_on_error(sys.argv[1:]), reserve_stdout():
        __getattr__("app")(prog_name="pinprick")
