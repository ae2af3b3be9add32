"""Convert the engine's batch to a model's input array."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from pinprick.errors import InputError
from pinprick.models.options import ModelOptions
from pinprick.pixels import InputSize, Pixels, to_float, to_uint8

TRANSFORM_OPTIONS = ("mean", "std", "channels_last", "pixel_range", "channel_order")


@dataclass(frozen=True)
class InputTransform:
    """Reorders channels, scales to `pixel_range`, normalizes, transposes, then casts."""

    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    pixel_range: int = 1
    channels_last: bool = False
    dtype: str = "float32"
    rank: int = 4
    """Rank 3 drops the channel axis of grayscale images; rank 2 flattens each image."""
    channel_order: str = "rgb"
    has_alpha: bool = False
    """The input has four channels. Images without an alpha channel receive an opaque one."""

    @classmethod
    def from_options(cls, options: ModelOptions) -> Self:
        return cls(
            options.mean or (0.0,),
            options.std or (1.0,),
            options.pixel_range or 1,
            bool(options.channels_last),
            channel_order=options.channel_order or "rgb",
        )

    @property
    def identity(self) -> bytes:
        """The field values for fingerprints. Saved runs contain hashes of this exact text."""
        return (
            f"Feed(mean={self.mean!r}, std={self.std!r}, top={self.pixel_range}, "
            f"channels_last={self.channels_last}, dtype={self.dtype!r}, rank={self.rank})"
            + ("" if self.channel_order == "rgb" else self.channel_order)
        ).encode()

    @property
    def has_normalization(self) -> bool:
        return any(self.mean) or any(value != 1 for value in self.std)

    @property
    def channel_count(self) -> int | None:
        """The channel count that `mean` and `std` imply, or None if both are scalars."""
        count = max(len(self.mean), len(self.std))
        return count if count > 1 else None

    def resolve_input_size(self, declared_size: InputSize) -> InputSize:
        if self.channel_order == "bgr" and not self.has_alpha:
            if declared_size.channels not in (None, 3):
                raise InputError(
                    "Leave out the option channel_order='bgr': the model's input has "
                    f"{declared_size.channels} channels, not 3."
                )
            declared_size = replace(declared_size, channels=3)
        if self.channel_count is None or declared_size.channels == self.channel_count:
            return declared_size
        if declared_size.channels is not None:
            raise InputError(
                f"mean={self.mean} and std={self.std} are for {self.channel_count} channels, but "
                f"the model's input has {declared_size.channels}. Pass one value per channel."
            )
        return InputSize(self.channel_count, declared_size.height, declared_size.width)

    def __call__(self, batch: Pixels) -> NDArray[Any]:
        """May overwrite `batch`."""
        if self.has_alpha and batch.shape[1] != 4:
            colors, white = batch, 255 if batch.dtype == np.uint8 else 1
            batch = np.full((len(batch), 4, *batch.shape[2:]), white, batch.dtype)
            batch[:, :3] = colors
        if self.channel_order == "bgr":
            batch = batch[:, [2, 1, 0, 3][: batch.shape[1]]]
        if self.dtype != "uint8":
            values = self._scale_and_normalize(batch)
        elif self.has_normalization:
            values = np.rint(self._scale_and_normalize(batch))
        else:
            values = to_uint8(batch)
        if self.channels_last:
            values = values.transpose(0, 2, 3, 1)
        if self.rank == 3:
            values = values.reshape(len(batch), *batch.shape[2:])
        elif self.rank == 2:
            values = values.reshape(len(batch), -1)
        return np.ascontiguousarray(values, dtype=self.dtype)

    def _scale_and_normalize(self, batch: Pixels) -> NDArray[Any]:
        if self.pixel_range == 1:
            values = to_float(batch)
        elif batch.dtype == np.uint8:
            values = batch.astype(np.float32)
        else:
            values = batch * np.float32(self.pixel_range)
        if self.has_normalization:
            values -= np.array(self.mean, np.float32)[:, None, None]
            values /= np.array(self.std, np.float32)[:, None, None]
        return values
