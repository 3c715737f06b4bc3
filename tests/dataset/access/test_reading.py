import copy
import pickle

import numpy as np
import pytest
import torch

import parmap
from parmap import Dataset, Features, Json
from tests.dataset.comparing import both

KEYS = [
    0,
    -1,
    np.int32(3),
    slice(2, 5),
    slice(None, None, -3),
    slice(9, 99),
    slice(5, 2),
    range(1, 9, 2),
    [],
    [3, -1, 3],
]


@pytest.mark.parametrize("key", [*KEYS, np.array([1, 0], np.uint8), (2, 1)], ids=repr)
def test_each_kind_of_key_reads_what_hf_reads(key):
    ours, theirs = both()
    assert ours[key] == theirs[key]
    assert ours["text"][key] == theirs["text"][key]
    assert ours.shuffle(seed=0)[key] == theirs.shuffle(seed=0).flatten_indices()[key]


def test_tensors_are_keys():
    ds = Dataset.from_dict({"n": [5, 6, 7]})
    assert (ds[torch.tensor(1)], ds[torch.tensor([2])], ds[np.array(0)]) == ({"n": 6}, {"n": [7]}, {"n": 5})


@pytest.mark.parametrize(
    ("key", "error"),
    [
        (12, IndexError),
        (-13, IndexError),
        ([0, 12], IndexError),
        (range(13), IndexError),
        ([2**70], IndexError),
        (True, TypeError),
        (1.0, TypeError),
        (None, TypeError),
        ("nope", ValueError),
    ],
)
def test_a_bad_key_raises_what_hf_raises(key, error):
    for ds in both():
        with pytest.raises(error):
            ds[key]


def test_a_column_is_a_lazy_sequence_like_hf_s():
    ours, theirs = (ds.take(11) for ds in both())
    for read in (repr, len, list, np.array, lambda column: column.index(2), lambda column: column.count(1)):
        assert np.array_equal(read(ours["group"]), read(theirs["group"]))
    assert ours["id"] == list(range(11)) == ours["id"] != ours["group"]
    assert repr(ours.take(2)["id"]) == "Column([0, 1])"
    tags, their_tags = ours["meta"]["inner"]["tag"], theirs["meta"]["inner"]["tag"]
    assert (list(tags), tags[1], tags[1:3]) == (list(their_tags), their_tags[1], their_tags[1:3])
    assert tags.features == parmap.Value("string")
    with pytest.raises(ValueError, match="nope"):
        ours["meta"]["nope"]


def test_iteration_gives_each_row_once_across_runs_and_shards(tmp_path):
    Dataset.from_dict({"n": range(30_000), "l": [[n] for n in range(30_000)]}).save_to_disk(tmp_path, num_shards=7)
    ds = parmap.load_from_disk(tmp_path).shuffle(seed=3)
    order = np.random.default_rng(3).permutation(30_000).tolist()
    assert list(ds) == [{"n": n, "l": [n]} for n in order]
    assert list(ds["n"]) == order
    assert type(next(iter(ds))) is dict


def test_rows_read_one_by_one_are_the_same_however_their_columns_are_stored(tmp_path):
    Dataset.from_dict({"n": range(300), "l": [[n] for n in range(300)]}).save_to_disk(tmp_path, num_shards=7)
    ds = parmap.load_from_disk(tmp_path)
    mapped = ds.shuffle(seed=0).map(lambda row: {"m": row["n"]})
    joined = parmap.concatenate_datasets([mapped, ds.skip(100), ds.shard(3, 1, contiguous=False)])
    for case in (ds, ds.skip(7), mapped, joined, joined.shuffle(seed=1).add_column("k", range(600))):
        rows = case.to_list()
        assert [case[index] for index in range(len(case))] == rows
        assert case.__getitems__([5, 250, 5]) == [rows[5], rows[250], rows[5]]


@pytest.mark.parametrize("drop_last_batch", [False, True])
def test_iter_gives_hf_s_batches(drop_last_batch):
    ours, theirs = both()
    assert list(ours.iter(5, drop_last_batch)) == list(theirs.iter(5, drop_last_batch))
    with pytest.raises(ValueError, match="batch_size"):
        ours.iter(0)


