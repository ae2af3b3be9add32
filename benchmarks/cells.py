"""A cell is one attack on one model under one threat model, run through `pinprick.evaluate`."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any

import pinprick
from benchmarks.models import BenchmarkModel
from benchmarks.outcome import AttackOutcome
from benchmarks.store import ResultStore
from benchmarks.suite import BenchmarkConfig
from pinprick.runs.run import Run
from pinprick.runs.schema import Attempt
from pinprick.threat import Access, NormName, PixelFormat, Threat


def format_options(options: Mapping[str, Any]) -> list[str]:
    return [f"{key}={value}" for key, value in options.items()]


@dataclass(frozen=True)
class Cell:
    model: BenchmarkModel
    norm: NormName
    eps: str
    attack: str = "auto"
    options: Mapping[str, Any] = field(default_factory=dict)
    access: Access = "label"
    targeted: bool = False
    pixels: PixelFormat = "uint8"
    budget: int = 1000
    surrogates: tuple[BenchmarkModel, ...] = ()
    larger_radii: tuple[str, ...] = ()
    """Radii derived from the same run. Valid only for an attack whose queries ignore `eps`."""
    extra_arguments: Mapping[str, Any] = field(default_factory=dict)
    """Other keyword arguments of `pinprick.evaluate`. They are part of `name`."""

    @property
    def name(self) -> str:
        parts = [
            self.model.key,
            "-".join([self.norm, self.eps, *self.larger_radii]),
            self.access,
            "targeted" if self.targeted else "untargeted",
            self.pixels,
            f"budget-{self.budget}",
            self.attack,
            *sorted(format_options(self.options)),
            *(["-".join(["surrogate", *(s.key for s in self.surrogates)])] * bool(self.surrogates)),
            *sorted(format_options(self.extra_arguments)),
        ]
        return "_".join(parts).replace("/", "of")

    @property
    def radius_title(self) -> str:
        return f"{self.norm.capitalize().replace('inf', '∞')} {self.eps}"

    @property
    def setting_title(self) -> str:
        """The model and threat model, without the attack."""
        parts = [
            self.model.title,
            self.radius_title,
            "labels" if self.access == "label" else self.access,
            *(["targeted"] if self.targeted else []),
            *(["float"] if self.pixels == "float" else []),
            *([f"{self.surrogates[0].title} surrogate"] if len(self.surrogates) == 1 else []),
            *format_options(self.extra_arguments),
        ]
        return ", ".join(parts)

    @property
    def attack_title(self) -> str:
        """The attack and its options, in Markdown."""
        return f"`{' '.join([self.attack, *format_options(self.options)])}`"

    def get_run_directory(self, config: BenchmarkConfig) -> Path:
        return config.work_directory / "runs" / self.name

    def build_arguments(self, config: BenchmarkConfig, **overrides: Any) -> dict[str, Any]:
        """Return the keyword arguments of `pinprick.evaluate`."""
        arguments: dict[str, Any] = {
            "model": self.model.resolve_model(config),
            "images": self.model.get_data_path(config),
            "norm": self.norm,
            "eps": self.eps,
            "attack": self.attack,
            "options": dict(self.options),
            "access": self.access,
            "pixels": self.pixels,
            "budget": self.budget,
            "seed": 0,
            "threads": config.thread_count,
            "device": config.device,
        }
        if self.targeted:
            # The donor pool is disjoint from `test`, and independent of attack and sample size.
            arguments |= {"targets": "random", "donors": self.model.get_data_path(config, "tune")}
        if self.surrogates:
            arguments["surrogates"] = [model.resolve_model(config) for model in self.surrogates]
        return {**arguments, **self.extra_arguments, **overrides}

    def load_outcome(self, store: ResultStore, eps: str | None = None) -> AttackOutcome | None:
        """`eps` is one of `larger_radii`, or `self.eps` by default. None if there is no result."""
        values = store.load_values(self.name)
        if values is None:
            return None
        fooled_at = dict(zip(values["rows"], values["fooled_at"][eps or self.eps], strict=True))
        image_count = len(fooled_at) + len(values["wrong_when_clean"])
        return AttackOutcome(fooled_at, self.budget, image_count)

    def serialize_run(self, run: Run) -> dict[str, Any]:
        """Return the per-image values for the result file."""
        attempts = {r.index: r.attempts[0] for r in run.records if r.clean_correct}
        fooled_at = {
            self.eps: [a.queries if a.status == "fooled" else None for a in attempts.values()]
        }
        for eps in self.larger_radii:
            fooled_at[eps] = [self._find_first_success(a, eps) for a in attempts.values()]
        return {
            "settings": asdict(self),
            "seed": run.header.seed,
            "model": run.header.model.fingerprint,
            "data": run.header.data.fingerprint,
            "runtime": run.header.runtime,
            "versions": run.header.versions,
            "wrong_when_clean": [r.index for r in run.records if not r.clean_correct],
            "rows": list(attempts),
            "fooled_at": fooled_at,
            "distance": [a.distance and float(f"{a.distance:.4g}") for a in attempts.values()],
        }

    def _find_first_success(self, attempt: Attempt, eps: str) -> int | None:
        threat = Threat(self.norm, float(Fraction(eps)), pixels=self.pixels)
        return next(
            (query for query, distance in attempt.trace if threat.is_within_limit(distance)), None
        )


@dataclass(frozen=True)
class CellCase:
    """A cell and its sample size."""

    cell: Cell
    image_count: int

    @property
    def name(self) -> str:
        return self.cell.name

    @property
    def attack(self) -> str:
        return self.cell.attack

    def run_benchmark(self, config: BenchmarkConfig) -> None:
        image_count = config.image_count or self.image_count
        saved_outcome = self.cell.load_outcome(config.store)
        if saved_outcome and saved_outcome.image_count >= image_count:
            return
        run_directory = self.cell.get_run_directory(config)
        resumed = run_directory.exists()
        arguments = self.cell.build_arguments(config, limit=image_count, out=run_directory)
        result = pinprick.evaluate(**arguments)
        if not result.complete:
            raise RuntimeError(f"The run in {run_directory} is incomplete; no result was saved.")
        config.store.save_values(self.name, self.cell.serialize_run(result.run), resumed=resumed)
