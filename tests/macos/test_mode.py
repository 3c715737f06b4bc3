"""The macOS mode takes away what it says, from the caller and from workers. Without it, all of that is there."""

import json
import platform
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(platform.system() != "Linux", reason="the macOS mode runs on Linux")

SCRIPT = """
import contextlib, ctypes, fcntl, json, os, pathlib, resource, select, signal, socket, struct, sys, tempfile, time
import psutil
import parmap
from parmap.system import cpus, processes

SEND_SECONDS = float(sys.argv[1])

def fork():
    if not (pid := os.fork()):
        os._exit(0)
    return os.waitpid(pid, 0)

def sends_much_at_once():
    ours, theirs = socket.socketpair()
    ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
    ours.setblocking(False)
    return ours.send(bytes(100_000)) > 20_000

def sends_without_waiting():
    ours, theirs = socket.socketpair()
    ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", *divmod(int(SEND_SECONDS * 1e6), 10**6)))
    began = time.monotonic()
    with contextlib.suppress(BlockingIOError):
        while ours.send(bytes(1 << 16), socket.MSG_DONTWAIT):
            pass
    return time.monotonic() - began < SEND_SECONDS / 2

def binds_a_long_path():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        return socket.socket(socket.AF_UNIX).bind(f"{folder}/".ljust(106, "s")) is None

TRIALS = {
    "open /proc": lambda: pathlib.Path("/proc/self/maps").read_bytes(),
    "list /proc": lambda: cpus.thread_ids(),
    "stat /proc": lambda: os.path.exists("/proc/self"),
    "/sys": lambda: os.path.isdir("/sys"),
    "/dev/shm": lambda: os.access("/dev/shm", os.F_OK),
    "fork": fork,
    "CPU mask": lambda: cpus.current_mask(),
    "memfd_create": lambda: os.memfd_create,
    "F_SETSIG": lambda: fcntl.F_SETSIG,
    "SIGRTMIN": lambda: signal.SIGRTMIN,
    "MSG_NOSIGNAL": lambda: socket.MSG_NOSIGNAL,
    "poll": lambda: select.poll,
    "prctl": lambda: ctypes.CDLL(None).prctl,
    "renameat2": lambda: ctypes.CDLL(None).renameat2,
    "memory_maps": lambda: psutil.Process().memory_maps,
    "large buffers": sends_much_at_once,
    "MSG_DONTWAIT": sends_without_waiting,
    "long socket paths": binds_a_long_path,
    "abstract sockets": lambda: socket.socket(socket.AF_UNIX).bind(f"\\0{os.urandom(8).hex()}") is None,
    "many open files": lambda: resource.getrlimit(resource.RLIMIT_NOFILE)[0] > 256,
    "Linux, for parmap": lambda: processes.why_no_fork(processes.PLATFORM) is None,
}

def attempt(trial):
    try:
        return bool(trial())
    except (AttributeError, OSError, RuntimeError):
        return False

def what_works(_=None):
    return {name: attempt(trial) for name, trial in TRIALS.items()}

results = parmap.imap(what_works, [0], num_proc=1)
print(json.dumps({"worker": next(results), "caller": what_works(), "reasons": list(results.report.reasons)}))
"""


def test_in_the_mode_neither_the_caller_nor_a_worker_has_any_of_linuxs_own(run_script):
    seen = json.loads(run_script(SCRIPT, 0.05, env={"PYTHONPATH": str(Path(__file__).with_name("site"))}).stdout)
    assert seen["caller"] == seen["worker"] == dict.fromkeys(seen["caller"], False)
    assert "no fork: macOS system libraries crash in a forked child" in seen["reasons"]


def test_outside_the_mode_both_have_all_of_it(run_script):
    more_files = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))"
    seen = json.loads(run_script(more_files + SCRIPT, 100, env={"PYTHONPATH": ""}).stdout)
    assert seen["caller"] == seen["worker"] == dict.fromkeys(seen["caller"], True)
