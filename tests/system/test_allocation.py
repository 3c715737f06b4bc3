import builtins
import os

import pytest

from parmap import WorkerDiedError, imap
from parmap.execution import RunOptions
from parmap.execution.guards import plan_repair
from parmap.system import allocation
from tests.execution import support

MIB = 1 << 20


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    """Writes the files that stand for the kernel's."""
    monkeypatch.setattr(allocation, "_MEMBERSHIP", str(tmp_path / "membership"))
    monkeypatch.setattr(allocation, "_ROOT", str(tmp_path))

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text and text + "\n")

    return write


def memory_files(version, *, kills=0, hits=0):
    """A job with a limit of 512 MiB, inside a looser limit, and its task, which has none of its own."""
    groups = [("user", 4096 * MIB, 0), ("user/job", 512 * MIB, hits), ("user/job/task", None, 0)]
    files = {"membership": "0::/user/job/task" if version == 2 else "4:memory:/user/job/task\n0::/"}
    for name, limit, reached in groups:
        if version == 2:
            files[f"{name}/memory.max"] = str(limit or "max")
            files[f"{name}/memory.events"] = f"low 0\nhigh 0\nmax 9\noom {hits if limit else 0}\noom_kill {kills}"
        else:
            files[f"memory/{name}/memory.limit_in_bytes"] = str(limit or 9223372036854771712)
            files[f"memory/{name}/memory.failcnt"] = str(reached)
            files[f"memory/{name}/memory.oom_control"] = f"oom_kill_disable 0\noom_kill {0 if limit else kills}"
    return files


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/", {"cpu.max": "150000 100000"}, 1.5),
        ("0::/job/step", {"job/cpu.max": "200000 100000", "job/step/cpu.max": "400000 100000"}, 2),
        ("0::/the/host's/path", {"cpu.max": "50000 100000"}, 0.5),
        ("3:cpu,cpuacct:/job", {"cpu/job/cpu.cfs_quota_us": "300000", "cpu/job/cpu.cfs_period_us": "100000"}, 3),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
        ("3:cpuset:/", {"cpu/cpu.cfs_quota_us": "100000", "cpu/cpu.cfs_period_us": "100000"}, None),
        ("", {}, None),
    ],
)
def test_the_tightest_quota_above_the_process_counts(cgroups, membership, files, quota):
    cgroups({"membership": membership, **files})
    assert allocation.cgroup_quota() == quota


def test_loky_misses_the_quota_of_a_job_which_is_why_we_read_it_ourselves(cgroups, tmp_path, monkeypatch):
    from loky import cpu_count

    cgroups({"membership": "0::/job", "job/cpu.max": "200000 100000"})
    assert allocation.cgroup_quota() == 2

    def redirected(function):
        def call(path, *arguments, **keywords):
            path = str(path).replace("/sys/fs/cgroup", str(tmp_path))
            return function(path.replace("/proc/self/cgroup", str(tmp_path / "membership")), *arguments, **keywords)

        return call

    with monkeypatch.context() as patch:
        patch.delenv("LOKY_MAX_CPU_COUNT", raising=False)
        patch.setattr(os, "cpu_count", lambda: 8)
        patch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)))
        patch.setattr(os.path, "exists", redirected(os.path.exists))
        patch.setattr(builtins, "open", redirected(open))
        in_a_job = cpu_count()
        (tmp_path / "job/cpu.max").rename(tmp_path / "cpu.max")
        at_the_top = cpu_count()
    assert (in_a_job, at_the_top) == (8, 2)


