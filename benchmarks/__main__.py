"""`python -m benchmarks`: run cases, list their status, and generate the tables and figures."""

import shutil
import time
import traceback
from enum import StrEnum
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated

import typer

from benchmarks import REPOSITORY_ROOT, RESULTS_DIRECTORY, WORK_DIRECTORY
from benchmarks.cells import CellCase
from benchmarks.documentation import render_pages, write_figures
from benchmarks.store import ResultStore
from benchmarks.suite import BenchmarkConfig, Case
from benchmarks.suites import SUITE_NAMES, load_suites

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

SuiteName = StrEnum("SuiteName", SUITE_NAMES)  # type: ignore[misc]
SuitesArgument = Annotated[
    list[SuiteName] | None,
    typer.Argument(metavar="[SUITE]...", help=f"{', '.join(SUITE_NAMES)}. Default: all."),
]
OnlyOption = Annotated[list[str] | None, typer.Option(help="Select this attack. Repeatable.")]
SkipOption = Annotated[list[str] | None, typer.Option(help="Exclude this attack. Repeatable.")]
MatchOption = Annotated[
    list[str] | None, typer.Option(help="Select case names by glob, as in 'mnist_*'. Repeatable.")
]
ResultsOption = Annotated[Path, typer.Option(help="The results directory.")]


def select_cases(
    suite_names: SuitesArgument, only: OnlyOption, skip: SkipOption, match: MatchOption
) -> list[Case]:
    """A cell that is in several suites is selected once, with its largest `image_count`."""
    selected: dict[str, Case] = {}
    for case in (case for suite in load_suites(suite_names).values() for case in suite.cases):
        if (
            (not only or case.attack in only)
            and case.attack not in (skip or [])
            and any(fnmatchcase(case.name, pattern) for pattern in match or ["*"])
        ):
            selected[case.name] = max(selected.get(case.name, case), case, key=get_image_count)
    if not selected:
        raise typer.BadParameter(f"no case matches {only=}, {skip=}, {match=}. See `list`.")
    return list(selected.values())


def get_image_count(case: Case) -> int:
    return case.image_count if isinstance(case, CellCase) else 0


def format_status(case: Case, store: ResultStore) -> str:
    if isinstance(case, CellCase) and (outcome := case.cell.load_outcome(store)):
        return (
            f"{outcome.image_count} of {case.image_count} images, "
            f"success {outcome.success_rate.value:.1%}, mean cost {outcome.mean_cost:.1f}"
        )
    return "measured" if store.load_result(case.name) else "not measured"


@app.command("run")
def run_cases(
    suite_names: SuitesArgument = None,
    data: Annotated[
        Path, typer.Option(exists=True, file_okay=False, help="The data directory.")
    ] = Path(),
    images: Annotated[
        int | None, typer.Option(min=1, help="Override the number of images per cell.")
    ] = None,
    only: OnlyOption = None,
    skip: SkipOption = None,
    match: MatchOption = None,
    redo: Annotated[
        bool, typer.Option("--redo", help="First delete the selected cases' runs and results.")
    ] = False,
    quick: Annotated[
        bool, typer.Option("--quick", help="Smoke-test timings; saves to the work directory.")
    ] = False,
    threads: Annotated[int | None, typer.Option(min=1, help="Threads per cell.")] = None,
    baseline: Annotated[
        str | None, typer.Option(help="A checkout or git revision for speed-overhead to time too.")
    ] = None,
    device: Annotated[str | None, typer.Option(help="The device for cells, such as cuda.")] = None,
    results: ResultsOption = RESULTS_DIRECTORY,
    work: Annotated[
        Path, typer.Option(help="The directory for runs and quantized models.")
    ] = WORK_DIRECTORY,
) -> None:
    """Run cases. A cell resumes, and is extended if it has fewer images than requested."""
    cases = select_cases(suite_names, only, skip, match)
    store = ResultStore(work / "quick" if quick else results)
    config = BenchmarkConfig(
        data.resolve(), work.resolve(), store, images, quick, threads, baseline, device
    )
    for case in cases if redo else []:
        store.get_path(case.name).unlink(missing_ok=True)
        if isinstance(case, CellCase):
            shutil.rmtree(case.cell.get_run_directory(config), ignore_errors=True)
    failed_names = []
    for case in cases:
        wall_start, cpu_start = time.perf_counter(), time.process_time()
        try:
            case.run_benchmark(config)
        except Exception:
            # One failure, such as a model download, must not abort the remaining cases.
            traceback.print_exc()
            failed_names.append(case.name)
        status = "FAILED" if case.name in failed_names else format_status(case, store)
        typer.echo(
            f"{case.name}: {status}; {time.perf_counter() - wall_start:.0f} s, "
            f"{time.process_time() - cpu_start:.0f} s of CPU"
        )
    if failed_names:
        typer.echo(f"Failed: {', '.join(failed_names)}", err=True)
        raise typer.Exit(1)


@app.command("list")
def list_cases(
    suite_names: SuitesArgument = None,
    only: OnlyOption = None,
    skip: SkipOption = None,
    match: MatchOption = None,
    results: ResultsOption = RESULTS_DIRECTORY,
) -> None:
    """List cases and their status."""
    for case in select_cases(suite_names, only, skip, match):
        typer.echo(f"{case.name}: {format_status(case, ResultStore(results))}")


@app.command("docs")
def generate_docs(results: ResultsOption = RESULTS_DIRECTORY) -> None:
    """Generate benchmarks/tables/, the summaries in docs/ and docs/figures/ from the results."""
    suites, store = load_suites(), ResultStore(results)
    for path, text in render_pages(REPOSITORY_ROOT, suites, store).items():
        path.write_text(text, encoding="utf-8")
    write_figures(REPOSITORY_ROOT, suites, store)


if __name__ == "__main__":
    app()
