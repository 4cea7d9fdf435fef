import csv
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from acclimate.errors import AcclimateError
from acclimate.images.lists import read_classes, read_list

NAME = st.text("abé猫 ,;|\"'.", min_size=1, max_size=8).filter(lambda text: text == text.strip())


def written(tmp_path, content, name="list.csv"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return tmp_path / name


@pytest.mark.parametrize(
    "text",
    [
        "path,label\na.jpg,cat\nb.jpg,\n",
        "\ufeffPath;LABEL\r\na.jpg;cat\r\n;\r\n\r\nb.jpg",
        "sep=;\nCamera 7, Monday\n\nlabel;n;path\ncat;1;a.jpg\n;2;b.jpg\n",
        "path\tlabel\ra.jpg\tcat\rb.jpg\t\r",
        ' path , label ,,\n a.jpg , "cat",,\npath,label\nb.jpg,,,\n',
        ",path,label\n0,a.jpg,cat\n1,b.jpg,\n",
    ],
)
def test_lists_as_people_save_them(tmp_path, text):
    assert [row[:2] for row in read_list(written(tmp_path, text))] == [("a.jpg", "cat"), ("b.jpg", None)]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "it is empty"),
        ("file,label\na.jpg,cat", "no 'path' column.*file,label"),
        ("path,Path\na,b", "two 'path'"),
        ("path,label;note\na.jpg,cat;x", "mixes delimiters"),
        ("title\npath,label\na.jpg,cat\nb,c.jpg,dog", "Line 4 .* 3 cells"),
        ("path,label\n,cat", "Line 2 .* no path"),
        ('path,note\na.jpg,"oops\nb.jpg,fine\n', "Line 2 .*quote"),
        ("path\ncafé.jpg".encode("cp1252"), "not UTF-8.*caf"),
        ("path\na.jpg".encode("utf-16"), "not UTF-8"),
    ],
)
def test_malformed_lists_name_the_cause(tmp_path, content, words):
    with pytest.raises(AcclimateError, match=words):
        list(read_list(written(tmp_path, content)))


@settings(derandomize=True, deadline=None)
@given(
    rows=st.lists(st.tuples(NAME, NAME), max_size=5),
    delimiter=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_whatever_a_csv_writer_wrote_is_read_back(tmp_path_factory, rows, delimiter, quoting):
    path = tmp_path_factory.getbasetemp() / "round.csv"
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=delimiter, quoting=quoting).writerows([("path", "label"), *rows])
    assert [row[:2] for row in read_list(path)] == rows


@pytest.mark.parametrize(
    "text",
    [
        "sea lion\ncat",
        "\ufeff sea\xa0lion \r\n\r\ncat\r\n\r\n",
        '["sea lion", "cat"]',
        '{"1": "cat", "0": "sea lion"}',
        '{"cat": 1, "sea lion": 0}',
    ],
)
def test_class_files(tmp_path, text):
    assert read_classes(written(tmp_path, text, "classes.txt")) == ["sea lion", "cat"]


@pytest.mark.parametrize("text", ["0\n1\n2", "[0, 1, 2]", '{"0": 0, "2": 2, "1": 1}'])
def test_digits_can_be_class_names(tmp_path, text):
    assert read_classes(written(tmp_path, text, "classes.txt")) == ["0", "1", "2"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("\n", "no classes"),
        ("cat\ndog\ncat", "'cat' 2 times"),
        ('{"cat": 0, "cat": 1}', "'cat' 2 times"),
        ("0 cat\n1 dog", "numbered"),
        ('{"1": "cat", "2": "dog"}', "indices 0 to 1"),
        ('{"0": "cat", "0": "dog"}', "indices 0 to 1"),
        ('{"0": 1, "1": 2, "2": 0}', "both the keys and the values"),
        ('["cat", null]', "Class 1 .* None"),
        ('["cat", ""]', "class name ''"),
        ('["cat",]', "not valid JSON"),
    ],
)
def test_unclear_class_files_are_refused(tmp_path, text, words):
    with pytest.raises(AcclimateError, match=words):
        read_classes(written(tmp_path, text, "classes.txt"))


@settings(derandomize=True, deadline=None, max_examples=50)
@given(names=st.lists(NAME, min_size=1, max_size=12, unique=True), random=st.randoms())
def test_a_mappings_order_comes_from_its_indices(tmp_path_factory, names, random):
    pairs = random.sample(list(enumerate(names)), len(names))
    for mapping in (dict(pairs), {name: index for index, name in pairs}):
        assert read_classes(written(tmp_path_factory.getbasetemp(), json.dumps(mapping), "c.json")) == names
