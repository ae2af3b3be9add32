"""Reads the label or scores in a response whose schema no protocol fixes."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import jmespath

from pinprick.errors import InputError, ModelError
from pinprick.labels import is_empty_reply
from pinprick.models.outputs import parse_ranked_scores
from pinprick.models.remote.client import HttpClient, HttpResponse
from pinprick.models.remote.options import EndpointOptions

_LABEL_KEYS = ("label", "class", "class_name", "name")
_SCORE_KEYS = ("score", "confidence", "probability")
# An object with one of these keys is a prediction record, not a mapping from class to score.
_RECORD_KEYS = {"class", "id", "index", "label", "prediction", *_SCORE_KEYS}


class ReplyReader:
    def __init__(
        self, client: HttpClient, options: EndpointOptions, default_path: str = "@"
    ) -> None:
        self._client = client
        self.path = options.reply_path or default_path
        self._record_keys = _RECORD_KEYS - {name.lower() for name in options.class_names}
        try:
            self._expression = jmespath.compile(self.path)
        except ValueError:
            raise InputError(
                f"--reply-path {self.path!r} is not a valid JMESPath expression. Use the form "
                'result[0].label, with double quotes around a key such as "top-class".'
            ) from None

    def read_response(self, response: HttpResponse) -> Any:
        """Return one image's output, in the format of a local model. None is an abstention."""
        try:
            document = self._client.parse_json(response.body)
        except ModelError:
            is_text = response.headers.get("content-type", "").startswith("text/plain")
            if not (is_text and self.path == "@"):
                raise
            document = response.body.decode().strip()
        return self.read_document(document, response.body)

    def read_document(self, document: Any, body: bytes) -> Any:
        """Like `read_response`, for parsed JSON. `body` is quoted in the error message."""
        value = self._expression.search(document)
        if value is None and self._is_abstention(document):
            return None
        if value is not None and (outputs := self._convert_value(value)):
            return outputs[0]
        raise ModelError(
            f"--reply-path {self.path} selects neither a label nor scores in the response from "
            f"{self._client.redacted_url}: {self._client.sanitize_text(body)}"
        )

    def _is_abstention(self, document: Any) -> bool:
        """JMESPath gives null for a null on the path, but also for an error's missing field."""
        document = _replace_nulls(document)
        ends = [match.start() for match in re.finditer(r"[.\[|]|$", self.path)]
        for prefix in (self.path[:end] or "@" for end in (0, *ends)):
            with suppress(ValueError):
                if jmespath.search(prefix, document) == []:
                    return True
        return False

    def _convert_value(self, value: Any) -> Sequence[Any]:
        """Return a list of the one output, or an empty list if `value` is not an output."""
        if is_empty_reply(value):
            return [None]
        if isinstance(value, str | int | float):
            return [value]
        if isinstance(value, dict):
            return self._convert_object(value)
        if all(entries := list(map(_parse_entry, value))):
            return [parse_ranked_scores(entries)]
        if all(map(_is_number, value)):
            # JavaScript serializes 1.0 as 1, so integers in a list are scores too.
            is_class_id = len(value) == 1 and isinstance(value[0], int) and value[0] > 1
            return [] if is_class_id else [[float(score) for score in value]]
        # A batch of one image.
        return self._convert_value(value[0]) if len(value) == 1 and value != [None] else []

    def _convert_object(self, value: dict[str, Any]) -> Sequence[Any]:
        if value.keys() == {"label", "score"} and (entry := _parse_entry(value)):
            return [parse_ranked_scores([entry])]
        if self._record_keys & {key.lower() for key in value}:
            return []
        scores = {
            name: _get_first_field(item, _SCORE_KEYS) if isinstance(item, dict) else item
            for name, item in value.items()
        }
        return [scores] if all(map(_is_number, scores.values())) else []


def _replace_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _replace_nulls(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_replace_nulls, value))
    return [] if value is None else value


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _get_first_field(record: dict[str, Any], keys: Sequence[str]) -> Any:
    return next((record[key] for key in keys if key in record), None)


def _parse_entry(entry: object) -> dict[str, Any]:
    """Return the `label` and `score` of one class in a ranking, or {} if it lacks either."""
    if not isinstance(entry, dict):
        return {}
    label, score = _get_first_field(entry, _LABEL_KEYS), _get_first_field(entry, _SCORE_KEYS)
    return {} if None in (label, score) else {"label": label, "score": score}
