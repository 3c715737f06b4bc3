import enum
from collections import OrderedDict, UserDict, defaultdict, namedtuple
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pytest

from parmap import ClassLabel, Image, Json, LargeList, List, SchemaError, Value
from parmap.table.arrow import arrays
from parmap.table.convert.casting import cast_array
from parmap.table.convert.decode import to_python
from parmap.table.convert.encode import cast_typed, encode, encode_column, infer
from parmap.table.convert.unify import conform, resolve

pytestmark = pytest.mark.filterwarnings("ignore:Column .* stored as Json")

INT, FLOAT, TEXT = Value("int64"), Value("float64"), Value("string")
Point = namedtuple("Point", "x y")


class Level(enum.IntEnum):
    HIGH = 2


class Color(str, enum.Enum):  # noqa: UP042 (its str() is "Color.RED", which must not be what is stored)
    RED = "red"


class Plain(enum.Enum):
    ONE = 1


def round_trip(values, feature=None):
    array, feature = encode_column(values, column="x", feature=feature)
    array.validate(full=True)
    return feature, to_python(array, feature)


@pytest.mark.parametrize(
    ("value", "feature", "read"),
    [
        (Level.HIGH, INT, 2),
        (Color.RED, TEXT, "red"),
        (np.str_("a"), TEXT, "a"),
        (np.bool_(True), Value("bool"), True),
        (np.float16(0.5), Value("float16"), 0.5),
        (np.array(3, "u1"), Value("uint8"), 3),
        (bytearray(b"a"), Value("binary"), b"a"),
        ((1, 2), List(INT), [1, 2]),
        (Point(1, 2), List(INT), [1, 2]),
        (range(2), List(INT), [0, 1]),
        pytest.param({"c", "a", "b"}, List(TEXT), ["a", "b", "c"], id="set"),
        (OrderedDict(a=1), {"a": INT}, {"a": 1}),
        (UserDict(a=[1]), {"a": List(INT)}, {"a": [1]}),
        ({Color.RED: 1}, {"red": INT}, {"red": 1}),
        (np.array(["a", "bc"]), List(TEXT), ["a", "bc"]),
        (np.array([1, "a"], object), List(Json()), [1, "a"]),
        (np.array([1, 2], ">i2"), List(Value("int16")), [1, 2]),
        (np.arange(4, dtype="i1").reshape(2, 2).T, List(List(Value("int8"))), [[0, 2], [1, 3]]),
        (np.ma.array([1, 2], mask=[0, 1]), List(INT), [1, None]),
        (pa.scalar(1), INT, 1),
    ],
    ids=ascii,
)
def test_other_containers_and_subclasses_are_stored_as_what_they_stand_for(value, feature, read):
    assert repr(round_trip([value, value])) == repr((feature, [read, read]))
    assert repr(round_trip([None, value])) == repr((feature, [None, read]))
    if not isinstance(read, bytes):
        assert repr(round_trip([{"a": value}, {}])) == repr((Json(), [{"a": read}, {}]))


def test_a_defaultdict_gains_no_keys():
    rows = [{"a": 1}, defaultdict(int, b=2)]
    assert round_trip(rows) == (Json(), [{"a": 1}, {"b": 2}])
    assert rows[1] == {"b": 2}


@pytest.mark.parametrize("first", [1, 1.5, True, "a"])
@pytest.mark.parametrize("other", [2, 2**40, 2.5, False, "", "b", None, [], [1]])
def test_a_fast_path_notices_one_value_of_another_type(first, other):
    values = [first] * 3 + [other] + [first]
    read = round_trip(values)[1]
    assert read == values
    assert {type(first), type(other)} == {int, float} or list(map(type, read)) == list(map(type, values))


