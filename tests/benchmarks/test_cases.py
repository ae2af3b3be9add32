import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from typer.testing import CliRunner

import pinprick
from benchmarks import RESULTS_DIRECTORY
from benchmarks.__main__ import app, select_cases
from benchmarks.cells import Cell, CellCase
from benchmarks.models import MNIST
from benchmarks.store import ResultStore
from benchmarks.suite import BenchmarkConfig
from benchmarks.suites import defaults
from pinprick.attacks import registry
from pinprick.attacks.options import configure_attacks

DEMO_DIRECTORY = Path(pinprick.__file__).parent / "demo"
RAYS_CELL = Cell(MNIST, "linf", "8/255", "rays", budget=60)
RESNET20_AUTO_CELL, MNIST_AUTO_CELL = defaults.CELLS[:2]


@pytest.fixture
def config(tmp_path):
    """The demo model and images replace MNIST; the other models are missing."""
    data_directory = tmp_path / "data"
    (data_directory / "models").mkdir(parents=True)
    shutil.copy(DEMO_DIRECTORY / "model.onnx", data_directory / MNIST.source)
    shutil.copy(DEMO_DIRECTORY / "images.npz", data_directory / "mnist-test.npz")
    return BenchmarkConfig(data_directory, tmp_path / "work", ResultStore(tmp_path / "results"))


def invoke_run(config, *arguments):
    options = ["--data", config.data_directory, "--work", config.work_directory]
    options += ["--results", config.store.directory]
    return CliRunner().invoke(app, ["run", *map(str, [*arguments, *options])])


def test_extended_cell_equals_a_single_evaluation(config):
    cell = replace(RAYS_CELL, eps="24/255")
    CellCase(cell, 5).run_benchmark(config)
    initial = cell.load_outcome(config.store)
    CellCase(cell, 16).run_benchmark(config)
    extended = cell.load_outcome(config.store)

    expected = pinprick.evaluate(**cell.build_arguments(config), limit=16)
    assert 0 < extended.success_rate.value == expected.success_rate() < 1
    assert extended.mean_cost == expected.summary.overall.mean_cost
    assert (initial.image_count, extended.image_count) == (5, 16)
    assert extended.intersect_images(initial) == initial


def test_larger_radius_and_smaller_budget_equal_a_separate_run(config):
    combined_cell = replace(RAYS_CELL, larger_radii=("31/255",))
    separate_cell = replace(RAYS_CELL, eps="31/255", budget=40)
    for cell in (combined_cell, separate_cell):
        CellCase(cell, 16).run_benchmark(config)
    expected = separate_cell.load_outcome(config.store)
    assert expected.success_rate.value > combined_cell.load_outcome(config.store).success_rate.value
    assert combined_cell.load_outcome(config.store, "31/255").truncate_to_budget(40) == expected


def test_extra_arguments_reach_evaluate_and_get_a_separate_result(config):
    cell = replace(RAYS_CELL, extra_arguments={"seed": 7})
    CellCase(cell, 2).run_benchmark(config)
    assert config.store.load_values(cell.name)["seed"] == 7
    assert RAYS_CELL.load_outcome(config.store) is None


def test_failed_cell_is_reported_and_the_next_cell_runs(config):
    result = invoke_run(config, "defaults", "--only", "auto", "--images", 4)
    assert result.exit_code == 1
    assert f"Failed: {RESNET20_AUTO_CELL.name}" in result.output
    assert [path.stem for path in config.store.directory.iterdir()] == [MNIST_AUTO_CELL.name]


def test_results_are_kept_without_redo(config):
    for image_count, flags, expected_count in [(4, [], 4), (2, [], 4), (2, ["--redo"], 2)]:
        result = invoke_run(
            config, "--match", MNIST_AUTO_CELL.name, "--images", image_count, *flags
        )
        assert result.exit_code == 0
        assert MNIST_AUTO_CELL.load_outcome(config.store).image_count == expected_count


def test_cell_in_several_suites_is_selected_once_with_its_largest_image_count():
    cases = select_cases(["leaderboard", "defaults"], ["auto"], None, [RESNET20_AUTO_CELL.name])
    assert cases == [CellCase(RESNET20_AUTO_CELL, 1000)]


def test_only_auto_without_suite_names_selects_every_committed_auto_cell():
    expected_names = {path.stem for path in RESULTS_DIRECTORY.glob("*_auto*.json")}
    assert {case.name for case in select_cases(None, ["auto"], None, None)} == expected_names


def test_every_cell_has_valid_attack_options():
    cases = select_cases(None, None, None, None)
    for cell in (case.cell for case in cases if isinstance(case, CellCase)):
        (configured,) = configure_attacks([registry.get_attack(cell.attack)], cell.options)
        assert cell.options.items() <= configured.options.items()
