"""Surrogates as attacks see them: networks whose logits are mapped to the model's classes."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from pinprick.labels import Label
from pinprick.pixels import Image, InputSize

type Logits = NDArray[np.float32]
type Weigh = Callable[[Logits], Logits]

_COSINE_SCALE = 10
_UNSEEN_LOGIT = -100


class SurrogateNetwork(Protocol):
    """A differentiable network with classes of its own. Calls do not count as queries."""

    name: str
    fingerprint: str
    input_size: InputSize
    seconds: float

    def compute_logits(self, images: Sequence[Image]) -> Logits: ...

    def submit_gradient(
        self, image: Image, weigh: Weigh, transform: NDArray[np.float32] | None = None
    ) -> Callable[[], Image]:
        """Return a function that gives the gradient. Yield `SUSPEND` first, to share a batch."""


class PrototypeHead:
    """Maps a network's logits to scaled cosine similarities with each class's mean logits."""

    def __init__(self, logits: Logits, labels: Sequence[Label], class_count: int | None) -> None:
        """`labels` are the model's predictions. With `class_count`, they are the output indices."""
        counts = Counter(labels)
        self.columns: dict[Label, int] = {
            label: int(label) if class_count else index for index, label in enumerate(counts)
        }
        singleton_count = sum(count == 1 for count in counts.values())
        self.unseen_mass = singleton_count / len(labels) if len(counts) > 1 else 1.0
        """The Good-Turing estimate of the probability of a class that has no prototype."""
        self._output_count = class_count or len(counts)
        self._output_indices = np.array(list(self.columns.values()))
        # A constant added to all logits carries no information.
        logits = logits - logits.mean(axis=1, keepdims=True)
        self._center = logits.mean(axis=0)
        features = _normalize_rows(logits - self._center)
        rows = {label: index for index, label in enumerate(counts)}
        sums = np.zeros((len(counts), logits.shape[1]), np.float32)
        np.add.at(sums, [rows[label] for label in labels], features)
        self._prototypes = _COSINE_SCALE * _normalize_rows(sums) * (len(counts) > 1)

    def backpropagate(self, logits: Logits, weigh: Weigh) -> Logits:
        """Return the gradient of `weigh(outputs) @ outputs` with respect to `logits`."""
        centered = logits - logits.mean() - self._center
        norm = np.linalg.norm(centered) + np.float32(1e-12)
        features = centered / norm
        outputs = np.full(self._output_count, _UNSEEN_LOGIT, np.float32)
        outputs[self._output_indices] = self._prototypes @ features
        gradient = weigh(outputs)[self._output_indices] @ self._prototypes
        return (gradient - features * (gradient @ features)) / norm


def _normalize_rows(rows: Logits) -> Logits:
    return rows / (np.linalg.norm(rows, axis=1, keepdims=True) + np.float32(1e-12))


class Surrogate:
    """A network with the model's classes, either its own or through `head`."""

    def __init__(self, network: SurrogateNetwork, head: PrototypeHead | None = None) -> None:
        self.network, self.head = network, head

    def get_column(self, label: Label) -> int | None:
        """Return the index of `label` in the logits, or None if the head has no prototype of it."""
        if self.head is None:
            return label if isinstance(label, int) else None
        return self.head.columns.get(label)

    def backpropagate(self, logits: Logits, weigh: Weigh) -> Logits:
        """Convert `weigh`, which takes the model's classes, to weights on the network's own."""
        return weigh(logits) if self.head is None else self.head.backpropagate(logits, weigh)

    def submit_gradient(self, image: Image, weigh: Weigh) -> Callable[[], Image]:
        return self.network.submit_gradient(image, lambda z: self.backpropagate(z, weigh))

    def gradient(self, image: Image, weigh: Weigh) -> Image:
        """Return the input gradient of `weigh(logits) @ logits`, with the weights held constant."""
        return self.submit_gradient(image, weigh)()
