import numpy as np
import pytest

from pinprick.attacks.published.square import build_tile, generate_side_lengths, square
from pinprick.errors import InputError
from tests.attacks.linear import collect_perturbations, compute_alignment, create_gray_task


@pytest.mark.parametrize("pixels", ["uint8", "float"])
@pytest.mark.parametrize("target", [None, 1])
@pytest.mark.parametrize("shape", [(1, 6, 6), (1, 1, 20), (3, 2, 4)])
def test_linf_reaches_linear_optimum(shape, target, pixels):
    task = create_gray_task(shape, "linf", 0.05, target=target, pixels=pixels)
    weights = np.random.default_rng(0).normal(size=shape)
    perturbations = collect_perturbations(square, task, 400, weights)
    assert compute_alignment(perturbations, weights, task.threat) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("pixels", ["uint8", "float"])
@pytest.mark.parametrize("shape", [(3, 10, 10), (1, 4, 30), (1, 1, 9)])
def test_l2_keeps_norm_at_radius_and_approaches_linear_optimum(shape, pixels):
    task = create_gray_task(shape, "l2", 0.5, pixels=pixels)
    weights = np.random.default_rng(0).normal(size=shape)
    perturbations = collect_perturbations(square, task, 600, weights)
    norms = np.linalg.norm(perturbations.reshape(600, -1), axis=1)
    assert 0.48 <= norms.min() <= norms.max() <= 0.5 + 1e-6
    # Smooth tiles approximate i.i.d. weights poorly; 600 random 300-d directions reach only 0.2.
    assert 0.4 < compute_alignment(perturbations, weights, task.threat) <= 1


def test_candidates_differ_from_initial_stripes_in_one_square():
    task = create_gray_task((3, 20, 20), "linf", 8 / 255, pixels="uint8")
    stripes, *candidates = collect_perturbations(square, task, 30, fraction=0.04, horizon=10**6)
    np.testing.assert_allclose(np.abs(stripes), 8 / 255, atol=1e-6)
    assert (stripes == stripes[:, :1]).all()
    for candidate in candidates:
        _, rows, columns = np.nonzero(candidate != stripes)
        assert np.ptp(rows) == 3
        assert np.ptp(columns) <= 3


def test_candidate_never_equals_current_image():
    task = create_gray_task((1, 4, 4), "linf", 0.1)
    initial, *candidates = collect_perturbations(square, task, 100)
    assert all((candidate != initial).any() for candidate in candidates)


def test_radius_below_pixel_precision_terminates():
    assert not collect_perturbations(square, create_gray_task((1, 4, 4), "linf", 1e-12), 5).any()


def test_area_halves_at_published_milestones():
    side_lengths = np.fromiter(generate_side_lengths(1000, 2.0**20), int, 1500)
    assert np.flatnonzero(np.diff(side_lengths)).tolist() == [1, 5, 20, 50, 100, 200, 400, 600, 800]
    assert side_lengths[-1] == round(2**5.5)


def test_l2_tile_matches_paper():
    edge, center = 1 / 4, 1 + 1 / 4
    upper = np.array([[edge, center, edge]])
    lower = np.array([[edge, edge, edge], [edge, center, edge]])
    expected = np.vstack([upper / np.linalg.norm(upper), -lower / np.linalg.norm(lower)])
    np.testing.assert_allclose(build_tile(3, 3), expected / np.sqrt(2), rtol=1e-6)


def test_uniform_update_with_clean_start_uses_values_between_bounds():
    task = create_gray_task((1, 6, 6), "linf", 0.1)
    weights = np.random.default_rng(0).normal(size=task.image.shape)
    perturbations = collect_perturbations(
        square, task, 800, weights, start="clean", update="uniform"
    )
    assert not perturbations[0].any()
    assert ((np.abs(perturbations) > 0.01) & (np.abs(perturbations) < 0.09)).any()
    assert 0.9 < compute_alignment(perturbations, weights, task.threat) <= 1 + 1e-5


def test_uniform_update_is_rejected_under_l2():
    with pytest.raises(InputError, match="update='uniform' requires norm='linf'"):
        collect_perturbations(square, create_gray_task((1, 6, 6), "l2", 1), 1, update="uniform")
