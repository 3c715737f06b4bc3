import asyncio
import gc
import itertools
import os
import random
import sys
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import parmap
from parmap import Dataset, IterableDataset, WorkerDiedError, imap
from parmap.execution import Job, RunOptions, Scheduler, Task, completed
from parmap.execution.scheduler.results import item_tasks
from tests.execution import support

pytestmark = pytest.mark.filterwarnings("ignore:forking as asked")
TWO = {"num_proc": 2, "start_method": support.QUICKEST_START}


@dataclass
class Units(Job):
    """Returns the units that it did, and the rank that did them."""

    folder: str = ""
    stride: int = 1 << 30
    dies_once_at: frozenset = frozenset()
    dies_unmarked_at: int | None = None
    late_rank: int | None = None

    def roots(self):
        return {}

    def locate(self, task, mark):
        return f"unit {mark}"

    def open(self, worker):
        if self.late_rank is not None and worker.rank == self.late_rank:
            support.stall_in_c()

        def run(task):
            units = range(task.start, min(task.stop, task.start + self.stride))
            for unit in units:
                if unit == self.dies_unmarked_at:
                    os._exit(3)
                worker.mark[0] = unit
                if unit in self.dies_once_at and support.first_time(f"{self.folder}/{unit}"):
                    support.kill_self()
                worker.mark[0] = -1
            return units.stop, (list(units), worker.rank)

        if self.folder:
            run.close = lambda: support.log(f"{self.folder}/closed", worker.rank or 0)
        return run


@settings(max_examples=40 if support.QUICKEST_START == "fork" else 8)
@given(
    edges=st.lists(st.integers(0, 300), unique=True, max_size=8).map(sorted),
    stride=st.integers(1, 40),
    deaths=st.frozensets(st.integers(0, 300), max_size=3),
    num_proc=st.integers(0, 3),
    ordered=st.booleans(),
)
def test_each_unit_is_delivered_once_whatever_the_gaps_partial_results_and_deaths(
    edges, stride, deaths, num_proc, ordered, tmp_path_factory
):
    ranges = list(zip(edges[::2], edges[1::2], strict=False))
    expected = [unit for start, stop in ranges for unit in range(start, stop)]
    deaths = deaths.intersection(expected if num_proc else ())
    job = Units(str(tmp_path_factory.mktemp("units")), stride, deaths)

    with Scheduler(
        job, RunOptions(num_proc, start_method=support.QUICKEST_START), len(expected), eager=ordered
    ) as scheduler:
        results = list(completed(scheduler, [Task(*edges) for edges in ranges], ordered=ordered))

    assert all(units == list(range(task.start, task.stop)) for task, (units, _) in results)
    done = [unit for _, (units, _) in results for unit in units]
    assert (done if ordered or not num_proc else sorted(done)) == expected
    assert {rank for _, (_, rank) in results} <= (set(range(num_proc)) or {None})
    assert scheduler.report().retries == len(deaths)
    assert scheduler.report().num_proc == min(num_proc, len(expected))


@pytest.mark.parametrize("num_proc", [0, 3])
def test_each_worker_gets_a_share_of_a_small_job_and_closes_it(num_proc, tmp_path):
    with Scheduler(Units(str(tmp_path)), RunOptions(num_proc, start_method=support.QUICKEST_START), 3) as scheduler:
        ranks = {rank for _, (_, rank) in completed(scheduler, [Task(0, 3)])}
    assert ranks == (set(range(num_proc)) or {None})
    assert sorted(support.logged(tmp_path / "closed")) == (list(range(num_proc)) or [0])


def test_a_worker_that_never_gets_ready_holds_nothing_up(monkeypatch):
    monkeypatch.setattr("parmap.execution.scheduler.scheduler._LATE_SECONDS", 0.1)
    with Scheduler(Units(late_rank=0), RunOptions(**TWO), 500) as scheduler:
        results = [result for _, result in completed(scheduler, [Task(0, 500)], ordered=True)]
    assert [unit for units, _ in results for unit in units] == list(range(500))
    assert {rank for _, rank in results} == {1}
    assert scheduler.report().num_proc == 1
    assert "only 1 of the 2 workers have started" in scheduler.report().reasons


def test_a_death_outside_any_call_is_narrowed_down_to_its_unit_and_never_skipped():
    options = RunOptions(**TWO, on_error="skip")
    with (
        pytest.raises(WorkerDiedError, match=r"code 3 outside the function.* part 4,321 of"),
        Scheduler(Units(dies_unmarked_at=4321), options, 9000) as scheduler,
    ):
        list(completed(scheduler, [Task(0, 9000)]))


def test_a_future_shrinks_to_the_part_that_was_done_and_links_to_the_rest():
    with Scheduler(Units(stride=3), RunOptions(**TWO), 50) as scheduler:
        future, units = scheduler.submit(Task(100, 150)), []
        with pytest.raises(RuntimeError, match="has not finished"):
            future.result()
        while future is not None:
            done, _ = support.result_of(scheduler, future)
            assert done == list(range(future.start, future.stop))
            units, future = units + done, future.rest
    assert units == list(range(100, 150))