def test_arrays_of_any_shape_keep_their_dtype():
    rng = np.random.default_rng(0)
    values = [rng.random(shape, "f4") for shape in [(2, 3, 1), (1, 0, 4), (0, 2, 2), (3, 1, 2)]]
    assert round_trip([*values, None]) == (List(List(List(Value("float32")))), [*(v.tolist() for v in values), None])
    batch = rng.integers(0, 9, (3, 2, 2), "u1")
    assert round_trip(batch) == (List(List(Value("uint8"))), batch.tolist())
    assert round_trip([np.ones(1, "f4"), np.ones(2, "f8"), [3]]) == (List(FLOAT), [[1], [1, 1], [3]])


GRID = np.arange(24, dtype=np.float32).reshape(4, 6)


@pytest.mark.parametrize(
    ("rows", "dtype"),
    [
        ([GRID[0], GRID[:, 1], GRID[1, ::-1], np.broadcast_to(GRID[2, 2], 3)], "float32"),
        ([GRID, np.asfortranarray(GRID), GRID.T, GRID[:0]], "float32"),
        ([GRID.T, GRID.T], "float32"),
        (list(GRID.astype(">f4")), "float32"),
        ([GRID[0], GRID[1].astype(">f4")], "float32"),
        ([GRID[0], GRID[1].astype(np.int32)], "float32"),
        ([GRID[0] > 2, None, GRID[1, :2] > 2], "bool"),
    ],
)
def test_arrays_are_stored_by_value_whatever_their_layout(rows, dtype):
    feature, read = round_trip(rows)
    assert repr(Value(dtype)) in repr(feature)
    assert read == [None if row is None else row.tolist() for row in rows]


def kept_as(values, dtype):
    piece = infer(values, column="x", previous=Value(dtype))
    return resolve(piece.stats, column="x", previous=Value(dtype)) == Value(dtype)


@pytest.mark.parametrize("wide", [np.float32, np.float64])
def test_a_narrow_float_column_is_kept_only_if_it_holds_each_value(wide):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    halves = np.append(halves[~np.isnan(halves)], np.nan).astype(wide)
    assert kept_as(halves, "float16")
    for stray in (2049, 65536, -1e38, 2**-25, 3 * 2**-25, 2**-140, 1 + 2**-11):
        values = np.insert(halves, 5, stray)
        assert not kept_as(values, "float16")
        assert kept_as(values.astype(np.float32).astype(wide), "float32")
    assert kept_as(np.insert(halves, 5, 0.1), "float32") == (wide is np.float32)


def test_a_later_change_to_an_array_does_not_reach_the_piece():
    buffer = np.zeros(3)
    piece = infer(buffer, column="x")
    buffer += 1
    assert piece.array.to_pylist() == [0, 0, 0]


def test_numpy_times_keep_their_unit():
    assert round_trip(np.array(["2020-01-02", "NaT"], "M8[D]")) == (Value("date32"), [date(2020, 1, 2), None])
    assert round_trip(np.array([1], "M8[ms]")) == (Value("timestamp[ms]"), [datetime(1970, 1, 1, 0, 0, 0, 1000)])
    assert round_trip([np.timedelta64(2, "h")]) == (Value("duration[s]"), [timedelta(hours=2)])


def test_a_named_time_zone_is_kept_through_a_repeated_hour():
    moments = [datetime(2020, 10, 25, 2, 30, tzinfo=ZoneInfo("Europe/Paris"), fold=fold) for fold in (0, 1)]
    feature, read = round_trip(moments)
    assert feature == Value("timestamp[us, tz=Europe/Paris]")
    assert [moment.isoformat() for moment in read] == [moment.isoformat() for moment in moments]


def test_tensors_keep_their_dtype():
    import torch

    weights = torch.ones(2, 2, requires_grad=True)
    assert round_trip(weights) == round_trip(list(weights)) == (List(Value("float32")), [[1, 1], [1, 1]])
    assert round_trip([torch.tensor(3, dtype=torch.int16)]) == (Value("int16"), [3])
    assert round_trip([[torch.tensor(0.5, dtype=torch.bfloat16)]]) == (List(Value("float32")), [[0.5]])


