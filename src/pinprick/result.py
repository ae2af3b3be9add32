"""The return values of `evaluate`, `load` and `sweep`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from pinprick.errors import RunStopped
from pinprick.imports import import_optional
from pinprick.labels import Label
from pinprick.pixels import to_float
from pinprick.report.export import build_image_rows, export_examples, write_csv
from pinprick.report.formatting import format_ball, format_distance, format_fraction, format_rate
from pinprick.report.json_summary import build_json_summary
from pinprick.report.junit import Verdict, format_junit
from pinprick.report.text import build_verdict, format_markdown_summary, format_text_summary
from pinprick.report.warnings import collect_model_warnings
from pinprick.runs.run import Run
from pinprick.stats.summary import Gate, summarize_run, validate_gate_threshold

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from pinprick.report.sweep import SweepSummary


class LazyExampleArray:
    """An array of adversarial examples in the input's layout, loaded only when indexed.

    The row of an image without a success holds the clean image.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        # With float pixels, 8-bit clean images are converted so that all rows have one dtype.
        self._stored_dtype = np.uint8 if run.header.threat.pixels == "uint8" else np.float32
        empty_batch = self._load_rows(np.arange(0))
        self.shape: tuple[int, ...] = (len(run.records), *empty_batch.shape[1:])
        self.dtype = empty_batch.dtype
        self.ndim = empty_batch.ndim

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[NDArray[Any]]:
        return (self[row] for row in range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        row_key, *other_keys = key if isinstance(key, tuple) and key else (key,)
        if row_key is Ellipsis or row_key is None or isinstance(row_key, tuple):
            return np.asarray(self)[key]
        rows = np.arange(len(self))[row_key]
        # Basic and advanced indices combine differently with `other_keys`, so preserve the kind.
        batch_indices = np.arange(rows.size).reshape(rows.shape)
        batch_key = slice(None) if isinstance(row_key, slice) else batch_indices
        return self._load_rows(rows.ravel())[batch_key, *other_keys]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self[:], dtype=dtype)

    def __repr__(self) -> str:
        return f"LazyExampleArray(shape={self.shape}, dtype={self.dtype})"

    def _load_rows(self, rows: NDArray[np.intp]) -> NDArray[Any]:
        run, store = self._run, self._run.images
        images = np.empty((len(rows), *run.header.shape), self._stored_dtype)
        for image, row in zip(images, rows, strict=True):
            record = run.records[row]
            load_image = store.load_example if record.status == "fooled" else store.load_original
            pixels = load_image(record.index)
            image[...] = pixels if self._stored_dtype is np.uint8 else to_float(pixels)
        return run.header.layout.restore_images(images)


