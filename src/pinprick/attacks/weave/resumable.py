"""A search that its caller advances one query at a time."""

from pinprick.attacks.protocol import SUSPEND, Answer, Search
from pinprick.attacks.weave.state import QueryGenerator, SearchState
from pinprick.pixels import Pixels


class ResumableSearch:
    def __init__(self, state: SearchState, search: Search) -> None:
        self.state = state
        self.query_count = 0
        self._search = search
        self._candidate: Pixels | None = None

    def run_query(self) -> QueryGenerator[tuple[Pixels, Answer]]:
        candidate = next(self._search) if self._candidate is None else self._candidate
        while candidate is SUSPEND:
            yield candidate
            candidate = next(self._search)
        answer = yield candidate
        self.query_count += 1
        self._candidate = self._search.send(answer)
        return candidate, answer

    def run_until(self, end_query: float) -> QueryGenerator[None]:
        while self.query_count < end_query:
            yield from self.run_query()
