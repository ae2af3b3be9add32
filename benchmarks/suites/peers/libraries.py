"""Each peer library's attack, called as its documentation shows, with default settings.

The libraries are imported lazily, so that the tables can be generated without them.
"""

import logging
import random
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from pinprick.pixels import Image
from pinprick.threat import NormName, Threat

if TYPE_CHECKING:
    from benchmarks.suites.peers.query_counter import ImageStats, QueryCounter

type AttackCall = Callable[[], Any]

_PACKAGE_NAMES = {
    "ART": "adversarial-robustness-toolbox",
    "Foolbox": "foolbox",
    "torchattacks": "torchattacks",
}


@dataclass(frozen=True)
class LabeledImages:
    """Images labeled with the model's clean predictions, so that every image is attacked."""

    pixels: Image
    labels: np.ndarray
    class_count: int

    def __getitem__(self, indices: slice) -> Self:
        return replace(self, pixels=self.pixels[indices], labels=self.labels[indices])


@dataclass(frozen=True)
class PeerRun:
    image_stats: list["ImageStats"]
    total_queries: int
    seconds: float


@dataclass(frozen=True)
class PeerAttack:
    library: str
    attack: str
    """The attack's name in pinprick."""
    norms: tuple[NormName, ...]
    build_call: Callable[[str, "QueryCounter", LabeledImages, int], AttackCall]
    batches_images: bool
    """True if a batch spans several images; False if it holds one image's candidates."""

    @property
    def title(self) -> str:
        return f"{self.library} {version(_PACKAGE_NAMES[self.library])}"

    def run_attack(
        self, model: Any, images: LabeledImages, threat: Threat, budget: int, batch_size: int
    ) -> PeerRun:
        import torch

        from benchmarks.suites.peers.query_counter import BudgetExhausted, QueryCounter

        # The peers use the global random generators.
        random.seed(0)
        np.random.seed(0)  # noqa: NPY002
        torch.manual_seed(0)
        image_stats, total_queries, seconds = [], 0, 0.0
        group_size = batch_size if self.batches_images else 1
        for offset in range(0, len(images.labels), group_size):
            group = images[offset : offset + group_size]
            counter = QueryCounter(model, group.pixels, group.labels, threat, budget)
            call_attack = self.build_call(self.attack, counter, group, batch_size)
            start = time.perf_counter()
            # ART's Square divides by zero under L2, and continues.
            with suppress(BudgetExhausted), torch.no_grad(), np.errstate(all="ignore"):
                call_attack()
            seconds += time.perf_counter() - start - counter.overhead_seconds
            image_stats += counter.image_stats
            total_queries += counter.total_queries
        return PeerRun(image_stats, total_queries, seconds)


def _build_art_call(
    name: str, counter: "QueryCounter", images: LabeledImages, batch_size: int
) -> AttackCall:
    import torch
    from art.attacks import evasion
    from art.estimators.classification import PyTorchClassifier

    logging.getLogger("art").setLevel(logging.ERROR)
    model = PyTorchClassifier(
        counter,
        torch.nn.CrossEntropyLoss(),
        images.pixels.shape[1:],
        images.class_count,
        clip_values=(0, 1),
        device_type="cpu",
    )
    norm = np.inf if counter.threat.norm == "linf" else 2
    square_arguments = {"norm": norm, "eps": counter.threat.eps, "max_iter": counter.budget}
    attack_class, arguments = {
        "square": (evasion.SquareAttack, square_arguments),
        "hopskipjump": (evasion.HopSkipJump, {"norm": norm}),
        "boundary": (evasion.BoundaryAttack, {"targeted": False}),
        "sign-opt": (evasion.SignOPTAttack, {"targeted": False}),
    }[name]
    attack = attack_class(model, batch_size=batch_size, verbose=False, **arguments)
    return lambda: attack.generate(images.pixels, images.labels)


def _build_foolbox_call(
    name: str, counter: "QueryCounter", images: LabeledImages, batch_size: int
) -> AttackCall:
    import foolbox
    import torch

    model = foolbox.PyTorchModel(counter, bounds=(0, 1), device="cpu")
    if name == "boundary":
        attack = foolbox.attacks.BoundaryAttack()
    else:
        attack = foolbox.attacks.HopSkipJumpAttack(constraint=counter.threat.norm)
    return lambda: attack.run(model, torch.tensor(images.pixels), torch.tensor(images.labels))


def _build_torchattacks_call(
    name: str, counter: "QueryCounter", images: LabeledImages, batch_size: int
) -> AttackCall:
    import torch
    import torchattacks

    attack = torchattacks.Square(
        counter,
        norm=counter.threat.norm.capitalize(),
        eps=counter.threat.eps,
        n_queries=counter.budget,
        # It reseeds on every call, so a fixed seed would give every batch the same squares.
        seed=random.getrandbits(31),
    )
    return lambda: attack(torch.tensor(images.pixels), torch.tensor(images.labels))


_BOTH_NORMS: tuple[NormName, ...] = ("linf", "l2")
PEER_ATTACKS = [
    PeerAttack("ART", "square", _BOTH_NORMS, _build_art_call, batches_images=True),
    PeerAttack(
        "torchattacks", "square", _BOTH_NORMS, _build_torchattacks_call, batches_images=True
    ),
    PeerAttack("ART", "hopskipjump", _BOTH_NORMS, _build_art_call, batches_images=False),
    PeerAttack("Foolbox", "hopskipjump", _BOTH_NORMS, _build_foolbox_call, batches_images=True),
    PeerAttack("ART", "boundary", ("l2",), _build_art_call, batches_images=False),
    PeerAttack("Foolbox", "boundary", ("l2",), _build_foolbox_call, batches_images=True),
    PeerAttack("ART", "sign-opt", ("l2",), _build_art_call, batches_images=False),
]


def list_peer_attacks(attack: str) -> list[PeerAttack]:
    return [peer for peer in PEER_ATTACKS if peer.attack == attack]


def label_images(model: Any, pixels: Image) -> LabeledImages:
    import torch

    with torch.no_grad():
        logits = model(torch.tensor(pixels))
    return LabeledImages(pixels, logits.argmax(1).numpy(), logits.shape[1])


def format_radius(norm: str, eps: float | None) -> str:
    if norm == "linf":
        return "L∞" if eps is None else f"L∞ {eps * 255:.0f}/255"
    return "L2" if eps is None else f"L2 {eps:g}"
