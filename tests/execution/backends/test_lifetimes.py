"""Where a map can be started from, and what is left after it, seen from whole scripts."""

import json
import os
import signal
import socket
import subprocess
import sys
import textwrap

import psutil
import pytest

import parmap
from tests.execution import support

OWN = [name for name in support.LOCAL if name != "subprocess"]
ONE_OF_EACH = ["multiprocessing-fork", "multiprocessing-forkserver", "multiprocess-spawn", "pathos-fork", "loky"]

BUSY = """
    import os, subprocess, sys
    import parmap
    from tests.execution import support

    name, how = sys.argv[1:]

    def work(item):
        if how == "child":
            subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(600)"], start_new_session=True)
        support.log("pids", os.getpid())
        support.stall_in_c() if how == "c" else support.wait_for(bool, 600)

    list(parmap.imap(work, range(2), **support.keywords(name)))
"""


@pytest.fixture
def script(run_script):
    return lambda source, *args: run_script(source, *args, env=support.importable())


@pytest.fixture
def busy_script(tmp_path):
    """Start a script in its own process group, and return it with all its processes once both workers are busy."""
    family = []

    def start(*args):
        parent = support.start_in_terminal(
            [sys.executable, "-c", textwrap.dedent(BUSY), *args],
            cwd=tmp_path,
            env={**os.environ, **support.importable()},
            stderr=subprocess.PIPE,
            text=True,
        )
        family.append(psutil.Process(parent.pid))
        support.wait_for(lambda: len(support.logged(tmp_path / "pids")) == 2 or parent.poll() is not None)
        assert parent.poll() is None, parent.stderr.read()
        family.extend(family[0].children(recursive=True))
        return parent, [process.pid for process in family[1:]]

    yield start
    for process in family:
        if process.is_running():
            process.kill()


@pytest.mark.parametrize("name", support.LOCAL, indirect=True)
def test_ctrl_c_gives_one_traceback_and_leaves_no_process(name, busy_script):
    parent, family = busy_script(name, "c" if name == "subprocess" else "child")

    support.press_ctrl_c(parent)

    errors = parent.communicate(timeout=60)[1]
    assert errors.count("Traceback") == 1 and errors.endswith("KeyboardInterrupt\n"), errors
    support.wait_until_gone(family)


@pytest.mark.parametrize("name", support.LOCAL, indirect=True)
@pytest.mark.parametrize("how", ["kill", pytest.param("terminate", marks=pytest.mark.needs("signals"))])
def test_no_process_outlives_a_killed_parent(name, how, busy_script):
    parent, family = busy_script(name, "python" if name == "subprocess" else "c")

    getattr(parent, how)()

    support.wait_until_gone(family)
    assert parent.wait() == (1 if support.ON_WINDOWS else -signal.SIGKILL if how == "kill" else -signal.SIGTERM)
    parent.stderr.close()


