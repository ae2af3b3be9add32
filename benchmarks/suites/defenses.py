"""Five defenses under each access level, beside AutoAttack. Needs peers/requirements.txt."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

import pinprick
from benchmarks.formatting import NOT_MEASURED, format_table
from benchmarks.models import ROBUST, ROBUST8, BenchmarkModel
from benchmarks.store import ResultStore
from benchmarks.suite import BenchmarkConfig, Suite, Table
from benchmarks.suites.gradients.workload import (
    ResumableMeasurement,
    Setting,
    Workload,
    list_robust_indices,
)
from pinprick.engine.search.verification import REPEAT_COUNT

_IMAGE_COUNT, _BUDGET, _EPS = 100, 1000, "8/255"
_ATTACKS = {"label": "auto", "scores": "auto", "gradients": "cascade"}
"""The default attack of each access level."""


@dataclass(frozen=True)
class Defense:
    key: str
    """The `defense` argument of `defend_network`."""
    title: str
    model: BenchmarkModel = ROBUST
    is_randomized: bool = False
    peer_case_name: str | None = None
    """A case of the `gradients` suite that already runs AutoAttack on these images and more."""

    def get_case_name(self, access: str | None = None) -> str:
        """Without `access`, return the name of AutoAttack's case."""
        suffix = f"{access}_{_ATTACKS[access]}" if access else "peer"
        return f"defenses_{self.model.key}_{self.key}_{suffix}"

    def load_peer_values(self, store: ResultStore) -> dict[str, Any] | None:
        values = store.load_values(self.peer_case_name or self.get_case_name())
        if not (values and self.peer_case_name):
            return values
        robust = [i for i in values["attacks"]["AutoAttack"]["robust"] if i < _IMAGE_COUNT]
        return {"images": _IMAGE_COUNT, "robust": robust, "robust_by_one_query": robust}

    def create_workload(self, config: BenchmarkConfig) -> Workload:
        import torch

        from benchmarks.defended_models import defend_network

        torch.manual_seed(0)
        torch.set_num_threads(config.thread_count or torch.get_num_threads())
        workload = Workload(config, Setting(self.model, "linf", _EPS), _IMAGE_COUNT)
        workload.module = defend_network(workload.module, self.key)
        return workload


DEFENSES = [
    Defense("none", "No defense"),
    Defense("quantization", "4-bit quantization"),
    Defense("jpeg", "JPEG, quality 75"),
    Defense("noise", "Gaussian noise, std 0.05", is_randomized=True),
    Defense("aaa", "Score distortion (AAA)"),
    Defense(
        "none",
        "Adversarial training",
        ROBUST8,
        peer_case_name="gradients-timing_robust8_linf-8of255_cpu",
    ),
]
_BPDA_VARIANTS = {
    defense: replace(defense, key=f"{defense.key}-bpda")
    for defense in DEFENSES
    if defense.key in ("quantization", "jpeg")
}


def _measure_pinprick(defense: Defense, access: str, config: BenchmarkConfig) -> dict[str, Any]:
    # A sweep would share examples between access levels, and so hide an inverted ordering.
    workload = defense.create_workload(config)
    result = pinprick.evaluate(
        workload.module,
        workload.images,
        workload.labels,
        eps=_EPS,
        access=access,
        budget=config.select_size(_BUDGET, 20),
        layout="nchw",
        threads=config.thread_count,
    )
    if not result.complete:
        raise RuntimeError(f"{result!r} is incomplete: {result.warnings}")
    return {
        "images": len(result),
        "correct": result.indices[result.clean_correct].tolist(),
        "robust": list_robust_indices(result),
        "gradient_masking": dict(result.summary.masking_counts.most_common()),
        "misleading_scores": result.summary.misleading_score_count,
        "warnings": result.warnings,
        "query_counts": result.query_counts,
    }


def _create_case(defense: Defense, access: str) -> ResumableMeasurement:
    measure_values = partial(_measure_pinprick, defense, access)
    return ResumableMeasurement(defense.get_case_name(access), measure_values, _ATTACKS[access])


def _measure_autoattack(defense: Defense, config: BenchmarkConfig) -> dict[str, Any]:
    import torch
    from pyautoattack import AutoAttack

    from benchmarks.defended_models import ZeroGradientFallback

    workload = defense.create_workload(config)
    module = ZeroGradientFallback(workload.module)
    images, labels = torch.tensor(workload.images), torch.tensor(workload.labels).long()
    version = "rand" if defense.is_randomized else "standard"
    attack = AutoAttack(module, eps=workload.eps, seed=0, version=version)
    examples, predictions = attack.run_standard_evaluation(images, labels)
    if not (distance := (examples - images).abs().max()) <= 1.001 * workload.eps:
        raise ValueError(f"AutoAttack's distance {distance} exceeds eps={workload.eps}.")
    repeat_count = REPEAT_COUNT if defense.is_randomized else 1
    error_counts = sum(module(examples).argmax(1) != labels for _ in range(repeat_count))
    is_robust = (module(images).argmax(1) == labels) & (2 * error_counts <= repeat_count)
    return {
        "images": len(images),
        "robust": np.flatnonzero(is_robust).tolist(),
        "robust_by_one_query": np.flatnonzero(predictions == labels).tolist(),
    }


