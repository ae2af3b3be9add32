import json

import pytest

from pinprick.errors import InputError
from pinprick.pixels import Layout
from pinprick.report.comparison import compare
from pinprick.runs.schema import Source
from pinprick.threat import Threat
from tests.report.synthetic_runs import (
    MISCLASSIFIED_RECORD,
    make_failure,
    make_record,
    make_run,
    make_success,
)

NEW_MODEL = Source(name="new.onnx", fingerprint="n")
ON_DISK_LAYOUT = Layout("nhwc", "uint8", 255, on_disk=True)


def make_run_with_failures(failure_count, image_count=20, attack="weave", **settings):
    records = [make_record(make_failure(attack=attack))] * failure_count
    records += [make_record(make_success(10, attack=attack))] * (image_count - failure_count)
    return make_run(records, attacks=(attack,), **settings)


def compare_as_json(old, new):
    (comparison,) = json.loads(
        json.dumps(compare([old, new], ["old", "new"]).to_dict(), allow_nan=False)
    )["comparisons"]
    return comparison


def test_more_robust_model_is_reported_with_test_statistics():
    comparison = compare_as_json(
        make_run_with_failures(4), make_run_with_failures(14, model=NEW_MODEL)
    )
    assert comparison["answer"] == "new is more robust than old against this attack."
    assert comparison["test"]["difference"] == 0.5
    assert comparison["test"]["p_value"] == pytest.approx(2 / 2**10)
    assert comparison["mean_cost_ratio"]["value"] == pytest.approx(1460 / 560)
    assert comparison["warnings"] == []
    assert compare_as_json(make_run_with_failures(14), make_run_with_failures(4, model=NEW_MODEL))[
        "answer"
    ].startswith("old is more robust")


def test_small_difference_is_not_significant():
    assert compare_as_json(make_run_with_failures(4), make_run_with_failures(7, model=NEW_MODEL))[
        "answer"
    ].startswith("No significant difference")


def test_same_model_compares_attacks():
    assert (
        "attack in old is stronger"
        in compare_as_json(make_run_with_failures(4), make_run_with_failures(14, attack="opt"))[
            "answer"
        ]
    )


@pytest.mark.parametrize(
    ("overrides", "expected_text"),
    [
        ({"threat": Threat(eps=4 / 255)}, "threat models differ"),
        ({"threat": Threat(eps=8 / 255, access="scores")}, "threat models differ"),
        ({"budget": 10}, "budgets differ"),
        ({"shape": (3, 4, 4)}, "image sizes differ"),
        ({"has_labels": False}, "labels differ"),
        ({"attack": "opt"}, "models and the attacks differ"),
    ],
)
def test_different_settings_warn_and_suppress_robustness_claim(overrides, expected_text):
    comparison = compare_as_json(
        make_run_with_failures(4), make_run_with_failures(14, model=NEW_MODEL, **overrides)
    )
    assert expected_text in comparison["warnings"][0]
    assert "more robust" not in comparison["answer"]


def test_only_shared_images_are_paired():
    comparison = compare_as_json(
        make_run_with_failures(4), make_run_with_failures(4, image_count=12, model=NEW_MODEL)
    )
    assert comparison["test"]["images"] == 12
    assert "of 20 and 12, 12 are shared" in comparison["warnings"][0]


def test_images_are_paired_by_digest_in_any_order():
    records = [make_record(make_failure(), digest="a"), make_record(make_success(1), digest="b")]
    test = compare_as_json(make_run(records), make_run(records[::-1]))["test"]
    assert (test["images"], test["only_first"], test["only_second"]) == (2, 0, 0)


def test_equal_ids_do_not_pair_different_arrays():
    other_run = make_run(
        [make_record(make_success(1), digest=str(i)) for i in range(20)], model=NEW_MODEL
    )
    comparison = compare_as_json(make_run_with_failures(4), other_run)
    assert (comparison["shared_images"], comparison["test"]) == (0, None)


def test_differently_resized_files_are_paired_by_name():
    other_run = make_run(
        [make_record(make_success(1), digest=str(i)) for i in range(20)],
        model=NEW_MODEL,
        layout=ON_DISK_LAYOUT,
    )
    comparison = compare_as_json(make_run_with_failures(4, layout=ON_DISK_LAYOUT), other_run)
    assert comparison["shared_images"] == 20
    assert "by name only" in comparison["warnings"][0]


def test_unfinished_images_are_excluded_from_paired_test():
    comparison = compare_as_json(
        make_run_with_failures(2, image_count=2),
        make_run([make_record(make_failure()), make_record(status="error")]),
    )
    assert (comparison["test"]["images"], comparison["test"]["only_first"]) == (1, 0)
    assert "new is incomplete" in comparison["warnings"][0]


def test_distances_are_compared_without_eps():
    threat = Threat("l2", minimize=True)
    old = make_run([make_record(make_success(1, 0.5))] * 12, threat)
    new = make_run(
        [make_record(make_success(1, 0.9))] * 11 + [make_record(make_success(1, 0.2))],
        threat,
        model=NEW_MODEL,
    )
    comparison = compare_as_json(old, new)
    assert (comparison["measure"], comparison["test"]["only_second"]) == ("distance", 11)
    assert comparison["answer"].startswith("new is more robust")
    assert compare_as_json(old, make_run_with_failures(3, image_count=12))["test"] is None


def test_each_run_is_tested_against_the_first():
    text = str(
        compare(
            [
                make_run_with_failures(4),
                make_run_with_failures(5),
                make_run_with_failures(14, model=NEW_MODEL),
            ]
        )
    ).replace("\n", " ")
    assert "No significant difference in robustness between run 2 and run 1." in text
    assert (
        "Of 20 shared images, 10 remained correct only in run 3 "
        "and 0 remained correct only in run 1."
    ) in text


def test_attacks_with_equal_success_are_ranked_by_mean_cost():
    high_cost_run = make_run([make_record(make_success(30, attack="opt"))] * 20, attacks=("opt",))
    assert compare_as_json(make_run_with_failures(0), high_cost_run)["answer"].startswith(
        "The attack in old needs fewer queries"
    )
    assert (
        "between the attacks"
        in compare_as_json(make_run_with_failures(4), make_run_with_failures(4, attack="opt"))[
            "answer"
        ]
    )


def test_single_run_with_one_attack_raises_input_error():
    with pytest.raises(InputError, match="at least two"):
        compare([make_run_with_failures(4)])


def test_equal_fingerprint_with_different_predictions_is_a_different_model():
    retrained = make_run(
        [MISCLASSIFIED_RECORD] + [make_record(make_failure(attack="opt"))] * 19, attacks=("opt",)
    )
    assert (
        "models and the attacks differ"
        in compare_as_json(make_run_with_failures(4), retrained)["warnings"][0]
    )


def test_different_budgets_give_no_cost_ratio_and_no_plain_tie():
    comparison = compare_as_json(make_run_with_failures(4), make_run_with_failures(4, budget=1000))
    assert comparison["mean_cost_ratio"]["value"] is None
    assert comparison["answer"].endswith("but the settings differ.")


def test_runs_with_different_eps_are_not_drawn_or_described_as_one_measurement(tmp_path):
    runs = [make_run_with_failures(4), make_run_with_failures(14, threat=Threat(eps=4 / 255))]
    page = compare(runs).report(tmp_path / "comparison.html").read_text(encoding="utf-8")
    chart = page.split("against radius", 1)[1].split("</figure>")[0]
    assert (chart.count("<polyline"), chart.count("<circle")) == (0, 4)
    assert "robust accuracy changes" not in page
