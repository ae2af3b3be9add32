"""Weave's components against closed forms, and the full attack on linear models."""

import numpy as np
import pytest
from scipy.optimize import linprog
from scipy.stats import truncnorm

import pinprick
from pinprick.attacks.protocol import SUSPEND, Answer, Task
from pinprick.attacks.weave import weave
from pinprick.attacks.weave.filters import create_blur_matrix
from pinprick.attacks.weave.geometry import GEOMETRIES
from pinprick.attacks.weave.gradient_basis import GradientBasis
from pinprick.attacks.weave.l1_space import run_l1_search
from pinprick.attacks.weave.move_model import MoveModel
from pinprick.attacks.weave.patterns import FULL_WINDOW, PatternGenerator
from pinprick.attacks.weave.posterior import GaussianPosterior, ProjectedPosterior
from pinprick.attacks.weave.restarts import run_with_restarts
from pinprick.attacks.weave.resumable import ResumableSearch
from pinprick.attacks.weave.state import SearchState
from pinprick.pixels import to_float, to_uint8
from pinprick.threat import Threat
from tests.synthetic_models import (
    CountingModel,
    make_gray_images,
    make_label_only,
    make_linear_model,
)


def create_pattern_generator(shape, seed=0):
    return PatternGenerator(
        to_float(make_gray_images(1, shape, 120, seed)[0]), np.random.default_rng(seed)
    )


def create_smooth_linear_problem(side, distance):
    """Return a low-frequency linear model and a gray image at L2 `distance` from its boundary."""
    blur = create_blur_matrix(side, side / 12)
    weights = blur @ np.random.default_rng(0).normal(size=(3, side, side)) @ blur.T
    weights /= np.linalg.norm(weights)

    def predict_scores(batch):
        logit = ((batch - 128 / 255) * weights).sum(axis=(1, 2, 3))
        return np.stack([np.full_like(logit, distance), logit], axis=1)

    return predict_scores, np.full((1, 3, side, side), 128, np.uint8)


@pytest.mark.parametrize("observation_count", [5, 60, 600])
def test_observe_values_matches_bayesian_linear_regression(observation_count):
    rng = np.random.default_rng(observation_count)
    features = rng.normal(size=(observation_count, 20)).astype("f")
    values = rng.normal(size=(observation_count, 3))
    posterior = GaussianPosterior(20, output_count=3)
    for start in range(0, observation_count, 5):
        rows = slice(start, start + 5)
        posterior.observe_values(features[rows], values[rows], 0.25 * np.eye(5))
    covariance = np.linalg.inv(np.eye(20) + features.T @ features / 0.25)
    assert posterior.mean == pytest.approx(values.T @ features @ covariance / 0.25, abs=1e-3)
    assert posterior.apply_covariance(np.ones(20, "f")) == pytest.approx(
        covariance.sum(1), abs=1e-4
    )


@pytest.mark.parametrize("threshold", [-3.0, 0.0, 1.5, 25.0])
@pytest.mark.parametrize("is_above", [True, False])
def test_observe_inequality_matches_truncated_normal_moments(threshold, is_above):
    posterior, features = GaussianPosterior(1), np.ones(1, "f")
    projected = ProjectedPosterior(posterior, features[None], max_count=1)
    projected.observe_inequality(np.ones(1), threshold, is_above, noise_std=0)
    projected.commit_updates()
    expected = truncnorm(threshold, np.inf) if is_above else truncnorm(-np.inf, threshold)
    assert posterior.mean.item() == pytest.approx(expected.mean(), rel=1e-4, abs=1e-6)
    assert posterior.apply_covariance(features)[0] == pytest.approx(expected.var(), abs=5e-3)


