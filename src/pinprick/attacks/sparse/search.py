"""The sparse attack's main loop: choosing between scores and labels, and the size to search."""

import math
from collections.abc import Generator
from statistics import median
from typing import Any

import numpy as np

from pinprick.attacks.protocol import Search, Task, attack
from pinprick.attacks.sparse.label_search import LabelSearch
from pinprick.attacks.sparse.patch_space import PatchSpace
from pinprick.attacks.sparse.pixel_space import PixelSpace
from pinprick.attacks.sparse.region import Region
from pinprick.attacks.sparse.score_search import ScoreSearch
from pinprick.attacks.sparse.space import Perturbation
from pinprick.pixels import Pixels

_LABEL_TURN_LENGTH = 30
_DISTRUST_FACTOR = 8
_MAX_MARGIN_RATIO = 0.5
_INITIAL_ALLOWANCE = 8


@attack("sparse", norms=("l0", "patch"))
def sparse(task: Task, rng: np.random.Generator) -> Search:
    """Local search over a few pixels or one patch, guided by a Gaussian process or by labels.

    This project's own attack, which `auto` selects under L0 and for a patch. Where scores are
    constant or stop improving, it continues by labels. A targeted run uses `task.donors`.
    """
    region = Region(task)
    if task.threat.minimize:
        yield from _minimize_size(task, region, rng)
    while not task.threat.minimize:
        # The engine stops the search at a success, unless verification rejects it.
        yield from _SizeSearch(task, region, int(task.threat.limit), None, rng).run_queries(
            math.inf
        )


class _SizeSearch:
    """The search at one size, which can be paused and continued."""

    def __init__(
        self,
        task: Task,
        region: Region,
        size: int,
        start: Perturbation | None,
        rng: np.random.Generator,
    ) -> None:
        space_type = PatchSpace if task.threat.norm == "patch" else PixelSpace
        # With equal random streams, the decision-based search is that of a label-only run.
        label_rng, score_rng = rng.spawn(2)
        self._labels = LabelSearch(task, space_type(region, size, label_rng), start, label_rng)
        self._label_steps = _Resumable(self._labels.run_search())
        self._scores = None
        if task.threat.access != "label":
            self._scores = ScoreSearch(task, space_type(region, size, score_rng), start)
        self._steps = _Resumable(self._alternate_searches())

    @property
    def solution(self) -> Perturbation | None:
        return self._labels.solution or (self._scores.solution if self._scores else None)

    def run_queries(self, count: float) -> Search:
        """Stop early if `solution` is set."""
        while count > 0 and self.solution is None:
            yield from self._steps.run_query()
            count -= 1

    def _alternate_searches(self) -> Search:
        """After each stall the label search gets a turn, which is long if the scores mislead."""
        while True:
            step_count = (yield from self._scores.run_until_stalled()) if self._scores else 0
            for _ in range(_LABEL_TURN_LENGTH):
                yield from self._label_steps.run_query()
            for _ in range(0 if self._are_scores_consistent() else _DISTRUST_FACTOR * step_count):
                yield from self._label_steps.run_query()

    def _are_scores_consistent(self) -> bool:
        """Honest margins are lower near the decision boundary than at random perturbations."""
        near, far = self._labels.boundary_margins, self._scores and self._scores.first_margins
        return not (near and far) or median(near) < _MAX_MARGIN_RATIO * median(far)


class _Resumable:
    """Advances an endless search by one query at a time."""

    def __init__(self, search: Generator[Pixels, Any, None]) -> None:
        self._search = search
        self._candidate: Pixels | None = None

    def run_query(self) -> Search:
        if self._candidate is None:
            self._candidate = next(self._search)
        self._candidate = self._search.send((yield self._candidate))


def _minimize_size(task: Task, region: Region, rng: np.random.Generator) -> Search:
    """Bisect the size with few queries each, then spend the rest just below the best."""
    is_patch = task.threat.norm == "patch"
    max_size = min(region.mask.shape) if is_patch else region.pixel_count
    lower, upper, allowance = 0, max_size + 1, _INITIAL_ALLOWANCE
    best: Perturbation | None = None
    search, search_size = None, 0
    while upper > 1:
        size = min(math.isqrt((lower + 1) * upper), upper - 1)
        if search is None or size != search_size:
            search, search_size = _SizeSearch(task, region, size, best, rng), size
        yield from search.run_queries(allowance)
        if search.solution is not None:
            best, upper = search.solution, size
            lower = min(lower, int(0.8 * (upper - 1)))
        elif size + 1 < upper:
            lower = size
        else:
            lower, allowance = int(0.8 * (upper - 1)), 2 * allowance
