"""What a function logs and warns of reaches the caller alike under every start method."""

import importlib
import logging
import sys
import threading
import warnings

import pytest

import parmap
from parmap import imap
from tests.execution import support

log = logging.getLogger("logs_test")
both = pytest.mark.parametrize("start_method", ["fork", "spawn"])
pytestmark = pytest.mark.filterwarnings("ignore:forking as asked")


class Collector(logging.Handler):
    """Its lines are in memory, and its lock cannot be pickled."""

    def __init__(self, level=0):
        super().__init__(level)
        self.lines, self.guard = [], threading.Lock()

    def emit(self, record):
        self.lines.append(self.format(record))


@pytest.fixture
def lines(monkeypatch):
    collector = Collector()
    monkeypatch.setattr(log, "handlers", [collector])
    monkeypatch.setattr(log, "filters", [])
    monkeypatch.setattr(log, "propagate", False)
    log.setLevel(logging.INFO)
    yield collector.lines
    logging.disable(logging.NOTSET)


def chatter(item):
    log.debug("debug %s", item)
    log.info("info %s", item, extra={"lock": threading.Lock()})
    log.info("secret")
    log.getChild("loud").debug("loud %r", [item])
    log.getChild("quiet").warning("quiet")
    try:
        raise KeyError(item)
    except KeyError:
        log.exception("failed")


@both
def test_each_handler_gets_each_line_once_by_the_callers_levels_and_filters(lines, tmp_path, start_method):
    log.getChild("loud").setLevel(logging.DEBUG)
    log.getChild("quiet").setLevel(logging.ERROR)
    log.addFilter(lambda record: record.msg != "secret")
    file, errors = logging.FileHandler(tmp_path / "log", "w"), Collector(logging.ERROR)
    log.handlers += [file, errors]
    errors.setFormatter(logging.Formatter("%(filename)s %(message)s"))
    log.info("before")

    list(imap(lambda item: chatter(item), range(2), num_proc=1, start_method=start_method))
    log.info("after")
    file.close()

    expected = ["before", "info 0", "loud [0]", "failed", "info 1", "loud [1]", "failed", "after"]
    assert [line.splitlines()[0] for line in lines] == expected
    assert (tmp_path / "log").read_text() == "".join(f"{line}\n" for line in lines)
    assert [line.splitlines()[-1] for line in errors.lines] == ["KeyError: 0", "KeyError: 1"]
    assert errors.lines[0].startswith("test_logs.py failed\nTraceback")


@both
def test_a_line_arrives_while_its_call_runs_and_when_its_worker_is_killed(lines, tmp_path, start_method):
    log.handlers[0].addFilter(lambda record: (tmp_path / record.msg).touch() or True)

    def work(item):
        log.info(item)
        support.wait_for((tmp_path / item).exists) if item == "waits" else support.kill_self()

    results = imap(work, ["waits", "dies"], num_proc=1, start_method=start_method, on_error="skip", retries=0)
    with pytest.warns(RuntimeWarning, match="item 1 was skipped"):
        assert list(results) == [None]
    assert lines.count("dies") == 1 and lines[0] == "waits"


def test_a_module_that_sets_up_logging_at_import_neither_empties_the_log_nor_doubles_it(lines, tmp_path, monkeypatch):
    (tmp_path / "noisy.py").write_text(f"""if True:
        import logging, warnings
        log = logging.getLogger("logs_test")
        log.addHandler(logging.FileHandler({str(tmp_path / "log")!r}, "w"))
        log.setLevel(logging.ERROR)
        log.error("imported")
        warnings.warn("old")
        def work(item):
            import late_library
            log.info("item %d", item)
            late_library.log.info("late %d", item)
    """)
    (tmp_path / "late_library.py").write_text(
        "import logging\nlog = logging.getLogger(__name__)\nlog.setLevel('ERROR')\nlog.propagate = False"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.warns(UserWarning, match="old"):
        noisy = importlib.import_module("noisy")
    late = importlib.import_module("late_library")
    log.setLevel(logging.INFO)
    late.log.setLevel(logging.INFO)
    late.log.handlers = log.handlers

    with warnings.catch_warnings(action="error"):
        list(imap(noisy.work, [1], num_proc=1, start_method="spawn"))
    log.handlers[-1].close()
    del sys.modules["noisy"], sys.modules["late_library"]

    assert (tmp_path / "log").read_text().splitlines() == lines == ["imported", "item 1", "late 1"]


class Doubt(UserWarning):
    def __init__(self, column, row):
        self.column, self.row = column, row

    def __str__(self):
        return f"{self.column} of {self.row}"


@both
def test_warm_workers_follow_later_changes_in_maps_and_streams_and_keep_their_setups(lines, tmp_path, start_method):
    def setup():
        log.getChild("own").addHandler(logging.FileHandler(tmp_path / "own"))
        return {"unused": 1}

    def work(row, unused):
        log.getChild("own").info("row")
        warnings.warn(Doubt("n", row["n"]), stacklevel=1)

    rows = parmap.Dataset.from_dict({"n": [7]})
    with parmap.get_executor("multiprocessing") as executor:
        keywords = {"setup": setup, "num_proc": 1, "backend": executor, "start_method": start_method}
        with pytest.warns(Doubt, match="^n of 7$") as caught:
            rows.map(work, **keywords)
        assert lines == ["row"] and caught.pop(Doubt).filename == __file__

        logging.disable(logging.INFO)
        with warnings.catch_warnings(action="error", category=Doubt), pytest.raises(Doubt):
            rows.map(work, **keywords)
        assert lines == ["row"]

        logging.disable(logging.NOTSET)
        log.handlers = [later := Collector()]
        with warnings.catch_warnings(action="error"):
            warnings.filterwarnings("ignore", "n of", Doubt)
            list(rows.to_iterable_dataset().map(work, **keywords))
    assert lines == later.lines == ["row"]
    assert (tmp_path / "own").read_text() == "row\nrow\n"


def test_a_script_gets_its_own_categories_and_captured_warnings(run_script):
    done = run_script("""
        import logging, sys, warnings
        import parmap

        class Bad(Warning): pass
        class Worse(Bad): pass

        def work(item):
            warnings.warn("note")
            try:
                warnings.warn("stop", Worse)
            except Bad:
                return "stopped"

        logging.basicConfig(stream=sys.stdout, format="%(name)s")
        logging.captureWarnings(True)
        warnings.simplefilter("error", Bad)
        for keywords in ({"start_method": "fork"}, {"backend": "loky"}, {"backend": "loky", "serializer": "dill"}):
            print(*parmap.imap(work, [0], num_proc=1, **keywords), flush=True)
    """)
    assert (done.stdout.split(), done.stderr) == (["py.warnings", "stopped"] * 3, "")
