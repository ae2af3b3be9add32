"""L0 and patch geometry, against brute force."""

from itertools import combinations, product

import numpy as np
import pytest

from pinprick.pixels import to_float
from pinprick.threat import NORMS, Threat


def test_distances_count_pixels_and_the_covering_square():
    original = np.full((3, 6, 9), 200, np.uint8)
    changed = original.copy()
    changed[:, 1, 2], changed[0, 2, 6], changed[2, 3, 3] = 0, 201, 199
    for convert in (np.asarray, to_float):
        assert Threat("l0").distance(convert(changed), original) == 3
        assert Threat("patch").distance(convert(changed), original) == 5
        assert Threat("patch").distance(convert(original), original) == 0


@pytest.mark.parametrize("seed", range(5))
def test_projections_keep_the_most_energy(seed):
    delta = np.random.default_rng(seed).normal(size=(2, 3, 4))
    energies = np.square(delta).sum(0)
    expected = {
        "l0": max(map(sum, combinations(energies.ravel(), 2))),
        "patch": max(energies[y : y + 2, x : x + 2].sum() for y, x in product(range(2), range(3))),
    }
    for norm, energy in expected.items():
        projected = NORMS[norm].project(delta, 2)
        assert np.square(projected).sum() == pytest.approx(energy)
        assert ((projected == delta) | (projected == 0)).all()


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("pixels", ["uint8", "float"])
def test_masked_projections_spend_the_radius_inside_the_mask(norm, pixels):
    rng, eps = np.random.default_rng(0), {"linf": 8 / 255, "l2": 0.5}.get(norm, 3)
    image, mask = to_float(np.full((3, 9, 7), 128, np.uint8)), np.zeros((9, 7), bool)
    mask[2:8, 1:5] = True
    threat = Threat(norm, eps, pixels=pixels).with_mask(mask)
    for _ in range(10):
        delta = rng.uniform(-0.4, 0.4, image.shape).astype(np.float32)
        for point in (threat.project(image, delta), threat.stretch(image, delta, eps)):
            sent = to_float(threat.as_sent(point))
            assert np.array_equal(sent[:, ~mask], image[:, ~mask])
            assert 0.85 * eps <= threat.distance(sent, image) <= eps + 1e-6
