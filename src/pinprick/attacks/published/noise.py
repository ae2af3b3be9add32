"""Fast Gaussian sampling, because nearly every query needs a new random direction."""

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from pinprick.attacks.subspaces import Shape, Subspace
from pinprick.pixels import Image

type NoiseSampler = Callable[[int], Image]
"""Maps a batch size n to an (n, C, H, W) batch of noise."""


def sample_gaussian(rng: np.random.Generator, shape: Shape) -> Image:
    """Sample N(0, 1) from a 16-bit lookup table, several times faster than `standard_normal`."""
    size = math.prod(shape)
    indices = rng.bit_generator.random_raw(size // 4 + 1).view(np.uint16)
    return _build_gaussian_table().take(indices[:size], mode="wrap").reshape(shape)


def create_white_noise_sampler(rng: np.random.Generator, shape: Shape) -> NoiseSampler:
    return lambda batch_size: sample_gaussian(rng, (batch_size, *shape))


def create_subspace_sampler(rng: np.random.Generator, subspace: Subspace) -> NoiseSampler:
    """Return a sampler that maps standard normal latents through `subspace`."""
    return lambda batch_size: subspace.to_perturbation(
        sample_gaussian(rng, (batch_size, *subspace.shape))
    )


@cache
def _build_gaussian_table() -> Image:
    samples = np.random.default_rng(0).standard_normal(2**15, dtype=np.float32)
    return np.concatenate([samples, -samples]) / samples.std()
