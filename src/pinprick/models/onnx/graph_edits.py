"""Inspect and rewrite ONNX graphs. Import this lazily, because `onnx` is slow to import."""

from pathlib import Path

import onnx
from onnx import numpy_helper


def list_external_weights(path: Path) -> list[Path]:
    model = onnx.load(path, load_external_data=False)
    constants = (attribute.t for node in model.graph.node for attribute in node.attribute)
    locations = {
        entry.value
        for tensor in (*model.graph.initializer, *constants)
        for entry in tensor.external_data
        if entry.key == "location"
    }
    return [path.parent / location for location in sorted(locations)]


def make_batch_axis_dynamic(path: Path) -> bytes:
    """Rewrite the graph heuristically for a dynamic batch axis. The outputs must be validated."""
    model = onnx.load(path)
    graph = model.graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for value in (*graph.input, *graph.output):
        if value.name not in constants and value.type.tensor_type.shape.dim:
            value.type.tensor_type.shape.dim[0].dim_param = "batch"
    del graph.value_info[:]

    constants |= {n.output[0]: n.attribute[0].t for n in graph.node if n.op_type == "Constant"}
    nodes = []
    for index, node in enumerate(graph.node):
        if node.op_type == "Reshape" and node.input[-1] in constants:
            shape = numpy_helper.to_array(constants[node.input[-1]]).copy()
            if shape.size and shape[0] == 1 and node.input[0] not in constants:
                # In a Reshape, 0 copies the input dimension and -1 is inferred.
                shape[0] = 0 if -1 in shape else -1
                node.input[-1] = f"dynamic_batch_shape_{index}"
                del node.attribute[:]  # allowzero
                value = numpy_helper.from_array(shape)
                nodes.append(onnx.helper.make_node("Constant", [], [node.input[-1]], value=value))
        nodes.append(node)
    new_graph = onnx.helper.make_graph(
        nodes, graph.name, graph.input, graph.output, graph.initializer
    )
    graph.CopyFrom(new_graph)
    return model.SerializeToString()


def read_zipmap_classes(graph: Path | bytes, output_name: str) -> list[str] | None:
    """Return the integer keys of a ZipMap output as class names, unless they are the indices."""
    model = onnx.load_from_string(graph if isinstance(graph, bytes) else graph.read_bytes())
    keys = [
        key
        for node in model.graph.node
        if node.op_type == "ZipMap" and output_name in node.output
        for attribute in node.attribute
        for key in attribute.ints
    ]
    return None if sorted(keys) == list(range(len(keys))) else list(map(str, keys))
