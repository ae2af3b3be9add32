"""`Criterion.compute_margin` for a batch of logits, as differentiable tensors."""

import math

import torch
from torch import Tensor

from pinprick.threat import Goal
from pinprick.threat.criteria import compute_log_odds

ANY_CLASS = -1
"""The rival class of a row whose loss covers all classes."""


def list_abstain_columns(goal: Goal, class_count: int) -> list[int]:
    return [column for column in range(class_count) if column in goal.abstain_classes]


def compute_deficits(
    logits: Tensor, goal_classes: Tensor, rivals: Tensor, goal: Goal, is_targeted: bool
) -> Tensor:
    """One column per condition of success, negative where it holds. The margin is their maximum.

    `goal_classes` holds targets if targeted, else labels. An untargeted row's rival class must win.
    Under `goal.forces_abstention` this is `Criterion.compute_exit_margin`.
    """
    columns = goal_classes[:, None]
    own, others = logits.gather(1, columns), logits.scatter(1, columns, -math.inf)
    abstain_columns = list_abstain_columns(goal, logits.shape[1])
    contenders = (logits if is_targeted else others).detach().clone()
    if not goal.forces_abstention:
        contenders[:, abstain_columns] = -math.inf
    winners = contenders.argmax(1, keepdim=True)
    if is_targeted:
        winners = columns if goal.top_k == 1 else winners
        deficits = others.sort(1, descending=True).values[:, goal.top_k - 1 : -1] - own
    else:
        winners = torch.where(rivals[:, None] == ANY_CLASS, winners, rivals[:, None])
        runners_up = others.scatter(1, winners, -math.inf).topk(goal.top_k - 1).values
        deficits = own - torch.cat([logits.gather(1, winners), runners_up], 1)
    if goal.forces_abstention:
        if goal.min_confidence is None:
            return deficits
        return deficits.minimum(_compute_confidence_leads(logits, columns, goal.min_confidence))
    conditions = [deficits, logits[:, abstain_columns] - logits.gather(1, winners)]
    if goal.min_confidence is not None:
        conditions.append(-_compute_confidence_leads(logits, winners, goal.min_confidence))
    return torch.cat(conditions, 1)


def _compute_confidence_leads(logits: Tensor, columns: Tensor, min_confidence: float) -> Tensor:
    others = logits.scatter(1, columns, -math.inf).logsumexp(1, keepdim=True)
    return logits.gather(1, columns) - others - compute_log_odds(min_confidence)
