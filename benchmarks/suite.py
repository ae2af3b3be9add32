"""The definition of a benchmark suite, and the configuration that its cases receive."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from matplotlib.figure import Figure

from benchmarks.store import ResultStore

type Renderer = Callable[[ResultStore], str]


@dataclass(frozen=True)
class BenchmarkConfig:
    data_directory: Path
    work_directory: Path
    """Holds saved runs and quantized models. Ignored by git."""
    store: ResultStore
    image_count: int | None = None
    """Overrides the sample size of every cell."""
    quick: bool = False
    """Run each `Measurement` at smoke-test size."""
    thread_count: int | None = None
    baseline: str | None = None
    """A checkout or git revision to time beside this source tree."""
    device: str | None = None

    def select_size[T](self, full_size: T, quick_size: T) -> T:
        return quick_size if self.quick else full_size


class Case(Protocol):
    @property
    def name(self) -> str:
        """The stem of the result file. Cases with equal names are the same experiment."""

    @property
    def attack(self) -> str | None: ...

    def run_benchmark(self, config: BenchmarkConfig) -> None: ...


@dataclass(frozen=True)
class Measurement:
    """A case that is not a cell, such as a timing. Every run overwrites its result."""

    name: str
    measure_values: Callable[[BenchmarkConfig], Any]
    """Returns a JSON-serializable value, which `ResultStore.load_values(name)` reads back."""
    attack: str | None = None

    def run_benchmark(self, config: BenchmarkConfig) -> None:
        config.store.save_values(self.name, self.measure_values(config))


@dataclass(frozen=True)
class Table:
    """A section of benchmarks/tables/SUITE.md."""

    title: str
    caption: str
    render_markdown: Renderer


@dataclass(frozen=True)
class Suite:
    title: str
    cases: Sequence[Case]
    tables: Sequence[Table]
    summaries: Mapping[str, Renderer] = field(default_factory=dict)
    """Markdown for the block between `<!-- table: NAME -->` and `<!-- end table -->` in docs/."""
    figures: Mapping[str, Callable[[ResultStore], Figure]] = field(default_factory=dict)
    """Each is saved as docs/figures/NAME.png."""
