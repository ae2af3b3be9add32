"""Verifying adversarial examples of models whose output is not deterministic."""

import numpy as np
import pytest

import pinprick
from pinprick.engine.search.verification import REPEAT_COUNT
from tests.engine.step_models import (
    get_first_pixel_level,
    get_image_index,
    make_images,
    predict_step_label,
    predict_step_scores,
    run_evaluation,
    search_descending,
    search_random_corners,
)
from tests.synthetic_models import (
    CountingModel,
    predict_constant_label,
)


class FalsePositiveModel:
    """Predicts class 1 for the first `false_positive_count` queries of image 0 at level 101."""

    def __init__(self, false_positive_count):
        self.remaining_count = false_positive_count

    def __call__(self, batch):
        labels = predict_step_label(batch)
        for index in np.flatnonzero(
            (get_first_pixel_level(batch) == 101) & (get_image_index(batch) == 0)
        ):
            labels[index] = self.remaining_count > 0
            self.remaining_count -= 1
        return labels


def add_label_noise(model, flip_probability, seed=0):
    rng = np.random.default_rng(seed)
    return lambda batch: model(batch) ^ (rng.random(len(batch)) < flip_probability)


def has_randomized_warning(result):
    return any("randomised" in warning and "majority" in warning for warning in result.warnings)


def test_search_continues_after_false_positive():
    model = CountingModel(FalsePositiveModel(false_positive_count=1))
    result = run_evaluation(model, make_images(100), [0], eps="12/255")
    assert (result.queries[0], result.adversarial[0, 0, 0, 0]) == (10, 110)
    assert has_randomized_warning(result)
    assert result.total_queries == model.images


def test_false_positive_records_no_success_or_distance():
    result = run_evaluation(
        FalsePositiveModel(false_positive_count=1), make_images(100), [0], budget=5
    )
    assert (result.status[0], result.distance[0]) == ("not_found", np.inf)
    assert result.robust_accuracy == 1


def make_model_with_late_randomness():
    """Image 0's false positive passes verification; image 1's fails, exposing the randomness."""
    first_model, second_model = (
        FalsePositiveModel(false_positive_count=2),
        FalsePositiveModel(false_positive_count=1),
    )

    def predict_labels(batch):
        reindexed = batch.copy()
        reindexed[:, 0, -1, -1] = (get_image_index(batch) == 0) / 255
        return first_model(batch) | second_model(reindexed)

    return CountingModel(predict_labels)


def test_earlier_success_is_reverified_when_randomness_is_detected(tmp_path):
    model = make_model_with_late_randomness()
    result = run_evaluation(model, make_images(100, 100, 109), [0] * 3, eps="12/255", out=tmp_path)
    assert result.success.all()
    assert result.adversarial[:, 0, 0, 0].tolist() == [110] * 3
    assert result.queries.tolist() == [1 + 10, 10, 1]
    assert [record.closest.repeats for record in result.run.records] == [REPEAT_COUNT] * 3
    assert (result.total_queries, result.query_counts["retries"]) == (model.images, 0)
    assert pinprick.load(tmp_path).run.records == result.run.records


def test_unverified_success_is_not_counted_and_is_verified_on_resume(tmp_path):
    model, settings = make_model_with_late_randomness(), {"budget": 5, "out": tmp_path}
    stopped = run_evaluation(model, make_images(100, 100), [0, 0], max_queries=20, **settings)
    assert stopped.status.tolist() == ["not_attacked", "not_found"]
    resumed = run_evaluation(model, make_images(100, 100), [0, 0], **settings)
    assert resumed.status.tolist() == ["not_found"] * 2
    assert resumed.queries.tolist() == [5, 5]
    assert not list((tmp_path / "examples").iterdir())


@pytest.mark.parametrize("labels", [None, [0] * 24])
@pytest.mark.parametrize("flip_probability", [0.05, 0.2])
def test_random_label_flips_give_no_success(labels, flip_probability):
    model = CountingModel(add_label_noise(predict_constant_label, flip_probability))
    result = run_evaluation(
        model, make_images(*range(24)), labels, attack=search_random_corners, budget=60
    )
    assert has_randomized_warning(result)
    assert result.complete
    assert not result.success.any()
    assert result.queries.max() == 60
    assert result.total_queries == model.images


def test_random_flip_beyond_eps_records_no_distance():
    result = run_evaluation(
        add_label_noise(predict_constant_label, 0.1),
        make_images(*range(8)),
        eps="1/255",
        randomised=True,
    )
    assert np.isinf(result.distance).all()


def test_adversarial_example_is_found_despite_score_noise():
    rng = np.random.default_rng(0)
    result = run_evaluation(
        lambda x: predict_step_scores(x) + rng.normal(0, 0.1, (len(x), 2)),
        make_images(105, 20),
        [0, 0],
    )
    assert has_randomized_warning(result)
    assert result.status.tolist() == ["fooled", "not_found"]
    assert result.query_counts["verification"] == REPEAT_COUNT


def test_floating_point_error_is_not_detected_as_randomness():
    result = run_evaluation(
        lambda x: predict_step_scores(x) * (1 + 1e-6 * len(x)), make_images(*range(100, 110))
    )
    assert not has_randomized_warning(result)


def test_minimize_uses_next_closest_example_if_verification_fails():
    queried_levels = []

    def predict_unstable_label(batch):
        queried_levels.extend(get_first_pixel_level(batch))
        return predict_step_label(batch) * (
            (get_first_pixel_level(batch) > 110) | (queried_levels.count(110) == 1)
        )

    result = run_evaluation(
        predict_unstable_label, make_images(107), attack=search_descending, minimize=True
    )
    assert (result.distance[0], result.adversarial[0, 0, 0, 0]) == (4 / 255, 111)
