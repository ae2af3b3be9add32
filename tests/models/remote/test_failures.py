import gzip
import ssl
import subprocess
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from pinprick.errors import InputError, ModelError, RetryableError, RunStopped, UnreachableError
from tests.models.remote.mocks import MockServer, write_response


@pytest.fixture
def send_query(open_remote_model, image_batch):
    def query_server(server, **endpoint_options):
        return open_remote_model(
            server.get_url("png"), reply_path="result.best", **endpoint_options
        ).predict_batch(image_batch[:1])

    return query_server


def make_response_hook(*response):
    return lambda handler: write_response(handler, *response) or True


@pytest.mark.parametrize(
    ("status", "body", "error_type"),
    [
        *[
            (status, b"<html>why</html>", RetryableError)
            for status in (408, 429, 500, 502, 503, 504)
        ],
        *[(status, {"error": "why"}, RunStopped) for status in (401, 402, 403, 404, 501)],
        (400, {"error": "why"}, ModelError),
        (413, b"why", ModelError),
        (422, {"detail": [{"msg": "why"}]}, ModelError),
        (400, {"error": "Model why is not ready yet."}, RetryableError),
    ],
)
def test_status_maps_to_exception_without_retry(start_server, send_query, status, body, error_type):
    server = start_server(request_hook=make_response_hook(status, body))
    with pytest.raises(error_type, match=f"{status}.*why") as raised:
        send_query(server)
    assert isinstance(raised.value, RetryableError) == (error_type is RetryableError)
    assert len(server.requests) == 1


SERVER_DATE = "Wed, 21 Oct 2015 12:00:00 GMT"


@pytest.mark.parametrize(
    ("headers", "body", "expected_delay"),
    [
        ({"Retry-After": "7"}, b"", 7),
        ({"Retry-After": "Wed, 21 Oct 2015 12:01:30 GMT", "Date": SERVER_DATE}, b"", 90),
        ({"Retry-After": "Wed Oct 21 12:00:05 2015", "Date": SERVER_DATE}, b"", 5),
        ({"Retry-After": SERVER_DATE}, b"", 0),
        ({}, {"error": "loading", "estimated_time": 2.5}, 2.5),
        *[({"Retry-After": text}, b"", None) for text in ("soon", "-1", "nan", "inf")],
        ({}, b"", None),
    ],
)
def test_retry_after_is_parsed(start_server, send_query, headers, body, expected_delay):
    with pytest.raises(RetryableError) as raised:
        send_query(
            start_server(request_hook=make_response_hook(503, body, headers)), startup_timeout=0
        )
    assert raised.value.retry_after == expected_delay


@pytest.mark.parametrize("fault", ["reset", "hang"])
def test_reset_or_timeout_is_retryable_and_stays_counted(start_server, send_query, fault):
    server = start_server(fault_rate=1, faults=(fault,))
    with pytest.raises(RetryableError, match=r"request to .* failed") as raised:
        send_query(server, timeout=0.3)
    assert not isinstance(raised.value, UnreachableError)
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    "response_prefix",
    [
        b"HTTP/1.1 200 OK\r\nX-Slow: ",
        b"HTTP/1.1 200 OK\r\nContent-Length: 1000000\r\n\r\n",
        b'HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n{"result": {"best": "cat"}}',
    ],
    ids=["in headers", "in body", "in body without Content-Length"],
)
def test_timeout_aborts_slow_response(start_server, send_query, response_prefix):
    def write_slowly(handler):
        handler.wfile.write(response_prefix)
        try:
            while True:
                handler.wfile.write(b" ")
                time.sleep(0.01)
        finally:
            disconnected.set()

    disconnected = threading.Event()
    with pytest.raises(RetryableError, match=r"within --timeout 0\.2 s") as raised:
        send_query(start_server(request_hook=write_slowly), timeout=0.2)
    assert not isinstance(raised.value, UnreachableError)
    assert disconnected.wait(60)


