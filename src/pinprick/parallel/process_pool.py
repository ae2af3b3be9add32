"""Workers as subprocesses of this machine.

`multiprocessing` would fork a process with threads, or run a script without a `__main__` guard
again, so each worker is a new interpreter that imports only pinprick.
"""

import mmap
import os
import selectors
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any

from pinprick.parallel.messages import Setup
from pinprick.parallel.pool import WorkerHandle, WorkerPool
from pinprick.parallel.resources import ResourceAllocation

_WORKER_SCRIPT = "from pinprick.parallel.worker import run_local_worker; run_local_worker()"


class ProcessWorker(WorkerHandle):
    def __init__(self, thread_count: int, selector: selectors.BaseSelector) -> None:
        self._selector = selector
        self._connection, worker_connection = Pipe()
        # Neither has a name, so a kill leaks nothing. A memfd is not limited by /dev/shm's size.
        self._memory_file = (
            open(os.memfd_create("pinprick"), "r+b")  # noqa: PTH123, SIM115
            if hasattr(os, "memfd_create")
            else tempfile.TemporaryFile()  # noqa: SIM115
        )
        descriptors = (worker_connection.fileno(), self._memory_file.fileno())
        environment = {
            "PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in sys.path),  # noqa: PTH100
            "OPENBLAS_NUM_THREADS": "1",
            "OMP_NUM_THREADS": str(thread_count),
        }
        with worker_connection:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _WORKER_SCRIPT, *map(str, descriptors)],
                stdin=subprocess.PIPE,
                pass_fds=descriptors,
                env=os.environ | environment,
                # Ctrl-C reaches only the coordinator, which then saves the replies in flight.
                start_new_session=True,
            )
        selector.register(self._connection, selectors.EVENT_READ, self)

    def allocate_memory(self, byte_count: int) -> mmap.mmap:
        """Shared with the worker, which maps it when its search starts."""
        self._memory_file.truncate(byte_count)
        return mmap.mmap(self._memory_file.fileno(), byte_count)

    def send_message(self, message: object) -> None:
        with suppress(ConnectionError):
            self._connection.send(message)

    def receive_message(self) -> Any:
        try:
            return self._connection.recv()
        except (EOFError, OSError):
            self._process.kill()
            raise EOFError(f"exited with status {self._process.wait()}") from None

    def terminate(self) -> None:
        self._selector.unregister(self._connection)
        with self._process, self._connection, self._memory_file:
            self._process.kill()


class ProcessPool(WorkerPool):
    def __init__(self, setup: Setup, allocations: Sequence[ResourceAllocation]) -> None:
        self._selector = selectors.DefaultSelector()
        super().__init__(setup, allocations)

    def create_worker(self, allocation: ResourceAllocation) -> WorkerHandle:
        return ProcessWorker(allocation.cpus, self._selector)

    def wait_for_messages(self, timeout: float) -> Sequence[WorkerHandle]:
        return [key.data for key, _ in self._selector.select(timeout)]

    def close(self) -> None:
        super().close()
        self._selector.close()
