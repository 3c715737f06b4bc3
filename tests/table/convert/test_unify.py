"""What a function returned is what is read back, however the column was cut."""

import json
import pickle
import warnings
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from functools import reduce
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from parmap import Audio, ClassLabel, Json, LargeList, List, SchemaError, Value
from parmap.table.convert.decode import to_python
from parmap.table.convert.encode import encode, infer, stored
from parmap.table.convert.type_stats import NO_STATS, TypeStats, merge_stats
from parmap.table.convert.unify import TypedArray, conform, conforms, resolve
from parmap.table.features import arrow_type

pytestmark = pytest.mark.filterwarnings("ignore:Column .* stored as Json")

INT, FLOAT, TEXT = Value("int64"), Value("float64"), Value("string")


def through_files(piece):
    table = pa.Table.from_arrays([piece.array], ["x"])
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    stats = TypeStats.from_json(json.loads(json.dumps(piece.stats.to_json())))
    assert stats == piece.stats == pickle.loads(pickle.dumps(stats))
    assert stats.to_json() == piece.stats.to_json()
    return TypedArray(pa.ipc.open_stream(sink.getvalue()).read_all()["x"], stats)


def pieces_of(values, cuts, column="x", previous=None):
    return [
        infer(values[start:stop], column=column, row_of=start.__add__, previous=previous)
        for start, stop in pairwise([0, *sorted(cuts), len(values)])
    ]


def finish(pieces, column="x", **keywords):
    pieces = list(map(through_files, pieces))
    feature = resolve(
        reduce(merge_stats, [piece.stats for piece in reversed(pieces)], NO_STATS), column=column, **keywords
    )
    values = []
    for piece in pieces:
        array = conform(piece, feature)
        array.validate(full=True)
        assert array.type == arrow_type(feature)
        assert not conforms(piece.stats, feature) or array is piece.array
        values += to_python(array, feature)
    return feature, values


def spelled(value):
    """Tell 1 from 1.0 from True, and let NaN equal itself."""
    if isinstance(value, dict):
        return {key: spelled(inner) for key, inner in value.items()}
    return list(map(spelled, value)) if isinstance(value, list) else repr(value)


def every_way(values, column="x", previous=None, **keywords):
    """Store a column whole, cut once at each place, and row by row. All must agree."""
    places = range(1, len(values))
    outcomes = [
        finish(pieces_of(values, cuts, column, previous), column, previous=previous, **keywords)
        for cuts in ([], places, *([place] for place in places))
    ]
    assert len({repr(feature) for feature, _ in outcomes}) == 1
    assert all(spelled(read) == spelled(outcomes[0][1]) for _, read in outcomes)
    return outcomes[0]


def expected_feature(values):
    """The merge_stats, as a plain recursion over all values at once."""
    values = [value for value in values if value is not None]
    types = set(map(type, values))
    ints = [value for value in values if type(value) is int]
    if types == {list}:
        return List(expected_feature([item for value in values for item in value]))
    if types == {dict} and values[0] and all(value.keys() == values[0].keys() for value in values):
        return {key: expected_feature([value[key] for value in values]) for key in values[0]}
    if types == {int} and min(ints) >= -(2**63) and max(ints) < 2**63:
        return INT
    if types == {int} and min(ints) >= 0 and max(ints) < 2**64:
        return Value("uint64")
    if types in ({float}, {int, float}) and all(abs(value) <= 2**53 for value in ints):
        return FLOAT
    return {(): Value("null"), (str,): TEXT, (bool,): Value("bool")}.get(tuple(types), Json())


def expected_value(value, feature):
    if value is None:
        return None
    if isinstance(feature, List | LargeList):
        return [expected_value(item, feature.feature) for item in value]
    if isinstance(feature, dict):
        return {key: expected_value(value[key], inner) for key, inner in feature.items()}
    return float(value) if isinstance(feature, Value) and "float" in feature.dtype else value


