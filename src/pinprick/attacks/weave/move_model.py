"""An online linear model of which local moves improve a direction."""

from typing import NamedTuple

import numpy as np

from pinprick.attacks.weave.patterns import Window, compute_nonzero_norm
from pinprick.pixels import Image

_LEARNING_RATE, _BIAS_LEARNING_RATE = 0.4, 0.05
# The gradient changes with the direction, so the weights decay at each update.
_WEIGHT_DECAY = 0.98
_INITIAL_ACCEPTANCE_RATE = 0.24


class Move(NamedTuple):
    """New values for a window of the direction."""

    score: float
    window: Window
    patch: Image
    features: Image
    """The change of the window, with an L2 norm of 1."""


class MoveModel:
    """Least mean squares of acceptance on the change of each pixel.

    A few labels cannot predict a good move, but they show which moves resemble rejected ones.
    """

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._weights = np.zeros(shape, np.float32)
        self._bias = _INITIAL_ACCEPTANCE_RATE

    def score_move(self, window: Window, old_patch: Image, patch: Image) -> Move:
        """The score is the predicted probability of acceptance, minus that of an average move."""
        features = np.subtract(patch, old_patch, dtype=np.float32)
        features /= compute_nonzero_norm(features)
        return Move(float(np.vdot(features, self._weights[:, *window])), window, patch, features)

    def observe_outcome(self, move: Move, is_accepted: bool) -> None:
        error = is_accepted - self._bias - move.score
        self._bias += _BIAS_LEARNING_RATE * error
        self._weights *= _WEIGHT_DECAY
        self._weights[:, *move.window] += _LEARNING_RATE * error * move.features
