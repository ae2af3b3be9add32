"""Reading `mask`: the pixels that an attack may change, at the size attacked."""

import os
import posixpath
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pinprick.data.dataset import DataOptions
from pinprick.data.decoding import TRANSPARENCY_NOTICE, decode_image, has_image_suffix
from pinprick.data.preprocessing import ImagePreprocessor
from pinprick.data.readers.directories import list_files
from pinprick.data.source import ImageSource, ReadContext
from pinprick.data.text import format_list
from pinprick.errors import InputError
from pinprick.threat import Mask

_MAX_GRAY_FRACTION = 0.5
"""Of a mask file's set pixels. Antialiasing and JPEG artifacts stay below it; a photo does not."""


class _StoredMasks(NamedTuple):
    items: Sequence[Any]
    """Paths, Pillow images or arrays: one for all images, or one per image."""
    is_shared: bool


class MaskReader:
    def __init__(self, mask: Any, source: ImageSource, preprocessor: ImagePreprocessor) -> None:
        self.name = os.fspath(mask) if _is_path(mask) else "array"
        self._parameter = f"mask={self.name!r}" if _is_path(mask) else "mask"
        self._source, self._preprocessor = source, preprocessor
        self._attacked_shape = preprocessor.load_image(0).shape[1:]
        self._items, self.is_shared = self._list_items(mask)
        self._read_item: Callable[[int], Mask] = lru_cache(1)(self._decode_item)

    def load_mask(self, row: int) -> Mask:
        """Return image `row`'s read-only (H, W) mask, resized and cropped as the image is."""
        mask = self._read_item(0 if self.is_shared else row)
        if not mask.any():
            raise InputError(
                f"{self._parameter} has no pixel set for image {self._source.ids[row]!r}, so "
                "nothing could change. Set the pixels that may change to True, or white."
            )
        if mask.shape != self._attacked_shape:
            mask = self._resize_mask(mask, row)
        mask.flags.writeable = False
        return mask

    def _resize_mask(self, mask: Mask, row: int) -> Mask:
        image_id, stored_shape = self._source.ids[row], self._source.read_image(row).shape[1:]
        if mask.shape != stored_shape:
            expected = dict.fromkeys(map(_format_shape, (stored_shape, self._attacked_shape)))
            raise InputError(
                f"{self._parameter} has shape {_format_shape(mask.shape)}, but image "
                f"{image_id!r} is {', attacked at '.join(expected)}. Pass a mask of that size."
            )
        # Both planes get the same padding, so the comparison leaves padding unset.
        inside, outside = (
            self._preprocessor.resize_image(plane[None] * np.uint8(255), row)[0]
            for plane in (mask, ~mask)
        )
        resized: Mask = inside > outside
        if not resized.any():
            raise InputError(
                f"{self._parameter} has no pixel set once image {image_id!r} is resized and "
                f"cropped to {_format_shape(resized.shape)}. Enlarge the mask's region."
            )
        return resized

    def _list_items(self, mask: Any) -> _StoredMasks:
        if _is_path(mask):
            path = Path(os.path.expanduser(mask)).absolute()  # noqa: PTH111 (never raises)
            if not (self.name and os.path.exists(path)):  # noqa: PTH110 (never raises)
                raise InputError(f"{self._parameter}: no such file or directory. Check the path.")
            if path.is_dir():
                return _StoredMasks(self._match_files(path), False)
            if path.suffix.lower() != ".npy":
                return _StoredMasks([path], True)
            try:
                mask = np.lib.format.open_memmap(path, "r")
            except (OSError, ValueError) as error:
                raise InputError(
                    f"{self._parameter} is not a readable array: {error}. Save it with numpy.save."
                ) from None
        if isinstance(mask, Image.Image):
            return _StoredMasks([mask], True)
        # A list may hold files, or arrays of different sizes.
        is_list = isinstance(mask, list | tuple) and len(mask) > 0
        if not (is_list and (_is_path(mask[0]) or np.ndim(mask[0]) > 1)):
            mask = self._convert_to_array(mask)
            is_channels_last = mask.ndim == 3 and mask.shape[2] == 1
            if mask.ndim < 3 or (is_channels_last and len(mask) != len(self._source.ids)):
                return _StoredMasks([mask], True)
        if len(mask) not in (1, len(self._source.ids)):
            raise InputError(
                f"{self._parameter} holds {len(mask):,} masks"
                f"{f' (shape {mask.shape})' if isinstance(mask, np.ndarray) else ''} for "
                f"{len(self._source.ids):,} images. Pass one (H, W) mask, or one per image."
            )
        return _StoredMasks(mask, len(mask) == 1)

    def _match_files(self, directory: Path) -> list[Path]:
        """Match by relative path or else by file name, with any image suffix."""
        paths: dict[str, list[str]] = defaultdict(list)
        for file_id, path in list_files(directory).items():
            if has_image_suffix(file_id):
                paths[_remove_suffix(file_id)].append(path)
                if "/" in file_id:
                    paths[f"/{_remove_suffix(posixpath.basename(file_id))}"].append(path)
        stems = [_remove_suffix(image_id) for image_id in self._source.ids]
        name_counts = Counter(map(posixpath.basename, stems))
        matches = []
        for image_id, stem in zip(self._source.ids, stems, strict=True):
            name, found = posixpath.basename(stem), paths[stem]
            if not found and name_counts[name] == 1:
                found = paths[name] + paths[f"/{name}"]
            if len(found) != 1:
                raise InputError(
                    f"{self._parameter} has {format_list(found, 3) if found else 'no file'} for "
                    f"image {image_id!r}. Give each image one mask file, such as {stem}.png."
                )
            matches.append(Path(found[0]))
        return matches

    def _decode_item(self, index: int) -> Mask:
        item = self._items[index]
        if _is_path(item) or isinstance(item, Image.Image):
            name = f"mask={os.fspath(item)!r}" if _is_path(item) else "mask"
            return _decode_mask_image(Path(item) if _is_path(item) else item, name)
        values = self._convert_to_array(item)
        if values.ndim == 3 and 1 in (values.shape[0], values.shape[2]):
            values = values[0] if len(values) == 1 else values[..., 0]
        if values.ndim != 2:
            raise InputError(
                f"{self._parameter} has an array of shape {values.shape}. Pass (H, W), or "
                "(N, H, W) for one mask per image; a mask covers all channels."
            )
        levels = set(np.unique(values).tolist())
        if not (levels <= {0, 1} or levels <= {0, 255}):
            raise InputError(
                f"{self._parameter} is not boolean: it has the values "
                f"{format_list(sorted(levels), 4)}. Threshold it, as in mask > 0.5."
            )
        return np.asarray(values != 0)

    def _convert_to_array(self, values: Any) -> NDArray[Any]:
        try:
            array = np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)
        except (ValueError, TypeError):
            array = np.array(None)
        if array.dtype.kind not in "biuf":
            raise InputError(
                f"{self._parameter} has the unsupported type {type(values).__name__}. Pass a "
                "boolean array, an image file, or a directory with one file per image."
            )
        return array


def _decode_mask_image(file: Path | Image.Image, name: str) -> Mask:
    """A pixel is set if it is over half as bright as the brightest, so 0/1 label files work."""
    context = ReadContext(DataOptions.model_validate({}), needs_labels=False, needs_targets=False)
    levels = decode_image(file, name, context).max(0).astype(np.float32)
    if TRANSPARENCY_NOTICE in context.notices:
        raise InputError(
            f"{name} has transparent pixels, which could mean inside or outside. Save it without "
            "transparency: white where pixels may change, and black elsewhere."
        )
    levels /= levels.max() or 1
    mask = levels > 0.5
    gray_count = np.count_nonzero((levels > 0.2) & (levels < 0.8))
    if gray_count > _MAX_GRAY_FRACTION * np.count_nonzero(mask):
        raise InputError(
            f"{name} is not black and white: {gray_count:,} pixels are in between. Save it with "
            "white where pixels may change, and black elsewhere."
        )
    return mask


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _remove_suffix(file_id: str) -> str:
    return posixpath.splitext(file_id)[0] if has_image_suffix(file_id) else file_id


def _format_shape(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))
