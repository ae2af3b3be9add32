import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest

from pinprick.errors import InputError
from pinprick.models import ModelOptions, open_model
from pinprick.models.onnx.openvino import has_fast_bf16
from pinprick.models.onnx.sessions import bind_session, open_session
from pinprick.models.search_copy import open_search_copy
from pinprick.pixels import InputSize
from tests.models.onnx.graphs import WEIGHTS, compute_linear_scores, save_convolutional, save_linear


@pytest.fixture
def onnx_path(tmp_path):
    return tmp_path / "model.onnx"


@pytest.mark.parametrize("runtime", ["auto", "openvino"])
@pytest.mark.parametrize("batch_dim", ["n", 1])
@pytest.mark.parametrize("dtype", ["float32", "float16", "float64", "uint8"])
def test_layout_size_and_dtype_are_read_from_the_graph(
    onnx_path, uint8_images, dtype, batch_dim, runtime
):
    save_linear(onnx_path, (batch_dim, 8, 10, 3), dtype=dtype)
    model = open_model(onnx_path, ModelOptions(runtime=runtime))
    assert (model.input_size, model.max_batch_size) == (InputSize(3, 8, 10), None)
    assert model.requires_uint8 == (dtype == "uint8")
    inputs = uint8_images if dtype == "uint8" else (uint8_images / 255).astype(dtype)
    expected = compute_linear_scores(inputs.transpose(0, 2, 3, 1))
    # The tolerance is tight enough to detect a runtime that defaults to bf16.
    np.testing.assert_allclose(
        model.predict_batch(uint8_images), expected, atol=1e-5 * abs(expected).max()
    )


def test_mean_and_std(onnx_path, uint8_images):
    model = open_model(save_linear(onnx_path), ModelOptions(mean=(0.1, 0.2, 0.3), std=(0.5, 1, 2)))
    normalized = (uint8_images / 255 - np.reshape([0.1, 0.2, 0.3], (3, 1, 1))) / [
        [[0.5]],
        [[1]],
        [[2]],
    ]
    np.testing.assert_allclose(
        model.predict_batch(uint8_images), compute_linear_scores(normalized), atol=1e-4
    )
    assert model.fingerprint != open_model(onnx_path).fingerprint


@pytest.mark.parametrize(
    ("shape", "image_shape"), [(("n", 240), (3, 8, 10)), (("n", 24, 10), (1, 24, 10))]
)
def test_inputs_without_a_channel_axis(onnx_path, uint8_images, shape, image_shape):
    replies = open_model(save_linear(onnx_path, shape)).predict_batch(
        uint8_images.reshape(-1, *image_shape)
    )
    np.testing.assert_allclose(replies, compute_linear_scores(uint8_images / 255), atol=1e-4)


def test_batch_is_padded_to_the_fixed_size(onnx_path, uint8_images):
    model = open_model(save_linear(onnx_path, (4, 3, 8, 10)))
    assert model.max_batch_size == 4
    np.testing.assert_allclose(
        model.predict_batch(uint8_images[:3]),
        compute_linear_scores(uint8_images[:3] / 255),
        atol=1e-4,
    )


def test_batch_axis_stays_fixed_if_the_graph_reduces_over_it(onnx_path, uint8_images):
    model = open_model(save_linear(onnx_path, (1, 3, 8, 10), add_batch_mean=True))
    assert model.max_batch_size == 1
    expected = 2 * compute_linear_scores(uint8_images[:1] / 255)
    np.testing.assert_allclose(model.predict_batch(uint8_images[:1]), expected, atol=1e-4)


def test_output_selection(onnx_path, uint8_images):
    scores = compute_linear_scores(uint8_images / 255)
    save_linear(onnx_path, outputs=("label", "features", "probabilities"))
    softmax = np.exp(scores) / np.exp(scores).sum(axis=1, keepdims=True)
    np.testing.assert_allclose(
        open_model(onnx_path).predict_batch(uint8_images), softmax, atol=1e-4
    )
    labels = open_model(onnx_path, ModelOptions(onnx_output="label")).predict_batch(uint8_images)
    assert labels == scores.argmax(axis=1).tolist()
    with pytest.raises(InputError, match=r"features.*out.*onnx_output"):
        open_model(save_linear(onnx_path, outputs=("features", "out")))


