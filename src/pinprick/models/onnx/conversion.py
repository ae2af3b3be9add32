"""Convert an ONNX graph to a PyTorch module, which provides the gradients that it lacks."""

import tempfile
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from pinprick.errors import InputError
from pinprick.imports import import_optional
from pinprick.models.library_output import suppress_library_output
from pinprick.models.onnx.model import OnnxModel
from pinprick.models.onnx.sessions import Graph
from pinprick.models.onnx.signature import find_score_output
from pinprick.pixels import Pixels, to_float

if TYPE_CHECKING:
    from pinprick.models.pytorch.gradients import GradientModel
    from pinprick.models.pytorch.network import Network

_FLOAT32, _FLOAT16 = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16
_FLOAT_TYPES = (_FLOAT32, _FLOAT16, onnx.TensorProto.DOUBLE)
_QUANTIZED_OPERATORS = ("QuantizeLinear", "DynamicQuantize", "QLinear", "ConvInt", "MatMulInt")
_FLOAT32_TOLERANCE, _FLOAT16_TOLERANCE = 1e-3, 2e-2
"""Relative to the largest output."""
_CONVERSION_FIX = "Pass the PyTorch module or a .pt2 file instead, or leave out that option."


def find_gradient_obstacle(graph: Graph, output_name: str | None) -> str | None:
    """Return the reason why `graph` has no gradients, if any. Reads no external weights."""
    try:
        proto = _read_graph(graph).graph
    except Exception:
        return None  # Opening the model reports an unreadable file.
    constants = {tensor.name for tensor in proto.initializer}
    for value in proto.input:
        if value.name not in constants and _get_element_type(value) == onnx.TensorProto.UINT8:
            return "takes uint8 input, which has no gradients"
    for node in proto.node:
        if node.op_type.startswith(_QUANTIZED_OPERATORS):
            return f"is quantized (operator {node.op_type}), so it has no gradients"
    is_float = {value.name: _get_element_type(value) in _FLOAT_TYPES for value in proto.output}
    output_name = output_name or find_score_output(is_float)
    if output_name in is_float and not is_float[output_name]:
        return f"returns labels in its output {output_name!r}, which have no gradients"
    return None


def _read_graph(graph: Graph, with_external_weights: bool = False) -> onnx.ModelProto:
    if isinstance(graph, bytes):
        return onnx.load_from_string(graph)
    return onnx.load(graph, load_external_data=with_external_weights)


def _list_float16_tensors(proto: onnx.ModelProto) -> list[onnx.TensorProto]:
    constants = (attribute.t for node in proto.graph.node for attribute in node.attribute)
    return [item for item in (*proto.graph.initializer, *constants) if item.data_type == _FLOAT16]


def _get_element_type(value: onnx.ValueInfoProto) -> int:
    # ONNX Runtime infers the type of an output that declares none.
    return value.type.tensor_type.elem_type if value.type.ByteSize() else _FLOAT32


def convert_graph(model: OnnxModel, option: str = "access='gradients'") -> "Network":
    """`option` names what needs the gradients, for the error message."""
    import torch

    from pinprick.models.pytorch.network import Network

    converter = import_optional("onnx2pytorch", "torch")
    try:
        # Layer initialization would advance the caller's global RNG.
        with suppress_library_output(), torch.random.fork_rng(devices=[]):
            proto = _simplify_graph(_upcast_graph(model.graph))
            _adapt_graph(proto.graph, model.signature.output_name)
            module = converter.ConvertModel(proto)
    except Exception as error:
        raise InputError(
            f"{option}: {model.name} could not be converted to PyTorch: "
            f"{str(error).rstrip('.')}. {_CONVERSION_FIX}"
        ) from error

    transform, run_graph = model.signature.transform, module.forward

    def run_converted_graph(inputs: Any) -> Any:
        # The converter's indexing triggers deprecation warnings that the user cannot act on.
        with warnings.catch_warnings(action="ignore"):
            return run_graph(inputs.flatten(1, 5 - transform.rank))

    module.forward = run_converted_graph
    batch_size_range = (model.max_batch_size or 1, model.max_batch_size)
    return Network(
        module,
        model.name,
        model.fingerprint,
        transform,
        model.input_size,
        batch_size_range=batch_size_range,
    )