def _format_accuracy(values: dict[str, Any] | None, key: str = "robust") -> str:
    return f"{len(values[key]) / values['images']:.0%}" if values else NOT_MEASURED


def _format_peer_accuracy(values: dict[str, Any] | None) -> str:
    verified, reported = _format_accuracy(values), _format_accuracy(values, "robust_by_one_query")
    return verified if verified == reported else f"{verified} ({reported} by one query)"


def _list_warnings(values: dict[str, Any] | None) -> Iterator[str]:
    """Abbreviate the warnings that the run's summary printed."""
    text = " ".join(values["warnings"]) if values else ""
    if "The model is random" in text:
        yield "randomized"
    if "scores were found to mislead" in text:
        yield "misleading scores"
    if "Gradient masking" in text:
        yield next(iter(values["gradient_masking"]))


def _render_summary(store: ResultStore) -> str:
    rows = []
    for defense in DEFENSES:
        cells = [store.load_values(defense.get_case_name(access)) for access in _ATTACKS]
        warnings = dict.fromkeys(warning for cell in cells for warning in _list_warnings(cell))
        accuracies = [_format_accuracy(cell) for cell in cells]
        if variant := _BPDA_VARIANTS.get(defense):
            values = store.load_values(variant.get_case_name("gradients"))
            accuracies[-1] += f" ({_format_accuracy(values)} with BPDA)"
        rows.append(
            [
                defense.title,
                _format_accuracy(cells[0], "correct"),
                *accuracies,
                _format_peer_accuracy(defense.load_peer_values(store)),
                ", ".join(warnings) or "none",
            ]
        )
    headers = ["Defense", "Clean", "Labels", "Scores", "Gradients", "AutoAttack", "Warnings"]
    return format_table(headers, rows)


def _render_details(store: ResultStore) -> str:
    rows = []
    for defense in DEFENSES:
        peer = defense.load_peer_values(store)
        for access in _ATTACKS:
            values = store.load_values(defense.get_case_name(access))
            row = [defense.title if access == "label" else "", access, _format_accuracy(values)]
            if values and peer:
                ours, peers = set(values["robust"]), set(peer["robust"])
                signs = ", ".join(f"{sign} {n}" for sign, n in values["gradient_masking"].items())
                row += [len(ours - peers), len(peers - ours), values["misleading_scores"], signs]
            rows.append(row)
    headers = ["Defense", "Access", "Robust accuracy", "Missed", "Extra"]
    return format_table([*headers, "Misleading scores", "Gradient masking"], rows)


SUITE = Suite(
    "Defenses",
    [
        *(_create_case(defense, access) for defense in DEFENSES for access in _ATTACKS),
        *(_create_case(variant, "gradients") for variant in _BPDA_VARIANTS.values()),
        *(
            ResumableMeasurement(
                defense.get_case_name(), partial(_measure_autoattack, defense), "autoattack"
            )
            for defense in DEFENSES
            if not defense.peer_case_name
        ),
    ],
    [
        Table(
            "Robust accuracy",
            f"""The first {_IMAGE_COUNT} CIFAR-10 `test` images (JPEG copy) at L∞ {_EPS}. Each cell
            is a separate run with 8-bit pixels and a budget of {_BUDGET}. The first five rows share
            ResNet-4B, adversarially trained at 2/255; the last is a 6-layer CNN trained at 8/255.
            AAA is the linear variant without calibration. *Warnings* names only the most frequent
            sign of gradient masking. BPDA differentiates the transform as the identity; AutoAttack
            was not run with it.

            AutoAttack is pyautoattack 0.2.0 with float pixels: the standard version, and `rand` for
            noise. It gets zero gradients for JPEG, where autograd would raise an error. Under
            noise, its examples count if a majority of {REPEAT_COUNT} repeats is wrong, and its own
            figure is in parentheses. Each run draws its own noise, in the clean pass too. The last
            row takes these images from AutoAttack's run in the `gradients` suite.""",
            _render_summary,
        ),
        Table(
            "Image counts",
            """*Missed* counts images that only AutoAttack fooled, and *Extra* those that only
            pinprick fooled. The last two columns count the images with each detection.""",
            _render_details,
        ),
    ],
    {"defenses": _render_summary},
)
