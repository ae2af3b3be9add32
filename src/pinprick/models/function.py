"""The adapter for any callable: Keras, JAX, scikit-learn or a complete inference pipeline."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from pinprick.errors import InputError, ModelError
from pinprick.labels import Reply
from pinprick.models.base import Model
from pinprick.models.fingerprints import compute_fingerprint, fingerprint_code
from pinprick.models.options import ModelOptions
from pinprick.models.outputs import OutputConverter, wrap_model_errors
from pinprick.models.padding import pad_batch
from pinprick.models.preprocessing import InputTransform
from pinprick.pixels import InputSize, Pixels


class FunctionModel(Model):
    """Calls `function` synchronously, one batch at a time, so it need not be thread-safe."""

    runtime = "Python function"

    def __init__(self, function: Callable[..., Any], name: str, options: ModelOptions) -> None:
        options.reject_options(
            "runtime", "onnx_output", reason=f"{name} is a function and is called directly"
        )
        if options.on_gpu:
            options.reject_options(
                "device", reason=f"{name} is a function and selects its own device"
            )
        self._function = function
        self._transform = InputTransform.from_options(options)
        self._parse_output = OutputConverter()
        self._accepted_sizes: set[int] = set()
        self.name, self.max_batch_size = name, options.fixed_batch_size
        self.fingerprint = compute_fingerprint(fingerprint_code(function), self._transform.identity)
        self.input_size = self._transform.resolve_input_size(InputSize())
        if not _takes_argument(function):
            self._reject_factory("takes no batch of images")

    def predict_batch(self, batch: Pixels) -> Sequence[Reply]:
        inputs = pad_batch(self._transform(batch), self.max_batch_size)
        input_shape = inputs.shape
        try:
            with wrap_model_errors():
                output = self._function(inputs)
        except ModelError as error:
            # A model that has accepted this size, or two others, has no fixed size.
            is_size_suspect = (
                len(self._accepted_sizes) < 2 and len(inputs) not in self._accepted_sizes
            )
            if type(error) is not ModelError or self.max_batch_size or not is_size_suspect:
                raise
            size = min(self._accepted_sizes, default="N")
            raise ModelError(
                f"{str(error).rstrip('.')}. If it needs exactly {size} images per call, pass "
                f"--fixed-batch-size {size} (fixed_batch_size= in Python), which pads each batch."
            ) from error.__cause__
        if callable(output) and not hasattr(output, "shape"):
            self._reject_factory(f"returns a {type(output).__name__}, not predictions")
        self._accepted_sizes.add(input_shape[0])
        replies = self._parse_output(output, input_shape)
        return replies if self.max_batch_size is None else replies[: len(batch)]

    def _reject_factory(self, problem: str) -> NoReturn:
        source, _, function_name = self.name.rpartition(":")
        fix = f"pass {function_name}() instead"
        if source:
            file_name = source if source.endswith(".py") else "file.py"
            fix = f"add `model = {function_name}()` to {file_name} and pass {file_name}:model"
        raise InputError(f"{self.name} {problem}. If it builds the model, {fix}.")


def _takes_argument(function: Callable[..., Any]) -> bool:
    try:
        # A decorator may supply or hide the arguments of the function that it wraps.
        inspect.signature(function, follow_wrapped=False).bind_partial(None)
    except TypeError:
        return False
    except ValueError:  # Some built-in functions have no signature.
        pass
    return True
