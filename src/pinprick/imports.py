"""Imports made at run time: optional extras, and objects that the user names."""

import hashlib
import importlib
import importlib.util
import sys
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from pinprick.errors import InputError


def import_optional(module: str, extra: str) -> Any:
    """Import a module that comes with one of pinprick's extras."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"This needs {error.name}, which is not installed. "
            f'In the pinprick checkout, run: tools/uv pip install ".[{extra}]"'
        ) from None


def import_object(spec: str) -> Any:
    """Load `package.module:object` or `file.py:object`."""
    source, _, name = spec.rpartition(":")
    try:
        module = _import_file(Path(source)) if source.endswith(".py") else _import_module(source)
    except Exception as error:
        raise InputError(f"Could not import {source}: {type(error).__name__}: {error}") from error
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError:
        raise InputError(
            f"{source} has no object named {name!r}. Check the part after the colon."
        ) from None


def _import_module(name: str) -> ModuleType:
    # A console script, unlike `python`, does not search the working directory.
    _add_import_path(Path.cwd())
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    path = path.resolve(strict=True)
    _add_import_path(path.parent)
    # A unique module name, so that a file called `json.py` shadows nothing.
    name = f"_pinprick_user_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _add_import_path(directory: Path) -> None:
    if str(directory) not in sys.path:
        sys.path.append(str(directory))
