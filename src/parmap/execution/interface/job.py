"""What the scheduler runs: a job, cut into tasks, in a worker."""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from parmap import config, usage
from parmap.execution.interface.shortcut import CallShortcut
from parmap.execution.protocol.failures import add_note
from parmap.execution.protocol.status_file import BEAT
from parmap.execution.protocol.status_file import NO_CALL as NO_CALL
from parmap.introspect import Findings, StateWatch, function_name, walk


@dataclass(frozen=True)
class Task:
    """A run of units. The job decides what a unit is: a row, a batch, an item or a block."""

    start: int
    stop: int
    items: Sequence[Any] | None = None
    """One item for each unit, where the data travels with the task."""
    skip: Mapping[int, str] = field(default_factory=dict)
    """Marks whose calls crashed or timed out, with the cause. The job makes no call there and reports it."""
    budget: float = math.inf
    """Seconds after which the job should stop at the next unit's edge. 0 tells a paused task to start no more calls."""
    done: Collection[int] = ()
    """Units that an earlier attempt gave in a `Partial`. The job makes no call for them."""


@dataclass
class TaskResult:
    """What came of the units from `start` to `stop`."""

    start: int
    stop: int
    outputs: Any = None
    errors: list[tuple[int, str]] = field(default_factory=list)
    """The mark and the cause of each call that was skipped."""
    state: str | None = None
    """What the function changed of all that it reaches, in the words of `StateWatch`."""
    used: usage.Used = field(default_factory=dict)
    """What the job's recorder noted."""
    reasons: list[str] = field(default_factory=list)
    """Lines for the report on shortcuts; never stored."""
    finished: list[int] | None = None
    """Where calls end in any order: the units that this result is of, in place of all from `start` to `stop`."""
    call_retries: int = 0


@dataclass(frozen=True)
class Partial:
    """In place of a task's result: what is finished so far. The task is paused until its worker is sent it again."""

    result: TaskResult


@dataclass(frozen=True)
class Stopped:
    """In place of a task's result: the units that were reached gave `result`, and the next one raised `error`."""

    result: Any
    error: Any


class Worker:
    """What a job sees of the process or thread that runs it."""

    def __init__(
        self,
        rank: int | None = None,
        mark: memoryview | None = None,
        *,
        shares_disk: bool = True,
        ask: Callable[[Any], Any] | None = None,
        remembered: dict[str, Any] | None = None,
    ) -> None:
        self.rank = rank
        """From 0 to n-1, and kept by a replacement. None in the caller's own process."""
        self.owns_process = rank is not None
        """The process is parmap's, so the job may change or end it."""
        self.is_thread = False
        """It is a thread of the caller's process, beside others."""
        self.idle_peers = 0
        """The further processes of a user's pool, which take turns with the job's workers."""
        self.count = 1
        """How many workers share the job."""
        self.retries = 0
        """How often a call that raises one of `retry_on` is made again."""
        self.mark = memoryview(bytearray(8 * (BEAT + 1))).cast("q") if mark is None else mark
        """`mark[0]` is a number >= 0 during a call of the user's function, else -1. Timeouts and blame follow it."""
        self.shares_disk = shares_disk
        self.async_limit = config.async_limit()
        self._ask = ask
        self._remembered = remembered

    def beat(self) -> None:
        """Tell the parent that a wait or a new attempt is no stall."""
        self.mark[BEAT] += 1

    def ask(self, question: Any) -> Any:
        """Call `job.answer` in the parent and wait. It serves workers that do not share the parent's disk."""
        if self._ask is None:
            raise RuntimeError("a worker that shares the parent's disk cannot ask the parent")
        return self._ask(question)

    def watch(self, roots: Mapping[str, object], prepared: dict[str, Any], *, global_generators: bool) -> Any:
        """Return what tells, as a `StateWatch` does, whether calls change the roots or what `setup` prepared."""
        return StateWatch({**roots, "setup": prepared}, global_generators=global_generators)

    def setup(self, function: Callable[..., Any] | None) -> dict[str, Any]:
        """Run the user's `setup` and return the keywords that it made. A warm worker runs each `setup` once."""
        if function is None:
            return {}
        arguments = _rank_argument(function, self.rank or 0)
        if self._remembered is None:
            return _run_setup(function, arguments)
        depends_on = usage.declared()
        roots = {"setup": function, "rank": arguments.arguments.get("rank"), "depends_on": depends_on}
        findings = walk(roots, digest=True)
        before = findings.digest
        if before in self._remembered:
            keywords, used = self._remembered[before]
            if usage.still_holds(used):
                usage.replay(used)
                return dict(keywords)
        recorder = usage.Recorder.beside(findings, depends_on)
        witness = usage.Witness(recorder)
        with recorder:
            keywords = _run_setup(function, arguments)
        # A setup that returns nothing works through globals, which a later job may not share.
        if keywords:
            after = walk(roots, digest=True).digest
            digests = [digest for digest in (before, after) if digest is not None]
            self._remembered.update(dict.fromkeys(digests, (keywords, witness.complete(recorder.take(), is_last=True))))
        return dict(keywords)


