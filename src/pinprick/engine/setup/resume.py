"""Whether a saved run may be resumed with these inputs, and which of its records are kept."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NoReturn

from pinprick.engine.config import RunConfig, RunData, RunModels
from pinprick.engine.search.sequence import AttackSequence, merge_attempts
from pinprick.engine.setup.class_mapping import complete_class_list
from pinprick.errors import InputError
from pinprick.labels import PartialClasses
from pinprick.runs.run import Run
from pinprick.runs.schema import FINGERPRINT_VERSION, Record
from pinprick.runs.store import Store

_CODE_FINGERPRINTS = ("attack code", "criterion code", "surrogate or search copy")
_UNPRINTED_VALUES = (
    "model",
    "data",
    "donors",
    "classes",
    "known examples",
    "mask",
    *_CODE_FINGERPRINTS,
)
"""Hashes and long lists."""


def check_resumable(config: RunConfig, models: RunModels, data: RunData, previous: Run) -> None:
    header, budget = previous.header, config.settings.budget
    for name, saved, current in _pair_settings(config, models, data, previous):
        if saved == current:
            continue
        hashes_code = name in _CODE_FINGERPRINTS or (
            name == "model" and models.model.is_python_code
        )
        if hashes_code and header.fingerprint_version < FINGERPRINT_VERSION:
            raise InputError(
                f"{previous.directory} was saved by an earlier pinprick, which identified Python "
                f"code by its bytecode, so its {name} cannot be shown to be unchanged. The run "
                "still opens, reports and verifies. Finish it with the pinprick that began it, or "
                "choose another --out."
            )
        values = "" if name in _UNPRINTED_VALUES else f" ({saved} then, {current} now)"
        refuse_resume(previous, name + values)
    for attack, _ in config.attacks:
        if attack.paced_by_budget and budget > header.budget:
            reason = f"{attack.name} paces its steps by the budget, so it cannot be extended"
            refuse_resume(previous, f"budget ({header.budget} then, {budget} now; {reason})")


def refuse_resume(previous: Run, difference: str) -> NoReturn:
    raise InputError(
        f"{previous.directory} holds a run that differs in its {difference}. To resume it, repeat "
        "its command; only the budget and the limit may rise. For a new run, choose another --out "
        "or delete the directory."
    )


def discard_invalid_replies(store: Store) -> None:
    """Replaying an outage's replies would repeat its errors, or pass for a change of the model."""
    for record in store.previous_run.records if store.previous_run else ():
        passes = {"attack": record.attempts, "untargeted": record.untargeted_attempts}
        for purpose, attempts in passes.items():
            if any(attempt.invalid_reply for attempt in attempts):
                store.discard_journal((purpose, record.index))


def carry_over_records(previous: Run | None, sequence: AttackSequence) -> dict[int, Record]:
    """The saved records. One that may change is reopened, and the journal replays its queries."""
    if previous is None:
        return {}
    is_extended = sequence.budget > previous.header.budget

    def carry_over_record(record: Record) -> Record:
        if not record.attempts:
            return record
        if record.failed or (is_extended and not sequence.is_final(record)):
            return replace(
                record, attempts=[], untargeted_attempts=[], status="not_attacked", message=None
            )
        # A record that was saved as unfinished gets the status of its attempts back.
        return merge_attempts(record, record.attempts)

    return {r.index: carry_over_record(r) for r in previous.records if r.prediction is not None}


def _pair_settings(
    config: RunConfig, models: RunModels, data: RunData, previous: Run
) -> Iterator[tuple[str, Any, Any]]:
    """Yield (name, saved value, current value) for everything that must not change."""
    header, settings, sample = previous.header, config.settings, data.sample
    yield "model", header.model.fingerprint, models.model.fingerprint
    yield "seed", header.seed, settings.seed
    yield "sample_seed", header.get_sample_seed(), settings.get_sample_seed()
    threat = config.create_threat()
    for name in ("norm", "eps", "pixels", "minimize", "bit_depth"):
        yield name, getattr(header.threat, name), getattr(threat, name)
    saved_goal, goal = header.threat.goal, threat.goal
    for name, value in goal.list_options().items():
        yield name, saved_goal.list_options()[name], value
    yield "criterion code", saved_goal.function_fingerprint, goal.function_fingerprint
    yield "targets", header.targets, config.targets
    yield "access", header.threat.access, settings.resolve_access(header.output != "labels")
    if settings.output != "auto" and header.output != "labels":
        yield "output", header.output, settings.output
    if settings.randomised:
        yield "randomised setting", header.randomised, True
    if config.classes is not None:
        count = len(header.classes or ()) * isinstance(config.classes, PartialClasses)
        yield "classes", header.classes, complete_class_list(config.classes, count)

    saved_names, names = (
        ",".join(choice.name for choice in choices)
        for choices in (header.attacks, config.attack_choices)
    )
    yield "attack", saved_names, names
    # An attack that has only ever crashed may be edited, since none of its results is kept.
    keeps_results = any(record.attempts and not record.failed for record in previous.records)
    for saved, current in zip(header.attacks, config.attack_choices, strict=True):
        yield f"version of the attack {current.name}", saved.version, current.version
        if keeps_results:
            yield "attack code", saved.fingerprint, current.fingerprint
        for option in sorted(saved.options.keys() | current.options.keys()):
            yield f"option {option}", saved.options.get(option), current.options.get(option)
    yield "surrogates", header.surrogates, [surrogate.name for surrogate in models.surrogates]
    saved_examples, examples = (
        [source.fingerprint for source in sources]
        for sources in (header.known_examples, data.known_examples.sources)
    )
    yield "known examples", saved_examples, examples
    yield "search_on", header.search_on, config.search_on
    if header.companions is not None:
        fingerprints = models.list_auxiliary_fingerprints(config.search_on)
        yield "surrogate or search copy", header.companions, fingerprints

    if settings.budget < header.budget:
        yield "budget", header.budget, settings.budget
    if len(sample.order) < len(header.indices):
        yield "limit or data: the number of images", len(header.indices), len(sample.order)
    if header.data_size is not None:
        yield "data: the number of images", header.data_size, len(sample.data.ids)
    yield "data", header.data.fingerprint, sample.compute_fingerprint(header.indices)
    saved_masks = [record.mask_digest for record in previous.records]
    yield "mask", saved_masks, list(map(sample.mask_digests.get, header.indices))
    if config.targeted and header.donors is not None:
        fingerprint = (data.donors or sample).compute_fingerprint(header.donor_indices)
        yield "donors", header.donors.fingerprint, fingerprint
