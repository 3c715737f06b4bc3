"""Messages over a socket, each after its length.

`multiprocessing.Connection` blocks in mid-message. A worker that is stopped or busy would then hang the parent,
and a parent that is busy with the consumer's own code would idle the worker.
"""

import contextlib
import errno
import select
import selectors
import socket
import struct
import threading
from collections import deque
from collections.abc import Sequence

_LENGTH = struct.Struct("Q")
_READ_BYTES = 1 << 18
_SOCKET_BYTES = 1 << 20
# Windows copies all that one call offers into the kernel's own memory, whatever the size of the socket's buffer.
_SEND_BYTES = 1 << 22
# Python's `select` takes no more sockets on Windows. With more, each group is asked in turn, and briefly.
_MOST_SELECTED, _TURN_SECONDS = 512, 0.005


def socket_pair() -> tuple[socket.socket, socket.socket]:
    """Return two connected sockets, with room for a large message in each direction."""
    ends = socket.socketpair()
    for end in ends:
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES)
        end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _SOCKET_BYTES)
        if end.family == socket.AF_INET:  # Windows' pair is TCP on loopback, which would hold small messages back.
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return ends


def wait_for_any(ends: Sequence["ParentEnd"], timeout: float) -> set["ParentEnd"]:
    """Wait up to `timeout` seconds, and return the ends that have something to receive or can send again."""
    if not hasattr(select, "poll"):
        groups = [ends[start : start + _MOST_SELECTED] for start in range(0, len(ends), _MOST_SELECTED)]
        timeout = min(timeout, _TURN_SECONDS) if len(groups) > 1 else timeout
        return {end for group in groups for end in _select(group, timeout)}
    poller = select.poll()
    for end in ends:
        poller.register(end.socket, select.POLLIN | (select.POLLOUT if end.outbox else 0))
    active = dict(poller.poll(timeout * 1000))
    return {end for end in ends if end.socket.fileno() in active}


def _select(ends: Sequence["ParentEnd"], timeout: float) -> list["ParentEnd"]:
    """It works everywhere, but costs several times as much as `poll` for each socket."""
    with selectors.DefaultSelector() as selector:
        for end in ends:
            selector.register(end.socket, selectors.EVENT_READ | (selectors.EVENT_WRITE if end.outbox else 0), end)
        return [key.data for key, _ in selector.select(timeout)]


class ParentEnd:
    """Never blocks."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.socket = connection
        self.outbox: deque[memoryview] = deque()
        self.ended = False
        self._inbox = bytearray()

    def send(self, message: bytes) -> None:
        header = _LENGTH.pack(len(message))
        self.outbox.extend(map(memoryview, [header + message] if len(message) < _READ_BYTES else [header, message]))
        self.flush()

    def flush(self) -> None:
        try:
            while self.outbox:
                sent = self.socket.send(self.outbox[0][:_SEND_BYTES], getattr(socket, "MSG_NOSIGNAL", 0))
                if sent < len(self.outbox[0]):
                    self.outbox[0] = self.outbox[0][sent:]
                else:
                    self.outbox.popleft()
        except BlockingIOError:
            pass
        except OSError as error:
            if error.errno != errno.ENOBUFS:  # That is how macOS and Windows may say "not now".
                self.outbox.clear()  # The worker is dead, which reading will show.

    def receive(self) -> list[bytes]:
        """Return the whole messages that have arrived."""
        inbox = self._inbox
        try:
            while data := self.socket.recv(_READ_BYTES):
                inbox += data
            self.ended = True
        except BlockingIOError:
            pass
        except OSError:
            self.ended = True
        messages = []
        while len(inbox) >= _LENGTH.size and len(inbox) >= (end := _LENGTH.size + _LENGTH.unpack_from(inbox)[0]):
            with memoryview(inbox) as view:
                messages.append(bytes(view[_LENGTH.size : end]))
            del inbox[:end]
        return messages


class WorkerEnd:
    """Blocks to receive. It holds at most one reply that the parent has not taken."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(True)
        self._socket = connection
        self._reader = connection.makefile("rb")
        self._sender: threading.Thread | None = None

    def receive(self) -> bytes | None:
        """Return the next message, or None once the parent has closed its end."""
        with contextlib.suppress(OSError, struct.error):
            (length,) = _LENGTH.unpack(self._reader.read(_LENGTH.size))
            if len(message := self._reader.read(length)) == length:
                return message
        return None

    def send(self, message: bytes) -> None:
        self.flush()
        data = memoryview(_LENGTH.pack(len(message)) + message)
        self._socket.setblocking(False)  # Not MSG_DONTWAIT: Windows lacks it, and macOS ignores it here.
        with contextlib.suppress(OSError):
            data = data[self._socket.send(data[:_SEND_BYTES]) :]
        self._socket.setblocking(True)
        if data:
            self._sender = threading.Thread(target=self._finish, args=(data,), name="parmap-sender", daemon=True)
            self._sender.start()

    def flush(self) -> None:
        """Wait until the last reply is sent in full."""
        if self._sender is not None:
            self._sender.join()
            self._sender = None

    def _finish(self, data: memoryview) -> None:
        with contextlib.suppress(OSError):
            for start in range(0, len(data), _SEND_BYTES):
                self._socket.sendall(data[start : start + _SEND_BYTES])
