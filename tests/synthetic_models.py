"""Small models with closed-form outputs, and images for them."""

import numpy as np


class CountingModel:
    """Records the batch sizes that `model` receives, and with `record_images` the images too."""

    def __init__(self, model, record_images=False):
        self._model = model
        self._record_images = record_images
        self.batch_sizes = []
        self.received_images = []

    @property
    def images(self):
        return sum(self.batch_sizes)

    def __call__(self, batch):
        self.batch_sizes.append(len(batch))
        if self._record_images:
            self.received_images.extend(batch.copy())
        return self._model(batch)


def make_linear_model(shape, classes=3, seed=0):
    """Return a linear model whose logits are all 0 at mid-gray and independent of batch size."""
    weights = np.random.default_rng(seed).normal(size=(classes, *shape))

    def predict_scores(batch):
        return ((batch[:, None] - 0.5) * weights).sum(axis=(2, 3, 4)).astype(np.float32)

    return predict_scores


def make_label_only(predict_scores):
    return lambda batch: predict_scores(batch).argmax(axis=1)


def predict_constant_label(batch):
    return np.zeros(len(batch), dtype=int)


def make_gray_images(count, shape=(1, 8, 8), spread=40, seed=0):
    """Return uint8 (N, C, H, W) images, uniform in [128 - `spread`, 128 + `spread`]."""
    rng = np.random.default_rng(seed)
    return rng.integers(128 - spread, 128 + spread + 1, (count, *shape)).astype(np.uint8)
