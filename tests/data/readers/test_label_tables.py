import pytest

from pinprick.data.class_lists import read_classes
from pinprick.errors import InputError
from tests.data.helpers import create_image_directory, open_dataset

CLASSES = ["tench, Tinca tinca", "goldfish", "crane", "hen", "crane"]
BASIC_CSV = "file,label\na.png,0\nb.png,3\nc.png,1\n"
DATA_ROWS = BASIC_CSV.partition("\n")[2]

CSV_VARIANTS = {
    "basic": BASIC_CSV,
    "BOM, CRLF and a blank line": "\ufeff" + BASIC_CSV.replace("\n", "\r\n") + "\r\n",
    "semicolons": BASIC_CSV.replace(",", ";"),
    "tabs": BASIC_CSV.replace(",", "\t"),
    "spaces": DATA_ROWS.replace(",", " "),
    "padding": BASIC_CSV.replace(",", " , ").replace("\n", ",,\n,,,\n"),
    "no header": DATA_ROWS,
    "title": "Labels\n\n" + BASIC_CSV,
    "padded title, no header": "Test set,\n" + DATA_ROWS,
    "title with a number": "Export,2024\n" + BASIC_CSV,
    "title with a file name": "Labels checked against key.png\n" + BASIC_CSV,
    "separator line": "sep=;\n" + BASIC_CSV.replace(",", ";"),
    "comments": "# by script\n# " + BASIC_CSV + "# d.png,4\n",
    "custom column names": "Datei;Klasse\n" + DATA_ROWS.replace(",", ";"),
    "concatenated files": "file,label\na.png,0\n\ufefffile,label\nb.png,3\nc.png,1\n",
    "pandas": ",File Name,Label\n0,a.png,0.0\n1,b.png,3.0\n2,c.png,1.0\n",
    "NumPy": "a.png,0.000e+00\nb.png,3.000e+00\nc.png,1.000e+00\n",
    "label first": "0,a.png\n3,b.png\n1,c.png\n",
    "no extensions": "ImageId,TrueLabel,URL\na,0,x\nb,3,x\nc,1,x\n",
    "label named target": "image_name,target\na,0\nb,3\nc,1\n",
    "Windows paths": "file,label\n.\\A.PNG,0\n.\\b.png,3\n.\\c.png,1\n",
    "code fence": f"```csv\n{BASIC_CSV}```\n",
    "a repeated row": BASIC_CSV + "a.png,0\n",
    "names": 'file,label\na.png,"tench, Tinca tinca"\nb.png,hen\nc.png,goldfish\n',
    "names and semicolons": "a.png;tench, Tinca tinca\nb.png;hen\nc.png;goldfish\n",
    "unnormalized names": "file,class\na.png,tinca_tinca\nb.png,Hen.\nc.png, GOLDFISH\n",
}


@pytest.fixture
def write_table(tmp_path):
    create_image_directory(tmp_path, "a.png", "b.png", "c.png")

    def write_file(text):
        (tmp_path / "labels.csv").write_bytes(text.encode() if isinstance(text, str) else text)
        return tmp_path / "labels.csv"

    return write_file


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variants_give_equal_labels(variant, write_table, tmp_path):
    path = write_table(CSV_VARIANTS[variant])
    for data in (
        open_dataset(path, classes=CLASSES),
        open_dataset(tmp_path, path, classes=CLASSES),
    ):
        assert (data.ids, data.labels) == (["a.png", "b.png", "c.png"], [0, 3, 1])


def test_names_are_unchanged_without_class_list(write_table):
    assert open_dataset(write_table(CSV_VARIANTS["names"])).labels == [
        "tench, Tinca tinca",
        "hen",
        "goldfish",
    ]


def test_rows_are_matched_by_file_name(write_table, tmp_path):
    path = write_table("file,label,target\nc.png,1,2\na.png,0,4\nb.png,3,0\n")
    data = open_dataset(tmp_path, path, "file")
    assert (data.labels, data.targets) == ([0, 3, 1], [4, 0, 2])
    assert open_dataset(path).ids == ["c.png", "a.png", "b.png"]


