"""The committed results: one JSON file per case, with the commit and machine that produced it."""

import json
import os
import platform
import re
import subprocess
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import pinprick


@dataclass(frozen=True)
class ResultStore:
    directory: Path

    def get_path(self, name: str) -> Path:
        return self.directory / f"{name}.json"

    def load_result(self, name: str) -> dict[str, Any] | None:
        path = self.get_path(name)
        return json.loads(path.read_bytes()) if path.exists() else None

    def load_values(self, name: str) -> Any:
        """Return the values that the case saved, or None if it has not run."""
        result = self.load_result(name)
        return result and result["values"]

    def save_values(self, name: str, values: Any, *, resumed: bool = False) -> None:
        """If `resumed`, `values` extends the previous result, whose commits are kept."""
        previous_commits = (self.load_result(name) or {}).get("commits", []) if resumed else []
        result = {
            "commits": list(dict.fromkeys([*previous_commits, get_commit()])),
            "machine": describe_machine(),
            "values": values,
        }
        self.directory.mkdir(parents=True, exist_ok=True)
        temporary_path = self.get_path(name).with_suffix(".partial")
        text = json.dumps(result, separators=(",", ":")) + "\n"
        temporary_path.write_text(text, encoding="utf-8")
        temporary_path.replace(self.get_path(name))


@cache
def get_commit() -> str:
    """Return the commit of the `pinprick` package, with "+" if it has uncommitted changes."""

    def run_git(*arguments: str) -> str:
        directory = Path(pinprick.__file__).parent
        process = subprocess.run(["git", *arguments], cwd=directory, capture_output=True, text=True)
        return process.stdout.strip()

    is_dirty = run_git("--no-optional-locks", "status", "--porcelain", ".")
    return (run_git("rev-parse", "--short", "HEAD") or "unknown") + ("+" if is_dirty else "")


@cache
def describe_machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.+)", cpuinfo.read_text() if cpuinfo.exists() else "")
    processor = match[1] if match else platform.processor()
    return (
        f"{processor}, {os.cpu_count()} cores, {platform.system()}, "
        f"Python {platform.python_version()}"
    )
