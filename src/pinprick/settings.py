"""The settings of a run, validated before anything is loaded or sent."""

from collections.abc import Mapping
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from pinprick.errors import InputError
from pinprick.pixels import UINT8_STEP
from pinprick.threat import NORMS, Access, GoalOptions, NormName, PixelFormat, Threat

RUNTIME_OPTIONS = {"device", "runtime", "precision", "threads"}
"""The model options that depend on the machine; a run saves all the others."""
DEFAULT_LINF_EPS = 8 / 255
_MIN_FLOAT_EPS = 1e-6


class Settings(GoalOptions):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    norm: NormName = "linf"
    eps: PositiveFloat | None = None
    budget: PositiveInt = 1000
    access: Literal["auto", "label", "scores", "gradients"] = "auto"
    pixels: PixelFormat = "uint8"
    minimize: bool = False
    seed: NonNegativeInt = 0
    sample_seed: NonNegativeInt | None = None
    limit: PositiveInt | None = None
    batch_size: PositiveInt | None = None
    out: Path | None = None
    output: Literal["auto", "labels", "logits", "probabilities"] = "auto"
    randomised: bool = False
    allow_low_accuracy: bool = False
    max_queries: PositiveInt | None = None
    rate: PositiveFloat | None = None
    retries: NonNegativeInt = 8
    workers: PositiveInt | None = None
    ray: str | None = None
    fail_under: Annotated[float, Field(ge=0, le=1)] | None = None

    @field_validator("eps", mode="before")
    @classmethod
    def _parse_fraction(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        numerator, slash, denominator = value.partition("/")
        try:
            return float(Fraction(float(numerator)) / Fraction(float(denominator) if slash else 1))
        except (ValueError, ZeroDivisionError, OverflowError):
            raise ValueError("write a number or a fraction, such as 0.03 or 8/255") from None

    @field_validator("output", mode="before")
    @classmethod
    def _reject_output_path(cls, value: Any) -> Any:
        if isinstance(value, Path) or (isinstance(value, str) and not value.isalpha()):
            raise ValueError("it says what the model returns. To save the run there, use --out")
        return value

    @model_validator(mode="after")
    def _check_gradient_access(self) -> Self:
        if self.access == "gradients" and (self.ray or self.workers not in (None, 1)):
            raise ValueError("access='gradients' runs in one process, so leave out workers and ray")
        return self

    @model_validator(mode="after")
    def _check_radius(self) -> Self:
        eps, is_sparse = self.eps, NORMS[self.norm].is_sparse
        unit = "in pixels" if is_sparse else "on the [0, 1] pixel scale"
        if eps is None:
            if self.minimize and self.fail_under is not None:
                raise ValueError("fail_under tests robust accuracy at a radius, so give an eps")
            if not self.minimize and self.norm != "linf":
                raise ValueError(
                    f"the {self.norm} norm has no default radius. Give an eps {unit}, or use "
                    "minimize to find one"
                )
        elif is_sparse:
            if not eps.is_integer():
                meaning = "number of changed pixels" if self.norm == "l0" else "side in pixels"
                raise ValueError(
                    f"eps={eps:g} is not an integer. Under norm={self.norm!r}, eps is the {meaning}"
                )
        elif self.norm == "linf" and eps >= 1:
            raise ValueError(
                f"eps={eps:g} allows any image at all, since pixels run from 0 to 1. "
                f"For {eps:g} levels out of 255, write {eps:g}/255"
            )
        elif self.pixels == "uint8" and eps * 255 + 1e-4 < 1:
            raise ValueError(
                f"eps={eps:g} permits no change to an 8-bit image. "
                f"Use at least 1/255 ({UINT8_STEP:.5f}), or float pixels"
            )
        elif eps < _MIN_FLOAT_EPS:
            raise ValueError(
                f"eps={eps:g} is lost in the rounding of float32 pixels. "
                f"Use at least {_MIN_FLOAT_EPS:g}"
            )
        return self

    def get_sample_seed(self) -> int:
        return self.seed if self.sample_seed is None else self.sample_seed

    def check_image_size(self, height: int, width: int) -> None:
        max_eps = {"l0": height * width, "patch": min(height, width)}.get(self.norm)
        if self.eps and max_eps and self.eps > max_eps:
            raise InputError(
                f"eps={self.eps:g} does not fit images attacked at {height}x{width}. Under "
                f"norm={self.norm!r}, use at most {max_eps}."
            )

    def resolve_access(self, has_scores: bool) -> Access:
        if self.access != "auto":
            return self.access
        return "scores" if has_scores else "label"

    def create_threat(self, targeted: bool, access: Access, bit_depth: int | None) -> Threat:
        eps = DEFAULT_LINF_EPS if self.eps is None and not self.minimize else self.eps
        pixels = "float" if bit_depth else self.pixels
        return Threat(self.norm, eps, targeted, access, pixels, self.minimize, bit_depth)


def parse_options[Group: BaseModel](group: type[Group], keywords: Mapping[str, Any]) -> Group:
    """Validate those `keywords` that are fields of `group`."""
    try:
        return group(**{name: keywords[name] for name in group.model_fields if name in keywords})
    except ValidationError as error:
        details = error.errors()[0]
        problem = details["msg"].removeprefix("Value error, ").rstrip(".")
        if not details["loc"]:
            raise InputError(f"Check the options: {problem}.") from None
        name = str(details["loc"][0])
        value = "" if name == "headers" else f"={keywords[name]!r}"
        raise InputError(f"Check {name}{value}: {problem}.") from None
