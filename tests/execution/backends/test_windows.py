"""What only Windows does differently. The other files' tests run there too."""

import multiprocessing
import os
import subprocess
import venv
from multiprocessing import connection

import psutil
import pytest

import parmap
from parmap import TaskTimeoutError, WorkerDiedError, imap
from parmap.system.files import machine_temp_folder
from tests.execution import support

pytestmark = pytest.mark.skipif(not support.ON_WINDOWS, reason="it tests what only Windows does")


def test_fork_and_ray_are_refused_with_the_reason(monkeypatch):
    with pytest.raises(ValueError, match="this system has only spawn"):
        list(imap(abs, [1], num_proc=1, start_method="fork"))
    with pytest.raises(NotImplementedError, match='"ray" does not work on Windows'):
        list(imap(abs, [1], num_proc=1, backend="ray"))
    monkeypatch.setenv("PARMAP_START_METHOD", "fork")
    assert parmap.explain(abs, num_proc=1).start_method == "spawn"


def test_a_worker_starts_while_an_earlier_one_has_not_read_its_arguments(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, time\n"
        f"folder = {str(tmp_path)!r}\n"
        "os.mkdir(f'{folder}/{os.getpid()}.booting')\n"
        "while sum(name.endswith('.booting') for name in os.listdir(folder)) < 2:\n"
        "    time.sleep(0.01)\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("MORE_THAN_A_PIPE_HOLDS", "x" * 20_000)
    assert list(imap(abs, [-1, -2], num_proc=2)) == [1, 2]


def test_in_a_virtual_environment_a_killed_parent_takes_its_workers_and_their_children_along(tmp_path):
    """Its python.exe is a launcher, which starts the interpreter as another process."""
    venv.create(tmp_path / "my env", system_site_packages=True)
    source = """if True:
        import os, subprocess, sys, parmap
        from tests.execution import support

        parent = os.getpid()

        def work(item):
            assert sys.prefix.endswith("my env")
            child = subprocess.Popen([sys._base_executable, "-S", "-c", "import time; time.sleep(600)"])
            for pid in (parent, os.getpid(), child.pid):
                support.log("pids", pid)
            support.stall_in_c()

        list(parmap.imap(work, [0], num_proc=1))
    """
    command = [tmp_path / "my env" / "Scripts" / "python.exe", "-c", source]
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | support.importable()) as launcher:
        support.wait_for(lambda: len(support.logged(tmp_path / "pids")) == 3 or launcher.poll() is not None)
        parent, *family = support.logged(tmp_path / "pids")
        assert psutil.Process(parent).ppid() == launcher.pid
        support.kill(parent)
    support.wait_until_gone(family)


class PipeExecutor(parmap.Executor):
    """A third party's backend, whose workers find their status file by its name."""

    def start(self, bootstrap, start_method):
        ours, theirs = multiprocessing.Pipe()
        source = "handle = bootstrap()\nwhile True: pipe.send_bytes(handle(pipe.recv_bytes()))"
        process = multiprocessing.Process(target=exec, args=(source, {"bootstrap": bootstrap, "pipe": theirs}))
        with theirs:
            process.start()
        return process, ours

    def send(self, slot, message):
        slot[1].send_bytes(message)

    def wait(self, slots, timeout):
        ready = connection.wait([pipe for _, pipe in slots], timeout)
        return [(slot, self.read(*slot)) for slot in slots if slot[1] in ready]

    def read(self, process, pipe):
        try:
            return pipe.recv_bytes()
        except (EOFError, OSError):
            return process.join() or process.exitcode

    def kill(self, slot):
        slot[0].kill()
        slot[0].join()
        slot[1].close()


def test_a_third_partys_backend_names_the_row_and_the_stack_and_leaves_no_file():
    def work(item):
        if item == 3:
            support.segfault()
        if item == 7:
            support.stall_in_c()
        return os.getpid()

    before = set(machine_temp_folder().glob("parmap-status-*"))
    with PipeExecutor() as executor:
        options = {"backend": executor, "num_proc": 1, "retries": 0}
        with pytest.raises(WorkerDiedError, match=r"(?s)0xC0000005 at item 3 \(an access violation.*in segfault"):
            list(imap(work, range(5), **options))
        with pytest.raises(TaskTimeoutError, match=r"(?s)at item 0.*in stall_in_c"):
            list(imap(work, [7], timeout=0.3, **options))
        pids = list(imap(work, [0], **options))
    support.wait_until_gone(pids)
    assert set(machine_temp_folder().glob("parmap-status-*")) <= before
