"""Attack lookup by name, and compatibility checks against a threat model."""

from importlib import import_module
from typing import Any

from pinprick.attacks.protocol import Attack
from pinprick.errors import InputError
from pinprick.imports import import_object
from pinprick.threat import NORMS, NormName, Threat

AUTO = "weave"
SPARSE_AUTO = "sparse"
GRADIENT_AUTO = "cascade"

# Attack name to module path. Modules are imported lazily, because some import SciPy.
BUILT_IN = {
    "weave": "weave",
    "sparse": "sparse",
    "bayes": "bayes",
    "square": "published.square",
    "sparse-rs": "published.sparse_rs",
    "opt": "published.opt",
    "sign-opt": "published.sign_opt",
    "sign-opt-fft": "published.sign_opt",
    "boundary": "published.boundary",
    "hopskipjump": "published.hopskipjump",
    "rays": "published.rays",
    "adba": "published.adba",
    "dpattack": "published.dpattack",
    "cgba": "published.cgba",
    "gfcs": "published.gfcs",
    "bases": "published.bases",
    "cascade": "gradient.search",
    "apgd": "gradient.search",
}


def get_attack(spec: Any, access: str | None = None, norm: NormName = "linf") -> Attack:
    """Resolve a built-in name, a `file.py:object` path, an `Attack` or a search function.

    `access` and `norm` only decide which attack "auto" selects.
    """
    if isinstance(spec, str):
        query_name = SPARSE_AUTO if NORMS[norm].is_sparse else AUTO
        auto_name = GRADIENT_AUTO if access == "gradients" else query_name
        name = auto_name if spec == "auto" else spec
        if name in BUILT_IN:
            module = import_module(f"pinprick.attacks.{BUILT_IN[name]}")
            return getattr(module, name.replace("-", "_"))
        if ":" in name:
            spec = import_object(name)
    if isinstance(spec, Attack):
        return spec
    if callable(spec):
        return Attack(spec, getattr(spec, "__name__", type(spec).__name__))
    raise InputError(
        f"attack={spec!r}: unknown attack. Choose from auto, {', '.join(BUILT_IN)}, "
        "or pass a custom attack as file.py:object."
    )


def can_crop_to_mask(attack: Attack) -> bool:
    """Whether `attack` ignores `task.mask`, and is known to work on any rectangle of an image."""
    is_published = BUILT_IN.get(attack.name, "").startswith(("published", "bayes"))
    return (
        is_published
        and attack is get_attack(attack.name)
        and not (attack.needs_surrogate or "patch" in attack.norms)
    )


def can_use_surrogates(attack: Attack) -> bool:
    """A custom attack may read `task.surrogates`, and a gradient attack falls back to `AUTO`."""
    is_custom = attack.name not in BUILT_IN or attack is not get_attack(attack.name)
    return is_custom or attack.name == AUTO or attack.needs_surrogate or attack.needs_gradients


def find_incompatibility(attack: Attack, threat: Threat, has_surrogates: bool) -> str | None:
    """Return the reason why `attack` cannot run under `threat`, or None if it can."""
    if threat.norm not in attack.norms:
        return f"does not support norm={threat.norm!r}"
    if threat.targeted and not attack.targeted:
        return "does not support targeted runs (--targets)"
    if attack.needs_gradients and threat.access != "gradients":
        return f"requires access='gradients', but this run has access={threat.access!r}"
    if attack.needs_scores and threat.access == "label":
        return f"requires scores, but this run has access={threat.access!r}"
    if attack.needs_surrogate and not has_surrogates:
        return "requires a surrogate model (--surrogate)"
    if attack.fixed_radius and threat.minimize:
        return "searches at a fixed radius and does not support minimize=True"
    return None


def check_compatibility(attack: Attack, threat: Threat, has_surrogates: bool) -> None:
    """If `attack` cannot run under `threat`, raise `InputError` listing the attacks that can."""
    if has_surrogates and threat.is_sparse and attack.name in BUILT_IN:
        raise InputError(
            f"surrogates have no effect on attack={attack.name!r} under norm={threat.norm!r}. "
            "Leave them out."
        )
    if reason := find_incompatibility(attack, threat, has_surrogates):
        compatible_names = [
            name
            for name in BUILT_IN
            if not find_incompatibility(get_attack(name), threat, has_surrogates)
        ]
        raise InputError(
            f"attack={attack.name!r} {reason}. Compatible attacks: {', '.join(compatible_names)}."
        )
