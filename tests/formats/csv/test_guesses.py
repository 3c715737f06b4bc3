"""What the caller states is taken, a guess is announced once, and advice can be followed."""

import pickle
import warnings

import pytest

from parmap import DataFileError, Features, Value, load_dataset
from parmap.formats import get_format
from parmap.formats.chunks import MOST_COLUMNS
from parmap.formats.csv.inference import MarkContext
from tests.formats.reading import temporary_file
from tests.stacks import needs

AB = {"column_names": ["a", "b"]}
TEXTS = {"features": Features(a=Value("string"), b=Value("string"))}
ROW_NAMES = "text\tlabel\n1\ta\t0\n"
PAIRS = "pair\na|b\nq|1\nr|2\n"
LABELS = "s;labels\na;1,5\nb;2,10\nc;3\n"


@pytest.fixture(params=[False, True], ids=["load", "stream"])
def read(load, request):
    def read(content, **keywords):
        with warnings.catch_warnings(record=True, action="always") as caught:
            rows = [list(row.values()) for row in load("csv", content, streaming=request.param, **keywords)]
        return rows, [str(warning.message) for warning in caught]

    return read


@pytest.mark.parametrize(
    ("content", "keywords", "rows"),
    [
        ("Sky is\t blue\nGrass is\t green\n", {"sep": "\t", **AB}, [["Sky is", " blue"], ["Grass is", " green"]]),
        ("a, b\nx, y\n", {"sep": ","}, [["x", " y"]]),
        ("x, y\nu, v\n", AB, [["x", " y"], ["u", " v"]]),
        ('x, "y"\n', AB, [["x", ' "y"']]),
        ("I came; I saw\nwait; what\n", {"column_names": ["a"]}, [["I came; I saw"], ["wait; what"]]),
        ("a;b\nc;d\ne;f\n", {"column_names": ["a"]}, [["a;b"], ["c;d"], ["e;f"]]),
        ("Up,a|b\nJaws,d|e\n", AB, [["Up", "a|b"], ["Jaws", "d|e"]]),
        ("Hello, world\tx\nBye, now\ty\n", AB, [["Hello, world", "x"], ["Bye, now", "y"]]),
        (PAIRS, {"features": Features(pair=Value("string"))}, [["a|b"], ["q|1"], ["r|2"]]),
        (PAIRS, {"header": 0}, [["a|b"], ["q|1"], ["r|2"]]),
        (PAIRS, {"header": 0, "sep": ","}, [["a|b"], ["q|1"], ["r|2"]]),
        (PAIRS, {"skiprows": 1}, [["q", 1], ["r", 2]]),
        ("1,2\n3,4\n", {"features": Features({"1": Value("int8"), "2": Value("int8")})}, [[3, 4]]),
        ('a,b\n,\n"",x\n', TEXTS, [[None, None], ["", "x"]]),
        ('"a","b"\n"","x"\n', TEXTS, [[None, "x"]]),
        ("a,b\n,\nx,y\nu,v\n", {"nrows": 2, **TEXTS}, [[None, None], ["x", "y"]]),
        (LABELS, {"sep": ";", "decimal": "."}, [["a", "1,5"], ["b", "2,10"], ["c", "3"]]),
        (LABELS, {"sep": ";", "decimal": ","}, [["a", 1.5], ["b", 2.1], ["c", 3.0]]),
        (ROW_NAMES, {"header": 0, "column_names": ["n", "text", "label"]}, [[1, "a", 0]]),
        ("text\nHello, world\nBye, now\n", {"sep": "\t"}, [["Hello, world"], ["Bye, now"]]),
    ],
)
def test_a_plain_reading_that_fits_the_keywords_is_taken_in_silence(read, content, keywords, rows):
    assert read(content, **keywords) == (rows, [])


