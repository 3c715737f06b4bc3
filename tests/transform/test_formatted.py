"""Under the NumPy, torch and pandas formats, a column that the function did not change keeps its values and type."""

import asyncio
import copy
import json
from datetime import datetime

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image as Picture

from parmap import ClassLabel, Dataset, Json, Value

COLUMNS = {
    "id": [20240131, None, 20240201],
    "big": [2**62 + 1, None, 3],
    "x": [0.1, 1e-50, None],
    "ragged": [[0.1, 0.2], [], None],
    "even": [[[2**24 + 1, None]], [[1, 2]], [[3, 4]]],
    "meta": [{"score": 0.1, "n": None}, {"score": None, "n": 2**24 + 1}, None],
    "flag": [True, None, False],
    "text": ["a", None, "c"],
    "when": [datetime(2023, 5, 6), None, datetime(2024, 1, 1)],
    "small": [1, 2, 3],
    "label": [1, 0, 1],
    "json": [{"a": 0.1}, [1], "s"],
}
TYPES = {"small": Value("int8"), "label": ClassLabel(names=["no", "yes"]), "json": Json()}
PLAIN = Dataset.from_dict({name: values for name, values in COLUMNS.items() if name != "json"})
DATASET = Dataset.from_dict(COLUMNS, features=PLAIN.features | TYPES)
ROWS = DATASET.to_list()

each_format = pytest.mark.parametrize("format", ["numpy", "torch", "pandas"])
batched_or_not = pytest.mark.parametrize("batched", [False, True])
SOURCES = {
    "dataset": lambda: DATASET,
    "stream": lambda: DATASET.to_iterable_dataset(),
    "mapped stream": lambda: DATASET.to_iterable_dataset().map(lambda row: {}),
    "indexable": lambda: Dataset.from_indexable(copy.deepcopy(ROWS)),
}
each_source = pytest.mark.parametrize("source", SOURCES)


def mapped(source, format, function, **keywords):
    return list(SOURCES[source]().with_format(format).map(function, **keywords).with_format(None))


def add_and_return(batch):
    batch["twice"] = batch["small"] * 2
    return batch


def add_to_a_copy(batch):
    return add_and_return(copy.deepcopy(batch))


async def add_later(batch):
    await asyncio.sleep(0)
    return add_and_return(batch)


@each_format
@batched_or_not
@each_source
def test_columns_that_come_back_unchanged_keep_their_values(format, batched, source):
    for function in (add_and_return, add_to_a_copy, add_later):
        rows = mapped(source, format, function, batched=batched, batch_size=2)
        assert [int(row.pop("twice")) for row in rows] == [2, 4, 6]
        assert repr(rows) == repr(ROWS)


@each_format
@batched_or_not
def test_they_keep_their_features_too_also_on_workers(format, batched):
    out = DATASET.with_format(format).map(add_and_return, batched=batched, batch_size=2, num_proc=2)
    assert list(out.features.items())[:-1] == list(DATASET.features.items())
    assert out.with_format(None).remove_columns("twice").to_list() == ROWS


@pytest.mark.parametrize("format", ["numpy", "torch"])
@batched_or_not
@each_source
def test_an_edit_in_place_is_seen_at_any_depth(format, batched, source):
    def edit(batch):
        batch["small"] += 1
        for items in batch["ragged"] if batched else [batch["ragged"]]:
            if items is not None and len(items):
                items[:] = 5
        return batch

    rows = mapped(source, format, edit, batched=batched)
    assert [int(row["small"]) for row in rows] == [2, 3, 4]
    assert list(map(float, rows[0]["ragged"])) == [5, 5]
    assert [row["id"] for row in rows] == COLUMNS["id"]


@batched_or_not
@each_source
def test_an_edit_in_place_of_a_frame_is_seen(batched, source):
    def edit(frame):
        frame.loc[frame["small"] == 2, "small"] = 7
        for meta in filter(None, frame["meta"]):
            meta["n"] = 9
        return frame

    rows = mapped(source, "pandas", edit, batched=batched)
    assert [row["small"] for row in rows] == [1, 7, 3]
    assert [row["meta"] and row["meta"]["n"] for row in rows] == [9, 9, None]
    assert [row["big"] for row in rows] == COLUMNS["big"]


@each_source
def test_rows_that_pandas_picks_and_sorts_keep_their_values(source):
    rows = mapped(source, "pandas", lambda frame: frame.sort_values("small", ascending=False)[:2], batched=True)
    assert repr([{name: row[name] for name in COLUMNS} for row in rows]) == repr([ROWS[2], ROWS[1]])


