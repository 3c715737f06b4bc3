"""Dicts with a new key in each row cost what their values cost, or are refused."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from parmap import Dataset, Json, SchemaError
from parmap.table.convert.encode import infer

COUNT = 5000


def from_list(make, **keywords):
    return Dataset.from_list(list(map(make, range(COUNT))), **keywords)


def from_generator(make):
    return Dataset.from_generator(lambda: map(make, range(COUNT)))


def from_map(make, **keywords):
    return Dataset.from_dict({"i": range(COUNT)}).map(lambda row: make(row["i"]), remove_columns="i", **keywords)


def keyed(index):
    return {"m": {f"k{index}": 1}}


def keyed_inside(index):
    return {"m": {f"a{index % 50}": {f"k{index}": 1}}}


@pytest.mark.parametrize("make", [keyed, keyed_inside])
def test_they_are_stored_as_json_in_a_few_bytes_a_row(make):
    for ds in (from_list(make, on_mixed_types="use_json"), from_generator(make), from_map(make)):
        assert ds.features == {"m": Json()}
        assert ds.data.nbytes < 40 * COUNT
        assert list(ds) == list(map(make, range(COUNT)))


@pytest.mark.parametrize("make", [keyed, keyed_inside])
@pytest.mark.parametrize("build", [from_list, from_map])
def test_without_json_they_are_refused(build, make):
    with pytest.raises(SchemaError, match=r"over 4,096 different keys.*use_json"):
        build(make, on_mixed_types=None)


def test_where_json_cannot_hold_them_the_advice_is_one_that_works():
    with pytest.raises(SchemaError, match=r'list of \{"key"'):
        from_list(lambda index: {"m": {f"k{index}": b"x"}})
    assert from_list(lambda index: {"m": [{"key": f"k{index}", "value": b"x"}]})[-1]["m"][0]["key"] == "k4999"


@pytest.mark.parametrize("build", [from_list, from_generator])
def test_a_new_column_in_each_row_is_refused(build):
    with pytest.raises(SchemaError, match="over 4,096 different keys"):
        build(lambda index: {f"k{index}": 1})


@pytest.mark.parametrize("make", [keyed, keyed_inside, lambda index: {"m": [None, {f"k{index}": 1}]}])
def test_in_a_pandas_frame_they_are_refused_with_advice_that_works(make):
    import pandas

    frame = pandas.DataFrame(list(map(make, range(COUNT))))
    with pytest.raises(SchemaError, match=r"over 4,096 different keys.*to_dict"):
        Dataset.from_pandas(frame)
    with pytest.raises(SchemaError, match=r"over 4,096 different keys.*to_dict"):
        Dataset.from_dict({"i": [0]}).map(lambda _: frame, batched=True)
    assert Dataset.from_dict(frame.to_dict("list"), on_mixed_types="use_json")[-1] == make(COUNT - 1)


def test_wide_records_that_lack_a_few_keys_are_not_mappings():
    record = {f"a{outer}": dict.fromkeys(map(str, range(100)), b"x") for outer in range(50)}
    typed = infer([record, {"a0": {"0": b"y"}}], column="m")
    assert typed.array.to_pylist()[0] == record


VALUES = {"n": st.integers(0, 9), "x": st.sampled_from([0.5, 2]), "b": st.just(b"x"), "l": st.lists(st.just("a"))}


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.none() | st.fixed_dictionaries({}, optional={k: st.none() | v for k, v in VALUES.items()})))
def test_missing_keys_are_read_as_none(values):
    values = [*values, {"n": 1}]
    names = {name for value in values for name in value or ()}
    expected = [value if value is None else {name: value.get(name) for name in names} for value in values]
    assert Dataset.from_dict({"m": values})["m"] == expected
