"""The benchmark's own checks can fail."""

import os
import subprocess
import sys

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench import results, supervisor
from bench.digest import digest
from bench.settings import Settings, Trial
from bench.supervisor import run_trial
from tests.execution.support import wait_for, wait_until_gone

NARROW = pa.schema({"text": pa.string(), "turns": pa.list_(pa.struct({"n": pa.int8()}))})
WIDE = pa.schema({"turns": pa.large_list(pa.struct({"n": pa.int64()})), "text": pa.large_string()})
turns = st.lists(st.fixed_dictionaries({"n": st.none() | st.integers(0, 1)}), max_size=2)
tables = st.lists(st.fixed_dictionaries({"text": st.none() | st.text("aé", max_size=2), "turns": turns}), max_size=3)


@given(tables, tables, st.integers(1, 3))
def test_digests_are_equal_exactly_when_the_rows_are(one, other, chunk):
    def rechunked(rows):
        return pa.Table.from_batches(pa.Table.from_pylist(rows, WIDE).to_batches(chunk), WIDE)

    ours = digest(pa.Table.from_pylist(one, NARROW))
    assert ours == digest(rechunked(one))
    assert (ours == digest(rechunked(other))) == (one == other)
    assert (ours == digest(rechunked(one[::-1]))) == (one == one[::-1])


def test_another_output_is_a_failure_and_wins_no_comparison():
    rows = [
        {"suite": "peers", "case": "lower", "system": system, "seconds": seconds, "digest": output}
        for system, seconds, output in [("parmap", [1, 2, 4], "a"), ("hf", [8], "a"), ("loop", [0.1], "b")]
    ]
    results.compare(rows)
    assert (rows[0]["median"], rows[0]["spread"], rows[1]["ratio"]) == (2, 1.5, 4)
    assert results.failures(rows) == ["lower, loop: its output differs from that of the first row"]
    document = {"machine": results.machine(), "settings": {"peers": {"workers": 2, "size": 1}}, "rows": rows}
    text = results.tables(document)
    assert "DIFFERS" in text
    assert [cell.strip() for cell in text.splitlines()[-1].split("|")[1:-1]] == ["lower", "2 s", "4.00×", "hf", "4.00×"]


@pytest.fixture
def rows_of(tmp_path):
    def run(function, timeout=100, **arguments):
        trial = Trial("case", "system", function, arguments)
        return list(run_trial(trial, Settings(tmp_path, repeats=1, timeout=timeout)))

    return run


def hold_memory_in_a_child(bench, until):
    code = "import sys; block = b'x' * 200_000_000; print(flush=True); sys.stdin.read()"
    child = subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    child.stdout.readline()
    bench.measure(lambda: wait_for(lambda: os.path.exists(until)))


def disagree(bench):
    bench.measure({"one": lambda: "a", "other": lambda: "b"}, str)


def abandon_a_child(bench):
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(999)"])
    bench.report([1.0], notes={"pid": child.pid, "home": os.listdir(os.environ["HOME"])})
    os._exit(3)


def test_memory_counts_the_children(rows_of, tmp_path, monkeypatch):
    sampled, sample = tmp_path / "sampled", supervisor._Family.memory
    monkeypatch.setattr(supervisor._Family, "memory", lambda family: (sample(family), sampled.touch())[0])
    (row,) = rows_of(hold_memory_in_a_child, until=str(sampled))
    assert row["memory"] > 200_000_000


def test_modes_that_disagree_are_an_error(rows_of):
    (row,) = rows_of(disagree)
    assert "the modes give different outputs" in row["error"]


def test_a_trial_that_dies_keeps_its_rows_and_leaves_no_process(rows_of):
    row, failure = rows_of(abandon_a_child)
    assert failure["error"] == "the process ended with code 3"
    assert "ray_bootstrap_config.yaml" in row["notes"]["home"]
    wait_until_gone([row["notes"]["pid"]])


def test_a_trial_is_stopped_at_its_time_limit(rows_of, tmp_path):
    (row,) = rows_of(hold_memory_in_a_child, timeout=0.01, until=str(tmp_path / "never"))
    assert row["error"] == "stopped after 0.01 s"
