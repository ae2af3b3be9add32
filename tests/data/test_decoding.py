import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from pinprick.errors import InputError
from pinprick.pixels import InputSize
from tests.data.helpers import (
    create_image_directory,
    create_noise,
    load_all_images,
    open_dataset,
    save_image,
    save_rotated_jpeg,
)


@pytest.mark.parametrize("name", ["b.png", "b.jpg"])
@pytest.mark.parametrize("kept_fraction", [0, 0.6])
def test_empty_or_truncated_image_is_named_in_error(tmp_path, name, kept_fraction):
    path = save_image(
        create_image_directory(tmp_path, "a.png") / name, Image.fromarray(create_noise(64, 64, 3))
    )
    path.write_bytes(path.read_bytes()[: int(kept_fraction * path.stat().st_size)])
    with pytest.raises(InputError, match=name):
        load_all_images(open_dataset(tmp_path, size=8))


def test_transparency_is_composited_over_white(tmp_path):
    rgba = np.array([[[9, 9, 9, 0], [0, 0, 255, 128], [1, 2, 3, 255]]], np.uint8)
    data = open_dataset(save_image(tmp_path / "a.png", Image.fromarray(rgba)))
    assert data.load_image(0)[:, 0].T.tolist() == [[255, 255, 255], [127, 127, 255], [1, 2, 3]]
    assert "white" in data.notices[0]


def test_cmyk_is_converted_to_rgb(tmp_path):
    path = save_image(tmp_path / "a.jpg", Image.new("CMYK", (8, 8), (0, 255, 255, 0)))
    np.testing.assert_allclose(open_dataset(path).load_image(0)[:, 4, 4], [255, 0, 0], atol=2)


def test_16_bit_values_are_scaled(tmp_path):
    path = save_image(tmp_path / "a.png", Image.fromarray(np.full((4, 4), 32768, np.uint16)))
    assert (open_dataset(path, model=InputSize(3)).load_image(0) == 128).all()
    np.testing.assert_allclose(open_dataset(path, pixels="float").load_image(0), 32768 / 65535)


def test_exif_orientation_is_applied(tmp_path):
    path = save_rotated_jpeg(tmp_path / "a.jpg")
    with Image.open(path) as pillow_image:
        for source in (path, [pillow_image], [str(path)]):
            image = open_dataset(source).load_image(0)
            assert image.shape == (3, 32, 16)
            assert image[:, :12].min() > 240 and image[:, 20:].max() < 15
        assert pillow_image.size == (32, 16)


@pytest.mark.parametrize("side", [8500, 60_000])
def test_pixel_limit_is_checked_from_header(tmp_path, side):
    data = bytearray(save_image(tmp_path / "a.png").read_bytes())
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    (tmp_path / "a.png").write_bytes(data)
    with pytest.raises(InputError, match=r"a\.png.*limit of 64,000,000"):
        open_dataset(tmp_path)


@pytest.mark.parametrize(("mode", "name"), [("1", "1-bit"), ("P", "Palette")])
def test_restricted_pixel_format_gives_a_notice(tmp_path, mode, name):
    (notice,) = open_dataset(save_image(tmp_path / "a.png", Image.new(mode, (4, 4)))).notices
    assert notice.startswith(f"{name} images were attacked as 8-bit")
