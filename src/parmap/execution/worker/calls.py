"""The loop that calls a user's function, for `imap`, maps, filters and streams alike.

It marks each call for the scheduler, seeds it, paces and retries it, names the row of an exception or skips it, and
stops at a deadline.
Only a stream without workers has another, for unseeded row-wise maps at its end: `FunctionKernel.each`.
"""

import gc
import inspect
import math
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import count, islice, repeat, takewhile
from time import perf_counter, sleep
from typing import TYPE_CHECKING, Any

from parmap.execution.guards import Seeder, cuda, preserved_generators
from parmap.execution.interface.job import NO_CALL, Worker
from parmap.execution.interface.policy import MAX_CONCURRENT_CALLS, CallPolicy, share
from parmap.execution.protocol.failures import add_note, message_of
from parmap.execution.worker.pacing import KnownFailureError, Pacing

if TYPE_CHECKING:
    from parmap.execution.worker.async_calls import AsyncRun, EventLoop

# How often async calls that may pause hand over what has finished.
_PAUSE_SECONDS = 0.1
_YOUNG_OBJECTS_OF_WAITING_CALLS = 100_000
# Reading the clock costs as much as a cheap call, so it is read after at most this many calls.
_STRIDE = 32
# Calls that are slower than this each get a look at the clock.
_SLOW_SECONDS = 0.002


@dataclass
class Calls:
    """A run of calls: one for each mark, with one positional argument from each sequence of `arguments`."""

    caller: "Caller"
    marks: Sequence[int]
    arguments: Sequence[Sequence[Any]]
    describe: Callable[[int], str]
    """Names the row of a mark."""
    skip: Mapping[int, str]
    """As in `Task`."""
    deadline: float
    """On the clock of `time.perf_counter`. At least one call is made."""
    positions: Sequence[int] | None = None
    """They feed the seeds, and default to the marks."""
    copy: Callable[[Any], Any] | None = None
    """Copies an output before the next call can change it. A bool may go without."""
    renew: Callable[[int], None] = lambda offset: None
    """Puts fresh `arguments` at an offset before a retry, since the failed call may have edited them."""
    pauses: bool = False
    """`Caller.run` may return with async calls in flight, and is then called again. Each run gives only its own."""

    outputs: list[Any] = field(default_factory=list, init=False)
    """One for each call that ended before the deadline or the error; None where it was skipped."""
    failures: dict[int, str] = field(default_factory=dict, init=False)
    """With `on_error="skip"`: the offset of each failed call, and why it failed."""
    error: BaseException | None = field(default=None, init=False)
    """The exception that ended the run."""
    paused: "AsyncRun | None" = field(default=None, init=False)
    scattered: list[int] | None = field(default=None, init=False)

    @property
    def offsets(self) -> Sequence[int]:
        """Which calls the outputs are of, in rising order. Unless it `pauses`, they are the first ones."""
        return range(len(self.outputs)) if self.scattered is None else self.scattered

    def succeeded(self) -> tuple[Sequence[int], list[Any]]:
        """Return the offsets and the outputs of the calls that were not skipped."""
        if not self.failures:
            return self.offsets, self.outputs
        kept = {at: output for at, output in zip(self.offsets, self.outputs, strict=True) if at not in self.failures}
        return list(kept), list(kept.values())


def overlaps(function: object, seed: int | None) -> bool:
    """Tell whether a function's calls run many at once. Seeds are global, so seeded calls must not interleave."""
    return is_async(function) and seed is None


def is_async(function: object) -> bool:
    """Tell whether a function, partial or callable object is `async`."""
    while isinstance(function, partial):
        function = function.func
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


