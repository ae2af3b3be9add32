"""Throughput on a GPU, against the model alone and torchattacks. It needs no data files."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from benchmarks.formatting import Rows, create_renderer
from benchmarks.suite import BenchmarkConfig, Measurement, Table
from benchmarks.suites.speed.module_rates import ModuleTimer

_ATTACKS = ("square", "auto")
_TOP_CLASS_LEAD = 100
_MAX_PEER_BUDGET = 30
"""The peer's iterations all cost the same, so a short run gives its rate."""


class Workload(NamedTuple):
    network: str
    side: int
    class_count: int
    batch_sizes: tuple[int, ...]
    runs: tuple[tuple[int, int], ...]
    """Each run's image count and budget."""


_WORKLOADS = [
    Workload("resnet18", 32, 10, (512, 1024, 2048), ((500, 100), (1000, 300))),
    Workload("resnet50", 224, 1000, (64, 128, 256), ((128, 60), (256, 100))),
]


def _create_timer(workload: Workload, device: str) -> ModuleTimer:
    """Random weights, with logits of unit variance and class 0 too far ahead to be overtaken."""
    import timm
    import torch

    torch.manual_seed(0)
    shape = (max(workload.runs)[0], 3, workload.side, workload.side)
    images = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    module = timm.create_model(workload.network, num_classes=workload.class_count).eval().to(device)
    with torch.no_grad():
        head = module.get_classifier()
        head.weight /= module(torch.from_numpy(images[:16]).to(device) / 255).std()
        head.bias.zero_()[0] = _TOP_CLASS_LEAD
    return ModuleTimer(module, images, 8 / 255, device)


def _measure_workload(workload: Workload, config: BenchmarkConfig) -> list[dict[str, Any]]:
    from pinprick.models.pytorch.network import use_full_precision

    if config.quick:
        workload = workload._replace(side=32, batch_sizes=(2,), runs=((2, 2),))
    full_timer, results = _create_timer(workload, _select_device()), []
    with use_full_precision():
        model_rate = full_timer.measure_model(workload.batch_sizes, 0.2)
    tf32_model_rate = full_timer.measure_model(workload.batch_sizes[1:2] or (2,), 0.2)
    for image_count, budget in workload.runs:
        timer = replace(full_timer, images=full_timer.images[:image_count])
        peer_arguments = min(budget, _MAX_PEER_BUDGET), [image_count]
        with use_full_precision():
            peer_rate = timer.measure_peer(*peer_arguments)
        # Like the peer, pinprick gets a warm-up, in which cuDNN plans its kernels.
        timer.measure_attack("square", 2)
        results.append(
            {
                "run": [
                    f"{workload.network}, {workload.side}x{workload.side}",
                    image_count,
                    budget,
                ],
                "model": model_rate,
                "model_tf32": tf32_model_rate,
                "peer": peer_rate,
                "peer_tf32": timer.measure_peer(*peer_arguments),
                **{attack: timer.measure_attack(attack, budget) for attack in _ATTACKS},
            }
        )
        print(results[-1], flush=True)
    return results


def _select_device() -> str:
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def measure_gpu(config: BenchmarkConfig) -> dict[str, Any]:
    import torch

    return {
        "device": torch.cuda.get_device_name() if _select_device() == "cuda" else "CPU",
        "runs": [run for workload in _WORKLOADS for run in _measure_workload(workload, config)],
    }


class GpuMeasurement(Measurement):
    def run_benchmark(self, config: BenchmarkConfig) -> None:
        """Without a GPU the saved result is kept, and only a smoke test runs."""
        if config.quick or _select_device() == "cuda":
            super().run_benchmark(config)
            print(TABLES[0].render_markdown(config.store))
        else:
            print(f"{self.name}: skipped, because PyTorch detects no CUDA device")


def _build_rows(values: dict[str, Any]) -> Rows:
    for run in values["runs"]:
        square, auto, model = run["square"]["rate"], run["auto"]["rate"], run["model"]
        yield [
            values["device"],
            *run["run"],
            f"{model:,.0f} ({run['model_tf32']:,.0f})",
            f"{run['peer']:,.0f} ({run['peer_tf32']:,.0f})",
            f"{square:,.0f} ({square / model:.0%})",
            f"{square / run['peer']:.2f}",
            f"{auto:,.0f} ({auto / model:.0%})",
        ]


CASES = [GpuMeasurement("speed-gpu", measure_gpu)]
TABLES = [
    Table(
        "GPU",
        """Queries per second over the whole call of `evaluate`, with default settings, and as a
        percentage of the model alone. The timm networks have random weights, and every image uses
        its budget. All rates are in full float32, except those marked TF32, which is PyTorch's
        default. The model alone and torchattacks' Square start from images on the device.""",
        create_renderer(
            "speed-gpu",
            [
                *("Device", "Network", "Images", "Budget", "Model alone (TF32)"),
                *("torchattacks (TF32)", "`square`", "`square` / torchattacks", "`auto`"),
            ],
            _build_rows,
        ),
    )
]
