"""Operating system limits for tests."""

import resource
import signal
from contextlib import contextmanager


@contextmanager
def limit_file_size(max_bytes):
    """Simulate a full disk: writes beyond `max_bytes` are truncated and raise `OSError`."""
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    original_handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, original_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
        signal.signal(signal.SIGXFSZ, original_handler)