@pytest.mark.parametrize(
    ("content", "keywords", "rows", "words"),
    [
        (PAIRS, {}, [["q", 1], ["r", 2]], ["line 1 ", "skiprows=1", "header=0 and sep=','"]),
        (LABELS, {"sep": ";"}, [["a", 1.5], ["b", 2.1], ["c", 3.0]], ["'labels'", 'decimal="."']),
        ("x;y\n1,5;2,5\n", {"features": Features(x=Value("float64"), y=Value("float64"))}, [[1.5, 2.5]], ["decimal="]),
        (ROW_NAMES, {}, [["a", 0, 1]], ["__index_level_0__", "column_names="]),
        (ROW_NAMES, {"sep": "\t"}, [["a", 0, 1]], ["__index_level_0__"]),
        ('"x","y"\n"Mazda",21,6\n"Fiat",32,4\n', {}, [[21, 6, "Mazda"], [32, 4, "Fiat"]], ["__index_level_0__"]),
        ("a; b\nx; y\n", {"header": None}, [["a", "b"], ["x", "y"]], ["skipinitialspace=True"]),
        ("a, b\nx, y\n", TEXTS, [["x", "y"]], ["skipinitialspace=True"]),
        ('x, "y, z"\n', AB, [["x", "y, z"]], ["skipinitialspace=True"]),
        ("x;1,5\ny;2,5\n", AB, [["x;1", 5], ["y;2", 5]], ["sep=';'"]),
        ("1,Ann\n2,Bob\n", {"sep": ","}, [[2, "Bob"]], ["line 1 ", "header=None"]),
        ("a,b\nx,y\n", AB, [["a", "b"], ["x", "y"]], ["header=0"]),
    ],
)
def test_a_guess_is_announced_once_with_its_keyword(read, content, keywords, rows, words):
    found, (message,) = read(content, **keywords)
    assert found == rows
    assert [word for word in words if word not in message] == []


@pytest.mark.parametrize(
    ("content", "advice", "keywords", "rows"),
    [
        ("tags\na|b\nc|d\ne|f\n", "header=0", {"header": 0}, [["a|b"], ["c|d"], ["e|f"]]),
        ("text\nHi, you\nBye\n", r"sep='\\t'", {"sep": "\t"}, [["Hi, you"], ["Bye"]]),
        ("a,b\nx,y\na,b\n", "header=0", {"header": 0}, [["x", "y"], ["a", "b"]]),
        ("a,b\nx,y\nu\n", 'on_bad_lines="warn"', {"on_bad_lines": "warn"}, [["x", "y"], ["u", None]]),
        (
            "a,b\n1,x\n2,y,z\n",
            'header=0, column_names=.* and on_bad_lines="warn"',
            {"header": 0, "names": list("abc"), "on_bad_lines": "warn"},
            [[1, "x", None], [2, "y", "z"]],
        ),
        (
            "a,b\n1,Hi, you\n2,Bye, now\n",
            "column_names=",
            {"header": 0, "names": list("abc")},
            [[1, "Hi", " you"], [2, "Bye", " now"]],
        ),
    ],
)
def test_following_the_advice_of_an_error_loses_nothing(read, content, advice, keywords, rows):
    with pytest.raises(DataFileError, match=advice):
        read(content)
    assert read(content, **keywords)[0] == rows


@pytest.mark.parametrize("keywords", [{}, {"num_proc": 2}, {"streaming": True}], ids=str)
def test_guesses_in_many_blocks_are_announced_once_each(write, keywords):
    path = write("pad;n\n" + f"{'x' * 9995};1,5\n;\n" * 500)
    with pytest.warns(UserWarning) as caught:
        assert [row["n"] for row in load_dataset("csv", data_files=path, split="train", **keywords)] == [1.5] * 500
    assert sorted("decimal=" in str(warning.message) for warning in caught) == [False, True]


@pytest.mark.parametrize("keywords", [{}, {"header": None}, {"sep": ","}], ids=str)
def test_more_columns_than_the_limit_are_refused(load, keywords):
    with pytest.raises(DataFileError, match=f"line 1: .*limit of {MOST_COLUMNS:,} columns"):
        load("csv", "a," * MOST_COLUMNS + "a\n", **keywords)


@pytest.mark.parametrize(
    ("content", "keywords", "is_same"),
    [
        ("a,b\nx,y\n", {}, True),
        ("Sales\na,b\nx,1\n,\n", {}, True),
        ("a,b\nx,\n", TEXTS, True),
        ("a, b\nx, y\n", {}, True),
        ("a,b\nx,Größe für\n".encode("cp1252"), {}, True),
        ("a,b\nx,Dobrý večer\n".encode("cp1250"), {"encoding": "cp1250"}, True),
        ("a,b\nx,Dobrý večer\n".encode("cp1250"), {}, False),
        ("x, y\n", AB, False),
        ("a,b\nx,y\n,", TEXTS, False),
        ('a,b\nx,""\n', TEXTS, False),
        (ROW_NAMES, {"on_bad_lines": "skip"}, False),
        ("a\nb'x'\n", {"features": Features(a=Value("binary"))}, False),
    ],
)
@needs("chardet", "7", "cannot tell code pages apart")
def test_a_load_that_the_first_release_cached_is_kept_only_if_its_rows_are_the_same(content, keywords, is_same):
    with temporary_file(content if isinstance(content, bytes) else content.encode()) as file:
        assert get_format("csv", **keywords).reads_as_released([file]) is is_same


def test_a_stream_that_the_first_release_pickled_finds_its_classes():
    assert pickle.loads(b"cparmap.formats.csv.deciding\nSetting\n.") is MarkContext
