import ast
import dataclasses
import importlib
import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest

import parmap
from parmap import imap
from parmap.execution import RunOptions
from parmap.execution.backends import registry
from parmap.execution.guards import usable_cpus
from tests.execution import support

on_the_example = pytest.mark.parametrize("name", ["subprocess"], indirect=True)


def test_a_copy_of_an_executor_has_none_of_its_workers():
    with parmap.get_executor("loky") as original:
        (first,) = imap(lambda item: os.getpid(), [0], backend=original)
        with pickle.loads(pickle.dumps(original)) as copy:
            assert list(imap(lambda item: os.getpid(), [0], backend=copy)) != [first]
        assert list(imap(lambda item: os.getpid(), [0], backend=original)) == [first]


def test_the_executor_interface_is_small_and_leaves_all_other_names_to_a_subclass():
    names = {name for name in vars(parmap.Executor) if not name.startswith(("__", "_abc_"))}
    assert parmap.Executor.__abstractmethods__ == {"start", "send", "wait", "kill"}
    assert names == {*parmap.Executor.__abstractmethods__, "beside", "close", "start_methods"}


@on_the_example
def test_no_attribute_of_a_subclass_is_taken_for_a_trait(name):
    def trap(self):
        raise AssertionError("parmap read an attribute that is the subclass's own")

    likely = "in_process can_kill prefers_dill is_local ends_with_parent notes why_waiting traits workers idle warm"
    example = importlib.import_module("my_package").SubprocessExecutor
    names = [prefix + name for name in likely.split() for prefix in ("", "_")]

    # It is frozen and unhashable, and its __init__ does not call Executor's.
    @dataclasses.dataclass(frozen=True)
    class Released(type("Traps", (example,), dict.fromkeys(names, property(trap)))):
        capacity: list

    with Released(["gpu-1"]) as executor:
        assert RunOptions(backend=executor).workers() == usable_cpus()
        first, second = (list(imap(lambda _: os.getpid(), [0], backend=executor, timeout=100)) for _ in range(2))
        assert first == second != [os.getpid()]
    support.wait_until_gone(first)


@on_the_example
def test_a_third_party_declares_traits_and_a_subclass_inherits_them(name):
    example = importlib.import_module("my_package").SubprocessExecutor

    class Cluster(example, capacity=lambda self: self.nodes * 3, prefers_dill=True, notes=["on the queue 'long'"]):
        nodes = 5

    class Gentle(Cluster, can_kill=False):
        pass

    parmap.register_backend("gentle", Gentle)
    for backend in ("gentle", Gentle()):
        plan = parmap.explain(abs, backend=backend)
        assert (plan.num_proc, plan.serializer) == (15, "dill") and "on the queue 'long'" in plan.reasons
        with pytest.raises(ValueError, match=r"timeout=1 needs a worker process that can be killed.*'gentle'"):
            imap(abs, [], backend=backend, timeout=1)
    with pytest.raises(TypeError, match=r"(?s)It got capasity.*capacity"):
        type("Misspelled", (example,), {}, capasity=3)


class OneThread(parmap.Executor, in_process=True):
    def start(self, bootstrap, start_method):
        self.pool, self.futures = ThreadPoolExecutor(1, "other"), []
        return self.pool.submit(bootstrap).result()

    def send(self, slot, message):
        self.futures.append(self.pool.submit(slot, message))

    def wait(self, slots, timeout):
        return [(slots[0], self.futures.pop(0).result())] if wait(self.futures[:1], timeout).done else []

    def kill(self, slot):
        self.pool.shutdown()


def test_a_third_party_can_run_in_this_process_with_nothing_serialized(tmp_path):
    with open(tmp_path / "out", "w") as file, OneThread() as executor:
        results = imap(lambda item: file.write(item) and threading.current_thread().name, "ab", backend=executor)
        assert list(results) == ["other_0"] * 2 and results.report.backend == "OneThread"
    assert (tmp_path / "out").read_text() == "ab"


def test_a_backend_of_threads_that_declares_nothing_leaves_the_callers_logging_alone(run_script):
    done = run_script("""
        import logging, queue, sys
        from concurrent.futures import ThreadPoolExecutor
        import parmap

        class Threads(parmap.Executor):
            replies = queue.SimpleQueue()
            def start(self, bootstrap, start_method):
                return ThreadPoolExecutor(1), bootstrap()
            def send(self, slot, message):
                slot[0].submit(lambda: self.replies.put((slot, slot[1](message))))
            def wait(self, slots, timeout):
                return [self.replies.get()]
            def kill(self, slot):
                slot[0].shutdown()

        logging.basicConfig(stream=sys.stdout, format="%(message)s")
        list(parmap.imap(lambda word: logging.warning(word), ["during"], backend=Threads()))
        logging.warning("after")
    """)
    assert done.stdout.split() == ["during", "after"]


def test_no_code_outside_the_backends_names_one():
    # The libraries of the same names are looked for in stacks and in sys.modules.
    # A hazard is called "threads" too. A default of the public `Report` is the one exception.
    exempt = {
        "execution/guards/threads.py",
        "execution/guards/hazards.py",
        "introspect",
        "system/launching.py",
        "execution/interface/report.py",
    }
    package, found = Path(parmap.__file__).parent, []
    for path in package.rglob("*.py"):
        name = path.relative_to(package).as_posix()
        if name.startswith(("execution/backends/", *exempt)):
            continue
        for node in ast.walk(ast.parse(path.read_bytes())):
            is_name = isinstance(node, ast.Constant) and node.value in registry._BUILT_IN
            modules = [f"{node.module}.{alias.name}" for alias in node.names] if type(node) is ast.ImportFrom else []
            if is_name or any(".backends." in module and ".backends.registry" not in module for module in modules):
                found.append(f"{name}:{node.lineno}")
    assert found == []
