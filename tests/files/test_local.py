import bz2
import gzip
import lzma
import os
import random
import zipfile
from pathlib import Path

import pyarrow as pa
import pytest

from parmap import DataFileError
from parmap.files.opening import open_content, open_stored
from parmap.files.patterns import Finder

DATA = random.Random(0).randbytes(50_000).hex().encode()
COMPRESSORS = {
    "gzip": gzip.compress,
    "bz2": bz2.compress,
    "xz": lambda data: lzma.compress(data, preset=0),
    "zstd": lambda data: pa.compress(data, "zstd", asbytes=True),
    "lz4": lambda data: pa.compress(data, "lz4", asbytes=True),
}


def content_of(file):
    with open_content(file) as content:
        return content.read(1 << 20)


@pytest.mark.parametrize("name", COMPRESSORS)
def test_compression_is_told_by_content_and_all_streams_are_read(tmp_path, name):
    (tmp_path / "data.txt").write_bytes(COMPRESSORS[name](DATA) + COMPRESSORS[name](b"more"))
    assert content_of(*Finder().resolve([tmp_path / "data.txt"])) == DATA + b"more"


@pytest.mark.parametrize("name", COMPRESSORS)
def test_a_compressed_file_that_is_cut_short_is_refused(tmp_path, name):
    (tmp_path / "data").write_bytes(COMPRESSORS[name](DATA)[:-20])
    with pytest.raises(DataFileError, match=f"data is damaged or cut short: its {name} data"):
        content_of(*Finder().resolve([tmp_path / "data"]))


@pytest.mark.parametrize("text", [b"plain", b"BZh9 is text", b""])
def test_a_file_that_only_its_name_calls_compressed_is_read_as_it_is(tmp_path, text):
    (tmp_path / "data.gz").write_bytes(text)
    assert content_of(*Finder().resolve([tmp_path / "data.gz"])) == text


def test_a_name_that_an_archive_lists_twice_is_one_file_with_the_later_content(tmp_path):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.writestr("a.txt", "old")
        with pytest.warns(UserWarning, match="Duplicate"):
            archive.writestr("a.txt", "new")
    assert [content_of(file) for file in Finder().resolve([tmp_path / "all.zip"])] == [b"new"]


def test_a_zip_archive_stands_for_its_files(tmp_path):
    with zipfile.ZipFile(tmp_path / "all.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name in ("b.txt", "in/a.txt", "__MACOSX/._b.txt", "README.md"):
            archive.writestr(name, name)
    assert [content_of(file) for file in Finder().resolve([tmp_path / "all.zip"])] == [b"b.txt", b"in/a.txt"]
    assert [content_of(file) for file in Finder().resolve([f"zip://in/*.txt::{tmp_path}/all.zip"])] == [b"in/a.txt"]


def test_patterns_give_sorted_files_and_pass_over_hidden_ones(tmp_path):
    folder = tmp_path / "my [data]"
    for name in ("b.json", "a.json", "x[1].json", "in/c.json", ".h.json", "__pycache__/d.json", "dataset_info.json"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()

    def names(*patterns):
        return [Path(file.url).relative_to(folder).as_posix() for file in Finder().resolve(patterns, str(folder))]

    assert names("**/*.json") == names(folder) == ["a.json", "b.json", "in/c.json", "x[1].json"]
    assert names("b.json", "[ab].json", "x[1].json") == ["b.json", "a.json", "b.json", "x[1].json"]
    assert names(".*", "dataset_info.json", "__pycache__/*") == [".h.json", "dataset_info.json", "__pycache__/d.json"]
    with pytest.raises(FileNotFoundError, match=r"Unable to find .*\*.csv"):
        names("a.json", "*.csv")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="Windows has no pipes in folders")
def test_a_pipe_is_refused_without_waiting_for_it(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(DataFileError, match="is a pipe"):
        Finder().resolve([tmp_path / "pipe"])


def test_a_file_that_grows_while_it_is_read_is_noticed(tmp_path):
    (tmp_path / "data").write_bytes(b"abcd")
    stored = open_stored(*Finder().resolve([tmp_path / "data"]))
    assert stored.read(2) == b"ab"
    (tmp_path / "data").write_bytes(b"ABCDE")
    with pytest.raises(DataFileError, match="had 4 bytes and now has 5"):
        stored.read(2)
