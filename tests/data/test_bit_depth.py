import struct
import zlib

import numpy as np
import pytest
from PIL import Image, TiffImagePlugin

import pinprick
from pinprick.errors import InputError
from tests.data.helpers import load_all_images, open_dataset, save_image

VALUES_12_BIT = np.random.default_rng(0).integers(0, 4096, (3, 6, 8), dtype=np.uint16)
VALUES_12_BIT[0, 0, :2] = 0, 4095


def save_images(directory, images, suffix="png"):
    for index, image in enumerate(images):
        save_image(directory / f"{index:03}.{suffix}", Image.fromarray(image))
    return directory


def encode_16_bit_png(values):
    """Pillow cannot write multichannel 16-bit images. `values` is (H, W, C)."""
    height, width, channel_count = values.shape
    color_type = {2: 4, 3: 2, 4: 6}[channel_count]
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", width, height, 16, color_type, 0, 0, 0),
        b"IDAT" + zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)),
        b"IEND",
    ]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )


def encode_16_bit_tiff(values, prefix, is_compressed):
    endianness = "<" if prefix == b"II" else ">"
    data = values.astype(endianness + "u2").tobytes()
    data = zlib.compress(data) if is_compressed else data
    header = prefix + struct.pack(endianness + "HI", 42, 8)
    tags = TiffImagePlugin.ImageFileDirectory_v2(header)
    tags.update({256: values.shape[1], 257: values.shape[0], 258: (16, 16, 16), 262: 2, 277: 3})
    tags.update({259: 8 if is_compressed else 1, 273: 0, 278: values.shape[0], 279: len(data)})
    return header + tags.tobytes(8) + data


@pytest.mark.parametrize("kind", ["png", "tif", "array", "list", "npz", "int32"])
def test_bit_depth_sets_white_level(kind, tmp_path):
    np.savez(tmp_path / "data.npz", images=VALUES_12_BIT)
    images = {
        "array": VALUES_12_BIT,
        "list": list(VALUES_12_BIT),
        "npz": tmp_path / "data.npz",
        "int32": VALUES_12_BIT.astype(np.int32),
    }.get(kind)
    if images is None:
        images = save_images(tmp_path / "images", VALUES_12_BIT, kind)
    expected = VALUES_12_BIT[:, None] / 4095

    data = open_dataset(images, bit_depth=12, pixels="float")
    np.testing.assert_allclose(load_all_images(data), expected, atol=1e-7)
    assert data.bit_depth == 12
    data = open_dataset(images, bit_depth=12)
    np.testing.assert_array_equal(load_all_images(data), np.rint(expected * 255))
    assert any("robust accuracy may be too high" in notice for notice in data.notices)

    with pytest.raises(InputError, match=r"4095.*--bit-depth"):
        open_dataset(images)
    with pytest.raises(InputError, match=r"bit_depth=10 allows values from 0 to 1023.*4095"):
        open_dataset(images, bit_depth=10)


def test_8_bit_data_in_16_bit_files_is_exact(tmp_path):
    levels = VALUES_12_BIT >> 4
    data = open_dataset(save_images(tmp_path, levels), bit_depth=8)
    np.testing.assert_array_equal(load_all_images(data)[:, 0], levels)
    assert data.notices == []


def test_maximum_is_taken_over_whole_dataset(tmp_path):
    images = np.full((130, 2, 2), 4095, np.uint16)
    images[1] = 4096  # not among the sampled rows
    assert (open_dataset(save_images(tmp_path, images)).load_image(0) == 16).all()


def test_16_bit_file_after_8_bit_file_is_checked(tmp_path):
    save_images(tmp_path, [np.full((6, 8), 51, np.uint8), VALUES_12_BIT[0]])
    with pytest.raises(InputError, match="--bit-depth"):
        load_all_images(open_dataset(tmp_path))
    images = load_all_images(open_dataset(tmp_path, bit_depth=12))
    assert images.max(axis=(1, 2, 3)).tolist() == [51, 255]


def test_bit_depth_without_effect_is_rejected(tmp_path):
    levels = (VALUES_12_BIT >> 4).astype(np.uint8)
    for images in (levels, levels / 255, list(levels), save_images(tmp_path, levels)):
        with pytest.raises(InputError, match="bit_depth=12 has no effect"):
            open_dataset(images, bit_depth=12)


RGB = VALUES_12_BIT.transpose(1, 2, 0)
OPAQUE = np.full((6, 8), 65535)
COLOR_FILES = {
    "rgb.png": encode_16_bit_png(RGB),
    "rgba.png": encode_16_bit_png(np.dstack([RGB, OPAQUE])),
    "gray_alpha.png": encode_16_bit_png(np.dstack([RGB[..., 0], OPAQUE])),
    "little_endian.tif": encode_16_bit_tiff(RGB, b"II", False),
    "big_endian.tif": encode_16_bit_tiff(RGB, b"MM", False),
    "deflate.tif": encode_16_bit_tiff(RGB, b"MM", True),
}


@pytest.mark.parametrize("name", COLOR_FILES)
def test_multichannel_files_keep_their_low_bytes(name, tmp_path):
    (tmp_path / name).write_bytes(COLOR_FILES[name])
    expected = VALUES_12_BIT[: 1 if "gray" in name else 3] / 4095
    data = open_dataset(tmp_path, bit_depth=12, pixels="float")
    np.testing.assert_allclose(data.load_image(0), expected, atol=1e-7)
    with pytest.raises(InputError, match="--bit-depth"):
        open_dataset(tmp_path)


def test_16_bit_transparency_is_composited_over_white(tmp_path):
    rgba = np.array([[[0, 0, 0, 0], [0, 0, 65535, 13107]]])
    (tmp_path / "a.png").write_bytes(encode_16_bit_png(rgba))
    assert open_dataset(tmp_path).load_image(0)[:, 0].T.tolist() == [[255] * 3, [204, 204, 255]]


def test_model_receives_original_values_with_float_pixels():
    batches = []

    def predict_scores(batch):
        batches.append(batch.copy())
        return np.tile([2.0, 0.0], (len(batch), 1))

    images = VALUES_12_BIT[:1]
    result = pinprick.evaluate(predict_scores, images, bit_depth=12, pixels="float", budget=1)
    np.testing.assert_array_equal(np.rint(batches[0][0] * 4095), images)
    np.testing.assert_allclose(result.adversarial, images, atol=1e-3)
