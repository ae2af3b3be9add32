"""Distortions of a classifier's scores that preserve every predicted label."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from scipy.special import softmax

from benchmarks.models import BenchmarkModel
from benchmarks.suite import BenchmarkConfig

type Array = NDArray[np.floating]

_MIN_MARGIN = 1e-4
_AAA_PERIOD = 6


@dataclass(frozen=True)
class Distortion:
    title: str
    distort_logits: Callable[[Array, Array, np.random.Generator], Array]
    """Maps (logits, images, rng) to scores whose argmax is that of `logits`."""


def compute_margins(logits: Array) -> Array:
    top_two = np.sort(logits, axis=1)[:, -2:]
    return top_two[:, 1] - top_two[:, 0]


def replace_margins(logits: Array, margins: Array) -> Array:
    """Return `logits` with each row's largest entry set to the runner-up plus `margins`."""
    result = logits.copy()
    result[np.arange(len(logits)), logits.argmax(axis=1)] += np.maximum(
        margins, _MIN_MARGIN
    ) - compute_margins(logits)
    return result


def restore_labels(scores: Array, logits: Array) -> Array:
    """Swap each row's largest score into the column of the largest logit."""
    rows, labels, top = np.arange(len(scores)), logits.argmax(axis=1), scores.argmax(axis=1)
    result = scores.copy()
    result[rows, top], result[rows, labels] = scores[rows, labels], scores[rows, top] + _MIN_MARGIN
    return result


def compute_attractors(margins: Array) -> Array:
    return (np.floor(margins / _AAA_PERIOD) + 0.5) * _AAA_PERIOD


def apply_aaa_linear(logits: Array, images: Array, rng: np.random.Generator) -> Array:
    """The target margin of AAA (Chen et al., NeurIPS 2022), without its calibration term."""
    margins = compute_margins(logits)
    return replace_margins(logits, 2 * compute_attractors(margins) - margins)


def apply_aaa_sine(logits: Array, images: Array, rng: np.random.Generator) -> Array:
    margins = compute_margins(logits)
    phases = np.pi * (1 - 2 * (margins - compute_attractors(margins)) / _AAA_PERIOD)
    return replace_margins(logits, margins - 0.7 * _AAA_PERIOD * np.sin(phases))


def round_probabilities(logits: Array, images: Array, rng: np.random.Generator) -> Array:
    return restore_labels(softmax(logits, axis=1).round(1), logits)


def reverse_margins(logits: Array, images: Array, rng: np.random.Generator) -> Array:
    return replace_margins(logits, 4 / (1 + compute_margins(logits)))


def add_small_noise(logits: Array, images: Array, rng: np.random.Generator) -> Array:
    return restore_labels(logits + rng.normal(0, 0.05, logits.shape), logits)


def add_large_noise(logits: Array, images: Array, rng: np.random.Generator) -> Array:
    return restore_labels(logits + rng.normal(0, 1, logits.shape), logits)


def add_hashed_noise(logits: Array, images: Array, rng: np.random.Generator) -> Array:
    """The noise is a function of the image, so repeating a query does not reveal it."""
    noise = [
        np.random.default_rng(zlib.crc32(image.tobytes())).normal(0, 0.2, logits.shape[1])
        for image in images
    ]
    return restore_labels(logits + np.array(noise), logits)


@cache
def create_decoy_weights(size: int) -> Array:
    weights = np.random.default_rng(0).normal(size=size)
    return weights / np.linalg.norm(weights)


def multiply_by_decoy(logits: Array, images: Array, rng: np.random.Generator) -> Array:
    """The margin stays smooth and zero on the boundary, but has a false descent direction."""
    projections = (images.reshape(len(images), -1) - 0.5) @ create_decoy_weights(images[0].size)
    return replace_margins(logits, compute_margins(logits) * np.exp(8 * projections))


def penalize_high_frequencies(logits: Array, images: Array, rng: np.random.Generator) -> Array:
    energy = sum((np.diff(images, axis=axis) ** 2).mean(axis=(1, 2, 3)) for axis in (2, 3))
    return replace_margins(logits, compute_margins(logits) * np.exp(-100 * energy))


def shuffle_other_classes(logits: Array, images: Array, rng: np.random.Generator) -> Array:
    """Permute the other classes' logits, and report the margin to a random one of them."""
    order = np.argsort(-logits, axis=1, kind="stable")
    sorted_logits = np.take_along_axis(logits, order, axis=1)
    others = rng.permuted(sorted_logits[:, 1:], axis=1)
    result = logits.copy()
    np.put_along_axis(result, order[:, 1:], others, axis=1)
    return replace_margins(result, sorted_logits[:, 0] - others[:, 0])


def reverse_small_margins(logits: Array, images: Array, rng: np.random.Generator) -> Array:
    """Margins above 0.5 are unchanged, so a search is misled only near the boundary."""
    margins = compute_margins(logits)
    return replace_margins(logits, np.maximum(margins, 1 - margins))


DISTORTIONS = {
    "aaa-linear": Distortion("AAA, linear", apply_aaa_linear),
    "aaa-sine": Distortion("AAA, sine", apply_aaa_sine),
    "rounded": Distortion("Probabilities rounded to 0.1", round_probabilities),
    "reversed": Distortion("Reversed margin", reverse_margins),
    "reversed-near": Distortion("Margin reversed below 0.5", reverse_small_margins),
    "small-noise": Distortion("Logit noise, std 0.05", add_small_noise),
    "large-noise": Distortion("Logit noise, std 1", add_large_noise),
    "hashed-noise": Distortion("Noise seeded by the image, std 0.2", add_hashed_noise),
    "decoy": Distortion("Margin times exp(linear function)", multiply_by_decoy),
    "high-frequency": Distortion("Margin falls with high frequencies", penalize_high_frequencies),
    "shuffled": Distortion("Shuffled other classes", shuffle_other_classes),
}


@dataclass(frozen=True, kw_only=True)
class DistortedModel(BenchmarkModel):
    """An ONNX model followed by `DISTORTIONS[distortion]`."""

    distortion: str

    def resolve_model(self, config: BenchmarkConfig) -> Callable[[Array], Array]:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = config.thread_count or 0
        session = onnxruntime.InferenceSession(super().resolve_model(config), options)
        input_name = session.get_inputs()[0].name
        distort_logits, rng = DISTORTIONS[self.distortion].distort_logits, np.random.default_rng(0)

        def predict_scores(images: Array) -> Array:
            logits = session.run(None, {input_name: images})[0].astype(np.float64)
            return distort_logits(logits, images, rng)

        return predict_scores


def distort_model(model: BenchmarkModel, distortion: str) -> DistortedModel:
    return DistortedModel(
        f"{model.key}-{distortion}",
        f"{model.title}, {DISTORTIONS[distortion].title}",
        model.source,
        model.data_template,
        distortion=distortion,
    )
