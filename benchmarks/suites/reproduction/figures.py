"""Figures 1 to 3 of the Bayes paper."""

from typing import Any

import numpy as np
from matplotlib.cbook import get_sample_data
from matplotlib.figure import Figure
from numpy.typing import NDArray
from PIL import Image, ImageOps

import pinprick
from benchmarks.formatting import NOT_MEASURED
from benchmarks.models import RESNET50
from benchmarks.plots import plot_success_curves
from benchmarks.store import ResultStore
from benchmarks.suite import BenchmarkConfig
from benchmarks.suites.reproduction import cases
from pinprick.attacks.subspaces import NearestSubspace
from pinprick.pixels import to_float

EXAMPLE_NAME = "bayes-example"
_EXAMPLE_CELL = cases.build_bayes_cell(RESNET50, "linf", "0.05", "nearest")


def _load_sample_image() -> NDArray[np.float32]:
    """Load Matplotlib's public-domain sample; the benchmark images are not redistributed."""
    with Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False)) as image:
        return to_float(np.asarray(ImageOps.fit(image, (224, 224))))


def find_example(config: BenchmarkConfig) -> dict[str, Any]:
    arguments = _EXAMPLE_CELL.build_arguments(config, images=_load_sample_image()[None])
    run = pinprick.evaluate(**arguments).run
    (record,) = run.records
    (attempt,) = record.attempts
    if attempt.status != "fooled" or record.label is None or attempt.label is None:
        raise RuntimeError(f"No adversarial example to plot: status={attempt.status!r}.")
    return {
        "latent": np.round(attempt.notes["latent"], 4).tolist(),
        "queries": attempt.queries,
        "labels": [
            run.get_class_name(label).split(",")[0] for label in (record.label, attempt.label)
        ],
    }


def plot_example(store: ResultStore) -> Figure:
    figure = Figure((10, 2.9), layout="constrained")
    values = store.load_values(EXAMPLE_NAME)
    if values is None:
        figure.text(0.5, 0.5, NOT_MEASURED, ha="center", color="gray")
        return figure
    latent, original = np.array(values["latent"]), _load_sample_image()
    latent /= np.abs(latent).max()
    direction = NearestSubspace((3, 224, 224), latent.shape[1]).to_perturbation(latent)
    perturbation = float(_EXAMPLE_CELL.eps) * direction.transpose(1, 2, 0)
    clean_label, adversarial_label = values["labels"]
    panels = {
        f"Latent, {'x'.join(map(str, latent.shape))}": (latent.transpose(1, 2, 0) + 1) / 2,
        "Perturbation, on gray": 0.5 + perturbation,
        f"Original: {clean_label}": original,
        f"Query {values['queries']}: {adversarial_label}": original + perturbation,
    }
    for axes, (title, image) in zip(figure.subplots(1, 4), panels.items(), strict=True):
        axes.imshow(image.clip(0, 1), interpolation="nearest")
        axes.set_title(title, fontsize=10)
        axes.set_axis_off()
    return figure


def plot_imagenet_curves(store: ResultStore) -> Figure:
    measured_models = {entry.cell.model for entry in cases.TABLE_3 if entry.load_outcome(store)}
    models = [m for m in cases.IMAGENET_MODELS if m in measured_models] or [RESNET50]
    figure = Figure((14, 3 * len(models)), layout="constrained")
    for axes_row, model in zip(figure.subplots(len(models), 3, squeeze=False), models, strict=True):
        for axes, eps in zip(axes_row, cases.L2_RADII, strict=True):
            entries = [e for e in cases.TABLE_3 if (e.cell.model, e.eps) == (model, eps)]
            outcomes = {entry.cell.attack: entry.load_outcome(store) for entry in entries}
            plot_success_curves(axes, f"{model.title}, L2 {eps}", outcomes)
    return figure


def plot_small_model_curves(store: ResultStore) -> Figure:
    figure = Figure((12, 3.6), layout="constrained")
    for axes, cells in zip(figure.subplots(1, 2), cases.FIGURE_3, strict=True):
        outcomes = {cell.attack: cell.load_outcome(store) for cell in cells}
        plot_success_curves(axes, cells[0].setting_title, outcomes)
    return figure
