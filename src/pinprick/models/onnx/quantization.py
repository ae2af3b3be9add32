"""Static int8 quantization of an ONNX graph."""

from collections.abc import Iterable
from pathlib import Path

import onnx
import onnxruntime
from onnxruntime import quantization

from pinprick.models.library_output import suppress_library_output
from pinprick.pixels import Pixels

_PER_CHANNEL_OPSET = 13
_WEIGHTED_OPS = ("Conv", "Gemm", "MatMul")
_WEIGHTLESS_OPS = ("Add", "Relu", "Clip", "MaxPool", "AveragePool", "GlobalAveragePool", "Concat")


class _CalibrationReader(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, input_name: str, batches: Iterable[Pixels]) -> None:
        self._inputs = ({input_name: batch} for batch in batches)

    def get_next(self) -> dict[str, Pixels] | None:
        return next(self._inputs, None)


def quantize_graph(
    graph: Path | bytes, batches: Iterable[Pixels], destination: Path, *, reduce_range: bool = True
) -> None:
    """Write the int8 graph to `destination`, calibrating activation ranges on `batches`.

    `reduce_range` limits weights to 7 bits. With 8, sums saturate on x86 CPUs without VNNI.
    """
    model = onnx.load(graph) if isinstance(graph, Path) else onnx.load_from_string(graph)
    opset = max(item.version for item in model.opset_import if item.domain in ("", "ai.onnx"))
    if opset < _PER_CHANNEL_OPSET:
        model = onnx.version_converter.convert_version(model, _PER_CHANNEL_OPSET)

    # Batch normalization must be fused into the weights before they are quantized.
    optimized_path = destination.with_name("optimized.onnx")
    session_options = onnxruntime.SessionOptions()
    session_options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    session_options.optimized_model_filepath = str(optimized_path)
    session_options.log_severity_level = 4
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), session_options, providers=["CPUExecutionProvider"]
    )

    with suppress_library_output():
        quantization.quantize_static(
            optimized_path,
            destination,
            _CalibrationReader(session.get_inputs()[0].name, batches),
            per_channel=True,
            reduce_range=reduce_range,
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
            op_types_to_quantize=[*_WEIGHTED_OPS, *_WEIGHTLESS_OPS],
            # Quantized scores would hide the small changes that score-based attacks use.
            extra_options={"OpTypesToExcludeOutputQuantization": ["Gemm", "MatMul"]},
        )
    optimized_path.unlink()
