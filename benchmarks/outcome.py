"""The per-image results of one attack on one sample."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from pinprick.stats.intervals import Rate
from pinprick.stats.paired import Ratio, estimate_ratio_of_means


@dataclass(frozen=True)
class AttackOutcome:
    fooled_at: Mapping[int, int | None]
    """Dataset index of each correctly classified image -> queries to success; None if failed."""
    budget: int
    image_count: int
    """The sample size, including images that are misclassified when clean."""

    @property
    def attacked_count(self) -> int:
        return len(self.fooled_at)

    @property
    def success_queries(self) -> NDArray[np.int64]:
        """The query counts of the successes, in ascending order."""
        return np.sort(np.array([q for q in self.fooled_at.values() if q], dtype=np.int64))

    @property
    def success_rate(self) -> Rate:
        return Rate(len(self.success_queries), self.attacked_count)

    @property
    def costs(self) -> NDArray[np.int64]:
        """Query counts in index order, with a failure counted as `budget`."""
        return np.array([self.fooled_at[index] or self.budget for index in sorted(self.fooled_at)])

    @property
    def mean_cost(self) -> float:
        return float(self.costs.mean()) if self.attacked_count else math.nan

    def truncate_to_budget(self, budget: int) -> Self:
        """Return the outcome of the same run stopped after `budget` queries per image."""
        fooled_at = {index: q if q and q <= budget else None for index, q in self.fooled_at.items()}
        return replace(self, fooled_at=fooled_at, budget=budget)

    def find_min_budget(self, success_rate: float) -> float:
        """Return the smallest budget that reaches `success_rate`, or infinity if none does."""
        required_count = math.ceil(success_rate * self.attacked_count - 1e-9)
        budgets = [0, *self.success_queries.tolist(), math.inf]
        return budgets[min(required_count, len(budgets) - 1)]

    def intersect_images(self, other: Self) -> Self:
        fooled_at = {index: q for index, q in self.fooled_at.items() if index in other.fooled_at}
        image_count = min(self.image_count, other.image_count)
        return replace(self, fooled_at=fooled_at, image_count=image_count)


def pair_outcomes(a: AttackOutcome, b: AttackOutcome) -> tuple[AttackOutcome, AttackOutcome]:
    """Restrict both to their common images: the smaller sample, as both prefix one shuffle."""
    return a.intersect_images(b), b.intersect_images(a)


def compute_cost_ratio(numerator: AttackOutcome, denominator: AttackOutcome) -> Ratio:
    """Return the ratio of mean costs on the common images."""
    numerator, denominator = pair_outcomes(numerator, denominator)
    return estimate_ratio_of_means(numerator.costs, denominator.costs)
