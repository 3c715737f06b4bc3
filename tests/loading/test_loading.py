import gzip
import json
import os
import threading

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from parmap import DataFileError, Dataset, DatasetDict, Features, IterableDatasetDict, Value, load_dataset
from parmap.files.patterns import Finder
from parmap.formats import get_format
from tests.formats.reading import rows_of
from tests.http_server import serve

FORMATS = ["json", "csv", "text", "parquet", "arrow"]


def write(path, format, texts):
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pa.table({"text": texts})
    if format == "parquet":
        pq.write_table(table, path, row_group_size=500, compression="none")
    elif format == "arrow":
        with pa.ipc.new_stream(str(path), table.schema) as writer:
            writer.write_table(table, max_chunksize=500)
    else:
        lines = [json.dumps({"text": text}) for text in texts] if format == "json" else texts
        path.write_text("text\n" * (format == "csv") + "".join(line + "\n" for line in lines))
    return str(path)


def long_texts(count):
    return [f"row {number} " + "x" * 1000 for number in range(count)]


@pytest.mark.parametrize("format", FORMATS)
def test_rows_do_not_depend_on_workers_threads_or_streaming(tmp_path, format):
    texts = long_texts(9000)
    files = [write(tmp_path / "a", format, texts), write(tmp_path / "b", format, ["last"])]
    threads = set(threading.enumerate())
    for num_proc in (None, 0, 2):
        dataset = load_dataset(
            format,
            data_files=files,
            split="train",
            num_proc=num_proc,
            cache_dir=tmp_path / "cache",
            download_mode="force_redownload",
        )
        assert dataset.to_dict() == {"text": [*texts, "last"]}
    assert not [thread for thread in set(threading.enumerate()) - threads if "parmap" in thread.name]
    stream = load_dataset(format, data_files=files, split="train", streaming=True)
    assert [row["text"] for row in stream] == [*texts, "last"]


@pytest.mark.parametrize("format", ["csv", "parquet"])
def test_workers_that_start_afresh_read_the_same_rows(tmp_path, format, monkeypatch):
    monkeypatch.setenv("PARMAP_START_METHOD", "spawn")
    files = {split: write(tmp_path / split, format, [split]) for split in ("train", "test")}
    splits = load_dataset(format, data_files=files, num_proc=1)
    assert {split: dataset["text"][0] for split, dataset in splits.items()} == {"train": "train", "test": "test"}


def test_a_fault_in_one_file_ends_the_threads_and_leaves_nothing_in_the_cache(tmp_path, cache_dir):
    files = [write(tmp_path / f"{number}.jsonl", "json", ["x"]) for number in range(20)]
    (tmp_path / "3.jsonl").write_text("oops")
    with pytest.raises(DataFileError, match=r"3\.jsonl, line 1"):
        load_dataset("json", data_files=files)
    assert not [thread for thread in threading.enumerate() if thread.name == "parmap-load"]
    assert not list(cache_dir.rglob("*.arrow*"))


def test_the_same_files_hit_the_cache_and_a_change_at_the_same_size_and_time_misses(tmp_path):
    path = write(tmp_path / "a.jsonl", "json", ["old"])
    first = load_dataset("json", data_files=path, split="train")
    assert first.cache_files
    assert load_dataset("json", data_files=path, split="train").cache_files == first.cache_files
    before = os.stat(path)
    write(tmp_path / "a.jsonl", "json", ["new"])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert load_dataset("json", data_files=path, split="train")["text"] == ["new"]
    assert first["text"] == ["old"]


def test_keywords_and_features_are_part_of_the_key(tmp_path):
    (path := tmp_path / "a.csv").write_text("a,b\n1,2\n")
    assert load_dataset("csv", data_files=path, split="train")[0] == {"a": 1, "b": 2}
    assert load_dataset("csv", data_files=path, split="train", usecols=["b"])[0] == {"b": 2}
    assert load_dataset("csv", data_files=path, split="train", features=Features(a=Value("string")))[0] == {"a": "1"}


def test_a_map_over_a_second_load_is_cached(tmp_path):
    files = {split: write(tmp_path / split, "json", [split]) for split in ("train", "test")}
    loads = [load_dataset("json", data_files=files, split=split) for split in ("train", "test", "train")]
    results = [dataset.map(lambda row: {"n": len(row["text"])}) for dataset in loads]
    assert [(result[0]["n"], result.report.cached) for result in results] == [(5, False), (4, False), (5, True)]


def test_splits_share_their_features_and_may_be_empty(tmp_path):
    contents = {"train": '{"a": 1, "label": "x"}', "none": "", "test": '{"a": 0.5}'}
    for name, content in contents.items():
        (tmp_path / name).write_text(content)
    splits = load_dataset("json", data_dir=tmp_path, data_files={name: name for name in contents})
    assert type(splits) is DatasetDict
    assert {name: dataset.to_list() for name, dataset in splits.items()} == {
        "train": [{"a": 1.0, "label": "x"}],
        "none": [],
        "test": [{"a": 0.5, "label": None}],
    }
    assert splits["train"].features == splits["none"].features == splits["test"].features


def test_split_decides_the_shape_of_the_result(tmp_path):
    files = {split: write(tmp_path / split, "text", [split] * 2) for split in ("train", "test")}
    first, second = load_dataset("text", data_files=files, split=["test", "train[1:]"], keep_in_memory=True)
    assert (type(first), first.split, len(second), first.cache_files) == (Dataset, "test", 1, [])
    assert load_dataset("text", data_files=files, split={"one": "all"})["one"].num_rows == 4
    streams = load_dataset("text", data_files=files, streaming=True)
    assert (type(streams), list(streams)) == (IterableDatasetDict, ["train", "test"])
    both = load_dataset("text", data_files=files, streaming=True, split="test+train")
    assert [row["text"] for row in both] == ["test", "test", "train", "train"]


