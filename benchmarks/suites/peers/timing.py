"""Wall-clock time against the peers, on the same weights, images and cores."""

import warnings
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any

import pinprick
from benchmarks.models import RESNET18, RESNET20, BenchmarkModel
from benchmarks.suite import BenchmarkConfig, Measurement
from benchmarks.suites.peers.libraries import (
    PEER_ATTACKS,
    LabeledImages,
    PeerAttack,
    label_images,
    list_peer_attacks,
)
from pinprick.pixels import to_float
from pinprick.result import Result
from pinprick.threat import Access, NormName, Threat

# ART's starting points are unseeded, and pinprick's runs are so short that one stall doubles them.
_REPEAT_COUNT = 3


@dataclass(frozen=True)
class TimeToSuccessSetting:
    """Run every compatible peer, then `auto` until it has as many successes as the best peer."""

    access: Access
    norm: NormName
    eps: float
    image_count: int
    budget: int


@dataclass(frozen=True)
class TimingWorkload:
    model: BenchmarkModel
    peer_batch_sizes: tuple[int, ...]
    image_count: int
    budget: int
    """With `image_count`, the size of the throughput run of each of `attacks`."""
    attacks: tuple[str, ...]
    settings: tuple[TimeToSuccessSetting, ...]

    @property
    def name(self) -> str:
        return f"peers-time-{self.model.key}"


WORKLOADS = [
    TimingWorkload(
        RESNET20,
        peer_batch_sizes=(8, 32),
        image_count=32,
        budget=120,
        attacks=("square", "hopskipjump", "boundary", "sign-opt"),
        settings=(
            TimeToSuccessSetting("label", "linf", 12 / 255, image_count=16, budget=1000),
            TimeToSuccessSetting("label", "l2", 1.0, image_count=6, budget=1000),
            TimeToSuccessSetting("scores", "linf", 12 / 255, image_count=64, budget=1000),
        ),
    ),
    TimingWorkload(
        RESNET18,
        peer_batch_sizes=(1, 4),
        image_count=4,
        budget=30,
        attacks=("square", "hopskipjump"),
        settings=(
            TimeToSuccessSetting("label", "linf", 12 / 255, image_count=5, budget=300),
            TimeToSuccessSetting("scores", "linf", 12 / 255, image_count=8, budget=150),
        ),
    ),
]


def load_torch_module(model: BenchmarkModel, config: BenchmarkConfig) -> Any:
    """Load the same weights in eager PyTorch, which is how the peers are normally used."""
    import torch

    if not model.source.startswith("timm:"):
        import onnx
        import onnx2torch

        warnings.filterwarnings("ignore", "Using a non-tuple sequence")
        return onnx2torch.convert(onnx.load(model.resolve_model(config))).eval()

    import timm
    from torchvision.transforms import Normalize

    network = timm.create_model(model.source.removeprefix("timm:"), pretrained=True)
    normalize = Normalize(network.pretrained_cfg["mean"], network.pretrained_cfg["std"])
    return torch.nn.Sequential(normalize, network).eval()


