"""The initial adversarial perturbation for attacks that move along the decision boundary."""

from collections.abc import Callable, Iterable, Iterator
from itertools import count, islice

import numpy as np

from pinprick.attacks.protocol import Task
from pinprick.attacks.published.oracle import DecisionOracle, SearchPath, Subsearch
from pinprick.attacks.subspaces import NearestSubspace
from pinprick.pixels import Image
from pinprick.threat.norms import compute_l2_norm

_MAX_DONORS = 100
_MIN_NOISE_SAMPLES = 30


def generate_initial_candidates(
    task: Task, rng: np.random.Generator, noise_samples: Iterable[Image]
) -> Iterator[Image]:
    """Yield `noise_samples`, or donor perturbations if targeted, then color blocks indefinitely.

    Models often assign one class to all noise, so noise is never adversarial for an image of that
    class. Random color blocks receive more varied labels.
    """
    if task.target is None:
        yield from noise_samples
    else:
        yield from _generate_donor_perturbations(task)
    shape = task.image.shape
    while True:
        subspace = NearestSubspace(shape, int(rng.integers(1, 9)))
        yield subspace.to_perturbation(rng.random(subspace.shape)) - task.image


def generate_uniform_candidates(
    task: Task, rng: np.random.Generator, start_count: int
) -> Iterator[Image]:
    """Call `generate_initial_candidates` with uniform noise images."""
    shape = task.image.shape
    noise_samples = (rng.random(shape, dtype=np.float32) - task.image for _ in count())
    return generate_initial_candidates(task, rng, limit_noise_samples(noise_samples, start_count))


def limit_noise_samples(noise_samples: Iterable[Image], start_count: int) -> Iterator[Image]:
    """Take `start_count` samples, but at least `_MIN_NOISE_SAMPLES` before color blocks follow."""
    return islice(noise_samples, max(start_count, _MIN_NOISE_SAMPLES))


def create_ray_path(oracle: DecisionOracle, perturbation: Image) -> SearchPath:
    """Return the ray from the clean image through `perturbation`, parameterized by radius."""
    direction = oracle.normalize_direction(perturbation)
    return lambda radius: radius * direction


def find_initial_perturbation(
    oracle: DecisionOracle,
    candidates: Iterator[Image],
    start_count: int,
    tolerance: float,
    create_path: Callable[[DecisionOracle, Image], SearchPath] = create_ray_path,
) -> Subsearch[Image]:
    """Return the closest boundary point on the paths to the first `start_count` candidates.

    If none of them is adversarial, the search continues until one is.
    """
    best_perturbation, best_radius, candidate_count = np.zeros_like(oracle.image), np.inf, 0
    while candidate_count < start_count or best_radius == np.inf:
        candidate, candidate_count = next(candidates), candidate_count + 1
        path, norm = create_path(oracle, candidate), oracle.compute_norm(candidate)
        # A path that is not adversarial at `best_radius` cannot improve on it: skip the bisection.
        trial = candidate if norm <= best_radius else path(best_radius)
        if (yield from oracle.is_adversarial(trial)):
            best_radius = yield from oracle.bisect_boundary(
                path, 0.0, min(norm, best_radius), oracle.clamp_tolerance(tolerance)
            )
            best_perturbation = path(best_radius)
    return best_perturbation


def _generate_donor_perturbations(task: Task) -> Iterator[Image]:
    """Yield `donor - image` for each donor, in order of increasing L2 distance."""
    # Donors are loaded again when used: holding them for every concurrent image costs memory.
    distances = [compute_l2_norm(donor - task.image) for donor in islice(task.donors, _MAX_DONORS)]
    for index in np.argsort(distances, kind="stable").tolist():
        task.notes["donor"] = True
        yield task.donors[index] - task.image
