"""`PARMAP_NUM_PROC`. The functions sleep, so that a job is long enough for workers without using a CPU."""

import itertools
import os
import random
import time
from os import getpid as process_id

import numpy as np
import pytest

from parmap import Dataset
from parmap.dataset.compute import unasked
from parmap.execution import RunOptions

ROWS = 120


@pytest.fixture(autouse=True)
def two_workers(monkeypatch):
    monkeypatch.setenv("PARMAP_NUM_PROC", "2")
    # What this process has imported decides whether it can fork. Either way these jobs should be worth workers.
    monkeypatch.setattr(unasked, "_FORK_SECONDS", 0.05)
    monkeypatch.setattr(unasked, "_FRESH_SECONDS", 0.05)


@pytest.fixture
def ds():
    return Dataset.from_dict({"n": list(range(ROWS))})


def slow(row):
    time.sleep(0.005)
    return {"m": row["n"] * 2}


def reason(result):
    (line,) = [line for line in result.report.reasons if "PARMAP_NUM_PROC" in line]
    return line


def test_a_long_job_of_a_plain_function_gets_workers(ds):
    result = ds.map(lambda row: slow(row) | {"process": process_id()})
    assert result["m"] == list(range(0, 2 * ROWS, 2))
    assert result["process"][0] == os.getpid() != result["process"][-1]
    assert (result.report.num_proc, reason(result)) == (2, "the 2 workers are from PARMAP_NUM_PROC")


def test_a_short_job_stays_in_the_caller(ds, monkeypatch):
    monkeypatch.setattr(unasked, "monotonic", itertools.count(step=0.001).__next__)  # On a busy machine too.
    result = ds.filter(lambda row: str(row).count("1"))
    assert result.report.num_proc == 0 and "too short" in reason(result)


@pytest.mark.parametrize("keywords", [{"num_proc": 0}, {"num_proc": 1}, {"backend": "serial"}])
def test_a_keyword_beats_the_variable(ds, keywords):
    report = ds.take(3).map(slow, **keywords).report
    assert report.num_proc == keywords.get("num_proc", 0) and "PARMAP_NUM_PROC" not in str(report)


@pytest.mark.parametrize("first", [0, ROWS - 20])
def test_a_change_to_what_the_function_captured_is_kept_however_late_it_comes(ds, first):
    seen = []

    def count(row):
        if first <= row["n"] < first + 3:
            seen.append(row["n"])
        return slow(row) | {"seen": len(seen)}

    result = ds.map(count)
    assert seen == [first, first + 1, first + 2]
    assert result["seen"] == [min(max(n - first + 1, 0), 3) for n in range(ROWS)]
    assert "changes count → closure 'seen'" in reason(result)


def test_a_late_flag_that_only_the_script_reads_is_set(ds, monkeypatch):
    warned = False

    def note(row):
        global LAST_BAD
        if row["n"] == ROWS - 2:
            LAST_BAD = row["n"]
        return slow(row)

    def warn_once(row):
        nonlocal warned
        if row["n"] == ROWS - 2:  # noqa: SIM102
            if not warned:
                warned = True
        return slow(row)

    monkeypatch.setitem(globals(), "LAST_BAD", None)
    assert "assigns to 'LAST_BAD'" in reason(ds.map(note))
    ds.map(warn_once)
    assert (LAST_BAD, warned) == (ROWS - 2, True)


def test_a_folder_that_a_late_row_makes_is_made_once(ds, tmp_path):
    made = []
    ds.map(lambda row: made.append((tmp_path / "late").mkdir()) if row["n"] == ROWS - 2 else time.sleep(0.005))
    assert len(made) == 1


@pytest.mark.parametrize(("module", "first"), [(random, 0), (np.random, ROWS - 20)])
def test_draws_from_a_seeded_global_generator_are_those_of_a_plain_loop(ds, module, first):
    def draw(row):
        return slow(row) | {"drawn": module.random() if row["n"] >= first else -1.0}

    before = random.getstate(), np.random.get_state()
    module.seed(0)
    result = ds.map(draw)
    module.seed(0)
    expected = [module.random() if n >= first else -1.0 for n in range(ROWS)]
    random.setstate(before[0])
    np.random.set_state(before[1])
    assert result["drawn"] == expected and "draws from" in reason(result)


def test_what_fails_only_in_a_worker_is_done_in_the_caller(ds):
    caller = os.getpid()
    result = ds.map(lambda row: slow(row) | {"one": 1 // (process_id() == caller)})
    assert result["one"] == [1] * ROWS and "the workers failed with ZeroDivisionError" in reason(result)


def test_an_error_of_the_function_is_raised_with_its_row(ds):
    with pytest.raises(ZeroDivisionError, match="row 110"):
        ds.map(lambda row: slow(row) | {"x": 1 / (row["n"] - 110)})


def test_a_rank_a_resource_a_model_or_an_outside_effect_keeps_the_function_in_the_caller(ds, tmp_path):
    import torch

    ds = ds.take(2)
    assert "takes a rank" in reason(ds.map(lambda row, rank: {"rank": rank}, with_rank=True))
    with open(tmp_path / "log", "w") as log:
        assert "an open file" in reason(ds.map(lambda row: {"at": log.tell()}))
    model = torch.nn.Identity()
    assert "uses torch" in reason(ds.map(lambda row: {"m": model(row["n"])}))
    assert "uses write_text" in reason(ds.map(lambda row: {"size": (tmp_path / "last").write_text(str(row))}))


def test_ranks_on_one_machine_share_its_cpus(monkeypatch, ds):
    monkeypatch.setenv("PARMAP_NUM_PROC", "auto")
    cpus = RunOptions("auto").workers()
    assert unasked.unasked_workers(RunOptions()) == cpus
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(cpus))
    assert "no more than one CPU" in reason(ds.take(2).map(slow))


def test_a_bad_value_is_named(ds, monkeypatch):
    monkeypatch.setenv("PARMAP_NUM_PROC", "many")
    with pytest.raises(ValueError, match=r"PARMAP_NUM_PROC.*'many'"):
        ds.map(slow)
