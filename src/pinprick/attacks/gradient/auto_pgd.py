"""Auto-PGD (Croce and Hein, 2020 and 2021). Losses are negated, because `Objective` minimizes."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from pinprick.attacks.gradient.geometry import Ball
from pinprick.attacks.gradient.objective import (
    ANY_CLASS,
    Array,
    Incumbents,
    Loss,
    Objective,
    compute_margins,
)
from pinprick.errors import InputError

_MIN_CLASS_COUNTS = {"cross-entropy": 2, "dlr": 3, "targeted-dlr": 4}
_STEP_WEIGHT = 0.75
_MIN_SUCCESS_RATE = 0.75
_L1_PHASES = ((3, 0.3), (2, 0.3), (1, 0.4))
"""The radius in units of eps, and the fraction of the iterations."""


def compute_loss(
    objective: Objective, name: str, logits: Tensor, indices: Tensor, rivals: Tensor
) -> Tensor:
    goal_classes, is_targeted = objective.goal_classes[indices], objective.threat.targeted
    if name == "cross-entropy":
        losses = torch.nn.functional.cross_entropy(logits, goal_classes, reduction="none")
        return losses if is_targeted else -losses
    top = logits.topk(_MIN_CLASS_COUNTS[name]).values
    scales = top[:, 0] - top[:, 2:].mean(1) + 1e-12
    if name == "dlr" or is_targeted:
        return compute_margins(logits, goal_classes, is_targeted) / scales
    return objective.compute_margin_loss(logits, indices, rivals) / scales


def list_checkpoints(step_count: int) -> dict[int, int]:
    """Map each checkpoint's iteration to the length of the interval that it ends."""
    interval, decrement, min_interval = (max(step_count * p // 100, 1) for p in (22, 3, 6))
    checkpoints, step = {}, interval
    while step <= step_count:
        checkpoints[step] = interval
        interval = max(interval - decrement, min_interval)
        step += interval
    return checkpoints


def run_apgd(
    objective: Objective, name: str | None, step_count: int, restart_count: int, rival_count: int
) -> Incumbents:
    class_count = objective.clean.logits.shape[1]
    if name and class_count < _MIN_CLASS_COUNTS[name]:
        raise InputError(
            f"attack='apgd': loss={name!r} requires at least {_MIN_CLASS_COUNTS[name]} classes, "
            f"but the model has {class_count}. Use loss='cross-entropy'."
        )
    best = Incumbents(objective, objective.limits)
    for loss_name in [name] if name else ["cross-entropy", "targeted-dlr"]:
        if class_count < _MIN_CLASS_COUNTS[loss_name]:
            continue
        rival_table = np.full((len(objective.indices), 1), ANY_CLASS)
        if loss_name == "targeted-dlr" and not objective.threat.targeted:
            rival_table = objective.rank_rivals(rival_count)
        for rivals in rival_table.T.repeat(restart_count, axis=0):
            if best.is_solved.all():
                return best
            run = _Run(objective, best, rivals, partial(compute_loss, objective, loss_name))
            if objective.threat.norm == "l1":
                run.run_sparse_steps(step_count)
            else:
                run.run_momentum_steps(step_count)
    return best


class _Run:
    """One run on the unsolved images. Solved images keep their rows but are not evaluated."""

    def __init__(self, objective: Objective, best: Incumbents, rivals: Array, loss: Loss) -> None:
        self._objective, self._best, self._loss = objective, best, loss
        self._indices = np.flatnonzero(~best.is_solved)
        self._rivals = rivals[self._indices]

    def run_momentum_steps(self, step_count: int) -> None:
        ball = self._create_ball(1)
        is_linf = self._objective.threat.norm == "linf"
        rngs = self._objective.get_rngs(self._indices)
        noise = ball.sample_noise(rngs) if is_linf else self._sample_gaussian_noise()

        def project_deltas(deltas: Tensor) -> Tensor:
            if not is_linf:
                deltas = deltas * (ball.radii / ball.compute_norms(deltas)).nan_to_num().clamp_max(
                    1
                )
            return deltas.clamp(ball.lower, ball.upper)

        self._start_phase(ball, project_deltas(noise * ball.radii / ball.compute_norms(noise)))
        step_sizes = torch.full_like(ball.radii, 2.0)
        previous_deltas, previous_losses = self._deltas, torch.zeros_like(step_sizes)
        success_counts = torch.zeros_like(step_sizes)
        was_halved = torch.ones_like(step_sizes, dtype=torch.bool)
        checkpoint_losses, checkpoints = self._best_losses, list_checkpoints(step_count)
        for step in range(1, step_count + 1):
            deltas, weight = self._deltas, 1.0 if step == 1 else _STEP_WEIGHT
            target = project_deltas(deltas - step_sizes * ball.compute_direction(self._gradients))
            update = weight * (target - deltas) + (1 - weight) * (deltas - previous_deltas)
            if not self._visit_point(ball, project_deltas(deltas + update)):
                return
            success_counts += self._losses < previous_losses
            previous_deltas, previous_losses = deltas, self._losses
            if step in checkpoints:
                is_stalled = ~was_halved & (self._best_losses >= checkpoint_losses)
                was_halved = is_stalled | (success_counts <= _MIN_SUCCESS_RATE * checkpoints[step])
                step_sizes = torch.where(was_halved, step_sizes / 2, step_sizes)
                self._restore_best(was_halved)
                checkpoint_losses = self._best_losses
                success_counts.zero_()

    def run_sparse_steps(self, total_step_count: int) -> None:
        self._best_deltas = self._sample_gaussian_noise()
        dimension = self._best_deltas.shape[1]
        for multiple, fraction in _L1_PHASES:
            ball, step_count = (
                self._create_ball(multiple),
                max(round(fraction * total_step_count), 1),
            )
            is_feasible = multiple == 1
            self._start_phase(ball, ball.project_deltas(self._best_deltas), is_feasible)
            support_sizes = self._deltas.count_nonzero(1)[:, None]
            step_sizes = ball.radii
            for step in range(1, step_count + 1):
                magnitudes = self._gradients.abs()
                ranks = (dimension - support_sizes / 1.5).long().clamp(0, dimension - 1)
                thresholds = magnitudes.sort(1).values.gather(1, ranks)
                signs = self._gradients.sign() * (magnitudes >= thresholds)
                update = step_sizes * signs / ball.compute_norms(signs).clamp_min(1)
                self._visit_point(ball, ball.project_deltas(self._deltas - update), is_feasible)
                if step % max(step_count * 4 // 100, 1) == 0:
                    new_sizes = self._best_deltas.count_nonzero(1)[:, None]
                    is_sparser = new_sizes < 0.95 * support_sizes
                    reduced = (step_sizes / 1.5).clamp(min=ball.radii / 10)
                    step_sizes, support_sizes = (
                        torch.where(is_sparser, ball.radii, reduced),
                        new_sizes,
                    )
                    self._restore_best(is_sparser)

    def _create_ball(self, multiple: int) -> Ball:
        return self._objective.create_ball(
            self._indices, multiple * self._best.radii[self._indices]
        )

    def _sample_gaussian_noise(self) -> Tensor:
        dimension = self._objective.origins.shape[1]
        rngs = self._objective.get_rngs(self._indices)
        noise = self._objective.to_tensor(np.stack([rng.normal(size=dimension) for rng in rngs]))
        masks = self._objective.masks
        return noise if masks is None else noise * masks[self._objective.to_tensor(self._indices)]

    def _start_phase(self, ball: Ball, deltas: Tensor, is_feasible: bool = True) -> None:
        self._losses = self._best_losses = torch.full_like(ball.radii, torch.inf)
        self._gradients = self._best_gradients = torch.zeros_like(deltas)
        self._best_deltas = deltas
        self._visit_point(ball, deltas, is_feasible)

    def _visit_point(self, ball: Ball, deltas: Tensor, is_feasible: bool = True) -> bool:
        """Evaluate the unsolved rows of `deltas`. Return False if there are none."""
        objective, rows = self._objective, np.flatnonzero(~self._best.is_solved[self._indices])
        self._deltas = deltas
        if not len(rows):
            return False
        indices, row_tensor = self._indices[rows], objective.to_tensor(rows)
        rounded = ball.round_deltas(deltas)[row_tensor]
        current = objective.evaluate_rows(
            indices, rounded, self._rivals[rows], loss=self._loss, record=is_feasible
        )
        if is_feasible:
            self._best.update_rows(indices, rounded, current.margins)
        losses = objective.to_tensor(current.losses[:, None])
        self._losses = self._losses.index_copy(0, row_tensor, losses)
        self._gradients = self._gradients.index_copy(0, row_tensor, current.gradients)
        is_improved = self._losses < self._best_losses
        self._best_losses = torch.where(is_improved, self._losses, self._best_losses)
        self._best_deltas = torch.where(is_improved, deltas, self._best_deltas)
        self._best_gradients = torch.where(is_improved, self._gradients, self._best_gradients)
        return True

    def _restore_best(self, mask: Tensor) -> None:
        self._deltas = torch.where(mask, self._best_deltas, self._deltas)
        self._gradients = torch.where(mask, self._best_gradients, self._gradients)
