import functools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import pinprick
from pinprick.errors import InputError, ModelError
from pinprick.models import ModelOptions, open_model
from pinprick.models.pytorch.module import BatchUploader
from pinprick.models.search_copy import open_search_copy
from tests.models.pytorch.helpers import capture_state, compute_expected_scores


@pytest.mark.parametrize("runtime", ["auto", "onnx"])
def test_module_runs_in_evaluation_mode_and_its_state_is_restored(module, uint8_images, runtime):
    module[1].eval()
    original = capture_state(module)
    options = ModelOptions(mean=0.5, std=0.25, threads=1, runtime=runtime)
    model = open_model(module, options)
    replies = model.predict_batch(uint8_images)
    if runtime == "onnx":
        int8_replies = open_search_copy("int8", model, options, uint8_images).predict_batch(
            uint8_images
        )
        np.testing.assert_allclose(int8_replies, replies, atol=0.1)
    model.close()
    assert capture_state(module) == original
    np.testing.assert_allclose(
        replies, compute_expected_scores(module, uint8_images, 0.5, 0.25), atol=1e-5
    )
    module.train()(torch.rand(2, 3, 8, 10)).sum().backward()
    assert module[0].weight.grad is not None


def test_module_receives_each_image_once_as_a_contiguous_tensor(module, uint8_images):
    received_inputs = []
    module.register_forward_pre_hook(lambda _, inputs: received_inputs.append(inputs[0]))
    open_model(module, ModelOptions(mean=(0.1, 0.2, 0.3))).predict_batch(uint8_images)
    (images,) = received_inputs
    assert images.dtype == torch.float32 and not images.is_inference()
    assert images.is_contiguous()


class ViewModule(nn.Conv2d):
    def forward(self, images):
        features = super().forward(images) + self.weight.view(2, -1).sum()
        features.view(len(images), -1).mul_(2)
        return features.view(len(images), -1)


class AsStridedModule(nn.Conv2d):
    def forward(self, images):
        return super().forward(images).as_strided((len(images), 96), (96, 1))


class ContiguousOnlyModule(nn.Conv2d):
    def forward(self, images):
        if not images.is_contiguous():
            raise RuntimeError("input must be contiguous")
        return super().forward(images).flatten(1)


@pytest.mark.parametrize("module_class", [ViewModule, AsStridedModule, ContiguousOnlyModule])
def test_module_may_assume_contiguous_tensors(uint8_images, module_class):
    module = module_class(3, 2, 3)
    expected, original = compute_expected_scores(module, uint8_images), capture_state(module)
    model = open_model(module)
    np.testing.assert_allclose(model.predict_batch(uint8_images), expected, atol=1e-5)
    model.close()
    assert capture_state(module) == original


@pytest.mark.parametrize(
    "wrap_output",
    [
        lambda y: (y, None),
        lambda y: [y, 2 * y.sum()],
        lambda y: SimpleNamespace(logits=y),
        torch.Tensor.bfloat16,
    ],
)
def test_wrapped_outputs(module, uint8_images, wrap_output):
    expected = compute_expected_scores(module, uint8_images)
    module.register_forward_hook(lambda _, inputs, output: wrap_output(output))
    np.testing.assert_allclose(open_model(module).predict_batch(uint8_images), expected, atol=0.01)


@pytest.mark.parametrize(
    "convert_module", [functools.partial(torch.compile, backend="eager"), nn.Module.double]
)
def test_compiled_and_double_modules(module, uint8_images, convert_module):
    expected = compute_expected_scores(module, uint8_images)
    np.testing.assert_allclose(
        open_model(convert_module(module.train())).predict_batch(uint8_images), expected, atol=1e-5
    )


def test_module_created_in_inference_mode(uint8_images):
    with torch.inference_mode():
        module = nn.Sequential(nn.Conv2d(3, 2, 3), nn.Flatten())
    model = open_model(module)
    replies = model.predict_batch(uint8_images)
    model.close()
    np.testing.assert_allclose(replies, compute_expected_scores(module, uint8_images), atol=1e-6)


