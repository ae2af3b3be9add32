"""Workers as actors on a running Ray cluster."""

import logging
import os
import pickle
import signal
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import Pipe
from typing import Any
from unittest.mock import patch

from pinprick.errors import InputError, RunStopped
from pinprick.imports import import_optional
from pinprick.models.remote import redact_url
from pinprick.parallel.pool import WorkerHandle, WorkerPool
from pinprick.parallel.resources import ResourceAllocation
from pinprick.parallel.worker import run_worker

SCHEDULING_TIMEOUT = 180.0
"""Seconds without any scheduled worker. An autoscaler needs minutes to add a node."""

# Under `uv run`, Ray would upload the working directory, data included. It reads this on import.
with patch.dict(os.environ, {"RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}):
    ray = import_optional("ray", "ray")


@contextmanager
def connect_to_cluster(address: str) -> Iterator[None]:
    """A caller's connection is used, and left open."""
    if ray.is_initialized():
        yield
        return
    if address in ("", "local"):
        raise InputError("--ray takes a running cluster's address. For this machine use --workers.")
    if address.startswith("ray://"):
        import_optional("grpc", "ray")
    with ExitStack() as cleanup:
        if threading.current_thread() is threading.main_thread():
            cleanup.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        cleanup.callback(ray.shutdown)
        try:
            with _hide_command_line(), patch.dict(os.environ, {"RAY_USAGE_STATS_ENABLED": "0"}):
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except Exception as error:
            redacted = redact_url(address) if "://" in address else address
            # A client server's error ends with its reason, after a traceback.
            reason = str(error).replace(address, redacted).strip().rpartition("\n")[2]
            raise InputError(f"Could not join the Ray cluster at {redacted}: {reason}") from None
        yield


def _hide_command_line() -> Any:
    """Ray logs the driver's command line, where a header or URL may hold a token.

    No argument of `ray.init` and no environment variable replaces that value.
    """
    import psutil  # Ray bundles it.

    read_command_line = psutil.Process.cmdline
    return patch.object(
        psutil.Process,
        "cmdline",
        lambda process: ["pinprick"] if process.pid == os.getpid() else read_command_line(process),
    )


class _WorkerActor:
    """Runs the worker on a thread, and relays its connection."""

    def __init__(self) -> None:
        self._connection, worker_connection = Pipe()
        threading.Thread(target=run_worker, args=(worker_connection,), daemon=True).start()

    def confirm_start(self) -> None:
        pass

    def exchange_messages(self, message: bytes) -> bytes:
        self._connection.send_bytes(message)
        return self._connection.recv_bytes()


class _RayWorker(WorkerHandle):
    def __init__(self, allocation: ResourceAllocation) -> None:
        actor_class = ray.remote(num_cpus=allocation.cpus, num_gpus=allocation.gpus)(_WorkerActor)
        self._actor = actor_class.remote()
        self.start_confirmation = self._actor.confirm_start.remote()
        self.pending_answers: deque[Any] = deque()

    def send_message(self, message: object) -> None:
        self.pending_answers.append(self._actor.exchange_messages.remote(pickle.dumps(message)))

    def receive_message(self) -> Any:
        try:
            return pickle.loads(ray.get(self.pending_answers.popleft()))
        except ray.exceptions.RayError as error:
            raise EOFError(f"failed with {type(error).__name__}") from None

    def terminate(self) -> None:
        with suppress(ray.exceptions.RayError):
            ray.kill(self._actor)


class RayPool(WorkerPool):
    workers: list[_RayWorker]  # type: ignore[assignment]
    _unscheduled_since: float | None = None

    def create_worker(self, allocation: ResourceAllocation) -> WorkerHandle:
        return _RayWorker(allocation)

    def wait_for_messages(self, timeout: float) -> Sequence[WorkerHandle]:
        self._check_scheduling()
        workers = {w.pending_answers[0]: w for w in self.workers if w.pending_answers}
        if not workers or not ray.wait(list(workers), timeout=timeout)[0]:
            return []
        ready, _ = ray.wait(list(workers), num_returns=len(workers), timeout=0)
        return [workers[reference] for reference in ready]

    def _check_scheduling(self) -> None:
        if (
            any(worker.state != "starting" for worker in self.workers)
            or ray.wait([worker.start_confirmation for worker in self.workers], timeout=0)[0]
        ):
            self._unscheduled_since = None
            return
        self._unscheduled_since = self._unscheduled_since or time.monotonic()
        if time.monotonic() - self._unscheduled_since > SCHEDULING_TIMEOUT:
            allocation, free = self.workers[0].allocation, ray.available_resources()
            raise RunStopped(
                f"Ray scheduled no worker within {SCHEDULING_TIMEOUT:g} s. Each of the "
                f"{len(self.workers)} pending workers needs CPU={allocation.cpus} and "
                f"GPU={allocation.gpus:g} on one node, and the cluster has "
                f"CPU={free.get('CPU', 0):g} and GPU={free.get('GPU', 0):g} free. Add a node, or "
                "change --threads or --device"
            )
