"""Ray: an actor for each worker, on any node of the cluster.

ray_session.py    the connection, to the user's Ray or to one that ray_embedded.py starts under ray_keeper.py
ray_slots.py      one worker, as the driver knows it; ray_resources.py tells how many fit
ray_actor.py      the same worker, on its node
ray_parking.py    actors between two maps; ray_residue.py tells which may be used again
"""

import os
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from parmap.execution.backends.ray import resources as ray_resources
from parmap.execution.backends.ray import session as ray_session
from parmap.execution.backends.ray.resources import Resources, describe
from parmap.execution.backends.ray.slots import ActorSlot, ParkingSlot, Slot
from parmap.execution.guards import usable_cpus
from parmap.execution.interface.executor import Executor, require
from parmap.execution.protocol.messages import LOAD
from parmap.execution.worker.handler import Bootstrap

T = TypeVar("T")

_LEAVE_SECONDS = 5.0
# Ray sends a smaller argument inside the call.
_INLINE_BYTES = 100_000
_OURS = ("max_restarts", "max_task_retries", "max_concurrency", "name", "lifetime", "get_if_exists")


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
        self._slots: set[Slot] = set()
        self._parked_on: list[str] = []
        self._job: tuple[bytes, Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {"_options": self._options, "_wait_for_nodes": self._wait_for_nodes}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reset()

    def start(self, bootstrap: Callable[[], Callable[[bytes], bytes]], start_method: str | None) -> Slot:
        assert isinstance(bootstrap, Bootstrap)
        session = self._connect()
        if not self._slots:
            self._check_room()
            self._parked_on = session.lot.nodes()
        slot: Slot
        if session.can_park and not bootstrap.warm and not self._options:
            slot = ParkingSlot(session, bootstrap, self._parked_on.pop() if self._parked_on else None)
        else:
            slot = ActorSlot(session, bootstrap, self._actor_options())
        self._slots.add(slot)
        return slot

    def send(self, slot: Slot, message: bytes) -> None:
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
        slot.post(argument)

    def wait(self, slots: Sequence[Slot], timeout: float) -> Iterable[tuple[Slot, bytes | int | None]]:
        if closed := [session for session in {slot.session for slot in slots} if not session.is_open()]:
            return [(slot, None) for slot in slots if slot.session in closed]
        import ray

        awaited = {reference: slot for slot in slots if (reference := slot.awaited()) is not None}
        ready, rest = ray.wait(list(awaited), timeout=timeout)
        if ready and rest:
            ready += ray.wait(rest, num_returns=len(rest), timeout=0)[0]
        news: list[tuple[Slot, bytes | int | None]] = []
        for slot in map(awaited.__getitem__, ready):
            try:
                if (reply := slot.collect()) is not None:
                    news.append((slot, reply))
            except ray.exceptions.RayError as error:
                slot.check_start(error)
                news.append((slot, None))
        dead = [slot for slot, reply in news if reply is None]
        return [*news, *((slot, None) for slot in self._lost_with(dead, slots))] if dead else news

    def _lost_with(self, dead: list[Slot], slots: Sequence[Slot]) -> list[Slot]:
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

    def beside(self, slot: Slot, function: Callable[[], T]) -> T | None:
        if slot.session.embedded:
            return function()
        return slot.beside(function) if slot.session.is_open() else None

    def kill(self, slot: Slot) -> None:
        self._slots.discard(slot)
        if slot.session.is_open():
            slot.end()

    def close(self) -> None:
        if self._process != os.getpid():
            return
        try:
            super().close()
            # Ctrl-C can come before the crew has noted a slot, whose CPU would then be held for the driver's life.
            for slot in [slot for slot in list(self._slots) if isinstance(slot, ParkingSlot)]:
                self.kill(slot)
        finally:
            with self._lock:
                session, self._session, self._job = self._session, None, None
            if session is not None:
                ray_session.leave(session)

    def _parmap_is_in_use(self) -> bool:
        return getattr(self, "_session", None) is not None

    def _parmap_retire(self, slots: Sequence[Slot]) -> None:
        if leaving := [reference for slot in slots if slot.session.is_open() for reference in slot.leave()]:
            import ray

            ray.wait(leaving, num_returns=len(leaving), timeout=_LEAVE_SECONDS)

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

    def _parmap_capacity(self) -> int:
        if self._parmap_is_local() and not self._request():
            return usable_cpus()
        self._connect()
        return max(1, ray_resources.room_for(self._request(), ray_resources.of_living_nodes()))

    def _parmap_reasons(self) -> list[str]:
        if self._parmap_is_local():
            return ["no Ray is running, so parmap starts one on loopback, and ends it afterwards"]
        return ["your own Ray is used, and left running"]

    def _parmap_why_waiting(self) -> str:
        import ray

        free = describe(ray.available_resources())
        return f"Each Ray worker needs {describe(self._request())}, and the cluster has {free} free."
