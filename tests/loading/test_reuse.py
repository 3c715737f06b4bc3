import gc
import gzip
import json
import os
import shutil
import warnings
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from parmap import Features, Value, load_dataset
from parmap.cache.cleaning import clean, list_entries
from parmap.errors import ParmapError
from parmap.files.content import aliases, digests
from parmap.formats import text
from parmap.formats.csv import reader as csv_reader
from parmap.loading import reuse, tables
from parmap.system.identity import file_identity
from tests.http_server import serve

FORMATS = ["json", "csv", "text", "parquet", "arrow"]


def encoded(format, rows):
    names = list(dict.fromkeys(name for row in rows for name in row))
    if format == "json":
        return "".join(json.dumps(row) + "\n" for row in rows).encode()
    if format == "text":
        return "".join(f"{row}\n" for row in rows).encode()
    if format == "csv":
        lines = [names, *(["" if row.get(name) is None else str(row[name]) for name in names] for row in rows)]
        return "".join(",".join(line) + "\n" for line in lines).encode()
    table, sink = pa.table({name: [row.get(name) for row in rows] for name in names}), pa.BufferOutputStream()
    with (pq.ParquetWriter if format == "parquet" else pa.ipc.new_stream)(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()


def write(path, format, rows):
    data = encoded(format, rows)
    Path(path).write_bytes(gzip.compress(data, mtime=0) if str(path).endswith(".gz") else data)
    return str(path)


def numbered(*numbers):
    return [{"n": n, "word": f"w{n}"} for n in numbers]


def restore(path):
    """Put a copy in the file's place, as a checkout or a backup does."""
    os.replace(shutil.copy(path, f"{path}.copy"), path)


@pytest.fixture
def parsed(monkeypatch, cache_dir):
    """The names of the files that this process has parsed, or surveyed."""
    names, parse, survey = [], tables.parse, csv_reader.CsvFormat._survey

    def noting(function):
        def noted(format, block, *others):
            names.append(os.path.basename(block.file.name))
            return function(format, block, *others)

        return noted

    monkeypatch.setattr(tables, "parse", noting(parse))
    monkeypatch.setattr(csv_reader.CsvFormat, "_survey", noting(survey))
    return names


def shown(loaded):
    return {name: (repr(split.features), repr(split.to_list())) for name, split in loaded.items()}


def reload(format, files, parsed, **keywords):
    """Return the files that a load parses, after comparing it with one in an empty cache."""
    fresh = Path(os.environ["PARMAP_CACHE_DIR"]).with_name(f"fresh-{os.urandom(8).hex()}")
    expected = load_dataset(format, data_files=files, cache_dir=fresh, **keywords | {"num_proc": 0})
    parsed.clear()
    assert shown(load_dataset(format, data_files=files, **keywords)) == shown(expected)
    return sorted(set(parsed))


@pytest.mark.parametrize("format", FORMATS)
def test_a_load_and_its_maps_are_hits_after_the_files_were_touched(tmp_path, parsed, format):
    path = write(tmp_path / "a", format, numbered(1, 2))

    def run():
        return load_dataset(format, data_files=path, split="train").map(lambda row: {"size": len(str(row))})

    assert not run().report.cached
    for touch in (lambda path: os.chmod(path, 0o600), lambda path: os.utime(path, (1e9, 1e9)), restore):
        touch(path)
        assert run().report.cached
    assert parsed == ["a"]


def test_an_untouched_file_is_not_read_for_a_hit(tmp_path, parsed, monkeypatch):
    monkeypatch.setattr(digests, "_settle", lambda identity: True)
    path = write(tmp_path / "a", "json", numbered(1))
    load_dataset("json", data_files=path)
    digests._log_of.cache_clear()
    monkeypatch.setattr(digests, "_read", None)
    assert load_dataset("json", data_files=path, split="train").to_list() == numbered(1)
    assert parsed == ["a"]


@pytest.mark.parametrize("format", FORMATS)
def test_only_a_file_that_was_added_or_edited_is_parsed(tmp_path, parsed, format):
    a, b, c = (write(tmp_path / name, format, numbered(n, n + 1)) for n, name in enumerate(["a", "b.gz", "c"]))
    assert reload(format, [b, c], parsed) == ["b.gz", "c"]
    assert reload(format, [a, b, c], parsed) == ["a"]
    before = file_identity(c)
    while file_identity(c) == before:
        os.utime(write(c, format, numbered(7, 8)), ns=(before[1], before[1]))
    assert reload(format, [a, b, c], parsed) == ["c"]
    assert reload(format, [c, a], parsed) == []
    assert reload(format, {"train": [a, a], "test": [c]}, parsed) == []
    assert reload(format, [a, c], parsed, download_mode="force_redownload") == ["a", "c"]


@pytest.mark.parametrize("format", ["json", "csv", "parquet"])
def test_files_with_declared_features_are_reused_for_those_features_alone(tmp_path, parsed, format):
    a, b = write(tmp_path / "a", format, numbered(1)), write(tmp_path / "b", format, numbered(2))
    features = Features(n=Value("float32"), word=Value("large_string"))
    reload(format, [a], parsed, features=features)
    assert reload(format, [a, b], parsed, features=features) == ["b"]
    assert reload(format, [a, b], parsed) == ["a", "b"]


def test_a_new_partition_is_parsed_alone_unless_it_changes_the_type_of_its_column(tmp_path, parsed):
    def add(year):
        (tmp_path / "lake" / f"year={year}").mkdir(parents=True)
        write(tmp_path / "lake" / f"year={year}" / f"of-{year}", "parquet", numbered(1))
        return reload("parquet", str(tmp_path / "lake"), parsed, partitioning="hive")

    assert [add(2020), add(2021), add("new")] == [["of-2020"], ["of-2021"], ["of-2020", "of-2021", "of-new"]]


def test_a_large_file_is_not_read_whole_for_a_load_of_some_columns(tmp_path, parsed, monkeypatch):
    for module in (tables, aliases):
        monkeypatch.setattr(module, "CHEAP_BYTES", 0)
    monkeypatch.setattr(aliases, "_unread", {})
    monkeypatch.setattr(aliases, "_BYTES_FOR_A_SECOND", 0)
    monkeypatch.setattr(digests, "_read", None)
    a, b = write(tmp_path / "a", "parquet", numbered(1)), write(tmp_path / "b", "parquet", numbered(2))
    reload("parquet", [a], parsed, columns=["n"])
    assert reload("parquet", [a, b], parsed, columns=["n"]) == ["b"]


def test_the_files_of_several_earlier_loads_are_reused(tmp_path, parsed):
    files = [write(tmp_path / name, "json", numbered(n)) for n, name in enumerate("abc")]
    for file in files:
        load_dataset("json", data_files=file)
    assert reload("json", files, parsed) == []


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_workers_take_the_rows_of_an_earlier_load(tmp_path, parsed, monkeypatch, start_method):
    monkeypatch.setenv("PARMAP_START_METHOD", start_method if hasattr(os, "fork") else "spawn")
    a, b, c = (write(tmp_path / name, "csv", numbered(n)) for n, name in enumerate("abc"))
    load_dataset("csv", data_files=[a])
    reload("csv", [a, b], parsed, num_proc=2)
    assert reload("csv", [a, b, c], parsed) == ["c"]


def test_the_types_follow_the_files_that_come_and_go(tmp_path, parsed):
    values = {"a": {"x": 1, "y": 2}, "b": {"y": 2.5, "x": 1}, "c": {"z": "text"}}
    a, b, c = (write(tmp_path / name, "json", [{"v": value}]) for name, value in values.items())
    reload("json", [a, b, c], parsed)
    for files in ([a, b], [b, a], [a], [c, a]):
        assert reload("json", files, parsed) == []


def test_a_mixed_column_names_the_lines_of_files_that_were_not_parsed_again(tmp_path, parsed):
    a, b = write(tmp_path / "a", "json", [{"v": None}, {"v": 1}]), write(tmp_path / "b", "json", [{"v": "x"}])
    load_dataset("json", data_files=[a])
    with pytest.warns(UserWarning, match=r"(?s)(?=.*a, line 2)(?=.*b, line 1)"):
        load_dataset("json", data_files=[b, a])


def test_csv_files_are_parsed_again_only_where_their_types_change(tmp_path, parsed, monkeypatch):
    monkeypatch.setattr(csv_reader, "_SAMPLE_FILES", 1)
    cells = {"a": "1.50", "b": "2", "c": "n/a yet", "d": "3"}
    a, b, c, d = (write(tmp_path / name, "csv", [{"v": cell, "word": name}]) for name, cell in cells.items())
    reload("csv", [a, b], parsed)
    assert reload("csv", [a, b, c], parsed) == ["a", "b", "c"]
    assert reload("csv", [a, b, c, d], parsed) == ["d"]
    assert load_dataset("csv", data_files=[a, b, c, d], split="train")["v"] == list(cells.values())
    assert reload("csv", [a, b, d], parsed) == ["a", "b", "d"]


def test_a_csv_file_that_does_not_go_with_a_new_first_one_is_refused(tmp_path, parsed):
    a, b = write(tmp_path / "a", "csv", [{"x": 1}]), write(tmp_path / "b", "csv", [{"y": 1}])
    load_dataset("csv", data_files=[a])
    load_dataset("csv", data_files=[b])
    with pytest.raises(ParmapError, match="the columns are"):
        load_dataset("csv", data_files=[a, b])


def test_a_reused_file_gives_its_warning_again_and_a_removed_one_does_not(tmp_path, parsed):
    a, b, c = (write(tmp_path / name, "arrow", numbered(1)) for name in "abc")
    Path(a).write_bytes(Path(a).read_bytes()[:-8])
    for files in ([a, b], [a, b, c]):
        with pytest.warns(UserWarning, match="a has no end mark"):
            load_dataset("arrow", data_files=files)
    with warnings.catch_warnings(action="error"):
        load_dataset("arrow", data_files=[b, c])
    assert sorted(parsed) == ["a", "b", "c"]


def test_a_remote_file_is_fetched_again_only_if_its_version_has_changed(tmp_path, parsed):
    (folder := tmp_path / "served").mkdir()
    for n, name in enumerate("abc"):
        write(folder / name, "json", numbered(n))
    with serve(folder) as server:
        a, b, c = (server.url(name) for name in "abc")
        reload("json", [a, b], parsed)
        write(folder / "b", "json", numbered(5, 6))
        assert reload("json", [a, b, c], parsed) == ["b", "c"]


@pytest.mark.parametrize("name", ["parts.json", "*.segment", "manifest.json"])
def test_a_damaged_earlier_load_is_passed_over(tmp_path, parsed, cache_dir, name):
    a, b = write(tmp_path / "a", "json", numbered(1)), write(tmp_path / "b", "json", numbered(2))
    load_dataset("json", data_files=[a])
    (path,) = cache_dir.glob(f"entries/*/*/{name}")
    os.replace(write(tmp_path / "other", "text", ["x"]), path)
    assert reload("json", [a, b], parsed) == ["a", "b"]


def test_cleaning_leaves_no_trace_of_the_loads_that_it_removes(tmp_path, parsed, cache_dir):
    a, b = write(tmp_path / "a", "json", numbered(1)), write(tmp_path / "b", "json", numbered(2))
    load_dataset("json", data_files=[a])
    clean(cache_dir)
    assert reload("json", [a, b], parsed) == ["b"]
    gc.collect()
    clean(cache_dir, older_than=0)
    assert not list_entries(cache_dir)
    assert not [*cache_dir.glob("loads/*"), *cache_dir.glob("digests/*")]


def large(path, first):
    return write(path, "arrow", [{"n": first + n, "word": "x" * 30_000} for n in range(40)])


def stored_bytes(cache_dir):
    return sum(path.stat().st_size for path in cache_dir.glob("entries/*/*/*.segment"))


@pytest.mark.parametrize("backend", ["serial", "threads"])
def test_reloads_share_their_rows_and_cleaning_keeps_what_the_last_needs(
    tmp_path, parsed, cache_dir, monkeypatch, backend
):
    monkeypatch.setenv("PARMAP_BACKEND", backend)
    files, keywords = [], {"num_proc": 2} if backend == "threads" else {}
    for index in range(3):
        files.append(large(tmp_path / str(index), 40 * index))
        last = load_dataset("arrow", data_files=files, split="train", **keywords)
    size = sum(map(os.path.getsize, files))
    assert stored_bytes(cache_dir) < 1.1 * size
    gc.collect()
    assert len(clean(cache_dir, older_than=0)) == 2
    assert load_dataset("arrow", data_files=files, split="train")["n"] == last["n"] == list(range(120))
    assert parsed == ["0", "1", "2"]

    del last
    last = load_dataset("arrow", data_files=files[1:], split="train")
    gc.collect()
    clean(cache_dir, older_than=0)
    assert stored_bytes(cache_dir) < 0.7 * size
    assert last["n"] == list(range(40, 120))


def test_a_chain_of_small_additions_leaves_few_files_to_open(tmp_path, parsed):
    files = [large(tmp_path / "large", 0)]
    for index in range(6):
        load_dataset("arrow", data_files=files)
        files.append(write(tmp_path / str(index), "arrow", numbered(index)))
    assert len(load_dataset("arrow", data_files=files, split="train").cache_files) == 2
    assert reload("arrow", {"train": files[:3], "test": files[3:]}, parsed) == []
    assert reload("arrow", {"train": files[3:], "test": files[:3]}, parsed) == []


_VALUES = {
    "json": [[1, 2, None], [1, 2.5], ["x", 1], [{"p": 1, "q": "r"}], [{"q": "s", "p": 2}, {"p": 3}], [[], [1], [0.5]]],
    "csv": [[1, -2, None], [1, "1.50"], ["x", "007"], [None], ["true", "NA"], [2**63, 1], [2**60]],
    "parquet": [[1, 2, None], [0.5], [None], [[1], []], [{"p": 1}]],
}
_NAMES = ["a", "b.gz", "c", "d", "e"]


@st.composite
def histories(draw):
    format = draw(st.sampled_from([*FORMATS, "csv", "csv", "json"]))
    kinds = _VALUES.get(format, _VALUES["parquet"])
    usual = draw(st.sampled_from(kinds))
    values = st.one_of(*map(st.just, [usual] * 2), st.sampled_from(kinds)).flatmap(
        lambda kind: st.lists(st.sampled_from(kind), min_size=1, max_size=4)
    )
    name = st.sampled_from(_NAMES)
    step = st.tuples(st.just("write"), name, values) | st.tuples(st.sampled_from(["touch", "remove", "split"]), name)
    first = [("write", name, draw(values)) for name in _NAMES[1:3]]
    return format, [first, *draw(st.lists(st.lists(step, min_size=1, max_size=2), min_size=2, max_size=4))]


@pytest.mark.filterwarnings("ignore::UserWarning")
@settings(max_examples=25)
@given(histories())
def test_any_history_of_files_loads_as_afresh_and_only_new_content_is_parsed(
    tmp_path_factory, parsed, monkeypatch, history
):
    # Small files then behave as large ones do: the first rows tell little, and a file has several parts.
    monkeypatch.setattr(csv_reader, "_SAMPLE_FILES", 1)
    monkeypatch.setattr(text, "PART_BYTES", 40)
    monkeypatch.setattr(reuse, "_LEAST_BORROWED_BYTES", 0)
    (format, rounds), folder = history, tmp_path_factory.mktemp("history")
    contents, tested, seen, types = {}, set(), set(), set()
    for steps in rounds:
        for action, name, *values in steps:
            if action == "write":
                contents[name] = repr(values)
                write(folder / name, format, [{"v": value, "word": name} for value in values[0]])
            elif action == "touch" and name in contents:
                restore(folder / name)
            elif action == "remove" and len(contents) > 1:
                contents.pop(name, None)
            elif action == "split":
                tested ^= {name}
        files, now = {}, set(contents.items())
        for name in sorted(contents):
            files.setdefault("test" if name in tested else "train", []).append(str(folder / name))
        try:
            fresh = load_dataset(format, data_files=files, cache_dir=tmp_path_factory.mktemp("fresh"), num_proc=0)
        except ParmapError as error:
            with pytest.raises(type(error)):
                load_dataset(format, data_files=files)
            continue
        parsed.clear()
        assert shown(load_dataset(format, data_files=files)) == shown(fresh)
        types.add(repr(next(iter(fresh.values())).features.get("v")))
        # In CSV, the first cells decide whether whole numbers are read as floats, and one file's word makes all text.
        is_settled = len(types) == 1 and "float" not in str(types) and ("string" not in str(types) or seen <= now)
        if format != "csv" or is_settled:
            assert set(parsed) <= {name for name, _ in now - seen}
        seen |= now
