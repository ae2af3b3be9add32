"""The attack protocol: the task, the candidates yielded and the answers received."""

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from pinprick.attacks.surrogates import Surrogate
from pinprick.labels import Label
from pinprick.pixels import Image, Pixels
from pinprick.threat import NormName, Threat

type Scores = NDArray[np.floating] | Mapping[Label, float]
"""Logits, indexed by label. Probabilities are converted to log-probabilities."""


class Answer(NamedTuple):
    fooled: bool
    """Whether the candidate is adversarial, regardless of its distance."""
    label: Label
    scores: Scores | None = None
    """None with `access="label"`, as is `margin`."""
    margin: float | None = None
    """The margin loss in logits; negative if the candidate is adversarial.

    Untargeted: the true class's logit minus the largest other logit.
    Targeted: the largest other logit minus the target class's logit.
    """


type Search = Generator[Pixels, Any, None]
"""Yields one (C, H, W) candidate and receives an `Answer`, or yields an (n, C, H, W) batch of
independent candidates and receives a list of n answers. Candidates are uint8, or floats on the
[0, 1] scale, which the engine clips and quantizes. The engine closes the generator when the attack
succeeds or the query budget is exhausted."""

SUSPEND: Pixels = np.empty(0, np.uint8)
"""Yielded in place of a candidate, it lets the searches of other images advance first, so that
their surrogate gradients can share a batch. It costs no query, and the answer is None."""


@dataclass(frozen=True)
class Task:
    image: Image
    """Read-only float32 (C, H, W) in [0, 1]."""
    label: Label
    target: Label | None
    threat: Threat
    budget: int
    donors: Sequence[Image] = ()
    """Images that the model classifies as `target`, loaded lazily on indexing."""
    surrogates: Sequence[Surrogate] = ()
    notes: dict[str, Any] = field(default_factory=dict)
    """Metadata (numbers, strings or small arrays) saved with the closest adversarial example, as a
    shallow copy from when that example was yielded. Reassign values; do not mutate them."""
    mask: NDArray[np.bool_] | None = None
    """(H, W), True where pixels may change. None allows all."""


class GradientModel(Protocol):
    """The attacked model as a PyTorch function."""

    device: Any
    is_randomized: bool

    def compute_logits(self, images: Any) -> Any:
        """Map a float32 (n, C, H, W) tensor in [0, 1] to float32 logits (n, classes >= 2).

        The result is differentiable if the model allows, and logit-like even if the network
        returns probabilities or one score.
        """


class GradientOutcome(NamedTuple):
    """A gradient attack's result for one image."""

    candidates: Sequence[Pixels]
    """For the engine to query in order and verify. Empty if no point looked adversarial."""
    forward_count: int
    backward_count: int
    masking: str | None
    """The sign of gradient masking, such as "zero gradients", if one was detected."""


@dataclass(frozen=True)
class Attack:
    """A search function with its capabilities and requirements."""

    search: Callable[..., Any]
    """`search(task, rng, **options) -> Search`. With `needs_gradients`, it is instead
    `search(model, tasks, rngs, **options) -> list[GradientOutcome]`, for tasks of one threat."""
    name: str
    norms: tuple[NormName, ...] = ("linf", "l2", "l1", "l0", "patch")
    targeted: bool = True
    """Whether it supports targeted runs."""
    needs_scores: bool = False
    needs_donor: bool = False
    """Whether a targeted run requires an image of the target class for initialization."""
    needs_surrogate: bool = False
    fixed_radius: bool = False
    """Whether it searches only at radius `eps`, which excludes `minimize=True`."""
    paced_by_budget: bool = False
    """Whether its schedule depends on `task.budget`, which prevents resuming with a larger one."""
    version: int = 1
    """Incremented whenever its candidates change, so a resumed run never mixes two versions."""
    needs_gradients: bool = False

    @property
    def summary(self) -> str:
        return (self.search.__doc__ or "").strip().partition("\n")[0]


def attack(name: str, **traits: Any) -> Callable[[Callable[..., Any]], Attack]:
    """Return a decorator that wraps a search function in an `Attack` with the fields `traits`.

    Parameters after `task` and `rng` are attack options, validated against their annotations.
    """
    return lambda search: Attack(search, name, **traits)
