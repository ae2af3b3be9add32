from dataclasses import replace

import pytest

from pinprick.errors import InputError
from pinprick.report.gallery import build_gallery
from pinprick.report.html import write_report
from pinprick.threat import Threat
from tests.report.synthetic_runs import (
    NoiseImageStore,
    make_eight_image_run,
    make_failure,
    make_random_run,
    make_record,
    make_run,
    make_success,
)


def render_report(run, tmp_path):
    return write_report(run, tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("side", [64, 224])
def test_report_of_10000_images_is_sampled_and_under_10_mb(side, tmp_path):
    page = render_report(make_random_run(10_000, class_count=1000, shape=(3, side, side)), tmp_path)
    assert len(page.encode()) < 10_000_000
    assert "A random sample of" in page


@pytest.mark.parametrize(
    ("attempts", "expected_text"),
    [
        ([make_success(51), make_failure()], "Still rising"),
        ([make_success(50), make_failure()], "Flat at the end of the query budget"),
        ([make_success(99)], "succeeded on every attacked image"),
    ],
)
def test_caption_describes_success_rate_trend(attempts, expected_text, tmp_path):
    assert expected_text in render_report(make_run(list(map(make_record, attempts))), tmp_path)


@pytest.mark.parametrize("shape", [(1, 5, 9), (2, 8, 8), (4, 8, 8), (3, 300, 2)])
def test_previews_support_any_image_shape(shape):
    assert len(build_gallery(make_eight_image_run(shape=shape)).cards) == 3


@pytest.mark.parametrize(
    ("latent", "is_rendered"),
    [([[[0, 1], [-1, 0]]] * 7, True), ([0.0, 0.0], True), ("text", False), ([[1], []], False)],
)
def test_latent_is_rendered_only_if_numeric_array(latent, is_rendered):
    (card,) = build_gallery(
        make_run([make_record(make_success(1, notes={"latent": latent}))])
    ).cards
    assert (card.latent_url is not None) == is_rendered


def test_missing_example_file_is_reported_and_skipped(tmp_path):
    class MissingFileStore(NoiseImageStore):
        def load_example(self, index):
            if index == 2:
                raise InputError("2.png is missing.")
            return super().load_example(index)

    page = render_report(
        replace(make_eight_image_run(), images=MissingFileStore((3, 8, 8))), tmp_path
    )
    assert "1 example could not be read. 2.png is missing." in page
    assert page.count("<article") == 2


def test_minimized_example_shows_query_count_of_last_improvement():
    minimized_attempt = make_success(2, 0.1, trace=[(2, 0.9), (80, 0.1)])
    (card,) = build_gallery(
        make_run([make_record(minimized_attempt)], Threat("l2", minimize=True))
    ).cards
    assert card.cost == 80


def test_radius_chart_of_fixed_radius_run_has_no_line(tmp_path):
    page = render_report(make_eight_image_run(), tmp_path)
    chart = page.split("against radius", 1)[1].split("</figure>")[0]
    assert (chart.count("<polyline"), chart.count("<circle")) == (0, 2)
    assert "16/255" not in chart


def test_example_shows_query_count_of_its_own_attack():
    record = make_record(make_failure(), make_success(30, attack="square"))
    (card,) = build_gallery(make_run([record], attacks=("weave", "square"))).cards
    assert card.cost == 30
