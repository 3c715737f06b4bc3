"""The interface that a backend implements."""

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, Self, TypeVar

from parmap.execution.guards import usable_cpus
from parmap.execution.protocol.status_file import NamedStatusFile, StatusFile

T = TypeVar("T")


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
            hand.kill(self)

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

    def _parmap_new_beacon(self) -> StatusFile:
        return NamedStatusFile()

    def _parmap_reasons(self) -> list[str]:
        return []

    def _parmap_why_waiting(self) -> str:
        """Return a sentence on what may keep a worker from starting."""
        return ""


def require(package: str) -> None:
    """Give the install line if the optional package behind a backend is missing."""
    from importlib.util import find_spec

    if find_spec(package) is None:
        raise ModuleNotFoundError(
            f"the backend {package!r} needs a package that is not installed. Run: pip install {package}",
            name=package,
        )
