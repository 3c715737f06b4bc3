"""Locks that a fork copies while another thread holds them. That thread is gone, so the child gets new ones.

CPython renews the locks of `logging` and `threading` itself.
"""

import io
import os
import sys
import threading
from collections.abc import Collection
from contextlib import suppress
from typing import Any


def renew_locks() -> None:
    """Replace the locks of the standard streams, tqdm and fsspec in a forked child."""
    _renew_streams()
    _renew_tqdm()
    _renew_fsspec()


def _renew_streams() -> None:
    # Logging handlers and bars hold the stream objects, so these are renewed in place. What is waiting in a
    # buffer is the parent's to print.
    streams: list[Any] = [sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__]
    for stream in {id(stream): stream for stream in streams}.values():
        if hasattr(stream, "_buffer_lock") and hasattr(stream, "_buffers"):  # A Jupyter kernel's stream.
            stream._buffer_lock = threading.RLock()
            stream._buffers.clear()
        elif isinstance(stream, io.TextIOWrapper):
            with suppress(ValueError, OSError):  # It is closed or detached.
                if type(buffer := stream.buffer) is io.BufferedWriter and not buffer.closed:
                    raw = buffer.raw
                    # The text layer has a buffer too, which only a flush empties.
                    io.BufferedWriter.__init__(buffer, io.BytesIO())
                    stream.flush()
                    io.BufferedWriter.__init__(buffer, raw)


def _renew_tqdm() -> None:
    # tqdm's lock holds a semaphore that all forks share: a worker killed while it draws would block the parent's bar.
    module: Any = sys.modules.get("tqdm.std")
    if not hasattr(module, "tqdm"):
        return
    lock = threading.RLock()
    module.tqdm.set_lock(lock)
    classes = module.tqdm.__subclasses__()
    while classes:
        bar = classes.pop()
        classes += bar.__subclasses__()
        if "_lock" in vars(bar):
            bar.set_lock(lock)


def _renew_fsspec() -> None:
    # fsspec's own fork handler forgets the event loop but keeps the lock that guards it.
    module: Any = sys.modules.get("fsspec.asyn")
    if hasattr(module, "reset_lock"):
        module.reset_lock()
    if hasattr(module, "AsyncFileSystem"):
        module.AsyncFileSystem.loop = property(_loop_of_this_process)


def _loop_of_this_process(filesystem: Any) -> Any:
    """Connect an inherited file system afresh at its first use, as unpickling would. fsspec itself refuses it."""
    if filesystem._pid != os.getpid():
        options = {**filesystem.storage_options, "skip_instance_cache": True}
        fresh = type(filesystem)(*filesystem.storage_args, **options)
        # The old sessions are kept alive, since closing them would close the parent's connections.
        filesystem.__dict__ = {**vars(fresh), "_before_fork": vars(filesystem)}
    return filesystem._loop


def imports_of_other_threads() -> list[str]:
    """Name the modules that other threads are in the middle of importing."""
    locks = getattr(sys.modules["_frozen_importlib"], "_module_locks", {})
    mine = (None, threading.get_ident())
    return [name for name, reference in locks.copy().items() if getattr(reference(), "owner", None) not in mine]


def abandon_imports(keep: Collection[str]) -> None:
    """In a forked child, let the imports that nobody will finish start again, except those in `keep`."""
    for name in imports_of_other_threads():
        sys.modules["_frozen_importlib"]._module_locks.pop(name, None)
        if name not in keep:
            sys.modules.pop(name, None)
