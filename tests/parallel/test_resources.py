"""Allocating CPUs, GPUs and endpoint concurrency to workers."""

import pytest

from pinprick.errors import InputError
from pinprick.models import ModelOptions
from pinprick.models.remote import EndpointOptions
from pinprick.parallel.resources import (
    WorkerConfig,
    allocate_cluster_resources,
    allocate_local_resources,
)


def create_config(concurrency=None, **options):
    endpoint = EndpointOptions(concurrency=concurrency or 4)
    return WorkerConfig("model", ModelOptions(**options), endpoint, [], None)


def get_allocations(worker_count, resources, concurrency=None, **options):
    config = create_config(concurrency, **options)
    return allocate_cluster_resources(config, worker_count, resources, concurrency is not None)


def test_local_workers_take_gpus_in_turn():
    allocations = allocate_local_resources(create_config(device="cuda"), 3, False, gpu_count=2)
    assert [a.config.options.device for a in allocations] == ["cuda:0", "cuda:1", "cuda:0"]


@pytest.mark.parametrize(("worker_count", "expected_threads"), [(3, [3, 3, 2]), (9, [1] * 9)])
def test_local_workers_split_cores_evenly(monkeypatch, worker_count, expected_threads):
    monkeypatch.setattr(ModelOptions, "core_count", 8)
    assert [
        allocation.config.options.threads
        for allocation in allocate_local_resources(create_config(), worker_count, False)
    ] == expected_threads


def test_default_worker_count_uses_all_cluster_resources():
    assert [allocation.cpus for allocation in get_allocations(None, {"CPU": 13}, threads=4)] == [
        4,
        4,
        4,
    ]
    assert [
        allocation.gpus
        for allocation in get_allocations(None, {"CPU": 64, "GPU": 2}, device="cuda")
    ] == [1, 1]


@pytest.mark.parametrize("gpu_count", [1, 2, 3])
@pytest.mark.parametrize("worker_count", [1, 2, 5, 6, 7])
def test_gpu_fraction_fits_all_workers_without_oversubscription(worker_count, gpu_count):
    (gpu_fraction,) = {
        allocation.gpus
        for allocation in get_allocations(worker_count, {"GPU": gpu_count}, device="cuda")
    }
    assert int(1 / gpu_fraction) == -(-worker_count // gpu_count)


@pytest.mark.parametrize(("worker_count", "expected"), [(3, [2, 2, 1]), (8, [1] * 5)])
def test_endpoint_concurrency_is_split_across_workers(worker_count, expected):
    allocations = get_allocations(worker_count, {"CPU": 8}, concurrency=5)
    assert [allocation.config.endpoint.concurrency for allocation in allocations] == expected


@pytest.mark.parametrize(("device", "message"), [("cuda", "no GPU"), ("cuda:1", "--device cuda")])
def test_unavailable_gpu_is_refused(device, message):
    with pytest.raises(InputError, match=message):
        get_allocations(None, {"CPU": 8}, device=device)
