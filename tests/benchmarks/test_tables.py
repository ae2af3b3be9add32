import math

import pytest

from benchmarks import REPOSITORY_ROOT, RESULTS_DIRECTORY
from benchmarks.cells import Cell, CellCase
from benchmarks.documentation import SUMMARY_BLOCK, SUMMARY_PAGES, render_pages
from benchmarks.models import MNIST
from benchmarks.outcome import AttackOutcome, compute_cost_ratio
from benchmarks.store import ResultStore
from benchmarks.suites import load_suites
from benchmarks.suites.leaderboard.comparison import Comparison
from benchmarks.suites.leaderboard.tables import build_loss_rows
from benchmarks.suites.reproduction.cases import TableEntry
from benchmarks.suites.reproduction.tables import render_entries

SUITES = load_suites()


@pytest.fixture
def store(tmp_path):
    return ResultStore(tmp_path)


def save_case(store, attack, fooled_at):
    cell = Cell(MNIST, "linf", "0.1", attack, budget=100)
    indices = list(range(len(fooled_at)))
    values = {"rows": indices, "fooled_at": {"0.1": fooled_at}, "wrong_when_clean": []}
    store.save_values(cell.name, values)
    return CellCase(cell, len(fooled_at))


def test_generated_pages_match_the_committed_results():
    expected_pages = render_pages(REPOSITORY_ROOT, SUITES, ResultStore(RESULTS_DIRECTORY))
    assert set(REPOSITORY_ROOT.glob("benchmarks/tables/*")) <= expected_pages.keys()
    for path, expected in expected_pages.items():
        assert path.read_text(encoding="utf-8") == expected, "Run `python -m benchmarks docs`."


def test_every_summary_and_figure_appears_in_the_docs():
    text = "".join((REPOSITORY_ROOT / page).read_text(encoding="utf-8") for page in SUMMARY_PAGES)
    block_names = sorted(block[2] for block in SUMMARY_BLOCK.finditer(text))
    assert block_names == sorted(name for suite in SUITES.values() for name in suite.summaries)
    for name in (name for suite in SUITES.values() for name in suite.figures):
        assert f"(figures/{name}.png)" in text
        assert (REPOSITORY_ROOT / "docs" / "figures" / f"{name}.png").exists()


def test_every_committed_result_belongs_to_a_case():
    names = {case.name for suite in SUITES.values() for case in suite.cases}
    assert {path.stem for path in RESULTS_DIRECTORY.glob("*.json")} <= names


@pytest.mark.parametrize("suite", SUITES.values(), ids=SUITES)
def test_tables_without_results_show_not_measured(suite, store):
    for render_table in [*(t.render_markdown for t in suite.tables), *suite.summaries.values()]:
        assert "not measured" in render_table(store)


def test_best_baseline_is_selected_on_common_images(store):
    auto_case = save_case(store, "auto", [1, 1, 20, 20])
    easy_subset_case = save_case(store, "opt", [9, 9])
    full_sample_case = save_case(store, "rays", [5, 5, None, 58])
    best = Comparison(auto_case, [easy_subset_case, full_sample_case]).find_best_baseline(store)
    assert best.case == full_sample_case
    assert compute_cost_ratio(auto_case.cell.load_outcome(store), best.outcome).value == 42 / 168


@pytest.mark.parametrize(
    ("baseline_fooled_at", "expected_advantages"),
    [
        ([90, 90, 90], ["fools 1 more of 3"]),
        ([1, 1, None], ["lower mean cost"]),
        ([1, 1, 1], ["fools 1 more of 3; lower mean cost"]),
        ([10, 10, None], []),
        ([20, 20], []),
    ],
)
def test_losses_are_computed_on_common_images(store, baseline_fooled_at, expected_advantages):
    auto_case = save_case(store, "auto", [10, 10, None])
    comparison = Comparison(auto_case, [save_case(store, "rays", baseline_fooled_at)])
    assert [row[-1] for row in build_loss_rows(comparison, store)] == expected_advantages


def test_min_budget_for_a_success_rate():
    outcome = AttackOutcome({0: 30, 1: None, 2: 7, 3: 12}, budget=100, image_count=4)
    assert [outcome.find_min_budget(rate) for rate in (0.25, 0.3, 0.75, 1)] == [7, 12, 30, math.inf]


@pytest.mark.parametrize(("percent", "is_marked"), [(39.0, True), (41.0, False), (61.0, True)])
def test_published_rate_outside_the_interval_is_marked(store, percent, is_marked):
    # Wilson's interval for 50 of 100 is 40.4% to 59.6%.
    entry = TableEntry((), save_case(store, "bayes", [3, None] * 50).cell, (percent, None))
    assert ("†" in render_entries([], [entry], store)) == is_marked
