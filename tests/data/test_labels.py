import numpy as np
import pytest

from pinprick.errors import InputError
from tests.data.helpers import LABELS, NCHW, open_dataset


@pytest.mark.parametrize(
    "labels",
    [
        LABELS,
        np.array(LABELS, np.float32),
        np.array(LABELS)[:, None],
        np.eye(3)[LABELS],
        np.eye(3, dtype=bool)[LABELS].tolist(),
        np.array(LABELS, object),
        list("20110"),
        ["hen", "Cat", "dog", "dog", "cat"],
        np.array([b"hen", b"cat", b"dog", b"dog", b"cat"]),
    ],
)
def test_label_variants_give_equal_indices(labels):
    data = open_dataset(NCHW, labels, labels, classes=["cat", "dog", "hen"])
    assert data.labels == data.targets == LABELS
    assert {type(label) for label in data.labels} == {int}


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([0, 1], "5 images and 2 labels"),
        ([0, 1, 0.5, 1, 1], "row 2.*0.5"),
        ([0, 1, -1, 1, 1], "row 2.*negative"),
        ([0, 1, None, 1, 1], "row 2.*empty"),
        ([1, 2, 3, 1, 1], "1-based"),
        (np.ones((5, 3)), "one-hot"),
        (np.eye(5), "5 columns.*3 classes"),
        ({"a": 1}, "for each image"),
    ],
)
def test_invalid_labels_are_rejected(labels, message):
    with pytest.raises(InputError, match=message):
        open_dataset(NCHW, labels, classes=["cat", "dog", "hen"])


ONE_TO_TEN = [str(value) for value in range(1, 11)]
LEXICOGRAPHIC_DIGITS = sorted(str(value) for value in range(11))


@pytest.mark.parametrize("dtype", [int, float, str, np.uint8])
@pytest.mark.parametrize(
    ("classes", "labels", "expected"),
    [
        (["3", "7"], [7, 3, 7], [1, 0, 1]),
        (["3", "7"], [1, 0, 1], [1, 0, 1]),
        (["03", "07"], [7, 3, 7], [1, 0, 1]),
        (ONE_TO_TEN, [1, 2, 3], [0, 1, 2]),
        (ONE_TO_TEN, [0, 2, 3], [0, 2, 3]),
        (list("0123456789"), [1, 2, 3], [1, 2, 3]),
        (["0", "1", "3", "2"], [0, 1, 1], [0, 1, 1]),
        (["0", "1", "10", "2"], [0, 10, 2], [0, 2, 3]),
    ],
)
def test_numbers_are_class_values_if_all_are_listed(classes, labels, expected, dtype):
    data = open_dataset(NCHW[:3], np.array(labels).astype(dtype), classes=classes)
    assert data.labels == expected
    assert any("were matched" in notice for notice in data.notices) == (labels != expected)


def test_negative_and_decimal_class_values_are_matched():
    assert open_dataset(NCHW[:2], [1, -1], classes=["-1", "1"]).labels == [1, 0]
    assert open_dataset(NCHW[:2], ["1.0", "3.0"], classes=ONE_TO_TEN).labels == [0, 2]


@pytest.mark.parametrize(
    "classes", [LEXICOGRAPHIC_DIGITS, ["2", "0", "1"], ["1", "2", "other"], ["0", "1", "10", "2"]]
)
def test_integers_valid_as_both_value_and_index_are_rejected(classes):
    with pytest.raises(InputError, match=r"row 0.*label 2 is ambiguous.*name of class.*index of"):
        open_dataset(NCHW[:2], [2, 1], classes=classes)
    expected = [classes.index("2"), classes.index("1")]
    assert open_dataset(NCHW[:2], ["2", "1"], classes=classes).labels == expected


def test_labels_and_targets_use_one_interpretation():
    data = open_dataset(NCHW[:2], [0, 1], [2, 3], classes=ONE_TO_TEN)
    assert (data.labels, data.targets) == ([0, 1], [2, 3])
    assert "read as indices, because 0" in data.notices[0]
    data = open_dataset(NCHW[:2], [1, 2], [10, 3], classes=ONE_TO_TEN)
    assert (data.labels, data.targets) == ([0, 1], [9, 2])


def test_one_hot_rows_are_never_class_values():
    assert open_dataset(NCHW[:2], np.eye(10)[[1, 2]], classes=ONE_TO_TEN).labels == [1, 2]
