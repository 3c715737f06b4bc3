"""The interface that a backend implements, and the registry of backends."""

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from importlib import import_module
from typing import Any, ClassVar, Self, TypeVar

from parmap.execution.beacon import Beacon, NamedBeacon
from parmap.execution.guards import usable_cpus

T = TypeVar("T")

ENTRY_POINT_GROUP = "parmap.backends"
_BUILT_IN = {
    "serial": "SerialExecutor",
    "multiprocessing": "MultiprocessingExecutor",
    "multiprocess": "MultiprocessExecutor",
    "pathos": "PathosExecutor",
    "loky": "LokyExecutor",
    "ray": "RayExecutor",
}
_registered: dict[str, type["Executor"]] = {}


class Executor(ABC):
    """A backend. It starts workers, carries bytes to and from them, and kills them; parmap does all the rest.

    A *slot* is any hashable object by which the executor knows one worker. A worker gives one reply to each
    message, in order. Several threads may use an executor at once, each with its own slots. `docs/backends.md`
    has a whole backend as an example.

    An instance that is passed as `backend=` keeps its workers between maps, until it is closed:

        with parmap.get_executor("loky") as executor:
            list(parmap.imap(str.upper, words, num_proc=4, backend=executor))
    """

    start_methods: ClassVar[tuple[str, ...]] = ()
    """Which of "fork", "forkserver" and "spawn" it has. Under "fork" a bootstrap is inherited, and not pickled."""

    # What only the built-in backends override has a prefix, so that a subclass's own names never collide with it.
    _parmap_in_process: ClassVar[bool] = False
    _parmap_prefers_dill: ClassVar[bool] = False
    _parmap_ends_orphans: ClassVar[bool] = False

    @abstractmethod
    def start(self, bootstrap: Callable[[], Callable[[bytes], bytes]], start_method: str | None) -> Any:
        """Begin to start a worker and return its slot, without waiting for it.

        `bootstrap` can be pickled. In its main thread the worker does:

            handle = bootstrap()
            for message in messages:
                reply(handle(message))
        """

    @abstractmethod
    def send(self, slot: Any, message: bytes) -> None:
        """Queue a message. Do not wait for a busy worker, and do not raise for a dead one.

        For example: `slot.outbox.put(message)`.
        """

    @abstractmethod
    def wait(self, slots: Sequence[Any], timeout: float) -> Iterable[tuple[Any, bytes | int | None]]:
        """Wait up to `timeout` seconds for news of these slots, and return what there is.

        News is `(slot, reply)` or, after the last reply of a worker that died, `(slot, exit_code)`. The code is
        negative for a signal, and None if unknown. For example: `[(first, b"..."), (second, -9)]`.
        """

    @abstractmethod
    def kill(self, slot: Any) -> None:
        """End the worker at once and free what the slot holds. It is called once for each slot, dead or alive.

        For example: `slot.process.kill(); slot.process.wait()`.
        """

    def beside(self, slot: Any, function: Callable[[], T]) -> T | None:
        """Call `function` on the worker's machine, but not in the worker. Return None if that machine is lost.

        This is how parmap learns a worker's row and stack. Override it only for workers on other machines:
        `return slot.host.call(function)`.
        """
        return function()

    def close(self) -> None:
        """End the warm workers. Leaving a `with` block calls it. A subclass that overrides it calls `super().close()`.

        For example: `executor = parmap.get_executor("loky"); ...; executor.close()`.
        """
        idle, hands = self._parmap_idle(), []
        while idle:
            hands.append(idle.pop())
        self._parmap_retire([hand.slot for hand in hands])
        for hand in hands:
            hand.dismiss(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # At exit, modules may be gone. Workers then die with this process.
        if not is_finalizing() and self._parmap_is_in_use():
            self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_parmap_warm"}

    def _parmap_idle(self) -> list[Any]:
        """Return the warm workers that no run is using. Those of a process that forked this one are not ours."""
        by_process: dict[int, list[Any]] = vars(self).setdefault("_parmap_warm", {})
        return by_process.setdefault(os.getpid(), [])

    def _parmap_is_in_use(self) -> bool:
        return bool(self._parmap_idle())

    def _parmap_retire(self, slots: Sequence[Any]) -> None:  # noqa: B027
        """Give idle workers the chance to end by themselves, before `kill`."""

    def _parmap_capacity(self) -> int:
        """Return what `num_proc="auto"` means here."""
        return usable_cpus()

    def _parmap_is_local(self) -> bool:
        """Tell whether workers are on this machine, so that the parent's CPUs and environment are theirs too."""
        return type(self).beside is Executor.beside

    def _parmap_new_beacon(self) -> Beacon:
        return NamedBeacon()

    def _parmap_reasons(self) -> list[str]:
        return []

    def _parmap_why_waiting(self) -> str:
        """Return a sentence on what may keep a worker from starting."""
        return ""


def register_backend(name: str, cls: type[Executor]) -> None:
    """Make an `Executor` subclass known by name, for `backend=` and `PARMAP_BACKEND`.

    A package can do the same with an entry point in the group "parmap.backends".

        parmap.register_backend("slurm", SlurmExecutor)
        dataset.map(function, backend="slurm", num_proc=64)
    """
    if not isinstance(name, str) or not name:
        raise TypeError(f"a backend's name must be a string that is not empty, not {name!r}")
    if name == "auto" or name in _BUILT_IN:
        raise ValueError(f"the backend name {name!r} is parmap's own. Choose another.")
    _registered[name] = _checked(cls, f"the backend {name!r}")


def get_executor(name: str, /, **options: Any) -> Executor:
    """Return a backend with its own options. Its workers stay warm between maps, until it is closed.

    A warm worker keeps its imports and what `setup` returned.

        with parmap.get_executor("ray", num_gpus=1) as executor:
            dataset.map(embed, setup=load_model, num_proc=8, backend=executor)
    """
    if name == "auto":
        # The start method is then chosen for each map: fork where it is safe, else spawn.
        name = "multiprocessing"
    cls = backend_class(name, "get_executor()")
    if options and cls.__init__ is object.__init__:
        raise TypeError(
            f"the backend {name!r} has no options, but got {', '.join(options)}. "
            "num_proc, start_method and serializer are keywords of map()."
        )
    return cls(**options)


def backend_names() -> list[str]:
    """Return the names of all backends, whether or not their libraries are installed."""
    return list(dict.fromkeys([*_BUILT_IN, *_registered, *_entry_points()]))


def check_backend_name(name: object, origin: str) -> None:
    """Raise an error that lists the valid names, unless this is one. `origin` says where the name came from."""
    if not isinstance(name, str) or not (name in _BUILT_IN or name in _registered or name in _entry_points()):
        raise ValueError(
            f"unknown backend {name!r}, from {origin}. The backends are: {', '.join(['auto', *backend_names()])}."
        )


def backend_class(name: str, origin: str) -> type[Executor]:
    """Return a backend's class, and import it if need be."""
    check_backend_name(name, origin)
    if name in _BUILT_IN:
        cls: type[Executor] = getattr(import_module(f"parmap.execution.backends.{name}"), _BUILT_IN[name])
        return cls
    if name not in _registered:
        point = _entry_points()[name]
        _registered[name] = _checked(point.load(), f"the entry point {name} = {point.value}")
    return _registered[name]


def backend_name(executor: Executor) -> str:
    """Return the name under which an executor's class is known, else the name of the class."""
    cls = type(executor)
    for name in _BUILT_IN:
        if cls.__module__ == f"parmap.execution.backends.{name}":
            return name
    return next((name for name, known in _registered.items() if known is cls), cls.__name__)


def require(package: str) -> None:
    """Give the install line if the optional package behind a backend is missing."""
    from importlib.util import find_spec

    if find_spec(package) is None:
        raise ModuleNotFoundError(
            f"the backend {package!r} needs a package that is not installed. "
            f'Run: pip install "parmap-datasets[{package}]"',
            name=package,
        )


def _entry_points() -> dict[str, Any]:
    from importlib.metadata import entry_points

    return {point.name: point for point in entry_points(group=ENTRY_POINT_GROUP)}


def _checked(cls: object, what: str) -> type[Executor]:
    if not (isinstance(cls, type) and issubclass(cls, Executor)):
        raise TypeError(f"{what} must be a subclass of parmap.Executor, not {cls!r}")
    return cls
