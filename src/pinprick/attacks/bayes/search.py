"""The main loop of the Bayes attack."""

from collections.abc import Iterator
from functools import partial
from itertools import count
from typing import Annotated, Literal

import numpy as np
from pydantic import Field, PositiveInt

from pinprick.attacks.bayes.acquisitions import ACQUISITIONS, AcquisitionName
from pinprick.attacks.bayes.gaussian_process import GaussianProcess
from pinprick.attacks.bayes.geometry import LatentGeometry, create_geometry
from pinprick.attacks.bayes.lbfgs import Array, maximize_objective
from pinprick.attacks.protocol import Answer, Search, Task, attack
from pinprick.attacks.subspaces import BasisName, create_subspace
from pinprick.errors import InputError
from pinprick.threat import NormName

type SamplerName = Literal["normal", "uniform", "sobol"]

# The prior median in units of `geometry.max_l2_norm`, so that it scales with the dimension.
_RELATIVE_LENGTH_SCALE = 2.0
_MAX_ACQUISITION_ITERATIONS = 10
# A local sample is the best latent plus this multiple of a random latent.
_LOCAL_SAMPLE_SCALE = 0.5
_MAX_MARGIN = 1e6


@attack("bayes", norms=("linf", "l2", "l1"), fixed_radius=True)
def bayes(
    task: Task,
    rng: np.random.Generator,
    *,
    basis: BasisName | None = None,
    side: Annotated[int, Field(ge=1, le=64)] | None = None,
    acquisition: Literal[AcquisitionName, "random"] = "ei",
    start: SamplerName | None = None,
    initial: PositiveInt = 5,
    samples: Annotated[int, Field(ge=1, le=1024)] = 4,
    restarts: Annotated[int, Field(ge=1, le=1024)] = 1,
    memory: Annotated[int, Field(ge=8, le=2048)] = 256,
) -> Search:
    """Bayesian optimization of a low-resolution or low-frequency perturbation.

    Shukla, Sahu, Willmott and Kolter, "Simple and Efficient Hard Label Black-box Adversarial
    Attacks in Low Query Budget Regimes", KDD 2021.

    Options: `basis` maps the latent to the image ("fft" under L2, else "nearest"); `side` is the
    latent's side k; the first `initial` latents come from the sampler `start` ("normal" under
    L-infinity, else "uniform"); L-BFGS then maximizes `acquisition` from the best `restarts` of
    `samples` random latents, and "random" keeps sampling instead; `memory` is the maximum number
    of stored observations.

    The objective is 0 for an adversarial candidate and -1 otherwise, or the negative margin if
    scores are available.

    Departures:
    - Length scales are refitted only when the values differ and a quarter of them are new.
    - At `memory` observations, the half with the lowest values is evicted; ties evict the oldest.
    - The acquisition is maximized over the ball itself, not over a box and then projected, and from
      fewer samples. A duplicate latent is replaced by a new random sample.
    - Under L2 and L1 the norm equals the radius after clipping and quantization, not before.
    - The paper has no L1 or score-based variant.
    """
    threat = task.threat
    basis = basis or ("fft" if threat.norm == "l2" else "nearest")
    side = side or _get_default_side(task.image.shape, threat.norm, threat.targeted)
    subspace = create_subspace(basis, task.image.shape, side, rng)
    geometry = create_geometry(task, subspace)
    random_latents = _generate_random_latents(
        start or ("normal" if threat.norm == "linf" else "uniform"), geometry, rng
    )
    gp = GaussianProcess(geometry.dimension, _RELATIVE_LENGTH_SCALE * geometry.max_l2_norm, memory)

    for step in count():
        # Constant observations give a constant posterior mean, which has no unique maximum.
        if (
            step < initial
            or acquisition == "random"
            or (acquisition == "mean" and gp.has_constant_values)
        ):
            latent = next(random_latents)
        else:
            latent = _maximize_acquisition(
                gp, geometry, acquisition, rng, max(samples, restarts), restarts
            )
            if gp.contains_point(latent):
                latent = next(random_latents)
        task.notes["latent"] = latent.reshape(subspace.shape).astype(np.float32)
        answer = yield geometry.create_candidate(latent)
        if acquisition != "random":
            gp.add_observation(latent, _compute_objective(answer))


def _get_default_side(image_shape: tuple[int, ...], norm: NormName, targeted: bool) -> int:
    if norm == "linf":
        # Within the paper's range. Targeted attacks need fewer queries with larger blocks.
        return min(max(min(image_shape[1:]) // (4 if targeted else 2), 5), 18)
    return 12 if norm == "l2" else 32


def _compute_objective(answer: Answer) -> float:
    if answer.margin is None:
        return answer.fooled - 1.0
    return -min(max(answer.margin, -_MAX_MARGIN), _MAX_MARGIN)


def _generate_random_latents(
    sampler: SamplerName, geometry: LatentGeometry, rng: np.random.Generator
) -> Iterator[Array]:
    if sampler == "sobol":
        from scipy.stats.qmc import Sobol

        if geometry.dimension > Sobol.MAXDIM:
            raise InputError(
                f"start='sobol': the latent has {geometry.dimension} dimensions, and the maximum "
                f"is {Sobol.MAXDIM}. Use a smaller side."
            )
        sobol = Sobol(geometry.dimension, rng=rng)
    while True:
        if sampler == "sobol":
            yield geometry.project_sample(2 * sobol.random()[0] - 1)
        elif sampler == "normal":
            yield geometry.project_sample(rng.standard_normal(geometry.dimension))
        else:
            yield geometry.project_sample(rng.uniform(-1, 1, geometry.dimension))


def _maximize_acquisition(
    gp: GaussianProcess,
    geometry: LatentGeometry,
    name: AcquisitionName,
    rng: np.random.Generator,
    sample_count: int,
    restart_count: int,
) -> Array:
    best_index = int(gp.values.argmax())
    acquisition = partial(ACQUISITIONS[name], float(gp.values[best_index]))
    samples = rng.uniform(-1, 1, (sample_count, geometry.dimension))
    latents = np.array([geometry.project_latent(sample) for sample in samples])
    if not gp.has_constant_values:
        # In high dimensions no random latent is near the best one, where improvement is likeliest.
        latents[::2] = [
            geometry.project_latent(gp.points[best_index] + _LOCAL_SAMPLE_SCALE * offset)
            for offset in latents[::2]
        ]
    values = [
        acquisition(*moments)[0] for moments in zip(*gp.predict_moments(latents), strict=True)
    ]
    results = (
        maximize_objective(
            partial(gp.evaluate_acquisition, acquisition),
            latents[index],
            geometry.project_latent,
            max_step_norm=2 * geometry.max_l2_norm,
            max_iterations=_MAX_ACQUISITION_ITERATIONS,
            tolerance=0.02,
        )
        for index in np.argsort(values)[-restart_count:]
    )
    return max(results, key=lambda result: result[1])[0]
