"""Fingerprinting a user's attack or criterion, to detect an edit between two invocations."""

import dis
import inspect
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import PurePath
from types import FunctionType
from typing import Any

from pinprick.attacks import registry
from pinprick.attacks.options import ConfiguredAttack
from pinprick.attacks.protocol import Attack
from pinprick.models.fingerprints import compute_fingerprint, fingerprint_code
from pinprick.models.source_code import iter_code_objects
from pinprick.runs.schema import AttackChoice
from pinprick.runs.serialization import to_json_value
from pinprick.threat import NormName

_PACKAGE_DIRECTORIES = {"site-packages", "dist-packages"}


def describe_attack(configured: ConfiguredAttack, norm: NormName = "linf") -> AttackChoice:
    attack, options = configured
    query_attack = registry.get_attack("auto", norm=norm)
    return AttackChoice(
        name=attack.name,
        # A gradient attack may finish with the query attack, so both versions count.
        version=attack.version + attack.needs_gradients * query_attack.version,
        options=to_json_value(options),
        fingerprint=fingerprint_attack(attack),
    )


def fingerprint_attack(attack: Attack) -> str | None:
    if attack.name in registry.BUILT_IN and attack is registry.get_attack(attack.name):
        return None
    return fingerprint_user_code(attack.search)


def fingerprint_user_code(function: Any) -> str:
    """Covers `function` and the user's functions, classes and constants that it uses.

    The rest of its file is left out, since that may be the script that raises the budget.
    """
    parts: list[object] = [fingerprint_code(function)]
    stack, visited = [function], {id(function): function}
    while stack:
        for name, value in _list_references(stack.pop()):
            if _is_constant(name, value):
                is_set = isinstance(value, set | frozenset)
                items = sorted(repr(to_json_value(item)) for item in value) if is_set else value
                parts += [name, to_json_value(items)]
            for item in _expand_container(value):
                if id(item) not in visited and _is_user_code(item):
                    visited[id(item)] = item
                    stack.append(item)
                    parts += [fingerprint_code(item)] if callable(item) else []
    return compute_fingerprint(*parts)


def _expand_container(value: Any) -> Iterable[Any]:
    """A dispatch table stands for the functions in it."""
    if isinstance(value, list | tuple | dict):
        return filter(callable, value.values() if isinstance(value, dict) else value)
    return [value]


def _list_references(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, FunctionType):
        yield from _list_outer_variables(value)
    elif isinstance(value, partial):
        yield "function", value.func
    elif isinstance(value, Attack):
        yield "search", value.search
    elif inspect.ismodule(value) or inspect.isclass(value):
        yield from (("base", base) for base in getattr(value, "__bases__", ()))
        for name, member in vars(value).items():
            # Descriptors such as staticmethod and property wrap the function.
            member = getattr(member, "__func__", getattr(member, "fget", member))
            if not name.startswith("__") or (callable(member) and "__annotate" not in name):
                yield name, member
    else:
        instance = getattr(value, "__self__", value)
        yield "class", type(instance)
        yield from getattr(instance, "__dict__", {}).items()


def _list_outer_variables(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """Globals, closure cells and defaults. One that it also assigns is state, not a setting."""
    instructions = [
        i for code in iter_code_objects(function.__code__) for i in dis.get_instructions(code)
    ]
    assigned = {i.argval for i in instructions if i.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    names = (i.argval for i in instructions if i.opname == "LOAD_GLOBAL")
    variables = {name: function.__globals__.get(name) for name in names}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # An empty cell.
            variables[name] = cell.cell_contents
    # Sorted, since the order of instructions depends on the Python version.
    yield from ((name, variables[name]) for name in sorted(variables.keys() - assigned))
    yield from (("default", value) for value in function.__defaults__ or ())
    yield from (function.__kwdefaults__ or {}).items()


def _is_constant(name: str, value: Any) -> bool:
    """A list, dict, set or array with a lower-case name may be a log, so it is left out."""
    is_mutable = isinstance(value, list | dict | set) or hasattr(type(value), "tolist")
    return isinstance(value, int | float | str | tuple | frozenset) or (
        is_mutable and name.isupper()
    )


def _is_user_code(value: Any) -> bool:
    if isinstance(value, partial | Attack):
        return True
    name = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None)
    if not isinstance(name, str):
        return False
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    package = name.partition(".")[0]
    is_library = package in sys.stdlib_module_names or package == "pinprick"
    return not is_library and _PACKAGE_DIRECTORIES.isdisjoint(PurePath(file).parts)
