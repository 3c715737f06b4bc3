"""Workers on this machine: a process, a socket and a lifeline each. A backend says only how to make the process.

Unlike a third party's backend, this looks inside the bootstrap and knows the message STOP. It passes the status file
as a descriptor, so that no kill leaves it behind, and runs a worker's exit handlers before its last reply.
"""

import contextlib
import gc
import os
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any, ClassVar

from parmap.execution.backends import template, templates
from parmap.execution.interface.executor import Executor
from parmap.execution.protocol.messages import STOP
from parmap.execution.worker.environment import Environment
from parmap.execution.worker.handler import Bootstrap
from parmap.system import launching, lifeline, processes
from parmap.system.channel import ParentEnd, WorkerEnd, wait_for_any
from parmap.system.link import ChildEnd, Link

_GRACE_SECONDS = 5.0
_POLL_SECONDS = 0.2


@dataclass(eq=False)
class ProcessSlot:
    link: Link
    channel: ParentEnd
    process: Any = None
    pool: Any = None
    polled: float = 0.0
    stopping: bool = False
    stopped: bool = False
    """It has replied to STOP. So it is ending by itself, and the processes that it leaves are meant to stay."""


@dataclass(frozen=True)
class WorkerArguments:
    bootstrap: Bootstrap
    link: ChildEnd


def serve(arguments: WorkerArguments) -> None:
    """Be a worker until it is stopped or the parent closes the socket. It never returns."""
    code = 1
    try:
        arguments.link.attach()
        arguments.bootstrap.status_file.descriptor = arguments.link.file
        # The collector would copy each page of the parent's that it visits, and finalize the parent's garbage.
        gc.freeze()
        if (environment := arguments.bootstrap.environment) is not None:
            environment.enter(Environment.here(with_variables=True))  # A fork server's variables are old.
        handle = arguments.bootstrap()
        end = WorkerEnd(arguments.link.connection)
        processes.ignore_ctrl_c()
        while (message := end.receive()) is not None:
            reply = handle(message)
            if message != STOP:
                end.send(reply)
                continue
            template.note_imports()
            launching.run_exit_handlers(arguments.link.library)
            if sys.stdout is not None:  # As under pythonw.
                sys.stdout.flush()
            end.send(reply)
            end.flush()
            break  # The rest of the interpreter's shutdown is slow, and is skipped.
        code = 0
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(code)


class LocalExecutor(Executor, ends_with_parent=True):
    start_methods: ClassVar[tuple[str, ...]] = processes.START_METHODS
    _library: ClassVar[str] = "multiprocessing"

    def _process_class(self) -> Any:
        return import_module(self._library).Process

    def _launch(self, slot: ProcessSlot, arguments: WorkerArguments, method: str, fork: launching.Fork | None) -> None:
        """Set `slot.process` to a started process that runs `serve(arguments)`."""
        process = self._process_class()(target=serve, args=(arguments,), name=f"parmap-{arguments.bootstrap.rank}")
        launching.start(process, self._library, method, fork)
        slot.process = process

    def _method(self, start_method: str | None) -> str:
        return start_method or self.start_methods[0]

    def start(self, bootstrap: Callable[[], Callable[[bytes], bytes]], start_method: str | None) -> ProcessSlot:
        assert isinstance(bootstrap, Bootstrap)
        method = self._method(start_method)
        launching.prepare(self._library, method)
        forker = templates.forker(self._process_class(), self._library, method, bootstrap)
        with forker as fork, lifeline.launch_lock(), contextlib.ExitStack() as after:
            after.enter_context(processes.ctrl_c_blocked())  # So that none reaches the child before it has its handler.
            link = Link(self._library, bootstrap.status_file.open_unnamed())
            slot = ProcessSlot(link, ParentEnd(link.socket), polled=time.monotonic())
            try:
                self._launch(slot, WorkerArguments(bootstrap, link.child_end), method, fork)
                link.started(slot.process.pid)
                after.close()
            except BaseException:
                self.kill(slot)
                raise
        return slot

    def send(self, slot: ProcessSlot, message: bytes) -> None:
        slot.stopping = message == STOP
        slot.channel.send(message)

    def wait(self, slots: Sequence[ProcessSlot], timeout: float) -> Iterable[tuple[ProcessSlot, bytes | int | None]]:
        slots = [slot for slot in slots if not slot.stopped]
        active = wait_for_any([slot.channel for slot in slots], timeout)
        now = time.monotonic()
        news: list[tuple[ProcessSlot, bytes | int | None]] = []
        for slot in slots:
            channel, dead = slot.channel, False
            if now - slot.polled > _POLL_SECONDS:
                # A death need not close the socket: a child of the worker can hold it open, and on Windows we do.
                slot.polled, dead = now, slot.process.exitcode is not None
            if dead or channel in active:
                channel.flush()
                for reply in channel.receive():
                    news.append((slot, reply))
                    slot.stopped = slot.stopping
                if (dead or channel.ended) and not slot.stopped:
                    news.append((slot, _exit_code(slot.process, _GRACE_SECONDS)))
        return news

    def kill(self, slot: ProcessSlot) -> None:
        process = slot.process
        try:
            if process is not None and process.exitcode is None:
                processes.kill(process.pid, with_descendants=not slot.stopped)
                process.join()
        finally:
            slot.link.close(spare_descendants=slot.stopped)
            self._release(slot)

    def _release(self, slot: ProcessSlot) -> None:
        if slot.process is not None:
            processes.remove_openmp_file(slot.process.pid)
            launching.release(slot.process)
            slot.process = None


def _exit_code(process: Any, seconds: float) -> int | None:
    """Wait for the code of a process whose socket closed. Another thread of its library may be the one to reap it."""
    deadline = time.monotonic() + seconds
    while process.exitcode is None and time.monotonic() < deadline:
        time.sleep(0.0005)
    code: int | None = process.exitcode
    return code