def test_pandas_values_are_stored_with_their_missing_ones():
    import pandas as pd

    assert round_trip(pd.Series([1, 2], [5, 3], "int8")) == (Value("int8"), [1, 2])
    assert round_trip(pd.Series([1, None], dtype="Int64")) == (INT, [1, None])
    assert round_trip(pd.Series(["a", None])) == round_trip(pd.Categorical(["a", None])) == (TEXT, ["a", None])
    assert round_trip([pd.NA, 1]) == (INT, [None, 1])
    assert round_trip([pd.DataFrame({"a": [1]})]) == ({"a": List(INT)}, [{"a": [1]}])
    fine = pd.Timestamp("2020-01-01 00:00:00.000000001")
    assert round_trip([fine, pd.NaT]) == (Value("timestamp[ns]"), [fine, None])
    assert round_trip([pd.Timedelta(-1)]) == (Value("duration[ns]"), [pd.Timedelta(-1)])


@pytest.mark.parametrize(
    ("array", "feature", "read"),
    [
        (pa.array([1, None], pa.int8()), Value("int8"), [1, None]),
        (pa.array(["a", None, "a"]).dictionary_encode(), TEXT, ["a", None, "a"]),
        (
            pa.DictionaryArray.from_arrays(pa.array([1, None], pa.uint32()), pa.array(["a", "b"], pa.string_view())),
            Value("string_view"),
            ["b", None],
        ),
        (pa.array(["[1]", None], Json.pa_type), Json(), [[1], None]),
        (pa.array([[1], None, [2, 3]], pa.list_view(pa.int64())), List(INT), [[1], None, [2, 3]]),
        (pa.array([[1], None, [2]], pa.list_(pa.int64(), 1))[1:], List(INT, 1), [None, [2]]),
        (pa.chunked_array([[[1]], [], [[2], None]], pa.large_list(pa.int64())), LargeList(INT), [[1], [2], None]),
        (
            pa.array([[("z", 0)], None, [("a", 1)]], pa.map_(pa.string(), pa.int64()))[1:],
            List({"key": TEXT, "value": INT}),
            [None, [{"key": "a", "value": 1}]],
        ),
        (pa.array([{"a": 1}], pa.struct([pa.field("a", pa.int64(), nullable=False)])), {"a": INT}, [{"a": 1}]),
    ],
    ids=lambda value: str(getattr(value, "type", "")),
)
def test_arrow_arrays_keep_their_type_in_its_plain_form(array, feature, read):
    assert round_trip(array) == (feature, read)


def test_an_arrow_array_over_a_column_keeps_the_feature_only_if_it_keeps_the_type():
    def over(previous, array):
        piece = infer(array, column="x", previous=previous)
        feature = resolve(piece.stats, column="x", previous=previous)
        return feature, to_python(conform(piece, feature), feature)

    assert over(ClassLabel(2), pa.array([1])) == (ClassLabel(2), [1])
    assert over(INT, pa.array([1], pa.int8())) == (Value("int8"), [1])
    assert over(Json(), pa.array(["[1]"], Json.pa_type)) == (Json(), [[1]])
    assert over(Json(), pa.array(["[1]"])) == (Json(), ["[1]"])
    file = {"bytes": b"", "path": "a.png"}
    assert over(Image(), pa.array([file])) == (Image(), [file])


def looped(times, *first):
    value = [*first]
    value += [value] * times
    return value


