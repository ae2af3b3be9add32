"""The attack stage: attack every unfinished image, and save each outcome as it arrives."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from pinprick.engine.progress import ProgressReporter
from pinprick.engine.querying.executor import QueryExecutor
from pinprick.engine.querying.jobs import Job, Steps, create_job
from pinprick.engine.search.gradient_search import GradientSearch
from pinprick.engine.search.sequence import AttackSequence, ImageInput, InputLoader, merge_attempts
from pinprick.engine.search.verification import REPEAT_COUNT
from pinprick.engine.setup.sampling import Sample
from pinprick.pixels import Pixels
from pinprick.runs.image_store import EncodedImage
from pinprick.runs.journal import JournalKey
from pinprick.runs.schema import Record
from pinprick.runs.store import Store

_UNTESTED = "The run stopped before the untargeted attack at eps, which the gate needs."
_UNVERIFIED = "Its example was verified once, and the run stopped before the majority rule."


@dataclass(frozen=True)
class AttackStage:
    """The records of a run in progress, and where their inputs come from and outcomes go."""

    sequence: AttackSequence
    records: dict[int, Record]
    inputs: InputLoader
    store: Store
    executor: QueryExecutor
    progress: ProgressReporter
    adds_untargeted: bool
    """Whether each surviving image also gets the untargeted attacks at eps, for the gate."""
    gradient_search: GradientSearch | None

    @property
    def is_randomized(self) -> bool:
        """A model may first contradict itself after other images were counted as fooled."""
        attempts = (a for r in self.records.values() for a in (*r.attempts, *r.untargeted_attempts))
        return self.sequence.policy.is_randomized or any(a.inconsistent for a in attempts)

    def save_outcome(self, record: Record, example: Pixels | EncodedImage | None) -> None:
        record = self.inputs.weaker_runs.inherit_wrong_label(record)
        self.store.save_record(record, example)
        self.records[record.index] = record
        self.progress.done_count += 1
        self.progress.fooled_count += record.status == "fooled"
        if self.sequence.is_final(record):
            self.store.discard_journal(("attack", record.index))

    def list_unverified_records(self) -> list[Record]:
        """Successes that were verified once before the model proved to be randomised."""
        if not self.is_randomized:
            return []
        return [
            record
            for record in self.records.values()
            if record.status != "error"
            and (closest := record.closest)
            and (closest.status, closest.repeats) == ("fooled", 1)
        ]

    def list_untested_survivors(self) -> list[Record]:
        return [
            record
            for record in self.records.values()
            if self.adds_untargeted and record.status == "not_found"
            if not (record.wrong_label_seen or record.untargeted_attempts)
        ]

    def list_reportable_records(self) -> list[Record]:
        """A record that awaits the majority rule or the untargeted attack is unfinished."""
        unfinished = {
            record.index: replace(record, status="not_attacked", message=message)
            for records, message in (
                (self.list_unverified_records(), _UNVERIFIED),
                (self.list_untested_survivors(), _UNTESTED),
            )
            for record in records
        }
        return list((self.records | unfinished).values())


class SearchPass(NamedTuple):
    """One attack sequence over some records."""

    sequence: AttackSequence
    purpose: str
    """The first part of each image's journal key."""
    records: Sequence[Record]
    on_outcome: Callable[[Record, Pixels | EncodedImage | None], None]


class Dispatcher:
    """Does a run's per-image work in this process. A subclass gives it to workers."""

    def prepare_workers(self, sample: Sample, store: Store) -> None:
        """Called before the clean pass."""

    def save_originals(self, sample: Sample, store: Store, indices: Sequence[int]) -> None:
        for index in indices:
            store.save_original(index, sample.data.load_image(index))

    def attack_records(self, stage: AttackStage, search: SearchPass) -> None:
        sequence, purpose, records, on_outcome = search

        def attack_image(image: ImageInput) -> Steps[None]:
            on_outcome(*(yield from sequence.attack_image(image)))

        images: Iterable[ImageInput] = map(stage.inputs.load_input, records)
        if stage.gradient_search is not None:
            shape = stage.inputs.sample.shape
            images = stage.gradient_search.attach_outcomes(sequence, images, shape)
        worst_case = sequence.worst_case
        stage.executor.run_jobs(
            _create_job(stage, (purpose, image.record.index), attack_image(image), worst_case)
            for image in images
        )


def run_attack_stage(stage: AttackStage, dispatcher: Dispatcher) -> None:
    progress, executor = stage.progress, stage.executor
    _inherit_results(stage)
    correct = [
        stage.records[i] for i in stage.inputs.sample.order if stage.records[i].clean_correct
    ]
    unfinished = [record for record in correct if not record.attempts]
    progress.done_count = len(correct) - len(unfinished)
    progress.fooled_count = sum(record.status == "fooled" for record in correct)
    remaining_queries = len(unfinished) * stage.sequence.worst_case
    if stage.adds_untargeted:
        survivor_count = len(unfinished) + len(stage.list_untested_survivors())
        remaining_queries += survivor_count * stage.sequence.untargeted.worst_case
    progress.start_stage("attack", len(correct), remaining_queries)
    try:
        if unfinished:
            search = SearchPass(stage.sequence, "attack", unfinished, stage.save_outcome)
            dispatcher.attack_records(stage, search)
        executor.run_jobs(
            _create_job(
                stage, ("recheck", record.index), _recheck_record(stage, record), 2 * REPEAT_COUNT
            )
            for record in stage.list_unverified_records()
        )
        _attack_untargeted(stage, dispatcher)
    finally:
        progress.report_now()


def _inherit_results(stage: AttackStage) -> None:
    weaker_runs, names = stage.inputs.weaker_runs, [a.name for a, _ in stage.sequence.attacks]
    for record in list(stage.records.values()):
        if record.clean_correct and record.status != "fooled":
            if outcome := weaker_runs.inherit_success(record, names):
                stage.save_outcome(*outcome)
            else:
                stage.records[record.index] = weaker_runs.inherit_wrong_label(record)


def _attack_untargeted(stage: AttackStage, dispatcher: Dispatcher) -> None:
    """A targeted or minimising search is weaker at eps, so it alone must not pass the gate."""

    def save_attempts(attacked: Record, example: object) -> None:
        record = replace(stage.records[attacked.index], untargeted_attempts=attacked.attempts)
        record = (
            merge_attempts(record, record.attempts)
            if attacked.attempts
            else replace(record, status="error", message=attacked.message)
        )
        stage.store.save_record(record)
        stage.records[record.index] = record

    records = [replace(r, target=None, attempts=[]) for r in stage.list_untested_survivors()]
    if records:
        search = SearchPass(stage.sequence.untargeted, "untargeted", records, save_attempts)
        dispatcher.attack_records(stage, search)


def _create_job(stage: AttackStage, key: JournalKey, steps: Steps[None], worst_case: int) -> Job:
    return create_job(key, steps, stage.store.read_journal(key), worst_case)


def _recheck_record(stage: AttackStage, record: Record) -> Steps[None]:
    sequence = replace(stage.sequence, policy=replace(stage.sequence.policy, is_randomized=True))
    example = stage.store.images.load_example(record.index)
    stage.progress.done_count -= 1
    stage.progress.fooled_count -= record.status == "fooled"
    stage.save_outcome(
        *(yield from sequence.recheck_example(stage.inputs.load_input(record), example))
    )