def test_unbounded_body_is_rejected(start_server, send_query):
    def write_unbounded_body(handler):
        handler.wfile.write(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n")
        while True:
            handler.wfile.write(b" " * 65536)

    with pytest.raises(ModelError, match=r"exceeds --max-reply-mb 1\."):
        send_query(start_server(request_hook=write_unbounded_body), max_reply_mb=1)


def test_gzip_decompression_stops_at_size_limit(start_server, send_query):
    def start_gzip_server(padding_length):
        body = gzip.compress(b'{"result": {"best": "cat"}}' + b" " * padding_length)
        return start_server(
            request_hook=make_response_hook(200, body, {"Content-Encoding": "gzip"})
        )

    assert send_query(start_gzip_server(100_000), max_reply_mb=1) == ["cat"]
    oversized_server = start_gzip_server(40_000_000)
    tracemalloc.start()
    try:
        with pytest.raises(ModelError, match=r"exceeds --max-reply-mb 1\."):
            send_query(oversized_server, max_reply_mb=1)
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("status", [301, 302, 307, 308])
def test_cross_origin_redirect_is_not_followed(start_server, send_query, status):
    other_server = start_server()
    with pytest.raises(RunStopped, match="not followed"):
        send_query(
            start_server(
                request_hook=make_response_hook(
                    status, b"", {"Location": other_server.get_url("png")}
                )
            )
        )
    assert not other_server.connections


def test_same_origin_redirect_applies_to_next_request(start_server, open_remote_model, image_batch):
    redirect_hook = make_response_hook(307, b"", {"Location": "/classify"})
    server = start_server(
        request_hook=lambda handler: handler.path == "/classify/" and redirect_hook(handler)
    )
    model = open_remote_model(server.get_url("png") + "/", reply_path="result.best")
    with pytest.raises(RetryableError):
        model.predict_batch(image_batch[:1])
    assert model.predict_batch(image_batch[:1])[0] in server.names
    assert len(server.requests) == 2


def test_connections_are_reused(start_server, open_remote_model, image_batch):
    server = start_server(latency=0.002)
    model = open_remote_model(server.get_url("oip"), concurrency=4)
    with ThreadPoolExecutor(model.concurrency) as pool:
        list(pool.map(model.predict_batch, [image_batch] * 60))
    assert len(server.connections) <= 4
    assert server.images == 60 * len(image_batch)


def test_unreachable_server_is_rejected_on_open(open_remote_model, monkeypatch):
    with MockServer() as server:
        pass
    monkeypatch.setattr("pinprick.models.remote.client._MAX_METADATA_ATTEMPTS", 2)
    with pytest.raises(InputError, match="server is running"):
        open_remote_model(server.get_url("oip"))


def test_invalid_token_is_not_treated_as_missing_metadata(start_server, open_remote_model):
    with pytest.raises(InputError, match="PINPRICK_TOKEN"):
        open_remote_model(start_server(request_hook=make_response_hook(401)).get_url("oip"))


@pytest.mark.parametrize("scheme", ["http://", ""], ids=["with scheme", "without scheme"])
def test_proxy_environment_variables_are_applied(start_server, send_query, monkeypatch, scheme):
    proxy, server = start_server(), start_server()
    monkeypatch.setenv("HTTP_PROXY", f"{scheme}127.0.0.1:{proxy.port}")
    send_query(server)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    send_query(server)
    assert (proxy.images, server.images) == (1, 1)


def test_tls_certificate_is_verified(start_server, send_query, tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    file_arguments = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*command.split(), *file_arguments], check=True, capture_output=True)
    ssl_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    ssl_context.load_cert_chain(certificate, key)
    server = start_server(ssl_context=ssl_context)
    with pytest.raises(RunStopped, match="SSL_CERT_FILE"):
        send_query(server)
    assert not server.requests
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    assert send_query(server)[0] in server.names


def test_refused_connection_is_reported_as_unsent(send_query):
    with MockServer() as server:
        pass
    with pytest.raises(UnreachableError):
        send_query(server)


def test_request_on_reused_connection_is_not_resent(start_server, open_remote_model, image_batch):
    server = start_server(faults=("reset",))
    model = open_remote_model(server.get_url("png"), reply_path="result.best")
    model.predict_batch(image_batch[:1])
    server.fault_rate = 1
    with pytest.raises(RetryableError) as raised:
        model.predict_batch(image_batch[:1])
    assert not isinstance(raised.value, UnreachableError)
    assert (server.images, len(server.connections)) == (2, 1)


def test_close_unblocks_pending_request(start_server, open_remote_model, image_batch):
    received = threading.Event()
    server = start_server(fault_rate=1, faults=("hang",), request_hook=lambda _: received.set())
    model = open_remote_model(server.get_url("png"), reply_path="result.best")
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(model.predict_batch, image_batch[:1])
        assert received.wait(60)
        model.close()
        assert isinstance(future.exception(30), RetryableError)
    with pytest.raises(RunStopped, match="is closed"):
        model.predict_batch(image_batch[:1])
    assert len(server.requests) == 1
