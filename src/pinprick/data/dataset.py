"""The input (`DataOptions`) and the output (`Dataset`) of data loading."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, field_validator

from pinprick.labels import Label
from pinprick.pixels import Layout, Pixels
from pinprick.threat import Mask


class DataOptions(BaseModel):
    """Properties of the data that cannot always be inferred from it."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    layout: Literal["nchw", "nhwc", "nhw"] | None = None
    size: tuple[PositiveInt, PositiveInt] | None = None
    channels: PositiveInt | None = None
    bit_depth: int | None = Field(None, ge=8, le=16)
    image_key: str | None = None
    label_key: str | None = None

    @field_validator("size", mode="before")
    @classmethod
    def _parse_size(cls, size: Any) -> Any:
        if not hasattr(size, "__index__") and not isinstance(size, str):
            return size
        match = re.fullmatch(r"\s*(\d+)\s*(?:[xX\u00d7,]\s*(\d+)\s*)?", str(size))
        if match is None:
            raise ValueError("write one side, such as 224, or height and width, such as 128x188")
        return match[1], match[2] or match[1]


@dataclass(frozen=True)
class Dataset:
    name: str
    """The path as the user passed it, or a type name such as "array"."""
    ids: Sequence[str]
    """Unique and platform-independent: a relative file name, or the row index."""
    load_image: Callable[[int], Pixels]
    """Image i as contiguous (C, H, W) at the attacked size: uint8 if it is on the 8-bit grid or
    queries are 8-bit, else float32 in [0, 1]. Thread-safe. Raises `InputError` for a bad file."""
    layout: Layout
    labels: Sequence[Label] | None = None
    """Class indices if the labels are numeric or a class list is known; otherwise class names."""
    targets: Sequence[Label] | None = None
    notices: list[str] = field(default_factory=list)
    """Conversions that were applied to the input. `load_image` may append to the list."""
    bit_depth: int = 8
    """Of the integer pixels: the `bit_depth` option, else that of the first image."""
    mask_name: str | None = None
    load_mask: Callable[[int], Mask | None] = lambda _: None
    """Image i's mask at the attacked size, if there is a `mask_name`. Thread-safe."""
