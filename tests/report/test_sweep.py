import json
import re
from dataclasses import replace

import pytest
from matplotlib import pyplot

from pinprick.errors import RunStopped
from pinprick.result import Result, SweepResult
from pinprick.threat import Goal, Threat
from tests.report.synthetic_runs import (
    MISCLASSIFIED_RECORD,
    make_failure,
    make_injection_run,
    make_record,
    make_run,
    make_success,
)

SUCCESS_COUNTS = {(2, "label"): 1, (2, "scores"): 2, (8, "label"): 4, (8, "scores"): 7}


def make_sweep(cell_count=4, **header):
    """Ten images, of which one is misclassified when clean."""
    results = {}
    for (level, access), count in list(SUCCESS_COUNTS.items())[:cell_count]:
        attempts = [make_success(10, level / 255)] * count + [make_failure()] * (9 - count)
        records = [MISCLASSIFIED_RECORD, *map(make_record, attempts)]
        threat = Threat(eps=level / 255, access=access)
        results[level / 255, access] = Result(make_run(records, threat, **header))
    return SweepResult(results, None, cell_count == 4)


def test_cell_is_indexed_by_float_or_fraction():
    sweep = make_sweep()
    assert sweep["8/255", "label"] is sweep[8 / 255, "label"]
    assert sweep["8/255", "label"].robust_accuracy == 0.5
    with pytest.raises(KeyError, match="no cell"):
        sweep["4/255", "label"]


def test_text_and_json_hold_every_cell():
    sweep = make_sweep()
    assert "falls from 90.0% on clean images to 20.0% at L-infinity 8/255" in str(sweep)
    assert re.search(r"8/255 +50.0% \(23.7% to 76.3%\) +20.0% \(5.7% to 51.0%\)", str(sweep))
    summary = json.loads(json.dumps(sweep.to_dict(), allow_nan=False))
    assert [cell["robust_accuracy"] for cell in summary["cells"]] == [0.8, 0.7, 0.5, 0.2]
    # 40 clean queries, 14 successes at 10 plus 1 for verification, and 22 failures at 100.
    assert summary["total_queries"] == sweep.total_queries == 2394
    assert summary["complete"] is sweep.complete is True


def test_plot_has_markers_at_measured_radii_only():
    figure = make_sweep().plot()
    pyplot.close(figure)
    assert [line.get_xydata().tolist() for line in figure.axes[0].lines] == [
        [[0, 0.9], [2 / 255, 0.8], [8 / 255, 0.5]],
        [[0, 0.9], [2 / 255, 0.7], [8 / 255, 0.2]],
    ]


def test_stopped_sweep_marks_its_missing_cells(tmp_path):
    sweep = make_sweep(cell_count=3)
    assert not sweep.complete
    for text in (str(sweep), sweep.report(tmp_path / "report.html").read_text(encoding="utf-8")):
        assert text.count("not run") == 1
        assert "stopped early" in text


def test_sweep_without_cells_is_incomplete():
    sweep = make_sweep(cell_count=0)
    assert (sweep.complete, sweep.total_queries) == (False, 0)
    with pytest.raises(RunStopped, match="max_queries"):
        str(sweep)


def test_warning_of_every_cell_is_shown_once():
    assert make_sweep(warnings=["Low accuracy."]).to_dict()["warnings"] == ["Low accuracy."]


def test_report_escapes_names_and_cell_paths(tmp_path):
    result = Result(replace(make_injection_run(), directory=tmp_path / 'a "b#'))
    result.report(result.run.directory / "report.html")
    sweep = SweepResult({(8 / 255, "label"): result}, tmp_path, True)
    page = sweep.report(tmp_path / "report.html").read_text(encoding="utf-8")
    assert re.findall('<a href="(.*?)"', page) == ["a%20%22b%23/report.html"]
    assert "<script" not in page
    assert "\x1b" not in page + str(sweep)


def test_summary_states_the_goal_and_how_abstentions_count():
    threat = Threat(eps=8 / 255, goal=Goal(min_confidence=0.9))
    result = Result(make_run([make_record(make_success(1))], threat))
    summary = str(SweepResult({(8 / 255, threat.access): result}, None, True))
    assert re.search(r"Goal +abstains below confidence 0.9\n", summary)
    assert "A forced abstention does not lower robust accuracy" in summary
    assert "Goal" not in str(make_sweep())
