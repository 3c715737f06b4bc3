"""The fresh process of one trial: it times the work and tells the supervisor, in lines of JSON."""

import gc
import json
import os
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

# A run shorter than this is too short for sparse memory samples, so it gets one more, untimed, with dense ones.
_SHORT_SECONDS = 1.0
# A mode that is this much slower than the best one in its first run is not run again.
_HOPELESS = 1.25


@dataclass
class Bench:
    case: str
    system: str
    workers: int
    repeats: int
    budget: float
    scratch: Path
    pipe: int

    def report(self, seconds: list[float], **fields: Any) -> None:
        """Send a row. Fields: case, system, mode, digest, rows, and notes, a dict of further figures."""
        self._tell(row={"case": self.case, "system": self.system, "seconds": seconds, **fields})

    def measure(
        self,
        work: Callable[[], Any] | Mapping[str, Callable[[], Any]],
        check: Callable[[Any], str | None] | None = None,
        *,
        at_least: int = 1,
        **fields: Any,
    ) -> None:
        """Time `work`, or the best of several modes of it, and send a row. `check` digests a result, untimed.

        It runs `repeats` times, or fewer once `budget` seconds are spent.
        """
        modes = work if isinstance(work, Mapping) else {fields.pop("mode", ""): work}
        seconds: dict[str, list[float]] = {}
        digests = {}
        for mode, run in modes.items():
            elapsed, result = self.time(run, mode, "sparse")
            seconds[mode], digests[mode] = [elapsed], check(result) if check else None
            del result
        if len(set(digests.values())) > 1:
            raise AssertionError(f"the modes give different outputs: {digests}")
        quickest = min(times[0] for times in seconds.values())
        contenders = [mode for mode, times in seconds.items() if times[0] <= quickest * _HOPELESS + 0.05]
        for mode in contenders:
            times = seconds[mode]
            while len(times) < self.repeats and (len(times) < at_least or sum(times) < self.budget / len(contenders)):
                times.append(self.time(modes[mode], mode, "sparse")[0])
        medians = {mode: statistics.median(times) for mode, times in seconds.items()}
        best = min(contenders, key=medians.__getitem__)
        if medians[best] < _SHORT_SECONDS:
            self.time(modes[best], best, "dense")
        self.report(seconds[best], mode=best, modes=medians, digest=digests[best], **fields)

    def time(self, run: Callable[[], Any], mode: str = "", sampling: str = "sparse") -> tuple[float, Any]:
        """Run once while the supervisor samples the memory, and return the seconds and the result."""
        gc.collect()
        self._tell(sampling=sampling, mode=mode)
        began = time.perf_counter()
        result = run()
        elapsed = time.perf_counter() - began
        self._tell(sampling=None, mode=mode)
        return elapsed, result

    def _tell(self, **message: Any) -> None:
        os.write(self.pipe, json.dumps(message).encode() + b"\n")


def main() -> None:
    module, function, arguments, fields = json.loads(sys.argv[1])
    bench = Bench(**{**fields, "scratch": Path(fields["scratch"])})
    os.set_inheritable(bench.pipe, False)
    try:
        getattr(import_module(module), function)(bench, **arguments)
    except Exception as error:
        bench._tell(
            outcome=f"{type(error).__name__}: {str(error).strip()[:200]}".partition("\n")[0], log=traceback.format_exc()
        )
        raise
    # Said here and not by the exit code, since Daft at times crashes while the interpreter shuts down.
    bench._tell(outcome=None)


if __name__ == "__main__":
    main()
