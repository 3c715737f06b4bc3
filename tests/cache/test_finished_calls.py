"""No finished call is made again: after a failure, a dead worker, or a run that skipped rows."""

import asyncio
import gc
import multiprocessing
import os
import random
import signal
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from http.cookiejar import CookieJar, DefaultCookiePolicy
from urllib.request import Request

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import parmap
from parmap import Dataset
from tests.http_server import serve

ALL = list(range(200))
WORKERS = pytest.mark.parametrize("num_proc", [None, 2])
pytestmark = pytest.mark.filterwarnings("ignore:Skipped")


@pytest.fixture
def outage(tmp_path):
    path = tmp_path / "outage"
    path.touch()
    return str(path)


def awaiting(function):
    async def call(*arguments):
        await asyncio.sleep(0.001)
        return function(*arguments)

    return call


@WORKERS
def test_async_calls_that_finish_around_a_failed_one_are_kept(source, count, outage, num_proc, monkeypatch):
    monkeypatch.setattr("parmap.execution.interface.policy._GRACE_SECONDS", 100)

    async def work(row):
        await asyncio.sleep(0.15 if row["n"] == 3 else row["n"] * 7 % 10 / 25)
        if row["n"] == 3 and os.access(outage, os.F_OK):
            raise ConnectionError("503")
        count(row["n"])
        return {"m": row["n"] * 2}

    with pytest.raises(ConnectionError) as caught:
        source.map(work, num_proc=num_proc)
    first = count.take()
    assert len(first) >= 99 and f"{len(first)} of 200 rows are saved" in caught.value.__notes__[-1]
    os.unlink(outage)
    result = source.map(work, num_proc=num_proc)
    assert sorted(first + count.take()) == ALL
    assert result.to_dict() == source.map(work).to_dict() == source.to_dict() | {"m": [2 * n for n in ALL]}
    assert count.take() == []


def test_a_call_in_flight_in_another_worker_is_saved_before_the_error_is_raised(source, count, outage, tmp_path):
    began = str(tmp_path / "began")

    def work(row):
        if row["n"] == 0 and os.access(outage, os.F_OK):
            while not os.path.exists(began):
                time.sleep(0.01)
            raise ConnectionError("503")
        open(began, "w").close()
        time.sleep(0.4)
        count(row["n"])
        return {"m": 1}

    with pytest.raises(ConnectionError):
        source.select(range(2)).map(work, num_proc=2, max_concurrency=2)
    os.unlink(outage)
    source.select(range(2)).map(work)
    assert count.take() == [0, 1]


def test_a_pool_that_cannot_pause_saves_limited_async_calls_in_short_tasks(source, count):
    async def work(row):
        if row["n"] == 40 and os.access(outage, os.F_OK):
            os.unlink(outage)
            os.kill(os.getpid(), signal.SIGKILL)
        await asyncio.sleep(0.02)
        count(row["n"])
        return {"m": 1}

    open(outage := f"{count.path}.outage", "w").close()
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool, pytest.raises(parmap.WorkerDiedError):
        source.map(work, backend=pool, max_concurrency=2)
    source.map(work)
    assert 200 <= len(count.take()) <= 200 + 16


def test_ctrl_c_ends_async_calls_quietly_and_keeps_those_that_finished(source, count, outage, caplog):
    async def work(row):
        if row["n"] == 0 and os.access(outage, os.F_OK):
            await asyncio.sleep(1)
            os.unlink(outage)
            raise KeyboardInterrupt
        await asyncio.sleep(60 * (row["n"] == 1 and os.access(outage, os.F_OK)))
        count(row["n"])
        return {"m": 1}

    with pytest.raises(KeyboardInterrupt):
        source.map(work)
    gc.collect()
    source.map(work)
    assert count.take() == ALL and not caplog.records


@pytest.mark.parametrize("blocks", [False, True])
def test_a_killed_worker_loses_no_async_call_that_finished_a_while_ago(source, count, outage, blocks):
    async def work(row):
        if blocks and row["n"] == 19:
            time.sleep(0.2)
        if row["n"] == (20 if blocks else 0) and os.access(outage, os.F_OK):
            await asyncio.sleep(0 if blocks else 1.5)
            os.unlink(outage)
            os.kill(os.getpid(), signal.SIGKILL)
        count(row["n"])
        return {"m": row["n"]}

    result = source.select(range(21)).map(work, num_proc=1)
    assert result["m"] == count.take() == ALL[:21]
    assert result.report.retries == 1


