"""A run's header, records and images, as statistics and reports read them."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from pinprick.labels import ABSTAIN, Label
from pinprick.pixels import Pixels
from pinprick.runs.schema import Header, Record


class ImageStore(Protocol):
    """(C, H, W) pixels by `Record.index`. Raises `InputError` for a missing or damaged file."""

    def load_original(self, index: int) -> Pixels: ...

    def load_example(self, index: int) -> Pixels:
        """Only for a record whose status is "fooled"."""

    def load_near_miss(self, index: int) -> Pixels:
        """The closest adversarial example of a "not_found" record, which lies beyond eps."""


@dataclass(frozen=True)
class Run:
    header: Header
    records: list[Record]
    """One for each of `header.indices`, in that order."""
    images: ImageStore
    directory: Path | None = None

    def with_write_failure(self, message: str) -> "Run":
        """Add a warning that a file could not be written; it is not saved with the run."""
        warnings = [*self.header.warnings, f"{message} Free some space, then run the same command."]
        return replace(self, header=self.header.model_copy(update={"warnings": warnings}))

    def get_class_name(self, label: Label) -> str:
        if label == ABSTAIN:
            return "(abstention)"
        classes = self.header.classes
        if isinstance(label, int) and classes is not None and 0 <= label < len(classes):
            return classes[label]
        return str(label)
