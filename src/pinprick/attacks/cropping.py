"""Running a search on the bounding box of its mask, so that it spends nothing outside."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pinprick.attacks.protocol import SUSPEND, Search, Task
from pinprick.pixels import Image, Pixels


@dataclass(frozen=True)
class _CroppedImages(Sequence[Image]):
    """Crops on indexing, because donors load lazily."""

    images: Sequence[Image]
    window: tuple[Any, ...]

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: Any) -> Any:
        return self.images[index][self.window]


def search_bounding_box(task: Task, create_search: Callable[[Task], Search]) -> Search:
    """Give `create_search` the cropped task, and paste its candidates into `task.image`."""
    assert task.mask is not None
    rows, columns = np.nonzero(task.mask)
    window = np.s_[..., rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]
    image, mask = np.ascontiguousarray(task.image[window]), task.mask[window]
    search = create_search(
        replace(
            task,
            image=image,
            mask=mask,
            threat=task.threat.with_mask(mask),
            donors=_CroppedImages(task.donors, window),
        )
    )
    original = task.threat.as_sent(task.image)

    def paste_candidate(candidate: Pixels) -> Pixels:
        if candidate is SUSPEND:
            return candidate
        base = original if candidate.dtype == np.uint8 else task.image
        pasted = np.broadcast_to(base, (*candidate.shape[:-3], *base.shape)).copy()
        pasted[window] = candidate
        return pasted

    answer = None
    while True:
        try:
            candidate = search.send(answer)
        except StopIteration:
            return
        answer = yield paste_candidate(candidate)
