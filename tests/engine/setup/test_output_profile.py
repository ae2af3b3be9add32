"""Every output format and label format gives the same result."""

import numpy as np
import pytest

from pinprick.errors import InputError
from tests.engine.step_models import (
    get_first_pixel_level,
    make_images,
    perturb_first_pixel,
    predict_step_label,
    predict_step_scores,
    predict_three_classes,
    run_evaluation,
)

IMAGES, LABELS = make_images(107, 20, 200, 200), np.array([0, 0, 1, 0])
EXPECTED_STATUSES = ["fooled", "not_found", "not_found", "wrong_when_clean"]
CLASS_NAMES = np.array(["cat", "dog"])


def predict_probability(batch):
    return 1 / (1 + np.exp(-predict_step_scores(batch)[:, 1] / 4))


def predict_class_name(batch):
    return CLASS_NAMES[predict_step_label(batch)]


MODELS_BY_OUTPUT_FORMAT = {
    "labels": predict_step_label,
    "logits": predict_step_scores,
    "probabilities": lambda x: np.stack(
        [1 - predict_probability(x), predict_probability(x)], axis=1
    ),
    "sigmoid": predict_probability,
    "sigmoid column": lambda x: predict_probability(x)[:, None],
    "one logit": lambda x: predict_step_scores(x)[:, 1],
    "digits": lambda x: predict_step_label(x).astype(str),
}


@pytest.mark.parametrize("labels", [LABELS, np.eye(2)[LABELS], CLASS_NAMES[LABELS]], ids=np.shape)
@pytest.mark.parametrize("output_format", MODELS_BY_OUTPUT_FORMAT)
def test_output_and_label_formats_give_same_result(output_format, labels):
    result = run_evaluation(MODELS_BY_OUTPUT_FORMAT[output_format], IMAGES, labels)
    assert result.status.tolist() == EXPECTED_STATUSES
    assert result.queries[0] == 3


@pytest.mark.parametrize(
    ("labels", "classes"),
    [(CLASS_NAMES[LABELS], None), (CLASS_NAMES[LABELS], CLASS_NAMES), (LABELS, CLASS_NAMES)],
)
@pytest.mark.parametrize(
    "model",
    [
        predict_class_name,
        lambda x: [{"cat": 1 - p, "dog": p} for p in predict_probability(x)],
        lambda x: [[{"label": name, "score": 0.9}] for name in predict_class_name(x)],
    ],
)
def test_model_can_return_class_names(model, labels, classes):
    assert (
        run_evaluation(model, IMAGES, labels, classes=classes).status.tolist() == EXPECTED_STATUSES
    )


def test_integer_labels_with_class_name_output_require_classes():
    with pytest.raises(InputError, match="--classes"):
        run_evaluation(predict_class_name, IMAGES, LABELS)


def get_first_answer(model, **settings):
    answers = []

    def record_answers(task, rng):
        answers.append((yield perturb_first_pixel(task, 1)))

    run_evaluation(model, make_images(100), attack=record_answers, **settings)
    return answers[0]


def test_probabilities_are_converted_to_logits():
    for output_format in ("probabilities", "sigmoid"):
        assert get_first_answer(MODELS_BY_OUTPUT_FORMAT[output_format]).margin == pytest.approx(
            8.5 / 4, rel=1e-4
        )


def test_class_missing_from_top_k_scores_below_lowest_entry():
    answer = get_first_answer(lambda x: [{"a": 0.6, "b": 0.3}] * len(x), targets=["c"])
    assert answer.scores["c"] < answer.scores["b"] == pytest.approx(np.log(0.3))
    assert answer.margin == pytest.approx(np.log(2), abs=0.01)


def test_scalar_output_type_is_reported_and_can_be_overridden():
    def predict_unit_score(batch):
        return get_first_pixel_level(batch) / 255

    assert "one two-class score, as probabilities" in str(
        run_evaluation(predict_unit_score, make_images(100))
    )
    assert run_evaluation(predict_unit_score, make_images(100)).predictions.tolist() == [0]
    assert run_evaluation(
        predict_unit_score, make_images(100), output="logits"
    ).predictions.tolist() == [1]


def test_float_labels_are_not_detected_as_logits():
    def predict_float_labels(batch):
        return predict_three_classes(batch).astype(float)

    with pytest.raises(InputError, match="--output labels"):
        run_evaluation(predict_float_labels, make_images(100, 111, 120))
    assert run_evaluation(
        predict_float_labels, make_images(100, 111, 120), output="labels"
    ).predictions.tolist() == [0, 1, 2]


def test_out_of_range_labels_suggest_one_based_indexing():
    with pytest.raises(InputError, match="1-based"):
        run_evaluation(predict_step_scores, IMAGES, LABELS + 1)
