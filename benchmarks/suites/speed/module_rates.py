"""Queries per second on one PyTorch module: alone, under torchattacks, and under pinprick."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import pinprick
from pinprick.pixels import Uint8Image


@dataclass(frozen=True)
class ModuleTimer:
    """Each rate is images that the module received, over the wall-clock time of the whole call."""

    module: Any
    images: Uint8Image
    eps: float
    device: str = "cpu"

    def measure_model(self, batch_sizes: Sequence[int], trial_seconds: float) -> float:
        """The best rate on float batches that are already on the device."""
        import torch

        def run_trial(batch: Any) -> int:
            image_count, deadline = 0, time.perf_counter() + trial_seconds
            while not image_count or time.perf_counter() < deadline:
                image_count += len(self.module(batch))
            return image_count

        rates, images = [], self._upload_images()
        with torch.no_grad():
            for batch_size in batch_sizes:
                batch = images[torch.arange(batch_size) % len(images)]
                self.module(batch)
                rates.append(self._measure_rate(run_trial, batch))
        return max(rates)

    def measure_peer(self, budget: int, batch_sizes: Sequence[int]) -> float:
        """The best rate of torchattacks' Square, on images that are already on the device."""
        import torch
        import torchattacks

        images = self._upload_images()

        def run_attack(query_count: int, batch_size: int) -> int:
            sizes: list[int] = []
            attack = torchattacks.Square(self.module, eps=self.eps, n_queries=query_count)
            with self.module.register_forward_pre_hook(lambda _, x: sizes.append(len(x[0]))):
                for batch in images.split(batch_size):
                    attack(batch, self.module(batch).argmax(1))
            return sum(sizes)

        rates = []
        with torch.no_grad():
            for batch_size in batch_sizes:
                run_attack(1, batch_size)
                rates.append(self._measure_rate(run_attack, budget, batch_size))
        return max(rates)

    def measure_attack(self, attack: str, budget: int, model: Any = None) -> dict[str, float]:
        """Time `pinprick.evaluate` with default settings, on the module unless `model` is given."""
        start = time.perf_counter()
        result = pinprick.evaluate(
            model or self.module, self.images, attack=attack, eps=self.eps, budget=budget
        )
        seconds, header = time.perf_counter() - start, result.run.header
        if not result.complete:
            raise RuntimeError(f"attack={attack!r} did not complete: {result.warnings}")
        return {
            "rate": result.total_queries / seconds,
            "seconds": round(seconds, 3),
            "run_seconds": round(header.seconds, 3),
            "model_seconds": round(header.model_seconds, 3),
            "fooled": int(result.success.sum()),
        }

    def _upload_images(self) -> Any:
        import torch

        return torch.from_numpy(self.images).to(self.device) / 255

    def _measure_rate(self, run_queries: Callable[..., int], *arguments: Any) -> float:
        import torch

        synchronize = torch.get_device_module(self.device).synchronize
        synchronize()
        start = time.perf_counter()
        query_count = run_queries(*arguments)
        synchronize()
        return query_count / (time.perf_counter() - start)
