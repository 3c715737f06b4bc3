"""A thread of this process for each worker."""

import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from parmap.execution.interface.executor import Executor


@dataclass(eq=False)
class ThreadSlot:
    has_replied: threading.Condition
    thread: threading.Thread = field(init=False)
    messages: queue.SimpleQueue[Any] = field(default_factory=queue.SimpleQueue)
    replies: deque[Any] = field(default_factory=deque)
    pending: int = 0
    is_dropped: bool = False


class ThreadsExecutor(Executor, uses_threads=True):
    def start(self, bootstrap: Callable[[], Callable[[Any], Any]], start_method: str | None) -> ThreadSlot:
        slot = ThreadSlot(vars(self).setdefault("_has_replied", threading.Condition()))
        # A daemon, since a call that never returns must not keep the program from ending.
        slot.thread = threading.Thread(target=_serve, args=(slot, bootstrap), name="worker of parmap", daemon=True)
        slot.thread.start()
        return slot

    def __getstate__(self) -> dict[str, Any]:
        return {}

    def send(self, slot: ThreadSlot, message: Any) -> None:
        slot.pending += 1
        slot.messages.put(message)

    def wait(self, slots: Sequence[ThreadSlot], timeout: float) -> Iterable[tuple[ThreadSlot, Any]]:
        with (has_replied := slots[0].has_replied):
            has_replied.wait_for(lambda: any(slot.replies for slot in slots), timeout)
        news = [(slot, slot.replies.popleft()) for slot in slots for _ in range(len(slot.replies))]
        for slot, _ in news:
            slot.pending -= 1
        return news

    def kill(self, slot: ThreadSlot) -> None:
        """A thread cannot be killed. A busy one ends after its current message, and nobody waits for that."""
        slot.is_dropped = True
        slot.messages.put(None)
        if not slot.pending and slot.thread is not threading.current_thread():
            slot.thread.join()


def _serve(slot: ThreadSlot, bootstrap: Callable[[], Callable[[Any], Any]]) -> None:
    handle = bootstrap()
    while (message := slot.messages.get()) is not None and not slot.is_dropped:
        slot.replies.append(handle(message))
        with slot.has_replied:
            slot.has_replied.notify_all()
