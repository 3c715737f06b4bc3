"""Actors that wait for the next map, and the CPUs that are held for them only while one runs.

A new actor takes about a second, and an actor keeps its resources for life. So these actors ask for none, and for each
a task that does nothing holds a CPU on the same node. Ray runs it in a pooled process, within milliseconds. A placement
group will not do: one that follows another onto the same CPU waits a second for Ray's next try.
"""

import signal
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

PARK_SECONDS = 10.0


@dataclass(eq=False)
class _Parked:
    actor: Any
    node: str
    until: float


class Lot:
    """The parked actors of one connection to Ray. Ray ends an actor once its handle is dropped, or its driver ends."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._parked: list[_Parked] = []
        self._sweeper: threading.Thread | None = None

    def park(self, actor: Any, node: str) -> None:
        with self._lock:
            self._parked.append(_Parked(actor, node, time.monotonic() + PARK_SECONDS))
            if self._sweeper is None:
                self._sweeper = threading.Thread(target=self._sweep, name="parmap-ray-lot", daemon=True)
                self._sweeper.start()

    def nodes(self) -> list[str]:
        """Return the node of each actor."""
        with self._lock:
            return [parked.node for parked in self._parked]

    def take(self, node: str) -> Any:
        """Return the actor that was parked last on this node, or None."""
        with self._lock:
            for parked in reversed(self._parked):
                if parked.node == node:
                    self._parked.remove(parked)
                    return parked.actor
        return None

    def _sweep(self) -> None:
        """It makes no call of Ray's: one that came just after the user's `ray.shutdown()` would start a new Ray."""
        while True:
            with self._lock:
                now = time.monotonic()
                self._parked = [parked for parked in self._parked if parked.until > now]
                if not self._parked:
                    self._sweeper = None
                    return
            time.sleep(0.25)


def hold_cpu(near: str | None) -> Any:
    """Ask for a CPU, on this node if it has one free. The generator yields its node, and holds it until cancelled."""
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    where = "SPREAD" if near is None else NodeAffinitySchedulingStrategy(near, soft=True, _spill_on_unavailable=True)
    return _holder().options(scheduling_strategy=where).remote()


@cache
def _holder() -> Any:
    import ray

    # A local function travels by value, so the user's pooled process need not import parmap.
    def parmap_holds_a_cpu() -> Iterator[str]:
        began = time.monotonic()
        # Ray cancels a task through SIGINT's handler, and a Ray that a script started with `&` ignores that signal.
        handler = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            yield ray.get_runtime_context().get_node_id()
            while True:
                # Ray's interrupt does not wake a sleep, and a wait in one of Ray's calls would lend the CPU out.
                time.sleep(min(0.002 + (time.monotonic() - began) / 200, 0.05))
        except KeyboardInterrupt:
            return
        finally:
            if handler is not None:
                signal.signal(signal.SIGINT, handler)

    return ray.remote(num_cpus=1, max_retries=0)(parmap_holds_a_cpu)
