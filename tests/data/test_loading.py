import pytest
from PIL import Image

from pinprick.errors import InputError
from pinprick.pixels import InputSize
from tests.data.helpers import (
    create_image_directory,
    open_dataset,
    save_image,
)


def test_images_are_read_lazily(tmp_path):
    data = open_dataset(
        create_image_directory(tmp_path, "a.png", "b.png"), model=InputSize(3, 6, 8)
    )
    save_image(tmp_path / "b.png", Image.new("RGB", (8, 6), "white"))
    assert (data.load_image(1) == 255).all()


@pytest.mark.parametrize(
    ("name", "message"), [("absent", "no such file or directory"), ("data.pt", "never loaded")]
)
def test_missing_and_unsupported_paths_are_rejected(tmp_path, name, message):
    (tmp_path / "data.pt").write_bytes(b"")
    with pytest.raises(InputError, match=message):
        open_dataset(tmp_path / name)
