"""A reader's input (`ReadContext`) and its output before preprocessing (`ImageSource`)."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from pinprick.data.dataset import DataOptions
from pinprick.pixels import Layout, Pixels

type Normalization = tuple[Sequence[float], Sequence[float]]

FILE_LAYOUT = Layout("nhwc", "uint8", 255, on_disk=True)

_SAMPLE_SIZE = 64
_NOTICE_LOCK = threading.Lock()


@dataclass(frozen=True)
class ReadContext:
    options: DataOptions
    needs_labels: bool
    """False if the `labels` argument overrides the labels in the data."""
    needs_targets: bool
    normalization: Normalization | None = None
    """The `mean` and `std` options, with which already normalized arrays are restored."""
    notices: list[str] = field(default_factory=list)

    def add_notice(self, notice: str) -> None:
        with _NOTICE_LOCK:
            if notice not in self.notices:
                self.notices.append(notice)


@dataclass(frozen=True)
class LabelColumn:
    """One unparsed label or target per image."""

    values: Any
    describe_location: Callable[[int], str]
    """The location of value i, for error messages: "labels.csv, line 7"."""
    class_names: Sequence[str] | None = None
    """The data's own name for each class index."""

    @classmethod
    def from_rows(
        cls, values: Any, name: str, class_names: Sequence[str] | None = None
    ) -> "LabelColumn":
        return cls(values, lambda row: f"{name}, row {row}", class_names)


@dataclass(frozen=True)
class ImageSource:
    ids: Sequence[str]
    read_image: Callable[[int], Pixels]
    """Image i as (C, H, W) at its stored size: uint8, unscaled uint16, or float32 in [0, 1].
    May be a view."""
    layout: Layout = FILE_LAYOUT
    labels: LabelColumn | None = None
    targets: LabelColumn | None = None
    has_uniform_shape: bool = False
    is_reordered: bool = False
    """The input's order is random, so nothing else can be paired with the images by position."""
    read_channel_count: Callable[[int], int] | None = None
    """The channel count of image i, if that is faster to read than the image."""


def create_row_ids(row_count: int) -> list[str]:
    return [str(row) for row in range(row_count)]


def sample_rows(row_count: int) -> list[int]:
    """Evenly spaced row indices, to infer properties of the data without reading every image."""
    if row_count <= _SAMPLE_SIZE:
        return list(range(row_count))
    return [step * (row_count - 1) // (_SAMPLE_SIZE - 1) for step in range(_SAMPLE_SIZE)]
