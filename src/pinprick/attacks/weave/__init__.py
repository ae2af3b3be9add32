"""Weave, the default black-box attack."""

from pinprick.attacks.weave.search import weave

__all__ = ["weave"]
