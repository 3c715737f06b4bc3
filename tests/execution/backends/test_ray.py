"""Ray's own promises: the embedded Ray, and a cluster of three nodes. Its other promises are in the contract."""

import asyncio
import contextlib
import ctypes
import importlib.util
import os
import re
import subprocess
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import psutil
import pytest

import parmap
from parmap import imap
from parmap.execution import Job, RunOptions, Scheduler, Task
from tests.execution import ray_driver, support

CLONE_NEWNS = 0x20000
RAY_NODES = [{"num_cpus": 0}, {"num_cpus": 1, "resources": {"left": 1}}, {"num_cpus": 1, "resources": {"right": 1}}]
on_cluster = pytest.mark.parametrize("name", ["ray"], indirect=True)


def node_id(*_):
    import ray

    return ray.get_runtime_context().get_node_id()


ONE = Task(0, 1, [None])


class NodeJob(Job):
    def roots(self):
        return {}

    def open(self, worker):
        return lambda task: (task.stop, node_id())

    def locate(self, task, mark):
        return "a task"


@contextlib.contextmanager
def blind_node(hidden):
    """Add a node from a thread with a mount namespace of its own. The node lives as long as that thread."""

    def start():
        assert ctypes.CDLL(None).unshare(CLONE_NEWNS) == 0
        subprocess.run(["mount", "--make-rprivate", "/"], check=True)
        for folder in (hidden, "/dev/shm"):
            subprocess.run(["mount", "-t", "tmpfs", "none", folder], check=True)
        return ray_driver.cluster.add_node(num_cpus=1, resources={"blind": 1})

    with ThreadPoolExecutor(1) as thread, mock.patch("ray._private.utils.set_sigterm_handler"):
        node = thread.submit(start).result()
        try:
            yield
        finally:
            ray_driver.cluster.remove_node(node)


def test_the_embedded_ray_stays_on_loopback_and_ends_with_its_executor_or_its_killed_parent(run_script, tmp_path):
    done = run_script(
        """
        import ipaddress, os, signal, sys
        import psutil
        import parmap

        for name in [name for name in os.environ if name.startswith("RAY_")]:
            del os.environ[name]
        me, before = psutil.Process(), (dict(os.environ), sys.excepthook, signal.getsignal(signal.SIGTERM))

        with parmap.get_executor("ray") as executor:
            homes = parmap.imap(lambda item: os.environ["HOME"], range(3), num_proc=3, backend=executor)
            assert set(homes) == {os.environ["HOME"]}
            family = me.children(recursive=True)
            sockets = [socket for process in (me, *family) for socket in process.net_connections()]
            addresses = {ipaddress.ip_address(end.ip) for one in sockets for end in (one.laddr, one.raddr) if end}
            assert addresses and all((getattr(one, "ipv4_mapped", None) or one).is_loopback for one in addresses)
            server = next(process for process in family if process.name() == "gcs_server").environ()
            assert "type: local" in open(server["HOME"] + "/ray_bootstrap_config.yaml").read()
            assert (server["RAY_USAGE_STATS_ENABLED"], server["RAY_USAGE_STATS_REPORT_URL"]) == ("0", "")
        assert not any(process.is_running() for process in family) and not os.path.exists(server["HOME"])
        assert not sys.modules["ray"].is_initialized()
        assert (dict(os.environ), sys.excepthook, signal.getsignal(signal.SIGTERM)) == before

        for _ in parmap.imap(abs, range(9), num_proc=1, backend="ray"):
            print(*(process.pid for process in me.children(recursive=True)), flush=True)
            me.kill()
        """,
        env={"HOME": str(tmp_path)},
        check=False,
    )
    assert done.returncode == -9, done.stderr
    support.wait_until_gone(list(map(int, done.stdout.split())))


