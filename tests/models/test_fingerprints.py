"""A fingerprint depends only on source tokens and explicit values."""

import runpy

import pytest

from pinprick.models.fingerprints import compute_fingerprint, fingerprint_code
from pinprick.models.preprocessing import InputTransform


def load_model(tmp_path, source, name="model.py"):
    (tmp_path / name).write_text(source)
    return runpy.run_path(tmp_path / name)["model"]


def test_function_is_hashed_by_its_tokens(tmp_path):
    model = load_model(tmp_path, "def model(x):  # comment\n\n  return x+1\n")
    tokens = "def model ( x ) : \n <indent> return x + 1 \n <dedent>".split(" ")  # noqa: SIM905
    assert fingerprint_code(model) == compute_fingerprint(*tokens)


@pytest.mark.parametrize(
    ("edited_source", "is_equal"),
    [
        ("other, model, budget = lambda x: 0, lambda x: x + 1, 200", True),
        ("\n\nmodel = lambda x: x + 1", True),
        ("model = (lambda: lambda x: x + 1)()", True),
        ("other, model, budget = lambda x: x + 1, lambda x: x + 2, 100", False),
        ("model = lambda x: x - 1", False),
    ],
)
def test_lambda_is_hashed_without_the_rest_of_its_line(tmp_path, edited_source, is_equal):
    first = load_model(tmp_path, "other, model, budget = lambda x: x, lambda x: x + 1, 100")
    second = load_model(tmp_path, edited_source, "edited.py")
    assert (fingerprint_code(first) == fingerprint_code(second)) == is_equal


def test_source_modified_after_import_is_not_hashed_for_the_loaded_function(tmp_path):
    stale = load_model(tmp_path, "def model(x):\n    return x + 1\n")
    current = load_model(tmp_path, "def model(x):\n    return x - 1\n")
    assert fingerprint_code(stale) != fingerprint_code(current)


def test_functions_without_source_are_hashed_by_bytecode():
    first, duplicate, other = (eval(f"lambda x: x {operator} 1") for operator in "++-")
    assert fingerprint_code(first) == fingerprint_code(duplicate) != fingerprint_code(other)


def test_objects_are_not_hashed_by_repr():
    with pytest.raises(TypeError, match="explicit field values"):
        compute_fingerprint([InputTransform()])
