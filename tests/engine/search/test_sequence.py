"""Several attacks on one image, and `search_on`, whose examples the model must verify."""

import numpy as np
import pytest

from tests.engine.step_models import (
    FailingModel,
    get_first_pixel_level,
    make_images,
    predict_step_label,
    run_evaluation,
    search_ascending,
    search_descending,
)
from tests.synthetic_models import CountingModel


def test_each_attack_has_own_budget_and_any_success_counts():
    model = CountingModel(predict_step_label)
    result = run_evaluation(
        model, make_images(107, 20), attack=[search_descending, search_ascending], eps="5/255"
    )
    assert result.status.tolist() == ["fooled", "not_found"]
    assert result.queries.tolist() == [16 + 3, 20 + 20]
    assert result.distance[0] == 3 / 255
    assert result.adversarial[0, 0, 0, 0] == 110
    assert result.total_queries == model.images


def predict_with_lower_threshold(batch):
    return (get_first_pixel_level(batch) >= 108).astype(int)


def test_search_copy_examples_are_verified_on_model_and_counted_separately():
    model, search_copy = (
        CountingModel(predict_step_label),
        CountingModel(predict_with_lower_threshold),
    )
    result = run_evaluation(model, make_images(105, 20), search_on=search_copy)
    assert result.adversarial[:, 0, 0, 0].tolist() == [110, 20]
    assert result.queries.tolist() == [5, 20]
    assert result.total_queries == model.images == 2 + 2 + 3
    assert result.query_counts["search_copy"] == search_copy.images == 25
    assert not result.run.header.randomised
    assert "25 more went to" in str(result)


def test_search_copy_distance_beyond_eps_is_verified_on_model():
    result = run_evaluation(
        predict_step_label,
        make_images(100, 89),
        attack=search_descending,
        eps="1/255",
        search_on=predict_with_lower_threshold,
    )
    assert result.distance.tolist() == [10 / 255, np.inf]


def test_max_queries_excludes_search_copy_queries():
    settings = {"search_on": predict_step_label, "attack": [search_ascending, search_descending]}
    result = run_evaluation(
        predict_step_label, make_images(*[105] * 4), max_queries=8 + 5, **settings
    )
    assert sorted(result.status) == ["fooled"] * 2 + ["not_attacked"] * 2
    assert result.total_queries == 8 + 4


def test_run_with_search_copy_resumes(tmp_path):
    images = make_images(105, 103, 20)
    with pytest.raises(KeyboardInterrupt):
        run_evaluation(
            predict_step_label,
            images,
            search_on=FailingModel(predict_with_lower_threshold, max_image_count=12),
            out=tmp_path,
        )
    resumed = run_evaluation(
        predict_step_label,
        images,
        search_on=FailingModel(predict_with_lower_threshold),
        out=tmp_path,
    )
    assert (
        resumed.run.records
        == run_evaluation(
            predict_step_label, images, search_on=predict_with_lower_threshold
        ).run.records
    )
