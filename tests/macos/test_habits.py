"""What a program meets on a Mac: /tmp and /var are links, the Finder leaves files, and few files may be open."""

import json
import os
import subprocess
import sys
import unicodedata
from unittest import mock

import pytest
import threadpoolctl

import parmap

WORKERS = {"num_proc": 1, "backend": "multiprocessing"}  # Named, or so short a job would start none.


def add_length(row):
    return {"length": len(row["text"].split())}


def write_rows(path, *texts):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def show_in_finder(top):
    for folder, _, _ in list(os.walk(top)):
        with open(os.path.join(folder, ".DS_Store"), "wb") as file:
            file.write(b"\0\0\0\1Bud1")


@pytest.fixture
def linked(tmp_path, monkeypatch):
    """A folder that is reached through a link, and holds the cache."""
    (tmp_path / "private/var").mkdir(parents=True)
    (tmp_path / "var").symlink_to("private/var")
    monkeypatch.setenv("PARMAP_CACHE_DIR", str(tmp_path / "var/cache"))
    return tmp_path / "var"


def test_a_map_of_hfs_files_behind_a_link_is_cached_under_either_path(linked):
    import datasets  # Here, since workers import this module.

    datasets.Dataset.from_dict({"text": ["a b", "c"]}).save_to_disk(linked / "saved")
    first, second = (
        parmap.Dataset.from_hf(datasets.load_from_disk(folder / "saved")).map(add_length, **WORKERS)
        for folder in (linked, linked.resolve())
    )
    assert list(first["length"]) == list(second["length"]) == [2, 1]
    assert (first.report.cached, second.report.cached) == (False, True)


def test_a_dataset_is_saved_over_its_own_folder_under_the_other_path(linked):
    parmap.Dataset.from_dict({"text": ["a b", "c"]}).save_to_disk(linked / "saved")
    parmap.load_from_disk(linked / "saved").map(add_length).save_to_disk(linked.resolve() / "saved")
    assert list(parmap.load_from_disk(linked / "saved")["length"]) == [2, 1]


def test_the_finders_files_disturb_no_load_hit_save_or_cleaning(tmp_path, cache_dir):
    def prepare():
        rows = parmap.load_dataset("json", data_dir=str(tmp_path / "data"), split="train").map(add_length)
        rows.save_to_disk(tmp_path / "saved")
        return rows

    write_rows(tmp_path / "data" / unicodedata.normalize("NFD", "été.jsonl"), "a b", "c")
    (tmp_path / "data/._été.jsonl").write_bytes(b"\0\5\26\7")
    prepare()
    show_in_finder(tmp_path)
    assert prepare().report.cached
    show_in_finder(tmp_path)
    assert list(parmap.load_from_disk(tmp_path / "saved")["length"]) == [2, 1]
    for arguments in (["list"], ["clean", "--max-size", "0B"]):
        done = subprocess.run([sys.executable, "-m", "parmap", "cache", *arguments], capture_output=True, text=True)
        assert (done.returncode, done.stderr, "DS_Store" in done.stdout) == (0, "", False)


def test_more_files_than_may_be_open_are_loaded_mapped_saved_and_streamed(tmp_path, cache_dir):
    texts = [f"row {number}" for number in range(300)]
    for number, text in enumerate(texts):
        write_rows(tmp_path / f"data/{number:03}.jsonl", text)
    rows = parmap.load_dataset("json", data_dir=str(tmp_path / "data"), split="train")
    rows.save_to_disk(tmp_path / "saved", num_shards=300)
    assert list(parmap.load_from_disk(tmp_path / "saved").map(add_length, **WORKERS)["text"]) == texts
    stream = parmap.load_dataset("json", data_dir=str(tmp_path / "data"), split="train", streaming=True)
    assert sorted(row["text"] for row in stream.shuffle(seed=0)) == sorted(texts)


@pytest.mark.filterwarnings("ignore:item 1 was skipped")
def test_the_loaded_libraries_are_not_scanned_for_each_skipped_item():
    with mock.patch("threadpoolctl.ThreadpoolController", wraps=threadpoolctl.ThreadpoolController) as scan:
        assert list(parmap.imap(int, ["1", *"x" * 50], on_error="skip")) == [1]
    assert scan.call_count < 5
