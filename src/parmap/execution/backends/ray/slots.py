"""One Ray worker as the driver knows it: how it gets its actor, and how it gives it up.

    ActorSlot      a new actor, which holds its own resources and ends with the slot
    ParkingSlot    hold a CPU ─▶ wake an actor parked on that node, or start one ─▶ work ─▶ free the CPU, park the actor

The executor sees to it that a slot is left alone once its session has closed.
"""

import contextlib
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, TypeVar

from parmap.errors import WorkerDiedError
from parmap.execution.backends.ray.actor import ParmapWorker
from parmap.execution.backends.ray.parking import hold_cpu
from parmap.execution.backends.ray.session import Session
from parmap.execution.worker.handler import Bootstrap

T = TypeVar("T")

_BESIDE_SECONDS = 30.0


class Slot(ABC):
    def __init__(self, session: Session) -> None:
        self.session = session
        self.is_out_of_reach = False
        """Whether there is no more to ask on its node, as the node is lost or the worker has tidied up."""
        self._actor: Any = None
        self._replies: deque[Any] = deque()
        self._leaving: Any = None

    @abstractmethod
    def node(self) -> str | None:
        """Return the id of its node, if that is known yet."""

    def post(self, message: Any) -> None:
        self._replies.append(self._actor.handle.remote(message))

    def awaited(self) -> Any:
        """Return what `ray.wait` should wait for before `collect`, or None."""
        return self._replies[0] if self._replies else None

    def collect(self) -> bytes | None:
        """Return the reply, or None if there is none yet. Ray's error for a dead worker rises."""
        import ray

        reply: bytes = ray.get(self._replies.popleft())
        return reply

    def check_start(self, error: Exception) -> None:
        """Raise if this error of Ray's would meet each replacement too."""
        from ray.exceptions import RuntimeEnvSetupError

        if isinstance(error, RuntimeEnvSetupError) or getattr(error, "actor_init_failed", False):
            raise WorkerDiedError(f"Ray cannot start a worker: {error}") from None

    def beside(self, function: Callable[[], T]) -> T | None:
        if self.is_out_of_reach or (node := self.node()) is None:
            return None
        import ray

        try:
            call = _remote(_call).options(num_cpus=0, max_retries=0, scheduling_strategy=_on(node)).remote(function)
            result: T = ray.get(call, timeout=_BESIDE_SECONDS)
        except ray.exceptions.GetTimeoutError:
            return None
        except ray.exceptions.RayError:
            self.is_out_of_reach = True
            return None
        return result

    def leave(self) -> list[Any]:
        """Ask an idle worker to tidy up. Return what to wait for before `end`."""
        self._leaving = self._actor.leave.remote()
        return [self._leaving]

    def end(self) -> None:
        import ray

        self._replies.clear()
        actor, self._actor = self._actor, None
        is_reusable = None if self._leaving is None else _if_ready(self._leaving)
        self.is_out_of_reach |= is_reusable is not None
        if is_reusable:
            actor.restore.options(num_returns=0).remote()
            self.session.lot.park(actor, str(self.node()))
        elif actor is not None:
            with contextlib.suppress(ray.exceptions.RayError, ValueError):
                ray.kill(actor)

    def _start_actor(self, bootstrap: Bootstrap, options: Mapping[str, Any], *, reusable: bool) -> None:
        # Ray's record of each call costs time in three processes, and all that it would show is "handle".
        actors = _remote(ParmapWorker).options(**{"enable_task_events": False, **options})
        self._actor = actors.remote(bootstrap, self.session.worker_variables, reusable=reusable)


class ActorSlot(Slot):
    def __init__(self, session: Session, bootstrap: Bootstrap, options: Mapping[str, Any]) -> None:
        super().__init__(session)
        self._start_actor(bootstrap, {"scheduling_strategy": "SPREAD", **options}, reusable=False)
        self._node = self._actor.node.remote()

    def node(self) -> str | None:
        node: str | None = _if_ready(self._node)
        return node

    def check_start(self, error: Exception) -> None:
        from ray.exceptions import ActorUnschedulableError

        if isinstance(error, ActorUnschedulableError):
            raise WorkerDiedError(f"Ray cannot start a worker: {error}") from None
        super().check_start(error)


class ParkingSlot(Slot):
    def __init__(self, session: Session, bootstrap: Bootstrap, near: str | None) -> None:
        """`near` is a node where an actor is parked."""
        super().__init__(session)
        self._bootstrap = bootstrap
        self._node: str | None = None
        self._cpu = hold_cpu(near)
        self._waking: Any = None
        self._unconfirmed: list[Any] | None = []
        """The messages, while they may have to go to another actor. A parked one that died is no fault of this map."""

    def node(self) -> str | None:
        return self._node

    def post(self, message: Any) -> None:
        if self._unconfirmed is not None:
            self._unconfirmed.append(message)
        if self._actor is not None:
            super().post(message)

    def awaited(self) -> Any:
        if self._unconfirmed is None:
            return super().awaited()
        return self._cpu if self._node is None else self._waking

    def collect(self) -> bytes | None:
        import ray

        if self._unconfirmed is None:
            return super().collect()
        if self._node is None:
            self._node = ray.get(next(self._cpu))
            self._find_actor(self._node)
            return None
        try:
            ray.get(self._waking)
        except ray.exceptions.RayError:
            self._find_actor(self._node)
        else:
            self._unconfirmed = None
        return None

    def _find_actor(self, node: str) -> None:
        messages = self._unconfirmed or []
        self._replies.clear()
        self._actor = self.session.lot.take(node)
        if self._actor is not None:
            self._waking = self._actor.begin.remote(self._bootstrap)
        else:
            self._start_actor(self._bootstrap, {"num_cpus": 0, "scheduling_strategy": _on(node)}, reusable=True)
            self._unconfirmed = None
        for message in messages:
            super().post(message)

    def leave(self) -> list[Any]:
        import ray

        # A map that followed at once would find the CPU taken, and start a new actor on another node.
        ray.cancel(self._cpu, force=self._node is None)
        return [self._cpu.completed(), *super().leave()]

    def end(self) -> None:
        try:
            super().end()
        finally:
            self._free_cpu()

    def _free_cpu(self) -> None:
        import ray

        cpu, self._cpu = self._cpu, None
        if cpu is not None and not ray.wait([cpu.completed()], timeout=0)[0]:
            # A task that is only starting could miss a gentle interrupt, and one that outlasted `leave` has missed it.
            ray.cancel(cpu, force=self._node is None or self._leaving is not None)


def _call(function: Callable[[], T]) -> T:
    return function()


@cache
def _remote(target: Any) -> Any:
    import ray

    return ray.remote(target)


def _on(node: str) -> Any:
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    return NodeAffinitySchedulingStrategy(node, soft=False)


def _if_ready(reference: Any) -> Any:
    """Return a call's result, or None if it has failed or not ended."""
    import ray

    if ray.wait([reference], timeout=0)[0]:
        with contextlib.suppress(ray.exceptions.RayError):
            return ray.get(reference)
    return None
