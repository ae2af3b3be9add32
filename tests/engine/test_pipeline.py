"""`evaluate` end to end: input formats, settings validation and reported metrics."""

import subprocess
import sys

import numpy as np
import pytest

import pinprick
from pinprick.errors import InputError
from tests.engine.step_models import (
    make_images,
    predict_step_label,
    run_evaluation,
    search_random_corners,
)
from tests.synthetic_models import CountingModel, make_gray_images, make_linear_model

SHAPE = (3, 8, 8)
UINT8_IMAGES, LINEAR_MODEL = make_gray_images(5, SHAPE, spread=4), make_linear_model(SHAPE)
IMAGE_FORMATS = {
    "NHWC uint8": lambda x: x.transpose(0, 2, 3, 1),
    "NCHW float32": lambda x: x / np.float32(255),
    "NHWC float64": lambda x: x.transpose(0, 2, 3, 1) / 255,
}


@pytest.mark.parametrize("image_format", IMAGE_FORMATS)
def test_examples_have_input_layout_and_dtype(image_format):
    expected, images = (
        run_evaluation(LINEAR_MODEL, UINT8_IMAGES, attack=search_random_corners),
        IMAGE_FORMATS[image_format](UINT8_IMAGES),
    )
    result = run_evaluation(LINEAR_MODEL, images, attack=search_random_corners)
    assert expected.success.any()
    assert result.run.records == expected.run.records
    assert result.adversarial.dtype == images.dtype
    assert np.array_equal(result.adversarial, IMAGE_FORMATS[image_format](expected.adversarial))


def test_tensor_input_is_accepted_and_training_mode_is_restored():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Dropout(), torch.nn.Linear(192, 3))
    images = torch.from_numpy(UINT8_IMAGES) / 255
    with torch.no_grad():
        labels = module.eval()(images).argmax(dim=1)
    result = run_evaluation(
        module.train(), images.requires_grad_(), labels, attack=search_random_corners
    )
    assert (result.clean_accuracy, result.run.header.randomised) == (1, False)
    assert result.adversarial.shape == images.shape
    assert all(submodule.training for submodule in module.modules())


def test_model_that_overwrites_its_input_does_not_affect_result():
    def predict_and_overwrite(batch):
        scores = LINEAR_MODEL(batch)
        batch[...] = 0
        return scores

    images = UINT8_IMAGES / np.float32(255)
    for pixels in ("uint8", "float"):
        result, expected = (
            run_evaluation(model, images, attack=search_random_corners, pixels=pixels)
            for model in (predict_and_overwrite, LINEAR_MODEL)
        )
        assert np.array_equal(result.adversarial, expected.adversarial)
    assert np.array_equal(images, UINT8_IMAGES / np.float32(255))


def test_float_input_is_rounded_once_with_warning():
    result = run_evaluation(predict_step_label, (make_images(107) + 0.3) / 255)
    assert (result.queries[0], result.distance[0]) == (3, 3 / 255)
    assert any("rounded" in warning for warning in result.warnings)


def test_normalized_input_is_refused_but_rounding_error_is_accepted():
    with pytest.raises(InputError, match="ormalis"):
        run_evaluation(LINEAR_MODEL, (UINT8_IMAGES / 255 - 0.5) / 0.007)
    assert run_evaluation(predict_step_label, make_images(0) / 255 - 3e-8).complete


IMPORT_TRACING_SCRIPT = """
import os, sys

os.environ.pop("ORT_DISABLE_TELEMETRY", None)
assert "onnxruntime" not in sys.modules


class ImportTracer:
    def find_spec(self, name, *args):
        if name == "onnxruntime":
            print(os.environ.get("ORT_DISABLE_TELEMETRY"))
            if "ORT_DISABLE_TELEMETRY" not in os.environ:
                os._exit(1)


sys.meta_path.insert(0, ImportTracer())
import pinprick
from pinprick import demo

pinprick.evaluate(lambda x: [0] * len(x), demo.IMAGES, limit=1, budget=1, attack="rays")
print({"onnxruntime", "scipy", "httpx", "matplotlib", "torch"} & set(sys.modules))
pinprick.evaluate(demo.MODEL, demo.IMAGES, limit=1, budget=1, attack="rays")
"""


def test_onnx_runtime_is_imported_lazily_with_telemetry_disabled():
    stdout = subprocess.check_output([sys.executable, "-c", IMPORT_TRACING_SCRIPT])
    assert stdout.split() == [b"set()", b"1"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"eps": 8}, "8/255"),
        ({"eps": 0.001}, "no change"),
        ({"eps": 0.001, "norm": "l2"}, "no change"),
        ({"eps": 1e-9, "pixels": "float"}, "float32"),
        ({"eps": "8/0"}, "fraction"),
        ({"eps": float("nan")}, "finite"),
        ({"norm": "l2"}, "no default radius"),
        ({"minimize": True, "fail_under": 0.5}, "give an eps"),
        ({"budget": 0}, "budget"),
        ({"budgets": 5}, "Did you mean budget"),
        ({"donors": make_images(1)}, "targeted runs only"),
        ({"minimize": True, "search_on": predict_step_label}, "cannot minimise"),
        ({"search_on": "int8"}, "ONNX graph"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_settings_are_refused_before_any_query(settings, message):
    model = CountingModel(predict_step_label)
    with pytest.raises(InputError, match=message):
        run_evaluation(model, make_images(100), **settings)
    assert model.images == 0


def test_score_access_is_refused_for_label_only_model():
    for settings in ({"access": "scores"}, {"attack": "square"}):
        with pytest.raises(InputError, match="scores"):
            run_evaluation(predict_step_label, make_images(100), **settings)


def test_metrics_report_their_denominators():
    result = run_evaluation(
        predict_step_label, make_images(200, 109, 108, 107, 1, 2, 3, 4), [0] * 8
    )
    assert (result.clean_accuracy, result.robust_accuracy) == (7 / 8, 4 / 8)
    assert (result.success_rate(), result.success_rate(at=2)) == (3 / 7, 2 / 7)
    assert (result.mean_queries, result.mean_cost) == (2, (6 + 4 * 20) / 7)
    for expected_text in ("7 of 8", "4 of 8", "3 of 7", "upper bound"):
        assert expected_text in str(result)


def test_clean_accuracy_is_none_without_labels():
    result = run_evaluation(predict_step_label, make_images(109, 1))
    assert (result.clean_accuracy, result.robust_accuracy) == (None, 0.5)
    assert "prediction stability" in str(result).lower()


def test_records_are_independent_of_other_images():
    images, model = make_gray_images(12, spread=12), make_linear_model((1, 8, 8))
    settings = {"attack": "square", "eps": "3/255", "budget": 30}
    all_records = pinprick.evaluate(model, images, **settings).run.records
    assert {record.status for record in all_records} == {"fooled", "not_found"}
    small_run, large_run = (
        pinprick.evaluate(model, images, limit=limit, batch_size=limit, **settings)
        for limit in (3, 7)
    )
    assert set(small_run.indices) < set(large_run.indices) != set(range(7))
    for result in (small_run, large_run):
        assert result.run.records == [all_records[index] for index in result.indices]
    assert pinprick.evaluate(model, images, seed=1, **settings).run.records != all_records
