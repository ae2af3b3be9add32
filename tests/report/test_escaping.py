import csv
import unicodedata

from markdown_it import MarkdownIt
from matplotlib import pyplot

from pinprick.report.comparison import compare
from pinprick.result import Result
from tests.report.synthetic_runs import (
    INJECTION_STRINGS,
    make_injection_run,
    make_record,
    make_run,
    make_success,
)

PRINTABLE_STRINGS = INJECTION_STRINGS[:-1]


def test_text_output_contains_no_control_characters():
    run = make_injection_run()
    for text in (str(Result(run)), str(compare([run, run], INJECTION_STRINGS[-2:]))):
        assert all(name in text.replace("\n", " ") for name in PRINTABLE_STRINGS)
        assert not [c for c in text if unicodedata.category(c)[0] == "C" and c != "\n"]
        assert "\n# h" not in text


def test_markdown_escapes_injection_strings():
    source = Result(make_injection_run()).to_markdown()
    blocks = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(source)
    spans = [span for block in blocks for span in block.children or []]
    assert {span.type for span in spans} == {"text", "code_inline"}
    assert [block.type for block in blocks].count("heading_open") == 1
    assert not [s for s in spans if s.type == "text" and set(s.content) & set("@$<")]
    block_texts = ["".join(s.content for s in block.children) for block in blocks if block.children]
    # The attack name must occupy one table cell although it contains a pipe character.
    assert any(cell.startswith(" ".join(PRINTABLE_STRINGS)) for cell in block_texts)


def test_csv_cells_are_never_formulas(tmp_path):
    path = Result(make_injection_run()).to_csv(tmp_path / "rows.csv")
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.reader(file))
    assert [row[1] for row in rows[3:6]] == ["'=1+1", "../x", "猫"]
    assert not [cell for row in rows for cell in row if cell.startswith(tuple("=+-@\t\r"))]


def test_class_names_cannot_escape_the_export_directory(tmp_path):
    names = [*INJECTION_STRINGS, "/etc", "..", "CON", "猫" * 300, "Cat", "cat", ""]
    records = [make_record(make_success(1), label=name, prediction=name, id=name) for name in names]
    labels_by_directory = Result(make_run(records)).export_examples(tmp_path / "a" / "b")
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert {file.parent.parent for file in files} == {tmp_path / "a" / "b"}
    assert sorted(labels_by_directory[file.parent.name] for file in files) == sorted(names)
    assert len({name.lower() for name in labels_by_directory}) == len(names)


def test_plot_does_not_parse_names_as_mathtext():
    name = r"_a $\broken{$"
    figure = Result(
        make_run([make_record(make_success(1, attack=name))], attacks=(name, "b"))
    ).plot()
    figure.canvas.draw()
    pyplot.close(figure)
    assert name in [text.get_text() for text in figure.axes[0].get_legend().get_texts()]