class _WorkloadTimer:
    def __init__(self, workload: TimingWorkload, config: BenchmarkConfig) -> None:
        self.workload, self.config = workload, config
        self.module = load_torch_module(workload.model, config)
        image_count = max(workload.image_count, *(s.image_count for s in workload.settings))
        pixels = workload.model.load_images(config, config.select_size(image_count, 2))
        self.images = label_images(self.module, to_float(pixels))
        self.best_batch_sizes: dict[PeerAttack, int] = {}

    def measure_throughput(self, attack: str) -> dict[str, Any]:
        """Return queries per second, in runs where nearly every image uses its whole budget."""
        images = self.images[: self.workload.image_count]
        budget = self.config.select_size(self.workload.budget, 3)
        threat = Threat("linf", 1 / 255, pixels="float")
        if attack != "square":
            threat = Threat("l2", pixels="float", minimize=True)
        peers = {}
        for peer in list_peer_attacks(attack):
            rates = {}
            for batch_size in self.workload.peer_batch_sizes:
                run = peer.run_attack(self.module, images, threat, budget, batch_size)
                rates[batch_size] = run.total_queries / run.seconds
            best_size = self.best_batch_sizes[peer] = max(rates, key=rates.__getitem__)
            peers[peer.title] = {"batch": best_size, "rate": rates[best_size]}

        def measure_rate(model: Any) -> float:
            arguments = {"attack": attack, "pixels": "float", "minimize": threat.minimize}
            header = self._run_pinprick(images, threat, budget, model, **arguments).run.header
            return header.queries.total / header.seconds

        return {
            "peers": peers,
            "same_module": measure_rate(self.module),
            "default_runtime": measure_rate(None),
        }

    def measure_time_to_success(self, setting: TimeToSuccessSetting) -> dict[str, Any]:
        images = self.images[: setting.image_count]
        budget = self.config.select_size(setting.budget, 8)
        threat = Threat(setting.norm, setting.eps, pixels="float")
        repeats = range(self.config.select_size(_REPEAT_COUNT, 1))
        peer_runs = [
            self._time_peer(peer, images, threat, budget, batch_size)
            for peer in PEER_ATTACKS
            if peer in self.best_batch_sizes
            and setting.norm in peer.norms
            and (peer.attack == "square") == (setting.access == "scores")
            # One image without a starting point stalls a Foolbox batch, so also try batch size 1.
            for batch_size in {self.best_batch_sizes[peer], *[1] * (peer.library == "Foolbox")}
            for _ in repeats
        ]
        best_run = min(peer_runs, key=lambda run: (-run["fooled"], run["seconds"]))
        run_auto = partial(self._run_pinprick, images, threat, access=setting.access)
        full_result = run_auto(budget)
        success_queries = sorted(full_result.queries[full_result.success].tolist())
        required_count, auto_run = max(best_run["fooled"], 1), None
        if len(success_queries) >= required_count:
            results = [run_auto(success_queries[required_count - 1]) for _ in repeats]
            auto_run = {
                "seconds": median(result.run.header.seconds for result in results),
                "queries": results[0].total_queries,
                "fooled": int(results[0].success.sum()),
            }
        return {
            "access": setting.access,
            "norm": setting.norm,
            "eps": setting.eps,
            "budget": budget,
            "images": len(images.labels),
            "peers": peer_runs,
            "best": best_run,
            "ours": auto_run,
            "ours_in_the_end": len(success_queries),
        }

    def _time_peer(
        self, peer: PeerAttack, images: LabeledImages, threat: Threat, budget: int, batch_size: int
    ) -> dict[str, Any]:
        """Scale the peer's time and queries to the smallest budget that keeps its successes."""
        run = peer.run_attack(self.module, images, threat, budget, batch_size)
        success_queries = [stats.fooled_at for stats in run.image_stats if stats.fooled_at]
        min_budget = max(success_queries, default=budget)
        query_counts = [stats.query_count for stats in run.image_stats]
        fraction = sum(min(count, min_budget) for count in query_counts) / sum(query_counts)
        return {
            "peer": peer.title,
            "attack": peer.attack,
            "batch": batch_size,
            "fooled": len(success_queries),
            "seconds": fraction * run.seconds,
            "queries": fraction * run.total_queries,
        }

    def _run_pinprick(
        self,
        images: LabeledImages,
        threat: Threat,
        budget: int,
        model: Any = None,
        **arguments: Any,
    ) -> Result:
        return pinprick.evaluate(
            self.workload.model.resolve_model(self.config) if model is None else model,
            images.pixels,
            images.labels,
            norm=threat.norm,
            eps=threat.eps,
            budget=budget,
            **arguments,
        )


def measure_workload(workload: TimingWorkload, config: BenchmarkConfig) -> dict[str, Any]:
    timer = _WorkloadTimer(workload, config)
    return {
        "same": {attack: timer.measure_throughput(attack) for attack in workload.attacks},
        "races": [timer.measure_time_to_success(setting) for setting in workload.settings],
    }


CASES = [Measurement(workload.name, partial(measure_workload, workload)) for workload in WORKLOADS]
