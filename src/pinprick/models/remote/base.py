"""The base classes of the protocol adapters, and the input format of tensor endpoints."""

import base64
import re
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pinprick.errors import InputError, InvalidReplyError, ModelError
from pinprick.jpeg import encode_jpeg
from pinprick.labels import Reply
from pinprick.models.base import Model
from pinprick.models.fingerprints import compute_fingerprint
from pinprick.models.onnx.signature import find_score_output, parse_input_spec
from pinprick.models.options import ModelOptions
from pinprick.models.outputs import OutputConverter
from pinprick.models.preprocessing import TRANSFORM_OPTIONS, InputTransform
from pinprick.models.remote.client import HttpClient
from pinprick.models.remote.options import EndpointOptions
from pinprick.pixels import InputSize, Pixels, encode_png

SCHEMA_ERRORS = (AttributeError, LookupError, OverflowError, TypeError, ValueError)
"""The exceptions raised by reading JSON that does not match the protocol's schema."""
TENSOR_OPTIONS = ("input_name", "input_shape", "input_dtype", "output_name")

_PIXEL_DTYPES = ("uint8", "float16", "float32", "float64")


class ImageEncoder:
    """Encodes one image as a file, in each form that a request may carry."""

    def __init__(self, image_format: str) -> None:
        self.encode_file = encode_jpeg if image_format == "jpeg" else encode_png
        self.media_type = f"image/{image_format}"
        self.data_uri_prefix = f"data:{self.media_type};base64,"
        self._file_name = "image.jpg" if image_format == "jpeg" else "image.png"

    def encode_base64(self, image: Pixels) -> str:
        return base64.b64encode(self.encode_file(image)).decode()

    def encode_part(self, image: Pixels) -> tuple[str, bytes, str]:
        """Return the name, content and media type of a file in a multipart form."""
        return self._file_name, self.encode_file(image), self.media_type


class Endpoint(Model):
    is_remote = True
    protocol_options: ClassVar[tuple[str, ...]]
    """The protocol-specific fields of `EndpointOptions` that this adapter accepts."""

    def __init__(
        self, client: HttpClient, options: EndpointOptions, *fingerprint_parts: object
    ) -> None:
        """`fingerprint_parts` are the values, other than the URL, that affect the predictions."""
        self._client, self._options = client, options
        self._parse_output = OutputConverter()
        self._encoder = ImageEncoder(options.image_format)
        self._class_names = set(options.class_names)
        self.name = client.redacted_url
        if options.image_format == "jpeg":
            self.runtime += " (JPEG)"
        self.fingerprint = compute_fingerprint(self.name, self.runtime, *fingerprint_parts)
        self.concurrency = options.concurrency

    @abstractmethod
    def _run_inference(self, batch: Pixels) -> Any:
        """Send one request, and return the output in the format of a local model."""

    def predict_batch(self, batch: Pixels) -> Sequence[Reply]:
        try:
            output = self._run_inference(batch)
        except SCHEMA_ERRORS as error:
            reason = f"It does not match the {self.runtime} schema: {error!r}"
        else:
            self._client.startup.record_prediction()
            try:
                return self._check_no_credentials(self._parse_output(output, batch.shape))
            except (ModelError, OverflowError) as error:
                reason = str(error)
        raise InvalidReplyError(
            f"Invalid response from {self.name}. {self._client.sanitize_text(reason)}"
        )

    def close(self) -> None:
        self._client.close()

    def _check_no_credentials(self, replies: Sequence[Reply]) -> Sequence[Reply]:
        """Reject labels that contain a credential, because labels are saved with the run."""
        for reply in replies if isinstance(replies, list) else ():
            labels = {reply} if isinstance(reply, str) else reply if isinstance(reply, dict) else {}
            unlisted = "\n".join(set(labels) - self._class_names)
            if self._client.credentials.contains_token(unlisted):
                raise ModelError(
                    "A label contains a request header value, a URL query value or a value of "
                    "the request template. If it is a class, list it in --classes."
                )
        return replies


class FileEndpoint(Endpoint):
    """Takes one image file per request."""

    max_batch_size = 1
    requires_uint8 = True

    def __init__(
        self,
        client: HttpClient,
        endpoint_options: EndpointOptions,
        model_options: ModelOptions,
        *fingerprint_parts: object,
    ) -> None:
        model_options.reject_options(
            *TRANSFORM_OPTIONS, reason=f"{client.redacted_url} takes image files"
        )
        super().__init__(client, endpoint_options, *fingerprint_parts)


class InputMetadata(NamedTuple):
    """One input tensor, as the server declares it."""

    name: str | None = None
    dtype: str = "float32"
    """A NumPy dtype name, or "png" for byte strings."""
    shape: Sequence[int] | None = None
    """-1 is a dynamic dimension."""


@dataclass(frozen=True)
class InputFormat:
    name: str | None
    transform: InputTransform | None
    """None if each image is sent as an encoded file."""
    size: InputSize
    max_batch_size: int | None
    has_batch_axis: bool = True

    def build_tensor(self, batch: Pixels) -> NDArray[Any]:
        assert self.transform is not None
        tensor = self.transform(batch)
        return tensor if self.has_batch_axis else tensor[0]


