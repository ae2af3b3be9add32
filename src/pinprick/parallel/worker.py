"""A worker: the engine's own executor over the images that the coordinator assigns."""

import mmap
import os
import pickle
import sys
import threading
import traceback
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from threadpoolctl import threadpool_limits

from pinprick.attacks import registry
from pinprick.attacks.surrogates import Surrogate
from pinprick.engine.config import RunModels
from pinprick.engine.querying.client import QueryCounter
from pinprick.engine.querying.executor import QueryExecutor
from pinprick.engine.querying.jobs import Job, Steps, create_job
from pinprick.engine.search.donors import LazyImages
from pinprick.engine.search.sequence import AttackSequence, ImageInput
from pinprick.errors import InputError, ModelError, RunStopped
from pinprick.models import Model, open_model
from pinprick.models.surrogate import open_surrogate
from pinprick.models.wrappers import adapt_to_channels
from pinprick.parallel.coordinator_client import CoordinatorClient, SharedMemoryModel
from pinprick.parallel.messages import Encode, Grant, Predict, Ready, SearchConfig, Setup
from pinprick.parallel.resources import WorkerConfig
from pinprick.runs.image_store import EncodedImage, encode_image
from pinprick.runs.store import STORAGE_ERRORS

_EXPECTED_ERRORS = (InputError, ModelError, RunStopped, MemoryError, SystemExit, *STORAGE_ERRORS)


def run_local_worker() -> None:
    """The entry point of a subprocess, whose arguments are two inherited file descriptors."""

    def exit_with_coordinator() -> None:
        os.read(0, 1)  # The coordinator never writes to this pipe, so this waits for its end.
        os._exit(0)

    threading.Thread(target=exit_with_coordinator, daemon=True).start()
    socket_descriptor, memory_descriptor = map(int, sys.argv[1:])
    run_worker(Connection(socket_descriptor), memory_descriptor)


def run_worker(connection: Connection, memory_descriptor: int | None = None) -> None:
    """Answer messages until `connection` closes."""
    worker = _Worker(connection, memory_descriptor)
    with closing(connection), suppress(EOFError, ConnectionError):
        while True:
            message = connection.recv()
            try:
                answer = worker.handle_message(message)
            except BaseException as error:
                answer = _make_picklable(error)
            connection.send(answer)


def _make_picklable(error: BaseException) -> BaseException:
    if isinstance(error, _EXPECTED_ERRORS):
        return error
    # The exception's own text is omitted, since it may quote a credential.
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return RunStopped(f"a worker raised {type(error).__name__} at {frame.filename}:{frame.lineno}")


