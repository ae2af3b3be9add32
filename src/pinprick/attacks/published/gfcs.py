"""GFCS: Gradient First, Coimage Second."""

import math
from functools import partial
from typing import Annotated, cast

import numpy as np
from pydantic import Field

from pinprick.attacks.losses import compute_loss, find_runner_up
from pinprick.attacks.protocol import Answer, Scores, Search, Task, attack
from pinprick.attacks.surrogates import Logits, Surrogate
from pinprick.labels import Label
from pinprick.pixels import UINT8_STEP, Image
from pinprick.threat import NORMS

_RELATIVE_STEP_SIZE = 2 / 12.269
"""The paper's step size divided by its L2 radius."""
_MAX_ZERO_GRADIENTS = 10
_SIGN_TEST_SAMPLE_COUNT, _MIN_AGREEMENT_BIAS = 40, 0.1


@attack(
    "gfcs", norms=("l2",), needs_scores=True, needs_surrogate=True, fixed_radius=True, version=3
)
def gfcs(
    task: Task,
    rng: np.random.Generator,
    *,
    step: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None,
) -> Search:
    """Steps along surrogate loss gradients, falling back to random coimage directions.

    Lord, Mueller and Bertinetto, "Attacking deep networks with surrogate-based adversarial
    black-box methods is easy", ICLR 2022.

    Option: `step` is the L2 step size. It defaults to 0.163 times the radius, as in the paper; with
    8-bit pixels, to an RMS of at least one level, capped at the radius.

    Score-based: minimizes the margin loss, or cross-entropy in a targeted run. Each step uses one
    or two queries.

    Departures from the paper:
    - The iterate is not quantized, so steps smaller than one level accumulate.
    - A zero gradient is skipped. The attack raises an error if all gradients are zero, or if they
      predict the model's score changes no better than chance.
    """
    image, threat = task.image, task.threat
    step_size = step or _compute_default_step_size(task)
    iterate = image
    best_answer: Answer = yield iterate
    pending_indices = list(rng.permutation(len(task.surrogates)))
    correlation_test = _CorrelationTest()
    while True:
        weights, answers = None, []
        if pending_indices:
            surrogate = task.surrogates[pending_indices.pop()]
            gradient = surrogate.gradient(
                iterate, partial(_compute_logit_gradient, task, surrogate, best_answer)
            )
        else:
            gradient, weights = _sample_coimage_direction(task, iterate, rng)
        gradient_norm = threat.size(gradient)
        if not 0 < gradient_norm < math.inf:
            continue
        for sign in (1, -1):
            perturbation = iterate - image + gradient / gradient_norm * (sign * step_size)
            answer = yield threat.project(image, perturbation)
            if compute_loss(answer, task) < compute_loss(best_answer, task):
                iterate = (image + NORMS["l2"].project(perturbation, threat.radius)).clip(0, 1)
                best_answer, pending_indices = answer, list(rng.permutation(len(task.surrogates)))
                break
            answers.append(answer)
        if weights is not None and len(answers) == 2:
            correlation_test.add_sample(weights, *answers)


def _compute_default_step_size(task: Task) -> float:
    radius = task.threat.radius
    min_step_size = UINT8_STEP * math.sqrt(task.image.size) if task.threat.pixels == "uint8" else 0
    return max(_RELATIVE_STEP_SIZE * radius, min(min_step_size, radius))


def _compute_logit_gradient(
    task: Task, surrogate: Surrogate, best_answer: Answer, logits: Logits
) -> Logits:
    """Return the gradient of the negated loss with respect to the surrogate's `logits`."""

    def create_one_hot(label: Label | None) -> Logits:
        column = None if label is None else surrogate.get_column(label)
        return (np.arange(len(logits)) == column).astype(np.float32)

    if task.target is not None:
        exponentials = np.exp(logits - logits.max())
        return create_one_hot(task.target) - exponentials / exponentials.sum()
    # The runner-up class comes from the attacked model's scores, not from the surrogate's.
    runner_up = find_runner_up(cast(Scores, best_answer.scores), task.label)
    return create_one_hot(runner_up) - create_one_hot(task.label)


def _sample_coimage_direction(
    task: Task, iterate: Image, rng: np.random.Generator
) -> tuple[Image, Logits]:
    """Return the input gradient of a random combination of surrogate logits, and its weights."""
    weights = np.zeros(0, np.float32)

    def sample_weights(logits: Logits) -> Logits:
        nonlocal weights
        weights = rng.uniform(-1, 1, logits.shape).astype(np.float32)
        return weights

    for _ in range(_MAX_ZERO_GRADIENTS * len(task.surrogates)):
        surrogate = task.surrogates[int(rng.integers(len(task.surrogates)))]
        gradient = surrogate.gradient(iterate, sample_weights)
        if 0 < task.threat.size(gradient) < math.inf:
            return gradient, weights
    raise ValueError(
        "surrogates: all gradients are zero or not finite, as after a rounding layer. "
        "Use a differentiable surrogate, or attack='auto'."
    )


class _CorrelationTest:
    """A sign test of whether the model's logits follow the surrogates' along coimage directions.

    An unrelated surrogate confines the search to a useless subspace, so its failure to find an
    adversarial example would be no evidence of robustness.
    """

    def __init__(self) -> None:
        self._agreements: list[bool] = []

    def add_sample(self, weights: Logits, forward: Answer, backward: Answer) -> None:
        """`forward` and `backward` answer opposite steps along the gradient for `weights`."""
        if not isinstance(forward.scores, np.ndarray) or forward.scores.shape != weights.shape:
            return
        # Centering removes the normalization term of log-probabilities.
        if change := (weights - weights.mean()) @ (forward.scores - cast(Logits, backward.scores)):
            self._agreements.append(bool(change > 0))
        if (
            len(self._agreements) == _SIGN_TEST_SAMPLE_COUNT
            and abs(np.mean(self._agreements) - 0.5) < _MIN_AGREEMENT_BIAS
        ):
            raise ValueError(
                "surrogates: the gradients are unrelated to the model. They predicted the sign of "
                f"{sum(self._agreements)} of {len(self._agreements)} score changes. "
                "Use a surrogate trained on the same classes, or attack='auto'."
            )