def test_a_task_keeps_its_rank_through_a_death_and_a_failure_or_a_cancel_touches_no_other(tmp_path):
    job = Units(str(tmp_path), dies_once_at=frozenset([1, 8]), dies_unmarked_at=2)
    with Scheduler(job, RunOptions(**TWO)) as scheduler:
        futures = [scheduler.submit(Task(unit, unit + 1), rank=unit % 2) for unit in range(9)]
        scheduler.cancel(cancelled := futures.pop())
        with pytest.raises(WorkerDiedError, match="part 2 of"):
            support.result_of(scheduler, futures.pop(2))
        results = [support.result_of(scheduler, future) for future in futures]
        scheduler.wait(block=False)
    assert results == [([unit], unit % 2) for unit in (0, 1, 3, 4, 5, 6, 7)]
    assert not cancelled.done() and not (tmp_path / "8").exists()


def test_the_last_unit_of_a_dead_worker_does_not_wait_for_one_that_never_gets_ready(monkeypatch, tmp_path):
    monkeypatch.setattr("parmap.execution.scheduler.scheduler._LATE_SECONDS", 0.1)
    with Scheduler(Units(str(tmp_path), dies_once_at=frozenset([0]), late_rank=0), RunOptions(**TWO)) as scheduler:
        futures = [scheduler.submit(Task(unit, unit + 1)) for unit in range(2)]
        assert [support.result_of(scheduler, future) for future in futures] == [([0], 1), ([1], 1)]


@pytest.mark.parametrize("ordered", [True, False])
def test_an_endless_series_of_tasks_is_drawn_only_as_fast_as_its_results_are_used(ordered, monkeypatch):
    monkeypatch.setattr("parmap.execution.scheduler.results._WAITING_BYTES", 0)  # None may wait behind a slow task.
    drawn = itertools.count()
    with Scheduler(Units(), RunOptions(**TWO)) as scheduler:
        results = completed(scheduler, (Task(unit, unit + 1) for unit in drawn), ordered=ordered)
        assert len({task.start for task, _ in itertools.islice(results, 300)}) == 300
    assert next(drawn) <= 300 + 8 + 4  # Eight results may wait, and each worker may hold two tasks.


def test_a_report_tells_only_of_workers_that_started():
    def facts(report):
        return report.backend, report.start_method, report.serializer, report.num_proc

    nothing = ("serial", None, None, 0)
    results = imap(abs, iter([-1]), **TWO)
    assert facts(results.report) == nothing
    assert list(results) == [1] and results.report.num_proc == 1
    results = imap(abs, [], **TWO)
    assert list(results) == [] and facts(results.report) == nothing
    assert facts(Dataset.from_dict({"n": [1, 2]}).map(lambda row: {"m": row["n"] + 1}, num_proc=2).report) == nothing
    stream = Dataset.from_dict({"n": [1]}).to_iterable_dataset().map(lambda row: row).with_workers(3)
    assert [stream.report.num_proc for _ in stream] == [1] == [stream.report.num_proc]


@pytest.mark.parametrize(
    ("keywords", "is_valid"), [({"seed": True}, True), ({"seed": 1.5}, False), ({"setup": 3}, False)]
)
def test_imap_maps_and_streams_agree_on_the_keywords_that_they_share(keywords, is_valid):
    dataset, stream = Dataset.from_dict({"n": [0]}), IterableDataset.from_generator(lambda: [{"n": 0}])
    outcomes = []
    for method in (lambda function, **given: imap(function, [{}], **given), dataset.map, stream.map):
        try:
            outcomes.append(next(iter(method(lambda row: {"n": random.random()}, **keywords)))["n"])
        except TypeError as error:
            outcomes.append(str(error))
    assert len(set(outcomes)) == 1 and isinstance(outcomes[0], float) == is_valid


def test_a_serial_map_goes_down_once_and_is_shallow():
    def stack(row):
        return {"files": [frame.filename for frame in traceback.extract_stack()]}

    files, package = Dataset.from_dict({"n": [0]}).map(stack)["files"][0], Path(parmap.__file__).parent
    layers = [Path(file).relative_to(package).parts[0] for file in files if Path(file).is_relative_to(package)]
    assert [layer for layer, _ in itertools.groupby(layers)] == ["dataset", "execution"]
    assert len(layers) <= 12


def test_a_worker_that_is_killed_once_as_it_starts_is_replaced(tmp_path):
    def setup():
        if support.first_time(tmp_path / "killed"):
            support.kill_self()

    results = imap(abs, range(50), setup=setup, **TWO | {"num_proc": 1})
    assert list(results) == list(range(50)) and results.report.retries == 1


def test_results_pile_up_behind_a_stuck_item_only_to_a_number_of_bytes(tmp_path):
    drawn = itertools.count()

    def work(item):
        if item == 0:
            support.wait_for((tmp_path / "far ahead").exists)
            time.sleep(1)
        elif item == 100:
            (tmp_path / "far ahead").touch()
        return bytes(1 << 20)

    with imap(work, drawn, **TWO) as results:
        next(results)
        assert 100 < next(drawn) <= 128 + 64


