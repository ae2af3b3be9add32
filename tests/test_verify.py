"""`verify` checks a saved run's files and queries the model with its examples."""

import json
import re
import shutil

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

import pinprick
from pinprick import demo
from pinprick.cli import app
from pinprick.errors import InputError
from pinprick.models.base import Model
from pinprick.verify import verify

# The class depends on mean brightness. Each image is 1 to 4 levels below class 1.
IMAGES = np.array([np.full((3, 6, 6), level, np.uint8) for level in (124, 125, 126, 127)])


def classify_by_brightness(batch, level):
    return (batch.mean(axis=(1, 2, 3)) * 255 > level).astype(int)


def predict_labels(batch):
    return classify_by_brightness(batch, 127.5)


@pinprick.attack("brighten")
def increase_brightness(task, rng):
    yield task.image + 8 / 255


def run_evaluation(model, run_directory, **settings):
    return pinprick.evaluate(
        model, IMAGES, attack=increase_brightness, out=run_directory, **settings
    )


@pytest.fixture
def run_directory(tmp_path):
    assert run_evaluation(predict_labels, tmp_path).success.all()
    return tmp_path


def write_uniform_image(path, level):
    Image.new("RGB", (6, 6), (level,) * 3).save(path)


def test_unmodified_run_passes_and_counts_queries(run_directory):
    report = verify(run_directory, predict_labels)
    assert (report.passed, report.examples, report.transfer, report.queries) == (True, 4, None, 8)
    assert str(report).startswith("Verified: 4 examples, each within L-infinity 8/255")


@pytest.mark.parametrize(
    "settings",
    [
        {"eps": "32/255"},
        {"eps": "100/255", "targets": "random"},
        {"eps": 3, "norm": "l2", "pixels": "float", "attack": "square"},
        {"minimize": True, "access": "label", "attack": "rays,adba"},
    ],
)
def test_demo_model_runs_pass(settings, tmp_path):
    result = pinprick.evaluate(
        demo.MODEL, demo.IMAGES, limit=8, budget=60, out=tmp_path, **settings
    )
    report = verify(tmp_path, demo.MODEL)
    assert (report.failures, report.transfer) == ([], None)
    assert report.examples == result.success.sum() > 0


@pytest.mark.parametrize(
    "model", [predict_labels, lambda batch: classify_by_brightness(batch, 127.4)]
)
@pytest.mark.parametrize(
    ("modify_file", "message"),
    [
        (lambda original, example: shutil.copy(original, example), "is the clean image"),
        (
            lambda original, example: write_uniform_image(example, 135),
            "9/255 from its original, outside",
        ),
        (lambda original, example: write_uniform_image(example, 133), "not the one recorded"),
        (lambda original, example: write_uniform_image(original, 127), "original is not the image"),
        (lambda original, example: example.unlink(), "missing or damaged"),
        (lambda original, example: example.write_bytes(b"\x89PNG"), "missing or damaged"),
    ],
)
def test_modified_file_fails_for_any_model(run_directory, model, modify_file, message):
    modify_file(run_directory / "originals/000002.png", run_directory / "examples/000002.png")
    report = verify(run_directory, model)
    assert not report.passed
    assert [failure.index for failure in report.failures] == [2]
    assert message in str(report)


@pytest.mark.parametrize("replace_with_original", [True, False])
def test_command_exits_1_after_file_is_modified(replace_with_original, tmp_path):
    pinprick.evaluate(demo.MODEL, demo.IMAGES, eps="64/255", limit=4, budget=60, out=tmp_path)
    command = ["verify", str(tmp_path), str(demo.MODEL)]
    assert CliRunner().invoke(app, command).exit_code == 0
    example = min((tmp_path / "examples").iterdir())
    with Image.open(tmp_path / "originals" / example.name) as original:
        (original if replace_with_original else original.point(lambda level: 255 - level)).save(
            example
        )
    completed = CliRunner().invoke(app, command)
    assert (completed.exit_code, completed.stdout.startswith("Failed: 1 image")) == (1, True)


def test_non_adversarial_example_fails(run_directory):
    write_uniform_image(run_directory / "examples/000002.png", 118)
    assert not verify(run_directory, predict_labels).passed


def test_unrecognized_model_must_be_fooled_by_every_example(run_directory):
    report = verify(run_directory, lambda batch: classify_by_brightness(batch, 132.5))
    assert [failure.index for failure in report.failures] == [0]
    assert "no longer fools" in report.failures[0].reason
    assert "add --transfer" in str(report)


def test_transfer_rate_counts_only_correctly_classified_originals(run_directory):
    def predict_other_labels(batch):
        return classify_by_brightness(batch, 133.5) | (1 - classify_by_brightness(batch, 124.5))

    report = verify(run_directory, predict_other_labels, transfer=True)
    assert report.passed
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["transfer"]["rate"] == 2 / 3
    assert "(2 of 3 whose original it labels correctly" in str(report)


def test_transfer_matches_classes_by_name(tmp_path):
    class ReversedClassesModel(Model):
        name = fingerprint = runtime = "reversed"
        classes = ("bright", "dark")

        def predict_batch(self, batch):
            return (1 - predict_labels(batch / 255)).tolist()

    run_evaluation(predict_labels, tmp_path, classes=["dark", "bright"])
    transfer = verify(tmp_path, ReversedClassesModel(), transfer=True).transfer
    assert (transfer.count, transfer.of) == (4, 4)


def test_randomized_model_is_verified_by_majority_vote(tmp_path):
    rng = np.random.default_rng(0)

    def predict_noisy_labels(batch):
        return predict_labels(batch) * (rng.random(len(batch)) < 0.85)

    example_count = run_evaluation(predict_noisy_labels, tmp_path, randomised=True).success.sum()
    report = verify(tmp_path, predict_noisy_labels)
    assert report.passed
    assert report.queries == 2 * 31 * example_count > 0


def test_nan_scores_fail_every_example(run_directory):
    report = verify(run_directory, lambda batch: np.full((len(batch), 2), np.nan))
    assert len(report.failures) == 4


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (demo.MODEL, {}, "but the run's are"),
        (predict_labels, {"eps": 0.1}, "no option 'eps'"),
        (lambda batch: ["dark"] * len(batch), {}, "--classes"),
    ],
)
def test_incompatible_model_or_option_is_refused(run_directory, model, options, message):
    with pytest.raises(InputError, match=message):
        verify(run_directory, model, **options)


def list_top_tags(batch):
    is_bright = predict_labels(batch)
    return [{"bright": 0.9, "gray": 0.2} if value else {"gray": 0.2} for value in is_bright]


@pytest.mark.parametrize("options", [{}, {"tag": "bright"}, {"tag": 2}])
def test_tag_that_replies_omit_is_verified_without_the_class_list(tmp_path, options):
    result = run_evaluation(list_top_tags, tmp_path, tag="bright", classes=["a", "gray", "bright"])
    assert re.search(r"Tag +bright\n", str(result))
    report = verify(tmp_path, list_top_tags, **options)
    assert (report.passed, report.examples) == (True, 4)


def test_labels_that_never_name_the_tag_are_rejected_with_the_fix():
    with pytest.raises(InputError, match=r"'gray' is not in.*Use 'bright' or 'not bright'"):
        pinprick.evaluate(list_top_tags, IMAGES, ["gray"] * 4, tag="bright")
