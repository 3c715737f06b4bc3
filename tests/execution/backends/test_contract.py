"""What every backend promises, with each of its start methods."""

import asyncio
import decimal
import io
import itertools
import logging
import os
import random
import sys
import time
import traceback
import warnings
from importlib import import_module
from unittest import mock

import pytest

import parmap
from parmap import SerializationError, TaskTimeoutError, WorkerDiedError, imap
from parmap.execution import Job, RunOptions, Scheduler, Task, completed
from parmap.execution.scheduler import faults
from tests.execution import support
from tests.execution.support import keywords, log, logged

everywhere = pytest.mark.parametrize("name", ["serial", "threads", *support.WITH_WORKERS], indirect=True)
with_workers = pytest.mark.parametrize("name", support.WITH_WORKERS, indirect=True)


@pytest.mark.parametrize(
    "name", ["serial", "threads", "multiprocessing-fork", "loky", "subprocess", "ray"], indirect=True
)
def test_the_callers_handlers_filters_and_settings_apply_on_every_backend(name):
    class Doubt(UserWarning):
        pass

    def work(item):
        logging.getLogger("contract.child").info("item %d", item)
        try:
            warnings.warn("odd", Doubt, stacklevel=1)
        except Doubt:
            return str(decimal.Decimal(item) / 3)

    logger, handler = logging.getLogger("contract"), logging.StreamHandler(io.StringIO())
    with (
        mock.patch.object(logger, "handlers", [handler]),
        warnings.catch_warnings(action="error", category=Doubt),
        decimal.localcontext(prec=2),
    ):
        logger.setLevel(logging.INFO)
        assert list(imap(work, [1, 2], **keywords(name, num_proc=1))) == ["0.33", "0.67"]
    assert handler.stream.getvalue() == "item 1\nitem 2\n"


@everywhere
def test_results_are_those_of_a_plain_loop_and_the_report_says_how_they_were_made(name):
    offset = 3
    items = [b"x" * (3_000_000 if index % 400 == 7 else index) for index in range(1500)]

    with mock.patch("parmap.execution.scheduler.scheduler._LATE_SECONDS", 100):  # Ray's driver has no fixtures.
        results = imap(lambda item: (item, len(item) + offset), items, **keywords(name))
        assert list(results) == [(item, len(item) + offset) for item in items]

    backend, _, method = name.partition("-")
    report = results.report
    assert (report.backend, report.num_proc, report.retries) == (backend, 0 if name == "serial" else 2, 0)
    assert report.start_method == (method or {"loky": "spawn"}.get(backend))


@pytest.mark.parametrize("name", ["serial", *support.WITH_WORKERS], indirect=True)
def test_setup_seed_and_async_functions_give_the_same_values_as_in_this_process(name, tmp_path):
    def setup():
        log(tmp_path / "setups", os.getpid())
        return {"base": 10}

    async def draw(item, base):
        await asyncio.sleep(0)
        return base + item + random.random()

    values = list(imap(draw, range(40), setup=setup, seed=5, **keywords(name)))

    pids = logged(tmp_path / "setups")
    assert len(pids) == len(set(pids)) <= 2
    assert (os.getpid() in pids) == (name == "serial")
    assert values == list(imap(draw, range(40), setup=setup, seed=5))
    assert len({value % 1 for value in values}) == 40


@everywhere
def test_an_exception_keeps_its_type_and_names_its_item_after_the_earlier_results(name):
    def check(item):
        if item == 700:
            raise support.TwoPartError(418, "a teapot")
        return item

    seen = []
    with (
        mock.patch("parmap.execution.scheduler.results._ERROR_SECONDS", 100),
        pytest.raises(support.TwoPartError) as caught,
    ):
        for value in imap(check, range(5000), **keywords(name)):
            seen.append(value)

    assert seen == list(range(700))
    assert (str(caught.value), caught.value.code) == ("418: a teapot", 418)
    assert caught.value.__notes__ == ["The function failed at item 700."]
    assert "in check" in "".join(traceback.format_exception(caught.value))


@with_workers
def test_an_exception_stops_a_worker_that_is_busy_with_an_earlier_item(name, tmp_path):
    def work(item):
        log(tmp_path / "pids", os.getpid())
        if item == 0:
            support.stall_in_c()
        support.wait_for(lambda: len(set(logged(tmp_path / "pids"))) == 2)
        raise KeyError(item)

    with pytest.raises(KeyError):
        list(imap(work, range(2), **keywords(name)))
    support.wait_until_gone(logged(tmp_path / "pids"))


