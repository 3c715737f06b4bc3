import csv
import datetime
import io
import tempfile
import warnings
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from parmap import ClassLabel, Dataset, Features, Image, Json, LargeList, List, Value, load_dataset

AWKWARD = [
    "",
    " ",
    "NA",
    "null",
    "a",
    "b",
    "x = 1;",
    "1,5",
    "007",
    "a|b",
    "\t",
    " x",
    '""',
    "\ufeff",
    "# c",
    "[1]",
    "\x1a",
]
TEXT = st.sampled_from(AWKWARD) | st.text('ab1,;|\t "\r\n\\é\0', max_size=5)
MOMENTS = st.datetimes(datetime.datetime(2, 1, 1), datetime.datetime(9998, 1, 1))
SPANS = st.timedeltas(datetime.timedelta(-9999), datetime.timedelta(9999))
FINITE = st.floats(allow_nan=False, allow_infinity=False)
VALUES = [
    (Value("string"), TEXT),
    (Value("large_string"), TEXT),
    (Value("bool"), st.booleans()),
    (Value("int8"), st.integers(-128, 127)),
    (Value("int64"), st.integers(-(2**63), 2**63 - 1)),
    (Value("uint64"), st.integers(0, 2**64 - 1)),
    *((Value(f"float{bits}"), st.floats(allow_nan=False, width=bits)) for bits in (16, 32, 64)),
    (Value("decimal128(20, 8)"), st.decimals(-(10**9), 10**9, places=8)),
    (Value("binary"), st.binary(max_size=5) | TEXT.map(str.encode)),
    (Value("date32"), st.dates()),
    (Value("date64"), st.dates()),
    (Value("timestamp[s]"), MOMENTS.map(lambda moment: moment.replace(microsecond=0))),
    (Value("timestamp[ms]"), MOMENTS.map(lambda moment: moment.replace(microsecond=5000))),
    (Value("timestamp[us]"), MOMENTS),
    (Value("timestamp[ns]"), st.integers(-(2**62), 2**62)),
    (Value("timestamp[us, tz=Europe/Berlin]"), MOMENTS.map(lambda moment: moment.replace(tzinfo=datetime.UTC))),
    (Value("time32[ms]"), st.times().map(lambda time: time.replace(microsecond=5000))),
    (Value("time64[us]"), st.times()),
    (Value("duration[us]"), SPANS),
    (Value("duration[ns]"), st.integers(-(2**62), 2**62)),
    (Value("null"), st.none()),
    (ClassLabel(names=["neg", "pos"]), st.sampled_from([0, 1, -1, -100])),
    (ClassLabel(names=["1", "2", "0"]), st.integers(-1, 2)),
    (List(Value("string")), st.lists(st.none() | TEXT, max_size=3)),
    (LargeList(Value("float64")), st.lists(FINITE, max_size=3)),
    (List(Value("timestamp[us]")), st.lists(MOMENTS, max_size=2)),
    (List(List(Value("int32"), length=2)), st.integers(0, 9).map(lambda n: [[n, n]])),
    (
        {"on": Value("date32"), "for": Value("duration[us]"), "ids": List(Value("int64"))},
        st.fixed_dictionaries({"on": st.dates(), "for": st.none() | SPANS, "ids": st.lists(st.integers(0, 2**62))}),
    ),
    (Json(), st.integers(0, 9) | TEXT | st.dictionaries(TEXT, FINITE | TEXT, max_size=2)),
    (Json(decode=False), st.sampled_from(['{"a":1}', "[1]", "2", '"x"'])),
    (Image(decode=False), st.just({"bytes": None, "path": "a.png"})),
]


@st.composite
def datasets(draw, values):
    names = draw(
        st.lists(
            st.sampled_from(["a", "b", "1", "x y", " c", "d;e", "f,g", "2.5", ""]), min_size=1, max_size=3, unique=True
        )
    )
    size, features, columns = draw(st.integers(0, 4)), Features(), {}
    for name in names:
        features[name], strategy = draw(st.sampled_from(values))
        columns[name] = draw(st.lists(st.none() | strategy, min_size=size, max_size=size))
    return Dataset.from_dict(columns, features=features)


