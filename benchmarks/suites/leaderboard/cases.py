"""The leaderboard's settings, and the attacks that run in each."""

from collections.abc import Sequence
from dataclasses import replace

from benchmarks.cells import Cell, CellCase
from benchmarks.models import (
    DEIT,
    MNIST,
    MOBILENET,
    RESNET18,
    RESNET18_INT8,
    RESNET20,
    RESNET50,
    RESNET50_INT8,
    ROBUST,
)
from benchmarks.suites.leaderboard.comparison import Comparison
from benchmarks.suites.leaderboard.sparse import SPARSE_COMPARISONS
from benchmarks.suites.leaderboard.tuned_options import get_tuned_options
from pinprick.attacks.registry import AUTO, BUILT_IN, find_incompatibility, get_attack
from pinprick.threat import Threat

_IMAGENET_BUDGET = 300


def _list_baseline_attacks(cell: Cell) -> list[str]:
    """With scores, decision-based attacks are excluded: they would repeat their label results."""
    threat = Threat(cell.norm, targeted=cell.targeted, access=cell.access)
    return [
        name
        for name in BUILT_IN
        if name != AUTO
        and not find_incompatibility(get_attack(name), threat, has_surrogates=False)
        and (cell.access == "label" or name in ("square", "bayes"))
    ]


def _build_comparison(
    cell: Cell, full_sample_attacks: Sequence[str], radii: Sequence[str] = ()
) -> Comparison:
    """Baselines outside `full_sample_attacks` get a smaller sample.

    `radii`, in ascending order, are those of the comparisons that differ only in `eps`. A
    minimum-norm baseline runs once for all of them.
    """
    full_count, small_count = (100, 30) if cell.budget == _IMAGENET_BUDGET else (500, 100)
    cases = []
    for name in _list_baseline_attacks(cell):
        baseline = replace(cell, attack=name, options=get_tuned_options(name, cell))
        if radii and not get_attack(name).fixed_radius:
            baseline = replace(baseline, eps=radii[0], larger_radii=tuple(radii[1:]))
        cases.append(CellCase(baseline, full_count if name in full_sample_attacks else small_count))
    return Comparison(CellCase(cell, full_count), sorted(cases, key=lambda c: -c.image_count))


def _build_radius_sweep(
    cell: Cell, full_sample_attacks: Sequence[str], radii: Sequence[str]
) -> list[Comparison]:
    return [_build_comparison(replace(cell, eps=eps), full_sample_attacks, radii) for eps in radii]


_SIGN_ATTACKS = ("dpattack", "adba", "rays")
_RESNET18 = Cell(RESNET18_INT8, "linf", "12/255", budget=_IMAGENET_BUDGET)
_RESNET50 = replace(_RESNET18, model=RESNET50_INT8)
_MOBILENET = replace(_RESNET18, model=MOBILENET, eps="8/255")

_LABELS_LINF = [
    _build_comparison(Cell(MNIST, "linf", "76/255"), [*_SIGN_ATTACKS, "bayes"]),
    *_build_radius_sweep(
        Cell(RESNET20, "linf", "8/255"), [*_SIGN_ATTACKS, "bayes"], ["8/255", "12/255"]
    ),
    _build_comparison(_RESNET18, ["dpattack", "bayes", "adba"]),
    _build_comparison(_RESNET50, ["dpattack", "bayes"]),
    _build_comparison(replace(_RESNET18, model=DEIT), ["dpattack", "bayes"]),
    # Only the two baselines that lead on the other ImageNet models.
    Comparison(
        CellCase(_MOBILENET, 40),
        [CellCase(replace(_MOBILENET, attack=name), 40) for name in ("dpattack", "bayes")],
    ),
]
_LABELS_L2 = [
    *_build_radius_sweep(Cell(RESNET20, "l2", "0.5"), ["cgba", "hopskipjump"], ["0.5", "1"]),
    *_build_radius_sweep(replace(_RESNET18, norm="l2"), ["cgba", "bayes"], ["5", "10"]),
]
_TARGETED = [
    _build_comparison(Cell(model, "linf", eps, targeted=True), ["rays", "hopskipjump"])
    for model, eps in ((MNIST, "76/255"), (RESNET20, "25/255"))
]
_SCORES = [
    _build_comparison(replace(cell, access="scores"), ["square"])
    for cell in (
        Cell(RESNET20, "linf", "12/255"),
        Cell(RESNET20, "l2", "0.5"),
        _RESNET18,
        replace(_RESNET18, norm="l2", eps="5"),
        Cell(RESNET20, "linf", "25/255", targeted=True),
    )
]
_L1 = [
    _build_comparison(Cell(RESNET20, "l1", "12"), ["bayes"]),
    _build_comparison(Cell(RESNET20, "l1", "12", access="scores"), ["bayes"]),
]
ROBUST_COMPARISONS = [
    _build_comparison(Cell(ROBUST, "linf", "8/255"), _SIGN_ATTACKS),
    _build_comparison(Cell(ROBUST, "linf", "8/255", access="scores"), ["square", "bayes"]),
]

_SURROGATE_LINF = replace(_RESNET50, surrogates=(RESNET18,))
_SURROGATE_L2 = replace(_SURROGATE_LINF, norm="l2", eps="5", access="scores")
_SURROGATE = [
    Comparison(CellCase(_SURROGATE_LINF, 50), [CellCase(_RESNET50, 50)]),
    Comparison(CellCase(_SURROGATE_L2, 50), [CellCase(replace(_SURROGATE_L2, attack="gfcs"), 50)]),
]

COMPARISONS = [
    *_LABELS_LINF,
    *_LABELS_L2,
    *_TARGETED,
    *_SCORES,
    *_L1,
    *SPARSE_COMPARISONS,
    *ROBUST_COMPARISONS,
    *_SURROGATE,
]
PLOTTED_COMPARISONS = [
    *_LABELS_LINF[:2],
    _LABELS_LINF[4],
    *_LABELS_L2[::3],
    _TARGETED[1],
    _SCORES[0],
    *ROBUST_COMPARISONS,
]

# (cell, budget for `auto`, the Bayes paper's success in percent at 1000 queries)
BAYES_PAPER_SETTINGS = [
    (Cell(RESNET50, "linf", "0.05"), 1000, 67.48),
    (Cell(RESNET50, "linf", "0.05"), 10, 67.48),
    (Cell(RESNET50, "l2", "5"), 1000, 20.1),
    (Cell(RESNET50, "l2", "10"), 1000, 37.15),
    (Cell(RESNET50, "l2", "20"), 1000, 66.67),
]

CASES = [
    *(case for c in COMPARISONS for case in (c.auto_case, *c.baseline_cases)),
    *(CellCase(cell, 50) for cell, *_ in BAYES_PAPER_SETTINGS),
]
