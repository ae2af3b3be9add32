"""Linear maps from a low-dimensional latent to a perturbation with the shape of the image.

`shape` is the shape of the latent, and `to_perturbation(latent)` returns float32 (C, H, W). Leading
batch axes are preserved. `side` is clamped to the height and width of the image.
"""

import math
from functools import lru_cache
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from pinprick.errors import InputError
from pinprick.pixels import Image

type BasisName = Literal["nearest", "fft", "cosine", "sine", "normal", "dct"]
type Latent = NDArray[np.floating]
type Shape = tuple[int, ...]
type Side = int | tuple[int, int]
"""The side of a square latent, or its `(rows, columns)`."""

_MAX_TABLE_ENTRIES = 2**20


class Subspace(Protocol):
    shape: Shape

    def to_perturbation(self, latent: Latent) -> Image: ...


class NearestSubspace:
    """Nearest-neighbor upsampling of the latent, which preserves the L-infinity norm."""

    def __init__(self, image_shape: Shape, side: Side) -> None:
        self.shape = _get_latent_shape(image_shape, side)
        self._block_heights, self._block_widths = (
            np.bincount(np.arange(length) * block_count // length)
            for length, block_count in zip(image_shape[1:], self.shape[1:], strict=True)
        )

    def to_perturbation(self, latent: Latent) -> Image:
        return (
            latent.astype(np.float32).repeat(self._block_widths, -1).repeat(self._block_heights, -2)
        )


class FourierSubspace:
    """The real part of the orthonormal inverse FFT of the top-left coefficients.

    The latent holds their real parts ("cosine"), their imaginary parts ("sine"), or both
    ("fft"), concatenated in that order along the last axis.
    """

    def __init__(
        self, image_shape: Shape, side: Side, parts: Literal["fft", "cosine", "sine"] = "fft"
    ) -> None:
        channels, rows, columns = _get_latent_shape(image_shape, side)
        if parts == "sine" and rows == columns == 1:
            raise InputError(
                f"basis='sine', side={side}: a 1x1 sine basis is identically zero. "
                "Use a side of 2 or more, on an image of more than one pixel."
            )
        vertical = _compute_fourier_basis(image_shape[1], rows).T
        horizontal = _compute_fourier_basis(image_shape[2], columns)
        horizontal = {
            "cosine": horizontal,
            "sine": 1j * horizontal,
            "fft": np.vstack([horizontal, 1j * horizontal]),
        }[parts]
        self.shape: Shape = (channels, rows, len(horizontal))
        self._horizontal_basis = np.hstack([horizontal.real, horizontal.imag])
        # Re(V @ T) = V.real @ T.real - V.imag @ T.imag; interleaving makes it one real product.
        self._vertical_basis = np.stack([vertical.real, -vertical.imag], axis=-1).reshape(
            len(vertical), -1
        )

    def to_perturbation(self, latent: Latent) -> Image:
        transformed_rows = latent.astype(np.float32) @ self._horizontal_basis
        return self._vertical_basis @ transformed_rows.reshape(
            *latent.shape[:-2], self._vertical_basis.shape[1], -1
        )


class DctSubspace:
    """The orthonormal inverse DCT of the top-left coefficients; it preserves the L2 norm."""

    def __init__(self, image_shape: Shape, side: Side) -> None:
        self.shape = _get_latent_shape(image_shape, side)
        self._vertical_basis = compute_cosine_basis(image_shape[1], self.shape[1]).T
        self._horizontal_basis = compute_cosine_basis(image_shape[2], self.shape[2])

    def to_perturbation(self, latent: Latent) -> Image:
        return self._vertical_basis @ (
            latent.astype(np.float32, copy=False) @ self._horizontal_basis
        )


class GaussianSubspace:
    """A random projection per channel, with standard normal entries.

    The dense matrix for a 3x18x18 latent at 224x224 would take 195 MB. Instead, each pixel indexes
    a random column of a table of at most 4 MB and has a random sign. Entries remain standard normal
    and uncorrelated; within a channel they are independent if the table has a column per pixel.
    """

    def __init__(self, image_shape: Shape, side: Side, rng: np.random.Generator) -> None:
        self.shape = _get_latent_shape(image_shape, side)
        channels, height, width = image_shape
        entry_count = math.prod(self.shape[1:])
        column_count = min(height * width, max(1, _MAX_TABLE_ENTRIES // entry_count))
        self._table = rng.standard_normal((entry_count, column_count), dtype=np.float32)
        self._column_indices = np.reshape(
            [
                rng.permutation(height * width) % column_count + c * column_count
                for c in range(channels)
            ],
            image_shape,
        )
        self._signs = rng.choice(np.array([-1, 1], np.float32), image_shape)

    def to_perturbation(self, latent: Latent) -> Image:
        values = latent.astype(np.float32).reshape(-1, len(self._table)) @ self._table
        return (
            values.reshape(*latent.shape[:-3], -1).take(self._column_indices, axis=-1) * self._signs
        )


def create_subspace(
    basis: BasisName, image_shape: Shape, side: Side, rng: np.random.Generator
) -> Subspace:
    if basis == "nearest":
        return NearestSubspace(image_shape, side)
    if basis == "dct":
        return DctSubspace(image_shape, side)
    if basis == "normal":
        return GaussianSubspace(image_shape, side, rng)
    return FourierSubspace(image_shape, side, basis)


def _get_latent_shape(image_shape: Shape, side: Side) -> Shape:
    channels, height, width = image_shape
    rows, columns = side if isinstance(side, tuple) else (side, side)
    return channels, max(1, min(rows, height)), max(1, min(columns, width))


@lru_cache(maxsize=16)
def _compute_fourier_basis(length: int, count: int) -> NDArray[np.complex64]:
    """Return the first `count` basis vectors of the inverse DFT, as rows."""
    cycles = np.outer(np.arange(count), np.arange(length)) / length
    return (np.exp(2j * np.pi * cycles) / math.sqrt(length)).astype(np.complex64)


@lru_cache(maxsize=16)
def compute_cosine_basis(length: int, count: int) -> NDArray[np.float32]:
    """Return the first `count` basis vectors of the inverse DCT-II, as rows."""
    rows = np.cos(np.pi * np.outer(np.arange(count), np.arange(length) + 0.5) / length)
    return (rows / np.linalg.norm(rows, axis=1, keepdims=True)).astype(np.float32)
