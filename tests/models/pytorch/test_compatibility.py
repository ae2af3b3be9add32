"""A module that works in a `torch.no_grad()` evaluation loop gives the same predictions here."""

import copy
from collections import namedtuple
from contextlib import closing

import numpy as np
import pytest
import torch
from torch import nn

from pinprick import evaluate
from pinprick.errors import InputError, InvalidReplyError, RetryableError
from pinprick.models import open_model
from tests.models.pytorch.helpers import capture_state, compute_expected_scores


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.dropout, self.head = nn.Conv2d(3, 4, 3), nn.Dropout(), nn.Linear(4, 5)

    def extract_features(self, images):
        return self.dropout(self.conv(images)).amax((2, 3))

    def forward(self, images):
        return self.head(self.extract_features(images))


class SqueezedOutput(Classifier):
    def forward(self, images):
        return super().forward(images).squeeze()


class SoftmaxAfterSqueeze(Classifier):
    def forward(self, images):
        return super().forward(images.sub_(0.5)).squeeze().log_softmax(dim=1)


class InPlaceInput(Classifier):
    def forward(self, images):
        return super().forward(images.sub_(0.5).mul_(4).unsqueeze_(0)[0])


class CachedTensor(Classifier):
    offset = None

    def forward(self, images):
        if self.offset is None:
            self.offset = torch.linspace(1, 2, 5)
        return super().forward(images) * self.offset


class LazyHead(Classifier):
    def __init__(self):
        super().__init__()
        self.head = nn.LazyLinear(5)

    def forward(self, images):
        torch.manual_seed(0)
        return super().forward(images)


class InternalAutograd(Classifier):
    def forward(self, images):
        with torch.enable_grad():
            energy = super().forward(images.requires_grad_()).logsumexp(1).sum()
            (gradient,) = torch.autograd.grad(energy, images)
            return super().forward(images + gradient)


class ReusedOutputBuffer(Classifier):
    def __init__(self):
        super().__init__()
        self.output_buffer = torch.empty(6, 5)

    def forward(self, images):
        return self.output_buffer[: len(images)].copy_(super().forward(images))


class HalfParameterFirst(Classifier):
    dtype = torch.float16

    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.tensor(1.5, dtype=self.dtype))

    def forward(self, images):
        return super().forward(images) / self.temperature


class DoubleParameterFirst(HalfParameterFirst):
    dtype = torch.float64


class InternalCast(Classifier):
    def __init__(self):
        super().__init__()
        self.bfloat16()

    def forward(self, images):
        return super().forward(((images - 0.5) * 4).bfloat16()).float()


class UnregisteredWeights(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(5, dtype=torch.float64))
        self.weights = torch.linspace(-1, 1, 1200).reshape(240, 5)

    def forward(self, images):
        return images.sub_(0.5).flatten(1) @ self.weights * self.scale


class StridedBuffer(Classifier):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.full((3, 3), 2.0)[:1, 0])

    def forward(self, images):
        return super().forward(images) * self.scale


class TrainWithSideEffect(Classifier):
    sign = -1

    def train(self, mode=True):
        self.sign = -1 if mode else 1
        super().train(mode)

    def forward(self, images):
        return self.sign * super().forward(images)


class TrainWithoutArguments(Classifier):
    def train(self):
        nn.Module.train(self, True)

    def eval(self):
        nn.Module.train(self, False)


def predict_in_loop(module, images):
    module.eval()
    with torch.no_grad():
        return module(torch.tensor(images) / 255).detach().numpy()


def predict_with_retry(model, batch):
    try:
        return model.predict_batch(batch.copy())
    except RetryableError:
        return model.predict_batch(batch.copy())


def predict_in_batches(module, images, batch_size):
    with closing(open_model(module)) as model:
        starts = range(0, len(images), batch_size)
        return np.vstack([predict_with_retry(model, images[i : i + batch_size]) for i in starts])


@pytest.mark.parametrize(("batch_size", "dtype"), [(1, "float32"), (5, "uint8"), (6, "float32")])
@pytest.mark.parametrize(
    "module_class",
    [
        SqueezedOutput,
        SoftmaxAfterSqueeze,
        InPlaceInput,
        CachedTensor,
        LazyHead,
        InternalAutograd,
        ReusedOutputBuffer,
        HalfParameterFirst,
        DoubleParameterFirst,
        InternalCast,
        UnregisteredWeights,
        StridedBuffer,
        TrainWithSideEffect,
        TrainWithoutArguments,
    ],
)
def test_scores_match_an_evaluation_loop(uint8_images, module_class, batch_size, dtype):
    images = uint8_images if dtype == "uint8" else uint8_images / np.float32(255)
    module = module_class()
    scores = predict_in_batches(module, images, batch_size)
    np.testing.assert_allclose(scores, predict_in_loop(module_class(), uint8_images), atol=1e-5)
    assert all(submodule.training for submodule in module.modules())


@pytest.mark.parametrize("module_class", [CachedTensor, LazyHead])
def test_module_can_be_trained_afterwards(uint8_images, module_class):
    module = module_class()
    predict_in_batches(module, uint8_images, 6)
    module(torch.rand(2, 3, 8, 10)).sum().backward()
    assert module.head.weight.grad.any()


def test_weights_keep_their_storage_and_strides_during_the_run(uint8_images):
    module = Classifier().eval()
    original = capture_state(module)
    with closing(open_model(module)) as model:
        model.predict_batch(uint8_images)
        assert capture_state(module) == original


def test_half_module_with_float32_layers_receives_half_input(uint8_images):
    module = nn.Sequential(Classifier().half(), nn.LayerNorm(5)).eval()
    with torch.no_grad():
        expected = module((torch.tensor(uint8_images) / 255).half()).numpy()
    np.testing.assert_array_equal(predict_in_batches(module, uint8_images, 6), expected)


