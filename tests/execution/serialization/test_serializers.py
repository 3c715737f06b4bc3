import functools
import json
import operator
import pickle
import sys
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

import parmap
from parmap.execution.protocol.messages import dumps_value
from parmap.execution.serialization.serializers import loads, probe


def probed(fn, requested="auto", *, prefer_dill=False, inherited=False):
    return probe({"function": fn}, requested=requested, prefer_dill=prefer_dill, inherited=inherited)


def with_lock():
    lock = threading.Lock()

    def guarded(x):
        with lock:
            return x + 1

    return guarded


@pytest.mark.parametrize(
    ("fn", "serializer", "reason"),
    [
        (functools.partial(operator.add, 1), "pickle", "pickle is enough"),
        (lambda x: x + 1, "cloudpickle", "pickle cannot carry <lambda> (it is a lambda"),
        (with_lock(), "dill", "cloudpickle cannot carry guarded → closure 'lock'"),
        (functools.cache(lambda x: x + 1), "dill", "it is an lru_cache"),
    ],
)
def test_the_cheapest_serializer_is_chosen_with_a_reason(fn, serializer, reason):
    found = probed(fn)
    assert found.serializer == serializer
    assert reason in found.reasons[-1]
    assert loads(found.dumps(fn))(1) == 2


@pytest.mark.parametrize("make", [threading.Lock, threading.RLock, threading.Condition])
def test_a_lock_arrives_free(make):
    free, held = make(), make()
    with held:
        locks = loads(probed(print).dumps([free, held]))
    assert [lock.acquire(False) for lock in locks] == [True, True]


def test_a_backend_may_prefer_dill():
    found = probed(json.dumps, prefer_dill=True)
    assert (found.serializer, found.reasons) == ("dill", ["this backend prefers dill"])


@pytest.mark.parametrize(("requested", "path"), [("pickle", "guarded "), ("cloudpickle", "guarded → closure 'lock' ")])
def test_a_serializer_that_was_asked_for_is_not_replaced(requested, path):
    with pytest.raises(parmap.SerializationError, match=f"{requested} cannot carry {path}"):
        probed(with_lock(), requested)


def test_under_fork_nothing_is_serialized():
    numbers = (n for n in range(3))
    found = probed(lambda: numbers, inherited=True)
    assert "inherit" in found.reasons[0]
    assert (found.serializer, probed(json.dumps, inherited=True).serializer) == ("cloudpickle", "pickle")
    with pytest.raises(parmap.SerializationError, match="No serializer can carry <lambda> → closure 'numbers'"):
        probed(lambda: numbers)


@pytest.mark.parametrize("requested", ["auto", "pickle", "cloudpickle", "dill"])
@pytest.mark.parametrize("mode", ["w", "w+", "a", "r+b", "closed"])
def test_a_file_is_refused_and_keeps_its_bytes_even_where_the_walk_does_not_see_it(tmp_path, requested, mode):
    path = tmp_path / "kept"
    path.touch()
    with open(path, mode.replace("closed", "w")) as file:
        path.write_text("precious")
        if mode == "closed":
            file.close()
        with pytest.raises(parmap.SerializationError, match=r"an? \w+ file"):
            loads(probed(functools.partial(print, file=file), requested).dumps(file))
        with pytest.raises(parmap.SerializationError, match=r"an? \w+ file"):
            loads(probed(print, requested).dumps([file]))
        with pytest.raises(parmap.SerializationError, match=r"an? \w+ file"):
            pickle.loads(dumps_value({"result": file}))
    assert path.read_text() == "precious"


def test_data_too_deep_to_serialize_is_named_in_a_short_message():
    deep = []
    for _ in range(2 * sys.getrecursionlimit()):
        deep = [deep]
    with pytest.raises(parmap.SerializationError, match=r"<lambda> → closure 'deep' .*RecursionError") as caught:
        probed(lambda: deep, "dill")
    assert len(str(caught.value)) < 500


def test_a_job_that_needs_more_than_its_roots_moves_the_probe_on():
    found = probed(json.dumps)
    assert loads(found.dumps([json.dumps, lambda: 5]))[1]() == 5
    assert found.serializer == "cloudpickle"


def test_each_failure_to_load_tries_the_next_serializer_and_the_last_is_an_error():
    found = probed(json.dumps).fall_back(AttributeError("no such name"))
    assert found.serializer == "cloudpickle"
    assert "could not load what pickle wrote (AttributeError: no such name)" in found.reasons[-1]
    found = found.fall_back(AttributeError("no such name"))
    assert found.serializer == "dill"
    with pytest.raises(parmap.SerializationError, match=r"A worker cannot load the function \(AttributeError"):
        found.fall_back(AttributeError("no such name"))


def test_large_data_travels_with_dill_and_stays_one_object():
    words = {str(number): [number] for number in range(5_000)}
    first, second = loads(probed(print, "dill").dumps([words, words]))
    assert first == words
    assert first is second


@given(st.recursive(st.none() | st.integers() | st.text() | st.binary(), lambda inner: st.lists(inner), max_leaves=9))
def test_plain_values_are_plain_pickles(value):
    assert pickle.loads(dumps_value(value)) == value


