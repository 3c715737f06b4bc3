import glob
import json
import os
from importlib.util import find_spec
from pathlib import Path

import pytest

from parmap.execution.guards import cpus, libraries, plan_repair, usable_cpus
from parmap.system.cpus import thread_ids

REGISTRATIONS = "/dev/shm/__KMP_REGISTERED_LIB_*"
STARTS = {
    "fork": {"start_method": "fork"},
    "forkserver": {"start_method": "forkserver"},
    "spawn": {"start_method": "spawn"},
    "loky": {"backend": "loky"},
}


@pytest.fixture
def llvm_openmp():
    found = glob.glob("/usr/lib/llvm-16/lib/libomp.so.5")
    assert found, "these tests need LLVM OpenMP 16: apt-get install libomp5-16"
    before = set(glob.glob(REGISTRATIONS))
    yield found[0]
    # The runtime leaves a file for each process that ends without its exit handlers, as the scripts here do.
    for path in set(glob.glob(REGISTRATIONS)) - before:
        if not os.path.exists(f"/proc/{path.split('_')[-2]}"):
            Path(path).unlink(missing_ok=True)


@pytest.fixture
def gnu_openmp():
    """The runtime that torch loads, which pins in the same way without torch's seconds of import."""
    return str(next(Path(find_spec("torch").origin).parent.parent.glob("torch*/**/libgomp*.so*")))


def test_llvm_openmp_pins_a_bare_fork_of_torch_but_no_worker(observe, all_cpus, llvm_openmp):
    seen = observe(
        """
        import torch
        from forking import bare_fork, mapped

        def mask():
            torch.ones(200_000).sum()
            return sorted(os.sched_getaffinity(0))

        mask()
        seen.update(bare=bare_fork(mask), fork=mapped(mask, start_method="fork"), parent=mask())
        pids = mapped(os.getpid, start_method="fork")
        seen["litter"] = [name for name in os.listdir("/dev/shm") for pid in pids if f"_LIB_{pid}_" in name]
        """,
        env={"LD_PRELOAD": llvm_openmp},
    )
    assert seen == {"bare": all_cpus[:1], "fork": [all_cpus] * 2, "parent": all_cpus, "litter": []}


def test_omp_proc_bind_pins_a_bare_fork_of_torch_but_no_worker(observe, all_cpus):
    seen = observe(
        """
        import torch
        from forking import bare_fork, mapped, plan

        def mask():
            import torch
            torch.ones(200_000).sum()
            return sorted(os.sched_getaffinity(0))

        seen.update(bare=bare_fork(lambda: sorted(os.sched_getaffinity(0))), fork=mapped(mask))
        seen.update(spawn=mapped(mask, 1, start_method="spawn"), parent=mask(), variable=os.environ["OMP_PROC_BIND"])
        seen["reasons"] = " ".join(plan().reasons)
        """,
        env={"OMP_PROC_BIND": "true"},
    )
    assert "OMP_PROC_BIND" in seen.pop("reasons")
    first = all_cpus[:1]
    assert seen == {"bare": first, "fork": [all_cpus] * 2, "spawn": [all_cpus], "parent": first, "variable": "true"}


PINNED_PARENT = """
    import ctypes
    library, starts, user_mask = sys.argv[1], json.loads(sys.argv[2]), json.loads(sys.argv[3])
    os.sched_setaffinity(0, user_mask)
    from forking import mapped
    from parmap.execution.guards import usable_cpus

    def mask():
        ctypes.CDLL(library).omp_get_num_procs()
        return sorted({cpu for thread in os.listdir("/proc/self/task") for cpu in os.sched_getaffinity(int(thread))})

    ctypes.CDLL(library).omp_get_num_procs()
    seen["before"] = sorted(os.sched_getaffinity(0))
    seen["workers"] = {name: mapped(mask, 1, **keywords)[0] for name, keywords in starts.items()}
    seen.update(usable=usable_cpus(), after=sorted(os.sched_getaffinity(0)))
"""


@pytest.mark.parametrize("runtime", ["gnu_openmp", "llvm_openmp"])
def test_pinning_is_cured_under_every_start_method(observe, all_cpus, runtime, request):
    library = request.getfixturevalue(runtime)
    seen = observe(PINNED_PARENT, library, json.dumps(STARTS), all_cpus, env={"OMP_PROC_BIND": "true"})
    assert seen["before"] == seen["after"] != all_cpus
    assert seen["workers"] == dict.fromkeys(STARTS, all_cpus)
    assert seen["usable"] == usable_cpus()


@pytest.mark.parametrize("variable", ["OMP_PLACES", "GOMP_CPU_AFFINITY"])
def test_the_other_pinning_variables_are_cured_too(observe, all_cpus, gnu_openmp, variable):
    value = "threads" if variable == "OMP_PLACES" else " ".join(map(str, all_cpus))
    seen = observe(PINNED_PARENT, gnu_openmp, '{"auto": {}}', all_cpus, env={variable: value})
    assert seen["before"] == all_cpus[:1]
    assert seen["workers"] == {"auto": all_cpus}


@pytest.mark.parametrize("variable", [None, "OMP_PROC_BIND", "GOMP_CPU_AFFINITY"])
def test_a_mask_that_the_user_set_is_kept(observe, all_cpus, gnu_openmp, variable):
    values = {"OMP_PROC_BIND": "true", "GOMP_CPU_AFFINITY": " ".join(map(str, reversed(all_cpus)))}
    env = {variable: values[variable]} if variable else {}
    starts = '{"fork": {}, "spawn": {"start_method": "spawn"}}'
    seen = observe(PINNED_PARENT, gnu_openmp, starts, all_cpus[-1:], env=env)
    assert seen["workers"] == {"fork": all_cpus[-1:], "spawn": all_cpus[-1:]}
    assert seen["usable"] == 1


@pytest.mark.parametrize(("quota", "count"), [(None, 8), (0.2, 1), (2.5, 3), (64, 8)])
def test_a_quota_caps_the_usable_cpus(monkeypatch, quota, count):
    monkeypatch.setattr(cpus, "cgroup_quota", lambda: quota)
    assert cpus.count_cpus(frozenset(range(8))) == count


def test_without_masks_and_proc_the_guards_count_all_cpus(monkeypatch):
    def missing(*args, **kwargs):
        raise FileNotFoundError

    with monkeypatch.context() as patch:
        patch.delattr(os, "sched_getaffinity")
        patch.delattr(os, "sched_setaffinity")
        patch.setattr(os, "open", missing)
        patch.setattr(os, "listdir", missing)
        patch.setattr("parmap.system.files.open", missing, raising=False)
        patch.setattr(os, "cpu_count", lambda: 12)
        repair = plan_repair(3)
        with repair.starting():
            cpus.restore_mask(frozenset({0}), libraries.loaded_libraries())
        found = (usable_cpus(), repair.mask, repair.share, libraries.loaded_libraries().cuda_drivers, thread_ids())
    assert found == (12, None, 4, [], [])
