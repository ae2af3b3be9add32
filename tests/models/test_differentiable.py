import subprocess
import sys
import threading

import numpy as np
import onnx
import pytest
import torch
from onnx import helper
from torch import nn

from pinprick.attacks.surrogates import Surrogate
from pinprick.errors import InputError
from pinprick.models import ModelOptions, open_model, replicate_channels
from pinprick.models.differentiable import check_gradient_support, open_gradient_model
from pinprick.models.surrogate import open_surrogate
from tests.models.onnx.graphs import WEIGHTS, save_graph, save_linear
from tests.models.pytorch.helpers import capture_state, save_pt2
from tests.models.test_checkpoints import MEAN, STD, save_timm

IMAGES = np.random.default_rng(0).random((5, 3, 8, 10), np.float32)
SATURATING_WEIGHTS = 100 * WEIGHTS
BINARY_WEIGHTS = SATURATING_WEIGHTS * [0, 1, 0, 0]


class LinearModule(nn.Module):
    def __init__(self, transform_output=lambda logits: logits, weights=WEIGHTS):
        super().__init__()
        self.weights = nn.Parameter(torch.tensor(weights, dtype=torch.float32))
        self.transform_output = transform_output

    def forward(self, images):
        return self.transform_output(images.flatten(1) @ self.weights)


def compute_jacobian(spec, output_kind="logits", images=IMAGES, wrap_model=None, **option_values):
    """Return the logits and their (n, pixels, classes) derivatives."""
    options = ModelOptions(**option_values)
    opened = open_model(spec, options)
    opened = wrap_model(opened) if wrap_model else opened
    try:
        with open_gradient_model(spec, opened, options, images[:3], output_kind, False) as model:
            inputs = torch.tensor(images, requires_grad=True)
            logits = model.compute_logits(inputs)
            assert logits.dtype == torch.float32 and model.gradient_error is None
            columns = [
                torch.autograd.grad(column.sum(), inputs, retain_graph=True)[0].flatten(1)
                for column in logits.T
            ]
            return logits.detach().numpy(), torch.stack(columns, dim=2).numpy()
    finally:
        opened.close()


def assert_linear(result, weights, images=IMAGES):
    logits, jacobian = result
    scale = np.abs(weights).max()
    np.testing.assert_allclose(logits, images.reshape(len(images), -1) @ weights, atol=1e-4 * scale)
    np.testing.assert_allclose(jacobian, [weights] * len(images), atol=1e-5 * scale)


OUTPUT_FORMS = {
    "logits": (lambda z: z, "logits"),
    "dict": (lambda z: {"logits": z, "probabilities": z.softmax(1)}, "logits"),
    "softmax": (nn.Softmax(dim=1), "probabilities"),
    "auxiliary": (lambda z: {"scores": z.softmax(1), "aux": (-z).sigmoid()}, "probabilities"),
    "log_softmax": (lambda z: torch.log_softmax(z, -1), "logits"),
    "log_of_softmax": (lambda z: z.softmax(1).log(), "logits"),
    "percentages": (lambda z: 100 * z.softmax(1), "logits"),
    "rounded": (lambda z: z.softmax(1).round(decimals=2), "probabilities"),
    "sigmoids": (torch.sigmoid, "logits"),
}
BINARY_FORMS = {
    "logit": (lambda z: z[:, 1], "logits"),
    "sigmoid": (lambda z: z[:, 1:2].sigmoid(), "probabilities"),
    "in_place_sigmoid": (lambda z: z[:, 1].clone().sigmoid_(), "probabilities"),
    "softmax_column": (lambda z: z[:, :2].softmax(1)[:, 1], "probabilities"),
    "complement": (lambda z: torch.stack([1 - (p := z[:, 1].sigmoid()), p], 1), "probabilities"),
}


@pytest.mark.parametrize("form", [*OUTPUT_FORMS, *BINARY_FORMS])
def test_output_form_changes_neither_model_nor_surrogate_gradients(form):
    transform_output, output_kind = (OUTPUT_FORMS | BINARY_FORMS)[form]
    weights = SATURATING_WEIGHTS if form in OUTPUT_FORMS else BINARY_WEIGHTS[:, :2]
    module = LinearModule(transform_output, weights)
    assert_linear(compute_jacobian(module, output_kind), weights)

    def select_last_class(logits):
        np.testing.assert_allclose(logits, IMAGES[0].ravel() @ weights, atol=0.01)
        return np.eye(len(logits), dtype=np.float32)[-1]

    gradient = Surrogate(open_surrogate(module)).gradient(IMAGES[0], select_last_class)
    np.testing.assert_allclose(gradient.ravel(), weights[:, -1], atol=1e-3)


