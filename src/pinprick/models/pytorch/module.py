"""The model adapter for a `torch.nn.Module`."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from pinprick.errors import InputError
from pinprick.labels import Reply
from pinprick.models.base import InputAdjustedError, Model
from pinprick.models.fingerprints import compute_fingerprint
from pinprick.models.options import ModelOptions
from pinprick.models.outputs import OutputConverter, wrap_model_errors
from pinprick.models.pytorch.network import (
    Network,
    PreprocessedModule,
    select_device,
    use_device,
    use_evaluation_mode,
    use_full_precision,
)
from pinprick.pixels import InputSize, Pixels


def open_network(network: Network, options: ModelOptions) -> Model:
    if options.runtime in ("auto", "torch"):
        return ModuleModel(network, options)

    from pinprick.models.onnx.model import LazyExportModel
    from pinprick.models.pytorch.export import ExportError, export_network

    def export_graph(input_size: InputSize, path: Path) -> None:
        try:
            export_network(replace(network, input_size=input_size), path)
        except ExportError as error:
            raise InputError(
                f"Leave out runtime={options.runtime!r} for {network.name}: {error}"
            ) from None

    model = LazyExportModel(export_graph, options)
    model.name, model.input_size = network.name, network.input_size
    model.network, model.is_self_contained = network, network.is_self_contained
    model.fingerprint = compute_fingerprint(network.fingerprint, options.precision)
    return model


class ModuleModel(Model):
    """Calls the module as a `torch.no_grad()` evaluation loop does; `close` restores its state."""

    def __init__(self, network: Network, options: ModelOptions) -> None:
        self.name, self.fingerprint = network.name, network.fingerprint
        self.input_size, self.classes = network.input_size, network.classes
        self.network, self.is_self_contained = network, network.is_self_contained
        self._min_batch_size, self.max_batch_size = network.batch_size_range
        self._is_min_batch_size_known = network.is_self_contained
        device = select_device(network.module, options.device)
        self.runtime = "PyTorch" if device.type == "cpu" else f"PyTorch ({device})"
        self._module = PreprocessedModule(network, device, is_counted=True)
        self.is_accelerated = device.type != "cpu"
        self._upload_batch = BatchUploader(device)
        self._parse_output = OutputConverter()

        with ExitStack() as stack:
            stack.enter_context(use_evaluation_mode(network.module))
            stack.enter_context(use_device(network.module, device))
            if options.threads:
                stack.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(options.core_count)
            self._exit_stack = stack.pop_all()

        self._batch_dependent_layer = _find_batch_dependent_layer(network.module)
        if self._batch_dependent_layer is not None:
            # Otherwise a prediction would depend on which other candidates share its batch.
            self.max_batch_size, self.runtime = 1, f"{self.runtime} at batch size 1"

    def predict_batch(self, batch: Pixels) -> Sequence[Reply]:
        return self.start_batch(batch)()

    def start_batch(self, batch: Pixels) -> Callable[[], Sequence[Reply]]:
        with wrap_model_errors(), torch.no_grad(), use_full_precision():
            if len(batch) == 1 and not self._is_min_batch_size_known:
                replies = self._detect_min_batch_size(batch)
                return lambda: replies
            return self._start_padded(batch, self._min_batch_size)

    def _start_padded(self, batch: Pixels, min_batch_size: int) -> Callable[[], Sequence[Reply]]:
        images, image_count = self._upload_batch(batch), len(batch)
        if image_count < min_batch_size:
            images = images[torch.arange(min_batch_size).clamp(max=image_count - 1)]
        input_shape, output = tuple(images.shape), self._module(images)
        if not getattr(output, "is_cuda", False):
            # Parsed at once, since the module's next call may overwrite its output.
            replies = self._parse_output(output, input_shape)[:image_count]
            return lambda: replies
        # Queued behind this batch's kernels alone, so it does not wait for the next batch.
        host_output = output.detach().to("cpu", non_blocking=True)
        copied = torch.cuda.current_stream(output.device).record_event()

        def wait_for_replies() -> Sequence[Reply]:
            with wrap_model_errors():
                copied.synchronize()
                return self._parse_output(host_output, input_shape)[:image_count]

        return wait_for_replies

    def _detect_min_batch_size(self, batch: Pixels) -> Sequence[Reply]:
        """Predict one image, duplicated if necessary, as when softmax(dim=1) follows squeeze()."""
        try:
            replies = self._start_padded(batch, self._min_batch_size)()
        except (IndexError, ValueError, RuntimeError) as error:
            if self._batch_dependent_layer is not None:
                # Duplicates have zero variance, so every image would get the same prediction.
                raise InputError(
                    f"{self.name} must run at batch size 1, because its layer "
                    f"{self._batch_dependent_layer!r} normalizes with batch statistics, but it "
                    f"raised {type(error).__name__}: {error}. Use track_running_stats=True, or "
                    "pass a function that appends a fixed reference batch to each image."
                ) from error
            if self._min_batch_size > 1:
                self._min_batch_size = 1  # Padding did not help, so the cause is another.
                raise
            self._min_batch_size = 2
            raise InputAdjustedError(error) from error
        self._is_min_batch_size_known = True
        return replies

    def close(self) -> None:
        self._exit_stack.close()


def _find_batch_dependent_layer(module: Any) -> str | None:
    """Return the name of a BatchNorm layer that uses batch statistics in its current mode."""
    return next(
        (
            name
            for name, layer in module.named_modules()
            if isinstance(layer, torch.nn.modules.batchnorm._BatchNorm)
            and (layer.training or layer.running_mean is None)
        ),
        None,
    )


class BatchUploader:
    """Copies batches to `device` in their own dtype: uint8 is a quarter the size of float32."""

    def __init__(self, device: Any) -> None:
        self._device = device
        self._copy_stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def __call__(self, batch: Pixels) -> Any:
        source = torch.from_numpy(batch)
        if self._copy_stream is None:
            return source.to(self._device)
        # PyTorch caches pinned buffers, and reuses one only after its transfer has ended.
        pinned = torch.empty(source.shape, dtype=source.dtype, device="cpu", pin_memory=True)
        # Unlike `copy_`, NumPy wakes no OpenMP threads, which would spin on the workers' cores.
        pinned.numpy()[...] = batch
        compute_stream = torch.cuda.current_stream(self._device)
        with torch.cuda.stream(self._copy_stream):
            images = pinned.to(self._device, non_blocking=True)
        compute_stream.wait_stream(self._copy_stream)
        images.record_stream(compute_stream)
        return images
