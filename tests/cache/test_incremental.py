"""Which rows an incremental map calls its function for, and what it says of that."""

import os
import pickle
import queue
import random
import shutil
import uuid
from pathlib import Path

import datasets
import pytest
from PIL import Image as Pictures

import parmap
from parmap import Dataset, DatasetDict, Features, Image, ParmapError, Value
from parmap.cache import borrowing
from parmap.cache.cleaning import clean, list_entries
from parmap.execution.guards import preserved_generators


@pytest.fixture(autouse=True)
def _own_cache(cache_dir):
    pass


def numbers(rows, **columns):
    return Dataset.from_dict({"n": list(rows), **columns})


def reasons(ds):
    return "\n".join(ds.report.reasons)


@pytest.mark.parametrize(
    "keywords",
    [{}, {"num_proc": 2}, {"num_proc": 2, "start_method": "spawn"}, {"num_proc": 2, "backend": "threads"}],
    ids=["here", "workers", "spawn", "threads"],
)
def test_only_new_rows_are_called_wherever_the_others_stand(keywords, double, count):
    keywords = keywords | {"incremental": True}
    numbers(range(50)).map(double, **(keywords if "backend" in keywords else {"incremental": True}))
    count.take()
    out = (changed := numbers([*range(10, 60), 100]).shuffle(seed=0)).map(double, **keywords)
    assert count.take() == [*range(50, 60), 100]
    assert out["m"][:] == [2 * n for n in changed["n"]]
    assert out.report.reused == 40
    assert "reused: 40 of 51 rows" in reasons(out)
    assert "reused=40" in str(out.report)


def test_a_trial_spares_the_whole_its_rows_and_the_whole_is_a_hit_for_a_plain_map(source, double, count):
    source.select(range(100)).map(double, incremental=True)
    count.take()
    source.map(double, incremental=True)
    assert count.take() == list(range(100, 200))
    plain = source.map(double)
    assert plain.report.cached
    assert plain["m"][:] == list(range(0, 400, 2))


def test_a_result_made_without_incremental_is_a_hit_and_lends_nothing(source, double, count):
    source.map(double)
    assert "later runs cannot reuse its rows" in reasons(source.map(double, incremental=True))
    assert source.select(range(5)).map(double, incremental=True).report.reused == 0


def test_a_column_that_is_not_read_may_change_come_or_go_and_a_read_one_may_change_its_layout(double, count):
    numbers(range(5), note=list("abcde")).map(double, incremental=True)
    count.take()
    for ds in (numbers(range(5), note=[0.5] * 5, more=[1] * 5), numbers(range(5)).cast_column("n", Value("int8"))):
        assert ds.map(double, incremental=True).to_dict() == ds.to_dict() | {"m": [0, 2, 4, 6, 8]}
    assert count.take() == []
    assert repr(numbers([0.0, 1.0]).map(double, incremental=True)["m"][:]) == "[0.0, 2.0]"


@pytest.mark.parametrize(
    "function",
    [
        lambda row: {"m": len(row)},
        lambda row: {"m": "note" in row},
        lambda row: {"m": sorted(row)},
        lambda row: {"m": row.get("note", "none")},
        lambda row: {"m": str(dict(row))},
    ],
)
def test_a_function_that_can_notice_a_column_is_called_again_when_it_comes(function):
    numbers(range(3)).map(function, incremental=True, shortcuts=False)
    ds = numbers(range(3), note=list("abc"))
    assert ds.map(function, incremental=True, shortcuts=False).to_dict() == ds.map(function).to_dict()


def test_a_declared_column_is_converted_or_refused_as_in_a_fresh_run_when_the_inputs_features_change(double):
    keywords = {"features": Features(n=Value("int64"), m=Value("int64")), "incremental": True}
    numbers([1, 2]).map(double, **keywords)
    with pytest.raises(ParmapError, match="features= lists only"):
        numbers([1, 2], note=["a", "b"]).map(double, **keywords)
    narrow = numbers([1, 2, 3]).cast_column("n", Value("int32"))
    assert narrow.map(double, **keywords).data.to_pydict() == {"n": [1, 2, 3], "m": [2, 4, 6]}


def test_a_dict_that_replaces_the_rows_of_a_table_drops_a_column_that_has_come():
    for ds in (numbers([1, 2]), numbers([1, 2, 3], note=list("abc"))):
        out = ds.with_format("arrow").map(
            lambda n: {"n": [5] * len(n)}, input_columns="n", batched=True, incremental=True
        )
        assert out.to_dict() == {"n": [5] * len(ds)}


