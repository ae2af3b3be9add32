"""Waiting for a server that is still starting, such as an endpoint that was scaled to zero."""

import logging
import math
import threading
import time

from pinprick.errors import RetryableError, RunStopped, ServerStartingError, UnreachableError

_MIN_POLL_INTERVAL, _MAX_POLL_INTERVAL = 0.05, 20.0
_MESSAGE_INTERVAL = 15.0

_logger = logging.getLogger("pinprick")


class StartupMonitor:
    """Thread-safe. Each poll may be a counted query, so one request polls for all threads."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._has_started = self._is_polling = False
        self._first_failure_time = math.inf
        self._next_poll_time = self._next_message_time = -math.inf
        self._lock = threading.Lock()

    def record_prediction(self) -> None:
        """From now on, a failure is subject to the `retries` option."""
        self._has_started = True

    def record_response(self) -> None:
        """A server may provide metadata before its model has loaded, so the timeout still runs."""
        self._is_polling = False

    def acquire_poll(self) -> None:
        """Raise `ServerStartingError` if this request must wait for its turn to poll."""
        with self._lock:
            if self._has_started or not self._is_polling:
                return
            now = time.monotonic()
            if now < self._next_poll_time:
                delay = min(self._next_poll_time - now, 1.0)
                raise ServerStartingError("The server is starting.", delay, was_sent=False)
            self._schedule_poll(now, now - self._first_failure_time, 0.0)

    def convert_error(self, error: RetryableError) -> Exception:
        """Return the exception for `error`, a failure that a starting server would cause."""
        with self._lock:
            if self._has_started or not self._timeout:
                return error
            now = time.monotonic()
            self._is_polling, self._first_failure_time = True, min(self._first_failure_time, now)
            elapsed = now - self._first_failure_time
            if elapsed >= self._timeout:
                return RunStopped(
                    f"The server did not start within --startup-timeout {self._timeout:g} s. "
                    f"{error} Check the server's log, or raise that timeout."
                )
            if now >= self._next_message_time:
                self._next_message_time = now + _MESSAGE_INTERVAL
                _logger.warning(
                    "Waiting for the server to start (%.0f of at most %g s). %s",
                    *(elapsed, self._timeout, error),
                )
            delay = self._schedule_poll(now, elapsed, error.retry_after or 0.0)
            return ServerStartingError(
                str(error), delay, was_sent=not isinstance(error, UnreachableError)
            )

    def _schedule_poll(self, now: float, elapsed: float, retry_after: float) -> float:
        interval = min(_MAX_POLL_INTERVAL, max(_MIN_POLL_INTERVAL, elapsed / 3))
        delay = max(0.0, min(max(interval, retry_after), self._timeout - elapsed))
        self._next_poll_time = now + delay
        return delay
