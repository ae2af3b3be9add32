"""BASES: black-box attacks by surrogate ensemble search."""

from collections.abc import Generator
from functools import partial
from typing import Annotated, Any

import numpy as np
from pydantic import Field, PositiveInt

from pinprick.attacks.losses import compute_loss
from pinprick.attacks.protocol import SUSPEND, Search, Task, attack
from pinprick.attacks.surrogates import Logits
from pinprick.pixels import Image, Pixels
from pinprick.threat import NORMS

type PositiveNumber = Annotated[float, Field(gt=0, allow_inf_nan=False)]

_MIN_MARGIN = -200


@attack("bases", norms=("linf", "l2"), needs_scores=True, needs_surrogate=True, fixed_radius=True)
def bases(
    task: Task,
    rng: np.random.Generator,
    *,
    iterations: PositiveInt = 10,
    step: PositiveNumber = 0.3,
    weight_step: PositiveNumber = 0.005,
) -> Search:
    """Coordinate search over the weights of a surrogate ensemble, which PGD attacks.

    Cai, Song, Krishnamurthy, Roy-Chowdhury and Asif, "Blackbox Attacks via Surrogate Ensemble
    Search", NeurIPS 2022.

    Options: each candidate continues from the last by `iterations` PGD steps of `step` times the
    radius, on the weighted sum of the surrogates' margin losses. Each weight in turn changes by
    plus or minus `weight_step`, whichever gives the model the lower margin.

    Departures from the paper:
    - It continues past 50 queries, until a cycle over all weights changes no pixel.
    - The attack raises an error if all gradients are zero.
    """
    goal = task.label if task.target is None else task.target
    members = [(s, column) for s in task.surrogates if (column := s.get_column(goal)) is not None]
    if not members:
        raise ValueError(f"surrogates: none has class {goal!r}. Give images of it as donors.")
    threat, image = task.threat, task.image
    sign = 1 if task.target is None else -1

    def run_pgd(delta: Image, weights: Logits) -> Generator[Pixels, Any, Image]:
        for _ in range(iterations):
            get_gradients = [
                surrogate.submit_gradient(image + delta, partial(_weigh_margin, column, sign))
                for surrogate, column in members
            ]
            yield SUSPEND
            gradients = [np.nan_to_num(get(), posinf=0, neginf=0) for get in get_gradients]
            gradient = np.tensordot(weights, gradients, 1)
            if task.mask is not None:
                gradient *= task.mask
            if not gradient.any():
                break
            direction = (
                np.sign(gradient) if threat.norm == "linf" else gradient / threat.size(gradient)
            )
            delta = NORMS[threat.norm].project(
                delta - direction * (step * threat.radius), threat.radius
            )
            delta = (image + delta).clip(0, 1) - image
        return delta

    weights = np.full(len(members), 1 / len(members), np.float32)
    delta = yield from run_pgd(np.zeros_like(image), weights)
    if not delta.any():
        raise ValueError(
            "surrogates: all gradients are zero or not finite, as after a rounding layer. "
            "Use a differentiable surrogate, or attack='auto'."
        )
    yield threat.project(image, delta)
    previous_pixels: Pixels = image
    while not np.array_equal(pixels := threat.as_sent(image + delta), previous_pixels):
        previous_pixels = pixels
        for unit_vector in np.eye(len(members), dtype=np.float32):
            trials = []
            for change in (weight_step, -weight_step):
                trial_weights = weights + change * unit_vector
                trial_delta = yield from run_pgd(delta, trial_weights)
                answer = yield threat.project(image, trial_delta)
                trials.append((compute_loss(answer, task, "margin"), trial_weights, trial_delta))
            _, weights, delta = min(trials, key=lambda trial: trial[0])


def _weigh_margin(column: int, sign: int, logits: Logits) -> Logits:
    """Return the gradient of `sign` times the lead of `column`, which is bounded below."""
    rival = int(np.where(np.arange(len(logits)) == column, -np.inf, logits).argmax())
    weights = np.zeros_like(logits)
    if sign * (logits[column] - logits[rival]) > _MIN_MARGIN:
        weights[column], weights[rival] = sign, -sign
    return weights
