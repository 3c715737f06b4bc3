"""Inferred and cast types against the installed Hugging Face datasets, wherever it loses nothing."""

from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import datasets
import numpy as np
import pyarrow as pa
import pytest
from datasets import ClassLabel, Image, Json, LargeList, List, Value

from parmap import SchemaError
from parmap.table.convert.casting import cast_array
from parmap.table.convert.decode import to_python
from parmap.table.convert.encode import encode_column, infer
from parmap.table.convert.unify import conform, resolve
from parmap.table.features import arrow_type, as_feature

pytestmark = pytest.mark.filterwarnings("ignore:Column .* stored as Json")


def hf_column(column, values, feature=None):
    return datasets.Dataset.from_dict({column: values}, feature and datasets.Features({column: feature}))


@pytest.mark.parametrize(
    ("column", "previous", "values"),
    [
        ("x", None, [None, None]),
        ("x", None, [1, 2.5]),
        ("x", None, [[], [None, 1]]),
        ("x", None, [(1, 2), (3,)]),
        ("x", None, [b"a", None]),
        ("x", None, [date(2020, 1, 1), None]),
        ("x", None, [datetime(2020, 1, 1, tzinfo=UTC), None]),
        ("x", None, [time(1), None]),
        ("x", None, [timedelta(1), None]),
        ("x", None, [Decimal("1.25"), Decimal("100")]),
        ("x", None, [Decimal("0.001"), None]),
        ("x", None, [np.float32(0.5), np.float32(1)]),
        ("x", None, [np.ones((2, 2), "u1"), np.ones((1, 3), "u1")]),
        ("x", None, [[{"role": "user", "content": "hi"}], []]),
        ("x", None, [[{"role": "user"}], [{"role": "tool", "name": "f"}]]),
        ("x", None, [{"a": 1, "b": {"c": 1}}, {"a": 2, "b": {"d": 1}}]),
        ("x", None, [{}, {}]),
        ("x", None, [1, "a"]),
        ("x", None, [[1], {"a": 1}]),
        ("input_ids", None, [[1, 2], [3]]),
        ("input_ids", None, [[[1]], [[2]]]),
        ("input_ids", None, [[[[1]]], [[[2]]]]),
        ("input_ids", None, [[1], [2**40]]),
        ("input_ids", None, [np.ones(2, "i8"), np.ones(1, "i8")]),
        ("input_ids", None, [np.ones(2, "u2"), np.ones(1, "u2")]),
        ("attention_mask", None, [[True], [False]]),
        ("token_type_ids", None, [0, 1]),
        ("special_tokens_mask", None, [[0], [1]]),
        ("input_ids", List(Value("int64")), [[1], [2]]),
        ("input_ids", Value("string"), [[1], [2]]),
        ("x", Value("int32"), [1, 2]),
        ("x", Value("int8"), [1, 300]),
        ("x", Value("int64"), [0.5, 1.5]),
        ("x", Value("float64"), [1, 2]),
        ("x", Value("float64"), [np.float32(1), np.float32(2)]),
        ("x", Value("string"), [1, 2]),
        ("x", List(ClassLabel(2)), [[0, -100], [1]]),
        ("x", {"a": Value("int32")}, [{"a": 1, "b": 2}, {"a": 1, "b": 2}]),
        ("x", {"a": Value("int32"), "b": Value("int8")}, [{"b": 1, "a": 2}, {"b": 1, "a": 2}]),
        ("x", Json(), [{"a": 1}, {"a": 2}]),
        ("x", Image(decode=False), ["a.png", None]),
        ("x", datasets.Array2D((1, 2), "int8"), [[[1, 2]], [[3, 4]]]),
    ],
    ids=ascii,
)
def test_a_map_gives_the_feature_and_values_that_hf_gives(column, previous, values):
    source = hf_column(column, [None, None], previous) if previous else hf_column("other", [0, 0])
    theirs = source.map(lambda _, index: {column: values[index]}, with_indices=True)
    previous = previous and as_feature(previous)
    piece = infer(values, column=column, previous=previous)
    feature = resolve(piece.stats, column=column, previous=previous)
    assert repr(feature) == repr(theirs.features[column])
    assert to_python(conform(piece, feature), feature) == theirs[column][:]


@pytest.mark.parametrize(
    ("values", "source", "target"),
    [
        ([1, None], None, Value("float32")),
        ([1.0, None], None, Value("uint8")),
        ([0.1], None, Value("float16")),
        ([0, 1], None, Value("bool")),
        ([True], None, Value("int8")),
        ([1, None], None, Value("string")),
        ([1.5], None, Value("large_string")),
        (["007", None], None, Value("int64")),
        (["é"], None, Value("binary")),
        (["2020-01-02"], None, Value("timestamp[s]")),
        ([date(2020, 1, 2)], None, Value("timestamp[ms]")),
        ([None], None, List(Value("int8"))),
        (["b", None, "a"], None, ClassLabel(names=["a", "b"])),
        ([1, -1], None, ClassLabel(2)),
        ([1], ClassLabel(names=["a", "b"]), Value("string")),
        ([1], ClassLabel(names=["a", "b"]), ClassLabel(names=["c", "d"])),
        ([[1, 2], None], None, List(Value("int8"), 2)),
        ([[1, 2], None], List(Value("int8"), 2), LargeList(Value("float64"))),
        ([{"a": 1}, None], None, {"b": Value("string"), "a": Value("int8")}),
        ([{"a": [1]}, None], None, Json()),
        (['{"a": 1}', None], None, Json()),
        (["plain"], None, Json()),
        (["a.png", None], None, Image(decode=False)),
        ([b"data"], None, Image(decode=False)),
        ([{"path": "a.png"}], None, Image(decode=False)),
    ],
    ids=ascii,
)
def test_a_cast_gives_what_hf_gives(values, source, target):
    theirs = hf_column("x", values, source).cast_column("x", target)["x"][:]
    array, source = encode_column([None, *values], column="x", feature=source)
    cast = cast_array(array[1:], source, as_feature(target), column="x")
    assert cast.type == arrow_type(as_feature(target))
    assert repr(to_python(cast, as_feature(target))) == repr(theirs)


def test_json_is_cast_by_its_values():
    array, source = encode_column([{"a": 1}, {"b": [2]}, None], column="x")
    target = as_feature({"a": Value("int8"), "b": List(Value("float32"))})
    expected = [{"a": 1, "b": None}, {"a": None, "b": [2.0]}, None]
    assert cast_array(array, source, target, column="x").to_pylist() == expected


def test_a_failed_cast_names_the_row_across_chunks():
    array = pa.chunked_array([[["1"], ["2", "3"]], [None, ["4", "five"], ["six"]]])
    source, target = as_feature(List(Value("string"))), as_feature(List(Value("int8")))
    with pytest.raises(SchemaError, match=r"Column 'x' at x\[\*\], row 3: 'five' does not fit Value\('int8'\)"):
        cast_array(array, source, target, column="x")
