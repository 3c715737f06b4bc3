"""What in this process would harm a forked worker, and whether to fork all the same."""

import signal
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from parmap.execution.guards import cuda
from parmap.execution.guards.libraries import Libraries, loaded_libraries
from parmap.execution.guards.pools import tokenizers_may_hang
from parmap.execution.guards.threads import native_runtimes, unknown_python_threads
from parmap.system.processes import PLATFORM, why_no_fork


class Hazard(NamedTuple):
    """Something `found` in the parent, and the `cure` that a forked worker applies, if there is one."""

    name: str
    found: str
    cure: str | None


class ForkChoice(NamedTuple):
    fork: bool
    reasons: tuple[str, ...]


def choose_start_method(hazards: Sequence[Hazard], platform: str = PLATFORM) -> ForkChoice:
    """Fork if every hazard has a cure."""
    if obstacle := why_no_fork(platform):
        return ForkChoice(False, (f"no fork: {obstacle}",))
    if incurable := [hazard for hazard in hazards if hazard.cure is None]:
        return ForkChoice(False, tuple(f"no fork: {hazard.found}" for hazard in incurable))
    cures = (f"{hazard.found}: {hazard.cure}" for hazard in hazards)
    return ForkChoice(True, ("fork is safe here", *cures))


def find_hazards() -> list[Hazard]:
    """Look at this process as it is now, and change nothing in it."""
    libraries = loaded_libraries()
    return [*_incurable(libraries), *_curable(libraries)]


def _incurable(libraries: Libraries) -> Iterator[Hazard]:
    if threads := unknown_python_threads():
        more = f" and {len(threads) - 3} more" if len(threads) > 3 else ""
        subject = "the thread" if len(threads) == 1 else "the threads"
        yield Hazard("threads", f"{subject} {', '.join(threads[:3])}{more} may hold a lock that a worker needs", None)
    for runtime in native_runtimes():
        yield Hazard(runtime.lower(), f"{runtime} has started threads, which a forked worker would wait for", None)
    if cuda.is_started(libraries):
        yield Hazard("cuda", "CUDA is initialized, and a forked worker cannot use it", None)
    if getattr(sys.modules.get("torch.xpu"), "_initialized", False):
        yield Hazard("xpu", "torch's XPU runtime is initialized, and a forked worker cannot use it", None)


def _curable(libraries: Libraries) -> Iterator[Hazard]:
    if "torch" in sys.modules:
        yield Hazard("torch", "torch's thread pool does not survive a fork", "workers run torch on one thread")
    elif libraries.gnu_openmp:
        yield Hazard("openmp", "GNU OpenMP's thread pool does not survive a fork", "workers run it on one thread")
    if libraries.llvm_openmp:
        yield Hazard("pinning", "LLVM OpenMP can pin each forked worker to one CPU", "workers restore their CPU mask")
    if tokenizers_may_hang():
        yield Hazard("tokenizers", "TOKENIZERS_PARALLELISM is on, which hangs a fork", "workers turn it off")
    if getattr(sys.modules.get("fsspec.asyn"), "loop", [None])[0] is not None:
        yield Hazard("fsspec", "fsspec's event loop is running", "workers start their own")
    if hasattr(sys.stdout, "_buffer_lock"):
        yield Hazard("jupyter", "a Jupyter kernel's threads share stdout and stderr", "workers get new locks for them")
    if signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield Hazard("sigterm", "SIGTERM is handled or ignored", "workers reset it")