@pytest.mark.parametrize(
    ("path", "keywords", "error", "message"),
    [
        ("json", {"data_files": None}, ValueError, "Say which files"),
        ("json", {"data_files": []}, ValueError, "names no files"),
        ("json", {"data_files": [5]}, ValueError, "not 5"),
        ("json", {"data_files": {"my split": "a.jsonl"}}, ValueError, "cannot name a split"),
        ("json", {"data_files": "absent*"}, FileNotFoundError, r"absent\*"),
        ("json", {"split": "test"}, ValueError, "Unknown split"),
        ("json", {"split": "train[::2]"}, ValueError, "Cannot read split"),
        ("json", {"split": "train[:101%]"}, ValueError, "between -100 and 100"),
        ("json", {"split": "train[:5]", "streaming": True}, ValueError, r"\.take\(\)"),
        ("json", {"sep": ";"}, TypeError, "'sep'"),
        ("json", {"encoding": "klingon"}, ValueError, "klingon"),
        ("json", {"num_proc": -1}, ValueError, "num_proc"),
        ("csv", {"converters": {"a": int}}, NotImplementedError, "converters"),
        ("csv", {"on_bad_lines": "ignore"}, ValueError, "on_bad_lines must be one of"),
        ("text", {"sample_by": "word"}, ValueError, "sample_by must be one of"),
        ("jsonl", {}, ValueError, r"load_dataset\('json'"),
        ("a.jsonl", {}, ValueError, r"load_dataset\('json', data_files='a.jsonl'\)"),
    ],
)
def test_a_mistake_in_the_arguments_is_named(tmp_path, monkeypatch, path, keywords, error, message):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "a.jsonl", "json", ["x"])
    with pytest.raises(error, match=message):
        load_dataset(path, **{"data_files": "a.jsonl", **keywords})


def test_5000_files_load_under_1024_descriptors_and_without_pandas(tmp_path, run_script):
    for number in range(5000):
        (tmp_path / f"{number:04}.jsonl").write_text(f'{{"n": {number}}}\n')
    (tmp_path / "a.csv").write_text("a;b;c\n1;x;0,5\n;NA;True\n")
    write(tmp_path / "a.parquet", "parquet", ["x"])
    run_script("""
        import resource, sys
        from parmap import load_dataset

        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        assert list(load_dataset("json", data_files="*.jsonl", split="train")["n"]) == list(range(5000))
        assert len(load_dataset("csv", data_files="a.csv", split="train")) == 2
        assert len(load_dataset("parquet", data_files="a.parquet", split="train")) == 1
        assert not {"pandas", "datasets"} & sys.modules.keys()
    """)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("settings", [{"drop_always": 300_000}, {"ignore_range": True}], ids=str)
def test_a_url_gives_the_files_rows_from_a_poor_server(tmp_path, format, settings):
    texts = long_texts(1200)
    write(tmp_path / "data", format, texts)
    with serve(tmp_path, **settings) as server:
        server.fail(times=1)
        assert load_dataset(format, data_files=server.url("data"), split="train")["text"] == texts
        stream = load_dataset(format, data_files=server.url("data"), split="train", streaming=True)
        assert [row["text"] for row in stream] == texts


@pytest.mark.parametrize("format", [*FORMATS, "json.gz"])
def test_the_first_row_of_a_stream_costs_a_small_part_of_the_file(tmp_path, format):
    texts = ["x" + os.urandom(500).hex() for _ in range(5000)]
    path = tmp_path / "data"
    write(path, format.removesuffix(".gz"), texts)
    if format.endswith(".gz"):
        path.write_bytes(gzip.compress(path.read_bytes(), 1))
    with serve(tmp_path) as server:
        stream = load_dataset(format.removesuffix(".gz"), data_files=server.url("data"), split="train", streaming=True)
        assert next(iter(stream)) == {"text": texts[0]}
        assert server.bytes_served < path.stat().st_size / 5


def test_a_late_block_of_a_remote_csv_file_costs_one_scan(tmp_path):
    write(tmp_path / "data", "csv", long_texts(5000))
    format = get_format("csv")
    with serve(tmp_path) as server:
        blocks = format.blocks(Finder().resolve([server.url("data")]))
        assert sum(len(rows_of(format, block)) for block in blocks[::-1]) == 5000
        assert server.bytes_served < 2 * (tmp_path / "data").stat().st_size


def test_a_url_is_cached_by_its_etag_and_never_without_one(tmp_path):
    write(tmp_path / "data", "json", ["old"])
    with serve(tmp_path) as server:

        def load():
            return load_dataset("json", data_files=server.url("data"), split="train")["text"]

        assert load() == ["old"]
        server.reset()
        assert (load(), server.bytes_served) == (["old"], 1)
        for etag, text in [(True, "new"), (False, "one"), (False, "two")]:
            server.set(etag=etag)
            write(tmp_path / "data", "json", [text])
            assert load() == [text]


def test_nothing_that_was_learnt_of_a_url_without_a_version_serves_the_next_load(tmp_path):
    with serve(tmp_path, etag=False) as server:
        for names in ("ab", "ba"):
            (tmp_path / "csv").write_text(f"{names[0]},{names[1]}\n1,2\n")
            pq.write_table(pa.table({names[0]: [1], names[1]: [2]}), tmp_path / "parquet")
            for format in ("csv", "parquet"):
                rows = load_dataset(format, data_files=server.url(format), split="train").to_list()
                assert rows == [{names[0]: 1, names[1]: 2}]
