import math
import subprocess
import sys

import pytest

from pinprick.errors import InputError
from pinprick.runs.schema import Attempt
from pinprick.stats.curves import compute_accuracy_curve, compute_success_curve
from pinprick.stats.intervals import Rate
from pinprick.stats.outcomes import collect_outcomes
from pinprick.stats.summary import (
    Gate,
    rank_adversarial_labels,
    rank_classes_by_success,
    summarize_run,
    validate_gate_threshold,
)
from pinprick.threat import Threat
from tests.report.synthetic_runs import (
    LINF_THREAT,
    MISCLASSIFIED_RECORD,
    make_eight_image_run,
    make_failure,
    make_record,
    make_run,
    make_success,
)

UNFINISHED_RECORDS = [
    make_record(status="not_attacked"),
    make_record(status="error", prediction=None),
]


def test_each_rate_has_its_own_denominator():
    summary = summarize_run(make_eight_image_run())
    assert summary.clean_accuracy == Rate(7, 8)
    assert summary.robust_accuracy == Rate(4, 8)
    assert summary.overall.success == Rate(3, 7)
    assert summary.overall.mean_queries == 81 / 3
    assert summary.overall.mean_cost == 481 / 7


def test_early_failure_costs_full_budget():
    assert summarize_run(make_run([make_record(make_failure(queries=3))])).overall.mean_cost == 100


def test_unfinished_image_does_not_count_as_robust():
    summary = summarize_run(
        make_run([make_record(make_success(5)), make_record(make_failure()), *UNFINISHED_RECORDS])
    )
    assert not summary.complete
    assert summary.robust_accuracy.value == 1 / 4
    assert summary.robust_accuracy.bounds == (1 / 4, 3 / 4)
    assert summary.clean_accuracy.bounds == (3 / 4, 1)
    assert summary.overall.success.bounds == (1 / 4, 3 / 4)
    assert summary.overall.mean_cost == 105 / 2


def test_unlabeled_run_has_no_clean_accuracy():
    summary = summarize_run(
        make_run([make_record(make_success(5)), make_record(make_failure())], has_labels=False)
    )
    assert summary.clean_accuracy is None
    assert summary.robust_metric_name == "prediction stability"


def test_off_target_misclassification_lowers_robust_accuracy():
    records = [
        make_record(make_success(5)),
        make_record(make_failure(wrong_label_seen=True)),
        make_record(make_failure()),
    ]
    run = make_run(records, Threat(eps=8 / 255, targeted=True))
    summary = summarize_run(run)
    assert summary.overall.success == Rate(1, 3)
    assert summary.robust_accuracy == Rate(1, 3)
    assert compute_accuracy_curve(collect_outcomes(run), run.header.threat).y[-1] == 1 / 3


def test_multiple_attacks_give_worst_case_and_per_attack_metrics():
    records = [
        make_record(make_success(10), make_failure(attack="square")),
        make_record(make_failure(), make_success(30, attack="square")),
        make_record(make_failure(), make_failure(attack="square")),
        make_record(make_success(2), Attempt(attack="square", status="not_attacked")),
        MISCLASSIFIED_RECORD,
    ]
    summary = summarize_run(make_run(records, attacks=("weave", "square")))
    assert summary.overall.success == Rate(3, 4)
    assert summary.overall.mean_cost == (110 + 130 + 200 + 2) / 4
    assert summary.attacks["weave"].success == Rate(2, 4)
    assert summary.attacks["square"].success == Rate(1, 4, pending_count=1)
    assert summary.attacks["square"].mean_cost == 230 / 3


def test_median_distance_includes_images_without_adversarial_example():
    records = [
        make_record(make_success(1, 0.1)),
        make_record(make_success(1, 0.3)),
        make_record(make_failure()),
        MISCLASSIFIED_RECORD,
    ]
    minimized = summarize_run(make_run(records, Threat("l2", minimize=True)))
    assert minimized.overall.median_distance.value == 0.3
    assert summarize_run(make_run(records, Threat("l2", 0.5))).overall.median_distance is None


def test_success_curve_steps_at_each_success():
    curve = compute_success_curve(collect_outcomes(make_eight_image_run()))
    assert curve.x.tolist() == [1, 10, 70, 100]
    assert curve.y.tolist() == [1 / 7, 2 / 7, 3 / 7, 3 / 7]
    assert (curve.low[-1], curve.high[-1]) == Rate(3, 7).interval


def test_accuracy_curve_covers_other_radii_only_with_minimize():
    outside_ball = make_failure(distance=12 / 255)
    outcomes = collect_outcomes(
        make_run(
            [
                MISCLASSIFIED_RECORD,
                make_record(make_success(1, 2 / 255)),
                make_record(outside_ball),
                make_record(make_failure()),
            ]
        )
    )
    fixed_eps_curve = compute_accuracy_curve(outcomes, LINF_THREAT)
    assert fixed_eps_curve.is_discrete
    assert fixed_eps_curve.x * 255 == pytest.approx([0, 8])
    assert fixed_eps_curve.y.tolist() == [3 / 4, 2 / 4]
    minimized = compute_accuracy_curve(outcomes, Threat(eps=8 / 255, minimize=True))
    assert not minimized.is_discrete
    assert minimized.x * 255 == pytest.approx([0, 2, 12, 12.6])
    assert minimized.y.tolist() == [3 / 4, 2 / 4, 1 / 4, 1 / 4]


def test_classes_are_ranked_by_success_rate_then_mean_cost():
    def make_class_record(label, attempt):
        return make_record(attempt, label=label, prediction=label)

    attempts = [(0, make_success(1, label=7)), (0, make_failure()), (1, make_success(50, label=7))]
    attempts += [(1, make_success(10, label=7)), (2, make_success(5, label=4))]
    run = make_run([make_class_record(*pair) for pair in attempts])
    assert rank_classes_by_success(run, collect_outcomes(run)) == [
        (2, Rate(1, 1), 5),
        (1, Rate(2, 2), 30),
        (0, Rate(1, 2), 50.5),
    ]
    assert rank_adversarial_labels(run) == [(7, Rate(3, 4), 1), (4, Rate(1, 4), 2)]


def test_incomplete_run_fails_gate():
    assert not Gate(
        summarize_run(make_run([make_record(make_failure())] * 50 + UNFINISHED_RECORDS)), 0
    ).passed


@pytest.mark.parametrize(("threshold", "eps"), [(40, 0.1), (math.nan, 0.1), (0.4, None)])
def test_invalid_gate_threshold_raises_input_error(threshold, eps):
    with pytest.raises(InputError, match="--fail-under"):
        validate_gate_threshold(threshold, eps)


def test_result_and_report_import_neither_scipy_nor_matplotlib():
    script = "import sys, pinprick.result, pinprick.report.html; print(*sys.modules)"
    loaded_modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"scipy", "matplotlib"} & set(loaded_modules)