def test_an_exception_with_its_own_init_comes_back_whole():
    class RowError(OSError):
        def __init__(self, row, *, why):
            super().__init__(2, f"row {row}: {why}")
            self.row = row

    error = RowError(3, why="bad")
    error.add_note("a note")
    [copy] = pickle.loads(dumps_value([error]))
    assert (type(copy), str(copy), copy.errno, copy.row, copy.__notes__) == (RowError, str(error), 2, 3, ["a note"])


def test_a_value_that_cannot_travel_is_named():
    with pytest.raises(parmap.SerializationError, match="A generator cannot travel"):
        dumps_value({"rows": (n for n in range(3))})


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Import source as a module of the user's."""

    def build(source):
        (tmp_path / "tuned.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        return __import__("tuned")

    yield build
    sys.modules.pop("tuned", None)


def run(fn, backend, **options):
    results = parmap.imap(fn, [0], num_proc=1, backend=backend, **options)
    return list(results), results.report


def test_a_warm_worker_follows_a_setting_there_and_back_and_pickle_is_still_enough(module):
    tuned = module("LIMIT = 1\ndef limit(x): return LIMIT")
    with parmap.get_executor("loky") as executor:
        for limit in (1, 7, 7, None, 1):
            tuned.LIMIT = limit
            rows, report = run(tuned.limit, executor)
            assert (rows, report.serializer) == ([limit], "pickle")
        assert any("the value of tuned.LIMIT travels" in reason for reason in report.reasons)


def test_a_warm_worker_keeps_a_model_that_it_loaded_but_not_the_state_of_an_earlier_map(module):
    tuned = module("""
import os
MODEL, SEEN = None, []
def use(x):
    global MODEL
    MODEL = MODEL or os.urandom(8)
    SEEN.append(x)
    return MODEL, len(SEEN)
""")
    with parmap.get_executor("loky") as executor:
        first, second = run(tuned.use, executor)[0], run(tuned.use, executor)[0]
    assert first == second


def test_a_module_by_value_is_reported_and_needs_more_than_pickle(module):
    tuned = module("class Limits:\n    top = 1\ndef top(x): return Limits.top")
    tuned.Limits.top = 2
    with parmap.get_executor("loky") as executor:
        rows, report = run(tuned.top, executor)
        assert (rows, report.serializer) == ([2], "cloudpickle")
        assert any("the code of tuned travels by value" in reason for reason in report.reasons)
        with pytest.raises(parmap.SerializationError, match=r"does not match this process in class tuned\.Limits"):
            run(tuned.top, executor, serializer="pickle")
        tuned.Limits.top = 1
        rows, report = run(tuned.top, executor)
        assert (rows, report.serializer) == ([1], "pickle")


@pytest.mark.parametrize(
    ("place", "named"),
    [
        ("SALT", r"global tuned\.SALT"),
        ("TABLE['salt']", r"global tuned\.TABLE"),
        ("Settings.salt", r"class tuned\.Settings"),
    ],
)
def test_a_global_that_can_neither_be_compared_nor_travel_is_named(module, place, named):
    start = "import zlib\nTABLE = {}\nclass Settings: pass\n"
    tuned = module(f"{start}{place} = zlib.compressobj(1)\ndef salt(x): return {place}.flush()")
    exec(f"{place} = zlib.compressobj(9)", vars(tuned))
    with pytest.raises(parmap.SerializationError, match=rf"(?s)cannot tell whether .* {named} .*setup="):
        run(tuned.salt, "loky")


def test_a_library_object_that_is_compared_only_in_part_is_not_used_in_silence(module):
    tuned = module("import hmac\nSIGNER = hmac.new(b'key', digestmod='md5')\ndef sign(x): return SIGNER.hexdigest()")
    with pytest.warns(RuntimeWarning, match=r"each worker imports its own global tuned\.SIGNER"):
        assert run(tuned.sign, "loky")[0] == [tuned.sign(0)]


def test_a_function_that_finds_its_helpers_by_a_string_travels_with_them(run_script):
    script = """
        import math, parmap
        STEP, log = 2, open("log", "w")
        def add(x): return x + STEP
        def call(name): return globals()[name](1), eval("math.floor(STEP)")
        print(*parmap.imap(call, ["add"], num_proc=1, backend="loky"))
    """
    assert run_script(script).stdout == "(3, 2)\n"


def test_a_function_of_a_script_that_was_itself_spawned_travels(run_script):
    script = """
        import multiprocessing, parmap
        STEP = 2
        def add(x): return x + STEP
        def rank(): print(*parmap.imap(add, [1], num_proc=1, backend="loky"))
        if __name__ == "__main__":
            process = multiprocessing.get_context("spawn").Process(target=rank)
            process.start()
            process.join()
    """
    done = run_script(script)
    assert done.stdout == "3\n", done.stderr


def test_the_half_made_lists_inside_a_compiled_object_do_not_crash_the_walk(run_script):
    done = run_script("""
        from xml.etree.ElementTree import XMLParser
        from parmap.introspect import StateWatch, walk

        roots = {"function": XMLParser()}
        print(StateWatch(roots).changed(), walk(roots).resources, *walk(roots, digest=True).unhashable)
    """)
    assert done.stdout.startswith("perhaps XMLParser, ")
    assert " [] XMLParser: " in done.stdout