class Result:
    """The metrics of a run. Every array has one row per evaluated image, in data set order.

    A rate or mean over no images is NaN. `print(result)` prints the text summary.
    """

    def __init__(self, run: Run, fail_under: float | None = None) -> None:
        if fail_under is not None:
            validate_gate_threshold(fail_under, run.header.threat.eps)
        self.run = run
        self.fail_under = fail_under
        self.summary = summarize_run(run)
        self._outcomes = self.summary.overall.outcomes

    @property
    def ids(self) -> list[str]:
        """File names, or row indices."""
        return [record.id for record in self.run.records]

    @property
    def indices(self) -> NDArray[np.int64]:
        """Each image's index in the data set, from which `limit` draws a sample."""
        return np.array(self.run.header.indices, dtype=np.int64)

    @property
    def labels(self) -> NDArray[Any]:
        """The true labels, or the clean predictions if the data is unlabeled."""
        return _to_label_array([record.label for record in self.run.records])

    @property
    def predictions(self) -> NDArray[Any]:
        """The predicted labels of the clean images."""
        return _to_label_array([record.prediction for record in self.run.records])

    @property
    def targets(self) -> NDArray[Any] | None:
        if not self.run.header.threat.targeted:
            return None
        return _to_label_array([record.target for record in self.run.records])

    @property
    def status(self) -> NDArray[np.str_]:
        """One of "fooled", "not_found", "wrong_when_clean", "not_attacked" and "error"."""
        return self._outcomes.status.copy()

    @property
    def complete(self) -> bool:
        return self.summary.complete

    @property
    def clean_correct(self) -> NDArray[np.bool_]:
        return self._outcomes.clean_correct.copy()

    @property
    def success(self) -> NDArray[np.bool_]:
        """Correctly classified, with an adversarial example found within eps and the budget."""
        return self._outcomes.success

    @property
    def queries(self) -> NDArray[np.int64]:
        """Total queries of all attacks, each counted up to its first adversarial example."""
        return self._outcomes.queries.copy()

    @property
    def distance(self) -> NDArray[np.float64]:
        """Distance to the closest adversarial example, even beyond eps; infinite if none."""
        return self._outcomes.distance.copy()

    @cached_property
    def adversarial(self) -> NDArray[Any] | LazyExampleArray:
        """Adversarial examples in the input's layout and dtype; the clean image if none."""
        examples = LazyExampleArray(self.run)
        return examples if self.run.header.layout.on_disk else np.asarray(examples)

    @property
    def clean_accuracy(self) -> float | None:
        """None without true labels."""
        rate = self.summary.clean_accuracy
        return None if rate is None else rate.value

    @property
    def abstention_rate(self) -> float:
        """The fraction of all images on which the model abstains without a perturbation."""
        return self._outcomes.compute_abstention_rate().value

    @property
    def robust_accuracy(self) -> float:
        """The fraction of all images that remained correct. Unfinished images count as incorrect.

        Without true labels this is prediction stability. `summary.robust_metric_name` also
        states if it comes from a targeted or minimising attack alone.
        """
        return self.summary.robust_accuracy.value

    def success_rate(self, at: int | None = None) -> float:
        """The fraction of correctly classified images that any attack fooled within `at` queries.

        `at` defaults to the budget. A larger value gives the rate at the budget.
        """
        return self._outcomes.compute_success_rate(math.inf if at is None else at).value

    @property
    def mean_queries(self) -> float:
        """Mean queries to the first adversarial example, by each image's fastest attack.

        Like `mean_cost`, it excludes inherited examples, and is NaN with gradient access.
        """
        return self.summary.overall.mean_queries

    @property
    def mean_cost(self) -> float:
        """Mean of `queries` over attacked images, with a failure counted at the full budget."""
        return self.summary.overall.mean_cost

    @property
    def median_distance(self) -> float | None:
        """Median distance over attacked images. None unless `minimize` was set."""
        median = self.summary.overall.median_distance
        return None if median is None else median.value

    @property
    def total_queries(self) -> int:
        """The number of images that the model received."""
        return self.run.header.queries.total

    @property
    def query_counts(self) -> dict[str, int]:
        """`total_queries` by purpose, plus `search_copy` and the passes, which it excludes."""
        return self.run.header.queries.model_dump()

    @property
    def notices(self) -> list[str]:
        """Messages that state how the input was interpreted."""
        return list(self.run.header.notices)

    @property
    def warnings(self) -> list[str]:
        """Conditions that may make the metrics misleading, followed by `notices`."""
        return [*collect_model_warnings(self.run.header, self.summary), *self.notices]

    @property
    def passed(self) -> bool:
        """Whether the run is complete and, given `fail_under`, passes the gate."""
        return (
            self.complete if self.fail_under is None else Gate(self.summary, self.fail_under).passed
        )

    def to_dict(self) -> dict[str, Any]:
        """The object that `--json` prints."""
        return build_json_summary(self.run, self.fail_under)

    def to_markdown(self) -> str:
        """The summary, for a pull request."""
        return format_markdown_summary(self.run, self.fail_under)

    def to_junit(self) -> str:
        """The gate's verdict as JUnit XML."""
        default = Verdict.without_gate("robustness gate", "--fail-under", self.complete)
        return format_junit([self._verdict or default], str(self))

    def to_frame(self) -> Any:
        """A pandas data frame with one row for each image."""
        frame = import_optional("pandas", "pandas").DataFrame(build_image_rows(self.run))
        return frame.assign(distance=self.distance)

    def to_csv(self, path: str | PathLike[str]) -> Path:
        """The same rows as `to_frame`, safe to open in a spreadsheet."""
        return write_csv(build_image_rows(self.run), path)

    def export_examples(self, folder: str | PathLike[str]) -> dict[str, Label]:
        """Write one subdirectory of adversarial examples per true class; return their labels."""
        return export_examples(self.run, folder)

    def report(self, path: str | PathLike[str]) -> Path:
        """Write the HTML report."""
        from pinprick.report.html import write_report

        return write_report(self.run, path, self._verdict)

    def to_pdf(self, path: str | PathLike[str]) -> Path:
        """Write the charts of `plot`, one per page."""
        from pinprick.report.charts import build_run_charts
        from pinprick.report.plot import write_pdf

        return write_pdf(build_run_charts(self.run.header, self.summary), path)

    def plot(self) -> "Figure":
        """Plot success rate against queries, and accuracy against radius."""
        from pinprick.report.charts import build_run_charts
        from pinprick.report.plot import plot_charts

        return plot_charts(build_run_charts(self.run.header, self.summary))

    @property
    def _verdict(self) -> Verdict | None:
        threshold = self.fail_under
        return None if threshold is None else build_verdict(Gate(self.summary, threshold))

    def _repr_html_(self) -> str:
        from pinprick.report.html import render_notebook_view

        return render_notebook_view(self.run)

    def __len__(self) -> int:
        return self.summary.image_count

    def __str__(self) -> str:
        return format_text_summary(self.run, self.fail_under)

    def __repr__(self) -> str:
        summary, header = self.summary, self.run.header
        parts = [
            f"fooled {format_fraction(summary.overall.success)} at {format_ball(header.threat)}",
            "white-box" if self._outcomes.is_white_box else f"budget {header.budget}",
        ]
        if summary.clean_accuracy is not None:
            parts.append(f"clean accuracy {format_rate(summary.clean_accuracy)}")
        if header.threat.eps is not None:
            parts.append(f"{summary.robust_metric_name} {format_rate(summary.robust_accuracy)}")
        if self.median_distance is not None:
            parts.append(f"median distance {format_distance(self.median_distance, header.threat)}")
        return f"<Result: {', '.join(parts + ['incomplete'] * (not self.complete))}>"


