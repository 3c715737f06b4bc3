"""One Ray worker: the actor on its node, and the slot by which the driver knows it."""

import contextlib
import contextvars
from collections import deque
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, TypeVar

from parmap.errors import WorkerDiedError
from parmap.execution.backends.ray.session import Session
from parmap.system.processes import set_variables

T = TypeVar("T")

_BESIDE_SECONDS = 30.0


class ParmapWorker:
    """Ray shows this name in its logs."""

    def __init__(self, bootstrap: Callable[[], Callable[[bytes], bytes]], variables: dict[str, str | None]) -> None:
        set_variables(variables)
        self._handle = bootstrap()
        # decimal's precision and NumPy's error handling live in the context, which must last from call to call.
        self._context = contextvars.copy_context()

    def node(self) -> str:
        import ray

        return str(ray.get_runtime_context().get_node_id())

    def handle(self, message: bytes) -> bytes:
        return self._context.run(self._handle, message)


class ActorSlot:
    """The executor sees to it that a slot is left alone once its session has closed."""

    def __init__(self, session: Session, bootstrap: object, options: Mapping[str, Any]) -> None:
        self.session = session
        self.is_out_of_reach = False
        """Whether its node is lost."""
        # Ray's record of each call costs time in three processes, and all that it would show is "handle".
        options = {"enable_task_events": False, "scheduling_strategy": "SPREAD", **options}
        self._actor = _remote(ParmapWorker).options(**options).remote(bootstrap, session.worker_variables)
        self._node = self._actor.node.remote()
        self._replies: deque[Any] = deque()

    def node(self) -> str | None:
        """Return the id of its node, if that is known yet."""
        import ray

        if ray.wait([self._node], timeout=0)[0]:
            with contextlib.suppress(ray.exceptions.RayError):
                return str(ray.get(self._node))
        return None

    def post(self, message: Any) -> None:
        self._replies.append(self._actor.handle.remote(message))

    def awaited(self) -> Any:
        """Return what `ray.wait` should wait for before `collect`, or None."""
        return self._replies[0] if self._replies else None

    def collect(self) -> bytes | None:
        """Return the next reply, or None if the worker is dead. An error that would meet each replacement rises."""
        import ray
        from ray.exceptions import ActorUnschedulableError, RayError, RuntimeEnvSetupError

        try:
            reply: bytes = ray.get(self._replies.popleft())
        except RayError as error:
            is_lasting = isinstance(error, RuntimeEnvSetupError | ActorUnschedulableError)
            if is_lasting or getattr(error, "actor_init_failed", False):
                raise WorkerDiedError(f"Ray cannot start a worker: {error}") from None
            return None
        return reply

    def beside(self, function: Callable[[], T]) -> T | None:
        if self.is_out_of_reach or (node := self.node()) is None:
            return None
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        there = NodeAffinitySchedulingStrategy(node, soft=False)
        try:
            call = _remote(_call).options(num_cpus=0, max_retries=0, scheduling_strategy=there).remote(function)
            result: T = ray.get(call, timeout=_BESIDE_SECONDS)
        except ray.exceptions.GetTimeoutError:
            return None
        except ray.exceptions.RayError:
            self.is_out_of_reach = True
            return None
        return result

    def end(self) -> None:
        import ray

        self._replies.clear()
        actor, self._actor = self._actor, None
        with contextlib.suppress(ray.exceptions.RayError, ValueError):
            ray.kill(actor)


def _call(function: Callable[[], T]) -> T:
    return function()


@cache
def _remote(target: Any) -> Any:
    import ray

    return ray.remote(target)
