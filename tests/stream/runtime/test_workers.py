import os
import signal
import time
from itertools import count, islice

import psutil
import pytest

import parmap
from parmap import IterableDataset, SerializationError, TaskTimeoutError, WorkerDiedError
from tests.execution.support import first_time, kill_self, wait_for, wait_until_gone
from tests.stream.helpers import Log, from_files, generated, ns, numbers, state_after, write_files

BACKENDS = [
    ("multiprocessing", "fork"),
    ("multiprocessing", "forkserver"),
    ("multiprocessing", "spawn"),
    ("multiprocess", "fork"),
    ("pathos", "fork"),
    ("loky", None),
    ("serial", None),
]


def mixed(paths):
    factor = 3
    files = (
        from_files(paths).map(lambda row: {"n": row["n"] * factor}, remove_columns="text").shuffle(0, buffer_size=30)
    )
    both = parmap.interleave_datasets([files, generated(40, 70, start=1000)], [0.6, 0.4], seed=1)
    return both.filter(lambda row: row["n"] % 7).map(lambda b: {"n": b["n"][::-1]}, batched=True, batch_size=9)


@pytest.mark.parametrize(("backend", "start_method"), BACKENDS)
def test_every_backend_gives_the_same_rows_and_resumes_a_state_from_no_workers(tmp_path, backend, start_method):
    paths = write_files(tmp_path, [50, 3, 90])
    rows = list(mixed(paths))
    stream = mixed(paths).with_workers(2, backend, start_method=start_method)
    stream.load_state_dict(state_after(mixed(paths), 25))
    assert list(stream) == rows[25:]
    assert stream.report.backend == backend


def test_reading_and_all_stages_share_one_set_of_workers():
    def generate(shards):
        yield from ({"read": os.getpid()} for _ in range(50))

    stream = IterableDataset.from_generator(generate, gen_kwargs={"shards": [0, 1, 2]})
    stream = (
        stream.map(lambda row: {"first": os.getpid()}).shuffle(0).map(lambda row: {"last": os.getpid()}, num_proc=2)
    )
    pids = {pid for row in stream for pid in row.values()}
    assert len(pids) == 2
    assert os.getpid() not in pids
    wait_until_gone(pids)


def test_rows_are_worked_on_at_the_same_time(tmp_path):
    def meet(row):
        (tmp_path / str(os.getpid())).touch()
        wait_for(lambda: len(os.listdir(tmp_path)) == 3)

    assert ns(numbers(12).map(meet).with_workers(3)) == list(range(12))


def test_prefetch_is_bounded_and_leaving_the_loop_ends_the_workers(tmp_path):
    read, mapped = Log(tmp_path / "read"), Log(tmp_path / "mapped")

    def generate():
        for n in count():
            read.add(n)
            yield {"n": n}

    stream = IterableDataset.from_generator(generate).map(lambda row: mapped.add(os.getpid())).with_workers(2)
    for index, _ in enumerate(stream):
        if index == 20_000:
            break
    wait_until_gone(set(mapped.items()))
    assert len(mapped.items()) <= len(read.items()) <= 20_001 + 9 * 1024


def test_take_keeps_workers_from_mapping_rows_past_its_end(tmp_path):
    log = Log(tmp_path / "log")
    assert len(list(numbers(5000).map(lambda row: log.add(row["n"])).take(100).with_workers(2))) == 100
    assert sorted(log.items()) == list(range(100))


@pytest.mark.parametrize("fault", [lambda: 1 / 0, kill_self])
def test_a_fault_in_a_row_that_nobody_asks_for_is_not_raised(tmp_path, fault):
    def keep(row):
        if row["n"] == 0:
            wait_for((tmp_path / "struck").exists)
        if row["n"] == 1:
            (tmp_path / "struck").touch()
            fault()
        return True

    assert ns(numbers(50).filter(keep).take(1).with_workers(3, retries=0)) == [0]


def test_a_killed_worker_is_replaced_and_no_row_is_lost(tmp_path):
    def generate(spans):
        for n in range(*spans[0]):
            if n == 130 and first_time(tmp_path / "reading"):
                kill_self()
            yield {"n": n}

    def work(row):
        if row["n"] == 250 and first_time(tmp_path / "mapping"):
            kill_self()

    stream = IterableDataset.from_generator(generate, gen_kwargs={"spans": [(0, 200), (200, 400)]}).map(
        work, num_proc=2
    )
    assert ns(stream) == list(range(400))
    assert stream.report.retries == 2


def test_a_row_that_kills_every_worker_is_named():
    stream = numbers(100).map(lambda row: None).map(lambda row: kill_self() if row["n"] == 61 else None, num_proc=2)
    with pytest.raises(WorkerDiedError, match="SIGKILL at row 61, 3 times"):
        list(stream)


def test_a_timeout_alone_starts_a_worker_and_names_the_batch():
    stream = numbers(20).map(lambda b: time.sleep(600 * (18 in b["n"])), batched=True, batch_size=8, timeout=2)
    with pytest.raises(TaskTimeoutError, match="the batch of rows 16 to 19"):
        list(stream)


