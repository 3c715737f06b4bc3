"""On the user's Ray, `backend="ray"` uses the actors of earlier maps again, and nothing else shows it."""

import decimal
import importlib
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest

import parmap
from parmap import imap
from parmap.execution import RangeSource, Run, RunOptions
from tests.execution import ray_driver, support
from tests.execution.test_contract import asking_job

RAY_NODES = [{"num_cpus": 2}]
pytestmark = [pytest.mark.usefixtures("name"), pytest.mark.parametrize("name", ["ray"], indirect=True)]


def once(function, **keywords):
    """Return the worker's process id, and what the function returned there."""
    with mock.patch("parmap.execution.backends.ray.parking.PARK_SECONDS", keywords.pop("park_seconds", 100)):
        (result,) = imap(lambda _: (os.getpid(), function()), [0], num_proc=1, backend="ray", **keywords)
    return result


def wait_for_free_cpus(count):
    import ray

    support.wait_for(lambda: ray.available_resources().get("CPU", 0) == count, 30)


def test_a_cpu_is_held_while_a_map_runs_and_free_while_its_actor_is_parked(tmp_path):
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(once, lambda: support.wait_for((tmp_path / "seen").exists))
        try:
            wait_for_free_cpus(1)
        finally:
            (tmp_path / "seen").touch()
        first, _ = running.result()
    wait_for_free_cpus(2)

    assert once(lambda: "other code") == (first, "other code")


def test_a_parked_actor_waits_for_a_cpu_and_a_map_that_gives_up_leaves_no_claim():
    import ray

    first, _ = once(int)
    hog = ray.remote(num_cpus=2)(type("Hog", (), {})).remote()
    ray.get(hog.__ray_ready__.remote())
    with (
        mock.patch("parmap.execution.scheduler.faults.PATIENCE", 0.3),
        mock.patch("parmap.execution.scheduler.faults.warn", side_effect=TimeoutError),
        pytest.raises(TimeoutError),
    ):
        once(int)
    ray.kill(hog)

    assert once(int)[0] == first
    wait_for_free_cpus(2)


def test_a_cpu_is_freed_even_if_its_holder_misses_the_interrupt():
    import ray

    def deaf():
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        yield ray.get_runtime_context().get_node_id()
        time.sleep(1000)

    with (
        mock.patch("parmap.execution.backends.ray.parking._holder", lambda: ray.remote(max_retries=0)(deaf)),
        mock.patch("parmap.execution.backends.ray._LEAVE_SECONDS", 0.5),
    ):
        once(int)
    wait_for_free_cpus(2)


def test_a_reused_actor_imports_the_users_module_afresh(tmp_path):
    source = "calls = []\nSTEP = 1\ndef count():\n    calls.append(1)\n    return {} + STEP * len(calls)\n"
    (tmp_path / "counting.py").write_text(source.format(0))
    with mock.patch.object(sys, "path", [str(tmp_path), *sys.path]), mock.patch.dict(sys.modules):
        counting = importlib.import_module("counting")
        first, _ = once(counting.count)
        assert once(counting.count) == (first, 1)
        # The walk cannot follow this import, so no comparison with the parent would mend the module.
        assert once(lambda: importlib.import_module("count" + "ing".lower()).count()) == (first, 1)

        counting.STEP = 5
        assert once(counting.count) == (first, 5)
        (tmp_path / "counting.py").write_text(source.format(100))
        assert once(counting.count) == (first, 5)
        assert once(importlib.reload(counting).count) == (first, 101)


def test_a_reused_actor_has_a_new_context_and_follows_the_parents_folder(tmp_path):
    first, _ = once(lambda: setattr(decimal.getcontext(), "prec", 2))
    folder = os.getcwd()
    os.chdir(tmp_path)
    try:
        assert once(lambda: (decimal.getcontext().prec, os.getcwd())) == (first, (28, str(tmp_path)))
    finally:
        os.chdir(folder)


def test_an_actor_is_reused_after_a_dataset_and_after_work_without_the_disk_and_keeps_no_file(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"id": 1}\n')
    first, _ = once(int)
    with mock.patch.dict(os.environ, PARMAP_CACHE_DIR=str(tmp_path / "cache")):
        dataset = parmap.load_dataset("json", data_files=str(tmp_path / "rows.jsonl"), split="train")
        mapped = dataset.map(lambda row: {"pid": os.getpid() * row["id"]}, num_proc=1, backend="ray")
    assert mapped.to_list() == [{"id": 1, "pid": first}]
    maps = Path(f"/proc/{first}/maps")
    support.wait_for(lambda: not any(word in maps.read_text() for word in (str(tmp_path), "parmap-beacon")), 30)

    with Run(asking_job(str(tmp_path / "not there")), RangeSource([(0, 1)]), RunOptions(1, "ray")) as run:
        assert [result for _, result in run] == [(-2, 0)]
    assert once(int)[0] == first


def test_an_actor_that_ran_setup_failed_or_changed_its_process_is_ended(tmp_path):
    def fail():
        support.log(tmp_path / "pids", os.getpid())
        raise LookupError

    ran_setup, _ = once(int, setup=dict)
    with pytest.raises(LookupError):
        once(fail)
    changed, _ = once(lambda: os.environ.update(LEFT="behind"))
    assert once(lambda: os.environ.get("LEFT"), retries=0)[1] is None

    pids = [ran_setup, *support.logged(tmp_path / "pids"), changed]
    assert len(set(pids)) == 3
    support.wait_until_gone(pids)
    wait_for_free_cpus(2)


def test_a_reused_actor_times_out_with_its_stack():
    once(int)
    with pytest.raises(parmap.TaskTimeoutError, match=r"(?s)item 0.*in stall_in_c"):
        once(support.stall_in_c, timeout=0.3)
    wait_for_free_cpus(2)


def test_an_actor_that_died_while_parked_is_no_fault_and_one_that_is_not_wanted_ends():
    first, _ = once(int)
    os.kill(first, 9)

    second, _ = once(int, retries=0, park_seconds=0.1)

    assert second != first
    support.wait_until_gone([second])


def test_parked_actors_end_with_their_driver_and_a_new_connection_starts_its_own():
    script = """if True:
        import os, sys, ray, parmap
        from parmap.execution.backends.ray import parking as ray_parking
        ray_parking.PARK_SECONDS = 1000
        for last in (False, True):
            ray.init(sys.argv[1], log_to_driver=False)
            print("pid", *parmap.imap(lambda _: os.getpid(), [0], num_proc=1, backend="ray", retries=0), flush=True)
            os.kill(os.getpid(), 9) if last else ray.shutdown()
    """
    done = subprocess.run(
        [sys.executable, "-c", script, ray_driver.cluster.address], capture_output=True, text=True, timeout=150
    )
    pids = {int(line.split()[1]) for line in done.stdout.splitlines() if line.startswith("pid")}
    assert len(pids) == 2, done.stderr
    support.wait_until_gone(pids)
    wait_for_free_cpus(2)
