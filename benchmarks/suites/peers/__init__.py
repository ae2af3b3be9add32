"""Comparisons with Foolbox, ART, torchattacks and BoTorch. Running them needs requirements.txt."""

from benchmarks.suite import Suite
from benchmarks.suites.peers import botorch_loop, parity, square, timing, timing_tables

SUITE = Suite(
    "Peer libraries",
    [*parity.CASES, *timing.CASES, *square.CASES, *botorch_loop.CASES],
    [*parity.TABLES, *timing_tables.TABLES, *square.TABLES, *botorch_loop.TABLES],
    timing_tables.SUMMARIES,
)
