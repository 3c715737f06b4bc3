"""The part of the machine that this process was given: by a container, a systemd unit or SLURM."""

import os
import re
import sys
from typing import NamedTuple

from parmap.system.files import read_kernel_file

_MEMBERSHIP = "/proc/self/cgroup"
_ROOT = "/sys/fs/cgroup"
# Version 1 of cgroups shows "no limit" as a number near 2**63.
_NO_LIMIT = 1 << 62


def slurm_cpus() -> int | None:
    """Return the CPUs that SLURM gave to this task, or None outside a job.

    A cluster need not bind tasks to their CPUs, and may bind several to the same ones, so the CPU mask does not tell.
    """
    # The list for the job is in the order of the job's nodes, and SLURM_NODEID counts those of the step.
    on_node = _slurm_counts("CPUS_ON_NODE") or _slurm_counts("JOB_CPUS_PER_NODE")
    # Only srun sets this one. A batch script is one process, however many tasks its job asked for.
    tasks = _slurm_counts("STEP_TASKS_PER_NODE") or [1]
    node = os.environ.get("SLURM_NODEID", "")
    sharing = tasks[int(node)] if node.isdecimal() and int(node) < len(tasks) else max(tasks)
    return min([*_slurm_counts("CPUS_PER_TASK"), *(max(1, count // sharing) for count in on_node)], default=None)


def _slurm_counts(name: str) -> list[int]:
    """Read a variable with a number for each node, such as "72(x2),36". One in any other form counts as unset."""
    parts = os.environ.get(f"SLURM_{name}", "").split(",")
    matches = [match for part in parts if (match := re.fullmatch(r"([1-9]\d*)(?:\(x(\d{1,6})\))?", part))]
    return [int(it[1]) for it in matches for _ in range(int(it[2] or 1))] if len(matches) == len(parts) else []


def cgroup_quota() -> float | None:
    """Return the tightest CPU quota on this process's cgroup or any above it, in CPUs.

    `loky.cpu_count` reads only the top of the hierarchy, and so misses the quota of a SLURM job or a systemd unit.
    tests/system/test_allocation.py shows that.
    """
    quotas = []
    for folder, version in _cgroups("cpu"):
        fields = _words(folder, "cpu.max") if version == 2 else _words(folder, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(fields) == 2 and fields[0].isdigit():
            quotas.append(int(fields[0]) / int(fields[1]))
    return min(quotas, default=None)


def memory_limit() -> int | None:
    """Return the tightest limit on the memory of this process's cgroup or any above it, in bytes."""
    return min((group.limit for group in _memory().values() if group.limit), default=None)


class MemoryKill(NamedTuple):
    limit: int | None
    """The bytes of the limit that was reached, or None if no cgroup in sight had reached its own."""


class MemoryWatch:
    """Notices each process of this cgroup that the kernel kills for lack of memory from now on."""

    def __init__(self) -> None:
        self._before = _memory()
        self._taken = 0

    def take_kill(self) -> MemoryKill | None:
        """Account for one killed process. The kernel counts a kill before it sends the signal."""
        groups = [(self._before[folder], now) for folder, now in _memory().items() if folder in self._before]
        # A kill counts for the victim's own cgroup, which is the last, wherever the limit is.
        if not groups or groups[-1][1].kills - groups[-1][0].kills <= self._taken:
            return None
        self._taken += 1
        return MemoryKill(min((now.limit for old, now in groups if now.limit and now.hits > old.hits), default=None))


class _MemoryGroup(NamedTuple):
    limit: int | None
    hits: int
    """How often the limit was reached."""
    kills: int


def _memory() -> dict[str, _MemoryGroup]:
    groups = {}
    for folder, version in _cgroups("memory"):
        if not (limit := _words(folder, "memory.max" if version == 2 else "memory.limit_in_bytes")):
            continue
        words = _words(folder, "memory.events" if version == 2 else "memory.oom_control")
        events = dict(zip(words[::2], words[1::2], strict=False))
        hits = [events.get(b"oom", b"0")] if version == 2 else _words(folder, "memory.failcnt", "memory.memsw.failcnt")
        size = int(limit[0]) if limit[0].isdigit() and int(limit[0]) < _NO_LIMIT else None
        groups[folder] = _MemoryGroup(size, sum(map(int, hits)), int(events.get(b"oom_kill", 0)))
    return groups


def _cgroups(controller: str) -> list[tuple[str, int]]:
    """List the folders that may hold this process's settings of a controller, top first, each with its version."""
    folders = []
    for line in os.fsdecode(read_kernel_file(_MEMBERSHIP) if sys.platform == "linux" else b"").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            top, version = (f"{_ROOT}/{controller}", 1) if controllers else (_ROOT, 2)
            # In a container the path may be the host's, and only the top of the hierarchy exists.
            parts = [part for part in path.split("/") if part]
            folders += [("/".join([top, *parts[:depth]]), version) for depth in range(len(parts) + 1)]
    return folders


def _words(folder: str, *names: str) -> list[bytes]:
    return [word for name in names for word in read_kernel_file(f"{folder}/{name}").split()]
