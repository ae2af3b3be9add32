"""What a worker receives of the user's code."""

import pickle
import sys
from importlib import import_module

from pinprick.attacks.registry import get_attack
from pinprick.parallel.serialization import pickle_own_code, pickle_value


def test_function_keeps_globals_that_the_caller_assigned(tmp_path, monkeypatch):
    (tmp_path / "user_model.py").write_text("weight = 1\ndef predict(x): return weight * x\n")
    monkeypatch.syspath_prepend(tmp_path)
    module = import_module("user_model")
    module.weight = 5
    pickled = pickle_value(module.predict)
    del sys.modules["user_model"]
    assert pickle.loads(pickled)(2) == 10


def test_own_code_includes_built_in_attacks_only():
    assert pickle.loads(pickle_own_code(get_attack("square"))) is get_attack("square")
    assert pickle_own_code(get_attack(lambda task, rng: None)) is None
