"""The clean pass: each unperturbed image's prediction, and whether the model is deterministic."""

import reprlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from pinprick.engine.config import RunConfig, RunData
from pinprick.engine.progress import ProgressReporter
from pinprick.engine.querying.executor import QueryExecutor
from pinprick.engine.querying.jobs import Job, create_job, query_once
from pinprick.engine.querying.output_parser import OutputParser
from pinprick.engine.search.donors import DonorPool
from pinprick.engine.search.known_examples import WeakerRuns
from pinprick.engine.search.sequence import AttackSequence, InputLoader
from pinprick.engine.search.verification import VerificationPolicy
from pinprick.engine.setup.class_mapping import check_class_count
from pinprick.engine.setup.model_identity import (
    PROBE_COUNT,
    detect_model_change,
    list_clean_probes,
    list_perturbed_probes,
)
from pinprick.engine.setup.output_profile import OutputProfile, is_same_reply
from pinprick.engine.setup.resume import refuse_resume
from pinprick.engine.setup.sampling import Sample
from pinprick.engine.setup.sanity_checks import QueryEstimate
from pinprick.engine.setup.surrogate_heads import fit_surrogates
from pinprick.errors import InputError, InvalidReplyError, ModelError, RunStopped
from pinprick.labels import Reply, is_empty_reply
from pinprick.pixels import compute_digest
from pinprick.runs.journal import JournalKey
from pinprick.runs.run import Run
from pinprick.runs.schema import OutputKind
from pinprick.runs.store import Store
from pinprick.threat import Threat


@dataclass
class CleanPassResult:
    image_count: int
    query_count: int
    """Less than `image_count` in a cell of a sweep, whose first cell pays for the clean pass."""
    probe_count: int
    is_randomized: bool
    warnings: list[str]
    profile: OutputProfile


def run_clean_pass(
    config: RunConfig,
    data: RunData,
    executor: QueryExecutor,
    store: Store,
    progress: ProgressReporter,
) -> CleanPassResult:
    sample, donors = data.sample, data.donors
    previous, threat = store.previous_run, config.create_threat()
    shared_replies = data.sweep.clean_replies if data.sweep else {}
    is_shared = bool(shared_replies)
    image_count = len(sample.order) + len(donors.order if donors else ())
    new_count = len(sample.order) - len(previous.header.indices) if previous else image_count
    result = CleanPassResult(
        image_count=image_count,
        query_count=(previous.header.queries.clean if previous else 0)
        + new_count * (not is_shared),
        probe_count=previous.header.queries.probes if previous else 0,
        is_randomized=previous.header.randomised if previous else config.settings.randomised,
        warnings=data.known_examples.check_sample(sample),
        profile=OutputProfile(config.goal),
    )
    if data.sweep:
        result.is_randomized |= any(run.header.randomised for run in data.sweep.weaker_runs)
    saved_indices = set(previous.header.indices if previous else ())
    probe_indices = sample.order[:PROBE_COUNT]
    first_replies: dict[int, Reply] = {}
    repeats: dict[int, Reply] = {}

    def record_reply(key: JournalKey, reply: Reply | ModelError) -> None:
        result.profile.add_reply(key, reply)
        progress.done_count += 1
        if data.sweep and not isinstance(reply, ModelError):
            shared_replies.setdefault(key, reply)
        if key[0] == "clean" and key[1] in probe_indices and not isinstance(reply, ModelError):
            first_replies[key[1]] = reply

    def record_repeat(key: JournalKey, reply: Reply | ModelError) -> None:
        if not isinstance(reply, ModelError):
            repeats[key[1]] = reply

    def create_jobs(purpose: str, source: Sample, indices: Iterable[int]) -> Iterator[Job]:
        for index in indices:
            pixels, key = source.data.load_image(index), (purpose, index)
            if purpose == "clean" and index not in saved_indices:
                store.save_original(index, pixels)
                if (mask := source.data.load_mask(index)) is not None:
                    store.save_mask(index, mask)
            on_reply = partial(record_repeat if purpose == "probe" else record_reply, key)
            pixels, saved = threat.as_sent(pixels), store.read_journal(key)
            if not saved and key in shared_replies:
                digest, reply = compute_digest(pixels), shared_replies[key]
                saved = {digest: [reply]}
                store.append_journal([(key, digest, reply)])
            yield create_job(key, query_once(pixels, on_reply), saved)

    estimate = _estimate_queries(config, threat, sample, result)
    if previous is None and not is_shared:
        progress.warning = estimate.check_cap(config.settings.max_queries)
    progress.start_stage("clean", result.image_count, _count_remaining_queries(estimate, previous))
    if not executor.models.model.is_self_contained:
        result.probe_count += _check_same_model(estimate.sequence, data, executor, store)
    # One small batch reveals most mistakes before the whole clean pass is paid for.
    _run_first_batch(executor, create_jobs("clean", sample, probe_indices), result.profile)
    _check_first_replies(config, result.profile)
    executor.run_jobs(create_jobs("clean", sample, sample.order[PROBE_COUNT:]))
    if donors is not None:
        executor.run_jobs(create_jobs("donor", donors, donors.order))
    if not (result.is_randomized or is_shared) and previous is None:
        # Last, so that a service that began to fail during the clean pass is noticed.
        executor.run_jobs(create_jobs("probe", sample, first_replies))
        _check_repeats(first_replies, repeats, store)
        result.probe_count += len(repeats)
        result.is_randomized = not all(is_same_reply(first_replies[i], repeats[i]) for i in repeats)
    return result


