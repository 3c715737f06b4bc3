"""Workers on this machine: a process, a socket and a lifeline each. A backend says only how to make the process."""

import contextlib
import gc
import os
import select
import signal
import socket
import sys
import time
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any, BinaryIO, ClassVar

from parmap.execution.backends import launching, lifeline
from parmap.execution.backends.channel import ParentEnd, WorkerEnd
from parmap.execution.interface.executor import Executor
from parmap.execution.protocol.messages import RELEASE
from parmap.execution.protocol.status_file import InheritedStatusFile, StatusFile
from parmap.execution.worker.handler import Bootstrap
from parmap.execution.worker.surroundings import Surroundings

_GRACE_SECONDS = 5.0
_POLL_SECONDS = 0.2
_SOCKET_BYTES = 1 << 20


@dataclass(eq=False)
class Slot:
    channel: ParentEnd
    lifeline: BinaryIO
    process: Any = None
    pool: Any = None
    polled: float = 0.0
    retired: bool = False


@dataclass(frozen=True)
class Passage:
    """What a worker is handed. Its descriptors follow it into a process that does not fork."""

    library: str
    bootstrap: Bootstrap
    descriptors: tuple[int, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        duplicate = import_module(f"{self.library}.reduction").DupFd
        return _arrive, (self.library, self.bootstrap, [duplicate(descriptor) for descriptor in self.descriptors])


def _arrive(library: str, bootstrap: Bootstrap, duplicates: list[Any]) -> Passage:
    descriptors = tuple(duplicate.detach() for duplicate in duplicates)
    return Passage(library, replace(bootstrap, beacon=InheritedStatusFile(descriptors[-1])), descriptors)


def serve(passage: Passage) -> None:
    """Be a worker until it is released or the parent closes the socket. It never returns."""
    code = 1
    try:
        channel, pipe, _ = passage.descriptors
        lifeline.die_with_parent(pipe)
        for descriptor in passage.descriptors:
            os.set_inheritable(descriptor, False)
        # The collector would copy each page of the parent's that it visits, and finalize the parent's garbage.
        gc.freeze()
        if (surroundings := passage.bootstrap.surroundings) is not None:
            surroundings.enter(Surroundings.here(with_environment=True))  # A fork server's environment is old.
        handle = passage.bootstrap()
        end = WorkerEnd(socket.socket(fileno=channel))
        # Ctrl-C reaches the whole process group, and the parent alone reports it. SIG_IGN would pass to subprocesses.
        signal.signal(signal.SIGINT, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})
        while (message := end.receive()) is not None:
            end.send(handle(message))
            if message == RELEASE and not passage.bootstrap.warm:
                break
        # What setup opened gets to flush and close. The rest of the interpreter's shutdown is slow, and is skipped.
        del handle
        launching.run_exit_handlers(passage.library)
        sys.stdout.flush()
        code = 0
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(code)