def test_on_error_skip_drops_rows_that_raise_crash_or_stall_and_reports_them():
    def work(row):
        {3: lambda: 1 / 0, 20: kill_self, 31: lambda: time.sleep(600)}.get(row["n"], int)()

    stream = numbers(40).map(work).with_workers(2, timeout=2, retries=0, on_error="skip")
    with pytest.warns(RuntimeWarning, match="dropped what failed at row 3"):
        assert ns(stream) == [n for n in range(40) if n not in (3, 20, 31)]
    errors = [(error.index, error.message.partition(":")[0]) for error in stream.report.errors]
    assert errors == [(3, "ZeroDivisionError"), (20, "WorkerDiedError"), (31, "TaskTimeoutError")]


@pytest.mark.filterwarnings("ignore:on_error")
def test_on_error_of_one_map_does_not_cover_another():
    stream = (
        numbers(9)
        .map(lambda row: kill_self() if row["n"] == 4 else None)
        .filter(lambda row: 1 / row["n"], on_error="skip")
    )
    with pytest.raises(WorkerDiedError, match="at row 4"):
        list(stream.with_workers(2, retries=0))


def test_an_exception_brings_the_workers_traceback():
    def work(row):
        raise KeyError("inside")

    with pytest.raises(KeyError, match="inside") as caught:
        list(numbers(3).map(work, num_proc=1))
    assert "in work" in str(caught.value.__cause__)


@pytest.mark.parametrize("workers", [0, 2])
def test_setup_runs_once_in_each_worker_even_through_repeats(tmp_path, workers):
    log = Log(tmp_path / "log")

    def setup():
        log.add(os.getpid())
        return {"by": 10}

    stream = numbers(30).map(lambda row, by: {"n": row["n"] * by}, setup=setup).repeat(3).with_workers(workers)
    assert ns(stream) == list(range(0, 300, 10)) * 3
    assert len(log.items()) == len(set(log.items()))
    assert (os.getpid() in log.items()) == (not workers)


def test_an_executor_keeps_its_workers_from_one_epoch_to_the_next():
    with parmap.get_executor("multiprocessing") as executor:
        stream = numbers(20).map(lambda row: {"n": os.getpid()}).with_workers(1, executor)
        assert len({*ns(stream), *ns(islice(stream, 3)), *ns(stream)}) == 1


def test_what_cannot_travel_is_named(tmp_path):
    with open(tmp_path / "file", "w") as file, pytest.raises(SerializationError, match="closure 'file'"):
        list(numbers(3).map(lambda row: file.write("x") and None, num_proc=2))
    with pytest.raises(SerializationError):
        list(numbers(3).map(lambda row: {"values": (n for n in range(3))}, num_proc=2))


def test_a_function_with_state_is_warned_of():
    seen = set()
    with pytest.warns(RuntimeWarning, match="changes .*seen"):
        list(numbers(30).filter(lambda row: seen.add(row["n"]), num_proc=2))


def test_ctrl_c_in_the_consumer_ends_the_workers():
    before = set(psutil.Process().children(recursive=True))
    with pytest.raises(KeyboardInterrupt):
        for row in numbers(10_000).map(lambda row: time.sleep(0.01) or {"parent": os.getppid()}, num_proc=2):
            workers = {child.pid for child in set(psutil.Process(row["parent"]).children()) - before}
            signal.raise_signal(signal.SIGINT)
    wait_until_gone(workers)


def test_ray_gives_the_same_rows_also_where_its_workers_cannot_see_the_drivers_files(tmp_path, run_script):
    # A path through one of the driver's own descriptors exists for no other process.
    run_script(
        """
        import json, os, signal
        from PIL import Image as Pillow
        import parmap

        os.mkdir("data")
        for n in range(12):
            Pillow.new("L", (n + 1, 1)).save(f"data/{n}.png")
        hidden = f"/proc/self/fd/{os.dup2(os.open('data', os.O_RDONLY), 900)}"
        for name, folder in (("open", os.path.abspath("data")), ("hidden", hidden)):
            with open(f"data/{name}.jsonl", "w") as file:
                file.writelines(json.dumps({"image": f"{folder}/{n}.png"}) + "\\n" for n in range(12))

        def width(row, folder, fragile):
            if fragile and row["image"].width == 5 and not os.path.exists(fragile):
                open(fragile, "w").close()
                os.kill(os.getpid(), signal.SIGKILL)
            return {"width": row["image"].width, "sees": os.path.exists(folder)}

        with parmap.get_executor("ray", num_cpus=0) as ray:
            for name, folder in (("open", os.path.abspath("data")), ("hidden", hidden)):
                stream = parmap.load_dataset("json", data_files=f"{folder}/{name}.jsonl", split="train", streaming=True)
                stream = stream.cast_column("image", parmap.Image()).shuffle(0, buffer_size=5)
                expected = [row["image"].width for row in stream]
                keywords = {"folder": folder, "fragile": name == "open" and os.path.abspath("killed")}
                stream = stream.map(width, fn_kwargs=keywords).with_workers(2, ray)
                rows = list(stream)
                assert [row["width"] for row in rows] == [row["image"].width for row in rows] == expected
                assert {row["sees"] for row in rows} == {name == "open"}
                assert stream.report.backend == "ray" and bool(stream.report.retries) == (name == "open")
        """
    )
