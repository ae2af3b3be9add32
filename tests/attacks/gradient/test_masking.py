"""Every image that a masking defense hides from the attack must be flagged."""

import math

import numpy as np
import pytest

from tests.attacks.gradient.models import (
    DEVICE,
    NORMS,
    FunctionModel,
    LinearClassifier,
    create_network,
    make_images,
    predict_labels,
    run_attack,
    torch,
)

NETWORK, DECOY = create_network(), LinearClassifier(seed=5)
IMAGES, EPS = make_images(24), 8 / 255


def replace_margin(images, compute_margin):
    """Keep the predicted class, but report `compute_margin(margin)` as its lead over all others."""
    top = NETWORK(images).topk(2)
    margins = compute_margin(top.values[:, :1] - top.values[:, 1:])
    return margins * torch.nn.functional.one_hot(top.indices[:, 0], 10)


def distort_margin(images, distort):
    """AAA (Chen et al., NeurIPS 2022): change the top logit as a periodic function of its lead."""
    logits, period = NETWORK(images), 1.0
    top = logits.topk(2)
    margins = top.values[:, :1] - top.values[:, 1:]
    centers = ((margins / period).floor() + 0.5) * period
    return logits.scatter_add(1, top.indices[:, :1], distort(margins, centers, period) - margins)


def detach_rows(images):
    return NETWORK(torch.cat([images[:, :, :4], images[:, :, 4:].detach()], 2))


DEFENSES = {
    "no graph": lambda x: NETWORK(x).detach(),
    "rounding": lambda x: NETWORK((x * 255).round() / 255),
    "nan gradient": lambda x: NETWORK(x + (x - x).sqrt()),
    "saturated softmax": lambda x: (1e4 * NETWORK(x)).softmax(1),
    "detached rows": detach_rows,
    "detached branch": lambda x: (
        0.3 * NETWORK(x) + 0.7 * NETWORK(x).detach() + DECOY(x - x.detach())
    ),
    "reversed gradient": lambda x: NETWORK(2 * x.detach() - x),
    "shattered": lambda x: NETWORK(x + 1e-3 * (2e4 * x).sin()),
    "aaa linear": lambda x: distort_margin(x, lambda m, center, _: 2 * center - m),
    "aaa sine": lambda x: distort_margin(
        x,
        lambda m, c, period: (
            m - 0.7 * period * (math.pi * (1 - 2 * (m - c) / period)).sin()
        ).abs(),
    ),
    "smooth decoy": lambda x: replace_margin(x, lambda _: (DECOY(x)[:, :1] / 20).exp()),
    "linear decoy": lambda x: replace_margin(x, lambda _: DECOY(x)[:, :1].abs() + 1e-3),
    "scaled by a decoy": lambda x: NETWORK(x) * DECOY(x)[:, :1].exp(),
}


@pytest.mark.parametrize("defense", DEFENSES)
@pytest.mark.parametrize(
    ("name", "options"), [("cascade", {}), ("apgd", {"steps": 10, "rivals": 2})]
)
def test_image_that_is_solved_without_the_defense_is_solved_or_flagged(name, options, defense):
    undefended, _ = run_attack(name, NETWORK, IMAGES, "linf", EPS, **options)
    images = IMAGES[[bool(outcome.candidates) for outcome in undefended]]
    assert len(images) >= 10
    outcomes, _ = run_attack(name, DEFENSES[defense], images, "linf", EPS, **options)
    assert [i for i, o in enumerate(outcomes) if not (o.candidates or o.masking)] == []


@pytest.mark.parametrize("minimize", [False, True])
@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("defense", ["no graph", "rounding", "nan gradient"])
def test_missing_gradients_are_named(defense, norm, minimize):
    outcomes, _ = run_attack(
        "cascade", DEFENSES[defense], IMAGES[:2], norm, 0.01, minimize=minimize
    )
    assert [outcome.masking for outcome in outcomes] == ["zero gradients"] * 2


@pytest.mark.parametrize("pixels", ["uint8", "float"])
@pytest.mark.parametrize(("norm", "eps"), [("linf", 2 / 255), ("l2", 0.1), ("l1", 0.5)])
def test_undefended_network_is_not_flagged(norm, eps, pixels):
    outcomes, _ = run_attack("cascade", NETWORK, IMAGES, norm, eps, pixels=pixels)
    assert sum(not outcome.candidates for outcome in outcomes) >= 10
    assert [outcome.masking for outcome in outcomes] == [None] * len(IMAGES)


def test_randomized_model_yields_majority_examples_and_flags_survivors():
    generator = torch.Generator(DEVICE).manual_seed(0)

    def compute_noisy_logits(images):
        return NETWORK(
            images + 0.03 * torch.randn(images.shape, generator=generator, device=DEVICE)
        )

    labels = predict_labels(NETWORK, IMAGES)
    model = FunctionModel(compute_noisy_logits, is_randomized=True)
    outcomes, _ = run_attack("cascade", model, IMAGES, "linf", EPS, labels=labels, effort=0.3)
    deterministic, _ = run_attack("cascade", NETWORK, IMAGES, "linf", 0.8 * EPS)
    for label, outcome, reference in zip(labels, outcomes, deterministic, strict=True):
        if reference.candidates:
            repeats = np.repeat(outcome.candidates[:1], 31, axis=0)
            assert predict_labels(compute_noisy_logits, repeats).count(label) < 16
        elif not outcome.candidates:
            assert outcome.masking == "noisy gradients"
