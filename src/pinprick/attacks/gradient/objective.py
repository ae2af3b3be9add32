"""The model as a counted, batched loss, and the adversarial examples seen while evaluating it.

A *row* is one perturbation of one image; `indices` maps rows to images and may repeat. Per-row
scalars are NumPy arrays, and perturbations are tensors on the model's device.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pinprick.attacks.gradient.geometry import BALLS, Ball
from pinprick.attacks.gradient.margins import ANY_CLASS as ANY_CLASS
from pinprick.attacks.gradient.margins import compute_deficits, list_abstain_columns
from pinprick.attacks.protocol import GradientModel, Task
from pinprick.pixels import Pixels, to_float
from pinprick.threat.criteria import compute_logit_threshold

type Array = NDArray[Any]
type Loss = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Maps (logits, image indices, rival classes) to one value per row, which attacks minimize."""

_MAX_LOGIT = 1e30
_MAX_CPU_BATCH_VALUES = 300_000
"""Larger batches are slower, because their activations leave the cache."""
_MAX_CANDIDATE_COUNT = 3
_RELATIVE_TOLERANCE = 1e-3
_NOISE_TOLERANCE = 2.0
"""A randomized model's mean margin must be this many standard deviations below zero."""
_TOLERANCE_MULTIPLES = (100, 10, 1, 0)


def compute_margins(logits: Tensor, goal_classes: Tensor, is_targeted: bool) -> Tensor:
    """The top-1 margin per row. `goal_classes` holds targets if targeted, else labels."""
    columns = goal_classes[:, None]
    leads = logits.gather(1, columns)[:, 0] - logits.scatter(1, columns, -math.inf).amax(1)
    return -leads if is_targeted else leads


class Evaluation(NamedTuple):
    losses: Array
    margins: Array
    logits: Array
    gradients: Tensor
    """Of the loss. Zero if not requested, absent or not finite."""


class _Example(NamedTuple):
    margin: float
    distance: float
    image: Tensor


