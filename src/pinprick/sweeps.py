"""A sweep: one ordinary run for each radius and access level, sharing what they find."""

from collections.abc import Callable, Mapping, Set
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from pinprick.attacks import registry
from pinprick.engine.config import SweepState
from pinprick.engine.progress import Progress
from pinprick.errors import InputError
from pinprick.result import Result, SweepResult
from pinprick.runs.directory import HEADER_FILE, REPORT_FILE, read_sent_count
from pinprick.session import RunRequest, Session, parse_request, split_values
from pinprick.settings import Settings, parse_options

_ACCESS_ORDER = ("label", "auto", "scores", "gradients")
_CELL_PATTERN = "*-eps-*"


def run_sweep(
    model: Any,
    images: Any,
    keywords: Mapping[str, Any],
    progress: Callable[[Progress], None] | None,
) -> SweepResult:
    directory = None if keywords["out"] is None else Path(keywords["out"]).expanduser()
    requests = _create_requests(keywords, directory)
    results: dict[tuple[float, str], Result] = {}
    clean_replies: dict[Any, Any] = {}
    with ExitStack() as stack:
        session = Session(stack, model, images, list(requests.values()))
        for (eps, access), request in requests.items():
            # Cells run in ascending order, so every earlier one has at most this radius.
            weaker_runs = [
                result.run
                for (_, other), result in results.items()
                if _ACCESS_ORDER.index(other) <= _ACCESS_ORDER.index(access)
            ]
            if (cap := request.settings.max_queries) is not None:
                remaining = cap - _count_other_queries(request, results, directory)
                if remaining < 1:
                    break
                settings = request.settings.model_copy(update={"max_queries": remaining})
                request = replace(request, settings=settings)
            data = replace(session.data, sweep=SweepState(weaker_runs, clean_replies))
            result = results[eps, access] = session.run_request(request, data, progress)
            if (result.status == "not_attacked").any():
                break
    sweep = SweepResult(results, directory, len(results) == len(requests))
    if directory is not None and results:
        sweep.report(directory / REPORT_FILE)
    return sweep


def _create_requests(
    keywords: Mapping[str, Any], directory: Path | None
) -> dict[tuple[float, str], RunRequest]:
    for name in ("minimize", "fail_under"):
        if keywords.get(name) is not None and keywords[name] is not False:
            raise InputError(
                f"{name}={keywords[name]!r} does not apply to a sweep. Use `pinprick run`, or gate "
                "one cell with `pinprick report CELL --fail-under`."
            )
    values = (
        keywords["eps"].tolist() if isinstance(keywords["eps"], np.ndarray) else keywords["eps"]
    )
    cells = [
        parse_options(Settings, {**keywords, "eps": eps, "access": access})
        for eps in split_values(values)
        for access in split_values(keywords["access"])
    ]
    keys = sorted({(cell.eps or 0.0, _ACCESS_ORDER.index(cell.access)) for cell in cells})
    levels = {cell.access for cell in cells}
    if not cells or len(keys) < len(cells) or not keys[0][0] or {"auto", "scores"} <= levels:
        raise InputError(
            f"eps={keywords['eps']!r}, access={keywords['access']!r}: list each radius and each "
            "access level once, as in --eps 2/255,4/255 --access label,scores."
        )
    if directory is not None:
        _check_directory(directory)
    requests = {}
    for eps, access_index in keys:
        access = _ACCESS_ORDER[access_index]
        out = directory and directory / f"{access}-eps-{_format_eps(eps)}"
        attack = _select_attack(keywords, access, levels)
        requests[eps, access] = parse_request(
            {**keywords, **attack, "eps": eps, "access": access, "out": out}
        )
    return requests


def _select_attack(keywords: Mapping[str, Any], access: str, levels: Set[str]) -> dict[str, Any]:
    """Gradient and query cells each take their own attacks, or `auto` if none is named."""
    if "gradients" not in levels or len(levels) == 1:
        return {}
    specs = split_values(keywords.get("attack", "auto"))
    is_gradient = access == "gradients"
    selected = [s for s in specs if registry.get_attack(s).needs_gradients == is_gradient]
    return {"attack": selected} if selected else {"attack": "auto", "options": None}


def _format_eps(eps: float) -> str:
    level = round(eps * 255)
    return f"{level}of255" if eps == level / 255 and eps < 1 else repr(eps)


def _check_directory(directory: Path) -> None:
    paths = [path for path in directory.glob("*") if not path.name.startswith(".")]
    has_cells = any(path.match(_CELL_PATTERN) for path in paths)
    if directory.is_file() or (directory / HEADER_FILE).exists() or (paths and not has_cells):
        raise InputError(
            f"out={str(directory)!r} holds other files. Name a new or empty directory."
        )


def _count_other_queries(
    request: RunRequest, results: Mapping[Any, Result], directory: Path | None
) -> int:
    """`max_queries` caps the whole sweep, including the cells of earlier invocations."""
    if directory is None:
        return sum(result.total_queries for result in results.values())
    cells = directory.glob(_CELL_PATTERN)
    return sum(read_sent_count(cell) for cell in cells if cell != request.settings.out)
