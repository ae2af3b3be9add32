"""Both attacks against the closed-form minimum distance of a linear classifier."""

import numpy as np
import pytest

from tests.attacks.gradient.models import (
    NORMS,
    LinearClassifier,
    make_images,
    predict_labels,
    run_attack,
)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("class_count", [2, 10])
@pytest.mark.parametrize(("name", "slack"), [("cascade", 1.005), ("apgd", 1.1)])
def test_attack_succeeds_only_above_the_minimum_distance(name, slack, class_count, norm):
    model, images = LinearClassifier(class_count), make_images(1)
    distance = model.compute_min_distance(images[0], norm)
    options = {"rivals": 2} if name == "apgd" else {}
    (failure,), _ = run_attack(name, model, images, norm, 0.99 * distance, **options)
    assert (failure.candidates, failure.masking) == ([], None)
    (success,), threat = run_attack(name, model, images, norm, slack * distance, **options)
    assert predict_labels(model, success.candidates[:1]) != predict_labels(model, images)
    assert threat.is_within_limit(threat.distance(success.candidates[0], images[0]))


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("class_count", [2, 10])
@pytest.mark.parametrize("has_eps", [False, True])
def test_minimized_distance_is_within_one_percent_of_the_minimum(has_eps, class_count, norm):
    model, images = LinearClassifier(class_count), make_images(12)
    expected_distances = [model.compute_min_distance(image, norm) for image in images]
    eps = float(np.median(expected_distances)) if has_eps else None
    outcomes, threat = run_attack("cascade", model, images, norm, eps, minimize=True)
    for image, outcome, expected in zip(images, outcomes, expected_distances, strict=True):
        distances = [threat.distance(candidate, image) for candidate in outcome.candidates]
        assert distances == sorted(distances, reverse=True)
        assert 0.9999 * expected <= distances[-1] <= 1.01 * expected
        assert predict_labels(model, [image])[0] not in predict_labels(
            model, outcome.candidates[:-1]
        )
        assert outcome.masking is None
