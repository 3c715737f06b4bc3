import datetime

import numpy as np
import pandas as pd
import pytest
import torch

from parmap import Dataset
from tests.dataset.comparing import both, described

KINDS = {
    "ints": [1, 2, 3],
    "floats": [0.5, 1.5, 2.5],
    "bools": [True, False, True],
    "ints with a gap": [1, None, 3],
    "bools with a gap": [True, None, False],
    "text": ["a", "bc", ""],
    "text with a gap": ["a", None, "c"],
    "even lists": [[1, 2], [3, 4], [5, 6]],
    "ragged lists": [[1.5], [], [2.5, 3.5]],
    "lists with a gap": [[1], None, [2]],
    "lists of bools": [[True], [False], [True]],
    "blocks": [[[1, 2], [3, 4]]] * 3,
    "ragged blocks": [[[1], [2, 3]], [[4, 5]], [[6], [7]]],
    "lists of text": [["a"], ["b", "c"], []],
    "dicts": [{"n": n, "x": 0.5, "s": "a", "l": [n, n]} for n in range(3)],
    "lists of dicts": [[{"n": 1}], [{"n": 2}, {"n": 3}], [{"n": 4}]],
    "input_ids": [[1, 2], [3, 4], [5, 6]],
    "narrow ints": np.array([1, 2, 3], dtype=np.uint16),
}
READS = [lambda ds: ds[0], lambda ds: ds[1], lambda ds: ds[:], lambda ds: ds[[2, 0]], list, lambda ds: list(ds.iter(2))]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("format", ["numpy", "torch"])
def test_arrays_have_hf_s_types_and_shapes(format, kind):
    ours, theirs = (ds.with_format(format) for ds in both({kind: KINDS[kind]}))
    for read in [*READS, lambda ds: ds[kind][:], lambda ds: list(ds[kind]), lambda ds: ds.__getitems__([0, 2])]:
        assert described(read(ours)) == described(read(theirs))


def test_instants_are_numpy_s():
    ours, theirs = both({"when": [datetime.datetime(2020, 1, 2), None], "day": [datetime.date(2020, 1, 2)] * 2})
    assert described(ours.with_format("np")[:]) == described(theirs.with_format("np")[:])


@pytest.mark.parametrize(("format", "dtype"), [("np", np.float16), ("pt", torch.float16)])
def test_keywords_go_to_the_array_s_constructor(format, dtype):
    ours, theirs = (ds.with_format(format, dtype=dtype) for ds in both({"n": [1, 2], "l": [[0.5], [1.5]]}))
    assert described(ours[:]) == described(theirs[:])


def test_no_format_changes_a_value():
    ds = Dataset.from_dict({"hash": np.array([2**63 + 1], np.uint64), "raw": [b"a\0"], "text": ["a\0"]})
    batch = ds.with_format("numpy")[:]
    assert [values.tolist() for values in batch.values()] == [[2**63 + 1], [b"a\0"], ["a\0"]]
    assert ds.with_format("torch")[0]["hash"].item() == 2**63 + 1


@pytest.mark.parametrize("format", [None, "numpy", "torch"])
def test_changing_what_was_read_leaves_the_dataset_as_it_was(format):
    ds = Dataset.from_dict({"l": [[1, 2]]}).with_format(format)
    ds[0]["l"][0] = ds[:]["l"][0][0] = next(iter(ds))["l"][0] = 9
    assert ds.to_dict() == {"l": [[1, 2]]}


def test_pandas_and_arrow_give_hf_s_tables():
    ours, theirs = (ds.shuffle(seed=1) for ds in both())
    for key in (0, slice(2, 6), [3, 1]):
        pd.testing.assert_frame_equal(ours.with_format("pandas")[key], theirs.with_format("pandas")[key])
        assert ours.with_format("arrow")[key].equals(theirs.with_format("arrow")[key])
    pd.testing.assert_series_equal(ours.with_format("pandas")["score"], theirs.with_format("pandas")["score"])
    assert ours.with_format("arrow")["tokens"].equals(theirs.with_format("arrow")["tokens"])


@pytest.mark.parametrize("format", [None, "numpy", "torch"])
@pytest.mark.parametrize("output_all_columns", [False, True])
def test_only_the_chosen_columns_are_formatted(format, output_all_columns):
    ours, theirs = (ds.with_format(format, ["group", "id"], output_all_columns) for ds in both())
    for read in READS:
        assert described(read(ours)) == described(read(theirs))
    assert ours["text"][:2] == ["b", "a"]
    assert ours.format == theirs.format


@pytest.mark.parametrize(
    "step",
    [
        lambda ds: ds.add_column("new", list(range(12))),
        lambda ds: ds.remove_columns("id"),
        lambda ds: ds.rename_column("id", "key"),
        lambda ds: ds.select_columns(["text", "id"]),
        lambda ds: ds.shuffle(seed=0),
        lambda ds: ds.map(lambda row: {"new": row["id"] + 1}),
        lambda ds: ds.filter(lambda row: row["id"] > 3),
    ],
)
def test_a_format_follows_an_operation_as_in_hf(step):
    ours, theirs = (step(ds.with_format("numpy", ["id", "group"])) for ds in both())
    assert sorted(ours.format["columns"]) == sorted(theirs.format["columns"])
    assert described(ours[:]) == described(theirs[:])


def test_a_transform_gets_batches_and_makes_the_rows():
    def lengths(batch):
        return {"text": [text.upper() for text in batch["text"]], "size": [len(batch["id"])] * len(batch["id"])}

    ours, theirs = (ds.with_transform(lengths, ["id", "text"], output_all_columns=True) for ds in both())
    for read in [*READS, lambda ds: ds["text"][:3], lambda ds: ds["group"][1], lambda ds: ds.__getitems__([1, 2])]:
        assert read(ours) == read(theirs)
    assert ours.format == theirs.format


def test_a_format_can_be_set_for_a_while_and_from_another_s():
    ds = Dataset.from_dict({"n": [1], "m": [2]})
    column = ds["n"]
    assert type(column[0]) is int
    with ds.formatted_as("torch", columns="n"):
        assert ds[0] == {"n": torch.tensor(1)}
        assert isinstance(column[0], torch.Tensor)
        other = Dataset.from_dict({"n": [3], "m": [4]}).with_format(**ds.format)
    assert ds[0] == {"n": 1, "m": 2}
    assert described(other[0]) == described({"n": torch.tensor(3)})
    other.reset_format()
    assert other[0] == {"n": 3, "m": 4}


@pytest.mark.parametrize(
    ("error", "cause", "call"),
    [
        (ValueError, "should be one of", lambda ds: ds.set_format("cupy")),
        (ValueError, r"\.to_hf\(\)", lambda ds: ds.set_format("jax")),
        (ValueError, "nope", lambda ds: ds.set_format("numpy", columns=["nope"])),
        (TypeError, "dtype", lambda ds: ds.set_format("arrow", dtype=int)),
        (TypeError, "callable", lambda ds: ds.set_transform("upper")),
        (TypeError, "dict of sequences", lambda ds: ds.with_transform(lambda batch: None)[0]),
    ],
)
def test_a_bad_format_is_refused_with_its_cause(error, cause, call):
    with pytest.raises(error, match=cause):
        call(Dataset.from_dict({"n": [1]}))
