"""Where a run's images are attacked: in this process, in subprocesses, or on a Ray cluster."""

import math
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from itertools import batched
from typing import Any

from pinprick.engine.config import RunConfig, RunModels
from pinprick.engine.search.stage import AttackStage, Dispatcher, SearchPass
from pinprick.engine.setup.sampling import Sample
from pinprick.errors import InputError, RunStopped
from pinprick.parallel.cluster_model import ClusterModel
from pinprick.parallel.coordinator import Coordinator
from pinprick.parallel.messages import Encode, SearchConfig, Setup
from pinprick.parallel.pool import WorkerPool
from pinprick.parallel.process_pool import ProcessPool
from pinprick.parallel.resources import (
    WorkerConfig,
    allocate_cluster_resources,
    allocate_local_resources,
)
from pinprick.parallel.serialization import is_built_in, pickle_own_code, pickle_value
from pinprick.parallel.worker_count import (
    MAX_MEASURED_SECONDS,
    Timings,
    choose_worker_count,
    estimate_gpu_worker_count,
)
from pinprick.runs.schema import Record
from pinprick.runs.store import Store

_ENCODE_CHUNK_SIZE = 32


@contextmanager
def open_dispatcher(
    run: RunConfig, models: RunModels, config: WorkerConfig, has_image_files: bool
) -> Iterator[tuple[Dispatcher, RunModels]]:
    """Yields the dispatcher, and the models that this process must query."""
    settings = run.settings
    with ExitStack() as cleanup:
        dispatcher = _WorkerDispatcher(run, models, config, has_image_files, cleanup)
        if settings.ray is not None:
            pool = dispatcher.join_cluster(settings.ray)
            if not models.model.is_remote:
                models = replace(models, model=ClusterModel(models.model, pool))
        elif settings.workers is not None and settings.workers > 1:
            dispatcher.start_requested_workers(settings.workers)
        yield dispatcher, models


class _WorkersReady(BaseException):
    """Interrupts the search in this process, so that the workers take it over."""