@with_workers
def test_a_killed_worker_is_replaced_and_no_item_is_lost(name, tmp_path):
    def work(item):
        if item == 150 and support.first_time(tmp_path / "killed"):
            support.kill_self()
        return -item

    results = imap(work, range(400), **keywords(name))

    assert list(results) == [-item for item in range(400)]
    assert results.report.retries == 1


@with_workers
def test_an_item_that_always_crashes_is_named_with_the_signal_and_the_stack(name, tmp_path):
    def work(item):
        if item == 1234:
            log(tmp_path / "tries", item)
            support.segfault()

    with pytest.raises(WorkerDiedError, match="at item 1,234, 2 times") as caught:
        list(imap(work, range(2000), **keywords(name, retries=1)))

    assert name == "ray" or support.CRASHED in str(caught.value)
    assert "in segfault" in str(caught.value)
    assert len(logged(tmp_path / "tries")) == 2


@pytest.mark.parametrize("name", [name for name in support.WITH_WORKERS if "forkserver" in name], indirect=True)
def test_an_exit_code_is_right_however_slowly_the_fork_server_is_heard(name, monkeypatch):
    # The server sends a code once. A second thread that asked for it during this pause would make it 255.
    server = import_module("multiprocessing.forkserver" if "multiprocessing" in name else "multiprocess.forkserver")
    read = server.read_signed
    monkeypatch.setattr(server, "read_signed", lambda descriptor: time.sleep(0.1) or read(descriptor))

    results = imap(lambda item: os._exit(9), range(3), **keywords(name, on_error="skip", retries=0))
    with pytest.warns(RuntimeWarning, match="was skipped"):
        assert list(results) == []

    assert [error.message for error in results.report.errors] == [
        f"WorkerDiedError: the worker exited with code 9 at item {item}" for item in range(3)
    ]


@with_workers
def test_skip_drops_exactly_the_items_that_raise_crash_or_time_out(name):
    def work(item):
        if item == 20:
            raise ValueError("bad item")
        if item == 21:
            os._exit(9)
        if item == 90:
            support.stall_in_c()
        if item == 91:
            return (character for character in "cannot be pickled")
        return item

    results = imap(work, range(100), **keywords(name, on_error="skip", retries=0, timeout=1.5))
    with pytest.warns(RuntimeWarning, match="item 20 was skipped"):
        assert list(results) == [item for item in range(100) if item not in (20, 21, 90, 91)]

    errors = {error.index: error.message for error in results.report.errors}
    assert list(errors) == [20, 21, 90, 91]
    assert errors[20] == "ValueError: bad item"
    assert ("died" if name == "ray" else "exited with code 9") in errors[21]
    assert "timeout=1.5" in errors[90]
    assert "generator" in errors[91]


@with_workers
def test_a_call_that_holds_the_gil_times_out_with_its_item_and_stack(name, tmp_path):
    def work(item):
        log(tmp_path / "pids", os.getpid())
        support.stall_in_c()

    with pytest.raises(TaskTimeoutError, match=r"(?s)timeout=0.3 seconds at item 0.*in work.*in stall_in_c"):
        list(imap(work, range(1), **keywords(name, timeout=0.3)))
    support.wait_until_gone(logged(tmp_path / "pids"))


@pytest.mark.parametrize("name", ["threads", *support.WITH_WORKERS], indirect=True)
def test_a_stuck_worker_gets_one_warning_and_the_work_goes_on(name, tmp_path):
    def work(item):
        if item == 1:
            support.wait_for((tmp_path / "warned").exists)
            time.sleep(0.3)
        return item

    texts = []

    def show(message, *_):
        texts.append(str(message))
        (tmp_path / "warned").touch()

    with mock.patch.object(faults, "PATIENCE", 0.2), warnings.catch_warnings():
        results = imap(work, range(3), **keywords(name, num_proc=1))
        faults.PATIENCE = 100  # Or a worker that is slow to start would get the one warning.
        assert next(results) == 0
        faults.PATIENCE, warnings.showwarning = 0.2, show
        warnings.simplefilter("always", RuntimeWarning)
        assert list(results) == [1, 2]

    assert len(texts) == 1
    assert "at item 1" in texts[0] and "in wait_for" in texts[0]


