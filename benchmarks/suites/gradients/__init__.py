"""White-box attacks beside AutoAttack and PGD. Running them needs peers/requirements.txt."""

from benchmarks.suite import Suite
from benchmarks.suites.gradients import parity, timing

SUITE = Suite(
    "Gradient attacks",
    [*timing.CASES, *parity.CASES],
    [*timing.TABLES, *parity.TABLES],
    timing.SUMMARIES,
)
