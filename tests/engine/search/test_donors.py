"""The donor images that targeted attacks start from."""

import pytest

import pinprick
from pinprick.errors import InputError
from tests.engine.step_models import make_images, predict_three_classes, run_evaluation
from tests.synthetic_models import CountingModel


@pinprick.attack("copy-donor", needs_donor=True)
def copy_donor_pixel(task, rng):
    candidate = task.image.copy()
    candidate[0, 0, 0] = task.donors[0][0, 0, 0]
    yield candidate


def test_donors_default_to_dataset_images():
    images, settings = make_images(108, 111), {"attack": copy_donor_pixel, "targets": [1, 2]}
    default_result = run_evaluation(predict_three_classes, images, **settings)
    assert default_result.status.tolist() == ["fooled", "not_attacked"]
    assert not default_result.complete
    assert "--donors" in default_result.run.records[1].message

    model = CountingModel(predict_three_classes)
    explicit_result = run_evaluation(model, images, donors=make_images(112, 115, 0), **settings)
    assert explicit_result.adversarial[:, 0, 0, 0].tolist() == [112, 115]
    assert (explicit_result.query_counts["clean"], explicit_result.total_queries) == (
        5,
        model.images,
    )


def test_resume_is_refused_after_donors_change(tmp_path):
    settings = {"attack": copy_donor_pixel, "targets": [1], "out": tmp_path}
    run_evaluation(predict_three_classes, make_images(108), donors=make_images(112), **settings)
    with pytest.raises(InputError, match="donors"):
        run_evaluation(predict_three_classes, make_images(108), donors=make_images(111), **settings)
