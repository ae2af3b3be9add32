"""Baseline options, tuned on the `tune` images of the small models and ResNet-18.

Other ImageNet models use ResNet-18's options, unless the authors give one for that architecture.
"""

from typing import Any

from benchmarks.cells import Cell
from benchmarks.models import DEIT, MNIST, RESNET20, ROBUST

# (model key, norm, eps, targeted) -> (fraction, horizon)
_SQUARE_OPTIONS = {
    ("resnet20", "linf", "12/255", False): (0.3, 3000),
    ("resnet20", "linf", "25/255", True): (0.3, 3000),
    ("resnet20", "l2", "0.5", False): (0.3, 3000),
    ("robust", "linf", "8/255", False): (0.15, 10_000),
    ("resnet18-int8", "linf", "12/255", False): (0.15, 10_000),
    ("resnet18-int8", "l2", "5", False): (0.3, 10_000),
}


def get_tuned_options(attack: str, cell: Cell) -> dict[str, Any]:
    model = cell.model
    is_small_model = model in (MNIST, RESNET20, ROBUST)
    match attack:
        case "square":
            fraction, horizon = _SQUARE_OPTIONS[model.key, cell.norm, cell.eps, cell.targeted]
            return {"fraction": fraction, "horizon": horizon}
        case "bayes" if model == RESNET20 and cell.norm == "linf":
            return {"side": 16 if cell.targeted else 11}
        case "rays" if model == MNIST:
            return {"resolution": 1}
        case "dpattack" if model == MNIST:
            return {"block": 2}
        case "dpattack" if model == DEIT:
            return {"block": 4}
        case "cgba":
            return {"samples": 10, "band": 0.75 if is_small_model else 0.125}
        case "hopskipjump":
            return {"samples": 10, "starts": 10} if cell.targeted else {"samples": 10}
        case "sign-opt" | "sign-opt-fft":
            return {"starts": 10, "samples": 50}
        case "opt":
            return {"starts": 10}
    return {}
