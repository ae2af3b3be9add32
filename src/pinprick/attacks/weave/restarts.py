"""Restarts of a decision-based search that converges to the boundary of a distant class."""

import math
from collections.abc import Callable

from pinprick.attacks.protocol import Search
from pinprick.attacks.weave.resumable import ResumableSearch
from pinprick.attacks.weave.state import SearchState

_FIRST_CHECK_QUERY = 200
# An attempt is slow if its gap exceeds `_MIN_GAP` and this multiple of its last doubling's gain.
_MIN_GAP, _MAX_GAIN_RATIO = 0.15, 1.5
_RESTART_QUERY_RATIO, _EXCLUSION_QUERY_COUNT = 0.5, 50
# A restart has had fewer queries, so it also wins with a slightly larger radius.
_RADIUS_TOLERANCE = 1.1


def run_with_restarts(state: SearchState, create_attempt: Callable[[], Search]) -> Search:
    """Whenever the best attempt has doubled its query count and is slow, run a shorter attempt
    that starts in another class, and continue the one with the smaller radius."""
    best, end_query = ResumableSearch(state, create_attempt()), _FIRST_CHECK_QUERY
    while True:
        yield from best.run_until(end_query / 2)
        previous_gap = state.gap
        yield from best.run_until(end_query)
        if max(_MIN_GAP, _MAX_GAIN_RATIO * (previous_gap - state.gap)) < state.gap < math.inf:
            direction, radius, label = state.direction, state.radius, state.label
            state.excluded_label, state.radius = label, math.inf
            state.exclusion_end_query = state.query_count + _EXCLUSION_QUERY_COUNT
            attempt = ResumableSearch(state, create_attempt())
            yield from attempt.run_until(_RESTART_QUERY_RATIO * end_query)
            if state.radius < _RADIUS_TOLERANCE * radius:
                best = attempt
            else:
                state.direction, state.radius, state.label = direction, radius, label
        end_query *= 2
