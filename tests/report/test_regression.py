"""The regression gate, on runs whose records are constructed."""

from dataclasses import replace
from xml.etree import ElementTree

import pytest
from rich.cells import cell_len

from pinprick.errors import InputError
from pinprick.report.comparison import compare
from pinprick.runs.schema import AttackChoice, Source
from pinprick.threat import Threat
from tests.report.synthetic_runs import (
    INJECTION_STRINGS,
    MISCLASSIFIED_RECORD,
    make_failure,
    make_injection_run,
    make_record,
    make_run,
    make_success,
)

FOOLED_RECORD = make_record(make_success(5))
ROBUST_RECORD = make_record(make_failure())
EARLIER_RUN = Source(name="earlier", fingerprint="e")


def make_counted_run(robust_count, image_count=60, **settings):
    records = [ROBUST_RECORD] * robust_count + [FOOLED_RECORD] * (image_count - robust_count)
    return make_run(records, **settings)


def update_header(run, **fields):
    return replace(run, header=run.header.model_copy(update=fields))


def apply_gate(*runs):
    return compare(runs, ["old", "new", "newer"][: len(runs)], fail_on_regression=True)


def get_outcome(old, new):
    comparison = apply_gate(old, new)
    gate = comparison.to_dict()["comparisons"][0]["gate"]
    assert comparison.passed == gate["passed"] == (gate["outcome"] == "passed")
    return gate["outcome"]


@pytest.mark.parametrize(
    ("robust_count", "outcome"),
    # With k images lost and none gained, p = 2 / 2**k, which is below 0.05 from k = 6.
    [(24, "regression"), (25, "inconclusive"), (29, "passed"), (30, "passed"), (50, "passed")],
)
def test_outcome_follows_the_exact_paired_test(robust_count, outcome):
    assert get_outcome(make_counted_run(30), make_counted_run(robust_count)) == outcome


def test_small_sample_is_reported_with_a_sufficient_size():
    comparison = apply_gate(make_counted_run(3, 4), make_counted_run(1, 4))
    assert "Gate inconclusive: the sample is too small to tell" in str(comparison)
    assert comparison.gates[0].required_image_count == 12
    assert get_outcome(make_counted_run(9, 12), make_counted_run(3, 12)) == "regression"
    assert ElementTree.fromstring(comparison.to_junit()).get("errors") == "1"


def test_regressed_images_are_listed_in_every_format(tmp_path):
    old = make_run([ROBUST_RECORD, ROBUST_RECORD, FOOLED_RECORD, ROBUST_RECORD])
    new = make_run([MISCLASSIFIED_RECORD, ROBUST_RECORD, ROBUST_RECORD, FOOLED_RECORD])
    comparison = apply_gate(old, replace(new, records=new.records[::-1]))
    assert comparison.to_dict()["comparisons"][0]["regressed_images"] == ["0.png", "3.png"]
    page = comparison.report(tmp_path / "a.html").read_text(encoding="utf-8")
    for text in (str(comparison), comparison.to_markdown(), comparison.to_junit(), page):
        assert [f"{index}.png" in text for index in range(4)] == [True, False, False, True]
        assert "2 when clean" in text
        assert "1 at 8/255" in text


def test_long_list_of_images_is_complete_only_in_json():
    comparison = apply_gate(make_counted_run(130, 131), make_counted_run(0, 131))
    assert "30 more" in str(comparison)
    assert len(comparison.to_dict()["comparisons"][0]["regressed_images"]) == 130


@pytest.mark.parametrize(
    "fields",
    [
        {"threat": Threat(eps=4 / 255)},
        {"threat": Threat(eps=16 / 255)},
        {"threat": Threat("l2", eps=8 / 255)},
        {"threat": Threat(eps=8 / 255, access="scores")},
        {"threat": Threat(eps=8 / 255, pixels="float")},
        {"threat": Threat(eps=8 / 255, targeted=True)},
        {"threat": Threat(eps=8 / 255, minimize=True)},
        {"shape": (3, 4, 4)},
        {"has_labels": False},
    ],
)
def test_different_threat_model_never_passes(fields):
    old = make_counted_run(30)
    assert get_outcome(old, update_header(old, **fields)) == "not_comparable"


def test_radii_are_compared_exactly_after_rounding_to_the_pixel_grid():
    old, new = (make_counted_run(30, threat=Threat("l2", eps)) for eps in (0.50001, 0.5))
    assert get_outcome(old, new) == "not_comparable"
    old, new = (make_counted_run(30, threat=Threat(eps=eps)) for eps in (8 / 255, 0.032))
    assert get_outcome(old, new) == "passed"


