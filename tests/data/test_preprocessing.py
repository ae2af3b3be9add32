import numpy as np
import pytest
import timm.data
from PIL import Image

from pinprick.errors import InputError
from pinprick.pixels import InputSize
from tests.data.helpers import (
    NCHW,
    create_image_directory,
    create_noise,
    load_all_images,
    open_dataset,
    save_image,
)


def test_off_grid_floats_are_quantized_only_for_uint8_pixels():
    images = np.full((4, 1, 5, 5), 0.3004, np.float32)
    data = open_dataset(images)
    assert (load_all_images(data) == 77).all()
    assert len(data.notices) == 1 and "rounded" in data.notices[0]
    np.testing.assert_array_equal(load_all_images(open_dataset(images, pixels="float")), images)


def test_loaded_image_does_not_alias_input_array():
    images = NCHW.copy()
    open_dataset(images).load_image(0)[:] = 0
    np.testing.assert_array_equal(images, NCHW)


def test_channels_are_converted_to_model_channel_count():
    red = np.zeros((1, 3, 5, 5), np.uint8)
    red[:, 0] = 255
    assert open_dataset(red, model=InputSize(1)).load_image(0).tolist() == [[[76] * 5] * 5]
    assert (open_dataset(red[:, :1], channels=3).load_image(0) == np.full((3, 5, 5), 255)).all()
    with pytest.raises(InputError, match="4 channels where 3"):
        open_dataset(create_noise(1, 4, 8, 8), model=InputSize(3))


@pytest.mark.parametrize("model", [InputSize(), InputSize(3)])
def test_grayscale_and_palette_images_mixed_with_rgb_become_rgb(tmp_path, model):
    palette = Image.new("P", (8, 6), 1)
    palette.putpalette([0, 0, 0, 200, 100, 50])
    save_image(tmp_path / "a.png", Image.new("L", (8, 6), 70))
    save_image(tmp_path / "b.png", palette)
    save_image(tmp_path / "c.png")
    corners = load_all_images(open_dataset(tmp_path, model=model))[:, :, 0, 0]
    assert corners.tolist() == [[70, 70, 70], [200, 100, 50], [10, 20, 30]]


def test_unsampled_rgb_image_is_not_converted_to_grayscale():
    images = [Image.new("L", (4, 4))] * 1000
    images[1] = Image.new("RGB", (4, 4), "red")
    with pytest.raises(InputError, match="--channels"):
        open_dataset(images).load_image(1)
    assert open_dataset(images, channels=3).load_image(1)[:, 0, 0].tolist() == [255, 0, 0]


def test_mixed_sizes_require_size_option(tmp_path):
    save_image(create_image_directory(tmp_path, "a.png") / "b.png", Image.new("RGB", (20, 30)))
    with pytest.raises(InputError, match=r"'a.png' is 6x8 and 'b.png' is 30x20.*--size"):
        open_dataset(tmp_path)
    for data in (
        open_dataset(tmp_path, size="4x5"),
        open_dataset(tmp_path, model=InputSize(3, 4, 5)),
    ):
        assert load_all_images(data).shape == (2, 3, 4, 5)
        assert len(data.notices) == 1 and "4x5" in data.notices[0]
    with pytest.raises(InputError, match="Remove --size"):
        open_dataset(tmp_path, size=9, model=InputSize(3, 4, 5))


def test_image_at_model_size_is_unchanged():
    images = create_noise(1, 3, 16, 16)
    data = open_dataset(images, model=InputSize(3, 16, 16, crop_fraction=0.875))
    np.testing.assert_array_equal(load_all_images(data), images)
    assert data.notices == []


def test_float_images_are_resized_without_rounding():
    data = open_dataset(np.full((1, 3, 9, 7), 0.3004, np.float32), size=5, pixels="float")
    np.testing.assert_allclose(data.load_image(0), np.full((3, 5, 5), 0.3004), rtol=1e-6)


def test_pixel_limit_applies_to_resized_shape():
    with pytest.raises(InputError, match="limit"):
        open_dataset([Image.new("L", (60_000, 1))], size=224)


@pytest.mark.parametrize("shape", [(61, 90), (97, 50), (20, 27), (64, 64)])
@pytest.mark.parametrize(
    "size",
    [
        InputSize(3, 28, 28, 0.875, True, "bilinear"),
        InputSize(3, 32, 32, 0.95, True, "bicubic"),
        InputSize(3, 32, 32, 0.9, False, "bicubic"),
        InputSize(3, 24, 40, 0.875, True, "lanczos"),
        InputSize(3, 32, 32, 1.0, True, "bicubic", border=[124, 116, 104]),
        InputSize(3, 25, 40, 0.9, True, "bilinear", border=[124, 116, 104]),
    ],
)
def test_resizing_matches_timm(shape, size):
    image = Image.fromarray(create_noise(*shape, 3))
    timm_transform = timm.data.create_transform(
        (3, size.height, size.width),
        interpolation=size.interpolation,
        crop_pct=size.crop_fraction,
        crop_mode="border" if size.border else "center" if size.keep_aspect else "squash",
        normalize=False,
    )
    np.testing.assert_array_equal(
        open_dataset([image], model=size).load_image(0), timm_transform(image)
    )


@pytest.mark.parametrize("kind", ["array", "pillow", "directory"])
def test_grayscale_data_keeps_one_channel_for_rgb_model(kind, tmp_path):
    levels = create_noise(4, 6, 8)
    pillow_images = [Image.fromarray(image) for image in levels]
    for index, image in enumerate(pillow_images):
        save_image(tmp_path / f"{index}.png", image)
    images = {"array": levels, "pillow": pillow_images, "directory": tmp_path}[kind]

    data = open_dataset(images, model=InputSize(3))
    np.testing.assert_array_equal(load_all_images(data), levels[:, None], strict=True)
    data = open_dataset(images, model=InputSize(3), channels=3)
    np.testing.assert_array_equal(load_all_images(data), np.stack([levels] * 3, 1), strict=True)
    assert open_dataset(images).load_image(0).shape == (1, 6, 8)
    assert open_dataset(images, model=InputSize(1)).load_image(0).shape == (1, 6, 8)


@pytest.mark.parametrize("mode", ["RGB", "P"])
def test_one_unsampled_color_file_makes_dataset_rgb(mode, tmp_path):
    for index in range(130):
        save_image(tmp_path / f"{index:03}.png", Image.new("L", (2, 2)))
    save_image(tmp_path / "001.png", Image.new("RGB", (2, 2), "red").convert(mode))
    data = open_dataset(tmp_path, model=InputSize(3, 2, 2))
    assert data.load_image(1)[:, 0, 0].tolist() == [255, 0, 0]


def test_colored_padding_keeps_three_channels():
    data = open_dataset(create_noise(1, 2, 8), model=InputSize(3, 8, 8, border=[124, 116, 104]))
    assert data.load_image(0)[:, 0, 0].tolist() == [124, 116, 104]
