"""Tag selection and channel replication."""

import numpy as np
import pytest

from pinprick.errors import InputError, InvalidReplyError
from pinprick.models import ModelOptions, open_model, replicate_channels
from pinprick.models.search_copy import open_search_copy

NAMES = ["Cat", "dog", "bird"]
BATCH = np.random.default_rng(0).random((4, 3, 8, 8), np.float32)


def predict_rows(batch):
    return batch.mean(axis=(2, 3))


def predict_dicts(batch):
    return [dict(zip(NAMES, row, strict=True)) for row in predict_rows(batch)]


def open_tag(function, tag, classes=None):
    return open_model(function, ModelOptions(tag=tag), classes=classes)


@pytest.mark.parametrize(
    ("function", "tag", "classes", "name"),
    [
        (predict_rows, "dog", NAMES, "dog"),
        (predict_rows, "DOG", NAMES, "dog"),
        (predict_rows, 1, NAMES, "dog"),
        (predict_rows, "1", None, "1"),
        (predict_dicts, "dog", None, "dog"),
        (predict_dicts, 1, NAMES, "dog"),
    ],
)
def test_tag_selects_one_column(function, tag, classes, name):
    model = open_tag(function, tag, classes)
    assert model.classes == [f"not {name}", name]
    np.testing.assert_array_equal(model.predict_batch(BATCH.copy()), predict_rows(BATCH)[:, 1:2])


def test_tag_is_in_fingerprint():
    assert len({open_tag(predict_rows, tag).fingerprint for tag in (None, 0, 1)}) == 3


@pytest.mark.parametrize(
    ("function", "tag", "classes", "message"),
    [
        (predict_rows, "fox", NAMES, "tag='fox'.*'Cat', 'dog', 'bird'"),
        (predict_dicts, "fox", None, "tag='fox'.*'Cat', 'dog', 'bird'"),
        (predict_rows, 3, NAMES, "tag=3.*0 to 2"),
        (predict_rows, 3, None, "tag=3.*0 to 2"),
        (predict_rows, "dog", None, "tag='dog'.*Pass classes"),
        (predict_rows, "dog", NAMES[:2], "3 scores, but classes has 2"),
        (predict_rows, "dog", ["dog", "dog", "cat"], r"indices \[0, 1\]"),
        (lambda batch: [0] * len(batch), 0, None, "returns labels"),
    ],
)
def test_invalid_tag_is_refused(function, tag, classes, message):
    with pytest.raises(InputError, match=message):
        open_tag(function, tag, classes).predict_batch(BATCH.copy())


def test_tag_outside_top_k_is_negative_only_if_certain():
    model = open_tag(lambda batch: [{"Cat": 0.9, "bird": 0.2}], "dog", NAMES)
    assert model.predict_batch(BATCH[:1].copy()).tolist() == [[0.0]]
    model = open_tag(lambda batch: [{"Cat": 0.9, "bird": 0.8}], "dog", NAMES)
    with pytest.raises(InvalidReplyError, match="tag='dog'"):
        model.predict_batch(BATCH[:1].copy())


def test_replicated_model_receives_three_equal_channels():
    original = open_model(predict_rows, ModelOptions(mean=(0.1, 0.2, 0.3)))
    model = replicate_channels(original, 3)
    assert (model.name, model.fingerprint) == (original.name, original.fingerprint)
    assert (model.input_size.channels, original.input_size.channels) == (1, 3)
    expected = predict_rows(BATCH[:, :1]) - [0.1, 0.2, 0.3]
    np.testing.assert_allclose(model.predict_batch(BATCH[:, :1].copy()), expected, atol=1e-6)


@pytest.mark.parametrize("search_on", ["int8", "bf16", predict_rows])
def test_search_copy_has_same_wrappers(search_on, tmp_path):
    import onnx

    onnx.save(
        onnx.parser.parse_model("""
            <ir_version: 8, opset_import: ["": 17]>
            channel_means (float[n, 3, 8, 8] images) => (float[n, 3] scores) {
                pooled = GlobalAveragePool(images)
                scores = Flatten(pooled)
            }"""),
        tmp_path / "model.onnx",
    )
    options, gray = ModelOptions(tag=2), BATCH[:, :1]
    model = replicate_channels(open_model(tmp_path / "model.onnx", options), 3)
    try:
        search_copy = open_search_copy(search_on, model, options, gray)
    except InputError as error:
        if search_on != "bf16" or "bf16" not in str(error):
            raise
        pytest.skip(str(error))
    assert (search_copy.input_size.channels, search_copy.classes) == (1, ["not 2", "2"])
    actual = search_copy.predict_batch(gray.copy())
    np.testing.assert_allclose(actual, predict_rows(gray), atol=0.02)
