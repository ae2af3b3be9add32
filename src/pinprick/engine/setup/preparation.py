"""From the clean pass to a run that is ready to attack: its header, records and donors."""

import platform
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import UTC, datetime
from importlib.metadata import version
from typing import NamedTuple

from pinprick.engine.config import RunConfig, RunData, RunModels
from pinprick.engine.querying.output_parser import OutputParser
from pinprick.engine.search.donors import DonorPool
from pinprick.engine.search.known_examples import WeakerRuns
from pinprick.engine.search.sequence import InputLoader
from pinprick.engine.search.verification import VerificationPolicy
from pinprick.engine.setup import class_mapping
from pinprick.engine.setup.class_mapping import ModelClasses
from pinprick.engine.setup.clean_pass import CleanPassResult
from pinprick.engine.setup.goal_checks import check_goal, describe_goal_notices
from pinprick.engine.setup.output_profile import OutputProfile
from pinprick.engine.setup.resume import refuse_resume
from pinprick.engine.setup.sanity_checks import check_clean_accuracy
from pinprick.engine.setup.surrogate_heads import describe_heads, fit_surrogates, plan_heads
from pinprick.errors import InputError, ModelError
from pinprick.labels import ABSTAIN, Label, PartialClasses
from pinprick.runs.run import Run
from pinprick.runs.schema import (
    FINGERPRINT_VERSION,
    Header,
    MaskSummary,
    QueryCounts,
    Record,
    Source,
    Status,
)
from pinprick.threat import Criterion, Goal

_RECORDED_LIBRARIES = ("numpy", "onnxruntime", "openvino", "scipy", "timm", "torch", "transformers")


class PreparedRun(NamedTuple):
    header: Header
    records: dict[int, Record]
    inputs: InputLoader
    policy: VerificationPolicy


