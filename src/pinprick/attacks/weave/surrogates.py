"""Transferable gradients of the surrogates for one image. They cost no queries."""

import math
from collections.abc import Generator, Hashable
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np

from pinprick.attacks.protocol import SUSPEND, Task
from pinprick.attacks.surrogates import Logits, Surrogate
from pinprick.attacks.weave.patterns import normalize_rms
from pinprick.labels import Label
from pinprick.pixels import Image, Pixels

type Computation[T] = Generator[Pixels, Any, T]
"""Yields only `SUSPEND`."""

_IDENTITY = np.eye(2, 3, dtype=np.float32)
# Augmentation, as fractions of the image's side or of the pixel range.
_MAX_SHIFT, _MAX_ZOOM, _MAX_DARKENING, _NOISE_WIDTH = 0.03, 0.04, 0.3, 0.1
_MIN_SIDE_TO_INTERPOLATE = 64
_MAX_UPSAMPLING = 3
_LOGIT_UPDATE_RATE, _RIVAL_SHARPNESS = 0.25, 6
# A class belongs to the clean prediction if it has this fraction of the top probability.
_PLAUSIBLE_FRACTION = 0.3


class RivalTracker:
    """Makes all surrogates head for one class, that of the highest moving average of logits."""

    def __init__(self) -> None:
        # The keys distinguish outputs with different classes.
        self._mean_logits: dict[Hashable, Logits] = {}
        self._rivals: dict[Hashable, int] = {}
        self._abandoned_rivals: dict[Hashable, list[int]] = {}

    def abandon_rival(self) -> None:
        for key, rival in self._rivals.items():
            max_count = (len(self._mean_logits[key]) - 1) // 2
            self._abandoned_rivals[key] = [rival, *self._abandoned_rivals.get(key, [])][:max_count]

    def compute_weights(self, logits: Logits, class_weights: Logits, is_own: bool) -> Logits:
        """Return the weights on `logits` that favor the rival over the weighted classes."""
        key = is_own, len(logits)
        mean = self._mean_logits.get(key, logits)
        self._mean_logits[key] = mean = mean + _LOGIT_UPDATE_RATE * (logits - mean)
        sharpened = mean * _RIVAL_SHARPNESS
        sharpened[self._abandoned_rivals.get(key, [])] = -1e29
        weights = _compute_log_odds_gradient(sharpened, class_weights)
        self._rivals[key] = int(weights.argmax())
        return weights


