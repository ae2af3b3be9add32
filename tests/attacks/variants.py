"""Test parameters: every built-in attack with each norm, goal and access level it supports."""

from itertools import product
from typing import NamedTuple

import numpy as np
import pytest

import pinprick
from pinprick.attacks import registry
from pinprick.threat import Threat


class AttackVariant(NamedTuple):
    name: str
    norm: str
    targeted: bool
    access: str

    def __str__(self):
        goal = "targeted" if self.targeted else "untargeted"
        return "-".join([self.name, self.norm, goal, self.access])

    @property
    def attack(self):
        return registry.get_attack(self.name)

    def compute_radius(self, levels, shape):
        """Return the norm of a perturbation that changes every pixel by `levels` 8-bit levels."""
        if Threat(self.norm).is_sparse:
            return min(*shape[1:], 1 + levels // 10)
        return Threat(self.norm).size(np.full(shape, levels / 255))

    def run_attack(
        self, model, images, labels=None, *, levels=12, surrogate_weights=None, **settings
    ):
        """Call `pinprick.evaluate`. `surrogate_weights` default to `make_linear_model`'s."""
        shape = images.shape[1:]
        if self.attack.needs_surrogate:
            settings["surrogates"] = _make_linear_surrogate(shape, surrogate_weights)
        if self.name == "bases":
            # One full step is exact on a linear surrogate, and ten times as fast as the default.
            settings.setdefault("options", {"iterations": 1, "step": 1})
        if not self.targeted:
            settings.pop("donors", None)
            settings.pop("targets", None)
        defaults = {"eps": self.compute_radius(levels, shape), "budget": 40, "layout": "nchw"}
        return pinprick.evaluate(
            model,
            images,
            labels,
            attack=self.name,
            norm=self.norm,
            access=self.access,
            **defaults | settings,
        )


def _make_linear_surrogate(shape, weights):
    torch = pytest.importorskip("torch")
    if weights is None:
        weights = np.random.default_rng(0).normal(size=(3, *shape))
    layer = torch.nn.Linear(weights[0].size, len(weights), bias=False)
    layer.weight.data = torch.tensor(weights.reshape(len(weights), -1), dtype=torch.float32)
    return torch.nn.Sequential(torch.nn.Flatten(), layer).eval()


def _generate_variants(name):
    attack = registry.get_attack(name)
    # Published decision-based attacks ignore scores, so `access="scores"` would be a duplicate.
    ignores_scores = registry.BUILT_IN[name].startswith("published.") and not attack.needs_scores
    for norm, targeted, access in product(attack.norms, (False, True), ("label", "scores")):
        is_compatible = not registry.find_incompatibility(
            attack, Threat(norm, 0.1, targeted, access), has_surrogates=True
        )
        if is_compatible and not (ignores_scores and access == "scores"):
            yield AttackVariant(name, norm, targeted, access)


QUERY_ATTACKS = [
    name for name in registry.BUILT_IN if not registry.get_attack(name).needs_gradients
]
VARIANTS = [variant for name in QUERY_ATTACKS for variant in _generate_variants(name)]
parametrize_variants = pytest.mark.parametrize("variant", VARIANTS, ids=str)
parametrize_untargeted_variants = pytest.mark.parametrize(
    "variant", [variant for variant in VARIANTS if not variant.targeted], ids=str
)
parametrize_attacks = pytest.mark.parametrize(
    "variant", [next(_generate_variants(name)) for name in QUERY_ATTACKS], ids=str
)