@pytest.mark.parametrize(
    ("variables", "bound_to", "workers"),
    [
        pytest.param("", 64, 64, id="no job"),
        pytest.param("CPUS_PER_TASK=8 CPUS_ON_NODE=8", 64, 8, id="sbatch -c 8"),
        pytest.param("CPUS_PER_TASK=8 CPUS_ON_NODE=64", 64, 8, id="sbatch -c 8 --exclusive"),
        pytest.param("CPUS_ON_NODE=8 TASKS_PER_NODE=8", 64, 8, id="the script of sbatch -n 8"),
        pytest.param("CPUS_ON_NODE=16 STEP_TASKS_PER_NODE=4 NODEID=0", 64, 4, id="four tasks, not bound"),
        pytest.param("CPUS_ON_NODE=16 STEP_TASKS_PER_NODE=4 NODEID=0", 16, 4, id="four tasks, bound to one socket"),
        pytest.param("CPUS_ON_NODE=16 STEP_TASKS_PER_NODE=4 NODEID=0", 1, 1, id="four tasks, bound to a CPU each"),
        pytest.param("CPUS_ON_NODE=24 STEP_TASKS_PER_NODE=3(x2),2 NODEID=1", 64, 8, id="a full node"),
        pytest.param("CPUS_ON_NODE=24 STEP_TASKS_PER_NODE=3(x2),2 NODEID=2", 64, 12, id="the last node"),
        pytest.param("CPUS_ON_NODE=24 STEP_TASKS_PER_NODE=3(x2),2", 64, 8, id="an unknown node"),
        pytest.param("CPUS_ON_NODE=2 STEP_TASKS_PER_NODE=8 NODEID=0", 64, 1, id="overcommitted"),
        pytest.param("CPUS_PER_TASK=8 CPUS_ON_NODE=8 STEP_TASKS_PER_NODE=4", 64, 2, id="a step smaller than its job"),
        pytest.param("JOB_CPUS_PER_NODE=48(x2),36", 64, 36, id="the shell of salloc"),
        pytest.param("JOB_CPUS_PER_NODE=48(x2),36 CPUS_ON_NODE=48", 64, 48, id="nodes of two sizes"),
        pytest.param("CPUS_PER_TASK= CPUS_ON_NODE=0 JOB_CPUS_PER_NODE=4,many NODEID=-1", 64, 64, id="nonsense"),
    ],
)
def test_auto_and_thread_pools_keep_to_slurms_allocation(cgroups, monkeypatch, variables, bound_to, workers):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(bound_to)))
    for variable in variables.split():
        monkeypatch.setenv(*f"SLURM_{variable}".split("="))
    assert RunOptions(num_proc="auto").workers() == workers
    assert plan_repair(2).share == max(1, workers // 2)


@pytest.mark.parametrize("version", [1, 2])
def test_a_kill_for_memory_is_seen_once_and_with_the_limit_that_was_reached(cgroups, version):
    cgroups(memory_files(version, kills=5, hits=70))
    watch = allocation.MemoryWatch()
    assert (allocation.memory_limit(), watch.take_kill()) == (512 * MIB, None)
    cgroups(memory_files(version, kills=6, hits=70))
    assert [watch.take_kill(), watch.take_kill()] == [allocation.MemoryKill(None), None]
    cgroups(memory_files(version, kills=8, hits=71))
    assert [watch.take_kill() for _ in range(3)] == [allocation.MemoryKill(512 * MIB)] * 2 + [None]


@pytest.mark.parametrize("version", [1, 2])
def test_the_error_for_a_worker_killed_at_the_limit_names_it_and_says_what_to_do(cgroups, version):
    def work(item):
        if item == 3:
            cgroups(memory_files(version, kills=1, hits=1))
            support.kill_self()

    cgroups(memory_files(version))
    words = r"(?s)at item 3 \(the cgroup reached its memory limit of 512 MiB\).*Lower num_proc.*--mem"
    with pytest.warns(RuntimeWarning, match="512 MiB"), pytest.raises(WorkerDiedError, match=words):
        list(imap(work, range(5), num_proc=1, retries=0))


def test_a_kill_at_the_limit_that_a_retry_survives_gets_a_warning(cgroups, tmp_path):
    def work(item):
        if support.first_time(tmp_path / "killed"):
            cgroups(memory_files(2, kills=1, hits=1))
            support.kill_self()
        return item

    cgroups(memory_files(2))
    with pytest.warns(RuntimeWarning, match="SIGKILL .the cgroup reached its memory limit of 512 MiB"):
        assert list(imap(work, range(5), num_proc=1)) == list(range(5))


def test_another_kill_is_not_blamed_on_the_limit(cgroups):
    cgroups(memory_files(2, kills=4, hits=4))
    with pytest.raises(WorkerDiedError, match=r"SIGKILL at item 0 \(often"):
        list(imap(lambda item: support.kill_self(), [0], num_proc=1, retries=0))
