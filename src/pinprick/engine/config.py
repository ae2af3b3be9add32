"""The inputs of a run, which no stage changes."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from pinprick.attacks import registry
from pinprick.attacks.options import ConfiguredAttack
from pinprick.attacks.surrogates import Surrogate, SurrogateNetwork
from pinprick.engine.search.known_examples import KnownExamples
from pinprick.engine.setup.attack_fingerprint import fingerprint_user_code
from pinprick.engine.setup.sampling import Sample
from pinprick.errors import InputError
from pinprick.labels import Reply
from pinprick.models.base import DERIVED_COPIES, Model
from pinprick.runs.journal import JournalKey
from pinprick.runs.run import Run
from pinprick.runs.schema import AttackChoice, OutputKind
from pinprick.settings import Settings
from pinprick.threat import Goal, Threat


@dataclass(frozen=True)
class RunConfig:
    """What the user asked for. It holds no image and no model."""

    settings: Settings
    attacks: Sequence[ConfiguredAttack]
    attack_choices: list[AttackChoice]
    """The attacks as the header records them."""
    classes: Sequence[str] | None
    targets: Literal["given", "random"] | None
    has_surrogates: bool
    search_on: str | None
    command: list[str] | None
    bit_depth: int | None
    """Of data deeper than 8 bits, if queries are rounded to it."""
    model_options: dict[str, Any]
    """Those that shape the model's replies, as JSON values."""
    sends_jpeg: bool = False

    @property
    def targeted(self) -> bool:
        return self.targets is not None

    @property
    def adds_untargeted(self) -> bool:
        """The gate's figure always includes the untargeted attack at eps."""
        return self.settings.fail_under is not None and (self.targeted or self.settings.minimize)

    @cached_property
    def goal(self) -> Goal:
        return self.settings.create_goal(fingerprint_user_code)

    def create_threat(self, has_scores: bool = True) -> Threat:
        """Raises `InputError` if the model or an attack does not support the threat model."""
        access = self.settings.resolve_access(has_scores)
        if access != "label" and not has_scores:
            raise InputError(
                f"access={access!r}: the model returns labels only, or output='labels' is set. "
                "Use --access label."
            )
        threat = self.settings.create_threat(self.targeted, access, self.bit_depth)
        self.goal.check_compatibility(self.targeted, access, has_scores)
        threat = replace(threat, goal=self.goal, jpeg=self.sends_jpeg)
        for attack, _ in self.attacks:
            registry.check_compatibility(attack, threat, self.has_surrogates)
        if self.has_surrogates and not any(registry.can_use_surrogates(a) for a, _ in self.attacks):
            names = ",".join(attack.name for attack, _ in self.attacks)
            raise InputError(
                f"surrogates have no effect on attack={names!r}. Leave them out, or use "
                "attack='auto'."
            )
        return threat


@dataclass(frozen=True)
class RunModels:
    """The model under test and its auxiliary models, all open."""

    model: Model
    surrogates: Sequence[SurrogateNetwork] = ()
    search_copy: Model | None = None
    open_gradient_model: Callable[[OutputKind, bool], AbstractContextManager[Any]] | None = None
    """Takes what the clean pass detects: the output kind, and whether the model is randomised."""
    fitted_surrogates: dict[str, list[Surrogate]] = field(default_factory=dict)
    """By the fingerprint of their heads' examples, so that a resume or a sweep fits them once."""

    def list_auxiliary_fingerprints(self, search_on: str | None) -> list[str]:
        """A derived copy is left out: it follows from the model, and its calibration may grow."""
        supplied = (
            [self.search_copy] if self.search_copy and search_on not in DERIVED_COPIES else []
        )
        return [s.fingerprint for s in self.surrogates] + [copy.fingerprint for copy in supplied]


@dataclass(frozen=True)
class SweepState:
    """What the cells of a sweep share. They all test the same sample on the same model."""

    weaker_runs: Sequence[Run]
    """The earlier cells whose threat model this cell's contains."""
    clean_replies: dict[JournalKey, Reply]
    """Filled by the first cell's clean pass, and read by the others."""


@dataclass(frozen=True)
class RunData:
    """The images of a run."""

    sample: Sample
    donors: Sample | None = None
    known_examples: KnownExamples = field(default_factory=KnownExamples)
    sweep: SweepState | None = None
