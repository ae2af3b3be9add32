import json
import re
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image

import pinprick
from pinprick import demo
from tests.models.remote.mocks import MockServer

TOKEN = "s3cret-t0ken-value"


def predict_labels(images):
    session = onnxruntime.InferenceSession(demo.MODEL)
    return session.run(None, {"images": images[:, None].astype(np.float32) / 255})[0].argmax(axis=1)


def test_json_output_matches_python_result(invoke_run):
    output = json.loads(invoke_run("--json").stdout)
    result = pinprick.evaluate("model.onnx", "images.npz", eps="32/255", limit=12, budget=20)
    assert 0 < result.success_rate() < 1
    assert output["complete"] is True
    assert output["images"] == 12
    assert output["clean_accuracy"] == result.clean_accuracy
    assert output["robust_accuracy"] == result.robust_accuracy
    assert output["success_rate"] == result.success_rate()
    assert output["total_queries"] == result.total_queries


def test_stdout_contains_only_the_summary(invoke_run):
    invocation = invoke_run("--out saved")
    assert invocation.stdout == f"{pinprick.load('saved')}\n"
    assert str(Path("saved/report.html")) in invocation.stderr


def test_demo_saves_valid_adversarial_examples(invoke_cli):
    output = json.loads(invoke_cli("demo --json --out saved").stdout)
    with np.load(demo.IMAGES) as data:
        images, labels = data["images"], data["labels"]
    files = sorted(Path("saved/examples").glob("*.png"))
    indices = [int(file.stem) for file in files]
    examples = np.array([Image.open(file) for file in files])
    correct = predict_labels(images) == labels

    assert output["access"] == "label"
    assert output["clean_accuracy"] == correct.mean() > 0.85
    assert output["success_rate"] == len(files) / correct.sum() > 0.2
    assert (predict_labels(examples) != labels[indices]).all()
    assert np.abs(examples.astype(int) - images[indices]).max() <= 32


def test_demo_files_are_under_one_megabyte():
    assert demo.MODEL.stat().st_size + demo.IMAGES.stat().st_size < 1_000_000


def test_gate_passes_at_lower_end_of_interval_and_fails_above(invoke_run):
    low, _ = json.loads(invoke_run("--json").stdout)["rates"]["robust_accuracy"]["interval"]
    invoke_run(f"--fail-under {low}")
    invocation = invoke_run(f"--fail-under {low + 0.001} --json --markdown notes/gate.md", status=1)
    assert json.loads(invocation.stdout)["gate"]["passed"] is False
    assert "fail" in Path("notes/gate.md").read_text().lower()


@pytest.mark.parametrize("gate", ["", "--fail-under 0"])
def test_incomplete_run_exits_3_regardless_of_gate(invoke_run, gate):
    assert (
        json.loads(invoke_run(f"--max-queries 60 --json {gate}", status=3).stdout)["complete"]
        is False
    )


@pytest.mark.parametrize(
    ("extra_arguments", "expected_text"),
    [
        ("--minimize --fail-under 0.5", "eps"),
        ("--fail-under 40", "fail"),
        ("--eps 8", "8/255"),
        ("--norm l3", "linf"),
        ("--attack nope", "weave"),
        ("--attack square --access label", "rays"),
        ("--option nope", "KEY=VALUE"),
        ("--option a=1 --option a=2", "twice"),
        ("--attack square --option los=margin", "loss"),
        ("--classes missing.txt", "missing.txt"),
        ("--out model.onnx", "model.onnx"),
        ("--output runs/a", "--out"),
        ("--json out.json", "> FILE"),
        ("--max-queries 1000", "--budget 2"),
        ("--budget many", "--budget"),
    ],
)
def test_invalid_input_is_rejected_before_any_query(invoke_cli, extra_arguments, expected_text):
    with MockServer(shape=(1, 28, 28), names=tuple("abcdefghij")) as server:
        invocation = invoke_cli(
            f"run {server.get_url('oip')} images.npz {extra_arguments}", status=2
        )
    assert expected_text in invocation.stderr
    assert (invocation.stdout, server.images) == ("", 0)


def test_worst_case_is_printed_first_and_bounds_query_count(invoke_cli):
    Path("printing.py").write_text(
        "def model(batch):\n    print('batch', len(batch))\n    return [0] * len(batch)\n"
    )
    np.savez("unlabeled.npz", images=np.zeros((3, 8, 8), np.uint8))
    invocation = invoke_cli("run printing.py:model unlabeled.npz --budget 10 --json")
    first_line, *other_lines = invocation.stderr.splitlines()
    query_count = sum(int(line.split()[1]) for line in other_lines if line.startswith("batch"))
    assert first_line.startswith("Worst case: ")
    assert (
        json.loads(invocation.stdout)["total_queries"] == query_count <= int(first_line.split()[2])
    )


@pytest.mark.parametrize("status", [0, 2])
def test_user_text_is_escaped_and_not_rendered_as_markup(invoke_cli, status):
    name = "[bold]:cat:\x1b[2J[red].npz"
    if status == 0:
        Path("images.npz").rename(name)
    invocation = invoke_cli(f"run model.onnx '{name}' --limit 4 --budget 2", status)
    assert r"[bold]:cat:\x1b[2J[red].npz" in invocation.output
    assert "\x1b" not in invocation.output


