"""L0 and patch attacks on a linear model, whose smallest perturbation is known exactly."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import pinprick
from pinprick.attacks.published.sparse_rs import compute_swap_count
from pinprick.errors import InputError
from pinprick.verify import verify
from tests.synthetic_models import CountingModel, make_gray_images

SHAPE = (3, 8, 10)
IMAGE = make_gray_images(1, SHAPE)
WEIGHTS = np.random.default_rng(0).normal(size=SHAPE)
WEIGHTS *= np.random.default_rng(1).exponential(size=SHAPE[1:])
# A pixel's largest contribution: each channel at the end of its range that its weight favors.
GAINS = (WEIGHTS * ((WEIGHTS > 0) - IMAGE[0] / 255)).sum(0)
MIN_SIZE = 3
NORMS = ["l0", "patch"]
ATTACKS = [("auto", "scores"), ("auto", "label"), ("sparse-rs", "scores")]


def compute_max_gain(norm, size):
    if norm == "l0":
        return np.sort(GAINS, axis=None)[-size:].sum()
    return sliding_window_view(GAINS, (size, size)).sum((2, 3)).max()


def compute_bias(norm):
    """The margin that a perturbation of `MIN_SIZE` can overcome, and no smaller one."""
    return 1.001 * compute_max_gain(norm, MIN_SIZE - 1)


def make_model(norm, distort=lambda logit: logit):
    def predict_scores(batch):
        logits = ((batch - IMAGE / 255) * WEIGHTS).sum((1, 2, 3)) - compute_bias(norm)
        return np.stack([np.zeros_like(logits), distort(logits)], 1)

    return predict_scores


def make_module(norm):
    torch = pytest.importorskip("torch")
    layer = torch.nn.Linear(WEIGHTS.size, 2)
    layer.weight.data = torch.tensor(np.stack([0 * WEIGHTS, WEIGHTS])).flatten(1).float()
    offset = np.vdot(WEIGHTS, IMAGE / 255) + compute_bias(norm)
    layer.bias.data = torch.tensor([0, -offset]).float()
    return torch.nn.Sequential(torch.nn.Flatten(), layer).eval()


def evaluate(model, **settings):
    return pinprick.evaluate(model, IMAGE, [0], layout="nchw", **settings)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize(("attack", "access"), ATTACKS)
def test_attack_succeeds_at_the_minimum_size_and_not_below(norm, attack, access):
    settings = {"norm": norm, "attack": attack, "access": access}
    assert evaluate(make_model(norm), eps=MIN_SIZE, budget=3000, **settings).distance[0] == MIN_SIZE
    result = evaluate(make_model(norm), eps=MIN_SIZE - 1, budget=100, **settings)
    assert result.status[0] == "not_found"
    assert result.distance[0] >= MIN_SIZE


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("access", ["scores", "label", "gradients"])
def test_minimize_reaches_the_minimum_size(norm, access):
    model, budget = (make_module(norm), 5) if access == "gradients" else (make_model(norm), 500)
    result = evaluate(model, norm=norm, access=access, minimize=True, budget=budget)
    assert result.distance[0] == MIN_SIZE


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("targets", [None, [1]])
def test_gradients_succeed_in_one_query_and_survivors_get_the_query_attack(norm, targets):
    settings = {"norm": norm, "targets": targets, "access": "gradients", "budget": 20}
    result = evaluate(make_module(norm), eps=MIN_SIZE, **settings)
    assert (result.status[0], result.queries[0]) == ("fooled", 1)
    result = evaluate(make_module(norm), eps=MIN_SIZE - 1, **settings)
    assert (result.status[0], result.queries[0]) == ("not_found", 20)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize(
    "distort",
    [np.sign, lambda logit: np.sign(logit) / (0.1 + np.abs(logit))],
    ids=["constant", "reversed"],
)
def test_search_falls_back_to_labels_if_scores_are_useless(norm, distort):
    result = evaluate(
        make_model(norm, distort), norm=norm, eps=MIN_SIZE, budget=3000, output="logits"
    )
    assert result.status[0] == "fooled"


@pytest.mark.parametrize("norm", NORMS)
def test_every_sparse_rs_query_is_within_eps_and_saturated(norm):
    model = CountingModel(make_model(norm), record_images=True)
    evaluate(model, norm=norm, eps=2, attack="sparse-rs", budget=60)
    queries = np.rint(np.array(model.received_images) * 255)
    is_changed = (queries != IMAGE).any(1)
    assert set(is_changed.sum((1, 2))) == {0, 2 if norm == "l0" else 4}
    assert set(np.moveaxis(queries, 1, -1)[is_changed].ravel()) == {0, 255}


def test_sparse_rs_follows_the_published_schedule():
    iterations = [1, 50, 51, 201, 501, 1001, 2001, 4001, 6001, 8001]
    counts = [compute_swap_count(iteration, 10_000, 120) for iteration in iterations]
    assert counts == [60, 60, 30, 24, 20, 15, 12, 10, 8, 6]


@pytest.mark.parametrize(
    ("norm", "headline", "axis"),
    [
        ("l0", "changing at most 8 pixels", "Changed pixels (L0)"),
        ("patch", "one square patch of side 8 pixels", "Patch side in pixels"),
    ],
)
def test_sweep_cells_are_reported_in_pixels_and_verify(norm, headline, axis, tmp_path):
    model = make_model(norm)
    pinprick.sweep(model, IMAGE, [0], norm=norm, eps="7,8", layout="nchw", out=tmp_path)
    cell = tmp_path / "auto-eps-8.0"
    assert headline in str(pinprick.load(cell))
    assert axis in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert pinprick.load(cell).success.all()
    assert not verify(cell, model).failures


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"norm": "l0", "eps": 2.5}, "eps=2.5 is not an integer"),
        ({"norm": "patch", "eps": "8/255"}, "eps=0.03.* is not an integer"),
        ({"norm": "l0"}, "Give an eps in pixels"),
        ({"norm": "l0", "eps": 81}, "eps=81 .* at most 80"),
        ({"norm": "patch", "eps": 9}, "eps=9 .* at most 8"),
        ({"norm": "l0", "eps": 2, "surrogates": "unopened.onnx"}, "surrogates have no effect"),
        ({"norm": "l0", "eps": 2, "attack": "weave"}, "norm='l0'. Compatible attacks: sparse"),
    ],
)
def test_impossible_settings_are_refused_before_any_query(settings, message):
    model = CountingModel(make_model("l0"))
    with pytest.raises(InputError, match=message):
        evaluate(model, **settings)
    assert model.images == 0
