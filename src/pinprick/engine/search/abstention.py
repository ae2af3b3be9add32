"""Searching for an abstention with an attack that was written to find a wrong class."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from pinprick.attacks.protocol import Answer, GradientOutcome, Search, Task
from pinprick.labels import ABSTAIN, ModelOutput
from pinprick.pixels import Pixels, to_float
from pinprick.threat import Criterion, Goal


def search_for_abstention(
    search: Search, restart_search: Callable[[], Search], task: Task, rng: np.random.Generator
) -> Search:
    """Run `search` towards any output but the label, and bisect if it reaches a wrong class.

    Abstentions are usually a thin band between two classes, which a search would step over. If
    the bisection finds none, `restart_search` gets the rest of the budget, with unchanged answers.
    """
    threat, criterion = task.threat, Criterion(task.label, goal=task.threat.goal)
    original = threat.as_sent(task.image)

    def relax_answer(answer: Answer) -> Answer:
        output = ModelOutput(answer.label, answer.scores)
        margin = None if answer.margin is None else criterion.compute_exit_margin(output)
        return answer._replace(fooled=answer.label != task.label, margin=margin)

    def apply_mask(pixels: Pixels) -> Pixels:
        return pixels if task.mask is None else np.where(task.mask, pixels, original)

    with closing(search):
        relaxed: Any = None
        while True:
            try:
                candidate = search.send(relaxed)
            except StopIteration:
                return
            if (relaxed := (yield candidate)) is None:
                continue
            is_stack = isinstance(relaxed, list)
            answers, images = (relaxed, candidate) if is_stack else ([relaxed], [candidate])
            relaxed = list(map(relax_answer, answers)) if is_stack else relax_answer(relaxed)
            wrong_images = (
                apply_mask(threat.as_sent(np.asarray(image)))
                for image, answer in zip(images, answers, strict=False)
                if answer.label not in (task.label, ABSTAIN)
            )
            inside = (
                x for x in wrong_images if threat.is_within_limit(threat.distance(x, original))
            )
            wrong = next(inside, None)
            if wrong is not None and not (yield from _bisect_pixels(task, wrong, rng)):
                break
    yield from restart_search()


def run_gradient_attack(
    attack: Callable[..., list[GradientOutcome]],
    tasks: Sequence[Task],
    rngs: Sequence[np.random.Generator],
) -> list[GradientOutcome]:
    """If the goal is to force an abstain class, each is also attacked as a target.

    Such a class need not lie between the label and a wrong class, where bisection would find it.
    """
    threat, outcomes = tasks[0].threat, attack(tasks, rngs)
    targeted = replace(threat, targeted=True, goal=Goal())
    for target in threat.goal.abstain_classes * threat.goal.forces_abstention:
        if isinstance(target, int) and target >= 0:
            additions = attack(
                [replace(task, target=target, threat=targeted) for task in tasks], rngs
            )
            outcomes = [
                GradientOutcome(
                    [*added.candidates, *outcome.candidates],
                    added.forward_count + outcome.forward_count,
                    added.backward_count + outcome.backward_count,
                    outcome.masking,
                )
                for added, outcome in zip(additions, outcomes, strict=True)
            ]
    return outcomes


def _bisect_pixels(
    task: Task, wrong: Pixels, rng: np.random.Generator
) -> Generator[Any, Any, bool]:
    """Return whether an abstention was found between the clean image and `wrong`.

    Bisecting the number of changed values is finer than scaling them on an 8-bit grid, and stays
    inside the ball of every norm.
    """
    original, perturbed = to_float(task.threat.as_sent(task.image)), to_float(wrong)
    order = rng.permutation(np.flatnonzero(perturbed != original))
    low, high = 0, len(order)
    while high - low > 1:
        middle, candidate = (low + high) // 2, original.copy()
        candidate.put(order[:middle], perturbed.take(order[:middle]))
        label = (yield candidate).label
        if label == ABSTAIN:
            return True
        low, high = (middle, high) if label == task.label else (low, middle)
    return False