def test_inequalities_in_one_batch_equal_inequalities_one_at_a_time():
    rng = np.random.default_rng(0)
    features, combinations = rng.normal(size=(4, 9)).astype("f"), rng.normal(size=(6, 4))
    batched, sequential = GaussianPosterior(9), GaussianPosterior(9)
    projected = ProjectedPosterior(batched, features, max_count=6)
    for index, combination in enumerate(combinations):
        projected.observe_inequality(combination, 1, index % 3 == 0, 0.3)
        single = ProjectedPosterior(sequential, (combination @ features)[None].astype("f"), 1)
        single.observe_inequality(np.ones(1), 1, index % 3 == 0, 0.3)
        single.commit_updates()
    projected.commit_updates()
    assert batched.mean == pytest.approx(sequential.mean, abs=1e-3)
    identity = np.eye(9, dtype="f")
    expected_covariance = sequential.apply_covariance(identity)
    assert batched.apply_covariance(identity) == pytest.approx(expected_covariance, abs=1e-3)


@pytest.mark.parametrize("factor", [0.5, 1e-9])
def test_discount_moves_the_covariance_toward_the_prior(factor):
    posterior, features = GaussianPosterior(1), np.ones((1, 1), "f")
    posterior.observe_values(features, features, features)
    posterior.discount_observations(factor)
    variance = 1 - factor / 2
    assert posterior.apply_covariance(features).item() == pytest.approx(variance)
    posterior.observe_values(features, features, features)
    assert posterior.apply_covariance(features).item() == pytest.approx(variance / (1 + variance))


@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 5, 40), (3, 170, 50)])
def test_compute_features_is_transpose_of_compute_gradient(shape):
    generator, rng = create_pattern_generator(shape), np.random.default_rng(1)
    perturbation, prior_gradient, *deltas = rng.normal(size=(4, *shape)).astype("f")
    basis = GradientBasis(generator, perturbation, [prior_gradient])
    weights = rng.normal(size=(2, basis.size)).astype("f")
    expected = [np.vdot(basis.compute_gradient(w), d) for w, d in zip(weights, deltas, strict=True)]
    features, gradients = basis.compute_features(np.array(deltas)), basis.compute_gradients(weights)
    assert (features * weights).sum(axis=1) == pytest.approx(expected, rel=1e-3)
    assert (gradients * deltas).sum(axis=(1, 2, 3)) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("radius", [0.3, 2.0, 25.0])
def test_l1_perturbation_matches_linear_program_solution(radius):
    generator = create_pattern_generator((3, 6, 6))
    direction = generator.rng.normal(size=(3, 6, 6)).astype("f")
    delta = GEOMETRIES["l1"](generator, Threat("l1", radius)).compute_perturbation(
        direction, radius
    )
    capacity = np.where(direction > 0, 1 - generator.image, generator.image).ravel()
    priority = np.abs(direction).ravel() * np.sqrt(capacity)
    expected = linprog(
        -priority, [np.ones(108)], [radius], bounds=[(0, bound) for bound in capacity]
    )
    assert np.abs(delta).ravel() == pytest.approx(expected.x, abs=1e-5)
    assert (delta * direction >= 0).all()


def test_l1_proposals_add_pixels_when_the_last_one_is_barely_changed():
    generator = PatternGenerator(np.full((1, 8, 8), 0.5, "f"), np.random.default_rng(0))
    geometry, radius = GEOMETRIES["l1"](generator, Threat("l1", 1.0)), 1.001
    direction = np.zeros_like(generator.image)
    direction.flat[:3] = 3, 2, 1
    new_pixels = set()
    for _ in range(100):
        for proposal, factor in geometry.propose_directions(
            direction, radius, generator.sample_noise
        ):
            new_pixels.update(
                np.flatnonzero(geometry.compute_perturbation(proposal, radius * factor))
            )
    assert len(new_pixels) > 10


def test_linf_dither_preserves_mean_radius_after_quantization():
    generator = PatternGenerator(np.full((3, 64, 64), 100 / 255, "f"), np.random.default_rng(0))
    geometry = GEOMETRIES["linf"](generator, Threat("linf", 8 / 255))
    for levels in (8, 8.25, 8.75):
        delta_levels = (
            to_uint8(
                generator.image
                + geometry.compute_perturbation(np.ones_like(generator.image), levels / 255)
            )
            - 100
        )
        assert set(np.unique(delta_levels)) <= {8, np.ceil(levels)}
        assert delta_levels.mean() == pytest.approx(levels, abs=0.02)


