"""The saved form of a run. A change that old runs do not fit needs a new format version."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, TypeAdapter

from pinprick.labels import Label
from pinprick.pixels import Layout
from pinprick.threat import Criterion, Goal, Threat

FORMAT_VERSION = 1
FINGERPRINT_VERSION = 2
"""Version 1 hashed the bytecode of Python code; version 2 hashes its source."""

type Status = Literal["fooled", "not_found", "wrong_when_clean", "not_attacked", "error"]
type OutputKind = Literal["labels", "logits", "probabilities"]


class _FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True)


# A run holds these two for every image, and a Pydantic model is five times as large.
@dataclass(frozen=True, slots=True, kw_only=True)
class Attempt:
    """One attack on one image."""

    attack: str
    status: Status
    queries: int = 0
    """Up to and including the query that fooled; without a success, all that were spent."""
    spent: int = 0
    """All attack queries. More than `queries` only when minimising."""
    surplus: int = 0
    """Candidates that followed the successful one in the same stack."""
    verification: int = 0
    forward_passes: int = 0
    backward_passes: int = 0
    """Of a gradient attack, through the differentiable model."""
    distance: float | None = None
    """Of the closest adversarial example, even beyond eps."""
    label: Label | None = None
    """The model's label for that image."""
    digest: str | None = None
    """Of that image's pixels, in hexadecimal."""
    trace: list[tuple[int, float]] = field(default_factory=list)
    """(query number, distance) each time a closer adversarial example was found."""
    wrong_label_seen: bool = False
    """Any wrong label inside the ball, which in a targeted run need not be a success."""
    repeats: int = 0
    """How often the saved example was queried again."""
    inconsistent: bool = False
    """The model gave one image two different labels."""
    message: str | None = None
    invalid_reply: bool = False
    """The error was a reply that is no class, so a resume does not reuse this image's replies."""
    notes: dict[str, Any] = field(default_factory=dict)
    """From the attack: "latent" (the Bayes attack's, as nested lists), "donor" (one was used)."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Record:
    """One image. With several attacks, the properties give the worst case for the model."""

    index: int
    """The position in the data set, which also names the image's files in the run."""
    id: str
    digest: str
    """Of the clean pixels, in hexadecimal."""
    label: Label | None
    """The true label or, where the data has none, the clean prediction."""
    prediction: Label | None
    """None if the clean pass got no answer, and -1 if the model abstained."""
    target: Label | None = None
    status: Status
    attempts: list[Attempt] = field(default_factory=list)
    untargeted_attempts: list[Attempt] = field(default_factory=list)
    """The same attacks, untargeted and at eps. A gated run that is targeted or minimising adds
    them for each image on which its own attacks saw no wrong label."""
    message: str | None = None
    """Why the status is "error" or "not_attacked"."""
    mask_digest: str | None = None
    """Of the image's mask as (H, W) booleans, in hexadecimal."""

    @property
    def clean_correct(self) -> bool:
        return self.prediction is not None and self.status != "wrong_when_clean"

    def create_criterion(self, goal: Goal) -> Criterion:
        assert self.label is not None
        return Criterion(self.label, self.target, goal)

    @property
    def failed(self) -> bool:
        """A resumed run tries such an image again."""
        return "error" in (self.status, *(attempt.status for attempt in self.attempts))

    @property
    def queries(self) -> int:
        return sum(attempt.queries for attempt in self.attempts)

    @property
    def closest(self) -> Attempt | None:
        """The attempt with the closest adversarial example; a success's is the saved example."""
        found = [attempt for attempt in self.attempts if attempt.distance is not None]
        return min(found, key=lambda a: (a.status != "fooled", a.distance), default=None)

    @property
    def wrong_label_seen(self) -> bool:
        return any(a.wrong_label_seen for a in (*self.attempts, *self.untargeted_attempts))


RECORD = TypeAdapter(Record)


class QueryCounts(_FrozenModel):
    """Every image that was sent, by purpose."""

    clean: int = 0
    """The clean pass, donors included."""
    probes: int = 0
    """Repeated queries, to detect whether the model is randomised or has changed."""
    attack: int = 0
    surplus: int = 0
    verification: int = 0
    untargeted: int = 0
    """Everything sent for `Record.untargeted_attempts`."""
    retries: int = 0
    """Sent, but without an answer that a record uses: failed calls and interrupted work."""
    search_copy: int = 0
    """Attack queries that went to the `search_on` copy, and so are not in `total`."""
    forward_passes: int = 0
    backward_passes: int = 0
    """Of the gradient attacks. They are not queries, so they are not in `total`."""

    @property
    def total(self) -> int:
        return sum(
            self.model_dump(exclude={"search_copy", "forward_passes", "backward_passes"}).values()
        )


