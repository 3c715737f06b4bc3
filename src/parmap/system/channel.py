"""Messages over a socket, each after its length.

`multiprocessing.Connection` blocks in mid-message. A worker that is stopped or busy would then hang the parent,
and a parent that is busy with the consumer's own code would idle the worker.
"""

import contextlib
import select
import socket
import struct
import threading
from collections import deque
from collections.abc import Sequence

_LENGTH = struct.Struct("Q")
_READ_BYTES = 1 << 18
_SOCKET_BYTES = 1 << 20


def socket_pair() -> tuple[socket.socket, socket.socket]:
    """Return two connected sockets, with room for a large message in each direction."""
    ends = socket.socketpair()
    for end in ends:
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES)
    return ends


def wait_for_any(ends: Sequence["ParentEnd"], timeout: float) -> set["ParentEnd"]:
    """Wait up to `timeout` seconds, and return the ends that have something to receive or can send again."""
    poller = select.poll()
    for end in ends:
        poller.register(end.socket, select.POLLIN | (select.POLLOUT if end.outbox else 0))
    active = dict(poller.poll(timeout * 1000))
    return {end for end in ends if end.socket.fileno() in active}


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
                sent = self.socket.send(self.outbox[0], getattr(socket, "MSG_NOSIGNAL", 0))
                if sent < len(self.outbox[0]):
                    self.outbox[0] = self.outbox[0][sent:]
                else:
                    self.outbox.popleft()
        except BlockingIOError:
            pass
        except OSError:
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
        self._reader = open(connection.fileno(), "rb", closefd=False)  # noqa: SIM115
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
        with contextlib.suppress(OSError):
            data = data[self._socket.send(data, socket.MSG_DONTWAIT) :]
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
            self._socket.sendall(data)
