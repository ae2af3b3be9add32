"""Throughput against an HTTP endpoint with a fixed latency."""

import numpy as np

import pinprick
from benchmarks.formatting import Rows, create_renderer
from benchmarks.suite import BenchmarkConfig, Measurement, Table

_LATENCY_SECONDS = 0.05
_CONCURRENCY = 32
_MAX_RATE = _CONCURRENCY / _LATENCY_SECONDS


def measure_endpoint_rates(config: BenchmarkConfig) -> dict[str, float]:
    """Return queries per second by protocol. `max_batch=1` stops batching from hiding latency."""
    from tests.models.remote.mocks import PATHS, start_mock_process

    images = np.random.default_rng(0).integers(0, 256, (2 * _CONCURRENCY, 3, 8, 8), dtype=np.uint8)
    rates = {}
    with start_mock_process(latency=_LATENCY_SECONDS, max_batch=1) as base_url:
        for protocol in ("oip", "huggingface"):
            header = pinprick.evaluate(
                base_url + PATHS[protocol],
                images,
                eps="1/255",
                budget=config.select_size(60, 2),
                protocol=protocol,
                concurrency=_CONCURRENCY,
            ).run.header
            rates[protocol] = header.queries.total / header.seconds
    return rates


def _build_rows(values: dict[str, float]) -> Rows:
    return [
        [f"`{name}`", f"{rate:.0f}", f"{rate / _MAX_RATE:.0%}"] for name, rate in values.items()
    ]


CASES = [Measurement("speed-endpoint", measure_endpoint_rates)]
TABLES = [
    Table(
        "Endpoint",
        """A local mock server accepts one image per request, with a latency of 50 ms. The client
        attacks 64 images with 32 concurrent requests.""",
        create_renderer(
            "speed-endpoint",
            ["Protocol", "Queries/s", f"Of the maximum, {_MAX_RATE:.0f}"],
            _build_rows,
        ),
    )
]
