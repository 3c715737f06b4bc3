"""Maps, `imap` and streams share one runner, so they treat setup, failures and state alike."""

import os
import traceback
import warnings
from itertools import groupby, takewhile
from pathlib import Path

import pytest

import parmap
from parmap import Dataset

PACKAGE = Path(parmap.__file__).parent
NUMBERS = Dataset.from_dict({"n": range(20)})
WAYS = {
    "map": lambda function, **keywords: NUMBERS.map(function, **keywords),
    "stream": lambda function, **keywords: NUMBERS.to_iterable_dataset().map(function, **keywords),
    "imap": lambda function, **keywords: parmap.imap(function, NUMBERS.to_list(), **keywords),
}
each_way = pytest.mark.parametrize("run", WAYS.values(), ids=WAYS)


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("batched", [False, True])
def test_a_serial_map_goes_down_to_the_function_once_and_in_few_frames(batched, cached, cache_dir):
    def tell_stack(row):
        stack = reversed(traceback.extract_stack()[:-1])
        ours = takewhile(lambda frame: Path(frame.filename).is_relative_to(PACKAGE), stack)
        frames = [f"{Path(frame.filename).relative_to(PACKAGE).parts[0]} {frame.name}" for frame in ours][::-1]
        return {"frames": [frames] if batched else frames}

    frames = NUMBERS.take(1).map(tell_stack, batched=batched, load_from_cache_file=cached)[0]["frames"]
    assert frames[0] == "dataset map"
    assert [layer for layer, _ in groupby(frame.split()[0] for frame in frames)] == ["dataset", "execution"], frames
    assert len(frames) <= 12, frames


@each_way
def test_setup_runs_once_in_a_worker_and_failures_are_listed_in_order(run):
    def check(row, token):
        assert row["n"] % 7 != 3
        return {"n": row["n"], "token": token}

    with pytest.warns(match="(?i)skip"):
        result = run(check, setup=lambda: {"token": os.urandom(8)}, num_proc=1, on_error="skip", seed=True)
        rows = list(result)
    assert [row["n"] for row in rows] == [n for n in range(20) if n % 7 != 3]
    assert len({row["token"] for row in rows}) == 1
    assert [error.index for error in result.report.errors] == [3, 10, 17]


@each_way
def test_changed_state_gets_one_warning_unless_setup_made_it(run):
    shared = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        list(run(lambda row, seen: seen.append(1) or row, setup=lambda: {"seen": []}, num_proc=2))
        assert not caught
        list(run(lambda row: shared.append(1) or row, num_proc=2))
    [warning] = caught
    assert "'shared'" in str(warning.message)
    assert "each worker has its own copy" in str(warning.message)
