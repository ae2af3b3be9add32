"""The search that `auto` selects under L0 and for a patch."""

from pinprick.attacks.sparse.search import sparse

__all__ = ["sparse"]
