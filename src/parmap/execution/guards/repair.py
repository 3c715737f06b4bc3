"""What a new worker does to itself before it runs anything of the user's."""

import os
import signal
import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from parmap.execution.guards import cpus, locks, pools, seeding
from parmap.execution.guards.libraries import Library, loaded_libraries


class Repair(NamedTuple):
    """A plan, made in the parent and carried out in each worker. `Repair({})` leaves CPUs and pool sizes alone."""

    environment: dict[str, str | None]
    """Variables to set in the worker; None unsets one."""
    reasons: tuple[str, ...] = ()
    mask: frozenset[int] | None = None
    share: int = 1
    """The threads that each pool in `environment` may have."""
    importing: tuple[str, ...] = ()
    """Modules that another thread is importing while it waits for this map."""

    def starting(self) -> AbstractContextManager[None]:
        """In the parent: let the processes that this thread starts in the block boot on all usable CPUs."""
        return cpus.thread_mask(self.mask)

    def apply(self, forked: bool) -> None:
        """Repair this worker. `forked` says that it is a copy of the process that made the plan."""
        for name, value in self.environment.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        libraries = loaded_libraries()
        cpus.restore_mask(self.mask, libraries)
        if forked:
            _cure_hangs(libraries, self.importing)
        pools.shrink_pools(self.share, list(self.environment), libraries)
        _reset_signals(forked)
        seeding.reseed_from_entropy()

    def apply_after_load(self) -> None:
        """Repair what loading the job or running its setup did. Pool sizes that they chose are kept."""
        if self.mask is not None:
            cpus.restore_mask(self.mask, loaded_libraries())
        # A module that seeds a generator as it is imported does so alike in every worker.
        seeding.reseed_from_entropy()


def plan_repair(num_proc: int) -> Repair:
    """Plan the repair of each of `num_proc` workers on this machine."""
    mask = cpus.usable_mask()
    count = cpus.count_cpus(mask)
    share = max(1, count // max(1, num_proc))
    pinning = cpus.pinning_variables()
    environment: dict[str, str | None] = {**pools.pool_environment(share), **dict.fromkeys(pinning)}

    reasons = []
    if pinning:
        reasons.append(f"{' and '.join(pinning)} would pin all workers to the same CPU: they run unpinned")
    if "OMP_NUM_THREADS" in environment:
        reasons.append(f"thread pools get {share} of the {count} usable CPUs in each worker")
    else:
        reasons.append(f"thread pools follow OMP_NUM_THREADS={os.environ['OMP_NUM_THREADS']}")
    return Repair(environment, tuple(reasons), mask, share, tuple(locks.imports_of_other_threads()))


def repair_forked_child() -> None:
    """Apply only the cures for hangs, in a process that someone else forked (a torch loader's worker)."""
    libraries = loaded_libraries()
    mask = cpus.current_mask()
    _cure_hangs(libraries, ())
    cpus.restore_mask(mask, libraries)  # The cures call OpenMP, which may pin.


def _cure_hangs(libraries: Sequence[Library], importing: Sequence[str]) -> None:
    locks.abandon_imports(keep=importing)
    locks.renew_locks()
    pools.avoid_inherited_pools(libraries)


def _reset_signals(forked: bool) -> None:
    if threading.current_thread() is not threading.main_thread():
        return
    # An ignored or blocked signal stays so even through exec.
    if forked or signal.getsignal(signal.SIGTERM) == signal.SIG_IGN:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    if forked:
        # The parent's event loop would take this worker's signals for its own.
        signal.set_wakeup_fd(-1)
        # Other handlers stay: a function may count on the parent's SIGALRM handler.
        for number in (signal.SIGHUP, signal.SIGQUIT, signal.SIGCHLD):
            if callable(signal.getsignal(number)):
                signal.signal(number, signal.SIG_DFL)