@dataclass(frozen=True, repr=False)
class SweepResult:
    """One `Result` per cell of a sweep. `print(sweep)` prints the table of robust accuracies."""

    results: dict[tuple[float, str], Result]
    """By (eps, access), in ascending order."""
    directory: Path | None
    is_finished: bool
    """False if the sweep stopped early, so that `results` lacks its later cells."""

    def __getitem__(self, key: tuple[float | str, str]) -> Result:
        """`sweep[8 / 255, "label"]` or `sweep["8/255", "label"]`."""
        numerator, _, denominator = str(key[0]).partition("/")
        requested_eps = float(numerator) / float(denominator or 1)
        for (eps, access), result in self.results.items():
            if key[1] in (access, result.run.header.threat.access) and math.isclose(
                eps, requested_eps, rel_tol=1e-6
            ):
                return result
        raise KeyError(f"The sweep has no cell {key!r}. Its cells are {list(self.results)}.")

    def __iter__(self) -> Iterator[tuple[float, str]]:
        return iter(self.results)

    @property
    def complete(self) -> bool:
        return self.is_finished and self._summary.complete

    @property
    def total_queries(self) -> int:
        """The number of images that the model received, over all cells."""
        return sum(result.total_queries for result in self.results.values())

    def to_dict(self) -> dict[str, Any]:
        """The object that `--json` prints."""
        return self._summary.to_dict() | {"out": self.directory and str(self.directory)}

    def to_markdown(self) -> str:
        """The summary, for a pull request."""
        return self._summary.format_markdown()

    def to_latex(self) -> str:
        """The table of robust accuracies, as a booktabs `tabular`."""
        return self._summary.format_latex()

    def to_csv(self, path: str | PathLike[str]) -> Path:
        """Write one row per cell."""
        return write_csv(self._summary.build_csv_rows(), path)

    def to_pdf(self, path: str | PathLike[str]) -> Path:
        """Write the chart of `plot`."""
        from pinprick.report.plot import write_pdf

        return write_pdf([self._summary.build_chart()], path)

    def report(self, path: str | PathLike[str]) -> Path:
        """Write the HTML report."""
        return self._summary.write_report(path)

    def plot(self) -> "Figure":
        """Plot robust accuracy against eps, with one line per access level."""
        from pinprick.report.plot import plot_charts

        return plot_charts([self._summary.build_chart()])

    def __str__(self) -> str:
        return self._summary.format_text()

    def __repr__(self) -> str:
        return f"<SweepResult: {len(self.results)} cells{', incomplete' * (not self.complete)}>"

    @cached_property
    def _summary(self) -> "SweepSummary":
        from pinprick.report.sweep import Cell, SweepSummary

        if not self.results:
            raise RunStopped("the sweep ended before its first cell. Raise max_queries.")
        cells = [Cell(eps, result.run, result.summary) for (eps, _), result in self.results.items()]
        return SweepSummary(cells, self.is_finished)


def _to_label_array(labels: list[Label | None]) -> NDArray[Any]:
    # Without `dtype=object`, NumPy would convert a mix of int and str labels to strings.
    return np.array(labels, dtype=None if len(set(map(type, labels))) == 1 else object)