def test_train_side_effect_is_restored(uint8_images):
    module = TrainWithSideEffect()
    predict_in_batches(module, uint8_images, 6)
    assert module.sign == -1


def test_training_loop_named_train_is_never_run(uint8_images):
    class Trainer(Classifier):
        def train(self):
            pytest.fail("The training loop ran.")

    module = Trainer()
    expected = compute_expected_scores(Classifier(), uint8_images)
    np.testing.assert_allclose(predict_in_batches(module, uint8_images, 6), expected, atol=1e-5)
    assert module.training and module.dropout.training


@pytest.mark.parametrize("batch_size", [1, 6])
@pytest.mark.parametrize(
    "wrap_output",
    [
        lambda y: {"features": y + 1, "logits": y},
        lambda y: {"features": y + 1, "class_scores": y, "loss": None},
        lambda y: {"aux": y + 1, "out": y},
        lambda y: {"y": y.squeeze()},
        lambda y: {"aux_logits": y + 1, "out": y},
        lambda y: {"quality_score": y + 1, "out": y},
        lambda y: (y.squeeze(), torch.zeros(len(y), 4, 2, 2)),
        lambda y: (torch.zeros(len(y), 4, 2, 2), y),
        lambda y: (y.sum(), y, [y + 1], None),
        lambda y: [y, y.argmax(1)],
        lambda y: (y, y.softmax(1)),
        lambda y: (y, y.repeat(1, 3)),
        lambda y: {"label": y.argmax(1), "scores": y},
        lambda y: namedtuple("Output", "aux_logits logits")(y + 1, y),
        lambda y: namedtuple("Output", "main aux")(y, y + 1),
        lambda y: namedtuple("Output", "embedding probabilities")(y + 1, y),
    ],
)
def test_scores_are_selected_from_multiple_outputs(uint8_images, wrap_output, batch_size):
    module = Classifier()
    expected = predict_in_loop(module, uint8_images)
    module.register_forward_hook(lambda _, inputs, output: wrap_output(output))
    scores = predict_in_batches(module, uint8_images, batch_size)
    np.testing.assert_allclose(scores, expected, atol=1e-5)


def test_ambiguous_dict_output_is_rejected(uint8_images):
    module = Classifier()
    module.register_forward_hook(lambda _, inputs, output: {"a": output, "b": output})
    with pytest.raises(InvalidReplyError, match=r"\['a', 'b'\].*'logits'"):
        predict_in_batches(module, uint8_images, 6)


@pytest.mark.parametrize("batch_size", [1, 6])
@pytest.mark.parametrize(
    "wrap_output",
    [
        lambda y: (y.repeat(1, 3), y),
        lambda y: [y.roll(1, 1), y],
        lambda y: (y.amax(1), y.argmax(1)),
        lambda y: y.topk(3),
        lambda y: (y.argmax(1), y.repeat(1, 3)),
        lambda y: (y.argmax(1).tolist(), y.repeat(1, 3)),
        lambda y: {"aux_logits": y + 1, "y": y},
        lambda y: namedtuple("Output", "first second")(y + 1, y),
    ],
)
def test_ambiguous_outputs_are_rejected(uint8_images, wrap_output, batch_size):
    module = Classifier()
    module.register_forward_hook(lambda _, inputs, output: wrap_output(output))
    with pytest.raises(InvalidReplyError, match="Return only the scores"):
        predict_in_batches(module, uint8_images, batch_size)


@pytest.mark.parametrize("batch_size", [1, 4])
def test_call_repeated_with_another_dtype_is_counted(uint8_images, batch_size):
    module, batch_sizes = Classifier().half(), []
    module.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0])))
    result = evaluate(module, uint8_images, budget=5, batch_size=batch_size)
    assert result.complete and sum(batch_sizes) == result.total_queries


def test_call_repeated_with_padding_is_counted(uint8_images):
    module, batch_sizes = SoftmaxAfterSqueeze(), []
    module.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0])))
    result = evaluate(module, uint8_images, budget=5, batch_size=1)
    assert result.complete and batch_sizes == [1] + [2] * (result.total_queries - 1)


@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize("module_class", [SqueezedOutput, SoftmaxAfterSqueeze, InternalAutograd])
def test_adversarial_examples_fool_an_evaluation_loop(uint8_images, module_class, batch_size):
    module = module_class()
    # Centering the logits puts the images near the decision boundaries.
    module.head.bias.data -= torch.tensor(predict_in_loop(module, uint8_images).mean(0))
    labels = predict_in_loop(module, uint8_images).argmax(1)
    result = evaluate(module, uint8_images, labels, eps=0.2, budget=30, batch_size=batch_size)
    assert result.complete and result.clean_correct.all() and result.success.any()
    predictions = predict_in_loop(module, result.adversarial).argmax(1)
    np.testing.assert_array_equal(predictions != labels, result.success)


def test_batch_statistics_are_computed_per_image(uint8_images):
    module = nn.Sequential(nn.BatchNorm2d(3, track_running_stats=False), Classifier())
    rows = [predict_in_loop(copy.deepcopy(module), image[None]) for image in uint8_images]
    batch_sizes = []
    module.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0])))
    result = evaluate(module, uint8_images, np.vstack(rows).argmax(1), budget=5, batch_size=4)
    assert result.complete and result.clean_correct.all()
    assert batch_sizes == [1] * result.total_queries


def test_batch_statistics_that_need_several_images_are_rejected(uint8_images):
    module = nn.Sequential(Classifier(), nn.BatchNorm1d(5, track_running_stats=False))
    with pytest.raises(InputError, match=r"layer '1'.*track_running_stats=True"):
        evaluate(module, uint8_images, budget=5)
    assert module.training
