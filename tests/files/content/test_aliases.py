import gc
import os
import pickle
import shutil
from types import SimpleNamespace

import pytest

from parmap import Dataset, load_from_disk
from parmap.cache.cleaning import clean
from parmap.files.content import aliases, digests
from parmap.system.identity import file_identity

SHARD = "data-00000-of-00001.arrow"


def doubled(ds):
    return ds.map(lambda row: {"twice": f"{row['word']}" * 2})


def restore(folder):
    shutil.copytree(folder, copy := folder.with_name("backup"), copy_function=shutil.copyfile)
    os.replace(copy / SHARD, folder / SHARD)
    shutil.rmtree(copy)


@pytest.fixture
def saved(tmp_path, cache_dir, monkeypatch):
    monkeypatch.setattr(aliases, "_unread", {})
    Dataset.from_dict({"word": ["one", "two"]}).save_to_disk(tmp_path / "saved")
    return tmp_path / "saved"


@pytest.fixture
def reads(monkeypatch):
    paths, read = [], digests._read
    monkeypatch.setattr(digests, "_settle", lambda identity: True)
    monkeypatch.setattr(digests, "_read", lambda path, identity: paths.append(path) or read(path, identity))
    return paths


@pytest.mark.parametrize("opened", [load_from_disk, lambda folder: Dataset.from_file(str(folder / SHARD))])
def test_all_steps_are_hits_after_a_saved_dataset_was_touched(saved, opened):
    def run():
        return doubled(opened(saved).shuffle(seed=0).flatten_indices()).filter(lambda row: row["word"] in "one")

    assert not run().report.cached
    for touch in (lambda it: (it / SHARD).chmod(0o600), lambda it: os.utime(it / SHARD, (1e9, 1e9)), restore):
        touch(saved)
        assert run().report.cached


def test_an_edit_that_keeps_size_and_modification_time_is_a_miss_and_undoing_it_a_hit(saved):
    doubled(load_from_disk(saved))
    path, original = saved / SHARD, (saved / SHARD).read_bytes()
    for data, twice, is_hit in ((original.replace(b"one", b"uno"), "unouno", False), (original, "oneone", True)):
        before = file_identity(path)
        gc.collect()  # Windows will not write to a mapped file.
        while file_identity(path) == before:
            path.write_bytes(data)
            os.utime(path, ns=(before[1], before[1]))
        assert (lambda ds: (ds["twice"][0], ds.report.cached))(doubled(load_from_disk(saved))) == (twice, is_hit)


def test_a_saved_dataset_is_read_once_for_its_maps_and_not_to_be_opened(saved, reads):
    ds = load_from_disk(saved)
    assert not reads
    doubled(ds)
    digests._log_of.cache_clear()
    assert doubled(load_from_disk(saved)).report.cached
    assert doubled(pickle.loads(pickle.dumps(load_from_disk(saved)))).report.cached
    assert reads == [str(saved / SHARD)]


def test_a_large_file_is_read_only_once_a_step_has_cost_more_than_that(saved, reads, monkeypatch):
    monkeypatch.setattr(aliases, "CHEAP_BYTES", 0)
    monkeypatch.setattr(aliases, "time", SimpleNamespace(monotonic=iter([0, 0, 0, 1]).__next__))
    quick = doubled(load_from_disk(saved))
    assert not reads
    quick.remove_columns("word").map(lambda row: {"slow": row["twice"] + "!"})
    assert reads == [str(saved / SHARD)]
    restore(saved)
    assert doubled(load_from_disk(saved)).report.cached


def test_cleaning_keeps_the_first_names_that_an_entry_is_found_by(saved, cache_dir):
    doubled(load_from_disk(saved))
    restore(saved)
    for path in (cache_dir / "digests").iterdir():
        os.utime(path, (0, 0))
    clean(cache_dir, older_than=3600)
    assert doubled(load_from_disk(saved)).report.cached


def test_a_map_is_a_hit_on_the_rows_that_hf_has_read_again_from_a_touched_file(tmp_path, cache_dir):
    import datasets

    (path := tmp_path / "rows.jsonl").write_text('{"word": "one"}\n')
    loads = []
    for seconds in (1e9, 1.1e9):
        os.utime(path, (seconds, seconds))
        theirs = datasets.load_dataset("json", data_files=str(path), split="train", cache_dir=tmp_path / "hf")
        loads.append((theirs.cache_files[0]["filename"], doubled(Dataset.from_hf(theirs)).report.cached))
    assert loads[0][0] != loads[1][0]
    assert [is_hit for _, is_hit in loads] == [False, True]


def test_an_untouched_file_keeps_the_name_that_the_first_release_put_in_its_keys(saved):
    path = os.path.realpath(saved / SHARD)
    for _ in ("before its digest", "after it"):
        ds = load_from_disk(saved)
        assert [file.token for file in ds._table.mapped_files] == [f"{path}{file_identity(path)}"]
        doubled(ds)
