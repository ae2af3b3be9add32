"""Python objects on the command line: fixed batch sizes, factory functions and iterables."""

from pathlib import Path

import numpy as np
import pytest

import pinprick

MODELS = """
def predict(batch):
    return batch[:, 0, 10:18, 14]

def predict_eight(batch):
    return predict(batch.reshape(8, 1, 28, 28))

def build():
    return predict

def build_with_default(pretrained=True):
    return predict
"""


@pytest.fixture
def run_function(invoke_cli):
    Path("models.py").write_text(MODELS)
    options = "images.npz --limit 20 --budget 20 --labels labels.npy"
    np.save("labels.npy", np.load("images.npz")["images"][:, 10:18, 14].argmax(axis=1))
    return lambda name, arguments="", status=0: invoke_cli(
        f"run models.py:{name} {options} --output logits {arguments}", status
    )


def test_fixed_batch_size_is_named_in_the_error_and_changes_no_result(run_function):
    assert "--fixed-batch-size 8" in run_function("predict_eight", "--batch-size 8", 3).stdout
    run_function("predict_eight", "--fixed-batch-size 8 --out padded")
    run_function("predict", "--out plain")
    assert pinprick.load("padded").run.records == pinprick.load("plain").run.records


@pytest.mark.parametrize("name", ["build", "build_with_default"])
def test_factory_function_is_rejected_with_the_fix(run_function, name):
    expected_text = f"add `model = {name}()` to models.py and pass models.py:model"
    assert expected_text in run_function(name, status=2).stderr


def test_data_may_be_an_iterable_in_a_python_file(invoke_cli):
    Path("loading.py").write_text(
        "import numpy as np\n"
        "data = np.load('images.npz')\n"
        "batches = zip(np.split(data['images'], 25), np.split(data['labels'], 25))\n"
    )
    for data, out in (("loading.py:batches", "a"), ("images.npz", "b")):
        invoke_cli(f"run model.onnx {data} --limit 6 --budget 5 --out {out}")
    assert pinprick.load("a").run.records == pinprick.load("b").run.records
