"""`auto` with the public backbones of `surrogates="auto"`, and against the white-box limit."""

import csv
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from benchmarks.cells import Cell, CellCase
from benchmarks.formatting import NOT_MEASURED, format_cost, format_ratio, format_table
from benchmarks.models import (
    CONVNEXT,
    DEIT,
    EFFICIENTNET,
    MNIST,
    MOBILENET,
    RESNET18,
    RESNET50_INT8,
    ROBUST,
    ROBUST8,
    BenchmarkModel,
)
from benchmarks.outcome import compute_cost_ratio, pair_outcomes
from benchmarks.store import ResultStore
from benchmarks.suite import BenchmarkConfig, Suite, Table

_BACKBONES = (RESNET18, DEIT, CONVNEXT, MOBILENET, EFFICIENTNET)
_PERMUTATION = np.random.default_rng(0).permutation(1000)
_BUDGETS = (1, 10, 100, 300, 1000)


@dataclass(frozen=True)
class ShuffledModel(BenchmarkModel):
    """An ImageNet model whose class indices are permuted, so that no surrogate shares them."""

    original: BenchmarkModel = DEIT

    def resolve_model(self, config: BenchmarkConfig) -> Any:
        path = config.work_directory / "models" / f"{self.key}.onnx"
        if not path.exists():
            proto = onnx.load(self.original.get_onnx_path(config))
            graph, name = proto.graph, proto.graph.output[0].name
            graph.initializer.append(onnx.numpy_helper.from_array(_PERMUTATION, "permutation"))
            graph.node.append(
                onnx.helper.make_node("Gather", [name, "permutation"], ["shuffled"], axis=1)
            )
            graph.output[0].name = "shuffled"
            path.parent.mkdir(parents=True, exist_ok=True)
            onnx.save(proto, path)
        return str(path)

    def get_data_path(self, config: BenchmarkConfig, split: str = "test") -> Path:
        source = self.original.get_data_path(config, split)
        path, new_indices = config.work_directory / f"shuffled-{split}.csv", _PERMUTATION.argsort()
        with source.open(encoding="utf-8") as rows, path.open("w", encoding="utf-8") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(["file", "label"])
            for row in csv.DictReader(rows):
                writer.writerow([source.parent / row["file"], new_indices[int(row["label"])]])
        return path


def _select_backbones(model: BenchmarkModel) -> tuple[BenchmarkModel, ...]:
    """Leave out the family of `model`."""
    relative = {RESNET50_INT8: RESNET18, DEIT: DEIT}.get(model)
    return tuple(backbone for backbone in _BACKBONES if backbone != relative)


def _build_shuffled_pair(model: BenchmarkModel, norm: Any, eps: str) -> tuple[Cell, Cell]:
    """Without surrogates the order of the classes has no effect, so that cell is not shuffled."""
    baseline = Cell(model, norm, eps, budget=300)
    shuffled = ShuffledModel(f"{model.key}-shuffled", model.title, model.source, original=model)
    return replace(baseline, model=shuffled, surrogates=_select_backbones(model)), baseline


_TARGETED = Cell(
    RESNET50_INT8,
    "linf",
    "16/255",
    targeted=True,
    budget=300,
    surrogates=_select_backbones(RESNET50_INT8),
)
_TARGETED_SCORES = replace(_TARGETED, access="scores", budget=50)
_ROBUST8 = Cell(ROBUST8, "linf", "8/255")

# (with surrogates, baseline or None, image count)
COMPARISONS: list[tuple[Cell, Cell | None, int]] = [
    *(
        (*_build_shuffled_pair(model, norm, eps), image_count)
        for norm, eps, image_count in (("linf", "12/255", 40), ("l2", "5", 25))
        for model in (RESNET50_INT8, DEIT)
    ),
    *(
        (replace(cell, surrogates=_BACKBONES), cell, image_count)
        for cell, image_count in ((Cell(MNIST, "linf", "76/255"), 100), (_ROBUST8, 12))
    ),
    (_TARGETED, None, 10),
    (_TARGETED_SCORES, replace(_TARGETED_SCORES, attack="bases"), 5),
]
ROBUST_CELLS = [
    *(
        Cell(model, "linf", "8/255", access=access)
        for model in (ROBUST8, ROBUST)
        for access in ("gradients", "scores", "label")
    ),
    replace(_ROBUST8, surrogates=(ROBUST,)),
]


def render_comparisons(store: ResultStore) -> str:
    rows: list[list[object]] = []
    for cell, baseline, _ in COMPARISONS:
        outcomes = [c.load_outcome(store) for c in (cell, baseline) if c]
        columns: list[object] = [NOT_MEASURED]
        if measured := [outcome for outcome in outcomes if outcome and outcomes[0]]:
            first, second = pair_outcomes(measured[0], measured[-1])
            texts = [f"{format_cost(o)} ({o.success_rate.value:.0%})" for o in (first, second)]
            columns = [first.attacked_count, texts[0]]
            if baseline and len(measured) == 2:
                title = "None" if baseline.attack == "auto" else f"`{baseline.attack}`"
                columns += [f"{title}: {texts[1]}", format_ratio(compute_cost_ratio(first, second))]
        rows.append([f"{cell.setting_title}, budget {cell.budget}", *columns])
    return format_table(["Setting", "n", "Surrogates", "Baseline", "Cost ratio"], rows)


def render_robust_models(store: ResultStore) -> str:
    rows: list[list[object]] = []
    for cell in (cell for cell in ROBUST_CELLS if cell.access != "gradients"):
        outcome = cell.load_outcome(store)
        white_box = replace(cell, access="gradients", surrogates=()).load_outcome(store)
        columns: list[object] = [NOT_MEASURED]
        if outcome and white_box:
            outcome, white_box = pair_outcomes(outcome, white_box)
            limit = white_box.success_rate.value
            rates = (outcome.truncate_to_budget(b).success_rate.value for b in _BUDGETS)
            columns = [outcome.attacked_count, f"{limit:.1%}", *(f"{r / limit:.0%}" for r in rates)]
        rows.append([cell.setting_title, *columns])
    return format_table(["Setting", "n", "Gradients", *(f"At {b}" for b in _BUDGETS)], rows)


SUITE = Suite(
    "Surrogates and robust models",
    [
        *(CellCase(cell, count) for *cells, count in COMPARISONS for cell in cells if cell),
        *(CellCase(cell, 250) for cell in ROBUST_CELLS),
    ],
    [
        Table(
            "Public backbones",
            """Mean cost (success rate) of `auto` with the backbones of `surrogates="auto"`, except
            the tested network's family. Untargeted ImageNet rows shuffle the model's class indices.
            The baseline is `auto` without surrogates, or `bases` with the same ones.""",
            render_comparisons,
        ),
        Table(
            "Share of the white-box limit",
            "Successes of `auto` within each budget, over those of `auto` with gradients.",
            render_robust_models,
        ),
    ],
    {"surrogates": render_comparisons, "robust-models": render_robust_models},
)
