"""However a path is spelt, and on whichever system, it gives the same rows."""

import json
import os
import sys
from pathlib import Path

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from parmap import Dataset, DatasetDict, load_dataset, load_from_disk
from parmap.system import paths
from parmap.system.paths import from_file_url, reachable, with_slashes

only_windows = pytest.mark.skipif(sys.platform != "win32", reason="only Windows has drives, shares and reserved names")

FILES = ["test/c", "train/a/z", "train/a0/y", "train/b", "train/.hidden/x", "train/__pycache__/x"]
SPLITS = {"train": ["train/a/z", "train/a0/y", "train/b"], "test": ["test/c"]}
SPELLINGS = {
    "native": str,
    "relative": os.path.relpath,
    "slashes": lambda path: path.as_posix() + "/",
    "URL": Path.as_uri,
    "URL without escapes": lambda path: f"file://{path}",
    "URL with slashes": lambda path: f"file://{path.as_posix()}",
    "doubled slashes": lambda path: path.as_posix().replace("/", "//"),
}
if sys.platform == "win32":
    SPELLINGS |= {
        "prefixed": lambda path: f"\\\\?\\{path}",
        "small drive letter": lambda path: str(path)[0].lower() + str(path)[1:],
        "no drive": lambda path: str(path)[2:],
    }


def fill(folder):
    for name in FILES:
        path = Path(reachable(folder / f"{name}.jsonl"))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"name": name}))
    return folder


def names(splits):
    return {split: [row["name"] for row in rows] for split, rows in splits.items()}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_of_a_folder_gives_the_same_splits_in_the_same_order(tmp_path, monkeypatch, spelling):
    monkeypatch.chdir(tmp_path)
    folder = SPELLINGS[spelling](fill(tmp_path / "test" / "données 数据"))
    assert names(load_dataset("json", data_dir=folder, streaming=True)) == SPLITS
    patterns = {split: f"{folder}/{split}/**/*.jsonl" for split in SPLITS}
    assert names(load_dataset("json", data_files=patterns)) == SPLITS


def test_a_file_system_that_spells_the_folder_its_own_way_keeps_the_splits_apart(tmp_path):
    memory = fsspec.filesystem("memory")
    memory.pipe({f"/{tmp_path.name}/{name}.jsonl": json.dumps({"name": name}).encode() for name in FILES})
    try:
        assert names(load_dataset("json", data_dir=f"simplecache::memory://{tmp_path.name}")) == SPLITS
    finally:
        memory.rm(f"/{tmp_path.name}", recursive=True)


def test_folders_give_their_partitions(tmp_path):
    for language in ("de", "en"):
        (tmp_path / f"data/lang={language}").mkdir(parents=True)
        pq.write_table(pa.table({"n": [1]}), tmp_path / f"data/lang={language}/part.parquet")
    assert load_dataset("parquet", data_dir=tmp_path / "data", split="train", partitioning="hive")["lang"] == [
        "de",
        "en",
    ]


def test_a_stream_resumes_from_a_copy_in_another_folder(tmp_path):
    first, second = (load_dataset("json", data_dir=fill(tmp_path / it), streaming=True)["train"] for it in "ab")
    next(rows := iter(first))
    second.load_state_dict(first.state_dict())
    assert list(second) == list(rows) != []


