"""Workers that are not forked from the caller start once, and each map still gets clean ones."""

import importlib
import os
import re
import signal
import sys
import textwrap
import threading
from pathlib import Path

import pytest

import parmap
from parmap.execution.backends import templates
from tests.execution import support

FRESH = ["multiprocessing-spawn", "multiprocess-forkserver", "pathos-spawn", "loky"]
COUNTED = """
    import os
    from tests.execution import support

    support.log("imports", os.getpid())
    MODE, FOLDER, NOTES = os.environ.get("LIBRARY_MODE"), os.getcwd(), []

    def facts():
        return MODE, FOLDER
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Write a module and import it: a library by default, or with `folder="own"` one of the user's."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(templates, "_unfit", {})
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    for folder in ("site-packages", "own"):
        (tmp_path / folder).mkdir()
        monkeypatch.syspath_prepend(tmp_path / folder)
    names = set()

    def write(name, source, folder="site-packages", *, load=True):
        (tmp_path / folder / f"{name}.py").write_text(textwrap.dedent(source))
        names.add(name)
        importlib.invalidate_caches()
        if load:
            return importlib.reload(sys.modules[name]) if name in sys.modules else importlib.import_module(name)

    yield write
    for name in names:
        sys.modules.pop(name, None)


def called(function, name="multiprocessing-spawn", **more):
    """Return what the function gives in a worker, and the report."""
    results = parmap.imap(lambda _: function(), [0], **support.keywords(name, num_proc=1, **more))
    (value,) = results
    return value, " ".join(results.report.reasons)


def there(function, *more, **keywords):
    return called(function, *more, **keywords)[0]


@pytest.mark.filterwarnings("ignore:The function changes")
@pytest.mark.parametrize("name", FRESH)
def test_a_library_is_imported_once_for_all_workers_and_maps_and_nothing_is_left_of_a_function(name, install):
    library = install("library", COUNTED)
    own = install("own", "import library\nCALLS = []\ndef count():\n    return len(CALLS)", "own")

    def litter(_):
        import json

        seen = own.count(), len(own.library.NOTES), json.dumps(1), os.environ.get("LITTER"), os.getcwd(), os.umask(0o77)
        own.CALLS.append(1)
        own.library.NOTES.append(1)
        json.dumps = lambda value: "patched"
        os.environ["LITTER"] = "left"
        os.chdir("/")
        return os.getpid(), seen

    mask = os.umask(0)
    os.umask(mask)
    runs = [parmap.imap(litter, [0], **support.keywords(name)) for _ in range(3)]
    pids, seen = zip(*(value for run in runs for value in run), strict=True)

    assert seen == ((0, 0, "1", None, os.getcwd(), mask),) * 3
    assert len(set(pids)) == 3 and not any(map(support.is_alive, pids))
    assert list(parmap.imap(lambda _: library.facts(), range(2), **support.keywords(name))) == [library.facts()] * 2
    assert len(support.logged("imports")) == 2
    report = runs[-1].report
    assert (report.backend, report.start_method) == (name.partition("-")[0], name.partition("-")[2] or "spawn")
    assert any("forked from a clean process" in reason for reason in report.reasons)


def test_auto_beside_an_unknown_thread_starts_once_too(install):
    library, stop = install("library", COUNTED), threading.Event()
    thread = threading.Thread(target=lambda: stop.wait())
    thread.start()
    try:
        runs = [called(lambda: library.facts() and os.getppid(), "auto") for _ in range(2)]
    finally:
        stop.set()
        thread.join()
    assert runs[0][0] == runs[1][0] != os.getpid() and "no fork" in runs[1][1]
    assert len(support.logged("imports")) == 2


def test_a_library_that_workers_import_late_is_kept_only_if_the_caller_has_it_too(install):
    install("library", COUNTED)
    install("stranger", "import json\njson.dumps = repr", load=False)

    def late():
        had = [name in sys.modules for name in ("library", "stranger")]
        for name in ("library", "stranger"):
            importlib.import_module(name)
        return had

    assert [there(late) for _ in range(2)][1] == [True, False]
    assert there(lambda: __import__("json").dumps(None)) == "null"


def test_edited_modules_are_followed(install):
    plugin = install("plugin", "VALUE = 1", "own")
    library = install("library", "import plugin\ndef value():\n    return 'old', plugin.VALUE")
    own = install("own", "def value():\n    return 'old'", "own")

    def values():
        return own.value(), library.value(), os.getppid()

    *seen, template = there(values)
    assert seen == ["old", ("old", 1)]
    install("own", "def value():\n    return 'newer'", "own")
    assert there(values) == ("newer", ("old", 1), template)
    install("plugin", "VALUE = 22", "own", load=False)
    plugin.VALUE = 22
    assert there(values)[:2] == ("newer", ("old", 22))
    install("library", "def value():\n    return 'newer'")
    assert there(values)[:2] == ("newer", "newer")


def test_a_library_is_imported_under_the_present_variables_folder_and_limits(install, tmp_path, monkeypatch):
    library = install("library", COUNTED)
    assert there(library.facts) == (None, str(tmp_path))
    monkeypatch.setenv("LIBRARY_MODE", "fast")
    assert there(library.facts) == ("fast", str(tmp_path))
    monkeypatch.chdir("own")
    assert there(library.facts) == ("fast", str(tmp_path / "own"))
    earlier = os.umask(0o57)
    try:
        assert there(lambda: os.umask(0)) == 0o57
    finally:
        os.umask(earlier)


def test_a_function_that_sets_a_variable_and_then_imports_a_library_gets_a_new_import(install):
    library = install("library", COUNTED)

    def choose_mode():
        os.environ["LIBRARY_MODE"] = "chosen"
        import library

        return library.MODE

    assert there(library.facts)[0] is None
    mode, reasons = called(choose_mode)
    assert mode == "chosen" and "may set a variable before it imports library" in reasons


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (
            """
            from concurrent.futures import ThreadPoolExecutor
            HELD = ThreadPoolExecutor(1)
            HELD.submit(int).result()
            value = lambda: HELD.submit(str, "a").result(30)
            close = HELD.shutdown
            """,
            "starts a thread",
        ),
        (
            """
            HELD = open(__file__, "rb", buffering=0)  # a
            value = lambda: HELD.read().decode().partition("# ")[2][:1]
            close = HELD.close
            """,
            "keeps .*library.py open",
        ),
        (
            """
            import mmap
            HELD = mmap.mmap(-1, 1)
            close = HELD.close
            def value():
                HELD[0] += 1
                return " ab"[HELD[0]]
            """,
            "keeps /dev/zero",
        ),
    ],
    ids=["thread", "file", "memory"],
)
def test_a_library_whose_import_a_fork_would_not_repeat_is_imported_by_each_worker(source, cause, install):
    library = install("library", source)
    try:
        runs = [called(lambda: (library.value(), os.getppid())) for _ in range(2)]
    finally:
        library.close()
    assert runs[0][0] == runs[1][0] and runs[0][0][0] == "a"
    assert re.search(f"each worker imports library for itself, since that import {cause}", runs[1][1])


def test_a_librarys_own_generators_differ_between_workers_unless_it_gave_them_a_seed(install):
    library = install(
        "library",
        """
        import random
        from numpy.random import RandomState, default_rng

        KINDS = random.Random, default_rng, RandomState
        FREE, SEEDED = [kind() for kind in KINDS], [kind(7) for kind in KINDS]

        def draw():
            return [[generator.random() for generator in group] for group in (FREE, SEEDED)]
        """,
    )
    (free, seeded), (other_free, other_seeded) = there(library.draw), there(library.draw)
    assert len({*free, *other_free}) == 6
    assert seeded == other_seeded == library.draw()[1]


def test_output_goes_where_the_callers_goes_now_and_no_pipe_is_held_open(install):
    library = install("library", "print('imported')\ndef say():\n    print('said')")
    for _ in range(2):
        (reader, writer), saved = os.pipe(), os.dup(1)
        os.dup2(writer, 1)
        try:
            there(library.say)
        finally:
            os.dup2(saved, 1)
            os.close(saved)
            os.close(writer)
        os.set_blocking(reader, False)
        assert os.read(reader, 100) == b"said\n"
        os.close(reader)
    assert os.readlink(f"/proc/{there(os.getppid)}/fd/1") == os.devnull


def test_a_template_ends_when_idle_but_not_under_a_running_map_and_the_next_map_starts_another(monkeypatch):
    monkeypatch.setenv("PARMAP_IDLE_SECONDS", "0.01")
    first = parmap.imap(lambda _: os.getppid(), iter(range(5000)), num_proc=1, start_method="spawn")
    template = next(first)
    monkeypatch.setenv("PARMAP_IDLE_SECONDS", "0.02")
    other = there(os.getppid)
    support.wait_until_gone([other])

    assert set(first) == {template} and first.report.retries == 0
    support.wait_until_gone([template])
    assert there(os.getppid) not in (template, other, os.getpid())


def test_a_template_with_much_memory_ends_with_its_map(install, monkeypatch):
    monkeypatch.setattr(templates, "MOST_IDLE_BYTES", 100 << 20)
    assert there(os.getppid) == there(os.getppid)
    library = install("library", "import os\nMODEL = b'w' * (100 << 20)\nparent = lambda: os.getppid()")
    support.wait_until_gone([there(lambda: library.parent())])


def test_a_killed_template_costs_a_retry_and_no_row(tmp_path):
    def work(item):
        if item == 3 and support.first_time(tmp_path / "killed"):
            os.kill(os.getppid(), signal.SIGKILL)
            support.wait_for(bool)
        return item

    assert there(os.getppid) != os.getpid()
    results = parmap.imap(work, range(8), num_proc=2, start_method="spawn")
    assert list(results) == list(range(8)) and results.report.retries >= 1


def test_an_import_that_ends_the_template_leaves_the_start_to_the_backend(install):
    source = """
        import multiprocessing, os
        from tests.execution import support
        if multiprocessing.current_process().name == "parmap-template":
            support.log("templates", os.getpid())
            os._exit(1)
        parent = lambda: os.getppid()
    """
    library = install("library", source)
    results = parmap.imap(lambda _: library.parent(), range(2), num_proc=2, start_method="spawn")
    assert list(results) == [os.getpid()] * 2 and len(support.logged("templates")) == 1
    assert "did not get through its imports" in " ".join(results.report.reasons)


def test_ctrl_c_ends_the_wait_for_a_templates_import_and_the_next_map_works(install):
    source = f"""
        import os, signal
        from tests.execution import support
        if os.getpid() != {os.getpid()} and support.first_time("interrupted"):
            support.log("templates", os.getpid())
            os.kill({os.getpid()}, signal.SIGINT)
            support.wait_for(lambda: os.path.exists("go on"))
        parent = lambda: os.getppid()
    """
    library = install("library", source)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            there(lambda: library.parent())
    finally:
        signal.signal(signal.SIGINT, handler)
    assert there(lambda: library.parent()) not in (os.getpid(), *support.logged("templates"))
    support.first_time("go on")
    support.wait_until_gone(support.logged("templates"))


def test_with_no_idle_time_or_no_safe_fork_each_worker_is_a_new_interpreter(monkeypatch):
    monkeypatch.setenv("PARMAP_IDLE_SECONDS", "soon")
    with pytest.raises(ValueError, match="PARMAP_IDLE_SECONDS must be a number of seconds from 0 up, not 'soon'"):
        there(os.getppid)
    monkeypatch.setenv("PARMAP_IDLE_SECONDS", "0")
    parent, reasons = called(os.getppid)
    assert parent == os.getpid() and "new interpreter: PARMAP_IDLE_SECONDS is 0" in reasons
    monkeypatch.delenv("PARMAP_IDLE_SECONDS")
    monkeypatch.setattr("parmap.system.processes.PLATFORM", "darwin")
    parent, reasons = called(os.getppid)
    assert parent == os.getpid() and "new interpreter: macOS" in reasons


@pytest.mark.parametrize("end", ["pass", "os.kill(os.getpid(), 9)"])
def test_an_idle_template_ends_with_its_caller_though_a_forked_child_lives_on_with_its_own(end, run_script, tmp_path):
    run_script(
        f"""
        import multiprocessing, os, time, parmap
        from tests.execution import support

        def template():
            return next(parmap.imap(lambda _: os.getppid(), [0], backend="loky", num_proc=1))

        support.log("pids", first := template())
        if os.fork() == 0:
            with open("log", "w") as log:
                os.dup2(log.fileno(), 1), os.dup2(log.fileno(), 2)
            support.log("pids", template())
            support.wait_until_gone([first])
            support.log("pids", os.getpid())
            os._exit(0)
        support.wait_for(lambda: len(support.logged("pids")) == 2)
        assert template() == first
        support.first_time("done")
        {end}
        """,
        env={"PYTHONPATH": str(Path(__file__).parents[3])},
        check=False,
    )
    support.wait_for(lambda: len(support.logged(tmp_path / "pids")) == 3)
    pids = support.logged(tmp_path / "pids")
    assert (tmp_path / "done").exists() and len(set(pids)) == 3
    support.wait_until_gone(pids)
