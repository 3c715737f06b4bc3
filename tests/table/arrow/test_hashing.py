"""Rows have equal hashes exactly when their Python values are the same."""

from datetime import date, datetime, timedelta
from decimal import Decimal

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from parmap.table.arrow import hashing
from parmap.table.arrow.hashing import row_hashes

# Few and similar values, so that rows often agree or nearly agree. Each kind comes with its layouts.
LEAVES = [
    ([0, 1, -1], [pa.int8(), pa.int32(), pa.int64()]),
    ([0, 1, 2**64 - 1], [pa.uint64()]),
    ([0.0, -0.0, 1.0, float("nan")], [pa.float32(), pa.float64()]),
    ([False, True], [pa.bool_()]),
    (["", "a", "ab", "b", "é" * 9], [pa.string(), pa.large_string(), pa.string_view()]),
    ([b"", b"a", b"ab"], [pa.binary(), pa.large_binary(), pa.binary_view()]),
    ([b"ab", b"ba"], [pa.binary(2), pa.binary()]),
    ([Decimal("0.0"), Decimal("0.1")], [pa.decimal128(5, 1)]),
    ([date(1970, 1, 1), date(1970, 1, 2)], [pa.date32()]),
    ([datetime(1970, 1, 1), datetime(1970, 1, 1, 0, 0, 1)], [pa.timestamp("s")]),
    ([timedelta(0), timedelta(seconds=1)], [pa.duration("s")]),
]


@st.composite
def kinds(draw, depth=2):
    """Return a strategy for values, and one for the types that can hold them."""
    shape = draw(st.sampled_from(["leaf", "list", "struct"] if depth else ["leaf"]))
    if shape == "leaf":
        values, types = map(st.sampled_from, draw(st.sampled_from(LEAVES)))
    elif shape == "list":
        items, item_types = draw(kinds(depth - 1))
        values, types = st.lists(items, max_size=2), item_types.map(pa.list_) | item_types.map(pa.large_list)
    else:
        fields = {name: draw(kinds(depth - 1)) for name in draw(st.sampled_from(["a", "b", "ab", "ba"]))}
        values = st.tuples(*(kind[0] for kind in fields.values())).map(lambda row: dict(zip(fields, row, strict=True)))
        types = st.tuples(*(kind[1] for kind in fields.values())).map(
            lambda row: pa.struct(list(zip(fields, row, strict=True)))
        )
    return values | st.none(), types


def hashes(*columns):
    return [row.tobytes() for row in row_hashes(columns)]


@given(st.data())
def test_hashes_are_equal_exactly_where_the_values_are(data):
    seen = set()
    for _ in range(2):
        columns = data.draw(st.lists(kinds(), min_size=1, max_size=2))
        rows = data.draw(st.lists(st.tuples(*(values for values, _ in columns)), min_size=2, max_size=6))
        for skip in (0, 1):
            arrays = [pa.array([row[i] for row in rows], data.draw(types)) for i, (_, types) in enumerate(columns)]
            cut = data.draw(st.integers(skip, len(rows)))
            found = hashes(*(pa.chunked_array([array[skip:cut], array[cut:]]) for array in arrays))
            seen |= set(zip(map(repr, rows[skip:]), found, strict=True))
    assert len(seen) == len({values for values, _ in seen}) == len({found for _, found in seen})


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (pa.array(["a", None, "b", "a"]), pa.array(["a", None, "b", "a"]).dictionary_encode()),
        (pa.array([[1, 2], None, [3, 4]]), pa.array([[1, 2], None, [3, 4]], pa.list_(pa.int8(), 2))),
        (pa.array([[1, 2], None, []]), pa.array([[1, 2], None, []], pa.list_view(pa.int8()))),
        (pa.array([7, 7, 8]), pa.RunEndEncodedArray.from_arrays([2, 3], [7, 8])),
        (pa.nulls(2), pa.nulls(2, pa.string())),
    ],
)
def test_other_layouts_of_the_same_values_have_the_same_hashes(one, other):
    assert hashes(one) == hashes(other)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (pa.array([0], pa.timestamp("s")), pa.array([0], pa.timestamp("s", "+01:00"))),
        (pa.array([1], pa.timestamp("s")), pa.array([1], pa.timestamp("ms"))),
        (pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int8())), pa.array([[{"key": "k", "value": 1}]])),
        (pa.array([b"x" * 16]), pa.array([b"x" * 16], pa.uuid())),
        (pa.array([{}], pa.struct([])), pa.array([[]])),
    ],
)
def test_the_same_bits_with_another_meaning_have_another_hash(one, other):
    assert hashes(one) != hashes(other)


def test_working_in_pieces_changes_no_hash(monkeypatch):
    column = pa.array([list(range(n % 7)) if n % 5 else None for n in range(50)])
    whole = hashes(column)
    monkeypatch.setattr(hashing, "_ROWS_AT_ONCE", 16)
    monkeypatch.setattr(hashing, "_ITEMS_AT_ONCE", 3)
    assert hashes(column) == whole


def test_hashes_stay_those_that_stored_entries_hold():
    assert (
        hashes(pa.array(["é"]), pa.array([[1, -1]]), pa.array([{"a": 0.5}]))[0].hex()
        == "ab081a8220b7ef5b54ed3c93610bf66f"
    )
