"""Images of each class, which targeted attacks start from."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from pinprick.labels import Label
from pinprick.pixels import Image, Pixels, to_float

MAX_DONORS_PER_CLASS = 100


class DonorPool:
    """Grouped by the model's prediction, not by true label."""

    def __init__(
        self,
        load_image: Callable[[int], Pixels],
        predictions: Mapping[int, Label],
        candidate_indices: Iterable[int],
    ) -> None:
        self._load_image = load_image
        self._indices_by_class: dict[Label | None, list[int]] = defaultdict(list)
        self.indices: list[int] = []
        for index in candidate_indices:
            if index in predictions:
                class_indices = self._indices_by_class[predictions[index]]
                if len(class_indices) < MAX_DONORS_PER_CLASS:
                    class_indices.append(index)
                    self.indices.append(index)

    def get_donors(self, target: Label | None) -> Sequence[Image]:
        return LazyImages(self._load_image, self._indices_by_class.get(target, []))


class LazyImages(Sequence[Image]):
    """Each image is loaded when it is indexed."""

    def __init__(self, load_image: Callable[[int], Pixels], indices: Sequence[int]) -> None:
        self._load_image, self._indices = load_image, indices

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return LazyImages(self._load_image, self._indices[index])
        return to_float(self._load_image(self._indices[index])).copy()
