"""The seeded sample of images that a run tests, and each image's random generator."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import batched

import numpy as np
import xxhash

from pinprick.data.dataset import Dataset
from pinprick.errors import InputError
from pinprick.pixels import Uint8Image, compute_digest, to_uint8

_CHUNK_SIZE = 64
_CALIBRATION_IMAGE_COUNT = 16


def create_rng(seed: int, *names: str) -> np.random.Generator:
    """A generator that depends on no other image, batch size or worker count."""
    hashes = [xxhash.xxh3_64_intdigest(name.encode(errors="surrogatepass")) for name in names]
    return np.random.default_rng([seed, *hashes])


class Sample:
    """Reads every sampled image once, so that a bad file is found before any query."""

    def __init__(self, data: Dataset, limit: int | None, seed: int) -> None:
        self.data = data
        self.order: list[int] = np.random.default_rng(seed).permutation(len(data.ids)).tolist()
        """Shuffled, so that an interrupted run has still tested a random sample."""
        del self.order[limit or len(self.order) :]
        self.shape: tuple[int, int, int] = data.load_image(self.order[0]).shape
        with ThreadPoolExecutor(4 if data.layout.on_disk else 1) as pool:
            chunks = pool.map(self._compute_digests, batched(sorted(self.order), _CHUNK_SIZE))
            self.digests = {index: digest for chunk in chunks for index, digest in chunk}
        self.mask_digests: dict[int, str] = {}
        self.mask_coverage = 0.0
        """The mean fraction of an image's pixels that its mask allows to change."""
        for index in self.digests:
            if (mask := data.load_mask(index)) is not None:
                self.mask_digests[index] = compute_digest(mask).hex()
                self.mask_coverage += float(mask.mean()) / len(self.digests)

    def compute_fingerprint(self, indices: Iterable[int]) -> str:
        """Covers the ids, pixels, labels and given targets of those `indices` that are sampled."""
        data, state = self.data, xxhash.xxh3_128()
        for index in sorted(self.digests.keys() & set(indices)):
            values = [column[index] for column in (data.labels, data.targets) if column is not None]
            state.update(ascii([data.ids[index], self.digests[index], *values]).encode())
        return state.hexdigest()

    def load_calibration_images(self) -> Uint8Image:
        """A few images to calibrate an int8 copy of the model on."""
        indices = self.order[:_CALIBRATION_IMAGE_COUNT]
        return np.array([to_uint8(self.data.load_image(index)) for index in indices])

    def _compute_digests(self, indices: Iterable[int]) -> list[tuple[int, str]]:
        digests = []
        for index in indices:
            pixels = self.data.load_image(index)
            if pixels.shape != self.shape:
                raise InputError(
                    f"{self.data.ids[index]} has shape {pixels.shape} and other images have "
                    f"{self.shape}. State one size with --size."
                )
            digests.append((index, compute_digest(pixels).hex()))
        return digests
