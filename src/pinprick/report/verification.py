"""The result of `verify`, with its text and JSON forms."""

from dataclasses import asdict, dataclass
from typing import Any

from pinprick.report.formatting import (
    format_ball,
    format_count,
    format_fraction,
    format_percent_range,
    format_queries,
    format_rate,
)
from pinprick.report.json_summary import serialize_rate
from pinprick.report.text import join_lines, join_paragraphs
from pinprick.runs.run import Run
from pinprick.runs.serialization import to_json_value
from pinprick.stats.intervals import Rate

_MAX_LISTED_FAILURES = 20


@dataclass(frozen=True)
class Failure:
    index: int
    id: str
    reason: str


@dataclass(frozen=True)
class Verification:
    run: Run
    model: str
    failures: list[Failure]
    transfer: Rate | None
    """The transfer rate, over the examples whose original the other model classifies correctly.

    None unless `transfer` was requested.
    """
    queries: int
    labels_changed: bool
    """The predictions for some intact files differ from the recorded labels."""
    replaced: bool
    """`model` was verified as the attacked model, but has a different fingerprint."""

    @property
    def examples(self) -> int:
        return sum(record.status == "fooled" for record in self.run.records)

    @property
    def passed(self) -> bool:
        """An adversarial example that does not transfer is not a failure."""
        return not self.failures

    def to_dict(self) -> dict[str, Any]:
        transfer = self.transfer and {"rate": self.transfer.value, **serialize_rate(self.transfer)}
        return to_json_value(
            {
                "passed": self.passed,
                "examples": self.examples,
                "same_model": self.transfer is None and not self.replaced,
                "transfer": transfer,
                "failures": [asdict(failure) for failure in self.failures],
                "total_queries": self.queries,
            }
        )

    def __str__(self) -> str:
        omitted_count = len(self.failures) - _MAX_LISTED_FAILURES
        return join_paragraphs(
            join_lines([self._describe_outcome()]),
            join_lines(
                f"  {failure.id} (image {failure.index}): {failure.reason}"
                for failure in self.failures[:_MAX_LISTED_FAILURES]
            ),
            f"  ... and {omitted_count:,} more." if omitted_count > 0 else "",
            join_lines(self._describe_transfer()),
            f"Verification used {format_queries(self.queries)}.",
        )

    def _describe_outcome(self) -> str:
        examples = format_count(self.examples, "example")
        if self.failures:
            failed_images = format_count(len(self.failures), "image")
            return f"Failed: {failed_images} did not pass verification, in a run with {examples}."
        if not self.examples:
            return "The run has no adversarial examples to verify. Its originals are intact."
        distance = f"within {format_ball(self.run.header.threat)} of"
        if self.run.header.threat.eps is None:
            distance = "at the recorded distance from"
        if self.transfer is not None:
            return f"The files are intact: {examples}, each {distance} its original."
        qualifier = " in a majority of repeated queries" * self.run.header.randomised
        return (
            f"Verified: {examples}, each {distance} its original and adversarial for "
            f"{self.model}{qualifier}."
        )

    def _describe_transfer(self) -> list[str]:
        if (rate := self.transfer) is None:
            hint = f"If {self.model} is not the model that was attacked, add --transfer."
            warning = (
                f"{self.model} has changed since the run, was loaded with other options, or is "
                "another model: its fingerprint is not the attacked model's."
            )
            return [warning] * self.replaced + [hint] * self.labels_changed
        outcome = "reach their target class on" if self.run.header.threat.targeted else "fool"
        return [
            f"{self.model} is treated as a different model from the attacked one "
            f"({self.run.header.model.name}), so this measures transfer.",
            f"Transfer: {format_rate(rate)} of the adversarial examples {outcome} it "
            f"({format_fraction(rate)} whose original it labels correctly; 95% interval "
            f"{format_percent_range(rate.interval)}).",
        ]
