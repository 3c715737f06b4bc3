import gc
import json
import os
import pickle
import shutil
import sys
from pathlib import Path

import datasets
import fsspec
import pyarrow as pa
import pytest

import parmap
from parmap import Audio, DataFileError, Dataset, DatasetDict, load_from_disk
from tests.dataset.comparing import assert_same, both
from tests.stacks import needs

FIXTURE = Path(__file__).parent / "saved_v1"


def names_in(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*"))


@pytest.mark.parametrize("as_splits", [False, True])
def test_each_library_opens_the_other_s_folder(tmp_path, as_splits):
    ours, theirs = (ds.class_encode_column("text").shuffle(seed=1).with_format("numpy", ["id"]) for ds in both())
    ours.info.description = theirs.info.description = "twelve rows"
    shards = 3
    if as_splits:
        ours, theirs, shards = ours.train_test_split(seed=0), theirs.train_test_split(seed=0), {"train": 2}
    ours.save_to_disk(tmp_path / "ours", num_shards=shards)
    theirs.save_to_disk(tmp_path / "theirs", num_shards=shards)
    assert names_in(tmp_path / "ours") == names_in(tmp_path / "theirs")
    opened = load_from_disk(tmp_path / "theirs"), datasets.load_from_disk(tmp_path / "ours")
    assert_same(opened[0], theirs)
    assert_same(ours, opened[1])
    for ds in (loaded["test"] if as_splits else loaded for loaded in opened):
        assert (ds.info.description, ds.format["type"], ds.format["columns"]) == ("twelve rows", "numpy", ["id"])


@needs("datasets", "4.7", "has no Json")
def test_extension_types_survive_both_ways(tmp_path):
    features = datasets.Features({"grid": datasets.Array2D((1, 2), "int32"), "j": datasets.List(datasets.Json())})
    theirs = datasets.Dataset.from_dict({"grid": [[[1, 2]], [[3, 4]]], "j": [[{"a": 1}], [[2]]]}, features)
    theirs.save_to_disk(tmp_path / "theirs")
    load_from_disk(tmp_path / "theirs").select([1, 0]).save_to_disk(tmp_path / "ours")
    back = datasets.load_from_disk(tmp_path / "ours")
    assert (back.features, list(back)) == (features, list(theirs)[::-1])


def test_a_folder_of_format_version_1_still_opens():
    splits = load_from_disk(FIXTURE)
    assert splits["train"].to_dict() == {"text": ["good", "bad"], "label": [1, 0], "extra": [{"a": 1}, [2]]}
    assert splits["train"].features["label"].names == ["neg", "pos"]
    assert (splits["train"].split, splits["train"].info.description) == ("train", "Two reviews")


def test_a_later_format_version_is_refused(tmp_path):
    shutil.copytree(FIXTURE / "train", tmp_path / "saved", copy_function=shutil.copyfile)
    state = json.loads((tmp_path / "saved/state.json").read_text())
    (tmp_path / "saved/state.json").write_text(json.dumps({**state, "_parmap_format_version": 2}))
    with pytest.raises(DataFileError, match="version 2"):
        load_from_disk(tmp_path / "saved")


def test_an_empty_dataset_comes_back_with_its_features(tmp_path):
    ours, theirs = (ds.select([]) for ds in both())
    ours.save_to_disk(tmp_path / "ours")
    theirs.save_to_disk(tmp_path / "theirs")
    assert_same(load_from_disk(tmp_path / "theirs"), datasets.load_from_disk(tmp_path / "ours"))


def test_shards_follow_max_shard_size(tmp_path):
    Dataset.from_dict({"text": ["x" * 1000] * 100}).save_to_disk(tmp_path, max_shard_size="30kB")
    assert len(list(tmp_path.glob("*.arrow"))) == 4
    with pytest.raises(ValueError, match="500MB"):
        load_from_disk(tmp_path).save_to_disk(tmp_path, max_shard_size="large")


@pytest.fixture(params=["alone", "beside other files", "as the current folder"])
def saved(request, tmp_path, monkeypatch):
    """A folder that holds a save of 0 to 9, and the other files in it."""
    folder = tmp_path / "out" / "saved"
    Dataset.from_dict({"n": range(10)}).save_to_disk(folder, num_shards=3)
    others = []
    if request.param == "beside other files":
        (folder / "tokenizer").mkdir()
        (folder / "tokenizer/vocab.txt").write_text("mine")
        others = ["tokenizer", "tokenizer/vocab.txt"]
    if request.param == "as the current folder":
        monkeypatch.chdir(folder)
    return folder, others


@pytest.mark.needs("changing mapped files")
def test_saving_over_the_source_replaces_only_the_save_and_spares_open_datasets(saved):
    folder, others = saved
    old = load_from_disk(folder)
    old.filter(lambda row: row["n"] > 6).save_to_disk(folder)
    assert load_from_disk(folder)["n"] == [7, 8, 9]
    assert names_in(folder) == ["data-00000-of-00001.arrow", "dataset_info.json", "state.json", *others]
    assert os.listdir(folder.parent) == ["saved"]
    assert Path.cwd().exists()
    assert old["n"] == pickle.loads(pickle.dumps(old))["n"] == list(range(10))
    assert old.map(lambda row: {"m": row["n"]}, num_proc=2, start_method="spawn")["m"] == list(range(10))


@pytest.mark.skipif(sys.platform != "win32", reason="elsewhere the old files are deleted at once")
def test_on_windows_the_old_files_of_an_open_dataset_wait_in_a_hidden_folder_for_the_next_save(saved):
    folder, others = saved
    old = load_from_disk(folder)
    old.select([7, 8, 9]).save_to_disk(folder)
    assert load_from_disk(folder)["n"] == [7, 8, 9]
    assert old["n"] == pickle.loads(pickle.dumps(old))["n"] == list(range(10))
    del old
    gc.collect()
    Dataset.from_dict({"n": [1]}).save_to_disk(folder)
    assert names_in(folder) == ["data-00000-of-00001.arrow", "dataset_info.json", "state.json", *others]
    assert os.listdir(folder.parent) == ["saved"]


def test_splits_replace_a_dataset_and_a_dataset_replaces_splits(saved):
    folder, others = saved
    load_from_disk(folder, keep_in_memory=True).train_test_split(2, shuffle=False).save_to_disk(folder)
    assert load_from_disk(folder)["test"]["n"] == [8, 9]
    load_from_disk(folder, keep_in_memory=True)["test"].save_to_disk(folder)
    assert names_in(folder) == ["data-00000-of-00001.arrow", "dataset_info.json", "state.json", *others]


def test_a_failed_save_leaves_the_folder_as_it_was(saved):
    folder, _ = saved
    before = names_in(folder.parent)
    broken = Dataset.from_dict({"audio": [str(folder / "missing.wav")]}).cast_column("audio", Audio())
    with pytest.raises((OSError, DataFileError), match=r"missing\.wav"):
        DatasetDict(fine=load_from_disk(folder), broken=broken).save_to_disk(folder)
    assert names_in(folder.parent) == before
    assert load_from_disk(folder)["n"] == list(range(10))


def test_a_killed_save_leaves_the_old_rows_and_the_next_one_tidies_up(saved, run_script):
    folder, _ = saved
    killed = run_script(
        """
        import os, sys
        import parmap

        class Fatal:
            def __len__(self):
                return 1

            def __getitem__(self, index):
                os.kill(os.getpid(), 9)

        fine = parmap.Dataset.from_dict({"n": [1]})
        parmap.DatasetDict(fine=fine, fatal=parmap.Dataset.from_indexable(Fatal())).save_to_disk(sys.argv[1])
        """,
        folder,
        check=False,
    )
    assert abs(killed.returncode) == 9
    assert list(folder.parent.rglob(".parmap-saving-*"))
    load_from_disk(folder, keep_in_memory=True).save_to_disk(folder)
    assert load_from_disk(folder)["n"] == list(range(10))
    assert not list(folder.parent.rglob(".parmap-saving-*"))


@pytest.mark.needs("fork")
def test_a_reader_sees_one_whole_save_while_two_processes_keep_saving(run_script):
    run_script("""
        import os
        import parmap

        def save(rank):
            columns = {f"rank{rank}": [rank] * 6}
            parmap.Dataset.from_dict(columns).save_to_disk("saved", num_shards=2 + rank)

        save(0)
        writers = []
        for rank in range(2):
            if not (pid := os.fork()):
                for _ in range(15):
                    save(rank)
                os._exit(0)
            writers.append(pid)
        while writers:
            assert parmap.load_from_disk("saved").to_dict() in ({"rank0": [0] * 6}, {"rank1": [1] * 6})
            pid, status = os.waitpid(-1, os.WNOHANG)
            assert status == 0
            writers = [writer for writer in writers if writer != pid]
    """)


def test_local_media_are_embedded_and_urls_are_left(tmp_path):
    (tmp_path / "a.wav").write_bytes(b"sound")
    url = "http://127.0.0.1:1/b.wav"
    ds = Dataset.from_dict({"clips": [[str(tmp_path / "a.wav"), url], None]}, {"clips": parmap.List(Audio())})
    ds.save_to_disk(tmp_path / "saved")
    assert load_from_disk(tmp_path / "saved").to_dict() == {
        "clips": [[{"bytes": b"sound", "path": "a.wav"}, {"bytes": None, "path": url}], None]
    }


def test_a_remote_folder_is_saved_and_opened(tmp_path):
    url = f"memory://{tmp_path.name}/saved"
    DatasetDict(train=Dataset.from_dict({"n": [1, 2]})).save_to_disk(url)
    assert pickle.loads(pickle.dumps(load_from_disk(url)))["train"]["n"] == [1, 2]
    assert list(datasets.load_from_disk(url)["train"]["n"]) == [1, 2]


def test_the_wrong_folder_is_refused_with_what_it_holds(tmp_path):
    with pytest.raises(FileNotFoundError, match="load_dataset"):
        load_from_disk(tmp_path)
    with pytest.raises(FileNotFoundError, match="not found"):
        load_from_disk(tmp_path / "nowhere")
    with pytest.raises(FileNotFoundError, match="holds a DatasetDict"):
        Dataset.load_from_disk(FIXTURE)
    with pytest.raises(FileNotFoundError, match="holds a Dataset,"):
        DatasetDict.load_from_disk(FIXTURE / "train")


def test_what_cannot_be_saved_is_refused_before_anything_is_written(tmp_path):
    ds = Dataset.from_dict({"n": [1]})
    with pytest.raises(TypeError, match="with_format"):
        ds.with_transform(lambda batch: batch).save_to_disk(tmp_path / "saved")
    with pytest.raises(ValueError, match="folder"):
        DatasetDict({"../up": ds}).save_to_disk(tmp_path / "saved")
    assert names_in(tmp_path) == []


def test_a_url_behind_a_file_cache_is_not_taken_for_a_local_path(tmp_path):
    url, ds = f"memory://{tmp_path}/remote", Dataset.from_dict({"n": [1, 2]})
    storage = {"filecache": {"cache_storage": str(tmp_path / "cache")}}
    ds.save_to_disk(f"filecache::{url}/saved", storage_options=storage)
    ds.to_json(f"filecache::{url}/rows.jsonl", storage_options=storage)
    assert not (tmp_path / "remote").exists()
    assert load_from_disk(f"{url}/saved")["n"] == [1, 2]
    assert load_from_disk(f"filecache::{url}/saved", storage_options=storage)["n"] == [1, 2]
    with fsspec.open(f"{url}/rows.jsonl") as file:
        assert file.read() == b'{"n":1}\n{"n":2}\n'


def test_num_proc_changes_no_shard(tmp_path):
    ds = Dataset.from_dict({"text": [f"row {number}" for number in range(500)]}).shuffle(seed=0)
    ds.save_to_disk(tmp_path / "alone", num_shards=5)
    ds.save_to_disk(tmp_path / "shared", num_shards=5, num_proc=3)
    alone, shared = ({it.name: it.read_bytes() for it in tmp_path.glob(f"{n}/*.arrow")} for n in ("alone", "shared"))
    assert len(alone) == 5
    assert alone == shared


def test_a_shard_that_is_cut_between_two_batches_does_not_open(tmp_path):
    Dataset.from_dict({"n": range(100)}).save_to_disk(tmp_path / "saved")
    [shard] = tmp_path.glob("saved/*.arrow")
    with pa.OSFile(str(shard)) as file:
        assert len(pa.ipc.open_stream(file).read_next_batch()) < 100
        end = file.tell()
    os.truncate(shard, end)
    with pytest.raises(DataFileError, match="its end is missing"):
        load_from_disk(tmp_path / "saved")


def test_a_missing_remote_folder_is_named_without_its_password():
    with pytest.raises(FileNotFoundError, match="bucket/none") as caught:
        load_from_disk("memory://me:hunter2@bucket/none")
    assert "hunter2" not in str(caught.value)
