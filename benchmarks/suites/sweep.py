"""The queries of a sweep against separate runs, and the sweep chart in the README."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pinprick
from benchmarks import REPOSITORY_ROOT
from benchmarks.formatting import create_renderer
from benchmarks.models import RESNET20, BenchmarkModel
from benchmarks.suite import BenchmarkConfig, Measurement, Suite, Table
from pinprick.result import Result, SweepResult

ACCESS_LEVELS = "label,scores,gradients"
CHART_MODEL = replace(RESNET20, key="robust8", source="models/cifar10-robust8.onnx")
CHART_PATH = REPOSITORY_ROOT / "docs" / "images" / "sweep.png"


def build_arguments(
    config: BenchmarkConfig, model: BenchmarkModel, image_count: int, budget: int
) -> dict[str, Any]:
    return {
        "model": model.resolve_model(config),
        "images": model.get_data_path(config),
        "limit": config.select_size(image_count, 4),
        "budget": config.select_size(budget, 20),
        "threads": 1,
    }


def summarize_result(result: Result) -> dict[str, Any]:
    if not result.complete:
        raise RuntimeError(f"{result!r} is incomplete: {result.warnings}")
    return {
        "robust_accuracy": result.robust_accuracy,
        "queries": result.total_queries,
        "forward_passes": result.query_counts["forward_passes"],
        "backward_passes": result.query_counts["backward_passes"],
    }


def summarize_cells(sweep: SweepResult) -> list[dict[str, Any]]:
    return [
        {"eps": f"{eps * 255:g}/255", "access": access, "sweep": summarize_result(result)}
        for (eps, access), result in sweep.results.items()
    ]


def measure_queries(config: BenchmarkConfig) -> list[dict[str, Any]]:
    arguments = build_arguments(config, RESNET20, 100, budget=1000)
    sweep = pinprick.sweep(**arguments, eps="2/255,4/255,8/255", access=ACCESS_LEVELS)
    cells = summarize_cells(sweep)
    for cell in cells:
        result = pinprick.evaluate(**arguments, eps=cell["eps"], access=cell["access"])
        cell["separate"] = summarize_result(result)
    return cells


def generate_chart(config: BenchmarkConfig) -> list[dict[str, Any]]:
    arguments = build_arguments(config, CHART_MODEL, 200, budget=300)
    sweep = pinprick.sweep(**arguments, eps="4/255,8/255,12/255,16/255", access=ACCESS_LEVELS)
    cells, figure = summarize_cells(sweep), sweep.plot()
    figure.set_size_inches(7, 3.8)
    if not config.quick:
        figure.savefig(CHART_PATH, dpi=130, metadata={"Software": None})
    return cells


def build_query_rows(cells: list[dict[str, Any]]) -> Iterator[list[str]]:
    def format_counts(selected_cells: list[dict[str, Any]]) -> Iterator[str]:
        for key in ("queries", "forward_passes", "backward_passes"):
            shared, separate = (
                sum(cell[kind][key] for cell in selected_cells) for kind in ("sweep", "separate")
            )
            yield f"{shared:,} / {separate:,} ({shared / separate:.2f})" if separate else ""

    for cell in cells:
        accuracies = (
            f"{100 * cell[kind]['robust_accuracy']:.0f}" for kind in ("sweep", "separate")
        )
        yield [cell["eps"], cell["access"], " / ".join(accuracies), *format_counts([cell])]
    yield ["Total", "", "", *format_counts(cells)]


def build_chart_rows(cells: list[dict[str, Any]]) -> Iterator[list[str]]:
    for eps in dict.fromkeys(cell["eps"] for cell in cells):
        yield [
            eps,
            *(f"{100 * c['sweep']['robust_accuracy']:.1f}" for c in cells if c["eps"] == eps),
        ]


QUERY_COLUMNS = [
    "eps",
    "Access",
    "Robust accuracy %",
    "Queries",
    "Forward passes",
    "Backward passes",
]
SUITE = Suite(
    "Sweeps",
    [Measurement("sweep-queries", measure_queries), Measurement("sweep-chart", generate_chart)],
    [
        Table(
            "A sweep against separate runs",
            """ResNet-20, 100 images, L∞, 8-bit pixels, budget 1000. Entries are sweep / separate
            run (ratio).""",
            create_renderer("sweep-queries", QUERY_COLUMNS, build_query_rows),
        ),
        Table(
            "The README's chart",
            """Robust accuracy in percent of a CIFAR-10 model adversarially trained at L∞ 8/255: 200
            images, 8-bit pixels, budget 300. This case writes `docs/images/sweep.png`.""",
            create_renderer("sweep-chart", ["eps", *ACCESS_LEVELS.split(",")], build_chart_rows),
        ),
    ],
)
