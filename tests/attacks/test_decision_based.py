"""The published decision-based attacks, tested against the specifications in their papers."""

from itertools import islice

import numpy as np
import pytest
from scipy import fft, stats

import pinprick
from pinprick.attacks import registry
from pinprick.attacks.protocol import Answer
from pinprick.attacks.published import adba, dpattack
from pinprick.attacks.published.adba import generate_block_pairs
from pinprick.attacks.published.dpattack import sample_color_signs, sample_noise_signs
from pinprick.attacks.published.noise import sample_gaussian
from pinprick.attacks.published.oracle import DecisionOracle
from pinprick.pixels import to_uint8
from tests.attacks.linear import create_gray_task
from tests.synthetic_models import make_gray_images, make_linear_model

BOUNDARY_BASED_ATTACKS = ["opt", "sign-opt", "sign-opt-fft", "boundary", "hopskipjump", "cgba"]


def collect_query_batches(name, task, is_adversarial, count):
    """Return the first `count` perturbation batches, answering with `is_adversarial`."""
    search = registry.get_attack(name).search(task, np.random.default_rng(0))
    reply, batches = None, []
    for _ in range(count):
        candidate = search.send(reply)
        assert candidate.dtype == np.float32
        batches.append(candidate.reshape(-1, *task.image.shape) - task.image)
        answers = [Answer(bool(is_adversarial(perturbation)), 0) for perturbation in batches[-1]]
        reply = answers if candidate.ndim == 4 else answers[0]
    return batches


@pytest.mark.parametrize(
    ("density", "is_adversarial", "expected"),
    [
        (adba.DENSITY, True, [0.9326, 0.8103, 0.5885, 0.3412]),
        (adba.DENSITY, False, [0.9326, 0.9762, 0.9896]),
        (dpattack.DENSITY, True, [0.9815, 0.9522, 0.9076, 0.8437]),
    ],
)
def test_density_medians_match_published_sequences(density, is_adversarial, expected):
    low, high = 0.0, 0.5
    for expected_ratio in expected:
        median = density.compute_median(low, high, 0.5)
        assert median / 0.5 == pytest.approx(expected_ratio, abs=2e-4)
        low, high = (low, median) if is_adversarial else (median, high)


def list_splits(edges, count):
    return [
        (left.start, left.stop, right.stop)
        for left, right in islice(generate_block_pairs(edges), count)
    ]


def test_block_pairs_are_generated_breadth_first_and_cycle():
    assert list_splits([0, 5], 5) == [(0, 3, 5), (0, 2, 3), (3, 4, 5), (0, 1, 2), (0, 3, 5)]


def test_block_pairs_split_by_segment_count_before_length():
    assert list_splits([0, 1, 2, 3, 11], 4) == [(0, 2, 11), (0, 1, 2), (2, 3, 11), (3, 7, 11)]


def test_rays_halves_block_size_at_each_stage():
    task = create_gray_task((1, 1, 4), "linf", 0.1, access="label")
    batches = collect_query_batches("rays", task, lambda _: False, 7)
    flip_masks = [(batch.ravel() < 0).tolist() for batch in batches]
    assert flip_masks == [[1, 1, 1, 1], [1, 1, 0, 0], [0, 0, 1, 1], *np.eye(4).tolist()]


def test_hopskipjump_sample_count_grows_with_square_root_of_iteration():
    task = create_gray_task((1, 8, 8), "l2", 0.1, access="label")
    batches = collect_query_batches(
        "hopskipjump", task, lambda perturbation: perturbation.sum() > 1, 90
    )
    probe_batch_sizes = [len(batch) for batch in batches if len(batch) > 1]
    assert np.cumsum(probe_batch_sizes)[[1, 4, 7]].tolist() == [100, 100 + 141, 100 + 141 + 173]


@pytest.mark.parametrize("name", ["sign-opt", "sign-opt-fft", "hopskipjump", "cgba"])
def test_batch_size_is_limited_for_large_images(name):
    task = create_gray_task((3, 224, 224), "l2", 0.1, access="label", pixels="uint8")
    batches = collect_query_batches(
        name, task, lambda perturbation: abs(perturbation[0, 0, 0]) > 0.001, 220
    )
    assert 1 < max(map(len, batches)) <= 4


@pytest.mark.parametrize("levels", [3, 3.25, 3.9])
def test_dithering_attains_fractional_radius_on_average_and_integer_radius_exactly(levels):
    task = create_gray_task((3, 64, 64), "linf", 0.1, pixels="uint8")
    query = DecisionOracle(task, np.random.default_rng(0)).is_adversarial(
        np.full_like(task.image, levels / 255)
    )
    level_changes = to_uint8(next(query)) - 128
    assert level_changes.mean() == pytest.approx(levels, abs=0.02)
    assert (level_changes.min(), level_changes.max()) == (np.floor(levels), np.ceil(levels))


def test_gaussian_samples_are_normal_and_uncorrelated():
    samples = sample_gaussian(np.random.default_rng(0), (3, 5001))
    assert stats.kstest(samples.ravel(), "norm").pvalue > 0.01
    assert np.abs(np.corrcoef(samples) - np.eye(3)).max() < 0.05


def test_dpattack_noise_uses_only_frequency_that_varies_across_blocks():
    coefficients = np.zeros((8, 8))
    coefficients[1, 2] = 1
    basis_function = fft.idctn(coefficients, norm="ortho")
    image = 0.5 + np.kron(np.random.default_rng(0).uniform(-1, 1, (3, 4)), basis_function)
    signs = sample_noise_signs(image[None].astype(np.float32), 8, 0, np.random.default_rng(1))
    agreement = (
        (signs[0] * np.tile(np.sign(basis_function), (3, 4))).reshape(3, 8, 4, 8).mean(axis=(1, 3))
    )
    assert (np.abs(agreement) == 1).all()


def test_dpattack_color_signs_point_away_from_extreme_values():
    image = np.kron([[[0.1, 0.9, 0.5]]], np.ones((4, 4))).astype(np.float32)
    signs = sample_color_signs(image[:, :3, :11], 4, np.random.default_rng(0))
    assert (signs[..., :4] == 1).all()
    assert (signs[..., 4:8] == -1).all()


@pytest.mark.parametrize("name", BOUNDARY_BASED_ATTACKS)
def test_initialization_falls_back_to_color_blocks_when_noise_fails(name):
    def predict_red_image(batch):
        return (batch[:, 0].min(axis=(1, 2)) > 0.6).astype(int)

    images = make_gray_images(1, (3, 8, 8))
    result = pinprick.evaluate(predict_red_image, images, norm="l2", attack=name, minimize=True)
    assert np.isfinite(result.distance[0])


@pytest.mark.parametrize("name", BOUNDARY_BASED_ATTACKS)
def test_targeted_run_records_donor_use_and_requires_donors(name):
    model, images = make_linear_model((1, 8, 8)), make_gray_images(1)
    target = (model(images / 255).argmax(axis=1) + 1) % 3
    settings = {"norm": "l2", "attack": name, "minimize": True, "budget": 30, "targets": target}
    result = pinprick.evaluate(model, images, donors=make_gray_images(12, seed=1), **settings)
    assert result.run.records[0].attempts[0].notes["donor"] is True
    assert pinprick.evaluate(model, images, **settings).status[0] == "not_attacked"
