import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils import data as torch_data

import pinprick
from pinprick.errors import InputError
from tests.data.helpers import create_noise, load_all_images, open_dataset

LEVELS = create_noise(10, 3, 6, 8)
FLOATS = torch.from_numpy(LEVELS) / 255
LABELS = (LEVELS[:, 0, 0, 0] > 127).astype(int)
DATASET = torch_data.TensorDataset(FLOATS, torch.from_numpy(LABELS))
PILLOW_IMAGES = [Image.fromarray(image) for image in LEVELS.transpose(0, 2, 3, 1)]
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
NORMALIZED = (FLOATS.numpy() - MEAN[:, None, None]) / STD[:, None, None]


class Stream(torch_data.IterableDataset):
    def __init__(self, shuffle=False):
        self.shuffle, self.rng = shuffle, np.random.default_rng(0)

    def __iter__(self):
        return (DATASET[row] for row in (self.rng.permutation(10) if self.shuffle else range(10)))


def split_batches(images=LEVELS, labels=LABELS, size=4):
    return [(images[i : i + size], labels[i : i + size]) for i in range(0, len(images), size)]


def collate_dict(items):
    images, labels = torch_data.default_collate(items)
    return {"pixel_values": images, "labels": labels}


def predict_labels(batch):
    return (batch[:, 0, 0, 0] > 0.5).astype(int)


INPUTS = {
    "loader": lambda: torch_data.DataLoader(DATASET, 4),
    "shuffling loader": lambda: torch_data.DataLoader(DATASET, 4, shuffle=True, drop_last=True),
    "collating loader": lambda: torch_data.DataLoader(DATASET, 4, True, collate_fn=collate_dict),
    "batch sampler": lambda: torch_data.DataLoader(DATASET, batch_sampler=[range(9), [9]]),
    "unbatched loader": lambda: torch_data.DataLoader(DATASET, batch_size=None),
    "stream loader": lambda: torch_data.DataLoader(Stream(), 3),
    "loader iterator": lambda: iter(torch_data.DataLoader(DATASET, 3, collate_fn=collate_dict)),
    "stream": Stream,
    "list": split_batches,
    "iterator": lambda: iter(split_batches(LEVELS.transpose(0, 2, 3, 1), np.eye(2)[LABELS])),
    "Pillow batches": lambda: iter(split_batches(PILLOW_IMAGES, LABELS.tolist())),
    "Pillow pairs": lambda: zip(PILLOW_IMAGES, LABELS, strict=True),
}


@pytest.mark.parametrize("name", INPUTS)
def test_every_iterable_gives_the_same_images_and_labels(name):
    data = open_dataset(INPUTS[name]())
    np.testing.assert_array_equal(load_all_images(data), LEVELS)
    assert data.labels == LABELS.tolist()


@pytest.mark.parametrize("convert", [list, iter])
def test_grayscale_and_unlabeled_batches_are_split(convert):
    data = open_dataset(convert(split_batches(LEVELS[:, 0])))
    np.testing.assert_array_equal(load_all_images(data), LEVELS[:, :1])
    data = open_dataset(convert([LEVELS[:7], LEVELS[7:]]))
    assert (len(data.ids), data.labels) == (10, None)


def test_loader_keeps_its_subset_and_leaves_the_global_rng():
    state = torch.get_rng_state()
    sampler = torch_data.SubsetRandomSampler([7, 2, 5])
    data = open_dataset(torch_data.DataLoader(DATASET, 2, sampler=sampler))
    np.testing.assert_array_equal(load_all_images(data), LEVELS[[2, 5, 7]])
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    "loader", [INPUTS["collating loader"](), torch_data.DataLoader(Stream(shuffle=True), 4)]
)
def test_shuffling_loader_resumes(loader, tmp_path):
    keywords = {"eps": "64/255", "budget": 30, "limit": 8, "attack": "rays"}
    partial = pinprick.evaluate(predict_labels, loader, out=tmp_path, max_queries=110, **keywords)
    resumed = pinprick.evaluate(predict_labels, loader, out=tmp_path, **keywords)
    assert (partial.complete, resumed.complete, resumed.clean_accuracy) == (False, True, 1)
    assert resumed.run.records == pinprick.evaluate(predict_labels, loader, **keywords).run.records


def test_one_shot_iterator_of_deep_images_is_read_once():
    batches = iter(split_batches(LEVELS.astype(np.uint16) * 16))
    result = pinprick.evaluate(predict_labels, batches, bit_depth=12, budget=2)
    assert (len(result), result.run.header.threat.bit_depth) == (10, 12)


@pytest.mark.parametrize(
    "convert", [lambda x: x, lambda x: x.transpose(0, 2, 3, 1), list, lambda x: iter([x])]
)
def test_normalized_images_are_restored_by_mean_and_std(convert):
    received = []

    def predict_and_record(batch):
        received.extend(batch.copy())
        return (batch[:, 0, 0, 0] > 0).astype(int)

    result = pinprick.evaluate(
        predict_and_record, convert(NORMALIZED), mean=MEAN, std=STD, budget=1
    )
    assert all(np.abs(received - image).max(axis=(1, 2, 3)).min() < 1e-5 for image in NORMALIZED)
    assert result.run.images.load_original(3).tolist() == LEVELS[3].tolist()
    assert ["already normalized" in notice for notice in result.notices] == [True]
    with pytest.raises(InputError, match="with mean and std undone"):
        pinprick.evaluate(predict_and_record, convert(NORMALIZED), mean=0.5, std=0.5)


def test_shuffled_stream_takes_only_a_shared_mask():
    masks = np.ones((10, 6, 8), bool)
    assert pinprick.evaluate(predict_labels, Stream(shuffle=True), mask=masks[0], budget=1).complete
    with pytest.raises(InputError, match="masks cannot be paired"):
        pinprick.evaluate(predict_labels, Stream(shuffle=True), mask=masks)


def test_memory_is_bounded_by_one_batch():
    batch = np.zeros((4, 3, 256, 256), np.uint8)
    tracemalloc.start()
    data = open_dataset(batch + index for index in range(40))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert data.load_image(159).max() == 39
    assert peak_bytes < 10 * batch.nbytes


class AugmentedStream(Stream):
    def __iter__(self):
        return (self.rng.random((3, 6, 8)) for _ in range(4))


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        ([iter([])], "already consumed"),
        ([iter([NORMALIZED])], "--mean and --std that they were normalised with"),
        ([iter([(LEVELS, LABELS[:3])])], "10 images and 3 labels"),
        ([iter([(LEVELS[:3, 0], LABELS[:3])])], "ambiguous"),
        ([iter([1, 2])], "not an image"),
        ([(1 // 0 for _ in range(1))], "ZeroDivisionError"),
        ([AugmentedStream()], "random transforms"),
        ([Stream(shuffle=True), LABELS], "cannot be paired"),
        ([Stream(shuffle=True), None, 1 - LABELS], "cannot be paired"),
        (
            [torch_data.DataLoader(DATASET, sampler=iter(range(10)))],
            "other images on each pass",
        ),
        (
            [torch_data.DataLoader(DATASET, sampler=torch_data.RandomSampler(DATASET, True))],
            "other images on each pass",
        ),
    ],
)
def test_invalid_iterable_is_rejected(arguments, expected_text):
    torch.manual_seed(0)
    with pytest.raises(InputError, match=expected_text):
        open_dataset(*arguments)