@pytest.mark.parametrize("fields", [{"digest": "other"}, {"label": 4, "prediction": 4}])
def test_other_images_or_labels_never_pass(fields):
    old = make_counted_run(30)
    new = replace(old, records=[replace(record, **fields) for record in old.records])
    assert get_outcome(old, new) == "not_comparable"


@pytest.mark.parametrize(
    ("stronger", "weaker"),
    [
        ({}, {"budget": 99}),
        ({"attacks": [AttackChoice(name="weave"), AttackChoice(name="square")]}, {}),
        ({}, {"search_on": "int8"}),
        ({"known_examples": [EARLIER_RUN]}, {}),
        ({"donor_indices": [0, 1]}, {"donor_indices": [0]}),
    ],
)
def test_weaker_attack_never_passes_but_stronger_one_may(stronger, weaker):
    strong, weak = (update_header(make_counted_run(30), **f) for f in (stronger, weaker))
    assert (get_outcome(strong, weak), get_outcome(weak, strong)) == ("weaker_attack", "passed")


@pytest.mark.parametrize(
    "fields",
    [
        {"attacks": [AttackChoice(name="opt")]},
        {"attacks": [AttackChoice(name="weave", version=2)]},
        {"attacks": [AttackChoice(name="weave", options={"a": 1})]},
        {"attacks": [AttackChoice(name="weave", fingerprint="edited")]},
        {"surrogates": ["timm:resnet18"]},
    ],
)
def test_attack_of_unknown_strength_never_passes(fields):
    a, b = make_counted_run(30), update_header(make_counted_run(30), **fields)
    assert get_outcome(a, b) == get_outcome(b, a) == "weaker_attack"


@pytest.mark.parametrize(
    ("record", "threat"),
    [
        (make_record(make_success(0, notes={"inherited": True})), Threat(eps=8 / 255)),
        (
            make_record(make_failure(), untargeted_attempts=[make_success(1)]),
            Threat(eps=8 / 255, targeted=True),
        ),
    ],
)
def test_missing_sweep_examples_or_untargeted_attack_never_pass(record, threat):
    old, new = make_run([record] * 60, threat), make_counted_run(30, threat=threat)
    assert get_outcome(old, new) == "weaker_attack"


@pytest.mark.parametrize("status", ["error", "not_attacked"])
def test_incomplete_run_never_passes(status):
    complete = make_counted_run(30)
    incomplete = make_run(
        [make_record(status=status)] + [ROBUST_RECORD] * 29 + [FOOLED_RECORD] * 30
    )
    assert get_outcome(complete, incomplete) == get_outcome(incomplete, complete) == "incomplete"


def test_constant_model_never_passes():
    assert get_outcome(make_counted_run(30), make_counted_run(60)) == "single_class"


def test_smaller_distances_are_a_regression_without_eps():
    old, new = (
        make_run([make_record(make_success(1, distance))] * 8, Threat("l2", minimize=True))
        for distance in (0.9, 0.5)
    )
    assert (get_outcome(old, new), get_outcome(new, old)) == ("regression", "passed")


def test_every_candidate_must_pass():
    comparison = apply_gate(*map(make_counted_run, (30, 30, 10)))
    suite = ElementTree.fromstring(comparison.to_junit())[0]
    assert (comparison.passed, suite.get("tests"), suite.get("failures")) == (False, "2", "1")
    assert len({case.get("name") for case in suite}) == 2


def test_gate_needs_two_runs():
    with pytest.raises(InputError, match="two runs"):
        apply_gate(make_injection_run())


@pytest.mark.parametrize("run_count", [2, 3, 6])
def test_text_fits_80_columns(run_count):
    runs = [make_counted_run(30), *[make_counted_run(0)] * (run_count - 1)]
    runs[-1] = update_header(runs[-1], model=Source(name="m" * 200, fingerprint="f"))
    names = [f"{'directory/' * 3 * index}run" for index in range(run_count)]
    text = str(compare(runs, names, fail_on_regression=True))
    assert max(map(cell_len, text.splitlines())) <= 80
    assert text.count("Fingerprint") == (run_count + 1) // 2


def test_junit_is_well_formed_for_any_name():
    name = " ".join([*INJECTION_STRINGS, "]]>\uffff"])
    comparison = compare([make_injection_run()] * 2, ["old", name], fail_on_regression=True)
    case = ElementTree.fromstring(comparison.to_junit().encode()).find("*/testcase")
    assert [child.tag for child in case] == ["error", "system-out"]
    assert INJECTION_STRINGS[0] in case.findtext("system-out")
