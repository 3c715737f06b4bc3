"""The one loop that calls a user's function, for `imap`, maps, filters and streams alike.

It marks each call for the scheduler, seeds it, names the row of an exception or skips it, and stops at a deadline.
"""

import inspect
import math
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from time import perf_counter
from typing import TYPE_CHECKING, Any

from parmap.execution.guards import Seeder, cuda, preserved_generators
from parmap.execution.protocol.failures import add_note, message_of

if TYPE_CHECKING:
    from parmap.execution.interface.job import Worker
    from parmap.execution.worker.async_calls import EventLoop

# Of an async function in one worker, as in HF.
MAX_CONCURRENT_CALLS = 1000
# Reading the clock costs as much as a cheap call, so it is read after at most this many calls.
_STRIDE = 32
# Calls that are slower than this each get a look at the clock.
_SLOW_SECONDS = 0.002


@dataclass
class Calls:
    """What a run of calls gave."""

    outputs: list[Any] = field(default_factory=list)
    """One for each call that was reached before the deadline; None where it failed."""
    failures: dict[int, str] = field(default_factory=dict)
    """With `on_error="skip"`: the offset in `outputs` of each failed call, and why it failed."""
    error: BaseException | None = None
    """With `holds_error`: the exception that ended the run. `outputs` are those of the calls before it."""


def is_async(function: object) -> bool:
    """Tell whether a function, partial or callable object is `async`."""
    while isinstance(function, partial):
        function = function.func
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


