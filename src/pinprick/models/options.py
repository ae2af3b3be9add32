"""Options for a model's input transform and runtime."""

import os
import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    FiniteFloat,
    NonNegativeInt,
    PositiveInt,
    model_validator,
)

from pinprick.errors import InputError


def _parse_number_list(value: Any) -> Any:
    if isinstance(value, str):
        return value.strip("[]() ").replace(",", " ").split()
    if hasattr(value, "reshape"):
        return value.reshape(-1).tolist()
    return [value] if isinstance(value, int | float) else value


def _parse_integer(value: Any) -> Any:
    return int(value) if isinstance(value, str) else value


def _check_device(device: str) -> str:
    if not re.fullmatch(r"cpu|mps|cuda(:(0|[1-9][0-9]?))?", device):
        raise ValueError("choose 'cpu', 'cuda', 'cuda:N' for GPU number N, or 'mps' (PyTorch only)")
    return device


_ChannelValues = Annotated[
    tuple[FiniteFloat, ...], BeforeValidator(_parse_number_list), Field(min_length=1)
]


class ModelOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    mean: _ChannelValues | None = None
    std: _ChannelValues | None = None
    channels_last: bool | None = None
    pixel_range: Annotated[Literal[1, 255], BeforeValidator(_parse_integer)] | None = None
    """None is the range that an ONNX file declares, or else 1."""
    channel_order: Literal["rgb", "bgr"] | None = None
    """None is the order that an ONNX file declares, or else "rgb"."""
    device: Annotated[str, AfterValidator(_check_device)] | None = None
    runtime: Literal["auto", "torch", "onnx", "openvino"] = "auto"
    precision: Literal["float32", "bf16"] = "float32"
    threads: PositiveInt | None = None
    onnx_output: str | None = None
    fixed_batch_size: PositiveInt | None = None
    """The one batch size that a function or module accepts. Smaller batches are padded."""
    tag: NonNegativeInt | str | None = None
    """The name or index of the multi-label output to evaluate as a binary classifier."""

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        mean, std = self.mean or (0.0,), self.std or (1.0,)
        if min(std) <= 0:
            raise ValueError(f"std={std}: every value must be above 0")
        if len(mean) != len(std) and 1 not in (len(mean), len(std)):
            raise ValueError(f"mean has {len(mean)} values and std has {len(std)}")
        if self.pixel_range != 255 and max(mean) > 1:
            raise ValueError(f"mean={mean} is on the 0 to 255 scale; set pixel_range=255")
        if self.pixel_range == 255 and 0 < max(mean) < 1 and max(std) < 1:
            raise ValueError(
                f"mean={mean} and std={std} are on the 0 to 1 scale; set pixel_range=1"
            )
        if self.precision == "bf16" and self.runtime != "openvino":
            raise ValueError("precision='bf16' requires runtime='openvino'")
        if self.runtime == "openvino" and self.on_gpu:
            raise ValueError(f"runtime='openvino' is CPU-only; leave out device={self.device!r}")
        return self

    @property
    def normalization(self) -> tuple[tuple[float, ...], tuple[float, ...]] | None:
        """`mean` and `std` in RGB order, if either is given."""
        step = -1 if self.channel_order == "bgr" else 1
        mean, std = (self.mean or (0.0,))[::step], (self.std or (1.0,))[::step]
        return (mean, std) if self.mean or self.std else None

    @property
    def on_gpu(self) -> bool:
        return self.device not in (None, "cpu")

    @property
    def core_count(self) -> int:
        cpu_count = (
            len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        )
        return min(cpu_count or 1, self.threads or cpu_count or 1)

    @property
    def graph_concurrency(self) -> int:
        """Concurrent calls to an ONNX graph. On a GPU, two overlap transfer with computation."""
        return 2 if self.on_gpu else self.core_count

    @property
    def graph_runtime(self) -> str:
        """The name of the runtime that executes an ONNX graph, for the summary."""
        if self.runtime == "openvino":
            return "OpenVINO (bf16)" if self.precision == "bf16" else "OpenVINO"
        return f"ONNX Runtime ({self.device})" if self.on_gpu else "ONNX Runtime"

    def reject_options(self, *names: str, reason: str) -> None:
        """Raise `InputError` if an option in `names` is set, since it would have no effect."""
        for name in names:
            if (value := getattr(self, name)) != type(self).model_fields[name].default:
                raise InputError(f"Leave out the option {name}={value!r}: {reason}.")
