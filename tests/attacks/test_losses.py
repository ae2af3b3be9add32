import numpy as np
import pytest
from scipy.special import logit, softmax

from pinprick.attacks.losses import compute_loss, find_runner_up
from pinprick.attacks.protocol import Answer
from tests.attacks.linear import create_gray_task

UNTARGETED_TASK = create_gray_task((1, 2, 2), "linf", 0.1)
TARGETED_TASK = create_gray_task((1, 2, 2), "linf", 0.1, target=3)
LOGITS = np.array([4.0, 1.0, 2.5, -1.0])


@pytest.mark.parametrize("scores", [LOGITS, dict(enumerate(LOGITS))], ids=["array", "mapping"])
def test_losses_equal_margin_and_log_odds(scores):
    untargeted_answer = Answer(False, 0, scores, 1.5)
    targeted_answer = Answer(False, 0, scores, 5.0)
    log_odds = logit(softmax(LOGITS))
    assert compute_loss(untargeted_answer, UNTARGETED_TASK) == 1.5
    assert compute_loss(untargeted_answer, UNTARGETED_TASK, "cross-entropy") == pytest.approx(
        log_odds[0]
    )
    assert compute_loss(targeted_answer, TARGETED_TASK) == pytest.approx(-log_odds[3])
    assert compute_loss(targeted_answer, TARGETED_TASK, "margin") == 5
    assert find_runner_up(scores, 0) == 2


def test_cross_entropy_is_monotonic_when_probability_rounds_to_one():
    low_margin_answer, high_margin_answer = (
        Answer(False, 0, np.float32([margin, 0, 0]), margin) for margin in (900.0, 901.0)
    )
    assert compute_loss(low_margin_answer, UNTARGETED_TASK, "cross-entropy") < compute_loss(
        high_margin_answer, UNTARGETED_TASK, "cross-entropy"
    )


def test_single_class_scores_have_no_runner_up():
    assert find_runner_up({0: -0.1}, 0) is None
    assert compute_loss(Answer(False, 0, {0: -0.1}, 0.9), UNTARGETED_TASK, "cross-entropy") == 0.9
