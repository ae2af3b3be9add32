"""A user's JSON request body, with placeholders for the image."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import orjson

from pinprick.errors import InputError

TENSOR_PLACEHOLDERS = {"${tensor}", "${tensor[0]}"}

_PLACEHOLDER = re.compile(r"\$\{(?:image_base64|image_data_uri|tensor|tensor\[0\])\}")
_STRING_OR_PLACEHOLDER = re.compile(rf'"(?:[^"\\]|\\.)*+"|({_PLACEHOLDER.pattern})')
_SECRET_KEY = re.compile("key|token$|secret|auth|passw|credential|signature", re.IGNORECASE)
_PROMPT_KEYS = {"messages", "contents", "prompt", "text"}
_MAX_FILE_BYTES = 32_000_000


class RequestTemplate:
    """Its values may be credentials, so no error message quotes them."""

    def __init__(self, source: Any) -> None:
        """`source` is the path of a JSON file, or the body itself as a dict."""
        if isinstance(source, str | os.PathLike):
            name, body = _read_file(source)
        elif isinstance(source, dict):
            name, body = "request_template", source
        else:
            raise InputError(
                f"request_template is a {type(source).__name__}. Pass a file path or a dict."
            )
        try:
            self.identity = orjson.dumps(body, option=orjson.OPT_SORT_KEYS)
            """The content for fingerprints, independent of whitespace and key order."""
        except TypeError as error:
            raise InputError(f"{name} cannot be sent as JSON: {error}.") from None
        self._body = body
        self._fields = list(_iter_fields(body))
        self.placeholders = {
            placeholder for _, text in self._fields for placeholder in _PLACEHOLDER.findall(text)
        }
        self.has_tensor = bool(self.placeholders & TENSOR_PLACEHOLDERS)
        self.has_prompt = _contains_key(body, _PROMPT_KEYS)
        self._check_placeholders(name)

    def render_body(self, values: Mapping[str, Any]) -> bytes:
        """`values` maps each placeholder to a string or an array."""

        def substitute_values(node: Any) -> Any:
            if isinstance(node, dict):
                return {key: substitute_values(item) for key, item in node.items()}
            if isinstance(node, list | tuple):
                return list(map(substitute_values, node))
            if not isinstance(node, str):
                return node
            if node in values:
                return values[node]
            return _PLACEHOLDER.sub(lambda match: values[match[0]], node)

        return orjson.dumps(substitute_values(self._body), option=orjson.OPT_SERIALIZE_NUMPY)

    def list_secrets(self) -> list[str]:
        """The values that may be credentials. The single words of a prompt are not among them."""
        secrets = []
        for key, value in self._fields:
            for text in filter(None, _PLACEHOLDER.split(value)):
                if len(text) >= 8 or _SECRET_KEY.search(key):
                    secrets += [text, *re.findall(r"(?=[^\s=&:]*\d)[^\s;,=&:\"]{8,}", text)]
                    secrets += re.findall(r"[\w+/-]{16,}", text)
        return secrets

    def _check_placeholders(self, name: str) -> None:
        if not self.placeholders:
            raise InputError(
                f"{name} has no placeholder for the image. Set a JSON value to "
                '"${image_base64}", "${image_data_uri}" or "${tensor}".'
            )
        if self.has_tensor and self.placeholders - TENSOR_PLACEHOLDERS:
            raise InputError(f"{name} has both ${{tensor}} and an image file. Remove one.")
        if self.has_tensor and any(
            _PLACEHOLDER.search(text) and text not in TENSOR_PLACEHOLDERS
            for _, text in self._fields
        ):
            raise InputError(
                f"{name} has ${{tensor}} inside a longer string. It is a JSON array, so it must "
                "be a whole value."
            )


def _read_file(source: str | os.PathLike[str]) -> tuple[str, Any]:
    """Return the file's name for messages, and its JSON. Placeholders may be unquoted."""
    if re.search(r'["{\n]', os.fspath(source)) and not os.path.isfile(source):  # noqa: PTH113
        raise InputError("request_template takes a file path, not JSON text. Save it to a file.")
    path = Path(source).expanduser()
    name = f"request_template='{path}'"
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
        if len(data) > _MAX_FILE_BYTES:
            raise InputError(f"{name} is over the limit of {_MAX_FILE_BYTES:,} bytes.")
        text = data.decode(json.detect_encoding(data))
        quoted = _STRING_OR_PLACEHOLDER.sub(lambda m: f'"{m[1]}"' if m[1] else m[0], text)
        return name, orjson.loads(quoted)
    except OSError as error:
        message = f"Could not read {name}: {error.strerror}. Check the path."
    except UnicodeDecodeError as error:
        message = f"{name}: byte {error.start} is not valid UTF-8. Save it as UTF-8."
    except orjson.JSONDecodeError as error:
        message = f"{name}: line {error.lineno} is not valid JSON ({error.msg}). Correct it."
    # Raised outside `except`, because those exceptions hold the file's content.
    raise InputError(message)


def _iter_fields(node: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Yield each string or number as text, with the key of its nearest enclosing object."""
    if isinstance(node, dict):
        for name, item in node.items():
            yield from _iter_fields(item, name)
    elif isinstance(node, list | tuple):
        for item in node:
            yield from _iter_fields(item, key)
    elif type(node) in (str, int):
        yield key, str(node)


def _contains_key(node: Any, keys: set[str]) -> bool:
    if isinstance(node, dict):
        return not keys.isdisjoint(node) or _contains_key(list(node.values()), keys)
    return isinstance(node, list | tuple) and any(_contains_key(item, keys) for item in node)
