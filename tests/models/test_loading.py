import pytest
from pydantic import ValidationError

from pinprick.errors import InputError
from pinprick.models import ModelOptions, open_model


def test_model_instance_is_returned_unchanged():
    model = open_model(len)
    assert open_model(model) is model


@pytest.mark.parametrize(
    ("file_name", "expected_message"),
    [
        ("weights.pth", "never loaded"),
        ("model.pkl", "never loaded"),
        ("model.safetensors", "weights only"),
        ("model.py", "file.py:model"),
        ("images.npz", "not a model"),
        ("truncated.onnx", "truncated"),
        ("truncated.tflite", "truncated"),
        ("model.keras", r'model.export\(sys.argv\[2\], format="onnx"\)\' \S+.keras \S+.onnx$'),
        ("model.weights.h5", "weights only"),
    ],
)
def test_unsupported_file_is_rejected_with_a_hint(tmp_path, file_name, expected_message):
    (tmp_path / file_name).write_bytes(b"nonsense")
    with pytest.raises(InputError, match=expected_message):
        open_model(tmp_path / file_name)


@pytest.mark.parametrize(
    ("model", "expected_message"),
    [
        ({"weight": 1}, "state_dict"),
        (dict, "class"),
        ("gone.onnx", "no model file"),
        ("v1.2/gone.onnx", "no model file 'v1.2/gone.onnx'"),
        ("", "no model"),
        ("127.0.0.1:8000/classify?key=secret", "^There is no such model file. If it is a URL"),
    ],
)
def test_invalid_model_argument_is_rejected(model, expected_message):
    with pytest.raises(InputError, match=expected_message):
        open_model(model)


def test_unsupported_url_scheme_error_omits_the_password():
    with pytest.raises(InputError) as exc_info:
        open_model("grpc://user:hunter2@127.0.0.1/model")
    assert "hunter2" not in str(exc_info.value)


@pytest.mark.parametrize(
    "options",
    [
        {"std": 0},
        {"mean": "nan"},
        {"mean": "0.5,0.5", "std": "1,1,1"},
        {"mean": 127.5},
        {"mean": 0.5, "std": 0.2, "pixel_range": 255},
        {"precision": "bf16"},
        {"device": "gpu"},
        {"pixel_range": 2},
    ],
)
def test_invalid_options_are_rejected(options):
    with pytest.raises(ValidationError):
        ModelOptions(**options)


def test_option_without_effect_is_rejected():
    with pytest.raises(InputError, match="runtime"):
        open_model(len, ModelOptions(runtime="onnx"))
