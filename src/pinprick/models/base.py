"""The interface between model adapters and the engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from pinprick.errors import RetryableError
from pinprick.labels import Reply
from pinprick.pixels import InputSize, Pixels

DERIVED_COPIES = ("bf16", "int8")
"""The values of `search_on` that derive the search copy from the target model."""


class InputAdjustedError(RetryableError):
    """The model rejected a batch, and the adapter will pass it in another form on the next call.

    The adapter leaves that call to the engine, which counts it. No batch raises this indefinitely.
    """

    def __init__(self, cause: Exception) -> None:
        super().__init__(f"The model raised {type(cause).__name__}: {cause}", retry_after=0)


class Model(ABC):
    """Maps a batch to replies. The engine handles query counting, retries and rate limiting."""

    name: str
    """Contains no credential, so it may be printed and saved."""
    fingerprint: str
    """A hash of the model and of the options that affect its outputs."""
    runtime: str
    """The runtime name for the summary: "ONNX Runtime", "PyTorch (cuda)", "TensorFlow Serving"."""
    input_size: InputSize = InputSize()
    classes: Sequence[str] | None = None
    max_batch_size: int | None = None
    """The maximum batch size, or None if unlimited."""
    concurrency: int = 1
    """Concurrent `predict_batch` calls. Above 1 they run on worker threads, else synchronously."""
    is_remote: bool = False
    is_accelerated: bool = False
    """True on a GPU, which needs large batches and plans its kernels anew for each batch size."""
    is_self_contained: bool = False
    """True if `fingerprint` covers all state that affects outputs, as an ONNX file's hash does."""
    requires_uint8: bool = False
    """True if the input is image files or uint8 tensors, which cannot represent float pixels."""

    @property
    def is_python_code(self) -> bool:
        """True for a function or a module, whose fingerprint hashes its source code."""
        return not (self.is_self_contained or self.is_remote)

    @abstractmethod
    def predict_batch(self, batch: Pixels) -> Sequence[Reply]:
        """Query the model once with an (n, C, H, W) `batch`, uint8 or float32 in [0, 1].

        Returns n replies: a list, or an (n, classes) float array in which a single column is a
        binary classifier's score. The adapter may overwrite `batch`; the engine owns the replies.

        Raises `RetryableError` for a transient failure, `RunStopped` if no later call can succeed,
        and `ModelError` otherwise.
        """

    def start_batch(self, batch: Pixels) -> Callable[[], Sequence[Reply]]:
        """Begin `predict_batch`, and return a function that waits for the replies.

        An adapter for a GPU returns once the work is queued, so that the caller can build and
        start the next batch meanwhile, on the same thread.
        """
        replies = self.predict_batch(batch)
        return lambda: replies

    def close(self) -> None:  # noqa: B027 (most adapters hold no resources)
        """Release resources and restore the original state of the user's model."""
