"""What the calls turn out to use is checked before a hit and before a resume."""

import decimal
import importlib
import importlib.util
import os
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from configparser import ConfigParser
from functools import cache
from os import environ as ENV
from os import getenv as lookup
from pathlib import Path

import numpy as np
import pytest

from parmap import Dataset, get_executor


def env(name):
    return os.environ.get(name)


@pytest.fixture
def rows(cache_dir):
    Dataset.from_dict({"n": range(6), "name": ["MODE"] * 6}).save_to_disk(cache_dir.parent / "rows")
    return Dataset.load_from_disk(cache_dir.parent / "rows")


def outcome(ds):
    return ds[-1]["y"], ds.report.cached


READS = {
    "alias": lambda row: {"y": ENV.get("MODE")},
    "renamed getenv": lambda row: {"y": lookup("MODE")},
    "helper": lambda row: {"y": env("MODE")},
    "expandvars": lambda row: {"y": os.path.expandvars("$MODE")},
    "computed name": lambda row: {"y": os.environ[row["name"]]},
    "bytes": lambda row: {"y": os.getenvb(row["name"].encode()).decode()},
    "handed to a library": lambda row: {"y": ConfigParser(ENV, strict=False, interpolation=None)["DEFAULT"]["mode"]},
    "copy": lambda row: {"y": ENV.copy()[row["name"]]},
    "iteration": lambda row: {"y": next(value for name, value in ENV.items() if name == row["name"])},
}


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("num_proc", [None, 2])
def test_a_variable_counts_by_whichever_route_it_is_read(rows, monkeypatch, cache_dir, read, num_proc):
    monkeypatch.setenv("MODE", "first secret")
    assert outcome(rows.map(READS[read], num_proc=num_proc)) == ("first secret", False)
    monkeypatch.setenv("SLURM_JOB_ID", "2")
    assert outcome(rows.map(READS[read])) == ("first secret", True)
    monkeypatch.setenv("MODE", "second")
    out = rows.map(READS[read])
    assert outcome(out) == ("second", False)
    assert out.report.reasons[-1].endswith(": environment variable MODE")
    monkeypatch.setenv("MODE", "first secret")
    assert outcome(rows.map(READS[read])) == ("first secret", True)
    assert not any(b"secret" in path.read_bytes() for path in cache_dir.rglob("*.json*"))


@pytest.mark.parametrize("fn", [lambda row: {"y": env("MODE") is not None}, lambda row: {"y": "MODE" in list(ENV)}])
def test_a_variable_that_was_unset_counts_and_so_do_the_steps_after_it(rows, monkeypatch, fn):
    def pipeline():
        return outcome(rows.map(fn).map(lambda row: {"y": repr(row["y"])}))

    assert [pipeline(), pipeline()] == [("False", False), ("False", True)]
    monkeypatch.setenv("MODE", "")
    assert pipeline() == ("True", False)


def test_what_libraries_read_and_what_the_function_sets_itself_do_not_count(rows, monkeypatch):
    def fn(row):
        ENV["LAST_ROW"] = str(row["n"])
        urllib.request.getproxies()
        tempfile._candidate_tempdir_list()
        return {"y": env("LAST_ROW") + (env("OMP_NUM_THREADS") or "")[:0]}

    monkeypatch.setenv("LAST_ROW", "none")
    rows.map(fn, num_proc=1)
    for name in ("TMPDIR", "no_proxy", "LAST_ROW", "UNRELATED"):
        monkeypatch.setenv(name, "other")
    assert outcome(rows.map(fn)) == ("5", True)


def test_a_variable_that_a_library_is_told_to_read_counts(rows, monkeypatch, tmp_path):
    (site := tmp_path / "site-packages").mkdir()
    (site / "settings_lib.py").write_text("import os\ndef get(key): return os.getenv(key) or os.getenv('LIB_RUN')")
    monkeypatch.syspath_prepend(site)
    get = importlib.import_module("settings_lib").get

    def run():
        return outcome(rows.map(lambda row: {"y": get("MODE") == "b"}))

    assert run() == (False, False)
    monkeypatch.setenv("LIB_RUN", "2")
    assert run() == (False, True)
    monkeypatch.setenv("MODE", "b")
    assert run() == (True, False)


@cache
def remembered_mode():
    return env("MODE")


