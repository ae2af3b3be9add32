"""JPEG files, for a service that accepts no lossless format.

Every query is a *fixed point*: an image that `encode_jpeg` turns into a file that decodes to the
same pixels. The engine can therefore keep handling pixels alone, and the pixels that it measures,
the file that it sends and the file that it saves cannot disagree.
"""

import io

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from pinprick.errors import InputError
from pinprick.pixels import Pixels, Uint8Image, to_uint8

type _Blocks = NDArray[np.uint8]
"""One row of 64 levels for each 8x8 block of each channel."""

_SIDE = 8
_MOSAIC_WIDTH = 32
_TRIAL_COUNTS = (1,) * 8 + (2,) * 5 + (4,) * 5 + (8,) * 5 + (16,) * 17 + (32,) * 40
"""The concurrent searches per unsolved block in each round. Few blocks reach the later rounds."""
_RESTART_ROUND_COUNT = 18
"""Until then a stalled search restarts, which is slower but ends nearer to the candidate."""
_BOUNDED_ROUND_COUNT = 64
_INSETS = dict.fromkeys((32, 40, 48, 56), 1)
"""By round: the levels by which unsolved blocks move inward, away from a stalled search."""
_HASH_WEIGHTS = np.arange(1, 65, dtype=np.uint32) ** 3


def encode_jpeg(pixels: Pixels) -> bytes:
    """Baseline JPEG at quality 100. RGB is stored as it is, since YCbCr would add rounding."""
    levels = to_uint8(pixels)
    if len(levels) not in (1, 3):
        raise InputError(
            f"image_format='jpeg' takes 1 or 3 channels, not {len(levels)}. Set --channels 3."
        )
    rows = levels[0] if len(levels) == 1 else levels.transpose(1, 2, 0)
    file = io.BytesIO()
    PIL.Image.fromarray(rows).save(file, "jpeg", quality=100, subsampling=0, keep_rgb=True)
    return file.getvalue()


class FixedPointSearch:
    """Finds a fixed point near an image, one 8x8 block at a time, since JPEG codes them apart.

    Re-encoding a block a few times converges to one. A block's result depends on that block alone,
    so an attack that changes one region sees no new rounding noise in the others.
    """

    def __init__(self, shape: tuple[int, ...]) -> None:
        # The encoder completes a partial block by repeating the last row and column.
        padding = [(0, 0), (0, -shape[1] % _SIDE), (0, -shape[2] % _SIDE)]
        indices = np.pad(np.arange(np.prod(shape)).reshape(shape), padding, "edge")
        indices = indices.reshape(-1, _SIDE, indices.shape[2] // _SIDE, _SIDE)
        self._indices = indices.swapaxes(1, 2).reshape(-1, _SIDE**2)
        offsets = self._indices - self._indices[:, :1]
        self._sources = offsets // shape[2] * _SIDE + offsets % shape[2]
        """For each position in a block, the position that it repeats, or itself."""
        self._is_partial = (self._sources != np.arange(_SIDE**2)).any(axis=1)
        self._previous_inputs: NDArray[np.uint8] | None = None
        self._blocks = np.zeros(self._indices.shape, np.uint8)

    def find_fixed_point(
        self, image: Uint8Image, lower: Uint8Image, upper: Uint8Image
    ) -> Uint8Image:
        """The result is within the bounds, except for a rare block whose search fails."""
        inputs = np.stack([array.reshape(-1)[self._indices] for array in (image, lower, upper)])
        changed = np.arange(len(self._indices))
        if self._previous_inputs is not None:
            changed = changed[(inputs != self._previous_inputs).any(axis=(0, 2))]
        self._previous_inputs = inputs
        self._solve_blocks(changed, *inputs)
        result = np.empty(image.size, np.uint8)
        result[self._indices] = self._blocks
        return result.reshape(image.shape)

    def _solve_blocks(
        self, owners: NDArray[np.intp], targets: _Blocks, lower: _Blocks, upper: _Blocks
    ) -> None:
        """Solve the blocks at the indices `owners`, which then tracks the block of each trial."""
        trials = targets[owners]
        trial_count, is_solved = 1, np.zeros(len(self._blocks), bool)
        for round_index, next_count in enumerate(_TRIAL_COUNTS):
            if not len(owners):
                return
            decoded = self._repeat_edges(_reencode_blocks(trials), owners)
            (fixed,) = (decoded == trials).all(axis=1).nonzero()
            solved, first = np.unique(owners[fixed], return_index=True)
            self._blocks[solved], is_solved[solved] = trials[fixed[first]], True
            is_kept = ~is_solved[owners]
            owners, trials, decoded = owners[is_kept], trials[is_kept], decoded[is_kept]
            if round_index < _BOUNDED_ROUND_COUNT:
                inset = _INSETS.get(round_index, 0)
                decoded = np.maximum(decoded, lower[owners] + inset)
                decoded = np.minimum(decoded, upper[owners] - inset)
            needs_step = (decoded == trials).all(axis=1)
            if next_count > trial_count:
                needs_step = np.stack([needs_step, np.ones_like(needs_step)], axis=1).reshape(-1)
                owners, decoded = owners.repeat(2), decoded.repeat(2, axis=0)
            trials, trial_count = decoded, next_count
            # A trial that a bound holds in place, or a new copy, moves by one level in one pixel.
            (rows,) = needs_step.nonzero()
            hashes = trials[rows] @ _HASH_WEIGHTS + 11 * round_index + 5 * (rows % trial_count)
            columns = self._sources[owners[rows], hashes % 67 % _SIDE**2]
            if round_index < _RESTART_ROUND_COUNT:
                trials[rows] = targets[owners[rows]]
            levels = trials[rows, columns]
            is_at_upper = levels >= upper[owners[rows], columns]
            trials[rows, columns] = np.where(is_at_upper, levels - 1, levels + 1)
            trials = self._repeat_edges(trials, owners)
        # A constant block is always a fixed point.
        self._blocks[owners] = trials.mean(axis=1, keepdims=True)

    def _repeat_edges(self, blocks: _Blocks, owners: NDArray[np.intp]) -> _Blocks:
        (rows,) = self._is_partial[owners].nonzero()
        if len(rows):
            blocks[rows] = np.take_along_axis(blocks[rows], self._sources[owners[rows]], axis=1)
        return blocks


def _reencode_blocks(blocks: _Blocks) -> _Blocks:
    """Encode the blocks as one grayscale mosaic, and decode it."""
    width = max(min(len(blocks), _MOSAIC_WIDTH), len(blocks) // 4096)
    mosaic = np.zeros((-(-len(blocks) // width), width, _SIDE, _SIDE), np.uint8)
    mosaic.reshape(-1, _SIDE**2)[: len(blocks)] = blocks
    file = encode_jpeg(mosaic.swapaxes(1, 2).reshape(1, -1, width * _SIDE))
    decoded = np.asarray(PIL.Image.open(io.BytesIO(file), formats=["JPEG"]))
    decoded = decoded.reshape(-1, _SIDE, width, _SIDE).swapaxes(1, 2)
    return np.array(decoded.reshape(-1, _SIDE**2)[: len(blocks)])
