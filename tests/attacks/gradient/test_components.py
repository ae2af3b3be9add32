"""Losses, schedules and projections against their definitions."""

import numpy as np
import pytest
from scipy.optimize import minimize

from pinprick.attacks.protocol import Task
from pinprick.errors import InputError
from pinprick.labels import ModelOutput
from pinprick.threat import Criterion, Threat
from tests.attacks.gradient.models import (
    FunctionModel,
    LinearClassifier,
    make_images,
    run_attack,
    torch,
)

# isort: split
from pinprick.attacks.gradient.auto_pgd import compute_loss, list_checkpoints
from pinprick.attacks.gradient.geometry import BALLS
from pinprick.attacks.gradient.objective import Objective, compute_margins


@pytest.mark.parametrize("is_targeted", [False, True])
@pytest.mark.parametrize("class_count", [2, 7])
def test_tensor_margin_equals_the_criterion_margin(class_count, is_targeted):
    rng = np.random.default_rng(0)
    logits, goals = rng.normal(size=(50, class_count)), rng.integers(class_count, size=50)
    expected = [
        Criterion(*((goal + 1) % class_count, goal) if is_targeted else (goal,)).compute_margin(
            ModelOutput(row.argmax(), row)
        )
        for row, goal in zip(logits, goals, strict=True)
    ]
    assert (
        compute_margins(torch.tensor(logits), torch.tensor(goals), is_targeted).tolist() == expected
    )


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("cross-entropy", 5 - np.log(np.exp([5, 4, 2, 1, -3]).sum())),
        ("dlr", (5 - 4) / (5 - 2)),
        ("targeted-dlr", (5 - 2) / (5 - (2 + 1) / 2)),
    ],
)
def test_apgd_loss_is_the_negated_published_loss(name, expected):
    task = Task(make_images(1)[0], 1, None, Threat(eps=0.1, access="gradients"), 1)
    objective = Objective(FunctionModel(LinearClassifier(5)), [task], [], 1)
    arguments = map(objective.to_tensor, map(np.array, ([[2.0, 5, -3, 4, 1]], [0], [0])))
    assert compute_loss(objective, name, *arguments).item() == pytest.approx(expected, rel=1e-5)


def test_checkpoints_are_the_published_ones():
    assert list(list_checkpoints(100)) == [22, 41, 57, 70, 80, 87, 93, 99]


def test_dlr_is_rejected_for_two_classes():
    with pytest.raises(InputError, match=r"loss='dlr' requires at least 3 classes, but .* has 2"):
        run_attack("apgd", LinearClassifier(2), make_images(1), "linf", 0.1, loss="dlr")


@pytest.mark.parametrize(("norm", "order", "radius"), [("l2", 2, 0.8), ("l1", 1, 1.5)])
def test_projection_matches_a_constrained_solver(norm, order, radius):
    rng = np.random.default_rng(0)
    origin, point = rng.random(12), rng.normal(size=12)
    headroom = np.where(point > 0, 1 - origin, origin)
    expected = minimize(
        lambda amounts: np.square(amounts - np.abs(point)).sum(),
        np.zeros(12),
        bounds=[(0, limit) for limit in headroom],
        constraints={"type": "ineq", "fun": lambda amounts: radius**order - (amounts**order).sum()},
        tol=1e-12,
    ).x
    ball = BALLS[norm](torch.tensor(origin[None]), torch.tensor([[radius]]), False)
    projected = ball.project_deltas(torch.tensor(point[None]))[0].numpy()
    np.testing.assert_allclose(projected, expected * np.sign(point), atol=1e-3)


@pytest.mark.parametrize(("norm", "order"), [("l2", 2), ("l1", 1)])
@pytest.mark.parametrize("changed_count", [1, 10, 700])
def test_rounding_keeps_a_perturbation_below_one_level_per_pixel(norm, order, changed_count):
    """With nearly equal weights, the optimum moves the pixels of largest weight by one level."""
    weights = 1 + 0.5 * torch.tensor(
        np.random.default_rng(0).random((1, 3000)), dtype=torch.float32
    )
    threat = Threat(norm, changed_count ** (1 / order) / 255)
    radii = torch.tensor([[BALLS[norm].compute_safe_radius(threat)]])
    ball = BALLS[norm](torch.full_like(weights, 128 / 255), radii, True)
    levels = 255 * ball.round_deltas(ball.minimize_linear(-weights))
    assert torch.allclose(levels, levels.round(), atol=1e-3)
    assert levels.round().pow(order).sum() == changed_count
    assert (levels * weights).sum() >= 0.995 * weights.topk(changed_count).values.sum()
