"""Step-function models and minimal attacks, whose query counts have closed forms."""

import numpy as np

import pinprick

SHAPE = (1, 4, 4)
THRESHOLD = 110


def make_images(*levels):
    """Return one image per level. The first pixel is the level, and the last is the index."""
    images = np.full((len(levels), *SHAPE), 50, np.uint8)
    images[:, 0, 0, 0] = levels
    images[:, 0, -1, -1] = np.arange(len(levels))
    return images


def get_first_pixel_level(batch):
    return np.rint(batch[:, 0, 0, 0] * 255)


def get_image_index(batch):
    return np.rint(batch[:, 0, -1, -1] * 255)


def predict_step_label(batch):
    """Class 1 from level 110. At level v, `search_ascending` succeeds in 110 - v queries."""
    return (get_first_pixel_level(batch) >= THRESHOLD).astype(int)


def predict_step_scores(batch):
    logit = (get_first_pixel_level(batch) - THRESHOLD + 0.5).astype(np.float32)
    return np.stack([-logit, logit], axis=1)


def predict_three_classes(batch):
    """Class 0 below level 110, class 1 below level 114, and class 2 otherwise."""
    return np.digitize(get_first_pixel_level(batch), [THRESHOLD, THRESHOLD + 4])


def perturb_first_pixel(task, levels):
    candidate = task.image.copy()
    candidate[0, 0, 0] += levels / 255
    return candidate


def search_ascending(task, rng):
    """Increase the first pixel by one level per query."""
    for levels in range(1, 256):
        yield perturb_first_pixel(task, levels)


def search_descending(task, rng):
    for levels in range(20, 0, -1):
        yield perturb_first_pixel(task, levels)


def search_ascending_batches(task, rng):
    for start in range(1, 256, 4):
        yield np.stack([perturb_first_pixel(task, start + step) for step in range(4)])


@pinprick.attack("corners")  # The attack name seeds its RNG.
def search_random_corners(task, rng):
    """Yield random corners of the L-infinity ball."""
    while True:
        yield task.threat.project(task.image, rng.choice([-1.0, 1.0], task.image.shape))


def run_evaluation(model, images, labels=None, **settings):
    return pinprick.evaluate(
        model, images, labels, **{"attack": search_ascending, "budget": 20} | settings
    )


class FailingModel:
    """Raises `error` after `max_image_count` images. The arguments are not in its fingerprint."""

    def __init__(self, model, max_image_count=np.inf, error=KeyboardInterrupt):
        self.model, self.max_image_count, self.error = model, max_image_count, error
        self.image_count = 0

    def __call__(self, batch):
        self.image_count += len(batch)
        if self.image_count > self.max_image_count:
            raise self.error
        return self.model(batch)
