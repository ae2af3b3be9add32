"""The Bayes attack's time outside the model."""

import numpy as np

import pinprick
from pinprick.pixels import Pixels

LATENT_SIDE = 12


def measure_bayes_overhead_ms(image_batch: Pixels, query_count: int) -> float:
    """Milliseconds per query for a batch of one image, against a constant-label model."""
    header = pinprick.evaluate(
        lambda batch: np.zeros(len(batch), dtype=int),
        image_batch,
        norm="l2",
        eps=20,
        attack="bayes",
        options={"basis": "fft", "side": LATENT_SIDE},
        pixels="float",
        budget=query_count,
    ).run.header
    return 1000 * (header.seconds - header.model_seconds) / header.queries.attack
