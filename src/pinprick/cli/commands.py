"""The Typer application, and its commands that run an evaluation or read a saved one.

`context.obj` holds the API keywords that the user passed; see `register_command`.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pinprick.cli import attacks, options
from pinprick.cli.base import CommandGroup, CommandResult, register_command
from pinprick.cli.process import ExitStatus, print_message
from pinprick.errors import InputError

if TYPE_CHECKING:
    from pinprick.report.comparison import Comparison
    from pinprick.result import Result, SweepResult

_FORMAT_TITLES = {
    "html": "Report",
    "markdown": "Markdown",
    "junit": "JUnit",
    "latex": "LaTeX",
    "csv": "Table",
    "pdf": "Charts",
}
_TEXT_FORMATS = ("markdown", "junit", "latex")
"""Their methods return a string. The others take a path."""


def _define_argument(metavar: str, help_text: str) -> Any:
    return typer.Argument(metavar=metavar, help=help_text, show_default=False)


def _define_output_option(flag: str, metavar: str, help_text: str) -> Any:
    return typer.Option(
        flag, metavar=metavar, help=help_text, show_default=False, rich_help_panel="Results"
    )


ModelSpec = Annotated[
    str,
    _define_argument(
        "MODEL",
        "FILE.onnx, .pt2 or .tflite, timm:NAME, hf:NAME, file.py:object, module:object or a URL.",
    ),
]
DataPath = Annotated[
    str,
    _define_argument(
        "DATA",
        "A directory of images, a label CSV, .npz, Parquet, an image or file.py:loader.",
    ),
]
SweepRadii = Annotated[
    str,
    typer.Option(
        metavar="RADII",
        help="Radii on the 0 to 1 pixel scale: 2/255,4/255,8/255.",
        rich_help_panel="Threat model",
    ),
]
SweepAccessLevels = Annotated[
    str,
    typer.Option(
        metavar="LEVELS", help="Any of label,scores,gradients.", rich_help_panel="Threat model"
    ),
]
RunDirectory = Annotated[Path, _define_argument("RUN", "A run's --out directory.")]
RunDirectories = Annotated[
    list[Path],
    _define_argument(
        "RUN...", "Runs' --out directories: two or more, or one with several attacks."
    ),
]
JsonFlag = Annotated[
    bool, _define_output_option("--json", "", "Print one JSON object instead of text.")
]
MarkdownPath = Annotated[
    Path | None, _define_output_option("--markdown", "FILE", "Write the summary as Markdown.")
]
HtmlPath = Annotated[Path | None, _define_output_option("--html", "FILE", "Write the HTML report.")]
CsvPath = Annotated[Path | None, _define_output_option("--csv", "FILE", "Write one row per image.")]
SummaryCsvPath = Annotated[
    Path | None, _define_output_option("--csv", "FILE", "Write a table with one row per run.")
]
LatexPath = Annotated[
    Path | None, _define_output_option("--latex", "FILE", "Write the summary table as LaTeX.")
]
PdfPath = Annotated[
    Path | None, _define_output_option("--pdf", "FILE", "Write the charts, one per page.")
]
JunitPath = Annotated[
    Path | None, _define_output_option("--junit", "FILE", "Write the gate's verdict as JUnit XML.")
]
RegressionFlag = Annotated[
    bool,
    _define_output_option(
        "--fail-on-regression", "", "Exit 1 if a run is significantly less robust than the first."
    ),
]
ExamplesDirectory = Annotated[
    Path | None,
    _define_output_option(
        "--examples", "DIRECTORY", "Copy the adversarial examples, one subdirectory per true class."
    ),
]


def run_evaluation(
    context: typer.Context,
    model: ModelSpec,
    data: DataPath,
    as_json: JsonFlag = False,
    markdown: MarkdownPath = None,
    junit: JunitPath = None,
) -> CommandResult:
    """Attack a model on your images, and report its robust accuracy.

    Test only models that you own or are authorized to test.
    """
    result = _call_api("evaluate", model, data, context.obj)
    return _finish_command(
        result, as_json, _get_exit_status(result), markdown=markdown, junit=junit
    )


def run_sweep(
    context: typer.Context,
    model: ModelSpec,
    data: DataPath,
    eps: SweepRadii,
    access: SweepAccessLevels = "auto",
    as_json: JsonFlag = False,
    markdown: MarkdownPath = None,
    latex: LatexPath = None,
    csv: SummaryCsvPath = None,
    pdf: PdfPath = None,
) -> CommandResult:
    """Measure robust accuracy at several radii and access levels, and chart it.

    --out gets one run per cell. An example counts in every cell that allows it.
    """
    sweep = _call_api("sweep", model, data, context.obj | {"eps": eps, "access": access})
    exit_status = ExitStatus.SUCCESS if sweep.complete else ExitStatus.INCOMPLETE
    return _finish_command(
        sweep, as_json, exit_status, markdown=markdown, latex=latex, csv=csv, pdf=pdf
    )


def _call_api(function_name: str, model: str, data: str, keywords: dict[str, Any]) -> Any:
    """Call a function of `pinprick.api` with a progress display, and print its report's path."""
    out = keywords.get("out")
    try:
        from pinprick import api
        from pinprick.cli.progress import display_progress
        from pinprick.runs.directory import REPORT_FILE

        with display_progress(is_sweep=function_name == "sweep") as progress:
            result = getattr(api, function_name)(model, data, progress=progress, **keywords)
    except KeyboardInterrupt:
        raise KeyboardInterrupt(
            f"Run the same command again to resume from {out}."
            if out is not None
            else "Nothing was saved. With --out DIRECTORY, a run can be resumed."
        ) from None
    if out is not None and (report_path := Path(out).expanduser() / REPORT_FILE).exists():
        print_message(f"Report: {report_path}")
    return result


