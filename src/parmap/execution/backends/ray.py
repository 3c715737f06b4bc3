"""Ray: an actor for each worker, on any node of the cluster."""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, TypeVar

from parmap.errors import WorkerDiedError
from parmap.execution.backends import ray_session
from parmap.execution.executor import Executor, require
from parmap.execution.guards import usable_cpus
from parmap.execution.worker import LOAD, Bootstrap

T = TypeVar("T")

_BESIDE_SECONDS = 30.0
_LEAVE_SECONDS = 5.0
# Ray sends a smaller argument inside the call.
_INLINE_BYTES = 100_000
_OURS = ("max_restarts", "max_task_retries", "max_concurrency", "name", "lifetime", "get_if_exists")
_RESOURCES = {"num_cpus": "CPU", "num_gpus": "GPU", "memory": "memory"}


class ParmapWorker:
    """The actor. Ray shows this name in its logs."""

    def __init__(self, bootstrap: Bootstrap, variables: dict[str, str | None]) -> None:
        ray_session.set_variables(variables)
        self._beacon = bootstrap.beacon
        self._handle = bootstrap()

    def node(self) -> str:
        import ray

        return str(ray.get_runtime_context().get_node_id())

    def handle(self, message: bytes) -> bytes:
        return self._handle(message)

    def leave(self) -> None:
        self._beacon.remove()
        del self._handle


def _call(function: Callable[[], T]) -> T:
    return function()


@cache
def _remote(target: Any) -> Any:
    import ray

    return ray.remote(target)


@dataclass(eq=False)
class _Slot:
    session: ray_session.Session
    actor: Any
    node: Any
    """A reference to the id of its node, or None once there is no more to ask there."""
    replies: deque[Any] = field(default_factory=deque)


