"""The OPT attack, and its gradient descent on the boundary distance, which Sign-OPT reuses."""

import math
from collections.abc import Callable
from itertools import count
from typing import NamedTuple

import numpy as np

from pinprick.attacks.protocol import Search, Task, attack
from pinprick.attacks.published.initialization import (
    find_initial_perturbation,
    generate_initial_candidates,
    limit_noise_samples,
)
from pinprick.attacks.published.noise import NoiseSampler, create_white_noise_sampler
from pinprick.attacks.published.oracle import (
    FLOAT_RESOLUTION,
    Count,
    DecisionOracle,
    Fraction,
    PixelLevels,
    Subsearch,
    compute_batch_norms,
    normalize_l2,
)
from pinprick.pixels import Image
from pinprick.threat.norms import compute_l2_norm

_MAX_LINE_SEARCH_TRIALS = 15
_MAX_STEP_SIZE = 1e6


class Ray(NamedTuple):
    direction: Image
    """theta, of unit length in the threat model's norm."""
    radius: float
    """g(theta): the distance to the decision boundary along `direction`."""


type GradientEstimator = Callable[[Ray, float], Subsearch[tuple[Image, Ray]]]
"""Maps a ray and the smoothing parameter to the gradient of g and the shortest ray evaluated."""


@attack("opt", norms=("linf", "l2"), needs_donor=True)
def opt(
    task: Task,
    rng: np.random.Generator,
    *,
    starts: Count = 100,
    samples: Count = 10,
    step: Fraction = 0.2,
    smoothing: Fraction = 0.001,
    probe: PixelLevels = 1.0,
) -> Search:
    """Minimizes the boundary distance over directions with finite-difference gradients.

    Cheng, Le, Chen, Yi, Zhang and Hsieh, "Query-Efficient Hard-label Black-box Attack: An
    Optimization-based Approach", ICLR 2019.
    Symbols: `direction` is theta, `radius` g(theta), `step` alpha, `smoothing` beta, `samples` q.
    Decision-based: uses only whether each candidate is adversarial.

    Departures from the paper:
    - An initial direction or line-search trial that is not adversarial at the best radius is
      rejected after one query. The reference implementation evaluates g before rejecting it.
    - An evaluation of g stops at twice the initial estimate. The reference limit of 20 is below
      the initial distance on large images.
    - If no Gaussian sample is adversarial, initialization falls back to random color blocks.
    - 8-bit pixels: beta is increased until a probe has an RMS of `probe` levels.
    """
    oracle = DecisionOracle(task, rng, probe)
    sample_noise = create_white_noise_sampler(rng, task.image.shape)

    def estimate_gradient(ray: Ray, smoothing: float) -> Subsearch[tuple[Image, Ray]]:
        gradient, best_ray = np.zeros_like(ray.direction), ray
        for _ in range(samples):
            (unit_vector,), beta = scale_probes(oracle, ray, sample_noise(1), smoothing)
            direction = oracle.normalize_direction(ray.direction + beta * unit_vector)
            radius = yield from _measure_boundary_distance(
                oracle, direction, ray.radius, smoothing, max_radius=2 * ray.radius
            )
            if math.isfinite(radius):
                gradient += unit_vector * ((radius - ray.radius) / beta)
            if radius < best_ray.radius:
                best_ray = Ray(direction, radius)
        return gradient / samples, best_ray

    yield from minimize_boundary_distance(
        task,
        rng,
        oracle,
        sample_noise,
        estimate_gradient,
        start_count=starts,
        initial_tolerance=1e-5,
        step_size=step,
        smoothing=smoothing,
    )