EDGES = [127, 128, 2**31, -(2**31) - 1, 2**53, 2**53 + 1, 2**63, -(2**63), 2**64]
INTS = st.integers(-3, 3) | st.sampled_from(EDGES)
FLOATS = st.sampled_from([0.0, -0.0, 1.0, 1.5, 0.1, 1e300, float("nan"), float("inf")])
TEXTS = st.sampled_from(["", "a", "1", "null", '{"a": 1}', "é\0", "😀"])
ANYTHING = st.recursive(
    st.none() | st.booleans() | INTS | FLOATS | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("ab"), inner, max_size=2),
    max_leaves=5,
)
# Random values are nearly always Json at the top, so most columns draw all their values from one shape.
LEAVES = [INTS, FLOATS, TEXTS, st.booleans(), st.integers(-3, 3), st.integers(0, 3) | FLOATS, ANYTHING]
SHAPES = st.recursive(
    st.integers(0, len(LEAVES) - 1).map(lambda index: LEAVES[index]),
    lambda inner: (
        inner.map(lambda shape: shape | st.none())
        | inner.map(lambda shape: st.lists(shape, max_size=3))
        | st.tuples(inner, inner).map(lambda pair: st.fixed_dictionaries({"a": pair[0], "b": pair[1]}))
    ),
    max_leaves=4,
)
COLUMNS = SHAPES.flatmap(lambda shape: st.lists(shape, min_size=1, max_size=6))
CUTS = st.lists(st.integers(0, 6), max_size=4)


def narrowed(feature):
    if isinstance(feature, List):
        return LargeList(narrowed(feature.feature))
    if isinstance(feature, dict):
        return {key: narrowed(inner) for key, inner in reversed(feature.items())}
    return {"int64": Value("int8"), "float64": Value("float32")}.get(getattr(feature, "dtype", ""), feature)


@settings(max_examples=400)
@given(COLUMNS, st.lists(ANYTHING, max_size=1), CUTS)
def test_any_chunking_gives_the_feature_and_values_of_a_plain_loop(values, stray, cuts):
    values = values + stray
    feature, read = finish(pieces_of(values, cuts))
    assert repr(feature) == repr(expected_feature(values))
    assert spelled(read) == spelled([expected_value(value, feature) for value in values])


@settings(max_examples=300)
@given(COLUMNS, st.lists(ANYTHING, max_size=1), CUTS, st.sampled_from(["input_ids", "attention_mask", None]))
def test_a_likely_type_that_another_chunk_rules_out_loses_nothing(values, stray, cuts, token_column):
    previous = None if token_column else narrowed(expected_feature(values[:2]))
    column, values = token_column or "x", values + stray
    whole = finish(pieces_of(values, [], column, previous), column, previous=previous)
    feature, read = finish(pieces_of(values, cuts, column, previous), column, previous=previous)
    assert repr(feature) == repr(whole[0])
    assert spelled(read) == spelled([expected_value(value, feature) for value in values])


@settings(max_examples=200)
@given(COLUMNS, st.lists(ANYTHING, min_size=1, max_size=2))
def test_kept_rows_count_the_same_from_arrow_as_from_python(old, new):
    previous, kept = finish(pieces_of(old, []))
    changed = infer(new, column="x", row_of=len(kept).__add__, previous=previous)
    from_arrow = finish([stored(conform(pieces_of(old, [])[0], previous), previous), changed], previous=previous)
    from_python = finish(pieces_of(kept + new, [], previous=previous), previous=previous)
    assert repr(from_arrow[0]) == repr(from_python[0])
    assert spelled(from_arrow[1]) == spelled(from_python[1])


@settings(max_examples=100)
@given(COLUMNS, COLUMNS, COLUMNS)
def test_join_is_associative_and_commutative(first, second, third):
    a, b, c = (infer(v, column="x", row_of=(10 * n).__add__).stats for n, v in enumerate([first, second, third]))
    merged = [merge_stats(merge_stats(a, b), c), merge_stats(a, merge_stats(b, c)), merge_stats(c, merge_stats(b, a))]
    assert len({json.dumps(stats.to_json()) for stats in merged}) == 1  # the order of keys counts
    assert merge_stats(a, NO_STATS) == a


