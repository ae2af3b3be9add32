"""Criteria, masks and sparse norms together, on workers, after a resume and in `verify`."""

import numpy as np
import pytest

import pinprick
from pinprick.verify import verify
from tests.synthetic_models import CountingModel, make_gray_images, make_linear_model

SHAPE, NAMES = (3, 8, 8), list("abcde")
IMAGES = make_gray_images(8, SHAPE, spread=100)
MASKS = np.array([np.roll(np.indices((8, 8))[0] < 5, shift, axis=0) for shift in range(8)])
predict_logits = make_linear_model(SHAPE, len(NAMES))


def predict_named_tags(batch):
    probabilities = 1 / (1 + np.exp(-predict_logits(batch)))
    return [dict(zip(NAMES, row, strict=True)) for row in probabilities.tolist()]


def predict_name_or_abstain(batch):
    logits = predict_logits(batch)
    leads = np.diff(np.sort(logits))[:, -1]
    labels = logits.argmax(axis=1)
    return [NAMES[i] if lead > 0.15 else None for i, lead in zip(labels, leads, strict=True)]


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (predict_named_tags, {"tag": "c", "classes": NAMES, "threshold": 0.6, "eps": "12/255"}),
        (predict_name_or_abstain, {"abstain_labels": [None], "norm": "patch", "eps": 1}),
    ],
    ids=["named-tag", "abstention-patch"],
)
def test_run_on_workers_resumes_to_the_single_process_records(model, options, tmp_path):
    options = options | {"mask": MASKS, "threads": 1}
    expected = pinprick.evaluate(CountingModel(model), IMAGES, **options, budget=30, workers=1)
    assert {"fooled", "not_found"} <= set(expected.status)

    pinprick.evaluate(CountingModel(model), IMAGES, **options, budget=10, workers=2, out=tmp_path)
    result = pinprick.evaluate(CountingModel(model), IMAGES, **options, budget=30, out=tmp_path)
    assert result.run.records == expected.run.records
    assert result.run.header.queries.retries == 0
    assert not verify(tmp_path, CountingModel(model)).failures
