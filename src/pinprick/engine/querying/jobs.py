"""A job is a generator that yields query requests and receives the model's replies."""

from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple

from pinprick.errors import ModelError
from pinprick.labels import Reply
from pinprick.pixels import Pixels, compute_digest
from pinprick.runs.journal import JournalKey, SavedReplies


class QueryRequest(NamedTuple):
    """A request without images suspends its job until the other jobs have advanced."""

    images: Sequence[Pixels]
    digests: Sequence[bytes]
    is_search: bool = False
    """Attack queries, which go to the search copy if there is one."""
    accepts_ranking: bool = False
    """For a request of one image: its reply may arrive as a `RankedReply`."""


type Steps[T] = Generator[QueryRequest, list[Reply], T]
"""A failed call is thrown into the generator as `ModelError`."""


class Job(NamedTuple):
    steps: Steps[None]
    key: JournalKey | None = None
    """None if its replies are not journaled."""
    worst_case: int = 0
    """The queries that must fit under the cap before it starts."""


def query_once(pixels: Pixels, on_reply: Callable[[Reply | ModelError], None]) -> Steps[None]:
    result: Reply | ModelError
    try:
        (result,) = yield QueryRequest([pixels], [compute_digest(pixels)])
    except ModelError as error:
        result = error
    on_reply(result)


def count_unsent_queries(worst_case: int, saved: SavedReplies) -> int:
    return max(0, worst_case - sum(map(len, saved.values())))


def create_job(
    key: JournalKey, steps: Steps[None], saved: SavedReplies, worst_case: int = 0
) -> Job:
    """A journaled job. Requests are answered from `saved` where possible, and the rest are sent."""
    unsent_count = count_unsent_queries(worst_case, saved)
    return Job(_replay_journal(steps, saved) if saved else steps, key, unsent_count)


def _replay_journal[T](steps: Steps[T], saved: SavedReplies) -> Steps[T]:
    try:
        request = next(steps)
        while True:
            replies = {
                index: saved[digest].pop(0)
                for index, digest in enumerate(request.digests)
                if saved.get(digest)
            }
            indices = range(len(request.images))
            try:
                if missing := [index for index in indices if index not in replies]:
                    received = yield request._replace(
                        images=[request.images[index] for index in missing],
                        digests=[request.digests[index] for index in missing],
                    )
                    replies.update(zip(missing, received, strict=True))
            except ModelError as error:
                request = steps.throw(error)
            else:
                request = steps.send([replies[index] for index in indices])
    except StopIteration as stop:
        return stop.value
