"""The HTTP client of one endpoint. Maps each failure to the exception that the engine handles."""

import json
import logging
import math
import socket
import ssl
import threading
import time
import zlib
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from contextvars import ContextVar
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import SplitResult

import httpx
import orjson

from pinprick.errors import (
    InputError,
    ModelError,
    RetryableError,
    RunStopped,
    ServerStartingError,
    UnreachableError,
)
from pinprick.models.remote.credentials import Credentials, redact_url
from pinprick.models.remote.options import EndpointOptions
from pinprick.models.remote.startup import StartupMonitor

JSON_HEADERS = {"content-type": "application/json"}

_TOKEN_HINT = "Set a valid token in PINPRICK_TOKEN or --header."
_PROTOCOL_HINT = "Check the URL, the model name and --protocol."
_FATAL_STATUS_HINTS = {
    401: _TOKEN_HINT,
    402: "Check the account's credit balance.",
    403: _TOKEN_HINT,
    404: _PROTOCOL_HINT,
    405: _PROTOCOL_HINT,
    407: "Check the proxy credentials in HTTPS_PROXY or HTTP_PROXY.",
    410: _PROTOCOL_HINT,
    415: "Check --protocol and --request-format. If it takes JPEG only, set --image-format jpeg.",
    501: "If the URL contains a model version, remove it.",
    505: _PROTOCOL_HINT,
}
# Excludes 403, which some gateways return for every path that they do not expose.
_PATH_INDEPENDENT_STATUSES = (401, 402, 407)
_STARTUP_STATUSES = (502, 503, 504)
_MAX_METADATA_ATTEMPTS = 7
_MAX_METADATA_RETRY_DELAY = 60.0

_request_credentials: ContextVar[Credentials | None] = ContextVar("credentials", default=None)


def _redact_log_record(record: logging.LogRecord) -> bool:
    """httpx logs each URL, and httpcore logs response headers, which may echo a token."""
    if credentials := _request_credentials.get():
        # httpx re-encodes the query string, so its values may match no known encoding.
        record.args = tuple(
            redact_url(str(argument)) if isinstance(argument, httpx.URL) else argument
            for argument in record.args or ()
        )
        record.msg, record.args = credentials.redact_text(record.getMessage()), None
    return True


for _logger_name in ("httpx", "httpcore.connection", "httpcore.http11", "httpcore.proxy"):
    logging.getLogger(_logger_name).addFilter(_redact_log_record)


class HttpResponse(NamedTuple):
    body: bytes
    headers: httpx.Headers


class BadRequestError(ModelError):
    """HTTP 400 or 422: the server could not parse the request."""

    body = ""
    """The response, unredacted."""


class _PathRejectedError(RunStopped):
    """The server is reachable, but does not serve the requested path."""


class _Session:
    """An `httpx.Client` that serves one request at a time, so that the request can be aborted.

    Sharing one client is also slow: httpcore polls every idle connection under the pool's lock.
    """

    def __init__(self, ssl_context: ssl.SSLContext, timeout: float) -> None:
        # The no-op `auth` keeps userinfo in a redirect URL from replacing the Authorization header.
        self.client = httpx.Client(verify=ssl_context, timeout=timeout, auth=httpx.Auth())
        self.deadline = math.inf
        self._socket: socket.socket | None = None

    def record_socket(self, event: str, details: dict[str, Any]) -> None:
        """The callback of httpcore's `trace` extension."""
        if event.endswith(("connect_tcp.complete", "start_tls.complete")):
            self._socket = details["return_value"].get_extra_info("socket")

    def abort_request(self) -> None:
        """Unblock the thread that is reading from the socket, which closing it would not do."""
        if self._socket is not None:
            with suppress(OSError):
                # Bypasses `SSLSocket.shutdown`, which is not safe during a concurrent read.
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)


