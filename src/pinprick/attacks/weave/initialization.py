"""The search for an initial direction, from patterns or donor images."""

import math
from collections.abc import Iterable, Sequence
from itertools import cycle, islice

import numpy as np

from pinprick.attacks.weave.patterns import (
    FULL_WINDOW,
    Pattern,
    PatternGenerator,
    compute_nonzero_norm,
)
from pinprick.attacks.weave.state import QueryGenerator, SearchState
from pinprick.pixels import UINT8_STEP, Image

_DECISION_TRIAL_COUNT, _SCORE_TRIAL_COUNT, _DONOR_TRIAL_COUNT = 6, 4, 3
_MAX_LOADED_DONORS, _MAX_SELECTED_DONORS = 40, 10
_ALTERNATIVE_TRIAL_COUNT = 10
# The base radius if `eps` is not set, in uint8 levels per pixel.
_DEFAULT_RADIUS_LEVELS = {"linf": 8, "l2": 2, "l1": 0.5}


class Initializer:
    def __init__(
        self,
        state: SearchState,
        generator: PatternGenerator,
        patterns: Sequence[Pattern],
    ) -> None:
        self.best_pattern: Pattern | None = None
        """The last pattern whose direction was accepted."""
        self._state = state
        self._generator = generator
        self._patterns = patterns
        self._pattern_cycle = cycle(patterns)

    def try_directions_at_eps(self) -> QueryGenerator[None]:
        """Query donors and patterns at `eps`, which often succeeds.

        A score-based search continues from the direction with the lowest loss.
        """
        state, generator = self._state, self._generator
        for index, delta in enumerate(generator.donor_deltas[:_DONOR_TRIAL_COUNT]):
            direction = state.geometry.compute_steepest_direction(
                generator.apply_high_pass(delta) if index % 2 else delta
            )
            yield from state.try_direction(direction, state.eps)
        trial_count = _SCORE_TRIAL_COUNT if state.is_score_based else _DECISION_TRIAL_COUNT
        for pattern in islice(self._pattern_cycle, 1 if generator.donor_deltas else trial_count):
            yield from self._try_pattern(pattern, state.eps)

    def find_adversarial_direction(self) -> QueryGenerator[None]:
        """Find an adversarial direction at any radius, then reduce the radius to the boundary."""
        state = self._state
        yield from self._search_donor_directions()
        if state.radius == math.inf:
            yield from self._increase_radius_until_adversarial()
            yield from self._try_alternative_patterns()
        while state.radius > state.eps:
            if not (yield from state.try_direction(state.direction, 0.93 * state.radius)):
                break

    def _search_donor_directions(self) -> QueryGenerator[None]:
        """Project each donor onto balls of decreasing radius while it remains adversarial."""
        state, geometry = self._state, self._state.geometry
        for delta in self._generator.donor_deltas:
            radius = min(state.task.threat.size(delta), 0.85 * state.radius)
            while radius > 0 and state.radius > state.eps:
                direction = geometry.compute_nearest_direction(delta, radius)
                if not (yield from state.try_direction(direction, radius)):
                    break
                radius *= 0.85

    def _increase_radius_until_adversarial(self) -> QueryGenerator[None]:
        state, generator, threat = self._state, self._generator, self._state.task.threat
        max_radius = threat.size(generator.apply_mask(np.ones_like(generator.image)))
        default_radius = max_radius * _DEFAULT_RADIUS_LEVELS[threat.norm] * UINT8_STEP
        radius = initial_radius = min(max_radius, 1.3 * (threat.eps or default_radius))
        # `state.radius` also becomes finite if the direction of a score-based search is adopted.
        while state.radius == math.inf and not (
            yield from self._try_pattern(next(self._pattern_cycle), min(radius, max_radius))
        ):
            # Precision matters less far from eps, so the growth factor increases with the radius.
            radius *= 1.15 * (radius / initial_radius) ** 0.05
            if radius > 2 * max_radius:
                # All radii failed: restart, adding constant and white-noise patterns.
                radius = max(initial_radius, max_radius / 10)
                self._pattern_cycle = cycle(
                    [
                        generator.sample_constant,
                        generator.sample_noise,
                        *self._patterns,
                        generator.sample_constant,
                    ]
                )

    def _try_alternative_patterns(self) -> QueryGenerator[None]:
        """Alternate other patterns with new samples of `best_pattern`, at a smaller radius."""
        for index in range(_ALTERNATIVE_TRIAL_COUNT):
            pattern = (
                self.best_pattern if index % 2 and self.best_pattern else next(self._pattern_cycle)
            )
            yield from self._try_pattern(pattern, 0.9 * self._state.radius)

    def _try_pattern(self, pattern: Pattern, radius: float) -> QueryGenerator[bool]:
        state = self._state
        direction = state.geometry.create_initial_direction(pattern(FULL_WINDOW, state.direction))
        if is_accepted := (yield from state.try_direction(direction, radius)):
            self.best_pattern = pattern
        return is_accepted


def select_donor_deltas(image: Image, donors: Iterable[Image]) -> list[Image]:
    """Return `donor - image` for the nearest `donors`, in order of increasing L2 norm."""
    deltas: list[Image] = [donor - image for donor in islice(donors, _MAX_LOADED_DONORS)]
    return sorted(deltas, key=compute_nonzero_norm)[:_MAX_SELECTED_DONORS]
