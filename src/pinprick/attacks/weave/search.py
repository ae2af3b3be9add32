"""Weave's main loop: initialization, then local search alternating with a linear model."""

import copy
import math
from functools import partial

import numpy as np

from pinprick.attacks.protocol import Answer, Search, Task, attack
from pinprick.attacks.weave.boundary_model import BoundaryModel
from pinprick.attacks.weave.geometry import GEOMETRIES
from pinprick.attacks.weave.gradient_basis import (
    GradientBasis,
    estimate_high_band_weight,
    is_fine_scale,
)
from pinprick.attacks.weave.initialization import Initializer, select_donor_deltas
from pinprick.attacks.weave.l1_space import run_l1_search
from pinprick.attacks.weave.local_search import LocalSearch
from pinprick.attacks.weave.patterns import PatternGenerator, compute_nonzero_norm, select_patterns
from pinprick.attacks.weave.restarts import run_with_restarts
from pinprick.attacks.weave.resumable import ResumableSearch
from pinprick.attacks.weave.score_audit import ScoreAuditor
from pinprick.attacks.weave.score_model import ScoreModel
from pinprick.attacks.weave.state import SearchState
from pinprick.attacks.weave.transfer import GuidedSearch

# Above this RMS perturbation at eps, a linear model approximates the classifier poorly. On the way
# to eps, it still beats the local search at up to `_MAX_RMS_FACTOR` times that.
_MAX_LINEAR_RMS, _MAX_RMS_FACTOR = 0.08, 2.5
# Under L-infinity with labels, the local search exploits an undefended network's nonlinearity and
# is faster. So the boundary model waits in proportion to the evidence of such a network: the
# gratings that were accepted, and the high frequencies in the direction.
_LINF_DELAY, _DELAY_PER_GRATING, _HIGH_BAND_DELAY = 65, 70, 200
_FINE_SCALE_DELAY = 60


@attack("weave", norms=("linf", "l2", "l1"), version=5)
def weave(
    task: Task,
    rng: np.random.Generator,
    *,
    plane: bool = True,
    record: bool = True,
) -> Search:
    """Pattern-based local search with a Bayesian linear model of the classifier.

    This project's own attack, which `auto` selects. It is decision-based or score-based, and uses
    `task.donors` and `task.surrogates` if present. Where scores do not predict label changes, it
    continues by labels.

    Each option disables one component for ablations: `plane` is the linear model, and `record`
    selects patterns by acceptance rate.
    """
    donor_deltas = select_donor_deltas(task.image, task.donors) if task.target is not None else []
    if task.target is not None:
        task.notes["donor"] = bool(donor_deltas)

    def create_search(rng: np.random.Generator, is_score_based: bool) -> tuple[SearchState, Search]:
        generator = PatternGenerator(task.image, rng, task.mask)
        generator.donor_deltas = [generator.apply_mask(delta) for delta in donor_deltas]
        geometry = GEOMETRIES[task.threat.norm](generator, task.threat)
        state = SearchState(task, geometry, is_score_based)
        start_search = partial(_run_search, state, generator, plane, record)
        if not is_score_based and state.eps > 0 and task.target is None:
            start_search = partial(run_with_restarts, state, start_search)
        if task.surrogates:
            return state, GuidedSearch(state, start_search, rng.spawn(1)[0]).run_search()
        is_untargeted_l1 = task.threat.norm == "l1" and task.target is None
        if is_score_based and is_untargeted_l1 and generator.is_small_image:
            return state, run_l1_search(state, rng)
        return state, start_search()

    if task.threat.access == "scores" and task.threat.radius > 0:
        # With equal random streams, the decision-based search is that of a label-only run.
        score_search = ResumableSearch(*create_search(copy.deepcopy(rng), is_score_based=True))
        label_search = ResumableSearch(*create_search(rng, is_score_based=False))
        yield from ScoreAuditor(score_search, label_search).run_searches()
    else:
        yield from create_search(rng, is_score_based=False)[1]


def _run_search(
    state: SearchState,
    generator: PatternGenerator,
    use_boundary_model: bool,
    is_adaptive: bool,
) -> Search:
    task, norm, rng = state.task, state.task.threat.norm, generator.rng
    patterns = select_patterns(generator, norm)
    initializer = Initializer(state, generator, patterns.initial)
    # With scores, any direction is accepted, including that of a surrogate that does not transfer.
    if state.eps > 0 and (state.radius == math.inf or state.is_score_based):
        yield from initializer.try_directions_at_eps()
    if not state.is_score_based:
        yield from initializer.find_adversarial_direction()

    if initializer.best_pattern is not None:
        patterns.preferred.append(initializer.best_pattern)
    local_search = LocalSearch(state, patterns, rng, is_adaptive=is_adaptive)
    clean: Answer | None = None
    while True:
        yield from local_search.run_while_fast()
        grating_count = local_search.count_acceptances(patterns.initial[0])
        if use_boundary_model and _is_linear_model_due(state, generator, grating_count):
            basis = GradientBasis(generator, state.perturbation, state.prior_gradients)
            if state.is_score_based:
                clean = clean or (yield task.image)
                yield from ScoreModel(state, basis, clean, rng).run_until_stalled()
            else:
                yield from BoundaryModel(state, basis, rng).run_until_stalled()


def _is_linear_model_due(
    state: SearchState, generator: PatternGenerator, accepted_grating_count: float
) -> bool:
    """Whether a linear model is likely to be faster than the local search from here on."""
    delta, norm = state.perturbation, state.task.threat.norm
    rms = compute_nonzero_norm(delta) / math.sqrt(delta.size * generator.mask_fraction)
    if norm == "linf" and rms > 1e-7:
        rms = state.radius  # The model's own directions saturate every pixel.
    rms_factor = min(state.radius / state.eps, _MAX_RMS_FACTOR) if state.eps else 1
    # The basis cannot represent sparse (L1) perturbations.
    if norm == "l1" or not 1e-7 < rms < _MAX_LINEAR_RMS * rms_factor:
        return False
    if is_fine_scale(generator, delta):
        # The basis holds little of such a gradient, which only scores under L2 make up for.
        return state.is_score_based and norm == "l2" and state.query_count >= _FINE_SCALE_DELAY
    if state.is_score_based or norm != "linf":
        return True
    delay = _LINF_DELAY + _DELAY_PER_GRATING * max(0, accepted_grating_count - 1)
    delay += _HIGH_BAND_DELAY * estimate_high_band_weight(generator, delta)
    return state.query_count >= delay