def test_a_slow_consumer_causes_no_timeout():
    results = imap(lambda item: b"x" * 3_000_000, range(6), timeout=1, **TWO)
    next(results)
    time.sleep(1.5)
    assert len(list(results)) == 5


@pytest.mark.parametrize("num_proc", [0, 2])
def test_an_iterable_that_raises_gives_its_earlier_results_first(num_proc):
    def items():
        yield from range(300)
        raise EOFError

    seen = []
    with pytest.raises(EOFError):
        for value in imap(str, items(), num_proc=num_proc, start_method=support.QUICKEST_START):
            seen.append(value)
    assert seen == list(map(str, range(300)))


@pytest.mark.parametrize("num_proc", [0, 2])
def test_stop_iteration_from_the_function_does_not_pass_for_the_end(num_proc):
    with pytest.raises(RuntimeError) as caught:
        list(
            imap(
                lambda item: next(iter(range(3 - item))),
                range(9),
                num_proc=num_proc,
                start_method=support.QUICKEST_START,
            )
        )
    assert isinstance(caught.value.__cause__, StopIteration)


def test_an_empty_input_starts_no_worker(tmp_path):
    assert list(imap(abs, iter(()), setup=(tmp_path / "started").touch, **TWO)) == []
    assert not (tmp_path / "started").exists()


def test_a_function_with_state_gets_a_warning_on_several_workers():
    seen = set()
    with pytest.warns(RuntimeWarning, match="changes .*seen"):
        list(imap(lambda item: seen.add(item), range(9), **TWO))


def test_async_calls_overlap():
    arrived = []

    async def meet(item):
        arrived.append(item)
        async with asyncio.timeout(60):
            while len(arrived) < 50:
                await asyncio.sleep(0.001)
        return item

    assert list(imap(meet, range(50))) == list(range(50))


def test_a_slow_iterable_does_not_hold_back_its_first_items():
    def slow():
        for item in itertools.count():
            time.sleep(0.03)
            yield item

    assert next(item_tasks(slow(), lambda: 1000)).items == [0]


def test_each_worker_gets_all_its_share_of_a_small_async_job_at_once():
    running = []

    async def company(item):
        running.append(item)
        await asyncio.sleep(0)
        return len(running)

    with pytest.warns(RuntimeWarning, match="changes"):
        assert list(imap(company, range(101), **TWO | {"num_proc": 2})) == [50] * 50 + [51] * 51


@pytest.mark.parametrize("num_proc", [None, 1])
def test_a_task_that_an_async_function_left_running_gets_to_clean_up(num_proc, tmp_path):
    async def upload(item):
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0)
            support.log(tmp_path / "closed", item)

    async def start(item, tasks):
        tasks.append(asyncio.create_task(upload(item)))

    list(imap(start, [7], setup=lambda: {"tasks": []}, num_proc=num_proc))
    assert support.logged(tmp_path / "closed") == [7]


@pytest.mark.parametrize("num_proc", [None, 1])
def test_a_call_that_awaits_something_cancelled_fails_like_any_other(num_proc):
    async def wait(item):
        future = asyncio.get_running_loop().create_future()
        future.cancel() if item == 1 else future.set_result(item)
        return await future

    with pytest.warns(RuntimeWarning, match="item 1 was skipped: CancelledError"):
        assert list(imap(wait, range(3), num_proc=num_proc, on_error="skip")) == [0, 2]
    with pytest.raises(asyncio.CancelledError, match="failed at item 1"):
        list(imap(wait, range(3), num_proc=num_proc))


@pytest.mark.parametrize("num_proc", [None, 1])
def test_an_exception_that_is_frozen_or_unprintable_is_not_replaced_by_another(num_proc):
    @dataclass(frozen=True)
    class OddError(Exception):
        code: int

        def __str__(self):
            return self.code

    def fail(item):
        raise OddError(item)

    with pytest.raises(OddError) as caught:
        list(imap(fail, [4], num_proc=num_proc))
    assert (caught.value.code, caught.value.__notes__) == (4, ["The function failed at item 0."])
    with pytest.warns(RuntimeWarning, match="OddError: <its message cannot be printed>"):
        assert list(imap(fail, [4], num_proc=num_proc, on_error="skip")) == []


def test_async_calls_leave_the_collector_of_the_callers_process_alone():
    async def threshold(item):
        return gc.get_threshold()

    assert list(imap(threshold, [0])) == [gc.get_threshold()]
    assert next(imap(threshold, [0], **TWO)) > gc.get_threshold()


@pytest.mark.skipif(sys.platform != "linux", reason="LLVM OpenMP leaves this file only on Linux")
def test_the_file_that_llvm_openmp_makes_for_a_worker_goes_with_it():
    def register(item):
        path = f"/dev/shm/__KMP_REGISTERED_LIB_{os.getpid()}_{os.getuid()}"
        support.log(path, item)
        return path

    (path,) = imap(register, [0], **TWO)
    assert not os.path.exists(path)
