"""Each worker's configuration: what it opens, and its part of the cores, GPUs and concurrency."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from pinprick.errors import InputError
from pinprick.models import ModelOptions
from pinprick.models.remote import EndpointOptions


@dataclass(frozen=True, repr=False)  # A URL may hold a token.
class WorkerConfig:
    """Each as the user gave it: a spec string is opened again, and an object is pickled."""

    model: Any
    """None if the model and its search copy stay in the coordinator's process."""
    options: ModelOptions
    endpoint: EndpointOptions
    surrogates: Sequence[Any]
    search_on: Any
    tag_names: Sequence[str] | None = None
    """The user's class list, in which `options.tag` is an index."""


class ResourceAllocation(NamedTuple):
    config: WorkerConfig
    """With this worker's own thread count, device and concurrency."""
    cpus: int
    gpus: float = 0.0


def allocate_local_resources(
    config: WorkerConfig, worker_count: int, is_remote_model: bool, gpu_count: int = 0
) -> list[ResourceAllocation]:
    """One allocation per worker. With `gpu_count`, workers are assigned to the GPUs in turn."""
    allocations = []
    configs = _split_concurrency(config, worker_count, is_remote_model)
    for index, worker_config in enumerate(configs):
        threads = _split_evenly(config.options.core_count, len(configs), index)
        device = {"device": f"cuda:{index % gpu_count}"} if gpu_count else {}
        options = config.options.model_copy(update={"threads": threads, **device})
        allocations.append(ResourceAllocation(replace(worker_config, options=options), threads))
    return allocations


def allocate_cluster_resources(
    config: WorkerConfig,
    worker_count: int | None,
    resources: Mapping[str, float],
    is_remote_model: bool,
) -> list[ResourceAllocation]:
    """One allocation per worker. `resources` holds the cluster's totals."""
    options, gpu_count = config.options, int(resources.get("GPU", 0))
    if options.on_gpu and options.device != "cuda":
        raise InputError(
            f"device={options.device!r}: on a cluster Ray assigns each worker's GPU, so use "
            "--device cuda."
        )
    cpus = options.threads or 1
    if worker_count is None:
        worker_count = gpu_count if options.on_gpu else int(resources.get("CPU", 0)) // cpus
    if not worker_count:
        raise InputError(
            f"The cluster has no {'GPU' if options.on_gpu else 'CPU'} for a worker. "
            "If it autoscales, give --workers."
        )
    # A cluster without a GPU may autoscale to one per worker.
    workers_per_gpu = math.ceil(worker_count / (gpu_count or worker_count))
    gpus = math.floor(1e4 / workers_per_gpu) / 1e4 if options.on_gpu else 0.0
    config = replace(config, options=options.model_copy(update={"threads": cpus}))
    configs = _split_concurrency(config, worker_count, is_remote_model)
    return [ResourceAllocation(worker_config, cpus, gpus) for worker_config in configs]


def _split_concurrency(
    config: WorkerConfig, worker_count: int, is_remote_model: bool
) -> list[WorkerConfig]:
    if not is_remote_model:
        return [config] * worker_count
    total = config.endpoint.concurrency
    shares = [_split_evenly(total, worker_count, i) for i in range(min(worker_count, total))]
    return [
        replace(config, endpoint=config.endpoint.model_copy(update={"concurrency": share}))
        for share in shares
    ]


def _split_evenly(total: int, part_count: int, index: int) -> int:
    return max(1, total // part_count + (index < total % part_count))
