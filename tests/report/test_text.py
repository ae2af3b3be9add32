import json

import pytest

from pinprick.report import formatting
from pinprick.result import Result
from pinprick.runs.schema import QueryCounts, Source
from pinprick.threat import Threat
from tests.report.synthetic_runs import (
    MISCLASSIFIED_RECORD,
    make_eight_image_run,
    make_failure,
    make_record,
    make_run,
    make_success,
)


def format_summary(run, fail_under=None):
    return " ".join(str(Result(run, fail_under)).split())


def test_summary_contains_metrics_denominators_and_upper_bound():
    text = format_summary(make_eight_image_run())
    assert "Clean accuracy 87.5% 7 of 8 images (95% interval 52.9% to 97.8%)" in text
    assert "Robust accuracy 50.0% 4 of 8 images" in text
    assert "Attack success 42.9% 3 of 7 correctly classified" in text
    assert "upper bound" in text
    assert "attacked at 8x8 with 3 channels" in text
    assert "492 in total: clean pass 8, attack 481, verification 3" in text


@pytest.mark.parametrize(
    ("settings", "expected_text"),
    [
        (
            {"threat": Threat(eps=0.05)},
            "two 8-bit levels, so perturbations of up to 12/255 were allowed",
        ),
        ({"threat": Threat(eps=0.3, pixels="float")}, "L-infinity ball of radius 0.3 "),
        ({"threat": Threat("l2", 0.5)}, "within an L2 ball of radius 0.5"),
        ({"threat": Threat(eps=0.1, targeted=True)}, "No donors"),
        ({"surrogates": ["timm:a"], "surrogate_seconds": 3}, "3.0 s in surrogates"),
        ({"surrogates": ["timm:a"]}, "gradients of timm:a"),
        (
            {"search_on": "int8", "queries": QueryCounts(search_copy=1234)},
            "1,234 more went to int8",
        ),
        ({"two_class_score": True}, "one two-class score, as logits"),
        ({"warnings": ["Odd."], "notices": ["Scaled."]}, "Note: Scaled. Warning: Odd."),
    ],
)
def test_summary_mentions_setting_only_when_set(settings, expected_text):
    assert expected_text in format_summary(make_eight_image_run(**settings))
    assert expected_text not in format_summary(make_eight_image_run())


def test_eps_on_8_bit_level_has_no_rounding_note():
    assert "between two" not in format_summary(make_eight_image_run(threat=Threat(eps=0.0313725)))


def test_summary_names_donor_source_and_count():
    records = [make_record(make_success(3, notes={"donor": True})), make_record(make_failure())]
    donors = Source(name="pool.npz", fingerprint="p")
    text = format_summary(make_run(records, Threat(eps=0.1, targeted=True), donors=donors))
    assert "from pool.npz) were used for 1 image." in text


def test_unlabeled_run_reports_prediction_stability_not_accuracy():
    text = format_summary(
        make_run([make_record(make_success(3)), make_record(make_failure())], has_labels=False)
    )
    assert "Prediction stability 50.0%" in text
    assert "Clean accuracy" not in text
    assert "obust accuracy" not in text


def test_incomplete_run_reports_bounds_and_error_messages():
    records = [
        make_record(make_success(3)),
        *[make_record(make_failure())] * 2,
        make_record(status="error", message="NaN."),
    ]
    text = format_summary(make_run(records), fail_under=0.1)
    assert "at least 25.0%" in text
    assert "Robust accuracy 50.0% to 75.0%" in text
    assert "1 image (3.png): NaN." in text
    assert "Gate failed: an incomplete run never passes" in text


def test_gate_result_includes_confidence_interval():
    assert "95% interval 21.5% to 78.5%), below the required 90%" in format_summary(
        make_eight_image_run(), 0.9
    )


def test_run_without_eps_reports_median_distance_not_robust_accuracy():
    records = [make_record(make_success(1, level / 255)) for level in (2, 3, 4, 9)]
    text = format_summary(make_run(records, Threat(minimize=True)))
    assert "Median distance 3.5/255" in text
    assert "obust accuracy" not in text


def test_format_percent_never_rounds_to_0_or_100():
    assert [formatting.format_percent(x) for x in (0, 1e-4, 0.9999, 1)] == [
        "0.0%",
        "<0.1%",
        ">99.9%",
        "100.0%",
    ]


@pytest.mark.parametrize(
    "threat", [Threat(eps=1 / 255), Threat("l2", minimize=True), Threat(minimize=True)]
)
@pytest.mark.parametrize(
    "record",
    [
        MISCLASSIFIED_RECORD,
        make_record(make_failure()),
        make_record(status="error", prediction=None, label=None),
    ],
)
def test_run_without_success_has_no_nan_in_any_format(record, threat, tmp_path):
    result = Result(make_run([record], threat))
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["mean_queries"] is None
    page = result.report(tmp_path / "report.html").read_text(encoding="utf-8")
    for output in (str(result), repr(result), result.to_markdown(), result._repr_html_(), page):
        assert "nan" not in output.lower()


def render_all_formats(run, tmp_path):
    result = Result(run)
    page = result.report(tmp_path / "report.html").read_text(encoding="utf-8")
    return [str(result), result.to_markdown(), page, json.dumps(result.to_dict())]


def test_every_format_shows_model_options(tmp_path):
    run = make_eight_image_run(model_options={"mean": [0.485], "std": [0.229]})
    for output in render_all_formats(run, tmp_path):
        assert "0.485" in output
        assert "0.229" in output


@pytest.mark.parametrize(
    ("misleading_count", "image_count", "is_reported"),
    [(0, 3, False), (1, 1, True), (1, 3, False), (2, 40, True), (2, 41, False), (3, 60, True)],
)
def test_misleading_scores_are_reported_from_five_percent_of_attacked_images(
    misleading_count, image_count, is_reported, tmp_path
):
    records = [make_record(make_success(5, notes={"misleading_scores": True}))] * misleading_count
    records += [make_record(make_failure())] * (image_count - misleading_count)
    for output in render_all_formats(make_run([*records, MISCLASSIFIED_RECORD]), tmp_path):
        assert (f"mislead on {misleading_count} of {image_count} image" in output) == is_reported


@pytest.mark.parametrize(
    ("access", "attacks", "is_reported"),
    [
        ("scores", ("square",), True),
        ("scores", ("square", "weave"), False),
        ("label", ("rays",), False),
    ],
)
def test_score_based_run_without_weave_says_that_it_trusts_scores(access, attacks, is_reported):
    run = make_eight_image_run(threat=Threat(eps=0.1, access=access), attacks=attacks)
    assert ("trusts the scores" in format_summary(run)) == is_reported
