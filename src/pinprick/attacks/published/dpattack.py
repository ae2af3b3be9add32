"""DPAttack."""

from dataclasses import dataclass, field
from itertools import count, islice
from typing import Annotated

import numpy as np
from pydantic import Field

from pinprick.attacks.protocol import Search, Task, attack
from pinprick.attacks.published.adba import (
    RADIUS_TOLERANCE,
    BoundaryDensity,
    generate_block_pairs,
    search_block_flips,
)
from pinprick.attacks.published.noise import sample_gaussian
from pinprick.attacks.published.oracle import DecisionOracle, PixelLevels, Subsearch
from pinprick.attacks.subspaces import DctSubspace
from pinprick.pixels import Image

DENSITY = BoundaryDensity(scale=0.01401425, power=2.37247315, offset=-0.01584504, shift=0.02919938)

_BLOCK_SELECTION_ROUNDS = 10
_MAX_BRACKET_QUERIES = 8
_RGB_TO_YCBCR = np.array(
    [[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]], np.float32
)


@attack("dpattack", norms=("linf",), targeted=False)
def dpattack(
    task: Task,
    rng: np.random.Generator,
    *,
    block: Annotated[int, Field(ge=1, le=32)] | None = None,
    chroma: Annotated[float, Field(ge=0, le=1e4)] | None = None,
    resolution: PixelLevels = 0.1,
) -> Search:
    """ADBA initialized from the image's block DCT statistics, flipping runs of equal signs.

    Liu, Zhang, Li, Echizen and Zhou, "Low-Cost Hard-Label Adversarial Attack with Theoretical
    Foundations", USENIX Security 2026.
    Symbols: `signs` is d and `radius` r. `block` is the DCT block size, selected with queries by
    default. `chroma` is the noise weight of the chroma channels; by default 100 if the shorter
    side is at most 64 pixels (the CIFAR-10 setting), otherwise 0 (the ImageNet setting).
    Decision-based: uses only whether each candidate is adversarial.

    Departures from the paper:
    - The image is edge-padded to a multiple of the block size.
    - Pixels that the color direction saturates at 0 or 1 are not frozen.
    - After reaching block size 1, the block schedule restarts from the whole image.
    - 8-bit pixels: each trial radius is at least `resolution` levels below the last adversarial
      radius.
    """
    oracle, image = DecisionOracle(task, rng), task.image
    side = min(image.shape[1:])
    chroma = (100.0 if side <= 64 else 0.0) if chroma is None else chroma
    if block is None:
        block_sizes = (2, 4, 8, 16) if side > 64 else (2, 4, 7) if side == 28 else (2, 4, 8)
        noise_signs = {size: sample_noise_signs(image, size, chroma, rng) for size in block_sizes}
        block, radius = yield from _select_block_size(oracle, noise_signs, rng)
        initial = yield from _select_initial_direction(
            oracle, sample_color_signs(image, block, rng), noise_signs[block], radius
        )
    else:
        noise = yield from _bracket_radius(oracle, sample_noise_signs(image, block, chroma, rng))
        color = yield from _bracket_radius(oracle, sample_color_signs(image, block, rng))
        initial = min(color, noise, key=lambda bracket: bracket.high)

    # The stable sort lists the negative runs in index order, then the positive runs.
    indices = np.argsort(initial.signs, axis=None, kind="stable")
    is_run_end = (np.diff(indices) != 1) | (np.diff(initial.signs.reshape(-1)[indices]) != 0)
    edges = [0, *(np.flatnonzero(is_run_end) + 1).tolist(), indices.size]
    pairs = (
        (indices[left], indices[right])
        for left, right in islice(generate_block_pairs(edges), 1, None)
    )
    yield from search_block_flips(
        oracle, initial.signs, initial.high, pairs, DENSITY, resolution, compare_consecutive=True
    )


@dataclass
class _RadiusBracket:
    """Lower and upper bounds on the boundary distance along `signs`."""

    signs: Image
    high: float
    low: float = 0.0
    history: list[bool] = field(default_factory=list)
    """Whether each query was adversarial."""

    def update_bounds(self, oracle: DecisionOracle, fraction: float) -> Subsearch[bool]:
        """Query at `fraction` of the width below `high`; return whether that is adversarial."""
        radius = self.high - fraction * (self.high - self.low)
        success = yield from oracle.is_adversarial(radius * self.signs)
        self.low, self.high = (self.low, radius) if success else (radius, self.high)
        self.history.append(success)
        return success

    def should_continue(self, best_radius: float) -> bool:
        is_improving = self.high <= best_radius and any(self.history[-2:])
        return len(self.history) < _MAX_BRACKET_QUERIES and (
            self.history.count(False) < 2 or is_improving
        )


