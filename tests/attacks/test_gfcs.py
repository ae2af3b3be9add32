import numpy as np
import pytest

import pinprick
from pinprick.attacks.protocol import Answer
from pinprick.attacks.published.gfcs import gfcs
from tests.attacks.linear import collect_perturbations, compute_alignment, create_gray_task
from tests.synthetic_models import make_gray_images

SHAPE = (3, 6, 6)
WEIGHTS, SECOND_WEIGHTS, THIRD_WEIGHTS = np.random.default_rng(0).normal(size=(3, *SHAPE))


class LinearSurrogate:
    def __init__(self, *weights):
        self._weights = np.array(weights, np.float32)

    def get_column(self, label):
        return label

    def gradient(self, image, weigh):
        return np.tensordot(weigh(np.tensordot(self._weights, image - 0.5, 3)), self._weights, 1)


def make_surrogate_task(*surrogates, **fields):
    return create_gray_task(SHAPE, "l2", 1.0, surrogates=surrogates, **fields)


def normalize_l2(direction):
    return direction / np.linalg.norm(direction)


@pytest.mark.parametrize("pixels", ["uint8", "float"])
@pytest.mark.parametrize("target", [None, 1])
def test_exact_surrogate_reaches_optimum_in_eight_queries(target, pixels):
    task = make_surrogate_task(LinearSurrogate(0 * WEIGHTS, WEIGHTS), target=target, pixels=pixels)
    perturbations = collect_perturbations(gfcs, task, 8, WEIGHTS)
    assert not perturbations[0].any()
    assert 0.98 < compute_alignment(perturbations, WEIGHTS, task.threat) <= 1 + 1e-6


def test_failed_step_is_retried_with_opposite_sign():
    task = make_surrogate_task(LinearSurrogate(WEIGHTS, 0 * WEIGHTS))
    _, forward_step, backward_step = collect_perturbations(gfcs, task, 3, WEIGHTS, step=0.25)
    np.testing.assert_allclose(
        [-forward_step, backward_step], [0.25 * normalize_l2(WEIGHTS)] * 2, atol=1e-6
    )


def test_runner_up_class_comes_from_attacked_model():
    task = make_surrogate_task(LinearSurrogate(WEIGHTS, SECOND_WEIGHTS, THIRD_WEIGHTS))
    for runner_up, class_weights in [(1, SECOND_WEIGHTS), (2, THIRD_WEIGHTS)]:
        search = gfcs.search(task, np.random.default_rng(0), step=0.5)
        next(search)
        candidate = search.send(
            Answer(False, 0, np.array([2.0, runner_up == 1, runner_up == 2]), 1.0)
        )
        np.testing.assert_allclose(
            candidate - task.image, 0.5 * normalize_l2(class_weights - WEIGHTS), atol=1e-6
        )


def test_coimage_directions_are_used_when_loss_gradient_is_zero():
    task = make_surrogate_task(LinearSurrogate(SECOND_WEIGHTS, SECOND_WEIGHTS, WEIGHTS))
    assert (
        compute_alignment(collect_perturbations(gfcs, task, 80, WEIGHTS), WEIGHTS, task.threat)
        > 0.95
    )


@pytest.mark.parametrize("scale", [0, np.nan])
def test_zero_or_nan_surrogate_gradient_raises(scale):
    task = make_surrogate_task(LinearSurrogate(scale * WEIGHTS, scale * WEIGHTS))
    with pytest.raises(ValueError, match="all gradients are zero or not finite"):
        collect_perturbations(gfcs, task, 2, WEIGHTS)


def test_one_differentiable_surrogate_is_sufficient():
    task = make_surrogate_task(
        LinearSurrogate(0 * WEIGHTS, 0 * WEIGHTS), LinearSurrogate(0 * WEIGHTS, WEIGHTS)
    )
    assert (
        compute_alignment(collect_perturbations(gfcs, task, 40, WEIGHTS), WEIGHTS, task.threat)
        > 0.98
    )


def evaluate_with_linear_surrogate(create_surrogate_weights):
    """Attack a 30-class linear model at a radius at which no adversarial example exists."""
    torch = pytest.importorskip("torch")
    weights, noise = np.random.default_rng(0).normal(size=(2, 30, 768)).astype("f")
    surrogate = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(768, 30, bias=False))
    surrogate[1].weight.data = torch.tensor(create_surrogate_weights(weights, noise))

    def predict_logits(batch):
        return (batch.reshape(len(batch), -1) - 0.5) @ weights.T + 200 * np.eye(30)[0]

    images = make_gray_images(8, (3, 16, 16))
    result = pinprick.evaluate(
        predict_logits, images, attack="gfcs", norm="l2", eps=1, budget=400, surrogates=[surrogate]
    )
    return [record.attempts[0] for record in result.run.records]


def test_zero_gradients_end_in_error_status():
    attempts = evaluate_with_linear_surrogate(lambda weights, noise: 0 * weights)
    assert {attempt.status for attempt in attempts} == {"error"}
    assert "gradients are zero" in attempts[0].message


def test_unrelated_surrogate_ends_in_error_status():
    attempts = evaluate_with_linear_surrogate(lambda weights, noise: noise)
    messages = [attempt.message for attempt in attempts if attempt.status == "error"]
    assert len(messages) >= len(attempts) / 2
    assert all("unrelated to the model" in message for message in messages)


def test_inexact_surrogate_is_accepted():
    attempts = evaluate_with_linear_surrogate(lambda weights, noise: weights + 3 * noise)
    assert {attempt.status for attempt in attempts} == {"not_found"}
