"""The gradient attacks' definitions and options."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from pinprick.attacks.protocol import GradientModel, GradientOutcome, Task, attack

type ApgdLoss = Literal["cross-entropy", "dlr", "targeted-dlr"]


@attack("cascade", needs_gradients=True)
def cascade(
    model: GradientModel,
    tasks: Sequence[Task],
    rngs: Sequence[np.random.Generator],
    *,
    rivals: PositiveInt = 9,
    effort: PositiveFloat = 1.0,
    passes: PositiveInt = 16,
) -> list[GradientOutcome]:
    """Projected gradient descent on the margin, with more steps where it is near zero.

    Each image gets one descent per rival class, in stages of increasing length. A descent enters
    the next stage only if its remaining margin is small relative to the decrease that its gradient
    still predicts and to its progress so far. The last stages restart from random points.
    With `minimize=True` it alternates descents with line searches towards the clean image.
    Under L0 and for a patch, it descends on a support that gradients select, and `sparse` attacks
    the images that survive.

    Options:
    - `rivals`: the number of incorrect classes that get their own descent, by clean logit.
    - `effort`: multiplies the margin below which a descent continues; under L0 and for a patch,
      the number of steps.
    - `passes`: the number of passes averaged per step if the model is randomized.

    White-box: forward and backward passes are counted separately from queries.
    """
    from pinprick.attacks.gradient.masking import collect_outcomes
    from pinprick.attacks.gradient.minimum_norm import minimize_distances
    from pinprick.attacks.gradient.objective import Objective
    from pinprick.attacks.gradient.sparse import run_sparse_descents
    from pinprick.attacks.gradient.stages import Cascade

    if tasks[0].threat.is_sparse:
        return run_sparse_descents(model, tasks, rngs, passes, rivals, effort)
    objective = Objective(model, tasks, rngs, passes)
    stages = Cascade(objective, rivals, effort)
    if objective.threat.minimize:
        return collect_outcomes(objective, minimize_distances(stages))
    return collect_outcomes(objective, stages.run_stages(objective.indices, objective.limits))


@attack("apgd", norms=("linf", "l2", "l1"), needs_gradients=True, fixed_radius=True)
def apgd(
    model: GradientModel,
    tasks: Sequence[Task],
    rngs: Sequence[np.random.Generator],
    *,
    loss: ApgdLoss | None = None,
    steps: PositiveInt = 100,
    restarts: PositiveInt = 1,
    rivals: PositiveInt = 9,
    passes: PositiveInt = 20,
) -> list[GradientOutcome]:
    """Auto-PGD: projected gradient ascent that halves its step size when the loss stalls.

    Croce and Hein, "Reliable evaluation of adversarial robustness with an ensemble of diverse
    parameter-free attacks", ICML 2020; under L1, their "Mind the box", ICML 2021.

    Options:
    - `loss`: "cross-entropy", "dlr" (3 or more classes) or "targeted-dlr" (4 or more). By default
      cross-entropy and then targeted DLR, like AutoAttack's first two members.
    - `steps`: N, the number of iterations per run.
    - `restarts`: the number of runs per loss and target class.
    - `rivals`: the number of target classes for "targeted-dlr" in an untargeted run.
    - `passes`: the number of passes averaged per step if the model is randomized.

    White-box: forward and backward passes are counted separately from queries.

    Departures from the paper:
    - An image leaves the batch at its first adversarial iterate.
    - With 8-bit pixels, losses and gradients are evaluated at the rounded iterate.
    - For a randomized model the loss is averaged too, not only the gradient.
    - Images that survive are checked for gradient masking.
    """
    from pinprick.attacks.gradient.auto_pgd import run_apgd
    from pinprick.attacks.gradient.masking import collect_outcomes
    from pinprick.attacks.gradient.objective import Objective

    objective = Objective(model, tasks, rngs, passes)
    return collect_outcomes(objective, run_apgd(objective, loss, steps, restarts, rivals))
