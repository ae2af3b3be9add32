"""A service that accepts JPEG files only."""

import numpy as np
import PIL.Image
import pytest

import pinprick
from pinprick.jpeg import FixedPointSearch, encode_jpeg
from pinprick.pixels import to_uint8
from pinprick.verify import verify
from tests.models.remote.mocks import decode_file, make_linear_model, make_post_hook

IMAGES = np.random.default_rng(2).integers(100, 156, (6, 3, 8, 8), dtype=np.uint8)
JPEG_OPTIONS = {"image_format": "jpeg", "reply_path": "@"}
predict_logits = make_linear_model()


def decode_jpeg(data):
    return to_uint8(decode_file(data, "JPEG"))


@pytest.fixture
def jpeg_service(start_server):
    """The service's URL, and the list of files that it receives."""
    files = []

    def respond(handler):
        if handler.headers["Content-Type"] != "image/jpeg":
            return 415, {"error": "JPEG only"}
        files.append(handler.body)
        return 200, predict_logits(decode_file(handler.body, "JPEG")[None])[0].tolist()

    return start_server(request_hook=make_post_hook(respond)).get_url("png"), files


@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 28, 28), (3, 13, 5), (1, 1, 1)])
@pytest.mark.parametrize("radius", [1, 8])
def test_fixed_point_is_inside_bounds_and_near_candidate(shape, radius):
    rng, search = np.random.default_rng(0), FixedPointSearch(shape)
    errors = []
    for _ in range(5):
        original = rng.integers(-40, 296, shape).clip(0, 255)
        lower, upper, corner = (
            (original + offset).clip(0, 255).astype(np.uint8)
            for offset in (-radius, radius, rng.choice([-radius, radius], shape))
        )
        result = search.find_fixed_point(corner, lower, upper)
        assert np.array_equal(decode_jpeg(encode_jpeg(result)), result)
        assert np.abs(result - original).max() <= radius
        errors.append(np.abs(result.astype(int) - corner).mean())
    assert np.mean(errors) < 0.3


def test_changing_one_block_leaves_the_others_unchanged():
    image = np.random.default_rng(0).integers(0, 256, (3, 24, 24), dtype=np.uint8)
    changed = image.copy()
    changed[:, :8, :8] //= 2
    bounds = np.zeros_like(image), np.full_like(image, 255)
    search = FixedPointSearch(image.shape)
    first, second = (search.find_fixed_point(pixels, *bounds) for pixels in (image, changed))
    assert np.array_equal(first[:, 8:], second[:, 8:])
    assert np.array_equal(second, FixedPointSearch(image.shape).find_fixed_point(changed, *bounds))


@pytest.mark.parametrize(
    ("options", "order", "eps"),
    [
        ({"attack": "square"}, np.inf, 6 / 255),
        ({"attack": "square", "norm": "l2"}, 2, 0.5),
        ({"access": "label", "minimize": True}, np.inf, 30 / 255),
    ],
)
def test_saved_example_is_the_file_that_was_sent(jpeg_service, tmp_path, options, order, eps):
    url, files = jpeg_service
    result = pinprick.evaluate(
        url, IMAGES, eps=eps, budget=25, out=tmp_path, **options, **JPEG_OPTIONS
    )
    assert result.complete
    assert result.success.any()
    for index in np.flatnonzero(result.success):
        saved = (tmp_path / f"examples/{index:06d}.jpg").read_bytes()
        assert files.count(saved) >= 2, "It is sent once by the attack and once to verify it."
        pixels = decode_jpeg(saved)
        distance = np.linalg.norm((pixels.astype(int) - IMAGES[index]).ravel(), order) / 255
        assert result.distance[index] == pytest.approx(distance)
        assert distance <= eps + 1e-9
        assert np.array_equal(result.adversarial[index], pixels)
        logits = predict_logits(np.stack([pixels, IMAGES[index]]) / 255)
        assert logits[0].argmax() != logits[1].argmax()

    files.clear()
    assert not verify(tmp_path, url, reply_path="@").failures
    assert {path.read_bytes() for path in tmp_path.glob("examples/*")} <= set(files)
    assert pinprick.evaluate(
        url, IMAGES, eps=eps, budget=25, out=tmp_path, **options, **JPEG_OPTIONS
    ).complete


@pytest.mark.parametrize(("norm", "order", "eps"), [("linf", np.inf, 2 / 255), ("l2", 2, 0.1)])
def test_no_query_is_wasted_outside_the_ball(jpeg_service, norm, order, eps):
    url, files = jpeg_service
    options = {"attack": "square", "norm": norm, "eps": eps, "budget": 40}
    image = np.array([[[[0, 255] * 4] * 8] * 3], np.uint8) // 2 + IMAGES[:1] // 2
    result = pinprick.evaluate(url, image, **options, **JPEG_OPTIONS)
    assert result.queries[0] == 40
    deltas = [(decode_jpeg(file) - image[0].astype(int)).ravel() / 255 for file in files]
    distances = np.linalg.norm(deltas, order, axis=1)
    assert distances.max() <= eps + 1e-9
    assert np.median(distances) >= 0.85 * eps


def test_verify_rejects_reencoded_example(jpeg_service, tmp_path):
    url, _ = jpeg_service
    pinprick.evaluate(url, IMAGES, attack="square", budget=10, out=tmp_path, **JPEG_OPTIONS)
    path = min(tmp_path.glob("examples/*.jpg"))
    with PIL.Image.open(path) as image:
        image.copy().save(path, quality=95)
    (failure,) = verify(tmp_path, url, reply_path="@").failures
    assert "not the JPEG file that was sent" in str(failure)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"image_format": "png"}, "415.*--image-format jpeg"),
        ({"norm": "l1", "eps": 0.05}, "too small for image_format='jpeg'"),
        ({"norm": "l0", "eps": 3}, "norm='l0' cannot be used"),
        ({"mask": np.eye(8, dtype=bool)}, "mask cannot be used"),
        ({"pixels": "float"}, "8-bit images"),
    ],
)
def test_unusable_options_are_rejected(jpeg_service, options, expected_message):
    url, files = jpeg_service
    with pytest.raises(pinprick.InputError, match=expected_message):
        pinprick.evaluate(url, IMAGES, **JPEG_OPTIONS | options)
    assert not files


def test_workers_save_the_files_that_were_sent(jpeg_service, tmp_path):
    url, files = jpeg_service
    options = {"attack": "square", "budget": 10, "workers": 2, "out": tmp_path}
    result = pinprick.evaluate(url, IMAGES, **options, **JPEG_OPTIONS)
    saved_files = {path.read_bytes() for path in tmp_path.glob("examples/*")}
    assert len(saved_files) == result.success.sum() > 0
    assert saved_files <= set(files)