def _select_block_size(
    oracle: DecisionOracle, noise_signs: dict[int, Image], rng: np.random.Generator
) -> Subsearch[tuple[int, float]]:
    """Return a block size among the keys of `noise_signs`, and an upper bound on its radius.

    All sizes share one binary search. A size is eliminated if it fails where another succeeds.
    """
    block_sizes, low, high = list(noise_signs), 0.0, 1.0
    for _ in range(_BLOCK_SELECTION_ROUNDS):
        midpoint = (low + high) / 2
        successes = yield from oracle.query_batch(
            midpoint * np.array([noise_signs[size] for size in block_sizes])
        )
        if any(successes):
            block_sizes = [
                size for size, success in zip(block_sizes, successes, strict=True) if success
            ]
            high = midpoint
        else:
            low = midpoint
    return int(rng.choice(block_sizes)), high


def _select_initial_direction(
    oracle: DecisionOracle, color_signs: Image, noise_signs: Image, radius: float
) -> Subsearch[_RadiusBracket]:
    """Return the direction with the closer boundary. `radius` bounds that of `noise_signs`."""
    if not (yield from oracle.is_adversarial(radius * color_signs)):
        return _RadiusBracket(noise_signs, radius)
    brackets = [_RadiusBracket(color_signs, radius), _RadiusBracket(noise_signs, radius)]
    for iteration in count(1):
        should_stop = False
        for bracket in brackets:
            if bracket.should_continue(min(other.high for other in brackets)):
                yield from bracket.update_bounds(oracle, 1 / 5)
            else:
                should_stop = True
        if should_stop or (
            iteration >= 4
            and any(bracket.high - bracket.low <= RADIUS_TOLERANCE for bracket in brackets)
        ):
            break
    return min(brackets, key=lambda bracket: bracket.high)


def _bracket_radius(oracle: DecisionOracle, signs: Image) -> Subsearch[_RadiusBracket]:
    """Halve the radius along `signs`, starting from 1, until it is not adversarial."""
    bracket = _RadiusBracket(signs, 1.0)
    while bracket.high > RADIUS_TOLERANCE and (yield from bracket.update_bounds(oracle, 1 / 2)):
        pass
    return bracket


def sample_noise_signs(
    image: Image, block_size: int, chroma_weight: float, rng: np.random.Generator
) -> Image:
    """Sample n(b): the signs of DCT noise scaled by each coefficient's variance across blocks."""
    levels = 255 * image
    if len(image) == 3:
        transform, weights = _RGB_TO_YCBCR, np.array([1, chroma_weight, chroma_weight], np.float32)
    else:
        transform, weights = np.eye(len(image), dtype=np.float32), np.ones(len(image), np.float32)
    blocks = _split_blocks(np.tensordot(transform, levels, 1), block_size)
    impulses = np.eye(block_size**2, dtype=np.float32).reshape(-1, block_size, block_size)
    subspace = DctSubspace((1, block_size, block_size), block_size)
    basis = subspace.to_perturbation(impulses).reshape(block_size**2, -1)
    # The reference implementation uses the variance as the standard deviation.
    std = (blocks @ basis.T).var(axis=(1, 2), keepdims=True) * weights[:, None, None, None]
    channels = _merge_blocks((sample_gaussian(rng, blocks.shape) * std) @ basis, block_size, image)
    noise = np.tensordot(np.linalg.inv(transform), channels, 1)
    # The reference implementation applies the 8x8 DCT's normalization to every block size.
    gain = block_size / 8
    return _compute_signs((128 + gain**2 * (levels - 128) + gain**3 * noise).clip(0, 255) - levels)


def sample_color_signs(image: Image, block_size: int, rng: np.random.Generator) -> Image:
    """Sample c: the signs toward the midpoint of each block's mean and a random color."""
    means = _split_blocks(image, block_size).mean(axis=-1, keepdims=True)
    colors = means.min() + np.ptp(means) * rng.integers(0, 256, means.shape) / 255
    blocks = ((means + colors) / 2).repeat(block_size**2, -1)
    return _compute_signs(_merge_blocks(blocks, block_size, image) - image)


def _compute_signs(values: Image) -> Image:
    """Like `np.sign`, but zero maps to +1."""
    return np.where(values < 0, np.float32(-1), np.float32(1))


def _split_blocks(image: Image, size: int) -> Image:
    """Edge-pad `image` to a multiple of `size`; reshape to (channels, rows, columns, size**2)."""
    channels, height, width = image.shape
    padded = np.pad(image, [(0, 0), (0, -height % size), (0, -width % size)], mode="edge")
    grid = padded.reshape(channels, padded.shape[1] // size, size, -1, size).swapaxes(2, 3)
    return grid.reshape(*grid.shape[:3], -1)


def _merge_blocks(blocks: Image, size: int, image: Image) -> Image:
    """Invert `_split_blocks`, cropping the padding to the shape of `image`."""
    channels, rows, columns, _ = blocks.shape
    grid = blocks.reshape(channels, rows, columns, size, size).swapaxes(2, 3)
    return grid.reshape(channels, rows * size, -1)[:, : image.shape[1], : image.shape[2]]
