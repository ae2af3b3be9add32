"""The command-line options match the Python API."""

import inspect
import re
import shlex
from typing import Literal, get_args, get_origin

import pytest
import typer

import pinprick
from pinprick import api, verify
from pinprick.cli import app, options
from pinprick.models import ModelOptions
from pinprick.models.remote import EndpointOptions
from pinprick.session import OPTION_GROUPS

FIELDS = {name: field for group in OPTION_GROUPS for name, field in group.model_fields.items()}
PARAMETERS = {
    name: parameter
    for name, parameter in inspect.signature(api.evaluate).parameters.items()
    if name not in ("model", "images", "progress", "keywords")
}
RUN_OPTIONS = {o.name: o for group in options.RUN_GROUPS for o in options.build_options(group)}
SINGULAR_FLAGS = {"surrogates": "surrogate", "headers": "header", "options": "option"}


def get_flags(command):
    parameters = typer.main.get_command(app).commands[command].params
    return {p.name: p.opts[0] for p in parameters if p.opts[0].startswith("--")}


def get_choices(annotation):
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for part in get_args(annotation) for choice in get_choices(part)]


def test_run_has_an_option_for_each_evaluate_keyword():
    expected = {
        name: "--" + SINGULAR_FLAGS.get(name, name).replace("_", "-")
        for name in FIELDS | PARAMETERS
    }
    assert get_flags("run") == expected | {
        "as_json": "--json",
        "markdown": "--markdown",
        "junit": "--junit",
    }


def test_verify_has_an_option_for_each_verify_keyword():
    keywords = {*verify.SETTINGS, *ModelOptions.model_fields, *EndpointOptions.model_fields}
    assert get_flags("verify").keys() == keywords | {"transfer", "as_json"}


def test_help_defaults_and_choices_match_the_api():
    for name, option in RUN_OPTIONS.items():
        default = (PARAMETERS.get(name) or FIELDS[name]).default
        documented_defaults = re.findall(r"Default: (\S+)\.$", option.help)
        if default is None or isinstance(default, bool | tuple):
            assert documented_defaults == [], name
        else:
            assert list(map(type(default), documented_defaults)) == [default], name
        for choice in get_choices(FIELDS[name].annotation) if name in FIELDS else []:
            assert str(choice) in option.help, name


def test_only_passed_options_are_forwarded(invoke_cli, monkeypatch):
    calls = []

    def record_call(*arguments, progress, **keywords):
        calls.append((arguments, keywords))
        raise pinprick.InputError("Call recorded.")

    monkeypatch.setattr(api, "evaluate", record_call)
    invoke_cli(
        "run m d --seed 0 --no-binary --minimize --option a=b=c --option x.y=2 --surrogate s1 "
        "--surrogate s2 --header 'A: 1' --header 'B: 2'",
        status=2,
    )
    expected = {"seed": 0, "binary": False, "minimize": True, "options": {"a": "b=c", "x.y": "2"}}
    assert calls == [
        (("m", "d"), expected | {"surrogates": ["s1", "s2"], "headers": ["A: 1", "B: 2"]})
    ]


def test_saved_command_reproduces_a_python_call(invoke_cli):
    keywords = {"mean": [0.0], "std": 1.0, "channels_last": False, "size": (28, 28), "seed": 3}
    keywords |= {"attack": ["square", "rays"], "options": {"square.fraction": 0.2}}
    original = pinprick.evaluate(
        "model.onnx", "images.npz", eps=0.2, limit=6, budget=15, **keywords
    )
    invoke_cli(shlex.join(original.run.header.command[1:]) + " --out again")
    assert pinprick.load("again").run.records == original.run.records


@pytest.mark.parametrize(
    "command", ["", "demo", "run", "sweep", "attacks", "report", "compare", "verify"]
)
def test_help_has_usage_and_no_type_markers(invoke_cli, command):
    text = invoke_cli(f"{command} --help").stdout
    assert "Usage:" in text
    assert not re.findall(r"\{[A-Z.]+\}|<\w+>|\.{4}", text)
