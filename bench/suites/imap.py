"""imap beside Pool.imap, joblib and mpire, on tiny, uneven and large items"""

import multiprocessing
import random
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from bench.settings import Settings, Trial
from bench.trial import Bench

# The function of this case sleeps, so it needs no core for each worker.
_UNEVEN_WORKERS = 8
# The items of each case, and the chunk size that suits it. Peers that take one are given it.
_CASES = {"tiny": (200_000, 2000), "uneven": (2000, 1), "arrays": (100, 1)}


def trials(settings: Settings) -> Iterator[Trial]:
    for case, (count, _) in _CASES.items():
        for system in (name for name in _SYSTEMS if name in (settings.systems or [name])):
            yield Trial(case, system, run, {"count": settings.rows(count)})


def tiny(number: int) -> int:
    return number + 1


def uneven(seconds: float) -> int:
    time.sleep(seconds)
    return round(seconds * 1000)


def arrays(array: Any) -> Any:
    return array + 1


def _items(case: str, count: int) -> list[Any]:
    if case == "arrays":
        return [np.full(1 << 19, number, np.float64) for number in range(count)]  # 4 MB each
    slow = set(random.Random(0).sample(range(count), count // 100))
    return list(range(count)) if case == "tiny" else [0.2 if number in slow else 0.002 for number in range(count)]


def _parmap(function: Callable[[Any], Any], items: list[Any], workers: int, chunk: int) -> Iterator[Any]:
    import parmap

    return parmap.imap(function, items, num_proc=workers)


def _pool(function: Callable[[Any], Any], items: list[Any], workers: int, chunk: int) -> Iterator[Any]:
    with multiprocessing.get_context("fork").Pool(workers) as pool:
        yield from pool.imap(function, items, chunk)


def _joblib(function: Callable[[Any], Any], items: list[Any], workers: int, chunk: int) -> Iterator[Any]:
    import joblib

    yield from joblib.Parallel(workers, return_as="generator")(map(joblib.delayed(function), items))


def _mpire(function: Callable[[Any], Any], items: list[Any], workers: int, chunk: int) -> Iterator[Any]:
    import mpire

    with mpire.WorkerPool(workers) as pool:
        yield from pool.imap(function, items, chunk_size=chunk)


_SYSTEMS = {"parmap": _parmap, "Pool.imap": _pool, "joblib": _joblib, "mpire": _mpire}


def _checksum(results: Iterable[Any]) -> str:
    values = (result if type(result) is int else int(result[-1]) for result in results)
    return str(sum(position * value for position, value in enumerate(values, 1)))


def run(bench: Bench, count: int) -> None:
    """A run starts and ends its workers. joblib keeps its own from the untimed first run, as it does for its users."""
    function, items = globals()[bench.case], _items(bench.case, count)
    workers = _UNEVEN_WORKERS if bench.case == "uneven" else bench.workers
    imap = partial(_SYSTEMS[bench.system], function, workers=workers, chunk=_CASES[bench.case][1])
    _checksum(imap(items[: 2 * workers]))
    bench.measure(lambda: _checksum(imap(items)), str)