def test_a_variable_behind_an_lru_cache_counts_for_each_map_that_uses_it(rows, monkeypatch):
    def second(row):
        return {"y": remembered_mode()}

    monkeypatch.setenv("MODE", "a")
    rows.map(lambda row: {"x": remembered_mode()})
    assert [outcome(rows.map(second)) for _ in range(2)] == [("a", False), ("a", True)]
    remembered_mode.cache_clear()
    monkeypatch.setenv("MODE", "b")
    assert outcome(rows.map(second)) == ("b", False)


def test_what_a_setup_read_counts_also_where_a_warm_worker_remembers_it(rows, monkeypatch):
    def setup():
        return {"mode": lookup("MODE")}

    with get_executor("multiprocessing") as warm:
        for mode in "ab":
            monkeypatch.setenv("MODE", mode)
            for fn in (lambda row, mode: {"y": mode}, lambda row, mode: {"y": mode, "z": 0}):
                assert outcome(rows.map(fn, setup=setup, backend=warm, num_proc=1)) == (mode, False)


def test_a_generator_is_run_again_when_a_variable_that_it_read_changes(cache_dir, monkeypatch):
    def generate():
        yield {"y": env("MODE")}

    for mode in "ab":
        monkeypatch.setenv("MODE", mode)
        assert Dataset.from_generator(generate)[0] == {"y": mode}


def test_a_changed_variable_starts_an_unfinished_map_from_the_first_row(rows, monkeypatch, tmp_path):
    def fn(row):
        return {"y": env("MODE"), "ok": 1 / (row["n"] < 4 or (tmp_path / "mended").exists())}

    monkeypatch.setenv("MODE", "a")
    with pytest.raises(ZeroDivisionError, match="4 of 6 rows are saved"):
        rows.map(fn)
    (tmp_path / "mended").touch()
    monkeypatch.setenv("MODE", "b")
    out = rows.map(fn)
    assert out[:]["y"] == ["b"] * 6
    assert "first row: changed since the unfinished run: environment variable MODE" in out.report.reasons[-1]


def test_the_hooks_are_gone_after_a_map(rows):
    def hooked():
        return __import__, type(os.environ).__getitem__, importlib.machinery.SourceFileLoader.exec_module

    before = hooked()
    with pytest.raises(KeyError):
        rows.map(lambda row: {"y": ENV["NO_SUCH_NAME"]})
    assert hooked() == before


