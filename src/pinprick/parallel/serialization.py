"""Pickling what workers need, including code from a script, a notebook or a closure."""

import io
import pickle
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

from pinprick.attacks import registry
from pinprick.attacks.protocol import Attack

_OWN_PACKAGES = {"pinprick", "numpy", "scipy", "pydantic", "PIL", "cloudpickle"}
_OWN_PACKAGES |= sys.stdlib_module_names - {"__main__"}
_LOCK_TYPE = type(threading.Lock())


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, visit_module: Callable[[str], None]) -> None:
        """`visit_module` receives each third-party or user module before its code is pickled."""
        super().__init__(file)
        self._visit_module = visit_module

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Attack) and is_built_in(value):
            return registry.get_attack, (value.name,)
        if isinstance(value, FunctionType | type | ModuleType):
            name = value.__name__ if isinstance(value, ModuleType) else value.__module__ or ""
            if name.partition(".")[0] not in _OWN_PACKAGES:
                self._visit_module(name)
        return super().reducer_override(value)


class _OwnCodePickler(_Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, _LOCK_TYPE):
            return threading.Lock, ()  # Each of pinprick's locks guards one process's threads.
        return super().reducer_override(value)


def is_built_in(attack: Attack) -> bool:
    return attack.name in registry.BUILT_IN and registry.get_attack(attack.name) is attack


def pickle_value(value: Any) -> bytes:
    """The user's own modules are pickled by value if possible.

    Importing one again would lose what the caller has assigned to its globals, such as weights.
    """
    try:
        return _pickle_with_modules(value, _is_user_module)
    except Exception:  # `__reduce__` may raise anything.
        return _pickle_with_modules(value, lambda module: not _is_importable(module))


def pickle_own_code(value: Any) -> bytes | None:
    """None if `value` cannot be pickled, or refers to a user's or another library's code."""

    def reject_module(name: str) -> None:
        raise pickle.PicklingError(name)

    try:
        _OwnCodePickler(file := io.BytesIO(), reject_module).dump(value)
    except Exception:
        return None
    return file.getvalue()


def _pickle_with_modules(value: Any, is_by_value: Callable[[ModuleType], bool]) -> bytes:
    def register_module(name: str) -> None:
        module = sys.modules.get(name)
        is_new = name not in cloudpickle.list_registry_pickle_by_value()
        if module is not None and is_new and is_by_value(module):
            cloudpickle.register_pickle_by_value(module)
            cleanup.callback(cloudpickle.unregister_pickle_by_value, module)

    with ExitStack() as cleanup:
        _Pickler(file := io.BytesIO(), register_module).dump(value)
    return file.getvalue()


def _is_user_module(module: ModuleType) -> bool:
    path = Path(getattr(module, "__file__", None) or "")
    return path.suffix == ".py" and {"site-packages", "dist-packages"}.isdisjoint(path.parts)


def _is_importable(module: ModuleType) -> bool:
    """False for a module that was loaded from a path, as `file.py:object` is."""
    package = module.__name__.partition(".")[0]
    return any(finder.find_spec(package, None) for finder in sys.meta_path)