@pytest.mark.parametrize("form", ["logits", "sigmoids"])
def test_tag_selects_one_logit(form):
    module = LinearModule(OUTPUT_FORMS[form][0], SATURATING_WEIGHTS)
    output_kind = "logits" if form == "logits" else "probabilities"
    assert_linear(compute_jacobian(module, output_kind, tag=1), BINARY_WEIGHTS[:, :2])
    surrogate = Surrogate(
        open_surrogate(module, ModelOptions(tag="dog"), ["cat", "dog", "eel", "fox"])
    )
    gradient = surrogate.gradient(IMAGES[0], lambda logits: np.array([0, 1], np.float32))
    np.testing.assert_allclose(gradient.ravel(), SATURATING_WEIGHTS[:, 1], atol=1e-3)


def test_tag_of_softmax_is_its_log_odds():
    module = LinearModule(nn.Softmax(dim=1), SATURATING_WEIGHTS[:, :2])
    expected = BINARY_WEIGHTS[:, :2] - SATURATING_WEIGHTS[:, :1] * [0, 1]
    assert_linear(compute_jacobian(module, "probabilities", tag=1), expected)


def test_ensemble_is_not_reduced_to_one_member():
    def average_members(logits):
        return 50 * (logits.softmax(1) + (2 * logits).softmax(1))

    logits, _ = compute_jacobian(LinearModule(average_members))
    expected = average_members(torch.tensor(IMAGES.reshape(5, -1) @ WEIGHTS)).log()
    np.testing.assert_allclose(logits, expected, atol=1e-3)


def test_saturated_custom_softmax_has_finite_gradients():
    def compute_softmax(logits):
        exponentials = (logits - logits.amax(1, keepdim=True)).exp()
        return exponentials / exponentials.sum(1, keepdim=True)

    module = LinearModule(compute_softmax, SATURATING_WEIGHTS)
    logits, jacobian = compute_jacobian(module, "probabilities")
    assert np.isfinite(logits).all() and np.isfinite(jacobian).all()
    assert (logits.argmax(1) == (IMAGES.reshape(5, -1) @ WEIGHTS).argmax(1)).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_uncopyable_inference_module_is_differentiated_and_restored(dtype):
    with torch.inference_mode():
        module = LinearModule(lambda z: z.to(dtype).softmax(1)).to(dtype)
        module.lock, original = threading.Lock(), capture_state(module)
        result = compute_jacobian(module, "probabilities", std=0.5)
    assert_linear(result, 2 * module.weights.detach().float().numpy())
    assert capture_state(module) == original and module.weights.dtype == dtype


def test_float16_gradient_does_not_underflow():
    layers = [nn.Flatten(), nn.Linear(240, 1, bias=False), nn.Linear(1, 2, bias=False)]
    for layer in layers[1:]:
        nn.init.constant_(layer.weight, 2**-14)
    assert_linear(compute_jacobian(nn.Sequential(*layers).half()), np.full((240, 2), 2.0**-28))


def test_backward_leaves_parameters_without_gradients():
    module = LinearModule(lambda z: z.squeeze().softmax(dim=1))
    arguments = module, open_model(module), ModelOptions(), IMAGES, "probabilities", False
    with torch.no_grad(), open_gradient_model(*arguments) as model:
        inputs = torch.tensor(IMAGES[:1], requires_grad=True)
        model.compute_logits(inputs)[0, 2].backward()
        assert model.compute_logits(inputs[:0]).shape == (0, 4)
    np.testing.assert_allclose(inputs.grad.ravel(), WEIGHTS[:, 2])
    assert module.weights.grad is None and module.weights.requires_grad


def test_batch_above_the_memory_limit_is_recomputed():
    batch_sizes = []
    module = LinearModule(lambda z: batch_sizes.append(len(z)) or z.softmax(1))
    arguments = module, open_model(module), ModelOptions(), IMAGES, "probabilities", False
    with open_gradient_model(*arguments) as model:
        assert model.forward_count == sum(batch_sizes)
        batch_sizes.clear()
        model.max_retained_images = 3
        inputs = torch.tensor(IMAGES, requires_grad=True)
        model.compute_logits(inputs)[:, 0].sum().backward()
    np.testing.assert_allclose(inputs.grad.flatten(1), [WEIGHTS[:, 0]] * 5)
    assert sorted(batch_sizes) == [2, 2, 3, 3]


@pytest.mark.parametrize(
    "transform_output", [torch.detach, lambda z: z.numpy(), lambda z: torch.tensor(z.numpy())]
)
def test_module_without_gradients_returns_detached_logits(transform_output):
    module = LinearModule(transform_output)
    arguments = module, open_model(module), ModelOptions(), IMAGES, "logits", False
    with open_gradient_model(*arguments) as model:
        logits = model.compute_logits(torch.tensor(IMAGES, requires_grad=True))
    assert model.gradient_error and not logits.requires_grad
    np.testing.assert_allclose(logits, IMAGES.reshape(5, -1) @ WEIGHTS, atol=1e-4)