@with_workers
def test_what_cannot_come_back_is_an_error_that_tells_of_the_original(name):
    def raise_unpicklable(item):
        raise ValueError("the real cause", (part for part in ()))

    with parmap.get_executor(name.partition("-")[0]) as executor:
        options = keywords(name, backend=executor, num_proc=1)
        with pytest.raises(SerializationError, match=r"ValueError: \('the real cause'") as caught:
            list(imap(raise_unpicklable, [0], **options))
        assert "in raise_unpicklable" in str(caught.value.__cause__)
        assert "item 0" in caught.value.__notes__[0]

        with pytest.raises(WorkerDiedError, match="SystemExit: 3") as caught:
            list(imap(lambda item: sys.exit(3), [0], **options))
        assert "in <lambda>" in str(caught.value.__cause__)

        with pytest.raises(SerializationError, match=r"result for item 5 .*generator"):
            list(imap(lambda item: (part for part in ()) if item == 5 else item, range(9), **options))
        with pytest.raises(SerializationError, match=r"result for item 0 cannot be unpickled.*no number"):
            list(imap(lambda item: support.Unloadable(), [0], **options))
        with pytest.raises(SerializationError, match="item 6 cannot be sent to a worker"):
            list(imap(str, [*range(6), (part for part in ()), 7], **options))
        with pytest.raises(SerializationError, match=r"input cannot be unpickled.*no number"):
            list(imap(str, [support.Unloadable()], **options))


@with_workers
def test_a_setup_that_raises_or_exits_is_not_tried_again(name, tmp_path):
    def setup():
        log(tmp_path / "raised", os.getpid())
        raise FileNotFoundError("no such model")

    with pytest.raises(FileNotFoundError, match="no such model"):
        list(imap(str, range(9), setup=setup, **keywords(name, num_proc=1)))
    assert len(logged(tmp_path / "raised")) == 1

    def exits():
        log(tmp_path / "exited", os.getpid())
        os._exit(4)

    with pytest.raises(WorkerDiedError, match=r"(exited with code 4|died) as it started"):
        list(imap(str, range(9), setup=exits, **keywords(name, num_proc=1, retries=1)))
    # Ray does not tell an exit from a kill, which is worth another try.
    assert len(logged(tmp_path / "exited")) == (2 if name == "ray" else 1)


@with_workers
def test_an_abandoned_imap_has_drawn_a_bounded_part_of_its_input_and_ends_its_workers(name, tmp_path, monkeypatch):
    # While one worker is still starting, the other goes on until the results that wait have this size: 1,024 items.
    monkeypatch.setattr("parmap.execution.scheduler.results._WAITING_BYTES", 1 << 17)
    counter = itertools.count()
    results = imap(str, counter, setup=lambda: log(tmp_path / "pids", os.getpid()), **keywords(name))
    assert next(counter) == 0

    assert list(itertools.islice(results, 5000))[-1] == "5000"
    del results

    assert next(counter) < 5000 + 10 * 1024
    support.wait_until_gone(logged(tmp_path / "pids"))


@with_workers
def test_warm_workers_keep_their_setup_follow_the_parent_and_end_with_their_executor(name, tmp_path):
    def setup():
        log(tmp_path / "pids", os.getpid())
        return {"pid": os.getpid()}

    with parmap.get_executor(name.partition("-")[0]) as executor:
        options = keywords(name, backend=executor, num_proc=1, setup=setup)
        (first,) = imap(lambda item, pid: pid, [0], **options)
        with mock.patch.dict(os.environ, LATE="set"):
            late = list(imap(lambda item, pid: (pid, os.environ.get("LATE")), [0], **options))
        assert late == [(first, None if name == "ray" else "set")]
        assert logged(tmp_path / "pids") == [first]

        support.kill(first)
        support.wait_until_gone([first])
        results = imap(lambda item, pid: pid, [0], retries=0, **options)
        (second,) = results
        assert support.is_alive(second) and results.report.retries == 0
    support.wait_until_gone([second])


def asking_job(missing):
    class Asking(Job):
        def roots(self):
            return {"class": type(self)}

        def paths(self):
            return [missing]

        def open(self, worker):
            greeting = worker.shares_disk or worker.ask(-1)
            return lambda task: (task.start + 1, (greeting, worker.shares_disk or worker.ask(task.start)))

        def locate(self, task, mark):
            return f"unit {mark}"

        def answer(self, question):
            return question * 2

    return Asking()


@pytest.mark.parametrize("name", ["loky", "subprocess", "ray"], indirect=True)
def test_a_worker_that_lacks_the_parents_files_asks_the_parent(name, tmp_path):
    job = asking_job(str(tmp_path / "not there"))
    with Scheduler(job, RunOptions(**keywords(name)), 30) as scheduler:
        run = completed(scheduler, [Task(0, 30)], ordered=True)
        assert [result for _, result in run] == [(-2, unit * 2) for unit in range(30)]