class Caller:
    """A user's function, ready to be called in one worker. Close it when the job ends.

    `adapt` wraps the function, once it has its keywords, with work that should count as part of the call.
    `watched` names the user's objects whose state is watched. What `setup` makes is watched in the place of `setup`.
    `saves` says that results outlive a failure, so that calls in flight are worth waiting for.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        worker: Worker,
        *,
        keywords: Mapping[str, Any] | None = None,
        setup: Callable[..., Any] | None = None,
        seed: int | None = None,
        epoch: int = 0,
        on_error: str = "raise",
        timeout: float | None = None,
        policy: CallPolicy = CallPolicy(),  # noqa: B008
        adapt: Callable[[Callable[..., Any]], Callable[..., Any]] | None = None,
        watched: Mapping[str, object] | None = None,
        saves: bool = False,
        may_draw: bool = False,
    ) -> None:
        if seed is not None and worker.is_thread:
            raise ValueError(
                "seed= cannot be honoured on threads, which share one set of global random generators. Use a backend "
                "with processes, or drop seed= and make a generator for each row: np.random.default_rng([0, index])."
            )
        self.is_async = is_async(function)
        keywords, prepared = keywords or {}, worker.setup(setup)
        if twice := sorted(keywords.keys() & prepared.keys()):
            raise TypeError(f"Both fn_kwargs and setup give the keyword {twice[0]!r}. Keep it in one of them.")
        if keywords or prepared:
            function = partial(function, **keywords, **prepared)
        self._function = adapt(function) if adapt else function
        self._worker, self._mark, self._policy = worker, worker.mark, policy
        sharers = worker.count + worker.idle_peers
        self.pacing = Pacing(policy, worker.retries, worker.rank or 0, sharers) if policy else None
        self._seeder = None if seed is None else Seeder(seed, epoch)
        self._in_users_process = not worker.owns_process
        self._skips_errors = on_error == "skip"
        self._timeout, self._saves = timeout, saves
        self._loop: EventLoop | None = None
        self._thresholds: tuple[int, ...] | None = None
        # After setup, which may fill a captured container once and for all.
        # A service's client draws the jitter of its own waits, which is no state of the function.
        draws_on = worker.rank is None and seed is None and not (may_draw or policy or self.is_async)
        self.watch = None if watched is None else worker.watch(watched, prepared, global_generators=draws_on)

    def run(self, calls: Calls) -> None:
        """Make the calls, and fill in what they gave."""
        function, marks, columns, seeder = self._function, calls.marks, list(calls.arguments), self._seeder
        if calls.copy is not None and self.is_async:
            function = partial(_await_and_copy, function, calls.copy)
        if seeder or calls.skip:
            function = partial(_checked_call, function, seeder, calls.skip)
            columns = [marks, marks if calls.positions is None else calls.positions, *columns]
        try:
            with preserved_generators() if seeder and self._in_users_process else nullcontext():
                if self.is_async:
                    self._run_async(function, columns, calls)
                    return
                if self.pacing is not None:
                    function, columns = partial(self._paced_call, function, columns, calls), [range(len(marks))]
                loop, pending = _loop_over(marks, columns)
                for stride in _strides(calls, 1 if self.pacing else _STRIDE):
                    try:
                        loop(function, islice(pending, stride), self._mark, calls.outputs, calls.copy)
                    except (Exception, SystemExit) as error:
                        if not self._fail(calls, len(calls.outputs), error):
                            raise
                        calls.outputs.append(None)
        except (Exception, SystemExit) as error:
            calls.error = error
        finally:
            self._mark[0] = NO_CALL

    def spare_young_objects(self, count: int) -> None:
        """Until `close`, keep the cycle collector from searching this many objects, again and again, for garbage."""
        # The collector's settings in the user's own process are not ours to change.
        if not self._in_users_process:
            young, *older = self._thresholds = self._thresholds or gc.get_threshold()
            gc.set_threshold(young and max(young, count), *older)

    def close(self) -> None:
        if self._thresholds is not None:
            gc.set_threshold(*self._thresholds)
        if self._loop is not None:
            self._loop.close()
            self._loop = None

    def _paced_call(self, function: Callable[..., Any], columns: list[Sequence[Any]], calls: Calls, offset: int) -> Any:
        assert self.pacing is not None
        for attempts in count(1):
            while seconds := self.pacing.until_turn():
                self._sleep(seconds)
            self.pacing.repeats += attempts > 1
            self._mark[0] = calls.marks[offset]
            try:
                return function(*(column[offset] for column in columns))
            except Exception as error:
                if (wait := self.pacing.until_retry(error, attempts)) is None:
                    raise
            self._sleep(wait)
            calls.renew(offset)

    def _sleep(self, seconds: float) -> None:
        self._mark[0] = NO_CALL
        for second in range(math.ceil(seconds)):
            self._worker.beat()
            sleep(min(seconds - second, 1))

    def _fail(self, calls: Calls, offset: int, error: BaseException) -> bool:
        """Record a call's failure, and tell whether the run goes on."""
        if isinstance(error, KnownFailureError):
            calls.failures[offset] = str(error)
        elif self._skips_errors and not cuda.is_broken():
            calls.failures[offset] = f"{type(error).__name__}: {message_of(error)}"
        else:
            add_note(error, f"The function failed at {calls.describe(calls.marks[offset])}.")
            if self._skips_errors:
                self._refuse_to_skip(calls.marks[offset], error)
        return offset in calls.failures

    def _refuse_to_skip(self, mark: int, error: BaseException) -> None:
        """Every later call here would fail and be dropped too. A worker ends, so that the row counts as a crash."""
        if self._in_users_process:
            add_note(error, "It is not skipped: CUDA is now unusable in this process. Pass num_proc=1 to get past it.")
            return
        self._mark[0] = mark
        print("".join(traceback.format_exception(error)), end="", file=sys.stderr, flush=True)
        os._exit(cuda.BROKEN_EXIT_CODE)

    def _run_async(self, function: Callable[..., Any], columns: list[Sequence[Any]], calls: Calls) -> None:
        from parmap.execution.worker.async_calls import AsyncRun, EventLoop

        self._loop = self._loop or EventLoop()
        worker, most = self._worker, self._policy.max_concurrency
        at_once = share(most, worker.rank or 0, worker.count) if most else worker.async_limit or MAX_CONCURRENT_CALLS
        run = calls.paused or AsyncRun(
            function,
            calls.marks,
            columns,
            worker,
            partial(self._fail, calls),
            calls.describe,
            self._timeout,
            at_once=1 if self._seeder else at_once,
            deadline=calls.deadline if self._seeder else math.inf,
            grace=self._policy.grace if calls.pauses and self._saves else 0,
            pacing=self.pacing,
            renew=calls.renew,
        )
        calls.outputs, calls.failures, calls.scattered, calls.paused = [], {}, [], None
        self.spare_young_objects(_YOUNG_OBJECTS_OF_WAITING_CALLS)
        calls.paused = run if self._loop.run(run.advance(_PAUSE_SECONDS if calls.pauses else None)) else None
        ended, run.ended = run.ended, {}
        offsets = calls.scattered = sorted(ended) if calls.pauses else list(takewhile(ended.__contains__, count()))
        calls.outputs = list(map(ended.__getitem__, offsets))
        if not calls.pauses:
            # Calls beyond the one that raised may have failed too. They are made again.
            calls.failures = {offset: cause for offset, cause in calls.failures.items() if offset < len(offsets)}
        if calls.paused is None and run.error is not None:
            raise run.error


