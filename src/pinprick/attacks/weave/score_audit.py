"""Schedules a score-based and a decision-based search, by auditing the scores against labels."""

import math
from collections import deque
from typing import Literal, cast

import numpy as np

from pinprick.attacks.losses import compute_loss
from pinprick.attacks.protocol import Answer, Scores, Search
from pinprick.attacks.weave.patterns import is_mostly_saturated
from pinprick.attacks.weave.resumable import ResumableSearch
from pinprick.attacks.weave.state import QueryGenerator, SearchState
from pinprick.pixels import UINT8_STEP, Image, to_float

type RadiusTestResult = Literal["confirmed", "inconclusive", "failed"]

# Audits occur whenever the score-based search has doubled its query count.
_FIRST_AUDIT_QUERY, _LATE_AUDIT_QUERY = 32, 64
_TIE_WINDOW, _MAX_TIE_COUNT = 12, 4

# Upper bounds on the ratio of the best margins at consecutive audits. A fast search is usually
# about to succeed, so it is exempt from the label tests for its first queries.
_FAST_MARGIN_RATIO, _STALLED_MARGIN_RATIO = 0.7, 0.85

# Noise thresholds, relative to the total decrease of the margin.
_MAX_NOISE, _MISLEADING_NOISE = 0.15, 0.4

# The gap of a direction is `boundary_radius / eps - 1`.
_GAP_FACTOR, _GAP_OFFSET = 1.5, 0.05
_EXTRAPOLATION_COUNT, _VANISHED_MARGIN_RATIO = 3, 0.03
_MAX_PREDICTED_GAP, _MAX_ADOPTED_GAP = 2.0, 1.0

_MAX_BISECTION_STEPS, _BISECTION_TOLERANCE = 16, 0.01
_MAX_INITIALIZATION_QUERIES = 64

_EQUAL_RATIO_QUERY, _FINAL_RATIO_QUERY = 128, 256
_FINAL_RATIO, _INCONCLUSIVE_FACTOR = 3, 1 / 8


