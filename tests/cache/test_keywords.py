import os
import pickle
import threading

import datasets
import pytest

import parmap
from parmap import Dataset
from tests.stacks import needs

ALL = list(range(200))
DOUBLED = [n * 2 for n in ALL]


def test_a_second_run_is_a_hit_on_any_backend(source, double, count):
    first = source.map(double, num_proc=2)
    assert (count.take(), first.report.cached) == (ALL, False)
    for keywords in ({}, {"num_proc": 3, "backend": "loky"}, {"serializer": "dill", "num_proc": 1, "desc": "again"}):
        again = source.map(double, **keywords)
        assert (count.take(), again.report.cached, again.to_dict()) == ([], True, first.to_dict())


def test_a_filter_is_cached_and_so_is_the_step_after_it(source, double, count):
    def odd(row):
        count(row["n"])
        return row["n"] % 2

    assert source.filter(odd).map(double)[:]["m"] == DOUBLED[1::2]
    count.take()
    assert source.filter(odd).map(double)[:]["m"] == DOUBLED[1::2]
    assert count.take() == []


def test_a_dataset_in_memory_caches_only_when_asked(cache_dir, double, count):
    for asked, calls in ((None, 4), (True, 2)):
        for _ in range(2):
            Dataset.from_dict({"n": [1, 2]}).map(double, load_from_cache_file=asked)
        assert len(count.take()) == calls
    assert Dataset.from_dict({"n": [1, 3]}).map(double, load_from_cache_file=True)[:]["m"] == [2, 6]


def test_other_rows_of_the_same_file_are_another_input(source, double):
    assert source.select([1, 2]).map(double)[:]["m"] == [2, 4]
    assert source.select([2, 1]).map(double)[:]["m"] == [4, 2]
    assert source.select(range(3, 5)).map(double)[:]["m"] == [6, 8]


def test_a_forced_run_replaces_the_entry_and_invalidates_later_steps(source, tmp_path, double, count):
    flag = tmp_path / "unseen"

    def read(_):
        return {"word": "new" if os.access(flag, os.F_OK) else "old"}

    old = source.map(read)
    old.map(double)
    count.take()
    flag.touch()
    assert source.map(read)[0]["word"] == "old"
    assert source.map(read, load_from_cache_file=False)[0]["word"] == "new"
    assert source.map(read).map(double)[0]["word"] == "new"
    assert count.take() == ALL
    assert old.map(lambda row: {"w": row["word"]}, backend="loky", num_proc=1)[199]["w"] == "old"


def test_the_switch_turns_caching_off_and_on(source, double, count, cache_dir):
    parmap.disable_caching()
    try:
        assert not parmap.is_caching_enabled()
        source.map(double), source.map(double)
    finally:
        parmap.enable_caching()
    assert len(count.take()) == 400
    assert not (cache_dir / "entries").exists()
    assert [source.map(double).report.cached for _ in range(2)] == [False, True]


@pytest.mark.needs("changing mapped files")
def test_keep_in_memory_needs_no_file(source, double, tmp_path, cache_dir):
    out = source.map(double, keep_in_memory=True, num_proc=2)
    (tmp_path / "source.arrow").write_bytes(b"")
    assert (out.cache_files, out[199]) == ([], {"n": 199, "text": "row 199", "m": 398})
    assert not list(cache_dir.rglob("*.segment"))


def test_the_report_says_what_changed(source):
    def run(by, **keywords):
        return " ".join(
            source.map(lambda row, by: {"m": row["n"] * by}, fn_kwargs={"by": by}, **keywords).report.reasons
        )

    assert "has not run before" in run(1)
    assert "changed since this step last ran: fn_kwargs" in run(2)
    assert "changed since this step last ran: the keyword remove_columns" in run(2, remove_columns="text")


def test_what_cannot_be_hashed_gets_one_warning_and_new_fingerprint_stands_in(source, count):
    thread, numbers = threading.Thread(), (n for n in range(3))

    def function(row):
        count(row["n"])
        return {"m": numbers.gi_running or thread.daemon}

    for _ in range(2):
        with pytest.warns(UserWarning, match="not cached.*cannot be hashed.*(numbers|thread)") as caught:
            assert not source.map(function).report.cached
        assert (len(caught), caught[0].filename) == (1, __file__)
    hits = [source.map(function, new_fingerprint=name).report.cached for name in ("v1", "v1", "v2")]
    assert hits == [False, True, False]


def test_a_function_that_returns_nothing_is_called_each_time(source, count):
    for _ in range(2):
        assert source.map(lambda row: count(row["n"]))[:]["n"] == ALL
        assert count.take() == ALL