@on_cluster
def test_workers_spread_over_the_nodes_and_the_users_ray_keeps_running(name):
    import ray

    with mock.patch("parmap.execution.scheduler.scheduler._LATE_SECONDS", 100):
        results = imap(node_id, range(20), backend="ray")
        assert len(set(results)) == results.report.num_proc == 2
    assert ray.is_initialized()


@on_cluster
def test_ray_address_is_joined_and_left_running(name):
    script = "import parmap; print(*parmap.imap(abs, [-4], backend='ray', num_proc=1))"
    environment = {**os.environ, "RAY_ADDRESS": ray_driver.cluster.address}
    import ray

    jobs = len(ray._private.state.jobs())
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, timeout=150)
    assert done.stdout.splitlines()[-1:] == ["4"], done.stderr
    assert len(ray._private.state.jobs()) == jobs + 1


@on_cluster
def test_a_large_job_is_stored_once_and_actor_options_pass_through(name):
    import ray

    table = os.urandom(2_000_000)
    options = {"num_cpus": 0, "resources": {"right": 0.5}, "runtime_env": {"env_vars": {"FLAVOUR": "mint"}}}
    with (
        parmap.get_executor("ray", **options) as executor,
        mock.patch("ray.put", wraps=ray.put) as put,
        mock.patch("parmap.execution.scheduler.scheduler._LATE_SECONDS", 100),
    ):
        results = imap(lambda item: (table[9], node_id(), os.environ["FLAVOUR"]), range(8), backend=executor)
        right = next(node["NodeID"] for node in ray.nodes() if "right" in node["Resources"])
        assert set(results) == {(table[9], right, "mint")}
        (stored,) = ray.experimental.get_object_locations([executor._job[1]]).values()
        assert set(stored["node_ids"]) == {node_id(), right} and len(table) < stored["object_size"] < 2 * len(table)
    assert (results.report.num_proc, put.call_count) == (2, 1)


@on_cluster
def test_a_request_that_no_node_can_meet_is_an_error(name):
    with parmap.get_executor("ray", num_gpus=64) as executor, pytest.raises(ValueError, match=r"no node .*GPU=64"):
        list(imap(abs, range(9), num_proc=2, backend=executor))


@on_cluster
def test_waiting_for_resources_is_not_silent(name):
    with (
        parmap.get_executor("ray", resources={"unicorn": 1}, wait_for_nodes=True) as executor,
        mock.patch("parmap.execution.scheduler.faults.PATIENCE", 0.2),
        warnings.catch_warnings(action="error", category=RuntimeWarning),
        pytest.raises(RuntimeWarning, match=r"no worker is ready.*unicorn=1"),
    ):
        list(imap(abs, range(9), num_proc=1, backend=executor))


@on_cluster
def test_a_lost_node_costs_only_its_chunks_and_the_map_ends_on_the_workers_that_are_left(name, tmp_path):
    doomed = ray_driver.cluster.add_node(num_cpus=1)
    raylet, doomed_id = doomed.all_processes["raylet"][0].process.pid, doomed.node_id
    (tmp_path / "rows.jsonl").write_text("".join(f'{{"id": {row}}}\n' for row in range(2000)))

    def work(row):
        if row["id"] >= 300 and node_id() == doomed_id:
            (tmp_path / "lost").touch()
            family = psutil.Process(raylet)
            for process in sorted([family, *family.children(recursive=True)], key=lambda one: one.pid == os.getpid()):
                with contextlib.suppress(psutil.Error):
                    process.kill()
        if row["id"] == 1000:
            support.wait_for((tmp_path / "lost").exists)
        time.sleep(0.002)
        return {"square": row["id"] ** 2, "node": node_id()}

    def wait_for_all():
        support.log(tmp_path / "started", os.getpid())
        support.wait_for(lambda: len(support.logged(tmp_path / "started")) >= 3)

    with (
        mock.patch("parmap.execution.scheduler.scheduler._LATE_SECONDS", 100),
        mock.patch.dict(os.environ, PARMAP_CACHE_DIR=str(tmp_path / "cache")),
    ):
        dataset = parmap.load_dataset("json", data_files=str(tmp_path / "rows.jsonl"), split="train")
        mapped = dataset.map(work, setup=wait_for_all, num_proc=3, backend="ray")

    assert [(row["id"], row["square"]) for row in mapped] == [(row, row**2) for row in range(2000)]
    assert len(set(mapped["node"])) == 3 and mapped.report.retries == 1
    ray_driver.cluster.remove_node(doomed, allow_graceful=False)


