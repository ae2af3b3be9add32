"""Sparse-RS: random search over a few pixels, or over one square patch."""

import math
from bisect import bisect_left
from collections.abc import Generator
from itertools import count
from typing import Annotated

import numpy as np
from pydantic import Field, PositiveInt

from pinprick.attacks.losses import LossName, compute_loss
from pinprick.attacks.protocol import Search, Task, attack
from pinprick.attacks.sparse.region import Region
from pinprick.errors import InputError
from pinprick.pixels import Image
from pinprick.threat.norms import sum_windows

type Proposals = Generator[Image, bool, None]
"""Yields a candidate, and receives whether it was accepted."""

_L0_MILESTONES = (0, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)
_PATCH_MILESTONES = (10, *_L0_MILESTONES[1:])
_L0_DIVISORS = (1, 2, 4, 5, 6, 8, 10, 12, 15, 20)
_INITIAL_SQUARE_COUNT = 1000
_MAX_SHIFT_FRACTION = 0.75


@attack(
    "sparse-rs", norms=("l0", "patch"), needs_scores=True, fixed_radius=True, paced_by_budget=True
)
def sparse_rs(
    task: Task,
    rng: np.random.Generator,
    *,
    loss: LossName | None = None,
    fraction: Annotated[float, Field(gt=0, le=2)] | None = None,
    horizon: PositiveInt | None = None,
    period: Annotated[int, Field(ge=2)] | None = None,
) -> Search:
    """Random search that resamples some pixels, or a patch's position or content, per query.

    Croce, Andriushchenko, Singh, Flammarion and Hein, "Sparse-RS: a versatile framework for
    query-efficient sparse black-box adversarial attacks", AAAI 2022.

    Options:
    - `loss`: "margin" (the untargeted default) or "cross-entropy" (the targeted default).
    - `fraction`: alpha, the initial fraction of the pixels that a step resamples. The default is
      0.3 under L0, where the first step already halves it, 0.4 for a patch, and 0.1 if targeted.
    - `horizon`: N, the number of iterations to which the schedules are scaled; by default the
      budget. The paper uses 10,000.
    - `period`: a patch moves in every `period`-th iteration: 4 by default, or 10 if targeted.

    Score-based: each iteration uses one query.

    Departures from the paper:
    - With a mask, pixels are drawn from it, and a patch moves to the nearest position that covers
      the most of it.
    - A patch may cover the last row and column.
    """
    is_targeted, horizon = task.target is not None, horizon or task.budget
    if task.threat.norm == "patch":
        fraction = fraction or (0.1 if is_targeted else 0.4)
        period = period or (10 if is_targeted else 4)
        proposals = _propose_patches(task, rng, fraction, horizon, period)
    elif period is not None:
        raise InputError(
            f"attack='sparse-rs': period={period} requires norm='patch'. Remove the option."
        )
    else:
        proposals = _propose_pixels(task, rng, fraction or (0.1 if is_targeted else 0.3), horizon)
    candidate, best_loss = next(proposals), math.inf
    while True:
        candidate_loss = compute_loss((yield candidate), task, loss)
        candidate = proposals.send(candidate_loss < best_loss)
        best_loss = min(best_loss, candidate_loss)


def compute_swap_count(iteration: int, horizon: int, initial_count: float) -> int:
    divisor = _L0_DIVISORS[bisect_left(_L0_MILESTONES, 10_000 * iteration // horizon)]
    return max(1, int(initial_count / divisor))


def _sample_other_color(rng: np.random.Generator, color: Image) -> Image:
    while ((new_color := rng.integers(2, size=len(color))) == color).all():
        pass
    return new_color.astype(np.float32)


def _propose_pixels(
    task: Task, rng: np.random.Generator, fraction: float, horizon: int
) -> Proposals:
    clean = task.image.reshape(len(task.image), -1)
    # The first `pixel_count` entries of `order` are the perturbed pixels.
    order = rng.permutation(np.flatnonzero(Region(task).mask))
    pixel_count = min(int(task.threat.radius), len(order))
    spare_count = len(order) - pixel_count
    best = clean.copy()
    best[:, order[:pixel_count]] = rng.integers(2, size=(len(clean), pixel_count))
    yield best.reshape(task.image.shape)
    for iteration in count(1):
        swap_count = min(
            compute_swap_count(iteration, horizon, fraction * pixel_count), pixel_count
        )
        old = rng.choice(pixel_count, min(swap_count, spare_count or swap_count), replace=False)
        new = pixel_count + rng.choice(spare_count, len(old), replace=False) if spare_count else old
        candidate = best.copy()
        candidate[:, order[old]] = clean[:, order[old]]
        if len(new) == 1:
            candidate[:, order[new[0]]] = _sample_other_color(rng, best[:, order[new[0]]])
        else:
            candidate[:, order[new]] = rng.integers(2, size=(len(clean), len(new)))
        if (yield candidate.reshape(task.image.shape)):
            best = candidate
            order[old], order[new] = order[new], order[old]


def _propose_patches(
    task: Task, rng: np.random.Generator, fraction: float, horizon: int, period: int
) -> Proposals:
    region, (channel_count, height, _) = Region(task), task.image.shape
    side = int(task.threat.radius)
    coverage = sum_windows(region.mask, side)
    positions = np.argwhere(coverage == coverage.max())
    best_content = np.zeros((channel_count, side, side), np.float32)
    sizes = rng.integers(1, max(2, math.ceil(math.sqrt(side))), _INITIAL_SQUARE_COUNT)
    corners = rng.integers(side - sizes[:, None] + 1, size=(len(sizes), 2)).tolist()
    colors = rng.integers(2, size=(_INITIAL_SQUARE_COUNT, channel_count, 1, 1))
    for size, (top, left), color in zip(sizes.tolist(), corners, colors, strict=True):
        best_content[:, top : top + size, left : left + size] = color
    best_position = positions[rng.integers(len(positions))]
    yield region.paste_patch(task.image, best_content, best_position)

    def compute_size(iteration: int) -> int:
        halving_count = bisect_left(_PATCH_MILESTONES, 10_000 * iteration // horizon)
        size = int(side * math.sqrt(fraction / 2**halving_count))
        return max(1, min(size, side))

    first_single_pixel = bisect_left(range(horizon), True, key=lambda i: compute_size(i) == 1)
    for iteration in count(1):
        content, position = best_content, best_position
        max_shift = int(_MAX_SHIFT_FRACTION * height * max(0, 1 - iteration / horizon))
        if iteration % period == 0 and max_shift:
            shift = rng.integers(-max_shift, max_shift + 1, 2)
            position = positions[np.abs(positions - position - shift).sum(1).argmin()]
        else:
            content, size = content.copy(), compute_size(iteration)
            top, left = rng.integers(side - size + 1, size=2)
            if size > 1:
                color = rng.integers(2, size=(channel_count, 1, 1))
                content[:, top : top + size, left : left + size] = color
            elif 2 * iteration < first_single_pixel + horizon:
                content[:, top, left] = _sample_other_color(rng, content[:, top, left])
            else:
                channel = rng.integers(channel_count)
                content[channel, top, left] = 1 - content[channel, top, left]
        if (yield region.paste_patch(task.image, content, position)):
            best_content, best_position = content, position
