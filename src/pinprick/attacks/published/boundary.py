"""The Boundary Attack."""

import math
from collections import deque

import numpy as np

from pinprick.attacks.protocol import Search, Task, attack
from pinprick.attacks.published.initialization import (
    find_initial_perturbation,
    generate_uniform_candidates,
)
from pinprick.attacks.published.noise import sample_gaussian
from pinprick.attacks.published.oracle import (
    FLOAT_RESOLUTION,
    Count,
    DecisionOracle,
    Fraction,
    PixelLevels,
)
from pinprick.threat.norms import compute_l2_norm

_MAX_STEP_SIZE = 0.5


@attack("boundary", norms=("l2",), needs_donor=True)
def boundary(
    task: Task,
    rng: np.random.Generator,
    *,
    starts: Count = 1,
    sideways: Fraction = 0.01,
    inward: Fraction = 0.01,
    window: Count = 10,
    probe: PixelLevels = 2.0,
) -> Search:
    """Random walk on the boundary: an orthogonal step, then a step toward the clean image.

    Brendel, Rauber and Bethge, "Decision-Based Adversarial Attacks: Reliable Attacks Against
    Black-Box Machine Learning Models", ICLR 2018.
    Symbols: `sideways` is the orthogonal step size delta and `inward` the source step size epsilon,
    both relative to the current distance. Each is multiplied by 1.5 if its success rate over the
    last `window` trials is above 50%, and divided by 1.5 if it is below 20%.
    Decision-based: uses only whether each candidate is adversarial.

    Departures from the paper:
    - Step sizes adapt after `window` trials. Foolbox 3 adapts after 300 and 1000 steps, which
      leaves them near their initial values throughout a small budget.
    - The orthogonal step is queried separately only if the combined step is not adversarial.
    - Initialization uses binary search instead of 50 equal steps. If no noise sample is
      adversarial, it falls back to random color blocks.
    - Both step sizes are capped at half the distance.
    - 8-bit pixels: the orthogonal step has an RMS of at least `probe` levels.
    """
    oracle = DecisionOracle(task, rng, probe)
    perturbation = yield from find_initial_perturbation(
        oracle, generate_uniform_candidates(task, rng, starts), starts, tolerance=0.01
    )
    radius = compute_l2_norm(perturbation)
    orthogonal_history: deque[bool] = deque(maxlen=window)
    source_history: deque[bool] = deque(maxlen=window)
    orthogonal_step, source_step = sideways, min(inward, _MAX_STEP_SIZE)
    while source_step >= 1e-7 and radius >= FLOAT_RESOLUTION:
        orthogonal_step = min(
            max(orthogonal_step, oracle.min_probe_l2_norm / radius), _MAX_STEP_SIZE
        )
        noise = sample_gaussian(rng, perturbation.shape)
        noise -= perturbation * (float(np.vdot(noise, perturbation)) / radius**2)
        noise *= orthogonal_step * radius / (compute_l2_norm(noise) or 1.0)
        orthogonal_candidate = oracle.clip_perturbation(
            (perturbation + noise) / math.sqrt(1 + orthogonal_step**2)
        )
        orthogonal_radius = compute_l2_norm(orthogonal_candidate)
        candidate_radius = min(orthogonal_radius, (1 - source_step) * radius)
        candidate = orthogonal_candidate * (candidate_radius / (orthogonal_radius or 1.0))
        success = yield from oracle.is_adversarial(candidate)
        orthogonal_success = success or (yield from oracle.is_adversarial(orthogonal_candidate))
        orthogonal_step = _adapt_step_size(orthogonal_step, orthogonal_history, orthogonal_success)
        if orthogonal_success:
            source_step = min(
                _adapt_step_size(source_step, source_history, success), _MAX_STEP_SIZE
            )
        if success:
            perturbation, radius = candidate, candidate_radius


def _adapt_step_size(step_size: float, history: deque[bool], success: bool) -> float:
    """Append `success` to `history` and return the next step size. A change clears `history`."""
    history.append(success)
    success_rate = sum(history) / len(history)
    if len(history) != history.maxlen or 0.2 <= success_rate <= 0.5:
        return step_size
    history.clear()
    return step_size * (1.5 if success_rate > 0.5 else 1 / 1.5)
