"""Tables of the timings against the peers."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from benchmarks.formatting import NOT_MEASURED, format_table
from benchmarks.store import ResultStore
from benchmarks.suite import Table
from benchmarks.suites.peers.libraries import format_radius
from benchmarks.suites.peers.timing import WORKLOADS

# Column header -> value.
type Records = Iterator[dict[str, object]]


def _build_throughput_records(values: dict[str, Any]) -> Records:
    for attack, rates in values["same"].items():
        title, peer = max(rates["peers"].items(), key=lambda item: item[1]["rate"])
        yield {
            "Attack": f"`{attack}`",
            "Fastest peer": title,
            "Batch": peer["batch"],
            "Peer, queries/s": f"{peer['rate']:,.0f}",
            "pinprick, queries/s": f"{rates['default_runtime']:,.0f}",
            "Engine": f"{rates['same_module'] / peer['rate']:.2f}",
            "Runtime": f"{rates['default_runtime'] / rates['same_module']:.2f}",
            "Speedup": f"{rates['default_runtime'] / peer['rate']:.2f}",
        }


def _build_time_to_success_records(values: dict[str, Any]) -> Records:
    for result in values["races"]:
        peer, auto = result["best"], result["ours"]
        access = "labels" if result["access"] == "label" else "scores"
        record = {
            "Setting": f"{format_radius(result['norm'], result['eps'])}, {access}",
            "Budget": result["budget"],
            "Images": result["images"],
            "Best peer": f"{peer['peer']} `{peer['attack']}`",
            "Batch": peer["batch"],
            "Successes, peer": peer["fooled"],
            "Successes, `auto`": result["ours_in_the_end"],
            "Peer, s": f"{peer['seconds']:.2f}",
            "`auto`, s": f"{auto['seconds']:.2f}" if auto else "not reached",
        }
        if auto:
            speedup = peer["seconds"] / auto["seconds"]
            query_ratio = peer["queries"] / auto["queries"]
            rates = values["same"][peer["attack"]]
            runtime_ratio = rates["default_runtime"] / rates["same_module"]
            record |= {
                "Queries": f"{query_ratio:.1f}",
                "Runtime": f"{runtime_ratio:.1f}",
                "Engine": f"{speedup / query_ratio / runtime_ratio:.1f}",
                "Speedup": f"{speedup:.1f}",
            }
        yield record


def render_records(
    build_records: Callable[[Any], Records], store: ResultStore, headers: Sequence[str] = ()
) -> str:
    """Render the columns in `headers`, or all columns by default."""
    records = []
    for workload in WORKLOADS:
        values = store.load_values(workload.name)
        for record in build_records(values) if values else [{"Speedup": NOT_MEASURED}]:
            records.append({"Model": workload.model.title, **record})
    headers = headers or list(dict.fromkeys(header for record in records for header in record))
    return format_table(headers, ([record.get(h, "") for h in headers] for record in records))


SUMMARIES = {
    "peer-throughput": partial(
        render_records,
        _build_throughput_records,
        headers=["Model", "Attack", "Fastest peer", "Engine", "Speedup"],
    ),
    "peer-time-to-success": partial(
        render_records,
        _build_time_to_success_records,
        headers=["Model", "Setting", "Images", "Best peer", "Speedup"],
    ),
}
TABLES = [
    Table(
        "Throughput of the same attack",
        """Peers run the same weights in eager PyTorch, at the best of two batch sizes; ResNet-20 is
        converted from ONNX. Model loading and the query counter's time are excluded. Both sides use
        float pixels: 120 queries on each of 32 images for ResNet-20, 30 on each of 4 for ResNet-18.
        *Engine* is pinprick's speedup on the same PyTorch module, and *Runtime* the further speedup
        from ONNX Runtime. Each rate is from one run; a factor can vary by a quarter.""",
        partial(render_records, _build_throughput_records),
    ),
    Table(
        "Time to the best peer's success count",
        """Every compatible peer runs three times; the best run has the most successes, then the
        lowest time. Its time is scaled, by query count, to the smallest budget that keeps those
        successes. `auto` runs with default settings (8-bit pixels) at the smallest budget that
        gives as many, and at least one; its time is the median of three. The speedup factors into
        the ratio of *Queries*, *Runtime* from the table above, and the remainder, *Engine*.""",
        partial(render_records, _build_time_to_success_records),
    ),
]
