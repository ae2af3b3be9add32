"""Contract tests, parametrized over every attack in `registry.BUILT_IN`."""

import numpy as np
import pytest
from PIL import Image

import pinprick
from pinprick.attacks import registry
from pinprick.errors import InputError
from pinprick.pixels import to_float
from pinprick.threat import NORMS
from tests.attacks.variants import (
    parametrize_attacks,
    parametrize_untargeted_variants,
    parametrize_variants,
)
from tests.synthetic_models import (
    CountingModel,
    make_gray_images,
    make_label_only,
    make_linear_model,
)

SHAPE = (3, 8, 8)
LINEAR_MODEL = make_linear_model(SHAPE)


def make_inputs(model=LINEAR_MODEL, shape=SHAPE, count=3, pixel_spread=3):
    """Return images near the decision boundaries of `model`, and settings for a targeted run."""
    images = make_gray_images(count, shape, pixel_spread)
    donors = make_gray_images(12, shape, seed=1)
    targets = (model(to_float(images)).argmax(axis=1) + 1) % 3
    return images, {"targets": targets, "donors": donors}


def predict_white_image(batch):
    """Return logits that predict class 1 for an all-white image and class 0 otherwise."""
    is_white = (batch == 1).all(axis=(1, 2, 3))
    return np.stack([~is_white, is_white, np.full(len(batch), -1)], axis=1).astype(np.float32) * 4


def make_white_target_settings(count, shape=SHAPE):
    return {"targets": [1] * count, "donors": np.full((1, *shape), 255, np.uint8)}


def measure_size(delta, norm):
    changed = np.argwhere(delta.any(axis=0))
    if norm == "l0":
        return len(changed)
    if norm == "patch":
        return np.ptp(changed, axis=0).max() + 1 if len(changed) else 0
    return np.linalg.norm(delta.ravel(), {"linf": np.inf, "l2": 2, "l1": 1}[norm])


def assert_valid_queries(queries, shape):
    queries = np.array(queries)
    assert queries.dtype == np.float32
    assert queries.shape[1:] == shape
    assert ((queries >= 0) & (queries <= 1)).all()


@parametrize_variants
@pytest.mark.parametrize("pixels", ["uint8", "float"])
def test_query_counts_and_reported_successes_match_the_model(variant, pixels):
    images, target_settings = make_inputs()
    model, original_images = CountingModel(LINEAR_MODEL, record_images=True), images.copy()
    result = variant.run_attack(model, images, pixels=pixels, budget=60, **target_settings)

    assert result.complete
    assert result.total_queries == model.images
    assert result.query_counts["attack"] == result.queries.sum()
    assert ((result.queries >= 1) & (result.queries <= 60)).all()
    assert_valid_queries(model.received_images, SHAPE)
    if pixels == "uint8":
        assert np.allclose(
            np.array(model.received_images) * 255, np.rint(np.array(model.received_images) * 255)
        )
    assert np.array_equal(images, original_images)

    examples = np.asarray(result.adversarial, np.float64) / 255
    labels = LINEAR_MODEL(examples).argmax(axis=1)
    is_adversarial = (
        labels == target_settings["targets"] if variant.targeted else labels != result.labels
    )
    assert np.array_equal(is_adversarial, result.success)
    distances = np.array([measure_size(delta, variant.norm) for delta in examples - images / 255])
    assert distances[is_adversarial] == pytest.approx(result.distance[is_adversarial], rel=1e-4)
    assert (distances <= variant.compute_radius(12, SHAPE) * (1 + 1e-5)).all()


@parametrize_variants
@pytest.mark.usefixtures("low_cache_hit_limit")
def test_results_are_independent_of_batch_size(variant):
    images, target_settings = make_inputs(pixel_spread=20)

    def record_queries(**settings):
        model = CountingModel(LINEAR_MODEL, record_images=True)
        result = variant.run_attack(
            model, images, levels=4, budget=25, **target_settings, **settings
        )
        assert max(model.batch_sizes) <= settings["batch_size"]
        outcome = result.queries.tolist(), result.distance.tolist(), result.adversarial.tolist()
        return outcome, {query.tobytes() for query in model.received_images}

    assert record_queries(batch_size=1) == record_queries(batch_size=8)


@parametrize_variants
def test_query_count_stays_within_budget_when_output_is_constant(variant):
    images = make_gray_images(2, SHAPE)
    for budget in (1, 7, 100):
        model = CountingModel(predict_white_image, record_images=True)
        result = variant.run_attack(model, images, budget=budget, **make_white_target_settings(2))
        assert result.status.tolist() == ["not_found"] * 2
        assert result.queries.max() <= budget
        assert result.total_queries == model.images
        assert_valid_queries(model.received_images, SHAPE)


@parametrize_variants
@pytest.mark.parametrize("keep_probability", [0.5, 0.02])
def test_attack_terminates_with_valid_queries_when_output_is_random(variant, keep_probability):
    """Only the clean image and the donor have deterministic labels, so that the attack starts."""
    images, target_settings = make_gray_images(1, SHAPE), make_white_target_settings(1)
    rng = np.random.default_rng(0)

    def predict_randomly(batch):
        is_clean = (batch == to_float(images)).all(axis=(1, 2, 3))
        is_deterministic = is_clean | (batch == 1).all(axis=(1, 2, 3))
        scores = predict_white_image(batch)
        scores[~is_deterministic & (rng.random(len(batch)) > keep_probability), 1] = 9
        return scores

    model = CountingModel(predict_randomly, record_images=True)
    minimize = not variant.attack.fixed_radius
    result = variant.run_attack(
        model, images, budget=250, pixels="float", minimize=minimize, **target_settings
    )
    assert result.complete
    assert result.query_counts["attack"] <= 250
    assert_valid_queries(model.received_images, SHAPE)