def test_module_that_overwrites_an_activation_has_gradients():
    module = LinearModule(lambda z: (z / 64).exp().log_().mul_(64))
    assert_linear(compute_jacobian(module), WEIGHTS)


def test_compiled_module_with_softmax():
    module = LinearModule(nn.Softmax(dim=1), SATURATING_WEIGHTS)
    result = compute_jacobian(torch.compile(module, backend="eager"), "probabilities")
    assert_linear(result, SATURATING_WEIGHTS)


def test_grayscale_gradient_sums_the_channels():
    images = IMAGES[:, :1].copy()
    result = compute_jacobian(
        LinearModule(), images=images, wrap_model=lambda model: replicate_channels(model, 3)
    )
    assert_linear(result, WEIGHTS.reshape(3, 80, 4).sum(axis=0), images)


def test_python_file_is_differentiated_with_the_opened_weights(tmp_path):
    (tmp_path / "net.py").write_text(
        "from torch import nn\nmodel = nn.Sequential(nn.Flatten(), nn.Linear(240, 4))"
    )
    expected = []

    def record_scores(model):
        expected.extend(model.predict_batch(IMAGES.copy()))
        return model

    logits, _ = compute_jacobian(f"{tmp_path}/net.py:model", wrap_model=record_scores)
    np.testing.assert_allclose(logits, expected, atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_fixed_batch_pt2_with_softmax(tmp_path, dtype):
    module = LinearModule(nn.Softmax(dim=1), SATURATING_WEIGHTS).to(dtype)
    module.register_forward_pre_hook(lambda _, inputs: inputs[0].to(dtype))
    path = save_pt2(module, tmp_path / "model.pt2", dynamic=False)
    assert_linear(compute_jacobian(path, "probabilities"), module.weights.detach().float().numpy())


def test_checkpoint_includes_its_preprocessing(tmp_path):
    module = save_timm(tmp_path / "model").eval()
    images = np.random.default_rng(0).random((2, 3, 32, 32), np.float32)
    _, jacobian = compute_jacobian(tmp_path / "model", images=images, runtime="torch")
    inputs = torch.tensor(images, requires_grad=True)
    mean, std = torch.tensor([MEAN, STD])[..., None, None]
    module((inputs - mean) / std)[:, 0].sum().backward()
    np.testing.assert_allclose(jacobian[..., 0], inputs.grad.flatten(1), atol=1e-6)


@pytest.mark.parametrize("batch_size", ["n", 1, 2])
@pytest.mark.parametrize("output", ["out", "probabilities"])
def test_onnx_graph_has_the_linear_gradient(tmp_path, batch_size, output):
    shape, outputs = (batch_size, 3, 8, 10), (output, "label")
    path = save_linear(tmp_path / "model.onnx", shape, outputs, SATURATING_WEIGHTS)
    rng_state = torch.get_rng_state()
    result = compute_jacobian(path, "logits" if output == "out" else output, std=0.5)
    assert_linear(result, 2 * SATURATING_WEIGHTS)
    assert torch.equal(torch.get_rng_state(), rng_state)


@pytest.mark.parametrize("shape", [("n", 240), ("n", 24, 10), ("n", 24, 10, 1)])
def test_onnx_input_layouts_and_external_weights(tmp_path, shape):
    path = save_linear(tmp_path / "model.onnx", shape, save_as_external_data=True)
    images = IMAGES.reshape(5, 1, 24, 10)
    assert_linear(compute_jacobian(path, images=images), WEIGHTS, images)


@pytest.mark.parametrize(("channel_order", "indices"), [("rgb", [0, 1, 2]), ("bgr", [2, 1, 0])])
def test_onnx_input_with_an_alpha_channel(tmp_path, channel_order, indices):
    weights = WEIGHTS.reshape(4, 60, 4) * np.float32([1, 1, 1, 0]).reshape(4, 1, 1)
    path, metadata = tmp_path / "model.onnx", {"Image.BitmapPixelFormat": f"{channel_order}a8"}
    save_linear(path, ("n", 4, 6, 10), weights=weights.reshape(240, 4), metadata=metadata)
    images = IMAGES[:, :, :6].copy()
    assert_linear(compute_jacobian(path, images=images), weights[indices].reshape(180, 4), images)


def test_onnx_matmul_with_constant_first_operand(tmp_path):
    nodes = [
        helper.make_node("Flatten", ["pixels"], ["rows"]),
        helper.make_node("Transpose", ["rows"], ["columns"], perm=[1, 0]),
        helper.make_node("MatMul", ["weights", "columns"], ["product"]),
        helper.make_node("Transpose", ["product"], ["out"], perm=[1, 0]),
    ]
    constants = {"weights": WEIGHTS.T}
    path = save_graph(tmp_path / "model.onnx", nodes, ("n", 3, 8, 10), ["out"], constants)
    assert_linear(compute_jacobian(path), WEIGHTS)


@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_onnx_graph_with_low_precision_weights(tmp_path, dtype):
    weights = (20 * WEIGHTS).round().astype(dtype)
    nodes = [
        helper.make_node("DequantizeLinear", ["stored", "scale"], ["weights"])
        if dtype == "int8"
        else helper.make_node("Identity", ["stored"], ["weights"]),
        helper.make_node("Flatten", ["pixels"], ["rows"]),
        helper.make_node("Gemm", ["rows", "weights"], ["logits"]),
        helper.make_node("Softmax", ["logits"], ["out"]),
    ]
    constants = {"stored": weights, "scale": np.float32(1)}
    input_dtype = "float32" if dtype == "int8" else dtype
    path = save_graph(tmp_path / "m.onnx", nodes, ("n", 3, 8, 10), ["out"], constants, input_dtype)
    assert_linear(compute_jacobian(path, "probabilities"), weights.astype(np.float32))


def test_current_onnx_export_has_the_gradients_of_its_module(tmp_path):
    torch.manual_seed(0)
    module = nn.Sequential(
        *(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Hardswish(), nn.AvgPool2d(2)),
        *(nn.Flatten(2), nn.TransformerEncoderLayer(20, 2, 8, 0, "gelu", batch_first=True)),
        *(nn.Flatten(), nn.Linear(80, 3)),
    ).eval()
    path, dynamic_shapes = tmp_path / "model.onnx", ({0: torch.export.Dim.DYNAMIC},)
    torch.onnx.export(module, (torch.tensor(IMAGES),), path, dynamic_shapes=dynamic_shapes)
    for actual, expected in zip(compute_jacobian(path), compute_jacobian(module), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_conversion_with_different_outputs_is_rejected(tmp_path):
    def replace_graph(model):
        save_linear(model.graph, weights=1.01 * WEIGHTS)
        return model

    with pytest.raises(InputError, match="differ from ONNX Runtime's"):
        compute_jacobian(save_linear(tmp_path / "model.onnx"), wrap_model=replace_graph)


def test_unsupported_operator_is_named(tmp_path):
    proto = onnx.load(path := save_linear(tmp_path / "model.onnx"))
    proto.graph.node[0].CopyFrom(
        helper.make_node("FastGelu", ["pixels"], ["floats"], domain="com.microsoft")
    )
    proto.opset_import.add(domain="com.microsoft", version=1)
    onnx.save(proto, path)
    with pytest.raises(InputError, match=r"operator com\.microsoft\.FastGelu is unsupported"):
        compute_jacobian(path)


def test_models_without_gradients_are_rejected(tmp_path):
    nodes = [helper.make_node("QuantizeLinear", ["pixels", "scale"], ["out"])]
    constants = {"scale": np.float32(1)}
    specs_by_reason = {
        "is a URL": "http://127.0.0.1/model",
        "len is a function": len,
        "takes uint8": save_linear(tmp_path / "uint8.onnx", dtype="uint8"),
        "returns labels": save_linear(tmp_path / "label.onnx", outputs=("label",)),
        "is quantized": save_graph(tmp_path / "int8.onnx", nodes, ("n", 4), ["out"], constants),
    }
    for reason, spec in specs_by_reason.items():
        with pytest.raises(InputError, match=f"{reason}.*or use access='auto'"):
            check_gradient_support(spec, ModelOptions())
    with pytest.raises(InputError, match="len is a function"):
        check_gradient_support(open_model(len), ModelOptions())
    with pytest.raises(InputError, match="Leave out precision"):
        check_gradient_support(LinearModule(), ModelOptions(runtime="openvino", precision="bf16"))


def test_check_imports_no_torch_and_names_the_missing_extra(tmp_path):
    script = (
        "import sys; from pinprick.models import ModelOptions, differentiable\n"
        "differentiable.check_gradient_support(sys.argv[1], ModelOptions())\n"
        "assert 'torch' not in sys.modules\n"
        "sys.modules['onnx2pytorch'] = None\n"
        "differentiable.check_gradient_support(sys.argv[1], ModelOptions())"
    )
    command = [sys.executable, "-c", script, save_linear(tmp_path / "model.onnx")]
    stderr = subprocess.run(command, capture_output=True, text=True).stderr
    assert "InputError" in stderr and "onnx2pytorch" in stderr and "[torch]" in stderr
