"""Verifying a saved run from its files alone."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from os import PathLike
from typing import Any

import numpy as np

from pinprick.data.class_lists import ClassList
from pinprick.engine.config import RunModels
from pinprick.engine.querying.client import QueryCounter
from pinprick.engine.querying.executor import QueryExecutor
from pinprick.engine.querying.output_parser import OutputParser
from pinprick.engine.search.verification import REPEAT_COUNT
from pinprick.engine.setup.attack_fingerprint import fingerprint_user_code
from pinprick.engine.setup.output_profile import OutputProfile
from pinprick.errors import InputError, ModelError
from pinprick.labels import ABSTAIN, Label, ModelOutput, PartialClasses
from pinprick.models import Model, ModelOptions, open_model
from pinprick.models.remote import EndpointOptions
from pinprick.models.wrappers import adapt_to_channels
from pinprick.pixels import Pixels, compute_digest, to_float
from pinprick.report import formatting
from pinprick.report.verification import Failure, Verification
from pinprick.runs.directory import read_run
from pinprick.runs.image_store import DirectoryImageStore
from pinprick.runs.run import Run
from pinprick.runs.schema import FINGERPRINT_VERSION, Header, Record
from pinprick.session import get_model_name
from pinprick.settings import RUNTIME_OPTIONS, Settings, parse_options
from pinprick.stats.intervals import Rate
from pinprick.threat import Goal

SETTINGS = ("batch_size", "max_queries", "rate", "retries", "output", "randomised", "criterion")
"""The run settings that `verify` takes, in addition to the model's and the endpoint's options."""

_DISTANCE_TOLERANCE = 1e-6


def verify(
    run_directory: str | PathLike[str], model: Any, *, transfer: bool = False, **options: Any
) -> Verification:
    """Reload a run's files and check each distance and label again.

    Args:
        run_directory: The `out` of a run.
        model: Anything that `evaluate` takes.
        transfer: True counts how many examples also fool this model; False requires that all do.
        **options: The model's and the endpoint's options, and those in `SETTINGS`. A run whose
            `criterion` was a function needs that function again.

    Raises:
        InputError: The directory holds no run, or the model cannot take its images.
        RunStopped: The model stopped answering.
    """
    known = {*SETTINGS, *ModelOptions.model_fields, *EndpointOptions.model_fields}
    if unknown := sorted(options.keys() - known):
        raise InputError(f"verify has no option {unknown[0]!r}. Give it the model's options only.")
    settings = parse_options(Settings, options)
    run = read_run(run_directory)
    goal = _restore_goal(run.header.threat.goal, settings)
    is_jpeg_endpoint = run.header.threat.jpeg and get_model_name(model) == run.header.model.name
    saved_format = {"image_format": "jpeg"} if is_jpeg_endpoint else {}
    endpoint = parse_options(EndpointOptions, saved_format | options)
    endpoint = endpoint.bind_class_names(run.header.classes)
    overrides = options.keys() & ModelOptions.model_fields.keys() - RUNTIME_OPTIONS
    # Another model may need other preprocessing, so only the attacked one gets the saved options.
    inherits_options = get_model_name(model) == run.header.model.name and not (
        overrides or transfer
    )
    saved_options = run.header.model_options if inherits_options else {}
    model_options = parse_options(ModelOptions, saved_options | options)
    tag_names = None if transfer else _restore_tag_names(run.header, model_options.tag)
    with closing(open_model(model, model_options, endpoint, tag_names)) as adapter:
        opened = adapt_to_channels(adapter, run.header.shape[0])
        _check_input_size(run.header, opened)
        errors = {record.index: _find_file_error(run, record) for record in run.records}
        intact = [r for r in run.records if r.status == "fooled" and not errors[r.index]]
        is_other_model = _is_other_model(run.header, opened)
        votes, query_count = _query_examples(run, intact, opened, settings, goal, transfer)

    correct_count = transferred_count = 0
    for record, (clean, perturbed) in zip(intact, votes, strict=True):
        criterion = record.create_criterion(goal)
        try:
            if clean.error or perturbed.error:
                errors[record.index] = f"The model gave no answer: {clean.error or perturbed.error}"
            elif not transfer:
                is_adversarial = perturbed.has_majority(criterion.is_adversarial)
                errors[record.index] = _find_label_error(
                    run, record, clean, perturbed, is_adversarial
                )
            elif clean.has_majority(criterion.is_correct):
                correct_count += 1
                transferred_count += perturbed.has_majority(criterion.is_adversarial)
        except ModelError as failure:
            errors[record.index] = str(failure)
    return Verification(
        run,
        opened.name,
        [Failure(r.index, r.id, error) for r in run.records if (error := errors[r.index])],
        Rate(transferred_count, correct_count) if transfer else None,
        query_count,
        any(errors[record.index] for record in intact),
        is_other_model and not transfer,
    )


@dataclass
class _Votes:
    """The outputs for one image: one, or many from a randomised model."""

    outputs: list[ModelOutput] = field(default_factory=list)
    error: str | None = None

    @property
    def label(self) -> Label:
        return Counter(output.label for output in self.outputs).most_common(1)[0][0]

    def has_majority(self, predicate: Callable[[ModelOutput], bool]) -> bool:
        return 2 * sum(map(predicate, self.outputs)) > len(self.outputs)


def _restore_goal(saved: Goal, settings: Settings) -> Goal:
    """A saved run may come from anyone, so only the caller can name a function to execute."""
    is_given = "criterion" in settings.model_fields_set and settings.criterion is not None
    if not is_given and saved.function_name is None:
        return saved
    if not is_given:
        raise InputError(
            f"The run's criterion is the function {saved.name!r}, which is not saved with it. Pass "
            f"it as criterion, or as --criterion file.py:{saved.name}."
        )
    given = settings.create_goal(fingerprint_user_code)
    if (given.name, given.function_fingerprint) != (saved.name, saved.function_fingerprint):
        difference = "has other code than" if given.name == saved.name else "is not"
        raise InputError(
            f"criterion={given.name!r} {difference} the run's criterion, {saved.name!r}. Pass the "
            "one that the run used."
        )
    return replace(saved, function=given.function)


def _restore_tag_names(header: Header, tag: int | str | None) -> PartialClasses | None:
    """A run saves the tag's index and name, but not the class list that resolved them."""
    index = header.model_options.get("tag")
    if not isinstance(index, int) or not header.classes:
        return None
    names = PartialClasses([*map(str, range(index)), header.classes[1]])
    return names if str(tag).casefold() in (str(index), names[index].casefold()) else None


