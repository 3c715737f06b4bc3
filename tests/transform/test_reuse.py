import asyncio
import collections
import functools

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image as Picture

from parmap import Dataset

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


@functools.cache
def library_buffer():
    return np.zeros(1, np.int64)


@pytest.mark.parametrize("num_proc", [None, 2])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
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
