import pickle

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from parmap import Dataset, concatenate_datasets
from parmap.dataset.access.getters import getter
from tests.dataset.comparing import COLUMNS, both, described

LEAVES = [
    *(
        (pa.from_numpy_dtype(kind), st.integers(np.iinfo(kind).min, np.iinfo(kind).max))
        for kind in (np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64)
    ),
    (pa.float32(), st.floats(width=32)),
    (pa.float64(), st.floats()),
    (pa.string(), st.text(max_size=4)),
    (pa.large_string(), st.text(max_size=4)),
    (pa.bool_(), st.booleans()),
    (pa.binary(), st.binary(max_size=3)),
    (pa.date32(), st.dates()),
    (pa.null(), st.none()),
]


@st.composite
def kinds(draw, depth=2):
    shape = draw(st.sampled_from(["leaf", "list", "large list", "struct"] if depth else ["leaf"]))
    if shape == "leaf":
        kind, values = draw(st.sampled_from(LEAVES))
    elif shape == "struct":
        fields = {name: draw(kinds(depth - 1)) for name in "ab"}
        kind = pa.struct({name: kind for name, (kind, _) in fields.items()})
        values = st.fixed_dictionaries({name: values for name, (_, values) in fields.items()})
    else:
        inner, items = draw(kinds(depth - 1))
        kind = (pa.list_ if shape == "list" else pa.large_list)(inner)
        values = st.lists(items, max_size=3) | st.lists(items, max_size=2).map(lambda some: some * 7)
    return kind, values | st.none() if draw(st.booleans()) else values


@settings(max_examples=250)
@given(st.data())
def test_a_getter_gives_what_arrow_gives_for_any_slice_of_any_type(data):
    kind, values = data.draw(kinds())
    array = pa.array(data.draw(st.lists(values, min_size=1, max_size=4)) * 4, kind)
    array = array.slice(data.draw(st.integers(0, len(array))))
    assert repr(list(map(getter(array), range(len(array))))) == repr(array.to_pylist())


@pytest.mark.parametrize("keys", [[7, -1, 3, 3], np.array([7, 0]), range(2, 5), [5, 1] * 300, []], ids=len)
def test_a_loader_s_batches_are_hf_s_however_often_they_are_read(keys):
    ours, theirs = (ds.shuffle(seed=0) for ds in both())
    expected = theirs.__getitems__([int(key) % len(theirs) for key in keys])
    for _ in range(3 if len(keys) > 100 else 40):
        assert ours.__getitems__(keys) == expected
    assert pickle.loads(pickle.dumps(ours)).__getitems__(keys) == expected
    with pytest.raises(IndexError, match="12 is out of bounds"):
        ours.__getitems__([0, 12])


def test_changing_a_row_does_not_change_the_next_read():
    ds = Dataset.from_dict(COLUMNS)
    for _ in range(100):
        row = ds[0]
        row["tokens"].append(0)
        row["meta"]["inner"].clear()
    assert ds[0] == {name: values[0] for name, values in COLUMNS.items()}


SPANS = [
    (pa.string(), ["", "", "é", "abc", "\0", "x" * 50, "y", "z"]),
    (pa.large_string(), ["", "", "é", "abc", "\0", "x" * 50, "y", "z"]),
    (pa.int8(), list(range(-4, 4))),
    (pa.float16(), list(np.arange(8, dtype=np.float16))),
    (pa.list_(pa.int32()), [[], [], [1], [-2, 3], [4], [5] * 50, [], [6]]),
    (pa.large_list(pa.float64()), [[], [], [0.5], [2, 3], [4], [5] * 50, [], [6]]),
    (pa.list_(pa.int64()), [[], [], [1], [None, 3], [4], [5] * 50, [], [6]]),
]


@pytest.mark.parametrize(("kind", "values"), SPANS, ids=[str(kind) for kind, _ in SPANS])
@pytest.mark.parametrize("null", [False, True])
def test_rows_are_gathered_from_many_chunks_in_any_order(kind, values, null):
    chunks = [values[:2], values[2:5], values[5:6], [values[6], None if null else values[7]]]
    column = pa.chunked_array([pa.array([chunk[0], *chunk], kind).slice(1) for chunk in chunks])
    parts = [Dataset(pa.table({"value": chunk})) for chunk in column.chunks]
    order = [7, 0, 5, 2, 2, 6, 1, 4, 3]
    for ds in (Dataset(pa.table({"value": column})), concatenate_datasets(parts)):
        picked = ds.select(order)
        picked.data.validate(full=True)
        assert picked.data["value"].equals(column.take(order))
        assert pickle.loads(pickle.dumps(picked)).to_list() == picked.to_list()


@pytest.mark.parametrize("format", ["numpy", "torch"])
@pytest.mark.parametrize("keys", [[4, 0, 1, 3], [5, 0], [2, 6]], ids=["ragged", "even", "with a null"])
def test_a_loader_s_batches_of_arrays_are_hf_s(format, keys):
    ours, theirs = (ds.with_format(format, ["id", "score", "tokens"]) for ds in both())
    assert described(ours.__getitems__(keys)) == described(theirs.__getitems__(keys))


def test_buffers_need_not_be_aligned():
    def shifted(array):
        return pa.py_buffer(b"\0" + array.tobytes()).slice(1)

    items = pa.Array.from_buffers(pa.int64(), 3, [None, shifted(np.arange(3))])
    offsets = shifted(np.array([0, 1, 3], np.int32))
    lists = pa.Array.from_buffers(pa.list_(pa.int64()), 2, [None, offsets], children=[items])
    assert getter(lists)(1) == [1, 2]
    ds = Dataset(pa.table({"ids": pa.chunked_array([lists, lists])}))
    assert ds.select([3, 0]).to_dict() == {"ids": [[1, 2], [0]]}
