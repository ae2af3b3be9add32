"""Every Lp attack on a linear model, whose minimum adversarial distance is known in closed form."""

import numpy as np
import pytest

from pinprick.attacks.subspaces import DctSubspace
from tests.attacks.variants import VARIANTS

SHAPE = (3, 8, 8)
IMAGE = np.full((1, *SHAPE), 128, np.uint8)
# Low-frequency weights, so that attacks restricted to a subspace can also reach the optimum.
WEIGHTS = (
    DctSubspace(SHAPE, 2)
    .to_perturbation(np.random.default_rng(0).normal(size=(3, 2, 2)))
    .astype(np.float64)
)
DONORS = np.where(WEIGHTS + 0.3 * np.random.default_rng(1).normal(size=(3, *SHAPE)) > 0, 230, 26)
DUAL_ORDER = {"linf": 1, "l2": 2, "l1": np.inf}
MIN_DISTANCE = {"linf": 10.2 / 255, "l2": 0.5, "l1": 0.4}
parametrize_lp_variants = pytest.mark.parametrize(
    "variant", [variant for variant in VARIANTS if variant.norm in DUAL_ORDER], ids=str
)


def attack_linear_model(variant, eps, budget, pixels):
    # Hölder's inequality: a perturbation of norm r changes w.x by at most r * dual_norm(w).
    clean_margin = MIN_DISTANCE[variant.norm] * np.linalg.norm(
        WEIGHTS.ravel(), DUAL_ORDER[variant.norm]
    )

    def predict_scores(batch):
        logits = (batch.astype(np.float64) - 128 / 255).reshape(len(batch), -1) @ WEIGHTS.ravel()
        return np.stack([np.full_like(logits, clean_margin), logits], axis=1)

    return variant.run_attack(
        predict_scores,
        IMAGE,
        eps=eps,
        budget=budget,
        pixels=pixels,
        surrogate_weights=np.stack([0 * WEIGHTS, WEIGHTS]),
        targets=[1],
        donors=DONORS.astype(np.uint8),
    )


@parametrize_lp_variants
@pytest.mark.parametrize("pixels", ["uint8", "float"])
@pytest.mark.usefixtures("low_cache_hit_limit")
def test_attack_fails_when_eps_is_below_minimum_distance(variant, pixels):
    result = attack_linear_model(variant, 0.999 * MIN_DISTANCE[variant.norm], 150, pixels)
    assert result.status[0] == "not_found"
    assert result.distance[0] >= MIN_DISTANCE[variant.norm] * (1 - 1e-5)


@parametrize_lp_variants
@pytest.mark.parametrize("pixels", ["uint8", "float"])
def test_attack_succeeds_within_constant_factor_of_minimum_distance(variant, pixels):
    # For comparison, the best of 4000 random directions needs 3 to 4 times the minimum distance.
    eps_factor, budget = 2, 4000
    if variant.attack.fixed_radius and variant.access == "label":
        # At a fixed radius the label is constant until success, so the search has no signal.
        eps_factor, budget = 6, 300
    elif variant.norm == "linf" and variant.name in ("opt", "sign-opt", "sign-opt-fft"):
        # These converge to w instead of sign(w), which more than doubles the L-infinity distance.
        eps_factor = 5
    result = attack_linear_model(variant, eps_factor * MIN_DISTANCE[variant.norm], budget, pixels)
    assert result.status[0] == "fooled"
    assert result.distance[0] >= MIN_DISTANCE[variant.norm] * (1 - 1e-5)
