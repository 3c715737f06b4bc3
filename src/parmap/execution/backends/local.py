"""Workers on this machine: a process, a socket and a lifeline each. A backend says only how to make the process.

Unlike a third party's backend, this looks inside the bootstrap and knows the message STOP. It passes the status file
as a descriptor, so that no kill leaves it behind, and runs a worker's exit handlers before its last reply.
"""

import contextlib
import gc
import os
import socket
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any, BinaryIO, ClassVar

from parmap.execution.backends import launching, template, templates
from parmap.execution.interface.executor import Executor
from parmap.execution.protocol.messages import STOP
from parmap.execution.worker.environment import Environment
from parmap.execution.worker.handler import Bootstrap
from parmap.system import lifeline, processes
from parmap.system.channel import ParentEnd, WorkerEnd, socket_pair, wait_for_any

_GRACE_SECONDS = 5.0
_POLL_SECONDS = 0.2


@dataclass(eq=False)
class ProcessSlot:
    channel: ParentEnd
    lifeline: BinaryIO
    process: Any = None
    pool: Any = None
    polled: float = 0.0
    stopping: bool = False
    stopped: bool = False
    """It has replied to STOP. So it is ending by itself, and the processes that it leaves are meant to stay."""


@dataclass(frozen=True)
class WorkerArguments:
    """What a worker is started with. Its descriptors follow it into a process that does not fork."""

    library: str
    bootstrap: Bootstrap
    descriptors: tuple[int, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        duplicate = import_module(f"{self.library}.reduction").DupFd
        return _rebuild_arguments, (
            self.library,
            self.bootstrap,
            [duplicate(descriptor) for descriptor in self.descriptors],
        )


def _rebuild_arguments(library: str, bootstrap: Bootstrap, duplicates: list[Any]) -> WorkerArguments:
    descriptors = tuple(duplicate.detach() for duplicate in duplicates)
    bootstrap.status_file.descriptor = descriptors[-1]
    return WorkerArguments(library, bootstrap, descriptors)


def serve(arguments: WorkerArguments) -> None:
    """Be a worker until it is stopped or the parent closes the socket. It never returns."""
    code = 1
    try:
        channel, pipe, _ = arguments.descriptors
        lifeline.die_with_parent(pipe)
        for descriptor in arguments.descriptors:
            os.set_inheritable(descriptor, False)
        # The collector would copy each page of the parent's that it visits, and finalize the parent's garbage.
        gc.freeze()
        if (environment := arguments.bootstrap.environment) is not None:
            environment.enter(Environment.here(with_variables=True))  # A fork server's variables are old.
        handle = arguments.bootstrap()
        end = WorkerEnd(socket.socket(fileno=channel))
        processes.ignore_ctrl_c()
        while (message := end.receive()) is not None:
            reply = handle(message)
            if message != STOP:
                end.send(reply)
                continue
            template.note_imports()
            launching.run_exit_handlers(arguments.library)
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
    start_methods: ClassVar[tuple[str, ...]] = ("fork", "forkserver", "spawn")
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
        processes.check_local_workers()
        method = self._method(start_method)
        launching.prepare(self._library, method)
        forker = templates.forker(self._process_class(), self._library, method, bootstrap)
        with forker as fork, lifeline.launch_lock(), contextlib.ExitStack() as after:
            after.enter_context(processes.ctrl_c_blocked())  # So that none reaches the child before it has its handler.
            ours, theirs = socket_pair()
            after.enter_context(theirs)
            reader, writer = os.pipe()
            after.callback(os.close, reader)
            slot = ProcessSlot(ParentEnd(ours), open(writer, "wb", buffering=0), polled=time.monotonic())  # noqa: SIM115
            lifeline.keep_private(ours, slot.lifeline)
            try:
                descriptors = theirs.fileno(), reader, bootstrap.status_file.open_unnamed()
                self._launch(slot, WorkerArguments(self._library, bootstrap, descriptors), method, fork)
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
                # A child of the worker can hold the socket open, so that its end shows nothing.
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
            lifeline.close_private(slot.channel.socket, slot.lifeline)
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
