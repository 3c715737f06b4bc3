"""What `to_json` writes, `load_dataset` reads back."""

import datetime
import io
import tempfile
from decimal import Decimal
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from parmap import ClassLabel, DataFileError, Dataset, Features, Json, LargeList, List, Value, load_dataset

DAY = datetime.datetime(2023, 5, 6)
near_1970 = st.datetimes(datetime.datetime(1969, 12, 30), datetime.datetime(1970, 1, 3))
moments = st.datetimes(datetime.datetime(2, 1, 1), datetime.datetime(9998, 1, 1)) | near_1970
spans = st.timedeltas(datetime.timedelta(days=-9999), datetime.timedelta(days=9999))
texts = st.text(max_size=4) | st.sampled_from(["12", "null", "[]", '"a"', '"{}"', '{"a": 1}', "2024-01-02"])
json_values = st.recursive(
    texts | st.booleans() | st.integers(-(2**70), 2**70) | st.sampled_from([0.5, 1.0]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=3,
)


def rounded(values, microseconds):
    return values.map(lambda value: value.replace(microsecond=value.microsecond // microseconds * microseconds))


VALUES = {
    "bool": st.booleans(),
    "int8": st.integers(-128, 127),
    "int64": st.integers(-(2**63), 2**63 - 1),
    "uint64": st.integers(0, 2**64 - 1),
    **{f"float{bits}": st.floats(allow_nan=False, allow_infinity=False, width=bits) for bits in (16, 32, 64)},
    "string": texts,
    "large_string": texts,
    "binary": texts.map(str.encode),
    "decimal128(20, 10)": st.decimals(Decimal(-(10**9)), Decimal(10**9), places=10),
    "date32": st.dates(),
    "date64": st.dates(),
    "timestamp[s]": rounded(moments, 10**6),
    "timestamp[ms]": rounded(moments, 1000),
    "timestamp[us]": moments | rounded(moments, 1000),
    "timestamp[ns]": rounded(st.datetimes(datetime.datetime(1700, 1, 1), datetime.datetime(2262, 1, 1)), 1000),
    "timestamp[us, tz=Europe/Berlin]": moments.map(lambda value: value.replace(tzinfo=datetime.UTC)),
    "time32[s]": rounded(st.times(), 10**6),
    "time64[us]": st.times(),
    "duration[s]": spans.map(lambda span: datetime.timedelta(span.days, span.seconds)),
    "duration[ms]": spans.map(lambda span: datetime.timedelta(span.days, milliseconds=span.seconds)),
    "duration[us]": spans,
    "null": st.none(),
}
LEAVES = [(Value(dtype), values) for dtype, values in VALUES.items()]
LEAVES += [(Json(), json_values), (ClassLabel(names=["a", "b"]), st.integers(-1, 1))]


def nestings(feature, values):
    values = st.none() | values
    items = st.lists(values, max_size=2)
    return {
        "plain": (feature, values),
        "list": (List(feature), items),
        "pair": (List(feature, 2), st.lists(values, min_size=2, max_size=2)),
        "deep": (LargeList({"a": List(feature)}), st.lists(st.fixed_dictionaries({"a": items}), max_size=2)),
    }


@pytest.mark.parametrize(("feature", "values"), LEAVES, ids=[repr(feature) for feature, _ in LEAVES])
@settings(max_examples=10)
@given(data=st.data(), lines=st.booleans())
def test_rows_of_any_feature_come_back_as_they_were(feature, values, data, lines):
    columns = nestings(feature, values)
    features = Features({name: inner for name, (inner, _) in columns.items()})
    row = st.fixed_dictionaries({name: st.none() | inner for name, (_, inner) in columns.items()})
    dataset = Dataset.from_list([*data.draw(st.lists(row, min_size=1, max_size=4)), dict.fromkeys(features)], features)
    with tempfile.TemporaryDirectory() as folder:
        dataset.to_json(path := Path(folder, "rows"), lines=lines, batch_size=2)
        stream = load_dataset("json", data_files=path, features=dataset.features, streaming=True)["train"]
        assert repr(list(stream)) == repr(dataset.to_list())


@pytest.mark.parametrize(
    ("dtype", "text", "value"),
    [
        *((f"timestamp[{unit}]", "1683331200000", DAY) for unit in ("s", "ms", "us", "ns")),
        ("timestamp[s]", "1683331200", DAY),
        ("timestamp[us]", "1683331200000000", DAY),
        ("timestamp[ns]", "1683331200000000000", DAY),
        ("timestamp[us]", '"2023-05-06"', DAY),
        ("date32", "1683331200000", DAY.date()),
        ("date32", '"2023-05-06"', DAY.date()),
        ("duration[s]", "5", datetime.timedelta(seconds=5)),
        ("duration[us]", '"P1DT0H1M5.5S"', datetime.timedelta(1, 65.5)),
    ],
)
def test_an_instant_is_read_from_milliseconds_its_own_unit_or_text(load, dtype, text, value):
    assert load("json", f'{{"v": {text}}}', features=Features(v=Value(dtype)))[0] == {"v": value}


@pytest.mark.parametrize("dtype", ["timestamp[s]", "date32"])
def test_milliseconds_that_a_feature_would_drop_are_refused(load, dtype):
    with pytest.raises(DataFileError, match=r"line 1.*does not fit"):
        load("json", '{"v": 1683331200500}', features=Features(v=Value(dtype)))


def test_a_column_is_written_as_text_only_if_milliseconds_would_lose_something():
    dataset = Dataset.from_dict({"whole": [DAY, DAY], "fine": [DAY, DAY.replace(microsecond=1)]})
    dataset.to_json(written := io.BytesIO(), batch_size=1)
    assert written.getvalue().splitlines()[0] == b'{"whole":1683331200000,"fine":"2023-05-06T00:00:00"}'


def test_writing_null_for_nan_or_infinity_is_announced_once():
    with pytest.warns(UserWarning, match="written as null.*to_parquet") as caught:
        Dataset.from_dict({"x": [float("inf"), float("nan")]}).to_json(io.BytesIO(), batch_size=1)
    assert len(caught) == 1
