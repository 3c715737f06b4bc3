"""A removed column is in the result if any call gives it in a new dict. Then no assigned value is lost."""

import gc
from copy import deepcopy
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from parmap import ClassLabel, Dataset, Features, SchemaError, Value
from parmap.execution import TaskSizer

NUMBERS = Dataset.from_dict({"a": range(60), "b": range(60)})
ACTIONS = ["assign", "assign the same", "assign in a copy", "return", "new dict", "other dict"]


def act(row, action, value):
    if action == "new dict":
        return {"a": value}
    if action == "other dict":
        return {"b": row["b"]}
    if action == "assign in a copy":
        return row | {"a": value}
    if action != "return":
        row["a"] = value if action == "assign" else row["a"]
    return row


def plain_loop(actions):
    if "new dict" not in actions:
        return [{"b": n} for n in range(len(actions))]
    values = {"assign the same": lambda n: n, "return": lambda n: None, "other dict": lambda n: None}
    return [{"a": values.get(action, lambda n: n + 0.5)(n), "b": n} for n, action in enumerate(actions)]


@settings(max_examples=80)
@given(
    actions=st.lists(st.sampled_from(ACTIONS), min_size=1, max_size=8),
    size=st.integers(1, 8),
    batched=st.booleans(),
    num_proc=st.sampled_from([None] * 5 + [2]),
)
def test_any_mix_of_returned_rows_and_new_dicts_gives_the_plain_loops_rows(actions, size, batched, num_proc):
    def function(row):
        n = row["b"][0] if batched else row["b"]
        return act(row, actions[n], [n + 0.5] if batched else n + 0.5)

    with mock.patch.object(TaskSizer, "units", lambda *_: size):
        ds = NUMBERS.take(len(actions))
        out = ds.map(function, remove_columns="a", batched=batched, batch_size=1, num_proc=num_proc)
    assert out.to_list() == plain_loop(actions)


def assign_but_for_the_last(row):
    if row["b"] == 59:
        return {"a": -1}
    row["a"] = row["a"] + 100
    return row


EXPECTED = [*range(100, 159), -1]


@pytest.mark.usefixtures("both_ways")
@pytest.mark.parametrize("num_proc", [None, 2])
@pytest.mark.parametrize("features", [None, Features({"a": Value("int16"), "b": Value("int64")})])
def test_one_late_dict_brings_back_what_all_earlier_rows_assigned(num_proc, features, cache_dir):
    for cached in (False, True):
        out = NUMBERS.map(
            assign_but_for_the_last, remove_columns="a", features=features, num_proc=num_proc, load_from_cache_file=True
        )
        assert (out[:]["a"], out.report.cached) == (EXPECTED, cached)


def test_a_stream_keeps_what_was_assigned_to_a_removed_column_that_its_features_list():
    stream = NUMBERS.to_iterable_dataset().map(assign_but_for_the_last, remove_columns="a", features=NUMBERS.features)
    assert [row["a"] for row in stream] == EXPECTED


@pytest.mark.parametrize("batched", [False, True])
def test_anything_may_be_left_in_a_column_that_stays_removed(batched):
    def scribble(row):
        row.update(a=object())
        return row

    assert NUMBERS.map(scribble, remove_columns="a", batched=batched).to_dict() == {"b": list(range(60))}


def test_an_assigned_value_that_cannot_be_stored_is_an_error_if_the_column_comes_back():
    def scribble(batch):
        batch.update(a=[object()])
        return {"a": [1]} if batch["b"] == [59] else batch

    with pytest.raises(SchemaError, match=r"assigned to it in rows 0 .* cannot be stored"):
        NUMBERS.map(scribble, remove_columns="a", batched=True, batch_size=1)


def test_a_new_key_in_each_row_is_refused_early():
    calls = []
    with pytest.raises(SchemaError, match="different keys"):
        Dataset.from_dict({"n": range(50_000)}).map(lambda row: calls.append(1) or {f"k{row['n']}": 1})
    assert len(calls) < 10_000


@pytest.mark.parametrize("name", ["labels", "attention_mask"])
@pytest.mark.parametrize("odd", [[1], [], None, [1, None]], ids=repr)
@pytest.mark.parametrize("new", [None, 0.5])
def test_a_batch_s_lists_under_another_name_are_stored_like_copies_of_them(name, odd, new):
    ds = Dataset.from_dict({"input_ids": [list(range(20)), odd, list(range(30)), odd]})

    def labelled(batch, copy):
        if new is not None:
            batch["input_ids"][0][0] = new
        return {name: copy(batch["input_ids"])}

    shared, copied = (ds.map(labelled, batched=True, batch_size=2, fn_kwargs={"copy": it}) for it in (list, deepcopy))
    assert shared.features == copied.features
    assert repr(shared[:]) == repr(copied[:])
    assert shared[name] == shared["input_ids"]


@pytest.mark.parametrize("num_proc", [None, 1])
def test_only_a_worker_s_collector_waits_for_a_whole_batch(num_proc):
    before = gc.get_threshold()
    ds = Dataset.from_dict({"n": [1]}).map(lambda _: {"n": gc.get_threshold()[:1]}, batched=True, num_proc=num_proc)
    assert (ds[0]["n"] > before[0]) == bool(num_proc)
    assert gc.get_threshold() == before


@pytest.mark.parametrize("batched", [False, True])
def test_a_column_that_was_left_alone_and_does_not_fit_features_names_its_own_row(batched):
    ds = Dataset.from_dict({"n": [1] * 1500 + [300], "text": ["a"] * 1501})
    with pytest.raises(SchemaError, match="Column 'n', row 1,500: 300 does not fit"):
        ds.map(lambda row: {"text": row["text"]}, batched=batched, features=ds.features | {"n": Value("int8")})


def test_a_later_change_to_the_given_features_leaves_the_result_alone():
    features = NUMBERS.features | {"label": ClassLabel(names=["no", "yes"])}
    labelled = NUMBERS.map(lambda row: {"label": 0}, features=features)
    features["label"].names = ["yes", "no"]
    assert labelled.features["label"].names == ["no", "yes"]
