"""The release gate, on runs whose records are constructed."""

import re

import pytest
from scipy.stats import binomtest

from pinprick.report.comparison import compare
from pinprick.result import Result
from pinprick.runs.schema import Attempt, QueryCounts
from pinprick.threat import Threat
from tests.report.synthetic_runs import (
    MISCLASSIFIED_RECORD,
    make_failure,
    make_record,
    make_run,
    make_success,
)

WEAKER_THREATS = {
    "targeted": Threat(eps=8 / 255, targeted=True),
    "minimising": Threat(eps=8 / 255, minimize=True),
}
FOOLED_RECORD = make_record(make_success(5))
ROBUST_RECORD = make_record(make_failure())


def make_result(robust_count, image_count, threshold):
    records = [ROBUST_RECORD] * robust_count + [FOOLED_RECORD] * (image_count - robust_count)
    return Result(make_run(records), threshold)


def make_gated_record(*untargeted_attempts):
    return make_record(make_failure(), untargeted_attempts=list(untargeted_attempts))


def compute_lower_bound(count, total):
    return binomtest(count, total).proportion_ci(method="wilson").low


def test_gate_tests_lower_end_of_interval():
    lower_bound = compute_lower_bound(30, 40)
    assert make_result(30, 40, lower_bound - 1e-9).passed
    assert not make_result(30, 40, lower_bound + 1e-9).passed


def test_required_image_count_is_the_smallest_that_passes():
    result = make_result(4, 8, 0.4)
    assert result.to_dict()["gate"]["images_needed"] == 93
    assert "93 images in total would settle it" in str(result)
    assert compute_lower_bound(46, 92) < 0.4 < compute_lower_bound(47, 94)


@pytest.mark.parametrize(
    ("threshold", "outcome"), [(0.5, "inconclusive"), (0.6, "below_threshold")]
)
def test_no_image_count_is_given_unless_estimate_is_above_threshold(threshold, outcome):
    gate = make_result(4, 8, threshold).to_dict()["gate"]
    assert (gate["passed"], gate["outcome"], gate["images_needed"]) == (False, outcome, None)


@pytest.mark.parametrize("offset", [-1e-3, -1e-4, -1e-8, 1e-8, 1e-4, 1e-3])
@pytest.mark.parametrize("reference", [2 / 3, compute_lower_bound(20, 30)])
def test_rounded_percentages_agree_with_verdict(reference, offset):
    result = make_result(20, 30, reference + offset)
    verdict = str(result).splitlines()[-1]
    value, _, low, _, threshold = map(float, re.findall(r"([\d.]+)%", verdict))
    assert (low >= threshold) == result.passed == verdict.startswith("Gate passed")
    assert (value < threshold) == (reference + offset > 2 / 3)


@pytest.mark.parametrize(
    ("records", "has_labels"),
    [
        ([ROBUST_RECORD] * 200, False),
        ([ROBUST_RECORD] * 180 + [make_record(status="wrong_when_clean", label=1)] * 20, True),
    ],
)
def test_constant_model_fails_gate_and_is_warned_about_without_one(records, has_labels):
    run = make_run(records, has_labels=has_labels)
    assert not Result(run, 0).passed
    assert "Gate failed: a model that returned only one class" in str(Result(run, 0))
    result = Result(run)
    assert result.passed
    for output in (str(result), result.warnings[0], result.to_dict()["warnings"][0]):
        assert "only one class" in output


@pytest.mark.parametrize(
    "record",
    [
        MISCLASSIFIED_RECORD,
        make_record(make_failure(distance=0.5, label=3)),
        make_record(make_failure(wrong_label_seen=True)),
    ],
)
def test_any_recorded_second_class_permits_a_pass(record):
    result = Result(make_run([ROBUST_RECORD] * 50 + [record]), 0.8)
    assert (result.passed, result.warnings) == (True, [])


@pytest.mark.parametrize("kind", WEAKER_THREATS)
def test_weaker_search_alone_is_not_robust_accuracy_and_fails_gate(kind, tmp_path):
    records = [FOOLED_RECORD, make_record(make_failure(wrong_label_seen=True)), ROBUST_RECORD]
    run = make_run(records, WEAKER_THREATS[kind])
    result, comparison = Result(run, 0), compare([run, run])
    assert (result.complete, result.passed, result.robust_accuracy) == (True, False, 1 / 3)
    assert result.to_dict()["robust_accuracy_attack"] == kind
    assert "command with --fail-under, which resumes" in str(result)
    pages = [result.report(tmp_path / "a.html"), comparison.report(tmp_path / "b.html")]
    outputs = [str(result), repr(result), result.to_markdown(), result._repr_html_()]
    for output in (*outputs, str(comparison), *(page.read_text("utf-8") for page in pages)):
        assert f"accuracy under the {kind} attack" in output.lower()
        assert "robust accuracy" not in output.lower()


@pytest.mark.parametrize("kind", WEAKER_THREATS)
def test_untargeted_attempts_lower_robust_accuracy_but_not_attack_metrics(kind):
    records = [make_gated_record(make_failure())] * 2
    records += [make_gated_record(make_success(7)), FOOLED_RECORD]
    result = Result(
        make_run(records, WEAKER_THREATS[kind], queries=QueryCounts(untargeted=208)), 0.1
    )
    assert (result.passed, result.robust_accuracy) == (True, 2 / 4)
    assert (result.success_rate(), result.mean_queries, result.mean_cost) == (1 / 4, 5, 305 / 4)
    assert "Robust accuracy" in str(result)
    assert "fooled 1 more image" in str(result)
    assert "did not reach the target" not in str(result)
    assert "208 in total: untargeted attack for the gate 208" in str(result)


@pytest.mark.parametrize("status", ["error", "not_attacked"])
def test_unfinished_untargeted_attempt_makes_run_incomplete(status):
    unfinished = make_gated_record(Attempt(attack="weave", status=status, message="NaN."))
    records = [FOOLED_RECORD, make_gated_record(make_failure()), unfinished]
    result = Result(make_run(records, WEAKER_THREATS["targeted"]), 0)
    assert (result.complete, result.passed) == (False, False)
    assert result.summary.robust_accuracy.bounds == (1 / 3, 2 / 3)
    assert result.summary.overall.success.bounds == (1 / 3, 1 / 3)
    assert "1 image (2.png): NaN." in str(result)


def test_per_attack_results_exclude_untargeted_attempts():
    untargeted = [make_success(7), Attempt(attack="square", status="not_attacked")]
    record = make_record(
        make_failure(), make_failure(attack="square"), untargeted_attempts=untargeted
    )
    run = make_run([record], WEAKER_THREATS["targeted"], attacks=("weave", "square"))
    result = Result(run)
    assert (result.complete, result.robust_accuracy) == (True, 0)
    for output in compare([run]).to_dict()["runs"]:
        assert (output["success_rate"], output["robust_accuracy"]) == (0, 1)
        assert output["measure"] == "accuracy under the targeted attack"
