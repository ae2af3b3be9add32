"""Refusing a run that cannot give a useful result: too low an accuracy, or too low a query cap."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from pinprick.engine.search.sequence import AttackSequence
from pinprick.engine.setup.model_identity import PROBE_COUNT
from pinprick.errors import InputError
from pinprick.labels import Label

# Accuracy is low below this fraction of the way from chance to 100%.
_LOW_ACCURACY_FRACTION = 0.25
_ONE_SIDED_95_Z = 1.645
_POSSIBLE_CAUSES = (
    "Check for a label offset (1-based labels), the class order or a renumbered "
    "subset of the classes (--classes), "
    "missing or doubled normalisation (--mean, --std, --pixel-range) and the channel order (BGR)."
)


def check_clean_accuracy(
    pairs: Sequence[tuple[Label, Label]], class_count: int | None, allow_low_accuracy: bool
) -> str | None:
    """`pairs` are (label, prediction). Raises if accuracy is significantly low; else may warn."""
    n = len(pairs)
    chance = 1 / (class_count or max(2, len({label for pair in pairs for label in pair})))
    threshold = chance + _LOW_ACCURACY_FRACTION * (1 - chance)
    correct_count = sum(label == prediction for label, prediction in pairs)
    if correct_count >= threshold * n:
        return None
    message = (
        f"Clean accuracy is only {correct_count}/{n}, where chance is {chance:.1%}. "
        f"{_diagnose_low_accuracy(pairs)}{_POSSIBLE_CAUSES}"
    )
    deviation = math.sqrt(n * threshold * (1 - threshold))
    if correct_count < threshold * n - _ONE_SIDED_95_Z * deviation and not allow_low_accuracy:
        raise InputError(f"{message} If the model really is this weak, set --allow-low-accuracy.")
    return message


def _diagnose_low_accuracy(pairs: Sequence[tuple[Label, Label]]) -> str:
    half = len(pairs) / 2
    offsets = Counter(a - b for a, b in pairs if isinstance(a, int) and isinstance(b, int))
    for offset, side in ((1, "above"), (-1, "below")):
        if offsets[offset] > half:
            return f"Most labels are one {side} the prediction, so a label offset is likely. "
    mode, mode_count = Counter(prediction for _, prediction in pairs).most_common(1)[0]
    if mode_count > half and len({label for label, _ in pairs}) > 1:
        return f"Most images are predicted as {mode!r}, so wrong normalisation is likely. "
    mode_counts: dict[Label, int] = {}
    for (label, _), count in Counter(pairs).items():
        mode_counts[label] = max(count, mode_counts.get(label, 0))
    # The first image of each class trivially agrees with its own prediction.
    if sum(mode_counts.values()) - len(mode_counts) > (len(pairs) - len(mode_counts)) / 2:
        return (
            "Each class is consistently predicted as one other, so a wrong class order is likely. "
        )
    return ""


@dataclass(frozen=True)
class QueryEstimate:
    """The worst case of a new run: every image is classified correctly and uses its budget."""

    sequence: AttackSequence
    image_count: int
    donor_count: int
    adds_untargeted: bool

    @property
    def per_image(self) -> int:
        return self.sequence.worst_case + self.adds_untargeted * self.sequence.untargeted.worst_case

    @property
    def clean_pass(self) -> int:
        return self.image_count + min(self.image_count, PROBE_COUNT) + self.donor_count

    @property
    def total(self) -> int:
        return self.clean_pass + self.image_count * self.per_image

    def check_cap(self, cap: int | None) -> str | None:
        """Raises if no attack could start under `cap`; warns if the run may reach it."""
        if cap is None or self.total <= cap:
            return None
        if self.clean_pass + self.per_image > cap:
            raise InputError(
                f"max_queries={cap:,} leaves no room to attack an image: the clean pass takes "
                f"{self.clean_pass:,} queries, and an image up to {self.per_image:,} "
                f"more. {self._suggest_settings(cap)}"
            )
        return (
            f"Without the cap it could take {self.total:,}, so the run may end incomplete. "
            f"{self._suggest_settings(cap)}"
        )

    def _suggest_settings(self, cap: int) -> str:
        limit = bisect_right(
            range(1, self.image_count), cap, key=lambda n: replace(self, image_count=n).total
        )
        budget = bisect_right(
            range(1, self.sequence.budget),
            cap,
            key=lambda n: replace(self, sequence=replace(self.sequence, budget=n)).total,
        )
        flags = [f"--{name} {n}" for name, n in (("limit", limit), ("budget", budget)) if n]
        if not flags:
            return "Raise the cap, or lower both --limit and --budget."
        return f"To be sure of finishing, raise the cap, use {' or '.join(flags)}, or lower both."
