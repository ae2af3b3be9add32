"""An attack's arithmetic, and so its candidates, must not depend on the BLAS thread count."""

from threadpoolctl import ThreadpoolController

import pinprick
from tests.synthetic_models import make_gray_images, predict_constant_label


def test_attack_gets_one_blas_thread_and_the_model_keeps_the_callers():
    blas = ThreadpoolController().select(user_api="blas")
    attack_counts, model_counts = set(), set()

    def list_thread_counts():
        return [library["num_threads"] for library in blas.info()]

    def predict_labels(batch):
        model_counts.update(list_thread_counts())
        return predict_constant_label(batch)

    def search_randomly(task, rng):
        while True:
            attack_counts.update(list_thread_counts())
            yield rng.random(task.image.shape)

    with blas.limit(limits=2):
        pinprick.evaluate(predict_labels, make_gray_images(2), attack=search_randomly, budget=3)
        assert set(list_thread_counts()) == {2}
    assert (attack_counts, model_counts) == ({1}, {2})
