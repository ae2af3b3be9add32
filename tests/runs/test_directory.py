"""Writing and reading a run's output directory."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import pinprick
from pinprick.errors import InputError
from tests.engine.step_models import (
    make_images,
    perturb_first_pixel,
    predict_step_label,
    run_evaluation,
    search_random_corners,
)
from tests.synthetic_models import make_gray_images, make_linear_model


def test_non_json_notes_and_options_are_saved_and_resumed(tmp_path):
    def write_notes(task, rng, *, timeout=np.inf, callback=print):
        task.notes.update({"rng": rng, "loss": np.nan, 3: (np.float32(1), {4: np.arange(2)})})
        task.notes["text"] = "\udcff猫"
        yield perturb_first_pixel(task, 5)
        task.notes["late"] = True

    for _ in range(2):
        result = run_evaluation(
            predict_step_label, make_images(107), attack=write_notes, minimize=True, out=tmp_path
        )
    assert pinprick.load(tmp_path).run.records == result.run.records
    expected_notes = {"rng": "Generator", "loss": None, "3": [1, {"4": [0, 1]}], "text": "\udcff猫"}
    assert result.run.records[0].closest.notes == expected_notes


@pytest.mark.parametrize("pixels", ["uint8", "float"])
def test_saved_example_is_adversarial_at_recorded_distance(tmp_path, pixels):
    images, model = make_gray_images(6, (3, 8, 8), spread=3), make_linear_model((3, 8, 8))
    result = run_evaluation(
        model, images, attack=search_random_corners, pixels=pixels, eps=0.05, out=tmp_path
    )
    files = sorted((tmp_path / "examples").iterdir())
    assert len(files) == result.success.sum() > 0
    for file in files:
        index = int(file.stem)
        if pixels == "uint8":
            example = np.asarray(Image.open(file)).transpose(2, 0, 1) / np.float32(255)
        else:
            example = np.load(file)
        assert model(example[None]).argmax() == result.run.records[index].closest.label
        assert model(example[None]).argmax() != result.labels[index]
        distance = np.abs(example - images[index] / 255).max()
        assert distance == pytest.approx(result.distance[index], abs=1e-6)


VERSION_1 = Path(__file__).parent / "version-1"


@pytest.fixture
def saved_directory(tmp_path):
    return shutil.copytree(VERSION_1, tmp_path / "run")


def test_loaded_result_equals_original(tmp_path):
    result = run_evaluation(predict_step_label, make_images(107, 100, 200), [0, 0, 0], out=tmp_path)
    loaded = pinprick.load(tmp_path)
    assert (loaded.run.header, loaded.run.records) == (result.run.header, result.run.records)
    assert (str(loaded), loaded.to_dict()) == (str(result), result.to_dict())
    assert (tmp_path / "report.html").is_file()


def test_truncated_last_record_is_ignored(saved_directory):
    with (saved_directory / "records.jsonl").open("ab") as file:
        file.write('{"index":0,"id":"猫'.encode()[:-1])
    assert pinprick.load(saved_directory).run.records == pinprick.load(VERSION_1).run.records


@pytest.mark.parametrize(
    ("file_name", "content", "message"),
    [
        ("run.json", '{"format_version": 2}', "version 2"),
        ("run.json", "[]", "damaged"),
        ("records.jsonl", "{}\n", "damaged at line 1"),
        ("records.jsonl", "", "no record of image 0"),
        ("sent.txt", "many", "damaged"),
        ("examples/000000.png", "", "000000.png is missing or damaged"),
    ],
)
def test_corrupt_file_is_named_in_error(saved_directory, file_name, content, message):
    (saved_directory / file_name).write_text(content)
    with pytest.raises(InputError, match=message):
        np.asarray(pinprick.load(saved_directory).adversarial)


def test_directory_with_unrelated_files_is_refused(tmp_path):
    (tmp_path / "unrelated.txt").write_text("draft")
    for output_directory in (tmp_path, tmp_path / "unrelated.txt"):
        with pytest.raises(InputError, match=r"other files|Cannot keep"):
            run_evaluation(predict_step_label, make_images(107), out=output_directory)
    with pytest.raises(InputError, match="holds no run"):
        pinprick.load(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["draft"]


def test_non_utf8_names_are_saved_and_resumed(tmp_path):
    non_utf8_name = os.fsdecode(b"caf\xe9")
    image_directory, output_directory = tmp_path / non_utf8_name, tmp_path / f"{non_utf8_name}-run"
    (image_directory / non_utf8_name).mkdir(parents=True)
    Image.fromarray(make_images(107)[0, 0]).save(
        image_directory / non_utf8_name / f"{non_utf8_name}.png"
    )

    def predict_names(batch):
        return np.array(["caf\\xe9", non_utf8_name])[predict_step_label(batch)]

    for _ in range(2):
        result = run_evaluation(predict_names, image_directory, out=output_directory)
    loaded = pinprick.load(output_directory)
    assert loaded.success.all()
    assert (loaded.run.header.data.name, loaded.run.records) == (
        str(image_directory),
        result.run.records,
    )
    for text in (str(loaded), loaded.to_markdown(), json.dumps(loaded.to_dict())):
        assert b"caf" in text.encode()
    assert b"caf" in loaded.to_csv(tmp_path / "images.csv").read_bytes()
