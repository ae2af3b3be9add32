"""Gradient access through `evaluate`, against a linear model's closed-form minimum distances."""

import numpy as np
import pytest
import torch
from torch import nn

import pinprick
from pinprick import demo
from pinprick.errors import InputError
from pinprick.verify import verify
from tests.synthetic_models import make_gray_images

IMAGES = make_gray_images(12, spread=60)
DUAL_NORMS = {"linf": 1, "l2": 2, "l1": np.inf}


@pytest.fixture(params=["cpu", *["cuda"] * torch.cuda.is_available()])
def device(request):
    return request.param


def create_linear_module():
    weights = torch.tensor(np.random.default_rng(0).normal(size=(4, 64)), dtype=torch.float32)
    layer = nn.Linear(64, 4)
    layer.load_state_dict({"weight": weights, "bias": -0.5 * weights.sum(1)})
    return nn.Sequential(nn.Flatten(), layer)


def compute_minimum_distances(images, norm):
    """Hölder's inequality, for images whose nearest boundary point lies inside [0, 1]."""
    weights = create_linear_module()[1].weight.detach().double().numpy()
    distances = []
    for logits in (images.reshape(len(images), -1) / 255 - 0.5) @ weights.T:
        label = logits.argmax()
        norms = np.linalg.norm(np.delete(weights - weights[label], label, 0), DUAL_NORMS[norm], 1)
        distances.append((np.delete(logits[label] - logits, label) / norms).min())
    return np.array(distances)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, values):
        return self.function(values)


@pytest.mark.parametrize("norm", DUAL_NORMS)
def test_minimum_distance_is_within_one_percent_of_the_closed_form(norm, device):
    images = make_gray_images(12, spread=10)
    settings = {"norm": norm, "minimize": True, "pixels": "float", "access": "gradients"}
    result = pinprick.evaluate(create_linear_module().to(device), images, **settings)
    expected = compute_minimum_distances(images, norm)
    # The module computes in float32, which moves its boundary by up to about 1e-5.
    assert (result.distance >= expected - 1e-5).all()
    assert (result.distance <= 1.01 * expected).all()


@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "convert_scores",
    [lambda z: z, lambda z: (200 * z).softmax(1), lambda z: z.log_softmax(1), lambda z: 1e-3 * z],
)
def test_result_is_exact_for_any_form_of_scores_and_grad_mode(convert_scores, context, device):
    module = nn.Sequential(create_linear_module(), Apply(convert_scores)).to(device)
    module[0][1].bias.requires_grad_(False)
    with context():
        result = pinprick.evaluate(module, IMAGES, eps="2/255", access="gradients")
    expected = compute_minimum_distances(IMAGES, "linf") < 2 / 255
    assert 0 < expected.sum() < len(IMAGES)
    assert result.success.tolist() == expected.tolist()
    assert [(p.grad, p.requires_grad) for p in module.parameters()] == [(None, True), (None, False)]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_module_is_attacked(dtype, device):
    module = create_linear_module().to(device, dtype)
    assert pinprick.evaluate(module, IMAGES, eps="16/255", access="gradients").success.all()
    assert module[1].weight.dtype == dtype


@pytest.mark.parametrize("attack", ["cascade", "apgd"])
def test_image_is_attacked_if_only_the_float32_gradients_misclassify_it(attack, device):
    """In bfloat16, 1 + 0.5/255 rounds down to 1, so the tie goes to class 0."""
    layer = nn.Linear(2, 2)
    layer.load_state_dict({"weight": torch.tensor([[0.0, 0], [1, 0.5]]), "bias": torch.eye(2)[0]})
    module = nn.Sequential(nn.Flatten(), layer).to(device, torch.bfloat16)
    image = np.array([[[[255, 1]]]], np.uint8)
    result = pinprick.evaluate(module, image, [0], layout="nchw", access="gradients", attack=attack)
    assert result.status.tolist() == ["fooled"]


@pytest.mark.parametrize("mask", [lambda x: (x * 255).round() / 255, torch.Tensor.detach])
def test_masked_gradients_give_the_result_of_score_access(mask, device):
    module = nn.Sequential(Apply(mask), create_linear_module()).to(device)
    scores, gradients = (
        pinprick.evaluate(module, IMAGES, eps="4/255", budget=200, access=access)
        for access in ("scores", "gradients")
    )
    assert scores.success.any()
    assert (gradients.success >= scores.success).all()
    notes = [record.attempts[0].notes for record in gradients.run.records]
    assert {note.get("gradient_masking") for note in notes} >= {"zero gradients"}


def test_passes_and_queries_add_up_to_the_images_that_the_module_received(device):
    module, batch_sizes = create_linear_module().to(device), []
    module.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0])))
    result = pinprick.evaluate(module, IMAGES, eps="2/255", access="gradients")
    counts = result.query_counts
    assert result.total_queries + counts["forward_passes"] == sum(batch_sizes)
    assert 0 < counts["backward_passes"] <= counts["forward_passes"]


def test_onnx_run_is_independent_of_batch_size_and_resumes(tmp_path):
    settings = {"eps": "8/255", "access": "gradients"}
    expected = pinprick.evaluate(demo.MODEL, demo.IMAGES, **settings, limit=12)
    for limit in (5, 12):
        result = pinprick.evaluate(
            demo.MODEL, demo.IMAGES, **settings, limit=limit, batch_size=3, out=tmp_path
        )
    assert {"fooled", "not_found"} <= set(result.status)
    assert result.status.tolist() == expected.status.tolist()
    assert verify(tmp_path, demo.MODEL).passed


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        (np.sin, {}, "provides no gradients"),
        (demo.MODEL, {"attack": "square"}, "no effect"),
        (demo.MODEL, {"search_on": "int8"}, "no effect"),
        (demo.MODEL, {"workers": 2}, "one process"),
        (demo.MODEL, {"attack": "apgd", "access": "scores"}, "requires access='gradients'"),
    ],
)
def test_unusable_settings_are_refused(model, settings, message):
    with pytest.raises(InputError, match=message):
        pinprick.evaluate(model, demo.IMAGES, **{"access": "gradients"} | settings)


def test_convolutions_keep_full_float32_precision(device):
    """TF32 would round the weights to 10 bits, which turns 1 + 2**-12 into 1."""
    convolution = nn.Conv2d(64, 64, 1, bias=False)
    nn.init.constant_(convolution.weight, 1 + 2**-12)
    outputs = []

    def record_output(values):
        outputs.append(values.flatten()[0].item())
        return values.flatten(1)[:, :2] * values.new_tensor([1, -1])

    module = nn.Sequential(
        Apply(lambda x: x.repeat(1, 64, 4, 4)), convolution, Apply(record_output)
    )
    pinprick.evaluate(module.to(device), np.full((16, 1, 8, 8), 255, np.uint8), budget=1)
    assert outputs[0] == pytest.approx(64 * (1 + 2**-12), rel=1e-6)