def _is_other_model(header: Header, model: Model) -> bool:
    if model.is_python_code and header.fingerprint_version < FINGERPRINT_VERSION:
        # The saved hash is of another Python's bytecode, so only the name can be compared.
        return model.name.rpartition(":")[2] != header.model.name.rpartition(":")[2]
    return model.fingerprint != header.model.fingerprint


def _check_input_size(header: Header, model: Model) -> None:
    size = model.input_size
    expected = (size.channels, size.height, size.width)
    if any(side not in (None, given) for side, given in zip(expected, header.shape, strict=True)):
        raise InputError(
            f"{model.name} takes images of (channels, height, width) {expected}, but the run's are "
            f"{header.shape}. To resize them on input, wrap the model in a function."
        )
    if header.threat.pixels == "float" and model.requires_uint8:
        raise InputError(
            f"{model.name} takes 8-bit images, and this run's examples are floats. "
            "Repeat the run with 8-bit pixels."
        )


def _find_file_error(run: Run, record: Record) -> str | None:
    threat = run.header.threat
    try:
        original = run.images.load_original(record.index)
        if compute_digest(original).hex() != record.digest:
            return "The saved original is not the image that was attacked."
        if record.status != "fooled":
            return None
        example = run.images.load_example(record.index)
    except InputError as error:
        return str(error)
    if not np.array_equal(to_float(example), to_float(threat.as_sent(example))):
        return "The example has pixel values that this run's queries could not have."
    if record.mask_digest and (mask_error := _find_mask_error(run, record, original, example)):
        return mask_error
    distance = threat.distance(threat.as_sent(example), threat.as_sent(original))
    text = formatting.format_distance(distance, threat)
    if distance == 0:
        return "The example is the clean image."
    if not threat.is_within_limit(distance):
        return f"The example is {text} from its original, outside {formatting.format_ball(threat)}."
    recorded = record.closest.distance if record.closest else None
    if recorded is None or not math.isclose(distance, recorded, rel_tol=_DISTANCE_TOLERANCE):
        return f"The example is not the one recorded: its distance is now {text}."
    if record.closest and compute_digest(example).hex() != record.closest.digest:
        return "The example is not the one recorded: its pixels have changed."
    return None


def _find_mask_error(run: Run, record: Record, original: Pixels, example: Pixels) -> str | None:
    assert isinstance(run.images, DirectoryImageStore)
    try:
        mask = run.images.load_mask(record.index)
    except InputError as error:
        return str(error)
    if compute_digest(mask).hex() != record.mask_digest:
        return "The saved mask is not the one that the attack had."
    as_sent = run.header.threat.as_sent
    if count := np.count_nonzero((as_sent(example) != as_sent(original)).any(0) & ~mask):
        return (
            f"The example changes {formatting.format_count(int(count), 'pixel')} outside the mask."
        )
    return None