@WORKERS
@pytest.mark.parametrize("wrap", [lambda function: function, awaiting])
@pytest.mark.parametrize("again", [{}, {"on_error": "skip", "retry_skipped": True}])
def test_only_skipped_rows_are_called_again_and_take_their_places(source, count, outage, num_proc, wrap, again):
    def work(row, index):
        count(index)
        if row["n"] % 10 == 3 and os.access(outage, os.F_OK):  # The cache would notice os.path.exists.
            raise ConnectionError("503")
        return {"m": row["n"] / 2 if row["n"] % 10 == 3 else row["n"]}

    def run(**keywords):
        return source.map(wrap(work), with_indices=True, num_proc=num_proc, **keywords)

    skipped = run(on_error="skip")
    assert (len(skipped), count.take()) == (180, ALL)
    os.unlink(outage)
    assert run(on_error="skip").report.cached
    whole = run(**again)
    assert count.take() == ALL[3::10]
    assert whole.to_dict() == source.to_dict() | {"m": [n / 2 if n % 10 == 3 else n for n in ALL]}
    assert not whole.report.errors and "180 rows were saved" in whole.report.reasons[-1]
    assert run(**again).report.cached and run().to_dict() == whole.to_dict()
    assert skipped["m"] == [n for n in ALL if n % 10 != 3]


