"""Surrogates with other classes than the model's, their batching, and BASES."""

from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch

import pinprick
from pinprick.attacks.surrogates import PrototypeHead
from pinprick.models.surrogate import AUTO_SURROGATES, expand_surrogates

SHAPE, CLASS_COUNT, FEATURE_COUNT, EPS = (3, 8, 8), 3, 8, 0.5
NAMES = np.array(["cat", "dog", "eel"])
RNG = np.random.default_rng(0)
# Orthonormal features, of which the model reads the first three.
FEATURES = np.linalg.qr(RNG.normal(size=(np.prod(SHAPE), FEATURE_COUNT)))[0].T.astype("f")
LABELS = np.arange(12) % CLASS_COUNT
# The distance to each decision boundary is 0.4, and a random direction of norm EPS covers 0.04.
IMAGES = np.rint(255 * (0.5 + 0.4 * 2**0.5 * FEATURES[LABELS])).astype(np.uint8).reshape(-1, *SHAPE)


def predict_logits(batch):
    return (batch.reshape(len(batch), -1) - 0.5) @ FEATURES[:CLASS_COUNT].T


def predict_names(batch):
    return NAMES[predict_logits(batch).argmax(axis=1)].tolist()


class FeatureNetwork(torch.nn.Module):
    def __init__(self, order):
        super().__init__()
        self.register_buffer("weights", torch.tensor(20 * FEATURES[list(order)]))

    def forward(self, batch):
        return (batch.flatten(1) - 0.5) @ self.weights.T


def evaluate_with_surrogate(model=predict_names, order=(7, 2, 5, 0, 3, 1), **keywords):
    keywords = {"norm": "l2", "eps": EPS, "budget": 5, "layout": "nchw"} | keywords
    return pinprick.evaluate(model, IMAGES, surrogates=FeatureNetwork(order), **keywords)


def test_head_gradient_matches_finite_differences():
    logits, weights = RNG.normal(size=(9, 6)), np.array([1.0, 0, -2, 0.5])
    head = PrototypeHead(logits, [0, 2, 3] * 3, class_count=4)
    outputs = []

    def record_outputs(class_logits):
        outputs.append(class_logits.astype(np.float64))
        return weights

    point, step = RNG.normal(size=6), np.array([1, -1, 2, 0, -3, 1]) * 1e-3
    gradient = head.backpropagate(point, record_outputs)
    for sign in (1, -1):
        head.backpropagate(point + sign * step, record_outputs)
    assert gradient @ step == pytest.approx(weights @ (outputs[1] - outputs[2]) / 2, rel=0.01)


def test_head_predicts_the_class_of_its_only_example():
    logits = RNG.normal(size=(3, 6)).astype("f")
    head, predictions = PrototypeHead(logits, list(NAMES), class_count=None), []
    for row in logits:
        head.backpropagate(row, lambda outputs: predictions.append(outputs.argmax()) or outputs)
    assert predictions == [head.columns[name] for name in NAMES]
    assert head.unseen_mass == 1


@pytest.mark.parametrize("targets", [None, "random"])
@pytest.mark.parametrize(
    ("model", "order", "access"),
    [(predict_names, (7, 2, 5, 0, 3, 1), "label"), (predict_logits, (1, 2, 0), "scores")],
    ids=["names and other classes", "same classes in another order"],
)
def test_surrogate_with_other_classes_needs_few_queries(model, order, access, targets):
    keywords = {"norm": "l2", "eps": 0.6, "budget": 5, "targets": targets, "access": access}
    assert evaluate_with_surrogate(model, order, **keywords).success.all()
    if targets is None:
        assert not pinprick.evaluate(model, IMAGES, layout="nchw", **keywords).success.any()


def test_gradients_are_batched_across_images_without_changing_records(monkeypatch):
    expected = evaluate_with_surrogate(batch_size=1, eps=0.3, budget=2)
    distinct_counts, forward = [], FeatureNetwork.forward

    def count_distinct_images(self, batch):
        distinct_counts.append(len(batch.flatten(1).unique(dim=0)))
        return forward(self, batch)

    monkeypatch.setattr(FeatureNetwork, "forward", count_distinct_images)
    result = evaluate_with_surrogate(batch_size=64, eps=0.3, budget=2)
    assert result.run.records == expected.run.records
    assert np.mean(distinct_counts) > 5


def test_extended_run_keeps_its_heads(tmp_path):
    first = evaluate_with_surrogate(limit=8, out=tmp_path)
    extended = evaluate_with_surrogate(out=tmp_path)
    heads = pinprick.load(tmp_path).run.header.surrogate_heads
    assert heads == first.run.header.surrogate_heads
    assert {label for _, label in heads.examples} == set(NAMES) and len(heads.examples) == 8
    assert extended.complete and len(extended.status) == len(IMAGES)


def test_resume_fits_the_heads_once(tmp_path, monkeypatch):
    evaluate_with_surrogate(limit=8, out=tmp_path)
    create_head = Mock(side_effect=PrototypeHead)
    monkeypatch.setattr("pinprick.engine.setup.surrogate_heads.PrototypeHead", create_head)
    assert evaluate_with_surrogate(out=tmp_path).complete
    assert create_head.call_count == 1


def test_workers_use_the_same_heads():
    expected = evaluate_with_surrogate(workers=1, eps=0.6)
    assert evaluate_with_surrogate(workers=2, eps=0.6).run.records == expected.run.records


def test_only_auto_names_public_networks():
    assert expand_surrogates(["a.pt2"]) == ["a.pt2"]
    assert expand_surrogates(["auto", "a.pt2"]) == [*AUTO_SURROGATES, "a.pt2"]


def test_onnx_copy_of_the_model_saves_queries():
    demo = Path(pinprick.__file__).parent / "demo"
    model, keywords = demo / "model.onnx", {"eps": "48/255", "budget": 3, "limit": 8}
    guided, plain = (
        pinprick.evaluate(model, demo / "images.npz", surrogates=surrogates, **keywords)
        for surrogates in (model, None)
    )
    assert guided.success.all()
    assert guided.queries.sum() < plain.queries.sum()


@pytest.mark.parametrize("targets", [None, "random"])
def test_bases_reaches_the_boundary_of_a_linear_model_in_one_query(targets):
    result = evaluate_with_surrogate(predict_logits, (0, 1, 2), attack="bases", targets=targets)
    assert result.success.all()
    assert (result.queries == 1).all()


def test_notice_names_only_a_surrogate_that_got_a_head():
    result = evaluate_with_surrogate()
    assert "prototype head for the 3 seen in the clean pass: FeatureNetwork." in str(result)
    assert "prototype" not in str(evaluate_with_surrogate(predict_logits, order=(0, 1, 2)))


def test_surrogate_that_no_attack_uses_is_refused():
    with pytest.raises(pinprick.InputError, match="no effect on attack='square'"):
        evaluate_with_surrogate(predict_logits, attack="square")
    assert evaluate_with_surrogate(predict_logits, attack="square,weave").complete
