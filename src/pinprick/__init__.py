"""Measure how easily an image classifier is fooled, by queries or by gradients."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pinprick.api import compare as compare
    from pinprick.api import evaluate as evaluate
    from pinprick.api import load as load
    from pinprick.api import sweep as sweep
    from pinprick.attacks.protocol import Answer as Answer
    from pinprick.attacks.protocol import Search as Search
    from pinprick.attacks.protocol import Task as Task
    from pinprick.attacks.protocol import attack as attack
    from pinprick.errors import InputError as InputError
    from pinprick.errors import RunStopped as RunStopped
    from pinprick.result import Result as Result
    from pinprick.result import SweepResult as SweepResult

# ONNX Runtime reports usage to its maker unless this is set before it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Names load on first use, so that `pinprick --help` does not wait for NumPy.
_MODULE_BY_NAME = {
    "compare": "api",
    "evaluate": "api",
    "load": "api",
    "sweep": "api",
    "Answer": "attacks.protocol",
    "Search": "attacks.protocol",
    "Task": "attacks.protocol",
    "attack": "attacks.protocol",
    "InputError": "errors",
    "RunStopped": "errors",
    "Result": "result",
    "SweepResult": "result",
}
__all__ = list(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'pinprick' has no attribute {name!r}")
    return getattr(import_module(f"pinprick.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return __all__
