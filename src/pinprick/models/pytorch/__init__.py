"""The code that requires PyTorch. Import this package lazily, because it imports torch."""

from pinprick.imports import import_optional

import_optional("torch", "torch")
