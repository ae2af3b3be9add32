"""The forms of `mask`, and its alignment with the preprocessed image."""

import numpy as np
import pytest
from PIL import Image

from pinprick.data import DataOptions, open_data
from pinprick.errors import InputError
from pinprick.pixels import InputSize

IMAGES = np.zeros((2, 12, 20, 3), np.uint8)
MASK = np.zeros((12, 20), bool)
MASK[2:8, 6:12] = True
LEVELS = MASK * np.uint8(255)


def open_masked(mask, images=IMAGES, **size):
    options = DataOptions.model_validate({})
    return open_data(
        images,
        None,
        None,
        size=InputSize(**size),
        classes=None,
        pixels="uint8",
        options=options,
        mask=mask,
    )


@pytest.mark.parametrize(
    "mask",
    [MASK, LEVELS, MASK * 1.0, MASK[None], MASK[..., None], MASK.tolist(), Image.fromarray(MASK)],
)
def test_one_mask_serves_every_image(mask):
    assert np.array_equal(open_masked(mask).load_mask(1), MASK)


@pytest.mark.parametrize(
    "convert", [np.asarray, list, lambda m: m[:, None], lambda m: m[..., None]]
)
def test_each_image_gets_its_own_mask(convert):
    data = open_masked(convert(np.stack([MASK, ~MASK])))
    assert np.array_equal([data.load_mask(0), data.load_mask(1)], [MASK, ~MASK])


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("bits.png", MASK),
        ("labels.png", MASK * np.uint8(1)),
        ("deep.png", MASK * np.uint16(65535)),
        ("red.bmp", np.dstack([LEVELS, 0 * LEVELS, 0 * LEVELS])),
        ("opaque.png", np.dstack([LEVELS, 0 * LEVELS + 255])),
        ("lossy.jpg", LEVELS),
    ],
)
def test_mask_files_are_thresholded(name, values, tmp_path):
    Image.fromarray(values).save(tmp_path / name)
    assert np.array_equal(open_masked(tmp_path / name).load_mask(0), MASK)


@pytest.mark.parametrize(
    "size",
    [
        {},
        {"crop_fraction": 0.8},
        {"keep_aspect": False},
        {"border": [0]},
        {"interpolation": "bicubic"},
    ],
)
def test_mask_is_resized_and_cropped_like_its_image(size):
    data = open_masked(MASK, LEVELS[None, None], height=8, width=8, **size)
    assert 0 < data.load_mask(0).sum() < 64
    assert np.array_equal(data.load_mask(0), data.load_image(0)[0] >= 128)


def test_white_padding_is_outside_the_mask():
    mask = open_masked(np.ones_like(MASK), height=20, width=20, border=[255]).load_mask(0)
    assert np.flatnonzero(mask.any(1)).tolist() == list(range(4, 16))


def test_directory_is_matched_by_path_or_unique_name(tmp_path):
    files = {"images/cat/a.jpg": 0, "images/dog/a.jpg": 0, "images/dog/b.1.jpg": 0}
    files |= {"masks/cat/a.png": 1, "masks/dog/a.png": 2, "masks/b.1.png": 3}
    for name, shift in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.roll(LEVELS, shift)).save(tmp_path / name)
    data = open_masked(tmp_path / "masks", tmp_path / "images")
    assert all(np.array_equal(data.load_mask(i), np.roll(MASK, i + 1)) for i in range(3))
    (tmp_path / "masks/dog/a.png").unlink()
    with pytest.raises(InputError, match=r"no file for image 'dog/a\.jpg'"):
        open_masked(tmp_path / "masks", tmp_path / "images")


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (MASK.T, "20x12, but image '0' is 12x20, attacked at 8x8"),
        (MASK & False, "no pixel set for image '0'"),
        (np.arange(20) == np.zeros((12, 1)), "no pixel set once image '0' is resized"),
        (np.stack([MASK] * 3), "3 masks .* for 2 images"),
        (MASK * 0.5, "not boolean: it has the values 0.0, 0.5"),
        (True, r"shape \(\)"),
        ({}, "unsupported type dict"),
        ("absent.png", "'absent.png': no such file"),
        (Image.fromarray(np.dstack([0 * LEVELS + 255, LEVELS])), "transparent pixels"),
        (Image.linear_gradient("L").resize((20, 12)), "not black and white"),
    ],
)
def test_unusable_mask_is_refused(mask, message):
    with pytest.raises(InputError, match=f"mask.*{message}"):
        open_masked(mask, height=8, width=8).load_mask(0)
