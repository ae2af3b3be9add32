"""`auto` against every compatible published attack, with 8-bit queries."""

from benchmarks.suite import Suite
from benchmarks.suites.leaderboard.cases import CASES
from benchmarks.suites.leaderboard.tables import SUMMARIES, TABLES, plot_leaderboard

SUITE = Suite("Leaderboard", CASES, TABLES, SUMMARIES, {"leaderboard": plot_leaderboard})