class _Worker:
    def __init__(self, connection: Connection, memory_descriptor: int | None) -> None:
        self._connection, self._memory_descriptor = connection, memory_descriptor
        self._model: Model | None = None
        self._search_cleanup = ExitStack()

    def handle_message(self, message: object) -> Any:
        match message:
            case Setup():
                return self._load_models(message)
            case Predict(batch):
                assert self._model is not None
                return adapt_to_channels(self._model, batch.shape[1]).predict_batch(batch)
            case Encode():
                return _encode_images(message)
            case Grant():
                if message.config is not None:
                    self._start_search(message.config)
                return self._attack_images(message)
        return RunStopped("the run is stopping")

    def _load_models(self, setup: Setup) -> Ready:
        for name in setup.attack_names:
            registry.get_attack(name)
        try:
            config: WorkerConfig = replace(pickle.loads(setup.config), **setup.overrides)
            if config.model is not None:
                self._model = open_model(
                    config.model, config.options, config.endpoint, config.tag_names
                )
            self._surrogates = [open_surrogate(spec, config.options) for spec in config.surrogates]
        except Exception as error:
            raise _create_load_error("model", error) from None
        # An object is a copy of the coordinator's, though its source may be unavailable here.
        is_spec = isinstance(config.model, str | os.PathLike)
        if is_spec and self._model and self._model.fingerprint != setup.model_fingerprint:
            raise InputError(
                f"On a worker, {self._model.name} is not the model that it is here. Give every "
                "machine the same files and versions, and seed any random weights."
            )
        self._config = config
        return Ready(self._model.runtime if self._model else None)

    def _start_search(self, config: SearchConfig) -> None:
        self._search_cleanup.close()
        try:
            self._sequence: AttackSequence = pickle.loads(config.sequence)
        except Exception as error:
            raise _create_load_error("attack", error) from None
        self._search = config
        self._load_image = config.image_loader and pickle.loads(config.image_loader)
        self._client = client = CoordinatorClient(self._connection, config)
        self._search_cleanup.callback(client.close)
        self._search_cleanup.enter_context(threadpool_limits(1, "blas"))
        self._executor = QueryExecutor(
            self._create_models(config),
            config.settings,
            config.shape,
            client if self._model else QueryCounter(),
            client.append_journal if config.settings.out else None,
            client.report_if_due,
        )

    def _create_models(self, config: SearchConfig) -> RunModels:
        copy: Model | None = None
        if self._model is None:
            assert self._memory_descriptor is not None
            memory = mmap.mmap(self._memory_descriptor, 0)
            if self._sequence.policy.uses_search_copy:
                copy = SharedMemoryModel(self._client, memory, is_search=True)
            return RunModels(SharedMemoryModel(self._client, memory), self._surrogates, copy)
        model = adapt_to_channels(self._model, config.shape[0])
        self._client.leases_blocks = not (model.is_remote or config.settings.rate)
        if config.calibration_images is not None:
            # Imported here, so that other runs need not load ONNX Runtime.
            from pinprick.models.search_copy import open_search_copy

            spec, options = self._config.search_on, self._config.options
            copy = open_search_copy(spec, model, options, config.calibration_images)
            self._search_cleanup.callback(copy.close)
        return RunModels(model, self._surrogates, copy)

    def _attack_images(self, grant: Grant) -> Any:
        client, initial_seconds, failure = self._client, self._measure_seconds(), None
        client.assignments += grant.assignments
        try:
            with client.open_journal():
                while client.assignments:
                    self._executor.run_jobs(_JobIterator(self))
        except BaseException as error:
            failure = _make_picklable(error)
        seconds = [a - b for a, b in zip(self._measure_seconds(), initial_seconds, strict=True)]
        return client.create_report(seconds=seconds, error=failure)

    def _measure_seconds(self) -> Sequence[float]:
        return [self._executor.model_seconds, *(s.seconds for s in self._surrogates)]

    def create_next_job(self) -> Job | None:
        if (assignment := self._client.take_assignment()) is None:
            return None
        image, saved_replies, donor_count = assignment
        index = image.record.index
        image = image._replace(
            pixels=self._load_image(index) if self._load_image else image.pixels,
            donors=LazyImages(partial(self._client.load_donor, index), range(donor_count)),
            surrogates=list(map(Surrogate, self._surrogates, self._search.surrogate_heads)),
        )
        return create_job((self._search.purpose, index), self._attack_image(image), saved_replies)

    def _attack_image(self, image: ImageInput) -> Steps[None]:
        record, example = yield from self._sequence.attack_image(image)
        is_file, as_jpeg = self._search.settings.out is not None, self._sequence.threat.jpeg
        self._client.add_outcome(
            record,
            encode_image(example, as_jpeg) if example is not None and is_file else example,
            keeps_replies=self._search.purpose != "attack" or not self._sequence.is_final(record),
        )


class _JobIterator:
    """Unlike a generator, it may yield again after it has stopped: new images arrive later."""

    def __init__(self, worker: _Worker) -> None:
        self._worker = worker

    def __iter__(self) -> "_JobIterator":
        return self

    def __next__(self) -> Job:
        if (job := self._worker.create_next_job()) is None:
            raise StopIteration
        return job


def _encode_images(message: Encode) -> list[EncodedImage]:
    if message.image_loader is None:
        return list(map(encode_image, message.images))  # type: ignore[arg-type]
    return list(map(encode_image, map(pickle.loads(message.image_loader), message.images)))


def _create_load_error(subject: str, error: Exception) -> InputError:
    return InputError(
        f"A worker could not load the {subject}, whose files and packages it needs too: "
        + str(error).partition("\n")[0]
    )
