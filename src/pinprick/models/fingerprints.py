"""Hashes that identify a model and are stable across processes."""

import functools
import inspect
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType
from typing import Any

import numpy as np
import xxhash

from pinprick.models.source_code import iter_code_objects, read_source_tokens


def compute_fingerprint(*parts: object) -> str:
    """Hash `parts`: bytes, arrays, or built-in literals, whose `repr` the language specifies."""
    hasher = xxhash.xxh3_128()
    for part in parts:
        if isinstance(part, np.ndarray):
            hasher.update(f"{part.dtype}{part.shape}".encode())
            hasher.update(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
        elif isinstance(part, bytes):
            hasher.update(part)
        else:
            _check_literal(part)
            hasher.update(repr(part).encode())
        hasher.update(b"\0")
    return hasher.hexdigest()


def _check_literal(value: object) -> None:
    if type(value) in (list, tuple, dict):
        for item in value.items() if isinstance(value, dict) else value:  # type: ignore[attr-defined]
            _check_literal(item)
    elif value is not None and not isinstance(value, int | float | str):
        raise TypeError(f"parts must be explicit field values, not {type(value).__name__}.")


def fingerprint_files(paths: Iterable[Path]) -> str:
    hasher = xxhash.xxh3_128()
    for path in paths:
        with path.open("rb") as file:
            while chunk := file.read(1 << 20):
                hasher.update(chunk)
    return hasher.hexdigest()


def fingerprint_code(function: Any) -> str:
    """Hash the code of `function`, excluding its state.

    Weights are indistinguishable from counters and buffers, which differ whenever a run resumes.
    The engine detects changed weights by querying clean images again.
    """
    return compute_fingerprint(*_iter_source_parts(function))


def _iter_source_parts(function: Any) -> Iterator[object]:
    if isinstance(function, functools.partial):
        yield from _iter_source_parts(function.func)
        yield from _filter_literals([*function.args, *function.keywords.values()])
    elif inspect.ismethod(function):
        yield type(function.__self__).__qualname__
        yield from _iter_source_parts(function.__func__)
    elif inspect.isfunction(function):
        yield from read_source_tokens(function) or _iter_bytecode_parts(function.__code__)
        yield from _filter_literals(function.__defaults__ or ())
        if hasattr(function, "__wrapped__"):
            yield from _iter_source_parts(function.__wrapped__)
    else:
        yield getattr(function, "__name__", type(function).__qualname__)
        if inspect.isfunction(type(function).__call__):
            yield from _iter_source_parts(type(function).__call__)


def _iter_bytecode_parts(code: CodeType) -> Iterator[object]:
    """Yield the bytecode and constants that identify a function whose source is unavailable."""
    for nested_code in iter_code_objects(code):
        yield from (nested_code.co_code, nested_code.co_names)
        for constant in nested_code.co_consts:
            if isinstance(constant, frozenset):
                # Set iteration order depends on the hash seed.
                yield sorted(map(repr, constant))
            elif not isinstance(constant, CodeType):
                yield repr(constant)


def _filter_literals(values: Iterable[object]) -> Iterator[object]:
    return (value for value in values if isinstance(value, int | float | str))
