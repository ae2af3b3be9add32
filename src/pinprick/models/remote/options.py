"""The options of a model served over HTTP."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt, SecretStr

type ProtocolName = Literal[
    "oip", "tf-serving", "mlflow", "gradio", "bentoml", "huggingface", "png", "template"
]


def _parse_headers(headers: object) -> list[SecretStr]:
    # Never raises: a validation error would include the token. `Credentials` validates the lines.
    if isinstance(headers, Mapping):
        headers = [f"{name}: {value}" for name, value in headers.items()]
    lines = headers if isinstance(headers, list | tuple) else [] if headers is None else [headers]
    return [line if isinstance(line, SecretStr) else SecretStr(str(line)) for line in lines]


def _parse_shape(shape: object) -> object:
    return shape.replace("x", ",").split(",") if isinstance(shape, str) else shape


def _parse_image_format(name: object) -> object:
    return name.lower().replace("jpg", "jpeg") if isinstance(name, str) else name


class EndpointOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)

    protocol: ProtocolName | None = None
    headers: Annotated[tuple[SecretStr, ...], BeforeValidator(_parse_headers)] = ()
    timeout: float = Field(60.0, gt=0, le=86_400)
    startup_timeout: float = Field(600.0, ge=0, le=86_400)
    concurrency: int = Field(4, ge=1, le=512)
    max_reply_mb: float = Field(32.0, gt=0, le=4096)

    input_name: str | None = None
    input_shape: Annotated[
        Annotated[tuple[PositiveInt, ...], Field(min_length=2, max_length=3)] | None,
        BeforeValidator(_parse_shape),
    ] = None
    input_dtype: Literal["uint8", "float16", "float32", "float64", "png"] | None = None
    output_name: str | None = None
    binary: bool | None = None
    signature: str = "serving_default"
    top_k: PositiveInt = 10
    request_field: str | None = None
    request_format: Literal["multipart", "json", "base64"] = "multipart"
    request_template: Any = Field(None, repr=False)
    """A path, or the JSON body. `RequestTemplate` validates it, without quoting its content."""
    image_format: Annotated[Literal["png", "jpeg"], BeforeValidator(_parse_image_format)] = "png"
    reply_path: str | None = None

    _class_names: tuple[str, ...] = ()

    @property
    def class_names(self) -> tuple[str, ...]:
        """The run's class list, which decides how some replies are read."""
        return self._class_names

    def bind_class_names(self, names: Sequence[str] | None) -> Self:
        options = self.model_copy()
        options._class_names = tuple(names or ())
        return options

    def is_set(self, name: str) -> bool:
        return getattr(self, name) != type(self).model_fields[name].default
