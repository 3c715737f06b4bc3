"""For the tests' scripts: what a bare fork does, and what a map does, in the same parent."""

import json
import os
import select
import signal
import threading
import time
from contextlib import contextmanager

import parmap


def is_stuck(pid):
    """Tell whether every thread of a process sleeps. A child that only lacks a CPU is runnable instead."""
    try:
        for thread in os.listdir(f"/proc/{pid}/task"):
            with open(f"/proc/{pid}/task/{thread}/stat") as file:
                if file.read().rpartition(")")[2].split()[0] != "S":
                    return False
    except OSError:
        return False
    return True


def bare_fork(function):
    """Return what `function` gives in an unguarded child: its value, "hangs", or its error."""
    reader, writer = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            try:
                value = function()
            except Exception as error:
                value = repr(error)
            os.write(writer, json.dumps(value).encode())
        finally:
            os._exit(0)
    os.close(writer)
    try:
        asleep = 0
        while not select.select([reader], [], [], 0.05)[0]:
            asleep = asleep + 1 if is_stuck(pid) else 0
            if asleep == 15:
                return "hangs"
        return json.loads(os.read(reader, 65536) or '"dies"')
    finally:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        os.close(reader)


def mapped(function, num_proc=2, **keywords):
    """Return what `function` gives in the workers of a real map."""
    return list(parmap.imap(lambda _: function(), range(num_proc), num_proc=num_proc, timeout=100, **keywords))


def plan():
    return parmap.explain(abs, num_proc=2)


@contextmanager
def held(lock, name):
    """Hold `lock` in a thread called `name`."""
    taken, done = threading.Event(), threading.Event()

    def hold():
        with lock:
            taken.set()
            done.wait()

    thread = threading.Thread(target=hold, name=name, daemon=True)
    thread.start()
    taken.wait()
    try:
        yield
    finally:
        done.set()
        thread.join()


def eventually(condition):
    deadline = time.monotonic() + 60
    while not (value := condition()) and time.monotonic() < deadline:
        time.sleep(0.01)
    return value