def prepare_run(
    config: RunConfig,
    models: RunModels,
    run_data: RunData,
    clean: CleanPassResult,
    previous: Run | None,
) -> PreparedRun:
    sample, donor_sample = run_data.sample, run_data.donors
    settings, data, profile = config.settings, sample.data, clean.profile
    declared = None if settings.output == "auto" else settings.output
    output = profile.detect_kind(previous.header.output if previous else declared)
    threat = config.create_threat(has_scores=output != "labels")
    parser = (
        OutputParser.from_header(previous.header, config.goal)
        if previous
        else profile.create_parser(output, config.classes, threat.access)
    )
    predictions = profile.parse_predictions("clean", parser)

    predicted = set(predictions.values()) - {ABSTAIN}
    is_partial = isinstance(config.classes, PartialClasses)
    model = ModelClasses(
        None if is_partial else config.classes, profile.count_classes(output), predicted
    )
    class_mapping.check_class_count(config.classes, model.count)
    inferred = class_mapping.infer_class_list(data, model, predictions)
    names = config.classes or inferred
    classes = class_mapping.complete_class_list(names, model.count) if names else None
    # The data may hold only some of the classes of a model that does not tell their number.
    has_unlisted_classes = (is_partial or bool(inferred)) and model.count is None
    if previous and classes != previous.header.classes:
        refuse_resume(previous, "classes")
    if inferred or is_partial:
        # `abstain_labels` may name one of the inferred classes.
        parser = OutputParser(
            output, classes, False, config.goal, threat.access, has_unlisted_classes
        )
        predictions = profile.parse_predictions("clean", parser)
    check_goal(parser, profile, model.names, models.model.is_remote)
    threat = replace(threat, goal=parser.goal)
    target_seed = settings.get_sample_seed() if config.targets == "random" else None
    labels, targets = class_mapping.map_labels_and_targets(
        sample, profile, parser, model, inferred, target_seed
    )
    statuses = _find_clean_statuses(profile, parser, labels, targets)
    warnings = list(_describe_skipped_images(statuses, predictions, labels, parser.goal))
    if data.labels is not None:
        pairs = [
            (labels[i], labels[i] if statuses[i] == "not_attacked" else prediction)
            for i, prediction in predictions.items()
            if prediction != ABSTAIN
        ]
        allow_low_accuracy = settings.allow_low_accuracy or previous is not None
        warnings += filter(None, [check_clean_accuracy(pairs, model.count, allow_low_accuracy)])
    records = {
        index: Record(
            index=index,
            id=data.ids[index],
            digest=sample.digests[index],
            mask_digest=sample.mask_digests.get(index),
            label=labels.get(index),
            prediction=predictions.get(index),
            target=targets.get(index),
            status=statuses.get(index, "error"),
            message=profile.errors.get(("clean", index)),
        )
        for index in sorted(sample.order)
    }

    source = donor_sample or sample
    donor_predictions = profile.parse_predictions("donor", parser)
    donors = DonorPool(
        source.data.load_image,
        donor_predictions if donor_sample else predictions,
        previous.header.donor_indices if previous else source.order * config.targeted,
    )
    donor_source = Source(
        name=source.data.name, fingerprint=source.compute_fingerprint(donors.indices)
    )
    mask = None
    if data.mask_name is not None:
        mask = MaskSummary(name=data.mask_name, coverage=sample.mask_coverage)
    heads = previous.header.surrogate_heads if previous else None
    if models.surrogates and not previous:
        class_count = model.count or len(model.names or ()) or None
        heads = plan_heads(sample, predictions, donor_sample, donor_predictions, class_count)
    surrogates = fit_surrogates(models, heads, sample, donor_sample)
    header = Header(
        fingerprint_version=FINGERPRINT_VERSION,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        versions=_collect_versions(),
        command=config.command,
        model=Source(name=models.model.name, fingerprint=models.model.fingerprint),
        model_options=config.model_options,
        runtime=models.model.runtime,
        output=output,
        two_class_score=profile.is_two_class_score and output != "labels",
        classes=classes,
        has_unlisted_classes=has_unlisted_classes,
        integers_are_names=parser.integers_are_names,
        randomised=clean.is_randomized,
        search_on=config.search_on,
        surrogates=[surrogate.name for surrogate in models.surrogates],
        surrogate_heads=heads,
        companions=models.list_auxiliary_fingerprints(config.search_on),
        data=Source(name=data.name, fingerprint=sample.compute_fingerprint(sample.order)),
        data_size=len(data.ids),
        shape=sample.shape,
        layout=data.layout,
        has_labels=data.labels is not None,
        indices=list(records),
        targets=config.targets,
        donors=donor_source if config.targeted else None,
        donor_indices=donors.indices,
        known_examples=run_data.known_examples.sources,
        threat=threat,
        mask=mask,
        attacks=config.attack_choices,
        budget=settings.budget,
        seed=settings.seed,
        sample_seed=settings.get_sample_seed(),
        queries=QueryCounts(clean=clean.query_count, probes=clean.probe_count),
        notices=[
            *data.notices,
            *([class_mapping.describe_mapping(inferred)] if inferred else []),
            *describe_goal_notices(parser),
            *describe_heads(surrogates),
        ],
        warnings=[*warnings, *clean.warnings],
    )
    known_labels = None
    if output == "labels" and (classes is None or has_unlisted_classes):
        known_labels = frozenset([*labels.values(), *targets.values(), *predicted]) - {ABSTAIN}
    policy = VerificationPolicy(
        parser,
        header.randomised,
        config.search_on is not None,
        known_labels,
    )
    weaker_runs = WeakerRuns(run_data.sweep.weaker_runs if run_data.sweep else (), threat)
    inputs = InputLoader(sample, donors, surrogates, run_data.known_examples, weaker_runs)
    return PreparedRun(header, records, inputs, policy)


def _find_clean_statuses(
    profile: OutputProfile,
    parser: OutputParser,
    labels: Mapping[int, Label],
    targets: Mapping[int, Label],
) -> dict[int, Status]:
    """For the images that have a prediction."""
    statuses: dict[int, Status] = {}
    for index, output in profile.parse_outputs("clean", parser):
        try:
            is_correct = Criterion(labels[index], targets.get(index), parser.goal).is_correct(
                output
            )
        except ModelError as error:
            raise InputError(f"On a clean image, {error}") from error
        statuses[index] = "not_attacked" if is_correct else "wrong_when_clean"
    return statuses


def _describe_skipped_images(
    statuses: Mapping[int, Status],
    predictions: Mapping[int, Label],
    labels: Mapping[int, Label],
    goal: Goal,
) -> Iterator[str]:
    """Warn about images that count as wrong when clean without being misclassified."""
    skipped = [index for index, status in statuses.items() if status == "wrong_when_clean"]
    counts = {
        f"already meet criterion={goal.name!r} when clean": sum(
            predictions[i] == labels[i] != ABSTAIN for i in skipped
        ),
        "have one of abstain_labels as their true label": sum(
            ABSTAIN != labels[i] in goal.abstain_classes for i in skipped
        ),
    }
    for reason, count in counts.items():
        if count:
            yield (
                f"{count:,} of {len(statuses):,} images {reason}, so they are not attacked and "
                "count as wrong when clean."
            )


def _collect_versions() -> dict[str, str]:
    loaded = {n: str(sys.modules[n].__version__) for n in _RECORDED_LIBRARIES if n in sys.modules}
    return {"pinprick": version("pinprick"), "python": platform.python_version(), **loaded}