def test_long_paths_load_cache_save_and_export(tmp_path, monkeypatch):
    deep = tmp_path.joinpath(*["längerer Name " * 5 + "数"] * 4)
    monkeypatch.setenv("PARMAP_CACHE_DIR", str(deep / "cache"))
    splits = load_dataset("json", data_dir=fill(deep / "data"))
    assert names(splits) == SPLITS
    assert load_dataset("json", data_dir=tmp_path, data_files="**/c.jsonl", split="train")["name"] == ["test/c"]
    for cached in (False, True):
        out = splits["test"].map(lambda row: {"é": "数\n"}, cache_file_name=str(deep / "copy.arrow"))
        assert out.report.cached == cached
    for count in (2, 3, 3):
        grown = splits["train"].select(range(count)).map(lambda row: {"file": row["name"] + "!"}, incremental=True)
        assert grown["file"] == [f"{name}!" for name in SPLITS["train"][:count]]
    assert grown.report.cached
    out.save_to_disk(deep / "saved")
    out.to_json(deep / "out.jsonl.gz")
    exported = load_dataset("json", data_files=str(deep / "out.jsonl.gz"), split="train")
    for back in load_from_disk(deep / "saved"), Dataset.from_file(str(deep / "copy.arrow")), exported:
        assert back.to_list() == [{"name": "test/c", "é": "数\n"}]


def test_a_file_url_names_the_same_place_for_writing_and_reading(tmp_path):
    rows = Dataset.from_dict({"n": [1]})
    rows.save_to_disk((tmp_path / "saved").as_uri())
    rows.to_csv((tmp_path / "out.csv").as_uri())
    assert load_from_disk(tmp_path / "saved")["n"] == load_from_disk((tmp_path / "saved").as_uri())["n"] == [1]
    assert (tmp_path / "out.csv").read_bytes() == b"n\n1\n"


def test_text_is_written_as_utf8_with_the_same_line_ends_everywhere(tmp_path):
    rows = Dataset.from_dict({"é": ["数\n"]})
    rows.to_csv(tmp_path / "plain.csv")
    rows.to_csv(tmp_path / "pandas.csv", na_rep="-")
    rows.to_json(tmp_path / "rows.json", force_ascii=False)
    assert (tmp_path / "plain.csv").read_bytes() == (tmp_path / "pandas.csv").read_bytes() == 'é\n"数\n"\n'.encode()
    assert (tmp_path / "rows.json").read_bytes() == '{"é":"数\\n"}\n'.encode()


@only_windows
def test_shares_and_drives_keep_their_meaning():
    assert from_file_url("file://server/share/a.csv") == "//server/share/a.csv"
    assert from_file_url("file:///C:/a.csv") == from_file_url("file://localhost/C:/a.csv") == "C:/a.csv"
    for start, prefixed in ("//server/share/", "\\\\?\\UNC\\server\\share\\"), ("C:/", "\\\\?\\C:\\"):
        assert reachable(long := start + "x" * 250) == reachable(reachable(long)) == prefixed + "x" * 250
        assert with_slashes(reachable(long)) == long


@only_windows
@pytest.mark.parametrize("name", ["aux", "NUL.v2", "en:train", "train.", "a?", "C:train", "\\train", "..\\train"])
def test_a_split_whose_name_windows_forbids_is_refused_before_anything_is_written(tmp_path, name):
    with pytest.raises(ValueError, match="cannot be saved"):
        DatasetDict({name: Dataset.from_dict({"n": [1]})}).save_to_disk(tmp_path / "saved")
    assert os.listdir(tmp_path) == []


def test_a_folder_may_begin_with_a_tilde_and_name_no_user(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("USERNAME", raising=False)  # Windows would guess another user's home from it.
    Dataset.from_dict({"n": [1]}).save_to_disk("~no such user")
    assert load_from_disk("~no such user")["n"] == load_from_disk(tmp_path / "~no such user")["n"] == [1]


def test_on_windows_no_server_is_asked_for_a_text_that_only_begins_like_a_share(monkeypatch):
    monkeypatch.setattr(paths, "_ON_WINDOWS", True)
    texts = [r"\\begin\{(\w+)\}", r"\\cite\w*", r"\\n\\t", "//cdn.example.org/lib/a.js", "// a comment"]
    shares = [r"\\nas.lab\data\a.txt", "//nas/d/a", r"\\?\UNC\nas\c$\a", r"\\?\C:\a", "C:/a", "/a"]
    assert list(filter(paths.is_worth_a_look, [*texts, *shares])) == shares