class TensorEndpoint(Endpoint):
    def __init__(
        self,
        client: HttpClient,
        options: EndpointOptions,
        input_format: InputFormat,
        *fingerprint_parts: object,
    ) -> None:
        transform_identity = input_format.transform and input_format.transform.identity
        super().__init__(
            client, options, transform_identity, options.output_name, *fingerprint_parts
        )
        self._input_format = input_format
        self.input_size, self.max_batch_size = input_format.size, input_format.max_batch_size
        self.requires_uint8 = (
            input_format.transform is None or input_format.transform.dtype == "uint8"
        )

    def _select_output(self, is_float_by_name: Mapping[str, bool]) -> str:
        output_name = self._options.output_name or find_score_output(is_float_by_name)
        if output_name is None or output_name not in is_float_by_name:
            raise ModelError(
                f"{self.name} has the outputs "
                f"{self._client.sanitize_text(', '.join(is_float_by_name))}. "
                "Set --output-name to the one that contains the class scores or labels."
            )
        return output_name

    def _select_row_output(self, row: Mapping[str, Any]) -> Any:
        """Return the scores or the label among one image's named outputs."""
        is_float = {name: np.asarray(value).dtype.kind == "f" for name, value in row.items()}
        return row[self._select_output(is_float)]


def select_api(client: HttpClient, paths: Sequence[str]) -> str:
    """Return the one of `paths` that the URL names, or the only one below the URL."""
    url_path = client.path.rstrip("/")
    matches = [path for path in paths if path.rstrip("/") == url_path] or [
        path for path in paths if path.startswith(url_path + "/")
    ]
    if len(matches) == 1:
        return matches[0]
    if not paths:
        raise InputError(f"{client.redacted_url} has no API that takes one image. Check the URL.")
    raise InputError(
        f"{client.redacted_url} does not select one API that takes an image. Set the URL's path "
        f"to one of {', '.join(paths)}."
    )


def match_path(client: HttpClient, pattern: re.Pattern[str], suffix: str) -> re.Match[str]:
    if match := pattern.fullmatch(client.path):
        return match
    raise InputError(f"The model URL {client.redacted_url} must end in {suffix} for this protocol.")


def select_input(url: str, inputs: Sequence[InputMetadata], name: str | None) -> InputMetadata:
    input_names = [metadata.name for metadata in inputs]
    if name in input_names:
        return inputs[input_names.index(name)]
    if len(inputs) > 1:
        raise InputError(
            f"{url} has the inputs {input_names}. If only the image input is required, set "
            "--input-name to it. Otherwise describe the request with --request-template."
        )
    return inputs[0] if inputs else InputMetadata()


def resolve_input_format(
    url: str,
    inputs: Sequence[InputMetadata],
    endpoint_options: EndpointOptions,
    model_options: ModelOptions,
    max_batch_size: int | None = None,
) -> InputFormat:
    """Options override metadata. `max_batch_size` is Triton's, where 0 disables batching."""
    metadata = select_input(url, inputs, endpoint_options.input_name)
    name = endpoint_options.input_name or metadata.name
    dtype, input_shape = (
        endpoint_options.input_dtype or metadata.dtype,
        endpoint_options.input_shape,
    )
    if dtype == "png":
        model_options.reject_options(*TRANSFORM_OPTIONS, reason=f"{url} takes image files")
        if input_shape:
            raise InputError(
                f"--input-shape {','.join(map(str, input_shape))} does not apply, because {url} "
                "takes image files. Use --size instead."
            )
        is_single_image = metadata.shape is not None and metadata.shape[0] == 1
        return InputFormat(
            name, None, InputSize(), 1 if is_single_image else max_batch_size or None
        )

    if endpoint_options.is_set("image_format"):
        raise InputError(
            f"image_format={endpoint_options.image_format!r} does not apply, because {url} takes "
            "tensors. Remove the option or, if the input is an image file, set --input-dtype png."
        )
    shape = [-1, *input_shape] if input_shape else metadata.shape or [-1] * 4
    is_image_shape = len(shape) == 3 and (shape[0] == 3 or shape[2] in (1, 3))
    has_batch_axis = not (is_image_shape and (max_batch_size == 0 or shape[0] > 0))
    batch_size, *dimensions = shape if has_batch_axis else [1, *shape]
    if dtype not in _PIXEL_DTYPES or len(dimensions) not in (1, 2, 3):
        raise InputError(
            f"{url} takes dtype {dtype} and shape {list(shape)}; expected a batch of float or "
            "uint8 images. If its metadata is incorrect, set --input-dtype and --input-shape."
        )
    if batch_size > 1:
        raise InputError(
            f"{url} has a fixed batch size of {batch_size}, so padding would cost extra queries. "
            "Serve it with a dynamic batch size or, if the metadata is wrong, set --input-shape."
        )
    transform, size = parse_input_spec(
        [length if length > 0 else None for length in dimensions], dtype, url, model_options
    )
    max_batch_size = 1 if batch_size == 1 else max_batch_size or None
    return InputFormat(name, transform, size, max_batch_size, has_batch_axis)
