import asyncio
import collections
import functools
import importlib
from array import array as typed_array

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image as Picture

from parmap import Dataset
from parmap.transform.copies import copied

ROWS = 100
NUMBERS = Dataset.from_dict({"n": range(ROWS)})
pytestmark = pytest.mark.filterwarnings("ignore:.*each worker has its own copy")


def fill_in_place(row, array):
    row["v"] = array
    return row


def fill_a_view(row, array):
    row.update(v=array)
    return {}


def refill(container, content):
    container.clear()
    container.update(content) if isinstance(container, dict) else container.extend(content)
    return container


@pytest.mark.parametrize(
    ("give", "expect"),
    [
        (lambda row, array, items, fields: {"v": array}, lambda n: [n, n]),
        (lambda row, array, items, fields: {"v": array[: 1 + row["n"] % 2]}, lambda n: [n] * (1 + n % 2)),
        (lambda row, array, items, fields: {"v": {"a": [array]}}, lambda n: {"a": [[n, n]]}),
        (lambda row, array, items, fields: {"v": refill(items, [row["n"]])}, lambda n: [n]),
        (lambda row, array, items, fields: {"v": refill(fields, {"a": row["n"]})}, lambda n: {"a": n}),
        (lambda row, array, items, fields: refill(fields, {"v": row["n"]}), lambda n: n),
        (lambda row, array, items, fields: fill_in_place(row, array), lambda n: [n, n]),
        (lambda row, array, items, fields: fill_a_view(row, array), lambda n: [n, n]),
    ],
)
@pytest.mark.parametrize("num_proc", [None, 2])
def test_a_buffer_that_each_row_fills_again_is_stored_as_it_was(give, expect, num_proc):
    array, items, fields = np.zeros(2, dtype=np.int64), [], collections.OrderedDict()

    def fill(row):
        array[:] = row["n"]
        return give(row, array, items, fields)

    assert NUMBERS.map(fill, num_proc=num_proc)[:]["v"] == list(map(expect, range(ROWS)))


def test_a_buffer_in_a_row_that_is_a_plain_dict_is_stored_as_it_was():
    items = []

    def fill(row):
        row["v"] = refill(items, [row["n"]])
        return row

    assert NUMBERS.map(fill)[:]["v"] == [[n] for n in range(ROWS)]


def test_a_canvas_that_is_painted_again_is_stored_as_it_was():
    canvas = Picture.new("L", (1, 1))

    def paint(row):
        canvas.putpixel((0, 0), row["n"])
        return {"v": canvas}

    assert [image.getpixel((0, 0)) for image in NUMBERS.map(paint)[:]["v"]] == list(range(ROWS))


def test_a_filter_goes_by_the_truth_that_its_answer_had_when_the_call_ended():
    class Hits(Exposed):
        def __len__(self):
            return len(self.array)

    hits = Hits(None)

    def search(row):
        hits.array = np.zeros(row["n"] % 2)
        return hits

    assert NUMBERS.filter(search)[:]["n"] == list(range(1, ROWS, 2))


