"""The macOS mode: with this folder on PYTHONPATH, each Python on Linux lacks what one on macOS lacks.

It takes things away and adds nothing. Where versions or builds of macOS differ, it is like the poorest. It acts on
Python code only: native code, the file system's rules for names and the kernel stay Linux's.
"""

import errno
import fcntl
import functools
import importlib.machinery
import mmap
import os
import resource
import select
import signal
import socket
import sys
import time

# Other packages go on seeing Linux, since they would load Apple's libraries.
SEE_DARWIN = {"parmap", "tests", "multiprocessing", "multiprocess", "loky", "platformdirs"}
# On macOS these have other ways to what they read from /proc here.
SEE_PROC = {"psutil", "threadpoolctl", "ray"}
MISSING_FOLDERS = ("/proc/", "/sys/", "/dev/shm/")
MISSING_NAMES = {
    os: "sched_getaffinity sched_setaffinity sched_getscheduler sched_setscheduler memfd_create pidfd_open eventfd "
    "pipe2 splice copy_file_range posix_fadvise posix_fallocate fdatasync getxattr setxattr listxattr removexattr "
    "getrandom waitid unshare setns O_TMPFILE O_PATH O_DIRECT O_NOATIME",
    fcntl: "F_SETSIG F_GETSIG F_SETLEASE F_SETPIPE_SZ F_GETPIPE_SZ F_OFD_SETLK F_OFD_SETLKW F_OFD_GETLK F_NOTIFY",
    signal: "SIGRTMIN SIGRTMAX SIGPWR SIGPOLL pidfd_send_signal sigtimedwait sigwaitinfo",
    socket: "MSG_NOSIGNAL MSG_MORE MSG_CMSG_CLOEXEC SOCK_CLOEXEC SOCK_NONBLOCK SO_PEERCRED TCP_KEEPIDLE",
    select: "poll epoll",  # CPython removes `poll` on a macOS in which it is broken.
    mmap: "MAP_POPULATE MADV_HUGEPAGE MADV_DONTFORK",
    resource: "prlimit RUSAGE_THREAD",
    time: "CLOCK_BOOTTIME pthread_getcpuclockid",
}
MISSING_IN_PSUTIL = "memory_maps cpu_affinity cpu_num io_counters ionice rlimit"
MISSING_IN_LIBC = {"prctl", "renameat2", "memfd_create", "sched_getaffinity", "sched_setaffinity", "malloc_trim"}
SOCKET_BYTES = 8192
LONGEST_SOCKET_PATH = 103
OPEN_FILES = 256


def package_of(frame):
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def attribute_of_sys(name, linux=sys.platform):
    if name != "platform":
        raise AttributeError(f"module 'sys' has no attribute {name!r}")
    return "darwin" if sys._getframe().f_back and package_of(sys._getframe(1)) in SEE_DARWIN else linux


def is_missing(path):
    if not isinstance(path, str | bytes | os.PathLike) or not f"{os.fsdecode(path)}/".startswith(MISSING_FOLDERS):
        return False
    frame = sys._getframe()
    while frame is not None:
        # parmap's hooks on `open` and `stat` only pass on what another package asks for.
        is_hook = str(frame.f_globals.get("__name__")).startswith("parmap.usage")
        if package_of(frame) in SEE_PROC | SEE_DARWIN and not is_hook:
            return package_of(frame) in SEE_DARWIN
        frame = frame.f_back
    return True


def check_path(path, *_):
    if is_missing(path):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)


def refuse_fork():
    # Not an OSError, which a fallback might take in silence.
    raise RuntimeError("the macOS mode refuses to fork a running Python")


def check_symbol(library, name):
    if name in MISSING_IN_LIBC:
        raise AttributeError(f"symbol not found: {name}")


def check_address(connection, address):
    if connection.family == socket.AF_UNIX:
        if len(os.fsencode(address)) > LONGEST_SOCKET_PATH:
            raise OSError("AF_UNIX path too long")
        if os.fsencode(address).startswith(b"\0"):
            raise FileNotFoundError(errno.ENOENT, "macOS has no abstract sockets")


CHECKS = {
    **dict.fromkeys(["open", "os.listdir", "os.scandir", "os.mkdir", "os.remove"], check_path),
    **dict.fromkeys(["os.fork", "os.forkpty"], refuse_fork),
    "ctypes.dlsym": check_symbol,
    "socket.bind": check_address,
}


def audit(event, arguments):
    if event in CHECKS:
        CHECKS[event](*arguments)


def checking_path(function):
    """Wrap a function of `os` that raises no audit event."""

    @functools.wraps(function, assigned=("__name__", "__qualname__", "__doc__"))
    def checked(path, *arguments, **keywords):
        if function.__name__ == "access" and is_missing(path):
            return False
        check_path(path)
        return function(path, *arguments, **keywords)

    checked.__module__ = "os"
    for functions in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
        if function in functions:
            functions.add(checked)
    return checked


def blocking(send):
    """On macOS, MSG_DONTWAIT does not keep a send from waiting."""
    return lambda self, data, flags=0: send(self, data, flags & ~socket.MSG_DONTWAIT)


def set_small_option(self, level, option, *value, set_option=socket.socket.setsockopt):
    if (level, option) == (socket.SOL_SOCKET, socket.SO_SNDBUF):
        value = [SOCKET_BYTES // 2]  # Linux doubles it.
    set_option(self, level, option, *value)


def small_socket_pair(*arguments, make=socket.socketpair):
    ends = make(*arguments)
    for end in ends:
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SOCKET_BYTES)
    return ends


class PoorerPsutil(importlib.machinery.SourceFileLoader):
    """Changes psutil as it is imported. To import it here would slow the start of every worker."""

    @classmethod
    def find_spec(cls, name, path=None, target=None):
        if name == "psutil" and (spec := importlib.machinery.PathFinder.find_spec(name)):
            spec.loader = cls(name, spec.origin)
            return spec
        return None

    def exec_module(self, module):
        super().exec_module(module)
        for name in vars(module.Process).keys() & MISSING_IN_PSUTIL.split():
            delattr(module.Process, name)


for module, names in MISSING_NAMES.items():
    for name in names.split():
        vars(module).pop(name, None)
for name in ("stat", "lstat", "access", "readlink", "statvfs"):
    setattr(os, name, checking_path(getattr(os, name)))
socket.socket.send, socket.socket.sendall = blocking(socket.socket.send), blocking(socket.socket.sendall)
socket.socket.setsockopt, socket.socketpair = set_small_option, small_socket_pair
resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
sys.meta_path.insert(0, PoorerPsutil)
sys.__getattr__ = attribute_of_sys
del sys.platform
sys.addaudithook(audit)
