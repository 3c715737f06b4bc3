"""The files that a function reads are checked before a hit and before a resume."""

import argparse
import asyncio
import builtins
import glob
import inspect
import json
import linecache
import logging.handlers
import os
import pkgutil
import runpy
import shutil
import sqlite3
import sys
import tempfile
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing
from functools import cache, lru_cache
from multiprocessing import get_context
from os.path import exists
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import parmap
from parmap import Dataset, DatasetDict, get_executor, usage
from parmap.files.content import digests
from parmap.usage import paths, witness
from parmap.usage.paths import CHECKS

KEEP = {"load_from_cache_file": True}


@pytest.fixture(autouse=True)
def project(tmp_path, cache_dir, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "project"


def put(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def rows(count=3):
    """Only a cell names the file, so that no string in the walk gives it away."""
    return Dataset.from_dict({"n": range(count), "path": ["lists/words.txt"] * count, "folder": ["lists"] * count})


def run(function, **keywords):
    out = rows().map(function, **KEEP | keywords)
    return out[-1]["y"], out.report.cached


def natively(path):
    with pa.OSFile(os.fspath(path)) as file:
        return file.read().decode()


def write_natively(path, text):
    with pa.OSFile(os.fspath(path), "w") as file:
        file.write(text.encode())


def by_descriptor(row):
    with open(os.open(row["path"], os.O_RDONLY)) as file:
        return {"y": file.read()}


def in_a_thread(row):
    with ThreadPoolExecutor(1) as pool:
        return {"y": pool.submit(Path(row["path"]).read_text).result()}


def in_a_nested_map(row):
    return Dataset.from_list([row]).map(lambda it: {"y": Path(it["path"]).read_text()}, num_proc=1)[0]


async def awaited(row):
    return {"y": await asyncio.to_thread(Path(row["path"]).read_text)}


def by_line(row):
    linecache.clearcache()
    return {"y": linecache.getline(row["path"], 1).strip()}


READS = {
    "linecache": by_line,
    "pathlib": lambda row: {"y": Path(row["path"]).read_text()},
    "descriptor": by_descriptor,
    "bytes": lambda row: by_descriptor({"path": os.fsencode(row["path"])}),
    "library": lambda row: {"y": str(np.loadtxt(row["path"], dtype=str))},
    "for update": lambda row: {"y": np.memmap(row["path"]).tobytes().decode()},
    "thread": in_a_thread,
    "nested map": in_a_nested_map,
    "nested load": lambda row: {"y": parmap.load_dataset("text", data_files=row["path"], split="train")[0]["text"]},
    "async": awaited,
    "named": lambda row: {"y": natively("lists/words.txt")},
    "named folder": lambda row: {"y": natively(os.path.join("lists", os.path.basename(row["path"])))},
    "pattern": lambda row: {"y": natively(*glob.glob("lists/*.txt"))},
    "template": lambda row, template="lists/{}.txt": {"y": natively(template.format("WORDS".lower()))},
    "joined": lambda row, root=Path(): {"y": natively(root / "lists" / "words.txt")},
}


@pytest.mark.parametrize("read", READS)
def test_a_file_counts_by_its_content_by_whichever_route_it_is_read(read):
    put("lists/words.txt", "old")
    assert [run(READS[read]), run(READS[read])] == [("old", False), ("old", True)]
    os.unlink("lists/words.txt")
    put("lists/words.txt", "old")
    assert run(READS[read]) == ("old", True)
    before = os.stat("lists/words.txt")
    put("lists/words.txt", "new")
    os.utime("lists/words.txt", ns=(before.st_atime_ns, before.st_mtime_ns))
    out = rows().map(READS[read], **KEEP)
    assert (out[-1]["y"], out.report.cached) == ("new", False)
    assert out.report.reasons[-1].replace(os.sep, "/").endswith("was computed: file lists/words.txt")
    put("lists/words.txt", "old")
    assert run(READS[read]) == ("old", True)


@pytest.mark.parametrize("where", ["default", "spawn", "threads", "thread pool", "process pool", "new_fingerprint"])
def test_what_setup_and_a_single_call_read_counts_in_any_worker(where):
    def setup():
        return {"head": Path("HEAD".lower()).read_text()}

    def work(row, head):
        return {"y": head + (Path(row["path"]).read_text() if row["n"] == 2 else "")}

    with ThreadPoolExecutor(2) as threads, ProcessPoolExecutor(1, get_context("spawn")) as processes:
        keywords = {
            "default": {"num_proc": 2},
            "spawn": {"num_proc": 1, "start_method": "spawn"},
            "threads": {"num_proc": 3, "backend": "threads"},
            "thread pool": {"backend": threads},
            "process pool": {"backend": processes},
            "new_fingerprint": {"new_fingerprint": "v1"},
        }[where]
        for head, words, is_hit in [("a", "1", False), ("a", "1", True), ("b", "1", False), ("b", "2", False)]:
            put("head", head)
            put("lists/words.txt", words)
            assert run(work, setup=setup, **keywords) == (head + words, is_hit)


@pytest.mark.parametrize("depends_on", [None, "lists"])
def test_a_warm_worker_runs_setup_again_for_a_new_checkpoint(depends_on):
    path = "lists/words.txt" if depends_on is None else b"lists/words.txt"

    def setup():
        return {"model": natively(os.fsdecode(path))}

    with get_executor("threads") as warm:
        for weights in "ab":
            put("lists/words.txt", weights)
            for work in (lambda row, model: {"y": model}, lambda row, model: {"y": model, "z": 0}):
                assert run(work, setup=setup, backend=warm, num_proc=1, depends_on=depends_on) == (weights, False)


LISTS = {
    "listdir": lambda row: {"y": len(os.listdir(row["folder"]))},
    "glob": lambda row: {"y": len(glob.glob(row["folder"] + "/*"))},
    "walk": lambda row: {"y": sum(len(files) for _, _, files in os.walk(row["folder"]))},
    "rglob": lambda row: {"y": len(list(Path(row["folder"]).rglob("*.txt")))},
}


@pytest.mark.parametrize("how", LISTS)
def test_a_folder_that_was_listed_counts_by_its_names(how):
    put("lists/a.txt", "a")
    assert run(LISTS[how]) == (1, False)
    put("lists/a.txt", "edited")
    assert run(LISTS[how]) == (1, True)
    put("lists/b.txt", "")
    assert run(LISTS[how]) == (2, False)


def tried(row):
    try:
        return {"y": bool(Path(row["path"]).read_text())}
    except FileNotFoundError:
        return {"y": False}


exists_is_python = pytest.mark.skipif(inspect.isbuiltin(exists), reason="exists() is compiled code here")


@pytest.mark.parametrize(
    "look",
    [
        tried,
        pytest.param(lambda row: {"y": exists(row["path"])}, marks=exists_is_python),
        lambda row: {"y": os.path.exists(row["path"])},
        lambda row: {"y": os.path.isfile(row["path"])},
        lambda row: {"y": Path(row["path"]).is_file()},
    ],
)
def test_a_file_that_was_looked_for_counts_once_it_is_there(look):
    assert [run(look), run(look)] == [(False, False), (False, True)]
    put("lists/words.txt", "a")
    assert run(look) == (True, False)


def test_a_url_that_is_tried_as_a_path_is_not_stored(cache_dir):
    Dataset.from_dict({"url": ["https://ann:secret@example.com/a"]}).filter(exists, input_columns="url", **KEEP)
    assert not any(b"secret" in path.read_bytes() for path in cache_dir.rglob("*.json*"))


@exists_is_python
def test_a_function_of_the_standard_library_is_watched_like_the_users_own():
    for count in (0, 3):
        assert len(rows().filter(os.path.exists, input_columns="path", **KEEP)) == count
        put("lists/words.txt", "a")


def test_a_size_that_was_asked_for_counts():
    for text in ("a", "ab"):
        put("lists/words.txt", text)
        assert run(lambda row: {"y": os.path.getsize(row["path"])}) == (len(text), False)


def test_a_relative_path_is_checked_from_the_working_folder_and_a_link_by_its_target(project, monkeypatch):
    put("lists/words.txt", "a")
    put("other.txt", "b")
    run(READS["pathlib"])
    monkeypatch.chdir(shutil.copytree(project, project.with_name("copy")))
    assert run(READS["pathlib"]) == ("a", True)
    os.unlink("lists/words.txt")
    os.symlink(project / "other.txt", "lists/words.txt")
    assert run(READS["pathlib"]) == ("b", False)
    put(project / "other.txt", "c")
    assert run(READS["pathlib"]) == ("c", False)


def test_a_file_is_found_again_where_the_function_changed_the_working_folder(project):
    def work(row):
        start = os.getcwd()
        os.chdir(row["folder"])
        text = Path(os.path.basename(row["path"])).read_text()
        os.chdir(start)
        return {"y": text}

    for text, is_hit in [("a", False), ("a", True), ("b", False)]:
        put("lists/words.txt", text)
        assert run(work) == (text, is_hit)


@pytest.mark.parametrize("read", [READS["pathlib"], READS["named"]])
def test_a_file_that_other_work_edits_during_the_run_is_a_miss_next_time(read):
    def edit():
        asked.acquire()
        put("lists/words.txt", "new")
        edited.release()

    def work(row):
        result = read(row)
        if row["n"] == 2 and result["y"] == "old":
            asked.release()
            edited.acquire()
        return result

    asked, edited = threading.Lock(), threading.Lock()
    asked.acquire(), edited.acquire()
    put("lists/words.txt", "old")
    (other := threading.Thread(target=edit)).start()
    assert run(work) == ("old", False)
    other.join()
    assert run(work) == ("new", False)


@cache
def words_in(path):
    return Path(path).read_text()


def make_reader():
    @lru_cache
    def reader(path):
        return Path(path).read_text()

    return reader


@pytest.mark.parametrize("read", [words_in, make_reader()])
def test_a_file_behind_an_lru_cache_counts_for_each_map_that_uses_it(read):
    def second(row):
        return {"y": read(row["path"])}

    read.cache_clear()
    put("lists/words.txt", "a")
    rows().map(lambda row: {"x": read(row["path"])}, **KEEP)
    assert [run(second), run(second)] == [("a", False), ("a", True)]
    put("lists/words.txt", "b")
    assert run(second) == ("a", False)
    read.cache_clear()
    assert [run(second), run(second)] == [("b", False), ("b", True)]


def logging_calls(row):
    with open("calls.txt", "a") as file:
        file.write("call\n")
    return {"y": bool(Path("calls.txt").read_text())}


def with_a_memo(row):
    memo = json.loads(Path("memo.json").read_text())
    Path("memo.new").write_text(json.dumps([*memo, row["n"]]))
    os.replace("memo.new", "memo.json")
    return {"y": True}


def through_a_tool(row):
    with tempfile.TemporaryDirectory() as folder:
        write_natively(path := os.path.join(folder, "converted"), "text")
        return {"y": bool(Path(path).read_text()) and bool(os.listdir(folder))}


def into_a_folder(row):
    Path("pictures", f"{len(os.listdir('pictures'))}.txt").write_text("text")
    return {"y": True}


def natively_into_a_folder(row):
    pq.write_table(pa.table({"n": [row["n"]]}), f"pictures/{os.urandom(4).hex()}.parquet")
    return {"y": True}


def into_a_database(row):
    with closing(sqlite3.connect("calls.db")) as db, db:
        db.execute("create table if not exists calls (n)")
        db.execute("insert into calls values (?)", [row["n"]])
    return {"y": True}


@pytest.mark.parametrize(
    "work", [logging_calls, with_a_memo, through_a_tool, into_a_folder, natively_into_a_folder, into_a_database]
)
@pytest.mark.parametrize("num_proc", [None, 1])
def test_what_the_function_writes_does_not_count(work, num_proc):
    for name in ("calls.txt", "pictures/old.txt", "memo.json"):
        put(name, "[]")
    run(work, num_proc=num_proc)
    rows(2).map(work, **KEEP)
    assert run(work) == (True, True)


def test_the_caller_keeps_its_hands_off_a_file_that_the_function_is_known_to_write(monkeypatch):
    looks = []
    monkeypatch.setitem(CHECKS, "named", lambda path, *_: looks.append(path))
    put("memo.json", "[]")
    run(with_a_memo)
    assert not looks


@pytest.mark.parametrize("make", [tempfile.NamedTemporaryFile, tempfile.TemporaryFile])
def test_a_temporary_file_hides_nothing_else_in_its_folder_and_makes_nothing_count(make):
    def work(row):
        with make(dir=row["folder"]):
            return {"y": Path(row["path"]).read_text()}

    for n, (text, is_hit) in enumerate([("a", False), ("a", True), ("b", False)]):
        put("lists/words.txt", text)
        put("lists/other.txt", str(n))
        assert run(work) == (text, is_hit)


@pytest.mark.parametrize("kind", [logging.handlers.RotatingFileHandler, logging.handlers.WatchedFileHandler])
def test_a_log_that_its_handler_looks_at_does_not_count(kind):
    log = logging.Logger("calls")

    def work(row):
        log.warning("a call")
        return {"y": True}

    with closing(kind("calls.txt")) as handler:
        handler.maxBytes = 1 << 20
        log.addHandler(handler)
        assert [run(work, new_fingerprint="v1")[1] for _ in range(2)] == [False, True]


def test_the_cache_of_a_load_in_the_function_does_not_count():
    def work(row):
        return {"y": len(parmap.load_dataset("text", data_files=row["path"], split="train", cache_dir="elsewhere"))}

    put("lists/words.txt", "a")
    assert [run(work), run(work)] == [(1, False), (1, True)]


@pytest.mark.parametrize("place", ["lists", "lists/made"])
def test_a_result_that_is_saved_in_a_named_folder_does_not_count(place):
    put("lists/words.txt", "a")
    for is_hit in (False, True):
        out = rows().map(READS["named folder"], **KEEP)
        assert out.report.cached == is_hit
        (out if place == "lists" else DatasetDict(train=out)).save_to_disk(place)
    put("lists/words.txt", "b")
    assert run(READS["named folder"]) == ("b", False)


def test_a_saved_dataset_counts_where_it_is_loaded_and_by_its_rows_where_it_is_declared():
    def load(row):
        return {"y": len(parmap.load_from_disk("lists"))}

    def map_it(row):
        return {"y": pa.ipc.open_stream(pa.OSFile(row["folder"] + "/data-00000-of-00001.arrow")).read_all().num_rows}

    for size, is_same in [(1, False), (1, True), (2, False)]:
        rows(size).save_to_disk("lists")
        assert run(load)[0] == size
        assert run(map_it, depends_on=".") == (size, is_same)


LISTS_FOLDER, SETTINGS = Path("lists"), {"root": "lists"}
JOINS = {
    "slash": lambda row: {"y": natively(LISTS_FOLDER / "words.txt")},
    "join": lambda row: {"y": natively(os.path.join(LISTS_FOLDER, "words.txt"))},
    "text": lambda row: {"y": natively(f"{LISTS_FOLDER}/words.txt")},
    "setting": lambda row: {"y": natively(Path(SETTINGS["root"]) / "words.txt")},
    "twice": READS["joined"],
}


@pytest.mark.parametrize("how", JOINS)
def test_of_a_folder_that_is_only_joined_to_a_name_just_that_file_counts(how):
    for n, (text, is_hit) in enumerate([("a", False), ("a", True), ("b", False)]):
        put("lists/words.txt", text)
        put(f"lists/shard-{n}.jsonl", "{}")
        assert run(JOINS[how]) == (text, is_hit)


@pytest.mark.parametrize(
    "work",
    [
        lambda row: {"y": natively(LISTS_FOLDER / "index.txt") + natively(LISTS_FOLDER / Path(row["path"]).name)},
        lambda row: {"y": natively(LISTS_FOLDER / "model.onnx") + natively(row["path"])},
    ],
)
def test_a_folder_counts_whole_if_it_has_another_use_or_a_file_that_may_lead_to_others(work):
    for name in ("index.txt", "model.onnx"):
        put(f"lists/{name}", "-")
    for text in "ab":
        put("lists/words.txt", text)
        assert run(work) == (f"-{text}", False)


def test_a_long_list_of_strings_does_not_crowd_out_a_joined_path(project):
    other, hosts = project.parent, [f"{n}.example" for n in range(9000)]

    def work(row):
        return {"y": natively(f"{project}/weights.bin"), "z": bool(other and hosts)}

    for weights in "ab":
        put("weights.bin", weights)
        assert run(work) == (weights, False)


@pytest.mark.parametrize("name", ["words.db", "file:words.db?mode=ro"])
def test_a_database_counts_with_its_log_but_not_with_its_locks(name):
    hidden = os.fsencode(name)

    def look_up(row):
        with closing(sqlite3.connect(os.fsdecode(hidden), uri=True)) as db:
            return {"y": db.execute("select count(*) from words").fetchone()[0]}

    with closing(sqlite3.connect("words.db", isolation_level=None)) as db:
        db.execute("pragma journal_mode=wal")
        db.execute("create table words (word)")
        assert [run(look_up), run(look_up)] == [(0, False), (0, True)]
        db.execute("insert into words values ('a')")
        assert run(look_up) == (1, False)


def test_strings_that_are_no_inputs_make_no_miss(project, cache_dir, monkeypatch):
    monkeypatch.setenv("HOME", str(project / "home"))
    monkeypatch.setenv("USERPROFILE", str(project / "home"))
    args = argparse.Namespace(suffix="!", train_file="corpus/train.txt", report="reports")
    config = {"depth": 1, "log_file": "history.txt"}
    output_dir, vocabulary = "made", [*"abcdefghijklmnop", "corpus"]
    places = [".", "", "/", "..", "~", str(project), Path(project.parent), str(cache_dir), "outputs", sys.prefix]

    def work(row):
        texts = [*map(str, places), output_dir, args.suffix, str(config["depth"]), *vocabulary, "run.log"]
        is_same = row.get("folder") == "corpus" or row["path"].startswith("corpus")
        return {"source": "corpus", "y": bool(texts), "data": row["folder"], "same": is_same}

    for is_hit in (False, True):
        for folder in (".", "..", "home", "data", "folder", "corpus", "made", "outputs", "reports"):
            put(f"{folder}/train.txt", str(is_hit))
        put("history.txt", str(is_hit))
        put("run.log", str(is_hit))
        assert run(work) == (True, is_hit)


@pytest.mark.parametrize(
    "holder",
    [argparse.Namespace(model="model"), {"model": Path("model")}, {"model": "model", **dict.fromkeys(range(20))}],
)
def test_a_folder_that_a_setting_names_counts_by_its_files(holder):
    def work(row):
        folder = holder["model"] if isinstance(holder, dict) else holder.model
        return {"y": pq.read_table(folder).num_rows}

    os.mkdir("model")
    for count in (1, 2):
        pq.write_table(pa.table({"n": [0]}), f"model/{count}.parquet")
        assert [run(work), run(work)] == [(count, False), (count, True)]


def test_the_start_of_an_f_string_names_its_folder():
    for weights in "ab":
        put("steps/step-2.bin", weights)
        assert run(lambda row: {"y": natively(f"steps/step-{max(row['n'], 2)}.bin")}) == (weights, False)


def test_a_file_under_a_broad_folder_counts_where_the_code_joins_their_names(project):
    def work(row):
        return {"y": natively(f"{project}/weights.bin")}

    for weights in "ab":
        put("weights.bin", weights)
        assert run(work) == (weights, False)


def test_a_huge_folder_counts_only_if_it_is_declared(monkeypatch):
    monkeypatch.setattr(paths, "MOST_NAMED_FILES", 2)
    for text in "ab":
        for name in ("words.txt", "a", "b"):
            put(f"lists/{name}", text)
        assert run(READS["named folder"]) == ("a", text == "b")
        assert run(READS["named folder"], depends_on="lists") == (text, False)


def test_a_large_file_is_read_once_for_each_time_it_is_touched_and_one_past_the_limit_never(monkeypatch):
    reads, read = [], digests._read
    monkeypatch.setattr(digests, "_read", lambda path, identity: reads.append(path) or read(path, identity))
    monkeypatch.setattr(digests, "_FINE_TICK_NS", 0)
    monkeypatch.setattr(digests, "_COARSE_TICK_NS", 0)
    put("weights.bin", "w" * 300_000)

    def hits(salt):
        return [run(lambda row: {"y": natively("weights.bin")[:salt]})[1] for _ in range(2)]

    assert (hits(1), len(reads)) == ([False, True], 1)
    os.utime("weights.bin", (1, 1))
    assert (hits(1), len(reads)) == ([True, True], 2)
    monkeypatch.setattr(witness, "_ALLOWANCE", -(1 << 60))
    assert hits(2) == [False, True]
    os.utime("weights.bin", (2, 2))
    assert (hits(2), len(reads)) == ([False, True], 2)


def test_installed_packages_and_the_hubs_cache_do_not_count_but_a_new_revision_does(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    files = [tmp_path / name for name in ("site-packages/a/b.txt", "hf/datasets/c", "hf/hub/models--m/refs/main")]

    def work(row):
        return {"y": "".join(path.read_text() for path in files)}

    for texts, expected in [("aaa", ("aaa", False)), ("bba", ("aaa", True)), ("bbb", ("bbb", False))]:
        list(map(put, files, texts))
        assert run(work) == expected


@pytest.mark.parametrize("read", [Path.read_text, natively])
def test_the_users_files_count_in_a_folder_that_hf_has_for_a_cache(read, tmp_path, monkeypatch):
    scratch = tmp_path / "scratch"
    monkeypatch.setenv("HF_HUB_CACHE", str(scratch))

    def work(row):
        return {"y": read(scratch / "words.bin") + read(scratch / "models--m/snapshots/0/config.json")}

    for texts, expected in [("aa", ("aa", False)), ("ab", ("aa", True)), ("bb", ("bb", False))]:
        list(map(put, [scratch / "words.bin", scratch / "models--m/snapshots/0/config.json"], texts))
        assert run(work) == expected


def executed(row):
    builtins.exec(Path(row["path"]).read_text(), found := {})
    return {"y": found["N"]}


@pytest.mark.parametrize("work", [executed, lambda row: {"y": runpy.run_path(row["path"])["N"]}])
def test_code_that_is_run_from_a_file_counts(work):
    for n, is_hit in [(1, False), (1, True), (2, False)]:
        put("lists/words.txt", f"N = {n}")
        assert run(work) == (n, is_hit)


@pytest.mark.parametrize("look", [lambda it: inspect.getsource(it.Tool), lambda it: pkgutil.get_data(it.__name__, "a")])
def test_the_text_of_a_class_and_the_data_of_a_package_count(look, monkeypatch, project):
    monkeypatch.syspath_prepend(project)
    for comment, is_hit in [("a", False), ("a", True), ("bb", False)]:
        put("watched_tools/__init__.py", f"class Tool:\n    size = 1  # {comment}")
        put("watched_tools/a", comment)
        tools = __import__("watched_tools")
        del sys.modules["watched_tools"]
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(sys.modules, "watched_tools", tools)
            assert run(lambda row, tools=tools: {"y": look(tools)}) == (look(tools), is_hit)


def test_depends_on_adds_files_and_folders_to_maps_and_filters_of_splits():
    def both(depends_on):
        splits = DatasetDict(train=rows(1))
        mapped = splits.map(lambda row: {"y": natively(row["path"])}, depends_on=depends_on, **KEEP)["train"]
        kept = splits.filter(lambda row: natively(row["path"]) == "a", depends_on=depends_on, **KEEP)["train"]
        return mapped[0]["y"], len(kept), mapped.report.cached and kept.report.cached

    for depends_on in ("lists", [Path("lists/words.txt")]):
        for text, expected in [("a", ("a", 1, False)), ("a", ("a", 1, True)), ("b", ("b", 0, False))]:
            put("lists/words.txt", text)
            assert both(depends_on) == expected
    with pytest.raises(FileNotFoundError, match=r"depends_on names 'lists/\*', which does not exist"):
        both("lists/*")
    with pytest.raises(FileNotFoundError, match="holds a URL") as refusal:
        both("https://ann:secret@127.0.0.1/a")
    assert "secret" not in str(refusal.value)
    for depends_on in ([1], Path("lists").glob("*")):
        with pytest.raises(TypeError, match="a path or a list of paths"):
            both(depends_on)


@pytest.mark.parametrize(
    ("read", "keywords"), [(READS["pathlib"], {}), (READS["named"], {}), (None, {"depends_on": "lists"})]
)
def test_an_incremental_map_reuses_no_row_that_was_made_from_an_older_file(read, keywords):
    read = read or (lambda row: {"y": natively(row["path"])})
    for text, size, reused in [("a", 2, 0), ("a", 3, 2), ("b", 3, 0), ("b", 2, 2), ("c", 2, 0)]:
        put("lists/words.txt", text)
        out = rows(size).map(read, incremental=True, **KEEP, **keywords)
        assert (out[:]["y"], out.report.reused) == ([text] * size, reused)


def test_a_file_of_another_machine_counts_only_if_the_caller_has_one_by_that_name():
    job = usage.Recorder.beside(None)
    for name in ("theirs", "both"):
        put(name, "a")
    with job.fresh([-1], shares_disk=False) as worker:
        assert Path("theirs").read_text() == Path("both").read_text()
    os.unlink("theirs")
    record = usage.Witness(job).complete(worker.take())
    assert list(usage.changes(record)) == []
    put("both", "b")
    assert list(usage.changes(record)) == ["file both"]


def test_an_export_follows_a_changed_file():
    for text in "ab":
        put("lists/words.txt", text)
        rows().map(READS["pathlib"], cache_file_name="lists/out.arrow")
        assert Dataset.from_file("lists/out.arrow")[0]["y"] == text


@pytest.mark.parametrize("keywords", [{}, {"gen_kwargs": {"folder": "lists"}}])
def test_a_generator_is_run_again_only_when_the_content_of_its_files_changes(count, keywords):
    def generate(folder=None):
        count(0)
        yield {"y": natively(f"{folder}/WORDS.TXT".lower()) if folder else Path("LISTS/WORDS.TXT".lower()).read_text()}

    for text, calls in [("a", [0]), ("a", []), ("b", [0])]:
        put("lists/words.txt", text)
        assert (Dataset.from_generator(generate, **keywords)[0], count.take()) == ({"y": text}, calls)


@pytest.fixture
def documents(count):
    for n in range(8):
        put(f"documents/{n}", str(n))
    put("offset", "0")

    def parse(row):
        count(row["n"])
        return {"y": int(Path("OFFSET".lower()).read_text()) + int(Path(row["path"]).read_text())}

    return Dataset.from_dict({"n": range(8), "path": [f"documents/{n}" for n in range(8)]}), parse


@pytest.mark.filterwarnings("ignore:Skipped")
@pytest.mark.parametrize("edited", [None, "offset", "documents/1"])
@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize("keywords", [{}, {"num_proc": 1}, {"num_proc": 1, "backend": "threads"}])
def test_repairing_a_file_costs_only_its_row_unless_saved_rows_are_outdated(
    documents, count, on_error, keywords, edited
):
    ds, parse = documents
    put("documents/7", "broken")
    try:
        ds.map(parse, on_error=on_error, **KEEP, **keywords)
    except ValueError as error:
        assert "7 of 8 rows are saved" in error.__notes__[-1]
    count.take()
    put("documents/7", "7")
    if edited:
        put(edited, "10")
    out = ds.map(parse, on_error=on_error, **KEEP, **keywords)
    assert count.take() == (list(range(8)) if edited else [7])
    assert out[:]["y"] == [parse(row)["y"] for row in ds]
    assert edited is None or f"file {Path(edited)}" in out.report.reasons[-1]
    assert ds.map(parse, on_error=on_error, **KEEP, **keywords).report.cached


class Lazy:
    offset = None

    def __call__(self, row):
        if self.offset is None:
            self.offset = int(Path("OFFSET".lower()).read_text())
        return {"y": self.offset + int(Path(row["path"]).read_text())}


@pytest.mark.filterwarnings("ignore:Skipped")
def test_what_a_failed_call_loaded_for_later_ones_counts_for_their_rows(documents):
    ds, _ = documents
    put("documents/0", "broken")
    ds.map(Lazy(), on_error="skip", **KEEP)
    put("offset", "10")
    assert ds.map(Lazy(), on_error="skip", **KEEP)[:]["y"] == list(range(11, 18))


@settings(max_examples=15)
@given(st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from(["1", "2", "bad", None])), max_size=6))
def test_after_any_edits_and_failures_a_map_gives_what_a_loop_does(edits):
    def work(row):
        path = Path(row["folder"], row["name"])
        return {"y": int(path.read_text()) if path.name in os.listdir(path.parent) else 0}

    def outcome(compute):
        try:
            return compute()
        except ValueError:
            return None

    folder = tempfile.mkdtemp(dir=".")
    ds = Dataset.from_dict({"name": list("abca"), "folder": [folder] * 4})
    for name, text in edits:
        put(Path(folder, name), text or "")
        if text is None:
            os.unlink(Path(folder, name))
        assert outcome(lambda: ds.map(work, **KEEP)[:]["y"]) == outcome(lambda: [work(row)["y"] for row in ds])


def test_only_a_function_that_uses_a_file_leaves_the_audit_hook_and_its_first_use_is_seen(run_script):
    done = run_script(
        """
        import bz2, json, os, pathlib, sys, numpy, parmap
        from os import listdir as ls

        def check(work, change):
            if os.fork():
                return os.wait()
            started = []
            sys.addaudithook = lambda hook, add=sys.addaudithook: (add(hook), started.append(hook.__module__))
            ds = parmap.Dataset.from_dict({"path": ["d/a"], "folder": ["d"]})
            ds.map(lambda row: {"y": repr(work(row))}, load_from_cache_file=True)
            change()
            again = ds.map(lambda row: {"y": repr(work(row))}, load_from_cache_file=True)
            print(started.count("parmap.usage.hooks"), again.report.cached)
            sys.stdout.flush()
            os._exit(0)

        os.mkdir("d")
        path = pathlib.Path("d/a")
        path.write_text("0")
        edit = lambda: path.write_text(str(os.getpid()))
        check(lambda row: pathlib.Path(json.__file__).read_text(), edit)
        check(lambda row: pathlib.Path(row["path"]).read_text(), edit)
        check(lambda row: bz2.BZ2File(row["path"]).close(), edit)
        check(lambda row: numpy.fromfile(row["path"], "u1"), edit)
        check(lambda row: ls(row["folder"]), pathlib.Path("d/b").touch)
        """
    )
    assert done.stdout.splitlines() == ["0 True", *["1 False"] * 4]


def test_os_stat_is_itself_again_after_a_map_and_keeps_its_powers_in_one():
    def work(row):
        return {"y": os.stat in os.supports_follow_symlinks}

    before = os.stat, set(os.supports_follow_symlinks)
    assert run(work) == (work(None)["y"], False)
    assert (os.stat, os.supports_follow_symlinks) == before
