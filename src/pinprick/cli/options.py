"""The options that map to keywords of `evaluate` and `verify`.

An option group is a function that is never called: Typer reads the options from its parameters,
and its docstring is the title of its panel in `--help`. Every option defaults to None and is
forwarded only if the user passed it, so defaults and validation exist only in the Python API.
"""

# ruff: noqa: B008  (Typer declares options as parameter defaults.)

import csv
from collections.abc import Callable
from typing import Any

import typer
from typer.core import TyperOption

from pinprick.errors import InputError

type OptionGroup = Callable[..., None]


def build_options(group: OptionGroup) -> list[TyperOption]:
    app = typer.Typer(add_completion=False)
    app.command()(group)
    options = [p for p in typer.main.get_command(app).params if isinstance(p, TyperOption)]
    for option in options:
        option.rich_help_panel = group.__doc__
    return options


def _define_option(metavar: str, help_text: str, *flags: str) -> Any:
    """Without `flags`, the flag is the parameter's name, and a boolean also gets `--no-NAME`."""
    return typer.Option(None, *flags, metavar=metavar, help=help_text, show_default=False)


def _parse_attack_options(assignments: list[str]) -> dict[str, str]:
    values = {}
    for text in assignments:
        key, separator, value = map(str.strip, text.partition("="))
        if not (key and separator):
            raise InputError(f"--option takes KEY=VALUE, not {text!r}. See: pinprick attacks NAME")
        if key in values:
            raise InputError(f"--option {key} is given twice. Remove one.")
        values[key] = value
    return values


def _parse_labels(values: list[str]) -> list[str]:
    """Each value is a CSV row, so that a quoted label may contain a comma."""
    lines = (line for value in values for line in value.splitlines() or [""])
    rows = csv.reader(lines, skipinitialspace=True)
    return [label.strip() for row in rows for label in row or [""]]


VALUE_PARSERS: dict[str, Callable[[Any], Any]] = {
    "attack": ",".join,
    "abstain_labels": _parse_labels,
    "options": _parse_attack_options,
}
"""Conversions for the options whose API value differs from the parsed one."""


def declare_threat_options(
    norm: str | None = _define_option(
        "NORM", "linf, l2, l1, l0 (a few pixels) or patch (one square). Default: linf."
    ),
    eps: str | None = _define_option(
        "RADIUS",
        "Maximum perturbation norm, on the 0 to 1 pixel scale: 0.03 or 8/255. Required except "
        "under linf, where it defaults to 8/255. Under l0 the number of pixels; under patch "
        "the side.",
    ),
    mask: str | None = _define_option(
        "PATH",
        "Change only the white pixels of this image or .npy file, or of each image's file in "
        "this directory.",
    ),
    budget: int | None = _define_option("N", "Attack queries per image. Default: 1000."),
    access: str | None = _define_option(
        "LEVEL",
        "label (decision-based), scores, gradients (white-box), or auto for the full output. "
        "Default: auto.",
    ),
    targets: str | None = _define_option(
        "SOURCE", "Run a targeted attack: random, or file for the data's target column."
    ),
    pixels: str | None = _define_option(
        "GRID", "uint8 for 8-bit images, or float as in papers. Default: uint8."
    ),
    minimize: bool | None = _define_option(
        "", "Use the whole budget to minimize each perturbation. Needs no --eps.", "--minimize"
    ),
) -> None:
    """Threat model"""


def declare_criterion_option(
    criterion: str | None = _define_option(
        "GOAL",
        "top-K (the true class leaves the top K, or the target enters it), abstain, or "
        "file.py:function. Default: top-1.",
    ),
) -> None:
    """Criterion"""


def declare_decision_options(
    threshold: float | None = _define_option(
        "SCORE", "The probability from which a binary score or --tag is positive, if not 0.5."
    ),
    min_confidence: float | None = _define_option(
        "PROBABILITY", "A lower top probability is an abstention."
    ),
    abstain_labels: list[str] | None = _define_option(
        "LABELS", 'Replies that are abstentions. Repeatable, or a CSV row: unsure,-1,"no, sorry".'
    ),
) -> None:
    """Criterion"""


