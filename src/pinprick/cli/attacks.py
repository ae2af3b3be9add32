"""The command that describes attacks."""

import inspect
from typing import TYPE_CHECKING, Annotated, Literal, TypeAliasType, get_args, get_origin

import typer

from pinprick.cli.base import CommandResult

if TYPE_CHECKING:
    from pinprick.attacks.protocol import Attack

_CAPABILITY_COLUMNS = ("needs", "norms", "targeted", "--minimize")


def describe_attacks(
    name: Annotated[
        str | None,
        typer.Argument(
            metavar="NAME",
            help="A built-in attack, or your own as file.py:object.",
            show_default=False,
        ),
    ] = None,
) -> CommandResult:
    """List each attack's requirements and capabilities, or describe one with its options."""
    from pinprick.attacks import registry
    from pinprick.report.text import format_columns, join_lines, join_paragraphs

    if name is not None:
        return CommandResult(_format_description(registry.get_attack(name)))
    attacks = [registry.get_attack(name) for name in registry.BUILT_IN]
    return CommandResult(
        join_paragraphs(
            format_columns(
                [
                    ("attack", *_CAPABILITY_COLUMNS),
                    *((a.name, *_format_capabilities(a)) for a in attacks),
                ]
            ),
            format_columns([(attack.name, attack.summary) for attack in attacks]),
            join_lines(
                [
                    f"auto, the default, is {registry.AUTO}, or {registry.GRADIENT_AUTO} with "
                    f"--access gradients, or {registry.SPARSE_AUTO} under l0 and patch.",
                    "A donor is a starting image classified as the target; see --donors.",
                    "For an attack's method and options: pinprick attacks NAME",
                ]
            ),
        )
    )


def _format_capabilities(attack: "Attack") -> tuple[str, ...]:
    query_access = "scores" if attack.needs_scores else "labels"
    access = "gradients" if attack.needs_gradients else query_access
    targeted = "with a donor" if attack.needs_donor else "yes"
    return (
        f"{access}, a surrogate" if attack.needs_surrogate else access,
        ", ".join(attack.norms),
        targeted if attack.targeted else "no",
        "no" if attack.fixed_radius else "yes",
    )


def _format_description(attack: "Attack") -> str:
    from pinprick.attacks.options import get_option_parameters
    from pinprick.report.text import format_columns, join_lines, join_paragraphs

    options = [
        (name, _format_default(p), _format_allowed_values(p.annotation))
        for name, p in get_option_parameters(attack).items()
    ]
    return join_paragraphs(
        join_lines(
            f"{attack.name}: {inspect.getdoc(attack.search) or 'no description'}".split("\n")
        ),
        format_columns(list(zip(_CAPABILITY_COLUMNS, _format_capabilities(attack), strict=True))),
        "Options, set with --option KEY=VALUE:" if options else "It has no options.",
        format_columns([("option", "default", "values"), *options]) if options else "",
    )


def _format_default(parameter: inspect.Parameter) -> str:
    if parameter.default is parameter.empty:
        return "(required)"
    return "(automatic)" if parameter.default is None else str(parameter.default)


def _format_allowed_values(annotation: object) -> str:
    """Describe the command-line values that `annotation` accepts."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if isinstance(annotation, TypeAliasType):
        return _format_allowed_values(annotation.__value__)
    if origin is Literal:
        return ", ".join(
            _format_allowed_values(value) if isinstance(value, TypeAliasType) else str(value)
            for value in arguments
        )
    if origin is Annotated:
        return _format_allowed_values(arguments[0])
    if origin in (tuple, list):
        return "a list"
    if arguments:
        return " or ".join(
            _format_allowed_values(part) for part in arguments if part is not type(None)
        )
    type_names = {int: "an integer", float: "a number", bool: "true, false", str: "text"}
    return type_names.get(annotation, "") if isinstance(annotation, type) else ""
