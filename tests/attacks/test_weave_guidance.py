"""Distorted scores and useless surrogates must not make weave weaker than labels alone."""

import zlib
from functools import cache

import numpy as np
import pytest

import pinprick
from pinprick.attacks.weave.filters import create_blur_matrix

SHAPE, IMAGE_COUNT = (3, 12, 12), 6
BLUR = create_blur_matrix(SHAPE[1], 1.5)
WEIGHTS, DECOY_WEIGHTS = (
    (weights / np.linalg.norm(weights)).ravel()
    for weights in BLUR @ np.random.default_rng(0).normal(size=(2, *SHAPE)) @ BLUR.T
)
IMAGES = np.random.default_rng(1).integers(127, 130, (24, *SHAPE), np.uint8)
# Each margin is 35 to 55% of the largest decrease within the ball, by Hölder's inequality.
THREATS = {
    "linf": (8 / 255, 0.55 * 8 / 255 * np.abs(WEIGHTS).sum()),
    "l2": (0.5, 0.55 * 0.5),
    "l1": (6.0, 0.35 * 6 * np.abs(WEIGHTS).max()),
}


def hash_to_noise(deltas):
    return np.array([zlib.crc32(delta.tobytes()) / 2**32 for delta in deltas])


# Each maps the absolute margin, which is about 1 on clean images, to a positive margin.
DISTORTIONS = {
    "reversed": lambda margins, deltas: 4 / (1 + margins),
    "reversed near the boundary": lambda margins, deltas: np.maximum(margins, 1.4 - margins),
    "rounded": lambda margins, deltas: np.ceil(margins * 3) / 3 + 0.01,
    "hashed noise": lambda margins, deltas: margins + 2 * hash_to_noise(deltas),
    "decoy": lambda margins, deltas: margins * np.exp(20 * deltas @ DECOY_WEIGHTS) + 1e-12,
    "unrelated": lambda margins, deltas: np.exp(3 * deltas @ DECOY_WEIGHTS),
}


@cache
def evaluate_linear_model(
    norm, access, distortion=None, surrogate=None, targeted=False, image_count=IMAGE_COUNT
):
    eps, clean_margin = THREATS[norm]

    def predict_logits(batch):
        deltas = batch.reshape(len(batch), -1).astype(np.float64) - 128 / 255
        margins = 1 - deltas @ WEIGHTS / clean_margin
        if distortion:
            margins = np.copysign(DISTORTIONS[distortion](np.abs(margins), deltas), margins)
        return np.stack([margins, 0 * margins], axis=1)

    return pinprick.evaluate(
        predict_logits,
        IMAGES[:image_count],
        norm=norm,
        eps=eps,
        access=access,
        budget=1000,
        targets=[1] * image_count if targeted else None,
        **({} if surrogate is None else {"surrogates": [create_surrogate(surrogate)]}),
    )


def create_surrogate(scale):
    """Return a linear surrogate with white-noise weights, multiplied by `scale`."""
    torch = pytest.importorskip("torch")
    weights = np.random.default_rng(2).normal(size=(2, WEIGHTS.size)).astype("f")

    class Surrogate(torch.nn.Module):
        def forward(self, batch):
            inputs = batch.flatten(1)
            if scale is np.nan:
                # The output is finite, but the square root's derivative at zero is not.
                return (inputs - inputs).sqrt() @ torch.tensor(weights).T
            return inputs @ torch.tensor(scale * weights).T

    return Surrogate()


def count_flagged_images(result):
    return sum("misleading_scores" in record.attempts[0].notes for record in result.run.records)


@pytest.mark.parametrize("distortion", DISTORTIONS)
@pytest.mark.parametrize(("norm", "targeted"), [*((n, False) for n in THREATS), ("l2", True)])
def test_distorted_scores_only_delay_the_decision_based_search(norm, targeted, distortion):
    expected = evaluate_linear_model(norm, "label", targeted=targeted)
    result = evaluate_linear_model(norm, "scores", distortion, targeted=targeted)
    assert expected.success.all()
    assert result.success.all()
    # The audit at 256 queries is the last one that the score-based search can pass on a decoy.
    assert np.mean(result.queries) < np.mean(expected.queries) + (
        300 if distortion == "decoy" else 100
    )


@pytest.mark.parametrize("distortion", DISTORTIONS)
def test_distorted_scores_are_reported(distortion):
    assert count_flagged_images(evaluate_linear_model("l2", "scores", distortion)) >= 2


@pytest.mark.parametrize("norm", THREATS)
def test_undistorted_scores_are_not_reported(norm):
    result = evaluate_linear_model(norm, "scores")
    assert result.success.all()
    assert count_flagged_images(result) == 0


def test_undistorted_scores_save_queries():
    result, label_only = (evaluate_linear_model("l2", access) for access in ("scores", "label"))
    assert np.sum(result.queries) < 0.6 * np.sum(label_only.queries)


@pytest.mark.parametrize("scale", [0, np.nan])
@pytest.mark.parametrize("access", ["label", "scores"])
def test_surrogate_without_gradients_costs_no_queries(access, scale):
    result = evaluate_linear_model("l2", access, surrogate=scale)
    np.testing.assert_array_equal(result.queries, evaluate_linear_model("l2", access).queries)


@pytest.mark.parametrize("access", ["label", "scores"])
@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_unrelated_surrogate_costs_few_queries(norm, access):
    result, expected = (
        evaluate_linear_model(norm, access, surrogate=s, image_count=12) for s in (1, None)
    )
    assert result.success.all()
    # The random streams differ, so the means differ by chance as well.
    assert np.mean(result.queries) < 1.25 * np.mean(expected.queries) + 20
