"""The worker's side where it is a thread of the caller. Messages and replies are pairs of a tag and a plain object.

Nothing that belongs to the whole process is touched: no signal, logger, variable, collector or random generator.
"""

import contextvars
import sys
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from parmap.execution.guards.tokenizers import tokenizers_take_turns
from parmap.execution.interface.job import NO_CALL, Job, Task, Worker, close_runner
from parmap.execution.protocol.messages import DONE, FAILED, LOAD, READY, RUN, STOP
from parmap.execution.protocol.status_file import MARK, NO_TASK, Position, StatusFile
from parmap.execution.worker.environment import settings_swapped
from parmap.introspect.state import SHARED, StateWatch, is_doubt
from parmap.system.processes import stack_text

# The pause between two comparisons: this many times the cost of the last, up to so many seconds.
_REST, _LONGEST_REST = 50, 0.05
# What a RuntimeError in a walk tells: another thread changed the size of a container meanwhile.
_RESIZED = "a container" + SHARED


@dataclass
class SharedJob:
    """What the threads of one run have in common."""

    job: Job
    is_over: bool = False
    """Tasks that still wait are not begun."""
    lock: threading.RLock = field(default_factory=threading.RLock)
    setups: set[int] = field(default_factory=set)
    watches: dict[tuple[int, ...], "_SharedWatch"] = field(default_factory=dict)
    """One for each function, made before any thread called it."""


@dataclass(frozen=True)
class Raised:
    """Stands in for a `Failure`, where the exception need not travel."""

    error: BaseException

    def rebuild(self) -> BaseException:
        return self.error


class ThreadHandler(StatusFile):
    """It is called with each message, on any thread but one at a time. It is its own status file, in memory."""

    def __init__(self, rank: int, *, warm: bool) -> None:
        super().__init__()
        self._rank, self._cells = rank, Worker().mark
        self._remembered: dict[str, Any] | None = {} if warm else None
        self._task, self._thread = NO_TASK, 0
        self._context = contextvars.Context()
        self._settings: dict[str, bytes] = {}
        self._shared: SharedJob | None = None
        self._run: Callable[[Task], tuple[int, Any]] | None = None

    def __call__(self, message: Any) -> Any:
        pair: tuple[bytes, Any] = (message, None) if isinstance(message, bytes) else message
        tag, body = pair
        if tag == LOAD:
            self._shared, self._context, self._settings = body
        self._thread = threading.get_ident()
        try:
            # The run holds this too, but a call that cannot be stopped may outlast the run.
            with tokenizers_take_turns():
                return self._context.run(self._handle, tag, body)
        except BaseException as error:
            return FAILED, Raised(error)
        finally:
            self._cells[MARK], self._task = NO_CALL, NO_TASK

    def _handle(self, tag: bytes, body: Any) -> tuple[bytes, Any]:
        shared = self._shared
        with settings_swapped(self._settings, of_thread=True):
            if tag == LOAD and shared is not None:
                self._run = shared.job.open(_ThreadWorker(self._rank, self._cells, self._remembered, shared))
                return READY, True
            if tag == RUN:
                if shared is None or shared.is_over or self._run is None:
                    return READY, True
                self._task, began = body[0], time.perf_counter()
                reached, result = self._run(Task(*body[1:]))
                return DONE, (reached, result, time.perf_counter() - began)
            run, self._run, self._shared = self._run, None, None
            if tag == STOP:
                self._remembered = None
            close_runner(run)
            return READY, True

    def position(self) -> Position:
        return Position(*self._cells.tolist()[: len(Position._fields)])._replace(task=self._task)

    def stack(self, *, may_kill: bool = False) -> str:
        return stack_text(frame) if (frame := sys._current_frames().get(self._thread)) else ""

    def records(self) -> list[bytes]:
        return []

    remove = records


class _ThreadWorker(Worker):
    def __init__(self, rank: int, mark: memoryview, remembered: dict[str, Any] | None, shared: SharedJob) -> None:
        super().__init__(rank, mark, ask=shared.job.answer, remembered=remembered)
        self._shared, self.is_thread, self.owns_process = shared, True, False

    def setup(self, function: Callable[..., Any] | None) -> dict[str, Any]:
        """The first thread runs it alone, since many libraries break when two threads first import or load them."""
        with self._shared.lock:
            if id(function) not in self._shared.setups:
                prepared = super().setup(function)
                self._shared.setups.add(id(function))
                return prepared
        return super().setup(function)

    def watch(self, roots: Mapping[str, object], prepared: dict[str, Any], *, global_generators: bool) -> Any:
        # A watch that this thread began now would miss what the calls of others have changed already.
        common = {name: root for name, root in roots.items() if name != "setup"}
        key, shared = tuple(map(id, common.values())), self._shared
        with shared.lock:
            if key not in shared.watches:
                shared.watches[key] = _SharedWatch(StateWatch(common))
        try:
            return _ThreadWatch(shared.watches[key], StateWatch({**common, "setup": prepared}) if prepared else None)
        except RuntimeError:
            shared.watches[key].state = _RESIZED
            return shared.watches[key]


@dataclass
class _SharedWatch:
    """Watches what all threads reach. One comparison serves all whose tasks had ended when it began."""

    watch: StateWatch
    state: str | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)
    began: float = 0.0
    rests_until: float = 0.0

    @property
    def loads(self) -> int:
        return self.watch.loads

    def changed(self, *, failed: bool = False) -> str | None:
        asked = time.monotonic()
        with self.lock:
            if failed and self.state is None:
                return self._compare(failed=True)
            if self.began <= asked and (self.state is None or is_doubt(self.state)):
                # Else hundreds of threads would use up the time that a watch may take, and it would give up.
                time.sleep(max(0.0, self.rests_until - time.monotonic()))
                self.began, cost = time.monotonic(), -time.thread_time()
                self.state = self._compare(failed=False)
                self.rests_until = time.monotonic() + min(_REST * (cost + time.thread_time()), _LONGEST_REST)
            return self.state

    def _compare(self, *, failed: bool) -> str | None:
        try:
            state = self.watch.changed(failed=failed)
        except RuntimeError:
            return _RESIZED
        return state if state is None or is_doubt(state) else state + SHARED


@dataclass
class _ThreadWatch:
    """Adds what this thread's `setup` made."""

    shared: _SharedWatch
    own: StateWatch | None

    @property
    def loads(self) -> int:
        return self.shared.loads + (self.own.loads if self.own else 0)

    def changed(self, *, failed: bool = False) -> str | None:
        try:
            return self.shared.changed(failed=failed) or (self.own.changed(failed=failed) if self.own else None)
        except RuntimeError:
            return _RESIZED
