"""No pixel outside a mask changes, and a saved run keeps and checks its masks."""

import json

import numpy as np
import pytest
from PIL import Image

import pinprick
from pinprick.errors import InputError
from pinprick.verify import verify
from tests.attacks.variants import VARIANTS
from tests.synthetic_models import CountingModel, make_gray_images, make_linear_model

SHAPE = (3, 8, 8)
IMAGE = np.full((1, *SHAPE), 128, np.uint8)
MASK = np.zeros(SHAPE[1:], bool)
MASK[1:4, 2:6] = MASK[4, 2] = True
WEIGHTS = np.random.default_rng(0).normal(size=SHAPE) * 0.2 + 1
MIN_DISTANCES = {"linf": 10.2 / 255, "l2": 0.3, "l1": 0.4}


def compute_margin(norm):
    """Hölder's inequality, over the weights inside the mask."""
    order = {"linf": 1, "l2": 2, "l1": np.inf}[norm]
    return MIN_DISTANCES[norm] * np.linalg.norm(WEIGHTS[:, MASK].ravel(), order)


def make_model(norm="linf"):
    def predict_scores(batch):
        logits = ((batch - 128 / 255) * WEIGHTS).sum((1, 2, 3)) - compute_margin(norm)
        return np.stack([np.zeros_like(logits), logits], 1)

    return predict_scores


def evaluate(model, mask=MASK, **settings):
    return pinprick.evaluate(model, IMAGE, [0], mask=mask, **{"eps": "20/255", **settings})


@pytest.mark.parametrize(
    "variant", [v for v in VARIANTS if v.access == "label" or not v.targeted], ids=str
)
def test_no_query_changes_a_pixel_outside_a_random_mask(variant):
    image, donors = make_gray_images(1, SHAPE), make_gray_images(12, SHAPE, seed=1)
    linear_model = make_linear_model(SHAPE)
    model = CountingModel(linear_model, record_images=True)
    mask = np.random.default_rng(list(str(variant).encode())).random(SHAPE[1:]) < 0.3
    mask[0] = mask[:, -1] = False
    targets = (linear_model(image / 255).argmax(1) + 1) % 3
    result = variant.run_attack(
        model, image, levels=2, mask=mask, budget=15, targets=targets, donors=donors
    )
    assert result.complete
    queries = [np.rint(query * 255) for query in model.received_images]
    deltas = np.array([q - image[0] for q in queries if not (q == donors).all((1, 2, 3)).any()])
    assert deltas[..., mask].any()
    assert not deltas[..., ~mask].any()


@pytest.mark.parametrize("pixels", ["uint8", "float"])
@pytest.mark.parametrize("white", [np.ones((2, *SHAPE)), np.full(SHAPE, 255, np.uint8)])
def test_custom_attack_cannot_leave_the_mask(pixels, white):
    def yield_white_images(task, rng):
        assert np.array_equal(task.mask, MASK)
        yield white

    result = evaluate(make_model(), attack=yield_white_images, eps=0.6, pixels=pixels)
    changes = result.adversarial[0].astype(float) - IMAGE[0]
    assert np.array_equal(np.abs(changes).max(0) > 1e-3, MASK)


@pytest.mark.parametrize(
    ("attack", "norm"),
    [("auto", "linf"), ("square", "linf"), ("hopskipjump", "l2"), ("cgba", "l2")],
)
def test_attack_approaches_the_minimum_distance_inside_the_mask(attack, norm):
    model, settings = make_model(norm), {"attack": attack, "norm": norm}
    # An L2 radius spread over all 64 pixels would need sqrt(64 / 13) = 2.2 times the minimum.
    assert evaluate(model, eps=1.8 * MIN_DISTANCES[norm], **settings).status[0] == "fooled"
    result = evaluate(model, eps=0.99 * MIN_DISTANCES[norm], budget=100, **settings)
    assert result.status[0] == "not_found"


@pytest.mark.parametrize(
    ("attack", "norm"),
    [
        ("auto", "linf"),
        ("auto", "l2"),
        ("auto", "l1"),
        ("apgd", "l2"),
        ("auto", "l0"),
        ("auto", "patch"),
    ],
)
def test_gradient_attack_reaches_the_optimum_inside_the_mask(attack, norm):
    torch = pytest.importorskip("torch")
    # Larger weights outside the mask would attract an attack that ignored it.
    weights = np.where(MASK, WEIGHTS, 50)
    margin, eps = (
        (compute_margin(norm), 1.1 * MIN_DISTANCES[norm]) if norm in MIN_DISTANCES else (2.5, 2)
    )
    layer = torch.nn.Linear(weights.size, 2)
    layer.weight.data = torch.tensor(np.stack([0 * weights, weights])).flatten(1).float()
    layer.bias.data = torch.tensor([0, -weights.sum() * 128 / 255 - margin]).float()
    model = torch.nn.Sequential(torch.nn.Flatten(), layer).eval()
    result = evaluate(model, attack=attack, norm=norm, eps=eps, access="gradients", budget=1)
    assert result.status[0] == "fooled"
    assert np.array_equal(result.adversarial[..., ~MASK], IMAGE[..., ~MASK])


def test_known_examples_are_confined_to_the_mask():
    unmasked = evaluate(make_model(), mask=None, eps="5/255")
    assert unmasked.success[0]
    result = evaluate(make_model(), eps="5/255", known_examples=unmasked, budget=5)
    assert result.status[0] == "not_found"


def test_saved_run_reports_and_checks_its_mask(tmp_path):
    model, other_mask = make_model(), np.roll(MASK, 1, 0)
    result = evaluate(model, out=tmp_path)
    assert result.success[0]
    assert "inside the mask" in str(result)
    assert json.loads((tmp_path / "run.json").read_text())["mask"]["coverage"] == 13 / 64
    assert evaluate(model, out=tmp_path, mask=MASK * np.uint8(255)).success[0]
    for mask in (other_mask, None):
        with pytest.raises(InputError, match="differs in its mask"):
            evaluate(model, mask=mask, out=tmp_path)
        assert "The masks differ" in str(pinprick.compare(result, evaluate(model, mask=mask)))
    assert not verify(tmp_path, model).failures

    example = np.array(Image.open(tmp_path / "examples/000000.png"))
    example[0, 0, 0] += 1
    Image.fromarray(example).save(tmp_path / "examples/000000.png")
    assert "1 pixel outside the mask" in str(verify(tmp_path, model))
    Image.fromarray(np.ones_like(MASK)).convert("L").save(tmp_path / "masks/000000.png")
    assert "saved mask is not the one" in str(verify(tmp_path, model))
