"""CGBA and CGBA-H."""

import math
from functools import partial
from itertools import count

import numpy as np

from pinprick.attacks.protocol import Search, Task, attack
from pinprick.attacks.published.initialization import (
    create_ray_path,
    find_initial_perturbation,
    generate_initial_candidates,
)
from pinprick.attacks.published.noise import create_subspace_sampler, sample_gaussian
from pinprick.attacks.published.oracle import (
    FLOAT_RESOLUTION,
    Count,
    DecisionOracle,
    Fraction,
    PixelLevels,
    SearchPath,
    Subsearch,
    normalize_l2,
)
from pinprick.attacks.subspaces import DctSubspace
from pinprick.pixels import Image
from pinprick.threat.norms import compute_l2_norm

# The reference implementation's constants apply to inputs normalized with the ImageNet std.
_IMAGENET_STD = 0.225
_NOISE_SCALE_INCREMENT = 0.02 * _IMAGENET_STD
_MIN_PROBE_STD = 0.0002 * _IMAGENET_STD
_TOLERANCE = 0.0001 * _IMAGENET_STD
_MAX_ANGLE_TRIALS = 39


@attack("cgba", norms=("l2",), needs_donor=True)
def cgba(
    task: Task,
    rng: np.random.Generator,
    *,
    starts: Count = 1,
    samples: Count = 30,
    band: Fraction = 0.25,
    probe: PixelLevels = 2.0,
) -> Search:
    """Searches for the boundary along a semicircle in the plane of the estimated normal.

    Reza, Rahmati, Wu and Dai, "CGBA: Curvature-aware Geometric Black-box Attack", ICCV 2023: CGBA
    in untargeted runs, CGBA-H in targeted runs.
    Symbols: `perturbation` is x_b minus the clean image, `normal` eta, `samples` N_0, `probe_std`
    sigma, and `band` the fraction of DCT frequencies per axis from which probes are sampled.
    Decision-based: uses only whether each candidate is adversarial.

    Departures from the paper:
    - Every query is clipped to [0, 1], and it iterates until the budget is exhausted.
    - If no Gaussian sample is adversarial, initialization falls back to random color blocks.
    - 8-bit pixels: a probe has an RMS of `probe` levels, and the mean sign is subtracted as a
      baseline.
    """
    oracle, shape = DecisionOracle(task, rng, probe), task.image.shape
    subspace = DctSubspace(shape, (int(band * shape[1]), int(band * shape[2])))
    sample_noise = create_subspace_sampler(rng, subspace)
    probe_std = max(_MIN_PROBE_STD, oracle.min_probe_l2_norm / math.sqrt(math.prod(subspace.shape)))

    def sample_probes(center: Image, batch_size: int) -> tuple[Image, Image]:
        noise = sample_noise(batch_size)
        noise *= probe_std
        return center + noise, noise

    noise_samples = (
        oracle.clip_perturbation(scale * sample_gaussian(rng, shape))
        for scale in np.arange(_NOISE_SCALE_INCREMENT, 1, _NOISE_SCALE_INCREMENT).tolist()
    )
    perturbation = yield from find_initial_perturbation(
        oracle, generate_initial_candidates(task, rng, noise_samples), starts, _TOLERANCE
    )
    for iteration in count(1):
        radius = compute_l2_norm(perturbation)
        if radius < FLOAT_RESOLUTION:
            return
        normal = yield from oracle.estimate_normal(
            partial(sample_probes, perturbation),
            int(samples * math.sqrt(iteration)),
            subtract_baseline=oracle.is_quantized,
        )
        radial_component = float(np.vdot(normal, perturbation)) / radius
        tangent = normal - perturbation * (radial_component / radius)
        arc = partial(_compute_arc_point, oracle, perturbation, radius * normalize_l2(tangent))
        if task.target is None:
            perturbation = yield from _bisect_arc(oracle, arc, radius)
        else:
            perturbation = yield from _search_arc_and_bisect_ray(
                oracle, arc, math.atan2(compute_l2_norm(tangent), radial_component)
            )


def _compute_arc_point(
    oracle: DecisionOracle, perturbation: Image, tangent: Image, angle: float
) -> Image:
    """Evaluate the semicircle from `perturbation` (`angle` 0) to the clean image (`angle` pi/2)."""
    cosine = math.cos(angle)
    return oracle.clip_perturbation(cosine**2 * perturbation + (cosine * math.sin(angle)) * tangent)


def _bisect_arc(oracle: DecisionOracle, arc: SearchPath, radius: float) -> Subsearch[Image]:
    """CGBA step: find a non-adversarial angle on `arc`, then bisect the angle to the boundary."""
    adversarial_angle = 0.0
    for _ in range(_MAX_ANGLE_TRIALS):
        angle = (adversarial_angle + math.pi / 2) / 2
        if not (yield from oracle.is_adversarial(arc(angle))):
            tolerance = oracle.clamp_tolerance(_TOLERANCE) / radius
            return arc(
                (yield from oracle.bisect_boundary(arc, angle, adversarial_angle, tolerance))
            )
        adversarial_angle = angle
    return arc(0.0)


def _search_arc_and_bisect_ray(
    oracle: DecisionOracle, arc: SearchPath, angle: float
) -> Subsearch[Image]:
    """CGBA-H step: halve `angle` until `arc(angle)` is adversarial, then bisect its radius."""
    for _ in range(_MAX_ANGLE_TRIALS):
        angle /= 2
        candidate = arc(angle)
        if (yield from oracle.is_adversarial(candidate)):
            path, norm = create_ray_path(oracle, candidate), compute_l2_norm(candidate)
            tolerance = oracle.clamp_tolerance(_TOLERANCE)
            return path((yield from oracle.bisect_boundary(path, 0.0, norm, tolerance)))
    return arc(0.0)
