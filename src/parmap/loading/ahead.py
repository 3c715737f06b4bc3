"""Reading the next parts on threads, while the caller stores the current one.

Arrow and NumPy release the GIL, so for all but the largest inputs this gains as much as workers and starts at once.
"""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import Generic, Self, TypeVar

T = TypeVar("T")

_CHUNKS_FOR_A_PART = 5


class ReadAhead(Generic[T]):
    """Gives what `read(0)`, `read(1)`... give, and must be asked in that order. Leaving it ends the threads."""

    def __init__(self, read: Callable[[int], Generator[T, None, None]], count: Callable[[], int], threads: int) -> None:
        self._read, self._count, self._wanted_threads = read, count, threads
        self._threads: list[threading.Thread] = []
        self._changed = threading.Condition()
        self._chunks: dict[int, deque[T]] = {}
        self._endings: dict[int, BaseException | None] = {}
        self._current = self._next = 0
        self._closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        # Ctrl-C must not wait for a server.
        if kind is not KeyboardInterrupt:
            for thread in self._threads:
                thread.join()

    def __call__(self, number: int) -> Iterator[T]:
        if self._count() == 1:
            yield from self._read(number)
            return
        while len(self._threads) < min(self._wanted_threads, self._count()):
            self._threads.append(threading.Thread(target=self._work, name="parmap-load", daemon=True))
            self._threads[-1].start()
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._chunks.get(number) or number in self._endings)
                self._changed.notify_all()
                if not self._chunks[number]:
                    del self._chunks[number]
                    self._current = number + 1
                    if error := self._endings.pop(number):
                        raise error
                    return
                chunk = self._chunks[number].popleft()
            yield chunk

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._closed or self._next <= self._current + self._wanted_threads)
                if self._closed or self._next == self._count():
                    return
                number, self._next = self._next, self._next + 1
                chunks = self._chunks[number] = deque()
            ending = None
            try:
                self._fill(number, chunks)
            except BaseException as error:
                ending = error
            with self._changed:
                self._endings[number] = ending
                self._changed.notify_all()

    def _fill(self, number: int, chunks: deque[T]) -> None:
        with closing(self._read(number)) as source:
            for chunk in source:
                with self._changed:
                    chunks.append(chunk)
                    self._changed.notify_all()
                    self._changed.wait_for(lambda: self._closed or len(chunks) < _CHUNKS_FOR_A_PART)
                    if self._closed:
                        return
