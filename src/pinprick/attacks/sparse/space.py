"""The interface between the searches and the perturbations of one norm and size."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from pinprick.attacks.sparse.region import Array
from pinprick.pixels import Image


class Perturbation(NamedTuple):
    """One perturbation or, with a leading axis on both fields, a batch."""

    positions: Array
    colors: Array
    """Boolean: each channel is 0 or 1, where a locally linear loss has its minimum."""

    def select_row(self, row: int) -> "Perturbation":
        return Perturbation(self.positions[row], self.colors[row])


def stack_perturbations(rows: Sequence[Perturbation]) -> Perturbation:
    return Perturbation(np.array([r.positions for r in rows]), np.array([r.colors for r in rows]))


class Space(Protocol):
    proposal_count: int
    """How many proposals to rank per query."""
    max_stall_count: int
    """The number of queries without progress that indicates a local minimum."""

    def sample_batch(self, count: int, restart_count: int) -> Perturbation:
        """Draw from the prior, which widens with `restart_count`."""

    def sample_neighbors(self, parent: Perturbation, count: int, step: int) -> Perturbation:
        """Draw variations of `parent`, which become smaller as `step` grows."""

    def sample_crossovers(self, parent: Perturbation, others: Perturbation) -> Perturbation:
        """Combine `parent` with each row of `others`."""

    def shrink_perturbation(self, larger: Perturbation) -> Perturbation:
        """Return a random part of a perturbation from a space of larger size."""

    def render_image(self, perturbation: Perturbation, background: Image) -> Image: ...

    def compute_features(self, batch: Perturbation) -> Array: ...

    def compute_kernel(self, a: Array, b: Array) -> Array:
        """Return the prior covariance of the loss between two batches of features."""
