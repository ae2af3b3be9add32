"""`auto` and its baselines in one setting."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from benchmarks.cells import Cell, CellCase
from benchmarks.outcome import AttackOutcome, pair_outcomes
from benchmarks.store import ResultStore


class Baseline(NamedTuple):
    case: CellCase
    outcome: AttackOutcome

    @property
    def title(self) -> str:
        return f"`{self.case.attack}`{get_title_suffix(self.case)}"


def get_title_suffix(baseline_case: CellCase) -> str:
    """`auto` is a baseline only for `auto` with a surrogate, and Sparse-RS for labels too."""
    if baseline_case.attack == "sparse-rs":
        return " with scores"
    return " without surrogate" if baseline_case.attack == "auto" else ""


@dataclass(frozen=True)
class Comparison:
    auto_case: CellCase
    baseline_cases: Sequence[CellCase]

    @property
    def cell(self) -> Cell:
        return self.auto_case.cell

    def load_baselines(self, store: ResultStore) -> list[Baseline]:
        """Return the baselines that have a result."""
        return [
            Baseline(case, outcome)
            for case in self.baseline_cases
            if (outcome := case.cell.load_outcome(store, self.cell.eps))
        ]

    def find_best_baseline(self, store: ResultStore) -> Baseline | None:
        """Mean costs are compared pairwise on common images, so an easier sample cannot win."""

        def select_cheaper(first: Baseline, second: Baseline) -> Baseline:
            first_outcome, second_outcome = pair_outcomes(first.outcome, second.outcome)
            return second if second_outcome.mean_cost < first_outcome.mean_cost else first

        baselines = self.load_baselines(store)
        return reduce(select_cheaper, baselines) if baselines else None