def test_ids_that_owe_nothing_to_a_column_stay_with_their_rows_and_go_to_no_other_split():
    def ids(rows):
        return numbers(rows).map(lambda row: {"id": uuid.uuid4().hex}, incremental=True)["id"][:]

    train, test = ids([1, 2]), ids([3, 4])
    assert len({*train, *test}) == 4
    assert ids([4, 2, 1]) == [test[1], train[1], train[0]]


def test_the_kth_copy_of_a_row_takes_the_kth_result_of_any_earlier_run():
    def answers(prompts):
        return numbers(prompts).map(lambda row: {"m": f"{row['n']} {random.random()}"}, incremental=True)["m"][:]

    two, four = answers([1, 1]), answers([1, 2, 1, 1, 1])
    one, five = answers([1]), answers([1, 1, 1, 1, 1])
    assert [four[0], four[2]] == two
    assert one == two[:1]
    assert five[:4] == [four[0], *four[2:]]
    assert len(set(five)) == 5


def test_a_script_that_seeds_its_generator_reuses_no_draws_since_they_would_come_twice():
    def run(count):
        random.seed(0)
        return numbers([1] * count).map(lambda row: {"m": random.random()}, incremental=True)

    with preserved_generators():
        two, four = run(2), run(4)
    assert (four["m"][:2], len(set(four["m"]))) == (two["m"][:], 4)
    assert "the script seeds random" in reasons(four)


def test_batches_are_made_of_the_missing_rows_and_a_plain_map_does_not_hit_that(count):
    def pad(batch):
        count(len(batch["n"]))
        return {"m": [max(batch["n"])] * len(batch["n"])}

    numbers(range(0, 20, 2)).map(pad, batched=True, batch_size=3, incremental=True)
    count.take()
    numbers(range(20)).map(pad, batched=True, batch_size=4, incremental=True)
    assert count.take() == [2, 4, 4]
    assert numbers(range(20)).map(pad, batched=True, batch_size=4, load_from_cache_file=True)["m"][:4] == [3] * 4


def test_the_variable_reuses_only_whole_batches_and_the_keyword_turns_it_off(source, count, monkeypatch):
    def pad(batch):
        count(batch["n"][0])
        return {"m": [max(batch["n"])] * len(batch["n"])}

    monkeypatch.setenv("PARMAP_INCREMENTAL", "1")
    source.select(range(25)).map(pad, batched=True, batch_size=10)
    count.take()
    out = source.select([*range(10, 20), *range(9), 99, *range(20, 27)]).map(pad, batched=True, batch_size=10)
    assert count.take() == [0, 20]
    assert out["m"][:] == [19] * 10 + [99] * 10 + [26] * 7
    assert source.select(range(10)).map(pad, batched=True, batch_size=10, incremental=False).report.reused == 0


@pytest.mark.parametrize(
    ("values", "format", "function", "keywords"),
    [
        ([1, 2, 3], None, lambda it: {"m": [it["n"][0], it["n"][1]]}, {"drop_last_batch": True}),
        ([1, -2, 3], None, lambda it: {"n": [max(n, 0) for n in it["n"]]}, {"try_original_type": False}),
        ([2**25 + 1, None, 3], "numpy", lambda it: {"m": it["n"] * 2}, {}),
        ([{"k": [2**25 + 1]}, {"k": [None]}, {"k": [3]}], "numpy", lambda it: {"m": [n["k"] for n in it["n"]]}, {}),
        ([0.1, -0.2, 0.3], "numpy", lambda it: {"n": it["n"].clip(0)}, {}),
        ([1, None, 3], "pandas", lambda it: it.assign(m=it["n"] * 2), {}),
    ],
    ids=["full batches", "types", "None", "None inside", "rounding", "pandas"],
)
@pytest.mark.filterwarnings("ignore:.*the format has rounded")
def test_only_whole_batches_are_reused_where_parmap_makes_a_row_depend_on_its_batch(values, format, function, keywords):
    def run(rows, **more):
        ds = whole.select(rows).with_format(format)
        return ds.map(function, batched=True, batch_size=2, **keywords, **more)

    whole = numbers(values)
    if "try_original_type" in keywords:
        whole = whole.cast_column("n", Value("int8"))
    assert "only whole batches are reused" in reasons(run([0, 1], incremental=True))
    ours, fresh = run([0, 2], incremental=True), run([0, 2])
    assert (ours.features, repr(ours.to_dict())) == (fresh.features, repr(fresh.to_dict()))
    assert run([0, 1, 2, 2], incremental=True).report.reused == 2


