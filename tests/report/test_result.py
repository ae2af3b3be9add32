import csv
import math
from dataclasses import replace

import numpy as np
import pytest
from matplotlib import pyplot

from pinprick.errors import InputError
from pinprick.pixels import Layout
from pinprick.result import Result
from pinprick.threat import Threat
from tests.report.synthetic_runs import (
    NoiseImageStore,
    make_eight_image_run,
    make_failure,
    make_record,
    make_run,
    make_success,
)

ON_DISK_LAYOUT = Layout("nhwc", "uint8", 255, on_disk=True)


def test_public_attributes_match_records():
    result = Result(make_eight_image_run(warnings=["w"], notices=["n"]))
    assert result.status.tolist() == ["wrong_when_clean"] + ["fooled"] * 3 + ["not_found"] * 4
    assert result.clean_correct.tolist() == [False] + [True] * 7
    assert result.success.tolist() == [False] + [True] * 3 + [False] * 4
    assert result.queries.tolist() == [0, 1, 10, 70, 100, 100, 100, 100]
    assert result.distance.tolist() == [math.inf] + [8 / 255] * 3 + [math.inf] * 4
    assert (result.clean_accuracy, result.robust_accuracy) == (7 / 8, 4 / 8)
    assert [result.success_rate(at) for at in (9, 10, None)] == [1 / 7, 2 / 7, 3 / 7]
    assert result.total_queries == sum(result.query_counts.values()) == 492
    assert result.warnings == ["w", "n"]
    assert result.targets is None
    assert result.complete
    assert "fooled 3 of 7 at L-infinity 8/255" in repr(result)


def test_to_dict_contains_documented_keys():
    expected = {"complete": True, "images": 8, "clean_accuracy": 7 / 8, "robust_accuracy": 0.5}
    expected |= {"success_rate": 3 / 7, "total_queries": 492}
    output = Result(make_eight_image_run(), fail_under=0.6).to_dict()
    assert expected.items() <= output.items()
    assert {"fail_under": 0.6, "passed": False}.items() <= output["gate"].items()


def test_mutating_returned_array_does_not_change_metrics():
    result = Result(make_eight_image_run())
    result.queries[:] = 0
    assert result.success_rate(at=1) == 1 / 7


def test_adversarial_falls_back_to_clean_image():
    run = make_eight_image_run(layout=Layout("nchw", "float64", 1))
    adversarial = Result(run).adversarial
    assert adversarial.dtype == np.float64
    assert np.array_equal(adversarial[1], run.images.load_example(1) / 255)
    assert np.array_equal(adversarial[0], run.images.load_original(0) / 255)


def test_float_examples_are_not_rounded_for_uint8_input():
    class FloatExampleStore(NoiseImageStore):
        def load_example(self, index):
            return np.float32(self.load_original(index) / 255 + 0.001)

    run = make_eight_image_run(threat=Threat(eps=0.001, pixels="float"))
    adversarial = Result(replace(run, images=FloatExampleStore((3, 8, 8)))).adversarial
    clean = np.array([run.images.load_original(i) for i in (0, 1)]).transpose(0, 2, 3, 1)
    assert np.allclose(adversarial[0], clean[0], atol=1e-4)
    assert np.allclose(adversarial[1] - clean[1], 0.255, atol=1e-4)


@pytest.mark.parametrize(
    "key",
    [
        *np.s_[3, -1, 1:6:2, 5:2, [2, 1], np.arange(8) > 4, ..., None],
        np.s_[2, 0, :, 1],
        np.s_[[1, 2], :, [0, 3]],
        np.s_[:2, ..., 0],
        np.s_[..., 0],
    ],
)
def test_lazy_examples_index_like_numpy_array(key):
    array = Result(make_eight_image_run()).adversarial
    lazy = Result(make_eight_image_run(layout=ON_DISK_LAYOUT)).adversarial
    assert (lazy.shape, lazy.dtype, len(lazy)) == (array.shape, array.dtype, 8)
    assert np.array_equal(lazy[key], array[key])