class SurrogateGradients:
    """Gradients of the attack's objective, from each surrogate in turn.

    Each is taken on a randomly shifted, zoomed, darkened and noisy input, since a perturbation that
    survives these changes also transfers better.
    """

    def __init__(self, task: Task, rng: np.random.Generator) -> None:
        self._task, self._rng = task, rng
        self.surrogates = [
            surrogate
            for surrogate in task.surrogates
            if task.target is None or surrogate.get_column(task.target) is not None
        ]
        self._clean_logits: dict[Surrogate, Logits] = {}
        self._clean_probabilities: dict[int, Logits] = {}
        """Summed over the surrogates, by their class count."""
        self.rival: Label | None = None
        """The model's own runner-up, if its scores are known. It replaces the surrogates' guess."""

    @property
    def is_transfer_likely(self) -> bool:
        """False if all surrogates have other classes and were trained on much larger images."""
        max_height = _MAX_UPSAMPLING * self._task.image.shape[1]
        return any(
            surrogate.head is None or (surrogate.network.input_size.height or 0) <= max_height
            for surrogate in self.surrogates
        )

    def compute_clean_gradient(self) -> Computation[Image]:
        """Call this first. It drops the surrogates whose gradient is zero or not finite."""
        get_gradients = [
            surrogate.network.submit_gradient(
                self._task.image, partial(self._weigh_clean_logits, surrogate), _IDENTITY
            )
            for surrogate in self.surrogates
        ]
        yield SUSPEND
        gradients = [self._normalize_gradient(get_gradient()) for get_gradient in get_gradients]
        self.surrogates = [s for s, g in zip(self.surrogates, gradients, strict=True) if g.any()]
        self._surrogate_cycle = cycle(self.surrogates)
        for logits in map(self._clean_logits.__getitem__, self.surrogates):
            total = self._clean_probabilities.get(len(logits), 0)
            self._clean_probabilities[len(logits)] = total + _compute_softmax(logits)
        return normalize_rms(sum(gradients, np.zeros_like(self._task.image)))

    def compute_gradient(
        self, delta: Image, rivals: RivalTracker, augmentation: float = 1
    ) -> Computation[Image]:
        """Return the next surrogate's gradient at `delta`, with unit RMS."""
        surrogate, rng = next(self._surrogate_cycle), self._rng
        noise = rng.random(delta.shape, np.float32) - np.float32(0.5)
        image = (self._task.image + delta).clip(0, 1) + noise * (_NOISE_WIDTH * augmentation)
        image *= 1 - _MAX_DARKENING * augmentation * rng.random()
        get_gradient = surrogate.network.submit_gradient(
            image,
            partial(self._weigh_logits, surrogate, rivals, rng.random(), None),
            self._sample_transform(augmentation),
        )
        yield SUSPEND
        return self._normalize_gradient(get_gradient())

    def _normalize_gradient(self, gradient: Image) -> Image:
        if not math.isfinite(np.vdot(gradient, gradient)):
            gradient = np.nan_to_num(gradient, posinf=0, neginf=0)
        return normalize_rms(gradient if self._task.mask is None else gradient * self._task.mask)

    def _sample_transform(self, augmentation: float) -> Logits:
        sides = np.array(self._task.image.shape[:0:-1])
        zoom, *shifts = self._rng.uniform(-augmentation, augmentation, 3)
        shifts_in_pixels = _MAX_SHIFT * sides * shifts
        if sides.min() < _MIN_SIDE_TO_INTERPOLATE:
            # Interpolation would erase the fine detail that networks for small images respond to.
            zoom, shifts_in_pixels = 0, shifts_in_pixels.round()
        transform = _IDENTITY * np.float32(1 + _MAX_ZOOM * zoom)
        transform[:, 2] = 2 * shifts_in_pixels / sides
        return transform

    def _weigh_clean_logits(self, surrogate: Surrogate, logits: Logits) -> Logits:
        self._clean_logits[surrogate] = logits
        return self._weigh_logits(surrogate, RivalTracker(), 0.5, _compute_softmax(logits), logits)

    def _weigh_logits(
        self,
        surrogate: Surrogate,
        rivals: RivalTracker,
        sample: float,
        probabilities: Logits | None,
        logits: Logits,
    ) -> Logits:
        """Return the objective's gradient with respect to the network's own `logits`.

        A head lacks the classes that no clean image has. As often as these are likely, the
        objective is instead to leave the networks' own clean prediction.
        """
        task, head = self._task, surrogate.head
        column = surrogate.get_column(task.label if task.target is None else task.target)
        if column is None or (task.target is None and head and sample < head.unseen_mass):
            if probabilities is None:
                probabilities = self._clean_probabilities[len(logits)]
            is_plausible = probabilities >= _PLAUSIBLE_FRACTION * probabilities.max()
            is_plausible[probabilities.argmin()] = False
            return rivals.compute_weights(logits, probabilities * is_plausible, is_own=True)

        def weigh_classes(class_logits: Logits) -> Logits:
            one_hot = (np.arange(len(class_logits)) == column).astype(np.float32)
            if task.target is not None:
                return -_compute_log_odds_gradient(class_logits, one_hot)
            if self.rival is not None and (rival := surrogate.get_column(self.rival)) is not None:
                return (np.arange(len(class_logits)) == rival).astype(np.float32) - one_hot
            return rivals.compute_weights(class_logits, one_hot, is_own=head is None)

        return surrogate.backpropagate(logits, weigh_classes)


def _compute_softmax(logits: Logits) -> Logits:
    exponentials = np.exp(logits - logits.max())
    return exponentials / exponentials.sum()


def _compute_log_odds_gradient(logits: Logits, class_weights: Logits) -> Logits:
    """Return the gradient of the log-odds against the classes that have a weight.

    Unlike the gradient of cross-entropy, it does not vanish when the softmax saturates.
    """
    others = _compute_softmax(np.where(class_weights > 0, np.float32(-1e30), logits))
    return others - class_weights / (class_weights.sum() + np.float32(1e-30))
