"""Exit statuses, standard streams, and the invalidation of earlier output files.

Only the standard library is imported here, so that a failed import can still be reported.
"""

import html
import os
import re
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from enum import IntEnum
from itertools import pairwise
from pathlib import Path

from pinprick.errors import InputError, ModelError, RunStopped

_NO_RESULT = "pinprick has no result."
# For each output option: its usual file suffixes, and a pattern that identifies its output.
_OUTPUT_FORMATS = {
    "--markdown": (
        (".md", ".markdown"),
        r"^### (\w+-box robustness|Robustness (comparison|sweep))|^\**Gate (passed|failed)",
    ),
    "--html": ((".html", ".htm"), "· pinprick</title>"),
    "--csv": ((".csv",), '^\ufeff("index","id","status"|("run",)?"model","fingerprint")'),
    "--junit": ((".xml",), '^<testsuites name="pinprick"'),
    "--latex": ((".tex",), r"\A\\begin\{tabular\}\{l+r+\}\n\\toprule\n(Run|.* eps) & "),
    "--pdf": ((".pdf",), r"/Creator \(pinprick\)"),
}
_MAX_INSPECTED_CHARACTERS = 2**20


class ExitStatus(IntEnum):
    SUCCESS = 0
    CHECK_FAILED = 1
    INVALID_INPUT = 2
    INCOMPLETE = 3


class CommandExit(SystemExit):
    """A deliberate exit. Any other `SystemExit` comes from a model, an attack or a library."""


@contextmanager
def exit_on_error(arguments: Sequence[str]) -> Iterator[None]:
    """Convert any exception into a message and status 2 or 3, and invalidate the output files."""
    try:
        yield
    except CommandExit:
        raise
    except BaseException as error:
        message, exit_status = _describe_error(error)
        with suppress(Exception):
            invalidate_outputs(arguments, message)
        try:
            print_message(message)
        except OSError:
            # Otherwise the interpreter fails to flush stderr at exit, and exits 120.
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        except Exception:
            # `print_message` imports NumPy, which may be the cause of `error`.
            print(ascii(message)[1:-1], file=sys.stderr)
        raise CommandExit(int(exit_status)) from None


def _describe_error(error: BaseException) -> tuple[str, ExitStatus]:
    match error:
        # Rich converts a broken pipe to SystemExit(1).
        case BrokenPipeError() | SystemExit(__context__=BrokenPipeError()):
            message = "Stopped: the output pipe was closed."
        case OSError() if error.filename:
            return f"Error: {error.filename}: {error.strerror}.", ExitStatus.INVALID_INPUT
        case InputError() | OSError():
            return f"Error: {error}", ExitStatus.INVALID_INPUT
        case ModelError() | RunStopped():
            message = f"Stopped: {error}"
        case SystemExit():
            message = f"Stopped: the model or attack called sys.exit({error.code!r})."
        case KeyboardInterrupt():
            message = f"\nInterrupted. {error}".rstrip()
        case MemoryError():
            message = "Stopped: out of memory. Lower --size, --limit or --batch-size."
        case ImportError():
            message = f"Stopped: an import failed: {error}"
        case _:
            # The exception's own text is omitted, since it may quote a credential.
            frame = traceback.extract_tb(error.__traceback__)[-1]
            message = (
                f"Stopped: unexpected {type(error).__name__} at {frame.filename}:{frame.lineno}. "
                "The same call through the Python API shows the traceback."
            )
    return message, ExitStatus.INCOMPLETE


def invalidate_outputs(arguments: Sequence[str], reason: str) -> None:
    """Overwrite each earlier output that `arguments` names with `reason`.

    No other file is changed, since in a mistyped command it may be an input. None is created,
    since a new --out directory must be empty.
    """
    reason = reason.strip()
    for flag, path in _find_existing_outputs(arguments):
        if not _is_earlier_output(flag, path):
            continue
        if flag == "--pdf":
            path.unlink()
        else:
            _write_text(path, _format_missing_result(flag, reason))
    for flag, value in _iterate_option_values(arguments):
        if flag == "--out" and (path := Path(value).expanduser() / "report.html").is_file():
            # The saved run is still valid, but its verdict would be taken for this command's.
            page = path.read_text(encoding="utf-8", errors="replace")
            page, verdict_count = re.subn(r'(?m)^<p class="verdict .*$', "", page)
            if verdict_count:
                _write_text(path, page)


def _format_missing_result(flag: str, reason: str) -> str:
    if flag == "--junit":
        from pinprick.report.junit import Verdict, format_junit

        return format_junit([Verdict("command", "error", f"{_NO_RESULT} {reason}")])
    if flag == "--latex":
        return f"\\errmessage{{{_NO_RESULT}}}\n"
    # A <pre> block displays literally as both Markdown and HTML.
    return f"<pre>{_NO_RESULT}\n{html.escape(reason, quote=False)}</pre>\n"


def _write_text(path: Path, text: str) -> None:
    path.write_text(text, encoding="utf-8", errors="backslashreplace")


def check_outputs(arguments: Sequence[str]) -> None:
    """Raise `InputError` if an output option names a file that may be a model, data or a run's."""
    for flag, path in _find_existing_outputs(arguments):
        suffixes = _OUTPUT_FORMATS[flag][0]
        values = (a.partition("=")[2] if a.startswith("--") else a for a in arguments)
        real_paths = [os.path.realpath(os.path.expanduser(v)) for v in values]  # noqa: PTH111
        is_repeated = real_paths.count(os.path.realpath(path)) > 1
        is_input = path.suffix.lower() not in ("", *suffixes) or is_repeated
        if is_input and not _is_earlier_output(flag, path):
            raise InputError(
                f"{flag} {path} would overwrite a file that may be an input. Name a new file, or "
                f"one that ends in {suffixes[0]}."
            )


def _iterate_option_values(arguments: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Reads the raw arguments, because a usage error stops Typer before it has parsed them all."""
    yield from pairwise(arguments)
    yield from (argument.partition("=")[::2] for argument in arguments if "=" in argument)


def _find_existing_outputs(arguments: Sequence[str]) -> Iterator[tuple[str, Path]]:
    for flag, value in _iterate_option_values(arguments):
        if flag in _OUTPUT_FORMATS and (path := Path(value).expanduser()).is_file():
            yield flag, path


def _is_earlier_output(flag: str, path: Path) -> bool:
    with path.open(encoding="utf-8", errors="replace") as file:
        text = file.read(_MAX_INSPECTED_CHARACTERS)
    pattern = rf"\A\Z|\A(<pre>|\\errmessage.){_NO_RESULT}|{_OUTPUT_FORMATS[flag][1]}"
    return re.search(pattern, text, re.MULTILINE) is not None


@contextmanager
def reserve_stdout() -> Iterator[None]:
    """Make `sys.stdout`, inside this block, the only handle on the process's standard output.

    Native libraries and child processes write to file descriptor 1, some of them at exit, so it
    stays redirected to stderr after the block.
    """
    stdout = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors="backslashreplace")
    os.dup2(2, 1)
    try:
        with redirect_stdout(stdout):
            yield
    finally:
        with suppress(OSError):  # A failed write has already been reported.
            stdout.close()


def print_message(message: object) -> None:
    """Print `message` to stderr, with control characters escaped and no markup rendering."""
    from pinprick.report.formatting import escape_control_characters

    lines = map(escape_control_characters, str(message).split("\n"))
    print(*lines, sep="\n", file=sys.stderr, flush=True)
