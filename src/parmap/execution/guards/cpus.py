"""Which CPUs a process may really use, and how a worker gets them back from OpenMP.

A narrow CPU mask has two possible authors. One that the user set (taskset, a cgroup) is kept. One that an OpenMP
runtime set, for the sake of its own threads, is undone in workers: they would all share one CPU.
"""

import ctypes
import math
import os

from parmap.execution.guards.libraries import Libraries, loaded_libraries
from parmap.system.allocation import cgroup_quota, slurm_cpus
from parmap.system.cpus import current_mask, set_process_mask, thread_mask
from parmap.system.processes import remove_openmp_file

_PINNING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
_NOT_PINNING = {"", "false", "none", "disabled"}


def usable_cpus() -> int:
    """Count the CPUs that workers can keep busy, given the user's mask, the cgroup's quota and SLURM's allocation."""
    return count_cpus(usable_mask())


def count_cpus(mask: frozenset[int] | None) -> int:
    count = len(mask) if mask else os.cpu_count() or 1
    return math.ceil(min(count, cgroup_quota() or count, slurm_cpus() or count))


def pinning_variables() -> list[str]:
    """Name the environment variables that ask OpenMP to pin threads."""
    return [name for name in _PINNING_VARIABLES if os.environ.get(name, "").strip().lower() not in _NOT_PINNING]


def usable_mask() -> frozenset[int] | None:
    """Return the mask that this thread had before OpenMP narrowed it."""
    mask = current_mask()
    if mask is None or len(mask) == os.cpu_count() or not pinning_variables():
        return mask
    usable = mask
    # Asking LLVM's runtime starts it, which pins the thread that asks.
    with thread_mask(mask):
        for pool in loaded_libraries().pools:
            if pool.user_api == "openmp":
                usable |= _cpus_of_places(pool.dynlib, mask)
    return usable


def _cpus_of_places(openmp: ctypes.CDLL, mask: frozenset[int]) -> frozenset[int]:
    if not hasattr(openmp, "omp_get_num_places"):
        return frozenset()
    places = []
    for place in range(openmp.omp_get_num_places()):
        ids = (ctypes.c_int * openmp.omp_get_place_num_procs(place))()
        openmp.omp_get_place_proc_ids(place, ids)
        places.append(frozenset(ids))
    cpus = frozenset[int]().union(*places)
    # A mask that is no place is not OpenMP's work. GOMP_CPU_AFFINITY can list CPUs that taskset forbids.
    return cpus if mask in places and len(cpus) <= openmp.omp_get_num_procs() else frozenset()


def restore_mask(mask: frozenset[int] | None, libraries: Libraries) -> None:
    """In a worker, let OpenMP do its pinning now, and then undo it on every thread."""
    if mask is None:
        return
    for pool in libraries.llvm_openmp:
        pool.dynlib.omp_get_num_procs()
        remove_openmp_file(os.getpid())  # The runtime has just made it.
    set_process_mask(mask)
