"""Every module or package in this directory is a suite, and defines `SUITE`."""

from collections.abc import Sequence
from importlib import import_module
from pkgutil import iter_modules

from benchmarks.suite import Suite

SUITE_NAMES = [module.name for module in iter_modules(__path__)]


def load_suites(names: Sequence[str] | None = None) -> dict[str, Suite]:
    """Import the suites in `names`, or all of them by default."""
    return {name: import_module(f"{__name__}.{name}").SUITE for name in names or SUITE_NAMES}