@pytest.mark.parametrize(
    ("values", "feature"),
    [
        ([1, 1.5, "a"], Json()),
        ([2**53 + 1, 1.5], Json()),
        ([True, 1], Json()),
        ([1.5, True], Json()),
        ([{"a": 1}, {"a": 1, "b": None}], Json()),
        ([{}, {}], Json()),
        ([float("nan"), "a", float("-inf")], Json()),
        ([10**40, 1], Json()),
        ([2**63, -1], Json()),
        (["a", "b\ud83d", None], Json()),
        (["123", "true", 5], Json()),
        ([2**63, 1], Value("uint64")),
        ([[], None, [1]], List(INT)),
        ([[1], ["a"]], List(Json())),
        ([{"a": None, "b": 1}, None, {"b": "x", "a": [2]}], {"a": List(INT), "b": Json()}),
        ([b"a", None, b""], Value("binary")),
        ([date(1, 1, 1), None, date(2020, 2, 29)], Value("date32")),
        ([datetime(1, 1, 1), None, datetime(9999, 1, 1, 0, 0, 0, 1)], Value("timestamp[us]")),
        ([time(1, 2, 3, 4), None], Value("time64[us]")),
        ([timedelta(days=-1, microseconds=1), None], Value("duration[us]")),
        ([datetime(2020, 1, 1, tzinfo=timezone(-timedelta(minutes=90)))], Value("timestamp[us, tz=-01:30]")),
        ([Decimal("-100.25"), None, Decimal("0.50")], Value("decimal128(5, 2)")),
        ([Decimal("1" * 50)], Value("decimal256(50, 0)")),
    ],
    ids=ascii,
)
def test_values_come_back_with_their_types(values, feature):
    found, read = every_way(values)
    assert (found, spelled(read)) == (feature, spelled(values))


@pytest.mark.parametrize(
    ("values", "feature"),
    [
        ([1, None, 1.5], FLOAT),
        ([np.int8(1), np.uint8(200)], Value("int16")),
        ([np.int32(1), 2], INT),
        ([np.uint64(1), -1], INT),
        ([np.float32(0.5), 0.1], FLOAT),
        ([np.float32(0.5), 3], Value("float32")),
        ([np.float32(0.5), 2**24 + 1], FLOAT),
        ([Decimal("100"), Decimal("0.125")], Value("decimal128(6, 3)")),
        (
            [datetime(2020, 1, 1, tzinfo=UTC), datetime(2020, 1, 1, tzinfo=timezone(timedelta(hours=2)))],
            Value("timestamp[us, tz=UTC]"),
        ),
    ],
    ids=ascii,
)
def test_related_types_widen_to_one_that_holds_both(values, feature):
    assert every_way(values) == (feature, values)


def test_an_empty_numpy_array_gives_its_dtype_only_where_no_value_does():
    assert every_way([np.array([]), [1]]) == (List(INT), [[], [1]])
    assert every_way([np.zeros((0, 3), "f4"), None, []]) == (List(List(Value("float32"))), [[], None, []])


