"""Whole runs under each criterion, on models whose smallest perturbation has a closed form."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit, logit, softmax

import pinprick
from pinprick import InputError
from tests.models.remote.mocks import MockServer, decode_png, write_response
from tests.synthetic_models import make_gray_images, make_linear_model

# Logits are linear in s, the mean pixel's offset from level 128 in levels, which an L-infinity
# perturbation of n levels changes by at most n. Class 0 leads at s = 0. It is passed by class 1 at
# s = 4.5, by class 2 at s = 8.5 and by class 3 at s = 12.5; class 2 passes class 1 at s = 24.5.
SLOPES, INTERCEPTS = np.array([0, 1, 1.25, 0.5]), -np.array([0, 4.5, 10.625, 6.25])
GRAY_IMAGES = np.full((1, 1, 2, 2), 128, np.uint8)


def compute_offsets(batch):
    return batch.mean((1, 2, 3))[:, None] * 255 - 128


def predict_logits(batch):
    return compute_offsets(batch) * SLOPES + INTERCEPTS


def predict_binary_logit(batch):
    return compute_offsets(batch) - 4.5


def predict_binary_probability(batch):
    return expit(predict_binary_logit(batch))


def predict_two_logits(batch):
    return predict_logits(batch)[:, :2]


def predict_percentages(batch):
    return 100 * softmax(predict_two_logits(batch), 1)


def predict_tags(batch):
    return expit(predict_logits(batch) - 1)


def predict_top_three(batch):
    rows = softmax(predict_logits(batch), 1)
    return [{str(label): row[label] for label in np.argsort(-row)[:3]} for row in rows]


def make_abstaining_model(abstention, answer=lambda s: int(s > 4.5)):
    """Abstains for s from 2.5 to 6.5."""
    return lambda batch: [
        abstention if 2.5 < s < 6.5 else answer(s) for s in compute_offsets(batch)[:, 0]
    ]


def score_classes(s):
    return {"0": expit(4.5 - s), "1": expit(s - 4.5)}


def is_confident_class_1(output, label):
    return output.label == 1 and output.scores[1] - output.scores[0] > 3


def compute_class_2_margin(output, label):
    return output.scores[label] - output.scores[2]


def is_class_2(output, label):
    return output.label == 2


def make_module(function):
    """The same affine function of the mean pixel, for gradient access."""
    torch = pytest.importorskip("torch")
    intercepts, ends = function(np.stack([np.zeros((1, 2, 2)), np.ones((1, 2, 2))]))
    linear = torch.nn.Linear(4, len(intercepts))
    linear.weight.data = torch.tensor((ends - intercepts) / 4).float()[:, None].repeat(1, 4)
    linear.bias.data = torch.tensor(intercepts).float()
    return torch.nn.Sequential(torch.nn.Flatten(), linear)


CONFIDENT_OFFSET = 4.5 + logit(0.9)
ALL_ACCESS, SCORE_ACCESS, QUERY_ACCESS = (
    "label scores gradients",
    "scores gradients",
    "label scores",
)
CASES = {
    "top-2": (predict_logits, {"criterion": "top-2"}, 8.5, SCORE_ACCESS),
    "top-3": (predict_logits, {"criterion": "top-3"}, 12.5, SCORE_ACCESS),
    "top-3 of listed": (predict_top_three, {"criterion": "top-3"}, 12.5, "scores"),
    "target in top-2": (predict_logits, {"criterion": "top-2", "targets": [2]}, 8.5, SCORE_ACCESS),
    "abstain class": (predict_logits, {"abstain_labels": [1]}, 24.5, ALL_ACCESS),
    "abstain text": (make_abstaining_model("Unsure."), {"abstain_labels": "unsure"}, 6.5, "label"),
    "abstain code": (make_abstaining_model(-1), {"abstain_labels": [-1]}, 6.5, "label"),
    "null label": (make_abstaining_model(None), {}, 6.5, "label"),
    "empty scores": (make_abstaining_model([], score_classes), {}, 6.5, QUERY_ACCESS),
    "float code": (
        make_abstaining_model(-1.0, lambda s: expit(s - 4.5)),
        {"abstain_labels": [-1]},
        6.5,
        QUERY_ACCESS,
    ),
    "confidence": (predict_two_logits, {"min_confidence": 0.9}, CONFIDENT_OFFSET, ALL_ACCESS),
    "percent": (predict_percentages, {"min_confidence": 0.9}, CONFIDENT_OFFSET, QUERY_ACCESS),
    "confident target": (
        predict_binary_logit,
        {"min_confidence": 0.9, "targets": [1]},
        CONFIDENT_OFFSET,
        SCORE_ACCESS,
    ),
    "force low confidence": (
        predict_two_logits,
        {"criterion": "abstain", "min_confidence": 0.9},
        4.5 - logit(0.9),
        ALL_ACCESS,
    ),
    "force class": (predict_logits, {"criterion": "abstain", "abstain_labels": 1}, 4.5, ALL_ACCESS),
    "force distant class": (
        predict_logits,
        {"criterion": "abstain", "abstain_labels": 2},
        24.5,
        ALL_ACCESS,
    ),
    "force null": (
        make_abstaining_model(None, score_classes),
        {"criterion": "abstain", "abstain_labels": [None]},
        2.5,
        QUERY_ACCESS,
    ),
    "threshold": (predict_binary_probability, {"threshold": 0.9}, CONFIDENT_OFFSET, QUERY_ACCESS),
    "low threshold": (predict_two_logits, {"threshold": 0.1}, 4.5 + logit(0.1), ALL_ACCESS),
    "logit threshold": (predict_binary_logit, {"threshold": 3}, 7.5, ALL_ACCESS),
    "tag": (predict_tags, {"tag": 1, "threshold": 0.9}, CONFIDENT_OFFSET + 1, QUERY_ACCESS),
    "tag logit": (predict_logits, {"tag": 1, "threshold": 0.9}, CONFIDENT_OFFSET, "gradients"),
    "boolean function": (predict_logits, {"criterion": is_confident_class_1}, 7.5, SCORE_ACCESS),
    "margin function": (predict_logits, {"criterion": compute_class_2_margin}, 8.5, "scores"),
    "label function": (predict_logits, {"criterion": is_class_2}, 24.5, QUERY_ACCESS),
}


@pytest.mark.parametrize(
    ("name", "access"), [(name, access) for name in CASES for access in CASES[name][3].split()]
)
def test_attack_succeeds_exactly_from_closed_form_radius(name, access):
    function, options, offset, _ = CASES[name]
    model = make_module(function) if access == "gradients" else function
    for level, expected in ((math.floor(offset), "not_found"), (math.ceil(offset), "fooled")):
        result = pinprick.evaluate(
            model, GRAY_IMAGES, [0], eps=level / 255, budget=80, access=access, **options
        )
        assert result.status.tolist() == [expected]


def is_odd_class(output, label):
    return output.label != label and output.label % 2 == 1


# For rows of probabilities, labels and targets: the definition of success, written independently.
DEFINITIONS = [
    ({"criterion": "top-2"}, lambda p, y, t: (p > p[y]).sum() >= 2),
    ({"criterion": "top-2", "targets": "random"}, lambda p, y, t: (p > p[t]).sum() < 2),
    ({"abstain_labels": [4]}, lambda p, y, t: p.argmax() not in (y, 4)),
    ({"min_confidence": 0.4}, lambda p, y, t: p.argmax() != y and p.max() >= 0.4),
    ({"criterion": "abstain", "min_confidence": 0.4}, lambda p, y, t: p.max() < 0.4),
    ({"criterion": "abstain", "abstain_labels": [4]}, lambda p, y, t: p.argmax() == 4),
    ({"tag": 0, "threshold": 0.3}, lambda p, y, t: (p[0] >= 0.3) != y),
    ({"criterion": is_odd_class}, lambda p, y, t: p.argmax() != y and p.argmax() % 2 == 1),
]


@pytest.mark.parametrize(("options", "is_success"), DEFINITIONS, ids=range(len(DEFINITIONS)))
@settings(deadline=None, derandomize=True, database=None, max_examples=3)
@given(seed=st.integers(0, 1000), attack=st.sampled_from(["auto", "square"]))
def test_no_example_violates_criterion(options, is_success, seed, attack):
    linear_model, images = make_linear_model((1, 8, 8), 5, seed), make_gray_images(8, seed=seed)

    def predict_probabilities(batch):
        return softmax(2 * linear_model(batch), 1)

    result = pinprick.evaluate(
        predict_probabilities, images, eps=16 / 255, budget=40, attack=attack, seed=seed, **options
    )
    targets = [None] * 8 if result.targets is None else result.targets
    clean, perturbed = (
        predict_probabilities(x / np.float32(255)) for x in (images, result.adversarial)
    )
    assert result.complete and result.success.any()
    assert np.abs(result.adversarial.astype(int) - images).max() <= 16
    for row in np.flatnonzero(result.success):
        assert is_success(perturbed[row], result.labels[row], targets[row])
        assert not is_success(clean[row], result.labels[row], targets[row])


def make_images(*offsets):
    return np.array([np.full((1, 2, 2), 128 + offset, np.uint8) for offset in offsets])


@pytest.mark.parametrize("labels", [[0, 0, 0, 1], None])
def test_clean_abstention_is_neither_correct_nor_robust(labels):
    result = pinprick.evaluate(
        make_abstaining_model(None), make_images(-9, 2, 4, 30), labels, eps=2 / 255, budget=20
    )
    assert result.status.tolist() == ["not_found", "not_found", "wrong_when_clean", "not_found"]
    assert result.predictions.tolist() == [0, 0, -1, 1]
    assert (result.abstention_rate, result.robust_accuracy) == (0.25, 0.75)
    assert result.clean_accuracy == (labels and 0.75)
    assert "Clean abstention rate" in str(result) and "--criterion abstain" in str(result)


def test_top_k_clean_accuracy_counts_label_in_top_k():
    result = pinprick.evaluate(
        predict_logits, make_images(0, 6, 10), [0, 0, 0], eps=3 / 255, budget=30, criterion="top-2"
    )
    assert result.status.tolist() == ["not_found", "fooled", "wrong_when_clean"]
    assert (result.clean_accuracy, result.robust_accuracy) == (2 / 3, 1 / 3)
    assert result.to_dict()["measure"] == "robust top-2 accuracy"


def test_goal_that_is_met_when_clean_is_no_success():
    result = pinprick.evaluate(predict_logits, GRAY_IMAGES, [0], criterion="top-2", targets=[1])
    assert result.status.tolist() == ["wrong_when_clean"]
    assert any("already meet criterion='top-2'" in warning for warning in result.warnings)


def test_wrong_label_lowers_robust_accuracy_when_goal_is_abstention():
    result = pinprick.evaluate(
        predict_logits, GRAY_IMAGES, [0], budget=40, criterion="abstain", abstain_labels=[3]
    )
    assert (result.status.tolist(), result.robust_accuracy) == (["not_found"], 0)


def test_bisection_finds_band_narrower_than_one_level():
    def predict_labels(batch):
        return [-1 if 4.2 < s < 4.3 else int(s > 4.25) for s in compute_offsets(batch)[:, 0]]

    def add_eight_levels(task, rng):
        yield task.image + 8 / 255

    images = np.full((1, 1, 16, 16), 128, np.uint8)
    result = pinprick.evaluate(
        predict_labels, images, attack=add_eight_levels, criterion="abstain", abstain_labels=[-1]
    )
    assert result.success.all() and result.queries[0] <= 1 + math.log2(images.size)


@pytest.mark.parametrize("randomised", [False, True])
@pytest.mark.parametrize("options", [{}, {"criterion": "abstain", "abstain_labels": [None]}])
def test_model_that_begins_to_abstain_on_everything_gives_errors(options, randomised):
    def fail_after_perturbation(batch):
        failures.extend(batch[compute_offsets(batch)[:, 0].round(2) != 0])
        return [None if failures else 0] * len(batch)

    failures = []
    result = pinprick.evaluate(
        fail_after_perturbation, GRAY_IMAGES, budget=10, randomised=randomised, **options
    )
    assert result.status.tolist() == ["error"]
    assert "abstains on the clean image too" in result.run.records[0].message


def test_random_abstentions_on_clean_image_are_no_error():
    def abstain_on_two_of_three_calls(batch):
        calls.append(batch)
        return [0 if len(calls) % 3 == 1 else -1] * len(batch)

    calls = []
    result = pinprick.evaluate(
        abstain_on_two_of_three_calls,
        GRAY_IMAGES,
        [0],
        budget=3,
        abstain_labels=-1,
        randomised=True,
    )
    assert result.status.tolist() == ["not_found"]


def test_server_that_returns_null_below_its_confidence_is_attacked_past_abstentions():
    def respond_with_scores(handler):
        if handler.command == "POST":
            (row,) = make_abstaining_model(None, score_classes)(decode_png(handler.body)[None])
            write_response(handler, 200, {"scores": row and {k: float(p) for k, p in row.items()}})
        return handler.command == "POST"

    with MockServer(request_hook=respond_with_scores) as server:
        result = pinprick.evaluate(
            server.get_url("png"),
            make_images(0, -2, 4),
            eps=7 / 255,
            budget=60,
            reply_path="scores",
        )
    assert result.status.tolist() == ["fooled", "not_found", "wrong_when_clean"]
    assert result.to_dict()["images_with_misleading_scores"] == 0


def test_workers_apply_local_function_and_abstentions():
    options = {"criterion": lambda output, label: output.label == 2, "abstain_labels": [1]}
    local, parallel = (
        pinprick.evaluate(
            predict_logits,
            make_images(0, -1, -9),
            eps=26 / 255,
            budget=60,
            workers=count,
            **options,
        )
        for count in (1, 2)
    )
    assert parallel.success.tolist() == [True, True, False]
    assert parallel.run.records == local.run.records


@pytest.mark.parametrize(
    "labels", [[0, 1], ["safe", "NSFW"], ["not nsfw", "nsfw"], [[1, 0, 0, 1], [0, 1, 1, 0]]]
)
def test_tag_takes_binary_named_or_multi_hot_labels(labels):
    classes = ["cat", "nsfw", "gore", "text"]
    result = pinprick.evaluate(
        predict_tags, make_images(0, 9), labels, budget=1, tag="nsfw", classes=classes
    )
    assert (result.labels.tolist(), result.clean_accuracy) == ([0, 1], 1)


def test_empty_reply_removes_tag():
    def list_detected_tags(batch):
        return [{"nsfw": row[1]} if row[1] > 0.5 else [] for row in predict_tags(batch)]

    result = pinprick.evaluate(list_detected_tags, make_images(9), eps=4 / 255, tag="nsfw")
    assert result.success.all()


def test_random_targets_exclude_abstain_labels():
    images = make_images(*range(-20, 0))
    result = pinprick.evaluate(predict_logits, images, budget=1, targets="random", abstain_labels=1)
    assert set(result.targets) == {2, 3}


def predict_labels(batch):
    return predict_logits(batch).argmax(1)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (predict_logits, {"criterion": "top-0"}, "criterion='top-0'"),
        (predict_logits, {"criterion": 3}, "criterion=3"),
        (predict_logits, {"criterion": "math:pi"}, "criterion='math:pi'.*a function"),
        (predict_logits, {"criterion": "top-2", "access": "label"}, "'top-2'.*access='label'"),
        (predict_labels, {"criterion": "top-2"}, "criterion='top-2' needs scores"),
        (predict_logits, {"criterion": "top-4"}, "criterion='top-4'.*all 4 classes"),
        (predict_top_three, {"criterion": "top-3", "classes": list("013")}, "all 3 classes"),
        (predict_top_three, {"criterion": "top-4"}, "criterion='top-4'.*at most 3"),
        (predict_logits, {"criterion": "abstain"}, "criterion='abstain'.*abstain_labels"),
        (predict_logits, {"criterion": is_class_2, "targets": [1]}, "'is_class_2'.*targets"),
        (predict_logits, {"criterion": lambda output: True}, "'<lambda>'.*TypeError"),
        (predict_logits, {"criterion": lambda output, label: 1}, "returned 1. Return a bool"),
        (
            predict_logits,
            {"criterion": compute_class_2_margin, "access": "label"},
            "scores is None",
        ),
        (predict_logits, {"threshold": 0.8}, "threshold=0.8.*4 scores"),
        (predict_labels, {"threshold": 0.8}, "threshold=0.8 needs scores"),
        (predict_binary_probability, {"threshold": 80}, "threshold=80.*between 0 and 1"),
        (predict_binary_logit, {"threshold": 0.8, "min_confidence": 0.9}, "threshold=0.8.*0.9"),
        (predict_labels, {"min_confidence": 0.8}, "min_confidence=0.8 needs scores"),
        (predict_logits, {"min_confidence": 80}, "min_confidence=80"),
        (predict_logits, {"min_confidence": 0.2}, "min_confidence=0.2 has no effect"),
        (predict_logits, {"abstain_labels": ["unsure"]}, "abstain_labels: 'unsure'"),
        (predict_logits, {"abstain_labels": [0.5]}, r"abstain_labels=\[0.5\]"),
        (predict_logits, {"abstain_labels": [1], "targets": [1]}, "targets: 1.*abstain_labels"),
        (predict_two_logits, {"abstain_labels": [1]}, r"abstain_labels=\['1'\] leaves 1"),
        (lambda batch: [None] * len(batch), {}, "all null or empty"),
        (predict_tags, {"tag": "nsfw", "classes": list("abcd")}, "tag='nsfw'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_impossible_combination_is_refused_before_attack(model, options, message):
    def reject_perturbations(batch):
        assert (compute_offsets(batch).round(2) == 0).all()
        return model(batch)

    with pytest.raises(InputError, match=message):
        pinprick.evaluate(reject_perturbations, GRAY_IMAGES, [0], **options)