def test_lazy_examples_load_only_indexed_rows():
    loaded_indices = []

    class RecordingStore(NoiseImageStore):
        def load_original(self, index):
            loaded_indices.append(index)
            return super().load_original(index)

    run = replace(make_eight_image_run(layout=ON_DISK_LAYOUT), images=RecordingStore((3, 8, 8)))
    Result(run).adversarial[5]
    assert loaded_indices == [5]


def test_data_frame_and_csv_have_same_rows(tmp_path):
    result = Result(make_eight_image_run(classes=["cat", "dog", "owl"]))
    frame = result.to_frame()
    with result.to_csv(tmp_path / "new" / "rows.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert list(frame.columns) == list(rows[0])
    assert frame["queries"].tolist() == [int(row["queries"]) for row in rows]
    assert frame["distance"].tolist() == result.distance.tolist()
    assert [row["adversarial_label_name"] for row in rows[:4]] == ["", "dog", "owl", "dog"]


def test_plot_draws_success_curve():
    figure = Result(make_eight_image_run()).plot()
    figure.canvas.draw()
    x, y = figure.axes[0].lines[0].get_data()
    pyplot.close(figure)
    assert (x[-1], y[-1], figure.axes[0].get_xscale()) == (100, 3 / 7, "log")


def test_image_folder_loads_exported_examples_in_model_class_order(tmp_path):
    from torchvision.datasets import ImageFolder

    classes = ["zebra", "crane", "crane", *"hgfedcba"]
    records = [make_record(make_success(1), label=label, prediction=label) for label in range(11)]
    run = make_run(records, classes=classes)
    labels_by_directory = Result(run).export_examples(tmp_path / "examples")
    dataset = ImageFolder(tmp_path / "examples", transform=np.asarray)
    assert dataset.class_to_idx == labels_by_directory
    assert dataset.targets == list(range(11))
    assert np.array_equal(dataset[4][0], run.images.load_example(4).transpose(1, 2, 0))


def test_export_rejects_nonempty_directory(tmp_path):
    (tmp_path / "existing.txt").touch()
    with pytest.raises(InputError, match="not empty"):
        Result(make_eight_image_run()).export_examples(tmp_path)


@pytest.mark.parametrize("method", ["report", "to_csv"])
def test_unwritable_path_raises_input_error(method, tmp_path):
    with pytest.raises(InputError, match="Could not write"):
        getattr(Result(make_eight_image_run()), method)(tmp_path)


def test_success_rate_above_the_budget_is_the_rate_at_the_budget():
    result = Result(make_eight_image_run())
    assert result.success_rate(at=100) == 3 / 7
    assert result.success_rate(at=101) == 3 / 7


def test_several_attacks_report_fastest_success_and_name_the_sum_a_total():
    records = [
        make_record(make_success(10), make_success(40, attack="square")),
        make_record(make_failure(), make_success(30, attack="square")),
    ]
    result = Result(make_run(records, attacks=("weave", "square")))
    output = result.to_dict()
    assert result.mean_queries == output["mean_queries"] == 20
    assert output["mean_total_queries"] == 90
    assert [attack["mean_queries"] for attack in output["attacks"].values()] == [10, 35]
    assert "Mean total queries 90.0" in " ".join(str(result).split())
    assert [result.success_rate(at) for at in (9, 10, 30)] == [0, 0.5, 1]
    figure = result.plot()
    x, y = figure.axes[0].lines[0].get_data()
    pyplot.close(figure)
    assert (x.tolist(), y.tolist()) == ([1, 10, 30, 100], [0, 0.5, 1, 1])


def test_plot_of_fixed_radius_run_has_points_at_zero_and_eps_only():
    figure = Result(make_eight_image_run()).plot()
    axes = figure.axes[1]
    pyplot.close(figure)
    assert axes.lines[0].get_xydata().tolist() == [[0, 7 / 8], [8 / 255, 4 / 8]]
    assert (axes.lines[0].get_linestyle(), axes.get_xlim()) == ("None", (0, 8 / 255))