@pytest.mark.parametrize(
    ("previous", "values", "feature"),
    [
        (Value("int8"), [1, 127], Value("int8")),
        (Value("int8"), [1, 128], INT),
        (INT, [1.0, 2.0], FLOAT),
        (INT, [True, False], Value("bool")),
        (FLOAT, [1, 2], FLOAT),
        (FLOAT, [1, 2**53 + 1], INT),
        (Value("float32"), [0.5, float("inf")], Value("float32")),
        (Value("float32"), [0.5, 0.1], FLOAT),
        (TEXT, [1, 2], INT),
        (TEXT, [None, None], TEXT),
        (Value("large_string"), ["a", None], Value("large_string")),
        (ClassLabel(2), [0, 1, -1, -100], ClassLabel(2)),
        (ClassLabel(2), [0, 2], INT),
        (ClassLabel(2), ["0", "1"], TEXT),
        (List(INT, 2), [[1, 2], None, [3, 4]], List(INT, 2)),
        (List(INT, 2), [[1, 2], [3]], List(INT)),
        (Json(), ["1", "a"], Json()),
        (Json(), [None, b"a"], Value("binary")),
        ({"a": INT, "b": INT}, [{"a": 1, "b": 2}, {"a": 1}], Json()),
        ({"a": Json(), "b": INT}, [{"a": "1", "b": 2}, {"a": "x", "b": 0.5}], {"a": TEXT, "b": FLOAT}),
        (Value("timestamp[s]"), [datetime(2020, 1, 1), None], Value("timestamp[s]")),
        (Value("timestamp[s]"), [datetime(2020, 1, 1), datetime(2020, 1, 1, 0, 0, 0, 5)], Value("timestamp[us]")),
        (Value("timestamp[ns]"), [datetime(2020, 1, 1), datetime(9000, 1, 1)], Value("timestamp[us]")),
        (Value("date32"), [datetime(2020, 1, 1, 12)], Value("timestamp[us]")),
        (Value("decimal128(4, 2)"), [Decimal("1.5"), Decimal("10")], Value("decimal128(4, 2)")),
        (Value("decimal128(4, 2)"), [Decimal("1.5"), Decimal("100")], Value("decimal128(4, 1)")),
        (Value("decimal128(4, 2)"), [Decimal("1.2500"), Decimal("0.000")], Value("decimal128(4, 2)")),
        (Value("decimal128(4, 2)"), [Decimal("1.2500"), Decimal("0.001")], Value("decimal128(5, 4)")),
        (Value("fixed_size_binary[2]"), [b"ab", None], Value("fixed_size_binary[2]")),
        (Value("fixed_size_binary[2]"), [b"ab", b"c"], Value("binary")),
        (Audio(), [1.5, 2.5], FLOAT),
    ],
    ids=ascii,
)
def test_an_overwritten_column_keeps_its_feature_only_if_every_value_fits(previous, values, feature):
    assert every_way(values, previous=previous) == (feature, values)


def test_token_columns_are_narrow_only_where_all_values_fit():
    assert every_way([[1], [], [2**31 - 1]], "input_ids")[0] == List(Value("int32"))
    assert every_way([[1], [2**31]], "input_ids") == (List(INT), [[1], [2**31]])
    assert every_way([[[1]], [[0]]], "attention_mask")[0] == List(List(Value("int8")))
    assert every_way([[1], [0.5]], "attention_mask")[0] == List(FLOAT)
    piece = infer([[1]], column="input_ids", token_widths=False)
    assert resolve(piece.stats, column="input_ids", token_widths=False) == List(INT)


def test_a_piece_is_already_in_the_likely_type():
    assert conforms(infer([[1, 2]], column="input_ids").stats, List(Value("int32")))
    assert conforms(infer([None], column="x", previous=TEXT).stats, TEXT)
    assert not conforms(infer(["1"], column="x").stats, Json())


@pytest.mark.parametrize(
    "values",
    [
        ["a", b"b"],
        [date(2020, 1, 1), datetime(2020, 1, 1, 12)],
        [datetime(2020, 1, 1), 5],
        [datetime(2020, 1, 1), datetime(2020, 1, 1, tzinfo=UTC)],
        [Decimal(1), 1.5],
        [[1], [b"a"]],
    ],
    ids=ascii,
)
@pytest.mark.parametrize("cuts", [[], [1]])
def test_values_that_nothing_holds_together_name_both_rows(values, cuts):
    with pytest.raises(SchemaError, match=r"Column 'x'.* mixes .*\(row 0\) and .*\(row 1\)"):
        finish(pieces_of(values, cuts))


