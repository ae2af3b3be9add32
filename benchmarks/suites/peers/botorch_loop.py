"""The Bayes attack's overhead, against a BoTorch loop that refits on every query."""

import time
import warnings
from typing import Any

import numpy as np

from benchmarks.bayes_overhead import LATENT_SIDE, measure_bayes_overhead_ms
from benchmarks.formatting import Rows, create_renderer
from benchmarks.models import RESNET18
from benchmarks.suite import BenchmarkConfig, Measurement, Table
from pinprick.attacks.subspaces import FourierSubspace

_INITIAL_SAMPLE_COUNT = 5
_LATENT_BOUND = 2.0


def _run_botorch_step(latents: Any, objectives: Any) -> None:
    """One step as in the paper: fit Matern-5/2 with ARD, then maximize expected improvement."""
    import torch
    from botorch.acquisition import LogExpectedImprovement
    from botorch.fit import fit_gpytorch_mll
    from botorch.models import SingleTaskGP
    from botorch.models.utils.gpytorch_modules import get_matern_kernel_with_gamma_prior
    from botorch.optim import optimize_acqf
    from gpytorch.mlls import ExactMarginalLogLikelihood

    dimension = latents.shape[1]
    kernel = get_matern_kernel_with_gamma_prior(ard_num_dims=dimension)
    process = SingleTaskGP(latents, objectives, covar_module=kernel)
    fit_gpytorch_mll(ExactMarginalLogLikelihood(process.likelihood, process))
    bounds = [[-_LATENT_BOUND] * dimension, [_LATENT_BOUND] * dimension]
    acquisition = LogExpectedImprovement(process, objectives.max())
    # `num_restarts` and `raw_samples` match the defaults of `bayes`, so both do the same search.
    optimize_acqf(
        acquisition, torch.tensor(bounds, dtype=latents.dtype), q=1, num_restarts=1, raw_samples=4
    )


def _time_botorch_steps(dimension: int, observation_counts: range) -> list[float]:
    import torch

    torch.manual_seed(0)
    latents = torch.rand(observation_counts.stop, dimension, dtype=torch.float64) * 2 - 1
    objectives = -torch.ones(observation_counts.stop, 1, dtype=torch.float64)
    step_seconds = []
    with warnings.catch_warnings(action="ignore"):
        _run_botorch_step(latents[:_INITIAL_SAMPLE_COUNT], objectives[:_INITIAL_SAMPLE_COUNT])
        for count in observation_counts:
            start = time.perf_counter()
            _run_botorch_step(latents[:count], objectives[:count])
            step_seconds.append(time.perf_counter() - start)
    return step_seconds


def measure_overheads(config: BenchmarkConfig) -> dict[str, Any]:
    """Both observe a constant label, as a decision-based search does until it succeeds."""
    query_count, image_batch = config.select_size(200, 20), RESNET18.load_images(config, 1)
    pinprick_ms = measure_bayes_overhead_ms(image_batch, query_count)
    dimension = int(np.prod(FourierSubspace(image_batch.shape[1:], LATENT_SIDE).shape))
    # Steps have no state but the observations, so every tenth step is a representative sample.
    step_seconds = _time_botorch_steps(dimension, range(_INITIAL_SAMPLE_COUNT + 4, query_count, 10))
    step_count = query_count - _INITIAL_SAMPLE_COUNT
    return {
        "queries": query_count,
        "ours": pinprick_ms,
        "botorch": 1000 * float(np.mean(step_seconds)) * step_count / query_count,
    }


def _build_rows(values: dict[str, Any]) -> Rows:
    botorch_ms, pinprick_ms = values["botorch"], values["ours"]
    speedup = botorch_ms / pinprick_ms
    return [[values["queries"], f"{botorch_ms:.0f}", f"{pinprick_ms:.2f}", f"{speedup:.0f}"]]


CASES = [Measurement("peers-time-bayes", measure_overheads, "bayes")]
TABLES = [
    Table(
        "The Bayes attack against BoTorch",
        """Time outside the model, for a 3x12x12x2 latent and a constant label. BoTorch fits
        a new Gaussian process and maximizes expected improvement for every query, as the paper's
        code does; every tenth step is timed, on random latents. Only pinprick's time includes the
        engine and building 224x224 images. In a fresh process pinprick is up to twice as slow.""",
        create_renderer(
            "peers-time-bayes",
            ["Queries", "BoTorch, ms per query", "`bayes`, ms per query", "Speedup"],
            _build_rows,
        ),
    )
]