def test_json_is_parsed_however_it_is_read():
    values = [{"a": 1}, [2], "three", None]
    ds = Dataset.from_list([{"j": value} for value in values], on_mixed_types="use_json")
    assert ds.features == Features({"j": Json()})
    assert values == ds[:]["j"] == list(ds["j"]) == [ds[row]["j"] for row in range(4)] == ds.to_pandas()["j"].tolist()
    assert ds.batch(4)[0]["j"] == ds.flatten_indices().to_dict()["j"] == values


def test_it_describes_itself_as_hf_s_does():
    ours, theirs = (ds.select([3, 1]) for ds in both())
    for read in (repr, str, lambda ds: (ds.shape, ds.num_rows, ds.num_columns, ds.split, ds.format, ds.cache_files)):
        assert read(ours) == read(theirs)
    assert ours.data.to_pylist() == ours.to_list()
    assert ours.info.features == ours.features


def test_info_follows_operations_and_is_not_shared():
    ds = Dataset.from_dict({"n": [1, 2]}, split="dev")
    ds.info.description = "two numbers"
    out = ds.map(lambda row: {"m": 0}).shuffle().rename_column("n", "k")
    ds.info.description = "changed"
    assert (out.info.description, out.split, list(out.info.features)) == ("two numbers", "dev", ["k", "m"])


def test_a_dataset_in_files_pickles_by_reference(tmp_path):
    Dataset.from_dict({"text": [f"{n:1000}" for n in range(1000)]}).save_to_disk(tmp_path)
    ds = parmap.load_from_disk(tmp_path).select([5, 3]).with_format("numpy")
    assert ds[0]["text"].strip() == "5"
    data = pickle.dumps(ds)
    assert len(data) < 5000
    assert [text.strip() for text in pickle.loads(data)[:]["text"]] == ["5", "3"]


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda ds: pickle.loads(pickle.dumps(ds))])
def test_a_copy_has_the_rows_and_a_format_of_its_own(duplicate):
    ds = Dataset.from_dict({"n": [1]})
    other = duplicate(ds)
    other.set_format("arrow")
    assert type(other) is Dataset
    assert (ds[0], other[0].to_pylist()) == ({"n": 1}, [{"n": 1}])


def test_a_captured_dataset_counts_in_the_cache_key_by_its_rows_and_transform(cache_dir):
    def look_up(other):
        ds = Dataset.from_dict({"n": [0]})
        out = ds.map(lambda row: {"found": other[row["n"]]["v"]}, load_from_cache_file=True)
        return out[0]["found"], out.report.cached

    table = Dataset.from_dict({"v": [1, 2]})
    assert look_up(table) == (1, False)
    assert look_up(Dataset.from_dict({"v": [1, 2]})) == (1, True)
    assert look_up(table.select([1])) == (2, False)
    assert look_up(table.with_transform(lambda batch: {"v": [7]})) == (7, False)
    assert look_up(table.with_transform(lambda batch: {"v": [8]})) == (8, False)


def test_a_notebook_shows_the_first_rows_escaped_and_cut():
    ds = Dataset.from_dict({"<b>": [f"<row {n}>" + "x" * 5000 for n in range(1000)]})
    html = ds.with_transform(lambda batch: 1 / 0)._repr_html_()
    assert "1,000 rows" in html
    assert "&lt;row 4&gt;" in html
    assert "row 5" not in html
    assert "&lt;b&gt;" in html
    assert len(html) < 2000
    assert "&lt;row 0&gt;" in parmap.DatasetDict(train=ds)._repr_html_()


def test_everyday_work_imports_none_of_the_heavy_packages(run_script):
    run_script("""
        import sys
        import parmap

        ds = parmap.Dataset.from_dict({"n": [2, 1, 2, 1], "d": [{"l": [1.5]}] * 4, "s": ["a", "b", "a", None]})
        ds = ds.shuffle(seed=0).sort("s").flatten().class_encode_column("n").add_column("m", [1, 2, 3, 4])
        ds = parmap.concatenate_datasets([ds, ds.cast_column("m", parmap.Value("int8")).remove_columns("m")])
        ds.train_test_split(0.5, stratify_by_column="n"), ds.unique("s"), ds.batch(by_column="s"), list(ds)
        ds.with_format("numpy")[:], ds.to_json("a.jsonl"), ds.to_csv("a.csv"), ds.save_to_disk("saved")
        assert parmap.load_from_disk("saved").flatten_indices().to_list() == ds.to_list()
        assert not {"pandas", "torch", "datasets", "ray"} & sys.modules.keys()
    """)