class HttpClient:
    """Thread-safe. Never repeats a POST: the engine retries it and counts every attempt."""

    def __init__(self, url: SplitResult, options: EndpointOptions) -> None:
        self.redacted_url = redact_url(url.geturl())
        self.path = url.path
        self.credentials = Credentials(url, options)
        self._timeout = options.timeout
        self._max_body_bytes = int(options.max_reply_mb * 1e6)
        self._headers = {"user-agent": "pinprick", "accept": "application/json"}
        self._headers |= self.credentials.headers | {"accept-encoding": "gzip"}
        # On other bodies, the user's value would drop the multipart boundary or mislabel a tensor.
        self.content_type = self._headers.pop("content-type", None)
        """The user's Content-Type, for a request whose whole body is the image."""
        # A refused connection usually means a mistyped URL, so by default it is not waited for.
        self._waits_for_connection = "startup_timeout" in options.model_fields_set
        self.startup = StartupMonitor(options.startup_timeout)
        self._base_url = url._replace(netloc=url.netloc.rpartition("@")[2], fragment="")
        self._redirects: dict[str, httpx.URL] = {}
        self._parse_url = lru_cache(16)(httpx.URL)
        self._sessions: list[_Session] = []
        self._closed = threading.Event()
        try:
            uses_tls = self._resolve_url(url.path).scheme == "https"
            # Loading the CA certificates is slow, and plain HTTP does not use them.
            self._ssl_context = (
                httpx.create_ssl_context() if uses_tls else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            )
            self._idle_sessions = [self._create_session()]
        except (httpx.InvalidURL, ValueError, OSError, ImportError) as error:
            raise InputError(
                f"Cannot create an HTTP client for {self.redacted_url} ({type(error).__name__}). "
                "Check the URL, HTTP_PROXY, HTTPS_PROXY, ALL_PROXY, NO_PROXY and SSL_CERT_FILE."
            ) from None
        threading.Thread(target=self._enforce_deadlines, name="pinprick-http", daemon=True).start()

    def post_request(self, path: str, headers: Mapping[str, str], **body: Any) -> HttpResponse:
        """Send one POST request. `body` is httpx's `content` or `files` argument."""
        headers = {**self._headers, **headers}
        request = httpx.Request("POST", self._resolve_url(path), headers=headers, **body)
        return self._send_request(path, request)

    def post_json(self, path: str, value: Any) -> HttpResponse:
        body = orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)
        return self.post_request(path, JSON_HEADERS, content=body)

    def get_request(self, path: str) -> HttpResponse:
        request = httpx.Request("GET", self._resolve_url(path), headers=self._headers)
        return self._send_request(path, request)

    def fetch_metadata(self, path: str) -> Any:
        """Return the JSON at `path`, or None if the server or its gateway does not provide it."""
        with suppress(ModelError):
            return self.parse_json(self.fetch_document(path) or b"null")
        return None

    def fetch_document(self, path: str) -> bytes | None:
        with suppress(ModelError, _PathRejectedError):
            return self._retry_request(lambda: self.get_request(path)).body
        return None

    def fetch_rejection(self, path: str, value: Any) -> str:
        """POST JSON that holds no image. Return the body of an HTTP 400 or 422, or else ""."""
        try:
            self._retry_request(lambda: self.post_json(path, value))
        except BadRequestError as error:
            return error.body
        except ModelError:
            pass
        return ""

    def _retry_request(self, send_request: Callable[[], HttpResponse]) -> HttpResponse:
        """A metadata request is not a query, so it is retried here and not by the engine.

        Treating a transient failure as missing metadata would change the inference requests.
        """
        attempt = 0
        while True:
            try:
                return send_request()
            except RetryableError as error:
                is_starting = isinstance(error, ServerStartingError)
                attempt += not is_starting
                delay = 0.05 * 2**attempt if error.retry_after is None else error.retry_after
                if not is_starting and (
                    attempt == _MAX_METADATA_ATTEMPTS or delay > _MAX_METADATA_RETRY_DELAY
                ):
                    raise RunStopped(
                        f"{error} Check the URL, and that the server is running. If it is still "
                        "starting, set --startup-timeout."
                    ) from None
                time.sleep(delay)

    def parse_json(self, body: bytes) -> Any:
        try:
            # Unlike orjson, json accepts the NaN literal that TensorFlow Serving writes.
            return json.loads(body)
        except (ValueError, RecursionError):
            raise ModelError(
                f"The response from {self.redacted_url} is not valid JSON: "
                f"{self.sanitize_text(body)}"
            ) from None

    def sanitize_text(self, value: object, max_length: int = 300) -> str:
        """Format server text as one truncated line, without credentials or control characters."""
        text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
        # Redact before truncating, because a truncated token would not match.
        text = self.credentials.redact_text(text[:100_000])[:max_length]
        return " ".join("".join(c if c.isprintable() else " " for c in text).split()) or "(empty)"

    def close(self) -> None:
        self._closed.set()
        for session in self._sessions:
            session.abort_request()
            session.client.close()

    def _create_session(self) -> _Session:
        session = _Session(self._ssl_context, self._timeout)
        self._sessions.append(session)
        return session

    def _enforce_deadlines(self) -> None:
        """Apply the timeout to whole requests; httpx applies it to each socket operation."""
        while not self._closed.wait(min(self._timeout / 4, 1.0)):
            for session in self._sessions:
                if time.monotonic() > session.deadline:
                    session.abort_request()

    def _resolve_url(self, path: str) -> httpx.URL:
        return self._redirects.get(path) or self._parse_url(
            self._base_url._replace(path=path).geturl()
        )

    def _send_request(self, path: str, request: httpx.Request) -> HttpResponse:
        failure: Exception
        self.startup.acquire_poll()
        try:
            response, body = self._fetch_response(request)
            self.startup.record_response()
            if response.is_success:
                return HttpResponse(body, response.headers)
            if response.has_redirect_location:
                failure = self._handle_redirect(path, response)
            else:
                failure = self._convert_status_error(response, body)
        except (httpx.TransportError, httpx.InvalidURL) as error:
            failure = self._convert_transport_error(error)
        # Raised outside `except`, so that httpx's error, which may echo a token, is not chained.
        raise failure

    def _fetch_response(self, request: httpx.Request) -> tuple[httpx.Response, bytes]:
        if self._closed.is_set():
            raise RunStopped(f"The HTTP client for {self.redacted_url} is closed.")
        try:
            session = self._idle_sessions.pop()
        except IndexError:
            session = self._create_session()
        request.extensions["trace"] = session.record_socket
        context_token = _request_credentials.set(self.credentials)
        session.deadline = time.monotonic() + self._timeout
        try:
            with closing(session.client.send(request, stream=True)) as response:
                body = self._read_body(response)
        except httpx.TransportError:
            if time.monotonic() < session.deadline:
                raise
        finally:
            has_timed_out = time.monotonic() >= session.deadline
            session.deadline = math.inf
            self._idle_sessions.append(session)
            _request_credentials.reset(context_token)
        # Without Content-Length, an aborted body ends like a complete one and raises no error.
        if has_timed_out:
            raise httpx.TimeoutException(
                f"no complete response within --timeout {self._timeout:g} s"
            )
        return response, body

    def _read_body(self, response: httpx.Response) -> bytes:
        body = bytearray()
        for chunk in response.iter_raw():
            body += chunk
            self._check_body_size(body)
        if body and response.headers.get("content-encoding", "").lower() == "gzip":
            # httpx decompresses without a size limit.
            try:
                decoded = zlib.decompressobj(wbits=31).decompress(body, self._max_body_bytes + 1)
            except zlib.error:
                raise ModelError(f"{self.redacted_url} returned corrupt gzip data.") from None
            self._check_body_size(decoded)
            return decoded
        return bytes(body)

    def _check_body_size(self, body: bytes | bytearray) -> None:
        if len(body) > self._max_body_bytes:
            raise ModelError(
                f"The response from {self.redacted_url} exceeds --max-reply-mb "
                f"{self._max_body_bytes / 1e6:g}. Raise that limit, or lower --batch-size."
            )

    def _handle_redirect(self, path: str, response: httpx.Response) -> Exception:
        source, target = response.url, response.url.join(response.headers["location"])
        is_same_origin = (source.scheme, source.netloc) == (target.scheme, target.netloc)
        if is_same_origin and response.status_code in (307, 308):
            # The engine sends the batch to the new URL, and counts it again.
            self._redirects[path] = target
            return RetryableError(
                f"{self.redacted_url} redirects to another path on its server.", retry_after=0.0
            )
        return _PathRejectedError(
            f"{self.redacted_url} redirects to {self.sanitize_text(redact_url(str(target)))}, "
            "which was not followed. If that URL serves your model, pass it instead."
        )

    def _convert_status_error(self, response: httpx.Response, body: bytes) -> Exception:
        status = response.status_code
        fields: dict[str, Any] = {}
        with suppress(ValueError, TypeError, RecursionError):
            fields = dict(json.loads(body))
        server_message = self.sanitize_text(
            fields.get("error") or fields.get("detail") or fields.get("message") or body
        )
        message = f"{self.redacted_url} returned HTTP {status}: {server_message.rstrip('.')}."
        if status in _FATAL_STATUS_HINTS:
            error_type = RunStopped if status in _PATH_INDEPENDENT_STATUSES else _PathRejectedError
            return error_type(f"{message} {_FATAL_STATUS_HINTS[status]}")
        # MLServer returns 400 while its model is loading.
        is_starting = status in _STARTUP_STATUSES or "is not ready" in server_message
        if is_starting or status in (408, 425, 429) or status >= 500:
            retry_after = response.headers.get("retry-after", fields.get("estimated_time"))
            server_date = response.headers.get("date", "")
            error = RetryableError(message, _parse_retry_after(str(retry_after), server_date))
            return self.startup.convert_error(error) if is_starting else error
        if status in (400, 422):
            rejection = BadRequestError(message)
            rejection.body = body.decode(errors="replace")
            return rejection
        return ModelError(f"{message} Lower --batch-size." if status == 413 else message)

    def _convert_transport_error(self, error: Exception) -> Exception:
        reason = self.sanitize_text(str(error) or type(error).__name__)
        message = f"The request to {self.redacted_url} failed: {reason.rstrip('.')}."
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, OSError):
            cause = cause.__cause__ or cause.__context__
        if (
            isinstance(error, httpx.ConnectError)
            and isinstance(cause, ssl.SSLError)
            # A disconnect during the TLS handshake is transient.
            and not isinstance(
                cause, ssl.SSLEOFError | ssl.SSLZeroReturnError | ssl.SSLSyscallError
            )
        ):
            return RunStopped(
                f"{message} Check that the server supports HTTPS. To trust a private certificate "
                "authority, set SSL_CERT_FILE to its certificate file."
            )
        if isinstance(error, httpx.LocalProtocolError | httpx.InvalidURL):
            return RunStopped(f"{message} Check the URL and the headers.")
        # After any other error the server may have received the batch, so it stays counted.
        is_unsent = isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
        failure = UnreachableError(message) if is_unsent else RetryableError(message)
        return self.startup.convert_error(failure) if self._waits_for_connection else failure


def _parse_retry_after(value: str, server_date: str) -> float | None:
    """Return the delay in seconds. `value` is seconds, or an HTTP date on the server's clock."""
    with suppress(ValueError):
        return float(value) if 0 <= float(value) < float("inf") else None
    if (retry_time := _parse_http_date(value)) is None:
        return None
    server_time = _parse_http_date(server_date) or datetime.now(UTC)
    return max(0.0, (retry_time - server_time).total_seconds())


def _parse_http_date(text: str) -> datetime | None:
    try:
        date = parsedate_to_datetime(text)
    except (ValueError, OverflowError):
        return None
    return date if date.tzinfo else date.replace(tzinfo=UTC)
