"""Many slow calls at once, on threads that do not outlive them.

Python joins the threads of a `ThreadPoolExecutor` at exit, so after Ctrl-C a program would wait for a silent server
through all its retries. `multiprocessing.pool.ThreadPool` fixes the program's start method as a side effect.
The tests show both.
"""

import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

THREADS = 16


def concurrently(function: Callable[[T], R], items: Sequence[T], *, when: bool = True) -> list[R]:
    """Map on threads that have all ended on return, since a live thread would keep the next map from forking."""
    if not when or len(items) < 2:
        return [function(item) for item in items]
    results: dict[int, R] = {}
    failures: dict[int, BaseException] = {}
    waiting = list(enumerate(items))[::-1]

    def work() -> None:
        while not failures:
            try:
                index, item = waiting.pop()
            except IndexError:
                return
            try:
                results[index] = function(item)
            except BaseException as error:
                failures[index] = error

    threads = [threading.Thread(target=work, name="parmap-fetch", daemon=True) for _ in items[:THREADS]]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        waiting.clear()
    if failures:
        raise failures[min(failures)]
    return [results[index] for index in range(len(items))]
