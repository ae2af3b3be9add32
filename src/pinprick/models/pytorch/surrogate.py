"""A PyTorch network as a surrogate: its logits and input gradients, computed in batches."""

import copy
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from pinprick.errors import InputError
from pinprick.models.options import ModelOptions
from pinprick.models.pytorch.gradients import GradientModel, enable_autograd
from pinprick.models.pytorch.network import Network, PreprocessedModule, set_evaluation_mode
from pinprick.pixels import Image

type Vector = NDArray[np.float32]

_RELU_TEMPERATURE = 0.35
_GPU_BATCH_SIZE, _MAX_CPU_BATCH_SIZE = 32, 8
_CPU_BATCH_PIXELS = 2**15
"""On a CPU, a batch of larger images is no faster than its images one by one."""


@dataclass
class _GradientRequest:
    image: Image
    weigh: Callable[[Vector], Vector]
    transform: Vector | None
    gradient: Image | None = None


class TorchSurrogate:
    """Differentiates a copy of a user's module, since the original may be the model under test.

    Batches are padded to one size: kernels round differently for each size, and a gradient must
    not depend on which other images are being attacked.
    """

    def __init__(
        self, network: Network, options: ModelOptions, tag_index: int | None, is_checkpoint: bool
    ) -> None:
        self.name, self.fingerprint = network.name, network.fingerprint
        self.input_size = network.input_size
        self.seconds = 0.0
        """Wall-clock time spent in the network."""
        self._options, self._is_probed = options, False
        self._pending_requests: dict[bool, list[_GradientRequest]] = {False: [], True: []}
        with torch.inference_mode(False):
            try:
                module = network.module
                module = module if network.is_self_contained else copy.deepcopy(module)
            except Exception as error:
                raise InputError(
                    f"The surrogate {self.name} could not be copied: {error}"
                ) from error
            set_evaluation_mode(module.requires_grad_(False))
            self._model = GradientModel(replace(network, module=module), options, tag_index)
            self._device, self._approximate_module = self._model.device, None
            if is_checkpoint and tag_index is None:
                self._approximate_module = _create_approximate_module(network, self._device)
        self._model.min_batch_size, self._max_batch_size = network.batch_size_range

    def compute_logits(self, images: Sequence[Image]) -> Vector:
        """Return the (n, classes) logits of `images`."""
        size, rows = self._choose_batch_size(images[0]), []
        with self._measure_time(), torch.no_grad():
            for start in range(0, len(images), size):
                part = images[start : start + size]
                logits = self._run_network(self._create_batch(part, size), is_approximate=True)
                rows.append(logits[: len(part)].numpy(force=True))
        return np.concatenate(rows)

    def submit_gradient(
        self, image: Image, weigh: Callable[[Vector], Vector], transform: Vector | None = None
    ) -> Callable[[], Image]:
        """Return a function that gives the input gradient of `weigh(logits) @ logits`.

        Its first call computes all pending gradients. `transform` is a (2, 3) affine matrix that
        resamples `image`. Such a gradient serves transfer and need not be exact, so a checkpoint
        computes it with smoothed ReLU derivatives, and in bfloat16 if the device has it.
        """
        request = _GradientRequest(image, weigh, transform)
        pending = self._pending_requests[transform is not None]
        pending.append(request)

        def get_gradient() -> Image:
            size = self._choose_batch_size(image)
            while request.gradient is None:
                requests, pending[:size] = pending[:size], []
                self._compute_gradients(requests, size)
            return request.gradient

        return get_gradient

    def _compute_gradients(self, requests: Sequence[_GradientRequest], size: int) -> None:
        transforms = [r.transform for r in requests if r.transform is not None]
        with self._measure_time():
            inputs = batch = self._create_batch([r.image for r in requests], size).requires_grad_()
            if transforms:
                grid = functional.affine_grid(
                    self._create_batch(transforms, size), batch.shape, align_corners=False
                )
                batch = functional.grid_sample(batch, grid, align_corners=False)
            logits = self._run_network(batch, is_approximate=bool(transforms))
            if not logits.requires_grad:
                raise InputError(f"The surrogate {self.name} must return differentiable scores.")
            rows = logits.numpy(force=True).copy()
            weights = [request.weigh(row) for request, row in zip(requests, rows, strict=False)]
            (gradients,) = torch.autograd.grad(logits, inputs, self._create_batch(weights, size))
            arrays = gradients[: len(requests)].contiguous().numpy(force=True)
        for request, gradient in zip(requests, arrays, strict=True):
            request.gradient = gradient

    @contextmanager
    def _measure_time(self) -> Iterator[None]:
        start_time = time.perf_counter()
        with enable_autograd(self._options):
            yield
        self.seconds += time.perf_counter() - start_time

    def _choose_batch_size(self, image: Image) -> int:
        height, width = self._get_input_sides(image.shape)
        cpu_size = min(max(1, _CPU_BATCH_PIXELS // (height * width)), _MAX_CPU_BATCH_SIZE)
        size = cpu_size if self._device.type == "cpu" else _GPU_BATCH_SIZE
        return min(size, self._max_batch_size or size)

    def _get_input_sides(self, shape: Sequence[int]) -> tuple[int, int]:
        return self.input_size.height or shape[-2], self.input_size.width or shape[-1]

    def _create_batch(self, arrays: Sequence[Vector], size: int) -> Any:
        batch = torch.from_numpy(np.array(arrays, np.float32)).to(self._device)
        return torch.cat([batch, batch[-1:].expand(size - len(batch), *batch.shape[1:])])

    def _run_network(self, images: Any, is_approximate: bool) -> Any:
        try:
            batch = self._resize_batch(images)
            if is_approximate and self._approximate_module is not None:
                return self._approximate_module(batch).float()
            if not self._is_probed:
                # A fixed probe image makes the result independent of the attack order.
                probe_image = np.random.default_rng(0).random(batch[:1].shape, np.float32)
                with torch.enable_grad():
                    self._model.probe_network(probe_image, None)
                self._is_probed = True
            return self._model.compute_logits(batch)
        except Exception as error:
            raise InputError(
                f"The surrogate {self.name} failed on an image of shape "
                f"{tuple(images.shape[1:])}: {type(error).__name__}: {error}"
            ) from error

    def _resize_batch(self, batch: Any) -> Any:
        if (sides := self._get_input_sides(batch.shape)) != batch.shape[2:]:
            # Without antialiasing, downsampling would leave many pixels with no gradient.
            batch = functional.interpolate(batch, sides, mode="bilinear", antialias=True)
        if self.input_size.channels not in (None, batch.shape[1]):
            batch = batch.mean(dim=1, keepdim=True).expand(-1, self.input_size.channels, -1, -1)
        return batch


class _SmoothReluFunction(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, inputs: Any, max_value: float | None) -> Any:
        context.save_for_backward(inputs)
        return inputs.clamp(0, max_value)

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        (inputs,) = context.saved_tensors
        return inputs.mul(1 / _RELU_TEMPERATURE).sigmoid_().mul_(gradient), None


class _SmoothRelu(torch.nn.Module):  # type: ignore[misc]
    """A ReLU with a sigmoid as its derivative: which units are active is specific to a network."""

    def __init__(self, max_value: float | None) -> None:
        super().__init__()
        self.max_value = max_value

    def forward(self, inputs: Any) -> Any:
        return _SmoothReluFunction.apply(inputs, self.max_value)


def _supports_bf16(device: Any) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return device.type == "cpu" and any(map(capabilities.get, ("avx512_bf16", "amx_bf16")))


def _create_approximate_module(network: Network, device: Any) -> Any:
    module = copy.deepcopy(network.module).requires_grad_(False)
    for name, child in list(module.named_modules()):
        if type(child) in (torch.nn.ReLU, torch.nn.ReLU6):
            module.set_submodule(name, _SmoothRelu(getattr(child, "max_val", None)))
    dtype = torch.bfloat16 if _supports_bf16(device) else torch.float32
    module.to(device, dtype, memory_format=torch.channels_last)
    preprocessed = PreprocessedModule(replace(network, module=module), device)
    preprocessed.input_dtypes = [dtype]
    return preprocessed
