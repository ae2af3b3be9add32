"""A PyTorch module with its preprocessing, and reversible changes to its mode and device."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch

from pinprick.errors import InputError
from pinprick.models.base import InputAdjustedError
from pinprick.models.outputs import select_main_output
from pinprick.models.preprocessing import InputTransform
from pinprick.pixels import InputSize


@dataclass(frozen=True)
class Network:
    module: Any
    name: str
    fingerprint: str
    transform: InputTransform
    input_size: InputSize
    classes: Sequence[str] | None = None
    class_count: int | None = None
    batch_size_range: tuple[int, int | None] = (1, None)
    """The minimum and maximum batch size that the module accepts."""
    is_self_contained: bool = True
    """False for a user's module, which may have state outside its parameters and buffers."""


class PreprocessedModule(torch.nn.Module):  # type: ignore[misc]
    """Applies `InputTransform` as tensor operations, which support GPUs, export and autograd."""

    def __init__(self, network: Network, device: Any = "cpu", *, is_counted: bool = False) -> None:
        """If `is_counted`, a dtype mismatch raises `InputAdjustedError` and is not retried here."""
        super().__init__()
        self.is_counted = is_counted
        self.module, self.transform, self.training = network.module, network.transform, False
        self.input_dtypes = _list_input_dtypes(network.module)
        constants = {"mean": self.transform.mean, "std": self.transform.std, "uint8_max": (255.0,)}
        for name, values in constants.items():
            self.register_buffer(name, torch.tensor(values, device=device).reshape(-1, 1, 1))

    def forward(self, images: Any) -> Any:
        if self.transform.channel_order == "bgr":
            images = images.flip(1)
        if images.dtype == torch.uint8:
            # CUDA compiles division by a Python scalar to a product, which rounds differently.
            images = images / self.uint8_max if self.transform.pixel_range == 1 else images.float()
        elif self.transform.pixel_range != 1:
            images = images * self.uint8_max
        if self.transform.has_normalization:
            images = (images - self.mean) / self.std
        if self.transform.channels_last:
            images = images.permute(0, 2, 3, 1)
        return select_main_output(self._call_module(images.contiguous()), is_module=True)

    def _call_module(self, images: Any) -> Any:
        """Call the module with the first of `input_dtypes` that it accepts, and keep that dtype."""
        while len(self.input_dtypes) > 1:
            try:
                # The module may modify its input in place before it raises.
                output = self.module(images.to(self.input_dtypes[0], copy=True))
                del self.input_dtypes[1:]
                return output
            except Exception as error:
                # PyTorch has no exception class for a dtype mismatch.
                if "type" not in str(error):
                    raise
                del self.input_dtypes[0]
                if self.is_counted:
                    raise InputAdjustedError(error) from error
        return self.module(images.to(self.input_dtypes[0]))


def _list_input_dtypes(module: Any) -> list[Any]:
    """Return candidate input dtypes in order, since a module may cast its input internally."""
    dtypes = [tensor.dtype for tensor in iter_tensors(module) if tensor.is_floating_point()]
    # float64 represents float32 input exactly, so trying it first cannot lose precision.
    is_double = {parameter.dtype for parameter in module.parameters()} == {torch.float64}
    return list(dict.fromkeys([torch.float64] * is_double + [torch.float32, *dtypes]))


def iter_tensors(module: Any) -> Iterator[Any]:
    return chain(module.parameters(), module.buffers())


def select_device(module: Any, requested: str | None) -> Any:
    if requested is None:
        return next((tensor.device for tensor in iter_tensors(module)), torch.device("cpu"))
    device = validate_device(requested)
    if device.type == "mps" and any(t.dtype == torch.float64 for t in iter_tensors(module)):
        raise InputError(
            f"device={requested!r} does not support the model's float64 tensors. Convert the "
            "model with model.float(), or leave out the option device."
        )
    return device


def validate_device(requested: str) -> Any:
    device = torch.device(requested)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"device={requested!r}: PyTorch detects {torch.cuda.device_count()} CUDA devices. "
            "Install a CUDA build of PyTorch, or leave out the option device."
        )
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise InputError(
            f"device={requested!r}: PyTorch detects no Metal device, which needs macOS on Apple "
            "silicon. Leave out the option device."
        )
    return device


def set_evaluation_mode(module: Any) -> bool:
    """Call `module.eval()`. If that is unsupported, clear the `training` flags and return False."""
    try:
        module.eval()
    except (NotImplementedError, TypeError):
        # Exported programs raise the first; a train() that is a training loop raises the second.
        for submodule in module.modules():
            submodule.training = False
        return False
    return True


@contextmanager
def use_evaluation_mode(module: Any) -> Iterator[None]:
    """Switch to evaluation mode, and restore each submodule's own mode on exit."""
    # A frozen TorchScript module has no `training` attribute.
    original_modes = [
        (item, item.training) for item in module.modules() if hasattr(item, "training")
    ]
    supports_eval = set_evaluation_mode(module)
    try:
        yield
    finally:
        # Parents precede their children, whose modes train() and eval() also set.
        for submodule, was_training in original_modes:
            if supports_eval and submodule.training != was_training:
                (submodule.train if was_training else submodule.eval)()
            submodule.training = was_training


@contextmanager
def use_full_precision() -> Iterator[None]:
    """Disable TF32 and bf16 arithmetic on float32 tensors, and restore the settings on exit."""
    cuda, cudnn, mkldnn = torch.backends.cuda, torch.backends.cudnn, torch.backends.mkldnn
    operations = (cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn)
    with ExitStack() as stack:
        for operation in operations:
            stack.callback(setattr, operation, "fp32_precision", operation.fp32_precision)
        # Reading an older flag raises if it contradicts fp32_precision. The module may read one,
        # so each is changed too, unless the caller's settings already contradict it.
        with suppress(RuntimeError):
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        with suppress(RuntimeError):
            stack.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
            cudnn.allow_tf32 = False
        for operation in operations:
            operation.fp32_precision = "ieee"
        yield


@contextmanager
def use_device(module: Any, device: Any) -> Iterator[None]:
    """Move the module's tensors to `device`, and restore their original storage on exit.

    Copying the module would be simpler, but its hooks and counters must see every query.
    """
    originals = []
    try:
        for tensor in iter_tensors(module):
            if tensor.device != device:
                originals.append((tensor, tensor.data))
                with torch.inference_mode(tensor.is_inference()):
                    tensor.data = tensor.data.to(device)
        yield
    finally:
        for tensor, data in originals:
            # A lazy parameter was empty, and must keep the values that materialized it.
            tensor.data = data if data.numel() else tensor.data.to(data.device)
