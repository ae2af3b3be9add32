"""The geometry of each norm."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pinprick.pixels import Image

type NormName = Literal["linf", "l2", "l1", "l0", "patch"]


class Norm(NamedTuple):
    title: str
    size: Callable[[Image], float]
    project: Callable[[Image, float], Image]
    """The nearest point of the ball with this radius around zero."""
    is_sparse: bool = False
    """Whether the size is in pixels, whatever their values, instead of on the [0, 1] scale."""
    axis_title: str = ""
    """For charts, if "`title` radius" does not describe the size."""


def _compute_linf_norm(delta: Image) -> float:
    return float(np.abs(delta).max())


def compute_l2_norm(delta: Image) -> float:
    return math.sqrt(np.vdot(delta, delta))


def _compute_l1_norm(delta: Image) -> float:
    return float(np.abs(delta).sum())


def _project_linf(delta: Image, radius: float) -> Image:
    return delta.clip(-radius, radius)


def _project_l2(delta: Image, radius: float) -> Image:
    size = compute_l2_norm(delta)
    return delta if size <= radius else delta * (radius / size)


def _project_l1(delta: Image, radius: float) -> Image:
    """Soft thresholding, at the one threshold that leaves exactly `radius`."""
    if _compute_l1_norm(delta) <= radius:
        return delta
    magnitude = np.abs(delta)
    totals = np.cumsum(np.sort(magnitude, axis=None)[::-1], dtype=np.float64)
    threshold = float(((totals - radius) / np.arange(1, delta.size + 1)).max())
    return np.copysign(np.maximum(magnitude - threshold, 0), delta)


def _count_changed_pixels(delta: Image) -> float:
    return float(np.count_nonzero(delta.any(0)))


def _compute_patch_side(delta: Image) -> float:
    """The side of the smallest square that covers every changed pixel."""
    rows, columns = np.flatnonzero(delta.any((0, 2))), np.flatnonzero(delta.any((0, 1)))
    return float(max(np.ptp(rows), np.ptp(columns)) + 1) if len(rows) else 0.0


def sum_windows(values: NDArray[Any], side: int) -> NDArray[np.float64]:
    """The sum of each square of an (H, W) array by top-left corner. `side` is cropped to fit."""
    height, width = (min(side, length) for length in values.shape)
    totals = np.pad(values.cumsum(0, np.float64).cumsum(1), (1, 0))
    strips = totals[height:] - totals[:-height]
    return strips[:, width:] - strips[:, :-width]


def _project_l0(delta: Image, radius: float) -> Image:
    if _count_changed_pixels(delta) <= radius:
        return delta
    energies = np.square(delta).sum(0)
    is_kept = np.zeros(energies.shape, bool)
    is_kept.flat[np.argsort(-energies, axis=None, kind="stable")[: int(radius)]] = True
    return delta * is_kept


def _project_patch(delta: Image, radius: float) -> Image:
    if _compute_patch_side(delta) <= radius:
        return delta
    side, is_kept = int(radius), np.zeros(delta.shape[1:], bool)
    if side:
        energies = sum_windows(np.square(delta).sum(0), side)
        top, left = np.unravel_index(energies.argmax(), energies.shape)
        is_kept[top : top + side, left : left + side] = True
    return delta * is_kept


NORMS: dict[NormName, Norm] = {
    "linf": Norm("L-infinity", _compute_linf_norm, _project_linf),
    "l2": Norm("L2", compute_l2_norm, _project_l2),
    "l1": Norm("L1", _compute_l1_norm, _project_l1),
    "l0": Norm("L0", _count_changed_pixels, _project_l0, True, "Changed pixels (L0)"),
    "patch": Norm("patch side", _compute_patch_side, _project_patch, True, "Patch side in pixels"),
}