def test_external_weights_are_read_and_fingerprinted(onnx_path, uint8_images):
    save_linear(onnx_path, save_as_external_data=True, location="weights.bin")
    original_fingerprint = open_model(onnx_path).fingerprint
    onnx_path.with_name("weights.bin").write_bytes((-WEIGHTS).tobytes())
    model = open_model(onnx_path)
    assert model.fingerprint != original_fingerprint
    np.testing.assert_allclose(
        model.predict_batch(uint8_images), -compute_linear_scores(uint8_images / 255), atol=1e-4
    )


def test_class_names(onnx_path):
    assert open_model(save_convolutional(onnx_path)).classes == ["a", "b", "c", "d"]
    with pytest.raises(InputError, match="JSON list"):
        open_model(save_linear(onnx_path, metadata={"classes": "a,b"}))


@pytest.mark.parametrize(
    ("graph_options", "options", "expected_message"),
    [
        ({"shape": ("n", 3, 80, 1)}, {}, "ambiguous"),
        ({"shape": (3, 10, 24)}, {}, "not one batch"),
        ({"dtype": "int64"}, {}, "not one batch"),
        ({"dtype": "uint8"}, {"mean": 0.5}, "8-bit"),
        ({}, {"channels_last": True}, "channels first"),
        ({}, {"mean": (0.5, 0.5)}, "2 channels"),
        ({}, {"runtime": "torch"}, "PyTorch cannot"),
    ],
)
def test_incompatible_graph_or_options_are_rejected(
    onnx_path, graph_options, options, expected_message
):
    with pytest.raises(InputError, match=expected_message):
        open_model(save_linear(onnx_path, **graph_options), ModelOptions(**options))


def test_missing_cuda_support_is_rejected(onnx_path):
    if "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        pytest.skip("This ONNX Runtime has CUDA.")
    with pytest.raises(InputError, match="onnxruntime-gpu"):
        open_model(save_linear(onnx_path), ModelOptions(device="cuda"))


def test_outputs_do_not_depend_on_batch_size_threads_or_session(onnx_path, uint8_images):
    model = open_model(save_convolutional(onnx_path))
    expected = model.predict_batch(uint8_images)
    with ThreadPoolExecutor(3) as pool:
        np.testing.assert_array_equal(
            np.vstack(list(pool.map(model.predict_batch, uint8_images[:, None]))), expected
        )
    multithreaded = bind_session(open_session(onnx_path, thread_count=2), "out")
    np.testing.assert_array_equal(multithreaded(uint8_images / np.float32(255)), expected)
    assert open_model(onnx_path, ModelOptions(threads=1)).concurrency == 1


def test_openvino_loads_no_telemetry(onnx_path):
    script = (
        "import sys; from pinprick.models import ModelOptions, open_model\n"
        "open_model(sys.argv[1], ModelOptions(runtime='openvino'))\n"
        "print([name for name in sys.modules if 'telemetry' in name and 'openvino' in name])"
    )
    stdout = subprocess.check_output(
        [sys.executable, "-c", script, save_linear(onnx_path)], text=True
    )
    assert stdout.strip() == "[]"


@pytest.mark.parametrize(
    ("precision", "runtime"), [("int8", "auto"), ("int8", "onnx"), ("bf16", "auto")]
)
def test_search_copy_approximates_the_model(onnx_path, uint8_images, precision, runtime):
    if precision == "bf16" and not has_fast_bf16():
        pytest.skip("This CPU has no bf16.")
    options = ModelOptions(mean=0.5, std=0.25, runtime=runtime)
    model = open_model(save_convolutional(onnx_path), options)
    search_copy = open_search_copy(precision, model, options, uint8_images)
    expected = model.predict_batch(uint8_images)
    error = np.linalg.norm(search_copy.predict_batch(uint8_images) - expected) / np.linalg.norm(
        expected
    )
    assert 1e-4 < error < 0.05
    assert (search_copy.classes, search_copy.input_size) == (model.classes, model.input_size)
    assert search_copy.fingerprint != model.fingerprint and precision in search_copy.runtime


def test_search_copy_accepts_any_local_model_with_the_same_input_shape(onnx_path, uint8_images):
    model, options = open_model(len), ModelOptions(std=2)
    search_copy = open_search_copy(save_linear(onnx_path), model, options, uint8_images)
    np.testing.assert_allclose(
        search_copy.predict_batch(uint8_images),
        compute_linear_scores(uint8_images / 510),
        atol=1e-4,
    )
    with pytest.raises(InputError, match="same input shape"):
        open_search_copy(onnx_path, model, options, uint8_images[:, :, :4])
    with pytest.raises(InputError, match="ONNX graph"):
        open_search_copy("int8", model, options, uint8_images)
