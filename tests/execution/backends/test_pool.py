"""The user's own pools of processes, each a real one."""

import asyncio
import itertools
import multiprocessing
import os
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest

import parmap
from bench.user_pools import MPI_ENVIRONMENT, POOLS, mpi_command
from parmap import Dataset, WorkerDiedError, imap
from parmap.dataset.compute.map_work import MapWork
from parmap.execution.backends import pool as adapter
from parmap.execution.scheduler import faults
from parmap.execution.worker import pacing
from tests.execution import support
from tests.execution.support import log, logged

FORKED = ["ProcessPoolExecutor", "multiprocessing.Pool", "multiprocess.Pool", "pathos.ProcessPool"]
CACHED = {"load_from_cache_file": True}
# Whatever earlier tests left in this process, a fork of it can run these functions.
pytestmark = [pytest.mark.usefixtures("cache_dir"), pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")]


@pytest.fixture(scope="module", params=["dask"] if os.getenv("TEST_DASK") else [*FORKED, "loky.get_reusable_executor"])
def pool(request):
    with POOLS[request.param](*((2, 2) if request.param == "dask" else (2,))) as pool:
        yield pool


def numbers(count):
    return Dataset.from_dict({"n": list(range(count))})


class CountingPool(ProcessPoolExecutor):
    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        self.sizes = []

    def submit(self, function, *arguments):
        self.sizes.append(sum(len(argument) for argument in arguments if isinstance(argument, bytes)))
        return super().submit(function, *arguments)


def test_any_function_gives_the_rows_of_a_plain_loop_and_setup_runs_once_in_each_process(pool, tmp_path):
    offset = 3

    def setup(rank):
        log(tmp_path / "pids", os.getpid())
        return {"owner": (rank, os.getpid())}

    def work(row, owner):
        log(tmp_path / "callers", os.getpid())
        return {"m": row["n"] + offset, "owner": owner}

    mapped = numbers(3000).map(work, setup=setup, backend=pool)

    assert list(mapped["m"]) == [n + offset for n in range(3000)]
    pids, ranks = logged(tmp_path / "pids"), dict(map(tuple, mapped["owner"]))
    assert len(pids) == len(set(pids)) <= 2 and os.getpid() not in pids
    assert ranks.keys() <= {0, 1} and sorted(ranks.values()) == sorted(set(logged(tmp_path / "callers")))
    assert (mapped.report.backend, mapped.report.num_proc) == ("pool", 2)


def test_seeds_async_functions_filters_and_streams_give_what_they_give_on_parmaps_own_workers(pool):
    """Not what they give in this process: here, Dask's scheduler is a thread that draws from `random` too."""

    async def draw(row):
        await asyncio.sleep(0)
        return {"m": random.random()}

    for source in (numbers(60), numbers(60).to_iterable_dataset(num_shards=3)):
        ours, theirs = (
            list(source.map(draw, seed=1, **options).filter(lambda row: bool(round(row["m"])), **options))
            for options in ({"backend": "multiprocessing", "num_proc": 2}, {"backend": pool})
        )
        assert theirs == ours and 10 < len(ours) < 50


def test_a_failed_map_leaves_the_pool_usable_resumes_and_is_cached(pool, tmp_path):
    def negate(row):
        if row["n"] == 350 and not os.access(tmp_path / "mended", os.F_OK):
            raise KeyError("not yet")
        log(tmp_path / "calls", row["n"])
        return {"m": -row["n"]}

    with pytest.raises(KeyError) as caught:
        numbers(400).map(negate, backend=pool, **CACHED)
    assert caught.value.__notes__[0] == "The function failed at row 350."
    (tmp_path / "mended").touch()
    (tmp_path / "calls").unlink()

    assert list(numbers(400).map(negate, backend=pool, **CACHED)["m"]) == [-n for n in range(400)]
    assert 0 < len(logged(tmp_path / "calls")) < 400
    assert numbers(400).map(negate, **CACHED).report.cached


def test_processes_without_the_callers_disk_get_their_rows_with_each_task(pool, tmp_path):
    def mark(row):
        return {"text": row["text"].upper() if row["n"] % 7 else str(int(1 / (row["n"] - 70)))}

    Dataset.from_dict({"n": list(range(300)), "text": ["a", "b", "c"] * 100}).save_to_disk(tmp_path / "saved")
    dataset = parmap.load_from_disk(tmp_path / "saved").shuffle(seed=0)
    with pytest.warns(UserWarning, match="Skipped 1 row"):
        expected = dataset.map(mark, on_error="skip", keep_in_memory=True).to_list()
    with mock.patch.object(MapWork, "paths", lambda self: [str(tmp_path / "on the caller's machine")]):
        for retry_skipped in (False, True):
            with pytest.warns(UserWarning, match="Skipped 1 row"):
                assert (
                    dataset.map(mark, on_error="skip", backend=pool, retry_skipped=retry_skipped).to_list() == expected
                )


def test_what_setup_made_is_dropped_when_the_map_ends(pool, tmp_path):
    class Held:
        def __del__(self):
            log(tmp_path / "dropped", os.getpid())

    def setup():
        log(tmp_path / "made", os.getpid())
        return {"held": Held()}

    with mock.patch("parmap.execution.scheduler.pooled_workers._RELEASE_SECONDS", 60):
        assert list(imap(lambda item, held: item, range(50), setup=setup, backend=pool)) == list(range(50))
    assert sorted(logged(tmp_path / "dropped")) == sorted(logged(tmp_path / "made")) != []


def test_a_pool_that_has_no_workers_left_is_an_error(pool, monkeypatch):
    """It is the last to use the pool."""
    monkeypatch.setattr(adapter, "_NO_WORKERS_SECONDS", 0.5)
    results = imap(str, itertools.count(), backend=pool)
    assert next(results) == "0"
    if hasattr(pool, "_client"):
        pool._client.cluster.scale(0)
    else:
        pool.shutdown() if hasattr(pool, "shutdown") else pool.terminate()
    with pytest.raises(WorkerDiedError, match=r"^your "):
        list(results)


def test_all_of_the_above_hold_on_a_dask_cluster_with_several_threads_in_each_process():
    # In a process of its own, since Dask changes variables, loggers and how exceptions are pickled, and leaves threads.
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", "[dask]"]
    done = subprocess.run(command, env=os.environ | {"TEST_DASK": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("num_proc", [1, 3])
def test_the_function_travels_about_once_to_each_process_and_not_with_each_task(num_proc):
    table = os.urandom(1 << 20)

    def slow(item):
        time.sleep(0.002)
        return table[item]

    with CountingPool(3) as pool, mock.patch("parmap.execution.scheduler.task_sizer.TaskSizer.units", lambda *_: 2):
        assert bytes(imap(slow, range(200), backend=pool, num_proc=num_proc)) == table[:200]
    assert len(pool.sizes) > 80
    assert 1 <= sum(size > len(table) for size in pool.sizes) <= 20


def test_a_job_takes_the_callers_folder_and_variables_and_the_pool_gets_its_own_back(tmp_path, monkeypatch):
    with ProcessPoolExecutor(1) as pool:
        before = pool.submit(os.getcwd).result(), pool.submit(sys.getrecursionlimit).result()
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("LATE", "set")
        sys.setrecursionlimit(before[1] + 1)
        try:
            seen = list(imap(lambda _: (os.getcwd(), os.getenv("LATE"), sys.getrecursionlimit()), [0], backend=pool))
        finally:
            sys.setrecursionlimit(before[1])

        assert seen == [(str(tmp_path), "set", before[1] + 1)]
        assert (pool.submit(os.getcwd).result(), pool.submit(sys.getrecursionlimit).result()) == before
        assert pool.submit(os.getenv, "LATE").result() is None


def test_state_gets_a_warning_with_one_worker_too_since_any_process_may_take_its_next_task():
    seen = set()

    def is_new(row):
        return not (row["n"] % 5 in seen or seen.add(row["n"] % 5))

    with multiprocessing.Pool(2) as pool, pytest.warns(UserWarning, match="each worker has its own copy"):
        numbers(200).filter(is_new, backend=pool, num_proc=1, **CACHED)
    assert list(numbers(200).filter(is_new, **CACHED)["n"]) == [0, 1, 2, 3, 4]


def test_async_calls_that_pause_are_each_made_once(tmp_path):
    async def call(row):
        log(tmp_path / "calls", row["n"])
        await asyncio.sleep(0.7 if row["n"] % 10 == 0 else 0)
        return {"m": -row["n"]}

    with multiprocessing.Pool(3) as pool:
        assert list(numbers(40).map(call, backend=pool, num_proc=2, **CACHED)["m"]) == [-n for n in range(40)]
    assert sorted(logged(tmp_path / "calls")) == list(range(40))


class NotingClock:
    """Keeps the moment at which a call was given its turn. On a busy machine, the call's own look may be far later."""

    def __init__(self):
        pacing.time = self

    def monotonic(self):
        self.last = time.monotonic()
        return self.last


def test_a_rate_limit_holds_while_one_worker_moves_between_processes():
    with multiprocessing.Pool(4, NotingClock) as pool:
        starts = sorted(imap(lambda _: pacing.time.last, range(10), backend=pool, num_proc=1, rate_limit=4))
    assert all(later - earlier >= 1 - 1e-6 for earlier, later in zip(starts, starts[4:], strict=False))


def test_a_pool_that_gives_each_process_one_task_works():
    with multiprocessing.Pool(2, maxtasksperchild=1) as pool:
        assert list(imap(lambda item, base: base + item, range(9), setup=lambda: {"base": 1}, backend=pool))[-1] == 9


@pytest.mark.parametrize("name", [*FORKED, "loky.get_reusable_executor"])
def test_a_lost_process_is_an_error_that_keeps_the_finished_rows(name, tmp_path):
    def negate(row):
        if row["n"] == 350 and support.first_time(tmp_path / "killed"):
            support.kill_self()
        log(tmp_path / "calls", row["n"])
        return {"m": -row["n"]}

    with POOLS[name](2) as pool, pytest.raises(WorkerDiedError, match=r"(?s)^your .*of 400 rows are saved"):
        numbers(400).map(negate, backend=pool, **CACHED)
    (tmp_path / "calls").unlink()

    assert list(numbers(400).map(negate, **CACHED)["m"]) == [-n for n in range(400)]
    assert 0 < len(logged(tmp_path / "calls")) < 400


@pytest.mark.parametrize("most_tasks", [None, 1])
def test_a_process_that_leaves_without_an_error_is_missed_and_its_pool_can_still_be_joined(most_tasks, monkeypatch):
    monkeypatch.setattr(adapter, "_LAST_RESULT_SECONDS", 1)
    with multiprocessing.Pool(1, maxtasksperchild=most_tasks) as pool:
        with pytest.raises(WorkerDiedError, match="your Pool lost a process"):
            list(imap(os._exit, [0], backend=pool))
        assert pool.apply(abs, [-1]) == 1
        pool.close()
        pool.join()


def test_a_pool_that_is_closed_or_terminated_is_an_error(tmp_path):
    began = tmp_path / "began"
    with multiprocessing.Pool(1) as pool:
        owner = threading.Thread(target=lambda: support.wait_for(began.exists) or pool.terminate())
        owner.start()
        with pytest.raises(WorkerDiedError, match=r"your Pool (was terminated|lost|failed)"):
            list(imap(lambda item: began.touch() or time.sleep(600), [0], backend=pool))
        owner.join()
        with pytest.raises(WorkerDiedError, match="Pool not running"):
            list(imap(str, [0], backend=pool))


def test_a_task_that_takes_long_gets_a_warning(tmp_path):
    def work(item):
        return item and support.wait_for((tmp_path / "warned").exists)

    with multiprocessing.Pool(1) as pool, mock.patch.object(faults, "PATIENCE", 0.2), pytest.warns() as caught:
        results = imap(work, range(2), backend=pool)
        faults.PATIENCE = 100  # Or a process that is slow to start would get the one warning.
        next(results)
        faults.PATIENCE = 0.2
        waiter = threading.Thread(target=lambda: (support.wait_for(lambda: caught.list), (tmp_path / "warned").touch()))
        waiter.start()
        list(results)
        waiter.join()
    assert "no result for item 1 after" in str(caught[0].message)


def test_what_a_pool_cannot_do_and_what_is_no_pool_are_refused():
    with (
        ProcessPoolExecutor(1) as pool,
        pytest.raises(ValueError, match="timeout=1 needs a worker process"),
    ):
        imap(str, [0], backend=pool, timeout=1)
    with pytest.raises(TypeError, match=r"Pass ProcessPoolExecutor\(\)"):
        imap(str, [0], backend=ProcessPoolExecutor)
    with pytest.raises(TypeError, match=r"not Mock\. Pass client\.get_executor\(\)"):
        imap(str, [0], backend=mock.Mock(spec=["get_executor"]))


MPI_SCRIPT = """
import parmap
from mpi4py.futures import MPIPoolExecutor

def setup():
    from mpi4py import MPI
    return {"mpi_rank": MPI.COMM_WORLD.rank}

if __name__ == "__main__":
    rows = parmap.Dataset.from_dict({"n": list(range(500))})
    with MPIPoolExecutor() as pool:
        mapped = rows.map(lambda row, mpi_rank: {"m": -row["n"], "by": mpi_rank}, setup=setup, backend=pool)
        assert list(mapped["m"]) == [-n for n in range(500)] and set(mapped["by"]) <= {1, 2}
        print(mapped.report.num_proc, pool.submit(abs, -7).result())
"""


def test_an_mpi_pool_does_the_work_on_its_other_ranks(tmp_path):
    (tmp_path / "job.py").write_text(MPI_SCRIPT)
    options = {"cwd": tmp_path, "env": os.environ | MPI_ENVIRONMENT, "capture_output": True, "text": True}
    done = subprocess.run([*mpi_command(2), "job.py"], **options, timeout=150)
    assert (done.returncode, done.stdout.split()) == (0, ["2", "7"]), done.stderr
