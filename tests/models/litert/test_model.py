import json

import numpy as np
import pytest
from typer.testing import CliRunner

import pinprick
from pinprick.cli import app
from pinprick.errors import InputError
from pinprick.models import ModelOptions, open_model
from tests.models.litert.files import save_linear_model

WEIGHTS = np.multiply.outer([1, -1], np.random.default_rng(0).permutation([-1, 1] * 12))
WEIGHTS = WEIGHTS.reshape(2, 2, 4, 3)
BIAS = np.array([1.0, -1.0])
IMAGES = np.random.default_rng(1).integers(40, 216, (24, 2, 4, 3), np.uint8)
INT8 = {"dtype": "int8", "input_quantization": (1 / 255, -128), "output_quantization": (0.1, 3)}


def compute_logits(values):
    return np.tensordot(values, WEIGHTS, ([1, 2, 3], [1, 2, 3])) + BIAS


@pytest.fixture
def save_model(tmp_path):
    return lambda **keywords: save_linear_model(tmp_path / "a.tflite", WEIGHTS, BIAS, **keywords)


def predict_scores(path, **options):
    batch = IMAGES[:7].transpose(0, 3, 1, 2).copy()
    return open_model(path, ModelOptions(**options)).predict_batch(batch)


@pytest.mark.parametrize("batch_size", [1, 3])
def test_float_model_matches_its_weights(save_model, batch_size):
    scores = predict_scores(save_model(batch_size=batch_size), channel_order="bgr", mean=0.5)
    np.testing.assert_allclose(scores, compute_logits(IMAGES[:7, ..., ::-1] / 255 - 0.5), atol=1e-5)


@pytest.mark.parametrize(
    ("dtype", "quantization", "output_scale", "options", "values"),
    [
        ("int8", (1 / 255, -128), 0.1, {}, IMAGES / 255),
        ("uint8", (1 / 255, 0), 0.1, {}, IMAGES / 255),
        ("uint8", (1 / 128, 128), 0.1, {}, IMAGES / 128 - 1),
        ("int8", (1.0, -128), 20.0, {}, IMAGES),
        ("int8", (1 / 51, 0), 0.25, {"mean": 128 / 255, "std": 0.2}, (IMAGES - 128.0) / 51),
    ],
)
def test_quantized_model_is_within_one_output_level_of_its_weights(
    save_model, dtype, quantization, output_scale, options, values
):
    output_quantization = (output_scale, 128 * (dtype == "uint8"))
    path = save_model(
        dtype=dtype, input_quantization=quantization, output_quantization=output_quantization
    )
    scores = predict_scores(path, **options)
    np.testing.assert_allclose(scores, compute_logits(values[:7]), atol=0.51 * output_scale)


def test_metadata_gives_normalization_and_classes_unless_overridden(save_model):
    path = save_model(metadata={"mean": [100, 120, 140], "std": [64], "classes": ["cat", "dog"]})
    assert open_model(path).classes == ["cat", "dog"]
    expected = compute_logits((IMAGES[:7] - np.array([100, 120, 140])) / 64)
    np.testing.assert_allclose(predict_scores(path), expected, atol=1e-5)
    expected = compute_logits(IMAGES[:7] / 255)
    np.testing.assert_allclose(predict_scores(path, pixel_range=1), expected, atol=1e-5)


# Both int8 logits have steps of 0.1, so their margin has steps of 0.2.
@pytest.mark.parametrize(("keywords", "tolerance"), [({}, 1e-5), (INT8, 0.2)])
def test_robust_images_match_the_closed_form(save_model, tmp_path, keywords, tolerance):
    path, logits = save_model(**keywords), compute_logits(IMAGES / 255)
    data, out = tmp_path / "images.npz", tmp_path / "run"
    np.savez(data, images=IMAGES, labels=logits.argmax(axis=1))
    command = ["run", path, data, "--eps", "10/255", "--budget", "150", "--json", "--out", out]
    invocation = CliRunner().invoke(app, list(map(str, command)))
    assert json.loads(invocation.stdout)["complete"]
    # Hölder's inequality: the margin falls by at most eps times the L1 norm of its gradient.
    slack = np.abs(logits[:, 0] - logits[:, 1]) - 10 / 255 * np.abs(WEIGHTS[0] - WEIGHTS[1]).sum()
    is_clear = np.abs(slack) > tolerance
    assert 0.2 < (slack > 0).mean() < 0.8
    is_robust = pinprick.load(out).status == "not_found"
    np.testing.assert_array_equal(is_robust[is_clear], slack[is_clear] > 0)
    assert CliRunner().invoke(app, ["verify", str(out), str(path)]).exit_code == 0


@pytest.mark.parametrize(
    ("keywords", "expected_text"),
    [
        ({"pixels": "float"}, "8-bit"),
        ({"access": "gradients"}, "LiteRT, which has no gradients"),
        ({"runtime": "openvino"}, "runs on LiteRT"),
        ({"onnx_output": "scores"}, r"logits \(shape \[1, 2\]\)"),
        ({"pixel_range": 255}, "only 2 of its levels"),
        ({"fixed_batch_size": 2}, "declares its batch size"),
    ],
)
def test_inapplicable_option_is_rejected(save_model, keywords, expected_text):
    with pytest.raises(InputError, match=expected_text):
        pinprick.evaluate(save_model(**INT8), IMAGES, **keywords)
