"""The cache, saves and exports where an open or mapped file cannot be replaced or deleted."""

import gc
import mmap
import os
import runpy
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

from parmap import Dataset, DatasetDict, load_from_disk
from parmap.cache.cleaning import clean, list_entries
from parmap.files.scratch import write_atomically
from parmap.system import removing

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the stand-in for Windows' rule reads Linux's /proc")

NUMBERS = list(range(200))


@pytest.fixture(autouse=True)
def windows_rule(monkeypatch, cache_dir):
    runpy.run_path(str(Path(__file__).parent / "site/sitecustomize.py"))["enforce"](
        monkeypatch.setattr, monkeypatch.setenv
    )
    monkeypatch.setattr(removing, "_PAUSES", (0,))


@pytest.fixture
def source(tmp_path):
    Dataset.from_dict({"n": NUMBERS}).save_to_disk(tmp_path / "source", num_shards=2)
    return load_from_disk(tmp_path / "source")


def as_text(row):
    return {"text": str(row["n"])}


def names_in(folder):
    return sorted(path.relative_to(folder) for path in folder.rglob("*"))


def test_the_stand_in_refuses_a_mapped_file_its_folder_and_another_process_s_open_file(tmp_path):
    (path := tmp_path / "in/file").parent.mkdir()
    path.write_bytes(b"data")
    with open(path, "rb") as file:
        reader = subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=[file.fileno()])
    with reader, pytest.raises(PermissionError, match="WinError 32"):
        path.unlink()
    with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0):
        for change in (lambda: os.ftruncate(file.fileno(), 1), lambda: path.parent.rename(tmp_path / "out")):
            with pytest.raises(PermissionError):
                change()
    path.unlink()


def test_a_replacement_waits_for_a_short_reader(tmp_path, monkeypatch):
    write_atomically(tmp_path / "note", "old")
    with open(tmp_path / "note") as reader:
        monkeypatch.setattr(removing.time, "sleep", lambda seconds: reader.close())
        write_atomically(tmp_path / "note", "new")
    assert (tmp_path / "note").read_text() == "new"


def test_a_result_whose_segment_was_rewritten_in_another_type_is_finished(source):
    def mixed(row):
        return {"m": 0.5 if row["n"] == 199 else row["n"]}

    outs = [source.map(mixed, num_proc=2), source.map(mixed)]
    assert [(out.report.cached, out["m"]) for out in outs] == [(hit, [*NUMBERS[:-1], 0.5]) for hit in (False, True)]


def test_an_entry_that_is_replaced_while_arrow_maps_it_is_not_taken_for_damaged_and_goes_later(source, cache_dir):
    mapped = source.map(as_text).with_format("arrow")[:]
    gc.collect()
    with warnings.catch_warnings(action="error"):
        assert source.map(as_text, load_from_cache_file=False)["text"] == mapped["text"].to_pylist()
        assert clean(cache_dir) == []
        assert sorted(item.state for item in list_entries(cache_dir)) == ["retired", "whole"]
    del mapped
    assert [item.state for item in clean(cache_dir)] == ["retired"]
    assert source.map(as_text).report.cached


def test_a_temporary_result_goes_when_the_next_is_made(cache_dir):
    def large():
        return Dataset.from_dict({"n": NUMBERS}).map(lambda row: {"text": "x" * 20_000 + str(row["n"])})

    large()
    before = set(cache_dir.rglob("*.segment"))
    gc.collect()
    kept = large()
    assert before and not any(path.exists() for path in before) and kept[7]["text"].endswith("x7")


@pytest.mark.parametrize("as_splits", [False, True])
def test_saving_over_a_mapped_folder_is_refused_and_loses_nothing(tmp_path, source, as_splits):
    folder = tmp_path / "out/saved"
    (DatasetDict(a=source, b=source) if as_splits else source).save_to_disk(folder)
    before, opened = names_in(folder.parent), load_from_disk(folder / "a" if as_splits else folder)
    with pytest.raises(PermissionError, match=r"Cannot replace .*saved: .* has it open.* It is unchanged"):
        opened.select([3]).save_to_disk(folder)
    assert names_in(folder.parent) == before
    assert opened["n"] == load_from_disk(folder / "b" if as_splits else folder)["n"] == NUMBERS


def test_a_dataset_that_was_read_into_memory_can_be_saved_over_its_folder(tmp_path):
    Dataset.from_dict({"n": NUMBERS}).save_to_disk(folder := tmp_path / "out/saved", num_shards=3)
    load_from_disk(folder, keep_in_memory=True).select([3]).save_to_disk(folder)
    assert load_from_disk(folder)["n"] == [3] and os.listdir(folder.parent) == ["saved"]


def test_an_open_export_stays_as_it_is_and_the_rows_for_it_are_kept(source, tmp_path):
    name = str(tmp_path / "out/rows.arrow")
    source.map(as_text, cache_file_name=name)
    opened = Dataset.from_file(name)
    assert source.map(as_text, cache_file_name=name).report.cached
    for write in (lambda: source.select([1]).map(as_text, cache_file_name=name), lambda: source.to_parquet(name)):
        with pytest.raises(PermissionError, match=r"Cannot replace .*rows\.arrow"):
            write()
    assert opened["n"] == NUMBERS and os.listdir(tmp_path / "out") == ["rows.arrow"]
    del opened
    gc.collect()
    assert source.select([1]).map(as_text, cache_file_name=name).report.cached
    assert Dataset.from_file(name)["text"] == ["1"]