def _estimate_queries(
    config: RunConfig, threat: Threat, sample: Sample, clean: CleanPassResult
) -> QueryEstimate:
    settings, has_labels = config.settings, sample.data.labels is not None
    policy = VerificationPolicy(
        OutputParser("labels"), clean.is_randomized, config.search_on is not None
    )
    sequence = AttackSequence(
        threat, config.attacks, settings.budget, settings.seed, policy, has_labels
    )
    return QueryEstimate(
        sequence, len(sample.order), clean.image_count - len(sample.order), config.adds_untargeted
    )


def _count_remaining_queries(estimate: QueryEstimate, previous: Run | None) -> int:
    if previous is None:
        return estimate.total
    remaining = estimate.total - previous.header.queries.clean
    if estimate.sequence.budget == previous.header.budget:
        finished = sum(r.status not in ("error", "not_attacked") for r in previous.records)
        remaining -= finished * estimate.sequence.worst_case
    return remaining


def _check_same_model(
    sequence: AttackSequence, data: RunData, executor: QueryExecutor, store: Store
) -> int:
    """Returns the number of probes that count in this run."""
    previous, counter = store.previous_run, executor.counter
    probes = list_clean_probes(store, data.sample, sequence.threat)
    if previous is not None:
        header = previous.header
        parser = OutputParser.from_header(header, sequence.threat.goal)
        policy = replace(sequence.policy, parser=parser)
        threat = replace(header.threat, goal=parser.goal)
        sequence = replace(sequence, threat=threat, budget=header.budget, policy=policy)
        inputs = InputLoader(
            data.sample,
            _restore_donors(previous, data, store),
            fit_surrogates(executor.models, header.surrogate_heads, data.sample, data.donors),
            data.known_examples,
            WeakerRuns(data.sweep.weaker_runs if data.sweep else (), header.threat),
        )
        perturbed = list_perturbed_probes(previous, store, sequence, inputs)
        has_survivors = any(record.status == "not_found" for record in previous.records)
        if has_survivors and not (perturbed or (probes and header.output != "labels")):
            raise InputError(
                f"out={str(previous.directory)!r} has no saved reply that could show that this is "
                "still its model. Read it with `pinprick report`, or choose another --out."
            )
        # Clean labels tell the least, so they only fill up the number.
        probes = [*perturbed[: PROBE_COUNT - 1], *probes][:PROBE_COUNT]
    policy = sequence.policy
    if not detect_model_change(executor, probes, policy.parser, policy.is_randomized):
        return counter.sent - store.previous_sent_count
    if previous is not None:
        counter.refund_queries(counter.sent - store.previous_sent_count)
        refuse_resume(previous, "model (it now answers the same images differently)")
    # No image has been attacked yet, so a corrected model may start over in this directory.
    counter.refund_queries(store.previous_sent_count)
    store.clear_journal()
    return 0


def _restore_donors(previous: Run, data: RunData, store: Store) -> DonorPool:
    profile, indices = OutputProfile(previous.header.threat.goal), previous.header.donor_indices
    for key in (("donor" if data.donors else "clean", index) for index in indices):
        for replies in store.read_journal(key).values():
            profile.add_reply(("donor", key[1]), replies[0])
    predictions = profile.parse_predictions("donor", OutputParser.from_header(previous.header))
    return DonorPool((data.donors or data.sample).data.load_image, predictions, indices)


def _check_repeats(
    first_replies: dict[int, Reply], repeats: dict[int, Reply], store: Store
) -> None:
    """Stop if different images now all get one text that none of them got before."""

    def get_text(reply: Reply) -> str | None:
        return reply if isinstance(reply, str) else "" if is_empty_reply(reply) else None

    texts = set(map(get_text, repeats.values()))
    is_new = texts.isdisjoint(map(get_text, first_replies.values()))
    if len(repeats) > 1 and len(texts) == 1 and None not in texts and is_new:
        # The journal may hold that text as the prediction of other images.
        store.clear_journal()
        raise RunStopped(
            f"the model began to return {reprlib.repr(texts.pop())} for every image during the "
            "clean pass, so that is an error reply and not a class."
        )


def _run_first_batch(executor: QueryExecutor, jobs: Iterable[Job], profile: OutputProfile) -> None:
    try:
        executor.run_jobs(jobs, fail_fast=True)
    except InvalidReplyError as error:
        raise InputError(f"The model failed on the first clean images. {error}") from error
    except RunStopped as error:
        if profile.reply_count:
            raise
        raise InputError(f"The model gave no answer: {error}") from None


def _check_first_replies(config: RunConfig, profile: OutputProfile) -> None:
    if not profile.is_two_class_score:
        check_class_count(config.classes, profile.count_classes("logits"))
    kind: OutputKind = "logits" if profile.has_scores else "labels"
    if not profile.parse_predictions("clean", profile.create_parser(kind, config.classes)):
        error = profile.first_error
        hint = " Check its weights and normalisation (--mean, --std)." * ("NaN" in str(error))
        raise InputError(f"The model failed on the first clean images. {error}{hint}") from error
    if profile.empty_count == profile.reply_count:
        if config.settings.allow_low_accuracy or config.goal.abstain_labels:
            return
        raise InputError(
            "The model's replies to the first clean images are all null or empty. For an endpoint, "
            "check that --reply-path selects the label or scores. If the model really abstains "
            "this often, set --allow-low-accuracy."
        )
    if not profile.has_scores:
        config.create_threat(has_scores=False)
    elif config.settings.output == "auto" and profile.reply_count == PROBE_COUNT:
        profile.check_unsorted_rows()