def minimize_boundary_distance(
    task: Task,
    rng: np.random.Generator,
    oracle: DecisionOracle,
    sample_noise: NoiseSampler,
    estimate_gradient: GradientEstimator,
    *,
    start_count: int,
    initial_tolerance: float,
    step_size: float,
    smoothing: float,
) -> Search:
    """Run gradient descent on g(theta), with a line search for `step_size`."""
    noise_samples = (math.sqrt(task.image.size) * normalize_l2(sample_noise(1)[0]) for _ in count())
    candidates = generate_initial_candidates(
        task, rng, limit_noise_samples(noise_samples, start_count)
    )
    if task.target is not None:
        start_count = min(start_count, len(task.donors))
    perturbation = yield from find_initial_perturbation(
        oracle, candidates, start_count, initial_tolerance
    )
    best_ray = Ray(oracle.normalize_direction(perturbation), oracle.compute_norm(perturbation))
    while smoothing >= 1e-8 and best_ray.radius > FLOAT_RESOLUTION:
        gradient, best_probe_ray = yield from estimate_gradient(best_ray, smoothing)
        best_ray, step_size = yield from _run_line_search(
            oracle, best_ray, gradient, step_size, smoothing
        )
        if best_probe_ray.radius < best_ray.radius:
            best_ray = best_probe_ray
        if step_size < (1e-6 if oracle.is_linf else 1e-4):
            step_size, smoothing = 1.0, smoothing / 10


def scale_probes(
    oracle: DecisionOracle, ray: Ray, noise: Image, smoothing: float
) -> tuple[Image, float]:
    """Return `noise` as unit vectors, and `smoothing` raised to reach the minimum probe norm."""
    unit_vectors = noise / compute_batch_norms(noise, is_linf=oracle.is_linf)
    probe_norm = ray.radius * (compute_l2_norm(unit_vectors[0]) or 1.0)
    return unit_vectors, max(smoothing, oracle.min_probe_l2_norm / probe_norm)


def _measure_boundary_distance(
    oracle: DecisionOracle,
    direction: Image,
    initial_radius: float,
    smoothing: float,
    max_radius: float,
) -> Subsearch[float]:
    """Evaluate g(`direction`): bracket it in steps of 1% from `initial_radius`, then bisect.

    Returns infinity if the boundary is beyond `max_radius`.
    """
    if (yield from oracle.is_adversarial(initial_radius * direction)):
        low, high = 0.99 * initial_radius, initial_radius
        while low > FLOAT_RESOLUTION and (yield from oracle.is_adversarial(low * direction)):
            low, high = 0.99 * low, low
    else:
        low, high = initial_radius, 1.01 * initial_radius
        while high <= max_radius and not (yield from oracle.is_adversarial(high * direction)):
            low, high = high, 1.01 * high
        if high > max_radius:
            return math.inf
    tolerance = oracle.clamp_tolerance(smoothing / 500)
    return (
        yield from oracle.bisect_boundary(lambda radius: radius * direction, low, high, tolerance)
    )


def _run_line_search(
    oracle: DecisionOracle, initial_ray: Ray, gradient: Image, step_size: float, smoothing: float
) -> Subsearch[tuple[Ray, float]]:
    """Double `step_size` while g decreases; if the first trial fails, backtrack by factors of 4."""

    def evaluate_step(step_size: float, best_radius: float) -> Subsearch[Ray]:
        direction = oracle.normalize_direction(initial_ray.direction - step_size * gradient)
        radius = yield from _measure_boundary_distance(
            oracle, direction, best_radius, smoothing, max_radius=best_radius
        )
        return Ray(direction, radius)

    best_ray = initial_ray
    for _ in range(_MAX_LINE_SEARCH_TRIALS):
        trial_ray = yield from evaluate_step(step_size, best_ray.radius)
        step_size = min(2 * step_size, _MAX_STEP_SIZE)
        if trial_ray.radius >= best_ray.radius:
            break
        best_ray = trial_ray
    for _ in range(_MAX_LINE_SEARCH_TRIALS):
        if best_ray is not initial_ray:
            break
        step_size /= 4
        trial_ray = yield from evaluate_step(step_size, best_ray.radius)
        if trial_ray.radius < best_ray.radius:
            best_ray = trial_ray
    return best_ray, step_size
