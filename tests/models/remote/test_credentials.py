import base64
import logging
import traceback
from urllib.parse import urlsplit

import httpx
import pytest
from pydantic import ValidationError

from pinprick.errors import InputError, ModelError, RetryableError, RunStopped
from pinprick.models.remote import EndpointOptions, redact_url
from pinprick.models.remote.credentials import Credentials
from tests.models.remote.mocks import write_response

TOKEN = "s3cr3t/t0k+en"
PNG_OPTIONS = {"reply_path": "result.best"}


def assert_no_secret(*values):
    text = "".join(map(str, values))
    assert "s3cr3t" not in text
    assert base64.b64encode(f"me:{TOKEN}".encode()).decode() not in text


def format_exception_chain(error):
    """Format every exception in the chain, including contexts that a traceback suppresses."""
    lines = traceback.format_exception_only(error)
    return [*lines, *format_exception_chain(error.__context__)] if error.__context__ else lines


@pytest.fixture(params=["header", "token", "headers", "user-info", "query"])
def open_with_credential(request, open_remote_model, monkeypatch):
    def open_model(url, **endpoint_options):
        encoded_token = TOKEN.replace("/", "%2F").replace("+", "%2B")
        if request.param == "header":
            endpoint_options["headers"] = [f"Authorization: Bearer {TOKEN}"]
        elif request.param == "token":
            monkeypatch.setenv("PINPRICK_TOKEN", TOKEN + "\n")
        elif request.param == "headers":
            monkeypatch.setenv("PINPRICK_HEADERS", f"X-Team: vision\r\nCookie: id={TOKEN}\n")
        elif request.param == "user-info":
            url = url.replace("//", f"//me:{encoded_token}@")
        else:
            url += f"?key={encoded_token}"
        return open_remote_model(url, **endpoint_options)

    return open_model


def format_request(handler):
    return f"{handler.path} {handler.headers['Authorization']} {handler.headers['Cookie']}"


ECHO_HOOKS = {
    "error": lambda handler: write_response(
        handler, 401, {"error": format_request(handler)}, {"X-Echo": format_request(handler)}
    ),
    "truncated": lambda handler: write_response(
        handler, 500, b"." * 265 + format_request(handler).encode()
    ),
    "not json": lambda handler: write_response(handler, 200, format_request(handler).encode()),
    "other json": lambda handler: write_response(
        handler, 200, {"you sent": format_request(handler)}
    ),
    "label": lambda handler: write_response(
        handler, 200, {"result": {"best": format_request(handler)}}
    ),
    "reason phrase": lambda handler: handler.wfile.write(
        f"HTTP/1.1 400 {format_request(handler)}\r\nContent-Length: 0\r\n\r\n".encode()
    ),
    "status line": lambda handler: handler.wfile.write(
        format_request(handler).encode() + b"\r\n\r\n"
    ),
    "redirect": lambda handler: write_response(
        handler, 302, b"", {"Location": "/" + format_request(handler).replace(" ", "/")}
    ),
}


@pytest.mark.parametrize("echo_location", ECHO_HOOKS)
def test_echoed_credential_is_redacted_from_errors_and_logs(
    start_server, open_with_credential, image_batch, caplog, echo_location
):
    caplog.set_level(logging.DEBUG)
    received = []
    server = start_server(
        request_hook=lambda handler: (
            received.append(format_request(handler)),
            ECHO_HOOKS[echo_location](handler),
        )
    )
    model = open_with_credential(server.get_url("png"), **PNG_OPTIONS)
    with pytest.raises((ModelError, RunStopped)) as raised:
        model.predict_batch(image_batch[:1])
    with pytest.raises(AssertionError):
        assert_no_secret(received)
    assert "httpcore" in caplog.text
    assert_no_secret(format_exception_chain(raised.value), caplog.text, model.name, vars(model))


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://me:s3cr3t@host:8443/v2/models/a", "https://host:8443/v2/models/a"),
        ("https://s3cr3t@host/a#s3cr3t", "https://host/a"),
        ("https://me:p@s3cr3t@host/a", "https://host/a"),
        ("https://me:s3cr3t/#?x@host/a", "https://host/a"),
        (
            "https://host/run/@cf/a?key=s3cr3t&model=b",
            "https://host/run/@cf/a?key=REDACTED&model=b",
        ),
        ("https://host/a?s3cr3t&s3cr3t==", "https://host/a?REDACTED&REDACTED"),
        ("https://[s3cr3t/a", "REDACTED"),
    ],
)
def test_redact_url_removes_credentials(url, expected):
    assert redact_url(url) == expected
    assert redact_url(expected) == expected


