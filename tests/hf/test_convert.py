import gc
import pickle
import subprocess
import sys

import datasets
import numpy as np
import pyarrow as pa
import pytest

import parmap
from parmap import Dataset, DatasetDict, config
from parmap.cache.cleaning import clean
from parmap.system import files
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
    for copy in (converted, pickle.loads(pickle.dumps(converted))):
        assert (copy.features, copy.to_list()) == (theirs.features, theirs.to_list())
        assert copy.data.column_names == theirs.column_names
    assert_same(Dataset.from_hf(converted), theirs)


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


@pytest.fixture(params=["listed", "compared"])
def mappings(request, monkeypatch):
    """Run a test again as on a system that does not list a process's mappings."""
    if request.param == "compared":
        monkeypatch.setattr(files, "_mappings", list)


@pytest.mark.usefixtures("mappings")
@pytest.mark.skipif(sys.platform == "win32", reason="Windows does not replace a mapped file")
def test_the_rows_are_those_that_hf_shows_even_if_its_file_was_replaced(tmp_path):
    Dataset.from_dict({"n": [1]}).save_to_disk(tmp_path)
    theirs = datasets.load_from_disk(tmp_path)
    assert Dataset.from_hf(theirs).cache_files == theirs.cache_files
    Dataset.from_dict({"n": [2]}).save_to_disk(tmp_path)
    assert Dataset.from_hf(theirs)["n"] == [1]
    newer = datasets.load_from_disk(tmp_path)
    assert [Dataset.from_hf(it)["n"] for it in (theirs, newer)] == [[1], [2]]


@pytest.mark.usefixtures("mappings")
@pytest.mark.skipif(sys.platform == "win32", reason="Windows does not replace a mapped file")
def test_two_files_that_swapped_names_are_told_apart(tmp_path):
    Dataset.from_dict({"n": [1, 2]}).save_to_disk(tmp_path, num_shards=2)
    theirs = datasets.load_from_disk(tmp_path)
    first, second = sorted(tmp_path.glob("*.arrow"))
    for old, new in [(first, tmp_path / "aside"), (second, first), (tmp_path / "aside", second)]:
        old.rename(new)
    assert Dataset.from_hf(theirs)["n"] == [1, 2]


@pytest.mark.usefixtures("mappings")
def test_a_map_of_a_dataset_from_hf_is_cached(tmp_path):
    datasets.Dataset.from_dict({"x": [0.5, float("nan")], "text": ["a", ""]}).save_to_disk(tmp_path, num_shards=2)
    maps = [Dataset.from_hf(datasets.load_from_disk(tmp_path)).map(lambda row: {"k": str(row)}) for _ in range(2)]
    assert [ds.report.cached for ds in maps] == [False, True]


@pytest.mark.usefixtures("mappings")
def test_a_slice_that_has_nothing_of_some_files_stays_in_the_others(tmp_path):
    Dataset.from_dict({"n": range(100)}).save_to_disk(tmp_path)
    source = parmap.load_from_disk(tmp_path)
    halves = [source.shard(2, half, contiguous=True).map(lambda row: {"k": str(row["n"])}) for half in (0, 1)]
    ours = Dataset.from_hf(parmap.concatenate_datasets(halves).to_hf().select(range(10)))
    assert ours.cache_files and ours["k"] == list(map(str, range(10)))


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
    with pytest.warns(UserWarning, match="jax"):
        theirs = datasets.Dataset.from_dict({"a": [1]})
        theirs._format_type = "jax"  # set_format would import the library
        assert Dataset.from_hf(theirs)[0] == {"a": 1}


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


ROWS = 6000


def widen(row):
    return {"wide": row["text"] * 50, "n": row["n"] + 1}


def saved(folder):
    columns = {"n": range(ROWS), "text": [f"row {i:06}" for i in range(ROWS)], "odd": [i % 2 for i in range(ROWS)]}
    if not (folder / "saved").exists():
        Dataset.from_dict(columns).save_to_disk(folder / "saved", num_shards=3)
    return parmap.load_from_disk(folder / "saved")


def bytes_in(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


IN_FILES = {
    "mapped": lambda ds: ds.map(widen, num_proc=2),
    "mapped and cut": lambda ds: ds.map(widen, num_proc=2).skip(1500).take(3000).rename_column("wide", "w"),
    "mapped and shuffled": lambda ds: ds.map(widen, num_proc=2).shuffle(seed=0),
    "shuffled and mapped": lambda ds: ds.shuffle(seed=0).map(widen, num_proc=2),
}


def test_mapped_rows_reach_hf_without_a_copy(tmp_path):
    ours = saved(tmp_path).map(widen, num_proc=2)
    on_disk, in_memory = bytes_in(config.cache_dir()), pa.total_allocated_bytes()
    copy = pickle.loads(pickle.dumps(ours.to_hf()))
    assert bytes_in(config.cache_dir()) == on_disk
    assert pa.total_allocated_bytes() - in_memory < 100_000 < copy.data.nbytes / 10


def test_hfs_dataset_outlives_ours_and_opens_from_a_small_pickle_without_parmap(tmp_path):
    made = [step(saved(tmp_path)) for step in IN_FILES.values()]
    parmap.disable_caching()
    try:
        made.append(saved(tmp_path).map(widen, num_proc=2))
    finally:
        parmap.enable_caching()
    rows, theirs = [ds.to_list() for ds in made], [ds.to_hf() for ds in made]
    del made
    gc.collect()
    clean(config.cache_dir(), older_than=0)
    assert max(len(pickle.dumps(ds)) for ds in theirs) < 40_000
    script = (
        "import pickle, sys; sys.modules['parmap'] = None; made, rows = pickle.load(sys.stdin.buffer);"
        "assert [ds.to_list() for ds in made] == rows;"
        "again = pickle.dumps([ds.remove_columns('odd') for ds in made]); assert len(again) < 200_000;"
        "assert [ds[-1]['n'] for ds in pickle.loads(again)] == [each[-1]['n'] for each in rows]"
    )
    subprocess.run([sys.executable, "-c", script], input=pickle.dumps((theirs, rows)), check=True)


@pytest.mark.parametrize("name", IN_FILES)
def test_the_fingerprint_is_stable_so_hf_caches_its_maps(name, tmp_path):
    first, second = (IN_FILES[name](saved(tmp_path)).to_hf() for _ in range(2))
    assert first._fingerprint == second._fingerprint != IN_FILES[name](saved(tmp_path).skip(1)).to_hf()._fingerprint
    files = [ds.take(10).map(lambda row: {"m": 1}).cache_files for ds in (first, second)]
    assert files[0] == files[1] != []


def test_the_fingerprint_of_rows_in_memory_follows_their_values():
    def fingerprint(last, **keywords):
        return Dataset.from_dict({"n": [*range(3000), last], "text": ["a"] * 3001}).map(widen, **keywords).to_hf()

    assert fingerprint(1)._fingerprint == fingerprint(1, num_proc=2)._fingerprint != fingerprint(2)._fingerprint


def test_a_table_that_hf_has_cast_stays_in_its_file(tmp_path):
    saved(tmp_path)
    theirs = datasets.load_from_disk(tmp_path / "saved").cast_column("text", datasets.Image(decode=False))
    ours = Dataset.from_hf(theirs)
    assert ours.cache_files == theirs.cache_files
    for copy in (ours, ours.to_hf()):
        assert len(pickle.dumps(copy)) < 10_000
        assert pickle.loads(pickle.dumps(copy))[-1] == theirs[-1]