def test_batches_of_arrays_are_made_of_the_missing_rows_if_no_column_that_they_hold_is_rounded():
    for rows in ([1, 2], [3, 2, 4, 1]):
        ds = numbers(rows, score=[0.1] * len(rows)).with_format("numpy")
        out = ds.map(lambda n: {"m": n * 2}, input_columns="n", batched=True, incremental=True)
    assert (out.report.reused, out.to_dict()["m"]) == (2, [6, 4, 8, 2])


def test_bad_values_are_named(source, double, monkeypatch):
    with pytest.raises(TypeError, match="incremental must be True, False or None"):
        source.map(double, incremental="yes")
    monkeypatch.setenv("PARMAP_INCREMENTAL", "yes")
    with pytest.raises(ValueError, match="PARMAP_INCREMENTAL must be 0 or 1"):
        source.map(double)


def running_total():
    total = [0]

    def add(row):
        total[0] += row["n"]
        return {"m": total[0]}

    return add


@pytest.mark.parametrize(
    ("make", "keywords", "why"),
    [
        (lambda: lambda row, index: {"m": index}, {"with_indices": True}, "takes indices"),
        (lambda: lambda row, rank: {"m": 1}, {"with_rank": True}, "takes a rank"),
        (lambda: lambda row: {"m": 1}, {"seed": 0}, "seed="),
        (lambda: lambda row: {"m": row["n"] + 1}, {"shortcuts": True}, "is a formula"),
        (running_total, {"shortcuts": False}, "the function changes"),
        (lambda: lambda batch: {"n": batch["n"] * 2}, {"batched": True}, "changes the number of rows"),
    ],
    ids=["indices", "rank", "seed", "formula", "state", "count"],
)
def test_what_depends_on_more_than_its_row_is_computed_whole_and_says_why(make, keywords, why):
    for rows in ([1, 2, 3], [3, 4, 1]):
        out = numbers(rows).map(make(), incremental=True, **keywords)
        assert out.to_dict() == numbers(rows).map(make(), **keywords).to_dict()
        assert out.report.reused == 0
        assert [line for line in out.report.reasons if line.startswith("computed whole") and why in line]


def test_a_formula_is_looked_up_if_it_splits_documents_or_can_reach_other_code():
    for function in (lambda row: {"m": len(row["text"].split())}, lambda row: {"m": row["n"] or os.getpid()}):
        results = [numbers(range(n), text=["word " * 200] * n).map(function, incremental=True) for n in (3, 4)]
        assert results[1].report.reused == 3


def under_headings():
    seen = []

    def label(row):
        if row["n"] < 0:
            seen.append(row["n"])
        return {"m": len(seen)}

    return label


def test_state_that_only_new_rows_show_gives_a_fresh_runs_rows_or_an_error_and_then_those():
    def run(rows, **keywords):
        return numbers(rows).map(under_headings(), incremental=True, shortcuts=False, **keywords)["m"][:]

    run([1, 2])
    assert run([1, 2, -1, 3]) == [0, 0, 1, 1]
    assert run([1, -1, 2], num_proc=1) == [0, 1, 1]
    run([4, 5])
    with pytest.raises(ParmapError, match="run the script again"):
        run([4, -1, 5])
    assert run([4, -1, 5]) == [0, 1, 1]


def test_rows_that_were_reused_despite_a_doubt_about_state_are_no_hit_for_a_plain_map():
    def place(row, seen):
        seen.put(row["n"])
        return {"m": seen.qsize()}

    def run(rows, **keywords):
        return numbers(rows).map(place, setup=lambda: {"seen": queue.SimpleQueue()}, **keywords)

    run([1, 2], incremental=True)
    with pytest.warns(UserWarning, match="Rows are reused, although the function may change"):
        assert run([2, 1], incremental=True).report.reused == 2
    assert run([2, 1], incremental=True).report.cached
    assert run([2, 1], load_from_cache_file=True)["m"][:] == [1, 2]


