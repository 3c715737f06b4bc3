"""The workers of one run: starting them, getting the job into them, and ending them."""

import contextlib
import os
import pickle
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

from parmap.errors import SerializationError
from parmap.execution.guards import Repair, plan_repair
from parmap.execution.interface.executor import Executor
from parmap.execution.interface.job import Job
from parmap.execution.interface.options import RunOptions
from parmap.execution.protocol.status_file import Position, StatusFile
from parmap.execution.scheduler.planning import Plan, revise_plan
from parmap.execution.scheduler.task_queue import Piece
from parmap.execution.serialization import serializers
from parmap.execution.serialization.replicas import ModulesDiffer
from parmap.execution.worker import handler as worker
from parmap.execution.worker.handler import Bootstrap
from parmap.execution.worker.surroundings import Surroundings

T = TypeVar("T")

# How long a warm worker gets to finish a task that is no longer wanted, before it is killed with all it has loaded.
_DRAIN_SECONDS = 1.0
_RELEASE_SECONDS = 10.0
_FORKED_EARLIER = "warm workers that were forked while that was safe are used again"


@dataclass(frozen=True)
class Assignment:
    serial: int
    piece: Piece
    size: int


@dataclass(eq=False)
class WorkerHandle:
    """A worker, as the parent knows it."""

    rank: int
    slot: Any
    beacon: StatusFile | None
    start_method: str | None
    reused: bool = False
    ready: bool = False
    shares_disk: bool = True
    attempt: int = 0
    """Which serialization of the job it was sent."""
    owed: int = 0
    """Replies that it has yet to give; -1 once it is dead."""
    assigned: deque[Assignment] = field(default_factory=deque)
    reserved: Piece | None = None
    """Its first task, kept in the parent until the worker is ready, so that a late worker holds nothing up."""
    heard: float = 0.0
    looked: float = 0.0
    seen: tuple[Position | None, float] | None = None
    """Its position at the last look, and since when it has been there."""

    def look(self, executor: Executor, read: Callable[[StatusFile], T]) -> T | None:
        return None if self.beacon is None else executor.beside(self.slot, partial(read, self.beacon))

    def dismiss(self, executor: Executor) -> None:
        try:
            executor.kill(self.slot)
        finally:
            if self.beacon is not None:
                executor.beside(self.slot, self.beacon.remove)


def _probe_job(job: Job, options: RunOptions, plan: Plan) -> serializers.Probe:
    probe = serializers.probe(
        job.roots(),
        requested=options.setting("serializer").value,
        prefer_dill=plan.executor._parmap_prefers_dill,
        inherited=plan.inherited,
        findings=job.findings,
    )
    # A worker that imported such a module would reach this very map again.
    if not plan.inherited and (importing := list(filter(_is_importing, probe.findings.modules))):
        return probe.fall_back(ModulesDiffer(f"this map runs during the import of {', '.join(importing)}", importing))
    return probe


def _is_importing(module: str) -> bool:
    return getattr(getattr(sys.modules.get(module), "__spec__", None), "_initializing", False)


