from pathlib import Path

import pytest

from pinprick.attacks import registry
from pinprick.attacks.options import get_option_parameters


def test_attack_list_shows_requirements(invoke_cli):
    table = invoke_cli("attacks").stdout.split("\n\n")[0].splitlines()[1:]
    rows = {row.split()[0]: " ".join(row.split()[1:]) for row in table}
    assert list(rows) == list(registry.BUILT_IN)
    assert rows["square"] == "scores linf, l2 yes no"
    assert rows["boundary"] == "labels l2 with a donor yes"
    assert rows["apgd"].startswith("gradients ")


@pytest.mark.parametrize("name", registry.BUILT_IN)
def test_attack_description_lists_every_option(invoke_cli, name):
    attack, output = registry.get_attack(name), invoke_cli(f"attacks {name}").stdout
    assert attack.summary in output
    assert all(f"\n  {option} " in output for option in get_option_parameters(attack))


def test_custom_attack_docstring_is_printed_verbatim(invoke_cli):
    Path("custom.py").write_text(
        "from typing import Literal\n"
        "def search(task, rng, *, mode: Literal['a', 'b'] = 'a', size: int):\n"
        '    """Reads x[i] and [/bold]."""\n'
        "    yield task.image\n"
    )
    output = " ".join(invoke_cli("attacks custom.py:search").stdout.split())
    assert "Reads x[i] and [/bold]." in output
    assert output.endswith("mode a a, b size (required) an integer")


def test_option_values_are_resolved_through_type_aliases(invoke_cli):
    Path("aliased.py").write_text(
        "from typing import Annotated, Literal\n"
        "type Mode = Literal['a', 'b']\n"
        "type Count = Annotated[int, 'positive']\n"
        "def search(task, rng, *, mode: Literal[Mode, 'c'] = 'a', size: Count | None = None):\n"
        "    yield task.image\n"
    )
    output = " ".join(invoke_cli("attacks aliased.py:search").stdout.split())
    assert output.endswith("mode a a, b, c size (automatic) an integer")


def test_unknown_attack_error_lists_built_in_attacks(invoke_cli):
    assert "hopskipjump" in invoke_cli("attacks nope", status=2).stderr