def declare_out_option(
    out: str | None = _define_option(
        "DIRECTORY", "Save the run here, with report.html. The same command resumes it."
    ),
) -> None:
    """Results"""


def declare_gate_option(
    fail_under: float | None = _define_option(
        "FRACTION", "Exit 1 unless robust accuracy's whole 95% interval reaches this, such as 0.4."
    ),
) -> None:
    """Results"""


def declare_attack_options(
    attack: list[str] | None = _define_option(
        "NAME",
        "From `pinprick attacks`, or file.py:object. Repeatable, or a list: weave,square. "
        "Default: auto.",
    ),
    options: list[str] | None = _define_option(
        "KEY=VALUE", "An attack's option. Repeatable.", "--option"
    ),
    seed: int | None = _define_option("N", "Seeds the attacks. Default: 0."),
    donors: str | None = _define_option(
        "DATA", "Starting images of the target classes, instead of those in DATA."
    ),
    surrogates: list[str] | None = _define_option(
        "MODEL",
        "A PyTorch or ONNX model whose gradients guide the search, or auto to download public "
        "ones. Repeatable.",
        "--surrogate",
    ),
    known_examples: list[str] | None = _define_option(
        "RUN", "An earlier run whose adversarial examples are queried first. Repeatable."
    ),
    search_on: str | None = _define_option(
        "COPY", "Search on a faster copy (int8, bf16 or a model) and verify on MODEL."
    ),
) -> None:
    """Attack"""


def declare_data_options(
    labels: str | None = _define_option("FILE", "A CSV that labels a directory's files, or .npy."),
    classes: str | None = _define_option(
        "FILE", "Class names in the model's order, one per line or as JSON."
    ),
    limit: int | None = _define_option("N", "Evaluate a seeded random sample of N images."),
    sample_seed: int | None = _define_option(
        "N", "Seeds --limit and random targets, instead of --seed."
    ),
    size: str | None = _define_option("HxW", "Resize before the attack: 224, or 128x188."),
    channels: int | None = _define_option(
        "N", "1 for grayscale or 3 for RGB, if the model does not declare it."
    ),
    bit_depth: int | None = _define_option(
        "N", "The significant bits of files deeper than 8 bits, such as 12."
    ),
    layout: str | None = _define_option("AXES", "nchw, nhwc or nhw, if the shape is ambiguous."),
    image_key: str | None = _define_option("NAME", "The column or key of the images."),
    label_key: str | None = _define_option("NAME", "The column or key of the labels."),
    allow_low_accuracy: bool | None = _define_option(
        "", "Continue even if clean accuracy is near chance.", "--allow-low-accuracy"
    ),
) -> None:
    """Data"""


def declare_model_options(
    mean: str | None = _define_option("R,G,B", "Per-channel mean for input normalization."),
    std: str | None = _define_option("R,G,B", "Per-channel standard deviation, likewise."),
    pixel_range: int | None = _define_option(
        "N", "The model's maximum pixel value: 255, or 1 unless an ONNX file declares it."
    ),
    channel_order: str | None = _define_option(
        "ORDER", "The model takes rgb or bgr; --mean and --std are in that order."
    ),
    channels_last: bool | None = _define_option(
        "", "The model takes (n, H, W, C). Detected for ONNX files."
    ),
    onnx_output: str | None = _define_option(
        "NAME", "The ONNX or TFLite output with the scores or labels."
    ),
    fixed_batch_size: int | None = _define_option(
        "N", "Pad every batch of a function or module to N images."
    ),
    tag: str | None = _define_option(
        "NAME", "The one output of a multi-label model to attack, by name or index."
    ),
    output: str | None = _define_option(
        "TYPE", "The model returns labels, logits or probabilities. Default: auto."
    ),
    randomised: bool | None = _define_option(
        "", "Skip the probe, and verify each example by a majority of repeats.", "--randomised"
    ),
) -> None:
    """Model"""


