"""Gaussian blur and edge filters."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from pinprick.pixels import Image


class Edges(NamedTuple):
    filtered: list[Image]
    """(H, W) planes of luminance: a high-pass, three second derivatives and a band-pass."""
    energy: Image
    """The local squared gradient norm over its mean, plus 0.1."""


@lru_cache(maxsize=16)
def create_blur_matrix(size: int, sigma: float) -> Image:
    positions = np.arange(size, dtype=np.float32)
    weights = np.exp(-0.5 * np.minimum(((positions[:, None] - positions) / sigma) ** 2, 60))
    # Products of tiny weights would be subnormal floats, on which arithmetic is slow.
    weights[weights < 1e-7] = 0
    return weights / weights.sum(axis=1, keepdims=True)


def apply_blur(array: Image, sigma: float) -> Image:
    vertical, horizontal = (create_blur_matrix(size, sigma) for size in array.shape[-2:])
    return vertical @ array @ horizontal.T


def compute_edges(image: Image, blur_sigma: float, energy_sigma: float) -> Edges:
    gray = image.mean(axis=0)
    # Filtering a constant other than zero would leave rounding errors that look like edges.
    gray -= gray[0, 0]
    smooth = apply_blur(gray, blur_sigma)
    dy, dx = _differentiate_plane(smooth, 0), _differentiate_plane(smooth, 1)
    energy = apply_blur(dx * dx + dy * dy, energy_sigma)
    filtered = [
        apply_blur(gray, 0.8) - gray,
        _differentiate_plane(dx, 1),
        _differentiate_plane(dy, 0),
        _differentiate_plane(dx, 0),
        apply_blur(gray, 3) - apply_blur(gray, 1.5),
    ]
    return Edges(filtered, energy / (energy.mean() + 1e-12) + 0.1)


def _differentiate_plane(plane: Image, axis: int) -> Image:
    return np.gradient(plane, axis=axis) if plane.shape[axis] > 1 else np.zeros_like(plane)
