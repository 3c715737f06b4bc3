"""Ray: an actor for each worker, on any node of the cluster.

session.py      the connection: to the user's Ray, or to one that embedded.py starts under keeper.py
actor.py        one worker, on its node and as the driver knows it
resources.py    how many workers fit
"""

import os
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from parmap.execution.backends.ray import resources as ray_resources
from parmap.execution.backends.ray import session as ray_session
from parmap.execution.backends.ray.actor import ActorSlot
from parmap.execution.backends.ray.resources import Resources, describe
from parmap.execution.guards import usable_cpus
from parmap.execution.interface.executor import Executor, require
from parmap.system.processes import check_ray

T = TypeVar("T")

# Ray sends a smaller argument inside the call.
_INLINE_BYTES = 100_000
_OURS = ("max_restarts", "max_task_retries", "max_concurrency", "name", "lifetime", "get_if_exists")


class RayExecutor(
    Executor,
    ends_with_parent=True,
    is_local=lambda self: self._is_local(),
    capacity=lambda self: self._capacity(),
    notes=lambda self: self._notes(),
    why_waiting=lambda self: self._why_waiting(),
):
    """The options are those of a Ray actor: `num_cpus`, `num_gpus`, `memory`, `resources`, `runtime_env` and so on.

    `wait_for_nodes=True` waits for an autoscaler where no node can hold a worker yet.
    """

    def __init__(self, *, wait_for_nodes: bool = False, **options: Any) -> None:
        check_ray()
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
        self._slots: set[ActorSlot] = set()
        self._job: tuple[bytes, Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {"_options": self._options, "_wait_for_nodes": self._wait_for_nodes}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reset()

    def start(self, bootstrap: Callable[[], Callable[[bytes], bytes]], start_method: str | None) -> ActorSlot:
        session = self._connect()
        if not self._slots:
            self._check_room()
        slot = ActorSlot(session, bootstrap, self._actor_options())
        self._slots.add(slot)
        return slot

    def send(self, slot: ActorSlot, message: bytes) -> None:
        if not slot.session.is_open():
            return
        import ray

        argument: Any = message
        if len(message) > _INLINE_BYTES:
            # Each worker is sent the same job. Stored once, it travels once to each node.
            job = self._job
            if job is None or job[0] is not message:
                job = self._job = message, ray.put(message)
            argument = job[1]
        slot.post(argument)

    def wait(self, slots: Sequence[ActorSlot], timeout: float) -> Iterable[tuple[ActorSlot, bytes | int | None]]:
        if closed := [session for session in {slot.session for slot in slots} if not session.is_open()]:
            return [(slot, None) for slot in slots if slot.session in closed]
        import ray

        awaited = {reference: slot for slot in slots if (reference := slot.awaited()) is not None}
        ready, rest = ray.wait(list(awaited), timeout=timeout)
        if ready and rest:
            ready += ray.wait(rest, num_returns=len(rest), timeout=0)[0]
        news = [(slot, slot.collect()) for slot in map(awaited.__getitem__, ready)]
        dead = [slot for slot, reply in news if reply is None]
        return [*news, *((slot, None) for slot in self._lost_with(dead, slots))] if dead else news

    def _lost_with(self, dead: list[ActorSlot], slots: Sequence[ActorSlot]) -> list[ActorSlot]:
        """Return the other workers of the nodes that are gone.

        An idle actor's death shows only once it is called. A task would go from one such worker to the next, and be
        blamed for each death.
        """
        by_node = {slot.node(): slot for slot in dead}
        lost = {node for node, slot in by_node.items() if not self.beside(slot, os.getpid) and slot.is_out_of_reach}
        gone = [slot for slot in slots if slot.node() in lost] if lost else []
        for slot in gone:
            slot.is_out_of_reach = True
        return [slot for slot in gone if slot not in dead]

    def beside(self, slot: ActorSlot, function: Callable[[], T]) -> T | None:
        if slot.session.embedded:
            return function()
        return slot.beside(function) if slot.session.is_open() else None

    def kill(self, slot: ActorSlot) -> None:
        self._slots.discard(slot)
        if slot.session.is_open():
            slot.end()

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

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing() and getattr(self, "_session", None) is not None:
            self.close()

    def _connect(self) -> ray_session.Session:
        with self._lock:
            if self._session is None or not self._session.is_open():
                self._session, self._job = ray_session.join(), None
            return self._session

    def _is_local(self) -> bool:
        return self._session.embedded if self._session is not None else ray_session.would_embed()

    def _actor_options(self) -> dict[str, Any]:
        # On our own Ray nothing competes for CPUs, and num_proc may exceed them as on any other backend.
        return {"num_cpus": 0 if self._is_local() else 1, **self._options}

    def _request(self) -> Resources:
        return ray_resources.requested_by(self._actor_options())

    def _check_room(self) -> None:
        if self._wait_for_nodes:
            return
        request, nodes = self._request(), ray_resources.of_living_nodes()
        if not ray_resources.room_for(request, nodes):
            raise ValueError(
                f"no node of the Ray cluster has {describe(request)}, which each worker needs. The nodes have: "
                f"{'; '.join(dict.fromkeys(map(describe, nodes)))}. Ask for less, or pass wait_for_nodes=True to "
                "get_executor if the cluster scales up."
            )

    def _capacity(self) -> int:
        if self._is_local() and not self._request():
            return usable_cpus()
        self._connect()
        return max(1, ray_resources.room_for(self._request(), ray_resources.of_living_nodes()))

    def _notes(self) -> list[str]:
        if self._is_local():
            return ["no Ray is running, so parmap starts one on loopback, and ends it afterwards"]
        return ["your own Ray is used, and left running"]

    def _why_waiting(self) -> str:
        import ray

        free = describe(ray.available_resources())
        return f"Each Ray worker needs {describe(self._request())}, and the cluster has {free} free."
