"""The ADBA-md attack, and its pairwise block search, which DPAttack reuses."""

from bisect import bisect_left
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pinprick.attacks.protocol import Search, Task, attack
from pinprick.attacks.published.oracle import DecisionOracle, PixelLevels, Subsearch
from pinprick.pixels import UINT8_STEP, Image

type Indices = slice | NDArray[np.intp]

RADIUS_TOLERANCE = 0.0002
"""The interval width at which a search for the boundary radius stops."""

_MAX_COMPARISON_ROUNDS = 8


class BoundaryDensity(NamedTuple):
    """The prior density of a trial direction's boundary radius q, given the current radius r.

    With k = 1 - q/r, the density is scale / (k + shift)**power + offset.
    """

    scale: float
    power: float
    offset: float
    shift: float

    def compute_median(self, low: float, high: float, radius: float) -> float:
        """Return the median of q on the interval [`low`, `high`], with r = `radius`."""
        min_k, max_k = 1 - high / radius, 1 - low / radius
        median_mass = (self._integrate_density(min_k) + self._integrate_density(max_k)) / 2
        for _ in range(15):
            k = (min_k + max_k) / 2
            min_k, max_k = (k, max_k) if self._integrate_density(k) < median_mass else (min_k, k)
        return radius * (1 - (min_k + max_k) / 2)

    def _integrate_density(self, k: float) -> float:
        scale, power, offset, shift = self
        return scale * (k + shift) ** (1 - power) / (1 - power) + offset * k


DENSITY = BoundaryDensity(scale=0.0313329, power=3.0659694, offset=0.1675565, shift=0.1340385)


@attack("adba", norms=("linf",), targeted=False)
def adba(task: Task, rng: np.random.Generator, *, resolution: PixelLevels = 0.1) -> Search:
    """Flips sign blocks like RayS, but compares two flips at one radius without bisection.

    ADBA-md of Wang, Zuo, Huang and Chen, "ADBA: Approximation Decision Boundary Approach for
    Black-Box Adversarial Attacks", AAAI 2025.
    Symbols: `signs` is d, `trial_signs` d1 and d2, `radius` r, and `trial_radius` the approximate
    decision boundary, at the median of `DENSITY`.
    Decision-based: uses only whether each candidate is adversarial.

    Departures from the paper:
    - After reaching block size 1, the block schedule restarts from the whole image.
    - 8-bit pixels: each trial radius is at least `resolution` levels below the last adversarial
      radius.
    """
    signs = np.ones_like(task.image)
    block_pairs = generate_block_pairs([0, signs.size])
    return search_block_flips(
        DecisionOracle(task, rng), signs, 1.0, block_pairs, DENSITY, resolution
    )


def generate_block_pairs(edges: Sequence[int]) -> Iterator[tuple[slice, slice]]:
    """Split the range from `edges[0]` to `edges[-1]` in two, breadth-first, cycling indefinitely.

    Consecutive `edges` delimit segments. A range of several segments is split by segment count,
    and a range within one segment by length.
    """
    queue: deque[tuple[int, int]] = deque()
    while True:
        start, stop = queue.popleft() if queue else (edges[0], edges[-1])
        first, last = bisect_left(edges, start), bisect_left(edges, stop)
        split = edges[(first + last + 1) // 2] if last - first > 1 else (start + stop + 1) // 2
        yield slice(start, split), slice(split, stop)
        queue.extend((a, b) for a, b in ((start, split), (split, stop)) if b - a > 1)


def search_block_flips(
    oracle: DecisionOracle,
    signs: Image,
    radius: float,
    block_pairs: Iterable[tuple[Indices, Indices]],
    density: BoundaryDensity,
    resolution: float,
    *,
    compare_consecutive: bool = False,
) -> Search:
    """For each pair in `block_pairs`, flip each block of `signs` and accept the better flip.

    With `compare_consecutive` (DPAttack), a flip accepted without a comparison is stored and
    compared with the next such flip.
    """
    min_decrement = resolution * UINT8_STEP if oracle.is_quantized else 0.0
    stored_signs: Image | None = None
    for left_block, right_block in block_pairs:
        trial_signs = np.array([signs, signs])
        trial_signs[0].reshape(-1)[left_block] *= -1
        trial_signs[1].reshape(-1)[right_block] *= -1
        left_success, right_success = yield from oracle.query_batch(radius * trial_signs)
        if left_success and right_success:
            signs, radius = yield from _compare_directions(
                oracle, trial_signs, radius, density, min_decrement
            )
        elif left_success or right_success:
            signs = trial_signs[int(right_success)]
            if stored_signs is not None:
                trial_signs, stored_signs = np.array([signs, stored_signs]), None
                signs, radius = yield from _compare_directions(
                    oracle, trial_signs, radius, density, min_decrement
                )
            elif compare_consecutive:
                stored_signs = signs


def _compare_directions(
    oracle: DecisionOracle,
    trial_signs: Image,
    radius: float,
    density: BoundaryDensity,
    min_decrement: float,
) -> Subsearch[tuple[Image, float]]:
    """Return the one of two `trial_signs` with the closer boundary, and an adversarial radius.

    On a tie, the first is returned.
    """
    low, high = 0.0, radius
    for round_index in range(_MAX_COMPARISON_ROUNDS):
        if high - low <= max(min_decrement, RADIUS_TOLERANCE if round_index >= 5 else 0.0):
            break
        trial_radius = min(density.compute_median(low, high, radius), high - min_decrement)
        first_success, second_success = yield from oracle.query_batch(trial_radius * trial_signs)
        if first_success != second_success:
            return trial_signs[int(second_success)], trial_radius
        low, high = (low, trial_radius) if first_success else (trial_radius, high)
    return trial_signs[0], high
