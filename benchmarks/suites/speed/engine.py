"""The throughput of an evaluation, relative to the model alone."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pinprick
from benchmarks.bayes_overhead import measure_bayes_overhead_ms
from benchmarks.cells import Cell
from benchmarks.formatting import Rows, create_renderer
from benchmarks.models import MNIST, RESNET18, RESNET20, BenchmarkModel
from benchmarks.suite import BenchmarkConfig, Measurement, Renderer, Table
from benchmarks.suites.speed.model_throughput import find_max_throughput
from pinprick.attacks.registry import AUTO, BUILT_IN, get_attack
from pinprick.pixels import to_float
from pinprick.runs.schema import Header


@dataclass(frozen=True)
class Workload:
    """A run of a few seconds, at radii so small that most images use their whole budget."""

    model: BenchmarkModel
    linf_eps: str
    l2_eps: str
    image_count: int
    budget: int
    max_batch_size: int

    def build_cell(self, config: BenchmarkConfig, attack: str = "auto") -> Cell:
        traits, budget = get_attack(attack), config.select_size(self.budget, 5)
        cell = Cell(self.model, "linf", self.linf_eps, attack, budget=budget)
        if "linf" not in traits.norms:
            cell = replace(cell, norm="l2", eps=self.l2_eps)
        return replace(cell, access="scores") if traits.needs_scores else cell


WORKLOADS = [
    Workload(MNIST, "16/255", "0.5", image_count=100, budget=300, max_batch_size=256),
    Workload(RESNET20, "1/255", "0.1", image_count=60, budget=300, max_batch_size=128),
    Workload(RESNET18, "1/255", "1", image_count=5, budget=130, max_batch_size=8),
]
_LONG_RUN_FACTOR = 4
# `gfcs` is excluded because its surrogate's gradients dominate its time.
ATTACKS = [
    "auto",
    *(
        n
        for n in BUILT_IN
        if n not in (AUTO, "gfcs")
        and not get_attack(n).needs_gradients
        and "l0" not in get_attack(n).norms
    ),
]


def run_cell(config: BenchmarkConfig, cell: Cell, image_count: int, **overrides: Any) -> Header:
    arguments = cell.build_arguments(config, limit=config.select_size(image_count, 3), **overrides)
    return pinprick.evaluate(**arguments).run.header


def measure_rate(config: BenchmarkConfig, cell: Cell, image_count: int, **overrides: Any) -> float:
    """Return queries per second over the whole run."""
    header = run_cell(config, cell, image_count, **overrides)
    return header.queries.total / header.seconds


def measure_throughput(config: BenchmarkConfig) -> dict[str, Any]:
    results = {}
    for workload in WORKLOADS:
        model, trial_seconds = workload.model, config.select_size(0.4, 0.02)
        images = to_float(model.load_images(config, config.select_size(workload.max_batch_size, 1)))
        results[model.key] = {
            "bare": find_max_throughput(model.get_onnx_path(config), images, trial_seconds),
            "rates": {
                name: measure_rate(config, workload.build_cell(config, name), workload.image_count)
                for name in ATTACKS
            },
        }
    return results


def measure_long_runs(config: BenchmarkConfig) -> list[dict[str, Any]]:
    """Runs long enough for start-up, including that of any workers, to be a small part."""
    results = []
    for workload in WORKLOADS[:2]:
        model, image_count = workload.model, _LONG_RUN_FACTOR * workload.image_count
        images = to_float(model.load_images(config, config.select_size(64, 1)))
        onnx_path, trial_seconds = model.get_onnx_path(config), config.select_size(0.3, 0.02)
        results.append(
            {
                "run": [model.title, image_count, workload.budget],
                "bare": find_max_throughput(onnx_path, images, trial_seconds)["rate"],
                "rates": [
                    measure_rate(config, workload.build_cell(config, attack), image_count)
                    for attack in ("auto", "square")
                ],
            }
        )
    return results


def _build_long_run_rows(values: list[dict[str, Any]]) -> Rows:
    for run in values:
        columns = (f"{rate:,.0f} ({rate / run['bare']:.0%})" for rate in run["rates"])
        yield [*run["run"], f"{run['bare']:,.0f}", *columns]


def _create_throughput_renderer(attacks: Sequence[str], model_format: str) -> Renderer:
    def build_rows(values: dict[str, Any]) -> Rows:
        results = [values[workload.model.key] for workload in WORKLOADS]
        yield ["Images, budget", *(f"{w.image_count}, {w.budget}" for w in WORKLOADS)]
        yield ["Model alone", *(model_format.format(**result["bare"]) for result in results)]
        for attack in attacks:
            rates = ((r["rates"].get(attack), r["bare"]["rate"]) for r in results)
            columns = (
                f"{rate:,.0f} ({rate / bound:.0%})" if rate else "-" for rate, bound in rates
            )
            yield [f"`{attack}`", *columns]

    headers = ["Queries/s", *(workload.model.title for workload in WORKLOADS)]
    return create_renderer("speed-throughput", headers, build_rows)


def measure_model_time(config: BenchmarkConfig) -> list[dict[str, Any]]:
    results, budget = [], config.select_size(1000, 5)
    for model, image_count in ((RESNET20, 1000), (RESNET18, 10)):
        for attack in ("auto", "square"):
            cell = Cell(model, "linf", "12/255", attack, access="scores", budget=budget)
            header = run_cell(config, cell, image_count)
            results.append(
                {
                    "run": [f"`{attack}`", cell.setting_title, len(header.indices)],
                    "seconds": header.seconds,
                    "share": header.model_seconds / header.seconds,
                }
            )
    return results


def _build_model_time_rows(values: list[dict[str, Any]]) -> Rows:
    return [[*run["run"], f"{run['seconds']:.1f}", f"{run['share']:.1%}"] for run in values]


def measure_bayes_overhead(config: BenchmarkConfig) -> dict[int, float]:
    image_batch = RESNET18.load_images(config, 1)
    budgets = config.select_size((100, 1000, 3000), (10, 20))
    return {budget: measure_bayes_overhead_ms(image_batch, budget) for budget in budgets}


def _build_bayes_rows(values: dict[str, float]) -> Rows:
    return [[budget, f"{milliseconds:.2f}"] for budget, milliseconds in values.items()]


def measure_runtimes(config: BenchmarkConfig) -> dict[str, float | None]:
    from pinprick.models.onnx.openvino import has_fast_bf16

    workload = WORKLOADS[2]
    float_cell = workload.build_cell(config)
    int8_cell = replace(float_cell, model=workload.model.to_int8())
    measure_cell = partial(measure_rate, config, image_count=workload.image_count)
    return {
        "PyTorch": measure_cell(float_cell, runtime="torch"),
        "ONNX Runtime (the default)": measure_cell(float_cell),
        "OpenVINO": measure_cell(float_cell, runtime="openvino"),
        "OpenVINO, bf16": (
            measure_cell(float_cell, runtime="openvino", precision="bf16")
            if has_fast_bf16()
            else None
        ),
        "ONNX Runtime, int8 copy": measure_cell(int8_cell),
        "OpenVINO, int8 copy": measure_cell(int8_cell, runtime="openvino"),
    }


def _build_runtime_rows(values: dict[str, Any]) -> Rows:
    return [
        [name, f"{rate:.0f}", f"{rate / values['PyTorch']:.1f}"]
        for name, rate in values.items()
        if rate
    ]


CASES = [
    Measurement("speed-throughput", measure_throughput),
    Measurement("speed-long-runs", measure_long_runs),
    Measurement("speed-model-share", measure_model_time),
    Measurement("speed-bayes", measure_bayes_overhead),
    Measurement("speed-runtimes", measure_runtimes),
]
_render_long_runs = create_renderer(
    "speed-long-runs",
    ["Model", "Images", "Budget", "Model alone", "`auto`", "`square`"],
    _build_long_run_rows,
)
SUMMARIES = {"throughput": _render_long_runs}
TABLES = [
    Table(
        "Throughput",
        """The model alone runs on ONNX Runtime with its best batch size and split of the cores.
        Attacks run with default settings and 8-bit queries; rates count every query over the whole
        run, including the clean pass. The radius is L∞ 16/255 on MNIST and 1/255 on the ResNets, or
        L2 0.5, 0.1 and 1 for attacks with no L∞ form. `gfcs` is omitted, since its surrogate
        dominates its time. Each rate is from one run; a percentage can vary by ten points between
        runs, and so exceed 100%.""",
        _create_throughput_renderer(
            ATTACKS, "{rate:,.0f} (batch {batch}, sessions {calls}, threads {threads})"
        ),
    ),
    Table(
        "Throughput of longer runs",
        "Queries per second, as above, on more images. The table above is of weave version 1.",
        _render_long_runs,
    ),
    Table(
        "Time in the model",
        "The fraction of wall-clock time with at least one model call active, with budget 1000.",
        create_renderer(
            "speed-model-share",
            ["Attack", "Setting", "Images", "Seconds", "In the model"],
            _build_model_time_rows,
        ),
    ),
    Table(
        "Overhead of the Bayes attack",
        """Time outside the model, for one 224x224 image, a 3x12x12x2 latent, float pixels and a
        constant label. It grows with the observations until the option `memory` caps them. In a
        fresh process, where the allocator keeps releasing memory, it is up to twice as long.""",
        create_renderer("speed-bayes", ["Queries", "ms per query"], _build_bayes_rows),
    ),
    Table(
        "Runtimes",
        """`auto` on ResNet-18, as under Throughput. bf16 and int8 change some predictions; here
        each is the model under test.""",
        create_renderer("speed-runtimes", ["Runtime", "Queries/s", "Speedup"], _build_runtime_rows),
    ),
]
