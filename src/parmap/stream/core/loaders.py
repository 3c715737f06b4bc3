"""What a stream needs to live in torch's `DataLoader`. Nothing here imports torch."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.context import get_spawning_popen
from multiprocessing.sharedctypes import RawArray
from typing import Any

from parmap.execution.guards import repair_forked_child

_repaired: set[int] = set()


def register_with_torch(cls: type) -> None:
    """Make a class count as torch's `IterableDataset`, if torch is imported."""
    theirs = getattr(sys.modules.get("torch.utils.data.dataset"), "IterableDataset", None)
    if theirs is not None and not issubclass(cls, theirs):
        theirs.register(cls)


def loader_share() -> tuple[int, int] | None:
    """Inside a loader's worker, return its index and the number of workers, and make the process safe to work in."""
    data = sys.modules.get("torch.utils.data")
    info = data.get_worker_info() if hasattr(data, "get_worker_info") and data else None
    if info is None:
        return None
    if os.getpid() not in _repaired:
        _repaired.add(os.getpid())
        repair_forked_child()
    return info.id, info.num_workers


@contextmanager
def outside_loader() -> Iterator[None]:
    """Hide a loader's worker from a source's code, which would take the worker's share of rows that are split again."""
    module: Any = sys.modules.get("torch.utils.data._utils.worker")
    if (info := getattr(module, "_worker_info", None)) is None:
        yield
        return
    module._worker_info = None
    try:
        yield
    finally:
        module._worker_info = info


class Epoch:
    """A stream's epoch, in shared memory so that a loader's persistent workers see it change.

    Only the process that made it writes there. A worker's own setting holds until that process next sets one.
    """

    def __init__(self, value: int) -> None:
        self._owner = os.getpid()
        # The epoch, and how often it has been set.
        self._shared: Any = [value, 0]
        # Where /dev/shm is read-only there is no shared memory, and a loader can have no workers either.
        with suppress(OSError):
            self._shared = RawArray("q", self._shared)
        self._own: tuple[int, int] | None = None

    @property
    def value(self) -> int:
        if self._own is not None and self._own[1] == self._shared[1]:
            return self._own[0]
        return int(self._shared[0])

    @property
    def was_set(self) -> bool:
        return bool(self._shared[1])

    def set(self, value: int) -> None:
        if os.getpid() == self._owner:
            self._shared[:] = value, self._shared[1] + 1
        else:
            self._own = value, self._shared[1]

    def __reduce__(self) -> tuple[Any, ...]:
        # Shared memory can be pickled only for a process that is being started.
        return (Epoch, (self.value,)) if get_spawning_popen() is None else (object.__new__, (Epoch,), vars(self))
