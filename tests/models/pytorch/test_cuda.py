"""The PyTorch adapter on a real GPU, against the same module on the CPU."""

import numpy as np
import pytest
import torch
from torch import nn

import pinprick
from pinprick.models import ModelOptions, open_model
from tests.models.pytorch.helpers import capture_state, compute_expected_scores

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no CUDA device.")


def create_images(image_count, side=8):
    return np.random.default_rng(0).integers(0, 256, (image_count, 3, side, side + 2), np.uint8)


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_cuda_transform_is_bit_identical_to_numpy(dtype):
    images = create_images(8) if dtype == "uint8" else create_images(8) / np.float32(255)
    transform = {"mean": (0.1, 0.2, 0.3), "std": 0.3, "channel_order": "bgr"}
    model = open_model(nn.Flatten(), ModelOptions(device="cuda", **transform))
    reference = open_model(lambda x: x.reshape(len(x), -1), ModelOptions(**transform))
    np.testing.assert_array_equal(model.predict_batch(images), reference.predict_batch(images))


def test_cuda_scores_have_float32_precision_and_module_is_restored():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(3, 64, 3), nn.Conv2d(64, 64, 3), nn.Flatten())
    images, original = create_images(64, 32), capture_state(module)
    model = open_model(module, ModelOptions(device="cuda"))
    replies = model.predict_batch(images)
    model.close()
    assert capture_state(module) == original
    # TF32 is off by about 3e-4.
    np.testing.assert_allclose(replies, compute_expected_scores(module, images), atol=2e-5)


def test_cuda_batches_in_flight_do_not_overwrite_each_other():
    class SlowPooling(nn.Module):
        def forward(self, images):
            torch.cuda._sleep(5_000_000)
            return images.amax((2, 3))

    model = open_model(SlowPooling(), ModelOptions(device="cuda", pixel_range=255))
    batch, pending = np.empty((32, 3, 224, 224), np.uint8), []
    for level in range(8):
        batch[:] = level
        pending.append(model.start_batch(batch))
    assert [np.unique(wait()).tolist() for wait in pending] == [[level] for level in range(8)]


@pytest.mark.parametrize("attack", ["square", "auto"])
def test_cuda_run_counts_every_image_and_finds_real_examples(module, attack):
    images, batch_sizes = create_images(200), []
    hook = module.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0])))
    result = pinprick.evaluate(module, images, attack=attack, budget=30, device="cuda", workers=1)
    hook.remove()
    assert result.complete and result.success.any()
    assert result.total_queries == sum(batch_sizes)
    assert len(set(batch_sizes)) <= 16
    clean, attacked = (
        compute_expected_scores(module, x).argmax(1) for x in (images, result.adversarial)
    )
    np.testing.assert_array_equal(clean != attacked, result.success)
