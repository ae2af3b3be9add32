"""The gate's untargeted attack, known examples, and noise behind a minimised example."""

import numpy as np
import pytest

import pinprick
from pinprick import demo
from pinprick.errors import InputError
from pinprick.verify import verify
from tests.engine.step_models import (
    get_first_pixel_level,
    make_images,
    predict_step_label,
    run_evaluation,
)
from tests.synthetic_models import CountingModel, make_gray_images, make_linear_model

DEMO_SETTINGS = {"eps": "32/255", "budget": 30, "limit": 64}
WEAKER_SEARCHES = pytest.mark.parametrize(
    "search", [{"minimize": True}, {"targets": "random"}], ids=str
)


def find_survivors(result):
    records = result.run.records
    return {r.index for r in records if r.status == "not_found" and not r.wrong_label_seen}


@WEAKER_SEARCHES
def test_gated_figure_includes_the_untargeted_attack_at_eps(search, tmp_path):
    untargeted = pinprick.evaluate(demo.MODEL, demo.IMAGES, **DEMO_SETTINGS)
    settings = DEMO_SETTINGS | search | {"out": tmp_path}
    ungated = pinprick.evaluate(demo.MODEL, demo.IMAGES, **settings)
    gated = pinprick.evaluate(demo.MODEL, demo.IMAGES, **settings, fail_under=0.1)
    assert ungated.robust_accuracy > untargeted.robust_accuracy >= gated.robust_accuracy
    assert find_survivors(gated) == find_survivors(ungated) & find_survivors(untargeted)
    assert gated.success.tolist() == ungated.success.tolist()
    assert gated.total_queries == ungated.total_queries + gated.query_counts["untargeted"]
    assert pinprick.load(tmp_path).run.records == gated.run.records


def test_gated_run_is_incomplete_until_the_untargeted_attack_ends(tmp_path):
    settings = {"minimize": True, "eps": "8/255", "fail_under": 0.0, "out": tmp_path}
    model, images = CountingModel(predict_step_label), make_images(20, 21, 200)
    stopped = run_evaluation(model, images, **settings, max_queries=80)
    assert (stopped.complete, stopped.passed) == (False, False)
    assert "gate" in stopped.run.records[0].message
    resumed = run_evaluation(model, images, **settings)
    assert (resumed.complete, resumed.total_queries) == (True, model.images)


def test_known_example_that_still_fools_is_found_with_the_first_query(tmp_path):
    images = make_images(103, 100)
    old = run_evaluation(predict_step_label, images, out=tmp_path / "old")
    assert old.queries.tolist() == [7, 20]
    model = CountingModel(predict_step_label)
    assert not run_evaluation(predict_step_label, images[::-1], budget=3).success.any()
    new = run_evaluation(model, images[::-1], budget=3, known_examples=tmp_path / "old")
    assert (new.success.tolist(), new.queries.tolist()) == ([False, True], [3, 1])
    assert new.total_queries == model.images


def test_known_example_outside_the_ball_is_no_success():
    old = run_evaluation(predict_step_label, make_images(103))
    new = run_evaluation(predict_step_label, make_images(103), eps="6/255", known_examples=[old])
    assert new.status.tolist() == ["not_found"]


def test_known_examples_of_other_images_are_refused_or_reported():
    old = run_evaluation(predict_step_label, make_images(103, 104))
    with pytest.raises(InputError, match="shares no image"):
        run_evaluation(predict_step_label, make_images(105), known_examples=old)
    with pytest.raises(InputError, match="known_examples on the copy"):
        run_evaluation(predict_step_label, make_images(103), known_examples=old, search_on="int8")
    partial = run_evaluation(predict_step_label, make_images(103), known_examples=old)
    assert "1 of the 2 images with a known example" in partial.warnings[0]


def test_resume_with_other_known_examples_is_refused(tmp_path):
    old = run_evaluation(predict_step_label, make_images(103))
    run_evaluation(predict_step_label, make_images(103), budget=3, out=tmp_path)
    with pytest.raises(InputError, match="known examples"):
        run_evaluation(
            predict_step_label, make_images(103), budget=3, out=tmp_path, known_examples=old
        )


@pytest.mark.parametrize("pixels", ["uint8", "float"])
def test_minimized_examples_of_a_noisy_label_only_model_hold_by_majority(pixels):
    predict_logits, rng = make_linear_model((1, 8, 8), 2), np.random.default_rng(0)

    def predict_noisy_labels(batch):
        return (predict_logits(batch) + 0.02 * rng.normal(size=(len(batch), 2))).argmax(1)

    images = make_gray_images(20)
    labels = predict_logits(images / 255).argmax(1)
    result = pinprick.evaluate(
        predict_noisy_labels, images, labels, minimize=True, budget=200, pixels=pixels
    )
    assert result.run.header.randomised
    assert result.success[result.clean_correct].all()
    assert {record.closest.repeats for record in result.run.records if record.closest} == {31}


def test_preprocessing_is_saved_and_verify_applies_it(tmp_path):
    def predict_labels(batch):
        return (get_first_pixel_level(batch * 0.5 + 0.25) >= 110).astype(int)

    result = run_evaluation(predict_labels, make_images(107), mean=0.25, std=0.5, out=tmp_path)
    assert result.run.header.model_options == {"mean": [0.25], "std": [0.5]}
    report = verify(tmp_path, predict_labels).to_dict()
    assert (report["passed"], report["same_model"]) == (True, True)