def family(size):
    parent = {"id": 0}
    parent["children"] = [{"id": n, "parent": parent} for n in range(size)]
    return parent


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (object(), "type object"),
        (1j, "type complex"),
        (Plain.ONE, r"\.value"),
        (Path("a"), "Make it a str"),
        (iter([]), "Make it a list"),
        ({1: "a"}, "key 1 is not a str"),
        ([{"a": [object()]}], r"x\[\*\]\['a'\]\[\*\]"),
        (Decimal("NaN"), "NaN"),
        (timedelta.max, "out of the range"),
        ("\ud83d" + "\ude00", "surrogate pair"),
        (looped(1), "contains itself"),
        (looped(40), "contains itself"),
        (looped(2, 1), "contains itself"),
        (looped(2, [1.5]), "contains itself"),
        (looped(2, ["a"]), "contains itself"),
        ([True, family(2)], "contains itself"),
        (family(900), "contains itself"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isascii() else "",
)
def test_a_value_that_fits_no_type_names_its_column_and_row(value, cause):
    with pytest.raises(SchemaError, match=r"Column 'x'.*, row 1,002: ") as caught:
        infer([None, None, value], column="x", row_of=(1000).__add__)
    assert caught.match(cause)


@pytest.mark.parametrize("values", ["abc", b"abc", {"a": 1}, {1}, 5, None, np.array(1)], ids=repr)
def test_a_single_value_is_not_taken_for_a_column(values):
    with pytest.raises(SchemaError, match="Column 'x' must be a list"):
        infer(values, column="x")


DECLARED = [
    (Value("int8"), [1, 2.0, "3", True, None], [1, 2, 3, 1, None]),
    (Value("float32"), [1, 0.1], [1, float(np.float32(0.1))]),
    (FLOAT, [2**70], [2.0**70]),
    (INT, [1, 2.0], [1, 2]),
    (TEXT, [1, "a", 2**70], ["1", "a", str(2**70)]),
    (ClassLabel(names=["no", "yes"]), ["yes", 0, None, -1], [1, 0, None, -1]),
    (List(ClassLabel(names=["no", "yes"])), [["yes"], [], None], [[1], [], None]),
    (List(INT, 2), [None, [1, 2]], [None, [1, 2]]),
    (List({"a": List(Value("string_view"))}, 1), [None, [{"a": [1, "b"]}]], [None, [{"a": ["1", "b"]}]]),
    ({"a": INT, "b": TEXT}, [{"a": 1}, {"b": "x"}, None], [{"a": 1, "b": None}, {"a": None, "b": "x"}, None]),
    (Json(), ['{"a": 1}', "plain", [1], None], [{"a": 1}, "plain", [1], None]),
    (Json(decode=False), [{"a": 1}, "[1]"], ['{"a":1}', "[1]"]),
    (Value("timestamp[s, tz=UTC]"), ["2020-01-01T00:00:00Z"], [datetime(2020, 1, 1, tzinfo=UTC)]),
]


@pytest.mark.parametrize(("feature", "values", "read"), DECLARED, ids=ascii)
def test_values_are_converted_to_a_declared_feature(feature, values, read):
    assert round_trip(values, feature) == (feature, read)
    assert [round_trip([value], feature)[1][0] for value in values] == read


@pytest.mark.parametrize("beside", [2.5, 7, "x", True])
def test_the_text_of_a_float_does_not_depend_on_its_neighbours(beside):
    values = [1.0, float("nan"), 1e-7, beside]
    alone = [encode([value], TEXT, column="x")[0].as_py() for value in values]
    assert alone[:3] == ["1", "nan", "1e-7"]
    assert encode(values, TEXT, column="x").to_pylist() == alone
    assert cast_typed(infer(values, column="x"), TEXT, column="x").to_pylist() == alone


def test_a_json_column_cast_to_text_keeps_the_spelling_of_its_numbers():
    assert cast_array(pa.array(["1.0", '"x"']), Json(), TEXT, column="x").to_pylist() == ["1.0", "x"]


def test_a_piece_is_cast_to_a_declared_feature():
    piece = infer([{"a": 1}, {"b": "yes"}], column="x")
    array = cast_typed(piece, {"a": FLOAT, "b": ClassLabel(names=["no", "yes"])}, column="x")
    assert array.to_pylist() == [{"a": 1.0, "b": None}, {"a": None, "b": 1}]


