"""`lower` on each backend, start method and serializer, with cold and warm workers"""

from collections.abc import Iterator
from typing import Any

from bench.settings import Settings, Trial
from bench.suites.peers import inputs, measure_workload, services
from bench.trial import Bench

_BACKENDS = ("multiprocessing", "multiprocess", "pathos", "loky", "ray", "serial")
_SERIALIZERS = ("pickle", "cloudpickle", "dill")


def trials(settings: Settings) -> Iterator[Trial]:
    from parmap.execution.backends.registry import backend_class

    for name in settings.workloads or ["lower"]:
        for backend in settings.backends or _BACKENDS:
            methods = () if backend == "auto" else backend_class(backend, "--backends").start_methods
            for method in methods or [None]:
                arguments = {"data": inputs(settings, name), "backend": backend, "method": method}
                yield Trial(name, ", ".join(filter(None, [backend, method])), run, arguments, services(name))


def run(bench: Bench, data: dict[str, Any], backend: str, method: str | None) -> None:
    from parmap.execution import get_executor

    def measure(label: str, *, first: bool, **options: object) -> None:
        arguments = {**data, "sample": data["sample"] if first else None, "system": f"{bench.system}, {label}"}
        measure_workload(bench, "parmap", options={"start_method": method, **options}, **arguments)

    # The serializer carries one small function, once. It is varied where that could show: with warm workers.
    bench.budget /= 3
    measure("cold", first=backend != "ray", backend=backend)
    if backend != "serial":
        with get_executor(backend) as executor:
            for serializer in _SERIALIZERS:
                measure(f"warm, {serializer}", first=True, backend=executor, serializer=serializer)
