"""One attack on one image: the budget, the answer cache, the distance and score access."""

import numpy as np
import pytest

from tests.engine.step_models import (
    THRESHOLD,
    make_images,
    perturb_first_pixel,
    predict_step_label,
    predict_step_scores,
    predict_three_classes,
    run_evaluation,
    search_ascending,
    search_ascending_batches,
    search_descending,
)
from tests.synthetic_models import CountingModel, predict_constant_label


@pytest.mark.parametrize("attack", [search_ascending, search_ascending_batches])
@pytest.mark.parametrize("budget", [1, 7, 100])
def test_budget_is_used_exactly(attack, budget):
    model = CountingModel(predict_constant_label)
    result = run_evaluation(model, make_images(10, 20), attack=attack, budget=budget)
    assert result.queries.tolist() == [budget] * 2
    assert model.images == 2 * (2 + budget)


@pytest.mark.parametrize(("budget", "expected_status"), [(4, "not_found"), (5, "fooled")])
def test_last_query_of_budget_can_succeed(budget, expected_status):
    assert run_evaluation(predict_step_label, make_images(105), budget=budget).status.tolist() == [
        expected_status
    ]


def test_candidates_after_success_are_counted_as_surplus():
    model = CountingModel(predict_step_label)
    result = run_evaluation(model, make_images(105), attack=search_ascending_batches)
    assert (result.queries[0], result.query_counts["surplus"]) == (5, 3)
    assert result.total_queries == model.images


def test_duplicate_candidate_is_answered_from_cache():
    answers = []

    def yield_duplicates(task, rng):
        answers.append((yield perturb_first_pixel(task, 1)))
        answers.append((yield perturb_first_pixel(task, 1.2)))
        answers.extend(
            (yield np.stack([perturb_first_pixel(task, levels) for levels in (2, 1, 2)]))
        )

    model = CountingModel(predict_step_scores)
    result = run_evaluation(model, make_images(100), attack=yield_duplicates)
    assert [answer.margin for answer in answers] == [17, 17, 15, 17, 15]
    assert (result.queries[0], model.images) == (2, 4)


def test_cache_is_disabled_for_randomized_model():
    def repeat_candidate(task, rng):
        while True:
            yield perturb_first_pixel(task, 1)

    assert (
        run_evaluation(
            predict_step_label, make_images(100), [0], attack=repeat_candidate, randomised=True
        ).queries[0]
        == 20
    )
    assert (
        run_evaluation(predict_step_label, make_images(100), [0], attack=repeat_candidate).queries[
            0
        ]
        == 1
    )


def test_attack_without_new_candidates_is_terminated():
    def yield_empty_batches(task, rng):
        while True:
            yield np.empty((0, *task.image.shape), np.float32)

    assert run_evaluation(
        predict_step_label, make_images(100), attack=yield_empty_batches
    ).status.tolist() == ["not_found"]


def test_distance_is_measured_after_rounding():
    def yield_step_that_rounds_up(task, rng):
        yield perturb_first_pixel(task, 4.6)

    result = run_evaluation(
        predict_step_label,
        make_images(105),
        attack=yield_step_that_rounds_up,
        norm="l2",
        eps=4.8 / 255,
    )
    assert (result.status[0], result.distance[0]) == ("not_found", pytest.approx(5 / 255))


def test_example_beyond_eps_records_distance_without_success():
    images = make_images(100, 20)
    result = run_evaluation(predict_step_label, images, eps="9/255")
    assert result.success.tolist() == [False, False]
    assert result.distance.tolist() == [10 / 255, np.inf]
    assert np.array_equal(result.adversarial, images)


@pytest.mark.parametrize(
    ("eps", "levels"), [(0.05, 12), (12 / 255, 12), (np.float32(12 / 255), 12), ("11.9/255", 11)]
)
def test_eps_between_levels_is_rounded_down(eps, levels):
    result = run_evaluation(
        predict_step_label, make_images(THRESHOLD - levels, THRESHOLD - levels - 1), eps=eps
    )
    assert result.success.tolist() == [True, False]
    assert f"{levels}/255" in str(result)


def test_minimize_without_eps_uses_budget_and_keeps_closest_example():
    result = run_evaluation(
        predict_step_label, make_images(107, 95, 20), attack=search_descending, minimize=True
    )
    assert result.success.tolist() == [True, True, False]
    assert result.distance.tolist() == [3 / 255, 15 / 255, np.inf]
    assert result.adversarial[:, 0, 0, 0].tolist() == [110, 110, 20]
    assert result.queries.tolist() == [1, 1, 20]
    assert result.query_counts["attack"] == 60


def test_minimize_with_eps_reports_success_and_distance():
    result = run_evaluation(
        predict_step_label,
        make_images(107, 95),
        attack=search_descending,
        minimize=True,
        eps="8/255",
    )
    assert result.success.tolist() == [True, False]
    assert result.distance.tolist() == [3 / 255, 15 / 255]
    assert result.queries.tolist() == [13, 20]


@pytest.mark.parametrize(
    ("access", "has_scores"), [("label", False), ("auto", True), ("scores", True)]
)
def test_attack_receives_scores_only_with_score_access(access, has_scores):
    answers = []

    def record_answers(task, rng):
        answers.append((yield perturb_first_pixel(task, 1)))
        answers.extend(
            (yield np.stack([perturb_first_pixel(task, 2), perturb_first_pixel(task, 50)]))
        )

    run_evaluation(predict_step_scores, make_images(100), attack=record_answers, access=access)
    assert [(answer.scores is not None, answer.margin is not None) for answer in answers] == [
        (has_scores, has_scores)
    ] * 3


def test_success_requires_target_but_any_misclassification_lowers_robust_accuracy():
    result = run_evaluation(
        predict_three_classes, make_images(108, 104, 100), [0] * 3, targets=[2] * 3
    )
    assert result.status.tolist() == ["fooled", "not_found", "not_found"]
    assert result.queries[0] == 6
    assert (result.success_rate(), result.robust_accuracy) == (1 / 3, 1 / 3)
