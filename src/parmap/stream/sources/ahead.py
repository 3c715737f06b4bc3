"""Without workers, the next block is parsed on a thread while the consumer goes through the rows of this one.

A thread that needs the GIL now and then gains nothing beside a busy consumer: it waits 5 ms each time. So the consumer
stands still until the thread has reached its one long call without the GIL, and only then goes on.
"""

import os
import threading
from typing import Any

from parmap.formats.base import before_parsing
from parmap.stream.sources.source import Chunks

_running: set[threading.Thread] = set()


def _finish_reads() -> None:
    # A child would inherit the locks that the parser holds, and no thread to release them.
    for thread in list(_running):
        thread.join()


os.register_at_fork(before=_finish_reads)


class EarlyChunks(Chunks):
    def __init__(self, chunks: Chunks) -> None:
        self._chunks = chunks
        self._first: list[Any] = []
        self._error: Exception | None = None
        self._is_parsing = threading.Event()
        # The guards know a thread of this name to be harmless.
        self._thread = threading.Thread(target=self._read_first, name="parmap-read-ahead")
        self._thread.start()
        self._is_parsing.wait()

    def _read_first(self) -> None:
        _running.add(threading.current_thread())
        before_parsing.set(self._is_parsing.set)
        try:
            self._first.append(self._chunks.next(1))
        except Exception as error:
            self._error = error
        finally:
            _running.discard(threading.current_thread())
            self._is_parsing.set()

    def next(self, want: int) -> Any:
        self._thread.join()
        if self._error is not None:
            raise self._error
        return self._first.pop() if self._first else self._chunks.next(want)

    def close(self) -> None:
        # The garbage collector can drop an iterator on any thread, this one's own included.
        if self._thread is not threading.current_thread():
            self._thread.join()
            self._chunks.close()