@pytest.mark.parametrize("levels", [0, 0.4, 8, 8.25, 130.75, 255, 400])
def test_integer_linf_candidate_matches_float_candidate(levels):
    rng = np.random.default_rng(0)
    generator = PatternGenerator(to_float(rng.integers(0, 256, (3, 20, 20), np.uint8)), rng)
    geometry = GEOMETRIES["linf"](generator, Threat("linf", 8 / 255))
    signs = rng.integers(-1, 2, generator.image.shape, np.int8)
    candidate = geometry.create_candidate(signs, round(levels * 256) / 256 / 255)
    expected = geometry.create_candidate(signs.astype("f"), round(levels * 256) / 256 / 255)
    assert candidate.dtype == np.uint8
    np.testing.assert_array_equal(candidate, to_uint8(expected))


@pytest.mark.parametrize("is_accepted", [False, True])
def test_move_score_is_proportional_to_overlap_with_an_observed_move(is_accepted):
    model, old = MoveModel((1, 4, 4)), -np.ones((1, 4, 4), np.int8)

    def score_rows(start, stop):
        return model.score_move(np.s_[start:stop, :], old[:, start:stop], -old[:, start:stop])

    model.observe_outcome(score_rows(0, 2), is_accepted)
    score = score_rows(0, 2).score
    assert score > 0 if is_accepted else score < 0
    assert score_rows(1, 3).score == pytest.approx(score / 2)
    assert score_rows(2, 4).score == 0
    assert model.score_move(FULL_WINDOW, -old, old).score == pytest.approx(-score / 2**0.5)


def test_linf_proposals_avoid_the_region_where_moves_are_rejected():
    generator = create_pattern_generator((1, 32, 32))
    geometry = GEOMETRIES["linf"](generator, Threat("linf", 8 / 255))
    direction, outcomes = -np.ones((1, 32, 32), np.int8), []
    for _ in range(300):
        ((proposal, _),) = geometry.propose_directions(direction, 0.1, lambda w, d: -d[:, *w])
        outcomes.append(bool(np.nonzero(proposal != direction)[2].mean() > 15.5))
        geometry.observe_outcome(outcomes[-1])
    # Windows are sampled symmetrically, so unscreened proposals give 0.5.
    assert np.mean(outcomes) > 0.7


@pytest.mark.parametrize("side", [32, 96])
def test_boundary_model_finds_smaller_distance_than_local_search(side):
    model, image = create_smooth_linear_problem(side, 0.4)
    distance, ablated_distance = (
        pinprick.evaluate(
            make_label_only(model),
            image,
            norm="l2",
            minimize=True,
            pixels="float",
            options=options,
        ).distance[0]
        for options in ({}, {"plane": False})
    )
    assert 0.4 * (1 - 1e-4) <= distance < min(ablated_distance, 2 * 0.4)


def create_two_rival_problem(needed_fraction, noise_std=0.0):
    """Class 1 has the higher score but is out of reach. Class 2 wins once a perturbation attains
    `needed_fraction` of its largest gain at 8/255, which is 8/255 times its weights' L1 norm."""
    blur, rng = create_blur_matrix(32, 2), np.random.default_rng(0)
    weights = (blur @ rng.normal(size=(2, 3, 32, 32)) @ blur.T).reshape(2, -1)
    weights /= np.abs(weights).sum(axis=1, keepdims=True) * 8 / 255

    def predict_scores(batch):
        gains = (batch.reshape(len(batch), -1) - 128 / 255) @ weights.T
        rivals = (gains - [1.1, needed_fraction]) * [1, 4]
        logits = np.column_stack([np.zeros(len(batch)), rivals])
        return logits + noise_std * np.sin(1e7 * gains[:, :1] + np.arange(3))

    return predict_scores, np.full((1, 3, 32, 32), 128, np.uint8)


@pytest.mark.parametrize("seed", range(3))
def test_score_search_turns_to_the_class_that_it_can_reach(seed):
    model, image = create_two_rival_problem(needed_fraction=0.96)
    result = pinprick.evaluate(model, image, [0], eps=8 / 255, seed=seed)
    assert result.status.tolist() == ["fooled"]
    assert result.run.records[0].attempts[0].label == 2


