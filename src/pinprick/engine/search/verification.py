"""Repeating a query: once for a deterministic model, and by majority for a randomised one."""

import reprlib
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from pinprick.engine.querying.jobs import QueryRequest, Steps
from pinprick.engine.querying.output_parser import NotAClassError, OutputParser
from pinprick.labels import ABSTAIN, Label, Reply
from pinprick.pixels import Pixels, compute_digest
from pinprick.threat import Criterion

# An example needs a majority after each round. The short rounds reject most chance successes
# cheaply; 31 repeats in all keep a thousand candidates from passing one by chance.
_ROUND_SIZES = (3, 8, 20)
REPEAT_COUNT = sum(_ROUND_SIZES)

MAJORITY_RULE = (
    "The model is randomised: it answers the same image differently. An example counts only if "
    f"it fools the model on a majority of {REPEAT_COUNT} repeats. Clean accuracy is that of one "
    "query. Noise also misleads query attacks, so without --access gradients the figure may be "
    "far too high."
)


@dataclass(frozen=True)
class VerificationPolicy:
    """How replies are parsed, and how far one reply can be trusted."""

    parser: OutputParser
    is_randomized: bool = False
    uses_search_copy: bool = False
    """The search queries a faster copy, so a failed verification shows no randomness."""
    known_labels: frozenset[Label] | None = None
    """The labels in the data and the clean pass, if nothing else lists the model's classes."""

    def is_unconfirmed_class(self, label: Label) -> bool:
        """Whether `label` could be an error message or code, such as "quota exceeded" or 99.

        A service that is down may also abstain on every image.
        """
        if label == ABSTAIN:
            return True
        if self.known_labels is None or label in self.known_labels:
            return False
        return isinstance(label, str) or label - 1 not in self.known_labels


class Verdict(NamedTuple):
    is_adversarial: bool
    replies: list[Reply]
    query_count: int


def verify_example(
    pixels: Pixels, criterion: Criterion, policy: VerificationPolicy, control: Pixels | None = None
) -> Steps[Verdict]:
    """Query the model under test again: by majority if it is randomised, and otherwise once.

    `control` is the clean image. It shares a request with `pixels` and must keep its label.
    """
    replies: list[Reply] = []
    control_count = 0
    for count in _ROUND_SIZES if policy.is_randomized else (1,):
        if control is None or replies:
            replies += yield _create_request([pixels] * count)
        else:
            *replies, control_reply = yield _create_request([*[pixels] * count, control])
            control_count = yield from check_control(control, criterion, policy, control_reply)
        outputs = map(policy.parser.parse_reply, replies)
        if not (has_majority := 2 * sum(map(criterion.is_adversarial, outputs)) > len(replies)):
            break
    return Verdict(has_majority, replies, len(replies) + control_count)


def check_control(
    original: Pixels, criterion: Criterion, policy: VerificationPolicy, reply: Reply | None = None
) -> Steps[int]:
    """Raises `ModelError` if the clean image now gets no known class. Returns the query count.

    `reply` is the first reply to `original`, if it was already queried.
    """
    # A randomised model may abstain on the clean image by chance, but not every time.
    for query_count in range(1, REPEAT_COUNT + 1):
        if reply is None:
            (reply,) = yield _create_request([original])
        label, reply = policy.parser.parse_reply(reply).label, None
        if label == criterion.label or not policy.is_unconfirmed_class(label):
            return query_count
        if label != ABSTAIN:
            raise NotAClassError(
                f"The model now returns {reprlib.repr(label)} for the clean image too, so that is "
                "an error reply and not a class."
            )
        if not policy.is_randomized:
            break
    raise NotAClassError(
        "The model now abstains on the clean image too, so its abstentions may be failures of the "
        "service. If it abstains at random, set --randomised."
    )


def find_majority_label(pixels: Pixels, parser: OutputParser) -> Steps[Label]:
    """Costs `REPEAT_COUNT` queries. Abstentions do not vote."""
    replies = yield _create_request([pixels] * REPEAT_COUNT)
    labels = [parser.parse_reply(reply).label for reply in replies]
    if not (votes := Counter(label for label in labels if label != ABSTAIN)):
        raise NotAClassError(
            f"The model abstained on all {REPEAT_COUNT} repeats of the clean image."
        )
    return votes.most_common(1)[0][0]


def _create_request(images: list[Pixels]) -> QueryRequest:
    return QueryRequest(images, list(map(compute_digest, images)))
