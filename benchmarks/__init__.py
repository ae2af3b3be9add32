"""The benchmarks behind every measured figure in the docs. See `python -m benchmarks --help`."""

from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[1]
RESULTS_DIRECTORY = REPOSITORY_ROOT / "benchmarks" / "results"
WORK_DIRECTORY = REPOSITORY_ROOT / "benchmarks" / "work"
