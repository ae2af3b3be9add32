import csv
import json
import shutil
from pathlib import Path

import pytest

import pinprick


@pytest.fixture
def saved_summary(invoke_run):
    return json.loads(invoke_run("--out a --json").stdout)


def test_report_regenerates_html_and_reproduces_summary(invoke_cli, saved_summary):
    Path("a/report.html").unlink()
    assert invoke_cli("report a").stdout == f"{pinprick.load('a')}\n"
    assert "<html" in Path("a/report.html").read_text()
    assert json.loads(invoke_cli("report a --json").stdout) == saved_summary


def test_report_exports_every_format(invoke_cli, saved_summary):
    invoke_cli("report a --csv x/rows.csv --examples x/examples --markdown x/a.md --html x/a.html")
    result = pinprick.load("a")
    with Path("x/rows.csv").open(encoding="utf-8-sig") as table:
        assert [row["status"] for row in csv.DictReader(table)] == list(result.status)
    assert len(list(Path("x/examples").glob("*/*.png"))) == result.success.sum() > 0
    assert Path("x/a.md").read_text() == result.to_markdown()
    assert "<html" in Path("x/a.html").read_text()


def test_report_applies_gate_to_saved_run(invoke_cli, saved_summary):
    low, _ = saved_summary["rates"]["robust_accuracy"]["interval"]
    invoke_cli(f"report a --fail-under {low}")
    invoke_cli(f"report a --fail-under {low + 0.001}", status=1)
    assert "0.4" in invoke_cli("report a --fail-under 40", status=2).stderr


def test_incomplete_run_exits_3_in_report_and_compare(invoke_cli, invoke_run, saved_summary):
    invoke_run("--out partial --max-queries 60", status=3)
    invoke_cli("report partial --fail-under 0", status=3)
    assert "incomplete" in invoke_cli("compare a partial", status=3).stdout


def test_compare_matches_individual_runs(invoke_cli, invoke_run, saved_summary):
    other = json.loads(invoke_run("--out b --attack square --json").stdout)
    output = json.loads(invoke_cli("compare a b --json --html both.html").stdout)
    assert [entry["mean_cost"] for entry in output["runs"]] == [
        saved_summary["mean_cost"],
        other["mean_cost"],
    ]
    assert output["comparisons"][0]["answer"] in invoke_cli("compare a b").stdout
    assert "<html" in Path("both.html").read_text()


def test_multi_attack_run_compares_like_separate_runs(invoke_cli, invoke_run, saved_summary):
    invoke_run("--out b --attack square")
    invoke_run("--out both --attack weave --attack square")
    separate, combined = (
        json.loads(invoke_cli(f"compare {x} --json").stdout) for x in ("a b", "both")
    )
    assert [entry["name"] for entry in combined["runs"]] == ["weave", "square"]
    for key in ("mean_cost", "robust_accuracy", "total_queries"):
        assert [entry[key] for entry in combined["runs"]] == [e[key] for e in separate["runs"]]
    for key in ("test", "mean_cost_ratio"):
        assert combined["comparisons"][0][key] == separate["comparisons"][0][key]


def test_rerun_prints_resume_message(invoke_run, saved_summary):
    attacked_count = saved_summary["rates"]["success_rate"]["of"]
    assert f"Resuming: {attacked_count} of {attacked_count} attacks" in invoke_run("--out a").stderr
    assert "Resuming" not in invoke_run("--out b").stderr


def test_verify_respects_max_queries(invoke_cli, saved_summary):
    required_queries = 2 * saved_summary["statuses"]["fooled"]
    assert (
        "Nothing was sent"
        in invoke_cli(f"verify a model.onnx --max-queries {required_queries - 1}", 2).stderr
    )
    invoke_cli(f"verify a model.onnx --max-queries {required_queries}")


def test_verify_fails_when_example_is_replaced_by_original(invoke_cli, saved_summary):
    assert json.loads(invoke_cli("verify a model.onnx --json").stdout)["passed"] is True
    example = min(Path("a/examples").iterdir())
    shutil.copy(Path("a/originals") / example.name, example)
    failures = json.loads(invoke_cli("verify a model.onnx --json", status=1).stdout)["failures"]
    assert [failure["index"] for failure in failures] == [int(example.stem)]


def test_verify_requires_all_examples_unless_transfer_is_requested(invoke_cli, saved_summary):
    assert "has changed" in invoke_cli("verify a model.onnx --mean 0.9", status=1).stdout
    assert "Transfer" in invoke_cli("verify a model.onnx --mean 0.9 --transfer").stdout
    shutil.copy("model.onnx", "other.onnx")
    assert (
        json.loads(invoke_cli("verify a other.onnx --mean 0.9 --json", status=1).stdout)[
            "same_model"
        ]
        is False
    )
    invoke_cli("verify a other.onnx --mean 0.9 --no-transfer", status=1)


@pytest.mark.parametrize(
    ("command_line", "expected_text"),
    [
        ("report nowhere", "nowhere"),
        ("report a --csv model.onnx/rows.csv", "rows.csv"),
        ("report a --markdown a", "a"),
        ("report a --examples a", "not empty"),
        (f"report {'long' * 100}", "long"),
        ("compare a", "two"),
        ("verify a nothing.onnx", "nothing.onnx"),
    ],
)
def test_invalid_path_error_names_the_path(invoke_cli, saved_summary, command_line, expected_text):
    invocation = invoke_cli(command_line, status=2)
    assert invocation.stderr.startswith("Error: ")
    assert expected_text in invocation.stderr
