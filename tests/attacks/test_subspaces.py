import tracemalloc
from typing import get_args

import numpy as np
import pytest
import scipy.fft

from pinprick.attacks.subspaces import (
    BasisName,
    DctSubspace,
    FourierSubspace,
    GaussianSubspace,
    NearestSubspace,
    create_subspace,
)
from pinprick.errors import InputError

SHAPES = [(3, 32, 32), (1, 8, 64), (2, 13, 7), (1, 1, 9)]


def sample_latent(subspace):
    return np.random.default_rng(0).standard_normal(subspace.shape)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("parts", ["cosine", "sine", "fft"])
def test_fourier_subspace_matches_real_part_of_inverse_fft(shape, parts):
    subspace = FourierSubspace(shape, 9, parts)
    latent = sample_latent(subspace)
    if parts == "fft":
        real, imaginary = np.split(latent, 2, axis=-1)
        coefficients = real + 1j * imaginary
    else:
        coefficients = latent * (1j if parts == "sine" else 1)
    expected = np.fft.ifft2(coefficients, s=shape[1:], norm="ortho").real
    np.testing.assert_allclose(subspace.to_perturbation(latent), expected, atol=1e-5)


@pytest.mark.parametrize("shape", SHAPES)
def test_dct_subspace_matches_inverse_dct(shape):
    subspace = DctSubspace(shape, (5, 8))
    latent = sample_latent(subspace)
    expected = scipy.fft.idctn(latent, s=shape[1:], axes=(1, 2), norm="ortho")
    np.testing.assert_allclose(subspace.to_perturbation(latent), expected, atol=1e-5)


def test_nearest_subspace_repeats_each_entry_over_its_block():
    latent = np.array([[[1, 2], [3, 4]]])
    expected = [[[1, 1, 1, 2, 2], [1, 1, 1, 2, 2], [3, 3, 3, 4, 4]]]
    assert NearestSubspace((1, 3, 5), 2).to_perturbation(latent).tolist() == expected


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("basis", get_args(BasisName.__value__))
def test_batched_latents_match_single_latent(basis, shape):
    rng = np.random.default_rng(1)
    subspace = create_subspace(basis, shape, 10, rng)
    latents = rng.standard_normal((4, *subspace.shape))
    deltas = subspace.to_perturbation(latents)
    assert (deltas.shape, deltas.dtype) == ((4, *shape), np.float32)
    np.testing.assert_allclose(deltas[2], subspace.to_perturbation(latents[2]), atol=1e-4)


def test_gaussian_subspace_has_identity_covariance_and_bounded_memory():
    tracemalloc.start()
    subspace = GaussianSubspace((3, 224, 224), 18, np.random.default_rng(2))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 10e6

    unit_latents = np.eye(3 * 18 * 18)[:6].reshape(6, *subspace.shape)
    vectors = subspace.to_perturbation(unit_latents)[:, 0].reshape(6, -1)
    shifted_vectors = np.roll(vectors, 1, axis=1)
    np.testing.assert_allclose(np.cov(vectors, shifted_vectors), np.eye(12), atol=0.1)


def test_sine_basis_of_side_one_raises_input_error():
    with pytest.raises(InputError, match="side of 2"):
        FourierSubspace((1, 8, 8), 1, "sine")
