import numpy as np
import pytest

from pinprick.errors import InputError
from tests.data.helpers import NCHW, NHWC, create_noise, load_all_images, open_dataset

ARRAY_VARIANTS = {
    "channels first": NCHW,
    "channels last": NHWC,
    "float32": NCHW / np.float32(255),
    "float64": NHWC / 255,
    "big-endian": (NHWC / 255).astype(">f4"),
    "float to 255": NCHW.astype(np.float32),
    "int64": NHWC.astype(np.int64),
    "Fortran order": np.asfortranarray(NHWC),
}


@pytest.mark.parametrize("pixels", ["uint8", "float"])
@pytest.mark.parametrize("variant", ARRAY_VARIANTS)
def test_array_variants_load_equal_pixels_and_round_trip(variant, pixels, write_npz, tmp_path):
    array = ARRAY_VARIANTS[variant]
    np.save(tmp_path / "data.npy", array)
    for images in (array, list(array), write_npz(images=array), tmp_path / "data.npy"):
        data = open_dataset(images, pixels=pixels)
        assert data.load_image(0).dtype == np.uint8 and data.load_image(0).flags.c_contiguous
        np.testing.assert_array_equal(load_all_images(data), NCHW)
        np.testing.assert_array_equal(data.layout.restore_images(load_all_images(data)), array)
        assert ["0 to 255" in notice for notice in data.notices] == [True] * ("255" in variant)


def test_three_axis_array_is_read_as_grayscale():
    grayscale = create_noise(4, 28, 28)
    np.testing.assert_array_equal(load_all_images(open_dataset(grayscale)), grayscale[:, None])


def test_ambiguous_shape_requires_layout():
    images = create_noise(2, 3, 32, 3)
    with pytest.raises(InputError, match=r"\(2, 3, 32, 3\).*--layout"):
        open_dataset(images)
    np.testing.assert_array_equal(open_dataset(images, layout="nchw").load_image(1), images[1])
    np.testing.assert_array_equal(
        open_dataset(images, layout="nhwc").load_image(1)[2], images[1, :, :, 2]
    )


def test_rounding_error_is_accepted():
    images = NCHW / np.float32(255)
    images[0, 0, 0, :2] = -3e-8, 1 + 1e-7
    data = open_dataset(images, pixels="float")
    np.testing.assert_array_equal(load_all_images(data), NCHW)
    assert data.notices == []


def test_white_level_is_inferred_from_all_images():
    images = np.ones((3, 1, 5, 5), np.float32)
    images[2] = 200
    assert (open_dataset(images).load_image(0) == 1).all()


@pytest.mark.parametrize(
    ("images", "message"),
    [
        ((NCHW / 255 - 0.45) / 0.2, "normalised.*--mean"),
        (NCHW / 100, "range from 0 to 2.55"),
        (NCHW.astype(np.uint16) * 257, "65535"),
        (np.where(NCHW == 255, np.nan, 0.5), "NaN"),
        (NCHW > 0, "bool"),
        (NCHW[:0], "no images"),
        (NCHW.reshape(5, -1), "Reshape"),
        (NHWC[0], "one RGB image"),
        (np.broadcast_to(np.uint8(0), (1, 9000, 9000)), "limit"),
    ],
)
def test_invalid_pixels_are_rejected(images, message):
    with pytest.raises(InputError, match=message):
        open_dataset(images)
