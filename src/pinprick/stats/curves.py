"""Success rate as a function of queries, and accuracy as a function of radius."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from pinprick.stats.intervals import Rate
from pinprick.stats.outcomes import Mask, Outcomes
from pinprick.threat import Threat


@dataclass(frozen=True)
class Curve:
    """A step function, `y[i]` on [`x[i]`, `x[i + 1]`), with a pointwise 95% confidence band."""

    x: NDArray[np.float64]
    y: NDArray[np.float64]
    low: NDArray[np.float64]
    high: NDArray[np.float64]
    is_discrete: bool = False
    """The values hold at `x` only; nothing was measured between them."""


def compute_success_curve(outcomes: Outcomes) -> Curve:
    """Success rate up to the budget of one attack; the lower bound if the run is incomplete."""
    query_counts = np.sort(outcomes.success_queries[outcomes.success])
    x = np.unique([1, *query_counts, outcomes.attack_budget])
    final_rate = outcomes.compute_success_rate()
    success_counts = query_counts.searchsorted(x, "right").tolist()
    return build_curve(x, [replace(final_rate, count=count) for count in success_counts])


def compute_adversarial_radii(outcomes: Outcomes, threat: Threat) -> NDArray[np.float64]:
    """For each image, the smallest radius at which it is known to be misclassified."""
    is_inside_ball = outcomes.success | outcomes.wrong_label_seen
    # A distance within eps that is not a success was never verified, so it is ignored.
    outside_radii = np.where(outcomes.distance > threat.limit, outcomes.distance, math.inf)
    radii = np.where(is_inside_ball, np.minimum(outcomes.distance, threat.limit), outside_radii)
    return np.where(outcomes.status == "wrong_when_clean", 0.0, radii)


def compute_accuracy_curve(outcomes: Outcomes, threat: Threat) -> Curve:
    """An upper bound on accuracy at each radius that the run searched.

    Unless `threat.minimize` is set, those are 0 and eps only: such a run stops at its first
    success and does not search beyond eps, so it would overestimate accuracy at any other radius.
    """
    radii = compute_adversarial_radii(outcomes, threat)
    x = np.array([0.0, threat.limit])
    if threat.minimize:
        finite_radii = radii[np.isfinite(radii)]
        max_radius = 1.05 * finite_radii.max(initial=threat.eps or 0) or 1.0
        max_radius = min(max_radius, 1.0) if threat.norm == "linf" else max_radius
        x = np.unique([0.0, *finite_radii, max_radius])

    def count_correct(mask: Mask) -> list[int]:
        return (mask.sum() - np.sort(radii[mask]).searchsorted(x, "right")).tolist()

    finished_counts = count_correct(outcomes.attacked & ~outcomes.pending)
    counts = zip(finished_counts, count_correct(outcomes.pending), strict=True)
    curve = build_curve(x, [Rate(correct, len(radii), pending) for correct, pending in counts])
    return replace(curve, is_discrete=not threat.minimize)


def build_curve(x: NDArray[np.generic], rates: Sequence[Rate]) -> Curve:
    low, high = np.array([rate.interval for rate in rates]).T
    return Curve(x.astype(np.float64), np.array([rate.bounds[0] for rate in rates]), low, high)
