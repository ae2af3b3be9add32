"""The model adapters for ONNX graphs."""

import tempfile
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pinprick.errors import InputError
from pinprick.labels import Reply
from pinprick.models.base import Model
from pinprick.models.fingerprints import compute_fingerprint, fingerprint_files
from pinprick.models.onnx.sessions import (
    AdaptiveThreading,
    Graph,
    InferenceFunction,
    bind_session,
    open_session,
)
from pinprick.models.onnx.signature import Signature, read_signature
from pinprick.models.options import ModelOptions
from pinprick.models.outputs import OutputConverter, wrap_model_errors
from pinprick.models.preprocessing import TRANSFORM_OPTIONS
from pinprick.pixels import InputSize, Pixels


class OnnxModel(Model):
    is_self_contained = True

    def __init__(
        self, graph: Graph, name: str, options: ModelOptions, graph_fingerprint: str | None = None
    ) -> None:
        """`graph_fingerprint` defaults to the hash of `graph` and its external weights."""
        if options.runtime == "torch":
            options.reject_options(
                "runtime", reason=f"{name} is an ONNX file, which PyTorch cannot run"
            )
        try:
            session = open_session(graph, device=options.device)
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"ONNX Runtime could not load {name}: {error} Check that the file is not "
                "truncated, and that any external weights are in the same directory."
            ) from error
        signature = read_signature(session, name, options)
        self.name, self.signature = name, signature
        self.fingerprint = compute_fingerprint(
            graph_fingerprint or _fingerprint_graph(graph),
            signature.transform.identity,
            signature.output_name,
            options.precision,
        )
        self.input_size, self.classes = signature.input_size, signature.classes
        if self.classes is None and signature.has_map_output:
            from pinprick.models.onnx.graph_edits import read_zipmap_classes

            self.classes = read_zipmap_classes(graph, signature.output_name)
        self.requires_uint8 = signature.transform.dtype == "uint8"
        self.max_batch_size = signature.fixed_batch_size
        if self.max_batch_size == 1 and (
            dynamic := _try_dynamic_batch_axis(graph, session, signature, options)
        ):
            (graph, session), self.max_batch_size = dynamic, None

        self.graph, self.options, self._transform = graph, options, signature.transform
        self._run_inference = _open_runtime(graph, session, signature.output_name, options)
        self._parse_output = OutputConverter()
        self.is_accelerated = options.on_gpu
        self.runtime, self.concurrency = options.graph_runtime, options.graph_concurrency

    def predict_batch(self, batch: Pixels) -> Sequence[Reply]:
        inputs = self.prepare_input(batch)
        with wrap_model_errors():
            output = self._run_inference(inputs)
        return self._parse_output(output, inputs.shape)[: len(batch)]

    def prepare_input(self, batch: Pixels) -> Pixels:
        """Transform `batch`, and pad it to a fixed batch size by repeating the last image."""
        inputs = self._transform(batch)
        if self.max_batch_size is None or len(inputs) >= self.max_batch_size:
            return inputs
        return inputs[np.minimum(np.arange(self.max_batch_size), len(inputs) - 1)]


class LazyExportModel(Model):
    """Exports an `OnnxModel` on the first batch, which determines the image size."""

    network: Any

    def __init__(
        self, export_graph: Callable[[InputSize, Path], None], options: ModelOptions
    ) -> None:
        self._export_graph = export_graph
        # The exported graph includes the preprocessing.
        self._options = ModelOptions(**options.model_dump(exclude=set(TRANSFORM_OPTIONS)))
        self._directory = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._lock = threading.Lock()
        self._model: OnnxModel | None = None
        self.is_accelerated = options.on_gpu
        self.runtime, self.concurrency = options.graph_runtime, options.graph_concurrency

    def ensure_exported(self, batch: Pixels) -> OnnxModel:
        with self._lock:
            if self._model is None:
                path = Path(self._directory.name) / "model.onnx"
                self._export_graph(InputSize(*batch.shape[1:]), path)
                self._model = OnnxModel(path, self.name, self._options)
            return self._model

    def predict_batch(self, batch: Pixels) -> Sequence[Reply]:
        return self.ensure_exported(batch).predict_batch(batch)

    def close(self) -> None:
        self._model = None
        self._directory.cleanup()


def _open_runtime(
    graph: Graph, session: Any, output_name: str, options: ModelOptions
) -> InferenceFunction:
    if options.runtime == "openvino":
        from pinprick.models.onnx.openvino import OpenVinoSession

        single_threaded: InferenceFunction = OpenVinoSession(
            graph, output_name, options, stream_count=options.core_count
        )
    else:
        single_threaded = bind_session(session, output_name)

    def open_multithreaded() -> InferenceFunction:
        if options.runtime == "openvino":
            return OpenVinoSession(graph, output_name, options, stream_count=1)
        return bind_session(open_session(graph, options.core_count), output_name)

    is_adaptive = options.core_count > 1 and not options.on_gpu
    return (
        AdaptiveThreading(single_threaded, open_multithreaded) if is_adaptive else single_threaded
    )


def _fingerprint_graph(graph: Graph) -> str:
    content = graph if isinstance(graph, bytes) else graph.read_bytes()
    # Every externally stored tensor has an entry with this key.
    if isinstance(graph, Path) and b"location" in content:
        from pinprick.models.onnx.graph_edits import list_external_weights

        return compute_fingerprint(content, fingerprint_files(list_external_weights(graph)))
    return compute_fingerprint(content)


def _try_dynamic_batch_axis(
    graph: Graph, session: Any, signature: Signature, options: ModelOptions
) -> tuple[bytes, Any] | None:
    """Return a graph and session with a dynamic batch axis, if the outputs are bit-identical."""
    from pinprick.models.onnx.graph_edits import make_batch_axis_dynamic

    size = signature.input_size
    if isinstance(graph, bytes):
        return None
    # Noise of different amplitudes reveals operations that reduce over the batch axis.
    shape = (5, size.channels or 3, size.height or 64, size.width or 64)
    amplitudes = np.linspace(0.2, 1, 5, dtype=np.float32).reshape(-1, 1, 1, 1)
    inputs = signature.transform(np.random.default_rng(0).random(shape, np.float32) * amplitudes)

    def run_batches(session: Any, batches: Any) -> Any:
        return np.concatenate(list(map(bind_session(session, signature.output_name), batches)))

    try:
        expected = run_batches(session, inputs[:, None])
        dynamic_graph = make_batch_axis_dynamic(graph)
        dynamic_session = open_session(dynamic_graph, device=options.device)
        actual = run_batches(dynamic_session, (inputs[:2], inputs[2:]))
    except Exception:
        return None  # The original graph still works at batch size 1.
    # Constant outputs would make the comparison vacuous.
    is_valid = (expected != expected[0]).any() and np.array_equal(expected, actual)
    return (dynamic_graph, dynamic_session) if is_valid else None
