"""a map of calls to a service that fails at random and limits its rate, killed twice"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

from bench.service import Service, Unavailable, ask, ask_async
from bench.settings import Settings, Trial
from bench.trial import Bench

_RATE, _AT_ONCE = 200, 32


def trials(settings: Settings) -> Iterator[Trial]:
    for case in ("async", "sync"):
        yield Trial(case, "parmap", run, {"count": settings.rows(2000)})


def run(bench: Bench, count: int) -> None:
    workers = bench.workers if bench.case == "async" else _AT_ONCE // 2
    environment = os.environ | {"PARMAP_CACHE_DIR": tempfile.mkdtemp(dir=bench.scratch)}
    with Service(0.1 if bench.case == "async" else 0.05, failure_rate=0.05, rate_limit=_RATE) as service:
        command = [sys.executable, "-m", __name__, bench.case, *map(str, (service.port, count, workers))]
        began = time.perf_counter()
        for share in (1 / 3, 2 / 3):
            with subprocess.Popen(command, env=environment) as job:
                while len(service.answered) < share * count and job.poll() is None:
                    time.sleep(0.005)
                job.kill()
            time.sleep(0.2)  # The service is still answering the calls that were in flight.
        subprocess.run(command, env=environment, check=True)
        seconds = time.perf_counter() - began
    notes = {
        "rows": count,
        "successful calls": service.answered.total(),
        "503": service.failed,
        "429": service.refused,
        f"peak in flight, of {_AT_ONCE} allowed": service.peak,
    }
    bench.report([seconds], notes=notes)


def _square(row: dict[str, int], port: int) -> dict[str, int]:
    return {"square": ask(port, row["n"])}


async def _square_async(row: dict[str, int], port: int) -> dict[str, int]:
    return {"square": await ask_async(port, row["n"])}


def _job(case: str, port: int, count: int, workers: int) -> None:
    import parmap

    function: Any = _square_async if case == "async" else _square
    result = parmap.Dataset.from_dict({"n": range(count)}).map(
        function,
        fn_kwargs={"port": port},
        num_proc=workers,
        retry_on=Unavailable,
        retries=8,
        max_concurrency=_AT_ONCE,
        rate_limit=_RATE,
    )
    if result.to_dict() != {"n": list(range(count)), "square": [n * n for n in range(count)]}:
        sys.exit("the rows are wrong")


if __name__ == "__main__":
    _job(sys.argv[1], *map(int, sys.argv[2:]))