def run_demo(context: typer.Context, as_json: JsonFlag = False) -> CommandResult:
    """Run a decision-based attack on a small bundled model, offline."""
    from pinprick.demo import IMAGES, MODEL

    print_message(
        "A small CNN and 200 of Zalando's Fashion-MNIST test images. The attack sees labels only."
    )
    model, data = (
        str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
        for path in (MODEL, IMAGES)
    )
    context.obj |= {"eps": "32/255", "budget": 200, "access": "label"}
    return run_evaluation(context, model, data, as_json)


def report_run(
    context: typer.Context,
    directory: RunDirectory,
    as_json: JsonFlag = False,
    html: HtmlPath = None,
    markdown: MarkdownPath = None,
    junit: JunitPath = None,
    csv: CsvPath = None,
    pdf: PdfPath = None,
    examples: ExamplesDirectory = None,
) -> CommandResult:
    """Print a saved run's summary, regenerate its report, or export it. Sends no query."""
    from pinprick.result import Result
    from pinprick.runs.directory import HEADER_FILE, REPORT_FILE, read_run

    if cells := sorted(str(path.parent) for path in directory.glob(f"*-eps-*/{HEADER_FILE}")):
        raise InputError(
            f"{directory} holds a sweep. Repeat its pinprick sweep command to regenerate its "
            f"report, or name one of its runs: {', '.join(cells)}"
        )
    result = Result(read_run(directory), **context.obj)
    if not (html or markdown or junit or csv or pdf or examples or as_json or context.obj):
        # Only when no option is passed, so that a read-only run can still be exported.
        html = directory / REPORT_FILE
    if examples is not None:
        result.export_examples(examples)
        print_message(f"Examples: {examples}")
    paths = {"html": html, "markdown": markdown, "junit": junit, "csv": csv, "pdf": pdf}
    return _finish_command(result, as_json, _get_exit_status(result), **paths)


