"""Robust accuracy and wall time of `cascade`, AutoAttack and PGD on the same module."""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from typing import Any

from benchmarks.formatting import NOT_MEASURED, format_table
from benchmarks.store import ResultStore
from benchmarks.suite import BenchmarkConfig, Table
from benchmarks.suites.gradients.workload import (
    PEER_BATCH_SIZE,
    ROBUST_2,
    ROBUST_8,
    ResumableMeasurement,
    Setting,
    Workload,
    list_robust_indices,
)

_SETTINGS = [
    Setting(ROBUST_8, "linf", "8/255"),
    Setting(ROBUST_8, "l2", "0.5"),
    Setting(ROBUST_2, "linf", "2/255"),
]
_IMAGE_COUNTS = {"cpu": 300, "cuda": 1000}
_REFERENCE, _FLOAT, _UINT8 = "AutoAttack", "`cascade`, float", "`cascade`, 8-bit"
_REPEAT_COUNT = 3


def _run_autoattack(workload: Workload, images: Any, labels: Any) -> Any:
    from pyautoattack import AutoAttack

    norm = workload.norm.capitalize()
    attack = AutoAttack(
        workload.module, norm=norm, eps=workload.eps, seed=0, device=workload.device
    )
    # On a GPU it is faster with one batch than with its default.
    batch_size = PEER_BATCH_SIZE if workload.device == "cpu" else len(images)
    return attack.run_standard_evaluation(images, labels, batch_size=batch_size)[0]


def _run_torchattacks(workload: Workload, images: Any, labels: Any) -> Any:
    import torch
    import torchattacks

    torch.manual_seed(0)
    attack_type = torchattacks.PGD if workload.norm == "linf" else torchattacks.PGDL2
    return attack_type(workload.module, eps=workload.eps, alpha=workload.eps / 4)(images, labels)


def _run_foolbox(workload: Workload, images: Any, labels: Any) -> Any:
    import foolbox
    import torch

    torch.manual_seed(0)
    attack = foolbox.attacks.LinfPGD() if workload.norm == "linf" else foolbox.attacks.L2PGD()
    model = foolbox.PyTorchModel(workload.module, (0, 1), device=workload.device)
    return attack(model, images, labels, epsilons=workload.eps)[1]


def _time_attack(run_attack: Callable[[], list[int]], repeat_count: int) -> dict[str, Any]:
    durations = []
    for _ in range(repeat_count):
        start = time.perf_counter()
        robust_indices = run_attack()
        durations.append(time.perf_counter() - start)
    return {"robust": robust_indices, "seconds": statistics.median(durations), "runs": durations}


def _measure_setting(setting: Setting, device: str, config: BenchmarkConfig) -> dict[str, Any]:
    import torch

    # Imports must not count towards a peer's time.
    for package in ("foolbox", "pyautoattack", "torchattacks"):
        import_module(package)
    workload = Workload(config, setting, _IMAGE_COUNTS[device], device)

    def run_cascade(pixels: str) -> list[int]:
        return list_robust_indices(workload.run_pinprick(pixels))

    # The earlier attacks warm up the module for AutoAttack, which is too slow to repeat.
    attacks = {
        "torchattacks PGD": _time_attack(
            partial(workload.run_peer, _run_torchattacks), _REPEAT_COUNT
        ),
        "Foolbox PGD": _time_attack(partial(workload.run_peer, _run_foolbox), 1),
        _FLOAT: _time_attack(partial(run_cascade, "float"), _REPEAT_COUNT),
        _UINT8: _time_attack(partial(run_cascade, "uint8"), _REPEAT_COUNT),
        _REFERENCE: _time_attack(partial(workload.run_peer, _run_autoattack), 1),
    }
    processor = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    return {"processor": processor, "images": len(workload.images), "attacks": attacks}


def _get_case_name(setting: Setting, device: str) -> str:
    return f"gradients-timing_{setting.key}_{device}"


def _load_results(store: ResultStore) -> Iterator[tuple[str, dict[str, Any]]]:
    for device in _IMAGE_COUNTS:
        for setting in _SETTINGS:
            if values := store.load_values(_get_case_name(setting, device)):
                yield f"{setting.title}; {values['images']} images, {values['processor']}", values


def _format_accuracy(values: dict[str, Any], name: str) -> str:
    return f"{len(values['attacks'][name]['robust']) / values['images']:.1%}"


def _format_speedup(values: dict[str, Any], name: str) -> str:
    return f"{values['attacks'][_REFERENCE]['seconds'] / values['attacks'][name]['seconds']:.0f}"


def _render_details(store: ResultStore) -> str:
    rows = []
    for title, values in _load_results(store):
        reference = set(values["attacks"][_REFERENCE]["robust"])
        for name, attack in reversed(values["attacks"].items()):
            robust = set(attack["robust"])
            rows.append(
                [
                    title if name == _REFERENCE else "",
                    name,
                    _format_accuracy(values, name),
                    len(robust - reference),
                    len(reference - robust),
                    f"{attack['seconds']:.2f}",
                    _format_speedup(values, name),
                ]
            )
    headers = ["Setting", "Attack", "Robust accuracy", "Missed", "Extra", "Seconds", "Speedup"]
    return format_table(headers, rows or [[NOT_MEASURED]])


def _render_summary(store: ResultStore) -> str:
    names = [_FLOAT, _UINT8, "torchattacks PGD", "Foolbox PGD"]
    rows = []
    for title, values in _load_results(store):
        seconds = values["attacks"][_REFERENCE]["seconds"]
        cells = (f"{_format_accuracy(values, n)}, {_format_speedup(values, n)}x" for n in names)
        rows.append([title, f"{_format_accuracy(values, _REFERENCE)}, {seconds:.0f} s", *cells])
    return format_table(["Setting", _REFERENCE, *names], rows or [[NOT_MEASURED]])


CASES = [
    ResumableMeasurement(
        _get_case_name(setting, device),
        partial(_measure_setting, setting, device),
        "cascade",
        device,
    )
    for device in _IMAGE_COUNTS
    for setting in _SETTINGS
]
TABLES = [
    Table(
        "Robust accuracy and time",
        "CIFAR-10 (JPEG copy). AutoAttack is pyautoattack 0.2.0's standard version. The PGD "
        "attacks take their default step counts: 10 in torchattacks 3.5.1 (step size eps/4), and "
        "40 (L∞) or 50 (L2) in Foolbox 3.3.4. Peers use float pixels. The time of `cascade` is "
        f"the whole `evaluate` call. It and torchattacks are the median of {_REPEAT_COUNT} runs; "
        "the others ran once. *Missed* counts images that only AutoAttack fooled, and *Extra* "
        "those that only this attack fooled.",
        _render_details,
    )
]
SUMMARIES = {"gradient-attacks": _render_summary}
