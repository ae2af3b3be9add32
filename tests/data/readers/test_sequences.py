import numpy as np
import pytest
import torch
from torch.utils.data import Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from pinprick.errors import InputError
from tests.data.helpers import create_image_directory, create_noise, load_all_images, open_dataset

LEVELS = create_noise(4, 3, 6, 8)
FLOATS = torch.from_numpy(LEVELS) / 255
LABELS = torch.tensor([1, 0, 2, 1])


def test_tensors_and_datasets_give_equal_images():
    dicts = [{"image": image, "label": label} for image, label in zip(FLOATS, LABELS, strict=True)]
    for arguments in (
        (FLOATS.clone().requires_grad_(), LABELS),
        (list(FLOATS), list(LABELS)),
        (TensorDataset(FLOATS, LABELS),),
        (TensorDataset(FLOATS, torch.eye(3)[LABELS]),),
        (dicts,),
    ):
        data = open_dataset(*arguments)
        np.testing.assert_array_equal(load_all_images(data), LEVELS)
        assert data.labels == [1, 0, 2, 1]


def test_bfloat16_is_read():
    assert (open_dataset(torch.ones(1, 3, 5, 5, dtype=torch.bfloat16)).load_image(0) == 255).all()


def test_torchvision_classes_are_matched_by_name(tmp_path):
    create_image_directory(tmp_path, "cat/a.png", "dog/a.png", "dog/b.png")
    classes = ["dog", "hen", "cat"]
    assert open_dataset(ImageFolder(tmp_path), classes=classes).labels == [2, 0, 0]
    assert open_dataset(Subset(ImageFolder(tmp_path), [2, 0]), classes=classes).labels == [0, 2]
    mapped = ImageFolder(tmp_path, target_transform=lambda label: label + 1)
    assert open_dataset(mapped, classes=classes).labels == [1, 2, 2]


def test_normalized_and_random_datasets_are_rejected():
    class RandomFlipDataset(TensorDataset):
        def __getitem__(self, row):
            return transforms.RandomHorizontalFlip()(self.tensors[0][row]), 0

    torch.manual_seed(0)
    for data, message in (
        (TensorDataset((FLOATS - 0.45) / 0.2, LABELS), "normalised"),
        (RandomFlipDataset(FLOATS), "random transforms"),
    ):
        with pytest.raises(InputError, match=message):
            open_dataset(data)