class ScoreAuditor:
    """Runs `score_search` while its margins predict label changes, and otherwise `label_search`.

    `label_search` ignores scores, so distorted scores can delay it but cannot misdirect it.
    """

    def __init__(self, score_search: ResumableSearch, label_search: ResumableSearch) -> None:
        self._score_search, self._label_search = score_search, label_search
        self._state = score_search.state
        self._task = self._state.task
        self._best_candidate = self._task.image
        self._best_loss = self._margin = self._clean_margin = math.inf
        self._ties: deque[bool] = deque(maxlen=_TIE_WINDOW)
        self._has_loss_varied = self._has_extrapolation_failed = False
        # The margin just inside the decision boundary, along the label search's direction.
        self._boundary_margin = math.inf
        self._verified_direction, self._verified_radius = self._state.direction, math.inf
        # With a target or saturated pixels, scaling a direction up often fails on true scores too.
        self._is_extrapolation_unreliable = self._task.target is not None or is_mostly_saturated(
            self._task.image
        )

    @property
    def _is_late(self) -> bool:
        """Whether the search is long enough to afford stricter tests."""
        return self._score_search.query_count >= _LATE_AUDIT_QUERY

    def run_searches(self) -> Search:
        audit_query, previous_margin = _FIRST_AUDIT_QUERY // 2, None
        while (yield from self._run_score_search(audit_query)):
            if previous_margin is not None and not (yield from self._audit_scores(previous_margin)):
                break
            audit_query, previous_margin = 2 * audit_query, self._margin
        yield from self._run_label_search(math.inf)

    def _audit_scores(self, previous_margin: float) -> QueryGenerator[bool]:
        """Return False if the scores are unusable. If in doubt, advance the label search."""
        query_count = self._score_search.query_count
        if query_count <= _LATE_AUDIT_QUERY and self._margin < _FAST_MARGIN_RATIO * previous_margin:
            return True
        if self._clean_margin == math.inf:
            self._clean_margin = yield from self._query_margin(self._task.image)
        if (yield from self._detect_noise()):
            return False
        result = yield from self._test_predicted_radius()
        is_stalled = self._margin >= _STALLED_MARGIN_RATIO * previous_margin
        is_trusted = result == "confirmed" and not is_stalled
        if (self._is_late or not is_trusted) and (yield from self._detect_order_violation()):
            return False
        if not is_trusted:
            ratio = self._compute_label_ratio(result, is_stalled)
            yield from self._run_label_search(query_count * ratio)
        return True

    def _compute_label_ratio(self, result: RadiusTestResult, is_stalled: bool) -> float:
        """Return the label search's queries per query of the score search, after a failed audit.

        It grows with the query count, since undistorted scores often fail early audits.
        """
        query_count = self._score_search.query_count
        # A distorted margin that keeps falling fails the test; a true one is often inconclusive.
        # Under L1, a larger radius adds untested pixels, so both are.
        is_falling = not (
            is_stalled or self._has_extrapolation_failed or self._task.threat.norm == "l1"
        )
        is_excused = result == "inconclusive" and (self._is_extrapolation_unreliable or is_falling)
        if query_count >= _FINAL_RATIO_QUERY and not is_excused:
            return _FINAL_RATIO
        factor = 1 if result == "failed" else _INCONCLUSIVE_FACTOR
        return factor * query_count / _EQUAL_RATIO_QUERY

    def _run_score_search(self, end_query: int) -> QueryGenerator[bool]:
        """Return False if distinct images often have equal losses, as with rounded scores."""
        state, as_sent = self._state, self._task.threat.as_sent
        while self._score_search.query_count < end_query:
            candidate, answer = yield from self._score_search.run_query()
            if not (answer.fooled or len(cast(Scores, answer.scores))):
                return False  # Abstentions without scores are a plateau, which only labels cross.
            loss = compute_loss(answer, self._task)
            self._has_loss_varied |= loss != self._best_loss != math.inf
            self._ties.append(
                loss == self._best_loss
                and not np.array_equal(as_sent(candidate), as_sent(self._best_candidate))
            )
            if state.loss < self._best_loss:
                self._best_candidate, self._best_loss = candidate, state.loss
                self._margin = cast(float, answer.margin)
            if sum(self._ties) >= _MAX_TIE_COUNT:
                # A constant loss, as from a top-k output without the target, claims nothing.
                self._report_misleading_scores(self._has_loss_varied)
                return False
        return True

    def _run_label_search(self, end_query: float) -> QueryGenerator[None]:
        """Adopt the score-based direction only near eps; a distant one may be a poor basin."""
        state = self._label_search.state
        if self._verified_radius < min(state.radius, state.eps * (1 + _MAX_ADOPTED_GAP)):
            state.direction, state.radius = self._verified_direction, self._verified_radius
        yield from self._label_search.run_until(end_query)

    def _detect_noise(self) -> QueryGenerator[bool]:
        """Return whether changing one pixel by one level undoes much of the margin's decrease."""
        neighbor = to_float(self._best_candidate).clip(0, 1)
        mask, query_count = self._task.mask, self._score_search.query_count
        indices = range(neighbor[0].size) if mask is None else np.flatnonzero(mask)
        # A different pixel at each audit gives a new sample of noise that depends on the image.
        index = indices[query_count.bit_length() % len(indices)]
        neighbor.flat[index] += UINT8_STEP if neighbor.flat[index] < 0.5 else -UINT8_STEP
        noise = abs((yield from self._query_margin(neighbor)) - self._margin)
        decrease = max(self._clean_margin - self._margin, 0.1 * self._clean_margin)
        self._report_misleading_scores(noise > _MISLEADING_NOISE * decrease)
        return noise > _MAX_NOISE * decrease

    def _test_predicted_radius(self) -> QueryGenerator[RadiusTestResult]:
        """Test whether the label changes slightly beyond the radius at which a linear
        extrapolation of the margin along the best direction is zero.

        If not, true margins rise again or cross zero farther out, which is inconclusive. Margins
        that keep falling while the label stays the same are misleading.
        """
        state, margin = self._state, self._margin
        if not 0 <= margin < _MAX_PREDICTED_GAP * (self._clean_margin - margin):
            return "failed"
        gap = _GAP_FACTOR * margin / (self._clean_margin - margin) + _GAP_OFFSET
        for index in range(_EXTRAPOLATION_COUNT if self._is_late else 1):
            radius = state.eps * (1 + gap * 2**index)
            answer = yield from _query_direction(state, radius)
            if answer.fooled and radius < self._verified_radius:
                self._verified_direction, self._verified_radius = state.direction, radius
            if answer.fooled or cast(float, answer.margin) >= margin:
                return "confirmed" if answer.fooled and index == 0 else "inconclusive"
            margin = cast(float, answer.margin)
        self._has_extrapolation_failed = True
        # A true margin can also level off, as when the pixels in a mask saturate, but not at zero.
        has_vanished = margin < _VANISHED_MARGIN_RATIO * self._clean_margin
        self._report_misleading_scores(self._is_late and has_vanished)
        return "failed"

    def _detect_order_violation(self) -> QueryGenerator[bool]:
        """Return whether an image on the decision boundary has a larger margin than the best one.

        No increasing function of the true margin has this property.
        """
        search, state = self._label_search, self._label_search.state
        threshold = max((0.5 if self._is_late else 1) * self._margin, 0.05 * self._clean_margin)
        while state.radius == math.inf:
            if search.query_count >= _MAX_INITIALIZATION_QUERIES:
                return False
            yield from search.run_query()
        low, high = 0.0, state.radius
        for index in range(_MAX_BISECTION_STEPS):
            if self._boundary_margin <= threshold:
                return False
            if high - low < _BISECTION_TOLERANCE * high:
                self._report_misleading_scores(
                    self._boundary_margin > 1.2 * max(threshold, self._margin)
                )
                return True
            radius = (low + high) / 2 if low else 0.85 ** (index + 1) * high
            answer = yield from _query_direction(state, radius)
            if answer.fooled:
                high = radius
            else:
                low, self._boundary_margin = radius, cast(float, answer.margin)
        return False

    def _query_margin(self, candidate: Image) -> QueryGenerator[float]:
        return cast(float, (yield candidate).margin)

    def _report_misleading_scores(self, has_evidence: bool) -> None:
        if has_evidence:
            self._task.notes["misleading_scores"] = True


def _query_direction(state: SearchState, radius: float) -> QueryGenerator[Answer]:
    """Query `state.direction` at `radius`, leaving `state` unchanged."""
    return (yield state.geometry.create_candidate(state.direction, radius))
