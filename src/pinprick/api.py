"""The entry points: evaluate a model, sweep radii and access levels, load and compare runs."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from os import PathLike
from typing import TYPE_CHECKING, Any

from pinprick.engine.progress import Progress
from pinprick.result import Result, SweepResult
from pinprick.runs.directory import read_run
from pinprick.session import Session, parse_request
from pinprick.sweeps import run_sweep

if TYPE_CHECKING:
    from pinprick.report.comparison import Comparison


def evaluate(
    model: Any,
    images: Any,
    labels: Any = None,
    norm: str = "linf",
    eps: float | str | None = None,
    budget: int = 1000,
    attack: Any = "auto",
    access: str = "auto",
    targets: Any = None,
    pixels: str = "uint8",
    seed: int = 0,
    batch_size: int | None = None,
    out: str | PathLike[str] | None = None,
    *,
    mask: Any = None,
    options: Mapping[str, Any] | None = None,
    classes: str | PathLike[str] | Sequence[str] | None = None,
    donors: Any = None,
    surrogates: Any = None,
    search_on: Any = None,
    known_examples: Any = None,
    progress: Callable[[Progress], None] | None = None,
    **keywords: Any,
) -> Result:
    """Attack each correctly classified image, and report how many were fooled.

    Args:
        model: A function, a `torch.nn.Module`, or a spec such as "model.onnx", "timm:NAME",
            "hf:NAME", "file.py:object" or a URL.
        images: An array, a tensor, a PyTorch `Dataset`, a `DataLoader` or any iterable of
            batches, a directory, or a CSV, .npz or Parquet file.
        labels: One class per image. None takes them from the files, else from the model.
        norm: "linf", "l2", "l1", "l0" (a few pixels) or "patch" (one square).
        eps: The perturbation's maximum norm, on the [0, 1] scale; "8/255" works, and is the
            default for "linf". For "l0" it is a number of pixels, and for "patch" the side.
        budget: Attack queries per image and attack.
        attack: A name from `pinprick attacks`, your own attack, or several in a list.
        access: "label" hides scores from the attack; "auto" shows all that the model returns;
            "gradients" attacks with the model's weights.
        targets: None for untargeted, one class per image, "random", or "file" (a data column).
        pixels: "uint8" makes every query a real 8-bit image; "float" is as in the papers.
        seed: Seeds the attacks and, unless `sample_seed` is given, the sample and random targets.
        batch_size: The maximum images per call. None measures what is fastest.
        out: A directory. The run is saved there as it goes, and the same call resumes it.
        mask: The pixels that may change, for all images or for each: a boolean (H, W) or (N, H, W)
            array, an image or .npy file, or a directory of images matched by file name.
        options: The attack's own options.
        classes: Class names in the model's order, or a file of them.
        donors: Images for targeted attacks to start from. None takes them from `images`.
        surrogates: PyTorch or ONNX models, with any classes, whose gradients guide the search.
            "auto" downloads five small ImageNet networks.
        search_on: "int8", "bf16" or a model: a faster copy to search on. The model itself
            confirms each success.
        known_examples: Earlier runs, as directories or results. Their adversarial examples are
            queried first, out of the budget.
        progress: Called with a `Progress` snapshot about ten times a second.
        **keywords: Every other option of `pinprick run`, such as `limit`, `minimize` or `mean`.

    Raises:
        InputError: The input is refused; the message gives the fix.
        RunStopped: The model or the disk failed during the clean pass. A later failure gives a
            result that is not `complete`.
    """
    given: dict[str, Any] = {"norm": norm, "eps": eps, "budget": budget, "access": access}
    given |= {"pixels": pixels, "seed": seed, "batch_size": batch_size, "out": out, **keywords}
    given |= {"labels": labels, "targets": targets, "attack": attack, "options": options}
    given |= {"classes": classes, "donors": donors, "surrogates": surrogates, "mask": mask}
    request = parse_request(given | {"search_on": search_on, "known_examples": known_examples})
    with ExitStack() as stack:
        session = Session(stack, model, images, [request])
        return session.run_request(request, session.data, progress)


def sweep(
    model: Any,
    images: Any,
    labels: Any = None,
    *,
    eps: Sequence[float | str] | float | str,
    access: Sequence[str] | str = "auto",
    out: str | PathLike[str] | None = None,
    progress: Callable[[Progress], None] | None = None,
    **keywords: Any,
) -> SweepResult:
    """Measure robust accuracy at each radius in `eps`, under each level in `access`.

    The clean pass is paid for once. An adversarial example counts in every cell whose radius and
    access allow it, so only the remaining images are attacked there.

    Args:
        eps: The radii, as a list or as "2/255,4/255".
        access: The access levels, as a list or as "label,scores,gradients".
        out: A directory for one ordinary run per cell and `report.html`. The same call resumes it.
        **keywords: As for `evaluate`, without `minimize` and `fail_under`. `max_queries` caps the
            whole sweep.
    """
    keywords |= {"labels": labels, "eps": eps, "access": access, "out": out}
    return run_sweep(model, images, keywords, progress)


def load(path: str | PathLike[str]) -> Result:
    """Open the run that `evaluate(..., out=path)` saved, finished or not."""
    return Result(read_run(path))


def compare(
    *runs: Result | str | PathLike[str],
    names: Sequence[str] | None = None,
    fail_on_regression: bool = False,
) -> "Comparison":
    """Test each run against the first on their shared images, as `pinprick compare` does.

    Args:
        runs: Results or saved runs' directories; or one run, to compare its attacks.
        names: One per run. None uses the directories.
        fail_on_regression: Apply the regression gate, which decides `Comparison.passed`.
    """
    from pinprick.report import comparison

    items = (item for run in runs for item in (run if isinstance(run, list | tuple) else [run]))
    opened = [item.run if isinstance(item, Result) else read_run(item) for item in items]
    return comparison.compare(opened, names, fail_on_regression=fail_on_regression)
