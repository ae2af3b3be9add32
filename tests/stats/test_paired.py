import math

import numpy as np
import pytest
from scipy import stats

from pinprick.stats.paired import McNemarTest, estimate_ratio_of_means, run_mcnemar_test


@pytest.mark.parametrize(("first", "second"), [(0, 6), (3, 12), (10, 10), (40, 21)])
def test_p_value_matches_exact_mcnemar_formula(first, second):
    a = np.repeat([True, False, True, False], [first, second, 20, 5])
    b = np.repeat([False, True, True, False], [first, second, 20, 5])
    test = run_mcnemar_test(a, b)
    tail = stats.binom.cdf(min(first, second), first + second, 0.5)
    assert test.p_value == pytest.approx(min(1, 2 * tail))
    assert test.difference == pytest.approx(b.mean() - a.mean())


def test_interval_matches_scipy_paired_t_test_for_large_sample():
    rng = np.random.default_rng(0)
    a = rng.random(5000) < 0.4
    b = a ^ (rng.random(5000) < 0.2)
    expected = stats.ttest_rel(b.astype(float), a.astype(float)).confidence_interval()
    assert run_mcnemar_test(a, b).interval == pytest.approx(tuple(expected), abs=1e-4)


@pytest.mark.parametrize("n", [30, 200])
@pytest.mark.parametrize(("first", "second"), [(0.1, 0.1), (0.02, 0.15), (0.3, 0.1)])
def test_interval_covers_true_difference(n, first, second):
    draws = np.random.default_rng(0).multinomial(n, [first, second, 1 - first - second], 3000)
    low, high = np.array([McNemarTest(n, a, b).interval for a, b, _ in draws.tolist()]).T
    assert 0.935 <= np.mean((low <= second - first) & (second - first <= high)) <= 0.99


def test_false_positive_rate_is_at_most_5_percent():
    draws = np.random.default_rng(0).multinomial(100, [0.15, 0.15, 0.7], 600)
    assert np.mean([McNemarTest(100, a, b).is_significant for a, b, _ in draws.tolist()]) <= 0.05


def test_interval_has_nonzero_width_without_discordant_pairs():
    test = McNemarTest(20, 0, 0)
    assert test.p_value == 1
    assert test.interval[0] < 0 < test.interval[1]


def test_bootstrap_resamples_pairs():
    cost = np.random.default_rng(0).lognormal(3, 2, 50)
    ratio = estimate_ratio_of_means(cost / 2, cost)
    assert (ratio.value, *ratio.interval) == pytest.approx((0.5, 0.5, 0.5))


def test_bootstrap_interval_covers_true_ratio():
    rng = np.random.default_rng(0)
    is_covered = []
    for seed in range(150):
        difficulty = rng.gamma(4, size=60)
        a, b = difficulty * rng.gamma(4, size=(2, 60))
        low, high = estimate_ratio_of_means(a / 2, b, seed).interval
        is_covered.append(low <= 0.5 <= high)
    assert 0.89 <= np.mean(is_covered) <= 0.99


def test_single_pair_has_ratio_but_no_interval():
    ratio = estimate_ratio_of_means([3], [6])
    assert ratio.value == 0.5
    assert all(map(math.isnan, ratio.interval))