class _WorkerDispatcher(Dispatcher):
    def __init__(
        self,
        run: RunConfig,
        models: RunModels,
        config: WorkerConfig,
        has_image_files: bool,
        cleanup: ExitStack,
    ) -> None:
        self._run, self._models, self._config, self._cleanup = run, models, config, cleanup
        self._has_image_files = has_image_files
        self._pool: WorkerPool | None = None
        self._serves_model = False
        self._has_workers = False
        """Whether the pool does the searches. Until then, it may only be starting."""

    def prepare_workers(self, sample: Sample, store: Store) -> None:
        settings, image_count = self._run.settings, len(sample.order)
        if self._pool is not None:
            self._has_workers, store.deferred_originals = True, []
        elif self._models.model.is_accelerated and self._may_choose_workers():
            # The cores are idle beside a GPU, so workers start before timings show their need.
            value_count = image_count * settings.budget * math.prod(sample.shape)
            count = estimate_gpu_worker_count(value_count, self._config.options.core_count)
            self._start_chosen_workers(min(count, image_count))

    def join_cluster(self, address: str) -> WorkerPool:
        from pinprick.parallel import ray_cluster

        self._check_user_code()
        setup = self._create_setup(_pickle_or_refuse(self._config, "model"))
        self._cleanup.enter_context(ray_cluster.connect_to_cluster(address))
        allocations = allocate_cluster_resources(
            self._config,
            self._run.settings.workers,
            ray_cluster.ray.cluster_resources(),
            self._models.model.is_remote,
        )
        pool = self._cleanup.enter_context(closing(ray_cluster.RayPool(setup, allocations)))
        pool.wait_until_ready()
        self._pool, self._has_image_files = pool, False
        return pool

    def start_requested_workers(self, worker_count: int) -> None:
        """They load during the clean pass."""
        if os.name != "posix":
            raise InputError(f"workers={worker_count} needs Linux or macOS. Leave it out.")
        self._check_user_code()
        gpu_count = _count_gpus(self._config)
        is_single_gpu = self._models.model.is_accelerated and not gpu_count
        pickled = None
        if not is_single_gpu:
            with suppress(Exception):  # The model stays in this process.
                pickled = pickle_value(self._config)
        self._start_processes(worker_count, pickled, gpu_count if pickled else 0)

    def save_originals(self, sample: Sample, store: Store, indices: Sequence[int]) -> None:
        if not indices:
            return
        pool, loader = self._wait_for_pool(), self._pickle_image_loader(sample)
        chunks = list(batched(indices, _ENCODE_CHUNK_SIZE))
        messages = (
            Encode(chunk if loader else list(map(sample.data.load_image, chunk)), loader)
            for chunk in chunks
        )
        for chunk_index, answer in pool.map_messages(messages, retry=True):
            if isinstance(answer, BaseException):
                raise answer
            for index, image in zip(chunks[chunk_index], answer, strict=True):
                store.save_original(index, image)

    def attack_records(self, stage: AttackStage, search: SearchPass) -> None:
        if not self._has_workers:
            if len(search.records) == 1 or not self._may_choose_workers():
                super().attack_records(stage, search)
                return
            search = search._replace(records=self._attack_until_workers_are_ready(stage, search))
            if not search.records:
                return
        pool, sample = self._wait_for_pool(), stage.inputs.sample
        opens_copy = search.sequence.policy.uses_search_copy and not self._serves_model
        config = SearchConfig(
            _pickle_or_refuse(search.sequence, "attack or criterion"),
            search.purpose,
            self._run.settings.model_copy(update={"criterion": None}),  # The sequence has it.
            sample.shape,
            self._pickle_image_loader(sample),
            sample.load_calibration_images() if opens_copy else None,
            [surrogate.head for surrogate in stage.inputs.surrogates],
        )
        Coordinator(pool, stage, search, config, self._serves_model).run_search()

    def _check_user_code(self) -> None:
        """Refuses before any query is sent."""
        _pickle_or_refuse(self._run.attacks, "attack")
        _pickle_or_refuse(self._run.settings, "criterion")

    def _may_choose_workers(self) -> bool:
        """A user's code may keep state, so by default it never runs in another process."""
        settings = self._run.settings
        return (
            settings.workers is None
            and settings.rate is None
            and os.name == "posix"
            and self._config.options.core_count > 1
            and settings.access != "gradients"
            and not (self._models.model.is_remote or self._config.surrogates)
            and self._run.create_threat().goal.function_name is None
            and pickle_own_code(self._run.attacks) is not None
        )

    def _attack_until_workers_are_ready(
        self, stage: AttackStage, search: SearchPass
    ) -> list[Record]:
        """Returns the unfinished records. Their replies are journaled, so no query is repeated."""
        unfinished = {record.index: record for record in search.records}
        executor, is_needed = stage.executor, False

        def save_outcome(record: Record, example: Any) -> None:
            search.on_outcome(record, example)
            del unfinished[record.index]

        def stop_measuring() -> None:
            stage.progress.on_tick = None
            stage.store.stop_buffering(keep_replies=False)

        def measure_timings() -> Timings:
            return Timings.measure_now(
                executor.client.measure_busy_seconds(), executor.counter.sent
            )

        def check_workers() -> None:
            nonlocal is_needed
            elapsed = measure_timings().subtract(start)
            if not is_needed:
                count = self._choose_worker_count(elapsed, search, len(unfinished))
                if (is_needed := count > 1) and self._pool is None:
                    self._start_chosen_workers(count)
            if is_needed and self._poll_workers():
                raise _WorkersReady
            if self._pool is None if is_needed else elapsed.wall_seconds > MAX_MEASURED_SECONDS:
                self._close_pool()
                stop_measuring()

        start = measure_timings()
        stage.progress.on_tick = check_workers
        stage.store.start_buffering()
        try:
            super().attack_records(stage, search._replace(on_outcome=save_outcome))
        except _WorkersReady:
            self._has_workers = True
            stage.store.stop_buffering(keep_replies=True)
        finally:
            stop_measuring()
        return list(unfinished.values())

    @property
    def _serves_model_by_default(self) -> bool:
        """Only an ONNX file is certain to load quickly, and to hold no state of the user's."""
        config = self._config
        is_file = isinstance(config.model, str | os.PathLike)
        is_onnx = is_file and os.fspath(config.model).lower().endswith(".onnx")
        return self._models.model.is_accelerated or not is_onnx or config.search_on is not None

    def _choose_worker_count(self, elapsed: Timings, search: SearchPass, image_count: int) -> int:
        finished_count = len(search.records) - image_count
        mean_queries = min(search.sequence.worst_case, elapsed.query_count / (finished_count or 1))
        count = choose_worker_count(
            elapsed,
            mean_queries * image_count,
            self._config.options.core_count,
            self._serves_model_by_default,
            self._models.model.is_accelerated,
        )
        return min(count, image_count)

    def _start_chosen_workers(self, count: int) -> None:
        if count > 1:
            pickled = None if self._serves_model_by_default else pickle_value(self._config)
            with suppress(OSError):  # The run continues in this process.
                self._start_processes(count, pickled)

    def _poll_workers(self) -> bool:
        """Whether a worker is ready. If they fail to load, the run continues in this process."""
        if self._pool is None:
            return False
        try:
            list(self._pool.receive_messages(0))
        except (InputError, RunStopped, OSError):
            self._close_pool()
            return False
        return bool(self._pool.list_workers("idle"))

    def _start_processes(self, count: int, pickled: bytes | None, gpu_count: int = 0) -> None:
        """Without a `pickled` config, the model stays in this process."""
        config, self._serves_model = self._config, pickled is None
        if pickled is None:
            config = replace(config, model=None, search_on=None)
            pickled = _pickle_or_refuse(config, "surrogate")
        is_remote = self._models.model.is_remote and not self._serves_model
        allocations = allocate_local_resources(config, count, is_remote, gpu_count)
        pool = ProcessPool(self._create_setup(pickled), allocations)
        self._pool = self._cleanup.enter_context(closing(pool))

    def _wait_for_pool(self) -> WorkerPool:
        assert self._pool is not None
        try:
            self._pool.wait_until_ready()
        except InputError:
            is_spec = isinstance(self._config.model, str | os.PathLike)
            if is_spec or self._serves_model or not isinstance(self._pool, ProcessPool):
                raise
            # The object was pickled, but a worker cannot restore it.
            worker_count = len(self._pool.workers)
            self._close_pool()
            self._start_processes(worker_count, None)
            return self._wait_for_pool()
        return self._pool

    def _close_pool(self) -> None:
        if self._pool is not None:
            self._pool.close()
        self._pool = None

    def _create_setup(self, pickled_config: bytes) -> Setup:
        names = [attack.name for attack, _ in self._run.attacks if is_built_in(attack)]
        return Setup(pickled_config, {}, self._models.model.fingerprint, names)

    def _pickle_image_loader(self, sample: Sample) -> bytes | None:
        """None for data in memory or in an open file, which this process reads."""
        return pickle_own_code(sample.data.load_image) if self._has_image_files else None


def _count_gpus(config: WorkerConfig) -> int:
    """The GPUs that `device="cuda"` divides the workers among; 0 unless there are several."""
    torch = sys.modules.get("torch")
    count = torch.cuda.device_count() if torch and config.options.device == "cuda" else 0
    return count if count > 1 else 0


def _pickle_or_refuse(value: Any, subject: str) -> bytes:
    try:
        return pickle_value(value)
    except Exception as error:
        raise InputError(
            f"The {subject} cannot be sent to workers ({error}). Create what cannot be pickled "
            "inside the function, or pass it as file.py:object, or leave out workers and ray."
        ) from None