def check_call_keywords(function: object, setup: object, seed: object) -> None:
    """Refuse what a map, a filter or `imap` could not call or seed."""
    if not callable(function):
        raise TypeError(f"function must be callable, not {type(function).__name__}.")
    if setup is not None and not callable(setup):
        raise TypeError(f"setup must be a callable that returns a dict, not {type(setup).__name__}.")
    if seed is not None and not hasattr(seed, "__index__"):
        raise TypeError(f"seed must be a whole number or None, not {seed!r}.")


def close_runner(run: object) -> None:
    """Close what `Job.open` returned, if it can be closed."""
    if (close := getattr(run, "close", None)) is not None:
        close()


def _rank_argument(setup: Callable[..., Any], rank: int) -> inspect.BoundArguments:
    """Return the arguments of a `setup`: the rank if it requires a parameter of that name, else none."""
    try:
        parameter = inspect.signature(setup).parameters.get("rank")
    except ValueError:  # A built-in may have no signature.
        parameter = None
    if parameter is None or parameter.default is not parameter.empty:
        return inspect.Signature().bind()
    signature = inspect.Signature([parameter])
    return signature.bind(rank) if parameter.kind is parameter.POSITIONAL_ONLY else signature.bind(rank=rank)


def _run_setup(function: Callable[..., Any], arguments: inspect.BoundArguments) -> dict[str, Any]:
    try:
        keywords = function(*arguments.args, **arguments.kwargs)
    except Exception as error:
        add_note(error, f"Raised by setup={function_name(function)}, before the first call of the function.")
        raise
    if keywords is not None and not isinstance(keywords, Mapping):
        raise TypeError(
            f"setup={function_name(function)} returned {type(keywords).__name__}. It must return None or a dict, "
            'whose entries are passed to the function as keywords: return {"model": model}.'
        )
    return dict(keywords or {})


class Job(ABC):
    """Work that is made in the parent, then inherited by forked workers or serialized once for the others."""

    findings: Findings | None = None
    """A walk of the roots, if one was already made. It stays in the parent."""
    recorder = usage.Recorder()
    """Each worker notes with a fresh copy of it what setup and the calls use. The default notes nothing."""
    call_shortcut: CallShortcut | None = None
    """Each worker makes its calls inside a session of it."""
    pace: float = 0.1
    """The seconds that a task should take, once the cost of a unit is known."""
    max_units: int = 1024
    min_units: int = 1
    """A floor on the units in a task, for calls that overlap. It yields to an even share for each worker."""
    pauses: bool = False
    """Its tasks may give a `Partial`."""
    num_workers: int = 1
    retries: int = 0
    """These two are set by the scheduler."""

    @abstractmethod
    def roots(self) -> Mapping[str, object]:
        """Return the user's objects in this job, by name."""

    @abstractmethod
    def open(self, worker: Worker) -> Callable[[Task], tuple[int, Any]]:
        """Get ready in a worker.

        The callable runs a task and returns `(reached, result)`, with `start < reached <= stop`. The units from
        `reached` on are handed out again. If the callable has a method `close`, that is called when the job ends.
        """

    @abstractmethod
    def locate(self, task: Task, mark: int) -> str:
        """Name the call with this mark, as in "row 48,211". The mark is never negative."""

    def span(self, task: Task) -> str:
        """Name all of a task, as in "rows 2,000-2,999", for a fault outside the calls."""
        if task.stop - task.start == 1:
            return f"part {task.start:,} of the input"
        return f"parts {task.start:,}-{task.stop - 1:,} of the input"

    def paths(self) -> Sequence[str]:
        """Return the files and folders that a worker must see for `Worker.shares_disk` to hold."""
        return ()

    def answer(self, question: Any) -> Any:
        """Serve `Worker.ask`, in the parent."""
        raise NotImplementedError(f"{type(self).__name__} answers no questions")

    def input_of(self, task: Task) -> Any:
        """In the parent, return all that a task may ask for. It goes with the task where no answer could follow it."""
        return None

    def answer_from(self, input: Any, question: Any) -> Any:
        """Serve `Worker.ask` in the worker, from what `input_of` returned."""
        return self.answer(question)

    def async_limit(self) -> int | None:
        """Return the parent's setting. A forked worker has inherited it, and another gets it with the job."""
        return vars(self).get("_async_limit") or config.async_limit()

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != "findings"}
        return state | {"_async_limit": self.async_limit()}