def test_an_async_batch_may_return_a_ragged_column_of_another_dataset():
    ragged = Dataset.from_dict({"v": [[1], [2, 3]]})

    async def look_up(batch):
        return {"v": ragged["v"]}

    assert NUMBERS.map(look_up, batched=True, batch_size=2)[:]["v"] == [[1], [2, 3]] * (ROWS // 2)


def test_a_filter_that_answers_with_one_list_keeps_the_right_rows():
    matches = []
    kept = NUMBERS.filter(lambda row: refill(matches, [1] * (row["n"] % 2)))
    assert kept[:]["n"] == list(range(1, ROWS, 2))


@pytest.mark.parametrize(
    "give",
    [
        lambda array: {"v": [array]},
        lambda array: {"v": pa.array([array])},
        lambda array: {"v": pa.ListArray.from_arrays([0, 1], pa.array(array))},
        lambda array: {"v": array[None]},
        lambda array: pd.DataFrame({"v": [array]}),
    ],
)
def test_a_buffer_inside_a_batch_is_stored_as_it_was(give):
    array = np.zeros(1, dtype=np.int64)

    def fill(batch):
        array[:] = batch["n"]
        return give(array)

    assert NUMBERS.map(fill, batched=True, batch_size=1)[:]["v"] == [[n] for n in range(ROWS)]


@pytest.mark.parametrize("batched", [False, True])
def test_a_buffer_of_an_async_function_is_stored_as_it_was(batched):
    array = np.zeros(1, dtype=np.int64)

    async def fill(row):
        await asyncio.sleep(0)
        array[:] = row["n"]
        return {"v": [array] if batched else array}

    assert NUMBERS.map(fill, batched=batched, batch_size=1)[:]["v"] == [[n] for n in range(ROWS)]


def late(row, items):
    return {"v": refill(items, [row["n"]]) if row["n"] >= 80 else None}


def test_a_buffer_from_setup_that_only_late_rows_fill_is_stored_as_it_was():
    assert NUMBERS.map(late, setup=lambda: {"items": []})[80:]["v"] == [[n] for n in range(80, ROWS)]


# These two import late, since the core tests run without torch and polars.
def torch_view(array):
    return importlib.import_module("torch").from_numpy(array)


def polars_view(array):
    return importlib.import_module("polars").Series(array)


@functools.cache
def library_buffer():
    return np.zeros(1, np.int64)


@pytest.mark.parametrize("num_proc", [None, 2])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("wrap", [np.asarray, torch_view])
def test_a_buffer_of_a_library_that_only_late_rows_fill_is_stored_as_it_was(wrap, stream, num_proc):
    def read(row):
        if row["n"] < 80:
            return {"v": None}
        # The cache stands for a library: what it holds is no state that the function captured.
        array = library_buffer()
        array[0] = row["n"]
        return {"v": wrap(array[:])}

    rows = list((NUMBERS.to_iterable_dataset() if stream else NUMBERS).map(read, num_proc=num_proc))
    assert [int(row["v"][0]) for row in rows[80:]] == list(range(80, ROWS))


def give_in_a_literal(row, value):
    return {"v": value}


def give_in_a_copy(row, value):
    return {**row, "v": value}


def give_in_a_union(row, value):
    return row | {"v": value}


@settings(max_examples=60)
@given(
    refills=st.sets(st.integers(0, ROWS - 1)),
    start=st.integers(0, ROWS),
    give=st.sampled_from([give_in_a_literal, give_in_a_copy, give_in_a_union, fill_in_place]),
    nest=st.sampled_from([lambda v: v, lambda v: [v], lambda v: [{"a": v, "b": 1}], lambda v: {"a": [[0], v]}]),
    stream=st.booleans(),
)
def test_any_rows_may_fill_a_buffer_while_the_others_make_their_own(refills, start, give, nest, stream):
    items = []

    def fill(row):
        n = row["n"]
        return give(row, nest(refill(items, [n]) if n in refills and n >= start else [n]))

    rows = list((NUMBERS.to_iterable_dataset() if stream else NUMBERS).map(fill))
    assert [row["v"] for row in rows] == [nest([n]) for n in range(ROWS)]


@pytest.mark.parametrize("batched", [False, True])
def test_a_buffer_that_is_added_to_a_list_of_a_stream_is_kept_as_it_was(batched):
    reply = {}

    def answer(row):
        chat = row["chat"][0] if batched else row["chat"]
        chat.append(refill(reply, {"n": chat[0]["n"] + 1}))

    chats = Dataset.from_dict({"chat": [[{"n": n}] for n in range(ROWS)]}).to_iterable_dataset()
    rows = list(chats.map(answer, batched=batched, batch_size=1))
    assert rows == [{"chat": [{"n": n}, {"n": n + 1}]} for n in range(ROWS)]


@pytest.mark.filterwarnings("error")
def test_a_constant_that_late_rows_share_gets_no_warning():
    default = [0]
    assert NUMBERS.map(lambda row: {"v": default if row["n"] >= 80 else [1]})[:]["v"] == [[1]] * 80 + [[0]] * 20


@pytest.mark.parametrize("column", [tuple, collections.deque, pd.Series])
def test_a_buffer_in_any_kind_of_column_of_a_stream_is_kept_as_it_was(column):
    items = []
    stream = NUMBERS.to_iterable_dataset()
    rows = list(stream.map(lambda batch: {"v": column([refill(items, batch["n"])])}, batched=True, batch_size=1))
    assert [row["v"] for row in rows] == [[n] for n in range(ROWS)]


Pair = collections.namedtuple("Pair", "left right")


class Exposed:
    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return self.array


def first_number(value):
    while not isinstance(value, int | np.integer):
        if isinstance(value, pa.Array | pa.ChunkedArray):
            value = value.to_pylist()
        elif isinstance(value, pd.DataFrame | collections.abc.Mapping):
            value = value[next(iter(value))]
        else:
            value = value.item() if isinstance(value, np.void) else next(iter(value))
    return value


def through(way, function):
    if way == "generator":
        return Dataset.from_generator(lambda: (function({"n": n}) for n in range(ROWS)), keep_in_memory=True)
    return (NUMBERS.to_iterable_dataset() if way == "stream" else NUMBERS).map(function)


HOLDERS = {
    "ragged array": lambda array: np.array([array[:1], array[1:]], dtype=object),
    "ragged array in a list": lambda array: [np.array([array[:1], array[1:]], dtype=object)],
    "series of arrays": lambda array: pd.Series([array, array]),
    "frame of arrays": lambda array: pd.DataFrame({"a": [array], "b": [1]}),
    "index": lambda array: pd.Index(array, copy=False),
    "memoryview": lambda array: memoryview(array),
    "arrow array": lambda array: pa.array(array),
    "chunked array": lambda array: pa.chunked_array([array]),
    "named tuple": lambda array: Pair(array, array),
    "deque": lambda array: collections.deque([array]),
    "ordered dict": lambda array: collections.OrderedDict(a=array),
    "default dict": lambda array: collections.defaultdict(list, a=array),
    "user list": lambda array: collections.UserList([array]),
    "user dict": lambda array: collections.UserDict(a=array),
}
STORED_HOLDERS = {"dict values": lambda array: {"a": array}.values(), "own class": Exposed, "polars": polars_view}


@pytest.mark.parametrize(
    ("holder", "way"),
    [(holder, way) for holder in HOLDERS | STORED_HOLDERS for way in ("map", "generator")]
    + [(holder, "stream") for holder in HOLDERS],
)
def test_a_buffer_is_kept_as_it_was_whatever_holds_it(holder, way):
    array, hold = np.zeros(3, np.int64), (HOLDERS | STORED_HOLDERS)[holder]

    def fill(row):
        array[:] = row["n"]
        return {"v": hold(array)}

    values = [row["v"] for row in list(through(way, fill))]
    assert list(map(first_number, values)) == list(range(ROWS))
    if way == "stream":
        assert set(map(type, values)) == {type(hold(array))}


@pytest.mark.parametrize(
    "make", [collections.Counter, lambda: typed_array("q", [0]), lambda: np.zeros(1, [("a", "i8")])[0]]
)
def test_a_stream_keeps_a_counter_a_typed_array_and_a_record_as_they_were(make):
    buffer = make()

    def fill(row):
        buffer[0] = row["n"]
        return {"v": buffer}

    assert [row["v"][0] for row in list(through("stream", fill))] == list(range(ROWS))


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("format", "give"),
    [
        ("arrow", lambda array: pa.table({"v": array})),
        ("arrow", lambda array: pa.table({"v": pa.ListArray.from_arrays([0, 1], array)})),
        ("pandas", lambda array: pd.DataFrame({"v": array}, copy=False)),
        ("pandas", lambda array: pd.DataFrame({"v": [array]})),
    ],
)
def test_a_table_that_is_built_on_a_buffer_is_kept_as_it_was(format, give, stream, batched):
    array = np.zeros(1, np.int64)

    def fill(table):
        array[:] = np.asarray(table["n"])
        return give(array)

    numbers = (NUMBERS.to_iterable_dataset() if stream else NUMBERS).with_format(format)
    rows = list(numbers.map(fill, batched=batched, batch_size=1).with_format(None))
    assert [first_number(row["v"]) for row in rows] == list(range(ROWS))