@parametrize_untargeted_variants
@pytest.mark.usefixtures("low_cache_hit_limit")
@pytest.mark.parametrize("shape", [(1, 128, 188), (3, 8, 64), (4, 3, 5), (1, 1, 1)], ids=str)
def test_arbitrary_image_shapes_are_supported(variant, shape):
    linear_model = make_linear_model(shape)
    model = CountingModel(linear_model, record_images=True)
    images, _ = make_inputs(linear_model, shape, count=1, pixel_spread=40)
    budget = 12 if shape[1] > 100 else 150
    result = variant.run_attack(model, images, levels=1, budget=budget)
    assert result.complete
    assert result.adversarial.shape == images.shape
    assert_valid_queries(model.received_images, shape)


@parametrize_untargeted_variants
def test_queries_stay_in_range_for_black_and_white_images(variant):
    images = np.stack([np.zeros(SHAPE, np.uint8), np.full(SHAPE, 255, np.uint8)])
    model = CountingModel(LINEAR_MODEL, record_images=True)
    assert variant.run_attack(model, images, levels=2, budget=150).complete
    assert_valid_queries(model.received_images, SHAPE)


@parametrize_attacks
def test_saved_png_examples_are_adversarial(variant, tmp_path):
    images, _ = make_inputs()
    result = variant.run_attack(LINEAR_MODEL, images, levels=30, budget=400, out=tmp_path)
    files = sorted(tmp_path.glob("examples/*.png"))
    assert len(files) == result.success.sum() > 0
    loaded_images = np.array([np.array(Image.open(file)).transpose(2, 0, 1) for file in files])
    assert np.array_equal(loaded_images, result.adversarial[result.success])
    reported_labels = [
        record.closest.label for record in result.run.records if record.status == "fooled"
    ]
    assert make_label_only(LINEAR_MODEL)(to_float(loaded_images)).tolist() == reported_labels


@parametrize_attacks
def test_examples_that_vanish_under_quantization_are_not_successes(variant):
    def predict_from_quantization_error(batch):
        error = np.abs(batch * 255 - np.rint(batch * 255)).max(axis=(1, 2, 3))
        return np.stack([np.full_like(error, 0.01), error, -np.ones_like(error)], axis=1)

    result = variant.run_attack(predict_from_quantization_error, make_gray_images(2, SHAPE))
    assert result.status.tolist() == ["not_found"] * 2


@parametrize_attacks
def test_misclassified_and_robust_images_do_not_affect_other_images(variant):
    images, _ = make_inputs(count=4)
    labels = make_label_only(LINEAR_MODEL)(to_float(images))
    labels[0] = (labels[0] + 1) % 3
    baseline = variant.run_attack(LINEAR_MODEL, images, labels, levels=30, budget=150)
    assert baseline.status[0] == "wrong_when_clean"
    assert baseline.queries[0] == 0

    def predict_constant_if_dark(batch):
        """Predict class 0 for all dark images, so a black image has no adversarial example."""
        scores = LINEAR_MODEL(batch)
        scores[batch.mean(axis=(1, 2, 3)) < 0.25] = [9, 0, 0]
        return scores

    images[3], labels[3] = 0, 0
    result = variant.run_attack(predict_constant_if_dark, images, labels, levels=30, budget=150)
    assert result.status[3] == "not_found"
    assert not np.isnan(result.distance).any()
    assert np.array_equal(result.success[:3], baseline.success[:3])


@parametrize_attacks
def test_queries_are_batched_across_images(variant):
    model = CountingModel(predict_white_image)
    result = variant.run_attack(model, make_gray_images(64, SHAPE), budget=8, batch_size=64)
    assert len(model.batch_sizes) <= result.total_queries / 16


@parametrize_attacks
def test_logits_and_probabilities_give_similar_success_counts(variant):
    def predict_probabilities(batch):
        exponentials = np.exp(LINEAR_MODEL(batch))
        return exponentials / exponentials.sum(axis=1, keepdims=True)

    images, _ = make_inputs(count=6)
    logit_result, probability_result = (
        variant.run_attack(model, images) for model in (LINEAR_MODEL, predict_probabilities)
    )
    assert abs(logit_result.success.sum() - probability_result.success.sum()) <= 1


@parametrize_attacks
def test_label_only_model_is_rejected_only_if_attack_needs_scores(variant):
    model, (images, _) = CountingModel(make_label_only(LINEAR_MODEL)), make_inputs()
    if variant.attack.needs_scores:
        with pytest.raises(InputError, match="scores"):
            variant._replace(access="auto").run_attack(model, images)
    else:
        assert variant._replace(access="auto").run_attack(model, images).complete


@pytest.mark.parametrize("name", registry.BUILT_IN)
def test_incompatible_settings_are_rejected_before_any_query(name):
    attack, (images, target_settings) = registry.get_attack(name), make_inputs()
    invalid_settings = [{"norm": norm} for norm in NORMS if norm not in attack.norms]
    invalid_settings += [target_settings] * (not attack.targeted)
    invalid_settings += [{"minimize": True}] * attack.fixed_radius
    invalid_settings += [{"access": "label"}] * attack.needs_scores
    for overrides in invalid_settings:
        model = CountingModel(LINEAR_MODEL)
        settings = {
            "attack": name,
            "norm": attack.norms[0],
        } | overrides
        is_sparse = NORMS[settings["norm"]].is_sparse
        settings["eps"] = 2 if is_sparse else 0.1
        with pytest.raises(
            InputError, match=f"Compatible attacks: .*{'sparse' if is_sparse else 'weave'}"
        ):
            pinprick.evaluate(model, images, **settings)
        assert model.images == 0
    assert attack.summary.endswith(".")
