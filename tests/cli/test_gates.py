"""The regression gate and the output files, from runs of real models."""

import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import pinprick

# The class is whether one pixel exceeds a threshold, so robustness has a closed form.
MODELS = """
def old(batch):
    return (batch[:, 0, 0, 0] * 255 > 127.5).astype(int)

def new(batch):
    return (batch[:, 0, 0, 0] * 255 > 139.5).astype(int)
"""
LEVELS = np.repeat(np.uint8([20, 129, 138, 142, 230]), 10)
OUTPUTS = "--markdown a.md --latex a.tex --csv a.csv --pdf a.pdf"


@pytest.fixture
def run_model(invoke_cli):
    images = np.random.default_rng(0).integers(0, 256, (len(LEVELS), 2, 2), np.uint8)
    images[:, 0, 0] = LEVELS
    np.savez("levels.npz", images=images, labels=(LEVELS > 127).astype(int))
    Path("models.py").write_text(MODELS)
    return lambda name, arguments, status=0: invoke_cli(
        f"run models.py:{name} levels.npz --eps 8/255 --budget 30 --attack rays {arguments}", status
    )


def get_junit_statuses(path="a.xml"):
    cases = ElementTree.parse(path).iter("testcase")
    return [child.tag for case in cases for child in case if child.tag != "system-out"]


def test_regression_exits_1_and_lists_the_images(invoke_cli, run_model):
    run_model("old", "--out old")
    run_model("new", "--out new")
    command = "compare old new --fail-on-regression"
    text = invoke_cli(f"{command} --junit a.xml --markdown a.md", status=1).stdout
    assert "Gate failed: new is significantly less robust than old: 20 regressed" in text
    assert Path("a.md").read_text().splitlines()[2].startswith("**Gate failed")
    assert get_junit_statuses() == ["failure"]
    output = json.loads(invoke_cli(f"{command} --json", status=1).stdout)
    expected_ids = np.flatnonzero((LEVELS - 8 > 127.5) & (LEVELS - 8 < 139.5)).astype(str).tolist()
    assert output["comparisons"][0]["regressed_images"] == expected_ids
    comparison = pinprick.compare(pinprick.load("old"), "new", fail_on_regression=True)
    assert (comparison.to_dict(), comparison.passed) == (output, False)

    invoke_cli("compare old new --junit a.xml")
    assert get_junit_statuses() == ["skipped"]
    invoke_cli("compare new old --fail-on-regression --junit a.xml")
    assert get_junit_statuses() == []


@pytest.mark.parametrize(
    ("arguments", "status", "expected_text"),
    [
        ("--budget 2", 2, "budget of 2, not 30"),
        ("--eps 1/255", 2, "threat models differ"),
        ("--max-queries 150", 3, "incomplete"),
    ],
)
def test_unequal_runs_never_pass(invoke_cli, run_model, arguments, status, expected_text):
    run_model("old", "--out old")
    run_model("old", f"--out new {arguments}", 3 if status == 3 else 0)
    invoke_cli("compare old new --fail-on-regression --junit a.xml", status)
    assert expected_text in ElementTree.parse("a.xml").find(".//error").get("message")


def test_sample_too_small_to_tell_never_passes(invoke_cli, run_model):
    run_model("old", "--out old --limit 10")
    text = invoke_cli("compare old old --fail-on-regression --junit a.xml", status=2).stdout
    assert "the sample is too small to tell" in text
    assert get_junit_statuses() == ["error"]


def test_run_writes_its_verdict_to_junit_and_the_report(invoke_cli, run_model):
    for threshold, status, statuses, text in [
        (0.1, 0, [], "passed"),
        (0.9, 1, ["failure"], "failed"),
    ]:
        run_model("old", f"--out old --junit a.xml --fail-under {threshold}", status)
        assert get_junit_statuses() == statuses
        assert f"Gate {text}" in Path("old/report.html").read_text()
    invoke_cli("report old --fail-under 0.1 --junit a.xml")
    assert get_junit_statuses() == []
    run_model("new", "--out old --junit a.xml --fail-under 0.1", status=2)
    assert "differs in its model" in ElementTree.parse("a.xml").find(".//error").get("message")
    assert "Gate" not in Path("old/report.html").read_text()


@pytest.mark.parametrize(
    "command", ["compare old old", "sweep models.py:old levels.npz --eps 2/255,8/255 --budget 5"]
)
def test_tables_and_charts_are_written_and_never_left_stale(invoke_cli, run_model, command):
    run_model("old", "--out old")
    for _ in range(2):
        invoke_cli(f"{command} {OUTPUTS}")
        assert Path("a.pdf").read_bytes().startswith(b"%PDF")
        assert len(Path("a.csv").read_text().splitlines()) == 3
        assert Path("a.tex").read_text().count("\\\\\n") == 3
        assert "obust accuracy" in Path("a.md").read_text()
        invoke_cli(f"{command} {OUTPUTS} --unknown", status=2)
        assert all("no result" in Path(name).read_text() for name in ("a.md", "a.tex", "a.csv"))
        assert not Path("a.pdf").exists()


def test_sweep_csv_never_overwrites_the_label_table(invoke_cli):
    Path("labels.csv").write_text("file,label\n")
    command = "sweep model.onnx photos --eps 8/255 --labels=./labels.csv --csv labels.csv"
    assert "may be an input" in invoke_cli(command, status=2).stderr
    assert Path("labels.csv").read_text() == "file,label\n"


def test_sample_seed_fixes_images_and_targets_while_seed_varies_the_attack(invoke_cli, invoke_run):
    for name, seeds in {"a": "--seed 1", "b": "--seed 2 --sample-seed 1", "c": "--seed 2"}.items():
        invoke_run(f"--attack square --eps 100/255 --targets random --out {name} {seeds}")
    a, b, c = map(pinprick.load, "abc")
    assert (a.ids, a.targets.tolist()) == (b.ids, b.targets.tolist())
    assert b.ids != c.ids
    assert a.queries.tolist() != b.queries.tolist()
    assert "seed 2, sample seed 1" in str(b)
    assert [result.to_dict()["sample_seed"] for result in (a, b, c)] == [1, 1, 2]
    (comparison,) = json.loads(invoke_cli("compare a b --json").stdout)["comparisons"]
    assert (comparison["shared_images"], comparison["warnings"]) == (12, [])
    assert "--sample-seed" in invoke_cli("compare b c").stdout

    resume = "--attack square --eps 100/255 --targets random --out b --seed 2"
    assert "sample_seed (1 then, 2 now)" in invoke_run(resume, status=2).stderr
    assert "Resuming" in invoke_run(f"{resume} --sample-seed 1").stderr
