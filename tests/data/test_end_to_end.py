"""Data validation that depends on the model's outputs, tested through `evaluate`."""

import numpy as np
import pytest
from PIL import Image

import pinprick
from pinprick.errors import InputError
from tests.data.helpers import save_image, save_rotated_jpeg

STEP = 20


def create_brightness_model(class_count):
    """Class k is a uniform image at level STEP * k."""

    def predict_scores(batch):
        return -np.abs(batch.mean(axis=(1, 2, 3))[:, None] * 255 - STEP * np.arange(class_count))

    return predict_scores


def create_images(classes):
    return np.stack([np.full((6, 6, 3), STEP * k, np.uint8) for k in classes])


def create_class_directories(root, **classes):
    for name, k in classes.items():
        save_image(root / name / "a.png", Image.fromarray(create_images([k])[0]))
    return root


def run_evaluation(class_count, *data, **options):
    return pinprick.evaluate(create_brightness_model(class_count), *data, **{"budget": 1} | options)


def test_directory_names_are_indexed_in_sorted_order_with_notice(tmp_path):
    result = run_evaluation(2, create_class_directories(tmp_path, dog=1, cat=0))
    assert result.clean_accuracy == 1
    assert any("cat = 0, dog = 1" in notice for notice in result.run.header.notices)


def test_a_class_list_overrides_the_sorted_order(tmp_path):
    data = create_class_directories(tmp_path, dog=0, cat=1)
    assert run_evaluation(2, data, classes=["dog", "cat"]).clean_accuracy == 1


def test_numeric_directory_name_is_class_index(tmp_path):
    data = create_class_directories(tmp_path, **{str(k): k for k in (0, 1, 2, 10)})
    assert run_evaluation(11, data).clean_accuracy == 1


def test_class_subset_requires_class_list(tmp_path):
    data = create_class_directories(tmp_path, cat=3, dog=7)
    with pytest.raises(InputError, match="--classes"):
        run_evaluation(1000, data)
    classes = [{3: "cat", 7: "dog"}.get(k, f"class {k}") for k in range(1000)]
    assert run_evaluation(1000, data, classes=classes).clean_accuracy == 1


def test_one_based_labels_are_refused():
    with pytest.raises(InputError, match="1-based"):
        run_evaluation(10, create_images(range(10)), np.arange(1, 11))


def test_one_based_labels_in_range_report_label_offset():
    classes = np.arange(90) % 9
    with pytest.raises(InputError, match=r"label offset.*class order"):
        run_evaluation(10, create_images(classes), classes + 1)
    warnings = " ".join(
        run_evaluation(10, create_images(classes), classes + 1, allow_low_accuracy=True).warnings
    )
    assert "label offset" in warnings and "class order" in warnings


def test_array_variants_give_equal_results(tmp_path):
    classes = [0, 5, 12]
    levels = create_images(classes)
    levels[2] = 255
    settings = {"eps": "40/255", "budget": 100, "attack": "square"}
    first = run_evaluation(13, levels, classes, **settings)
    assert first.success.all()
    assert np.abs(first.adversarial.astype(int) - levels).max() <= 40

    floats = levels.transpose(0, 3, 1, 2) / np.float32(255)
    np.savez(tmp_path / "data.npz", x=floats, y=np.eye(13)[classes])
    for other in (
        run_evaluation(13, floats, classes, **settings),
        run_evaluation(13, tmp_path / "data.npz", **settings),
    ):
        np.testing.assert_array_equal(other.queries, first.queries)
        examples = np.asarray(other.adversarial).transpose(0, 2, 3, 1)
        np.testing.assert_array_equal(np.rint(examples * 255), first.adversarial)


def test_saved_example_has_no_exif_orientation(tmp_path):
    photo = save_rotated_jpeg(tmp_path / "a.jpg")
    result = pinprick.evaluate(
        lambda batch: (batch[:, :, 24:].max(axis=(1, 2, 3)) > 0.1).astype(int),
        photo,
        eps="40/255",
        out=tmp_path / "run",
    )
    assert result.success.all()
    example = np.asarray(result.adversarial)[0]
    assert example.shape == (32, 16, 3) and example[:12].min() > 190
    saved = []
    for path in (tmp_path / "run").rglob("*.png"):
        with Image.open(path) as image:
            assert 0x0112 not in image.getexif()
            saved.append(np.asarray(image))
    assert any(np.array_equal(pixels, example) for pixels in saved)


def test_invalid_data_is_rejected_before_first_query(tmp_path):
    calls = []
    np.savez(tmp_path / "data.npz", x=np.where(create_images([0, 1]) > 0, np.nan, 0))
    with pytest.raises(InputError, match="NaN"):
        pinprick.evaluate(calls.append, tmp_path / "data.npz")
    assert calls == []


def test_labels_given_by_class_value_are_correct():
    assert run_evaluation(2, create_images([0, 1]), [3, 7], classes=[3, 7]).clean_accuracy == 1
    result = run_evaluation(10, create_images([0, 1, 2]), [1, 2, 3], classes=range(1, 11))
    assert result.clean_accuracy == 1