@pytest.mark.parametrize("cuts", [[], [1, 2, 3]])
def test_mixed_kinds_warn_once_with_the_field_and_a_row_of_each(cuts):
    values = [None, {"a": []}, {"a": [1, 2]}, {"a": [None, "x"]}]
    with pytest.warns(UserWarning, match=r"x\['a'\]\[\*\] mixes int \(row 2\) and str \(row 3\)") as caught:
        finish(pieces_of(values, cuts))
    assert [warning.filename for warning in caught] == [__file__]
    with pytest.raises(SchemaError, match=r"mixes int \(row 2\) and str \(row 3\).*use_json"):
        finish(pieces_of(values, cuts), on_mixed_types=None)


@pytest.mark.parametrize("previous", [None, {"a": Value("int8"), "b": INT}])
@pytest.mark.parametrize("cuts", [[], [2], [1, 2]])
def test_the_order_of_keys_does_not_depend_on_chunks(cuts, previous):
    def keys(values):
        read = finish(pieces_of(values, cuts, previous=previous), previous=previous)[1]
        assert read == values
        return ["".join(value) for value in read]

    assert keys([{"a": 1, "b": 2}, {"b": 3, "a": 4}, {"c": 5}]) == ["ab", "ba", "c"]
    assert keys([{"a": 1, "b": 2}, {"b": 3, "a": 4}, {"b": 5, "a": 6}]) == ["ab"] * 3


def test_differing_keys_give_no_warning():
    with warnings.catch_warnings(action="error"):
        assert every_way([{"a": 1}, {"b": 1}, {"b": "x"}])[0] == Json()


@pytest.mark.parametrize("extra", ["text", b"bytes"])
def test_without_json_missing_keys_become_none(extra):
    feature, read = every_way([{"a": 1}, None, {"b": extra}, {"a": 0.5}, {}], on_mixed_types=None)
    assert list(feature) == ["a", "b"]
    assert read == [{"a": 1, "b": None}, None, {"a": None, "b": extra}, {"a": 0.5, "b": None}, {"a": None, "b": None}]


@pytest.mark.parametrize("cuts", [[], [1]])
def test_differing_keys_around_bytes_point_to_the_way_out(cuts):
    with pytest.raises(SchemaError, match=r"bytes in row 1.*on_mixed_types=None"):
        finish(pieces_of([{"a": 1}, {"b": b""}], cuts))


def test_dicts_with_very_many_keys_keep_a_small_kind():
    counts = [{f"word{row}-{n}": n for n in range(2000)} for row in range(3)]
    for cuts in ([], [1, 2]):
        pieces = pieces_of(counts, cuts)
        stats = reduce(merge_stats, [piece.stats for piece in pieces])
        assert stats.node.fields is None
        assert resolve(stats, column="x") == Json()
        assert [row for piece in pieces for row in to_python(conform(piece, Json()), Json())] == counts


def test_parts_with_features_keep_them_or_widen():
    def joined(*parts):
        return finish([stored(encode(values, feature, column="x"), feature) for feature, values in parts])

    assert joined((ClassLabel(3), [1]), (ClassLabel(3), [2]), (Value("null"), [None])) == (ClassLabel(3), [1, 2, None])
    assert joined((Value("int8"), [1]), (Value("int32"), [2])) == (Value("int32"), [1, 2])
    assert joined((Value("int8"), [1]), (Value("float32"), [0.5])) == (Value("float32"), [1, 0.5])
    assert joined((TEXT, [None]), (INT, [1])) == (INT, [None, 1])
    assert joined((Json(), [[1]]), (TEXT, ["1"])) == (Json(), [[1], "1"])
    with pytest.raises(SchemaError, match="class labels with different names"):
        joined((ClassLabel(names=["a", "b"]), [0]), (ClassLabel(names=["b", "a"]), [0]))


def test_an_unknown_on_mixed_types_is_refused():
    with pytest.raises(ValueError, match="use_json"):
        resolve(NO_STATS, column="x", on_mixed_types="json")
