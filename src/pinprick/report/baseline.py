"""The conclusion, statistics and warnings for one candidate run against the baseline."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from pinprick.report import sections
from pinprick.report.formatting import format_count, format_distance, format_queries
from pinprick.runs.run import Run
from pinprick.runs.schema import Header, Record
from pinprick.stats.paired import McNemarTest, PairedComparison
from pinprick.stats.summary import Summary

_MAX_LISTED_IMAGES = 100
_TASK_FORMATTERS: dict[str, Callable[[Header], str]] = {
    "threat models": lambda header: sections.describe_threat(header.threat),
    "image sizes": lambda header: "x".join(map(str, header.shape)),
    "labels": lambda header: "true labels" if header.has_labels else "the model's predictions",
}


class NamedRun(NamedTuple):
    name: str
    run: Run
    summary: Summary


@dataclass(frozen=True)
class BaselineComparison:
    baseline: NamedRun
    candidate: NamedRun
    paired: PairedComparison

    @property
    def task_differences(self) -> list[str]:
        """Differences in what counts as an adversarial example. Any fails the regression gate."""
        a, b = self.baseline.run.header, self.candidate.run.header
        messages = [
            f"The {setting} differ: {format_setting(a)} versus {format_setting(b)}."
            for setting, format_setting in _TASK_FORMATTERS.items()
            if format_setting(a) != format_setting(b)
        ]
        # Descriptions round their numbers. Two values of eps may allow the same 8-bit levels.
        threats = [replace(h.threat, eps=h.threat.eps and h.threat.limit) for h in (a, b)]
        if not messages and threats[0] != threats[1]:
            messages.append(f"The threat models differ: {a.threat} versus {b.threat}.")
        if mismatch_count := self.paired.mask_mismatch_count:
            messages.append(f"The masks differ for {format_count(mismatch_count, 'shared image')}.")
        if mismatch_count := self.paired.label_mismatch_count:
            messages.append(
                f"The label or target differs for {format_count(mismatch_count, 'shared image')}."
            )
        return messages

    @property
    def confounders(self) -> list[str]:
        """Differences between the runs, other than the one under test, that could affect it."""
        a, b, messages = self.baseline.run.header, self.candidate.run.header, self.task_differences
        budgets = [format_queries(header.budget * len(header.attacks)) for header in (a, b)]
        if budgets[0] != budgets[1]:
            messages.append(f"The budgets differ: {budgets[0]} versus {budgets[1]}.")
        kinds = [
            run.summary.overall.outcomes.search_kind for run in (self.baseline, self.candidate)
        ]
        if a.threat == b.threat and kinds[0] != kinds[1]:
            messages.append("Only one of the runs includes the gate's untargeted attack.")
        if not self.paired.is_same_model and not self._is_same_attack:
            messages.append("Both the models and the attacks differ.")
        return messages

    @property
    def warnings(self) -> list[str]:
        messages, shared_count = self.confounders, self.paired.shared_image_count
        image_counts = self.baseline.summary.image_count, self.candidate.summary.image_count
        if shared_count < max(image_counts):
            seeds = {run.header.get_sample_seed() for _, run, _ in (self.baseline, self.candidate)}
            messages.append(
                f"The images differ: of {image_counts[0]:,} and {image_counts[1]:,}, "
                f"{shared_count:,} are shared. The paired statistics use only those."
                + " Give the runs one --sample-seed."
                * (len(seeds) > 1)
            )
        if mismatch_count := self.paired.pixel_mismatch_count:
            messages.append(
                f"{format_count(mismatch_count, 'image')} matched by name only: the pixels differ, "
                "as when the models resize their inputs differently."
            )
        messages += [
            f"{name} also used adversarial examples from other runs."
            for name, run, summary in (self.baseline, self.candidate)
            if run.header.known_examples or summary.inherited_count
        ]
        messages += [
            f"{named_run.name} is incomplete: the test excludes its "
            f"{format_count(named_run.summary.unfinished_count, 'unfinished image')}."
            for named_run in (self.baseline, self.candidate)
            if not named_run.summary.complete
        ]
        return messages

    @property
    def conclusion(self) -> str:
        test, baseline, candidate = self.paired.test, self.baseline.name, self.candidate.name
        if test is None:
            return (
                f"{candidate} cannot be tested against {baseline}: no finished image is comparable."
            )
        if not test.is_significant:
            return self._describe_tie()
        higher, lower = (candidate, baseline) if test.difference > 0 else (baseline, candidate)
        if self.confounders:
            return f"{higher} has higher measured robustness than {lower}, but the settings differ."
        if not self._is_same_attack:
            return f"The attack in {lower} is stronger than the one in {higher}, on the same model."
        if self.paired.is_same_model:
            return f"{higher} has higher measured robustness than {lower} against this attack."
        return f"{higher} is more robust than {lower} against this attack."

    @property
    def statistics(self) -> list[str]:
        test, ratio = self.paired.test, self.paired.cost_ratio
        lines = [] if test is None else list(self._describe_test(test))
        if ratio.pair_count > 1:
            lines.append(
                f"Mean cost in {self.candidate.name} is {ratio.value:.2f} times that in "
                f"{self.baseline.name} (95% interval {ratio.interval[0]:.2f} to "
                f"{ratio.interval[1]:.2f}), over {format_count(ratio.pair_count, 'image')} "
                "attacked in both."
            )
        return lines

    @property
    def regression_table(self) -> sections.Table:
        """The first of the images on which only the candidate failed."""
        run, records = self.candidate.run, self.paired.regressed_records
        rows = [
            [
                record.id,
                "" if record.label is None else run.get_class_name(record.label),
                self._describe_failure(record),
            ]
            for record in records[:_MAX_LISTED_IMAGES]
        ]
        if omitted_count := len(records) - len(rows):
            rows.append([f"{omitted_count:,} more", "", "listed by --json"])
        return sections.Table(["Regressed image", "Class", f"In {self.candidate.name}"], rows)

    def to_dict(self) -> dict[str, Any]:
        test, ratio = self.paired.test, self.paired.cost_ratio
        return {
            "baseline": self.baseline.name,
            "run": self.candidate.name,
            "answer": self.conclusion,
            "shared_images": self.paired.shared_image_count,
            "measure": self.paired.measure,
            "test": test and _serialize_test(test),
            "regressed_images": [record.id for record in self.paired.regressed_records],
            "mean_cost_ratio": {
                "value": ratio.value,
                "interval": ratio.interval,
                "images": ratio.pair_count,
            },
            "warnings": self.warnings,
        }

    @property
    def _is_same_attack(self) -> bool:
        a, b = self.baseline.run.header, self.candidate.run.header
        return (a.attacks, a.surrogates, a.search_on) == (b.attacks, b.surrogates, b.search_on)

    def _describe_failure(self, record: Record) -> str:
        run = self.candidate.run
        if record.status == "wrong_when_clean" and record.prediction is not None:
            return f"{run.get_class_name(record.prediction)} when clean"
        attempt = record.closest if record.status == "fooled" else None
        if attempt is None or attempt.label is None or attempt.distance is None:
            return "misclassified within eps"
        distance = format_distance(attempt.distance, run.header.threat)
        return f"{run.get_class_name(attempt.label)} at {distance}"

    def _describe_tie(self) -> str:
        """Two attacks with equal success rates may still differ in mean cost."""
        baseline, candidate = self.baseline.name, self.candidate.name
        if self.confounders:
            return (
                f"No significant difference between {candidate} and {baseline}, but the settings "
                "differ."
            )
        if self._is_same_attack:
            return f"No significant difference in robustness between {candidate} and {baseline}."
        low, high = self.paired.cost_ratio.interval
        if low > 1 or high < 1:
            low_cost, high_cost = (baseline, candidate) if low > 1 else (candidate, baseline)
            return f"The attack in {low_cost} needs fewer queries than the one in {high_cost}."
        return f"No significant difference between the attacks in {candidate} and {baseline}."

    def _describe_test(self, test: McNemarTest) -> Iterator[str]:
        baseline, candidate = self.baseline.name, self.candidate.name
        outcome, metric = "needed a larger perturbation in", "that proportion"
        if self.paired.measure == "survival":
            outcome = "remained correct only in"
            # Under different settings, the two runs do not measure one quantity.
            metric = metric if self.confounders else self.candidate.summary.robust_metric_name
        yield (
            f"Of {format_count(test.pair_count, 'shared image')}, {test.second_only_count:,} "
            f"{outcome} {candidate} and {test.first_only_count:,} {outcome} {baseline}."
        )
        low, high = test.interval
        p_value = "p < 0.0001" if test.p_value < 1e-4 else f"p = {test.p_value:.2g}"
        yield (
            f"From {baseline} to {candidate}, {metric} changes by {100 * test.difference:+.1f} "
            f"percentage points (95% interval {100 * low:+.1f} to {100 * high:+.1f}; exact "
            f"McNemar {p_value})."
        )


def _serialize_test(test: McNemarTest) -> dict[str, Any]:
    return {
        "images": test.pair_count,
        "only_first": test.first_only_count,
        "only_second": test.second_only_count,
        "difference": test.difference,
        "interval": test.interval,
        "p_value": test.p_value,
        "clear": test.is_significant,
    }