class Caller:
    """A user's function, ready to be called in one worker. Close it when the job ends.

    `adapt` wraps the function, once it has its keywords, with work that should count as part of the call.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        worker: "Worker",
        *,
        keywords: Mapping[str, Any] | None = None,
        setup: Callable[[], Any] | None = None,
        seed: int | None = None,
        epoch: int = 0,
        on_error: str = "raise",
        timeout: float | None = None,
        adapt: Callable[[Callable[..., Any]], Callable[..., Any]] | None = None,
    ) -> None:
        self.is_async = is_async(function)
        keywords, prepared = keywords or {}, worker.setup(setup)
        self.prepared = prepared
        """The keywords that `setup` made."""
        if twice := sorted(keywords.keys() & prepared.keys()):
            raise TypeError(f"Both fn_kwargs and setup give the keyword {twice[0]!r}. Keep it in one of them.")
        if keywords or prepared:
            function = partial(function, **keywords, **prepared)
        self._function = adapt(function) if adapt else function
        self._mark = worker.mark
        self._seeder = None if seed is None else Seeder(seed, epoch)
        self._in_callers_process = worker.rank is None
        self._skips_errors = on_error == "skip"
        self._timeout = timeout
        self._loop: EventLoop | None = None

    def run(
        self,
        marks: Sequence[int],
        arguments: Sequence[Sequence[Any]],
        *,
        describe: Callable[[int], str],
        skip: Mapping[int, str] | None = None,
        deadline: float = math.inf,
        positions: Sequence[int] | None = None,
        then: Callable[[Any], Any] | None = None,
        holds_error: bool = False,
    ) -> Calls:
        """Make one call for each mark, with one positional argument from each sequence of `arguments`.

        `describe(mark)` names a call's row, and `skip` is the task's. `deadline` is on the clock of
        `time.perf_counter`; at least one call is made. `positions` feed the seeds, and default to the marks.
        `then` copies an output before the next call can change it. A bool may go without.
        """
        function, columns, seeder = self._function, list(arguments), self._seeder
        if then is not None and self.is_async:
            function = partial(_await_then, function, then)
        if seeder or skip:
            function = partial(_checked_call, function, seeder, skip or {})
            columns = [marks, marks if positions is None else positions, *columns]
        calls = Calls()
        fail = partial(self._fail, calls, marks, describe)
        try:
            with preserved_generators() if seeder and self._in_callers_process else nullcontext():
                if self.is_async:
                    self._run_async(function, marks, columns, calls, fail, describe)
                else:
                    self._run_sync(function, marks, columns, calls, fail, deadline, then)
        except (Exception, SystemExit) as error:
            if not holds_error:
                raise
            calls.error = error
        finally:
            self._mark[0] = -1
        return calls

    def close(self) -> None:
        if self._loop is not None:
            self._loop.close()
            self._loop = None

    def _fail(
        self, calls: Calls, marks: Sequence[int], describe: Callable[[int], str], offset: int, error: BaseException
    ) -> bool:
        """Record a call's failure, and tell whether the run goes on."""
        if isinstance(error, _KnownFailureError):
            calls.failures[offset] = str(error)
        elif self._skips_errors and not cuda.is_broken():
            calls.failures[offset] = f"{type(error).__name__}: {message_of(error)}"
        else:
            add_note(error, f"The function failed at {describe(marks[offset])}.")
            if self._skips_errors:
                self._refuse_to_skip(marks[offset], error)
        return offset in calls.failures

    def _refuse_to_skip(self, mark: int, error: BaseException) -> None:
        """Every later call here would fail and be dropped too. A worker ends, so that the row counts as a crash."""
        if self._in_callers_process:
            add_note(error, "It is not skipped: CUDA is now unusable in this process. Pass num_proc=1 to get past it.")
            return
        self._mark[0] = mark
        print("".join(traceback.format_exception(error)), end="", file=sys.stderr, flush=True)
        os._exit(cuda.BROKEN_EXIT_CODE)

    def _run_sync(
        self,
        function: Callable[..., Any],
        marks: Sequence[int],
        columns: list[Sequence[Any]],
        calls: Calls,
        fail: Callable[[int, BaseException], bool],
        deadline: float,
        then: Callable[[Any], Any] | None,
    ) -> None:
        single = len(columns) == 1
        loop = _call_with_one if single else _call_with_many
        pending = zip(marks, columns[0] if single else zip(*columns, strict=False), strict=False)
        if not columns:
            pending = ((mark, ()) for mark in marks)  # type: ignore[assignment]
        outputs, total, stride, before = calls.outputs, len(marks), 1, perf_counter()
        while len(outputs) < total:
            try:
                loop(function, islice(pending, stride), self._mark, outputs, then)
            except (Exception, SystemExit) as error:
                if not fail(len(outputs), error):
                    raise
                outputs.append(None)
            now = perf_counter()
            if now > deadline:
                break
            stride = 1 if now - before > _SLOW_SECONDS else _STRIDE if stride > 1 else 4
            before = now

    def _run_async(
        self,
        function: Callable[..., Any],
        marks: Sequence[int],
        columns: list[Sequence[Any]],
        calls: Calls,
        fail: Callable[[int, BaseException], bool],
        describe: Callable[[int], str],
    ) -> None:
        from parmap.execution.worker.async_calls import AsyncRun, EventLoop, fewer_collections

        self._loop = self._loop or EventLoop()
        run = AsyncRun(function, marks, columns, self._mark, fail, describe, self._timeout)
        # The collector's settings in the caller's own process are not ours to change.
        with nullcontext() if self._in_callers_process else fewer_collections():
            # Seeds are global, so seeded calls must not interleave.
            self._loop.run(run.gather(calls.outputs, one_at_a_time=self._seeder is not None))


class _KnownFailureError(Exception):
    """The call crashed or timed out before, and is not made again."""


def _checked_call(
    function: Callable[..., Any],
    seeder: Callable[[int], None] | None,
    skip: Mapping[int, str],
    mark: int,
    position: int,
    *arguments: Any,
) -> Any:
    if mark in skip:
        raise _KnownFailureError(skip[mark])
    if seeder:
        seeder(position)
    return function(*arguments)


async def _await_then(function: Callable[..., Any], then: Callable[[Any], Any], *arguments: Any) -> Any:
    return then(await function(*arguments))


def _call_with_one(
    function: Callable[[Any], Any], pending: Iterator[Any], mark: Any, outputs: list[Any], then: Any
) -> None:
    if then is None:
        for mark[0], argument in pending:
            outputs.append(function(argument))
        return
    for mark[0], argument in pending:
        output = function(argument)
        # A filter's answer needs nothing, and beside a light filter a second call is slow.
        outputs.append(output if type(output) is bool else then(output))


def _call_with_many(
    function: Callable[..., Any], pending: Iterator[Any], mark: Any, outputs: list[Any], then: Any
) -> None:
    for mark[0], arguments in pending:
        output = function(*arguments)
        outputs.append(output if then is None or type(output) is bool else then(output))