def _upcast_graph(graph: Graph) -> Graph:
    """Replace float16 with float32, in which small gradients do not underflow."""
    if not _list_float16_tensors(_read_graph(graph)):
        return graph
    proto = _read_graph(graph, with_external_weights=True)
    for tensor in _list_float16_tensors(proto):
        values = numpy_helper.to_array(tensor).astype(np.float32)
        tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    for value in (*proto.graph.input, *proto.graph.output, *proto.graph.value_info):
        if _get_element_type(value) == _FLOAT16:
            value.type.tensor_type.elem_type = _FLOAT32
    for attribute in (item for node in proto.graph.node for item in node.attribute):
        if attribute.name in ("to", "dtype") and attribute.i == _FLOAT16:
            attribute.i = _FLOAT32
    return proto.SerializeToString()


def _simplify_graph(graph: Graph) -> onnx.ModelProto:
    """Fold constants into initializers, the only form of weights that the converter reads."""
    with tempfile.TemporaryDirectory() as directory:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(Path(directory) / "model.onnx")
        options.add_session_config_entry(
            "session.optimized_model_external_initializers_file_name", "weights"
        )
        # This folds the DequantizeLinear nodes of a graph in which only weights are quantized.
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
        return onnx.load(options.optimized_model_filepath)


def _adapt_graph(graph: onnx.GraphProto, output_name: str) -> None:
    """Keep only the nodes that compute `output_name`, in the forms that convert correctly."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    required, nodes = {output_name}, []
    for node in reversed(graph.node):
        if required.isdisjoint(node.output):
            continue
        if node.domain not in ("", "ai.onnx"):
            raise NotImplementedError(f"the operator {node.domain}.{node.op_type} is unsupported")
        required.update(node.input, *map(_list_subgraph_inputs, node.attribute))
        nodes.append(node)
        if node.op_type == "Reshape" and node.input[-1] in constants:
            # Reading the shape from a tensor would synchronize the GPU in every pass.
            shape = numpy_helper.to_array(constants[node.input.pop()]).tolist()
            node.attribute.append(
                helper.make_attribute("shape", shape, attr_type=onnx.AttributeProto.INTS)
            )
        elif node.op_type == "MatMul":
            # The converter assumes that an initializer is a matrix and the second operand.
            for index, name in enumerate(node.input):
                if name in constants:
                    node.input[index] = f"{node.output[0]}_operand_{index}"
                    nodes.append(helper.make_node("Identity", [name], [node.input[index]]))
    del graph.node[:], graph.output[:]
    graph.node.extend(reversed(nodes))
    graph.output.add(name=output_name)


def _list_subgraph_inputs(attribute: onnx.AttributeProto) -> list[str]:
    nodes = attribute.g.node
    nested = (_list_subgraph_inputs(item) for node in nodes for item in node.attribute)
    return [name for names in (*(node.input for node in nodes), *nested) for name in names]


def validate_conversion(converted: "GradientModel", original: OnnxModel, samples: Pixels) -> None:
    """Raise `InputError` unless `converted` reproduces the outputs of `original` on `samples`."""

    def predict_scores() -> Any:
        converted.forward_count += len(samples)
        step = original.max_batch_size or len(samples)
        batches = (samples[start : start + step].copy() for start in range(0, len(samples), step))
        return np.concatenate([np.asarray(original.predict_batch(batch)) for batch in batches])

    expected = predict_scores()
    is_float16 = bool(_list_float16_tensors(_read_graph(original.graph)))
    tolerance = _FLOAT16_TOLERANCE if is_float16 else _FLOAT32_TOLERANCE
    tolerance *= np.abs(np.nan_to_num(expected, neginf=0)).max()
    if converted.is_randomized:
        tolerance += 10 * np.abs(predict_scores() - expected).max()
    try:
        actual = converted.predict_scores(to_float(samples)).reshape(expected.shape)
    except Exception as error:
        raise InputError(
            f"access='gradients': the PyTorch conversion of {original.name} raised "
            f"{type(error).__name__}: {str(error).rstrip('.')}. {_CONVERSION_FIX}"
        ) from error
    if not np.allclose(actual, expected, rtol=0, atol=tolerance):
        raise InputError(
            f"access='gradients': the outputs of {original.name} in PyTorch differ from ONNX "
            f"Runtime's by up to {np.abs(actual - expected).max():.2g}. {_CONVERSION_FIX}"
        )
