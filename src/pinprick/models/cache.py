"""The disk cache for model exports and other artifacts that are slow to build."""

import os
import shutil
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

import platformdirs

from pinprick.errors import InputError


def ensure_cache_entry(key: str, build_entry: Callable[[Path], object]) -> Path:
    """Return the directory for `key`. On a miss, one process builds it atomically."""
    root = Path(os.environ.get("PINPRICK_CACHE") or platformdirs.user_cache_dir("pinprick"))
    entry_directory = root.expanduser() / "models" / key
    if entry_directory.is_dir():
        return entry_directory

    from filelock import FileLock

    try:
        entry_directory.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{entry_directory}.lock"):
            if not entry_directory.is_dir():
                # A killed process may have left its staging directory behind.
                staging_directory = entry_directory.with_suffix(".draft")
                shutil.rmtree(staging_directory, ignore_errors=True)
                staging_directory.mkdir()
                try:
                    build_entry(staging_directory)
                    staging_directory.rename(entry_directory)
                finally:
                    shutil.rmtree(staging_directory, ignore_errors=True)
    except OSError as error:
        raise InputError(
            f"Could not write to the cache directory {root}: {error}. "
            "Set PINPRICK_CACHE to a writable directory with free space."
        ) from error
    return entry_directory


def get_package_version(package: str) -> str | None:
    """Return the installed version for a cache key, without importing `package`."""
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
