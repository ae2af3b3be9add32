"""Builds authentication headers, and redacts credentials from URLs and text."""

import base64
import json
import os
import re
from collections.abc import Iterable
from urllib.parse import SplitResult, quote, unquote, unquote_plus, urlsplit

from pinprick.errors import InputError
from pinprick.models.remote.options import EndpointOptions

REDACTED = "REDACTED"

# These select the model, so they are saved and a resumed run detects a change in them.
_PUBLIC_PARAMETERS = {"api-version", "model", "model_id", "model_name", "model_version", "version"}
_HUGGING_FACE_HOST_PATTERN = re.compile(
    r"(router|api-inference)\.huggingface\.co|[\w.-]+\.endpoints\.huggingface\.cloud"
)
_HEADER_PATTERN = re.compile(r"([\w!#$%&'*+.^`|~-]+)[ \t]*:[ \t]*([ -~]*)", re.ASCII)
# A shorter value, such as "1" or "cat", also occurs as a substring of unrelated text.
_MIN_TOKEN_LENGTH = 8


def redact_url(url: str) -> str:
    """Return `url` without userinfo, fragment or secret query values: safe to log and save."""
    parts = _try_split_url(url) or _try_split_url(re.sub(r"(?s)//.*@", "//", url))
    if parts is None:
        return REDACTED
    query = "&".join(
        parameter if secret is None else parameter.removesuffix(secret) + REDACTED
        for parameter, secret in _parse_query(parts)
    )
    return parts._replace(netloc=parts.netloc.rpartition("@")[2], query=query, fragment="").geturl()


def parse_url(url: str) -> SplitResult:
    parts = _try_split_url(url.strip())
    if parts is None or parts.scheme not in ("http", "https") or not parts.hostname:
        raise InputError(
            "The model URL is malformed. Use the form https://HOST[:PORT]/PATH, and "
            "percent-encode the characters / ? # @ in a password."
        )
    if any(secret == REDACTED for _, secret in _parse_query(parts)):
        raise InputError(
            f"The model URL {redact_url(url)} has redacted query values. "
            f"Replace each {REDACTED} with the original value."
        )
    return parts


def is_hugging_face_url(url: SplitResult) -> bool:
    return url.scheme == "https" and bool(_HUGGING_FACE_HOST_PATTERN.fullmatch(url.hostname or ""))


class Credentials:
    """The request headers for one URL, and every encoding of the secrets in both."""

    def __init__(self, url: SplitResult, options: EndpointOptions) -> None:
        self.headers = _build_headers(url, options)
        secrets = [url.username, url.password, *(secret for _, secret in _parse_query(url))]
        for name, value in self.headers.items():
            if name not in ("accept", "content-type", "host", "user-agent"):
                # A server may echo the token alone, without "Bearer" or the cookie name.
                secrets += [value, *re.findall(rf"[^\s;,=\"]{{{_MIN_TOKEN_LENGTH},}}", value)]
        self._encodings: set[str] = set()
        self.add_secrets(filter(None, secrets))

    def add_secrets(self, secrets: Iterable[str]) -> None:
        self._encodings.update(*map(_list_encodings, secrets))
        longest_first = sorted(self._encodings, key=len, reverse=True)
        self._tokens = [text for text in longest_first if len(text) >= _MIN_TOKEN_LENGTH]
        patterns = [
            re.escape(text)
            if len(text) >= _MIN_TOKEN_LENGTH
            else rf"(?<!\w){re.escape(text)}(?!\w)"
            for text in longest_first
        ]
        self._secret_pattern = re.compile("|".join(patterns) or "(?!)", re.IGNORECASE)

    def redact_text(self, text: str) -> str:
        return self._secret_pattern.sub(REDACTED, text)

    def contains_token(self, text: str) -> bool:
        return any(token in text for token in self._tokens)


def _build_headers(url: SplitResult, options: EndpointOptions) -> dict[str, str]:
    """In increasing precedence: environment variables, the URL's userinfo, `options.headers`."""
    lines = []
    if is_hugging_face_url(url) and (token := os.environ.get("HF_TOKEN", "").strip()):
        lines.append(("HF_TOKEN", f"Authorization: Bearer {token}"))
    if token := os.environ.get("PINPRICK_TOKEN", "").strip():
        # A token is often copied together with its authentication scheme.
        token = re.sub(r"(?i)^bearer\s+", "", token)
        lines.append(("PINPRICK_TOKEN", f"Authorization: Bearer {token}"))
    for line_number, line in enumerate(os.environ.get("PINPRICK_HEADERS", "").splitlines(), 1):
        if line.strip():
            lines.append((f"Line {line_number} of PINPRICK_HEADERS", line))
    if url.username or url.password:
        userinfo = unquote(f"{url.username}:{url.password or ''}").encode()
        lines.append(("The URL", f"Authorization: Basic {base64.b64encode(userinfo).decode()}"))
    for header_number, header in enumerate(options.headers, 1):
        lines.append((f"--header number {header_number}", header.get_secret_value()))

    headers = {}
    for source, line in lines:
        match = _HEADER_PATTERN.fullmatch(line.strip())
        if match is None:
            raise InputError(
                f'{source} produces an invalid HTTP header. Use the form "Name: value", on one '
                "line and in printable ASCII."
            )
        headers[match[1].lower()] = match[2]
    return headers


def _try_split_url(url: str) -> SplitResult | None:
    try:
        parts = urlsplit(url)
        # An invalid port is usually the prefix of a password with an unescaped "/" or "#".
        _ = parts.port
    except ValueError:
        return None
    return parts


def _parse_query(url: SplitResult) -> list[tuple[str, str | None]]:
    """Return each undecoded `name=value` parameter with its secret part, or None if public."""
    parameters = []
    for parameter in filter(None, url.query.split("&")):
        name, _, value = parameter.partition("=")
        # An API key without a parameter name may end in base64 padding.
        secret = value if value.strip("=") else parameter
        parameters.append((parameter, None if name in _PUBLIC_PARAMETERS else secret))
    return parameters


def _list_encodings(secret: str) -> set[str]:
    decoded = {secret, unquote(secret), unquote_plus(secret)}
    escaped = {json.dumps(text)[1:-1] for text in decoded} | {repr(text)[1:-1] for text in decoded}
    slash_escaped = {text.replace("/", "\\/") for text in escaped}
    return decoded | escaped | slash_escaped | {quote(text, safe="") for text in decoded}
