"""`retry_on`, `max_concurrency`, `rate_limit` and the rank of `setup`, through each way to call a function."""

import asyncio
import os
import time
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import parmap
from parmap import Dataset
from parmap.execution.interface.policy import CallPolicy
from parmap.execution.worker import pacing
from tests.execution import support


def _through(way, function, count, **keywords):
    """Call an async or sync function of a row's number, and return the rows' numbers and the report."""
    data = Dataset.from_dict({"n": range(count)})
    if way == "imap":
        result = parmap.imap(function, data, **keywords)
    else:
        source = data.to_iterable_dataset() if "stream" in way else data
        result = (source.filter if "filter" in way else source.map)(function, **keywords)
    return [row["n"] for row in result], result.report


def _call(kind, body, seconds=0.0):
    """Return a function that runs `body(n, "start")`, waits, and runs `body(n, "end")`."""

    def call(row):
        body(row["n"], "start")
        time.sleep(seconds)
        body(row["n"], "end")
        return {"n": row["n"]}

    async def async_call(row):
        body(row["n"], "start")
        await asyncio.sleep(seconds)
        body(row["n"], "end")
        return {"n": row["n"]}

    return async_call if kind == "async" else call


def _note(path, number, event):
    with open(path, "a") as file:
        file.write(f"{time.monotonic()} {event}\n")


def _events(path):
    return sorted((float(line.split()[0]), line.split()[1]) for line in path.read_text().splitlines())


WAYS = pytest.mark.parametrize("way", ["map", "filter", "stream", "imap"])
KINDS = pytest.mark.parametrize("kind", ["sync", "async"])
pytestmark = pytest.mark.usefixtures("cache_dir")


@pytest.fixture
def short_waits(monkeypatch):
    monkeypatch.setattr(pacing, "_FIRST_WAIT", 0.002)


@WAYS
@KINDS
@pytest.mark.parametrize("num_proc", [None, 2])
def test_named_exceptions_are_tried_again_and_counted(way, kind, num_proc, tmp_path, short_waits):
    def fail_twice(number, event):
        if number % 5 == 0 and any(support.first_time(tmp_path / f"{number} {turn}") for turn in "ab"):
            raise ConnectionResetError("503")

    numbers, report = _through(way, _call(kind, fail_twice), 20, retry_on=(OSError,), num_proc=num_proc)
    assert numbers == list(range(20))
    assert (report.call_retries, report.retries) == (8, 0) and "call_retries=8" in str(report)


@KINDS
@pytest.mark.parametrize(("error", "calls"), [(OSError, 4), (KeyError, 1)])
def test_retries_end_and_other_exceptions_get_none(kind, error, calls, tmp_path, short_waits):
    def fail(number, event):
        _note(tmp_path / "log", number, event)
        raise error

    with pytest.raises(error) as caught:
        _through("map", _call(kind, fail), 1, retry_on=OSError, retries=3)
    assert len(_events(tmp_path / "log")) == calls
    assert ("The call failed 4 times, with retries=3." in caught.value.__notes__) == (calls == 4)


def test_waits_grow_with_jitter_up_to_a_minute():
    waits = pacing.Pacing(CallPolicy((OSError,)), 5000, 0, 1)
    for attempts, most in [(1, 0.5), (2, 1), (5, 8), (5000, 60)]:
        drawn = {waits.until_retry(OSError(), attempts) for _ in range(20)}
        assert len(drawn) == 20 and most / 2 <= min(drawn) and max(drawn) <= most


@KINDS
@pytest.mark.parametrize("how", ["rows", "columns", "batches", "stream"])
def test_a_retry_does_not_see_what_the_failed_call_did_to_its_row(kind, how, tmp_path, short_waits):
    def chat(row):
        for turns in [row] if how == "columns" else row["turns"] if how == "batches" else [row["turns"]]:
            turns.append("answer")
        if support.first_time(tmp_path / turns[0]):
            raise OSError
        return {"turns": row} if how == "columns" else row

    async def async_chat(row):
        return chat(row)

    data = Dataset.from_dict({"turns": [["a"], ["b"], ["c"]]})
    keywords = {"columns": {"input_columns": "turns"}, "batches": {"batched": True, "batch_size": 2}}.get(how, {})
    source = data.to_iterable_dataset() if how == "stream" else data
    result = source.map(async_chat if kind == "async" else chat, retry_on=OSError, **keywords)
    assert [row["turns"] for row in result] == [[first, "answer"] for first in "abc"]


@KINDS
def test_a_call_that_timed_out_is_tried_again_if_that_is_asked_for(kind, tmp_path, short_waits):
    def call(row):
        time.sleep(60 * support.first_time(tmp_path / "stalled"))
        return row

    async def async_call(row):
        await asyncio.sleep(60 * support.first_time(tmp_path / "stalled"))
        return row

    numbers, report = _through("map", async_call if kind == "async" else call, 1, timeout=0.5, retry_on=TimeoutError)
    assert (numbers, report.call_retries) == ([0], 1)