@pytest.mark.parametrize(
    ("feature", "good", "bad"),
    [
        (INT, 1, 1.5),
        (INT, 1.0, float("nan")),
        (INT, 1, 2**63),
        (INT, 1, 2**70),
        (INT, 1, "one"),
        (INT, 1, [1]),
        (Value("uint8"), 1, -1),
        (Value("bool"), 1, 2),
        (Value("float32"), 1.0, 1e300),
        (FLOAT, 1, 2**53 + 1),
        (Value("null"), None, 1),
        (TEXT, "a", "\ud83d"),
        (Value("date32"), datetime(2020, 1, 1), datetime(2020, 1, 1, 12)),
        (ClassLabel(names=["a"]), "a", "b"),
        (ClassLabel(names=["a"]), 0, 1),
        (List(TEXT), ["a"], "abc"),
        (List(TEXT), None, "abc"),
        (List(INT), [1, 2], [3, 4.5]),
        (List(INT, 2), [1, 2], [1]),
        ({"a": INT}, {"a": 1}, {"a": 1, "b": 2}),
        ({"a": INT}, None, {"a": 1, "b": 2}),
        (Json(), None, b"a"),
    ],
    ids=ascii,
)
def test_a_value_that_a_declared_feature_would_change_names_its_row(feature, good, bad):
    with pytest.raises(SchemaError, match=r"Column 'x'.*, row 12: "):
        encode([good, None, bad, good], feature, column="x", row_of=(10).__add__)


@pytest.mark.parametrize("value", ["é" * 20, b"x" * 40, list(range(40)), {"a": ["x" * 20] * 2}, {}], ids=type)
def test_a_chunk_past_the_reach_of_offsets_is_split(value, monkeypatch):
    values = [value, None] * 60
    feature = round_trip(values)[0]
    monkeypatch.setattr(arrays, "MAX_OFFSET", 100)
    assert round_trip(values) == round_trip(values, feature) == (feature, values)
    assert encode_column(values, column="x")[0].num_chunks > 1


def test_one_value_past_the_reach_of_offsets_needs_a_large_type(monkeypatch):
    monkeypatch.setattr(arrays, "MAX_OFFSET", 100)
    with pytest.raises(SchemaError, match=r"row 1: .*2 GiB.*large_string"):
        encode(["a", "b" * 200], TEXT, column="x")
    assert round_trip(["b" * 200], Value("large_string"))[1] == ["b" * 200]


def test_storing_and_reading_imports_no_pandas(run_script):
    run_script("""
        import sys
        from datetime import UTC, date, datetime, time, timedelta
        from decimal import Decimal
        import numpy as np
        from parmap import ClassLabel, List, Value
        from parmap.table.convert.decode import snapshot, to_python
        from parmap.table.convert.encode import encode, encode_column, stored

        def check(values):
            array, feature = encode_column(values, column="input_ids")
            stored(array, feature)
            snapshot(to_python(array, feature))

        for values in ([1, 2], [1, 1.5, None], ["é"], [True], [[1] * 20] * 20, [{"a": "x"}], [1, "a"], np.ones((2, 2))):
            check(values)
        assert "pyarrow.compute" not in sys.modules
        for value in (b"", date.today(), datetime.now(), datetime.now(UTC), time(), timedelta(), Decimal(1)):
            check([value, None])
        encode(["0", 1], ClassLabel(2), column="x")
        encode([None, ["1"]], List(Value("int8"), 1), column="x")
        assert not {"pandas", "torch", "datasets", "PIL", "soundfile"} & set(sys.modules)
    """)


def test_one_long_list_in_many_rows_is_no_cycle():
    shared = [[1, 2]] * 1000
    assert round_trip([shared] * 300) == (List(List(INT)), [shared] * 300)
