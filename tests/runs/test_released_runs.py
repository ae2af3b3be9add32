"""Runs saved by release 0.1.0 on Python 3.11. Never regenerate the fixture directories."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import pinprick
from pinprick import demo
from pinprick.errors import InputError
from pinprick.verify import verify
from tests.engine.step_models import make_images, predict_step_label, run_evaluation

FUNCTION_RUN = Path(__file__).parent / "version-1"
"""Written by `run_evaluation(step_label, make_images(107, 100, 200), [0, 0, 0])`."""
ONNX_RUN = Path(__file__).parent / "version-1-onnx"
ONNX_SETTINGS = {"eps": "32/255", "budget": 20, "limit": 4, "attack": "square"}


def step_label(batch):
    """`FUNCTION_RUN` records this function name, which is how `verify` identifies the model."""
    return predict_step_label(batch)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("directory", "model"), [(FUNCTION_RUN, step_label), (ONNX_RUN, demo.MODEL)]
)
def test_verify_recognizes_attacked_model(directory, model):
    report = verify(directory, model).to_dict()
    assert report == verify(directory, model, transfer=False).to_dict()
    assert report["passed"]


def test_onnx_run_resumes_from_journal(tmp_path):
    output_directory = shutil.copytree(ONNX_RUN, tmp_path / "run")
    settings = ONNX_SETTINGS | {"limit": 6}
    resumed = pinprick.evaluate(demo.MODEL, demo.IMAGES, **settings, out=output_directory)
    expected = pinprick.evaluate(demo.MODEL, demo.IMAGES, **settings)
    assert resumed.run.records == expected.run.records
    assert resumed.query_counts["retries"] == 0


def test_function_run_is_refused_without_changing_files(tmp_path):
    output_directory = shutil.copytree(FUNCTION_RUN, tmp_path / "run")
    original_files = read_files(output_directory)
    with pytest.raises(InputError, match="identified Python code by its bytecode"):
        run_evaluation(step_label, make_images(107, 100, 200), [0, 0, 0], out=output_directory)
    assert read_files(output_directory) == original_files


def test_different_builtin_attack_version_is_refused(tmp_path):
    output_directory = shutil.copytree(ONNX_RUN, tmp_path / "run")
    header = json.loads((output_directory / "run.json").read_bytes())
    header["attacks"][0]["version"] = 0
    (output_directory / "run.json").write_text(json.dumps(header))
    original_files = read_files(output_directory)
    with pytest.raises(InputError, match="version of the attack square"):
        pinprick.evaluate(demo.MODEL, demo.IMAGES, **ONNX_SETTINGS, out=output_directory)
    assert read_files(output_directory) == original_files


def test_format_version_1_run_loads(tmp_path):
    result = pinprick.load(FUNCTION_RUN)
    assert result.status.tolist() == ["fooled", "not_found", "wrong_when_clean"]
    assert result.queries.tolist() == [3, 20, 0]
    assert result.distance.tolist() == [3 / 255, 10 / 255, np.inf]
    assert np.array_equal(result.adversarial, make_images(110, 100, 200))
    assert (result.total_queries, result.robust_accuracy) == (30, 1 / 3)
    assert not verify(FUNCTION_RUN, step_label, transfer=False).failures
    assert "8/255" in result.report(tmp_path / "report.html").read_text(encoding="utf-8")
