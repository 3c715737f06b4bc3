import sys
from datetime import date

import numpy as np
import PIL.Image
import pyarrow as pa
import pytest

from parmap import Audio, ClassLabel, Json, List, SchemaError, Value
from parmap.table.convert.decode import each_row, is_mutable, snapshot, to_python
from parmap.table.features import feature_from_arrow


@pytest.mark.parametrize(
    "array",
    [
        pa.array(range(40), pa.uint8()),
        pa.array([None, *range(40)]),
        pa.array([list(range(row, 60)) for row in range(40)], pa.list_(pa.float32())),
        pa.array([[None, *range(30)]] * 40),
        pa.array([None, list(range(40))] * 20, pa.large_list(pa.int64())),
        pa.array([list(range(row, row + 20)) for row in range(40)], pa.list_(pa.int8(), 20)),
        pa.array([[[1] * 20] * 20] * 40),
        pa.array([{"at": [10**9, None]}, None] * 20, pa.struct({"at": pa.list_(pa.timestamp("ms", "+05:30"))})),
    ],
    ids=lambda array: str(array.type),
)
def test_every_fast_path_gives_what_arrow_gives(array):
    feature = feature_from_arrow(array.type)
    for part in (array, array[7:], array[:0], pa.chunked_array([array[:20], array[20:]])):
        assert repr(to_python(part, feature)) == repr(part.to_pylist())


def test_json_is_parsed_at_any_depth_unless_decode_is_off():
    array = pa.array([{"a": ["1", None, '"x"']}, None, {"a": None}])
    assert to_python(array, {"a": List(Json())}) == [{"a": [1, None, "x"]}, None, {"a": None}]
    assert to_python(array, {"a": List(Json(decode=False))}) == array.to_pylist()


@pytest.mark.parametrize("text", ["{oops", "1,2", ""])
def test_text_that_is_not_json_is_not_misread(text):
    with pytest.raises(SchemaError, match="not JSON"):
        to_python(pa.array([text]), Json())


def test_only_containers_and_media_are_mutable():
    assert all(map(is_mutable, [List(Value("int8")), {"a": Value("int8")}, Json(), Audio(decode=False)]))
    assert not any(map(is_mutable, [Value("string"), ClassLabel(2), Json(decode=False)]))


@pytest.mark.parametrize("beside", [None, date(2020, 1, 1)])
@pytest.mark.parametrize("new", [1.0, True, 2, "1", None, [1], np.int64(1), lambda: 1], ids=type)
def test_a_snapshot_notices_a_change_at_any_depth(beside, new):
    values = [{"a": [[0, 1]], "b": beside}]
    before = snapshot(values)
    values[0]["a"][0][1] = new
    assert snapshot(values) != before


def nested(value, depth):
    return [nested(value, depth - 1)] if depth else value


CHANGES = {
    "a key is renamed": lambda row: row["chat"][0].update(body=row["chat"][0].pop("text")),
    "a key moves to the next dict": lambda row: row["chat"][1].update(text=row["chat"][0].pop("text")),
    "an item moves to the next list": lambda row: row["spans"][1].insert(0, row["spans"][0].pop()),
    "items swap": lambda row: row["spans"][0].reverse(),
    "an empty list is filled": lambda row: row["spans"][2].append(None),
    "an empty list becomes a dict": lambda row: row["spans"].__setitem__(2, {}),
    "a token becomes a float": lambda row: row["ids"].__setitem__(20, 20.0),
    "a token is dropped": lambda row: row["ids"].pop(),
    "children get their parent": lambda row: [message.update(parent=row) for message in row["chat"]],
    "a list holds itself": lambda row: row["spans"].extend([row["spans"]] * 2),
}


@pytest.mark.parametrize("depth", [0, 3, 9])
@pytest.mark.parametrize("first", ["chat", "ids"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_snapshot_notices_a_change_of_shape(change, first, depth):
    row = {"chat": [{"role": "a", "text": "b"}, {"name": "c"}], "spans": [["x", "y"], ["z"], []], "ids": [*range(40)]}
    values = nested([{first: row[first], **row}], depth)
    before = snapshot(values)
    assert snapshot(values) == before
    CHANGES[change](row)
    assert snapshot(values) != before


@pytest.mark.parametrize("new", [20.0, 21, None, np.int64(20)], ids=repr)
def test_a_snapshot_notices_one_token(new):
    values = [list(range(40)), None, [], list(range(40))]
    before = snapshot(values)
    assert snapshot(values) == before
    values[3][20] = new
    assert snapshot(values) != before


@pytest.mark.parametrize("beside", [None, date(2020, 1, 1)])
def test_a_snapshot_ignores_mere_use(beside):
    values = [["".join(["wo", "rd"]), float("nan"), [1000]], beside]
    before = snapshot(values)
    held = [sys.intern(values[0][0]), *values[0]]
    assert snapshot(values) == before
    assert held[0] == "word"


def test_a_snapshot_notices_a_pixel():
    values = [{"image": PIL.Image.new("L", (2, 2))}]
    before = snapshot(values)
    assert snapshot(values) == before
    values[0]["image"].putpixel((1, 1), 9)
    assert snapshot(values) != before


def test_a_snapshot_of_tokens_notices_that_they_hold_themselves():
    values = [[*range(40)]]
    before = snapshot(values)
    values[0] += [values[0]] * 2
    assert snapshot(values) != before


@pytest.mark.parametrize("width", [1, 2, 3000])
def test_rows_have_each_columns_value_under_any_name_and_in_order(width):
    columns = {f"'{{ {index}": [index, -index] for index in reversed(range(width))}
    rows = [list(row.items()) for row in each_row(columns)]
    assert rows == [[(name, values[row]) for name, values in columns.items()] for row in (0, 1)]


def test_no_column_gives_no_row():
    assert list(each_row({})) == []
