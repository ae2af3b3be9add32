import json
import pickle
import zipfile

import numpy as np
import pytest
import torch

from pinprick.errors import InputError
from pinprick.models import ModelOptions, open_model
from pinprick.pixels import InputSize
from tests.models.pytorch.helpers import compute_expected_scores, save_pt2


def edit_archive(path, edits):
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in entries.items():
            archive.writestr(name, edits.get(name.partition("/")[2], bytes)(content))


@pytest.mark.parametrize("dynamic", [True, False])
def test_pt2_matches_the_module(module, uint8_images, tmp_path, dynamic):
    path = save_pt2(module.eval(), tmp_path / "model.pt2", dynamic)
    model = open_model(path, ModelOptions(device="cpu"))
    assert (model.input_size, model.max_batch_size) == (InputSize(3, 8, 10), 64 if dynamic else 4)
    for batch_size in (1, 4):
        expected = compute_expected_scores(module, uint8_images[:batch_size])
        np.testing.assert_allclose(
            model.predict_batch(uint8_images[:batch_size]), expected, atol=1e-5
        )
    model.close()


def test_pt2_exported_in_training_mode_is_rejected(module, tmp_path):
    with pytest.raises(InputError, match="training mode"):
        open_model(save_pt2(module, tmp_path / "model.pt2"))


class PrintOnUnpickle:
    def __reduce__(self):
        return print, ("unpickled",)


def test_pt2_content_is_never_unpickled_or_evaluated(module, tmp_path, capsys):
    path = save_pt2(module.eval(), tmp_path / "model.pt2")
    original = path.read_bytes()
    edit_archive(path, {"data/sample_inputs/model.pt": lambda _: pickle.dumps(PrintOnUnpickle())})
    assert open_model(path).max_batch_size == 64

    def mark_pickled(content):
        config = json.loads(content)
        config["config"]["0.weight"]["use_pickle"] = True
        return json.dumps(config)

    def add_call(content):
        return content.replace(b'"expr_str": "', b'"expr_str": "print(1) or ')

    for edits, expected_message in (
        ({"data/weights/model_weights_config.json": mark_pickled}, "pickle"),
        ({"models/model.json": add_call}, "more than arithmetic"),
    ):
        path.write_bytes(original)
        edit_archive(path, edits)
        with pytest.raises(InputError, match=expected_message):
            open_model(path)
    assert capsys.readouterr().out == ""


def test_state_dict_with_pt2_suffix_is_rejected(module, tmp_path):
    torch.save(module.state_dict(), tmp_path / "model.pt2")
    with pytest.raises(InputError, match="no exported program"):
        open_model(tmp_path / "model.pt2")