class WorkerPool:
    """Workers in other processes."""

    def __init__(self, job: Job, options: RunOptions, plan: Plan) -> None:
        self.executor = plan.executor
        self.hands: dict[Any, WorkerHandle] = {}
        self._job = job
        self._options = options
        self.plan = plan
        self._process = os.getpid()
        self._attempt = 0
        self._load = worker.LOAD
        self._surroundings: Surroundings | None = None
        self._probe: serializers.Probe | None = None
        self._repair: Repair | None = None
        if plan.workers:
            self._probe = _probe_job(job, options, plan)
            self._repair = self._plan_repair()

    @property
    def serializer(self) -> str | None:
        return None if self._probe is None else self._probe.serializer

    @property
    def reasons(self) -> list[str]:
        return [reason for part in (self.plan, self._repair, self._probe) if part for reason in part.reasons]

    def doubt(self) -> str | None:
        return None if self._probe is None else self._probe.doubt()

    def look_again(self) -> None:
        """Call it before workers start: since the plan was made, this process may have started CUDA or a thread."""
        self._repair = self._plan_repair()
        plan = revise_plan(self.plan)
        if self.plan.inherited and not plan.inherited:
            try:
                self._probe = _probe_job(self._job, self._options, plan)
            except SerializationError:
                return  # Only a fork can carry this job, and most hazards harm only some functions.
        self.plan = plan

    def hire(self, rank: int) -> WorkerHandle:
        """Start a worker, or wake a warm one, and send it the job."""
        if not self.plan.inherited and self._surroundings is None:
            self._serialize()
        hand = self._warm_hand(rank) or self._new_hand(rank)
        if hand.start_method != self.plan.start_method and _FORKED_EARLIER not in self.plan.reasons:
            self.plan = replace(self.plan, reasons=(*self.plan.reasons, _FORKED_EARLIER))
        self.hands[hand.slot] = hand
        self._send_job(hand)
        return hand

    def make_room(self) -> None:
        """If no worker has come up, end a warm one that this run does not use: it may hold a cluster's last CPU."""
        idle = self.executor._parmap_idle()
        if idle and not any(
            hand.ready or hand.look(self.executor, StatusFile.position) for hand in self.hands.values()
        ):
            with contextlib.suppress(IndexError):  # Another thread took it.
                idle.pop().dismiss(self.executor)

    def reload(self, hand: WorkerHandle, error: BaseException) -> None:
        """Send the job in another form to a worker that could not load it."""
        assert self._probe is not None
        if hand.attempt == self._attempt:
            self._probe = self._probe.fall_back(error)
            self._attempt += 1
            self._serialize()
        self._send_job(hand)

    def send(self, hand: WorkerHandle, kind: bytes, body: object) -> int:
        """Send a message, and return its size."""
        message = worker.encode(kind, body)
        self._post(hand, message)
        return len(message)

    def news(self, timeout: float) -> Iterator[tuple[WorkerHandle, Any]]:
        """Return each worker with its reply, or with its exit code (an int or None)."""
        # In this process the function runs inside `wait`, and a generator would swallow its StopIteration.
        return self._note(self.executor.wait(list(self.hands), timeout))

    def _note(self, all_news: Iterable[tuple[Any, Any]]) -> Iterator[tuple[WorkerHandle, Any]]:
        for slot, news in all_news:
            if (hand := self.hands.get(slot)) is not None:
                hand.owed = -1 if news is None or isinstance(news, int) else hand.owed - 1
                hand.heard, hand.seen = time.monotonic(), None
                yield hand, news

    def open(self, reply: Any) -> tuple[bytes, Any, int]:
        """Return the kind, body and size of a reply."""
        return reply[:1], worker.decode(reply), len(reply)

    def dismiss(self, hand: WorkerHandle) -> None:
        del self.hands[hand.slot]
        hand.dismiss(self.executor)

    def close(self, *, at_once: bool) -> None:
        """End the workers, or put them back if they are warm."""
        if os.getpid() != self._process:
            return
        with contextlib.ExitStack() as finish:
            if not self.plan.warm:
                finish.callback(self.executor.close)
            finish.callback(self._dismiss_all)
            if self.plan.warm and not at_once:
                self._keep_warm()
            self._dismiss_all(lambda hand: at_once or hand.owed != 0)
            self._release()
            self.executor._parmap_retire(list(self.hands))

    def _dismiss_all(self, which: Callable[[WorkerHandle], bool] = lambda hand: True) -> None:
        with contextlib.ExitStack() as each:
            for hand in filter(which, list(self.hands.values())):
                each.callback(self.dismiss, hand)

    def _keep_warm(self) -> None:
        self._dismiss_all(lambda hand: hand.owed < 0 or (hand.owed > 0 and not (hand.ready and hand.shares_disk)))
        self._drain(_DRAIN_SECONDS)
        self._release()
        while self.hands:
            _, hand = self.hands.popitem()
            self.executor._parmap_idle().append(
                WorkerHandle(hand.rank, hand.slot, hand.beacon, hand.start_method, reused=True)
            )

    def _release(self) -> None:
        for hand in self.hands.values():
            self._post(hand, worker.RELEASE)
        self._drain(_RELEASE_SECONDS)

    def _drain(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while any(hand.owed for hand in self.hands.values()) and (left := deadline - time.monotonic()) > 0:
            for hand, _ in self.news(min(left, 0.25)):
                if hand.owed < 0:
                    self.dismiss(hand)
        self._dismiss_all(lambda hand: hand.owed != 0)

    def _plan_repair(self) -> Repair:
        return plan_repair(self.plan.workers) if self.executor._parmap_is_local() else Repair({})

    def _serialize(self) -> None:
        assert self._probe is not None
        job, findings = self._job, self._job.findings
        self._surroundings = Surroundings.here(with_environment=self.executor._parmap_is_local())
        if findings is not None:
            job.findings = None
        try:
            data = self._probe.dumps(job)
        finally:
            if findings is not None:
                job.findings = findings
        self._load = worker.LOAD + pickle.dumps((self._surroundings, list(map(os.fspath, job.paths())), data))

    def _send_job(self, hand: WorkerHandle) -> None:
        hand.attempt = self._attempt
        self._post(hand, self._load)

    def _post(self, hand: WorkerHandle, message: Any) -> None:
        if not hand.owed:
            hand.heard, hand.seen = time.monotonic(), None
        hand.owed += 1
        self.executor.send(hand.slot, message)

    def _warm_hand(self, rank: int) -> WorkerHandle | None:
        idle = self.executor._parmap_idle()
        # A hazard that rules out a new fork does no harm to a worker that was forked before it.
        methods = (self.plan.start_method, "fork") if self.plan.method_is_free else (self.plan.start_method,)
        for hand in list(idle):
            if hand.rank == rank and hand.start_method in methods:
                with contextlib.suppress(ValueError):  # Another thread took it.
                    idle.remove(hand)
                    found: WorkerHandle = hand
                    return found
        return None

    def _new_hand(self, rank: int) -> WorkerHandle:
        plan, beacon = self.plan, self.executor._parmap_new_beacon()
        assert self._repair is not None
        job = self._job if plan.inherited else None
        parent = self._process if self.executor._parmap_is_local() and not self.executor._parmap_ends_orphans else None
        forked = plan.start_method == "fork"
        bootstrap = Bootstrap(rank, self._repair, beacon, forked, plan.warm, self._surroundings, job, parent)
        try:
            with self._repair.starting():
                return WorkerHandle(rank, self.executor.start(bootstrap, plan.start_method), beacon, plan.start_method)
        except BaseException:
            beacon.remove()
            raise


class InProcessPool(WorkerPool):
    """The caller's own process as the one worker. Messages stay objects, and exceptions rise as they are."""

    def look_again(self) -> None:
        pass

    def hire(self, rank: int) -> WorkerHandle:
        bootstrap: Any = self._job, self.plan.warm
        slot = self.executor.start(bootstrap, None)
        hand = self.hands[slot] = WorkerHandle(rank, slot, None, None, ready=True)
        return hand

    def send(self, hand: WorkerHandle, kind: bytes, body: object) -> int:
        self._post(hand, body)
        return 0

    def open(self, reply: Any) -> tuple[bytes, Any, int]:
        return worker.DONE, reply, 0

    def close(self, *, at_once: bool) -> None:
        self._dismiss_all()