class Objective:
    def __init__(
        self,
        model: GradientModel,
        tasks: Sequence[Task],
        rngs: Sequence[np.random.Generator],
        pass_count: int,
    ) -> None:
        self.model, self.threat, self._tasks, self._rngs = model, tasks[0].threat, tasks, rngs
        self.ball_type = BALLS[self.threat.norm]
        self.indices = np.arange(len(tasks))
        self.limits = np.full(len(tasks), self.ball_type.compute_safe_radius(self.threat))
        images = to_float(self.threat.as_sent(np.stack([task.image for task in tasks])))
        self.origins = self.to_tensor(images).flatten(1)
        self.masks: Tensor | None = None
        if tasks[0].mask is not None:
            masks = [np.broadcast_to(task.mask, task.image.shape).ravel() for task in tasks]  # type: ignore[arg-type]
            self.masks = self.to_tensor(np.stack(masks))
        self.labels = np.array([task.label for task in tasks], np.int64)
        goal_classes = [task.label if task.target is None else task.target for task in tasks]
        self.goal_classes = self.to_tensor(np.array(goal_classes, np.int64))
        self.forward_counts = np.zeros(len(tasks), int)
        self.backward_counts = np.zeros(len(tasks), int)
        self.has_zero_gradient = np.zeros(len(tasks), bool)
        self._pass_count = pass_count if model.is_randomized else 1
        # The caller sized `tasks` for memory, so no model call gets more rows than that.
        self._batch_size = len(tasks)
        if self.origins.is_cpu:
            self._batch_size = min(len(tasks), max(4, _MAX_CPU_BATCH_VALUES // images[0].size))
        self._examples: list[list[_Example]] = [[] for _ in tasks]
        self._misclassified: dict[int, Tensor] = {}

        self.clean = self.evaluate_rows(self.indices, torch.zeros_like(self.origins), record=False)
        self.tolerances = _RELATIVE_TOLERANCE * np.abs(self.clean.margins)
        """A margin below minus this is expected to hold on the model under test."""
        # Precision or noise can make this model misclassify a clean image that the model under
        # test got right. That is no example, so the attack must still descend from it.
        self.tolerances += 2 * np.maximum(-self.clean.margins, 0)
        if model.is_randomized:
            self.tolerances += _NOISE_TOLERANCE * self._measure_margin_noise()

    def to_tensor(self, values: Array) -> Tensor:
        dtype = torch.float32 if values.dtype.kind == "f" else None
        return torch.as_tensor(values, dtype=dtype, device=self.model.device)

    def create_ball(self, indices: Array, radii: Array) -> Ball:
        rows = self.to_tensor(indices)
        masks = None if self.masks is None else self.masks[rows]
        return self.ball_type(
            self.origins[rows], self.to_tensor(radii[:, None]), self.threat.pixels == "uint8", masks
        )

    def compute_distances(self, deltas: Tensor) -> Array:
        return self.ball_type.compute_norms(deltas)[:, 0].cpu().numpy().astype(float)

    def get_rngs(self, indices: Array) -> list[np.random.Generator]:
        return [self._rngs[index] for index in indices]

    def rank_rivals(self, max_count: int) -> Array:
        """Return each image's incorrect classes in descending order of clean logit."""
        order = np.argsort(-self.clean.logits, axis=1, kind="stable")
        goal, is_rival = self.threat.goal, order != self.labels[:, None]
        if not goal.forces_abstention:
            is_rival &= ~np.isin(order, list_abstain_columns(goal, order.shape[1]))
        return order[is_rival].reshape(len(order), -1)[:, :max_count]

    def compute_margin_loss(
        self, logits: Tensor, indices: Tensor, rivals: Tensor, smoothing: float = 0.0
    ) -> Tensor:
        """The margin against each row's rival class, or against all for `ANY_CLASS`.

        Where several conditions must hold at once, as for a target, `smoothing` gives the margin
        the gradient of a softmax over them, whose temperature is that fraction of the clean margin.
        """
        threat, goal_classes = self.threat, self.goal_classes[indices]
        deficits = compute_deficits(logits, goal_classes, rivals, threat.goal, threat.targeted)
        margins = deficits.amax(1)
        if not smoothing or deficits.shape[1] == 1:
            return margins
        scales = self.to_tensor(np.abs(self.clean.margins) * smoothing)[indices, None]
        weights = ((deficits - margins[:, None]).detach() / scales.clamp_min(1e-30)).softmax(1)
        return margins.detach() + (weights * (deficits - deficits.detach())).sum(1)

    def evaluate_rows(
        self,
        indices: Array,
        deltas: Tensor,
        rivals: Array | None = None,
        *,
        loss: Loss | None = None,
        differentiate: bool = True,
        record: bool = True,
    ) -> Evaluation:
        """Evaluate `loss`, by default the margin. `record` keeps adversarial rows as candidates."""
        rivals = np.full(len(indices), ANY_CLASS) if rivals is None else rivals
        index_tensor, rival_tensor = self.to_tensor(np.stack([indices, rivals]))
        images = self.origins[index_tensor].add_(deltas).clamp_(0, 1)
        if record and self.threat.pixels == "uint8":
            images.mul_(255).round_().div_(255)
        loss = loss or self.compute_margin_loss
        parts = (part.split(self._batch_size) for part in (images, index_tensor, rival_tensor))
        chunks = [
            self._evaluate_chunk(chunk, rows, classes, loss, differentiate)
            for chunk, rows, classes in zip(*parts, strict=True)
        ]
        columns, gradients = (
            chunks[0] if len(chunks) == 1 else map(torch.cat, zip(*chunks, strict=True))
        )
        values = columns.cpu().numpy().astype(float)
        losses, margins, gradient_norms = values[:, :3].T
        logits = values[:, 3:]
        pass_counts = self._pass_count * np.bincount(indices, minlength=len(self._tasks))
        self.forward_counts += pass_counts
        if differentiate:
            self.backward_counts += pass_counts * self._is_differentiable
            if not np.isfinite(gradient_norms).all():
                gradients = gradients.nan_to_num(0, 0, 0)
            is_zero = ~np.isfinite(gradient_norms) | (gradient_norms == 0)
            self.has_zero_gradient[indices[is_zero & (margins > 0)]] = True
        if record:
            self._record_examples(indices, images, deltas, margins, logits)
        return Evaluation(losses, margins, logits, gradients)

    def _evaluate_chunk(
        self, images: Tensor, indices: Tensor, rivals: Tensor, loss: Loss, differentiate: bool
    ) -> tuple[Tensor, Tensor]:
        """Return the columns (loss, margin, gradient norm, *logits) and the gradients."""
        gradients, samples = torch.zeros_like(images), []
        for _ in range(self._pass_count):
            with torch.set_grad_enabled(differentiate):
                inputs = images.detach().requires_grad_(differentiate)
                # A model may normalize its input in place.
                logits = self.model.compute_logits(inputs.view(-1, *self._image_shape).clone())
                logits = logits.nan_to_num(0, _MAX_LOGIT, -_MAX_LOGIT)
                if self.threat.goal.threshold is not None:
                    offsets = [0.0, compute_logit_threshold(self.threat.goal)]
                    logits = logits - logits.new_tensor(offsets)
                losses = loss(logits, indices, rivals)
                self._is_differentiable = losses.requires_grad
                if losses.requires_grad:
                    gradients += torch.autograd.grad(losses.sum(), inputs, materialize_grads=True)[
                        0
                    ]
            if self.masks is not None:
                gradients.masked_fill_(~self.masks[indices], 0)
            logits = logits.detach()
            margins = self.compute_margin_loss(logits, indices, torch.full_like(rivals, ANY_CLASS))
            norms = gradients.abs().sum(1)
            samples.append(torch.column_stack([losses.detach(), margins, norms, logits]))
        if self._pass_count == 1:
            return samples[0], gradients
        return torch.stack(samples).mean(0), gradients / self._pass_count

    @property
    def _image_shape(self) -> tuple[int, ...]:
        return self._tasks[0].image.shape

    def _measure_margin_noise(self) -> Array:
        """Estimate one pass's standard deviation from the spread of repeated means."""
        zeros = torch.zeros_like(self.origins)
        means = [
            self.evaluate_rows(self.indices, zeros, differentiate=False, record=False).margins
            for _ in range(8)
        ]
        return np.std(means, axis=0, ddof=1) * math.sqrt(self._pass_count)

    def _record_examples(
        self, indices: Array, images: Tensor, deltas: Tensor, margins: Array, logits: Array
    ) -> None:
        labels = self.labels[indices]
        # At a margin of zero, the order of the classes decides.
        is_adversarial = (margins < 0) | ((margins == 0) & (logits.argmax(1) != labels))
        is_misclassified = np.zeros(len(indices), bool)
        if self.threat.targeted:
            tensors = map(torch.from_numpy, (logits, labels, np.full_like(labels, ANY_CLASS)))
            deficits = compute_deficits(*tensors, goal=self.threat.goal, is_targeted=False)  # type: ignore[misc]
            is_misclassified = deficits.amax(1).numpy() < 0
        rows = np.flatnonzero(is_adversarial | is_misclassified)
        if not len(rows):
            return
        row_tensor = self.to_tensor(rows)
        distances = self.compute_distances(deltas[row_tensor])
        for row, distance, image in zip(rows, distances, images[row_tensor].cpu(), strict=True):
            index = indices[row]
            if is_adversarial[row]:
                example = _Example(margins[row], distance, image.clone())
                self._examples[index] = self._prune_examples(index, example)
            is_within_limit = distance <= self.limits[index] * (1 + 1e-6)
            if is_misclassified[row] and is_within_limit and index not in self._misclassified:
                self._misclassified[index] = image.clone()

    def _prune_examples(self, index: int, new_example: _Example) -> list[_Example]:
        """Add `new_example`, and return the examples worth a query, in query order."""
        examples = sorted([*self._examples[index], new_example], key=lambda e: e.margin)
        if not self.threat.minimize:
            return examples[:_MAX_CANDIDATE_COUNT]
        # The closest example at each depth: float error may undo the shallow ones.
        kept = examples[:1]
        for multiple in _TOLERANCE_MULTIPLES:
            eligible = [e for e in examples if e.margin <= -multiple * self.tolerances[index]]
            closest = min(eligible, key=lambda e: e.distance, default=kept[-1])
            if closest.distance < kept[-1].distance:
                kept.append(closest)
        return kept

    def get_candidates(self, index: int) -> list[Pixels]:
        candidates = [self._to_pixels(index, example.image) for example in self._examples[index]]
        if index in self._misclassified:
            pixels = self._to_pixels(index, self._misclassified[index])
            if not any(np.array_equal(pixels, candidate) for candidate in candidates):
                candidates.append(pixels)
        return candidates

    def _to_pixels(self, index: int, image: Tensor) -> Pixels:
        threat, origin = self._tasks[index].threat, self._tasks[index].image
        pixels = threat.as_sent(image.numpy().reshape(origin.shape))
        if threat.minimize or threat.is_within_limit(
            threat.distance(pixels, threat.as_sent(origin))
        ):
            return pixels
        return threat.as_sent(threat.project(origin, to_float(pixels) - origin))


class Incumbents:
    """Each image's lowest margin within its radius, and the perturbation that attains it."""

    def __init__(self, objective: Objective, radii: Array) -> None:
        self.radii = radii.copy()
        self.margins = objective.clean.margins.copy()
        self.deltas = torch.zeros_like(objective.origins)
        self._objective = objective

    @property
    def is_solved(self) -> Array:
        return self.margins < -self._objective.tolerances

    def update_rows(self, indices: Array, deltas: Tensor, margins: Array) -> None:
        rows = np.flatnonzero(margins < self.margins[indices])
        rows = rows[np.argsort(margins[rows], kind="stable")]
        images, first_rows = np.unique(indices[rows], return_index=True)
        rows = rows[first_rows]
        self.margins[images] = margins[rows]
        image_tensor, row_tensor = self._objective.to_tensor(np.stack([images, rows]))
        self.deltas[image_tensor] = deltas[row_tensor]
