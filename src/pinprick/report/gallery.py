"""Previews of the adversarial examples of a run, limited in count and size for one HTML page."""

import base64
import io
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image as Pillow

from pinprick.errors import InputError
from pinprick.pixels import Pixels, Uint8Image, to_float, to_uint8
from pinprick.runs.run import Run
from pinprick.runs.schema import Attempt, Record

_MAX_CARD_COUNT = 200
_MAX_TOTAL_BYTES = 7_000_000
_MAX_DECODED_PIXELS = 4_000_000
_MAX_THUMBNAIL_SIDE = 224
_MAX_LOSSLESS_SIDE = 64
_PLANES_PER_ROW = 6
_MAX_PLANE_COUNT = 24
_NEGATIVE_RGB, _ZERO_RGB, _POSITIVE_RGB = (47, 134, 214), (240, 240, 240), (224, 72, 62)


class Card(NamedTuple):
    record: Record
    attempt: Attempt
    true_class: str
    predicted_class: str
    cost: int
    """Backward passes in a white-box run, otherwise queries until this example was found."""
    preview_url: str
    """A data URL of the original, the amplified perturbation and the adversarial example."""
    amplification: float
    latent_url: str | None


@dataclass
class Gallery:
    example_count: int
    cards: list[Card] = field(default_factory=list)
    read_errors: list[str] = field(default_factory=list)


def build_gallery(run: Run) -> Gallery:
    """All adversarial examples, or a random sample if they exceed a limit, by cost."""
    successes = [(r, r.closest) for r in run.records if r.status == "fooled" and r.closest]
    gallery = Gallery(len(successes))
    _, height, width = run.header.shape
    max_count = min(_MAX_CARD_COUNT, math.ceil(_MAX_DECODED_PIXELS / (height * width)))
    total_bytes = 0
    for index in np.random.default_rng(0).permutation(len(successes))[:max_count]:
        try:
            card = _build_card(run, *successes[index])
        except InputError as error:
            gallery.read_errors.append(str(error))
            continue
        total_bytes += len(card.preview_url) + len(card.latent_url or "")
        if total_bytes > _MAX_TOTAL_BYTES:
            break
        gallery.cards.append(card)
    gallery.cards.sort(key=lambda card: (card.cost, card.record.index))
    return gallery


def _build_card(run: Run, record: Record, attempt: Attempt) -> Card:
    original = run.images.load_original(record.index)
    example = run.images.load_example(record.index)
    perturbation = to_float(example) - to_float(original)
    amplification = 0.5 / (float(np.abs(perturbation).max()) or 0.5)
    thumbnails = [
        _make_thumbnail(original, Pillow.Resampling.BILINEAR),
        # Interpolation would average a high-frequency perturbation to uniform gray.
        _make_thumbnail(0.5 + amplification * perturbation, Pillow.Resampling.NEAREST),
        _make_thumbnail(example, Pillow.Resampling.BILINEAR),
    ]
    true_class, predicted_class = (
        "" if label is None else run.get_class_name(label)
        for label in (record.label, attempt.label)
    )
    is_minimized = run.header.threat.minimize and attempt.trace
    query_count = attempt.trace[-1][0] if is_minimized else attempt.queries
    return Card(
        record=record,
        attempt=attempt,
        true_class=true_class,
        predicted_class=predicted_class,
        cost=attempt.backward_passes if run.header.threat.access == "gradients" else query_count,
        preview_url=_encode_data_url(
            np.hstack(thumbnails), lossless=max(original.shape[1:]) <= _MAX_LOSSLESS_SIDE
        ),
        amplification=amplification,
        latent_url=_render_latent(attempt.notes.get("latent")),
    )


def _make_thumbnail(pixels: Pixels, resample: Pillow.Resampling) -> Uint8Image:
    planes = to_uint8(pixels)
    image = Pillow.fromarray(planes[:3].transpose(1, 2, 0) if len(planes) >= 3 else planes[0])
    image.thumbnail((_MAX_THUMBNAIL_SIDE, _MAX_THUMBNAIL_SIDE), resample, reducing_gap=None)
    return np.asarray(image)


def _render_latent(values: Any) -> str | None:
    """A data URL of one heat map per plane of the latent: blue is negative, red is positive."""
    try:
        latent = np.nan_to_num(np.array(values, dtype=np.float64))
    except (TypeError, ValueError):
        # A custom attack may store any value in `notes["latent"]`.
        return None
    if latent.ndim == 0 or latent.size == 0:
        return None
    grid = _tile_planes(np.atleast_2d(latent) / (np.abs(latent).max() or 1.0))
    color_stops = zip(_NEGATIVE_RGB, _ZERO_RGB, _POSITIVE_RGB, strict=True)
    channels = [np.interp(np.nan_to_num(grid), (-1, 0, 1), stops) for stops in color_stops]
    rgba = np.dstack([*channels, 255 * np.isfinite(grid)]).astype(np.uint8)
    return _encode_data_url(rgba, lossless=True)


def _tile_planes(latent: NDArray[np.float64]) -> NDArray[np.float64]:
    """Arrange the 2-D planes of `latent` in a grid, separated by NaN."""
    planes = latent.reshape(-1, *latent.shape[-2:])[:_MAX_PLANE_COUNT]
    column_count = min(len(planes), _PLANES_PER_ROW)
    padding = ((0, -len(planes) % column_count), (0, 1), (0, 1))
    padded = np.pad(planes, padding, constant_values=np.nan)
    rows = padded.reshape(-1, column_count, *padded.shape[1:])
    return np.vstack([np.hstack(row) for row in rows])[:-1, :-1]


def _encode_data_url(pixels: Uint8Image, *, lossless: bool) -> str:
    codec, options = ("png", {"compress_level": 1}) if lossless else ("jpeg", {"quality": 85})
    buffer = io.BytesIO()
    Pillow.fromarray(pixels).save(buffer, codec, **options)
    return f"data:image/{codec};base64,{base64.b64encode(buffer.getvalue()).decode()}"