_OPERATIONS = {
    "map": (lambda row: {"m": str(row["n"])}, {}),
    "edit": (lambda row: row.update(n=-row["n"]) or row if row["n"] % 4 == 1 else None, {}),
    "filter": (lambda row: row["n"] % 3 != 0, {}),
    "batched map": (lambda batch: {"m": [-n for n in batch["n"]]}, {"batched": True, "batch_size": 3}),
    "batched filter": (lambda batch: [n % 2 == 0 for n in batch["n"]], {"batched": True, "batch_size": 3}),
    "other count": (
        lambda batch: {"m": batch["n"][:1] * (batch["n"][0] // 2 % 4)},
        {"batched": True, "batch_size": 2, "remove_columns": ["n"]},
    ),
}


@settings(max_examples=40, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    operation=st.sampled_from(list(_OPERATIONS)),
    is_async=st.booleans(),
    runs=st.lists(st.tuples(st.sets(st.integers(0, 23), max_size=8), st.sampled_from(["skip", "raise"])), max_size=3),
)
def test_any_series_of_failed_runs_ends_as_a_clean_one_with_each_call_made_once(
    cache_dir, count, operation, is_async, runs
):
    function, keywords = _OPERATIONS[operation]
    data = Dataset.from_dict({"n": range(24)})
    method = data.filter if "filter" in operation else data.map

    def work(row):
        first = row["n"][0] if keywords else row["n"]
        if first in failing:
            raise ConnectionError("503")
        count(first)
        return function(row)

    call = awaiting(work) if is_async else work
    options = {"new_fingerprint": random.SystemRandom().randbytes(8).hex(), "retry_skipped": True, **keywords}
    for failing, on_error in [*runs, (set(), "raise")]:  # noqa: B007
        try:
            result = method(call, on_error=on_error, **options)
        except ConnectionError:
            result = None
    expected = method(function, **keywords)
    assert (result.to_dict(), result.features) == (expected.to_dict(), expected.features)
    # A map whose calls have all returned None so far is taken to run for its effects, and starts again.
    assert count.take() == list(range(0, 24, keywords.get("batch_size", 1))) or operation == "edit"


def test_columns_and_fields_keep_the_order_of_the_rows_however_calls_finish():
    outputs = [{"a": {"p": 0}}, {"a": {"q": 1}, "b": 1}, {"a": {"r": 2}, "c": 2}]

    async def work(row):
        await asyncio.sleep(0.3 * (row["n"] == 1))
        return outputs[row["n"]]

    data = Dataset.from_dict({"n": range(3)})
    assert repr(data.map(work).features) == repr(data.map(lambda row: outputs[row["n"]]).features)


def test_a_client_that_may_have_changed_does_not_keep_paid_calls_from_resuming(cache_dir, count, outage):
    def work(row, client):
        client.put(row["n"])
        if row["n"] == 5 and os.access(outage, os.F_OK):
            raise ConnectionError("503")
        count(row["n"])
        return {"m": 1}

    def connect():
        import queue

        return {"client": queue.SimpleQueue()}

    data = Dataset.from_dict({"n": range(10)})
    with pytest.raises(ConnectionError):
        data.map(work, setup=connect, max_concurrency=4)
    os.unlink(outage)
    with pytest.warns(UserWarning, match="not made again, although the function may change .*client"):
        data.map(work, setup=connect, max_concurrency=4)
    assert count.take() == ALL[:10]


def test_an_async_function_that_may_have_state_starts_from_the_first_row(source, outage):
    def make():
        rng = None

        async def work(row):
            nonlocal rng
            if rng is None:
                rng = random.Random(0)
            if row["n"] == 150 and os.access(outage, os.F_OK):
                raise ConnectionError("503")
            return {"m": rng.random()}

        return work

    with pytest.raises(ConnectionError):
        source.map(make())
    os.unlink(outage)
    plain = random.Random(0)
    assert list(source.map(make())["m"]) == [plain.random() for _ in ALL]


def test_async_calls_through_a_real_client_resume(source, count, outage, tmp_path):
    import httpx2

    headers = {"x-key": "1"}

    async def work(row, client):
        answer = await client.get(url, headers=headers)
        if row["n"] == 15 and os.access(outage, os.F_OK):
            raise ConnectionError("503")
        count(row["n"])
        return {"m": answer.text}

    (tmp_path / "answer").write_text("yes")
    with serve(tmp_path) as server:
        url, data = server.url("answer"), source.select(range(20))
        with pytest.raises(ConnectionError):
            data.map(work, setup=lambda: {"client": httpx2.AsyncClient(trust_env=False)})
        os.unlink(outage)
        result = data.map(work, setup=lambda: {"client": httpx2.AsyncClient(trust_env=False)})
    assert (sorted(count.take()), list(result["m"])) == (ALL[:20], ["yes"] * 20)


def test_paid_calls_that_cannot_resume_say_so_at_once(source):
    seen = []
    with pytest.warns(UserWarning, match="If this map stops, it cannot resume: the function changes .*seen"):
        source.map(lambda row: {"m": seen.append(row["n"]) or len(seen)}, max_concurrency=1)


def test_limits_and_retries_are_no_part_of_the_key(source, double):
    source.map(double)
    assert source.map(double, retry_on=OSError, max_concurrency=1, rate_limit=1, retry_skipped=True).report.cached


@dataclass(frozen=True)
class FrozenError(Exception):
    code: int


@WORKERS
@pytest.mark.parametrize("wrap", [lambda function: function, awaiting])
def test_an_exception_that_is_a_frozen_dataclass_arrives_as_itself(source, tmp_path, num_proc, wrap):
    def fail(row):
        if row["n"] == 150:
            raise FrozenError(7)
        return row

    keywords, function = {"num_proc": num_proc, "seed": 0}, wrap(fail)
    stream = source.to_iterable_dataset().map(function, **keywords)
    for run in (
        lambda: source.map(function, **keywords),
        lambda: source.filter(function, keep_in_memory=True, **keywords),
        lambda: list(stream),
        lambda: list(source.to_iterable_dataset().map(function)),
        lambda: list(parmap.imap(function, source, desc="items", **keywords)),
    ):
        with pytest.raises(FrozenError):
            run()


@pytest.mark.parametrize("width", [1, 10_000], ids=["in memory", "in a temporary file"])
def test_paid_steps_after_a_temporary_one_resume_and_follow_its_values(count, outage, width):
    def ask(row):
        if row["n"] == 150 and os.access(outage, os.F_OK):
            raise ConnectionError("503")
        count(row["n"])
        return {"answer": row["prompt"][-3:]}

    def judge(row):
        count(row["n"])
        return row["answer"] != row["prompt"][:3]

    def run(ending):
        prompts = Dataset.from_dict({"n": ALL}).map(lambda row: {"prompt": f"{'?' * width}{row['n']:02}{ending}"})
        return prompts.map(ask, max_concurrency=4).filter(judge, max_concurrency=4)["answer"]

    with pytest.raises(ConnectionError):
        run("a")
    os.unlink(outage)
    assert run("a") == run("a") == [f"{n % 100:02}a" for n in ALL]
    assert sorted(count.take()) == sorted(ALL * 2)
    assert run("b") == [f"{n % 100:02}b" for n in ALL]


def test_retry_skipped_repeats_no_call_that_was_made_for_its_side_effect(source, count, outage):
    def upload(row):
        if row["n"] % 10 == 3 and os.access(outage, os.F_OK):
            raise ConnectionError("503")
        count(row["n"])

    assert len(source.map(upload, on_error="skip")) == 180
    os.unlink(outage)
    assert source.map(upload, on_error="skip", retry_skipped=True).to_dict() == source.to_dict()
    assert sorted(count.take()) == ALL
    assert len(source.map(upload, on_error="skip")) == 200


def test_retry_skipped_warns_where_state_makes_it_call_all_rows(source, outage):
    def run(**keywords):
        seen = []

        def number(row):
            if row["n"] == 3 and os.access(outage, os.F_OK):
                raise ConnectionError("503")
            seen.append(row["n"])
            return {"m": len(seen)}

        return source.map(number, on_error="skip", **keywords)

    run()
    os.unlink(outage)
    with pytest.warns(UserWarning, match="Despite retry_skipped=True, all rows are called again: .*seen"):
        assert run(retry_skipped=True)["m"] == [n + 1 for n in ALL]


def test_the_use_of_a_sessions_cookie_jar_leaves_the_key_as_it_was(source, count):
    jar = CookieJar()

    def work(row):
        count(row["n"])
        jar.add_cookie_header(Request("http://127.0.0.1/"))
        return {"m": len(jar)}

    assert source.map(work, max_concurrency=1)["m"] == source.map(work, max_concurrency=1)["m"] == [0] * 200
    assert count.take() == ALL
    jar.set_policy(DefaultCookiePolicy(blocked_domains=["127.0.0.1"]))
    assert not source.map(work, max_concurrency=1).report.cached