@pytest.mark.parametrize("operation", ["map", "filter"])
def test_an_error_names_the_users_row_and_the_next_runs_call_only_what_is_left(operation, count, tmp_path):
    flag = str(tmp_path / "broken")

    def check(row):
        count(row["n"])
        if row["n"] == 13 and os.access(flag, os.F_OK):
            raise KeyError("broken")
        return {"m": row["n"]}

    def run(rows, **keywords):
        count.take()
        return getattr(numbers(rows), operation)(check, incremental=True, **keywords)

    run(range(0, 20, 2))
    open(flag, "w").close()
    with pytest.raises(KeyError) as raised:
        run(range(20))
    assert "row 13" in (notes := "\n".join(raised.value.__notes__))
    assert "16 of 20 rows are saved" in notes
    with pytest.warns(UserWarning, match="Skipped 1 row"):
        assert [error.index for error in run(range(20), on_error="skip").report.errors] == [13]
    assert count.take() == [13, 15, 17, 19]
    os.unlink(flag)
    assert run(range(20), on_error="skip", retry_skipped=True)["n"][:] == list(range(20))
    assert count.take() == [13]


def test_a_failed_batch_is_named_by_its_rows():
    def check(batch):
        return {"m": [1 / (n - 3) for n in batch["n"]]}

    numbers([0, 2, 4]).map(check, batched=True, incremental=True)
    with pytest.raises(ZeroDivisionError) as raised:
        numbers(range(6)).map(check, batched=True, incremental=True)
    assert "the batch of 3 of the rows 1 to 5" in "\n".join(raised.value.__notes__)


def test_rows_are_not_reused_once_what_they_used_has_changed_even_at_second_hand(monkeypatch, tmp_path):
    (words := tmp_path / "words.txt").write_text("a")
    folder = str(tmp_path)

    def read(row):
        if row["n"]:
            return {"m": ""}
        with open(os.path.join(folder, "words" + ".txt"[: 4 + row["n"]])) as file:
            return {"m": file.read() + os.path.expandvars("$MODE")}

    def run(rows):
        out = numbers(range(rows)).map(read, incremental=True)
        return out["m"][0], out.report.reused

    monkeypatch.setenv("MODE", "1")
    assert [run(2), run(3)] == [("a1", 0), ("a1", 2)]
    monkeypatch.setenv("MODE", "2")
    assert [run(3), run(4)] == [("a2", 0), ("a2", 3)]
    words.write_text("bb")
    assert [run(4), run(5)] == [("bb2", 0), ("bb2", 4)]


def test_an_edited_picture_costs_its_own_row_and_a_deleted_one_none(tmp_path, count):
    paths = [str(tmp_path / f"{n}.png") for n in range(4)]
    for n, path in enumerate(paths):
        Pictures.new("L", (n + 1, 1)).save(path)

    def measure(row):
        count(row["image"].width)
        return {"width": row["image"].width, "turned": row["image"].rotate(90, expand=True)}

    def run(paths):
        count.take()
        out = Dataset.from_dict({"image": paths}).cast_column("image", Image()).map(measure, incremental=True)
        assert [picture.height for picture in out["turned"]] == out["width"][:]
        return out["width"][:], count.take()

    run(paths)
    os.unlink(paths.pop(0))
    assert run(paths) == ([2, 3, 4], [])
    Pictures.new("L", (9, 1)).save(paths[1])
    assert run(paths) == ([2, 9, 4], [9])
    assert run(paths) == ([2, 9, 4], [])
    Pictures.new("L", (7, 1)).save(paths[0])
    assert run(paths) == ([7, 9, 4], [7])


def test_a_picture_that_the_function_takes_from_a_dataset_costs_all_rows(tmp_path):
    paths = [str(tmp_path / f"{n}.png") for n in range(2)]
    for path in paths:
        Pictures.new("L", (1, 1)).save(path)
    ds = Dataset.from_dict({"image": paths}).cast_column("image", Image())

    def compare(row):
        return {"m": row["image"].width + ds[0]["image"].width}

    assert ds.map(compare, incremental=True)["m"][:] == [2, 2]
    Pictures.new("L", (50, 1)).save(paths[0])
    assert ds.map(compare, incremental=True)["m"][:] == [100, 51]


def test_load_from_cache_file_false_forgets_all_earlier_rows_and_no_cache_means_no_reuse(double, count):
    numbers(range(6)).map(double, incremental=True)
    assert numbers(range(3)).map(double, incremental=True, load_from_cache_file=False).report.reused == 0
    assert numbers(range(7)).map(double, incremental=True).report.reused == 3
    out = numbers(range(8)).map(double, incremental=True, keep_in_memory=True)
    assert (out.report.reused, out.report.reasons[-1]) == (0, "not cached: keep_in_memory=True")


def wide(row):
    return {"m": f"{row['n']:1000}"}


