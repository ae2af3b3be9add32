"""Summaries of white-box runs, inherited and known examples, and deep pixel formats."""

import math
from dataclasses import replace

import pytest

from pinprick.report.comparison import compare
from pinprick.report.export import build_image_rows
from pinprick.result import Result
from pinprick.runs.schema import QueryCounts, Source
from tests.report.synthetic_runs import (
    LINF_THREAT,
    make_eight_image_run,
    make_failure,
    make_record,
    make_run,
    make_success,
)


def make_white_box_run():
    fields = {"attack": "cascade", "forward_passes": 11, "backward_passes": 7}
    attempts = [
        make_success(1, **fields),
        make_success(40, notes={"gradient_masking": "zero gradients"}, **fields),
        make_failure(notes={"gradient_masking": "zero gradients"}, **fields),
        make_failure(notes={"gradient_masking": "noisy gradients"}, **fields),
    ]
    return make_run(
        map(make_record, attempts),
        replace(LINF_THREAT, access="gradients"),
        attacks=("cascade",),
        queries=QueryCounts(clean=4, attack=241, forward_passes=44, backward_passes=28),
    )


def make_inheriting_run():
    inherited = make_success(0, notes={"inherited": True})
    return make_run(map(make_record, [inherited, inherited, make_success(20), make_failure()]))


def render_all_formats(result, tmp_path):
    page = result.report(tmp_path / "report.html").read_text(encoding="utf-8")
    return [str(result), result.to_markdown(), page, result._repr_html_()]


def test_white_box_summary_has_no_query_cost_or_black_box_wording(tmp_path):
    result = Result(make_white_box_run())
    for text in render_all_formats(result, tmp_path):
        assert "gradients found adversarial examples for 50.0% of 4" in text
        assert (
            "masking was detected on 3 images (zero gradients on 2, noisy gradients on 1)" in text
        )
        for phrase in ("far lower", "Mean cost", "Mean queries", "against queries", "Black-box"):
            assert phrase not in text
    assert "44 forward and 28 backward" in str(result)
    assert "untargeted, white-box, 8-bit pixels" in str(result)
    assert math.isnan(result.mean_cost)
    assert result.total_queries == 245


def test_white_box_exports_have_passes_and_masking():
    run = make_white_box_run()
    summary, row = Result(run).to_dict(), build_image_rows(run)[1]
    assert summary["mean_queries"] is summary["mean_cost"] is None
    assert summary["gradient_masking"] == {"zero gradients": 2, "noisy gradients": 1}
    assert (row["forward_passes"], row["backward_passes"]) == (11, 7)
    assert row["gradient_masking"] == "zero gradients"


def test_comparison_with_a_white_box_run_has_no_cost_ratio(tmp_path):
    comparison = compare([make_eight_image_run(), make_white_box_run()])
    assert comparison.to_dict()["comparisons"][0]["mean_cost_ratio"]["images"] == 0
    assert ["Backward passes", "n/a", "28"] in comparison.table.rows
    page = comparison.report(tmp_path / "comparison.html").read_text(encoding="utf-8")
    assert page.count("<polyline") == 1


@pytest.mark.parametrize(
    ("runtime", "output", "is_named"),
    [
        ("ONNX Runtime", "logits", True),
        ("PyTorch (cuda)", "probabilities", True),
        ("OpenVINO", "logits", True),
        ("ONNX Runtime", "labels", False),
        ("Python function", "logits", False),
        ("TensorFlow Serving", "logits", False),
    ],
)
def test_gradient_option_is_named_only_if_the_weights_are_available(runtime, output, is_named):
    text = str(Result(make_eight_image_run(runtime=runtime, output=output)))
    assert ("--access gradients" in text) == is_named


def test_inherited_examples_count_as_successes_but_not_in_query_statistics(tmp_path):
    result = Result(make_inheriting_run())
    assert (result.robust_accuracy, result.success_rate()) == (0.25, 0.75)
    assert (result.mean_queries, result.mean_cost) == (20, 60)
    assert result.to_dict()["images_inherited"] == 2
    assert [row["inherited"] for row in build_image_rows(result.run)] == [True, True, False, False]
    for text in render_all_formats(result, tmp_path):
        assert "2 examples came from cells of the sweep" in text
        assert "over 2 attacked images in this cell" in text
        assert "against queries" not in text


def test_known_example_runs_are_named():
    result = Result(make_eight_image_run(known_examples=[Source(name="runs/old", fingerprint="")]))
    assert "from runs/old" in str(result)
    assert result.to_dict()["known_examples"] == ["runs/old"]
    comparison = compare([make_eight_image_run(), result.run])
    assert "run 2 also used adversarial examples from other runs" in str(comparison)


def test_deep_pixels_are_not_described_as_floats():
    threat = replace(LINF_THREAT, pixels="float", bit_depth=12)
    text = str(Result(make_eight_image_run(threat=threat)))
    assert "12-bit pixels" in text
    assert "two 12-bit levels" in text
    assert "float" not in text
