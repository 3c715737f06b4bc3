import shutil
from pathlib import Path

import pytest

import parmap
from parmap import Dataset, DatasetDict, IterableDatasetDict

NUMBERS = Dataset.from_dict({"n": range(50)})


def add_one(row):
    return {"m": row["n"] + 1}


def is_odd(row):
    return row["n"] % 2


def ran_as_formula(dataset):
    return any("ran as a formula" in reason for reason in dataset.report.reasons)


@pytest.mark.parametrize(
    ("variable", "keyword", "expected"),
    [("", None, True), ("1", None, True), ("0", None, False), ("1", False, False), ("0", True, True)],
)
def test_the_keyword_beats_the_environment(monkeypatch, variable, keyword, expected):
    monkeypatch.setenv("PARMAP_SHORTCUTS", variable)
    splits = DatasetDict(train=NUMBERS)
    for out in (splits.map(add_one, shortcuts=keyword), splits.filter(is_odd, shortcuts=keyword)):
        assert ran_as_formula(out["train"]) == expected


def test_without_shortcuts_a_simple_function_reaches_workers():
    assert NUMBERS.map(add_one, num_proc=2).report.num_proc == 0
    assert NUMBERS.map(add_one, num_proc=2, shortcuts=False).report.num_proc == 2


@pytest.mark.parametrize("shortcuts", [False, True])
def test_the_switch_and_the_report_hold_for_workers(shortcuts):
    out = NUMBERS.map(add_one, num_proc=1, backend="multiprocessing", shortcuts=shortcuts)
    assert (ran_as_formula(out), out.report.num_proc, out[49]["m"]) == (shortcuts, 1, 50)


def test_a_function_that_is_no_formula_is_not_reported_as_one():
    assert not ran_as_formula(NUMBERS.map(lambda row: {"m": sum(range(row["n"]))}))


def test_the_switch_is_not_in_the_key_of_the_cache(cache_dir):
    NUMBERS.map(add_one, load_from_cache_file=True)
    assert NUMBERS.map(add_one, load_from_cache_file=True, shortcuts=False).report.cached


def test_streams_take_the_keyword_and_share_their_states():
    def stream(**keywords):
        splits = IterableDatasetDict(train=NUMBERS.to_iterable_dataset())
        return splits.filter(is_odd, **keywords).map(add_one, **keywords)["train"]

    first, second = stream(), stream(shortcuts=False)
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert [row["m"] for row in second] == list(range(4, 51, 2))


def test_a_value_that_is_neither_on_nor_off_is_refused(monkeypatch):
    with pytest.raises(TypeError, match="shortcuts must be True, False or None, not 'no'"):
        NUMBERS.map(add_one, shortcuts="no")
    monkeypatch.setenv("PARMAP_SHORTCUTS", "off")
    with pytest.raises(ValueError, match="PARMAP_SHORTCUTS must be 0 or 1, not 'off'"):
        NUMBERS.filter(is_odd)


def test_the_package_gives_the_same_rows_without_the_folder(run_script, tmp_path):
    shutil.copytree(Path(parmap.__file__).parent, tmp_path / "parmap", ignore=shutil.ignore_patterns("shortcuts"))
    done = run_script(
        """
        import importlib.util
        from parmap import Dataset

        assert importlib.util.find_spec("parmap.shortcuts") is None
        out = Dataset.from_dict({"n": range(4)}).filter(lambda row: row["n"] % 2)
        out = out.map(lambda row: {"m": row["n"] + 1}, num_proc=2)
        print(out.to_dict(), out.report.num_proc, "formula" in str(out.report))
        """
    )
    assert done.stdout == "{'n': [1, 3], 'm': [2, 4]} 2 False\n"
