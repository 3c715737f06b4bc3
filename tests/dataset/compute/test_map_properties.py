import copy
import warnings
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from parmap import Dataset
from parmap.execution.scheduler.task_sizer import TaskSizer

scalars = st.none() | st.booleans() | st.integers(-(2**62), 2**62) | st.floats(allow_nan=False) | st.text(max_size=3)
keys = st.sampled_from("abc")
values = st.recursive(scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner), max_leaves=5)
small = st.none() | st.integers(0, 3) | st.sampled_from([0.5, 2.0]) | st.lists(st.integers(0, 3), max_size=2)
patches = st.dictionaries(st.sampled_from(["n", "tags", "x", "y"]), small | values, max_size=3)
# What the function does at one row: what it returns, what it sets, and whether it appends, pops or raises.
actions = st.tuples(st.none() | st.just("row") | patches, patches, st.sampled_from(["", "", "append", "pop", "raise"]))


def act(row, action):
    returned, settings_, extra = copy.deepcopy(action)
    if extra == "raise":
        raise ValueError("asked for")
    if extra == "append":
        row["tags"].append(9)
    if extra == "pop":
        del row["n"]
    for name, value in settings_.items():
        row[name] = value
    return row if returned == "row" else returned


def plain_loop(rows, plan):
    results = []
    for row, action in zip(rows, plan, strict=True):
        if action[2] != "raise":
            given_row = copy.deepcopy(row)
            returned = act(given_row, action)
            results.append(row if returned is None else {**given_row, **returned})
    names = {name for row in results for name in row}
    return [{name: row.get(name) for name in names} for row in results]


def chunked(size):
    return mock.patch.object(TaskSizer, "units", lambda *_: size)


@settings(max_examples=250)
@given(st.lists(actions, min_size=1, max_size=7), st.integers(1, 4), st.sampled_from([None, None, None, 2]))
def test_any_chunking_gives_the_plain_loops_rows_with_the_same_types(plan, size, num_proc):
    rows = [{"n": i, "tags": [i]} for i in range(len(plan))]

    def run(size, num_proc):
        with chunked(size), warnings.catch_warnings(action="ignore"):
            ds = Dataset.from_list(rows)
            return ds.map(lambda row, i: act(row, plan[i]), with_indices=True, on_error="skip", num_proc=num_proc)

    whole, pieces = run(100, None), run(size, num_proc)
    assert whole.to_list() == plain_loop(rows, plan)
    assert list(pieces.features.items()) == list(whole.features.items())
    assert repr(pieces.to_list()) == repr(whole.to_list())


@settings(max_examples=80)
@given(st.lists(st.lists(small, max_size=3), min_size=1, max_size=9), st.integers(1, 4), st.integers(1, 3))
def test_batches_are_fixed_by_position_whatever_the_chunks(groups, batch_size, size):
    def explode(batch):
        pairs = [(batch["i"][0], value) for i in batch["i"] for value in groups[i]]
        return {"first": [first for first, _ in pairs], "value": [value for _, value in pairs]}

    ds = Dataset.from_dict({"i": range(len(groups))})
    with chunked(size), warnings.catch_warnings(action="ignore"):
        out = ds.map(explode, batched=True, batch_size=batch_size, remove_columns="i", num_proc=2)
    expected = [{"first": i - i % batch_size, "value": value} for i, group in enumerate(groups) for value in group]
    assert out.to_list() == expected


@pytest.mark.usefixtures("both_ways")
@settings(max_examples=80)
@given(st.lists(st.booleans(), min_size=1, max_size=30), st.integers(1, 8), st.booleans())
def test_filters_and_maps_chain_like_list_comprehensions(mask, size, batched):
    ds = Dataset.from_dict({"i": range(len(mask)), "keep": mask})
    with chunked(size):
        out = ds.filter(lambda row: row["keep"], batched=batched, batch_size=3).map(lambda row: {"j": -row["i"]})
        out = out.filter(lambda row, at: at % 2 == 0, with_indices=True)
    assert out.to_list() == [{"i": i, "keep": True, "j": -i} for i, keep in enumerate(mask) if keep][::2]