def test_pytorch_and_numpy_transforms_are_bit_identical(uint8_images):
    for option_values in (
        {},
        {"mean": (120, 110, 100), "std": 60, "pixel_range": 255, "channels_last": True},
        {"mean": (0.1, 0.2, 0.3), "channel_order": "bgr"},
    ):
        options = ModelOptions(**option_values)
        expected = open_model(lambda x: x.reshape(len(x), -1), options).predict_batch(uint8_images)
        np.testing.assert_array_equal(
            open_model(nn.Flatten(), options).predict_batch(uint8_images), expected
        )


def test_uploader_keeps_uint8(uint8_images):
    uploaded = BatchUploader(torch.device("meta"))(uint8_images)
    assert (uploaded.dtype, uploaded.shape) == (torch.uint8, uint8_images.shape)
    assert uploaded.is_meta


def test_started_batch_keeps_its_replies_if_module_reuses_its_output(module, uint8_images):
    expected, buffer = compute_expected_scores(module, uint8_images[:4]), torch.empty(2, 5)
    module.register_forward_hook(lambda _, inputs, output: buffer.copy_(output))
    model = open_model(module)
    pending = [model.start_batch(uint8_images[:2]), model.start_batch(uint8_images[2:4])]
    np.testing.assert_allclose(np.vstack([wait() for wait in pending]), expected, atol=1e-5)


def get_precision_settings():
    backends = torch.backends
    operations = (backends.cudnn.conv, backends.cuda.matmul, backends.mkldnn.matmul)
    settings = [operation.fp32_precision for operation in operations]
    return [*settings, backends.cudnn.allow_tf32, torch.get_float32_matmul_precision()]


@pytest.mark.parametrize("matmul_precision", ["highest", "high", "medium"])
def test_module_runs_at_full_float32_precision(module, uint8_images, matmul_precision, request):
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision(matmul_precision)
    original, observed = get_precision_settings(), []
    module.register_forward_pre_hook(lambda *_: observed.extend(get_precision_settings()))
    open_model(module).predict_batch(uint8_images)
    assert observed == ["ieee", "ieee", "ieee", False, "highest"]
    assert get_precision_settings() == original


def test_missing_gpu_is_rejected(module):
    with pytest.raises(InputError, match="CUDA"):
        open_model(module, ModelOptions(device="cuda:99"))


@pytest.mark.parametrize("is_available", [False, True])
def test_unusable_mps_device_is_rejected(module, is_available, monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: is_available)
    with pytest.raises(InputError, match="float64" if is_available else "no Metal device"):
        open_model(module.double(), ModelOptions(device="mps"))


@pytest.mark.parametrize("device", ["gpu", "cuda:", "cuda:01", "cuda:0\n"])
def test_unknown_device_is_rejected_with_the_valid_ones(module, uint8_images, device):
    with pytest.raises(InputError, match=r"device=.*'cpu', 'cuda', 'cuda:N'.*'mps'"):
        pinprick.evaluate(module, uint8_images, device=device)


def test_module_exception_raises_model_error(module, uint8_images):
    with pytest.raises(ModelError, match="RuntimeError"):
        open_model(module).predict_batch(uint8_images[:, :, :5].copy())


def test_fingerprint_depends_on_weight_values_only(module):
    def get_fingerprint():
        model = open_model(module)
        model.close()
        return model.fingerprint

    original = get_fingerprint()
    module.to(memory_format=torch.channels_last).eval()
    assert get_fingerprint() == original
    module[1].running_mean[0] += 1e-3
    assert get_fingerprint() != original


def test_fixed_batch_size_pads_every_batch(uint8_images):
    module = torch.nn.Sequential(torch.nn.Flatten(0), torch.nn.Unflatten(0, (8, -1)))
    model = open_model(module, ModelOptions(fixed_batch_size=8))
    assert model.max_batch_size == 8
    for count in (1, 3):
        expected = uint8_images[:count].reshape(count, -1) / 255
        np.testing.assert_allclose(model.predict_batch(uint8_images[:count]), expected, atol=1e-6)