def test_token_is_sent_to_server_but_never_printed_or_saved(invoke_cli):
    np.savez("unlabeled.npz", images=np.full((2, 8, 8, 3), 128, np.uint8))
    with MockServer() as server:
        base_command = f"run {server.get_url('oip')} unlabeled.npz --budget 3"
        invocation = invoke_cli(
            f"{base_command} --out saved --header 'Authorization: Bearer {TOKEN}'"
        )
        unquoted = invoke_cli(f"{base_command} --header Authorization: Bearer {TOKEN}", status=2)
    assert {headers["Authorization"] for *_, headers in server.requests} == {f"Bearer {TOKEN}"}
    assert TOKEN not in invocation.output + unquoted.output
    assert "quotes" in unquoted.stderr
    assert not any(TOKEN.encode() in file.read_bytes() for file in Path("saved").glob("*.*"))


def test_invalid_markdown_path_still_prints_result(invoke_run):
    invocation = invoke_run("--json --markdown model.onnx/gate.md", status=2)
    assert json.loads(invocation.stdout)["complete"] is True
    assert "gate.md" in invocation.stderr


def test_model_calling_sys_exit_does_not_pass_gate(invoke_cli):
    Path("exiting.py").write_text("import sys\nsys.exit(0)\n")
    assert (
        "sys.exit"
        in invoke_cli("run exiting.py:model images.npz --fail-under 0.5", status=3).stderr
    )


@pytest.fixture
def passed_summary(invoke_run):
    invoke_run("--fail-under 0 --out saved --markdown gate.md")
    assert "Gate passed" in Path("gate.md").read_text()
    return Path("gate.md")


@pytest.mark.parametrize(
    ("command_line", "expected_text"),
    [
        ("run missing.onnx images.npz --markdown gate.md", "missing.onnx"),
        ("run model.onnx images.npz --seed 1 --out saved --markdown=gate.md", "seed"),
        (f"run model.onnx images.npz --budget {TOKEN} --markdown gate.md", "command line"),
        (f"run model.onnx images.npz --header A: {TOKEN} --markdown gate.md", "Too many"),
        ("run --unknown --markdown gate.md", "command line"),
        ("report nowhere --markdown gate.md", "nowhere"),
        ("report saved --fail-under 40 --markdown gate.md", "40"),
    ],
)
def test_refusal_replaces_earlier_verdict(invoke_cli, passed_summary, command_line, expected_text):
    def read_saved_files():
        files = Path("saved").rglob("*.*")
        return {file: re.sub(rb'<p class="verdict .*', b"", file.read_bytes()) for file in files}

    saved_files = read_saved_files()
    invoke_cli(command_line, status=2)
    text = passed_summary.read_text()
    assert expected_text in text
    assert "Gate passed" not in text
    assert TOKEN not in text
    assert read_saved_files() == saved_files
    assert ("Gate" in Path("saved/report.html").read_text()) == ("--out" not in command_line)


def test_refused_report_invalidates_html_and_csv(invoke_cli, passed_summary):
    invoke_cli("report saved --html a.html --csv a.csv")
    invoke_cli("report nowhere --html a.html --csv a.csv", status=2)
    assert all("no result" in Path(name).read_text() for name in ("a.html", "a.csv"))


def test_help_keeps_earlier_verdict(invoke_run, passed_summary):
    invoke_run("--markdown gate.md --help")
    assert "Gate passed" in passed_summary.read_text()


def test_markdown_may_be_inside_new_run_directory(invoke_run):
    for _ in range(2):
        invoke_run("--fail-under 0 --out saved --markdown saved/gate.md")
        assert "Gate passed" in Path("saved/gate.md").read_text()


@pytest.mark.parametrize(
    ("command_line", "input_path"),
    [
        ("run model.onnx images.npz --limit 2 --budget 2 --markdown", "model.onnx"),
        ("run model.onnx --markdown", "images.npz"),
        ("report saved --markdown", "saved/run.json"),
        ("report saved --csv", "saved/records.jsonl"),
    ],
)
def test_output_option_never_overwrites_input(invoke_cli, passed_summary, command_line, input_path):
    content = Path(input_path).read_bytes()
    assert "may be an input" in invoke_cli(f"{command_line} {input_path}", status=2).stderr
    assert Path(input_path).read_bytes() == content


@pytest.mark.parametrize("error_type", [MemoryError, EOFError, KeyError, BaseException])
def test_unexpected_exception_exits_3_without_token(
    invoke_run, passed_summary, monkeypatch, error_type
):
    def raise_error(*arguments, **keywords):
        raise error_type(TOKEN)

    monkeypatch.setattr("pinprick.api.evaluate", raise_error)
    invocation = invoke_run("--markdown gate.md", status=3)
    for text in (invocation.stderr, passed_summary.read_text()):
        assert "Stopped: " in text
        assert TOKEN not in text
