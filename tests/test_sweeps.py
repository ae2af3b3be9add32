"""A sweep against closed-form minimum distances, and its query accounting."""

import numpy as np
import pytest

import pinprick
from pinprick.errors import InputError
from pinprick.verify import verify
from tests.engine.step_models import (
    FailingModel,
    make_images,
    predict_step_scores,
    predict_three_classes,
    search_ascending,
)
from tests.synthetic_models import CountingModel

# The minimum distances are 1, 3, 6 and 20 levels.
IMAGES = make_images(109, 107, 104, 90)
SETTINGS = {"eps": "8/255,2/255,4/255", "access": "scores,label", "attack": search_ascending}
SETTINGS |= {"budget": 10}


@pytest.mark.parametrize("is_saved", [False, True])
def test_table_matches_the_minimum_distances_and_queries_are_counted_once(is_saved, tmp_path):
    model = CountingModel(predict_step_scores)
    sweep = pinprick.sweep(model, IMAGES, [0] * 4, **SETTINGS, out=tmp_path if is_saved else None)
    assert {key: result.robust_accuracy for key, result in sweep.results.items()} == {
        (level / 255, access): accuracy
        for level, accuracy in ((2, 0.75), (4, 0.5), (8, 0.25))
        for access in ("label", "scores")
    }
    results = list(sweep.results.values())
    assert sum(result.total_queries for result in results) == sweep.total_queries == model.images
    assert [result.query_counts["clean"] for result in results] == [4, 0, 0, 0, 0, 0]
    # The first example is inherited, and the second was seen beyond the smaller radius.
    assert sweep.results[4 / 255, "label"].queries.tolist() == [0, 1, 10, 10]


def test_each_cell_is_an_ordinary_run(tmp_path):
    sweep = pinprick.sweep(predict_step_scores, IMAGES, **SETTINGS, out=tmp_path)
    assert (tmp_path / "report.html").is_file()
    for result in sweep.results.values():
        assert pinprick.load(result.run.directory).run.records == result.run.records
        assert verify(result.run.directory, predict_step_scores).passed


@pytest.mark.parametrize("max_image_count", [5, 40, 100])
def test_interrupted_sweep_resumes_to_the_same_records(max_image_count, tmp_path):
    expected = pinprick.sweep(predict_step_scores, IMAGES, **SETTINGS)
    with pytest.raises(KeyboardInterrupt):
        pinprick.sweep(
            FailingModel(predict_step_scores, max_image_count), IMAGES, **SETTINGS, out=tmp_path
        )
    resumed = pinprick.sweep(FailingModel(predict_step_scores), IMAGES, **SETTINGS, out=tmp_path)
    for key, result in expected.results.items():
        assert resumed.results[key].run.records == result.run.records


def test_examples_from_a_larger_budget_reach_finished_cells(tmp_path):
    pinprick.sweep(predict_step_scores, IMAGES, **SETTINGS | {"budget": 2}, out=tmp_path)
    extended = pinprick.sweep(predict_step_scores, IMAGES, **SETTINGS, out=tmp_path)
    assert extended.results[8 / 255, "scores"].success.tolist() == [True, True, True, False]


def test_max_queries_caps_the_whole_sweep(tmp_path):
    model = CountingModel(predict_step_scores)
    sweep = pinprick.sweep(model, IMAGES, **SETTINGS, max_queries=90, out=tmp_path)
    assert not sweep.complete
    assert sweep.total_queries == model.images <= 90


def test_wrong_label_in_a_targeted_sweep_counts_at_larger_radii():
    def search_at_eps(task, rng):
        yield np.where(np.arange(16).reshape(1, 4, 4), task.image, task.image + task.threat.limit)

    def predict_labels(batch):
        return predict_three_classes(batch) % 2

    sweep = pinprick.sweep(
        predict_labels, make_images(108), [0], eps="2/255,8/255", targets=[2], attack=search_at_eps
    )
    assert [result.robust_accuracy for result in sweep.results.values()] == [0, 0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"eps": "2/255,2/255"}, "each radius"),
        ({"eps": []}, "each radius"),
        ({"eps": "2/255,8"}, "8/255"),
        ({"access": "label,gradient"}, "access"),
        ({"access": "label,gradients"}, "provides no gradients"),
        ({"minimize": True}, "does not apply"),
        ({"fail_under": 0.0}, "does not apply"),
        ({"budgets": 3}, "Did you mean budget"),
    ],
)
def test_invalid_sweep_is_refused_before_any_query(change, message):
    model = CountingModel(predict_step_scores)
    with pytest.raises(InputError, match=message):
        pinprick.sweep(model, IMAGES, **SETTINGS | change)
    assert model.images == 0


def test_directory_of_other_files_is_left_unchanged(tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(InputError, match="holds other files"):
        pinprick.sweep(predict_step_scores, IMAGES, **SETTINGS, out=tmp_path)
    assert (tmp_path / "report.html").read_text() == "mine"
