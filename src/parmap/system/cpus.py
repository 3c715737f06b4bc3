"""The CPUs that this process may use, and its native threads and libraries."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from parmap.system.files import read_kernel_file


def current_mask() -> frozenset[int] | None:
    """Return the CPUs that this thread runs on, or None where the system has no masks."""
    return frozenset(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None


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


def set_process_mask(mask: frozenset[int]) -> None:
    """Put all threads of this process on `mask`, unless this thread is on it already."""
    if current_mask() not in (None, mask):
        for thread in thread_ids() or [0]:
            _set_mask(thread, mask)


def _set_mask(thread: int, mask: frozenset[int]) -> None:
    with suppress(OSError):  # The thread has ended, or the cpuset has shrunk.
        os.sched_setaffinity(thread, mask)


def thread_ids() -> list[int]:
    """List the kernel's ids of this process's threads, where the system tells them."""
    try:
        return [int(name) for name in os.listdir("/proc/self/task")]
    except OSError:
        return []


def thread_name(thread: int) -> bytes:
    """Return the name that a native library gave to one of `thread_ids`."""
    return read_kernel_file(f"/proc/self/task/{thread}/comm")


def libraries_stamp() -> bytes:
    """Return a cheap value that changes whenever a native library is loaded. It is empty if the system has none."""
    return read_kernel_file("/proc/self/status").partition(b"VmLib:")[2].partition(b"\n")[0]
