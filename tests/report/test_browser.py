import os
import shlex
import shutil

import pytest
from playwright.sync_api import sync_playwright

import pinprick
from pinprick import demo
from pinprick.report.comparison import compare
from pinprick.result import Result
from tests.report.synthetic_runs import INJECTION_STRINGS, make_injection_run, make_random_run
from tests.report.test_regression import make_counted_run

CHROMIUM_ARGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
]


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_ARGS)


@pytest.fixture
def open_page(browser):
    """Opens a file; fails the test on any console message, error, dialog or other request."""
    page = browser.new_page()
    unexpected_events, opened_urls = [], set()
    page.on("console", lambda message: unexpected_events.append(message.text))
    page.on("pageerror", unexpected_events.append)
    page.on("dialog", lambda dialog: (unexpected_events.append(dialog.message), dialog.dismiss()))
    page.on(
        "request",
        lambda request: request.url in opened_urls or unexpected_events.append(request.url),
    )

    def open_page(path):
        opened_urls.add(path.as_uri())
        page.goto(path.as_uri())
        return page

    yield open_page
    page.close()
    assert unexpected_events == []


@pytest.fixture(scope="module")
def demo_result(tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    return pinprick.evaluate(demo.MODEL, demo.IMAGES, eps="64/255", budget=100, limit=40, out=out)


@pytest.fixture
def report_page(open_page, demo_result):
    return open_page(demo_result.run.directory / "report.html")


def get_card_values(page, field):
    return page.locator(".card").evaluate_all("(cards, f) => cards.map(c => c.dataset[f])", field)


def test_report_shows_metrics_and_previews(report_page, demo_result):
    assert f"{demo_result.success_rate():.1%}" in report_page.inner_text("h1")
    assert f"{demo_result.total_queries:,}" in report_page.inner_text("#queries")
    assert (
        report_page.evaluate("[...document.images].map(image => image.naturalWidth)") == [84] * 12
    )


def test_gallery_sorts_by_query_count(report_page, demo_result):
    report_page.click("text=Show all")
    queries = sorted(demo_result.queries[demo_result.success].tolist())
    assert list(map(int, get_card_values(report_page, "queries"))) == queries
    report_page.select_option("[name=order]", label="Most queries")
    assert list(map(int, get_card_values(report_page, "queries"))) == queries[::-1]


def test_gallery_filters_by_class_and_search_text(report_page, demo_result):
    label = demo_result.labels[demo_result.success][0].item()
    name = demo_result.run.get_class_name(label)
    report_page.select_option("[name=label]", name)
    expected = demo_result.indices[demo_result.success & (demo_result.labels == label)]
    assert sorted(map(int, get_card_values(report_page, "index"))) == expected.tolist()
    report_page.fill("[name=search]", "no such name")
    assert report_page.inner_text("#pagination output") == "No example matches."
    report_page.fill("[name=search]", name.upper())
    report_page.press("[name=search]", "Enter")
    assert len(get_card_values(report_page, "index")) == len(expected)


def test_dark_color_scheme_applies_to_screen_but_not_print(report_page):
    def get_background_color():
        return report_page.evaluate("getComputedStyle(document.body).backgroundColor")

    report_page.emulate_media(color_scheme="dark")
    assert max(map(int, get_background_color()[4:-1].split(","))) < 40
    report_page.emulate_media(media="print")
    assert get_background_color() == "rgb(255, 255, 255)"
    assert not report_page.is_visible("#controls")


def test_report_escapes_injection_strings(open_page, tmp_path):
    run = make_injection_run()
    page = open_page(Result(run).report(tmp_path / "report.html"))
    assert (page.locator("script").count(), page.locator("img").count()) == (
        1,
        len(INJECTION_STRINGS),
    )
    assert shlex.split(page.inner_text("#command")) == run.header.command
    for name in INJECTION_STRINGS[:-1]:
        assert name in page.inner_text("header")
        page.select_option("[name=label]", name)
        assert get_card_values(page, "id") == [name]


def test_notebook_view_escapes_injection_strings(open_page, tmp_path):
    path = tmp_path / "cell.html"
    path.write_text(Result(make_injection_run())._repr_html_(), encoding="utf-8-sig")
    page = open_page(path)
    assert page.locator("script, img").count() == 0
    assert INJECTION_STRINGS[0] in page.inner_text("body")


def test_comparison_overlays_one_curve_per_run(open_page, tmp_path):
    runs = [make_random_run(50, median_queries=queries) for queries in (10, 100, 1000)]
    page = open_page(compare(runs, INJECTION_STRINGS[:3]).report(tmp_path / "comparison.html"))
    assert (
        page.locator(".chart").first.locator("polyline title").all_text_contents()
        == INJECTION_STRINGS[:3]
    )
    assert page.locator("script, img").count() == 0


def test_pages_open_with_the_gate_verdict(open_page, demo_result, tmp_path):
    runs = [make_counted_run(robust_count) for robust_count in (30, 10)]
    pages = {
        "Gate passed": Result(demo_result.run, 0),
        "Gate failed": compare(runs, INJECTION_STRINGS[:2], fail_on_regression=True),
        "Gate inconclusive": compare([make_random_run(5)] * 2, fail_on_regression=True),
    }
    colors = set()
    for expected_text, result in pages.items():
        page = open_page(result.report(tmp_path / "report.html"))
        assert page.inner_text("body").startswith(expected_text)
        colors.add(page.locator(".verdict").evaluate("e => getComputedStyle(e).borderLeftColor"))
    assert len(colors) == 3


def test_pages_have_no_horizontal_overflow_at_320_pixels(open_page, demo_result, tmp_path):
    pages = [
        demo_result.run.directory / "report.html",
        Result(make_injection_run()).report(tmp_path / "hostile.html"),
        compare([demo_result.run, make_injection_run(), demo_result.run]).report(
            tmp_path / "comparison.html"
        ),
    ]
    for path in pages:
        page = open_page(path)
        page.set_viewport_size({"width": 320, "height": 640})
        assert page.evaluate("document.documentElement.scrollWidth") == 320
