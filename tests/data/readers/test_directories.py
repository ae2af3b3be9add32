import pytest

from pinprick.errors import InputError
from tests.data.helpers import (
    create_image_directory,
    load_all_images,
    open_dataset,
)


def test_subdirectory_names_are_looked_up_in_class_list(tmp_path):
    create_image_directory(tmp_path, "dog/a.png", "cat/b.png", "cat/deeper/c.png")
    data = open_dataset(tmp_path)
    assert data.ids == ["cat/b.png", "cat/deeper/c.png", "dog/a.png"]
    assert data.labels == ["cat", "cat", "dog"]
    indexed_data = open_dataset(tmp_path, classes=["hen", "dog", "owl", "cat"])
    assert indexed_data.labels == [3, 3, 1]
    assert "cat = 3" in indexed_data.notices[0]
    with pytest.raises(InputError, match="cat: 'cat' is not in the class list"):
        open_dataset(tmp_path, classes=["hen", "dog"])


def test_numeric_directories_are_indices_unless_listed_as_names(tmp_path):
    create_image_directory(tmp_path, "0/a.png", "1/a.png", "10/a.png", "2/a.png")
    assert open_dataset(tmp_path).labels == [0, 1, 10, 2]
    assert open_dataset(tmp_path, classes=list("abcdefghijk")).labels == [0, 1, 10, 2]
    assert open_dataset(tmp_path, classes=["0", "1", "10", "2"]).labels == [0, 1, 2, 3]


def test_suffixes_are_case_insensitive_and_metadata_files_are_ignored(tmp_path):
    create_image_directory(
        tmp_path, "a.JPG", "b.jpeg", "c.Png", "__MACOSX/a.png", ".ipynb_checkpoints/a.png"
    )
    for name in (".DS_Store", "._a.jpg", "Thumbs.db"):
        (tmp_path / name).write_bytes(b"metadata")
    data = open_dataset(tmp_path)
    assert (data.ids, data.labels, data.notices) == (["a.JPG", "b.jpeg", "c.Png"], None, [])
    assert load_all_images(data).shape == (3, 3, 6, 8)


def test_skipped_files_are_listed_in_notice(tmp_path):
    (create_image_directory(tmp_path, "a.png") / "b.heic").write_bytes(b"")
    assert "'b.heic'" in open_dataset(tmp_path).notices[0]


def test_symlinks_are_followed_except_cycles(tmp_path):
    create_image_directory(tmp_path, "store/a.png", "data/dog/b.png")
    (tmp_path / "data/cat").symlink_to(tmp_path / "store")
    (tmp_path / "data/dog/up").symlink_to(tmp_path / "data")
    assert open_dataset(tmp_path / "data").ids == ["cat/a.png", "dog/b.png"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([], "contains no images"),
        (["cat/a.png", "dog/a.png"], "contain no images: 'empty'"),
        (["cat/a.png", "b.png"], "also at the top level: 'b.png'"),
        (["train/cat/a.png", "test/cat/a.png"], "splits, not classes"),
    ],
)
def test_ambiguous_directories_are_rejected(tmp_path, files, message):
    (tmp_path / "empty").mkdir()
    with pytest.raises(InputError, match=message):
        open_dataset(create_image_directory(tmp_path, *files))


def test_single_subdirectory_next_to_table_is_rejected(tmp_path):
    create_image_directory(tmp_path, "scans/a.png", "scans/b.png")
    (tmp_path / "sheet.csv").write_text("file,label\nscans/a.png,1\nscans/b.png,0\n")
    with pytest.raises(InputError, match=r"Pass .*sheet\.csv as the data"):
        open_dataset(tmp_path)
