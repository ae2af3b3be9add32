"""Checking that the model is still the one that gave a run's saved replies.

A URL, a function or a module can change without changing its fingerprint, so it is probed.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from pinprick.engine.querying.executor import QueryExecutor
from pinprick.engine.querying.jobs import Steps
from pinprick.engine.querying.output_parser import OutputParser
from pinprick.engine.search.sequence import AttackSequence, InputLoader, Outcome
from pinprick.engine.setup.output_profile import align_scores, is_same_reply
from pinprick.engine.setup.sampling import Sample
from pinprick.errors import ModelError, QueryCapReached, RunStopped
from pinprick.labels import Reply
from pinprick.pixels import Pixels, compute_digest
from pinprick.runs.journal import SavedReplies
from pinprick.runs.run import Run
from pinprick.runs.schema import Record
from pinprick.runs.store import Store
from pinprick.threat import Threat

PROBE_COUNT = 8
_MAX_EXAMPLE_PROBES = 3

# A probe is repeated, round by round, until its saved reply is plausible.
_DETERMINISTIC_ROUNDS, _RANDOMIZED_ROUNDS = (1, 3), (1, 7, 23)
# A randomised model leaves about one probe in a hundred unexplained.
_RANDOMIZED_MISMATCH_COUNT = 2
# A float search converges on the decision boundary, where float error alone flips a label.
_MAX_FLOAT_QUERY_INDEX = 20


class Probe(NamedTuple):
    pixels: Pixels
    expected: Reply


def list_clean_probes(store: Store, sample: Sample, threat: Threat) -> list[Probe]:
    probes = []
    for index in sample.order[:PROBE_COUNT]:
        if saved := store.read_journal(("clean", index)):
            pixels = threat.as_sent(sample.data.load_image(index))
            probes += [Probe(pixels, reply) for reply in saved.get(compute_digest(pixels), [])[:1]]
    return probes


def list_perturbed_probes(
    run: Run, store: Store, sequence: AttackSequence, inputs: InputLoader
) -> list[Probe]:
    """Two accurate models agree on clean labels, but rarely near one's decision boundary.

    Saved examples expose a model that resists them; the last queries on images that were not
    fooled expose a weaker one.
    """
    is_float = run.header.threat.pixels == "float"
    examples = (
        Probe(run.images.load_example(record.index), closest.label)
        for record in run.records
        if record.status == "fooled" and not (is_float and run.header.threat.minimize)
        if (closest := record.closest) and closest.label is not None
        if closest.repeats > 1 or not run.header.randomised
    )

    def replay_record(record: Record, is_randomized: bool) -> list[Probe]:
        policy = replace(sequence.policy, is_randomized=is_randomized)
        steps = replace(sequence, policy=policy).attack_image(inputs.load_input(record))
        queries = _replay_queries(steps, store.read_journal(("attack", record.index)))
        return list(islice(queries, _MAX_FLOAT_QUERY_INDEX if is_float else None))

    def replay_attacks() -> Iterator[Probe]:
        # With a search copy, the journaled attack queries are not the model's.
        for record in [] if sequence.policy.uses_search_copy else run.records:
            is_fooled = any(attempt.status == "fooled" for attempt in record.attempts)
            if record.clean_correct and (run.header.threat.minimize or not is_fooled):
                # The model may have been found to be randomised only after this image.
                replays = (replay_record(record, flag) for flag in {False, run.header.randomised})
                probes = max(replays, key=len)
                original, threat = run.images.load_original(record.index), sequence.threat
                inside = (
                    probe
                    for probe in reversed(probes[:-1])
                    if threat.is_within_limit(threat.distance(probe.pixels, original))
                )
                yield from chain(probes[-1:], islice(inside, 1))

    return list(islice(chain(islice(examples, _MAX_EXAMPLE_PROBES), replay_attacks()), PROBE_COUNT))


def detect_model_change(
    executor: QueryExecutor, probes: Sequence[Probe], parser: OutputParser, is_randomized: bool
) -> bool:
    """Whether the model's replies contradict the saved ones, beyond what randomness explains."""
    counter = executor.counter
    if counter.cap is not None and counter.sent + len(probes) > counter.cap:
        raise QueryCapReached(
            f"max_queries={counter.cap:,} leaves no room for the {len(probes)} queries that check "
            "that this is still the saved run's model"
        )
    replies: list[list[Reply]] = [[] for _ in probes]
    unexplained = list(range(len(probes)))
    for repeat_count in _RANDOMIZED_ROUNDS if is_randomized else _DETERMINISTIC_ROUNDS:
        indices = unexplained * repeat_count
        results: dict[int, Reply | ModelError] = {}
        executor.query_images((probes[index].pixels for index in indices), results.__setitem__)
        for position, reply in results.items():
            if not isinstance(reply, ModelError):
                replies[indices[position]].append(reply)
        unexplained = [
            index
            for index in unexplained
            if not _is_plausible(probes[index].expected, replies[index], parser, is_randomized)
        ]
    if probes and not any(replies):
        raise RunStopped(f"the model failed on every saved image. {results[0]}")
    mismatch_count = sum(bool(replies[index]) for index in unexplained)
    tolerated = min(_RANDOMIZED_MISMATCH_COUNT, math.ceil(len(probes) / 4)) if is_randomized else 1
    return mismatch_count >= max(1, tolerated)


def _replay_queries(steps: Steps[Outcome], saved: SavedReplies) -> Iterator[Probe]:
    """The attack queries and their replies, as far as the journal has them."""
    probes: list[Probe] = []
    with closing(steps), suppress(StopIteration, IndexError, KeyError):
        request = next(steps)
        while True:
            # A query that led to a verification may be a randomised model's rare reply.
            yield from probes if request.is_search else ()
            probes = []
            replies = [saved[digest].pop(0) for digest in request.digests]
            probes = list(map(Probe, request.images, replies)) if request.is_search else []
            request = steps.send(replies)
    yield from probes


def _is_plausible(
    expected: Reply, replies: Sequence[Reply], parser: OutputParser, is_randomized: bool
) -> bool:
    if isinstance(expected, int | str):
        for reply in replies:
            with suppress(ModelError):
                if is_same_reply(expected, reply) or parser.parse_label(reply) == expected:
                    return True
        return False
    if any(is_same_reply(expected, reply) for reply in replies):
        return True
    scores = align_scores([expected, *replies])
    if not is_randomized or len(replies) < 2 or scores is None:
        return False
    distances = np.linalg.norm(scores - scores[1:].mean(axis=0), axis=1)
    return bool(distances[0] <= 2 * distances[1:].max())