@each_format
@each_source
def test_a_column_that_is_removed_and_given_again_keeps_its_values(format, source):
    rows = mapped(source, format, lambda batch: {"big": batch["big"]}, batched=True, remove_columns=list(COLUMNS))
    assert rows == [{"big": value} for value in COLUMNS["big"]]


@pytest.mark.parametrize("format", ["numpy", "torch"])
@batched_or_not
@each_source
def test_a_column_under_another_name_keeps_its_values(format, batched, source):
    moves = {"new id": "id", "new x": "x", "new ragged": "ragged", "new meta": "meta", "x": "big"}
    rows = mapped(source, format, lambda batch: {new: batch[old] for new, old in moves.items()}, batched=batched)
    for new, old in moves.items():
        assert json.dumps([row[new] for row in rows], default=lambda array: array.tolist()) == json.dumps(COLUMNS[old])


@batched_or_not
def test_another_name_gives_torch_s_float32_where_the_column_or_the_format_asks_for_it(batched):
    import torch  # The other tests of this file also run where torch is not installed.

    ds = Dataset.from_dict({"x": [0.1]})
    for narrow in (
        ds.cast_column("x", Value("float32")).with_format("torch"),
        ds.with_format("torch", dtype=torch.float32),
    ):
        assert narrow.map(lambda batch: {"y": batch["x"]}, batched=batched).features["y"] == Value("float32")


@batched_or_not
@each_source
def test_an_input_column_that_is_handed_back_keeps_its_values(batched, source):
    assert repr(mapped(source, "numpy", lambda x: {"x": x}, input_columns="x", batched=batched)) == repr(ROWS)


@pytest.mark.parametrize("format", ["numpy", "torch"])
@pytest.mark.parametrize("stream", [False, True])
@batched_or_not
def test_rounding_is_a_change_even_where_float32_does_not_show_it(format, stream, batched):
    rows = [{"x": [1.00000001, 2.9999999999999996]}]
    ds = Dataset.from_list(rows)
    ds = (ds.to_iterable_dataset() if stream else ds).with_format(format)
    [rounded] = ds.map(lambda batch: {"x": batch["x"].round()}, batched=batched).with_format(None)
    assert list(map(float, rounded["x"])) == [1, 3]
    assert list(ds.map(lambda batch: {**batch}, batched=batched).with_format(None)) == rows


def test_another_type_is_a_change():
    numbers = Dataset.from_dict({"n": [1, 2]}).with_format("numpy")
    out = numbers.map(lambda batch: {"n": batch["n"].astype(np.int8)}, batched=True, try_original_type=False)
    assert out.features == {"n": Value("int8")}


def test_an_image_that_is_painted_in_place_is_stored_so():
    def paint(batch):
        batch["image"][0].fill(9)
        return batch

    images = Dataset.from_dict({"image": [Picture.new("L", (1, 1))]}).with_format("numpy")
    assert images.map(paint, batched=True).with_format(None)[0]["image"].getpixel((0, 0)) == 9


@settings(max_examples=40)
@given(st.lists(st.tuples(st.floats(allow_nan=False, width=64, min_value=-1e30, max_value=1e30), st.booleans())))
def test_each_row_keeps_its_value_unless_its_own_call_changed_it(cases):
    def overwrite_some(row):
        if row["changes"]:
            row["x"] = -1.5
        return row

    ds = Dataset.from_dict({"x": [x for x, _ in cases], "changes": [changes for _, changes in cases]})
    out = ds.with_format("numpy").map(overwrite_some).with_format(None)
    assert [row["x"] for row in out] == [-1.5 if changes else x for x, changes in cases]


@each_format
@pytest.mark.parametrize("source", ["dataset", "stream"])
def test_rows_that_a_mask_picks_keep_their_values(format, source):
    def pick(batch):
        return {name: batch[name][batch["label"] > 0] for name in ("id", "big", "x", "small")}

    rows = mapped(source, format, pick, batched=True, remove_columns=list(COLUMNS))
    assert repr([[row[name] for name in ("id", "big", "x")] for row in rows]) == repr(
        [[20240131, 2**62 + 1, 0.1], [20240201, 3, None]]
    )


@pytest.mark.parametrize("format", ["numpy", "torch"])
@pytest.mark.parametrize("source", ["dataset", "stream"])
def test_a_partly_edited_column_with_rounded_values_gets_a_warning(format, source):
    def fill_gap(batch):
        batch["id"][1] = 0
        return batch

    with pytest.warns(UserWarning, match="column 'id' is stored with values that the format has rounded"):
        mapped(source, format, fill_gap, batched=True)