def read_back(ds, streaming=False, writing=(), reading=()):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.csv")
        ds.to_csv(path, **dict(writing))
        keywords = {"features": ds.features, "streaming": streaming, "cache_dir": folder, **dict(reading)}
        return list(load_dataset("csv", data_files=path, split="train", **keywords))


@pytest.mark.parametrize("only_text", [False, True])
@settings(max_examples=70)
@given(
    data=st.data(),
    streaming=st.sampled_from([True, True, False]),
    sep=st.sampled_from(",,\t;"),
    header=st.sampled_from([True, True, False]),
)
def test_what_is_written_is_read_back(only_text, data, streaming, sep, header):
    ds = data.draw(datasets(VALUES[:1] if only_text else VALUES))
    reading = ({} if sep == "," else {"sep": sep}) | ({} if header else {"column_names": ds.column_names})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        rows = read_back(ds, streaming, {"sep": sep, "header": header}, reading)
    expected = list(ds)
    if any("empty text" in str(warning.message) for warning in caught):
        (name,) = ds.column_names
        expected = [{name: row[name] or None} for row in expected]
    assert repr(rows) == repr(expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(
    "columns",
    [
        {"a": [1, None, 3], "b": ["x", None, ""]},
        {"code": ["x = 1;", "y = 2;"]},
        {"text": [" ", None, "a|b"]},
        {"ids": [[1, 2], [], None], "when": [datetime.datetime(2023, 5, 6)] * 3},
    ],
)
def test_rows_come_back_without_a_warning(columns, streaming):
    ds = Dataset.from_dict(columns)
    assert read_back(ds, streaming) == ds.to_list()


@pytest.mark.parametrize(
    ("columns", "keywords", "what", "back"),
    [
        ({"a": [float("nan"), 1.0]}, {}, "NaN", [None, 1.0]),
        ({"a": [[float("inf")]]}, {}, "NaN or infinity", [[None]]),
        ({"a": ["", "x"]}, {}, "empty text", [None, "x"]),
        ({"a": ["", None], "b": [1, 2]}, {"quoting": csv.QUOTE_ALL}, "empty text", [None, None]),
    ],
)
def test_a_value_that_is_written_like_none_gets_a_warning(columns, keywords, what, back):
    with pytest.warns(UserWarning, match=f"{what}.* in the column 'a'.*to_parquet") as caught:
        assert [row["a"] for row in read_back(Dataset.from_dict(columns), writing=keywords)] == back
    assert len(caught) == 1


FORMULAS = ["=1+1", "+cmd", "-2+3", "@SUM(A1)", "\t=1", "\r=1", " =1"]


def cells(ds, **keywords):
    buffer = io.BytesIO()
    ds.to_csv(buffer, batch_size=2, **keywords)
    return list(csv.reader(io.StringIO(buffer.getvalue().decode(), newline="")))


@pytest.mark.parametrize("keywords", [{}, {"quoting": csv.QUOTE_ALL}], ids=["plain", "pandas"])
def test_formulas_are_written_with_one_warning_or_kept_from_running(keywords):
    ds = Dataset.from_dict({"=name": FORMULAS, "n": [-1] * 7, "x": [-0.5] * 7, "safe": ["a=b"] * 7})
    with pytest.warns(UserWarning, match="for_spreadsheet=True") as caught:
        assert [row[0] for row in cells(ds, **keywords)] == ["=name", *FORMULAS]
    assert len(caught) == 1
    with warnings.catch_warnings(action="error"):
        assert cells(ds, for_spreadsheet=True, **keywords) == [
            ["'=name", "n", "x", "safe"],
            *(["'" + text, "-1", "-0.5", "a=b"] for text in FORMULAS),
        ]


@pytest.mark.filterwarnings("error")
def test_text_that_cannot_run_gets_no_warning_and_new_names_are_guarded():
    ds = Dataset.from_dict({"a": ["-5", "-", "\tindented"], "left out": ["=1"] * 3})
    assert cells(ds, columns=["a"]) == [["a"], ["-5"], ["-"], ["\tindented"]]
    assert cells(ds, header=["@a", "b"], for_spreadsheet=True)[0] == ["'@a", "b"]
