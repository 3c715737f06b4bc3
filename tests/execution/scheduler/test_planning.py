import sys

import pytest

import parmap
from parmap import explain, imap
from parmap.execution import RunOptions
from parmap.execution.backends import registry
from parmap.execution.backends.loky import LokyExecutor
from parmap.execution.guards import usable_cpus


@pytest.mark.parametrize(
    ("keywords", "backend_variable", "workers"),
    [
        ({}, None, 0),
        ({"num_proc": 0}, None, 0),
        ({"num_proc": 1}, None, 1),
        ({"num_proc": "auto"}, None, usable_cpus()),
        ({"backend": "loky"}, None, usable_cpus()),
        ({"backend": "loky", "num_proc": 0}, None, 0),
        ({"backend": "serial", "num_proc": 4}, None, 0),
        ({"timeout": 1}, None, 1),
        ({}, "loky", 0),
        ({"num_proc": 3}, "serial", 0),
        ({"num_proc": 3, "backend": "loky"}, "serial", 3),
        ({"timeout": 1}, "serial", 1),
    ],
)
def test_the_number_of_workers_follows_the_keywords_then_the_environment(
    keywords, backend_variable, workers, monkeypatch
):
    monkeypatch.setenv("PARMAP_BACKEND", backend_variable or "")
    assert RunOptions(**keywords).workers() == workers


def test_a_keyword_beats_the_environment_and_the_reasons_say_which_spoke(monkeypatch):
    monkeypatch.setenv("PARMAP_BACKEND", "multiprocess")
    monkeypatch.setenv("PARMAP_START_METHOD", "forkserver")
    monkeypatch.setenv("PARMAP_SERIALIZER", "cloudpickle")

    plan = explain(abs, num_proc=2)
    assert (plan.backend, plan.start_method, plan.serializer) == ("multiprocess", "forkserver", "cloudpickle")
    assert "from the environment variable PARMAP_BACKEND" in str(plan)

    plan = explain(abs, num_proc=2, backend="pathos", start_method="spawn", serializer="dill")
    assert (plan.backend, plan.start_method, plan.serializer) == ("pathos", "spawn", "dill")


def test_a_start_method_that_a_backend_lacks_is_an_error_only_as_a_keyword(monkeypatch):
    for backend in ("ray", "loky", "serial"):
        with pytest.raises(ValueError, match=f"start_method='fork'.*the backend '{backend}'"):
            explain(abs, num_proc=2, backend=backend, start_method="fork")
    monkeypatch.setenv("PARMAP_START_METHOD", "fork")
    plan = explain(abs, num_proc=2, backend="ray")
    assert plan.start_method is None and "is ignored" in str(plan)


@pytest.mark.parametrize(("name", "valid"), [("backend", "pathos"), ("start_method", "spawn"), ("serializer", "dill")])
def test_an_unknown_value_is_told_with_its_origin_and_the_valid_ones(name, valid, monkeypatch):
    with pytest.raises(ValueError, match=f"'typo', from the keyword {name}=.*{valid}"):
        imap(abs, [], **{name: "typo"})
    monkeypatch.setenv(f"PARMAP_{name.upper()}", "typo")
    with pytest.raises(ValueError, match=f"'typo', from the environment variable PARMAP_{name.upper()}.*{valid}"):
        imap(abs, [])


@pytest.mark.parametrize(
    "keywords",
    [
        *({"num_proc": value} for value in (-1, 1.5, True, "4")),
        *({"timeout": value} for value in (0, "1", float("nan"))),
        {"retries": -1},
        {"on_error": "ignore"},
        {"timeout": 1, "backend": "serial"},
        {"backend": LokyExecutor},
        {"setup": {}},
        {"seed": 1.5},
    ],
    ids=str,
)
def test_a_bad_keyword_is_named_at_the_call(keywords):
    with pytest.raises((ValueError, TypeError), match=next(iter(keywords))):
        imap(abs, [], **keywords)


@pytest.mark.parametrize("package", ["ray", "pathos"])
def test_a_missing_extra_gives_its_install_line(package, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ModuleNotFoundError, match=f"pip install {package}$"):
        imap(abs, [], backend=package)


def test_explain_calls_nothing_and_refuses_what_a_map_would(tmp_path):
    plan = explain(lambda item: 1 / 0, setup=(tmp_path / "called").touch, num_proc=2, backend="loky")
    assert plan.serializer == "cloudpickle" and not (tmp_path / "called").exists()
    with open(tmp_path / "log", "w") as file, pytest.raises(parmap.SerializationError, match="setup="):
        explain(lambda item: file.write(item), num_proc=2)


def test_a_registered_backend_is_used_and_reported_by_its_name(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})

    class Counting(LokyExecutor):
        started = 0

        def start(self, *args):
            Counting.started += 1
            return super().start(*args)

    parmap.register_backend("counting", Counting)
    results = imap(abs, [-1], backend="counting", num_proc=8)

    assert list(results) == [1]
    assert (results.report.backend, results.report.num_proc, Counting.started) == ("counting", 1, 1)
    with pytest.raises(ValueError, match="parmap's own"):
        parmap.register_backend("loky", Counting)
    with pytest.raises(TypeError, match=r"subclass of parmap\.Executor"):
        parmap.register_backend("other", dict)


def test_options_that_a_backend_lacks_are_refused():
    with pytest.raises(TypeError, match="no options, but got num_proc"):
        parmap.get_executor("loky", num_proc=2)
    with pytest.raises(ValueError, match="max_restarts"):
        parmap.get_executor("ray", max_restarts=3)


@pytest.mark.parametrize("num_proc", [None, 1])
def test_stop_iteration_from_the_function_ends_no_loop_and_names_its_row(num_proc):
    dataset = parmap.Dataset.from_dict({"words": [["a"], [], ["b"]]})
    with pytest.raises(RuntimeError, match=r"(?s)raised StopIteration.*row 1\b"):
        dataset.map(lambda row: {"first": next(iter(row["words"]))}, num_proc=num_proc)
    with pytest.raises(RuntimeError, match=r"(?s)raised StopIteration.*item 1\b"):
        list(parmap.imap(lambda words: next(iter(words)), [["a"], [], ["b"]], num_proc=num_proc))
