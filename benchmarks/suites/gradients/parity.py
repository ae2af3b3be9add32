"""`apgd` beside pyautoattack's implementation, on the same images."""

from functools import partial
from typing import Any

from benchmarks.formatting import NOT_MEASURED, format_table
from benchmarks.store import ResultStore
from benchmarks.suite import BenchmarkConfig, Table
from benchmarks.suites.gradients.workload import (
    ROBUST_2,
    ResumableMeasurement,
    Setting,
    Workload,
    list_robust_indices,
)

_SETTINGS = [
    Setting(ROBUST_2, "linf", "4/255"),
    Setting(ROBUST_2, "l2", "0.5"),
    Setting(ROBUST_2, "l1", "5"),
]
_PEER_LOSS_NAMES = {"cross-entropy": "ce", "dlr": "dlr", "targeted-dlr": "dlr-targeted"}
_IMAGE_COUNT = 200
_RIVAL_COUNT = 3


def _run_peer_apgd(loss: str, workload: Workload, images: Any, labels: Any) -> Any:
    from pyautoattack.autopgd_base import APGDAttack, APGDAttack_targeted

    if loss == "targeted-dlr":
        create_attack = partial(APGDAttack_targeted, n_target_classes=_RIVAL_COUNT)
    else:
        create_attack = partial(APGDAttack, loss=_PEER_LOSS_NAMES[loss])
    attack = create_attack(
        workload.module,
        norm=workload.norm.capitalize(),
        eps=workload.eps,
        use_largereps=workload.norm == "l1",
    )
    return attack.perturb(images, labels)


def _measure_setting(setting: Setting, config: BenchmarkConfig) -> dict[str, Any]:
    workload, losses = Workload(config, setting, _IMAGE_COUNT), {}
    for loss in _PEER_LOSS_NAMES:
        # A budget of 3 covers the candidates but leaves no query attack to mask a difference.
        options = {"loss": loss, "rivals": _RIVAL_COUNT}
        result = workload.run_pinprick("float", attack="apgd", options=options, budget=3)
        losses[loss] = {
            "pinprick": list_robust_indices(result),
            "peer": workload.run_peer(partial(_run_peer_apgd, loss)),
        }
    return {"images": len(workload.images), "losses": losses}


def _get_case_name(setting: Setting) -> str:
    return f"gradients-parity_{setting.key}"


def _render_table(store: ResultStore) -> str:
    rows = []
    for setting in _SETTINGS:
        values = store.load_values(_get_case_name(setting)) or {"losses": {}}
        for loss, robust in values["losses"].items():
            ours, peers = set(robust["pinprick"]), set(robust["peer"])
            accuracies = (f"{len(indices) / values['images']:.1%}" for indices in (ours, peers))
            rows.append([setting.title, loss, *accuracies, len(ours - peers), len(peers - ours)])
    headers = ["Setting", "Loss", "`apgd`", "pyautoattack", "Missed", "Extra"]
    return format_table(headers, rows or [[NOT_MEASURED]])


CASES = [
    ResumableMeasurement(_get_case_name(setting), partial(_measure_setting, setting), "apgd")
    for setting in _SETTINGS
]
TABLES = [
    Table(
        "APGD beside pyautoattack",
        f"Robust accuracy on {_IMAGE_COUNT} images with float pixels, after one run of 100 steps "
        f"(targeted DLR: one for each of {_RIVAL_COUNT} classes). The random starts differ. "
        "*Missed* counts images that only pyautoattack fooled, and *Extra* those that only "
        "`apgd` fooled.",
        _render_table,
    )
]
