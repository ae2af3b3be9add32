import pytest

from pinprick.data.class_lists import ClassList, read_classes
from pinprick.errors import InputError

NAMES = ["tench, Tinca tinca", "caf\u00e9", "hen"]


@pytest.mark.parametrize(
    "text",
    [
        "tench, Tinca tinca\ncaf\u00e9\nhen",
        "\ufeff\r\ntench, Tinca tinca \r\ncafe\u0301\r\nhen\r\n\r\n",
        '# my classes\n"tench, Tinca tinca"\ncaf\u00e9\nhen\n',
        "0 tench, Tinca tinca\n1 caf\u00e9\n2 hen\n",
        'id,name\n2,hen\n0,"tench, Tinca tinca"\n1,caf\u00e9\n',
        '["tench, Tinca tinca", "caf\\u00e9", "hen"]',
        '{"2": "hen", "0": "tench, Tinca tinca", "1": "caf\u00e9"}',
        '{"hen": 2, "tench, Tinca tinca": 0, "caf\u00e9": 1}',
        '{"size": 1, "id2label": {"0": "tench, Tinca tinca", "1": "caf\u00e9", "2": "hen"}}',
        "{0: 'tench, Tinca tinca',\n 1: 'caf\u00e9',\n 2: 'hen'}",
    ],
)
def test_class_list_variants_give_equal_names(text, tmp_path):
    (tmp_path / "classes.txt").write_bytes(text.encode())
    assert read_classes(tmp_path / "classes.txt") == NAMES


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cat\n\ndog\n", "line 2 is blank"),
        ("class_name\ncat\ndog\n", "line 1.*header"),
        ("1,cat\n2,dog\n", "no class 0"),
        ('{"0": "cat", "2": "dog"}', "no class 1"),
        ('["cat", null]', "not a class name"),
        ('["cat", "dog"', "not valid JSON"),
        ("cat,dog\n", "one per line"),
        ("", "fewer than two"),
    ],
)
def test_lists_with_ambiguous_indices_are_rejected(text, message, tmp_path):
    (tmp_path / "classes.txt").write_text(text)
    with pytest.raises(InputError, match=message):
        read_classes(tmp_path / "classes.txt")


def test_class_names_can_be_numeric(tmp_path):
    (tmp_path / "classes.txt").write_text("1 euro\n2 euro\n")
    assert read_classes(tmp_path / "classes.txt") == ["1 euro", "2 euro"]
    assert read_classes({"0": 0, "10": 1, "2": 2}) == ["0", "10", "2"]
    assert read_classes(range(2)) == ["0", "1"]


def test_lookup_prefers_strictest_match():
    names = ["Cardigan, corgi", "cardigan", "crane", "crane", "n01440764 tench, Tinca tinca"]
    classes = ClassList(names)
    query_names = [
        "Cardigan",
        "cardigan",
        "CORGI",
        "n01440764",
        "tench, Tinca tinca",
        "tinca_tinca",
    ]
    assert [classes.get_index(name) for name in query_names] == [0, 1, 0, 4, 4, 4]
    with pytest.raises(InputError, match=r"ambiguous.*2, 3"):
        classes.get_index("crane")
    with pytest.raises(InputError, match="not in the class list"):
        classes.get_index("owl")


@pytest.mark.parametrize("directory_name", ["T-shirt", "t-shirt_top"])
def test_name_with_slash_matches_directory_name(directory_name):
    assert ClassList(["Shirt", "T-shirt/top"]).get_index(directory_name) == 1


@pytest.mark.parametrize("delimiter", [",", ";", "\t", "|", " ", ": "])
@pytest.mark.parametrize(
    "header",
    ["ClassId,SignName", "class_id,class_name", "label,name", "index,display_name", "Nr,Tier"],
)
def test_first_row_above_indexed_rows_is_header(header, delimiter, tmp_path):
    text = f"{header}\n0,cat\n2,hen\n1,dog\n".replace(",", delimiter)
    (tmp_path / "classes.csv").write_text(text)
    assert read_classes(tmp_path / "classes.csv") == ["cat", "dog", "hen"]


@pytest.mark.parametrize(
    "text",
    [
        "ClassId,SignName\n0,tench, Tinca tinca\n1,caf\u00e9\n2,hen\n",
        '"id","name"\n"0","tench, Tinca tinca"\n"1","caf\u00e9"\n"2","hen"\n',
        'name,id\nhen,2\n"tench, Tinca tinca",0\ncaf\u00e9,1\n',
        'index,mid,display_name\n0,/m/a,"tench, Tinca tinca"\n1,/m/b,caf\u00e9\n2,/m/c,hen\n',
        ',ClassId,Tier\n0,2,hen\n1,0,"tench, Tinca tinca"\n2,1,caf\u00e9\n',
        "id,name\n0.0,tench, Tinca tinca\n1.0,caf\u00e9\n2.0,hen\n",
        'sep=,\n"tench, Tinca tinca"\ncaf\u00e9\nhen\n',
        '```csv\n"tench, Tinca tinca"\ncaf\u00e9\nhen\n```\n',
        "Classes;;\n;;\nid;name;\n0;tench, Tinca tinca;\n1;caf\u00e9;\n;;\n2;hen;\n",
        '"tench, Tinca tinca",,\ncaf\u00e9,,\nhen,,\n,,\n',
    ],
)
def test_table_variants_give_equal_names(text, tmp_path):
    (tmp_path / "classes.csv").write_bytes(text.encode())
    assert read_classes(tmp_path / "classes.csv") == NAMES


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ClassId,SignName\n1,cat\n2,dog\n", "no class 0"),
        ("id,name\n0,cat\n1,dog\nTotal,\n", "line 4: 'Total,' is not an index and a name"),
        ("0,cat\ndog\n2,hen\n", "line 2: 'dog' is not an index"),
        ("id,name\n0,cat\n1,\n2,hen\n", "line 3"),
        ("name,id,trainId\ncat,0,1\ndog,1,0\n", "line 1: it is ambiguous"),
        ("id,german,french\n0,Katze,chat\n1,Hund,chien\n", "line 1: it is ambiguous"),
        ("index\n0\n1\n", "line 1.*header"),
        ("ClassId\n0\n1\n", "line 1.*header"),
        ("ClassId,SignName\n0,\n1,\n", "line 1.*several columns"),
        ("Tier,Farbe\ncat,black\ndog,brown\n", "line 1.*several columns"),
        ('Report\n""\ncat\ndog\n', "line 2 is blank"),
        ('cat\n"sea\nlion"\n', "line 2 has an unclosed quote"),
        ("SignName\ncat\ndog\n", "line 1.*header"),
    ],
)
def test_ambiguous_tables_are_rejected(text, message, tmp_path):
    (tmp_path / "classes.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_classes(tmp_path / "classes.csv")


@pytest.mark.parametrize(
    "names",
    [
        ["background", "1 euro", "2 euro"],
        ["Boeing, 737", "Airbus, 320"],
        ["id", "passport"],
        ["class 0", "class 1"],
        ["0", "1", ",", ";"],
        ["cat", "dog", "hen", "0 days", "1 day"],
    ],
)
def test_names_with_numbers_or_delimiters_are_not_indexed_rows(names, tmp_path):
    (tmp_path / "classes.txt").write_text("\n".join(names))
    assert read_classes(tmp_path / "classes.txt") == names
