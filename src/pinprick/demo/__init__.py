"""A small Fashion-MNIST classifier and 200 test images. NOTICE has the attribution."""

from pathlib import Path

MODEL = Path(__file__).with_name("model.onnx")
"""Takes float32 (n, 1, 28, 28) in [0, 1], returns 10 logits, and stores its class names."""
IMAGES = Path(__file__).with_name("images.npz")
"""`images`, uint8 (200, 28, 28), and their `labels`."""
