"""One PyTorch module with its test images, attacked by pinprick or by a peer library."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np

import pinprick
from benchmarks.models import ROBUST, BenchmarkModel
from benchmarks.suite import BenchmarkConfig
from pinprick.pixels import to_float
from pinprick.threat import NormName, Threat

ROBUST_2 = replace(ROBUST, title="ResNet-4B")
ROBUST_8 = replace(ROBUST, key="robust8", title="6-layer CNN", source="models/cifar10-robust8.onnx")
PEER_BATCH_SIZE = 250
"""AutoAttack's default."""

type PeerAttack = Callable[["Workload", Any, Any], Any]
"""Maps (workload, images, labels) to perturbed images."""


@dataclass(frozen=True)
class Setting:
    model: BenchmarkModel
    norm: NormName
    eps: str

    @property
    def key(self) -> str:
        return f"{self.model.key}_{self.norm}-{self.eps.replace('/', 'of')}"

    @property
    def title(self) -> str:
        norm = "L∞" if self.norm == "linf" else self.norm.upper()
        return f"{self.model.title}, {norm} {self.eps}"


@dataclass(frozen=True)
class ResumableMeasurement:
    """A measurement that keeps an existing result; `--redo` repeats it."""

    name: str
    measure_values: Callable[[BenchmarkConfig], Any]
    attack: str
    device: str = "cpu"

    def run_benchmark(self, config: BenchmarkConfig) -> None:
        import torch

        is_available = self.device == "cpu" or torch.cuda.is_available()
        if is_available and config.store.load_result(self.name) is None:
            config.store.save_values(self.name, self.measure_values(config))


class Workload:
    def __init__(
        self, config: BenchmarkConfig, setting: Setting, image_count: int, device: str = "cpu"
    ) -> None:
        import onnx
        import onnx2torch

        graph = onnx.load(setting.model.resolve_model(config))
        # onnx2torch rejects allowzero=1, which has no effect on these graphs' nonzero shapes.
        for attribute in (a for node in graph.graph.node for a in node.attribute):
            if attribute.name == "allowzero":
                attribute.i = 0
        warnings.filterwarnings("ignore", "Using a non-tuple sequence")
        self.module = onnx2torch.convert(graph).eval().requires_grad_(False).to(device)
        self.device, self.norm, self.eps = device, setting.norm, float(Fraction(setting.eps))
        image_count = config.select_size(config.image_count or image_count, 4)
        self.images = to_float(setting.model.load_images(config, image_count))
        self.labels = np.load(setting.model.get_data_path(config))["labels"][:image_count]

    def run_pinprick(self, pixels: str, **settings: Any) -> pinprick.Result:
        return pinprick.evaluate(
            self.module,
            self.images,
            self.labels,
            norm=self.norm,
            eps=self.eps,
            access="gradients",
            pixels=pixels,
            layout="nchw",
            **settings,
        )

    def run_peer(self, attack: PeerAttack) -> list[int]:
        """Attack the correctly classified images, and return the indices that stay correct."""
        import torch

        images = torch.tensor(self.images, device=self.device)
        labels = torch.tensor(self.labels, dtype=torch.int64, device=self.device)
        indices = (self.module(images).argmax(1) == labels).nonzero()[:, 0]
        images, labels = images[indices], labels[indices]
        examples = attack(self, images, labels).detach()
        threat = Threat(self.norm)
        distances = [threat.size(delta) for delta in (examples - images).cpu().numpy()]
        if max(distances) > 1.001 * self.eps:
            raise ValueError(f"A peer's distance {max(distances)} exceeds eps={self.eps}.")
        return indices[self.module(examples).argmax(1) == labels].tolist()


def list_robust_indices(result: pinprick.Result) -> list[int]:
    return sorted(result.indices[result.clean_correct & ~result.success].tolist())
