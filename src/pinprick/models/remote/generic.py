"""Any HTTP API, described by the request options or by a request template."""

from typing import Any

from pinprick.errors import InputError, ModelError
from pinprick.models.options import ModelOptions
from pinprick.models.remote.base import (
    FileEndpoint,
    InputMetadata,
    TensorEndpoint,
    resolve_input_format,
)
from pinprick.models.remote.client import JSON_HEADERS, BadRequestError, HttpClient, HttpResponse
from pinprick.models.remote.free_text import FreeTextMatcher
from pinprick.models.remote.options import EndpointOptions
from pinprick.models.remote.replies import ReplyReader
from pinprick.models.remote.template import RequestTemplate
from pinprick.pixels import Pixels

_CHAT_REPLY_PATH = "choices[0].message.content"
_REPLY_PATH_HINT = (
    "--reply-path to the label or scores in its JSON response, such as result[0].label (@ is the "
    "whole response)."
)


class FieldEndpoint(FileEndpoint):
    """Sends the image file as the whole body, or in one field."""

    runtime = "HTTP API"
    protocol_options = ("request_field", "request_format", "reply_path")

    def __init__(
        self, client: HttpClient, endpoint_options: EndpointOptions, model_options: ModelOptions
    ) -> None:
        request_field, reply_path = endpoint_options.request_field, endpoint_options.reply_path
        if reply_path is None:
            raise InputError(
                f"Cannot detect the protocol of {client.redacted_url}. Set --protocol to oip, "
                "tf-serving, mlflow, gradio, bentoml or huggingface. For any other API that takes "
                f"an image file, set {_REPLY_PATH_HINT}"
            )
        if endpoint_options.request_format == "json" and request_field is None:
            raise InputError(
                "--request-format json requires --request-field. Set it to the JSON field that "
                "contains the image."
            )
        if endpoint_options.request_format == "base64" and request_field is not None:
            raise InputError(
                f"--request-field {request_field} has no effect with --request-format base64, "
                "which sends the image as the whole body. Remove it, or use --request-format json."
            )
        self._reader = ReplyReader(client, endpoint_options)
        super().__init__(client, endpoint_options, model_options, request_field, reply_path)

    def _run_inference(self, batch: Pixels) -> Any:
        (image,) = batch
        try:
            response = self._post_image(image)
        except BadRequestError as error:
            raise ModelError(
                f"{error} The image was sent as {self._format_description}. If the server expects "
                "another format, set --request-field and --request-format, or --image-format jpeg."
            ) from None
        return [self._reader.read_response(response)]

    @property
    def _format_description(self) -> str:
        options = self._options
        if options.request_field is not None:
            return f"the {options.request_format} field {options.request_field!r}"
        encoding = "base64" if options.request_format == "base64" else "raw"
        return f"a {encoding} {options.image_format.upper()} request body"

    def _post_image(self, image: Pixels) -> HttpResponse:
        client, encoder, field = self._client, self._encoder, self._options.request_field
        if self._options.request_format == "base64":
            headers = {"content-type": client.content_type or "application/x-www-form-urlencoded"}
            return client.post_request(client.path, headers, content=encoder.encode_base64(image))
        if field is None:
            headers = {"content-type": client.content_type or encoder.media_type}
            return client.post_request(client.path, headers, content=encoder.encode_file(image))
        if self._options.request_format == "multipart":
            return client.post_request(client.path, {}, files={field: encoder.encode_part(image)})
        request: Any = encoder.encode_base64(image)
        for key in reversed(field.replace("[0]", ".[0]").split(".")):
            request = [request] if key == "[0]" else {key: request}
        return client.post_json(client.path, request)


class TemplateEndpoint(TensorEndpoint):
    runtime = "HTTP API"
    protocol_options = ("request_template", "reply_path", "input_shape", "input_dtype")

    def __init__(
        self, client: HttpClient, endpoint_options: EndpointOptions, model_options: ModelOptions
    ) -> None:
        if endpoint_options.request_template is None:
            raise InputError("--protocol template requires --request-template FILE.")
        self._template = template = RequestTemplate(endpoint_options.request_template)
        class_names = endpoint_options.class_names
        client.credentials.add_secrets(set(template.list_secrets()) - set(class_names))
        is_chat = client.path.rstrip("/").endswith("/chat/completions")
        if endpoint_options.reply_path is None and not is_chat:
            raise InputError(f"--request-template requires {_REPLY_PATH_HINT}")
        if template.has_prompt and not class_names:
            raise InputError(
                'request_template holds a prompt, and "Cat." and "a cat" must not count as two '
                "labels. Set --classes to the list that the replies are matched to."
            )
        dtype = endpoint_options.input_dtype
        if dtype is not None and (dtype == "png" or not template.has_tensor):
            raise InputError(
                f"input_dtype={dtype!r} does not apply to the placeholder "
                f"{min(template.placeholders)}. Remove the option."
            )
        self._reader = ReplyReader(client, endpoint_options, _CHAT_REPLY_PATH)
        self._matcher = FreeTextMatcher(class_names) if class_names else None
        metadata = InputMetadata(dtype="float32" if template.has_tensor else "png")
        input_format = resolve_input_format(
            client.redacted_url, [metadata], endpoint_options, model_options
        )
        super().__init__(
            client, endpoint_options, input_format, template.identity, self._reader.path
        )
        self.max_batch_size = 1

    def _run_inference(self, batch: Pixels) -> Any:
        values: dict[str, Any]
        if self._template.has_tensor:
            tensor = self._input_format.build_tensor(batch)
            values = {"${tensor}": tensor, "${tensor[0]}": tensor[0]}
        else:
            text = self._encoder.encode_base64(batch[0])
            values = {
                "${image_base64}": text,
                "${image_data_uri}": self._encoder.data_uri_prefix + text,
            }
        body = self._template.render_body(values)
        response = self._client.post_request(self._client.path, JSON_HEADERS, content=body)
        output = self._reader.read_response(response)
        return [self._match_text(output) if isinstance(output, str) else output]

    def _match_text(self, text: str) -> str:
        if self._matcher is None:
            return text
        names = self._matcher.find_classes(text)
        if len(names) == 1:
            return min(names)
        # The engine reads this as a declared abstention or as an error. The prefix keeps its own,
        # more lenient, lookup from reading the text as an index or as one of several synonyms.
        text = self._client.sanitize_text(text)
        is_misreadable = names or text.isdecimal()
        return f"ambiguous: {text}" if is_misreadable else text
