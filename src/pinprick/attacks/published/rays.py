"""The RayS attack."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import cycle

import numpy as np

from pinprick.attacks.protocol import Search, Task, attack
from pinprick.attacks.published.oracle import DecisionOracle, PixelLevels
from pinprick.pixels import UINT8_STEP


@attack("rays", norms=("linf",))
def rays(task: Task, rng: np.random.Generator, *, resolution: PixelLevels = 0.25) -> Search:
    """Flips blocks of a sign vector, coarse to fine, to reduce the boundary distance.

    Chen and Gu, "RayS: A Ray Searching Method for Hard-label Adversarial Attack", KDD 2020.
    Symbols: `best_signs` is d and `best_radius` r.
    Decision-based: uses only whether each candidate is adversarial. A targeted run uses no donor,
    so it may never find an initial adversarial example.

    Departures from the paper:
    - After reaching block size 1, the block schedule restarts from the whole image.
    - 8-bit pixels: binary search stops at `resolution` levels, and a flip that leaves the radius
      unchanged is accepted.
    """
    oracle = DecisionOracle(task, rng)
    best_signs, best_radius = np.ones_like(task.image), math.inf
    dimension = task.image.size
    tolerance = resolution * UINT8_STEP if oracle.is_quantized else 1e-3 / math.sqrt(dimension)
    for block in _generate_blocks(dimension):
        trial_signs = best_signs.copy()
        trial_signs.reshape(-1)[block] *= -1
        max_radius = min(best_radius, 1.0)
        if (yield from oracle.is_adversarial(max_radius * trial_signs)):
            trial_radius = yield from oracle.bisect_boundary(
                partial(np.multiply, trial_signs), 0.0, max_radius, tolerance
            )
            if trial_radius < best_radius or oracle.is_quantized:
                best_signs, best_radius = trial_signs, trial_radius


def _generate_blocks(dimension: int) -> Iterator[slice]:
    """Cycle through partitions of `range(dimension)` into 1, 2, 4, ... contiguous blocks."""
    for stage in cycle(range((dimension - 1).bit_length() + 1)):
        block_size = math.ceil(dimension / 2**stage)
        yield from (slice(start, start + block_size) for start in range(0, dimension, block_size))
