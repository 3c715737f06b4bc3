"""The interface that a backend implements."""

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, Self, TypeVar

from parmap.execution.guards import usable_cpus

T = TypeVar("T")

# None stands for a default that `trait` works out.
_DEFAULT_TRAITS: dict[str, Any] = {
    "in_process": False,
    "uses_threads": False,
    "is_addressable": True,
    "can_kill": None,
    "prefers_dill": False,
    "is_local": None,
    "ends_with_parent": False,
    "capacity": None,
    "notes": (),
    "why_waiting": "",
}
# No identifiers, so that no attribute of a subclass can have these names.
_TRAITS, _KEPT = "parmap traits", "parmap kept"


class Executor(ABC):
    """A backend. It starts workers, carries bytes to and from them, and kills them; parmap does all the rest.

    A *slot* is any hashable object by which the executor knows one worker. A worker gives one reply to each
    message, in order. Several threads may use an executor at once, each with its own slots. `docs/backends.md`
    has a whole backend as an example.

    An instance that is passed as `backend=` keeps its workers between maps, until it is closed:

        with parmap.get_executor("loky") as executor:
            list(parmap.imap(str.upper, words, num_proc=4, backend=executor))

    A backend declares its *traits* as keywords of its class statement, so they take no name from its attributes.
    Each is a value, or a function that gets the executor and returns the value. Subclasses inherit them.

        class SlurmExecutor(parmap.Executor, prefers_dill=True, capacity=lambda self: 64 * self.nodes): ...

    - `in_process`: the worker is in this process, so nothing is serialized. Default: False.
    - `uses_threads`: workers are threads of this process. Bootstraps and messages are plain objects. Default: False.
    - `is_addressable`: all messages of a slot reach one worker. If not, a slot has one message under way at a time,
      and whichever worker takes it replies `bootstrap()(message)`. Default: True.
    - `can_kill`: `kill` stops a running call, which `timeout=` needs. Default: True for addressable processes.
    - `prefers_dill`: the function is serialized with dill where dill can carry it. Default: False.
    - `is_local`: workers share this machine's CPUs and environment. Default: True, unless `beside` is overridden.
    - `ends_with_parent`: the backend itself ends its workers when this process is killed. Default: False.
    - `capacity`: the number of workers for `num_proc="auto"`. Default: this machine's usable CPUs.
    - `notes`: sentences for `report.reasons`. Default: none.
    - `why_waiting`: a sentence for the warning that no worker has started. Default: none.
    """

    start_methods: ClassVar[tuple[str, ...]] = ()
    """Which of "fork", "forkserver" and "spawn" it has. Under "fork" a bootstrap is inherited, and not pickled."""

    def __init_subclass__(cls, **keywords: Any) -> None:
        if declared := {name: keywords.pop(name) for name in _DEFAULT_TRAITS if name in keywords}:
            setattr(cls, _TRAITS, declared)
        try:
            super().__init_subclass__(**keywords)
        except TypeError as error:
            error.add_note(f"It got {', '.join(keywords)}. The traits of a backend are: {', '.join(_DEFAULT_TRAITS)}.")
            raise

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
        negative for a signal, and None if unknown. For example: `[(first, b"..."), (second, -9)]`. If no worker
        can go on, raise `WorkerDiedError`: the map ends, and keeps its finished rows.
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
        if (kept := vars(self).get(_KEPT, {}).get(os.getpid())) is not None:
            kept.close(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # At exit, modules may be gone. Workers then die with this process.
        if not is_finalizing() and vars(self).get(_KEPT, {}).get(os.getpid()):
            self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != _KEPT}


def trait(backend: Executor | type[Executor], name: str) -> Any:
    """Return one of the traits that `Executor` lists. A class is made into an executor only if the trait needs one."""
    cls = backend if isinstance(backend, type) else type(backend)
    for base in cls.__mro__:
        if name in (declared := vars(base).get(_TRAITS, ())):
            if not callable(declared[name]):
                return declared[name]
            return declared[name](backend() if isinstance(backend, type) else backend)
    if name == "can_kill":
        return trait(backend, "is_addressable") and not (trait(backend, "in_process") or trait(backend, "uses_threads"))
    if name == "is_local":
        return cls.beside is Executor.beside
    return usable_cpus() if name == "capacity" else _DEFAULT_TRAITS[name]


def kept_with(executor: Executor, make: Callable[[], T]) -> T:
    """Return the `WarmWorkers` that this process keeps with an executor. A forked child starts with none."""
    kept: T = vars(executor).setdefault(_KEPT, {}).setdefault(os.getpid(), make())
    return kept


def require(package: str) -> None:
    """Give the install line if the optional package behind a backend is missing."""
    from importlib.util import find_spec

    if find_spec(package) is None:
        raise ModuleNotFoundError(
            f"the backend {package!r} needs a package that is not installed. Run: pip install {package}",
            name=package,
        )
