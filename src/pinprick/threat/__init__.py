"""The threat model: what the attacker may change, may observe and has to achieve."""

from pinprick.threat.criteria import Criterion
from pinprick.threat.goal import Goal, GoalOptions
from pinprick.threat.model import Access, Mask, PixelFormat, Threat
from pinprick.threat.norms import NORMS, NormName

__all__ = [
    "NORMS",
    "Access",
    "Criterion",
    "Goal",
    "GoalOptions",
    "Mask",
    "NormName",
    "PixelFormat",
    "Threat",
]
