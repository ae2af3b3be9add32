"""From the user's arguments to finished runs: validate, open the model and data once, then run."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import partial
from os import PathLike
from typing import Any

from pinprick.attacks import registry
from pinprick.attacks.options import ConfiguredAttack, configure_attacks
from pinprick.command import build_command
from pinprick.data import DataOptions, open_data
from pinprick.data.class_lists import read_classes
from pinprick.engine.config import RunConfig, RunData, RunModels
from pinprick.engine.pipeline import run_evaluation
from pinprick.engine.progress import Progress
from pinprick.engine.search.jpeg_candidates import check_jpeg_support
from pinprick.engine.search.known_examples import KnownExamples
from pinprick.engine.setup.attack_fingerprint import describe_attack
from pinprick.engine.setup.class_mapping import check_targets
from pinprick.engine.setup.sampling import Sample
from pinprick.errors import InputError
from pinprick.models import Model, ModelOptions, open_model
from pinprick.models.differentiable import check_gradient_support, open_gradient_model
from pinprick.models.remote import EndpointOptions, redact_url
from pinprick.models.surrogate import expand_surrogates, open_surrogate
from pinprick.models.wrappers import TagSelector, adapt_to_channels
from pinprick.parallel.dispatcher import open_dispatcher
from pinprick.parallel.resources import WorkerConfig
from pinprick.result import Result
from pinprick.runs.directory import REPORT_FILE, read_run
from pinprick.settings import RUNTIME_OPTIONS, Settings, parse_options

OPTION_GROUPS = (Settings, DataOptions, ModelOptions, EndpointOptions)

_INPUT_NAMES = (
    *("labels", "targets", "attack", "options", "classes", "donors"),
    *("surrogates", "search_on", "known_examples", "mask"),
)
"""The keywords that are in no option group."""
_GRADIENT_CHECK_IMAGE_COUNT = 4


@dataclass(frozen=True)
class RunRequest:
    """One run's validated keywords. Creating it opens neither the model nor the data."""

    keywords: Mapping[str, Any]
    settings: Settings
    attacks: Sequence[ConfiguredAttack]


def parse_request(keywords: Mapping[str, Any]) -> RunRequest:
    known = [*_INPUT_NAMES, *(name for group in OPTION_GROUPS for name in group.model_fields)]
    for name in keywords.keys() - known:
        matches = get_close_matches(name, known, n=1)
        hint = f"Did you mean {matches[0]}?" if matches else "An attack's own go in options={}."
        raise InputError(f"Unknown option {name!r}. {hint}")
    settings = parse_options(Settings, keywords)
    specs = split_values(keywords.get("attack", "auto"))
    attacks = [registry.get_attack(spec, settings.access, settings.norm) for spec in specs]
    names = [attack.name for attack in attacks]
    if not names or len(set(names)) < len(names):
        raise InputError(f"attack={names}: name at least one attack, and each only once.")
    if settings.access == "gradients" and not any(attack.needs_gradients for attack in attacks):
        raise InputError(
            f"access='gradients' has no effect on attack={','.join(names)!r}. Leave out attack, "
            "or use access='scores'."
        )
    if keywords.get("search_on") is not None:
        if settings.minimize:
            raise InputError(
                "search_on cannot minimise: the copy's decision boundary is not the model's. "
                "Leave out search_on or minimize."
            )
        if _to_list(keywords.get("known_examples")):
            raise InputError(
                "search_on would try known_examples on the copy, which may resist those that fool "
                "the model. Leave out search_on."
            )
        if settings.access == "gradients":
            raise InputError("search_on has no effect with access='gradients'. Leave it out.")
    if keywords.get("donors") is not None and keywords.get("targets") is None:
        raise InputError("donors serve targeted runs only. Give targets too, or leave donors out.")
    return RunRequest(keywords, settings, configure_attacks(attacks, keywords.get("options") or {}))


