"""The HopSkipJump attack."""

import math
from functools import partial
from itertools import count

import numpy as np

from pinprick.attacks.protocol import Search, Task, attack
from pinprick.attacks.published.initialization import (
    create_ray_path,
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
    SearchPath,
    compute_batch_norms,
    normalize_l2,
)
from pinprick.pixels import Image

_MAX_SAMPLES = 10_000
_MAX_STEP_HALVINGS = 25


@attack("hopskipjump", norms=("linf", "l2"), needs_donor=True)
def hopskipjump(
    task: Task,
    rng: np.random.Generator,
    *,
    starts: Count = 1,
    samples: Count = 100,
    spread: Fraction = 0.01,
    probe: PixelLevels = 1.0,
) -> Search:
    """Estimates the boundary normal, steps along it, and bisects back to the boundary.

    Chen, Jordan and Wainwright, "HopSkipJumpAttack: A Query-Efficient Decision-Based Attack",
    IEEE S&P 2020.
    Symbols: `perturbation` is x_t minus the clean image, `radius` d_t, `samples` B_0, `step_size`
    xi_t, `threshold` theta, and `probe_norm` delta_t: `spread` times the previous distance.
    Decision-based: uses only whether each candidate is adversarial.

    Departures from the paper:
    - `spread` defaults to 0.01, as in ART. The paper uses the reciprocal of the input dimension,
      which converges more slowly within 1000 queries.
    - Initialization uses one binary search, without a separate blending search. If no noise sample
      is adversarial, it falls back to random color blocks.
    - It iterates until the budget is exhausted, and halves `step_size` at most 25 times.
    - A probe has an RMS of at least 1e-6, because float32 rounding erases a smaller one.
    - 8-bit pixels: a probe has an RMS of at least `probe` levels.
    """
    oracle = DecisionOracle(task, rng, probe)
    shape, dimension = task.image.shape, task.image.size
    threshold = spread / (dimension if oracle.is_linf else math.sqrt(dimension))
    create_path = _create_linf_projection_path if oracle.is_linf else create_ray_path

    def sample_probes(center: Image, probe_norm: float, batch_size: int) -> tuple[Image, Image]:
        if oracle.is_linf:
            noise = rng.random((batch_size, *shape), dtype=np.float32) - 0.5
        else:
            noise = sample_gaussian(rng, (batch_size, *shape))
        noise *= probe_norm / compute_batch_norms(noise)
        noise += center
        probes = oracle.clip_perturbation(noise)
        return probes, np.subtract(probes, center, out=noise)

    perturbation = yield from find_initial_perturbation(
        oracle, generate_uniform_candidates(task, rng, starts), starts, threshold, create_path
    )
    probe_norm = 0.1
    for iteration in count(1):
        radius = oracle.compute_norm(perturbation)
        if radius < FLOAT_RESOLUTION:
            return
        normal = yield from oracle.estimate_normal(
            partial(sample_probes, perturbation, max(probe_norm, oracle.min_probe_l2_norm)),
            min(int(samples * math.sqrt(iteration)), _MAX_SAMPLES),
            subtract_baseline=True,
        )
        direction = np.sign(normal) if oracle.is_linf else normalize_l2(normal)
        step_size = radius / math.sqrt(iteration)
        for _ in range(_MAX_STEP_HALVINGS):
            candidate = oracle.clip_perturbation(perturbation + step_size * direction)
            if (yield from oracle.is_adversarial(candidate)):
                path, norm = create_path(oracle, candidate), oracle.compute_norm(candidate)
                tolerance = oracle.clamp_tolerance(norm * threshold)
                perturbation = path((yield from oracle.bisect_boundary(path, 0.0, norm, tolerance)))
                probe_norm = spread * norm
                break
            step_size /= 2


def _create_linf_projection_path(oracle: DecisionOracle, perturbation: Image) -> SearchPath:
    """Return the projection of `perturbation` onto the L-infinity ball, parameterized by radius."""
    return lambda radius: perturbation.clip(-radius, radius)
