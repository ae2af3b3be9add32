"""Square's queries per second on the CPU, against torchattacks and the model alone."""

from typing import Any

from benchmarks.formatting import Rows, create_renderer
from benchmarks.models import MNIST, RESNET18, RESNET20
from benchmarks.suite import BenchmarkConfig, Measurement, Table
from benchmarks.suites.peers.timing import load_torch_module
from benchmarks.suites.speed.module_rates import ModuleTimer

# The model, a radius at which most images use their budget, the image count, the budget, and the
# batch sizes to try for the peer and the model alone.
_WORKLOADS = [
    (MNIST, 16 / 255, 128, 200, (32, 128)),
    (RESNET20, 1 / 255, 64, 150, (16, 64)),
    (RESNET18, 1 / 255, 4, 60, (2, 4)),
]


def measure_square(config: BenchmarkConfig) -> list[dict[str, Any]]:
    results = []
    for model, eps, image_count, full_budget, batch_sizes in _WORKLOADS:
        images = model.load_images(config, config.select_size(image_count, 2))
        timer = ModuleTimer(load_torch_module(model, config), images, eps)
        budget = config.select_size(full_budget, 3)
        # Like the peer, pinprick gets a warm-up, which also caches an exported model.
        for source in (None, model.resolve_model(config)):
            timer.measure_attack("square", 1, source)
        results.append(
            {
                "run": [model.title, len(images), budget],
                "model": timer.measure_model(batch_sizes, config.select_size(0.7, 0.01)),
                "peer": timer.measure_peer(budget // 3, batch_sizes),
                "module": timer.measure_attack("square", budget),
                "onnx": timer.measure_attack("square", budget, model.resolve_model(config)),
            }
        )
    return results


def _build_rows(values: list[dict[str, Any]]) -> Rows:
    for run in values:
        model, peer = run["model"], run["peer"]
        module, onnx = run["module"]["rate"], run["onnx"]["rate"]
        yield [
            *run["run"],
            f"{model:,.0f}",
            f"{peer:,.0f}",
            f"{module:,.0f} ({module / peer:.2f}x; {module / model:.0%})",
            f"{onnx:,.0f} ({onnx / peer:.2f}x)",
        ]


CASES = [Measurement("peers-time-square", measure_square)]
TABLES = [
    Table(
        "Square against torchattacks",
        """Queries per second on the CPU, at radii where most images use their budget. The module
        alone and torchattacks run in eager PyTorch, at the better of two batch sizes. `square` has
        default settings and is timed over the whole call of `evaluate`: on the same module, as a
        multiple of torchattacks and a percentage of the module alone, and on ONNX Runtime.""",
        create_renderer(
            "peers-time-square",
            [
                *("Model", "Images", "Budget", "Module alone", "torchattacks"),
                *("`square`, module", "`square`, ONNX Runtime"),
            ],
            _build_rows,
        ),
    )
]
