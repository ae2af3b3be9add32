"""The success criterion and its margin."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pinprick.engine.querying.output_parser import OutputParser
from pinprick.errors import ModelError
from pinprick.labels import ModelOutput
from pinprick.threat import Criterion, Goal, GoalOptions

LOGITS = [1.0, 4.0, 2.5]


def make_output(logits, container=np.array):
    return ModelOutput(int(np.argmax(logits)), container(logits))


def make_score_dict(logits):
    return dict(enumerate(logits))


@pytest.mark.parametrize("container", [np.array, np.float32, make_score_dict])
@pytest.mark.parametrize(
    ("criterion", "expected_margin"),
    [
        (Criterion(label=1), 4 - 2.5),
        (Criterion(label=0), 1 - 4),
        (Criterion(label=1, target=0), 4 - 1),
        (Criterion(label=0, target=2), 4 - 2.5),
        (Criterion(label=0, target=1), 2.5 - 4),
    ],
    ids=str,
)
def test_margin_matches_closed_form(criterion, expected_margin, container):
    assert criterion.compute_margin(make_output(LOGITS, container)) == expected_margin


@pytest.mark.parametrize("container", [np.array, make_score_dict])
@settings(deadline=None, derandomize=True, database=None)
@given(st.lists(st.floats(allow_nan=False), min_size=2, max_size=6, unique=True), st.data())
def test_margin_is_negative_exactly_when_output_is_adversarial(container, logits, data):
    label, target, *_ = data.draw(st.permutations(range(len(logits))))
    output = make_output(logits, container)
    for criterion in (Criterion(label), Criterion(label, target)):
        margin = criterion.compute_margin(output)
        assert math.isfinite(margin)
        assert (margin < 0) == criterion.is_adversarial(output)


@pytest.mark.parametrize(("label", "expected"), [(0, False), (1, True)])
def test_tied_logits_have_zero_margin_and_predicted_label_decides(label, expected):
    output = ModelOutput(0, np.array([2.0, 2.0]))
    assert Criterion(label).compute_margin(output) == 0
    assert Criterion(label).is_adversarial(output) == expected


@pytest.mark.parametrize(
    ("prediction", "expected_targeted", "expected_untargeted"),
    [("cat", False, False), ("dog", True, True), ("bird", False, True)],
)
def test_untargeted_criterion_accepts_any_misclassification(
    prediction, expected_targeted, expected_untargeted
):
    criterion, output = Criterion("cat", target="dog"), ModelOutput(prediction)
    assert criterion.is_adversarial(output) == expected_targeted
    assert criterion.untargeted.is_adversarial(output) == expected_untargeted


def test_margin_of_top_1_output_is_its_probability():
    output = ModelOutput("cat", {"cat": math.log(0.8)})
    assert Criterion("cat").compute_margin(output) == pytest.approx(0.8)
    assert Criterion("dog", target="cat").compute_margin(output) == pytest.approx(-0.8)


def test_compute_margin_does_not_modify_scores():
    output = make_output(LOGITS)
    Criterion(1).compute_margin(output)
    assert output.scores.tolist() == LOGITS


@pytest.mark.parametrize("criterion", [Criterion(3), Criterion(0, target=3)], ids=str)
def test_class_index_beyond_scores_raises(criterion):
    with pytest.raises(ModelError, match=r"3 scores.*class 3"):
        criterion.compute_margin(make_output(LOGITS))


GOALS = [
    GoalOptions(**options).create_goal(repr)
    for options in (
        {"criterion": "top-2"},
        {"criterion": "top-2", "min_confidence": 0.6, "abstain_labels": [3]},
        {"abstain_labels": [2, 3]},
        {"min_confidence": 0.6},
        {"criterion": "abstain", "min_confidence": 0.6},
        {"criterion": "abstain", "abstain_labels": [3]},
        {"criterion": lambda output, label: output.label == 2},
    )
]
LOGIT_ROWS = st.lists(st.integers(-6, 6).map(float), min_size=4, max_size=4)


@pytest.mark.parametrize("goal", GOALS, ids=range(len(GOALS)))
@settings(deadline=None, derandomize=True, database=None, max_examples=40)
@given(LOGIT_ROWS, st.integers(0, 4), st.sampled_from([None, 1]))
def test_margin_sign_agrees_with_every_goal(goal, logits, listed_count, target):
    """Covers tied scores, and replies that list only the top classes or none."""
    parser = OutputParser("logits", goal=goal)
    criterion = Criterion(0, target if goal.name.startswith("top") else None, parser.goal)
    top_scores = {str(i): logits[i] for i in np.argsort(logits)[::-1][:listed_count]}
    for reply in (np.array(logits), top_scores):
        output = parser.parse_reply(reply, with_scores=True)
        margin = criterion.compute_margin(output)
        assert math.isfinite(margin)
        assert (margin < 0) == criterion.is_adversarial(output)


@pytest.mark.parametrize(
    ("goal", "third_logit"), [(Goal(min_confidence=0.9), -9), (Goal(abstain_labels=("2",)), 1)]
)
def test_margin_falls_strictly_through_abstentions(goal, third_logit):
    parser = OutputParser("logits", goal=goal)
    outputs = [
        parser.parse_reply(np.array([-s, s, third_logit]), True) for s in np.arange(-5.1, 5, 0.25)
    ]
    margins = [Criterion(0, goal=parser.goal).compute_margin(output) for output in outputs]
    assert list(dict.fromkeys(output.label for output in outputs)) == [0, -1, 1]
    assert (np.diff(margins) < 0).all()


@pytest.mark.parametrize("target", [None, 1])
@pytest.mark.parametrize("goal", GOALS[:4], ids=range(4))
def test_gradient_margin_equals_criterion_margin(goal, target):
    torch = pytest.importorskip("torch")
    from pinprick.attacks.gradient.margins import ANY_CLASS, compute_deficits

    parser = OutputParser("logits", goal=goal)
    logits = np.random.default_rng(0).normal(scale=2, size=(50, 5))
    criterion = Criterion(0, target, parser.goal)
    expected = [criterion.compute_margin(parser.parse_reply(row, True)) for row in logits]
    classes, rivals = (torch.full((50,), value) for value in (target or 0, ANY_CLASS))
    deficits = compute_deficits(torch.tensor(logits), classes, rivals, parser.goal, bool(target))
    np.testing.assert_allclose(deficits.amax(1), expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_score_equal_to_cutoff_meets_it(dtype):
    reply = np.array([0.7], dtype)
    for goal in (Goal(threshold=0.7), Goal(min_confidence=0.7)):
        assert OutputParser("probabilities", goal=goal).parse_label(reply) == 1
