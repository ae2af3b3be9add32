"""95% confidence intervals for a proportion and for a median."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

type Interval = tuple[float, float]

TAIL_PROBABILITY = 0.025
Z_SCORE = NormalDist().inv_cdf(1 - TAIL_PROBABILITY)


def compute_wilson_interval(count: int, total: int) -> Interval:
    """Wilson score interval for `count / total`. Its width is nonzero at 0% and 100%."""
    if total == 0:
        return 0.0, 1.0
    z = Z_SCORE
    center = (count + z**2 / 2) / (total + z**2)
    margin = z * math.sqrt(count * (total - count) / total + z**2 / 4) / (total + z**2)
    return (center - margin if count > 0 else 0.0), (center + margin if count < total else 1.0)


@dataclass(frozen=True)
class Rate:
    """The proportion `count / of`, with the images that an incomplete run has not resolved."""

    count: int
    of: int
    pending_count: int = 0
    """Images in the denominator that may still be added to `count`."""
    unclassified_count: int = 0
    """Images without a clean prediction, which may still be added to both `of` and `count`."""

    @property
    def value(self) -> float:
        """NaN if the denominator is 0."""
        return self.count / self.of if self.of else math.nan

    @property
    def is_final(self) -> bool:
        return self.pending_count == self.unclassified_count == 0

    @property
    def max_denominator(self) -> int:
        return self.of + self.unclassified_count

    @property
    def bounds(self) -> Interval:
        """The minimum and maximum value over all possible completions of the run."""
        total = self.max_denominator
        return (self.count / total, self._max_count / total) if total else (0.0, 1.0)

    @property
    def interval(self) -> Interval:
        """The confidence interval, which covers sampling error at both `bounds`."""
        return (
            compute_wilson_interval(self.count, self.max_denominator)[0],
            compute_wilson_interval(self._max_count, self.max_denominator)[1],
        )

    @property
    def _max_count(self) -> int:
        return self.count + self.pending_count + self.unclassified_count


@dataclass(frozen=True)
class Median:
    value: float
    interval: Interval
    sample_size: int


def estimate_median(distances: Sequence[float]) -> Median:
    """The median, with a distribution-free confidence interval from two order statistics.

    An image without an adversarial example has distance infinity, so the median is finite only
    if more than half of the images have one.
    """
    from scipy.special import bdtr

    n = len(distances)
    order_statistics = [0.0, *sorted(distances), math.inf]
    rank = int((bdtr(np.arange(n), n, 0.5) <= TAIL_PROBABILITY).sum())
    value = float(np.median(distances)) if n else math.nan
    return Median(value, (order_statistics[rank], order_statistics[n + 1 - rank]), n)