def widened(rows):
    return numbers(rows).map(wide, incremental=True, shortcuts=False)


def test_results_are_shared_and_cleaning_keeps_them_until_the_last_borrower_goes(cache_dir):
    widened(range(500))
    held = widened([1000, *range(400)])
    pickled, (new, old) = pickle.dumps(held), list_entries(cache_dir)
    assert new.size < old.size / 10
    [stripped] = clean(cache_dir, max_size=0)
    assert (stripped.entry, sum(item.size for item in list_entries(cache_dir))) == (
        old.entry,
        new.size + old.size - stripped.size,
    )
    assert clean(cache_dir, max_size=0) == []
    assert pickle.loads(pickled)["m"][:] == [wide({"n": n})["m"] for n in [1000, *range(400)]]
    assert widened([1000, *range(400)]).report.cached
    assert widened(range(500)).report.reused == 400
    del held
    clean(cache_dir, max_size=0)
    assert list_entries(cache_dir) == []
    assert list((cache_dir / "rows").iterdir()) == []


def test_a_lender_that_is_computed_again_leaves_its_borrowers_whole():
    widened(range(5))
    widened(range(6))
    numbers(range(5)).map(wide, shortcuts=False, incremental=True, load_from_cache_file=False)
    assert (out := widened(range(6))).report.cached
    assert out["m"][0] == wide({"n": 0})["m"]


@pytest.mark.parametrize("pattern", ["*.segment", "rows.index", "rows.json", "journal.jsonl"])
def test_a_damaged_lender_lends_nothing(pattern, cache_dir):
    widened(range(5))
    for path in cache_dir.glob(f"entries/*/*/{pattern}"):
        data = bytearray(path.read_bytes())
        data[len(data) // 2 + 11] ^= 1
        path.write_bytes(data)
    out = widened(range(6))
    assert (out.report.reused, out["m"][:]) == (0, [wide({"n": n})["m"] for n in range(6)])


def test_entries_of_format_2_still_lend_and_borrow(cache_dir):
    shutil.copytree(Path(__file__).parent / "fixtures" / "incremental-2", cache_dir)
    out = numbers([9, 3, 0, 7]).map(wide, incremental=True, new_fingerprint="v1", shortcuts=False)
    assert (out["m"][:], out.report.reused) == (["nine", "three", "zero", wide({"n": 7})["m"]], 3)
    assert [item.rows for item in list_entries(cache_dir) if not item.in_use] == [4, 4]


def test_a_chain_of_reruns_does_not_need_ever_more_entries(monkeypatch):
    monkeypatch.setattr(borrowing, "_MOST_LENDERS", 2)
    results = [widened(range(rows)) for rows in range(1, 12)]
    assert [out.report.reused for out in results] == list(range(11))
    assert max(len({os.path.dirname(it["filename"]) for it in out.cache_files}) for out in results) == 3


def test_the_progress_bar_counts_the_reused_rows(double, capsys, monkeypatch):
    numbers(range(3)).map(double, incremental=True)
    monkeypatch.setenv("HF_DATASETS_DISABLE_PROGRESS_BARS", "0")
    numbers(range(5)).map(double, incremental=True)
    lines = capsys.readouterr().err.splitlines()
    assert "Map (3 reused)" in lines[0]
    assert ("3/5" in lines[0], "5/5" in lines[-1]) == (True, True)


def test_splits_share_their_rows(double, count):
    out = DatasetDict(train=numbers(range(4)), test=numbers(range(2, 6))).map(double, incremental=True)
    assert (out["test"]["m"][:], count.take()) == ([4, 6, 8, 10], list(range(6)))


def test_it_works_inside_hugging_face_datasets(source, tmp_path, double, count, monkeypatch):
    def is_odd(row):
        count(row["n"])
        return row["n"] % 2

    theirs = datasets.Dataset.from_file(str(tmp_path / "source.arrow"))
    parmap.install()
    try:
        theirs.select(range(0, 200, 2)).map(double, incremental=True)
        monkeypatch.setenv("PARMAP_INCREMENTAL", "1")
        theirs.select(range(190)).filter(is_odd)
        count.take()
        out = datasets.DatasetDict(train=theirs).map(double, on_mixed_types="use_json")["train"].filter(is_odd)
    finally:
        parmap.uninstall()
    assert count.take() == sorted([*range(1, 200, 2), *range(190, 200)])
    assert (type(out), list(out["m"])) == (datasets.Dataset, list(range(2, 400, 4)))
