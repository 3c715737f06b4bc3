import asyncio
import gc
import itertools
import os
import time
from dataclasses import dataclass

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from parmap import WorkerDiedError, imap
from parmap.execution import Job, RunOptions, Scheduler, Task, TaskSizer, completed
from parmap.execution.scheduler.results import item_tasks
from tests.execution import support

pytestmark = pytest.mark.filterwarnings("ignore:forking as asked")
FORK = {"num_proc": 2, "start_method": "fork"}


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


@settings(max_examples=40)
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

    with Scheduler(job, RunOptions(num_proc, start_method="fork"), len(expected), eager=ordered) as scheduler:
        results = list(completed(scheduler, [Task(*edges) for edges in ranges], ordered=ordered))

    assert all(units == list(range(task.start, task.stop)) for task, (units, _) in results)
    done = [unit for _, (units, _) in results for unit in units]
    assert (done if ordered or not num_proc else sorted(done)) == expected
    assert {rank for _, (_, rank) in results} <= (set(range(num_proc)) or {None})
    assert scheduler.report().retries == len(deaths)
    assert scheduler.report().num_proc == min(num_proc, len(expected))


@pytest.mark.parametrize("num_proc", [0, 3])
def test_each_worker_gets_a_share_of_a_small_job_and_closes_it(num_proc, tmp_path):
    with Scheduler(Units(str(tmp_path)), RunOptions(num_proc, start_method="fork"), 3) as scheduler:
        ranks = {rank for _, (_, rank) in completed(scheduler, [Task(0, 3)])}
    assert ranks == (set(range(num_proc)) or {None})
    assert sorted(support.logged(tmp_path / "closed")) == (list(range(num_proc)) or [0])


def test_a_worker_that_never_gets_ready_holds_nothing_up(monkeypatch):
    monkeypatch.setattr("parmap.execution.scheduler.scheduler._LATE_SECONDS", 0.1)
    with Scheduler(Units(late_rank=0), RunOptions(**FORK), 500) as scheduler:
        results = [result for _, result in completed(scheduler, [Task(0, 500)], ordered=True)]
    assert [unit for units, _ in results for unit in units] == list(range(500))
    assert {rank for _, rank in results} == {1}
    assert scheduler.report().num_proc == 1
    assert "only 1 of the 2 workers have started" in scheduler.report().reasons


def test_a_death_outside_any_call_is_narrowed_down_to_its_unit_and_never_skipped():
    options = RunOptions(**FORK, on_error="skip")
    with (
        pytest.raises(WorkerDiedError, match=r"code 3 outside the function.* part 4,321 of"),
        Scheduler(Units(dies_unmarked_at=4321), options, 9000) as scheduler,
    ):
        list(completed(scheduler, [Task(0, 9000)]))


def test_a_worker_that_is_killed_once_as_it_starts_is_replaced(tmp_path):
    def setup():
        if support.first_time(tmp_path / "killed"):
            support.kill_self()

    results = imap(abs, range(50), setup=setup, **FORK | {"num_proc": 1})
    assert list(results) == list(range(50)) and results.report.retries == 1


def test_a_stuck_first_item_stops_the_look_ahead(tmp_path):
    drawn = itertools.count()

    def work(item):
        support.wait_for(lambda: item or len(support.logged(tmp_path / "done")) >= 2)
        if item == 0:
            time.sleep(0.5)
        elif item < 3:
            support.log(tmp_path / "done", item)

    with imap(work, drawn, **FORK) as results:
        next(results)
        assert next(drawn) <= 16 * 1024


def test_a_slow_consumer_causes_no_timeout():
    results = imap(lambda item: b"x" * 3_000_000, range(6), timeout=1, **FORK)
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
        for value in imap(str, items(), num_proc=num_proc, start_method="fork"):
            seen.append(value)
    assert seen == list(map(str, range(300)))


@pytest.mark.parametrize("num_proc", [0, 2])
def test_stop_iteration_from_the_function_does_not_pass_for_the_end(num_proc):
    with pytest.raises(RuntimeError) as caught:
        list(imap(lambda item: next(iter(range(3 - item))), range(9), num_proc=num_proc, start_method="fork"))
    assert isinstance(caught.value.__cause__, StopIteration)


def test_an_empty_input_starts_no_worker(tmp_path):
    assert list(imap(abs, iter(()), setup=(tmp_path / "started").touch, **FORK)) == []
    assert not (tmp_path / "started").exists()


def test_a_function_with_state_gets_a_warning_on_several_workers():
    seen = set()
    with pytest.warns(RuntimeWarning, match="changes .*seen"):
        list(imap(lambda item: seen.add(item), range(9), **FORK))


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


def new_sizer(total=None, min_units=1):
    return TaskSizer(0.1, min_units=min_units, max_units=1 << 20, workers=2, total=total)


def sizes(cost, total, **options):
    sizer = new_sizer(total, **options)
    while total:
        units = min(sizer.units(total), total)
        sizer.record(units, units * cost, 0)
        total -= units
        yield units


def test_chunks_start_small_grow_to_the_pace_and_shrink_at_the_tail():
    chunks = list(sizes(1e-4, 50_000))
    assert chunks[:4] == [1, 8, 64, 512]
    assert 999 <= max(chunks) <= 1000
    assert max(chunks[-3:]) <= 50


def test_slow_units_go_one_at_a_time_unless_the_job_sets_a_floor():
    assert set(sizes(1.0, 20)) == {1}
    assert next(sizes(1.0, 1024, min_units=64)) == 64
    assert next(sizes(1.0, 20, min_units=64)) == 10


def test_calls_that_overlap_go_in_few_equal_tasks():
    assert list(sizes(1e-3, 3000, min_units=1000)) == [750] * 4


def test_a_floor_for_fixed_costs_still_lets_workers_share_the_tail():
    sizer = new_sizer(1000)
    sizer.min_units = 64
    assert [sizer.units(remaining) for remaining in (1000, 20)] == [64, 10]


def test_each_worker_gets_all_its_share_of_a_small_async_job_at_once():
    running = []

    async def company(item):
        running.append(item)
        await asyncio.sleep(0)
        return len(running)

    with pytest.warns(RuntimeWarning, match="changes"):
        assert list(imap(company, range(101), **FORK | {"num_proc": 2})) == [50] * 50 + [51] * 51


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
    assert next(imap(threshold, [0], **FORK)) > gc.get_threshold()


def test_large_results_keep_chunks_small():
    sizer = new_sizer()
    sizer.record(100, 1e-4, 100 << 20)
    assert sizer.units(None) == 8


def test_the_file_that_llvm_openmp_makes_for_a_worker_goes_with_it():
    def register(item):
        path = f"/dev/shm/__KMP_REGISTERED_LIB_{os.getpid()}_{os.getuid()}"
        support.log(path, item)
        return path

    (path,) = imap(register, [0], **FORK)
    assert not os.path.exists(path)