def _find_label_error(
    run: Run, record: Record, clean: _Votes, perturbed: _Votes, is_adversarial: bool
) -> str | None:
    def quote_class(label: Label | None) -> str:
        return repr(None if label is None else run.get_class_name(label))

    if not is_adversarial:
        return f"The example no longer fools the model, which says {quote_class(perturbed.label)}."
    # For a randomised model, only the majority is guaranteed.
    if len(perturbed.outputs) > 1:
        return None
    for kind, actual, expected in (
        ("example", perturbed.label, record.closest.label if record.closest else None),
        ("original", clean.label, record.prediction),
    ):
        if actual != expected:
            return f"The {kind} is now labelled {quote_class(actual)}, not {quote_class(expected)}."
    return None


def _query_examples(
    run: Run, records: list[Record], model: Model, settings: Settings, goal: Goal, transfer: bool
) -> tuple[list[tuple[_Votes, _Votes]], int]:
    """The votes on each record's original and example, and the number of queries sent."""
    header = run.header
    is_randomized = settings.randomised or (header.randomised and not transfer)
    repeat_count = REPEAT_COUNT if is_randomized else 1
    if (query_count := 2 * repeat_count * len(records)) > (settings.max_queries or math.inf):
        raise InputError(
            f"Verifying this run takes {query_count:,} queries, more than "
            f"max_queries={settings.max_queries:,}. Nothing was sent."
        )

    def load_images() -> Iterator[Pixels]:
        for record in records:
            for load_image in (run.images.load_original, run.images.load_example):
                yield from [header.threat.as_sent(load_image(record.index))] * repeat_count

    profile, counter = (
        OutputProfile(goal),
        QueryCounter(cap=settings.max_queries, rate=settings.rate),
    )
    QueryExecutor(RunModels(model), settings, header.shape, counter).query_images(
        load_images(), lambda index, reply: profile.add_reply(("verify", index), reply)
    )
    saved_kind = None if transfer else header.output
    kind = profile.detect_kind(saved_kind if settings.output == "auto" else settings.output)
    mapping = _map_model_classes(run, model) if transfer else {}
    votes = [_Votes() for _ in range(2 * len(records))]
    access = header.threat.access
    if transfer:
        # Rows of scores are in the other model's order, in which `abstain_labels` must be found.
        classes = model.classes if mapping and profile.score_counts else header.classes
        classes = PartialClasses(classes or ()) if header.has_unlisted_classes else classes
        parser = profile.create_parser(kind, classes, access)
    else:
        parser = OutputParser.from_header(header.model_copy(update={"output": kind}), goal)
    if profile.reply_count > profile.empty_count:
        goal.check_compatibility(header.threat.targeted, access, kind != "labels")
    for index, output in profile.parse_outputs("verify", parser):
        votes[index // repeat_count].outputs.append(_map_output(output, mapping))
    for (_, index), error in profile.errors.items():
        votes[index // repeat_count].error = error
    _check_label_types(records, votes, model)
    return list(zip(votes[::2], votes[1::2], strict=True)), counter.sent


def _map_model_classes(run: Run, model: Model) -> dict[Label, Label]:
    """Another model may number the same classes differently."""
    names = dict(enumerate(model.classes or ()))
    if run.header.classes is None:
        has_names = any(isinstance(record.prediction, str) for record in run.records)
        return dict(names.items()) if has_names else {}
    classes = ClassList(run.header.classes)
    matches = {index: classes.find_indices(name) for index, name in names.items()}
    return {index: indices[0] for index, indices in matches.items() if len(indices) == 1}


def _map_output(output: ModelOutput, mapping: dict[Label, Label]) -> ModelOutput:
    scores = output.scores
    if isinstance(scores, np.ndarray) and any(key != value for key, value in mapping.items()):
        scores = {mapping.get(index, index): score for index, score in enumerate(scores.tolist())}
    return ModelOutput(mapping.get(output.label, output.label), scores)


def _check_label_types(records: list[Record], votes: list[_Votes], model: Model) -> None:
    """An index never equals a name, which would look like a model that misclassifies everything."""
    types = {type(o.label) for vote in votes for o in vote.outputs if o.label != ABSTAIN}
    if types and not types & {type(record.label) for record in records}:
        raise InputError(
            f"{model.name} and the run do not name classes in the same way: one has numbers and "
            "the other names. Repeat the run with --classes, listing the names in order."
        )
