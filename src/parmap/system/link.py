"""What ties a child process to its parent: a socket, a file that both can read, and the child's life."""

import os
import socket
import sys
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from parmap.system import lifeline
from parmap.system.channel import socket_pair

if sys.platform == "win32":
    import msvcrt

    from parmap.system import windows_processes


@dataclass(frozen=True)
class ChildEnd:
    """The child's end. Pass it as an argument of a `Process` of `library`, with any start method."""

    library: str
    connection: socket.socket
    file: int
    pipe: int | None
    """The end of the lifeline, which Windows does without."""

    def attach(self) -> None:
        """In the child: die with the parent from now on, and keep all this from the programs that the child runs."""
        self.connection.set_inheritable(False)
        os.set_inheritable(self.file, False)
        if self.pipe is not None:
            lifeline.die_with_parent(self.pipe)
            os.set_inheritable(self.pipe, False)

    def __reduce__(self) -> tuple[Any, ...]:
        if sys.platform == "win32":
            child = import_module(f"{self.library}.context").get_spawning_popen()
            handle = child.duplicate_for_child(msvcrt.get_osfhandle(self.file))
            return _rebuild, (self.library, self.connection.share(child.pid), handle)
        duplicate = import_module(f"{self.library}.reduction").DupFd
        return _rebuild, (self.library, *map(duplicate, (self.connection.fileno(), self.file, self.pipe)))


def _rebuild(library: str, connection: Any, file: Any, pipe: Any = None) -> ChildEnd:
    if sys.platform == "win32":
        return ChildEnd(library, socket.fromshare(connection), windows_processes.reopen(file), None)
    return ChildEnd(library, socket.socket(fileno=connection.detach()), file.detach(), pipe.detach())


class Link:
    """The parent's end. Hold `lifeline.launch_lock` from making it until `started` or `close`."""

    def __init__(self, library: str, file: int) -> None:
        self.socket, theirs = socket_pair()
        if sys.platform == "win32":
            reader, self._lifeline = None, windows_processes.JobObject()
        else:
            reader, writer = os.pipe()
            self._lifeline = open(writer, "wb", buffering=0)  # noqa: SIM115
        self.child_end = ChildEnd(library, theirs, file, reader)
        self._reader: int | None = reader
        lifeline.keep_private(self.socket, self._lifeline)

    def started(self, pid: int) -> None:
        """Call it once the child has its end."""
        if sys.platform == "win32":
            # The child's socket stays open here too. If the child's death closed it, Windows would reset the
            # connection, and drop the replies that have not been read. So only the exit code shows a death.
            self._lifeline.add(pid)
        else:
            self._close_child_end()

    def close(self, *, spare_descendants: bool = False) -> None:
        """Kill the child. On Windows what it started is killed too, unless it is to be spared."""
        if sys.platform == "win32" and spare_descendants:
            self._lifeline.spare()
        lifeline.close_private(self.socket, self._lifeline)
        self._close_child_end()

    def _close_child_end(self) -> None:
        self.child_end.connection.close()
        reader, self._reader = self._reader, None
        if reader is not None:
            os.close(reader)
