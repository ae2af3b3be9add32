"""Validating custom attacks and the candidates that they yield."""

import numpy as np
import pytest

from pinprick.errors import InputError
from tests.engine.step_models import (
    make_images,
    perturb_first_pixel,
    predict_step_label,
    run_evaluation,
    search_ascending,
)
from tests.synthetic_models import CountingModel


@pytest.mark.parametrize(
    ("make_candidate", "message"),
    [
        (lambda x: 1 / 0, "ZeroDivisionError"),
        (lambda x: x.fill(0), "read-only"),
        (lambda x: x * np.nan, "NaN"),
        (lambda x: x + np.inf, "infinite"),
        (lambda x: x[0], "shape"),
        (lambda x: None, "shape"),
        (lambda x: x.astype(int), "int64"),
    ],
)
def test_attack_error_affects_only_its_image(make_candidate, message):
    def yield_invalid_candidate(task, rng):
        if task.label == 1:
            yield make_candidate(task.image)
        yield from search_ascending(task, rng)

    model = CountingModel(predict_step_label, record_images=True)
    result = run_evaluation(model, make_images(107, 200), attack=yield_invalid_candidate)
    assert result.status.tolist() == ["fooled", "error"]
    assert message in result.run.records[1].message
    assert np.isfinite(model.received_images).all()


def test_error_in_generator_cleanup_is_ignored():
    def raise_on_close(task, rng):
        try:
            yield from search_ascending(task, rng)
        finally:
            raise RuntimeError

    assert run_evaluation(predict_step_label, make_images(107), attack=raise_on_close).success.all()


@pytest.mark.parametrize(
    ("attack", "message"),
    [
        (lambda task, rng: task.image, "must yield"),
        (lambda task: None, r"\(task, rng\)"),
        ("sqaure", "Choose from"),
        ([search_ascending, search_ascending], "only once"),
        ("missing.py:attack", "Could not import"),
    ],
)
def test_invalid_attack_is_refused(attack, message):
    with pytest.raises(InputError, match=message):
        run_evaluation(predict_step_label, make_images(107), attack=attack)


def test_attack_options_are_parsed_and_validated():
    received_options = []

    def search_with_options(task: "NotImported", rng, step=1, *, rate: "float" = 0.5, wide=False):  # noqa: F821
        received_options.append((step, rate, wide))
        yield perturb_first_pixel(task, 1)

    run_evaluation(
        predict_step_label,
        make_images(1),
        attack=search_with_options,
        options={"step": "3", "rate": "2", "wide": "false"},
    )
    run_evaluation(
        predict_step_label,
        make_images(1),
        attack=search_with_options,
        options={"search_with_options.step": 0.5},
    )
    assert received_options == [(3, 2.0, False), (0.5, 0.5, False)]
    for options, message in (({"rate": "fast"}, "rate='fast'"), ({"steps": 1}, "has step, rate")):
        with pytest.raises(InputError, match=message):
            run_evaluation(
                predict_step_label, make_images(1), attack=search_with_options, options=options
            )


@pytest.mark.parametrize(
    ("pixels", "expected_status"), [("uint8", "not_found"), ("float", "fooled")]
)
def test_perturbation_below_half_level_is_removed_by_rounding(pixels, expected_status):
    def detect_unrounded_pixels(batch):
        return (np.abs(batch * 255 - np.rint(batch * 255)).max(axis=(1, 2, 3)) > 0.1).astype(int)

    def yield_fractional_step(task, rng):
        yield perturb_first_pixel(task, 1.4)

    assert run_evaluation(
        detect_unrounded_pixels, make_images(100), attack=yield_fractional_step, pixels=pixels
    ).status.tolist() == [expected_status]


def test_candidates_are_clipped_and_sent_as_float32():
    def yield_out_of_range(task, rng):
        yield np.full(task.image.shape, 1e200)
        yield np.full(task.image.shape, -300, np.float16)

    model = CountingModel(predict_step_label, record_images=True)
    assert run_evaluation(model, make_images(100), attack=yield_out_of_range).complete
    assert [(x.dtype, x.min(), x.max()) for x in model.received_images[2:]] == [
        ("f4", 1, 1),
        ("f4", 0, 0),
    ]


def test_candidate_is_copied_when_yielded():
    def reuse_buffer(task, rng):
        buffer = np.rint(task.image * 255).astype(np.uint8)
        for level in (120, 110, 0):
            buffer[0, 0, 0] = level
            yield buffer

    result = run_evaluation(
        predict_step_label, make_images(105), attack=reuse_buffer, minimize=True
    )
    assert result.adversarial[0, 0, 0, 0] == 110
