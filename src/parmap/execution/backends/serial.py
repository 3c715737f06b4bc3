"""The caller's own thread as the one worker. It does its work while the caller waits."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from parmap.execution.interface.executor import Executor


@dataclass(eq=False)
class SerialSlot:
    handle: Callable[[Any], Any]
    messages: deque[Any] = field(default_factory=deque)


class SerialExecutor(Executor, in_process=True):
    def start(self, bootstrap: Callable[[], Callable[[Any], Any]], start_method: str | None) -> SerialSlot:
        return SerialSlot(bootstrap())

    def send(self, slot: SerialSlot, message: Any) -> None:
        slot.messages.append(message)

    def wait(self, slots: Sequence[SerialSlot], timeout: float) -> Iterable[tuple[SerialSlot, Any]]:
        replies = []
        for slot in slots:
            if slot.messages:
                replies.append((slot, slot.handle(slot.messages.popleft())))
        return replies

    def kill(self, slot: SerialSlot) -> None:
        del slot.handle
