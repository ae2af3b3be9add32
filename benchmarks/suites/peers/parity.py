"""The strength of pinprick's published attacks against the peers' versions, at equal queries."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnxruntime

import pinprick
from benchmarks.cells import format_options
from benchmarks.formatting import NOT_MEASURED, format_ratio, format_table
from benchmarks.models import RESNET20
from benchmarks.store import ResultStore
from benchmarks.suite import BenchmarkConfig, Measurement, Table
from benchmarks.suites.peers.libraries import format_radius, label_images, list_peer_attacks
from pinprick.pixels import to_float
from pinprick.stats.paired import estimate_ratio_of_means
from pinprick.threat import NormName, Threat

_BUDGET = 1000


def _load_onnx_model(config: BenchmarkConfig) -> Callable[[Any], Any]:
    """For counting, not timing: ONNX Runtime is several times faster than PyTorch at batch 1."""
    import torch

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(RESNET20.get_onnx_path(config), options)
    input_name = session.get_inputs()[0].name
    return lambda batch: torch.from_numpy(session.run(None, {input_name: batch.numpy()})[0])


def _serialize_distance(distance: float) -> float | None:
    return float(f"{distance:.4g}") if math.isfinite(distance) else None


@dataclass(frozen=True)
class ParityCheck:
    attack: str
    norm: NormName
    eps: float | None = None
    """The metric is mean cost if `eps` is set, and median distance otherwise."""
    options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return "-".join(["peers-parity", self.attack, self.norm, *format_options(self.options)])

    def measure_values(self, config: BenchmarkConfig) -> dict[str, list[float | None]]:
        """Return each library's cost or distance per image. None: no adversarial query."""
        image_count = config.image_count or config.select_size(100, 2)
        budget, model = config.select_size(_BUDGET, 30), _load_onnx_model(config)
        images = label_images(model, to_float(RESNET20.load_images(config, image_count)))
        result = pinprick.evaluate(
            RESNET20.resolve_model(config),
            images.pixels,
            images.labels,
            norm=self.norm,
            eps=self.eps,
            minimize=self.eps is None,
            budget=budget,
            attack=self.attack,
            options=self.options,
            pixels="float",
            threads=config.thread_count,
        )
        values = {"pinprick": np.where(result.success, result.queries, budget).tolist()}
        if self.eps is None:
            values["pinprick"] = [_serialize_distance(distance) for distance in result.distance]
        threat = Threat(self.norm, self.eps, pixels="float")
        for peer in list_peer_attacks(self.attack):
            # One image at a time, so that no image is charged for another's longer search.
            run = peer.run_attack(model, images, threat, budget, 1 if peer.batches_images else 64)
            values[peer.title] = [
                (stats.fooled_at or budget) if self.eps else _serialize_distance(stats.min_distance)
                for stats in run.image_stats
            ]
        return values

    def build_rows(self, store: ResultStore) -> list[list[object]]:
        metric = "median distance" if self.eps is None else "mean cost"
        titles = [
            f"`{' '.join([self.attack, *format_options(self.options)])}`",
            f"{metric}, {format_radius(self.norm, self.eps)}",
        ]
        values = store.load_values(self.name)
        if values is None:
            return [[*titles, NOT_MEASURED]]
        return [
            [*titles, library, *self._compare_values(values["pinprick"], peer_values)]
            for library, peer_values in values.items()
            if library != "pinprick"
        ]

    def _compare_values(self, pinprick_values: list[Any], peer_values: list[Any]) -> list[object]:
        # Images without a starting point are excluded, so pinprick's fallback gains nothing.
        pairs = np.array(
            [p for p in zip(pinprick_values, peer_values, strict=True) if None not in p]
        )
        if self.eps is None:
            pinprick_metric, peer_metric = np.median(pairs, axis=0)
            ratio = f"{pinprick_metric / peer_metric:.2f}"
        else:
            pinprick_metric, peer_metric = pairs.mean(axis=0)
            ratio = format_ratio(estimate_ratio_of_means(*pairs.T))
        return [len(pairs), f"{peer_metric:.3g}", f"{pinprick_metric:.3g}", ratio]


PARITY_CHECKS = [
    ParityCheck("square", "linf", 8 / 255),
    # `fraction=0.8` equals the peers' default `p_init`.
    ParityCheck("square", "linf", 8 / 255, {"fraction": 0.8}),
    ParityCheck("square", "l2", 1.0),
    ParityCheck("hopskipjump", "l2"),
    ParityCheck("boundary", "l2"),
    ParityCheck("sign-opt", "l2"),
]


def render_parity(store: ResultStore) -> str:
    headers = ["Attack", "Metric", "Library", "Images", "Peer", "pinprick", "Ratio"]
    return format_table(headers, (row for c in PARITY_CHECKS for row in c.build_rows(store)))


CASES = [Measurement(check.name, check.measure_values, check.attack) for check in PARITY_CHECKS]
TABLES = [
    Table(
        "Attack strength",
        """ResNet-20 with its clean predictions as labels, float pixels, default settings and budget
        1000. Lower is better. A wrapper stops each peer at the budget, credits every adversarial
        query whether or not the peer returns it, and does not count the clean image. Peers attack
        one image at a time. Distances are compared where both sides found a starting point. ART
        does not seed its starting points, so its rows vary between runs. `fraction=0.8` equals the
        peers' `p_init`.""",
        render_parity,
    )
]
