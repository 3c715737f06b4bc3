"""Whatever an incremental run reuses, it gives what a fresh run gives."""

import json
import os
import shutil
import signal
import tempfile
import warnings
from collections import Counter
from datetime import datetime
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

from parmap import Dataset, Features, Value, load_dataset
from parmap.cache import borrowing, row_index
from parmap.cache.cleaning import clean, list_entries

pytestmark = pytest.mark.filterwarnings("ignore:.*(is stored as Json|Skipped)")


def assert_same(ours, fresh):
    assert ours.data.schema.equals(fresh.data.schema), (ours.features, fresh.features)
    assert ours.features == fresh.features
    assert repr(ours.data.to_pylist()) == repr(fresh.data.to_pylist())


def overwrites_some(row):
    if row["n"] % 3 == 0:
        row["other"] = "overwritten"
    if row["n"] == 7:
        row["seven"] = True
    return row


def deletes_some(row):
    if row["n"] % 2:
        del row["other"]
    return row


def revives_some(row):
    row["other"] = str(row["n"])
    return {"other": "given"} if row["n"] == 7 else row


def appends_to_some(row):
    if row["n"] == 7:
        row["items"].append(0.5)
    return row


def fails_at_7(row):
    return {"m": 1 // (row["n"] - 7)}


def each(function):
    return lambda batch: {"m": [function(n) for n in batch["n"]]}


async def waits(row):
    return {"m": row["n"] if row["n"] != 7 else "seven"}


# In most, a 7 forces another type, key or column on the result.
STEPS = {
    "a float among ints": (lambda row: {"m": 0.5 if row["n"] == 7 else row["n"]}, {}),
    "a str among ints": (lambda row: {"m": "seven" if row["n"] == 7 else row["n"]}, {}),
    "a value among None": (lambda row: {"m": ["seven"] if row["n"] == 7 else None}, {}),
    "a huge int": (lambda row: {"m": 2**63 if row["n"] == 7 else row["n"]}, {}),
    "a wide token": (lambda row: {"input_ids": [2**40 if row["n"] == 7 else 1] * (row["n"] % 4)}, {}),
    "a double among singles": (lambda row: {"m": 0.5 if row["n"] == 7 else np.float32(row["n"])}, {}),
    "nested dtypes": (lambda row: {"m": {"a": [0.5 if row["n"] == 7 else np.float32(row["n"])]}}, {}),
    "empty arrays": (lambda row: {"m": np.ones(int(row["n"] == 7), np.int16) if row["n"] % 2 else []}, {}),
    "decimals": (lambda row: {"m": Decimal("1.250") if row["n"] == 7 else Decimal(row["n"])}, {}),
    "times and bytes": (lambda row: {"m": {"t": datetime(2020, 1, 1 + row["n"]), "b": bytes(row["n"])}}, {}),
    "an extra key": (lambda row: {"m": {"a": 1} | ({"b": 2} if row["n"] == 7 else {})}, {}),
    "keys in a struct": (lambda row: {"m": {f"k{row['n'] % 4}": None, "a": row["n"]}}, {"on_mixed_types": None}),
    "columns in any order": (lambda row: {f"c{row['n'] % 3}": 1, "m": 2}, {}),
    "None for some": (lambda row: {"other": 5} if row["n"] == 7 else None, {"remove_columns": "items"}),
    "overwrites some": (overwrites_some, {}),
    "overwrites with a wider type": (lambda row: {"n": row["n"] / 2 if row["n"] == 7 else row["n"] + 1}, {}),
    "deletes some": (deletes_some, {}),
    "revives some": (revives_some, {"remove_columns": "other"}),
    "appends to some": (appends_to_some, {}),
    "a table": (lambda row: pa.table({"m": [row["n"] / 2 if row["n"] == 7 else row["n"]]}), {}),
    "input_columns": (lambda n: {"m": [n]}, {"input_columns": "n"}),
    "features": (
        lambda row: {"m": row["n"]},
        {
            "remove_columns": "items",
            "features": Features(n=Value("int8"), other=Value("large_string"), m=Value("float32")),
        },
    ),
    "skips": (fails_at_7, {"on_error": "skip"}),
    "async": (waits, {}),
    "numpy": (lambda row: {"other": "a", "m": row["n"] * np.float32(0.5)}, {"format": "numpy"}),
    "batched": (each(lambda n: 0.5 if n == 7 else n), {"batched": True}),
    "batched dicts": (each(lambda n: {f"k{n % 4}": n}), {"batched": True, "on_mixed_types": None}),
    "batched dtypes": (each(lambda n: 0.5 if n == 7 else np.float32(n)), {"batched": True}),
    "batched pandas": (lambda frame: frame.assign(m=frame["n"] * 2), {"batched": True, "format": "pandas"}),
    "batched skips": (each(lambda n: 1 // (n - 7)), {"batched": True, "on_error": "skip"}),
    "batched explodes a 7": (
        lambda batch: {"m": [n for n in batch["n"] for _ in range(1 + (n == 7))]},
        {"batched": True, "remove_columns": ["n", "other", "items"]},
    ),
    "padding under the variable": (
        lambda it: {"m": [max(it["n"])] * len(it["n"])},
        {"batched": True, "incremental": None},
    ),
    "filter": (lambda row: row["n"] % 3, {"filter": True}),
    "filter skips": (lambda row: 1 / (row["n"] - 7) > 0, {"filter": True, "on_error": "skip"}),
    "batched filter": (lambda batch: [n % 3 for n in batch["n"]], {"filter": True, "batched": True}),
}


def apply(name, numbers, other, **more):
    function, keywords = STEPS[name]
    keywords = {"incremental": True, "shortcuts": False, "batch_size": 3} | keywords | more
    ds = Dataset.from_dict({"n": numbers, "other": [other] * len(numbers), "items": [[n] for n in numbers]})
    ds = ds.with_format(keywords.pop("format", None))
    return (ds.filter if keywords.pop("filter", False) else ds.map)(function, **keywords)


def check_history(name, history):
    """Return how many rows the runs reused."""
    reused = 0
    for numbers, other in history:
        fresh = apply(name, numbers, other, incremental=False)
        ours = apply(name, numbers, other, load_from_cache_file=True)
        assert_same(ours, fresh)
        assert ours.report.errors == fresh.report.errors
        reused += ours.report.reused
    assert_same(apply(name, numbers, other, load_from_cache_file=True), fresh)
    return reused


@pytest.fixture
def small_limits(monkeypatch):
    """Takes a few rows the way that millions go."""
    monkeypatch.setattr(row_index, "BLOCK_ROWS", 4)
    monkeypatch.setattr(row_index, "_ROWS_IN_MEMORY", 8)
    monkeypatch.setattr(borrowing, "_MOST_LENDERS", 1)


@pytest.mark.parametrize("name", STEPS)
def test_types_and_rows_are_a_fresh_runs_when_the_row_that_widened_them_comes_and_goes(name, cache_dir, monkeypatch):
    monkeypatch.setenv("PARMAP_INCREMENTAL", "1")
    history = [
        ([0, 1, 2, 3, 4, 5], "a"),
        ([0, 1, 2, 3, 7, 9, 8, 6], "a"),
        ([0, 1, 2, 9, 5, 6, 8], "b"),
        ([8, 7, 2, 3], "a"),
    ]
    assert check_history(name, history) or name == "batched explodes a 7"


def test_any_history_of_rows_gives_a_fresh_runs_result(cache_dir, monkeypatch, small_limits):
    monkeypatch.setenv("PARMAP_INCREMENTAL", "1")
    datasets = st.tuples(st.lists(st.integers(0, 11), min_size=1, max_size=14), st.sampled_from("ab"))

    @settings(max_examples=int(os.environ.get("EXAMPLES", 15)))
    @given(st.sampled_from(list(STEPS)), st.lists(datasets, min_size=2, max_size=4))
    def check(name, history):
        shutil.rmtree(cache_dir, ignore_errors=True)
        check_history(name, history)

    check()


def measure(row, log, words, power, kill_at):
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.write(descriptor, b"%d\n" % row["n"])
    os.close(descriptor)
    if os.access(f"{kill_at}-{row['n']}", os.F_OK):
        os.kill(os.getpid(), signal.SIGKILL)
    with open(words) as file:
        return {"m": 0.5 if row["n"] == 7 else row["n"] ** power, "word": file.read()}


class Preparation(RuleBasedStateMachine):
    """Files of numbers go through a filter, a cheap step and a costly one, whose calls are counted."""

    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp(dir=os.environ["PARMAP_CACHE_DIR"]))
        self.cache, self.outer_cache = self.folder / "cache", os.environ["PARMAP_CACHE_DIR"]
        os.environ["PARMAP_CACHE_DIR"] = str(self.cache)
        self.limit, self.doubled, self.seed, self.power, self.note = 12, None, None, 1, "a"
        self.word = "a"
        # For each version of the function and its file: the rows that it has surely seen, and those that it may have.
        self.surely, self.maybe = {}, {}

    def teardown(self):
        os.environ["PARMAP_CACHE_DIR"] = self.outer_cache
        shutil.rmtree(self.folder)

    numbers = st.lists(st.integers(0, 15), min_size=1, max_size=8)

    @initialize(rows=numbers)
    def begin(self, rows):
        self.files = [[1, 2, 3, *rows]]
        self.run()

    @rule(rows=numbers)
    def append_a_file(self, rows):
        self.files.append(rows)
        self.run()

    @rule(data=st.data(), rows=st.lists(st.integers(0, 15), max_size=2), removed=st.integers(0, 2))
    def edit_a_file(self, data, rows, removed):
        file = data.draw(st.sampled_from(self.files))
        at = data.draw(st.integers(1, len(file)))
        file[at : at + removed] = rows
        self.run()

    @rule(
        edit=st.one_of(
            st.tuples(st.just("limit"), st.integers(4, 16)),
            st.tuples(st.just("doubled"), st.integers(0, 15)),
            st.tuples(st.just("seed"), st.integers(0, 2)),
            st.tuples(st.just("power"), st.integers(1, 2)),
            st.tuples(st.just("word"), st.sampled_from(["a", "bb"])),
            st.tuples(st.just("note"), st.sampled_from(["a", "b", 1])),
        )
    )
    def edit_the_pipeline(self, edit):
        setattr(self, *edit)
        self.run()

    @precondition(lambda self: hasattr(os, "fork"))
    @rule(rows=numbers, data=st.data())
    def kill_a_run(self, rows, data):
        self.files.append(rows)
        (flag := self.folder / f"kill-{data.draw(st.sampled_from(rows))}").touch()
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            child = os.fork()
        if not child:
            try:
                self.pipeline(incremental=True)
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        flag.unlink()
        self.calls()
        self.maybe[self.version] = self.maybe.get(self.version, Counter()) | Counter(self.inputs())

    @rule(share=st.sampled_from([0, 0.5, 0.8]))
    def clean_the_cache(self, share):
        clean(self.cache, max_size=int(share * sum(item.size for item in list_entries(self.cache))))
        assert "damaged" not in [item.state for item in list_entries(self.cache)]
        self.surely = {}
        self.run()

    def run(self):
        ours, calls, rows = self.pipeline(incremental=True), self.calls(), Counter(self.inputs())
        surely, maybe = (known.get(self.version, Counter()) for known in (self.surely, self.maybe))
        assert rows - maybe <= calls <= rows - surely
        assert ours.report.cached or ours.report.reused == rows.total() - calls.total()
        self.surely[self.version], self.maybe[self.version] = surely | rows, maybe | rows
        assert_same(ours, self.pipeline(keep_in_memory=True))
        assert self.calls() == rows

    @property
    def version(self):
        return self.power, self.word

    def inputs(self):
        return [n * 2 if n == self.doubled else n for file in self.files for n in file if n < self.limit]

    def calls(self):
        (log := self.folder / "calls.txt").touch()
        calls = Counter(map(int, log.read_text().split()))
        log.unlink()
        return calls

    def pipeline(self, **keywords):
        paths = [self.folder / f"{number}.jsonl" for number in range(len(self.files))]
        for path, file in zip(paths, self.files, strict=True):
            text = "".join(json.dumps({"n": n, "note": self.note}) + "\n" for n in file)
            if not path.exists() or path.read_text() != text:
                path.write_text(text)
        (words := self.folder / "words.txt").write_text(self.word)
        limit, doubled = self.limit, self.doubled
        ds = load_dataset("json", data_files=list(map(str, paths)), split="train")
        ds = ds.filter(lambda row: row["n"] < limit, shortcuts=False, **keywords)
        ds = ds.map(lambda row: {"n": row["n"] * (2 if row["n"] == doubled else 1)}, shortcuts=False, **keywords)
        ds = ds if self.seed is None else ds.shuffle(seed=self.seed)
        given = {"log": str(self.folder / "calls.txt"), "power": self.power, "kill_at": str(self.folder / "kill")}
        return ds.map(measure, fn_kwargs=given | {"words": str(words)}, **keywords)


def test_after_any_edits_kills_and_cleaning_a_run_equals_a_fresh_one_and_calls_only_new_rows(cache_dir):
    cache_dir.mkdir()
    examples = int(os.environ.get("EXAMPLES", 5))
    run_state_machine_as_test(Preparation, settings=settings(max_examples=examples, stateful_step_count=10))