@pytest.mark.parametrize(
    ("url_suffix", "headers"),
    [
        ("", [f"Bearer {TOKEN}"]),
        ("", {"Key": f"{TOKEN}\r\nHost: other"}),
        ("", {"Key": f"{TOKEN}\N{RIGHT DOUBLE QUOTATION MARK}"}),
        ("s3cr3t/a", []),
        ("/a?key=REDACTED", []),
    ],
)
def test_invalid_credential_is_rejected_and_omitted_from_error(
    start_server, open_remote_model, url_suffix, headers
):
    server = start_server()
    with pytest.raises(InputError) as raised:
        open_remote_model(server.get_url() + url_suffix, headers=headers, **PNG_OPTIONS)
    assert_no_secret(format_exception_chain(raised.value))
    assert not server.requests


def test_serialized_options_omit_header_values():
    options = EndpointOptions(headers={"Key": TOKEN})
    with pytest.raises(ValidationError) as raised:
        EndpointOptions(header={"Key": TOKEN}, headers=[{"Key": TOKEN}], timeout=0)
    assert_no_secret(repr(options), options.model_dump(), options.model_dump_json(), raised.value)


def test_hf_token_is_sent_only_to_hugging_face_hosts(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)

    def receives_token(url):
        # Builds the headers without sending a request.
        return bool(Credentials(urlsplit(url), EndpointOptions(protocol="huggingface")).headers)

    assert receives_token("https://abc.eu-west-1.aws.endpoints.huggingface.cloud/")
    assert receives_token("https://router.huggingface.co/hf-inference/models/a/b")
    assert not receives_token("http://router.huggingface.co/")
    assert not receives_token("https://router.huggingface.co.example/")
    assert not receives_token("https://example/router.huggingface.co")
    assert not receives_token("https://notendpoints.huggingface.cloud/")


def test_control_characters_are_removed_from_server_errors(
    start_server, open_remote_model, image_batch
):
    server = start_server(
        request_hook=lambda handler: write_response(handler, 400, b"\x1b[2J\r\nbad") or True
    )
    with pytest.raises(ModelError) as raised:
        open_remote_model(server.get_url("png"), **PNG_OPTIONS).predict_batch(image_batch[:1])
    assert str(raised.value).isprintable()


def test_bearer_prefix_is_not_duplicated(start_server, open_remote_model, monkeypatch):
    monkeypatch.setenv("PINPRICK_TOKEN", f"Bearer {TOKEN}")
    server = start_server()
    open_remote_model(server.get_url("oip"))
    assert {headers["Authorization"] for *_, headers in server.requests} == {f"Bearer {TOKEN}"}


def test_logged_url_omits_reencoded_query_value(
    start_server, open_remote_model, image_batch, caplog
):
    caplog.set_level(logging.INFO)
    url = start_server().get_url("png")
    open_remote_model(f"{url}?key=s3cr3t/a b", **PNG_OPTIONS).predict_batch(image_batch[:1])
    assert f"POST {url}?key=REDACTED" in caplog.text
    assert_no_secret(caplog.text)


def test_logs_of_other_httpx_clients_are_unchanged(start_server, open_remote_model, caplog):
    caplog.set_level(logging.INFO)
    server = start_server()
    open_remote_model(server.get_url("oip") + "?key=a")
    httpx.get(server.get_url() + "/count?key=a")
    assert "/count?key=a" in caplog.text


def test_redirect_cannot_set_credentials(start_server, open_remote_model, image_batch):
    def redirect_once(handler):
        if handler.path == "/old":
            location = server.get_url("png").replace("//", "//other:password@")
            write_response(handler, 307, b"", {"Location": location, "Set-Cookie": "id=other"})
        return handler.path == "/old"

    server = start_server(request_hook=redirect_once)
    headers = {"Authorization": f"Bearer {TOKEN}"}
    model = open_remote_model(server.get_url() + "/old", headers=headers, **PNG_OPTIONS)
    with pytest.raises(RetryableError):
        model.predict_batch(image_batch[:1])
    model.predict_batch(image_batch[:1])
    sent = [(headers["Authorization"], headers["Cookie"]) for *_, headers in server.requests]
    assert sent == [(f"Bearer {TOKEN}", None)] * 2
