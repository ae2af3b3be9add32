from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pinprick.errors import InputError
from tests.data.helpers import IMAGES, load_all_images, open_dataset, write_shard


def test_shards_are_read_in_order_from_any_thread(tmp_path):
    write_shard(tmp_path / "test-00001-of-00002.parquet", [3, 4, 5], images=IMAGES[3:])
    write_shard(tmp_path / "test-00000-of-00002.parquet", [0, 1, 2])
    data = open_dataset(tmp_path, size=(5, 7))
    with ThreadPoolExecutor(4) as pool:
        reversed_images = list(pool.map(data.load_image, range(5, -1, -1)))
    np.testing.assert_array_equal(
        data.layout.restore_images(np.stack(reversed_images[::-1])), IMAGES
    )
    assert data.labels == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("data_names", "classes", "labels"),
    [
        (["cat", "dog"], ["dog", "hen", "cat"], [2, 0]),
        (["crane", "crane2", "hen"], ["crane", "crane", "hen"], [0, 1]),
        (["cat", "dog"], ["LABEL_0", "LABEL_1"], [0, 1]),
        (["cat", "dog"], None, ["cat", "dog"]),
        (["top", "bag"], None, [0, 1]),
    ],
)
def test_class_names_in_metadata_determine_model_index(tmp_path, data_names, classes, labels):
    data = open_dataset(write_shard(tmp_path / "a.parquet", [0, 1], data_names), classes=classes)
    assert data.labels == labels
    assert bool(data.notices) == (labels != data_names)


@pytest.mark.parametrize("classes", [["dog", "feline"], ["a", "b", "c"], ["cat, dog", "hen"]])
def test_conflicting_class_names_are_rejected(tmp_path, classes):
    with pytest.raises(InputError, match=r"not the model's.*'cat'"):
        open_dataset(write_shard(tmp_path / "a.parquet", [0, 1], ["cat", "dog"]), classes=classes)


def test_all_negative_labels_mean_unlabeled(tmp_path):
    data = open_dataset(write_shard(tmp_path / "a.parquet", [-1, -1], ["cat", "dog"]))
    assert data.labels is None and len(load_all_images(data)) == 2


@pytest.mark.parametrize(
    ("second", "names", "message"),
    [("train-0", ["a", "b"], "mixes splits"), ("test-1", ["b", "a"], "class names")],
)
def test_incompatible_shards_are_rejected(tmp_path, second, names, message):
    write_shard(tmp_path / "test-0.parquet", [0, 1], ["a", "b"])
    write_shard(tmp_path / f"{second}.parquet", [0, 1], names)
    with pytest.raises(InputError, match=message):
        open_dataset(tmp_path)


def test_truncated_file_is_named_in_error(tmp_path):
    path = write_shard(tmp_path / "a.parquet", [0, 1])
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(InputError, match=r"a\.parquet"):
        open_dataset(path)


@pytest.mark.parametrize(
    "stems",
    [
        ("dev-00000-of-00001", "eval-00000-of-00001"),
        ("test-00000-of-00001", "test_hard-00000-of-00001"),
        ("test-00000-of-00001", "test-00000-of-00002"),
        ("train0", "test0"),
        ("mnist/test-0", "fashion/test-0"),
        ("cifar10", "cifar100"),
        ("test_v1", "test_v2"),
        ("noise_1-0", "noise_2-0"),
    ],
)
def test_shards_of_different_splits_are_rejected(tmp_path, stems):
    for stem in stems:
        (tmp_path / stem).parent.mkdir(exist_ok=True)
        write_shard(tmp_path / f"{stem}.parquet", [0, 1])
    with pytest.raises(InputError, match="mixes splits") as error:
        open_dataset(tmp_path)
    assert all(f"'{stem}.parquet'" in str(error.value) for stem in stems)


@pytest.mark.parametrize(
    "stems",
    [
        ("dev-00000-of-00002-3f9a0c1b7d2e4f56", "dev-00001-of-00002-a81b22c3d4e5f607"),
        ("0000", "0001"),
        ("test0", "test1"),
        ("cifar10_0", "cifar10_1"),
        ("part.0", "part.1"),
        ("part-00000-5c1e-77ab-c000.snappy", "part-00001-5c1e-77ab-c000.snappy"),
        ("9be1_000000_000000", "9be1_000001_000000"),
    ],
)
def test_numbered_shards_are_concatenated(tmp_path, stems):
    for label, stem in enumerate(stems):
        write_shard(tmp_path / f"{stem}.parquet", [label])
    data = open_dataset(tmp_path)
    assert data.labels == [0, 1]
    assert any("one split" in notice for notice in data.notices) == ("-of-" not in stems[0])


def test_raw_pixel_column_is_rejected_with_the_fix(tmp_path):
    pq.write_table(pa.table({"image": [[1, 2, 3, 4]], "label": [0]}), tmp_path / "a.parquet")
    with pytest.raises(InputError, match="save raw pixels as"):
        open_dataset(tmp_path / "a.parquet")