def keeps_the_promises(dataset, executor, folder, shout, sees):
    """`folder` is one that every node sees."""

    def work(row):
        support.log(folder / "calls", row["id"])
        if row["id"] == 2500 and support.first_time(folder / "failed"):
            raise LookupError("not yet")
        # The cache would notice os.path.exists, and refuse rows from a node that lacks a file which the caller has.
        return {"loud": shout(row["text"]), "sees": os.access(folder / "hidden" / "rows.jsonl", os.F_OK)}

    def fragile(row):
        if row["id"] == 2000:
            support.kill_self()
        return {"inverse": 1 / (row["id"] - 7)}

    expected = [{"id": row, "text": f"row {row}", "loud": f"ROW {row}", "sees": sees} for row in range(3000)]
    with pytest.raises(LookupError, match="row 2,500") as failure:
        dataset.map(work, backend=executor)
    saved = int(re.search(r"([\d,]+) of 3,000 rows are saved", failure.value.__notes__[-1])[1].replace(",", ""))
    before = len(support.logged(folder / "calls"))
    assert dataset.map(work, backend=executor).to_list() == expected
    assert len(support.logged(folder / "calls")) - before == 3000 - saved < 3000
    assert dataset.map(work, backend=executor).report.cached

    stream = parmap.load_dataset("json", data_files=str(folder / "hidden" / "rows.jsonl"), streaming=True)["train"]
    # More workers than the cluster has room for.
    assert list(stream.map(work).with_workers(3, backend=executor)) == expected

    with pytest.warns(UserWarning, match="Skipped 2 rows"):
        kept = dataset.map(fragile, backend=executor, on_error="skip", retries=0)
    assert [error.index for error in kept.report.errors] == [7, 2000]
    assert kept.to_list() == [
        {"id": row, "text": f"row {row}", "inverse": 1 / (row - 7)} for row in range(3000) if row not in (7, 2000)
    ]

    async def paid(row):
        support.log(folder / "starts", time.time_ns())
        await asyncio.sleep(0.3 * (row["id"] % 7 == 0))
        if row["id"] % 10 == 3 and support.first_time(folder / f"refused {row['id']}"):
            raise ConnectionError
        return {"loud": shout(row["text"])}

    few = dataset.select(range(30))
    with pytest.warns(UserWarning, match="Skipped 3 rows"):
        few.map(paid, backend=executor, rate_limit=20, max_concurrency=4, on_error="skip")
    assert few.map(paid, backend=executor)["loud"] == [f"ROW {row}" for row in range(30)]
    starts = sorted(support.logged(folder / "starts"))
    assert len(starts) == 33 and starts[29] - starts[0] > 1e9
    with pytest.raises(parmap.TaskTimeoutError, match=r"(?s)row 77\b.*in stall_in_c"):
        dataset.filter(lambda row: row["id"] != 77 or support.stall_in_c(), backend=executor, timeout=1)


