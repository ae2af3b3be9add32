"""Distances, projections and pixel conversions, checked against NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pinprick.pixels import Layout, compute_digest, to_float, to_uint8
from pinprick.threat import NORMS, Threat

NUMPY_ORD = {"linf": np.inf, "l2": 2, "l1": 1}
property_settings = settings(max_examples=40, deadline=None, derandomize=True, database=None)
seeds = st.integers(0, 2**32)


def make_image_and_perturbation(seed):
    """Return a uint8 image with many saturated pixels, and a perturbation of random scale."""
    rng = np.random.default_rng(seed)
    levels = rng.integers(-60, 316, (3, 5, 4)).clip(0, 255).astype(np.uint8)
    return levels, (rng.normal(size=levels.shape) * 10 ** rng.uniform(-3, 1)).astype(np.float32)


def compute_reference_distance(a, b, norm):
    a, b = (x / 255 if x.dtype == np.uint8 else x.astype(float) for x in (a, b))
    return np.linalg.norm((a - b).ravel(), NUMPY_ORD[norm])


def test_uint8_to_float_round_trip_is_exact():
    levels = np.arange(256, dtype=np.uint8)
    assert np.array_equal(to_uint8(to_float(levels)), levels)
    assert to_uint8(np.array([-1, 0.49, 0.51, 254.6, 300]) / 255).tolist() == [0, 0, 1, 255, 255]


def test_linf_eps_admits_its_level_but_not_next_level():
    for level in range(1, 255):
        for eps in (level / 255, float(np.float32(level / 255)), (level + 0.99) / 255):
            assert Threat(eps=eps).is_within_limit(level / 255)
            assert not Threat(eps=eps).is_within_limit((level + 1) / 255)


@pytest.mark.parametrize("norm", ["linf", "l2", "l1"])
@property_settings
@given(seeds)
def test_distance_matches_numpy_without_uint8_overflow(norm, seed):
    a, b = make_image_and_perturbation(seed)[0], make_image_and_perturbation(seed + 1)[0]
    for pair in ((a, b), (to_float(a), b), (to_float(a), to_float(b))):
        assert Threat(norm).distance(*pair) == pytest.approx(
            compute_reference_distance(a, b, norm), rel=1e-6
        )


@pytest.mark.parametrize("pixels", ["uint8", "float"])
@pytest.mark.parametrize("norm", ["linf", "l2", "l1"])
@property_settings
@given(seeds, st.floats(1 / 255, 0.9))
def test_projected_image_is_inside_ball_after_rounding(norm, pixels, seed, eps):
    (levels, delta), threat = make_image_and_perturbation(seed), Threat(norm, eps, pixels=pixels)
    model_input = threat.as_sent(threat.project(to_float(levels), delta))
    assert threat.is_within_limit(threat.distance(model_input, threat.as_sent(levels)))
    assert compute_reference_distance(model_input, levels, norm) <= eps + 1e-6


@pytest.mark.parametrize("pixels", ["uint8", "float"])
@pytest.mark.parametrize(("norm", "radius"), [("linf", 20 / 255), ("l2", 0.5), ("l1", 3)])
@property_settings
@given(seeds)
def test_stretch_reaches_radius_within_tolerance(norm, radius, pixels, seed):
    (levels, direction), threat = make_image_and_perturbation(seed), Threat(norm, pixels=pixels)
    model_input = threat.as_sent(threat.stretch(to_float(levels), direction, radius))
    min_fraction = 0.4 if norm == "linf" else 0.95
    assert (
        min_fraction * radius
        <= compute_reference_distance(model_input, levels, norm)
        <= radius + 1e-6
    )


@pytest.mark.parametrize("norm", ["linf", "l2", "l1"])
@property_settings
@given(seeds, st.floats(0.01, 2))
def test_projection_is_nearest_point_of_ball(norm, seed, radius):
    """p is nearest to d when no point q of the ball has (d - p) . q > (d - p) . p."""
    delta = make_image_and_perturbation(seed)[1].astype(float).ravel()
    point = NORMS[norm].project(delta, radius)
    dual_order = {"linf": 1, "l2": 2, "l1": np.inf}[norm]
    assert np.linalg.norm(point, NUMPY_ORD[norm]) <= radius * (1 + 1e-9)
    assert (delta - point) @ point == pytest.approx(
        radius * np.linalg.norm(delta - point, dual_order)
    )


def test_digest_depends_on_values_not_memory_order():
    levels = make_image_and_perturbation(0)[0]
    assert (
        compute_digest(np.asfortranarray(levels))
        == compute_digest(levels)
        != compute_digest(levels[::-1])
    )


def test_restored_float_example_is_not_rounded_to_uint8():
    restored = Layout("nhw", "uint8", 255).restore_images(np.full((1, 1, 2, 2), 0.5, np.float32))
    assert (restored.shape, restored.max()) == ((1, 2, 2), 127.5)
