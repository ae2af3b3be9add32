import numpy as np
import pytest
from timm.data import ImageNetInfo

import pinprick
from pinprick.data.class_lists import ClassList
from pinprick.data.imagenet import list_wordnet_ids
from tests.data.helpers import create_image_directory

INFO = ImageNetInfo()


def test_ids_match_timm_and_resolve_ambiguous_names():
    ids = INFO.label_names()
    assert list_wordnet_ids(1000) == ids
    assert list(map(ClassList(INFO.label_descriptions()).get_index, ids)) == list(range(1000))


def test_ids_do_not_match_a_reordered_class_list():
    assert ClassList(sorted(INFO.label_descriptions())).find_indices("n01440764") == []


@pytest.mark.parametrize("has_names", [False, True])
@pytest.mark.parametrize("offset", [0, 1])
def test_wordnet_directories_label_a_subset_of_imagenet(tmp_path, has_names, offset):
    def predict_scores(batch):
        return np.eye(1000 + offset)[[517 + offset] * len(batch)]

    create_image_directory(tmp_path, "n01440764/a.png", "n03126707/a.png")
    classes = ["background"] * offset + INFO.label_descriptions() if has_names else None
    result = pinprick.evaluate(predict_scores, tmp_path, classes=classes, budget=1)
    assert (result.labels.tolist(), result.clean_accuracy) == ([offset, 517 + offset], 0.5)
