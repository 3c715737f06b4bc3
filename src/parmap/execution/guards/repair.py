"""What a new worker does to itself before it runs anything of the user's."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from parmap.execution.guards import cpus, locks, pools, seeding
from parmap.execution.guards.libraries import Libraries, loaded_libraries
from parmap.system.cpus import current_mask, thread_mask
from parmap.system.processes import reset_signals, set_variables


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
        return thread_mask(self.mask)

    def apply(self, forked: bool) -> None:
        """Repair this worker. `forked` says that it is a copy of the process that made the plan."""
        set_variables(self.environment)
        libraries = loaded_libraries()
        cpus.restore_mask(self.mask, libraries)
        if forked:
            _cure_hangs(libraries, self.importing)
        pools.shrink_pools(self.share, list(self.environment), libraries)
        reset_signals(forked=forked)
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
    mask = current_mask()
    _cure_hangs(libraries, ())
    cpus.restore_mask(mask, libraries)  # The cures call OpenMP, which may pin.


def _cure_hangs(libraries: Libraries, importing: Sequence[str]) -> None:
    locks.abandon_imports(keep=importing)
    locks.renew_locks()
    pools.avoid_inherited_pools(libraries)
