"""A process that forks on request, and the handle by which the caller knows each child.

The standard library's fork server takes its imports once, as it starts, and never ends before its parent.
"""

import array
import contextlib
import os
import pickle
import signal
import socket
import struct
import sys
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import wait
from typing import Any, BinaryIO, NoReturn

from parmap.system import lifeline
from parmap.system.files import read_kernel_file
from parmap.system.processes import ignore_ctrl_c

_NUMBER = struct.Struct("q")
_MOST_DESCRIPTORS = 64
_OUTPUTS = (1, 2)
_FIRST_SECONDS = 60.0
_INHERITED = (b"Umask", b"Uid", b"Gid", b"Groups", b"SigIgn", b"CapEff", b"NoNewPrivs", b"Seccomp", b"NSpgid")


def inherited_state() -> tuple[object, ...]:
    """Return what a new process takes from this one, other than its variables, folder and descriptors."""
    status = [line for line in read_kernel_file("/proc/self/status").splitlines() if line.startswith(_INHERITED)]
    limits, cgroup = (read_kernel_file(f"/proc/self/{name}") for name in ("limits", "cgroup"))
    return status, limits, cgroup, os.getpriority(os.PRIO_PROCESS, 0), os.sched_getaffinity(0)


def shared_with_forks() -> set[str]:
    """Name the open files and the shared memory of this process. Through each, one fork could reach a later one."""
    shared = set()
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # The listing's own descriptor is closed by now.
            shared.add(os.readlink(f"/proc/self/fd/{number}"))
    with open("/proc/self/maps", errors="replace") as maps:
        return shared | {line.split(maxsplit=5)[-1].strip() for line in maps if " rw-s " in line}


def private_bytes() -> int:
    """Return the memory of this process that no file backs."""
    resident, of_files = map(int, read_kernel_file("/proc/self/statm").split()[1:3])
    return (resident - of_files) * os.sysconf("SC_PAGE_SIZE")


def run_fork_handlers() -> None:
    """Fork to no other end than that libraries stop the threads that they stop for a fork, as OpenBLAS does."""
    if not (pid := os.fork()):
        os._exit(0)
    os.waitpid(pid, 0)


def ask(connection: socket.socket, question: object) -> Any:
    """Return the server's answer. This and `Forked` raise OSError or EOFError if the server is gone."""
    _send(connection, question)
    return _receive(connection)[0]


class Forked:
    """A child of the server. It is what a `Process` of multiprocessing needs of its `Popen`."""

    def __init__(self, connection: socket.socket, data: bytes, descriptors: Sequence[int]) -> None:
        self.returncode: int | None = None
        self.sentinel, writer = os.pipe()
        self._exit = open(self.sentinel, "rb", buffering=0)  # noqa: SIM115
        try:
            _send(connection, data, [writer, *_OUTPUTS, *descriptors])
            self.pid: int = _receive(connection)[0]
        except BaseException:
            self.close()
            raise
        finally:
            os.close(writer)

    def poll(self) -> int | None:
        return self.wait(0)

    def wait(self, timeout: float | None = None) -> int | None:
        if self.returncode is None and wait([self.sentinel], timeout):
            code = self._exit.read(_NUMBER.size)
            # Without a code the server has died, and its children are killed with it.
            self.returncode = _NUMBER.unpack(code)[0] if code else -signal.SIGKILL
        return self.returncode

    def close(self) -> None:
        self._exit.close()


class ForkServer:
    """The server's side. A child gets the caller's stdout and stderr as they are when it is asked for."""

    def __init__(self, connection: socket.socket, idle_seconds: float) -> None:
        self.idle_seconds = idle_seconds
        """How long the server waits once it has no children. For its first it waits `_FIRST_SECONDS`."""
        self._connection = connection
        self._children: dict[int, tuple[BinaryIO, BinaryIO]] = {}
        self._woken, self._wake = socket.socketpair()
        self._wake.setblocking(False)
        connection.setblocking(True)
        lifeline.keep_private(connection, self._woken, self._wake)
        # Whoever reads the caller's output to its end must not wait for this process.
        with open(os.devnull, "wb") as quiet:
            for descriptor in _OUTPUTS:
                os.dup2(quiet.fileno(), descriptor)

    def serve(self, answer: Callable[[Any], object], run: Callable[[bytes, list[int], int], int]) -> None:
        """Serve until it is idle or the connection is shut, and all children have ended.

        A child calls `run` with its data, its descriptors, and one that is readable once the server is gone.
        """
        sources, timeout = [self._woken, self._connection], _FIRST_SECONDS
        while self._children or self._connection in sources:
            # Each time, since `answer` may import a library that takes these signals for itself.
            ignore_ctrl_c()
            signal.signal(signal.SIGCHLD, lambda *_: None)
            signal.set_wakeup_fd(self._wake.fileno(), warn_on_full_buffer=False)
            for pid, code in self._ended():
                timeout = self.idle_seconds
                with contextlib.suppress(OSError):
                    self._children[pid][0].write(_NUMBER.pack(code))
                lifeline.close_private(*self._children.pop(pid))
            is_over = not self._children and self._connection not in sources
            if is_over or not (ready := wait(sources, None if self._children else timeout)):
                return
            if self._woken in ready:
                self._woken.recv(4096)
            if self._connection in ready:
                try:
                    value, descriptors = _receive(self._connection)
                    _send(self._connection, self._fork(run, value, *descriptors) if descriptors else answer(value))
                except (OSError, EOFError):
                    self._connection.shutdown(socket.SHUT_RDWR)
                    sources.remove(self._connection)

    def _ended(self) -> Iterator[tuple[int, int]]:
        for child in list(self._children):
            pid, status = os.waitpid(child, os.WNOHANG)
            if pid:
                yield pid, os.waitstatus_to_exitcode(status)

    def _fork(self, run: Callable[[bytes, list[int], int], int], data: bytes, code: int, *descriptors: int) -> int:
        reader, writer = os.pipe()
        files = open(code, "wb", buffering=0), open(writer, "wb", buffering=0)  # noqa: SIM115
        lifeline.keep_private(*files)
        _flush()  # What an import printed is not each child's to print.
        if not (pid := os.fork()):
            _be_child(run, data, list(descriptors), reader)
        self._children[pid] = files
        for descriptor in (reader, *descriptors):
            os.close(descriptor)
        return pid


def _be_child(run: Callable[[bytes, list[int], int], int], data: bytes, descriptors: list[int], pipe: int) -> NoReturn:
    code = 1
    try:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        lifeline.die_with_parent(pipe)
        for output in _OUTPUTS:
            os.dup2(descriptors[0], output)
            os.close(descriptors.pop(0))
        if sys.__stdout__ is not None:
            sys.__stdout__.reconfigure(line_buffering=os.isatty(1))
        code = run(data, descriptors, pipe)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(code)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


def _send(connection: socket.socket, value: object, descriptors: Sequence[int] = ()) -> None:
    data = pickle.dumps(value)
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))] if descriptors else []
    connection.sendmsg([_NUMBER.pack(len(data))], rights, socket.MSG_NOSIGNAL)
    connection.sendall(data, socket.MSG_NOSIGNAL)


def _receive(connection: socket.socket) -> tuple[Any, list[int]]:
    header, descriptors, _, _ = socket.recv_fds(connection, _NUMBER.size, _MOST_DESCRIPTORS)
    if not header:
        raise EOFError("the connection is closed")
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    data, (size,) = b"", _NUMBER.unpack(header)
    while len(data) < size:
        if not (part := connection.recv(size - len(data))):
            raise EOFError("the connection is closed")
        data += part
    return pickle.loads(data), descriptors
