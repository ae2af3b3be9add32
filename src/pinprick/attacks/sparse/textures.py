"""High-contrast textures for a patch, to which networks respond more than to noise."""

import numpy as np

from pinprick.attacks.sparse.region import Array

_GRAY_PROBABILITY = 0.3
_BLOCKS_PROBABILITY = 0.15
_AXIS_PROBABILITY = 0.6
_PATTERN_THRESHOLDS = (0.35, 0.65, 0.8)
"""Cumulative probabilities of stripes, checkers and dots. The rest are rings."""
_MIN_PERIOD_FRACTION = 0.2


def sample_textures(
    rng: np.random.Generator, count: int, channel_count: int, side: int, flat_probabilities: Array
) -> Array:
    """Return booleans (count, C, side, side): patterns in two opposite colors, or random blocks."""

    def draw() -> Array:
        return rng.random((count, 1, 1), np.float32)

    rows, columns = np.ogrid[:side, :side]
    y, x = rows.astype(np.float32), columns.astype(np.float32)
    min_period = max(2, _MIN_PERIOD_FRACTION * side)
    period = min_period * (max(side, 2) / min_period) ** draw()
    angle = np.pi * np.where(draw() < _AXIS_PROBABILITY, np.rint(draw()) / 2, draw())
    cosine, sine = np.cos(angle) / period, np.sin(angle) / period

    def is_even(phase: Array) -> Array:
        phase = phase + draw()
        return np.asarray(phase - np.floor(phase) < 0.5)

    along, across = is_even(cosine * y + sine * x), is_even(cosine * x - sine * y)
    radii = np.sqrt((y - side * (0.3 + 0.4 * draw())) ** 2 + (x - side * (0.3 + 0.4 * draw())) ** 2)
    patterns = np.stack([along, along ^ across, along & across, is_even(radii / period)])
    pattern = patterns[np.searchsorted(_PATTERN_THRESHOLDS, rng.random(count)), np.arange(count)]
    pattern[rng.random(count) < flat_probabilities] = True
    colors = rng.random((count, channel_count, 1, 1)) < 0.5
    colors = np.where(draw()[:, None] < _GRAY_PROBABILITY, colors[:, :1], colors)
    textures = pattern[:, None] == colors
    for row in np.flatnonzero(rng.random(count) < _BLOCKS_PROBABILITY):
        cells = np.arange(side) // max(1, round(period[row].item() / 1.5))
        textures[row] = (rng.random(textures.shape[1:]) < 0.5)[:, cells[:, None], cells]
    return np.asarray(textures)
