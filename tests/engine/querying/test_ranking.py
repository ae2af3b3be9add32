"""Ranking a batch's replies at once must give the answers that parsing each reply gives."""

import numpy as np
import pytest

from pinprick.engine.querying.ranking import rank_replies
from tests.engine.step_models import get_first_pixel_level, make_images, run_evaluation


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_top_two_classes_match_sorted_rows(dtype):
    scores = np.random.default_rng(0).integers(-3, 4, (50, 4)).astype(dtype) / dtype(7)
    for expected, (row, *classes) in zip(scores.tolist(), rank_replies(scores), strict=True):
        expected_classes = sorted(range(4), key=expected.__getitem__, reverse=True)[:2]
        assert (row.tolist(), classes) == (expected, expected_classes)


@pytest.mark.parametrize("row", [[np.nan, 1], [np.inf, 1], [1, -np.inf], [-np.inf] * 2, [0.5]])
def test_rows_without_a_finite_lead_are_not_ranked(row):
    scores = np.array([np.arange(len(row))] * 7 + [row], np.float32)
    assert rank_replies(scores) is scores


@pytest.mark.parametrize("settings", [{}, {"access": "label"}, {"targets": [1] * 8}])
@pytest.mark.parametrize("output", ["logits", "probabilities"])
def test_answers_do_not_depend_on_batch_size(output, settings):
    def predict_scores(batch):
        logits = (get_first_pixel_level(batch)[:, None] - [110, 112, 111]) * [-0.3, 0.2, 0.1]
        scores = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
        return (logits if output == "logits" else scores).astype(np.float32)

    def collect_answers(batch_size):
        answers = {}

        def record_answers(task, rng):
            for level in range(1, 9):
                candidate = task.image.copy()
                candidate[0, 0, 0] += level / 255
                fooled, label, scores, margin = yield candidate
                answers[candidate.tobytes()] = fooled, label, np.array(scores).tolist(), margin

        images = make_images(*range(99, 107))
        run_evaluation(
            predict_scores,
            images,
            attack=record_answers,
            batch_size=batch_size,
            output=output,
            **settings,
        )
        return answers

    expected = collect_answers(1)
    assert len(expected) > 40
    assert collect_answers(8) == expected
