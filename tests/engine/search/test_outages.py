"""A service that returns empty replies for a while must not make an image look robust."""

import numpy as np
import pytest

import pinprick

IMAGES = np.full((1, 1, 4, 4), 128, np.uint8)
BUDGET = 60


def add_growing_noise(task, rng):
    """Candidates 30 to 39 are the only adversarial ones for `create_service`."""
    for index in range(BUDGET):
        candidate = IMAGES[0].copy()
        candidate.flat[:2] += np.array(divmod(index + 1, 8), np.uint8)
        candidate.flat[2] += 8 * (30 <= index < 40)
        yield candidate


def create_service(is_down, has_scores=False):
    """`is_down` receives the number of distinct perturbed images so far, and whether the image
    is a repeat."""

    def predict_image(image):
        is_clean = (image == image.flat[-1]).all()
        is_repeat = image.tobytes() in seen
        if not is_clean:
            seen.add(image.tobytes())
            if is_down(len(seen), is_repeat):
                return None
        label = int(image.flat[2] > 132 / 255)
        return {0: 0.9 - 0.8 * label, 1: 0.1 + 0.8 * label} if has_scores else label

    seen = set()
    return lambda batch: [predict_image(image) for image in batch]


def run_attack(model, **options):
    return pinprick.evaluate(
        model, IMAGES, [0], attack=add_growing_noise, eps=8 / 255, budget=BUDGET, **options
    )


@pytest.mark.parametrize("access", ["label", "scores"])
@pytest.mark.parametrize("randomised", [False, True])
@pytest.mark.parametrize(("start", "stop"), [(1, 61), (20, 45)])
def test_outage_that_ends_before_the_search_gives_an_error(start, stop, randomised, access):
    model = create_service(
        lambda count, is_repeat: start <= count < stop and not is_repeat, access == "scores"
    )
    result = run_attack(model, randomised=randomised, access=access)
    assert result.status.tolist() == ["error"] and not result.complete
    assert "the service may have been down" in result.run.records[0].message


def test_outage_during_verification_gives_an_error():
    model = create_service(lambda count, is_repeat: 31 <= count <= 40 and (is_repeat or count > 31))
    assert run_attack(model).status.tolist() == ["error"]


def test_resume_after_an_outage_finds_the_example(tmp_path):
    state = {"is_down": True}
    model = create_service(lambda count, is_repeat: state["is_down"] and not is_repeat)
    assert run_attack(model, out=tmp_path).status.tolist() == ["error"]
    state["is_down"] = False
    result = run_attack(model, out=tmp_path)
    assert (result.status.tolist(), result.queries.tolist()) == (["fooled"], [31])


def test_repeatable_abstentions_cost_few_queries_and_are_no_error():
    def abstain_if_perturbed(batch):
        return [0 if (image == image.flat[-1]).all() else None for image in batch]

    result = run_attack(abstain_if_perturbed)
    assert result.status.tolist() == ["not_found"]
    assert 2 <= result.run.records[0].attempts[0].verification <= 9
