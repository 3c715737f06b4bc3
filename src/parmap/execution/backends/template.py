"""The template: a clean process that imports libraries and forks workers. It never sees a job.

So all that a function does stays in a worker, which ends with its map. `templates.py` is the caller's side.
"""

import contextlib
import gc
import importlib
import os
import random
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

from parmap.execution.guards import find_hazards
from parmap.execution.guards.cpus import pinning_variables
from parmap.execution.worker.environment import Environment
from parmap.execution.worker.handler import become_worker
from parmap.introspect.origins import Origin, namespace_of, origin_of_file
from parmap.system import files, fork_server, launching
from parmap.system.cpus import thread_ids, thread_name
from parmap.system.link import ChildEnd
from parmap.system.processes import ignore_ctrl_c, set_variables

# The system lists a thread for a moment after it was joined, and before it has its name.
_THREAD_SECONDS = 1.0
# NumPy draws 128 bits where it is given no seed. A seed that a library chose is far shorter.
_DRAWN_BITS = 96

_notes: tuple[int, frozenset[str]] | None = None
"""In a worker: the file for the names of what it imported by itself, and the modules that it was forked with."""


class Imported(NamedTuple):
    """The answer to a list of modules."""

    modules: list[str]
    """All that are new, those that the listed ones import included."""
    editable: list[str]
    """The files of those among them that are not installed, such as a library's plugin in a checkout."""
    unfit: tuple[str, str] | None
    """The package after whose import the template must not fork, and what the import did."""


@dataclass(frozen=True)
class TemplateArguments:
    environment: Environment
    idle_seconds: float
    most_bytes: int
    """With more memory than this, it ends with its last worker."""
    link: ChildEnd
    """Its file is for notes."""


def serve(arguments: TemplateArguments) -> None:
    """Be a template until it is idle or no longer wanted. It never returns."""
    try:
        _TemplateProcess(arguments).serve()
    finally:
        os._exit(0)


def note_imports() -> None:
    """In a worker that is about to end, leave the names of the modules that it had to import."""
    if _notes is not None and (names := [name for name in list(sys.modules) if name not in _notes[1]]):
        with contextlib.suppress(OSError, ValueError):
            files.write_at(_notes[0], "".join(f"{name}\n" for name in names).encode(), 0)


class _TemplateProcess:
    def __init__(self, arguments: TemplateArguments) -> None:
        arguments.link.attach()
        self._notes = arguments.link.file
        ignore_ctrl_c()
        become_worker()
        gc.disable()  # Imports make few cycles, and collecting meanwhile would only slow them.
        arguments.environment.enter(Environment.here(with_variables=True))
        set_variables(dict.fromkeys(pinning_variables()))
        self._most_bytes = arguments.most_bytes
        self._server = fork_server.ForkServer(arguments.link.connection, arguments.idle_seconds)
        self._modules: frozenset[str] = frozenset()
        self._unseeded: dict[int, Callable[[], object]] = {}

    def serve(self) -> None:
        self._server.serve(self._import, self._be_worker)

    def _import(self, names: list[str]) -> Imported:
        shared = fork_server.shared_with_forks()
        with warnings.catch_warnings(action="ignore"), self._noting_unseeded():
            for package, modules in groupby(names, lambda name: name.partition(".")[0]):
                count = len(sys.modules)
                for name in modules:
                    with contextlib.suppress(Exception, SystemExit):  # A worker that needs it meets the error again.
                        importlib.import_module(name)
                if len(sys.modules) != count and (obstacle := _obstacle(shared)):
                    return Imported([], [], (package, obstacle))
        gc.freeze()
        if fork_server.private_bytes() > self._most_bytes:
            self._server.idle_seconds = 0
        new = {name: module for name, module in list(sys.modules.items()) if name not in self._modules}
        self._modules = frozenset(sys.modules)
        paths = {name: namespace_of(module).get("__file__") for name, module in new.items()}
        editable = [
            path
            for name, path in paths.items()
            if isinstance(path, str) and os.path.isabs(path) and origin_of_file(path, name) is Origin.USER
        ]
        return Imported(list(new), editable, None)

    @contextlib.contextmanager
    def _noting_unseeded(self) -> Iterator[None]:
        """A generator that a library makes without a seed, as Faker does, must differ from worker to worker."""
        seed = random.Random.seed

        def noting(generator: random.Random, a: Any = None, version: int = 2) -> None:
            self._unseeded.pop(id(generator), None)
            if a is None:
                self._unseeded[id(generator)] = lambda: seed(generator)
            seed(generator, a, version)

        random.Random.seed = noting  # type: ignore[method-assign,assignment]
        try:
            yield
        finally:
            random.Random.seed = seed  # type: ignore[method-assign]
        if kind := getattr(sys.modules.get("numpy.random"), "BitGenerator", None):
            for bits in [value for value in gc.get_objects() if issubclass(type(value), kind)]:
                entropy = getattr(bits.seed_seq, "entropy", None)
                if isinstance(entropy, int) and entropy.bit_length() > _DRAWN_BITS:
                    self._unseeded[id(bits)] = partial(_reseed_bits, bits)

    def _be_worker(self, data: bytes, descriptors: list[int], parent_sentinel: int) -> int:
        global _notes
        _notes = self._notes, self._modules
        gc.enable()
        for reseed in self._unseeded.values():
            reseed()
        for finder in sys.path_importer_cache.values():  # A module may be newer than the listing of its folder.
            getattr(finder, "invalidate_caches", bool)()
        return launching.run_forked(data, descriptors, parent_sentinel)


def _reseed_bits(bits: Any) -> None:
    bits.state = type(bits)().state


def _obstacle(shared_before: set[str]) -> str | None:
    """Say what the imports did after which a fork would not be like a new process that made them."""
    if fork_server.shared_with_forks() - shared_before:
        gc.collect()
        if left := fork_server.shared_with_forks() - shared_before:
            return f"keeps {min(left)} open"
    if any(hazard.name in ("cuda", "xpu") for hazard in find_hazards()):
        return "starts the GPU"
    if _has_threads():
        fork_server.run_fork_handlers()
    deadline = time.monotonic() + _THREAD_SECONDS
    while _has_threads():
        if time.monotonic() > deadline:
            return "starts a thread"
        time.sleep(0.002)
    return None


def _has_threads() -> bool:
    # jemalloc, which Arrow brings, has fork handlers for its one thread.
    return any(not thread_name(thread).startswith(b"jemalloc") for thread in thread_ids()[1:])
