import os
import subprocess
import sys

import numpy as np
import pytest

from pinprick.errors import InputError, ModelError, RetryableError
from pinprick.models import ModelOptions, open_model
from pinprick.models.remote import EndpointOptions

SCORES = np.array([[0.25, 0.75], [0.5, 0.125]])


def parse_output(output, batch_size=2):
    return open_model(lambda images: output).predict_batch(
        np.zeros((batch_size, 1, 2, 2), np.uint8)
    )


def capture_input(batch, **options):
    inputs = []
    open_model(lambda x: inputs.append(x) or [0] * len(x), ModelOptions(**options)).predict_batch(
        batch
    )
    return inputs[0]


@pytest.mark.parametrize("as_floats", [False, True])
def test_input_follows_transform_options(uint8_images, as_floats):
    def make_batch():
        return uint8_images / np.float32(255) if as_floats else uint8_images

    default_input = capture_input(make_batch())
    assert default_input.dtype == np.float32
    np.testing.assert_array_equal(default_input, uint8_images / np.float32(255))

    keras_input = capture_input(make_batch(), channels_last=True, pixel_range=255)
    assert keras_input.dtype == np.float32 and keras_input.flags.c_contiguous
    np.testing.assert_allclose(keras_input, uint8_images.transpose(0, 2, 3, 1), atol=1e-4)

    normalized_input = capture_input(
        make_batch(), mean="0.1, 0.2, 0.3", std=0.5, channels_last=True
    )
    expected = (uint8_images.transpose(0, 2, 3, 1) / 255 - [0.1, 0.2, 0.3]) / 0.5
    np.testing.assert_allclose(normalized_input, expected, atol=1e-6)


@pytest.mark.parametrize(
    "output",
    [[1, 0], (1, 0), [True, False], np.array([[1], [0]], np.uint8), np.array([[0, 1], [1, 0]])],
)
def test_integer_labels_are_converted_to_int(output):
    replies = parse_output(output)
    assert replies == [1, 0] and {type(reply) for reply in replies} == {int}


@pytest.mark.parametrize("dtype", [str, object, "S"])
def test_string_labels_are_converted_to_str(dtype):
    replies = parse_output(np.array(["cat", "dog"], dtype))
    assert replies == ["cat", "dog"] and type(replies[0]) is str


@pytest.mark.parametrize(
    "output",
    [
        SCORES.tolist(),
        list(SCORES),
        SCORES.astype(np.float16),
        SCORES[:, :, None, None],
        (SCORES, "features"),
        (SCORES, np.array([1, 0])),
        {"logits": SCORES},
        {"features": SCORES + 1, "probabilities": SCORES},
        [dict(enumerate(row)) for row in SCORES],
    ],
)
def test_scores_are_converted_to_an_array(output):
    np.testing.assert_array_equal(parse_output(output), SCORES)


@pytest.mark.parametrize("output", [SCORES[:, 0], SCORES[:, :1]])
def test_binary_scores_are_one_column(output):
    np.testing.assert_array_equal(parse_output(output), SCORES[:, :1])


@pytest.mark.parametrize(
    "output",
    [{"cat": 0.5}, [{"cat": np.float32(0.5)}], [[{"label": "cat", "score": 0.5}]]],
)
def test_named_scores(output):
    assert parse_output(output, batch_size=1) == [{"cat": 0.5}]


def test_tuple_of_two_score_matrices_is_rejected():
    with pytest.raises(ModelError, match=r"\(2, 7\), \(2, 2\).*Return only the scores"):
        parse_output((np.zeros((2, 7)), SCORES))


def test_bgr_order_precedes_normalization(uint8_images):
    actual = capture_input(uint8_images, channel_order="bgr", mean=(0.1, 0.2, 0.3))
    expected = uint8_images[:, ::-1] / 255 - np.reshape([0.1, 0.2, 0.3], (3, 1, 1))
    np.testing.assert_allclose(actual, expected, atol=1e-6)
    assert (
        open_model(len, ModelOptions(channel_order="bgr")).fingerprint
        != open_model(len).fingerprint
    )


