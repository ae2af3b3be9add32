"""Padding for models with a fixed batch size."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def pad_batch(batch: NDArray[Any], size: int | None) -> NDArray[Any]:
    """Repeat the last image until `batch` has at least `size` rows."""
    if size is None or len(batch) >= size:
        return batch
    return batch[np.minimum(np.arange(size), len(batch) - 1)]
