import pickle

import datasets
import numpy as np
import pyarrow as pa
import pytest

import parmap
from parmap import Dataset, DatasetDict
from tests.dataset.comparing import assert_same, both

STEPS = {
    "as it is": lambda lib, ds: ds,
    "shuffled": lambda lib, ds: ds.shuffle(seed=0),
    "sliced and renamed": lambda lib, ds: ds.skip(3).take(5).rename_column("id", "key").remove_columns("meta"),
    "reordered columns": lambda lib, ds: ds.select_columns(["text", "id"]),
    "with a column": lambda lib, ds: ds.add_column("new", list(range(12))),
    "flattened": lambda lib, ds: ds.flatten(),
    "concatenated": lambda lib, ds: lib.concatenate_datasets([ds.shuffle(seed=1), ds.take(3)]),
    "shuffled and mapped": lambda lib, ds: ds.shuffle(seed=0).map(lambda row: {"new": row["id"] + 1}),
    "with labels": lambda lib, ds: ds.class_encode_column("text"),
    "empty": lambda lib, ds: ds.filter(lambda row: False),
}


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("on_disk", [False, True])
def test_features_and_row_order_survive_both_ways(name, on_disk, tmp_path):
    ours, theirs = both()
    if on_disk:
        theirs.save_to_disk(tmp_path, num_shards=2)
        ours, theirs = parmap.load_from_disk(tmp_path), datasets.load_from_disk(tmp_path)
    ours, theirs = STEPS[name](parmap, ours), STEPS[name](datasets, theirs)
    assert_same(Dataset.from_hf(theirs), theirs)
    converted = ours.to_hf()
    assert type(converted) is datasets.Dataset
    assert (converted.features, converted.to_list()) == (theirs.features, theirs.to_list())


def test_a_round_trip_of_shuffled_rows_shares_their_buffers():
    theirs = datasets.Dataset.from_dict({"text": ["x" * 1000] * 2000}).shuffle(seed=0)
    before = pa.total_allocated_bytes()
    back = Dataset.from_hf(theirs).skip(5).to_hf()
    assert pa.total_allocated_bytes() - before < 100_000
    assert back.data["text"].chunk(0).buffers()[2].address == theirs.data["text"].chunk(0).buffers()[2].address


def test_a_dataset_in_files_stays_in_them(tmp_path):
    datasets.Dataset.from_dict({"text": ["x" * 1000] * 2000, "n": range(2000)}).save_to_disk(tmp_path, num_shards=2)
    theirs = datasets.load_from_disk(tmp_path).remove_columns("n").skip(10)
    before = pa.total_allocated_bytes()
    ours = Dataset.from_hf(theirs)
    back = ours.to_hf()
    assert pa.total_allocated_bytes() - before < 100_000
    assert (ours.cache_files, len(back)) == (theirs.cache_files, 1990)
    assert len(pickle.dumps(ours)) < 5000


def test_the_rows_are_those_that_hf_shows_even_if_its_file_was_replaced(tmp_path):
    Dataset.from_dict({"n": [1]}).save_to_disk(tmp_path)
    theirs = datasets.load_from_disk(tmp_path)
    Dataset.from_dict({"n": [2]}).save_to_disk(tmp_path)
    assert Dataset.from_hf(theirs)["n"] == [1]


def test_info_split_and_format_travel():
    info = datasets.DatasetInfo(description="d", version="1.2.3", splits={"dev": {"name": "dev", "num_examples": 1}})
    theirs = datasets.Dataset.from_dict({"a": [1], "b": [2]}, info=info, split=datasets.NamedSplit("dev"))
    theirs.set_format("numpy", ["a"], dtype=np.int8)
    ours = Dataset.from_hf(theirs)
    back = ours.to_hf()
    assert (ours.split, ours.info.description, ours.format) == ("dev", "d", theirs.format)
    assert (back.split, back.info, back.format) == (theirs.split, theirs.info, theirs.format)
    assert Dataset.from_hf(theirs.with_transform(lambda batch: {"c": [3]})).to_hf()[0] == {"c": 3}


def test_a_format_that_only_hf_has_is_dropped_with_a_warning():
    with pytest.warns(UserWarning, match="polars"):
        assert Dataset.from_hf(datasets.Dataset.from_dict({"a": [1]}).with_format("polars"))[0] == {"a": 1}


def test_splits_convert_both_ways_and_the_wrong_class_is_named():
    theirs = both()[1].train_test_split(seed=0)
    ours = DatasetDict.from_hf(theirs)
    assert_same(ours, theirs)
    assert type(ours.to_hf()) is datasets.DatasetDict
    assert_same(ours, ours.to_hf())
    with pytest.raises(TypeError, match=r"DatasetDict\.from_hf"):
        Dataset.from_hf(theirs)


@pytest.mark.parametrize("name", ["train", "dev-set"])
def test_any_name_of_a_split_reaches_hf(name):
    assert str(Dataset.from_dict({"n": [1]}, split=name).to_hf().split) == name
