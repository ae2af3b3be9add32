"""TensorFlow Lite files of one linear layer, written with LiteRT's schema classes."""

import io
import zipfile

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema


def save_linear_model(
    path,
    weights,
    bias,
    *,
    dtype="float32",
    input_quantization=None,
    output_quantization=None,
    batch_size=1,
    metadata=None,
):
    """`weights` is (classes, H, W, C). Quantized weights are integers, with a scale of 1."""
    buffers, tensors = [schema.BufferT()], []

    def add_buffer(content):
        buffers.append(schema.BufferT(data=np.frombuffer(content, np.uint8)))
        return len(buffers) - 1

    def add_tensor(name, shape, dtype, quantization, values=None):
        tensor = schema.TensorT(
            name=name, shape=list(shape), type=getattr(schema.TensorType, dtype.upper())
        )
        if values is not None:
            tensor.buffer = add_buffer(np.asarray(values).astype(dtype).tobytes())
        if quantization is not None:
            scale, zero_point = quantization
            tensor.quantization = schema.QuantizationParametersT(
                scale=[scale], zeroPoint=[zero_point]
            )
        tensors.append(tensor)

    matrix = weights.reshape(len(weights), -1)
    add_tensor("image", (batch_size, *weights.shape[1:]), dtype, input_quantization)
    if input_quantization is None:
        add_tensor("weights", matrix.shape, dtype, None, matrix)
        add_tensor("bias", bias.shape, dtype, None, bias)
    else:
        scale, zero_point = input_quantization[0], 128 * (dtype == "uint8")
        add_tensor("weights", matrix.shape, dtype, (1.0, zero_point), matrix + zero_point)
        add_tensor("bias", bias.shape, "int32", (scale, 0), np.rint(bias / scale))
    add_tensor("logits", (batch_size, len(weights)), dtype, output_quantization)

    operator = schema.OperatorT(
        inputs=[0, 1, 2],
        outputs=[3],
        builtinOptionsType=schema.BuiltinOptions.FullyConnectedOptions,
        builtinOptions=schema.FullyConnectedOptionsT(),
    )
    code = schema.BuiltinOperator.FULLY_CONNECTED
    model = schema.ModelT(
        version=3,
        operatorCodes=[schema.OperatorCodeT(deprecatedBuiltinCode=code, builtinCode=code)],
        subgraphs=[
            schema.SubGraphT(tensors=tensors, inputs=[0], outputs=[3], operators=[operator])
        ],
        buffers=buffers,
    )
    if metadata is not None:
        content = _pack_metadata(metadata["mean"], metadata["std"])
        model.metadata = [schema.MetadataT(name="TFLITE_METADATA", buffer=add_buffer(content))]
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    file = io.BytesIO(bytes(builder.Output()))
    if metadata is not None:
        with zipfile.ZipFile(file, "a") as archive:
            archive.writestr("labels.txt", "\n".join(metadata["classes"]) + "\n")
    path.write_bytes(file.getvalue())
    return path


def _pack_metadata(mean, std):
    builder = flatbuffers.Builder()

    def create_table(offsets_by_slot, bytes_by_slot=None):
        builder.StartObject(7)
        for slot, offset in offsets_by_slot.items():
            builder.PrependUOffsetTRelativeSlot(slot, offset, 0)
        for slot, value in (bytes_by_slot or {}).items():
            builder.PrependUint8Slot(slot, value, 0)
        return builder.EndObject()

    def create_vector(table):
        builder.StartVector(4, 1, 4)
        builder.PrependUOffsetTRelative(table)
        return builder.EndVector()

    mean, std = (builder.CreateNumpyVector(np.float32(values)) for values in (mean, std))
    normalization = create_table({1: create_table({0: mean, 1: std})}, {0: 1})
    label_file = create_table({0: builder.CreateString("labels.txt")}, {2: 2})
    inputs = create_vector(create_table({4: create_vector(normalization)}))
    outputs = create_vector(create_table({6: create_vector(label_file)}))
    builder.Finish(create_table({3: create_vector(create_table({2: inputs, 3: outputs}))}), b"M001")
    return bytes(builder.Output())
