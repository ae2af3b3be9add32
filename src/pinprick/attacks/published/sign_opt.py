"""Sign-OPT, in pixel space and in a low-frequency Fourier subspace."""

import numpy as np

from pinprick.attacks.protocol import Search, Task, attack
from pinprick.attacks.published.noise import (
    NoiseSampler,
    create_subspace_sampler,
    create_white_noise_sampler,
)
from pinprick.attacks.published.opt import Ray, minimize_boundary_distance, scale_probes
from pinprick.attacks.published.oracle import (
    Count,
    DecisionOracle,
    Fraction,
    PixelLevels,
    Subsearch,
    compute_batch_norms,
)
from pinprick.attacks.subspaces import FourierSubspace
from pinprick.pixels import Image


@attack("sign-opt", norms=("linf", "l2"), needs_donor=True)
def sign_opt(
    task: Task,
    rng: np.random.Generator,
    *,
    starts: Count = 100,
    samples: Count = 200,
    step: Fraction = 0.2,
    smoothing: Fraction = 0.001,
    probe: PixelLevels = 1.0,
) -> Search:
    """OPT using only the sign of each directional derivative, at one query per direction.

    Cheng, Singh, Chen, Chen, Liu and Hsieh, "Sign-OPT: A Query-Efficient Hard-label Adversarial
    Attack", ICLR 2020.
    Symbols: `direction` is theta, `radius` g(theta), `step` alpha, `smoothing` beta, `samples` Q.
    Decision-based: uses only whether each candidate is adversarial.

    Departures from the paper:
    - Those of `opt`.
    - 8-bit pixels, where probes are larger: a probe is not renormalized, which would move it off
      the boundary, and the mean sign is subtracted as a baseline.
    """
    sample_noise = create_white_noise_sampler(rng, task.image.shape)
    return _run_sign_opt(task, rng, sample_noise, starts, samples, step, smoothing, probe)


@attack("sign-opt-fft", norms=("linf", "l2"), needs_donor=True)
def sign_opt_fft(
    task: Task,
    rng: np.random.Generator,
    *,
    side: Count = 12,
    starts: Count = 100,
    samples: Count = 200,
    step: Fraction = 0.2,
    smoothing: Fraction = 0.001,
    probe: PixelLevels = 1.0,
) -> Search:
    """Sign-OPT with random directions sampled from the Bayes attack's FFT subspace.

    A baseline in Shukla, Sahu, Willmott and Kolter, "Simple and Efficient Hard Label Black-box
    Adversarial Attacks in Low Query Budget Regimes", KDD 2021.
    Symbols: `side` is k, for k x k cosine and k x k sine coefficients per channel. The other
    symbols and the departures from the paper are those of `sign-opt`.
    Decision-based: uses only whether each candidate is adversarial.
    """
    sample_noise = create_subspace_sampler(rng, FourierSubspace(task.image.shape, side))
    return _run_sign_opt(task, rng, sample_noise, starts, samples, step, smoothing, probe)


def _run_sign_opt(
    task: Task,
    rng: np.random.Generator,
    sample_noise: NoiseSampler,
    start_count: int,
    sample_count: int,
    step_size: float,
    smoothing: float,
    probe_levels: float,
) -> Search:
    oracle = DecisionOracle(task, rng, probe_levels)

    def estimate_gradient(ray: Ray, smoothing: float) -> Subsearch[tuple[Image, Ray]]:
        def sample_probes(batch_size: int) -> tuple[Image, Image]:
            unit_vectors, beta = scale_probes(oracle, ray, sample_noise(batch_size), smoothing)
            probes = ray.direction + beta * unit_vectors
            probes *= (
                ray.radius
                if oracle.is_quantized
                else ray.radius / compute_batch_norms(probes, is_linf=oracle.is_linf)
            )
            return probes, unit_vectors

        normal = yield from oracle.estimate_normal(
            sample_probes, sample_count, subtract_baseline=oracle.is_quantized
        )
        # g decreases toward adversarial probes, so its gradient is the negated normal.
        return -normal, ray

    return minimize_boundary_distance(
        task,
        rng,
        oracle,
        sample_noise,
        estimate_gradient,
        start_count=start_count,
        initial_tolerance=1e-3,
        step_size=step_size,
        smoothing=smoothing,
    )
