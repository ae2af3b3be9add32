"""The model sees the data's own pixel values, and examples are valid in the data's own format."""

import numpy as np
import pytest

import pinprick
from pinprick.verify import verify
from tests.synthetic_models import CountingModel, make_gray_images, make_linear_model


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.006), ("l2", 0.02)])
def test_twelve_bit_images_are_attacked_on_their_own_grid(norm, eps, tmp_path):
    images = np.random.default_rng(0).integers(2000, 2095, (16, 1, 8, 8)).astype(np.uint16)
    model = CountingModel(make_linear_model((1, 8, 8), 2), record_images=True)
    result = pinprick.evaluate(
        model, images, norm=norm, eps=eps, bit_depth=12, budget=200, out=tmp_path
    )
    levels = np.array(model.received_images, np.float64) * 4095
    assert np.abs(levels - levels.round()).max() < 1e-3
    assert sorted(levels[:16].round().ravel()) == sorted(images.ravel())
    assert result.success.any()
    assert result.distance[result.success].max() <= eps
    assert verify(tmp_path, model).passed


def test_grayscale_images_stay_gray_for_an_rgb_model(tmp_path):
    model = CountingModel(make_linear_model((3, 8, 8)), record_images=True)
    options = {"mean": [0, 0, 0], "std": [1, 1, 1]}
    result = pinprick.evaluate(model, make_gray_images(8), budget=50, out=tmp_path, **options)
    received = np.array(model.received_images)
    assert received.shape[1] == 3
    assert (received == received[:, :1]).all()
    assert result.success.any()
    assert result.adversarial.shape == (8, 1, 8, 8)
    assert verify(tmp_path, model).passed
