import csv
import re

from markdown_it import MarkdownIt

from pinprick.report.comparison import compare
from pinprick.threat import Goal, Threat
from tests.report.synthetic_runs import (
    INJECTION_STRINGS,
    make_eight_image_run,
    make_injection_run,
    make_record,
    make_run,
    make_success,
)
from tests.report.test_sweep import make_sweep


def read_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_comparison_csv_has_unrounded_metrics_and_no_undefined_ones(tmp_path):
    minimizing_run = make_run([make_record(make_success(1, 0.5))], Threat("l2", minimize=True))
    runs = [make_eight_image_run(), make_eight_image_run(seed=1, sample_seed=0), minimizing_run]
    first, second, third = read_rows(compare(runs, ["=1+1", "b", "c"]).to_csv(tmp_path / "a.csv"))
    assert (first["run"], first["robust_accuracy"], first["p_value"]) == ("'=1+1", "0.5", "")
    assert float(first["mean_cost"]) == (1 + 10 + 70 + 400) / 7
    assert [second[key] for key in ("seed", "sample_seed", "p_value")] == ["1", "0", "1.0"]
    assert (third["robust_accuracy"], third["median_distance"]) == ("", "0.5")


def test_comparison_latex_has_only_the_settings_that_differ():
    runs = [make_eight_image_run(), make_eight_image_run(budget=200)]
    lines = compare(runs, ["a", "b"]).to_latex().splitlines()
    assert lines[2].startswith("Run & Budget & Clean accuracy & Robust accuracy & ")
    assert lines[4] == r"a & 100 & 87.5\% & 50.0\% (21.5\% to 78.5\%) & 42.9\% & 27.0 & 68.7 \\"


def test_latex_escapes_every_special_character():
    names = [r"[1] \input{x} ^^5c ~ 5% #1 a_b & $c$ <|> --", "*\n\\\\"]
    first, second = compare([make_eight_image_run()] * 2, names).to_latex().splitlines()[4:6]
    assert first.startswith(
        r"{[}1{]} \textbackslash{}input\{x\} \textasciicircum{}\textasciicircum{}5c "
        r"\textasciitilde{} 5\% \#1 a\_b \& \$c\$ \textless{}\textbar{}\textgreater{} -{}- & "
    )
    assert second.startswith(r"{*}\textbackslash{}n\textbackslash{}\textbackslash{} & ")


def test_sweep_tables_hold_every_cell(tmp_path):
    sweep = make_sweep()
    rows = read_rows(sweep.to_csv(tmp_path / "a.csv"))
    assert [(float(r["eps"]), r["access"], float(r["robust_accuracy"])) for r in rows] == [
        (2 / 255, "label", 0.8),
        (2 / 255, "scores", 0.7),
        (8 / 255, "label", 0.5),
        (8 / 255, "scores", 0.2),
    ]
    assert r"8/255 & 50.0\% (23.7\% to 76.3\%) & 20.0\% (5.7\% to 51.0\%) \\" in sweep.to_latex()
    assert "| 8/255 | 50.0% (23.7% to 76.3%) | 20.0% (5.7% to 51.0%) |" in sweep.to_markdown()


def test_comparison_markdown_escapes_injection_strings():
    comparison = compare(
        [make_injection_run()] * 2, INJECTION_STRINGS[-2:], fail_on_regression=True
    )
    blocks = MarkdownIt("commonmark").enable("table").parse(comparison.to_markdown())
    spans = [span for block in blocks for span in block.children or []]
    assert {span.type for span in spans} == {"text", "code_inline", "strong_open", "strong_close"}
    assert [block.type for block in blocks].count("heading_open") == 1


def test_pdf_has_one_vector_page_per_chart_and_no_type_3_font(tmp_path):
    comparison = compare([make_eight_image_run()] * 2, ["_a", r"$\broken{$"])
    content = comparison.to_pdf(tmp_path / "charts.pdf").read_bytes()
    assert len(re.findall(rb"/Type /Page\b", content)) == 2
    assert b"/CIDFontType2" in content
    assert not re.search(rb"/Subtype /(Type3|Image)", content)


def test_comparison_shows_a_goal_or_surrogates_that_only_one_run_has(tmp_path):
    threat = Threat(eps=8 / 255, goal=Goal(min_confidence=0.9))
    runs = [make_eight_image_run(), make_eight_image_run(threat=threat, surrogates=["x", "y"])]
    comparison = compare(runs, ["a", "b"])
    lines = comparison.to_latex().splitlines()
    assert lines[2].startswith("Run & Surrogates & Goal & Clean accuracy & ")
    assert lines[4].startswith("a & 0 & untargeted & ")
    assert lines[5].startswith("b & 2 & untargeted, abstains below confidence 0.9 & ")
    assert re.search(r"Surrogates +0 +2", str(comparison))
    rows = read_rows(comparison.to_csv(tmp_path / "a.csv"))
    assert [row["surrogates"] for row in rows] == ["", "x,y"]
