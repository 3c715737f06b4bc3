"""Columns that hold the same values in different layouts can be put together."""

from datetime import date
from decimal import Decimal

import pytest

from parmap import (
    ClassLabel,
    Dataset,
    Image,
    Json,
    LargeList,
    List,
    SchemaError,
    Value,
    concatenate_datasets,
    interleave_datasets,
    load_from_disk,
)

INT, TEXT, LARGE_TEXT, LABEL = Value("int8"), Value("string"), Value("large_string"), ClassLabel(names=["a", "b"])
FILE = Image(decode=False)
PAIRS = [
    (TEXT, LARGE_TEXT, LARGE_TEXT, "a"),
    (TEXT, Value("string_view"), LARGE_TEXT, "a"),
    (Value("binary_view"), Value("large_binary"), Value("large_binary"), b"a"),
    (Value("fixed_size_binary[2]"), Value("binary"), Value("binary"), b"ab"),
    (Value("date32"), Value("date64"), Value("date64"), date(2024, 1, 31)),
    (Value("decimal128(3, 2)"), Value("decimal256(40, 2)"), Value("decimal256(40, 2)"), Decimal("1.25")),
    (List(INT), LargeList(INT), LargeList(INT), [1, None]),
    (List(INT, 2), List(INT), List(INT), [1, 2]),
    (List(INT, 2), LargeList(INT), LargeList(INT), [1, 2]),
    (List(LARGE_TEXT), LargeList(TEXT), LargeList(LARGE_TEXT), ["a"]),
    (List(LABEL), LargeList(LABEL), LargeList(LABEL), [1, -1]),
    (List(Json()), LargeList(Json()), LargeList(Json()), [{"a": 1}, "text", 2]),
    (List(FILE), LargeList(FILE), LargeList(FILE), [{"bytes": b"x", "path": "a.png"}]),
]


def nested(feature):
    return {"top": feature, "deep": List({"field": feature, "n": INT})}


@pytest.mark.parametrize(("one", "other", "joint", "value"), PAIRS, ids=repr)
def test_two_layouts_join_in_either_order_and_at_any_depth(one, other, joint, value, tmp_path):
    rows = [{"top": value, "deep": [{"field": value, "n": 1}, None]}, {"top": None, "deep": None}]
    Dataset.from_list(rows, nested(one)).save_to_disk(tmp_path / "one")
    parts = [load_from_disk(tmp_path / "one"), Dataset.from_list(rows, nested(other))]
    for order in (parts, parts[::-1]):
        for sources in (order, [part.to_iterable_dataset() for part in order]):
            chained = concatenate_datasets(sources)
            mixed = interleave_datasets(sources, stopping_strategy="all_exhausted_without_replacement")
            assert chained.features == mixed.features == nested(joint)
            assert list(chained) == rows * 2
            assert list(mixed) == [rows[0], rows[0], rows[1], rows[1]]
            assert next(iter(chained.with_format("arrow").iter(4))).num_rows == 4


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (List(INT), LargeList(TEXT)),
        (List(INT, 1), List(INT, 2)),
        (TEXT, Value("large_binary")),
        (INT, Value("int64")),
        (Value("decimal128(3, 2)"), Value("decimal128(3, 1)")),
    ],
    ids=repr,
)
def test_other_values_are_refused_by_their_path(one, other):
    parts = [Dataset.from_list([{"a": {"b": None}}], {"a": {"b": feature}}) for feature in (one, other)]
    for sources in (parts, [part.to_iterable_dataset() for part in parts]):
        with pytest.raises(SchemaError, match=r"'a\.b.*cast_column"):
            concatenate_datasets(sources)
