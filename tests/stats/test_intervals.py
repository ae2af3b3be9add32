import math

import numpy as np
import pytest
from scipy import stats

from pinprick.stats.intervals import Rate, compute_wilson_interval, estimate_median


@pytest.mark.parametrize("n", [1, 7, 200, 10_000])
def test_wilson_interval_matches_scipy(n):
    for count in {0, 1, n // 3, n - 1, n}:
        expected = stats.binomtest(count, n).proportion_ci(method="wilson")
        assert compute_wilson_interval(count, n) == pytest.approx(tuple(expected), abs=1e-12)


@pytest.mark.parametrize("n", [50, 200, 1000])
@pytest.mark.parametrize("true_rate", [0.02, 0.1, 0.5, 0.9])
def test_wilson_interval_has_about_95_percent_coverage(n, true_rate):
    counts = np.random.default_rng(0).binomial(n, true_rate, 4000).tolist()
    low, high = np.array([compute_wilson_interval(count, n) for count in counts]).T
    assert 0.91 <= np.mean((low <= true_rate) & (true_rate <= high)) <= 0.98


def test_bounds_cover_every_completion_of_the_run():
    rate = Rate(count=3, of=7, pending_count=2, unclassified_count=2)
    final_rates = [
        (3 + pending_successes + new_successes) / (7 + new_correct)
        for pending_successes in range(3)
        for new_correct in range(3)
        for new_successes in range(new_correct + 1)
    ]
    assert rate.bounds == (min(final_rates), max(final_rates))
    assert rate.interval == (compute_wilson_interval(3, 9)[0], compute_wilson_interval(7, 9)[1])


def test_rate_with_zero_denominator_is_nan_with_full_interval():
    assert math.isnan(Rate(0, 0).value)
    assert Rate(0, 0).interval == (0, 1)


@pytest.mark.parametrize("n", [6, 7, 30, 501])
def test_median_interval_matches_scipy(n):
    sample = np.random.default_rng(n).exponential(size=n)
    median = estimate_median(sample.tolist())
    assert median.value == np.median(sample)
    assert median.interval == tuple(stats.quantile_test(sample).confidence_interval())


def test_median_interval_has_at_least_95_percent_coverage():
    samples = np.random.default_rng(0).exponential(size=(2000, 60)).tolist()
    low, high = np.array([estimate_median(sample).interval for sample in samples]).T
    assert 0.95 <= np.mean((low <= math.log(2)) & (math.log(2) <= high)) <= 0.985


def test_median_interval_is_unbounded_for_five_samples():
    assert estimate_median([1, 2, 3, 4, 5]).interval == (0, math.inf)