class LocalExecutor(Executor):
    _library: ClassVar[str] = "multiprocessing"
    _parmap_ends_orphans = True

    @abstractmethod
    def _launch(self, slot: Slot, passage: Passage, method: str) -> None:
        """Set `slot.process` to a started process that runs `serve(passage)`."""

    def _method(self, start_method: str | None) -> str:
        return start_method or self.start_methods[0]

    def _parmap_new_beacon(self) -> StatusFile:
        if os.name != "posix":
            raise NotImplementedError("parmap's local workers need Linux or macOS. Use WSL, or leave num_proc unset.")
        return InheritedStatusFile()

    def start(self, bootstrap: Callable[[], Callable[[bytes], bytes]], start_method: str | None) -> Slot:
        assert isinstance(bootstrap, Bootstrap) and isinstance(bootstrap.beacon, InheritedStatusFile)
        method = self._method(start_method)
        launching.prepare(self._library, method)
        with lifeline.launch_lock(), contextlib.ExitStack() as after:
            # The child inherits the block, so a Ctrl-C cannot reach it before it has its handler.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
            after.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
            ours, theirs = socket.socketpair()
            after.enter_context(theirs)
            for end in (ours, theirs):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES)
            reader, writer = os.pipe()
            after.callback(os.close, reader)
            slot = Slot(ParentEnd(ours), open(writer, "wb", buffering=0), polled=time.monotonic())  # noqa: SIM115
            lifeline.keep_private(ours, slot.lifeline)
            try:
                descriptors = theirs.fileno(), reader, bootstrap.beacon.descriptor
                self._launch(slot, Passage(self._library, bootstrap, descriptors), method)
                after.close()
            except BaseException:
                self.kill(slot)
                raise
        return slot

    def send(self, slot: Slot, message: bytes) -> None:
        slot.channel.send(message)

    def wait(self, slots: Sequence[Slot], timeout: float) -> Iterable[tuple[Slot, bytes | int | None]]:
        poller = select.poll()
        for slot in slots:
            poller.register(slot.channel.socket, select.POLLIN | (select.POLLOUT if slot.channel.outbox else 0))
        active = dict(poller.poll(timeout * 1000))
        now = time.monotonic()
        news: list[tuple[Slot, bytes | int | None]] = []
        for slot in slots:
            channel, dead = slot.channel, False
            if now - slot.polled > _POLL_SECONDS:
                # A child of the worker can hold the socket open, so that its end shows nothing.
                slot.polled, dead = now, slot.process.exitcode is not None
            if dead or channel.socket.fileno() in active:
                channel.flush()
                news += [(slot, message) for message in channel.receive()]
                if dead or channel.ended:
                    news.append((slot, _exit_code(slot.process, _GRACE_SECONDS)))
        return news

    def _parmap_retire(self, slots: Sequence[Slot]) -> None:
        for slot in slots:
            with contextlib.suppress(OSError):
                slot.channel.socket.shutdown(socket.SHUT_WR)
        deadline = time.monotonic() + _GRACE_SECONDS
        for slot in slots:
            poller = select.poll()
            poller.register(slot.channel.socket, select.POLLIN)
            while not poller.poll(20) and slot.process.exitcode is None and time.monotonic() < deadline:
                pass
            slot.retired = True

    def kill(self, slot: Slot) -> None:
        process = slot.process
        try:
            if process is not None and process.exitcode is None:
                family = [] if slot.retired else _descendants(process.pid)
                for pid in (process.pid, *family):
                    with contextlib.suppress(ProcessLookupError, PermissionError):
                        os.kill(pid, signal.SIGKILL)
                process.join()
        finally:
            lifeline.close_private(slot.channel.socket, slot.lifeline)
            self._release(slot)

    def _release(self, slot: Slot) -> None:
        if slot.process is not None:
            # LLVM OpenMP leaves this file for each process that does not shut down in full.
            with contextlib.suppress(OSError):
                os.unlink(f"/dev/shm/__KMP_REGISTERED_LIB_{slot.process.pid}_{os.getuid()}")
            launching.release(slot.process)
            slot.process = None


def _exit_code(process: Any, seconds: float) -> int | None:
    """Wait for the code of a process whose socket closed. Another thread of its library may be the one to reap it."""
    deadline = time.monotonic() + seconds
    while process.exitcode is None and time.monotonic() < deadline:
        time.sleep(0.0005)
    code: int | None = process.exitcode
    return code


def _descendants(pid: int) -> list[int]:
    """Return the processes that the user's function started, such as a command that hangs."""
    if os.path.exists(f"/proc/{pid}/task/{pid}/children"):
        children: list[int] = []
        with contextlib.suppress(OSError):
            for thread in os.listdir(f"/proc/{pid}/task"):
                with open(f"/proc/{pid}/task/{thread}/children") as file:
                    children += map(int, file.read().split())
        return [*children, *(other for child in children for other in _descendants(child))]
    import psutil

    try:
        return [child.pid for child in psutil.Process(pid).children(recursive=True)]
    except psutil.Error:
        return []
