"""A saved run vouches only for its own model, even when the model's fingerprint is unchanged."""

import numpy as np
import pytest

from pinprick.errors import InputError
from tests.engine.step_models import (
    get_first_pixel_level,
    make_images,
    run_evaluation,
    search_random_corners,
)

IMAGES = make_images(*[100, 200] * 6)
LABELS = [0, 1] * 6


class ThresholdModel:
    """Its threshold stands for weights, which a function's fingerprint does not cover."""

    def __init__(self, threshold, noise=0.0, returns_scores=False, seed=0):
        self.threshold, self.noise, self.returns_scores = threshold, noise, returns_scores
        self.rng, self.image_count = np.random.default_rng(seed), 0

    def __call__(self, batch):
        self.image_count += len(batch)
        logit = get_first_pixel_level(batch) - self.threshold + 0.5
        logit = logit + self.noise * self.rng.normal(size=len(batch))
        return np.stack([-logit, logit], 1) if self.returns_scores else (logit > 0).astype(int)


@pytest.mark.parametrize("returns_scores", [False, True])
@pytest.mark.parametrize("settings", [{}, {"randomised": True}, {"minimize": True}], ids=str)
def test_weaker_model_is_refused_although_the_run_has_no_example(
    tmp_path, returns_scores, settings
):
    noise = 0.5 * ("randomised" in settings)
    settings = settings | {"eps": "8/255", "budget": 8, "out": tmp_path}
    saved = run_evaluation(ThresholdModel(150, noise, returns_scores), IMAGES, LABELS, **settings)
    assert saved.robust_accuracy == 1
    with pytest.raises(InputError, match="differs in its model"):
        run_evaluation(ThresholdModel(104, noise, returns_scores), IMAGES, LABELS, **settings)


@pytest.mark.parametrize("returns_scores", [False, True])
@pytest.mark.parametrize("seed", range(5))
def test_same_randomized_model_is_accepted(tmp_path, returns_scores, seed):
    settings = {"budget": 8, "randomised": True, "attack": search_random_corners, "out": tmp_path}
    first, second = (ThresholdModel(110, 3, returns_scores, seed + offset) for offset in (0, 100))
    saved = run_evaluation(first, IMAGES, LABELS, **settings)
    repeated = run_evaluation(second, IMAGES, LABELS, **settings)
    assert repeated.run.records == saved.run.records
    assert repeated.total_queries == first.image_count + second.image_count
    assert second.image_count > 0


def test_run_at_its_cap_is_refused_without_a_query(tmp_path):
    saved = run_evaluation(ThresholdModel(150), IMAGES, LABELS, out=tmp_path)
    model, settings = ThresholdModel(104), {"max_queries": saved.total_queries + 2, "out": tmp_path}
    with pytest.raises(InputError, match=r"max_queries=.*still the saved run's model"):
        run_evaluation(model, IMAGES, LABELS, **settings, fail_under=0.5)
    assert model.image_count == 0


def test_run_without_its_journal_cannot_vouch_for_a_model(tmp_path):
    run_evaluation(ThresholdModel(150), IMAGES, LABELS, out=tmp_path)
    (tmp_path / "journal.sqlite").unlink()
    with pytest.raises(InputError, match="no saved reply"):
        run_evaluation(ThresholdModel(104), IMAGES, LABELS, out=tmp_path)
