"""How to run a job: the keywords that all maps share, and the environment behind them."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from parmap.execution.backends.registry import backend_class, backend_name, check_backend_name, executor_of_pool
from parmap.execution.interface.executor import Executor, trait
from parmap.execution.interface.policy import CallPolicy
from parmap.execution.serialization.picklers import SERIALIZERS

_VALUES = {
    "start_method": ("auto", "fork", "forkserver", "spawn"),
    "serializer": ("auto", *SERIALIZERS),
}


class Pool(Protocol):
    """A pool of multiprocessing, multiprocess or pathos, or a `concurrent.futures.Executor`."""

    @property
    def map(self) -> Callable[..., Any]: ...


Backend: TypeAlias = str | Executor | Pool | None


class OptionValue(NamedTuple):
    value: str
    origin: str
    from_keyword: bool


@dataclass(frozen=True)
class RunOptions:
    """The keywords of `map` that say how it runs. A keyword beats the environment, which beats "auto"."""

    num_proc: int | Literal["auto"] | None = None
    backend: Backend = None
    start_method: str | None = None
    serializer: str | None = None
    retries: int = 2
    timeout: float | None = None
    on_error: str = "raise"
    shortcuts: bool | None = None
    policy: CallPolicy = CallPolicy()  # noqa: RUF009

    def __post_init__(self) -> None:
        if self.num_proc not in (None, "auto") and not _is_count(self.num_proc):
            raise ValueError(f'num_proc must be None, "auto" or a whole number from 0 up, not {self.num_proc!r}')
        if not _is_count(self.retries):
            raise ValueError(f"retries must be a whole number from 0 up, not {self.retries!r}")
        if self.timeout is not None and not _is_duration(self.timeout):
            raise ValueError(f"timeout must be None or a number of seconds above 0, not {self.timeout!r}")
        if self.on_error not in ("raise", "skip"):
            raise ValueError(f'on_error must be "raise" or "skip", not {self.on_error!r}')
        self.allows_shortcuts()  # It raises for a bad value, as `setting` does.
        if not isinstance(self.backend, str | Executor | None):
            object.__setattr__(self, "backend", executor_of_pool(self.backend))
        for name in ("start_method", "serializer"):
            self.setting(name)
        if self.backend is not None:
            if self.timeout is not None and not self.trait("can_kill"):
                raise self._conflict("timeout", "a worker process that can be killed")
            if self.start_method not in (None, "auto") and self.trait("in_process"):
                raise self._conflict("start_method", "a worker process")

    def _conflict(self, keyword: str, needs: str) -> ValueError:
        backend = backend_name(self.backend) if isinstance(self.backend, Executor) else self.backend
        return ValueError(
            f"{keyword}={getattr(self, keyword)!r} needs {needs}, and the backend {backend!r} has none. "
            "Drop one of the two."
        )

    def setting(self, name: str) -> OptionValue:
        """Return the value of "backend" (when it is a name), "start_method" or "serializer", and its origin."""
        keyword, variable = getattr(self, name), f"PARMAP_{name.upper()}"
        if keyword is not None:
            setting = OptionValue(keyword, f"the keyword {name}=", True)
        elif value := os.environ.get(variable, "").strip():
            setting = OptionValue(value, f"the environment variable {variable}", False)
        else:
            return OptionValue("auto", "the default", False)
        if name == "backend":
            if setting.value != "auto":
                check_backend_name(setting.value, setting.origin)
        elif setting.value not in _VALUES[name]:
            raise ValueError(
                f"unknown {name} {setting.value!r}, from {setting.origin}. The values are: {', '.join(_VALUES[name])}."
            )
        return setting

    def allows_shortcuts(self) -> bool:
        """Tell whether a faster way to the same rows, such as a formula, may take the place of plain calls."""
        if self.shortcuts is not None:
            if self.shortcuts not in (True, False):
                raise TypeError(f"shortcuts must be True, False or None, not {self.shortcuts!r}")
            return bool(self.shortcuts)
        value = os.environ.get("PARMAP_SHORTCUTS", "").strip()
        if value not in ("", "0", "1"):
            raise ValueError(f"the environment variable PARMAP_SHORTCUTS must be 0 or 1, not {value!r}")
        return value != "0"

    def workers(self) -> int:
        """Return how many workers are asked for. 0 means the caller's own process."""
        count = "auto" if self.num_proc is None and self.backend is not None else self.num_proc
        if self.timeout is None and (not count or self.trait("in_process")):
            return 0
        asked = max(1, int(self.trait("capacity") if isinstance(count, str) else count or 0))
        return min(asked, self.policy.max_concurrency or asked)

    def is_one_sequence(self) -> bool:
        """Tell whether one copy of the function gets all calls. In a user's pool, even one worker is several."""
        workers = self.workers()
        return not workers or (workers == 1 and (self.trait("is_addressable") or self.trait("uses_threads")))

    @property
    def is_automatic(self) -> bool:
        """Whether parmap may choose where the work is done."""
        if isinstance(self.backend, Executor):
            return False
        return all(self.setting(name).value == "auto" for name in ("backend", *_VALUES))

    @property
    def may_be_remote(self) -> bool:
        """Whether the backend can have workers on other machines, even if today's are on this one."""
        backend = self._backend()
        cls: type[Executor] = backend if isinstance(backend, type) else type(backend)
        return cls.beside is not Executor.beside

    def trait(self, name: str) -> Any:
        """Return a trait of the backend that is asked for. "auto" has the default traits."""
        return trait(self._backend(), name)

    def _backend(self) -> Any:
        if isinstance(self.backend, Executor):
            return self.backend
        name, origin, _ = self.setting("backend")
        return Executor if name == "auto" else backend_class(name, origin)


def _is_count(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0


def _is_duration(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and 0 < float(value) <= math.inf
