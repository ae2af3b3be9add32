"""Batching, `max_queries`, and isolating model errors to the images that cause them."""

import numpy as np
import pytest

from pinprick.errors import InputError, RunStopped
from tests.engine.step_models import (
    FailingModel,
    get_first_pixel_level,
    get_image_index,
    make_images,
    perturb_first_pixel,
    predict_step_label,
    predict_step_scores,
    run_evaluation,
    search_ascending_batches,
)
from tests.synthetic_models import CountingModel, predict_constant_label


@pytest.mark.parametrize("batch_size", [1, 8])
def test_batches_do_not_exceed_batch_size(batch_size):
    model = CountingModel(predict_step_label)
    result = run_evaluation(
        model, make_images(*range(90, 110)), attack=search_ascending_batches, batch_size=batch_size
    )
    assert result.complete
    assert max(model.batch_sizes) == batch_size


def test_batches_are_refilled_as_images_finish():
    model = CountingModel(predict_step_label)
    result = run_evaluation(model, make_images(*[109, 20] * 100), batch_size=16, budget=5)
    assert len(model.batch_sizes) <= result.total_queries / 16 + 10


@pytest.mark.parametrize("batch_size", [1, 64])
def test_image_starts_only_if_its_budget_fits_max_queries(batch_size):
    model = CountingModel(predict_constant_label)
    result = run_evaluation(
        model, make_images(*range(6)), max_queries=12 + 50, batch_size=batch_size
    )
    assert sorted(result.status) == ["not_attacked"] * 4 + ["not_found"] * 2
    assert result.total_queries == model.images == 12 + 40
    assert not result.complete
    assert result.summary.robust_accuracy.bounds == (2 / 6, 1)
    assert not run_evaluation(
        predict_constant_label, make_images(*range(6)), max_queries=62, fail_under=0
    ).passed


def make_faulty_model(failure_mode, min_failing_level):
    """Return a model that fails on image 1 if its first pixel is at least `min_failing_level`."""

    def predict_scores(batch):
        is_failing = (get_image_index(batch) == 1) & (
            get_first_pixel_level(batch) >= min_failing_level
        )
        if failure_mode == "raises" and is_failing.any():
            raise RuntimeError("bad pixel")
        return np.where(is_failing[:, None], np.nan, predict_step_scores(batch))

    return CountingModel(predict_scores)


@pytest.mark.parametrize("min_failing_level", [20, 25], ids=["clean", "attacked"])
@pytest.mark.parametrize("failure_mode", ["NaN", "raises"])
def test_model_error_on_one_image_does_not_affect_other_images(failure_mode, min_failing_level):
    model = make_faulty_model(failure_mode, min_failing_level)
    result = run_evaluation(model, make_images(107, 20, 20, 105), [0] * 4)
    assert result.status.tolist() == ["fooled", "error", "not_found", "fooled"]
    assert (result.complete, result.robust_accuracy) == (False, 1 / 4)
    assert result.total_queries == model.images
    assert any("NaN" in warning or "bad pixel" in warning for warning in result.warnings)


def test_model_error_on_one_image_does_not_reduce_batch_size():
    model = make_faulty_model("raises", 0)
    run_evaluation(model, make_images(*[20] * 8), batch_size=8)
    assert model.batch_sizes[-20:] == [7] * 20


def test_many_failing_candidates_of_one_image_do_not_stop_run():
    def yield_large_batch(task, rng):
        yield np.stack([perturb_first_pixel(task, levels) for levels in range(1, 41)])

    result = run_evaluation(
        make_faulty_model("raises", 21),
        make_images(20, 20, 20),
        attack=yield_large_batch,
        budget=40,
    )
    assert result.status.tolist() == ["not_found", "error", "not_found"]


def test_persistent_model_error_stops_run():
    model = FailingModel(predict_step_label, max_image_count=400, error=RuntimeError("device lost"))
    result = run_evaluation(model, make_images(*[20] * 100), batch_size=4)
    assert set(result.status) == {"not_found", "error", "not_attacked"}
    assert any("keeps failing" in warning for warning in result.warnings)
    assert result.total_queries == model.image_count < 600


def test_persistent_model_error_in_clean_pass_raises():
    with pytest.raises(RunStopped, match="device lost"):
        run_evaluation(
            FailingModel(predict_step_label, max_image_count=20, error=RuntimeError("device lost")),
            make_images(*[20] * 100),
        )


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda x: 1 / 0, "ZeroDivisionError"),
        (lambda x: np.full((len(x), 2), np.nan), "NaN.*normalisation"),
        (lambda x: np.zeros((1, 2)), r"\(4, 1, 4, 4\).*\(1, 2\)"),
    ],
)
def test_model_that_always_fails_is_refused(model, message):
    with pytest.raises(InputError, match=message):
        run_evaluation(model, make_images(1, 2, 3, 4))
