"""Runs gradient attacks without the engine, on models whose optimal perturbation is known."""

import numpy as np
import pytest

from pinprick.attacks import registry
from pinprick.attacks.protocol import Task
from pinprick.pixels import to_float
from pinprick.threat import Threat

torch = pytest.importorskip("torch")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
NORMS = ["linf", "l2", "l1"]
SHAPE = (3, 8, 8)


class FunctionModel:
    """A `GradientModel` that counts the images in its forward and backward passes."""

    device = DEVICE

    def __init__(self, function, is_randomized=False):
        self.function, self.is_randomized = function, is_randomized
        self.forward_count = self.backward_count = self.max_batch_size = 0

    def compute_logits(self, images):
        self.forward_count += len(images)
        self.max_batch_size = max(self.max_batch_size, len(images))
        logits = self.function(images)
        if logits.requires_grad:
            logits.register_hook(self._count_backward)
        return logits

    def _count_backward(self, gradient):
        self.backward_count += len(gradient)


class LinearClassifier:
    def __init__(self, class_count=10, shape=SHAPE, seed=0):
        self.weights = np.random.default_rng(seed).normal(size=(class_count, np.prod(shape)))
        self._tensor = torch.tensor(self.weights.T, dtype=torch.float32, device=DEVICE)

    def __call__(self, images):
        return (images.flatten(1) - 0.5) @ self._tensor

    def compute_min_distance(self, image, norm):
        """Return the distance to the nearest decision boundary within the pixel range."""
        pixels = image.ravel().astype(float)
        logits = self.weights @ (pixels - 0.5)
        label = logits.argmax()
        return min(
            _solve_min_distance(pixels, weights - self.weights[label], logits[label] - logit, norm)
            for rival, (weights, logit) in enumerate(zip(self.weights, logits, strict=True))
            if rival != label
        )


def _solve_min_distance(pixels, weights, margin, norm):
    """The optimum saturates pixels along a one-parameter path, on which the gain is monotone."""
    headroom, magnitudes = np.where(weights > 0, 1 - pixels, pixels), np.abs(weights)
    order = np.argsort(-magnitudes)
    offsets = np.empty_like(headroom)
    offsets[order] = np.cumsum(headroom[order]) - headroom[order]
    low, high = 0.0, 1e6
    for _ in range(70):
        middle = (low + high) / 2
        amounts = {"linf": middle, "l2": middle * magnitudes, "l1": middle - offsets}[norm]
        amounts = np.clip(amounts, 0, headroom)
        low, high = (middle, high) if amounts @ magnitudes < margin else (low, middle)
    return Threat(norm).size(amounts)


def make_images(count, shape=SHAPE, seed=1):
    """Return 8-bit images as floats, with about a fifth of the pixels at 0 or 1."""
    levels = np.random.default_rng(seed).integers(-32, 288, (count, *shape)).clip(0, 255)
    return to_float(levels.astype(np.uint8))


def predict_labels(function, images):
    inputs = torch.tensor(np.stack([to_float(image) for image in images]), device=DEVICE)
    return function(inputs).argmax(1).tolist()


def run_attack(
    name, model, images, norm, eps, *, labels=None, targets=None, seeds=None, **settings
):
    """Return the outcomes and the threat. `settings` holds threat fields and attack options."""
    model = model if isinstance(model, FunctionModel) else FunctionModel(model)
    pixels, minimize = settings.pop("pixels", "float"), settings.pop("minimize", False)
    threat = Threat(norm, eps, targets is not None, "gradients", pixels, minimize)
    labels = labels or predict_labels(model.function, images)
    tasks = [
        Task(image, label, target, threat, 1000)
        for image, label, target in zip(
            images, labels, targets or [None] * len(images), strict=True
        )
    ]
    rngs = [np.random.default_rng(seed) for seed in seeds or range(len(images))]
    return registry.get_attack(name).search(model, tasks, rngs, **settings), threat


def create_network(class_count=10):
    """Return a two-layer ReLU network with fixed random weights."""
    hidden, output = (
        torch.nn.Linear(np.prod(SHAPE), 64),
        torch.nn.Linear(64, class_count, bias=False),
    )
    rng = np.random.default_rng(2)
    for layer in (hidden, output):
        weights = rng.normal(size=layer.weight.shape) / np.sqrt(layer.in_features)
        layer.weight.data = torch.tensor(
            4 * (weights - weights.mean(1, keepdims=True)), dtype=torch.float32
        )
    hidden.bias.data.zero_()
    network = torch.nn.Sequential(torch.nn.Flatten(), hidden, torch.nn.ReLU(), output)
    return network.requires_grad_(False).to(DEVICE)
