"""Which CPUs a process may really use, and how a worker gets them back from OpenMP.

A narrow CPU mask has two possible authors. One that the user set (taskset, a cgroup) is kept. One that an OpenMP
runtime set, for the sake of its own threads, is undone in workers: they would all share one CPU.
"""

import ctypes
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from parmap.execution.guards.libraries import Library, loaded_libraries, read_small_file

_PINNING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
_NOT_PINNING = {"", "false", "none", "disabled"}


def usable_cpus() -> int:
    """Count the CPUs that workers can keep busy, given the user's mask and the cgroup's quota."""
    return count_cpus(usable_mask())


def count_cpus(mask: frozenset[int] | None) -> int:
    count = len(mask) if mask else os.cpu_count() or 1
    quota = cgroup_quota()
    return count if quota is None else max(1, min(count, math.ceil(quota)))


def pinning_variables() -> list[str]:
    """Name the environment variables that ask OpenMP to pin threads."""
    return [name for name in _PINNING_VARIABLES if os.environ.get(name, "").strip().lower() not in _NOT_PINNING]


def current_mask() -> frozenset[int] | None:
    """Return the CPUs that this thread runs on, or None where the platform has no masks."""
    return frozenset(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None


def usable_mask() -> frozenset[int] | None:
    """Return the mask that this thread had before OpenMP narrowed it."""
    mask = current_mask()
    if mask is None or len(mask) == os.cpu_count() or not pinning_variables():
        return mask
    usable = mask
    # Asking LLVM's runtime starts it, which pins the thread that asks.
    with thread_mask(mask):
        for library in loaded_libraries():
            if library.kind.endswith("openmp"):
                usable |= _cpus_of_places(library.handle, mask)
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


@contextmanager
def thread_mask(mask: frozenset[int] | None) -> Iterator[None]:
    """Run this thread on `mask` for the length of the block."""
    before = current_mask()
    if mask is None or before is None:
        yield
        return
    if mask != before:
        _set_mask(0, mask)
    try:
        yield
    finally:
        if current_mask() != before:
            _set_mask(0, before)


def restore_mask(mask: frozenset[int] | None, libraries: Sequence[Library]) -> None:
    """In a worker, let OpenMP do its pinning now, and then undo it on every thread."""
    if mask is None or not hasattr(os, "sched_setaffinity"):
        return
    for library in libraries:
        if library.kind == "llvm-openmp":
            library.handle.omp_get_num_procs()
            # The runtime has just made this file, and removes it only in an exit handler, which workers do not run.
            with suppress(OSError):
                os.unlink(f"/dev/shm/__KMP_REGISTERED_LIB_{os.getpid()}_{os.getuid()}")
    if current_mask() != mask:
        for thread in thread_ids() or [0]:
            _set_mask(thread, mask)


def thread_ids() -> list[int]:
    """List the kernel's ids of this process's threads, where the platform tells them."""
    try:
        return [int(name) for name in os.listdir("/proc/self/task")]
    except OSError:
        return []


def _set_mask(thread: int, mask: frozenset[int]) -> None:
    with suppress(OSError):  # The thread has ended, or the cpuset has shrunk.
        os.sched_setaffinity(thread, mask)


def cgroup_quota(membership: str = "/proc/self/cgroup", root: str = "/sys/fs/cgroup") -> float | None:
    """Return the tightest CPU quota on this process's cgroup or any above it, in CPUs."""
    quotas = []
    for line in os.fsdecode(read_small_file(membership)).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # In a container the path may be the host's, and only the top of the hierarchy exists.
        parts = [part for part in path.split("/") if part]
        for depth in range(len(parts) + 1):
            if controllers:
                folder = "/".join([root, "cpu", *parts[:depth]])
                fields = read_small_file(f"{folder}/cpu.cfs_quota_us").split()
                if fields and fields[0].isdigit():
                    fields += read_small_file(f"{folder}/cpu.cfs_period_us").split()
            else:
                fields = read_small_file("/".join([root, *parts[:depth], "cpu.max"])).split()
            if len(fields) == 2 and fields[0].isdigit():
                quotas.append(int(fields[0]) / int(fields[1]))
    return min(quotas, default=None)
