"""Image metadata, auxiliary outputs and ZipMap keys."""

import numpy as np
import pytest
from onnx import helper

from pinprick import evaluate
from pinprick.errors import InputError
from pinprick.models import ModelOptions, open_model
from pinprick.models.onnx.signature import find_score_output
from tests.models.onnx.graphs import WEIGHTS, compute_linear_scores, save_graph

RANGE, FORMAT = "Image.NominalPixelRange", "Image.BitmapPixelFormat"
BGR_255 = {RANGE: "NominalRange_0_255", FORMAT: "Bgr8"}


def open_flatten(directory, metadata, shape=(3, 8, 10), dtype="float32", **options):
    """Open a model that returns its input."""
    nodes = [
        helper.make_node("Flatten", ["pixels"], ["flat"]),
        helper.make_node("Cast", ["flat"], ["out"], to=1),
    ]
    path = save_graph(directory / "model.onnx", nodes, ("n", *shape), ["out"], {}, dtype, metadata)
    return open_model(path, ModelOptions(**options))


def append_alpha(images):
    return np.concatenate([images, np.full_like(images[:, :1], 255)], axis=1)


@pytest.mark.parametrize(
    ("metadata", "settings", "compute_expected"),
    [
        (BGR_255, {}, lambda x: x[:, ::-1]),
        ({RANGE.upper(): "normalized_1_1", FORMAT.lower(): "RGB8"}, {}, lambda x: x / 127.5 - 1),
        ({RANGE: "Normalized_0_1"}, {}, lambda x: x / 255),
        ({RANGE: "NominalRange_16_235"}, {}, lambda x: 16 + x / 255 * 219),
        ({RANGE: "NominalRange_16_235"}, {"dtype": "uint8"}, lambda x: np.rint(16 + x / 255 * 219)),
        (BGR_255, {"dtype": "uint8"}, lambda x: x[:, ::-1]),
        ({FORMAT: "Rgba8"}, {"shape": (4, 8, 10)}, lambda x: append_alpha(x) / 255),
        (
            BGR_255 | {FORMAT: "Bgra8"},
            {"shape": (8, 10, 4)},
            lambda x: append_alpha(x[:, ::-1]).transpose(0, 2, 3, 1),
        ),
        (BGR_255, {"pixel_range": 1}, lambda x: x[:, ::-1] / 255),
        (BGR_255, {"channel_order": "rgb"}, lambda x: x),
        ({RANGE: "Normalized_1_1"}, {"mean": 0.5, "std": 0.5}, lambda x: x / 127.5 - 1),
        ({RANGE: "?", FORMAT: "?"}, {"pixel_range": 255, "channel_order": "rgb"}, lambda x: x),
    ],
)
def test_metadata_applies_unless_overridden(
    tmp_path, uint8_images, metadata, settings, compute_expected
):
    model = open_flatten(tmp_path, metadata, **settings)
    expected = compute_expected(uint8_images).reshape(len(uint8_images), -1)
    for batch in (uint8_images.copy(), uint8_images / np.float32(255)):
        np.testing.assert_allclose(model.predict_batch(batch), expected, atol=1e-4)


def test_gray8_sets_a_dynamic_channel_count(tmp_path):
    assert open_flatten(tmp_path, {FORMAT: "Gray8"}, ("c", 8, 10)).input_size.channels == 1


def test_fingerprint_changes_only_if_metadata_changes_the_input(tmp_path):
    overrides = {"pixel_range": 1, "channel_order": "rgb"}
    for metadata, is_unchanged in [
        ({RANGE: "Normalized_0_1", FORMAT: "Rgb8"}, True),
        ({RANGE: "NominalRange_0_255"}, False),
        ({FORMAT: "Bgr8"}, False),
    ]:
        overridden = open_flatten(tmp_path, metadata, **overrides).fingerprint
        assert (open_flatten(tmp_path, metadata).fingerprint == overridden) == is_unchanged


@pytest.mark.parametrize(
    ("metadata", "dtype", "message"),
    [
        ({RANGE: "0_100"}, "float32", "='0_100'.*Normalized_1_1.*option pixel_range"),
        ({RANGE: "Normalized_1_1"}, "uint8", "only NominalRange_0_255, NominalRange_16_235"),
        ({FORMAT: "Yuv8"}, "float32", "='Yuv8'.*option channel_order"),
        ({FORMAT: "Gray8"}, "float32", "only Rgb8, Bgr8"),
    ],
)
def test_invalid_metadata_is_rejected(tmp_path, metadata, dtype, message):
    with pytest.raises(InputError, match=message):
        open_flatten(tmp_path, metadata, dtype=dtype)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (("output", "aux_logits"), None),
        (("output", "quality_score"), None),
        (("output", "pre_logits"), None),
        (("aux_logits", "probabilities"), "probabilities"),
        (("aux_logits", "class_logits"), "class_logits"),
        (("embedding", "resnet_logits"), "resnet_logits"),
        (("probabilities", "logits"), "logits"),
    ],
)
def test_auxiliary_output_is_never_selected(names, expected):
    assert find_score_output(dict.fromkeys(names, True)) == expected


def save_classifier(path, nodes, outputs):
    nodes = [
        helper.make_node("Flatten", ["pixels"], ["features"]),
        helper.make_node("MatMul", ["features", "weights"], ["logits"]),
        helper.make_node("Softmax", ["logits"], ["probabilities"]),
        helper.make_node("ArgMax", ["logits"], ["label"], axis=1, keepdims=0),
        *nodes,
    ]
    return save_graph(path, nodes, ("n", 3, 8, 10), outputs, {"weights": WEIGHTS})


def test_top_confidence_beside_a_label_is_not_read_as_a_binary_score(tmp_path):
    node = helper.make_node("ReduceMax", ["probabilities"], ["score"], axes=[1])
    with pytest.raises(InputError, match="onnx_output"):
        open_model(save_classifier(tmp_path / "model.onnx", [node], ["label", "score"]))


@pytest.mark.parametrize("keys", [[0, 1, 2, 3], [1, 2, 3, 4], [7, 3, 10, 5]])
def test_zipmap_keys_are_class_labels(tmp_path, uint8_images, keys):
    node = helper.make_node(
        "ZipMap", ["probabilities"], ["output"], domain="ai.onnx.ml", classlabels_int64s=keys
    )
    path = save_classifier(tmp_path / "model.onnx", [node], ["label", "output"])
    labels = np.array(keys)[compute_linear_scores(uint8_images / 255).argmax(axis=1)]
    result = evaluate(path, uint8_images, labels, eps=0.3, budget=50, access="scores")
    assert result.complete and result.clean_correct.all() and result.success.any()
    predictions = np.array(keys)[compute_linear_scores(result.adversarial / 255).argmax(axis=1)]
    np.testing.assert_array_equal(predictions != labels, result.success)
