"""Mapping labels and targets to the model's classes."""

import numpy as np
import pytest
from PIL import Image

import pinprick
from pinprick.errors import InputError
from pinprick.verify import verify
from tests.engine.step_models import (
    make_images,
    predict_step_label,
    predict_three_classes,
    run_evaluation,
)
from tests.synthetic_models import CountingModel


@pytest.mark.parametrize(
    "classes", [["crane", "crane", "dog"], ["n02012849 crane", "n03126707 crane", "n02084071 dog"]]
)
def test_classes_with_duplicate_name_are_merged(classes):
    def predict_names(batch):
        names = ["crane", "crane", "dog"]
        scores = np.eye(3)[predict_three_classes(batch)] * 0.7 + 0.1
        return [
            [{"label": name, "score": score} for name, score in zip(names, row, strict=True)]
            for row in scores
        ]

    result = run_evaluation(predict_names, make_images(109, 111), [0, 1], classes=classes)
    assert result.clean_accuracy == 1
    assert result.queries.tolist() == [5, 3]


def test_target_with_duplicate_name_is_matched_by_name():
    def predict_names(batch):
        return np.array(["dog", "crane"])[predict_step_label(batch)]

    settings = {"classes": ["crane", "dog", "crane"]}
    assert run_evaluation(
        predict_names, make_images(107), [1], targets=[2], **settings
    ).success.all()
    assert (
        run_evaluation(
            predict_names, make_images(*[200] * 9), [2] * 9, targets="random", **settings
        ).targets.min()
        == 1
    )


def test_target_equal_to_label_is_refused():
    model = CountingModel(predict_three_classes)
    with pytest.raises(InputError, match="its own label"):
        run_evaluation(model, make_images(100, 111), [0, 1], targets=[2, 1])
    assert model.images == 0
    with pytest.raises(InputError, match="its own label"):
        run_evaluation(model, make_images(100, 111), targets=[2, 1])


def test_random_targets_are_drawn_from_model_classes_or_data_labels():
    def sample_targets(model, **settings):
        result = run_evaluation(
            model, make_images(*[100, 111] * 20), targets="random", budget=1, **settings
        )
        assert (result.targets != result.labels).all()
        return set(result.targets.tolist())

    def predict_one_hot(batch):
        return np.eye(4)[predict_three_classes(batch)]

    assert sample_targets(predict_three_classes) == {0, 1}
    assert (
        sample_targets(predict_one_hot)
        == sample_targets(predict_three_classes, classes=list("abcd"))
        == {0, 1, 2, 3}
    )
    assert sample_targets(
        lambda x: [dict(zip("abcd", row, strict=True)) for row in predict_one_hot(x)]
    ) == {*"abcd"}
    with pytest.raises(InputError, match="two classes"):
        run_evaluation(predict_three_classes, make_images(100), targets="random")


NAMES = ["ant", "bee", "cat", "dog", "eel"]
SUBSET = {"bee": 1, "dog": 3}


def predict_band_index(batch):
    """Class i covers the mean levels from 10 i + 100 to 10 i + 109."""
    return ((batch.mean((1, 2, 3)) * 255 - 99.5) // 10).clip(0, 4).astype(int)


def predict_band_scores(batch):
    return np.eye(5)[predict_band_index(batch)] * 3 - 1


def predict_band_name(batch):
    return np.array(NAMES)[predict_band_index(batch)]


def add_ten_levels(task, rng):
    yield task.image + 10 / 255


def evaluate_directory(model, root, names, levels=(115, 135), **settings):
    for name, level in zip(names, levels, strict=True):
        (root / "data" / name).mkdir(parents=True, exist_ok=True)
        Image.new("L", (2, 2), level).save(root / "data" / name / "image.png")
    settings |= {"eps": 10 / 255, "attack": add_ten_levels, "out": root / "run"}
    return pinprick.evaluate(model, root / "data", **settings)


@pytest.mark.parametrize("model", [predict_band_index, predict_band_scores, predict_band_name])
@pytest.mark.parametrize("names", [["bee", "dog"], ["1", "3"]], ids=["names", "indices"])
@pytest.mark.parametrize("classes", [NAMES, SUBSET], ids=["list", "map"])
def test_subset_of_classes_is_fooled_into_absent_classes(model, names, classes, tmp_path):
    result = evaluate_directory(model, tmp_path, names, classes=classes)
    assert result.labels.tolist() == [1, 3]
    assert result.success.all() and verify(tmp_path / "run", model).passed
    assert evaluate_directory(model, tmp_path, names, classes=classes).success.all()


def test_label_only_model_may_return_class_beyond_inferred_names(tmp_path):
    result = evaluate_directory(predict_band_index, tmp_path, ["ant", "bee"], (105, 115))
    assert [record.closest.label for record in result.run.records] == [1, 2]
    assert verify(tmp_path / "run", predict_band_index).passed


@pytest.mark.parametrize("model", [predict_band_index, predict_band_scores])
def test_unmapped_subset_is_refused_with_most_frequent_predictions(model, tmp_path):
    with pytest.raises(InputError, match=r'\{"bee": 1, "dog": 3\}'):
        evaluate_directory(model, tmp_path, ["bee", "dog"])


def test_partial_map_beyond_last_class_is_refused(tmp_path):
    with pytest.raises(InputError, match="6 names, but the model scores 5"):
        evaluate_directory(predict_band_scores, tmp_path, SUBSET, classes={"bee": 1, "dog": 5})