def test_paths_may_be_basenames_or_start_at_ancestor_directory(tmp_path):
    photos = create_image_directory(
        tmp_path / "photos", "x/a.png", "x/b.png", "y/b.png", "y/cafe\u0301.png"
    )
    path = tmp_path / "labels.csv"
    rows = "a.png,0\nphotos/x/b.png,1\nC:\\me\\photos\\y\\b.png,2\ny/caf\u00e9.png,3\n"
    path.write_text(rows, encoding="utf-8")
    assert open_dataset(photos, path).labels == [0, 1, 2, 3]
    path.write_text("b.png,0\n")
    with pytest.raises(InputError, match=r"matches several files, 'x/b\.png', 'y/b\.png'"):
        open_dataset(photos, path)


def test_unlabeled_images_are_reported(write_table, tmp_path):
    path = write_table("a.png,0\nb.png,1\n")
    with pytest.raises(InputError, match=r"no label.*'c\.png'"):
        open_dataset(tmp_path, path)
    assert "'c.png'" in open_dataset(path).notices[0]


def test_table_with_only_file_column_is_unlabeled(write_table):
    data = open_dataset(write_table("file\nb.png\na.png\n"))
    assert (data.ids, data.labels) == (["b.png", "a.png"], None)


def test_ambiguous_label_column_requires_label_key(write_table):
    path = write_table("file,species,age\na.png,1,7\n")
    with pytest.raises(InputError, match=r"'species', 'age'.*--label-key"):
        open_dataset(path)
    assert open_dataset(path, label_key="species").labels == [1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Title\n\nfile,label\na.png,hen\nb.png,crane\n", "line 5: 'crane' is ambiguous.*2, 4"),
        ("file,label\na.png,goldfsh\n", "line 2: 'goldfsh' is not in.*Did you mean 'goldfish'"),
        ("file,label\na.png,1\nb.png,5\n", "line 3.*1-based"),
        ("file,label\na.png,0\nb.png,\n", "line 3.*empty"),
        (BASIC_CSV + "d.png,1\ne.png,1\n", "missing.*line 5: 'd.png', 'e.png'"),
        ("z.heic,1\n" + DATA_ROWS, "missing.*line 1: 'z.heic'"),
        ("z,1\n" + DATA_ROWS, "missing.*line 1: 'z'"),
        (BASIC_CSV + "a.png,2\n", "'a.png' different classes on line 2 and line 5"),
        ("file,label\na.png,tench, Tinca tinca\n", "line 2 has 3 fields.*quotes"),
        ("file,label,label\na.png,1,2\n", "two columns|ambiguous"),
        ('a.png,"hen\nb.png,hen\n', "line 1 has an unclosed quote"),
        ("7,a.png,1\n", "no header"),
        ("file,label\n", "lists no image files"),
        ("", "lists no image files"),
        ("file,label\na.png,caf\u00e9\n".encode("cp1252"), "line 2.*UTF-8"),
    ],
)
def test_errors_include_line_number(text, message, write_table):
    with pytest.raises(InputError, match=message):
        open_dataset(write_table(text), classes=CLASSES)


@pytest.mark.parametrize(
    "labels",
    [("1", "#DIV/0!"), ("1", "1.200"), ("1", "1.2E+03"), ("cat", "N/A"), ("cat", "Cat")],
)
def test_invalid_value_does_not_become_class(labels, write_table):
    with pytest.raises(InputError, match="line 2"):
        open_dataset(write_table("a.png,{}\nb.png,{}\n".format(*labels)))


@pytest.mark.parametrize(
    ("encoding", "line_number"),
    [("cp1252", 3), ("mac-roman", 3)],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_non_utf8_error_names_parameter_line_and_fix(
    encoding, line_number, newline, write_table, tmp_path
):
    path = write_table(
        newline.join(["file,label", "a.png,hen", "b.png,caf\u00e9"]).encode(encoding)
    )
    message = rf"='.*labels\.csv': line {line_number} is not valid UTF-8\. Save it as UTF-8"
    with pytest.raises(InputError, match="images" + message):
        open_dataset(path)
    with pytest.raises(InputError, match="labels" + message):
        open_dataset(tmp_path, path)
    with pytest.raises(InputError, match="classes" + message):
        read_classes(path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_unicode_encodings_give_the_same_labels(encoding, write_table):
    path = write_table("file,label\r\na.png,hen\r\nb.png,caf\u00e9\r\n".encode(encoding))
    assert list(open_dataset(path).labels) == ["hen", "caf\u00e9"]
