"""Maps each published result to the cell that reproduces it."""

from dataclasses import dataclass, replace

from benchmarks.cells import Cell, CellCase
from benchmarks.models import (
    CIFAR10_CNN,
    INCEPTION,
    MNIST,
    RESNET20,
    RESNET50,
    VGG16,
    BenchmarkModel,
)
from benchmarks.outcome import AttackOutcome
from benchmarks.store import ResultStore
from benchmarks.suites.reproduction import published
from benchmarks.suites.reproduction.published import PublishedResult
from pinprick.threat import NormName

IMAGENET_MODELS = (RESNET50, INCEPTION, VGG16)
L2_RADII = ("5", "10", "20")


@dataclass(frozen=True)
class TableEntry:
    row_titles: tuple[str, ...]
    cell: Cell
    published_result: PublishedResult
    eps: str | None = None
    budget: int | None = None

    def load_outcome(self, store: ResultStore) -> AttackOutcome | None:
        outcome = self.cell.load_outcome(store, self.eps)
        return outcome and outcome.truncate_to_budget(self.budget or outcome.budget)


def build_bayes_cell(model: BenchmarkModel, norm: NormName, eps: str, basis: str) -> Cell:
    """Use the paper's latent shape: 3x18x18, or 3x12x12x2 for the `fft` basis."""
    options = {"basis": basis, "side": 12 if basis == "fft" else 18}
    return Cell(model, norm, eps, "bayes", options, pixels="float")


def _build_linf_cell(model: BenchmarkModel, attack: str) -> Cell:
    if attack == "bayes":
        return build_bayes_cell(model, "linf", "0.05", "nearest")
    return Cell(model, "linf", "0.05", attack, pixels="float")


def _build_l2_cell(model: BenchmarkModel, attack: str, eps: str) -> Cell:
    if attack == "bayes":
        return build_bayes_cell(model, "l2", eps, "fft")
    return Cell(model, "l2", L2_RADII[0], attack, pixels="float", larger_radii=L2_RADII[1:])


def _replace_attack(cell: Cell, attack: str) -> Cell:
    return cell if attack == cell.attack else replace(cell, attack=attack, options={})


# `side` was tuned on the `tune` images; on MNIST the defaults were best.
_SMALL_MODEL_CELLS = [
    Cell(MNIST, "linf", "0.3", "bayes", pixels="float"),
    Cell(RESNET20, "linf", "0.05", "bayes", {"side": 11}, pixels="float"),
    Cell(MNIST, "linf", "0.3", "bayes", pixels="float", targeted=True),
    Cell(RESNET20, "linf", "0.1", "bayes", {"side": 16}, pixels="float", targeted=True),
]
_TABLE_2_CELLS = [
    replace(cell, model=CIFAR10_CNN) if cell.model == RESNET20 else cell
    for cell in _SMALL_MODEL_CELLS
]

TABLE_1 = [
    TableEntry((model.title, f"`{attack}`"), _build_linf_cell(model, attack), row[column])
    for column, model in enumerate(IMAGENET_MODELS)
    for attack, row in published.TABLE_1.items()
]
TABLE_2 = [
    TableEntry(
        (f"{cell.model.title}, {cell.eps}{', targeted' * cell.targeted}", f"`{attack}`"),
        _replace_attack(cell, attack),
        row[column],
    )
    for column, cell in enumerate(_TABLE_2_CELLS)
    for attack, row in published.TABLE_2.items()
]
TABLE_3 = [
    TableEntry(
        (model.title, eps, f"`{attack}`"), _build_l2_cell(model, attack, eps), row[column], eps
    )
    for model, rows in zip(IMAGENET_MODELS, published.TABLE_3, strict=True)
    for column, eps in enumerate(L2_RADII)
    for attack, row in rows.items()
]
TABLE_4 = [
    TableEntry((f"`{basis}`",), build_bayes_cell(RESNET50, "l2", "20", basis), result)
    for basis, result in published.TABLE_4.items()
]
TABLE_5 = [
    TableEntry((cell.radius_title, f"`{basis}`"), cell, result)
    for (norm, eps, basis), result in published.TABLE_5.items()
    for cell in [build_bayes_cell(RESNET50, norm, eps, basis)]
]
SQUARE_TABLE = [
    TableEntry((cell.radius_title, f"{budget:,}"), cell, result, budget=budget)
    for (norm, eps, budget), result in published.SQUARE.items()
    for cell in [Cell(RESNET50, norm, eps, "square", {}, "scores", pixels="float", budget=10_000)]
]

FIGURE_3 = [
    [cell, *(replace(_replace_attack(cell, a), budget=budget) for a in ("opt", "sign-opt"))]
    for cell, budget in zip(_SMALL_MODEL_CELLS[:2], (50_000, 5000), strict=True)
]

# (Gaussian process, random search)
ACQUISITION_PAIRS = [
    (cell, replace(cell, options={**cell.options, "acquisition": "random"}))
    for cell in [
        *_SMALL_MODEL_CELLS,
        *(replace(cell, access="scores") for cell in _SMALL_MODEL_CELLS[:2]),
        _build_linf_cell(RESNET50, "bayes"),
    ]
]


def _choose_image_count(cell: Cell) -> int:
    if cell.model == CIFAR10_CNN:
        return 300 if cell.attack == "bayes" else 100
    if cell.model not in IMAGENET_MODELS:
        return 1000 if cell.budget == 1000 and cell.access == "label" else 100
    if cell.model != RESNET50:
        return 20 if cell.attack == "bayes" else 12
    is_main_result = cell.attack in ("bayes", "square") and any(
        entry.cell == cell for entry in TABLE_1 + TABLE_3 + SQUARE_TABLE
    )
    return 60 if is_main_result else 12


CASES = [
    CellCase(cell, _choose_image_count(cell))
    for cell in [
        *(entry.cell for entry in TABLE_2),
        *(cell for cells in FIGURE_3 for cell in cells),
        *(cell for pair in ACQUISITION_PAIRS for cell in pair),
        *(entry.cell for entry in TABLE_1 + TABLE_3 + TABLE_4 + TABLE_5 + SQUARE_TABLE),
    ]
]