def _checked_call(
    function: Callable[..., Any],
    seeder: Callable[[int], None] | None,
    skip: Mapping[int, str],
    mark: int,
    position: int,
    *arguments: Any,
) -> Any:
    if mark in skip:
        raise KnownFailureError(skip[mark])
    if seeder:
        seeder(position)
    return function(*arguments)


async def _await_and_copy(function: Callable[..., Any], copy: Callable[[Any], Any], *arguments: Any) -> Any:
    return copy(await function(*arguments))


def _strides(calls: Calls, longest: int) -> Iterator[int]:
    """Yield how many calls to make before the next look at the clock, until all are made or the time is up."""
    stride, before = 1, perf_counter()
    while len(calls.outputs) < len(calls.marks):
        yield stride
        now = perf_counter()
        if now > calls.deadline:
            return
        stride = 1 if now - before > _SLOW_SECONDS else longest if stride > 1 else min(4, longest)
        before = now


def _loop_over(marks: Sequence[int], columns: list[Sequence[Any]]) -> tuple[Callable[..., None], Iterator[Any]]:
    """Return the fastest loop for this number of arguments, and each call's mark and arguments as it takes them."""
    if len(columns) == 1:
        return _call_with_one, zip(marks, columns[0], strict=False)
    return _call_with_many, zip(marks, zip(*columns, strict=False) if columns else repeat(()), strict=False)


def _call_with_one(
    function: Callable[[Any], Any], pending: Iterator[Any], mark: Any, outputs: list[Any], copy: Any
) -> None:
    if copy is None:
        for mark[0], argument in pending:
            outputs.append(function(argument))
        return
    for mark[0], argument in pending:
        output = function(argument)
        # A filter's answer needs nothing, and beside a light filter a second call is slow.
        outputs.append(output if type(output) is bool else copy(output))


def _call_with_many(
    function: Callable[..., Any], pending: Iterator[Any], mark: Any, outputs: list[Any], copy: Any
) -> None:
    for mark[0], arguments in pending:
        output = function(*arguments)
        outputs.append(output if copy is None or type(output) is bool else copy(output))
