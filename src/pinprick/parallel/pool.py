"""A set of workers, however they are run: starting them, receiving from them and replacing them."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

from pinprick.errors import RunStopped
from pinprick.parallel.messages import Ready, Setup
from pinprick.parallel.resources import ResourceAllocation

_MAX_LOSSES_WITHOUT_PROGRESS = 10
"""In addition to two per worker, since a node takes all of its workers with it."""


class WorkerHandle(ABC):
    state: Literal["starting", "idle", "busy"] = "starting"
    allocation: ResourceAllocation

    @abstractmethod
    def send_message(self, message: object) -> None:
        """Never raises for a lost worker, which `receive_message` reports."""

    @abstractmethod
    def receive_message(self) -> Any:
        """Raises `EOFError` if the worker is lost."""

    @abstractmethod
    def terminate(self) -> None: ...


class WorkerPool(ABC):
    def __init__(self, setup: Setup, allocations: Sequence[ResourceAllocation]) -> None:
        self.workers: list[WorkerHandle] = []
        self.runtime: str | None = None
        """The name of the runtime that the workers' model uses."""
        self.loss_count = 0
        """Since the last result, when the pool's user resets it."""
        self._setup = setup
        try:
            self._start_workers(allocations)
        except BaseException:
            self.close()
            raise

    @abstractmethod
    def create_worker(self, allocation: ResourceAllocation) -> WorkerHandle: ...

    @abstractmethod
    def wait_for_messages(self, timeout: float) -> Sequence[WorkerHandle]:
        """The workers whose `receive_message` would not block."""

    def list_workers(self, state: str) -> list[WorkerHandle]:
        return [worker for worker in self.workers if worker.state == state]

    def receive_messages(
        self, timeout: float, replace_lost: bool = True
    ) -> Iterator[tuple[WorkerHandle, Any]]:
        """Yield each busy worker's message, or None for a worker that is lost."""
        for worker in self.wait_for_messages(timeout):
            try:
                message = worker.receive_message()
            except EOFError as error:
                worker.terminate()
                self.workers.remove(worker)
                yield worker, None
                if replace_lost:
                    self._replace_worker(worker, error)
                continue
            if isinstance(message, Ready):
                worker.state, self.runtime = "idle", message.runtime
            elif worker.state == "starting":
                raise message
            else:
                yield worker, message

    def wait_until_ready(self) -> None:
        """Until one worker is idle. The others join as they finish loading."""
        while not self.list_workers("idle"):
            deque(self.receive_messages(0.1), maxlen=0)

    def map_messages(self, messages: Iterable[object], retry: bool) -> Iterator[tuple[int, Any]]:
        """Yield (index, answer) in any order. A lost worker's answer is None, unless `retry`."""
        remaining = enumerate(messages)
        queue = deque[tuple[int, object]]()
        in_flight: dict[WorkerHandle, tuple[int, object]] = {}
        while True:
            idle_workers = self.list_workers("idle")
            while len(queue) <= len(idle_workers) and (item := next(remaining, None)):
                queue.append(item)
            for worker in idle_workers[: len(queue)]:
                in_flight[worker], worker.state = queue.popleft(), "busy"
                worker.send_message(in_flight[worker][1])
            if not (queue or in_flight):
                return
            for worker, answer in self.receive_messages(0.1):
                if (item := in_flight.pop(worker, None)) is None:
                    continue
                if answer is not None:
                    worker.state, self.loss_count = "idle", 0
                if answer is None and retry:
                    queue.append(item)
                else:
                    yield item[0], answer

    def close(self) -> None:
        while self.workers:
            self.workers.pop().terminate()

    def _start_workers(self, allocations: Sequence[ResourceAllocation]) -> None:
        # A large message blocks until its worker reads it, so every worker is created first.
        for allocation in allocations:
            self.workers.append(self.create_worker(allocation))
            self.workers[-1].allocation = allocation
        for worker in self.workers[-len(allocations) :]:
            config = worker.allocation.config
            overrides = {"options": config.options, "endpoint": config.endpoint}
            worker.send_message(self._setup._replace(overrides=overrides))

    def _replace_worker(self, worker: WorkerHandle, error: EOFError) -> None:
        self.loss_count += 1
        if self.loss_count > _MAX_LOSSES_WITHOUT_PROGRESS + 2 * (len(self.workers) + 1):
            raise RunStopped(
                f"{self.loss_count} workers were lost without finishing an image. The last one "
                f"{error}. If memory ran out, lower --workers or --batch-size"
            )
        self._start_workers([worker.allocation])
