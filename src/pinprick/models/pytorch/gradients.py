"""Differentiable logits of a PyTorch network, for gradient attacks and surrogates."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from pinprick.models.options import ModelOptions
from pinprick.models.pytorch.network import (
    Network,
    PreprocessedModule,
    select_device,
    use_full_precision,
)
from pinprick.pixels import Pixels

_HALF_DTYPES = (torch.float16, torch.bfloat16)
_SOFTMAX_NAMES, _SIGMOID_NAMES = {"softmax", "logsoftmax"}, {"sigmoid", "logsigmoid", "expit"}
_PROBABILITY_TOLERANCE = 0.006
"""Accepts probabilities that are rounded to two decimals."""
_MIN_PROBABILITY = 1e-30
"""The derivative of its logarithm is far below the float32 maximum."""
_MIN_LOGIT = -1e9
"""Replaces the -inf of a masked class, which would make losses NaN."""
_CPU_ACTIVATION_BYTES = 2 << 30


@contextmanager
def enable_autograd(options: ModelOptions) -> Iterator[None]:
    """Enable autograd in full float32 precision, even inside `no_grad` or `inference_mode`."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        use_full_precision(),
        ExitStack() as stack,
    ):
        if options.threads:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(options.core_count)
        yield


class _Activation(NamedTuple):
    is_sigmoid: bool
    logits: Any
    """The (n, columns) input of a softmax or sigmoid."""


class _ActivationRecorder(TorchFunctionMode):  # type: ignore[misc]
    """Records the input of each softmax and sigmoid that has one row of values per image.

    With `generator`, random values replace these inputs. With `upcast`, casts to half precision
    become casts to float32.
    """

    def __init__(self, batch_size: int, upcast: bool, generator: Any) -> None:
        super().__init__()
        self.activations: list[_Activation] = []
        self._batch_size, self._upcast, self._generator = batch_size, upcast, generator
        self._replacements: dict[Any, Any] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Covers Tensor.sigmoid_, special.softmax and the aten.softmax.int of exported programs.
        name = getattr(func, "__name__", "").partition(".")[0].replace("_", "")
        name = name.removeprefix("special")
        if self._upcast:
            func = torch.Tensor.float if name in ("half", "bfloat16") else func
            args = tuple(map(_upcast_dtype, args))
            kwargs = {key: _upcast_dtype(value) for key, value in kwargs.items()}
        if (name in _SOFTMAX_NAMES or name in _SIGMOID_NAMES) and args and self._has_rows(args[0]):
            if self._generator is not None:
                noise = 2.5 * torch.randn(args[0].shape, generator=self._generator).to(args[0])
                args = (self._replacements.setdefault(args[0], noise).clone(), *args[1:])
            # The copy survives an in-place activation.
            logits = args[0].reshape(self._batch_size, -1).to(torch.float32, copy=True)
            self.activations.append(_Activation(name in _SIGMOID_NAMES, logits))
        return func(*args, **kwargs)

    def _has_rows(self, tensor: Any) -> bool:
        lengths = [length for length in tensor.shape if length != 1]
        batch_lengths = [self._batch_size] if self._batch_size > 1 else []
        return batch_lengths in (lengths, lengths[:-1])


def _upcast_dtype(value: Any) -> Any:
    return torch.float32 if isinstance(value, torch.dtype) and value in _HALF_DTYPES else value