class RayExecutor(Executor):
    """The options are those of a Ray actor: `num_cpus`, `num_gpus`, `memory`, `resources`, `runtime_env` and so on.

    `wait_for_nodes=True` waits for an autoscaler where no node can hold a worker yet.
    """

    _parmap_ends_orphans = True

    def __init__(self, *, wait_for_nodes: bool = False, **options: Any) -> None:
        require("ray")
        if ours := [name for name in _OURS if name in options]:
            raise ValueError(f"the Ray option {ours[0]} cannot be set: parmap starts and replaces its own actors")
        self._options = options
        self._wait_for_nodes = wait_for_nodes
        self._reset()

    def _reset(self) -> None:
        self._process = os.getpid()
        self._lock = threading.Lock()
        self._session: ray_session.Session | None = None
        self._slots: set[_Slot] = set()
        self._job: tuple[bytes, Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {"_options": self._options, "_wait_for_nodes": self._wait_for_nodes}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reset()

    def start(self, bootstrap: Callable[[], Callable[[bytes], bytes]], start_method: str | None) -> _Slot:
        session = self._connect()
        if not self._slots and not self._wait_for_nodes and not self._room():
            raise ValueError(
                f"no node of the Ray cluster has {self._needs()}, which each worker needs. The nodes have: "
                f"{'; '.join(dict.fromkeys(map(_describe, _nodes())))}. Ask for less, or pass wait_for_nodes=True to "
                "get_executor if the cluster scales up."
            )
        options = {"scheduling_strategy": "SPREAD", **self._actor_options()}
        actor = _remote(ParmapWorker).options(**options).remote(bootstrap, session.worker_variables)
        slot = _Slot(session, actor, actor.node.remote())
        self._slots.add(slot)
        return slot

    def send(self, slot: _Slot, message: bytes) -> None:
        if not slot.session.is_open():
            return
        import ray

        argument: Any = message
        if message[:1] == LOAD and len(message) > _INLINE_BYTES:
            # Stored once, the job travels once to each node.
            job = self._job
            if job is None or job[0] is not message:
                job = self._job = message, ray.put(message)
            argument = job[1]
        slot.replies.append(slot.actor.handle.remote(argument))

    def wait(self, slots: Sequence[_Slot], timeout: float) -> Iterable[tuple[_Slot, bytes | int | None]]:
        if gone := [(slot, None) for slot in slots if not slot.session.is_open()]:
            return gone
        import ray

        heads = {slot.replies[0]: slot for slot in slots if slot.replies}
        ready, rest = ray.wait(list(heads), timeout=timeout)
        if ready and rest:
            ready += ray.wait(rest, num_returns=len(rest), timeout=0)[0]
        news: list[tuple[_Slot, bytes | int | None]] = []
        for slot in map(heads.__getitem__, ready):
            try:
                news.append((slot, ray.get(slot.replies.popleft())))
            except ray.exceptions.RayError as error:
                cannot_start = ray.exceptions.RuntimeEnvSetupError, ray.exceptions.ActorUnschedulableError
                if isinstance(error, cannot_start) or getattr(error, "actor_init_failed", False):
                    raise WorkerDiedError(f"Ray cannot start a worker: {error}") from None
                news.append((slot, None))
        dead = [slot for slot, reply in news if reply is None]
        return [*news, *((slot, None) for slot in self._lost_with(dead, slots))] if dead else news

    def _lost_with(self, dead: list[_Slot], slots: Sequence[_Slot]) -> list[_Slot]:
        """Return the other workers of the nodes that are gone.

        An idle actor's death shows only once it is called. A task would go from one such worker to the next, and be
        blamed for each death.
        """
        by_node = {_node_id(slot): slot for slot in dead}
        lost = {node for node, slot in by_node.items() if node and not self.beside(slot, os.getpid) and not slot.node}
        gone = [slot for slot in slots if _node_id(slot) in lost] if lost else []
        for slot in gone:
            slot.node = None
        return [slot for slot in gone if slot not in dead]

    def beside(self, slot: _Slot, function: Callable[[], T]) -> T | None:
        if slot.session.embedded:
            return function()
        if not slot.session.is_open() or (node := _node_id(slot)) is None:
            return None
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        try:
            there = NodeAffinitySchedulingStrategy(node, soft=False)
            call = _remote(_call).options(num_cpus=0, max_retries=0, scheduling_strategy=there).remote(function)
            result: T = ray.get(call, timeout=_BESIDE_SECONDS)
        except ray.exceptions.GetTimeoutError:
            return None
        except ray.exceptions.RayError:
            slot.node = None
            return None
        return result

    def kill(self, slot: _Slot) -> None:
        self._slots.discard(slot)
        slot.replies.clear()
        if slot.session.is_open():
            import ray

            with contextlib.suppress(ray.exceptions.RayError, ValueError):
                ray.kill(slot.actor)

    def close(self) -> None:
        if self._process != os.getpid():
            return
        try:
            super().close()
        finally:
            with self._lock:
                session, self._session, self._job = self._session, None, None
            if session is not None:
                ray_session.leave(session)

    def _parmap_is_in_use(self) -> bool:
        return getattr(self, "_session", None) is not None

    def _parmap_retire(self, slots: Sequence[_Slot]) -> None:
        if not (slots := [slot for slot in slots if slot.session.is_open()]):
            return
        import ray

        leaving = {slot.actor.leave.remote(): slot for slot in slots}
        for done in ray.wait(list(leaving), num_returns=len(leaving), timeout=_LEAVE_SECONDS)[0]:
            leaving[done].node = None

    def _connect(self) -> ray_session.Session:
        with self._lock:
            if self._session is None or not self._session.is_open():
                self._session, self._job = ray_session.join(), None
            return self._session

    def _parmap_is_local(self) -> bool:
        return self._session.embedded if self._session is not None else ray_session.would_embed()

    def _actor_options(self) -> dict[str, Any]:
        # On our own Ray nothing competes for CPUs, and num_proc may exceed them as on any other backend.
        return {"num_cpus": 0 if self._parmap_is_local() else 1, **self._options}

    def _request(self) -> dict[str, float]:
        options = self._actor_options()
        request = {resource: options.get(name) for name, resource in _RESOURCES.items()}
        return {name: amount for name, amount in {**request, **(options.get("resources") or {})}.items() if amount}

    def _needs(self) -> str:
        return _describe(self._request())

    def _room(self) -> int:
        """Return how many workers the living nodes could hold."""
        request = self._request()
        return sum(
            min((int(node.get(name, 0) / amount + 1e-9) for name, amount in request.items()), default=usable_cpus())
            for node in _nodes()
        )

    def _parmap_capacity(self) -> int:
        if self._parmap_is_local() and not self._request():
            return usable_cpus()
        self._connect()
        return max(1, self._room())

    def _parmap_reasons(self) -> list[str]:
        if self._parmap_is_local():
            return ["no Ray is running, so parmap starts one on loopback, and ends it afterwards"]
        return ["your own Ray is used, and left running"]

    def _parmap_why_waiting(self) -> str:
        import ray

        free = _describe(ray.available_resources())
        return f"Each Ray worker needs {self._needs()}, and the cluster has {free} free."


def _node_id(slot: _Slot) -> str | None:
    """Return the id of a worker's node, if the worker has started and the node is not known to be lost."""
    import ray

    if slot.node is not None and ray.wait([slot.node], timeout=0)[0]:
        with contextlib.suppress(ray.exceptions.RayError):
            return str(ray.get(slot.node))
    return None


def _nodes() -> list[dict[str, float]]:
    import ray

    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _describe(resources: dict[str, float]) -> str:
    shown = {name: amount for name, amount in resources.items() if not name.startswith(("node:", "object_store"))}
    return ", ".join(f"{name}={amount:g}" for name, amount in sorted(shown.items())) or "no resources"
