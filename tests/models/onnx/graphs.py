"""Small ONNX files whose outputs can be computed with NumPy."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

WEIGHTS = np.random.default_rng(1).normal(size=(240, 4)).astype(np.float32)


def compute_linear_scores(images):
    return images.reshape(len(images), -1).astype(np.float64) @ WEIGHTS


def save_graph(
    path, nodes, shape, outputs, constants, dtype="float32", metadata=None, **save_options
):
    element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    graph = helper.make_graph(
        nodes,
        "test",
        [helper.make_tensor_value_info("pixels", element_type, shape)],
        [helper.make_value_info(name, onnx.TypeProto()) for name in outputs],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()],
    )
    domains = {node.domain for node in nodes}
    opsets = [helper.make_opsetid(domain, 1 if domain else 17) for domain in sorted(domains)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=8)
    helper.set_model_props(model, metadata or {})
    onnx.save(onnx.shape_inference.infer_shapes(model), path, **save_options)
    return path


def save_linear(
    path,
    shape=("n", 3, 8, 10),
    outputs=("out",),
    weights=WEIGHTS,
    add_batch_mean=False,
    **graph_options,
):
    """`add_batch_mean` makes each output depend on the other images in the batch."""
    nodes = [
        helper.make_node("Cast", ["pixels"], ["floats"], to=onnx.TensorProto.FLOAT),
        helper.make_node("Reshape", ["floats", "flat_shape"], ["features"]),
        helper.make_node("ReduceMean", ["features"], ["average"], axes=[0]),
        helper.make_node("Add", ["features", "average"], ["mixed"]),
        helper.make_node("MatMul", ["mixed" if add_batch_mean else "features", "weights"], ["out"]),
        helper.make_node("Softmax", ["out"], ["probabilities"]),
        helper.make_node("ArgMax", ["out"], ["label"], axis=1, keepdims=0),
    ]
    flat_shape = [shape[0], -1] if isinstance(shape[0], int) else [-1, 240]
    return save_graph(
        path, nodes, shape, outputs, {"flat_shape": flat_shape, "weights": weights}, **graph_options
    )


def save_convolutional(path):
    rng = np.random.default_rng(2)
    nodes = [
        helper.make_node("Conv", ["pixels", "kernel"], ["feature_maps"]),
        helper.make_node("Relu", ["feature_maps"], ["activations"]),
        helper.make_node("Flatten", ["activations"], ["features"]),
        helper.make_node("Gemm", ["features", "weights"], ["out"]),
    ]
    constants = {
        "kernel": rng.normal(size=(16, 3, 3, 3)).astype(np.float32),
        "weights": rng.normal(size=(16 * 6 * 8, 4)).astype(np.float32),
    }
    return save_graph(
        path,
        nodes,
        ("n", 3, 8, 10),
        ["out"],
        constants,
        metadata={"classes": '["a", "b", "c", "d"]'},
    )
