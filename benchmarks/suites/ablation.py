"""Weave with one component disabled at a time, against its defaults."""

from dataclasses import replace
from typing import Any

from benchmarks.cells import Cell, CellCase
from benchmarks.formatting import NOT_MEASURED, format_cost, format_ratio, format_table
from benchmarks.models import MNIST, RESNET20, ROBUST
from benchmarks.outcome import compute_cost_ratio
from benchmarks.store import ResultStore
from benchmarks.suite import Suite, Table

VARIANT_OPTIONS: list[dict[str, Any]] = [{"plane": False}, {"record": False}]
DEFAULT_CELLS = [
    Cell(MNIST, "linf", "76/255", "weave"),
    Cell(RESNET20, "linf", "8/255", "weave"),
    Cell(RESNET20, "l2", "0.5", "weave"),
    Cell(ROBUST, "linf", "8/255", "weave"),
]
CELLS = [replace(c, options=options) for c in DEFAULT_CELLS for options in [{}, *VARIANT_OPTIONS]]


def render_variants(store: ResultStore) -> str:
    rows: list[list[object]] = []
    for cell in CELLS:
        outcome, default = cell.load_outcome(store), replace(cell, options={}).load_outcome(store)
        columns: list[object] = [NOT_MEASURED]
        if outcome and default:
            ratio = format_ratio(compute_cost_ratio(outcome, default)) if cell.options else ""
            columns = [outcome.attacked_count, format_cost(outcome), ratio]
        rows.append([cell.setting_title, cell.attack_title, *columns])
    return format_table(["Setting", "Attack", "n", "Mean cost", "Cost ratio"], rows)


def render_summary(store: ResultStore) -> str:
    rows: list[list[object]] = []
    for cell in DEFAULT_CELLS:
        default = cell.load_outcome(store)
        variants = (replace(cell, options=o).load_outcome(store) for o in VARIANT_OPTIONS)
        ratios = (
            format_ratio(compute_cost_ratio(variant, default))
            if variant and default
            else NOT_MEASURED
            for variant in variants
        )
        title = f"{cell.model.title}, {cell.radius_title}"
        rows.append([title, default.attacked_count if default else "-", *ratios])
    headers = [f"`{key}=false`" for options in VARIANT_OPTIONS for key in options]
    return format_table(["Setting", "n", *headers], rows)


_CAPTION = "The cost ratio is the variant's mean cost over the default's. The budget is 1000."
SUITE = Suite(
    "Weave ablation",
    [CellCase(cell, 100) for cell in CELLS],
    [Table("One component disabled", _CAPTION, render_variants)],
    {"ablation": render_summary},
)