@on_cluster
@pytest.mark.parametrize("sees", [True, False], ids=["shared disk", "blind node"])
def test_cache_resume_skip_timeout_streams_and_the_users_module_work_on_any_node(name, tmp_path, sees):
    if not sees and subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("hiding files from one node takes a mount namespace, which needs root")
    hidden = tmp_path / "hidden"
    hidden.mkdir()
    (hidden / "local_module.py").write_text("def shout(text):\n    return text.upper()\n")
    (hidden / "rows.jsonl").write_text("".join(f'{{"id": {row}, "text": "row {row}"}}\n' for row in range(3000)))
    with (
        contextlib.nullcontext() if sees else blind_node(hidden),
        mock.patch.dict(os.environ, PARMAP_CACHE_DIR=str(hidden / "cache")),
        mock.patch.object(sys, "path", [str(hidden), *sys.path]),
        parmap.get_executor("ray", resources={} if sees else {"blind": 1}) as executor,
    ):
        sys.modules.pop("local_module", None)
        import local_module

        dataset = parmap.load_dataset("json", data_files=str(hidden / "rows.jsonl"), split="train")
        keeps_the_promises(dataset, executor, tmp_path, local_module.shout, sees)


@on_cluster
def test_a_lost_node_with_many_idle_workers_is_one_fault_for_a_task(name):
    doomed = ray_driver.cluster.add_node(num_cpus=0, resources={"right": 4})
    family = psutil.Process(doomed.all_processes["raylet"][0].process.pid)
    executor = parmap.get_executor("ray", num_cpus=0, resources={"right": 1})
    with executor, Scheduler(NodeJob(), RunOptions(5, executor, retries=1)) as scheduler:
        with mock.patch.object(scheduler, "_is_late", return_value=False):
            nodes = [
                support.result_of(scheduler, future) for future in [scheduler.submit(ONE, rank) for rank in range(5)]
            ]
        (survivor,) = set(nodes) - {doomed.node_id}
        # The dead ones have then been idle the longest.
        support.result_of(scheduler, scheduler.submit(ONE, nodes.index(survivor)))
        for process in [family, *family.children(recursive=True)]:
            process.kill()

        assert support.result_of(scheduler, scheduler.submit(ONE)) == survivor
        assert scheduler.report().retries == 1
        # A task that is tied to a worker which cannot be replaced goes to another.
        assert support.result_of(scheduler, scheduler.submit(ONE, nodes.index(doomed.node_id))) == survivor
    ray_driver.cluster.remove_node(doomed, allow_graceful=False)


@on_cluster
def test_a_map_by_name_leaves_no_actor_no_state_and_no_claim_on_a_cpu(name):
    import ray

    def mark(_):
        seen, sys.mark = hasattr(sys, "mark"), True
        return os.getpid(), seen

    pids, seen = zip(*(result for _ in range(2) for result in imap(mark, [0], backend="ray", num_proc=1)), strict=True)
    assert seen == (False, False)
    support.wait_until_gone(pids)
    support.wait_for(lambda: ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"], 30)


@on_cluster
def test_a_warm_worker_that_is_not_needed_makes_room_for_one_that_is(name):
    with parmap.get_executor("ray", num_cpus=0, resources={"left": 1}) as executor:
        with Scheduler(NodeJob(), RunOptions(2, executor)) as scheduler:
            left = support.result_of(scheduler, scheduler.submit(ONE, rank=1))
        assert list(imap(node_id, [0], num_proc=1, backend=executor)) == [left]


@on_cluster
def test_what_the_calls_used_on_ray_is_checked_before_a_hit(name, tmp_path):
    plug = tmp_path / "plug.py"

    def fn(row):
        spec = importlib.util.spec_from_file_location("code", plug)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return {"y": module.N, "mode": os.getenv(row["variable"])}

    def run():
        rows = parmap.Dataset.from_dict({"variable": ["MODE"]})
        out = rows.map(fn, backend="ray", num_proc=1, load_from_cache_file=True)
        return out[0]["y"], out.report.cached

    with mock.patch.dict(os.environ, PARMAP_CACHE_DIR=str(tmp_path / "cache")):
        plug.write_text("N = 1")
        assert [run(), run()] == [(1, False), (1, True)]
        plug.write_text("N = 22")
        assert run() == (22, False)
        os.environ["MODE"] = "other"
        assert run() == (22, False)
