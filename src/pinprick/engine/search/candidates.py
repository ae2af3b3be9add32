"""Running an attack's generator, and validating the candidates that it yields."""

import math
import traceback
from collections.abc import Generator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from pinprick.attacks import registry
from pinprick.attacks.cropping import search_bounding_box
from pinprick.attacks.options import ConfiguredAttack
from pinprick.attacks.protocol import SUSPEND, Search, Task
from pinprick.errors import InputError, RunStopped
from pinprick.pixels import Pixels


class AttackError(Exception):
    """The attack failed on this image; other images may still be attacked."""


class CandidateGenerator:
    def __init__(self, attack_name: str, search: Search, task: Task) -> None:
        self.attack_name, self._search = attack_name, search
        self._shape = task.image.shape
        self._as_sent = task.threat.as_sent
        is_plain = task.threat.pixels == "uint8" and task.mask is None
        self._grid_dtype = np.dtype(np.uint8) if is_plain else None
        """Candidates of this dtype need no clipping, rounding or masking."""
        # Copies, so that no attack can alter what is enforced.
        self._mask = None if task.mask is None else task.mask.copy()
        self._original = None if task.mask is None else self._as_sent(task.image).copy()

    def generate_next(self, answer: Any) -> Pixels | None:
        """The next candidate or stack, as the model would receive it. None if the attack ended."""
        try:
            candidate = np.asarray(self._search.send(answer))
        except StopIteration:
            return None
        except (InputError, RunStopped):
            raise
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            raise AttackError(
                f"The attack failed in {frame.name}, line {frame.lineno}: {error!r}"
            ) from error
        if candidate.dtype is self._grid_dtype and candidate.shape == self._shape:
            # An attack may reuse a writeable array.
            return candidate.copy() if candidate.flags.writeable else candidate
        return candidate if candidate is SUSPEND else self._convert_candidate(candidate)

    def _convert_candidate(self, candidate: Pixels) -> Pixels:
        if candidate.shape[-3:] != self._shape or candidate.ndim > 4:
            raise AttackError(
                f"The attack yielded shape {candidate.shape} for an image of {self._shape}."
            )
        if candidate.dtype.kind == "f":
            # The dot product is the fast test, but it can also overflow.
            is_finite = math.isfinite(np.vdot(candidate, candidate)) or np.isfinite(candidate).all()
            if not is_finite:
                raise AttackError("The attack yielded NaN or infinite pixels.")
        elif candidate.dtype != np.uint8:
            raise AttackError(f"The attack yielded {candidate.dtype}, not floats or uint8.")
        sent = self._as_sent(candidate)
        if self._mask is not None and self._original is not None:
            return np.where(self._mask, sent, self._original)
        return sent.copy() if sent is candidate else sent

    def close(self) -> None:
        # The outcome is final by now, even if the attack's own cleanup fails.
        with suppress(Exception):
            self._search.close()


def start_search(configured: ConfiguredAttack, task: Task, rng: np.random.Generator) -> Search:
    attack, options = configured
    if task.mask is not None and registry.can_crop_to_mask(attack):
        search = search_bounding_box(task, partial(attack.search, rng=rng, **options))
    else:
        search = attack.search(task, rng, **options)
    if not isinstance(search, Generator):
        raise InputError(
            f"attack={attack.name!r} is not a generator. "
            "It must yield each candidate: answer = yield candidate."
        )
    yield from search