@pytest.mark.parametrize("name", OWN)
def test_a_script_needs_no_main_guard_keeps_its_global_state_and_exits_with_a_map_half_read(name, script):
    done = script(
        """
        import itertools, multiprocessing, os, signal, sys
        import multiprocess
        import parmap
        from tests.execution import support

        def state():
            methods = [library.get_start_method(allow_none=True) for library in (multiprocessing, multiprocess)]
            blocked = support.ON_WINDOWS or signal.pthread_sigmask(signal.SIG_BLOCK, ())
            return methods, dict(os.environ), signal.getsignal(signal.SIGINT), blocked

        print("top level")
        before = state()
        options = support.keywords(sys.argv[1])
        list(parmap.imap(lambda item: print("printed", item), [7], **options))
        os.environ["LATE"] = "set"
        assert list(parmap.imap(lambda name: os.environ[name], ["LATE"], **options)) == ["set"]
        del os.environ["LATE"]
        assert state() == before
        half_read = parmap.imap(lambda item: os.getpid(), itertools.count(), **options)
        first = next(half_read)
        # At exit, pathos removes its semaphores first, and a worker that is still starting would complain of that.
        while "pathos" in sys.argv[1] and next(half_read) == first:
            pass
        """,
        name,
    )
    assert sorted(done.stdout.splitlines()) == ["printed 7", "top level"]
    assert done.stderr == ""


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_map_works_during_an_import_in_threads_in_a_map_and_in_a_daemonic_process(name, script, tmp_path):
    (tmp_path / "at_import.py").write_text(
        "import os, sys, parmap\n"
        "from tests.execution import support\n"
        "support.log('imports', os.getpid())\n"
        "assert len(support.logged('imports')) < 6, 'workers are starting workers without end'\n"
        "def double(item): return 2 * item\n"
        "DOUBLED = list(parmap.imap(double, range(3), **support.keywords(sys.argv[1])))\n"
    )
    done = script(
        """
        import multiprocessing, sys, threading
        import parmap
        from tests.execution import support
        import at_import

        options = support.keywords(sys.argv[1])
        assert at_import.DOUBLED == [0, 2, 4] and len(support.logged("imports")) == 1
        assert list(parmap.imap(at_import.double, [5], **options)) == [10]
        assert len(support.logged("imports")) <= 2

        def total(count):
            return sum(parmap.imap(lambda item: item + 1, range(count), **options))

        assert list(parmap.imap(total, [3], **options)) == [6]

        if sys.platform == "linux":
            daemon = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(total(4)), daemon=True)
            daemon.start()
            daemon.join()
            assert daemon.exitcode == 10

        def report(count):
            sys.stdout.write(f"{total(count)}\\n")

        threads = [threading.Thread(target=report, args=(count,)) for count in (100, 200, 300)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        """,
        name,
    )
    assert sorted(map(int, done.stdout.split())) == [5050, 20100, 45150], done.stderr


