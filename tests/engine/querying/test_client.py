"""Every image sent to the model is counted, including failed and retried calls."""

import pytest

from pinprick.errors import RetryableError, UnreachableError
from tests.engine.step_models import (
    FailingModel,
    get_first_pixel_level,
    make_images,
    predict_step_label,
    run_evaluation,
    search_random_corners,
)
from tests.synthetic_models import CountingModel


def test_query_counts_sum_to_images_received():
    model = CountingModel(predict_step_label)
    result = run_evaluation(model, make_images(107, 105, 20, 200), [0, 0, 0, 0])
    assert result.status.tolist() == ["fooled", "fooled", "not_found", "wrong_when_clean"]
    assert result.queries.tolist() == [3, 5, 20, 0]
    expected_counts = {"clean": 4, "probes": 4, "attack": 28, "verification": 2}
    assert {name: n for name, n in result.query_counts.items() if n} == expected_counts
    assert result.total_queries == model.images == 38


def test_failed_calls_are_counted_as_retries():
    model = FailingModel(
        predict_step_label, max_image_count=30, error=RuntimeError("out of memory")
    )
    result = run_evaluation(model, make_images(10, 20, 30, 109), attack=search_random_corners)
    assert result.total_queries == model.image_count
    assert result.query_counts["retries"] > 0


@pytest.mark.parametrize(
    ("error", "expected_retry_count"),
    [(RetryableError("busy"), 1), (UnreachableError("refused"), 0)],
)
def test_retry_is_counted_unless_request_was_not_sent(error, expected_retry_count, monkeypatch):
    monkeypatch.setattr("pinprick.engine.querying.client._INITIAL_BACKOFF", 0)
    pending_errors = [error]

    def fail_once(batch):
        if pending_errors and get_first_pixel_level(batch)[0] == 108:
            raise pending_errors.pop()
        return predict_step_label(batch)

    result = run_evaluation(fail_once, make_images(107))
    assert (result.queries[0], result.query_counts["retries"]) == (3, expected_retry_count)
