"""Suppress the warnings, logs and stderr of exporters and loaders, which are not actionable."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr


@contextmanager
def suppress_library_output() -> Iterator[None]:
    # Logging to a root logger that has no handler would install a permanent one.
    previous_level, handler = logging.root.manager.disable, logging.NullHandler()
    logging.disable(logging.ERROR)
    logging.root.addHandler(handler)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.root.removeHandler(handler)
        logging.disable(previous_level)