class GradientModel:
    """Computes differentiable logits, in whichever form the network returns its scores.

    Each pass substitutes detached float32 tensors for the module's own and then restores them, so
    the module need not be copyable and its parameters get no gradients. Call `probe_network` first.
    """

    def __init__(
        self,
        network: Network,
        options: ModelOptions,
        tag_index: int | None = None,
        max_batch_size: int | None = None,
        is_randomized: bool = False,
    ) -> None:
        self.device = select_device(network.module, options.device)
        self.is_randomized = is_randomized
        self.forward_count = 0
        """The images evaluated by checks, without those passed to `compute_logits`."""
        self.gradient_error: str | None = None
        """Why the logits have no gradients, or None if they have."""
        self.max_retained_images = sys.maxsize
        """The images whose activations fit in memory. A larger batch is recomputed in backward."""
        self.min_batch_size, self._max_batch_size = network.batch_size_range
        self._max_batch_size = self._max_batch_size or max_batch_size
        if not network.is_self_contained and self._max_batch_size != 1:
            self.min_batch_size = 2  # In the user's code, squeeze() may remove the batch axis.
        self._network, self._tag_index = network, tag_index
        self._channel_count = 1
        self._activation_index: int | None = None
        self._returns_probabilities = self._overwrites_activations = False
        dtypes = {tensor.dtype for *_, tensor in _iter_tensor_slots(network.module)}
        self._prepare_module(upcast=not dtypes.isdisjoint(_HALF_DTYPES))

    def compute_logits(self, images: Any) -> Any:
        """Map float32 (n, C, H, W) `images` in [0, 1] to float32 (n, classes >= 2) logits."""
        if images.shape[1] < self._channel_count:
            images = images.expand(-1, self._channel_count, -1, -1)
        # Recomputing a randomized network would differentiate another sample.
        if len(images) <= self.max_retained_images or self.is_randomized:
            return self._map_batches(self._compute_batch_logits, images)
        return torch.cat(
            [
                checkpoint(self._map_batches, self._compute_batch_logits, part, use_reentrant=False)
                for part in images.split(self.max_retained_images)
            ]
        )

    def predict_scores(self, images: Pixels) -> NDArray[np.float32]:
        """Return the network's own outputs for float32 `images`."""
        self.forward_count += len(images)
        batch = torch.tensor(images, device=self.device)
        return self._map_batches(lambda part: self._run_module(part)[0], batch).numpy(force=True)

    def probe_network(self, samples: Any, output_kind: str | None) -> None:
        """Determine how to differentiate the network, and the form of its scores.

        `samples` are float32 images. `output_kind` is None if no clean pass has detected it.
        """
        samples = torch.as_tensor(samples, device=self.device).detach().clone()
        samples = self._pad_batch(samples[: min(4, self._max_batch_size or 4)])
        self._channel_count = samples.shape[1]
        scores, activations = self._probe_gradients(samples)
        is_binary = self._tag_index is not None or scores.shape[1] == 1
        if is_binary and output_kind == "logits":
            return  # The engine thresholds this score at 0, whatever computed it.
        if activations:
            self._activation_index = self._find_output_activation(samples)
        row_sums = scores.sum(dim=1)
        self._returns_probabilities = output_kind == "probabilities" or bool(
            not is_binary
            and scores.min() >= 0
            and any((row_sums / total - 1).abs().max() < 0.01 for total in (1, 100))
        )

    def _prepare_module(self, upcast: bool) -> None:
        """Create the tensors that replace the module's own during a pass."""
        self._upcast, self._substitutions = upcast, []
        substitutes: dict[Any, Any] = {}
        for container, name, is_registered, tensor in _iter_tensor_slots(self._network.module):
            device = self.device if is_registered else tensor.device
            dtype = _upcast_dtype(tensor.dtype) if upcast else tensor.dtype
            # Autograd cannot save an inference tensor for the backward pass.
            if tensor not in substitutes:
                substitute = tensor.to(device, dtype, copy=tensor.is_inference())
                substitutes[tensor] = substitute.detach() if tensor.requires_grad else substitute
            if substitutes[tensor] is not tensor:
                self._substitutions.append((container, name, substitutes[tensor]))
        self._module = PreprocessedModule(self._network, self.device)

    def _run_module(
        self, images: Any, record: bool = False, generator: Any = None
    ) -> tuple[Any, list[_Activation]]:
        """Return the (n, columns) scores, and with `record` the candidate output activations."""
        recorder = _ActivationRecorder(len(images), self._upcast, generator)
        # The module may modify its input in place.
        images = (images.detach() if self.gradient_error else images).clone()
        if self._network.transform.has_alpha:
            images = _add_alpha_channel(images, self._network.transform.channel_order)
        with ExitStack() as stack:
            for container, name, substitute in self._substitutions:
                stack.callback(container.__setitem__, name, container[name])
                container[name] = substitute
            stack.enter_context(torch.autocast(self.device.type, enabled=False))
            if "torch._dynamo" in sys.modules:
                # A compiled module would be compiled again for every batch size and mode.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            if self._overwrites_activations:
                # Code written only for inference may overwrite what the backward pass reads.
                stack.enter_context(saved_tensors_hooks(lambda t: t.detach().clone(), torch.detach))
            if record or self._upcast:
                stack.enter_context(recorder)
            scores = self._module(images)
        scores = torch.as_tensor(scores, dtype=torch.float32, device=self.device)
        scores = scores.detach() if self.gradient_error else scores
        return scores.reshape(len(images), -1), recorder.activations

    def _probe_gradients(self, samples: Any) -> tuple[Any, list[_Activation]]:
        """Try a backward pass in float32, then in the module's dtype, then only a forward pass."""
        while self.gradient_error is None:
            try:
                return self._probe_backward_pass(samples)
            except Exception as error:
                if not self._upcast:
                    self.gradient_error = f"{type(error).__name__}: {error}".partition("\n")[0]
                self._prepare_module(upcast=False)
        self.forward_count += len(samples)
        return self._run_module(samples, record=True)

    def _probe_backward_pass(self, samples: Any) -> tuple[Any, list[_Activation]]:
        saved_tensors = []

        def record_saved_tensor(tensor: Any) -> Any:
            saved_tensors.append((tensor, tensor._version))
            return tensor.detach()

        self.forward_count += len(samples)
        images = samples.clone().requires_grad_()
        with saved_tensors_hooks(record_saved_tensor, torch.detach):
            scores, activations = self._run_module(images, record=True)
        torch.autograd.grad(scores.sum(), images)
        self._overwrites_activations = any(t._version != version for t, version in saved_tensors)
        byte_counts = {t.data_ptr(): t.nbytes for t, _ in saved_tensors if t.requires_grad}
        saved_tensors.clear()  # The graph references this list, which would form a cycle.
        available_bytes = _CPU_ACTIVATION_BYTES
        if self.device.type == "cuda":
            available_bytes = torch.cuda.get_device_properties(self.device).total_memory // 4
        bytes_per_image = sum(byte_counts.values()) // len(samples) + 1
        self.max_retained_images = max(self.min_batch_size, available_bytes // bytes_per_image)
        return scores.detach(), activations

    def _find_output_activation(self, samples: Any) -> int | None:
        """Return the negative index of the activation whose input alone determines the scores.

        The inputs are randomized, because on saturated samples any member of an ensemble matches.
        """
        self.forward_count += len(samples)
        scores, activations = self._run_module(samples, True, torch.Generator().manual_seed(0))
        for index in range(-1, -len(activations) - 1, -1):
            is_sigmoid, logits = activations[index]
            expected = logits.sigmoid() if is_sigmoid else logits.softmax(dim=1)
            if self._tag_index is None and (expected.shape[1], scores.shape[1]) == (1, 2):
                expected = torch.cat([1 - expected, expected], dim=1)
            elif self._tag_index is None and scores.shape[1] == 1 and not is_sigmoid:
                expected = expected[:, 1:]
            if expected.shape == scores.shape and any(
                (probabilities - expected).abs().max() < _PROBABILITY_TOLERANCE
                for probabilities in (scores, scores / 100, scores.exp())
            ):
                return index
        return None

    def _compute_batch_logits(self, images: Any) -> Any:
        index = self._activation_index
        scores, activations = self._run_module(images, record=index is not None)
        if index is not None and -index <= len(activations):
            is_sigmoid, logits = activations[index]
            if self._tag_index is not None and not is_sigmoid:
                others = logits.index_fill(1, logits.new_tensor(self._tag_index).long(), _MIN_LOGIT)
                logits = logits - others.logsumexp(dim=1, keepdim=True)
        elif not self._returns_probabilities:
            logits = scores
        elif self._tag_index is not None or scores.shape[1] == 1:
            logits = _compute_safe_log(scores) - _compute_safe_log(1 - scores)
        else:
            logits = _compute_safe_log(scores)
        if self._tag_index is not None and logits.shape[1] > 1:
            logits = logits[:, self._tag_index, None]
        if logits.shape[1] == 1:
            # A single logit is the margin of class 1 over class 0.
            logits = torch.cat([torch.zeros_like(logits), logits], dim=1)
        return logits.clamp(min=_MIN_LOGIT)

    def _map_batches(self, function: Callable[[Any], Any], images: Any) -> Any:
        """Apply `function` to batches of a size that the network accepts."""
        if len(images) == 0:
            return function(self._pad_batch(images.new_zeros(1, *images.shape[1:])))[:0]
        if self.min_batch_size <= len(images) <= (self._max_batch_size or len(images)):
            return function(images)
        batches = images.split(self._max_batch_size or len(images))
        return torch.cat([function(self._pad_batch(batch))[: len(batch)] for batch in batches])

    def _pad_batch(self, images: Any) -> Any:
        padding_count = max(0, self.min_batch_size - len(images))
        return torch.cat([images, images[-1:].detach().expand(padding_count, -1, -1, -1)])


def _add_alpha_channel(images: Any, channel_order: str) -> Any:
    colors = images[:, :3].expand(-1, 3, -1, -1)
    alpha = images[:, 3:] if images.shape[1] == 4 else torch.ones_like(images[:, :1])
    # `PreprocessedModule` reverses all channels, which turns ARGB into BGRA.
    return torch.cat([alpha, colors] if channel_order == "bgr" else [colors, alpha], dim=1)


def _compute_safe_log(probabilities: Any) -> Any:
    return (probabilities.clamp(min=0) + _MIN_PROBABILITY).log()


def _iter_tensor_slots(module: Any) -> Iterator[tuple[Any, str, bool, Any]]:
    """Yield (container, name, is_registered, tensor) for parameters, buffers and attributes."""
    for submodule in module.modules():
        attributes = vars(submodule)
        for container in (submodule._parameters, submodule._buffers, attributes):
            for name, value in container.items():
                if torch.is_tensor(value) and not torch.nn.parameter.is_lazy(value):
                    yield container, name, container is not attributes, value
