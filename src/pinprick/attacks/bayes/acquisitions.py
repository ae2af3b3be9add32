"""Acquisition functions of the best observed value and the posterior `mean` and `std`."""

import math
from collections.abc import Callable
from typing import Literal

type AcquisitionName = Literal["ei", "pi", "ucb", "mean"]
type AcquisitionResult = tuple[float, float, float]
"""The value, and its partial derivatives with respect to `mean` and `std`."""
type Acquisition = Callable[[float, float], AcquisitionResult]

# If this were 0, constant observations would give a probability of improvement of 0.5 anywhere.
MIN_IMPROVEMENT = 0.01
UCB_STD_MULTIPLIER = 1.0


def compute_expected_improvement(best: float, mean: float, std: float) -> AcquisitionResult:
    cdf, pdf = _compute_normal_cdf_and_pdf((mean - best) / std)
    return (mean - best) * cdf + std * pdf, cdf, pdf


def compute_improvement_probability(best: float, mean: float, std: float) -> AcquisitionResult:
    z = (mean - best - MIN_IMPROVEMENT) / std
    cdf, pdf = _compute_normal_cdf_and_pdf(z)
    return cdf, pdf / std, -z * pdf / std


def compute_upper_confidence_bound(best: float, mean: float, std: float) -> AcquisitionResult:
    return mean + UCB_STD_MULTIPLIER * std, 1.0, UCB_STD_MULTIPLIER


def get_posterior_mean(best: float, mean: float, std: float) -> AcquisitionResult:
    return mean, 1.0, 0.0


ACQUISITIONS: dict[AcquisitionName, Callable[[float, float, float], AcquisitionResult]] = {
    "ei": compute_expected_improvement,
    "pi": compute_improvement_probability,
    "ucb": compute_upper_confidence_bound,
    "mean": get_posterior_mean,
}


def _compute_normal_cdf_and_pdf(z: float) -> tuple[float, float]:
    return math.erfc(-z / math.sqrt(2)) / 2, math.exp(-z * z / 2) / math.sqrt(2 * math.pi)
