import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from parmap.table.arrow import arrays


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", ">f8"])
def test_numbers_cross_both_ways_at_any_offset(dtype):
    data = (np.arange(40) % 3).astype(dtype)[::2]
    array = arrays.numpy_to_arrow(data)
    assert array.to_pylist() == data.tolist()
    assert arrays.arrow_to_numpy(array[9:]).tolist() == data[9:].tolist()
    assert arrays.arrow_to_numpy(pa.chunked_array([array[:3], array[:0], array[3:]])).tolist() == data.tolist()


def test_contiguous_numbers_are_shared_and_read_only():
    data = np.arange(5)
    view = arrays.arrow_to_numpy(arrays.numpy_to_arrow(data))
    assert np.shares_memory(view, data)
    assert not view.flags.writeable


def test_nulls_are_not_read_as_numbers():
    with pytest.raises(ValueError, match="nulls"):
        arrays.arrow_to_numpy(pa.array([1, None]))


@given(st.lists(st.none() | st.text(max_size=4), max_size=5), st.sampled_from([1, 150]))
def test_text_is_built_as_arrow_builds_it(values, times):
    values = values * times
    assert arrays.text_array(*arrays.split_nulls(values)).equals(pa.array(values, pa.string()))


def test_items_hidden_behind_a_null_list_are_left_out():
    lists = pa.ListArray.from_arrays([0, 1, 3, 5, 6], pa.array(range(6)), mask=pa.array([False, False, True, False]))
    offsets, items = arrays.list_parts(lists[1:])
    assert (offsets.tolist(), items.to_pylist()) == ([0, 2, 2, 3], [1, 2, 5])
