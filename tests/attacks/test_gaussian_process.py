"""The Gaussian process and its optimizer, against scikit-learn and SciPy."""

from functools import partial

import numpy as np
import pytest
from scipy import integrate, optimize, stats
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel

from pinprick.attacks.bayes.acquisitions import ACQUISITIONS, MIN_IMPROVEMENT, UCB_STD_MULTIPLIER
from pinprick.attacks.bayes.gaussian_process import (
    PRIOR_NOISE,
    GaussianProcess,
    compute_log_likelihood,
    compute_log_posterior,
    fit_log_params,
)
from pinprick.attacks.bayes.lbfgs import maximize_objective

DIMENSION = 4
PRIOR_MEAN = np.log([1.5] * DIMENSION + [PRIOR_NOISE])


def sample_observations(observation_count, seed=0):
    points = np.random.default_rng(seed).uniform(-1, 1, (observation_count, DIMENSION))
    return points, 3 + np.sin(4 * points[:, 0]) + 0.3 * points[:, 1]


def train_gaussian_process(points, values, capacity=64):
    gp = GaussianProcess(DIMENSION, 1.5, capacity)
    for point, value in zip(points, values, strict=True):
        gp.add_observation(point, value)
    return gp


def compute_expected_moments(gp, points):
    mean, amplitude, _ = gp.fit
    scales = np.exp(gp.log_params)
    reference = GaussianProcessRegressor(
        ConstantKernel(amplitude) * Matern(scales[:-1], nu=2.5),
        alpha=amplitude * scales[-1],
        optimizer=None,
    ).fit(gp.points, gp.values - mean)
    offsets, stds = reference.predict(points, return_std=True)
    return mean + offsets, stds


@pytest.mark.parametrize(("observation_count", "capacity"), [(1, 64), (4, 64), (37, 64), (45, 16)])
def test_posterior_matches_sklearn_after_updates_refits_and_eviction(observation_count, capacity):
    gp = train_gaussian_process(*sample_observations(observation_count), capacity)
    points, _ = sample_observations(20, seed=1)
    np.testing.assert_allclose(
        gp.predict_moments(points), compute_expected_moments(gp, points), 1e-6
    )


def test_log_likelihood_and_gradient_match_sklearn():
    points, values = sample_observations(25)
    log_params = np.log([0.5, 1, 2, 3, 0.01])
    value, gradient, fit = compute_log_likelihood(points, values, log_params)

    covariance = ConstantKernel() * (Matern(np.ones(DIMENSION), nu=2.5) + WhiteKernel())
    reference = GaussianProcessRegressor(covariance, alpha=0, optimizer=None)
    expected, expected_gradient = reference.fit(points, values - fit.mean).log_marginal_likelihood(
        np.append(np.log(fit.amplitude), log_params), eval_gradient=True
    )
    assert value == pytest.approx(expected)
    np.testing.assert_allclose(gradient, expected_gradient[1:], rtol=1e-6)


def test_log_posterior_gradient_matches_finite_differences():
    compute_posterior = partial(
        compute_log_posterior, *sample_observations(25), prior_mean=PRIOR_MEAN
    )
    log_params = np.log([0.5, 1, 2, 3, 0.01])
    expected = optimize.approx_fprime(log_params, lambda trial: compute_posterior(trial)[0], 1e-6)
    np.testing.assert_allclose(compute_posterior(log_params)[1], expected, atol=1e-3)


def test_fit_approaches_scipy_optimum_and_ranks_dimensions_by_relevance():
    points, values = sample_observations(40)

    def compute_log_density(log_params):
        return compute_log_posterior(points, values, log_params, PRIOR_MEAN)[0]

    fitted = fit_log_params(points, values, PRIOR_MEAN, PRIOR_MEAN)
    max_offset = np.array([3] * DIMENSION + [6])
    bounds = optimize.Bounds(PRIOR_MEAN - max_offset, PRIOR_MEAN + max_offset)
    max_log_density = -optimize.minimize(
        lambda log_params: -compute_log_density(log_params), PRIOR_MEAN, bounds=bounds
    ).fun
    assert compute_log_density(fitted) - compute_log_density(PRIOR_MEAN) >= 0.97 * (
        max_log_density - compute_log_density(PRIOR_MEAN)
    )
    assert fitted[0] < fitted[1] < fitted[2:4].min()


@pytest.mark.parametrize("name", ACQUISITIONS)
def test_acquisition_matches_definition_and_finite_differences(name):
    gp = train_gaussian_process(*sample_observations(12))
    point = np.array([0.4, 0.8, -0.5, 0.1])
    (mean,), (std,) = compute_expected_moments(gp, point[None])
    best, posterior = mean + 0.5 * std, stats.norm(mean, std)
    expected = {
        "ei": integrate.quad(lambda y: (y - best) * posterior.pdf(y), best, best + 9 * std)[0],
        "pi": posterior.sf(best + MIN_IMPROVEMENT),
        "ucb": mean + UCB_STD_MULTIPLIER * std,
        "mean": mean,
    }[name]

    evaluate_acquisition = partial(gp.evaluate_acquisition, partial(ACQUISITIONS[name], best))
    value, gradient = evaluate_acquisition(point)
    assert value == pytest.approx(expected)
    expected_gradient = optimize.approx_fprime(
        point, lambda trial: evaluate_acquisition(trial)[0], 1e-7
    )
    np.testing.assert_allclose(gradient, expected_gradient, atol=1e-4)


def test_constant_values_preserve_prior_params_and_positive_variance():
    points = np.repeat(sample_observations(100)[0], 3, axis=0)
    gp = train_gaussian_process(points, np.full(300, -1.0))
    means, stds = gp.predict_moments(points)
    np.testing.assert_array_equal(gp.log_params, PRIOR_MEAN)
    assert (means == -1).all()
    assert (stds > 0).all()


def test_eviction_retains_highest_values_and_newest_ties():
    points, _ = sample_observations(9)
    gp = train_gaussian_process(points, [5, 0, 0, 0, 0, 0, 0, 0, 0], capacity=8)
    np.testing.assert_array_equal(gp.points, points[[0, 5, 6, 7, 8]])
    assert gp.contains_point(points[0])
    assert not gp.contains_point(points[1])


@pytest.mark.parametrize("scale", [1e-12, 1, 1e9])
def test_lbfgs_maximizes_box_constrained_quadratic_at_any_scale(scale):
    rng = np.random.default_rng(3)
    matrix, targets = rng.normal(size=(30, 12)), 6 * rng.normal(size=30)

    def compute_objective(point):
        residual = targets - matrix @ point
        return -scale * residual @ residual, 2 * scale * residual @ matrix

    actual, _ = maximize_objective(
        compute_objective,
        np.zeros(12),
        lambda x: x.clip(-1, 1),
        max_step_norm=2,
        max_iterations=60,
        tolerance=1e-12,
    )
    expected = optimize.lsq_linear(matrix, targets, (-1, 1), method="bvls").x
    assert (np.abs(expected) == 1).any()
    np.testing.assert_allclose(actual, expected, atol=1e-3)