class Session:
    """An open model and data set, for runs that differ only in eps, access, attack and out."""

    def __init__(
        self, stack: ExitStack, model: Any, images: Any, requests: Sequence[RunRequest]
    ) -> None:
        """Checks every request before any query. `stack` closes what is opened here."""
        self._model_spec, self._images = model, images
        keywords, settings = requests[0].keywords, requests[0].settings
        data_options = parse_options(DataOptions, keywords)
        self._endpoint = parse_options(EndpointOptions, keywords)
        known_runs = [
            run.run if isinstance(run, Result) else read_run(run)
            for run in _to_list(keywords.get("known_examples"))
        ]
        opened = stack.enter_context(closing(self._open_model(keywords)))
        if settings.pixels == "float" and opened.requires_uint8:
            raise InputError(
                f"pixels='float': {opened.name} takes 8-bit images, so they would be rounded on "
                "input. Leave pixels at uint8."
            )
        has_local_work = settings.workers or settings.ray or _to_list(keywords.get("surrogates"))
        if opened.is_remote and not has_local_work and keywords.get("search_on") is None:
            self._model_options.reject_options("threads", reason="the server runs the model")
        if any(request.settings.access == "gradients" for request in requests):
            check_gradient_support(opened, self._model_options)
        sample, donors = self._open_data(opened, keywords, settings, data_options)
        self.data = RunData(sample, donors, KnownExamples(known_runs))
        for request in requests:
            self._create_config(request).create_threat()
            request.settings.check_image_size(*sample.shape[1:])

        for request in requests if self._endpoint.image_format == "jpeg" else ():
            threat = self._create_config(request).create_threat()
            image = sample.data.load_image(sample.order[0])
            check_jpeg_support(threat, image, keywords.get("mask") is not None)

        opened = adapt_to_channels(opened, sample.shape[0])
        surrogates = expand_surrogates(_to_list(keywords.get("surrogates")))
        local_options = _get_local_options(self._model_options, keywords)
        self._models = RunModels(opened, [open_surrogate(s, local_options) for s in surrogates])
        if (search_on := keywords.get("search_on")) is not None:
            # Imported here, so that other runs need not load ONNX Runtime.
            from pinprick.models.search_copy import open_search_copy

            images = sample.load_calibration_images()
            copy = open_search_copy(search_on, opened, local_options, images)
            self._models = replace(self._models, search_copy=stack.enter_context(closing(copy)))

    def run_request(
        self, request: RunRequest, data: RunData, progress: Callable[[Progress], None] | None
    ) -> Result:
        settings, models, options = request.settings, self._models, self._model_options
        if settings.access == "gradients":
            images = data.sample.load_calibration_images()[:_GRADIENT_CHECK_IMAGE_COUNT]
            opener = partial(open_gradient_model, self._model_spec, models.model, options, images)
            models = replace(models, open_gradient_model=opener)
        worker = WorkerConfig(
            self._model_spec,
            options,
            self._endpoint,
            expand_surrogates(_to_list(request.keywords.get("surrogates"))),
            request.keywords.get("search_on"),
            self._tag_names,
        )
        config, has_files = self._create_config(request), isinstance(self._images, str | PathLike)
        with open_dispatcher(config, models, worker, has_files) as (dispatcher, models):
            run = run_evaluation(config, models, data, dispatcher, progress)
        result = Result(run, settings.fail_under)
        if run.directory is not None:
            try:
                result.report(run.directory / REPORT_FILE)
            except InputError as error:
                # The queries are already spent, so the result is still returned.
                result.run = run.with_write_failure(
                    f"The report could not be written: {error.__cause__}."
                )
        return result

    def _open_model(self, keywords: Mapping[str, Any]) -> Model:
        options, classes = parse_options(ModelOptions, keywords), keywords.get("classes")
        names = None if classes is None else read_classes(classes)
        self._endpoint = self._endpoint.bind_class_names(names)
        local_options = _get_local_options(options, keywords)
        model = open_model(self._model_spec, local_options, self._endpoint, names)
        self._tag_names = names if isinstance(model, TagSelector) else None
        if isinstance(model, TagSelector):
            # `classes` named the tags. Surrogates and `verify` lack that list, and get the index.
            names, tag = None, options.tag if model.tag_index is None else model.tag_index
            options = options.model_copy(update={"tag": tag})
        self._model_options, self._classes = options, names or model.classes
        return model

    def _open_data(
        self, model: Model, keywords: Mapping[str, Any], settings: Settings, options: DataOptions
    ) -> tuple[Sample, Sample | None]:
        """The images under test, and the donors if they were given."""
        read_data = partial(
            open_data,
            classes=self._classes,
            options=options,
            size=model.input_size,
            normalization=self._model_options.normalization,
        )
        targets = None if _is_random(keywords.get("targets")) else keywords.get("targets")
        pixels, self._bit_depth = settings.pixels, None
        # Rounding to 8 bits would change what the model sees, so queries keep the data's depth.
        keep_bit_depth = pixels == "uint8" and not model.requires_uint8
        data = read_data(
            self._images,
            keywords.get("labels"),
            targets,
            pixels=pixels,
            keep_bit_depth=keep_bit_depth,
            mask=keywords.get("mask"),
        )
        if data.bit_depth > 8 and keep_bit_depth:
            pixels, self._bit_depth = "float", data.bit_depth
        sample = Sample(data, settings.limit, settings.get_sample_seed())
        if data.labels is not None and data.targets is not None:
            sampled_targets = {index: data.targets[index] for index in sample.order}
            check_targets(data.ids, dict(enumerate(data.labels)), sampled_targets)
        if keywords.get("donors") is None:
            return sample, None
        channels, height, width = sample.shape
        donors = read_data(
            keywords["donors"],
            None,
            None,
            size=replace(model.input_size, channels=channels, height=height, width=width),
            pixels=pixels,
            options=options.model_copy(update={"channels": channels}),
        )
        return sample, Sample(donors, None, settings.get_sample_seed())

    def _create_config(self, request: RunRequest) -> RunConfig:
        keywords = request.keywords
        targets, search_on = keywords.get("targets"), keywords.get("search_on")
        lists = {name: _to_list(keywords.get(name)) for name in ("surrogates", "known_examples")}
        return RunConfig(
            settings=request.settings,
            attacks=request.attacks,
            attack_choices=[describe_attack(a, request.settings.norm) for a in request.attacks],
            classes=self._classes,
            targets=None if targets is None else "random" if _is_random(targets) else "given",
            has_surrogates=bool(lists["surrogates"]),
            search_on=None if search_on is None else get_model_name(search_on),
            command=build_command(self._model_spec, self._images, {**keywords, **lists}),
            bit_depth=self._bit_depth,
            sends_jpeg=self._endpoint.image_format == "jpeg",
            model_options=self._model_options.model_dump(
                mode="json", exclude_unset=True, exclude=RUNTIME_OPTIONS
            ),
        )


def split_values(values: Any) -> list[Any]:
    """A list from a comma-separated string, a sequence or one value."""
    return [v.strip() for v in values.split(",")] if isinstance(values, str) else _to_list(values)


def get_model_name(model: Any) -> str:
    if isinstance(model, str | PathLike):
        return redact_url(str(model)) if "://" in str(model) else str(model)
    return getattr(model, "__name__", type(model).__name__)


def _get_local_options(options: ModelOptions, keywords: Mapping[str, Any]) -> ModelOptions:
    """On a cluster only the workers use `device`, since this machine may have no GPU."""
    is_remote_gpu = keywords.get("ray") is not None and options.on_gpu
    return options.model_copy(update={"device": "cpu"}) if is_remote_gpu else options


def _to_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _is_random(targets: Any) -> bool:
    return isinstance(targets, str) and targets == "random"
