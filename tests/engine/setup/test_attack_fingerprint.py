"""The fingerprint covers all code and data that a custom attack uses, and nothing else."""

import sys

import pytest

from pinprick.attacks import registry
from pinprick.engine.setup.attack_fingerprint import fingerprint_attack
from pinprick.errors import InputError
from tests.engine.step_models import make_images, predict_step_label, run_evaluation

ATTACK_SOURCE = """
from functools import partial
import numpy as np
import attack_dependency

budget = 100
log = []
call_count = 0
stride = 1
WIDTHS = [2, 4]

def add_offset(image, levels=3):
    return image + levels * stride / 255

class Base:
    @staticmethod
    def get_scale():
        return 5

class Perturber(Base):
    rate = 6
    def __call__(self, image):
        return add_offset(image) * self.get_scale() * self.rate

def make_shift(offset):
    return lambda image: image + offset

shift_image = make_shift(7)
bound_offset = partial(add_offset, levels=8)
transforms = {"flip": lambda image: 12 - image}
perturber = Perturber()
perturber.radius = 13

def search_custom(task, rng):
    global call_count
    call_count += 1
    log.append(task.budget)  # a comment
    flipped = transforms["flip"](task.image)
    for step in [perturber(shift_image(bound_offset(flipped))) for _ in WIDTHS]:
        yield np.clip(step + attack_dependency.get_bias(), 0, 1)

def get_unused_value():
    return 9
"""
DEPENDENCY_SOURCE = "def get_bias():\n    return 10\n"


@pytest.fixture
def write_attack(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(sys, "path", [*sys.path])

    def write_source(old="", new=""):
        assert old in ATTACK_SOURCE + DEPENDENCY_SOURCE
        (tmp_path / "custom_attack.py").write_text(ATTACK_SOURCE.replace(old, new))
        (tmp_path / "attack_dependency.py").write_text(DEPENDENCY_SOURCE.replace(old, new))
        sys.modules.pop("attack_dependency", None)
        return f"{tmp_path / 'custom_attack.py'}:search_custom"

    yield write_source
    sys.modules.pop("attack_dependency", None)


@pytest.mark.parametrize(
    ("old", "new", "expected_change"),
    [
        ("stride = 1", "stride = 2", True),
        ("[2, 4]", "[2, 5]", True),
        ("levels=3", "levels=4", True),
        ("image + levels", "image - levels", True),
        ("return 5", "return 6", True),
        ("rate = 6", "rate = 7", True),
        ("make_shift(7)", "make_shift(8)", True),
        ("levels=8", "levels=9", True),
        ("return 10", "return 11", True),
        ("12 - image", "11 - image", True),
        ("radius = 13", "radius = 14", True),
        ("0, 1)", "0, 2)", True),
        ("budget = 100", "budget = 200", False),
        ("# a comment", "# another", False),
        ("return 9", "return 10", False),
        ("log = []", "log = [1]", False),
        ("call_count = 0", "call_count = 3", False),
    ],
)
def test_fingerprint_changes_only_when_used_code_changes(write_attack, old, new, expected_change):
    original_fingerprint = fingerprint_attack(registry.get_attack(write_attack()))
    assert (
        fingerprint_attack(registry.get_attack(write_attack(old, new))) != original_fingerprint
    ) == expected_change


def test_resume_is_refused_after_attack_code_changes(write_attack, tmp_path):
    output_directory = tmp_path / "run"
    first_result = run_evaluation(
        predict_step_label, make_images(107), attack=write_attack(), out=output_directory
    )
    assert (
        run_evaluation(
            predict_step_label, make_images(107), attack=write_attack(), out=output_directory
        ).run.records
        == first_result.run.records
    )
    with pytest.raises(InputError, match="differs in its attack code"):
        run_evaluation(
            predict_step_label,
            make_images(107),
            attack=write_attack("image + levels", "image - levels"),
            out=output_directory,
        )
