"""What the coordinator and a worker send each other. They alternate, and the coordinator begins."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pinprick.attacks.surrogates import PrototypeHead
from pinprick.engine.search.sequence import ImageInput
from pinprick.errors import ModelError
from pinprick.labels import Reply
from pinprick.pixels import Image, Pixels
from pinprick.runs.image_store import EncodedImage
from pinprick.runs.journal import JournalEntry, SavedReplies
from pinprick.runs.schema import Record
from pinprick.settings import Settings


class Setup(NamedTuple):
    """The first message. The answer is `Ready` or an `InputError`."""

    config: bytes
    """A pickled `WorkerConfig`."""
    overrides: dict[str, Any]
    """The fields of that config that differ between workers."""
    model_fingerprint: str
    attack_names: Sequence[str]
    """Built-in attacks, whose modules are imported in advance."""


class Ready(NamedTuple):
    runtime: str | None


class Predict(NamedTuple):
    """Queries that the coordinator has counted. The answer is their replies or an exception."""

    batch: Pixels


class Encode(NamedTuple):
    """The answer is one `EncodedImage` for each image."""

    images: Sequence[Pixels | int]
    image_loader: bytes | None
    """The pickled `Dataset.load_image`, for images that are given by index."""


class SearchConfig(NamedTuple):
    """What a worker needs for one search pass."""

    sequence: bytes
    """A pickled `AttackSequence`."""
    purpose: str
    settings: Settings
    shape: tuple[int, int, int]
    image_loader: bytes | None
    calibration_images: Pixels | None
    """For the search copy, if the worker opens one."""
    surrogate_heads: Sequence[PrototypeHead | None]
    segment_path: Path | None = None
    """The worker's own journal. Without it, replies are sent to the coordinator."""
    count_line: tuple[Path, int] | None = None
    """Where the worker writes its query count before each batch."""


class Assignment(NamedTuple):
    image: ImageInput
    """Without donors and surrogates, and without pixels if the worker has an image loader."""
    saved_replies: SavedReplies
    donor_count: int


class SharedBatch(NamedTuple):
    """Candidates in the worker's shared memory, for a model in the coordinator's process."""

    size: int
    dtype: str
    is_search: bool


class Grant(NamedTuple):
    """Starts a search in an idle worker, or answers its `Report`."""

    assignments: Sequence[Assignment] = ()
    config: SearchConfig | None = None
    lease: int = 0
    """Queries that are counted already, and that the worker may send until its next report."""
    delay: float = 0.0
    """If the lease was refused, the seconds to wait before requesting it again."""
    donor: Image | None = None
    replies: Sequence[Sequence[Reply]] | ModelError = ()
    """To the `SharedBatch`, in consecutive parts."""


class Stop:
    """Answers a `Report` in place of a `Grant`. An idle worker answers with an exception."""


class Report(NamedTuple):
    """A worker's results since its last report, and its requests. It ends the current lease."""

    outcomes: Sequence[tuple[Record, Pixels | EncodedImage | None]]
    journal_entries: list[JournalEntry]
    sent_count: int
    """In this search pass."""
    lease_range: tuple[int, int]
    """The minimum and the preferred size of the next lease."""
    needs_images: bool
    pause_seconds: float = 0.0
    donor_key: tuple[int, int] | None = None
    """An image index, and an index into its donors."""
    batch: SharedBatch | None = None
    seconds: Sequence[float] | None = None
    """In the model and in each surrogate. Set only in the last report before the worker idles."""
    error: BaseException | None = None