def test_score_search_tolerates_noise_like_that_of_a_quantized_model():
    model, image = create_two_rival_problem(needed_fraction=0.85, noise_std=0.005)
    assert pinprick.evaluate(model, image, [0], eps=8 / 255).status.tolist() == ["fooled"]


def test_true_margin_that_levels_off_is_not_reported_as_misleading():
    model, image = create_smooth_linear_problem(32, 0)

    def predict_scores(batch):
        margin = 1 + 3 / (1 + 3 * np.logaddexp(0, 9 * model(batch)[:, 1]) / 9)
        return np.column_stack([margin, np.zeros(len(batch))])

    result = pinprick.evaluate(predict_scores, image, [0], eps=8 / 255, budget=400)
    assert result.to_dict()["images_with_misleading_scores"] == 0


def test_constant_scores_fall_back_to_decision_based_search():
    model, image = create_smooth_linear_problem(16, 0.4)
    result = pinprick.evaluate(
        lambda batch: np.eye(2)[model(batch).argmax(1)], image, norm="l2", eps=0.6
    )
    assert result.success[0]


@pytest.mark.parametrize("image_count", [1, 12])
def test_targeted_run_records_donor_availability(image_count):
    model, images = make_linear_model((1, 8, 8), classes=2), make_gray_images(image_count)
    result = pinprick.evaluate(
        make_label_only(model), images, eps=0.2, targets=1 - model(images).argmax(1)
    )
    assert result.success.all()
    assert {record.attempts[0].notes["donor"] for record in result.run.records} == {image_count > 1}


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("targeted", [False, True])
def test_exact_surrogate_succeeds_on_linear_model_in_one_query(norm, targeted):
    torch = pytest.importorskip("torch")
    weights = np.random.default_rng(0).normal(size=(3, 8, 8)).astype("f")
    eps = 4 / 255 if norm == "linf" else 0.3
    max_logit = eps * np.linalg.norm(weights.ravel(), 1 if norm == "linf" else 2)
    surrogate = torch.nn.Sequential(
        torch.nn.Flatten(), torch.nn.Linear(weights.size, 2, bias=False)
    )
    surrogate[1].weight.data = torch.tensor(np.stack([0 * weights.ravel(), weights.ravel()]))
    model = CountingModel(
        lambda batch: (((batch - 128 / 255) * weights).sum((1, 2, 3)) > 0.9 * max_logit).astype(int)
    )
    image = np.full((1, 3, 8, 8), 128, np.uint8)
    targets = [1] if targeted else None
    result = pinprick.evaluate(
        model, image, norm=norm, eps=eps, targets=targets, surrogates=[surrogate]
    )
    assert result.success[0]
    assert result.queries[0] == 1
    assert result.total_queries == model.images


@pytest.mark.parametrize(("norm", "eps", "dual_order"), [("linf", 4 / 255, 1), ("l2", 0.5, 2)])
def test_scores_correct_a_surrogate_that_favors_an_unreachable_class(norm, eps, dual_order):
    torch = pytest.importorskip("torch")
    weights = np.random.default_rng(0).normal(size=(3, 192)).astype("f")
    # Inside the ball, the logits of classes 1 and 2 can each rise by at most 1.
    weights *= np.float32([[0], [1], [1]]) / (
        eps * np.linalg.norm(weights, dual_order, axis=1, keepdims=True)
    )

    def create_module(deficits):
        linear = torch.nn.Linear(192, 3)
        linear.weight.data = torch.tensor(weights)
        linear.bias.data = -torch.tensor(deficits) - linear.weight.data.sum(1) * 128 / 255
        return torch.nn.Sequential(torch.nn.Flatten(), linear)

    model, surrogate = create_module([0, 3, 0.9]), create_module([0, 0.1, 300])
    image = np.full((1, 3, 8, 8), 128, np.uint8)
    result = pinprick.evaluate(model, image, norm=norm, eps=eps, surrogates=[surrogate])
    assert result.success[0]
    assert result.queries[0] == 2


