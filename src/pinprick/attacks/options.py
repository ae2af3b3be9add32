"""Attack options: the parameters of a search function after `task` and `rng`."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from pydantic import ConfigDict, ValidationError, create_model

from pinprick.attacks.protocol import Attack
from pinprick.errors import InputError


class ConfiguredAttack(NamedTuple):
    attack: Attack
    options: dict[str, Any]
    """The validated value of every option, including defaults."""


def get_option_parameters(attack: Attack) -> dict[str, inspect.Parameter]:
    positional_names = ("model", "tasks", "rngs") if attack.needs_gradients else ("task", "rng")
    try:
        signature = inspect.signature(attack.search)
        bound_arguments = signature.bind_partial(*positional_names).arguments
    except (TypeError, ValueError):
        raise InputError(
            f"attack={attack.name!r}: invalid signature. "
            f"The search function must accept ({', '.join(positional_names)}), "
            "followed by any options."
        ) from None
    return {
        name: _resolve_annotation(attack, parameter)
        for name, parameter in signature.parameters.items()
        if name not in bound_arguments
        and parameter.kind in (parameter.KEYWORD_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    }


def _resolve_annotation(attack: Attack, parameter: inspect.Parameter) -> inspect.Parameter:
    """Evaluate one string annotation; the others may use names imported under `TYPE_CHECKING`."""
    if not isinstance(parameter.annotation, str):
        return parameter
    namespace = getattr(inspect.unwrap(attack.search), "__globals__", {})
    try:
        return parameter.replace(annotation=eval(parameter.annotation, namespace))
    except NameError:
        return parameter.replace(annotation=parameter.empty)


def configure_attacks(
    attacks: Sequence[Attack], options: Mapping[str, Any]
) -> list[ConfiguredAttack]:
    """Assign each option to every attack that declares it.

    A qualified key such as `square.loss` applies only to the named attack.
    """
    unused_keys = set(options)
    configured_attacks = []
    for attack in attacks:
        overrides = {}
        for name in get_option_parameters(attack):
            for key in (name, f"{attack.name}.{name}"):
                if key in options:
                    overrides[name] = options[key]
                    unused_keys.discard(key)
        configured_attacks.append(ConfiguredAttack(attack, _validate_options(attack, overrides)))
    if unused_keys:
        valid_options = "; ".join(
            f"{attack.name} has {', '.join(get_option_parameters(attack)) or 'none'}"
            for attack in attacks
        )
        raise InputError(
            f"Unknown attack option {min(unused_keys)!r}. Valid options: {valid_options}."
        )
    return configured_attacks


def _validate_options(attack: Attack, overrides: dict[str, Any]) -> dict[str, Any]:
    fields: dict[str, Any] = {
        name: (
            _infer_option_type(parameter),
            ... if parameter.default is parameter.empty else parameter.default,
        )
        for name, parameter in get_option_parameters(attack).items()
    }
    config = ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False)
    try:
        return dict(create_model("Options", __config__=config, **fields)(**overrides))
    except ValidationError as error:
        first_error = error.errors()[0]
        name = str(first_error["loc"][0])
        raise InputError(
            f"Invalid option {name}={overrides.get(name)!r} for attack={attack.name!r}: "
            f"{first_error['msg']}."
        ) from None


def _infer_option_type(parameter: inspect.Parameter) -> Any:
    """Return the annotation, or else the default's type, used to parse command-line strings."""
    if parameter.annotation is not parameter.empty:
        return parameter.annotation
    option_types: dict[type, Any] = {bool: bool, int: int | float, float: float}
    return option_types.get(type(parameter.default), Any)
