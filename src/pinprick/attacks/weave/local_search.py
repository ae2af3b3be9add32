"""Random local search from the best direction, with a bandit that selects the pattern."""

import math
from itertools import starmap

import numpy as np

from pinprick.attacks.weave.patterns import Pattern, PatternSet
from pinprick.attacks.weave.state import QueryGenerator, SearchState

# Parameters of the Beta prior: pseudo-counts of accepted and rejected proposals.
_PREFERRED_PRIOR, _DEFAULT_PRIOR = (2.5, 4.0), (1.0, 4.0)
_COUNT_DECAY = 0.995
_MAX_ACCEPTANCE_WEIGHT, _AVERAGING_RATE = 3, 0.2
_MIN_ROUND_QUERY_COUNT = 12
# The search is fast while its rate predicts success within this many queries.
_DECISION_HORIZON, _SCORE_HORIZON = 60, 30


class _MovingAverage:
    def __init__(self) -> None:
        self._value = 0.0

    def compare_sample(self, sample: float) -> float:
        """Add the nonnegative `sample`, and return its ratio to the new average."""
        if not 0 < sample < math.inf:
            return 1
        self._value += (sample - self._value) * (_AVERAGING_RATE if self._value else 1)
        return sample / self._value


class LocalSearch:
    """Thompson sampling over a Beta posterior of each pattern's acceptance rate."""

    def __init__(
        self,
        state: SearchState,
        patterns: PatternSet,
        rng: np.random.Generator,
        *,
        is_adaptive: bool,
    ) -> None:
        self._state = state
        self._patterns = patterns.local
        self._rng = rng
        self._is_adaptive = is_adaptive
        self._prior_counts = np.array(
            [
                _PREFERRED_PRIOR
                if is_adaptive and pattern in patterns.preferred
                else _DEFAULT_PRIOR
                for pattern in patterns.local
            ]
        )
        self._counts = np.zeros_like(self._prior_counts)
        self._loss_decrease, self._loss_increase = _MovingAverage(), _MovingAverage()

    def run_while_fast(self) -> QueryGenerator[None]:
        """Run rounds of queries until the last round's rate predicts a distant success."""
        state, start_query = self._state, self._state.query_count
        horizon = _SCORE_HORIZON if state.is_score_based else _DECISION_HORIZON
        while True:
            gap = state.gap
            query_count = max(_MIN_ROUND_QUERY_COUNT, state.query_count - start_query)
            yield from self._run_queries(query_count)
            remaining_gap = state.gap if state.eps else 1
            if not (gap - state.gap) * horizon > remaining_gap * query_count:
                return

    def count_acceptances(self, pattern: Pattern) -> float:
        """Recent ones count more."""
        return float(self._counts[[other == pattern for other in self._patterns], 0].sum())

    def _run_queries(self, query_count: int) -> QueryGenerator[None]:
        end_query = self._state.query_count + query_count
        while self._state.query_count < end_query:
            counts = self._prior_counts + self._counts if self._is_adaptive else self._prior_counts
            # For a few values, scalar calls are faster than one call that validates arrays.
            rates = list(starmap(self._rng.beta, counts.tolist()))
            yield from self.run_step(rates.index(max(rates)))

    def run_step(self, index: int) -> QueryGenerator[None]:
        """With scores, an acceptance counts in proportion to the decrease of the loss."""
        state, loss, weight = self._state, self._state.loss, 1.0
        is_accepted = yield from self._try_pattern(self._patterns[index])
        if is_accepted and state.is_score_based:
            weight = self._loss_decrease.compare_sample(loss - state.loss)
        self._counts *= _COUNT_DECAY
        self._counts[index, int(not is_accepted)] += min(weight, _MAX_ACCEPTANCE_WEIGHT)

    def _try_pattern(self, pattern: Pattern) -> QueryGenerator[bool]:
        """Each query tests a new direction and a smaller radius at once, replacing bisection."""
        state, geometry = self._state, self._state.geometry
        start_query, is_accepted = state.query_count, False
        for direction, factor in geometry.propose_directions(
            state.direction, state.radius, pattern
        ):
            if is_accepted := (yield from state.try_direction(direction, state.radius * factor)):
                break
            if state.is_score_based:
                # The opposite update is likely to help only if this one did much harm.
                increase = (state.last_loss - state.loss) / geometry.step_size.value
                if self._loss_increase.compare_sample(increase) < 1:
                    break
        if state.query_count > start_query:
            geometry.observe_outcome(is_accepted)
        return is_accepted
