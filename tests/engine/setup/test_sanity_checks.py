"""Runs are refused when clean accuracy is near chance or `max_queries` is too low."""

import pytest

from pinprick.errors import InputError
from tests.engine.step_models import make_images, predict_three_classes, run_evaluation
from tests.synthetic_models import CountingModel, predict_constant_label


@pytest.mark.parametrize("max_queries", [10, 12 + 20])
def test_max_queries_below_one_budget_is_refused_before_any_query(max_queries):
    model = CountingModel(predict_constant_label)
    with pytest.raises(InputError, match="max_queries"):
        run_evaluation(model, make_images(*range(6)), max_queries=max_queries)
    assert model.images == 0


def test_chance_accuracy_is_refused_with_likely_cause():
    images = make_images(*[100, 111] * 30)
    model, labels = CountingModel(predict_three_classes), [1, 2] * 30
    with pytest.raises(InputError, match="label offset is likely"):
        run_evaluation(model, images, labels)
    assert model.images == 60 + 8
    result = run_evaluation(predict_three_classes, images, labels, allow_low_accuracy=True)
    assert (result.clean_accuracy, result.complete) == (0, True)
    assert any("class order" in warning for warning in result.warnings)