def declare_performance_options(
    batch_size: int | None = _define_option(
        "N", "Maximum images per call, instead of auto-tuning."
    ),
    device: str | None = _define_option("NAME", "cpu, cuda, cuda:N, or mps for PyTorch models."),
    runtime: str | None = _define_option(
        "NAME", "Runtime for a local model: torch, onnx or openvino. Default: auto."
    ),
    precision: str | None = _define_option(
        "NAME", "bf16 changes the outputs, and requires openvino. Default: float32."
    ),
    threads: int | None = _define_option("N", "Maximum CPU threads for the model."),
    workers: int | None = _define_option("N", "Worker processes. Default: chosen by timing."),
    ray: str | None = _define_option("ADDRESS", "Run the workers on this Ray cluster."),
) -> None:
    """Performance"""


def declare_limit_options(
    max_queries: int | None = _define_option("N", "Maximum total queries, retries included."),
    rate: float | None = _define_option("N", "Maximum queries per second."),
    retries: int | None = _define_option("N", "Retries after a transient failure. Default: 8."),
) -> None:
    """Limits"""


def declare_endpoint_options(
    protocol: str | None = _define_option(
        "NAME", "oip, tf-serving, mlflow, gradio, bentoml, huggingface, png or template. Detected."
    ),
    headers: list[str] | None = _define_option(
        "TEXT",
        '"Name: value"; never saved. PINPRICK_TOKEN also keeps a token out of the shell history. '
        "Repeatable.",
        "--header",
    ),
    concurrency: int | None = _define_option("N", "Concurrent requests. Default: 4."),
    timeout: float | None = _define_option("SECONDS", "Per request, reply included. Default: 60."),
    startup_timeout: float | None = _define_option(
        "SECONDS", "How long to wait for a server that is starting. Default: 600."
    ),
    max_reply_mb: float | None = _define_option(
        "MB", "Maximum reply size after decompression. Default: 32."
    ),
    input_name: str | None = _define_option("NAME", "The input tensor, if metadata omits it."),
    input_shape: str | None = _define_option(
        "SHAPE", "One image's shape as the server expects it, such as 3,224,224."
    ),
    input_dtype: str | None = _define_option("TYPE", "uint8, float16, float32, float64 or png."),
    output_name: str | None = _define_option("NAME", "The tensor with the scores or labels."),
    signature: str | None = _define_option(
        "NAME", "The TensorFlow Serving signature. Default: serving_default."
    ),
    binary: bool | None = _define_option("", "Force raw tensors or JSON, overriding detection."),
    top_k: int | None = _define_option(
        "N", "Classes to request from a Hugging Face endpoint. Default: 10."
    ),
    request_field: str | None = _define_option(
        "NAME", "The request field for the image file, unless it is the whole body."
    ),
    request_format: str | None = _define_option(
        "NAME", "That field as multipart or json, or a base64 body. Default: multipart."
    ),
    request_template: str | None = _define_option(
        "FILE", "A JSON request body with ${image_base64}, ${image_data_uri} or ${tensor}."
    ),
    image_format: str | None = _define_option(
        "NAME", "png, or jpeg for a service that takes nothing else. Default: png."
    ),
    reply_path: str | None = _define_option(
        "PATH", "JMESPath to the label or scores in a JSON reply: result[0].label."
    ),
) -> None:
    """Endpoint"""


def declare_verification_options(
    transfer: bool | None = _define_option(
        "",
        "Count the examples that transfer to MODEL, instead of requiring that all are adversarial.",
    ),
    criterion: str | None = _define_option(
        "FUNCTION", "The run's file.py:function, which a saved run never executes by itself."
    ),
) -> None:
    """Verification"""


_QUERY_GROUPS = (
    declare_model_options,
    declare_performance_options,
    declare_limit_options,
    declare_endpoint_options,
)
RUN_GROUPS = (
    declare_threat_options,
    declare_criterion_option,
    declare_decision_options,
    declare_out_option,
    declare_gate_option,
    declare_attack_options,
    declare_data_options,
    *_QUERY_GROUPS,
)
VERIFY_GROUPS = (declare_verification_options, *_QUERY_GROUPS)