class Source(_FrozenModel):
    name: str
    fingerprint: str


class MaskSummary(_FrozenModel):
    name: str
    coverage: float
    """The mean fraction of an image's pixels that may change."""


class AttackChoice(_FrozenModel):
    name: str
    version: int = 1
    options: dict[str, Any] = {}
    fingerprint: str | None = None
    """Of the code of a user's own attack."""


class SurrogateHeads(_FrozenModel):
    """What the heads that map surrogates to the model's classes are fitted on."""

    examples: list[tuple[int, int | str]]
    """Images under test, each as its index and the model's prediction."""
    donor_examples: list[tuple[int, int | str]]
    class_count: int | None
    fingerprint: str


class Header(_FrozenModel):
    format_version: int = FORMAT_VERSION
    fingerprint_version: int = 1
    created: str
    versions: dict[str, str]
    command: list[str] | None = None
    """The arguments that repeat the run, without credentials; None for in-memory inputs."""

    model: Source
    model_options: dict[str, Any] = {}
    """The given options that shape the model's replies, such as `mean` and `std`."""
    runtime: str
    output: OutputKind
    """How the model's replies were read."""
    two_class_score: bool = False
    """The model gives one score per image."""
    classes: list[str] | None = None
    has_unlisted_classes: bool = False
    """The model does not tell its class count, and `classes` names only those of the data."""
    integers_are_names: bool = False
    """A label-only model's integers are entries of `classes`, not indices into it."""
    randomised: bool = False
    search_on: str | None = None
    surrogates: list[str] = []
    surrogate_heads: SurrogateHeads | None = None
    companions: list[str] | None = None
    """The fingerprints of the surrogates, then of a search copy that the user supplied."""

    data: Source
    data_size: int | None = None
    """The images in the data set, of which `limit` takes a sample."""
    shape: tuple[int, int, int]
    """(C, H, W) as attacked."""
    layout: Layout
    has_labels: bool
    indices: list[int]
    """The images under test, in data set order. Each has one record."""
    targets: Literal["given", "random"] | None = None
    donors: Source | None = None
    donor_indices: list[int] = []
    known_examples: list[Source] = []

    threat: Threat
    mask: MaskSummary | None = None
    attacks: list[AttackChoice]
    budget: int
    """Per image and attack."""
    seed: int
    sample_seed: int | None = None
    """Chooses the images, their order as donors, and random targets. None means `seed`."""

    queries: QueryCounts = QueryCounts()
    check_passes: int = 0
    """The forward passes that checked the differentiable model before the attack."""
    seconds: float = 0.0
    model_seconds: float = 0.0
    """Wall-clock time during which the model had a call in flight."""
    surrogate_seconds: float = 0.0
    notices: list[str] = []
    """How the input was read."""
    warnings: list[str] = []
    """What may make the figures mislead."""

    def get_sample_seed(self) -> int:
        return self.seed if self.sample_seed is None else self.sample_seed


def recount_queries(header: Header, records: Sequence[Record], sent: int) -> Header:
    """The header with its counts taken from the records. The rest of `sent` is retries."""
    attempts = [attempt for record in records for attempt in record.attempts]
    untargeted = [attempt for record in records for attempt in record.untargeted_attempts]
    searched = sum(attempt.spent for attempt in attempts)
    surplus = sum(attempt.surplus for attempt in attempts)
    untargeted_searched = sum(attempt.spent + attempt.surplus for attempt in untargeted)
    counts = {"verification": sum(attempt.verification for attempt in attempts), "retries": 0}
    counts["untargeted"] = sum(attempt.verification for attempt in untargeted)
    for name in ("forward_passes", "backward_passes"):
        counts[name] = sum(getattr(attempt, name) for attempt in (*attempts, *untargeted))
    counts["forward_passes"] += header.check_passes
    if header.search_on is None:
        counts |= {"attack": searched, "surplus": surplus}
        counts["untargeted"] += untargeted_searched
    else:
        counts["search_copy"] = searched + surplus + untargeted_searched
    used = header.queries.model_copy(update=counts)
    queries = used.model_copy(update={"retries": max(0, sent - used.total)})
    return header.model_copy(update={"queries": queries})