def compare_runs(
    directories: RunDirectories,
    fail_on_regression: RegressionFlag = False,
    as_json: JsonFlag = False,
    html: HtmlPath = None,
    markdown: MarkdownPath = None,
    junit: JunitPath = None,
    latex: LatexPath = None,
    csv: SummaryCsvPath = None,
    pdf: PdfPath = None,
) -> CommandResult:
    """Compare runs, with a paired test of each against the first on their common images."""
    from pinprick.report.comparison import compare
    from pinprick.runs.directory import read_run

    runs = [read_run(directory) for directory in directories]
    comparison = compare(runs, fail_on_regression=fail_on_regression)
    exit_status = _get_exit_status(comparison)
    if comparison.complete and any(gate.verdict.status == "error" for gate in comparison.gates):
        exit_status = ExitStatus.INVALID_INPUT
    paths = {"html": html, "markdown": markdown, "junit": junit, "latex": latex}
    return _finish_command(comparison, as_json, exit_status, **paths, csv=csv, pdf=pdf)


def verify_run(
    context: typer.Context, directory: RunDirectory, model: ModelSpec, as_json: JsonFlag = False
) -> CommandResult:
    """Recheck each saved example's distance and label, or measure transfer to another model.

    Pass the model options that the run used, such as --mean and --std.
    """
    from pinprick.verify import verify

    verification = verify(directory, model, **context.obj)
    exit_status = ExitStatus.SUCCESS if verification.passed else ExitStatus.CHECK_FAILED
    return CommandResult(verification.to_dict() if as_json else str(verification), exit_status)


def _get_exit_status(result: "Result | Comparison") -> ExitStatus:
    if not result.complete:
        return ExitStatus.INCOMPLETE
    return ExitStatus.SUCCESS if result.passed else ExitStatus.CHECK_FAILED


def _finish_command(
    result: "Result | SweepResult | Comparison",
    as_json: bool,
    exit_status: ExitStatus,
    **paths_by_format: Path | None,
) -> CommandResult:
    """Write the requested files. The summary is returned even if one cannot be written."""
    from pinprick.report.export import write_text

    for name, path in paths_by_format.items():
        if path is None:
            continue
        export = getattr(result, "report" if name == "html" else f"to_{name}")
        try:
            written_path = write_text(export(), path) if name in _TEXT_FORMATS else export(path)
            print_message(f"{_FORMAT_TITLES[name]}: {written_path}")
        except InputError as error:
            print_message(f"Error: {error}")
            exit_status = ExitStatus.INVALID_INPUT
    return CommandResult(result.to_dict() if as_json else str(result), exit_status)


app = typer.Typer(
    cls=CommandGroup,
    add_completion=False,
    no_args_is_help=True,
    # Typer's tracebacks can show local variables, which may contain tokens.
    pretty_exceptions_enable=False,
    rich_markup_mode="rich",
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="Exit status: 0 done, 1 a failed gate or verify, 2 invalid input, "
    "3 incomplete or crashed.",
)
register_command(app, "demo", run_demo, options.declare_out_option)
register_command(app, "run", run_evaluation, *options.RUN_GROUPS)
register_command(
    app,
    "sweep",
    run_sweep,
    *options.RUN_GROUPS,
    exclude=("eps", "access", "minimize", "fail_under"),
)
register_command(app, "attacks", attacks.describe_attacks)
register_command(app, "report", report_run, options.declare_gate_option)
register_command(app, "compare", compare_runs)
register_command(app, "verify", verify_run, *options.VERIFY_GROUPS, exclude=("workers", "ray"))


def _print_version(requested: bool) -> None:
    if requested:
        from importlib.metadata import version

        print("pinprick", version("pinprick"), flush=True)
        raise typer.Exit


def _print_help(context: typer.Context, requested: bool) -> None:
    if requested:
        typer.echo(context.get_help())
        raise typer.Exit


_VERSION = typer.Option("--version", callback=_print_version, metavar="", help="Show the version.")
_HELP = typer.Option("--help", "-h", callback=_print_help, metavar="", help="Show this message.")


# Typer's top-level --help option imports Pydantic even when it is not passed, which would make
# `run --help` 50% slower.
@app.callback(add_help_option=False)
def _declare_global_options(
    version: Annotated[bool, _VERSION] = False, show_help: Annotated[bool, _HELP] = False
) -> None:
    """Measure an image classifier's robustness to adversarial attacks."""
