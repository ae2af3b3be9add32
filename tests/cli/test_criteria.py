"""Criteria on the command line: saved, reported, verified, compared and checked on resume."""

import json
from pathlib import Path

import numpy as np
import pytest

import pinprick
from pinprick.verify import verify

FUNCTION_SOURCE = """
FOOTWEAR = {5, 7, 9}

def changes_group(output, label):
    return (output.label in FOOTWEAR) != (label in FOOTWEAR) or output.label == label + 2
"""
FUNCTION_OPTION = "--criterion goal.py:changes_group"


@pytest.fixture(autouse=True)
def _write_function(_enter_demo_directory):
    Path("goal.py").write_text(FUNCTION_SOURCE)


@pytest.mark.parametrize(
    ("option", "key", "value", "description"),
    [
        ("--criterion top-2", "criterion", "top-2", "criterion top-2"),
        ("--criterion abstain --min-confidence 0.7", "min_confidence", 0.7, "criterion abstain"),
        ("--abstain-labels shirt --abstain-labels 8", "abstain_labels", ["8", "shirt"], "abstains"),
        (FUNCTION_OPTION, "criterion", "changes_group", "criterion changes_group"),
    ],
)
def test_criterion_is_saved_reported_and_verified(
    invoke_cli, invoke_run, option, key, value, description
):
    summary = json.loads(invoke_run(f"{option} --out a --json").stdout)
    assert summary[key] == value and summary["success_rate"] > 0
    assert description in " ".join(invoke_cli("report a").stdout.split())
    assert description in Path("a/report.html").read_text()
    function_option = option if option == FUNCTION_OPTION else ""
    assert "Verified" in invoke_cli(f"verify a model.onnx {function_option}").stdout
    resumed = json.loads(invoke_run(f"{option} --out a --json").stdout)
    assert resumed["total_queries"] == summary["total_queries"]
    assert "differs in its" in invoke_run("--out a", status=2).stderr


def test_compare_warns_of_different_criteria(invoke_cli, invoke_run):
    invoke_run("--out a --min-confidence 0.6")
    invoke_run("--out b --min-confidence 0.7")
    warnings = json.loads(invoke_cli("compare a b --json").stdout)["comparisons"][0]["warnings"]
    assert "confidence 0.6 versus" in warnings[0]


def test_edited_function_is_refused_by_resume_and_verify(invoke_cli, invoke_run):
    invoke_run(f"{FUNCTION_OPTION} --out a")
    assert "--criterion" in invoke_cli("verify a model.onnx", status=2).stderr
    Path("goal.py").write_text(FUNCTION_SOURCE.replace("{5, 7, 9}", "{5, 7}"))
    assert "criterion code" in invoke_run(f"{FUNCTION_OPTION} --out a", status=2).stderr
    assert "other code" in invoke_cli(f"verify a model.onnx {FUNCTION_OPTION}", status=2).stderr


def test_verify_applies_saved_criterion(invoke_cli, invoke_run):
    invoke_run("--out a")
    header = json.loads(Path("a/run.json").read_text())
    header["threat"]["goal"]["top_k"] = 5
    Path("a/run.json").write_text(json.dumps(header))
    assert "no longer fools" in invoke_cli("verify a model.onnx", status=1).stdout


def test_sweep_applies_criterion_in_every_cell(invoke_cli):
    invoke_cli(
        "sweep model.onnx images.npz --eps 32/255,64/255 --access label,scores --limit 6 "
        f"--budget 20 --min-confidence 0.6 {FUNCTION_OPTION} --out s"
    )
    cells = sorted(Path("s").glob("*-eps-*"))
    reports = [verify(c, "model.onnx", criterion="goal.py:changes_group") for c in cells]
    assert [report.passed for report in reports] == [True] * 4
    assert sum(report.examples for report in reports) > 0


def test_quoted_abstain_label_keeps_its_comma_in_the_saved_command(invoke_cli):
    Path("chat.py").write_text(
        "def predict(batch):\n"
        "    return ['Sorry, no.' if x.mean() > 0.3 else 'dark' for x in batch]\n"
    )
    np.save("gray.npy", np.multiply.outer([10, 200], np.ones((1, 6, 6))).astype(np.uint8))
    command = """run chat.py:predict gray.npy --budget 1 --abstain-labels '"sorry, no", x'"""
    summary = json.loads(invoke_cli(f"{command} --out a --json").stdout)
    assert (summary["abstain_labels"], summary["abstention_rate"]) == (["sorry, no", "x"], 0.5)
    saved_command = pinprick.load("a").run.header.command
    assert saved_command[saved_command.index("--abstain-labels") + 1] == '"sorry, no",x'
