"""The top two classes of every reply in a batch, found with a few array operations."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pinprick.labels import Reply

type RankedReply = tuple[NDArray[np.floating], int, int]
"""A row of scores, its top class and the runner-up."""

_MIN_BATCH_SIZE = 8
_MAX_LEAD = 1e30


def rank_replies(replies: Sequence[Reply]) -> Sequence[Any]:
    """Return one `RankedReply` per row, or `replies` itself unless it is a matrix of scores."""
    if not isinstance(replies, np.ndarray) or len(replies) < _MIN_BATCH_SIZE:
        return replies
    rows, labels = np.arange(len(replies)), replies.argmax(axis=1)
    others = replies.copy()
    others[rows, labels] = -np.inf
    runners_up = others.argmax(axis=1)
    with np.errstate(all="ignore"):
        leads = np.subtract(replies[rows, labels], others[rows, runners_up], dtype=np.float64)
    # The comparison also fails for NaN, and for a single column, which has no runner-up.
    if not leads.max() < _MAX_LEAD:
        return replies
    return list(zip(replies, labels.tolist(), runners_up.tolist(), strict=True))
