"""Throughput, latency and memory. Valid only on an idle machine."""

from benchmarks.suite import Suite
from benchmarks.suites.speed import commands, endpoint, engine, gpu, overhead

_MODULES = (engine, overhead, gpu, endpoint, commands)
SUITE = Suite(
    "Speed and memory",
    [case for module in _MODULES for case in module.CASES],
    [table for module in _MODULES for table in module.TABLES],
    engine.SUMMARIES,
)
