"""Outputs that are no class or no class scores are read correctly or refused, never miscounted."""

import numpy as np
import pytest
from scipy.special import expit, softmax

import pinprick
from pinprick.errors import InputError, RunStopped
from tests.engine.step_models import (
    get_first_pixel_level,
    make_images,
    predict_step_label,
    run_evaluation,
)
from tests.synthetic_models import CountingModel, make_gray_images, make_linear_model

IMAGES = make_gray_images(12, spread=60)
predict_logits = make_linear_model((1, 8, 8), 10)


def make_failing_service(error_reply, names, healthy_count):
    """Returns `error_reply` for every image after the first `healthy_count`."""
    received = []

    def predict_labels(batch):
        received.extend(batch)
        if len(received) > healthy_count:
            return [error_reply] * len(batch)
        return [names[label] for label in predict_step_label(batch)]

    return predict_labels


@pytest.mark.parametrize("targets", [None, "random"])
@pytest.mark.parametrize("has_class_list", [False, True])
@pytest.mark.parametrize("error_reply", ["quota exceeded", "", " ", -1, "-1", 99])
def test_error_reply_is_neither_success_nor_survival(error_reply, has_class_list, targets):
    names = ["cat", "dog"] if isinstance(error_reply, str) else [0, 1]
    model = make_failing_service(error_reply, names, healthy_count=8)
    classes = ["cat", "dog"] if has_class_list else None
    result = run_evaluation(model, make_images(20, 200, 21, 201), classes=classes, targets=targets)
    assert result.status.tolist() == ["error"] * 4
    assert (result.complete, result.robust_accuracy) == (False, 0)


def test_class_absent_from_the_clean_pass_counts_after_a_control_query():
    model = CountingModel(make_failing_service(None, ["cat", "dog"], healthy_count=np.inf))
    result = run_evaluation(model, make_images(107))
    assert (result.status[0], result.queries[0]) == ("fooled", 3)
    assert (result.query_counts["verification"], result.total_queries) == (2, model.images)


def test_service_that_fails_during_the_clean_pass_stops_the_run():
    model = make_failing_service("quota exceeded", ["cat", "dog"], healthy_count=8)
    with pytest.raises(RunStopped, match="quota exceeded"):
        run_evaluation(model, make_images(*[20, 200] * 8))


@pytest.mark.parametrize("values", [(3, 7), (-1, 1), (1, 2)])
def test_integer_replies_are_matched_to_a_numeric_class_list(values, tmp_path):
    def predict_values(batch):
        return np.array(values)[predict_step_label(batch)]

    for _ in range(2):
        result = run_evaluation(
            predict_values, make_images(107, 200), values, classes=values, out=tmp_path
        )
    assert result.status.tolist() == ["fooled", "not_found"]


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("convert", [lambda logits: logits, lambda logits: softmax(logits, 1)])
def test_sorted_top_scores_are_refused(convert, step):
    def predict_top_scores(batch):
        return np.sort(convert(predict_logits(batch)))[:, -5:][:, ::step]

    with pytest.raises(InputError, match="sorted"):
        pinprick.evaluate(predict_top_scores, IMAGES)


def test_sigmoid_rows_are_refused_and_one_tag_can_be_attacked():
    def predict_tags(batch):
        level = get_first_pixel_level(batch)
        return expit(np.stack([level / 50, level - 109.5, level / 100], 1))

    with pytest.raises(InputError, match="--tag"):
        run_evaluation(predict_tags, make_images(107, 100))
    result = run_evaluation(predict_tags, make_images(107, 100), tag="b", classes=["a", "b", "c"])
    assert (result.status.tolist(), result.queries[0]) == (["fooled", "not_found"], 3)


def test_percentages_give_the_result_of_probabilities():
    results = [
        pinprick.evaluate(
            lambda batch, scale=scale: scale * softmax(predict_logits(batch).astype(float), 1),
            IMAGES,
            attack="square",
            budget=40,
        )
        for scale in (1, 100)
    ]
    assert [result.run.header.output for result in results] == ["probabilities"] * 2
    assert results[0].queries.tolist() == results[1].queries.tolist()


def test_rounded_probabilities_are_not_taken_for_sigmoids():
    def predict_rounded(batch):
        probabilities = softmax(predict_logits(batch), 1)
        return probabilities.round(1) + 1e-4 * probabilities

    assert pinprick.evaluate(predict_rounded, IMAGES, budget=1).run.header.output == "probabilities"
