"""A run whose service returned error replies for a while can be resumed."""

import numpy as np
import pytest

import pinprick
from tests.synthetic_models import make_gray_images, make_linear_model

IMAGES = make_gray_images(6)
SETTINGS = {"eps": "6/255", "budget": 30}


class FailingService:
    """Returns `error_reply` once it has received `healthy_count` images."""

    def __init__(self, error_reply, healthy_count):
        self.error_reply, self.healthy_count, self.image_count = error_reply, healthy_count, 0

    def __call__(self, batch):
        replies = ["abc"[label] for label in make_linear_model((1, 8, 8))(batch).argmax(axis=1)]
        self.image_count += len(batch)
        return (
            replies if self.image_count <= self.healthy_count else [self.error_reply] * len(batch)
        )


@pytest.mark.parametrize("error_reply", [None, "quota exceeded", " "])
def test_resume_does_not_replay_error_replies(error_reply, tmp_path):
    expected = pinprick.evaluate(FailingService(None, np.inf), IMAGES, **SETTINGS)
    assert {"fooled", "not_found"} == set(expected.status)
    service = FailingService(error_reply, healthy_count=24)
    assert "error" in pinprick.evaluate(service, IMAGES, **SETTINGS, out=tmp_path).status

    service.healthy_count = np.inf
    result = pinprick.evaluate(service, IMAGES, **SETTINGS, out=tmp_path)
    assert result.run.records == expected.run.records
    assert result.total_queries == service.image_count
    # The new replies replaced the discarded ones, so a larger budget repeats no query.
    extended = pinprick.evaluate(service, IMAGES, **SETTINGS | {"budget": 40}, out=tmp_path)
    assert extended.query_counts["retries"] == result.query_counts["retries"]