def test_a_stateful_result_of_several_workers_is_not_served_to_one(source):
    def unique(num_proc):
        seen = set()
        return source.filter(lambda row: row["n"] % 2 not in seen and not seen.add(row["n"] % 2), num_proc=num_proc)

    with pytest.warns(UserWarning, match="each worker has its own copy"):
        assert len(unique(2)) == 4
    assert unique(None)[:]["n"] == [0, 1]


def test_skipped_rows_stay_listed_on_a_hit_and_raise_when_not_skipped(source):
    def invert(row):
        return {"m": 1 / (row["n"] - 5)}

    for cached in (False, True):
        with pytest.warns(UserWarning, match="Skipped 1 row"):
            out = source.map(invert, on_error="skip")
        assert (out.report.cached, len(out), out.report.errors[0].index) == (cached, 199, 5)
        assert "ZeroDivisionError" in out.report.errors[0].message
    with pytest.raises(ZeroDivisionError):
        source.map(invert)


@needs("datasets", "4.7", "has no Json")
def test_cache_file_name_writes_a_shard_for_each_worker_that_hf_opens(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run():
        name = "playground/tmp.arrow"
        return source.map(lambda text: {"any": [text, 1]}, input_columns=["text"], num_proc=4, cache_file_name=name)

    with pytest.warns(UserWarning, match="Json"):
        out = run()
    names = [f"playground/tmp_{rank:05d}_of_00004.arrow" for rank in range(4)]
    assert [file["filename"] for file in out.cache_files] == names
    assert sorted(os.listdir("playground")) == [os.path.basename(name) for name in names]
    assert [row for name in names for row in datasets.Dataset.from_file(name)] == out.to_list()
    before = [os.stat(name).st_ino for name in names]
    assert run().report.cached
    assert [os.stat(name).st_ino for name in names] == before
    os.unlink(names[1])
    run()
    assert Dataset.from_file(names[1])[0]["n"] == 50


@pytest.mark.needs("changing mapped files")
def test_a_file_name_used_again_is_computed_again_and_open_datasets_keep_their_rows(source, tmp_path):
    name = str(tmp_path / "out.arrow")
    first = source.map(lambda row: {"m": 1}, cache_file_name=name)
    opened = Dataset.from_file(name)
    second = source.map(lambda row: {"m": 2}, cache_file_name=name, num_proc=1)
    assert [ds[199]["m"] for ds in (first, opened, second, Dataset.from_file(name))] == [1, 1, 2, 2]
    assert opened.map(lambda row: {"k": row["m"]}, backend="loky", num_proc=1)[199]["k"] == 1
    source.map(lambda row: {"m": 1}, cache_file_name=name)
    assert Dataset.from_file(name)[0]["m"] == 1


def test_suffix_template_names_the_shards_of_a_filter(source, tmp_path):
    template = "-{rank}-{num_proc}"
    source.filter(lambda row: row["n"] < 3, num_proc=2, cache_file_name=tmp_path / "f.arrow", suffix_template=template)
    assert [Dataset.from_file(str(tmp_path / f"f-{rank}-2.arrow"))[:]["n"] for rank in (0, 1)] == [[0, 1], [2]]


@pytest.mark.needs("changing mapped files")
def test_a_pickle_refers_to_the_files_and_notices_when_one_has_changed(source, tmp_path):
    data = pickle.dumps(source.map(lambda row: {"big": "x" * 5000}))
    assert len(data) < 20_000
    assert pickle.loads(data)[3] == {"n": 3, "text": "row 3", "big": "x" * 5000}
    path = tmp_path / "source.arrow"
    path.write_bytes(path.read_bytes().replace(b"row 3", b"ROW 3"))
    with pytest.raises(parmap.DataFileError, match=r"source\.arrow has changed"):
        pickle.loads(data)[3]


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"PARMAP_CACHE_DIR": "/a", "HF_DATASETS_CACHE": "/b", "HF_HOME": "/c"}, "/a"),
        ({"HF_DATASETS_CACHE": "/b", "HF_HOME": "/c"}, "/b/parmap"),
        ({"HF_HOME": "/c"}, "/c/parmap"),
        pytest.param({"XDG_CACHE_HOME": "/d"}, "/d/parmap", marks=pytest.mark.needs("XDG")),
    ],
)
def test_the_cache_folder_follows_the_environment(variables, expected, monkeypatch):
    from parmap.config import cache_dir

    for name in ("PARMAP_CACHE_DIR", "HF_DATASETS_CACHE", "HF_HOME"):
        monkeypatch.delenv(name, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert str(cache_dir()) == os.path.abspath(expected)
