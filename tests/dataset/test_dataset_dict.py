import pickle

import datasets
import pytest

import parmap
from parmap import Dataset, DatasetDict
from tests.dataset.comparing import assert_same, both, described

STEPS = {
    "map": lambda lib, d: d.map(lambda batch: {"n": batch["id"]}, batched=True, remove_columns=["meta"]),
    "map with the split": lambda lib, d: d.map(lambda row, i, split: {"tag": f"{split}{i}"}, True, with_split=True),
    "filter": lambda lib, d: d.filter(lambda group: group != 1, input_columns="group"),
    "shuffle": lambda lib, d: d.shuffle(3),
    "shuffle each": lambda lib, d: d.shuffle(seeds={"train": 1, "test": 2}).flatten_indices(),
    "sort": lambda lib, d: d.sort("text", reverse=True),
    "flatten": lambda lib, d: d.flatten(),
    "cast": lambda lib, d: d.select_columns("id").cast(lib.Features({"id": lib.Value("int8")})),
    "cast_column": lambda lib, d: d.cast_column("id", lib.Value("float32")),
    "class_encode_column": lambda lib, d: d.class_encode_column("text"),
    "rename": lambda lib, d: d.rename_column("id", "key").rename_columns({"text": "t"}).remove_columns("meta"),
}


@pytest.fixture
def pair():
    return [ds.train_test_split(4, seed=0) for ds in both()]


@pytest.mark.parametrize("name", STEPS)
def test_an_operation_gives_what_hf_gives(name, pair):
    result = STEPS[name](parmap, pair[0])
    assert type(result) is DatasetDict
    assert_same(result, STEPS[name](datasets, pair[1]))


def test_it_describes_itself_as_hf_s_does(pair):
    for read in (repr, lambda d: (d.shape, d.num_rows, d.num_columns, d.column_names, d.cache_files, d.unique("text"))):
        assert read(pair[0]) == read(pair[1])
    assert repr(DatasetDict()) == repr(datasets.DatasetDict())
    assert pair[0][datasets.Split.TEST] is pair[0]["test"]


def test_rows_are_chosen_in_each_split(pair):
    splits = pair[0]
    for step in (lambda d: d.take(2), lambda d: d.skip(1), lambda d: d.shard(2, 1), lambda d: d.batch(3)):
        assert step(splits)["test"].to_list() == step(splits["test"]).to_list()
    assert splits.select(iter([1, 0]))["test"][:] == splits["test"][[1, 0]]


def test_formats_reach_each_split(pair):
    ours, theirs = pair
    assert described(ours.with_format("numpy", "id")["test"][:]) == described(
        theirs.with_format("numpy", "id")["test"][:]
    )
    with ours.formatted_as("arrow"):
        assert ours["train"][:].num_rows == 8
    assert ours.with_transform(lambda batch: {"one": [1]})["test"][0] == {"one": 1}
    assert ours["test"][0] == theirs["test"][0]
    ours.set_transform(lambda batch: {"two": [2]})
    assert ours["test"][0] == {"two": 2}
    ours.reset_format()
    assert ours["test"][0] == theirs["test"][0]


def test_parmap_s_keywords_reach_each_split(pair):
    async def tag_later(row, index, split):
        return {"tag": f"{split}{index}"}

    out = pair[0].map(tag_later, with_indices=True, with_split=True, num_proc=2, backend="loky")
    assert out["test"]["tag"] == ["test0", "test1", "test2", "test3"]
    assert out["train"].report.backend == "loky"


def test_an_error_names_its_split():
    splits = DatasetDict(train=Dataset.from_dict({"n": [1]}), test=Dataset.from_dict({"n": [0]}))
    with pytest.raises(ZeroDivisionError, match="split 'test'"):
        splits.map(lambda row: {"inverse": 1 / row["n"]})


def test_a_wrong_key_or_value_is_explained(pair):
    with pytest.raises(KeyError, match="select a split"):
        pair[0][0]
    with pytest.raises(KeyError, match="Available splits"):
        pair[0]["validation"]
    with pytest.raises(TypeError, match="from_hf"):
        DatasetDict(pair[1]).flatten()


def test_it_pickles_as_itself(pair):
    back = pickle.loads(pickle.dumps(pair[0]))
    assert type(back) is DatasetDict
    assert_same(back, pair[1])
