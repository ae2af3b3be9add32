"""The failures that users see as messages, never as tracebacks."""


class InputError(ValueError):
    """Refused input. The message names the file or value, and the fix."""


class ModelError(Exception):
    """One call to the model failed; other images may still get answers."""


class InvalidReplyError(ModelError):
    """The model answered, but not with one label or one row of scores for each image."""


class RetryableError(ModelError):
    """A failure worth retrying, after `retry_after` seconds if the server named a time."""

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class UnreachableError(RetryableError):
    """No connection was made, so no image was sent and none is counted."""


class ServerStartingError(RetryableError):
    """The server has not answered yet. The adapter limits the wait, so no retry is used up."""

    retry_after: float

    def __init__(self, message: str, retry_after: float, was_sent: bool) -> None:
        super().__init__(message, retry_after)
        self.was_sent = was_sent


class RunStopped(Exception):
    """Nothing more can be sent or saved: an unreachable server, a revoked token, the query cap."""


class QueryCapReached(RunStopped):
    """Resuming needs a larger `max_queries`."""
