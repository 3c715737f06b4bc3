"""CUDA in this process: whether it has started, whether it still works, and torch's generators on it.

The driver is asked directly where it can be, so that the answers hold for torch, CuPy, JAX and others alike.
"""

import ctypes
import os
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

from parmap.contexts import contextmanager
from parmap.execution.guards.libraries import Libraries, loaded_libraries
from parmap.system.cpus import libraries_stamp

BROKEN_EXIT_CODE = 86
"""A worker ends with it to be replaced by one in which CUDA works."""

# After one of these the driver refuses all work until the process ends: a bad address, a failed assert and the like.
_LASTING_ERRORS = frozenset({700, 702, 710, 714, 715, 716, 717, 718, 719})


def is_started(libraries: Libraries) -> bool:
    """Tell whether a forked child would be unable to use CUDA."""
    if getattr(sys.modules.get("torch.cuda"), "_initialized", False):
        return True
    # torch.cuda.is_available(), CuPy and others start the driver without torch's flag. This call starts nothing,
    # and succeeds only after cuInit.
    return any(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0 for driver in libraries.cuda_drivers)


def is_broken() -> bool:
    """Tell whether an earlier error has left CUDA unusable in this process."""
    # It is asked for each skipped row. Without a stamp each answer would take a scan, which finds no driver there.
    drivers = loaded_libraries().cuda_drivers if libraries_stamp() else []
    return any(driver.cuCtxSynchronize() in _LASTING_ERRORS for driver in drivers)


def seed_generators(seed: int) -> None:
    """Seed torch's generator on each GPU: now, or as torch starts CUDA, which may be in the middle of a call."""
    cuda: Any = sys.modules["torch.cuda"]
    if cuda.is_initialized():
        _seed_each(cuda, seed)
    elif hasattr(cuda, "_lazy_seed_tracker"):
        # manual_seed_all does the same, but first formats the whole stack.
        cuda._lazy_seed_tracker.queue_seed_all(partial(_seed_each, cuda, seed), [])
    else:
        cuda.manual_seed_all(seed)


def _seed_each(cuda: Any, seed: int) -> None:
    for generator in cuda.default_generators:
        generator.manual_seed(seed)


@contextmanager
def preserved_generators() -> Iterator[None]:
    """Leave torch's generators on the GPUs as they would be without the block, which may import torch or start CUDA."""
    cuda: Any = sys.modules.get("torch.cuda")
    started = hasattr(cuda, "default_generators") and cuda.is_initialized()
    states = [(generator, generator.get_state()) for generator in cuda.default_generators] if started else []
    tracker = getattr(cuda, "_lazy_seed_tracker", None)
    waiting = {} if tracker is None or started else dict(vars(tracker))
    try:
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)
        if not started and hasattr(cuda := sys.modules.get("torch.cuda"), "default_generators"):
            _restore_waiting_seeds(cuda, waiting)


def _restore_waiting_seeds(cuda: Any, waiting: dict[str, Any]) -> None:
    """Undo the seeds of a block, and give effect again to a `torch.manual_seed` from before it."""
    seed_generators(int.from_bytes(os.urandom(8)))
    if waiting:
        vars(cuda._lazy_seed_tracker).update(waiting)
        if cuda.is_initialized():
            for seed, _ in filter(None, cuda._lazy_seed_tracker.get_calls()):
                seed()