@pytest.mark.parametrize("keep_types", [False, True])
def test_a_copy_does_not_follow_later_changes(keep_types):
    items, array = [1], np.ones(2)
    twin = copied({"a": [items, {"b": array}], "c": (items,)}, keep_types=keep_types)
    items[0] = array[0] = 0
    assert twin["a"][0] == twin["c"][0] == [1]
    assert twin["a"][1]["b"].tolist() == [1, 1]


def test_types_are_kept_if_asked_and_made_plain_if_not():
    value = {"tuple": (1, [2]), "ordered": collections.OrderedDict(a=1)}
    assert [type(part) for part in copied(value, keep_types=True).values()] == [tuple, collections.OrderedDict]
    assert [type(part) for part in copied(value).values()] == [list, dict]


def test_a_tree_whose_nodes_know_their_parent_is_copied_once():
    root = {"children": []}
    root["children"] += [{"parent": root} for _ in range(50)]
    twin = copied(root)
    assert twin is not root
    assert all(child["parent"] is twin for child in twin["children"])


def test_a_tuple_that_occurs_twice_is_copied_both_times():
    items = [1]
    twin = copied([(items,)] * 2, keep_types=True)
    items[0] = 0
    assert twin == [([1],), ([1],)]


def test_an_array_of_objects_that_holds_itself_is_copied_once():
    objects = np.empty(20, dtype=object)
    objects.fill(objects)
    twin = copied(objects)
    assert twin is not objects
    assert all(item is twin for item in twin)


def test_a_copied_frame_has_the_same_index_columns_and_types():
    frame = pd.DataFrame([[[1], 2.5, None], [[2], 3.5, 4]], index=[7, 7], columns=["a", "a", "b"], dtype=object)
    frame["c"] = pd.Categorical(["x", "y"])
    twin = copied(frame, keep_types=True)
    pd.testing.assert_frame_equal(twin, frame)
    assert twin.iloc[0, 0] is not frame.iloc[0, 0]
