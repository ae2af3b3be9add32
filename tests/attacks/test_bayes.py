import tracemalloc
from typing import get_args

import numpy as np
import pytest
from scipy import optimize
from scipy.spatial.distance import pdist

import pinprick
from pinprick.attacks.bayes import bayes
from pinprick.attacks.bayes.geometry import L1Geometry
from pinprick.attacks.protocol import Answer
from pinprick.attacks.subspaces import BasisName, FourierSubspace, NearestSubspace
from pinprick.errors import InputError
from tests.attacks.linear import collect_perturbations, compute_alignment, create_gray_task
from tests.synthetic_models import make_gray_images, make_linear_model

RADII = {"linf": 0.1, "l2": 0.5, "l1": 3.0}


@pytest.mark.parametrize("pixels", ["uint8", "float"])
@pytest.mark.parametrize("norm", RADII)
@pytest.mark.parametrize("basis", get_args(BasisName.__value__))
def test_perturbation_norm_is_close_to_radius_and_within_it(basis, norm, pixels):
    task = create_gray_task((3, 10, 14), norm, RADII[norm], pixels=pixels, access="label")
    norms = [
        task.threat.size(delta)
        for delta in collect_perturbations(bayes, task, 9, basis=basis, side=4)
    ]
    assert 0.9 * task.threat.radius <= min(norms) <= max(norms) <= task.threat.radius + 1e-5


@pytest.mark.parametrize("acquisition", ["ei", "pi", "ucb", "mean"])
@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_score_based_search_approaches_linear_optimum_unlike_random_search(norm, acquisition):
    task = create_gray_task((1, 6, 6), norm, RADII[norm])
    weights = np.random.default_rng(0).normal(size=task.image.shape)

    def compute_optimality_ratio(acquisition):
        deltas = collect_perturbations(
            bayes, task, 80, weights, basis="nearest", side=6, acquisition=acquisition
        )
        return compute_alignment(deltas, weights, task.threat)

    assert compute_optimality_ratio("random") < 0.6
    assert 0.9 < compute_optimality_ratio(acquisition) <= 1 + 1e-5


def test_l1_search_finds_pixel_with_largest_weight():
    task = create_gray_task((1, 4, 4), "l1", 0.4)
    weights = np.random.default_rng(1).normal(size=task.image.shape)
    assert (
        compute_alignment(collect_perturbations(bayes, task, 40, weights), weights, task.threat)
        > 0.99
    )


@pytest.mark.parametrize("acquisition", ["ei", "pi", "ucb"])
def test_decision_based_queries_are_farther_apart_than_random_queries(acquisition):
    task = create_gray_task((1, 6, 6), "linf", 0.1, access="label")

    def compute_min_pairwise_distance(acquisition):
        deltas = collect_perturbations(bayes, task, 30, side=6, initial=1, acquisition=acquisition)
        return pdist(deltas.reshape(30, -1)).min()

    assert compute_min_pairwise_distance(acquisition) > 1.1 * compute_min_pairwise_distance(
        "random"
    )


@pytest.mark.parametrize(
    ("start", "expected_unclipped_fraction"), [("normal", 0.683), ("uniform", 1), ("sobol", 1)]
)
def test_initial_latents_follow_start_distribution(start, expected_unclipped_fraction):
    task = create_gray_task((1, 16, 16), "linf", 1.0, access="label")
    search = bayes.search(task, np.random.default_rng(0), start=start, side=16, initial=8)
    latents = []
    for step in range(8):
        search.send(Answer(False, 0) if step else None)
        latents.append(task.notes["latent"])
    latents = np.array(latents)
    assert (np.abs(latents) < 1).mean() == pytest.approx(expected_unclipped_fraction, abs=0.03)
    # Exactly four of eight Sobol points are in each half of every axis.
    assert ((latents > 0).sum(axis=0) == 4).all() == (start == "sobol")


def test_latent_in_notes_decodes_to_last_candidate():
    task = create_gray_task((3, 20, 20), "l2", 0.5, access="label")
    delta = collect_perturbations(bayes, task, 8, side=5)[-1]
    assert task.notes["latent"].shape == (3, 5, 10)
    expected = FourierSubspace(task.image.shape, 5).to_perturbation(task.notes["latent"])
    np.testing.assert_allclose(delta, 0.5 * expected / np.linalg.norm(expected), atol=1e-3)


@pytest.mark.parametrize("radius", [0.3, 1.7, 40])
def test_l1_projection_matches_constrained_least_squares(radius):
    task = create_gray_task((1, 3, 3), "l1", radius)
    latent = np.random.default_rng(2).normal(size=9)
    max_entry = min(1, max(0.5 / radius, 1 / 9))
    expected = optimize.minimize(
        lambda magnitudes: np.sum((magnitudes - np.abs(latent)) ** 2),
        np.full(9, 1 / 9),
        bounds=[(0, max_entry)] * 9,
        constraints={"type": "eq", "fun": lambda magnitudes: magnitudes.sum() - 1},
    ).x
    projected = L1Geometry(task, NearestSubspace((1, 3, 3), 3)).project_latent(latent)
    np.testing.assert_allclose(projected, np.sign(latent) * expected, atol=1e-3)


@pytest.mark.filterwarnings("error")
def test_peak_memory_is_below_8_mb_for_1000_queries_at_imagenet_size():
    task = create_gray_task((3, 224, 224), "linf", 0.05, access="label")
    search = bayes.search(task, np.random.default_rng(0))
    tracemalloc.start()
    candidate = next(search)
    for _ in range(999):
        candidate = search.send(Answer(False, 0))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 8e6
    assert np.abs(candidate - task.image).mean() == pytest.approx(0.05, rel=0.05)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("norm", RADII)
@pytest.mark.parametrize("scale", [1e-12, 1e30])
def test_extreme_margins_produce_finite_candidates(norm, scale):
    task = create_gray_task((1, 2, 2), norm, 0.2)
    weights = scale * np.array([[[1, -2], [3, 0.5]]])
    assert np.isfinite(collect_perturbations(bayes, task, 60, weights, side=2, memory=16)).all()


def test_sobol_start_above_max_dimension_raises_input_error():
    task = create_gray_task((3, 64, 64), "l2", 1)
    with pytest.raises(InputError, match="smaller side"):
        collect_perturbations(bayes, task, 1, side=64, start="sobol")


@pytest.mark.parametrize("access", ["label", "scores"])
def test_targeted_run_with_string_options_reaches_targets(access):
    model, images = make_linear_model((1, 8, 8)), make_gray_images(4, spread=10)
    labels = model(images / 255).argmax(axis=1)
    targets = (labels + 1) % 3
    options = {"side": "4", "acquisition": "ucb", "restarts": "2"}
    result = pinprick.evaluate(
        model, images, labels, "linf", 0.2, 60, "bayes", access, targets, options=options
    )
    assert result.success.all()
    assert (model(result.adversarial / 255).argmax(axis=1) == targets).all()
