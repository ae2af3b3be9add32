"""`auto` on models with distorted scores, compared with labels and with undistorted scores."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from benchmarks.cells import Cell, CellCase
from benchmarks.distortions import DISTORTIONS, distort_model
from benchmarks.formatting import NOT_MEASURED, format_cost, format_ratio, format_table
from benchmarks.models import ROBUST, ROBUST8, BenchmarkModel
from benchmarks.outcome import compute_cost_ratio
from benchmarks.store import ResultStore
from benchmarks.suite import BenchmarkConfig, Suite, Table
from pinprick.runs.run import Run

MODELS = [ROBUST, ROBUST8]
IMAGE_COUNT = 100
BUDGETS = (100, 300, 1000)


@dataclass(frozen=True)
class AuditedCell(Cell):
    """A cell that also saves how many images have the `misleading_scores` note."""

    @property
    def name(self) -> str:
        return f"distorted-scores_{super().name}"

    def serialize_run(self, run: Run) -> dict[str, Any]:
        notes = [record.attempts[0].notes for record in run.records if record.clean_correct]
        flagged_count = sum("misleading_scores" in note for note in notes)
        return {**super().serialize_run(run), "flagged_count": flagged_count}


def create_cells(model: BenchmarkModel) -> dict[str, Cell]:
    cell = AuditedCell(model, "linf", "8/255", access="scores")
    return {
        "Labels only": replace(cell, access="label"),
        "Undistorted": cell,
        **{d.title: replace(cell, model=distort_model(model, k)) for k, d in DISTORTIONS.items()},
    }


def create_baseline_cell(model: BenchmarkModel) -> Cell:
    """Weave's version 1, which has no audit. Its result was recorded with the released code."""
    return AuditedCell(model, "linf", "8/255", "weave-version-1", access="scores")


@dataclass(frozen=True)
class RecordedCase:
    """A result of earlier code, which this code cannot reproduce."""

    name: str
    attack: None = None

    def run_benchmark(self, config: BenchmarkConfig) -> None:
        if config.store.load_result(self.name) is None:
            raise RuntimeError(f"{self.name} cannot be rerun. Restore its result file with git.")


def generate_rows(store: ResultStore) -> Iterator[list[object]]:
    for model in MODELS:
        baseline = create_baseline_cell(model)
        for title, cell in {"Undistorted, version 1": baseline, **create_cells(model)}.items():
            outcome, baseline_outcome = cell.load_outcome(store), baseline.load_outcome(store)
            if not outcome or not baseline_outcome:
                yield [model.title, title, NOT_MEASURED]
                continue
            rates = (outcome.truncate_to_budget(budget).success_rate for budget in BUDGETS)
            yield [
                model.title,
                title,
                outcome.attacked_count,
                *(f"{rate.value * 100:.1f}" for rate in rates),
                format_cost(outcome),
                format_ratio(compute_cost_ratio(outcome, baseline_outcome)),
                store.load_values(cell.name)["flagged_count"],
            ]


def render_details(store: ResultStore) -> str:
    success_headers = [f"Success % at {budget}" for budget in BUDGETS]
    headers = ["Model", "Scores", "n", *success_headers, "Mean cost", "Over version 1", "Flagged"]
    return format_table(headers, generate_rows(store))


def render_summary(store: ResultStore) -> str:
    rows: dict[str, list[str]] = {}
    for model in MODELS:
        for title, cell in create_cells(model).items():
            outcome = cell.load_outcome(store)
            text = f"{outcome.success_rate.value * 100:.1f}" if outcome else NOT_MEASURED
            rows.setdefault(title, [title]).append(text)
    return format_table(["Scores", *(model.title for model in MODELS)], rows.values())


SUITE = Suite(
    "Distorted scores",
    [
        *(CellCase(cell, IMAGE_COUNT) for model in MODELS for cell in create_cells(model).values()),
        *(RecordedCase(create_baseline_cell(model).name) for model in MODELS),
    ],
    [
        Table(
            "Robust CIFAR-10 models (JPEG copy), L∞ 8/255",
            "Version 1 is the released weave, which has no audit. Flagged images have the note "
            "`misleading_scores`.",
            render_details,
        )
    ],
    summaries={"distorted-scores": render_summary},
)