@pytest.mark.parametrize("access", ["label", "scores"])
@pytest.mark.parametrize(("norm", "eps"), [("linf", 8 / 255), ("l2", 0.3), ("l1", 3.0)])
def test_masked_search_spends_its_norm_and_queries_inside_the_mask(norm, eps, access):
    mask = np.zeros((16, 16), bool)
    mask[:4, 10:], mask[12:, :3] = True, True
    image = np.full((3, 16, 16), 128 / 255, "f")
    weights = np.random.default_rng(0).normal(size=image.shape) * mask
    # By Hölder's inequality, the boundary is 1.2 eps away, so the search never ends.
    dual_order = {"linf": 1, "l2": 2, "l1": np.inf}[norm]
    weights /= 1.2 * eps * np.linalg.norm(weights.ravel(), dual_order)
    threat = Threat(norm, eps, access=access)
    search = weave.search(Task(image, 0, None, threat, 300, mask=mask), np.random.default_rng(0))
    deltas, answer = [], None
    for _ in range(300):
        delta = to_float(threat.as_sent(search.send(answer))) - image
        margin = 1 - np.vdot(weights, delta)
        answer = Answer(margin < 0, int(margin < 0), np.array([margin, 0]), margin)
        deltas.append(delta)
    assert np.abs(np.array(deltas)[:, :, ~mask]).max() < 1e-6
    assert threat.size(deltas[0]) == pytest.approx(eps, rel=0.05)
    assert len(np.unique(deltas, axis=0)) > 200


def test_resumable_search_forwards_suspension_without_counting_it():
    image, answer, received = np.zeros((1, 2, 2), "f"), Answer(False, 0), []

    def generate_candidates():
        for candidate in (SUSPEND, SUSPEND, image, SUSPEND):
            received.append((yield candidate))

    search = ResumableSearch(None, generate_candidates())
    query = search.run_query()
    assert next(query) is SUSPEND
    assert next(query) is SUSPEND
    assert next(query) is image
    with pytest.raises(StopIteration):
        query.send(answer)
    assert received == [None, None, answer]
    assert search.query_count == 1


@pytest.mark.parametrize(("restart_radius", "expected_attempt"), [(2.0, 1), (4.0, 0)])
def test_restart_continues_the_attempt_with_the_smaller_radius(restart_radius, expected_attempt):
    image = np.zeros((1, 2, 2), "f")
    state = SearchState(Task(image, 0, None, Threat("l2", 1.0), 1000), None, is_score_based=False)
    attempts, excluded = enumerate([3.0, restart_radius]), []

    def generate_candidates(index, radius):
        excluded.append(not state.is_adversarial(Answer(True, 7)))
        state.radius, state.label = radius, 7
        while True:
            yield image + index

    search = run_with_restarts(state, lambda: generate_candidates(*next(attempts)))
    indices = [next(search)[0, 0, 0] for _ in range(325)]
    assert indices == [0] * 200 + [1] * 100 + [expected_attempt] * 25
    assert excluded == [False, True]
    assert state.radius == min(3.0, restart_radius)


@pytest.mark.parametrize("shape", [(3, 16, 12), (1, 5, 1)])
@pytest.mark.parametrize("level", [0, 0.2, 1])
def test_score_based_l1_search_reduces_a_linear_loss_within_eps(shape, level):
    rng = np.random.default_rng(0)
    image, weights = np.full(shape, level, np.float32), rng.standard_normal(shape)
    task = Task(image, 0, None, Threat("l1", 1.0, False, "scores"), budget=100)
    state = SearchState(task, GEOMETRIES["l1"](PatternGenerator(image, rng), task.threat), True)
    search, answer, margins = run_l1_search(state, rng), None, []

    for _ in range(task.budget):
        delta = search.send(answer) - image
        assert np.abs(delta).sum() <= task.threat.eps + 1e-4
        margins.append(10 + float(np.vdot(weights, delta)))
        answer = Answer(False, 0, np.array([margins[-1], 0]), margins[-1])

    assert state.loss == min(margins) < 10
    assert 10 + np.vdot(weights, state.direction) == pytest.approx(state.loss)
