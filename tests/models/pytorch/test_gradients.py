import numpy as np
import pytest
import torch
from torch import nn

from pinprick import evaluate
from pinprick.attacks.surrogates import Surrogate
from pinprick.errors import InputError
from pinprick.models import ModelOptions
from pinprick.models.surrogate import open_surrogate
from tests.models.pytorch.helpers import capture_state, save_pt2


def test_linear_surrogate_has_the_exact_gradient(uint8_images):
    module = nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(240, 3))
    original = capture_state(module)
    surrogate = Surrogate(open_surrogate(module, ModelOptions(std=0.5)))
    weights = np.array([1, 0, -2], np.float32)
    with torch.inference_mode():
        gradient = surrogate.gradient(uint8_images[0] / np.float32(255), lambda logits: weights)
    expected = weights @ module[2].weight.detach().numpy() / 0.5
    np.testing.assert_allclose(gradient, expected.reshape(3, 8, 10), atol=1e-6)
    assert capture_state(module) == original
    assert surrogate.network.seconds > 0


def test_resized_surrogate_matches_finite_differences(module, tmp_path):
    surrogate = Surrogate(
        open_surrogate(save_pt2(module.eval(), tmp_path / "model.pt2", dynamic=False))
    )
    rng = np.random.default_rng(0)
    image, step = rng.random((2, 1, 20, 20), np.float32)
    values = []

    def select_first_class(logits):
        values.append(logits[0])
        return np.eye(5, dtype=np.float32)[0]

    gradient = surrogate.gradient(image, select_first_class)
    surrogate.gradient(image + step, select_first_class)
    # The network is linear, so any step is exact.
    assert np.vdot(gradient, step) == pytest.approx(values[1] - values[0], abs=1e-5)
    assert gradient.shape == image.shape and gradient.all()


def test_run_does_not_resume_with_a_retrained_surrogate(uint8_images, tmp_path):
    model, surrogate = (nn.Sequential(nn.Flatten(), nn.Linear(240, 3)) for _ in range(2))
    arguments = {"surrogates": surrogate, "budget": 2, "out": tmp_path}
    evaluate(model, uint8_images, **arguments)
    assert evaluate(model, uint8_images, **arguments).complete
    nn.init.ones_(surrogate[1].weight)
    with pytest.raises(InputError, match="differs in its surrogate"):
        evaluate(model, uint8_images, **arguments)


def test_function_is_rejected_as_a_surrogate():
    with pytest.raises(InputError, match="no gradients"):
        open_surrogate(len)
