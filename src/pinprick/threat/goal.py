"""How the deployed model's output becomes a decision, and which decisions the attacker seeks."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, field_validator, model_validator

from pinprick.errors import InputError
from pinprick.imports import import_object
from pinprick.labels import Label

_TOP_K = re.compile(r"top-([1-9][0-9]{0,8})")


@dataclass(frozen=True)
class Goal:
    """The part of the criterion that all images of a run share."""

    top_k: int = 1
    forces_abstention: bool = False
    function_name: str | None = None
    function_fingerprint: str | None = None
    threshold: float | None = None
    """Class 1 of a binary model is predicted at or above this."""
    min_confidence: float | None = None
    abstain_labels: tuple[str, ...] = ()
    abstain_classes: tuple[Label, ...] = ()
    """`abstain_labels` as parsed labels. The clean pass sets it."""
    function: Annotated[Any, Field(exclude=True)] = field(default=None, compare=False, repr=False)
    """The user's criterion. It is not saved, so opening a run never executes code."""

    @property
    def name(self) -> str:
        """The value of the option `criterion`."""
        return self.function_name or ("abstain" if self.forces_abstention else f"top-{self.top_k}")

    @cached_property
    def declares_abstention(self) -> bool:
        return bool(self.abstain_labels) or self.min_confidence is not None

    @cached_property
    def is_argmax(self) -> bool:
        """Whether the goal is only a change of the highest score."""
        return self == Goal()

    @property
    def is_probability_threshold(self) -> bool:
        """Otherwise `threshold` is compared with a raw score, such as a logit."""
        return self.threshold is not None and 0 < self.threshold < 1

    def list_options(self) -> dict[str, Any]:
        return {
            "criterion": self.name,
            "threshold": self.threshold,
            "min_confidence": self.min_confidence,
            "abstain_labels": list(self.abstain_labels),
        }

    def check_compatibility(self, is_targeted: bool, access: str, has_scores: bool) -> None:
        if is_targeted and (self.forces_abstention or self.function_name):
            raise InputError(
                f"criterion={self.name!r} defines the goal, so targets has no effect. Leave out "
                "targets or criterion."
            )
        options = self.list_options() | {"criterion": self.name if self.top_k > 1 else None}
        for name in ("criterion", "threshold", "min_confidence"):
            if options[name] is not None and not has_scores:
                raise InputError(
                    f"{name}={options[name]!r} needs scores, but the model returns labels only, or "
                    f"output='labels' is set. Return scores, or leave out {name}."
                )
        if self.top_k > 1 and access == "label":
            raise InputError(
                f"criterion={self.name!r} needs the ranking of the classes, which access='label' "
                "withholds. Use access='scores'."
            )


class GoalOptions(BaseModel):
    """The settings that define a `Goal`."""

    criterion: Any = "top-1"
    threshold: float | None = None
    min_confidence: Annotated[float, Field(gt=0, lt=1)] | None = None
    abstain_labels: tuple[str, ...] = ()

    @field_validator("criterion")
    @classmethod
    def _parse_criterion(cls, value: Any) -> Any:
        if isinstance(value, str) and ":" in value:
            value = import_object(value)
        if (
            value is None
            or callable(value)
            or (isinstance(value, str) and (value == "abstain" or _TOP_K.fullmatch(value)))
        ):
            return value
        raise ValueError("use 'top-K', such as 'top-3', 'abstain', a function or file.py:function")

    @field_validator("abstain_labels", mode="before")
    @classmethod
    def _parse_abstain_labels(cls, value: Any) -> Any:
        if isinstance(value, str):
            value = [label.strip() for label in value.split(",")]
        value = value.tolist() if hasattr(value, "tolist") else value
        labels = value if isinstance(value, list | tuple | set | frozenset) else [value]
        labels = [label.item() if hasattr(label, "item") else label for label in labels]
        if not all(label is None or type(label) in (int, str) for label in labels):
            raise ValueError("list integers or strings, such as ['unsure', -1]")
        # None in a list stands for the empty reply.
        names = {"" if label is None else str(label) for label in labels}
        return () if value is None else tuple(sorted(names))

    @model_validator(mode="after")
    def _check_single_cutoff(self) -> Self:
        if self.threshold is not None and self.min_confidence is not None:
            raise ValueError(
                f"threshold={self.threshold:g} decides every score, and min_confidence="
                f"{self.min_confidence:g} leaves some undecided. Give one of them"
            )
        return self

    def create_goal(self, fingerprint_function: Callable[[Any], str]) -> Goal:
        fields: dict[str, Any] = {"forces_abstention": self.criterion == "abstain"}
        if callable(function := self.criterion):
            fields |= {
                "function": function,
                "function_name": getattr(function, "__name__", type(function).__name__),
                "function_fingerprint": fingerprint_function(function),
            }
        elif match := _TOP_K.fullmatch(self.criterion or ""):
            fields["top_k"] = int(match[1])
        return Goal(
            threshold=self.threshold,
            min_confidence=self.min_confidence,
            abstain_labels=self.abstain_labels,
            **fields,
        )
