"""L0 and patch settings. Sparse-RS needs scores, so it is also the baseline of the label rows."""

from dataclasses import replace

from benchmarks.cells import Cell, CellCase
from benchmarks.models import RESNET18_INT8, RESNET20
from benchmarks.suites.leaderboard.comparison import Comparison

# (cell, image count, the options of Sparse-RS that did best on `tune`)
_SETTINGS = [
    (Cell(RESNET20, "l0", "12"), 300, {"fraction": 1.2}),
    (Cell(RESNET20, "patch", "6"), 300, {"fraction": 0.4}),
    (Cell(RESNET18_INT8, "l0", "150", budget=300), 50, {"fraction": 0.8, "horizon": 1000}),
    (Cell(RESNET18_INT8, "patch", "20", budget=300), 50, {"fraction": 0.4, "horizon": 1000}),
]

SPARSE_COMPARISONS = [
    Comparison(
        CellCase(replace(cell, access=access), count),
        [CellCase(replace(cell, attack="sparse-rs", options=options, access="scores"), count)],
    )
    for cell, count, options in _SETTINGS
    for access in ("scores", "label")
]
