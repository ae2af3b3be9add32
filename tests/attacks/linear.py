"""Runs a search without the engine on a linear model, whose optimal perturbation is known."""

import numpy as np

from pinprick.attacks.protocol import Answer, Task
from pinprick.pixels import to_float
from pinprick.threat import Threat


def create_gray_task(shape, norm, eps, *, target=None, pixels="float", access="scores", **fields):
    """Return a `Task` for a constant image of value 128/255 with label 0."""
    threat = Threat(norm, eps, target is not None, access, pixels)
    image = np.full(shape, 128 / 255, np.float32)
    image.flags.writeable = False
    return Task(image, 0, target, threat, fields.pop("budget", 1000), **fields)


def collect_perturbations(attack, task, query_count, weights=None, **options):
    """Return the first `query_count` perturbations that `attack` queries.

    The logits are 1000 for class 0 and `weights . perturbation` for class 1, so no query succeeds.
    """
    weights = np.zeros(task.image.shape) if weights is None else weights
    # The seed differs from those of `weights`; otherwise the first sample would be the optimum.
    search = attack.search(task, np.random.default_rng(100), **options)
    perturbations, answer = [], None
    for _ in range(query_count):
        perturbations.append(to_float(task.threat.as_sent(search.send(answer))) - task.image)
        scores = np.array([1000, np.vdot(weights, perturbations[-1])])
        answer = Answer(False, 0)
        if task.threat.access == "scores":
            answer = Answer(False, 0, scores, scores[0] - scores[1])
    return np.array(perturbations)


def compute_alignment(perturbations, weights, threat):
    """Return the largest `weights . perturbation` divided by its upper bound.

    By Hölder's inequality, the bound is `threat.radius` times the dual norm of `weights`.
    """
    dual_order = {"linf": 1, "l2": 2, "l1": np.inf}[threat.norm]
    logits = perturbations.reshape(len(perturbations), -1) @ weights.ravel()
    return logits.max() / (threat.radius * np.linalg.norm(weights.ravel(), dual_order))