@pytest.fixture
def lib(tmp_path, monkeypatch):
    """Write modules to `lib/`. Each call also forgets them, as a new run of a script would."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", path := [*sys.path])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    start = [*path]

    def write(**sources):
        for name, source in sources.items():
            file = Path("lib", *name.split("__")).with_suffix(".py")
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(source)
        for name in [name for name in sys.modules if name.startswith("plug")]:
            del sys.modules[name]
        path[:] = start
        sys.path_importer_cache.pop("lib", None)
        importlib.invalidate_caches()

    yield write
    write()


def after_insert(row):
    sys.path.insert(0, "lib")
    import plug

    return {"y": plug.value()}


def by_computed_name(row):
    sys.path.insert(0, "lib")
    return {"y": importlib.import_module("PLUG".lower()).value()}


def by_builtin(row):
    sys.path.insert(0, "lib")
    return {"y": __import__("PLUG".lower()).value()}


def load(name):
    spec = importlib.util.spec_from_file_location(name, "lib/plug.py")
    module = importlib.util.module_from_spec(spec)
    sys.path.insert(0, "lib")
    spec.loader.exec_module(module)
    return module


def by_file(row):
    return {"y": load("code").value()}


def by_file_once(row):
    if (name := "PLUG".lower()) not in sys.modules:
        sys.modules[name] = load(name)
    return {"y": sys.modules[name].value()}


PLUG = "from plugs.inner import N\ndef value(): return N + {}"


@pytest.mark.parametrize("fn", [after_insert, by_computed_name, by_builtin, by_file, by_file_once])
@pytest.mark.parametrize("num_proc", [None, 2])
def test_a_module_that_the_calls_load_counts_with_those_that_it_imports(rows, lib, fn, num_proc):
    def run(**edits):
        lib(**edits)
        return rows.map(fn, num_proc=num_proc)

    assert outcome(run(plug=PLUG.format(1), plugs__inner="N = 10")) == (11, False)
    assert outcome(run(plug="# A comment\n" + PLUG.format(1))) == (11, True)
    out = run(plug=PLUG.format(2))
    assert (*outcome(out), out.report.reasons[-1].split(": ")[-1]) == (12, False, "module lib/plug.py")
    assert outcome(run(plugs__inner="N = 20")) == (22, False)


@pytest.mark.parametrize("fn", [by_computed_name, by_file_once])
def test_a_module_counts_where_an_earlier_map_has_loaded_it(rows, lib, monkeypatch, fn):
    def run(**edits):
        lib(**edits)
        path = [*sys.path]
        rows.select([0]).map(fn)
        sys.path[:] = path
        return outcome(rows.map(fn))

    source = "from os import getenv as get\nMODE = get('MODE', '')\ndef value(): return MODE + '{}'"
    assert [run(plug=source.format(1)), run(), run(plug=source.format(2))] == [("1", False), ("1", True), ("2", False)]
    monkeypatch.setenv("MODE", "m")
    assert run() == ("m2", False)


def test_a_module_that_the_script_imported_counts_as_it_is_in_memory(rows, lib):
    def run(setting):
        lib()
        sys.path.insert(0, "lib")
        importlib.import_module("plug").N = setting
        return outcome(rows.map(by_computed_name))

    lib(plug="def value(): return N")
    assert [run(1), run(1), run(2)] == [(1, False), (1, True), (2, False)]


def test_an_edit_that_this_process_has_not_loaded_is_not_taken_for_the_code_that_ran(rows, lib):
    lib(plug="def value(): return 1")
    rows.select([0]).map(by_computed_name)
    Path("lib/plug.py").write_text("def value(): return 2")
    assert outcome(rows.map(by_computed_name)) == (1, False)
    lib()
    assert outcome(rows.map(by_computed_name)) == (2, False)


def test_a_name_that_now_leads_to_another_module_is_a_miss(rows, lib):
    def fn(row):
        try:
            return {"y": importlib.import_module("PLUG".lower()).N}
        except ImportError:
            return {"y": 0}

    lib(a__plug="N = 1", b__plug="N = 2")
    for folder, expected in [("none", 0), ("a", 1), ("b", 2)]:
        for is_hit in (False, True):
            lib()
            sys.path.insert(0, os.path.abspath(f"lib/{folder}"))
            assert outcome(rows.map(fn)) == (expected, is_hit)


def test_workers_that_do_not_fork_record_too(rows, lib, monkeypatch):
    def run(**edits):
        lib(**edits)
        return outcome(rows.map(by_file, num_proc=1, start_method="spawn"))

    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    assert [run(plug="def value(): return 1"), run()] == [(1, False), (1, True)]
    lib(plug="def value(): return 2")
    assert outcome(rows.map(by_file)) == (2, False)


def in_a_thread(row):
    with ThreadPoolExecutor(1) as pool:
        return {"y": pool.submit(env, row["name"]).result()}


def in_a_nested_map(row):
    inner = Dataset.from_dict({"name": [row["name"]]})
    return inner.map(lambda it: {"y": env(it["name"])}, num_proc=1)[0]


@pytest.mark.parametrize("fn", [in_a_thread, in_a_nested_map, lambda row: {"y": Path.home().name}])
def test_a_variable_counts_wherever_the_call_has_it_read(rows, monkeypatch, fn):
    for mode, is_hit in [("a", False), ("a", True), ("b", False)]:
        monkeypatch.setenv("MODE", mode)
        monkeypatch.setenv("HOME", f"/{mode}")
        assert outcome(rows.select([0]).map(fn)) == (mode, is_hit)


def test_another_import_path_is_a_hit_if_it_leads_to_the_same_module(rows, lib):
    lib(plug="def value(): return 1")
    rows.map(after_insert, num_proc=1)
    sys.path.append("elsewhere")
    assert outcome(rows.map(after_insert)) == (1, True)


@pytest.mark.parametrize("setting", [lambda: decimal.localcontext(prec=3), lambda: np.printoptions(precision=3)])
def test_a_setting_of_the_process_counts(rows, setting):
    def fn(row):
        return {"y": f"{decimal.Decimal(1) / 3} {np.ones(1) / 3}"}

    usual, _ = outcome(rows.map(fn))
    with setting():
        out = rows.map(fn)
        assert outcome(out) == (fn(None)["y"], False)
    assert "the setting " in out.report.reasons[-1]
    assert outcome(rows.map(fn)) == (usual, True)


def test_the_time_zone_counts_for_a_function_that_uses_local_time(rows):
    try:
        with pytest.MonkeyPatch.context() as patch:
            for zone, hour in [("UTC0", 0), ("JST-9", 9)]:
                patch.setenv("TZ", zone)
                time.tzset()
                assert outcome(rows.map(lambda row: {"y": time.localtime(0).tm_hour})) == (hour, False)
    finally:
        time.tzset()
