"""What the engine relies on: feasible candidates, exact counts and independent images."""

import subprocess
import sys

import numpy as np
import pytest

from pinprick.attacks import registry
from pinprick.pixels import to_uint8
from pinprick.threat import Threat
from tests.attacks.gradient.models import (
    NORMS,
    FunctionModel,
    create_network,
    make_images,
    predict_labels,
    run_attack,
)

RADII = {"linf": 5.5 / 255, "l2": 0.25, "l1": 1.3}
SETTINGS = [
    pytest.param("cascade", {}, id="cascade"),
    pytest.param("cascade", {"minimize": True, "effort": 0.2}, id="minimize"),
    pytest.param("apgd", {"steps": 10, "rivals": 2}, id="apgd"),
]


@pytest.mark.parametrize("pixels", ["uint8", "float"])
@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize(("name", "settings"), SETTINGS[::2])
def test_candidates_are_adversarial_and_within_the_limit(name, settings, norm, pixels):
    network, images = create_network(), make_images(12)
    outcomes, threat = run_attack(
        name, network, images, norm, RADII[norm], pixels=pixels, **settings
    )
    assert 0 < sum(bool(outcome.candidates) for outcome in outcomes) < len(images)
    for image, label, outcome in zip(
        images, predict_labels(network, images), outcomes, strict=True
    ):
        for candidate in outcome.candidates:
            assert candidate.dtype == (np.uint8 if pixels == "uint8" else np.float32)
            assert threat.is_within_limit(threat.distance(candidate, threat.as_sent(image)))
            assert predict_labels(network, [candidate]) != [label]


@pytest.mark.parametrize("is_randomized", [False, True])
@pytest.mark.parametrize(("name", "settings"), SETTINGS)
def test_pass_counts_are_exact_and_batches_stay_within_the_task_count(
    name, settings, is_randomized
):
    model = FunctionModel(create_network(), is_randomized)
    outcomes, _ = run_attack(
        name, model, make_images(5), "linf", RADII["linf"], passes=2, **settings
    )
    assert sum(outcome.forward_count for outcome in outcomes) == model.forward_count
    assert sum(outcome.backward_count for outcome in outcomes) == model.backward_count
    assert model.max_batch_size == 5


@pytest.mark.parametrize(("name", "settings"), SETTINGS)
def test_outcomes_do_not_depend_on_the_batch(name, settings):
    network, images = create_network(), make_images(6)
    # In float64 the summation order, which depends on the batch size, cannot change a decision.
    network.double()

    def attack_images(indices):
        outcomes, _ = run_attack(
            name,
            lambda batch: network(batch.double()).float(),
            images[indices],
            "linf",
            RADII["linf"],
            seeds=indices,
            pixels="uint8",
            **settings,
        )
        return [o._replace(candidates=[c.tobytes() for c in o.candidates]) for o in outcomes]

    expected = attack_images(list(range(6)))
    assert attack_images([5, 1, 3]) + attack_images([0]) == [expected[i] for i in (5, 1, 3, 0)]


@pytest.mark.parametrize(("scale", "shift"), [(2.0**-40, 0), (2.0**40, 0), (1, 50)])
def test_cascade_is_invariant_to_logit_scale_and_shift(scale, shift):
    network, images = create_network(), make_images(12)

    def summarize_attack(function):
        outcomes, _ = run_attack("cascade", function, images, "l2", RADII["l2"])
        return [(bool(outcome.candidates), outcome.masking) for outcome in outcomes]

    assert summarize_attack(lambda x: scale * network(x) + shift) == summarize_attack(network)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize(("name", "settings"), SETTINGS)
def test_targeted_attack_reaches_the_target(name, settings, norm):
    network, images = create_network(), make_images(4)
    targets = [(label + 3) % 10 for label in predict_labels(network, images)]
    outcomes, _ = run_attack(
        name, network, images, norm, 20 * RADII[norm], targets=targets, **settings
    )
    assert predict_labels(network, [outcome.candidates[0] for outcome in outcomes]) == targets


def test_unreachable_target_still_yields_a_misclassified_candidate():
    image = np.full((1, 1, 1, 2), 128 / 255, np.float32)

    def compute_logits(images):
        pixel = images[:, 0, 0, :1]
        return pixel * pixel.new_tensor([0, 1, 1]) - pixel.new_tensor([0, 0.55, 9])

    (outcome,), _ = run_attack("cascade", compute_logits, image, "linf", 0.1, targets=[2])
    assert predict_labels(compute_logits, outcome.candidates) == [1]


@pytest.mark.parametrize("norm", NORMS)
def test_radius_below_one_level_is_not_reported_as_masking(norm):
    outcomes, _ = run_attack(
        "cascade", create_network(), make_images(2), norm, 0.003, pixels="uint8"
    )
    assert [(outcome.candidates, outcome.masking) for outcome in outcomes] == [([], None)] * 2


def test_minimized_8_bit_distance_is_the_smallest_level_that_a_fixed_radius_solves():
    network, images = create_network(), make_images(3)
    outcomes, threat = run_attack(
        "cascade", network, images, "linf", None, pixels="uint8", minimize=True
    )
    for image, outcome in zip(images, outcomes, strict=True):
        distance = threat.distance(outcome.candidates[-1], to_uint8(image))
        for eps, is_solvable in [(distance, True), (distance - 1 / 255, False)]:
            (fixed,), _ = run_attack("cascade", network, image[None], "linf", eps, pixels="uint8")
            assert bool(fixed.candidates) == is_solvable


def test_auto_selects_cascade_only_with_gradient_access():
    names = [
        registry.get_attack("auto", access).name for access in ("label", "scores", "gradients")
    ]
    assert names == ["weave", "weave", "cascade"]


@pytest.mark.parametrize("access", ["label", "scores", "gradients"])
def test_access_decides_compatibility(access):
    def is_compatible(name):
        attack = registry.get_attack(name)
        return not registry.find_incompatibility(attack, Threat(eps=0.1, access=access), False)

    assert is_compatible("cascade") == is_compatible("apgd") == (access == "gradients")
    assert is_compatible("square") == (access != "label")


def test_attack_lookup_does_not_import_torch():
    code = "import sys; from pinprick.attacks import registry; registry.get_attack('apgd')"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'torch' not in sys.modules"], check=True)
