"""Distinguishing a model's abstentions from the empty replies of a service that was down."""

from pinprick.engine.querying.jobs import QueryRequest, Steps
from pinprick.engine.querying.output_parser import NotAClassError, OutputParser
from pinprick.labels import ABSTAIN, Reply
from pinprick.pixels import Pixels, compute_digest

MAX_REPEAT_COUNT = 8
# At any rate of random abstention, a streak this long followed by `MAX_REPEAT_COUNT` answers has a
# probability below 1e-7 per query.
_MIN_RANDOM_STREAK_LENGTH = 20


class AbstentionLog:
    """A sample of the candidates on which the model abstained without scores."""

    def __init__(self, parser: OutputParser, is_randomized: bool) -> None:
        self._parser, self._is_randomized = parser, is_randomized
        self._samples: list[Pixels] = []
        """Every `_stride`-th abstention."""
        self._count, self._stride = 0, 1
        self._last_query = self._streak_length = self._max_streak_length = 0
        self._streak_sample: list[Pixels] = []
        """The last candidate of the longest streak of consecutive abstentions."""

    def add_abstention(self, pixels: Pixels, reply: Reply, query: int) -> None:
        """`query` is the number of the query. A reply with scores shows that the model ran."""
        if not isinstance(reply, int | str) and len(reply) > 1:
            return
        if self._count % self._stride == 0:
            self._samples.append(pixels.copy())
            if len(self._samples) == MAX_REPEAT_COUNT:
                self._samples, self._stride = self._samples[::2], 2 * self._stride
        self._count += 1
        self._streak_length = 1 + self._streak_length * (query <= self._last_query + 1)
        self._last_query = query
        if self._streak_length > self._max_streak_length:
            self._max_streak_length, self._streak_sample = self._streak_length, [pixels.copy()]

    def select_repeats(self) -> list[Pixels]:
        if self._is_randomized:
            is_suspect = self._max_streak_length >= _MIN_RANDOM_STREAK_LENGTH
            return self._streak_sample * MAX_REPEAT_COUNT * is_suspect
        return list({compute_digest(x): x for x in self._samples + self._streak_sample}.values())

    def check_repeats(self, repeats: list[Pixels]) -> Steps[None]:
        """Raises `NotAClassError` if the model now answers `repeats`."""
        replies = yield QueryRequest(repeats, list(map(compute_digest, repeats)), is_search=True)
        is_answered = [self._parser.parse_reply(reply).label != ABSTAIN for reply in replies]
        if all(is_answered) if self._is_randomized else any(is_answered):
            raise NotAClassError(
                f"The model abstained on {self._count:,} queries and answered {sum(is_answered)} "
                f"of {len(repeats)} when they were repeated, so the service may have been down."
                + " If it abstains at random, set --randomised."
                * (not self._is_randomized)
            )