def test_waiting_for_a_turn_does_not_count_towards_the_timeout():
    assert list(parmap.imap(abs, [1], rate_limit=1, timeout=0.5)) == [1]


@WAYS
@pytest.mark.parametrize(("kind", "num_proc", "most"), [("async", None, 5), ("async", 2, 5), ("sync", 3, 2)])
def test_max_concurrency_holds_over_all_workers(way, kind, num_proc, most, tmp_path):
    function = _call(kind, partial(_note, tmp_path / "log"), 0.02)
    assert _through(way, function, 40, num_proc=num_proc, max_concurrency=most)[0] == list(range(40))
    in_flight = peak = 0
    for _, event in _events(tmp_path / "log"):
        in_flight += 1 if event == "start" else -1
        peak = max(peak, in_flight)
    assert most // 2 <= peak <= most


@pytest.mark.parametrize(
    ("way", "kind", "keywords"),
    [
        ("map", "async", {"num_proc": 2, "start_method": "spawn"}),
        ("filter", "sync", {"num_proc": 2}),
        ("stream", "sync", {}),
        ("map", "sync", {"backend": "threads", "num_proc": 8}),
        ("imap", "async", {}),
    ],
)
def test_rate_limit_holds_over_all_workers_with_retries_included(way, kind, keywords, tmp_path, short_waits):
    def fail_once(number, event):
        if event == "start":
            _note(tmp_path / "log", number, event)
            if support.first_time(tmp_path / str(number)):
                raise OSError

    _through(way, _call(kind, fail_once), 16, rate_limit=20, retry_on=OSError, **keywords)
    starts = [when for when, _ in _events(tmp_path / "log")]
    # A loaded machine can delay one start between its turn and its line in the log.
    assert len(starts) == 32 and min(b - a for a, b in zip(starts, starts[21:], strict=False)) > 0.8


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    rate=st.sampled_from([0.5, 1, 2.5, 7, 10, 64]), workers=st.integers(1, 12), random=st.randoms(use_true_random=True)
)
def test_workers_that_never_talk_start_no_more_than_the_rate_in_any_second(rate, workers, random):
    clock = type("Clock", (), {"now": 0.0, "time": lambda: clock.now + 1e9, "monotonic": lambda: clock.now})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pacing, "time", clock)
        starts = []
        for rank in range(workers):
            clock.now = 0.0
            share = pacing.RateShare(rate, rank, workers)
            while clock.now < 60:
                if not (wait := share.take()):
                    starts.append(clock.now)
                clock.now += wait + random.uniform(0.0001, 0.01)
    starts.sort()
    most = -int(-rate // 1) + (workers > 1 and rate % 1 > 0) * workers
    assert all(b - a >= 1 - 1e-6 for a, b in zip(starts, starts[most:], strict=False))
    assert 0.85 * 60 * rate <= len(starts) <= 60 * rate + 1


def test_a_torch_loaders_workers_share_the_limits():
    policy = CallPolicy(max_concurrency=5, rate_limit=6)
    assert [policy.for_loader_worker(index, 2) for index in (0, 1)] == [CallPolicy((), 3, 3), CallPolicy((), 2, 3)]
    with pytest.raises(ValueError, match="max_concurrency=5 cannot hold with 6 DataLoader workers"):
        policy.for_loader_worker(0, 6)


@WAYS
@pytest.mark.parametrize("num_proc", [None, 2])
def test_setup_gets_the_rank_if_it_requires_one(way, num_proc, tmp_path):
    def setup(rank):
        (tmp_path / f"rank {rank} {os.getpid()}").touch()

    _through(way, lambda row: time.sleep(0.01) or {"n": row["n"]}, 40, setup=setup, num_proc=num_proc)
    ranks = sorted(int(path.name.split()[1]) for path in tmp_path.glob("rank *"))
    assert ranks == list(range(num_proc or 1))


@pytest.mark.parametrize(
    ("setup", "given"),
    [(lambda rank, /: {"got": rank}, 0), (lambda *, rank: {"got": rank}, 0), (lambda rank=8: {"got": rank}, 8)],
)
def test_a_rank_with_a_default_is_left_alone(setup, given):
    assert list(parmap.imap(lambda item, got: got, [1], setup=setup)) == [given]


@WAYS
@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("retry_on", value) for value in ("OSError", OSError(), KeyboardInterrupt, 503)),
        *(("max_concurrency", value) for value in (0, 1.5, True)),
        *(("rate_limit", value) for value in (0, "5", float("nan"))),
    ],
)
def test_a_bad_value_is_refused_by_name(way, name, value):
    with pytest.raises((TypeError, ValueError), match=f"{name} must be"):
        _through(way, lambda row: row, 1, **{name: value})