@pytest.mark.parametrize(
    ("option", "value"),
    {
        "top_k": 10,
        "protocol": "oip",
        "reply_path": "label",
        "output_name": "scores",
        "input_shape": "3,8,8",
        "timeout": 5,
        "concurrency": 2,
        "binary": False,
        "headers": ["Authorization: Bearer placeholder"],
    }.items(),
)
def test_endpoint_option_is_rejected(option, value):
    with pytest.raises(InputError, match=f"^Leave out the option {option}: len is not a URL.$"):
        open_model(len, endpoint=EndpointOptions(**{option: value}))


def test_squeezed_output_is_parsed_at_batch_size_one(uint8_images):
    model = open_model(lambda x: x.mean(axis=(2, 3)).squeeze())
    np.testing.assert_array_equal(
        model.predict_batch(uint8_images)[:1], model.predict_batch(uint8_images[:1])
    )


def test_reused_output_buffer_does_not_change_earlier_replies(uint8_images):
    buffer = np.empty((3, 3), np.float32)
    model = open_model(lambda x: x.mean(axis=(2, 3), out=buffer))
    first = model.predict_batch(uint8_images[:3])
    model.predict_batch(uint8_images[3:])
    np.testing.assert_allclose(first, uint8_images[:3].mean(axis=(2, 3)) / 255, rtol=1e-5)


def test_row_count_error_reports_both_shapes():
    with pytest.raises(ModelError, match=r"\(3, 1, 2, 2\).*\(2, 2\)"):
        parse_output(SCORES, batch_size=3)


@pytest.mark.parametrize(
    "output",
    [None, [None], [[1.0], [1.0, 2.0]], np.ones((2, 3, 3)), [[7, 2], [3, 9]], [{}, {}, {}]],
)
def test_invalid_output_raises_model_error(output):
    with pytest.raises(ModelError, match="Return"):
        parse_output(output)


@pytest.mark.parametrize("empty", [None, [], {}])
@pytest.mark.parametrize("row", [3, "cat", {"cat": 0.5}, [0.25, 0.75]])
def test_empty_row_is_empty_reply(empty, row):
    first, second = parse_output([empty, row])
    assert first == {}
    np.testing.assert_equal(second, row)


def test_exceptions_are_wrapped_except_retryable_errors(uint8_images):
    def raise_retryable(images):
        raise RetryableError("later")

    with pytest.raises(ModelError, match="ZeroDivisionError"):
        open_model(lambda images: 1 / 0).predict_batch(uint8_images)
    with pytest.raises(RetryableError):
        open_model(raise_retryable).predict_batch(uint8_images)


def test_scikit_learn_from_a_file(tmp_path):
    (tmp_path / "fitted.py").write_text(
        "import numpy as np\n"
        "from sklearn.linear_model import LogisticRegression\n"
        "fitted = LogisticRegression().fit([[0] * 4, [1] * 4], ['dark', 'light'])\n"
        "def classify(x): return fitted.predict(x.reshape(len(x), -1))\n"
    )
    images = np.array([10, 240], np.uint8).repeat(4).reshape(2, 1, 2, 2)
    assert open_model(f"{tmp_path}/fitted.py:classify").predict_batch(images) == ["dark", "light"]
    with pytest.raises(InputError, match="Wrap it in a function"):
        open_model(f"{tmp_path}/fitted.py:fitted")


def test_fingerprint_depends_on_code_and_options():
    def get_fingerprint(function, **options):
        return open_model(function, ModelOptions(**options)).fingerprint

    assert get_fingerprint(lambda x: x > 0.5) == get_fingerprint(lambda x: x > 0.5)
    assert (
        len(
            {
                get_fingerprint(lambda x: x > 0.5),
                get_fingerprint(lambda x: x > 0.6),
                get_fingerprint(lambda x: x > 0.5, std=2),
            }
        )
        == 3
    )


def test_fingerprint_is_stable_across_processes_and_imports_no_runtime():
    script = (
        "import sys; from pinprick.models import open_model\n"
        "print(open_model(lambda x: [n in {'a', 'b', 'c'} for n in x]).fingerprint)\n"
        "assert not {'torch', 'httpx', 'onnx', 'onnxruntime'} & set(sys.modules)"
    )
    fingerprints = {
        subprocess.check_output(
            [sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": seed}
        )
        for seed in "12"
    }
    assert len(fingerprints) == 1