@pytest.mark.parametrize(
    ("name", "maps"),
    [("multiprocessing-fork", 240), ("pathos-fork", 60), ("multiprocessing-forkserver", 6), ("loky", 6)],
)
def test_nothing_piles_up_over_many_maps(name, maps, script, tmp_path):
    done = script(
        """
        import contextlib, gc, json, os, sys, tempfile, threading
        import psutil
        import parmap
        from tests.execution import support

        tempfile.tempdir = os.getcwd()
        gc.disable()

        def work(item):
            return os._exit(1) if item == "crash" else 1 / item

        def three_maps():
            options = support.keywords(sys.argv[1], retries=0)
            next(parmap.imap(work, range(1, 999), **options))
            for items in ([1, 0], [1, "crash"]):
                with contextlib.suppress(ZeroDivisionError, parmap.WorkerDiedError):
                    list(parmap.imap(work, items, **options))
            me = psutil.Process()
            handles = me.num_handles() if support.ON_WINDOWS else me.num_fds()
            return handles, me.num_threads(), len(me.children(recursive=True)), len(os.listdir())

        print(json.dumps([three_maps() for _ in range(int(sys.argv[2]) // 3)]))
        """,
        name,
        maps,
    )
    # The system counts a thread for a moment after it was joined, so the least of several counts is taken.
    counts = json.loads(done.stdout)
    halves = counts[: len(counts) // 2], counts[len(counts) // 2 :]
    early, late = ([min(column) for column in zip(*half, strict=True)] for half in halves)
    assert late == early


@pytest.mark.needs("fork")
def test_a_death_is_noticed_while_a_child_of_the_worker_holds_its_socket(script):
    done = script("""
        import os, signal
        import parmap

        reader, writer = os.pipe()

        def work(item):
            if os.fork() == 0:
                os.close(writer)
                os.closerange(1, 3)
                os.read(reader, 1)
            os._exit(5)

        try:
            list(parmap.imap(work, [0], num_proc=1, retries=0))
        except parmap.WorkerDiedError as error:
            print(error)
    """)
    assert "exited with code 5 at item 0" in done.stdout


@pytest.mark.needs("fork")
def test_a_fork_that_returns_from_the_function_sends_no_second_result(script):
    done = script("""
        import os, parmap

        def work(item):
            if child := os.fork():
                os.waitpid(child, 0)
            return item if child else "from the child"

        print(list(parmap.imap(work, range(4), num_proc=2)))
    """)
    assert done.stdout == "[0, 1, 2, 3]\n"


def test_a_program_that_the_function_started_outlives_a_map_that_ends_well():
    def start(port):
        echo = f"import socket; peer = socket.create_connection(('127.0.0.1', {port})); peer.send(peer.recv(1))"
        return subprocess.Popen([sys.executable, "-S", "-c", echo]).pid

    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(100)
        pids = list(parmap.imap(start, [server.getsockname()[1]], num_proc=1))
        with server.accept()[0] as connection:
            connection.sendall(b"?")
            assert connection.recv(1) == b"?"
    support.wait_until_gone(pids)


@pytest.mark.parametrize("name", ["multiprocessing-fork", "loky"])
def test_a_file_that_setup_opened_is_flushed_when_the_map_ends(name, script, tmp_path):
    script(
        """
        import sys, parmap
        from tests.execution import support

        options = support.keywords(sys.argv[1], setup=lambda: {"file": open("out", "a")})
        list(parmap.imap(lambda item, file: file.write(f"{item}\\n"), range(50), **options))
        """,
        name,
    )
    assert sorted(support.logged(tmp_path / "out")) == list(range(50))


@pytest.mark.needs("fork")
def test_the_fallbacks_for_other_systems_carry_a_map_and_end_its_workers(script):
    done = script("""
        import fcntl, os, signal
        import parmap
        from tests.execution import support

        for module, name in ((os, "memfd_create"), (fcntl, "F_SETSIG"), (signal, "SIGRTMIN")):
            vars(module).pop(name, None)
        try:
            list(parmap.imap(lambda item: support.stall_in_c(), [0], timeout=0.2, start_method="fork"))
        except parmap.TaskTimeoutError as error:
            assert "in stall_in_c" in str(error)
        parent = os.getpid()

        def work(item):
            print(os.getpid(), flush=True)
            os.closerange(1, 3)
            os.kill(parent, signal.SIGKILL)
            support.wait_for(bool, 600)

        if os.fork() == 0:
            parent = os.getpid()
            list(parmap.imap(work, [0], num_proc=1, start_method="fork"))
        os.wait()
    """)
    support.wait_until_gone([int(done.stdout)])


@pytest.mark.needs("fork")
def test_forking_as_asked_warns_of_a_hazard_that_auto_avoids(script):
    done = script("""
        import threading, parmap

        threading.Thread(target=lambda: threading.Event().wait(), name="logger", daemon=True).start()
        for options in ({}, {"backend": "multiprocessing"}, {"start_method": "fork"}):
            results = parmap.imap(abs, [-1], num_proc=1, **options)
            print(*results, results.report.backend, results.report.start_method)
    """)
    assert done.stdout.splitlines() == ["1 loky spawn", "1 multiprocessing spawn", "1 multiprocessing fork"]
    assert done.stderr.count("RuntimeWarning: forking as asked") == 1 and "logger" in done.stderr


@pytest.mark.needs("fork")
def test_a_short_fault_campaign_finds_nothing(script):
    backends = "multiprocessing:fork multiprocess:fork pathos:fork loky serial"
    done = script(
        "import sys\nfrom bench.faults import main\nif __name__ == '__main__': sys.exit(main(sys.argv[1:]))",
        *f"--faults 200 --seed 1 --stall-seconds 1.5 --json --backends {backends}".split(),
    )
    result = json.loads(done.stdout)
    total = result["total"]
    assert total["faults"] >= 200 and {"kill", "segfault", "raise", "kill at a random moment"} <= set(result["kinds"])
    assert [total[key] for key in ("hangs", "wrong rows", "wrong errors", "processes left")] == [0, 0, 0, 0]


@pytest.mark.needs("fork")
def test_text_that_is_written_just_before_a_fork_is_printed_once(run_script, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    done = run_script("""
        import os, sys, parmap
        # As another thread may, after multiprocessing has flushed.
        os.register_at_fork(before=lambda: sys.stdout.write("parent\\n"))
        list(parmap.imap(print, ["worker"], num_proc=1, start_method="fork"))
    """)
    assert sorted(done.stdout.split()) == ["parent", "worker"]
