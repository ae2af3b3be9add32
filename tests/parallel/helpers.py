"""Models that log their queries, and the comparison of two saved runs."""

import os
import signal
from collections import Counter

import numpy as np

from pinprick.runs.directory import read_run
from tests.synthetic_models import make_gray_images, make_linear_model

IMAGES = make_gray_images(12)
SETTINGS = {"attack": "square", "eps": "4/255", "budget": 40, "batch_size": 4}


def make_logging_model(log_path, kill_threshold=None):
    """Return a model that appends its process id to `log_path` once per image.

    The first worker to receive `kill_threshold` images kills itself.
    """
    predict_scores, driver_pid = make_linear_model((1, 8, 8)), os.getpid()

    def predict_and_log(batch):
        with log_path.open("a") as file:
            file.write(f"{os.getpid()}\n" * len(batch))
        if (
            kill_threshold
            and os.getpid() != driver_pid
            and count_images_by_pid(log_path)[os.getpid()] >= kill_threshold
        ):
            try:
                log_path.with_suffix(".killed").touch(exist_ok=False)
            except FileExistsError:
                return predict_scores(batch)
            os.kill(os.getpid(), signal.SIGKILL)
        return predict_scores(batch)

    def count_images_by_pid(log_path):
        return Counter(map(int, log_path.read_text().split()))

    return predict_and_log


def count_logged_images(log_path):
    return len(log_path.read_text().split())


def assert_same_run(first, second):
    first, second = read_run(first), read_run(second)
    assert first.records == second.records
    assert {"fooled", "not_found"} <= {record.status for record in first.records}
    for index in (record.index for record in first.records if record.status == "fooled"):
        assert np.array_equal(first.images.load_example(index), second.images.load_example(index))
