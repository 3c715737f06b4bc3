import asyncio
import collections
import copy
import json
import pickle
import random
import warnings

import datasets
import numpy as np
import pyarrow as pa
import pytest

import parmap
from parmap import ClassLabel, Dataset, Features, Json, List, SchemaError, Value
from tests.dataset.comparing import described_features

pytestmark = pytest.mark.usefixtures("both_ways")

ROWS = 23
DATA = {
    "n": list(range(ROWS)),
    "text": [f"Row {i}" for i in range(ROWS)],
    "tags": [[i, i + 1] for i in range(ROWS)],
    "meta": [{"k": [str(i)], "w": i / 2} for i in range(ROWS)],
}
workers = pytest.mark.parametrize("num_proc", [None, 2])
no_formula = pytest.mark.parametrize("both_ways", ["formulas"], indirect=True)  # Its rows are called either way.


def set_in_place(row):
    row["upper"] = row["text"].upper()
    row["n"] += 1
    return row


def set_and_return_other(row):
    row["side"] = 1
    return {"main": 2}


def append_deep(row):
    row["meta"]["k"].append("x")
    row["tags"][0] = -1
    return {}


def change_but_return_none(row):
    row["n"] = 0
    row["tags"].append(5)


def pop_and_rename(row):
    row["sentence"] = row.pop("text")
    return row


def delete_and_return_other(row):
    del row["tags"]
    return {"z": 0}


def change_some_rows(row):
    if row["n"] % 5 == 0:
        row["text"] = "five"
    return row


def edit_a_copy(row):
    twin = copy.deepcopy(row)
    twin["tags"].append(9)
    return twin


def edit_batch(batch):
    batch["n"][0] = -1
    batch["tags"][-1].append(7)
    return {"size": [len(batch["n"])] * len(batch["n"])}


def refill(row, out={}):  # noqa: B006
    out["m"] = row["n"]
    return out


async def wait_and_add(row):
    await asyncio.sleep(0.001 * (row["n"] % 3))
    return {"m": row["n"] + 1}


async def wait_and_double(batch):
    await asyncio.sleep(0)
    return {"m": [n * 2 for n in batch["n"]]}


ALL = list(DATA)
CASES = {
    "no function": (None, {}),
    "no function, columns removed": (None, {"remove_columns": "text"}),
    "identity": (lambda row: row, {}),
    "new column": (lambda row: {"low": row["text"].lower()}, {}),
    "get": (lambda row: {"a": row.get("n"), "b": row.get("absent", "no")}, {}),
    "overwrite": (lambda row: {"n": row["text"]}, {}),
    "overwrite some rows": (lambda row: {"n": 0} if row["n"] % 3 else {}, {}),
    "unpack": (lambda row: {**row, "z": 1}, {}),
    "unpack keeps a removed column": (lambda row: {**row}, {"remove_columns": ["text"]}),
    "the row itself does not": (lambda row: row, {"remove_columns": ["text"]}),
    "union": (lambda row: row | {"z": 1, "text": "t"}, {"remove_columns": ["text"]}),
    "reverse union": (lambda row: {"z": 1} | row, {}),
    "a mapping and no dict": (lambda row: {"d": isinstance(row, dict), "len": len(row), "in": "n" in row}, {}),
    "keys and items": (lambda row: {"keys": list(row), "dump": json.dumps(dict(row.items()))}, {}),
    "set in place": (set_in_place, {}),
    "set in place and remove": (set_in_place, {"remove_columns": ["n"]}),
    "set and return another dict": (set_and_return_other, {}),
    "deep change": (append_deep, {}),
    "deep change in input_columns": (lambda tags: tags.append(1) or {"z": len(tags)}, {"input_columns": "tags"}),
    "changed argument returned": (lambda tags: tags.append(1) or {"tags": tags}, {"input_columns": "tags"}),
    "None": (change_but_return_none, {}),
    "None removes nothing": (change_but_return_none, {"remove_columns": ["n"]}),
    "pop": (pop_and_rename, {}),
    "del": (delete_and_return_other, {}),
    "some rows changed": (change_some_rows, {}),
    "deep copy": (edit_a_copy, {}),
    "one dict filled again": (refill, {}),
    "indices": (lambda row, i: {"i": i}, {"with_indices": True}),
    "input columns": (lambda t, n, i: {"s": f"{t}{n}{i}"}, {"input_columns": ["text", "n"], "with_indices": True}),
    "fn_kwargs": (lambda row, by: {"m": row["n"] * by}, {"fn_kwargs": {"by": 3}}),
    "removed and returned": (lambda row: {"z": 1, "n": row["n"]}, {"remove_columns": ALL}),
    "numpy": (lambda row: {"v": np.arange(3, dtype=np.float32) * row["n"], "s": np.int16(3)}, {}),
    "numpy 2-D": (lambda row: {"v": np.full((2, 3), row["n"], dtype=np.uint8)}, {}),
    "token widths": (lambda row: {"input_ids": [row["n"]], "attention_mask": [1]}, {}),
    "async": (wait_and_add, {}),
    "batched": (lambda batch: {"m": [n + 1 for n in batch["n"]]}, {"batched": True, "batch_size": 5}),
    "batched identity": (lambda batch: batch, {"batched": True, "batch_size": 5}),
    "batched indices": (lambda batch, i: {"i": i}, {"batched": True, "batch_size": 4, "with_indices": True}),
    "batched in place": (edit_batch, {"batched": True, "batch_size": 4}),
    "batched async": (wait_and_double, {"batched": True, "batch_size": 4}),
    "one batch": (lambda batch: {"sum": [sum(batch["n"])] * ROWS}, {"batched": True, "batch_size": None}),
    "drop last": (lambda batch: {"m": batch["n"]}, {"batched": True, "batch_size": 5, "drop_last_batch": True}),
    "more rows": (lambda b: {"w": " ".join(b["text"]).split()}, {"batched": True, "remove_columns": ALL}),
    "packing": (lambda b: {"p": [b["n"]]}, {"batched": True, "batch_size": 4, "remove_columns": ALL}),
    "fewer rows": (lambda b: {name: values[::2] for name, values in b.items()}, {"batched": True, "batch_size": 5}),
    "batched numpy": (lambda batch: {"v": np.ones((len(batch["n"]), 2))}, {"batched": True, "batch_size": 5}),
    "batched input columns": (lambda n: {"m": n[::-1]}, {"batched": True, "batch_size": 5, "input_columns": "n"}),
    "arrow table": (lambda batch: pa.table({"only": batch["n"][:2]}), {"batched": True, "batch_size": 5}),
    "arrow row": (lambda row: pa.table({"only": [row["n"]]}), {}),
}


def same_as_hf(ours, theirs):
    assert ours.column_names == theirs.column_names
    assert ours.features.to_dict() == described_features(theirs.features)
    assert repr(ours.to_list()) == repr(list(theirs.with_format(None)))


@workers
@pytest.mark.filterwarnings("ignore:The function changes")
@pytest.mark.parametrize("case", CASES)
def test_rows_and_types_are_those_of_hf(case, num_proc):
    function, keywords = CASES[case]
    theirs = datasets.Dataset.from_dict(DATA).map(function, **keywords)
    same_as_hf(Dataset.from_dict(DATA).map(function, num_proc=num_proc, **keywords), theirs)


@pytest.mark.parametrize("case", ["new column", "deep change", "some rows changed", "batched in place", "packing"])
def test_a_map_after_a_selection_is_that_of_hf(case):
    function, keywords = CASES[case]
    order = [7, 3, 3, 20, 0, 15, 9, 10]
    theirs = datasets.Dataset.from_dict(DATA).select(order).map(function, **keywords)
    same_as_hf(Dataset.from_dict(DATA).select(order).map(function, num_proc=2, **keywords), theirs)


@pytest.mark.parametrize(
    ("kind", "function", "keywords"),
    [
        ("numpy", lambda row: {"sum": row["tags"].sum()}, {}),
        ("numpy", lambda batch: {"sum": batch["tags"].sum(axis=1)}, {"batched": True}),
        ("numpy", lambda tags: {"sum": tags.sum()}, {"input_columns": "tags"}),
        ("pandas", lambda frame: frame[["n"]].assign(m=frame.n * 2), {"batched": True}),
        ("arrow", lambda table: table.append_column("m", table["n"]), {"batched": True}),
        ("arrow", lambda table: {"m": table["n"].to_pylist()}, {"batched": True}),
        ("arrow", lambda table: table.select(["text"]), {}),
    ],
)
def test_a_formatted_dataset_gives_the_function_its_format(kind, function, keywords):
    theirs = datasets.Dataset.from_dict(DATA).with_format(kind).map(function, **keywords)
    ours = Dataset.from_dict(DATA).with_format(kind).map(function, num_proc=2, **keywords)
    assert ours.format["type"] == kind
    same_as_hf(ours.with_format(None), theirs)


@workers
def test_features_cast_new_and_kept_columns(num_proc):
    def features(library):
        label = library.ClassLabel(names=["even", "odd"])
        return library.Features({"n": library.Value("float32"), "label": label})

    def label(row):
        return {"label": ["even", "odd"][row["n"] % 2]}

    data = {"n": [0, 1, 2]}
    theirs = datasets.Dataset.from_dict(data).map(label, features=features(datasets))
    same_as_hf(Dataset.from_dict(data).map(label, features=features(parmap), num_proc=num_proc), theirs)


@workers
def test_an_overwritten_column_keeps_its_feature_only_if_all_values_fit(num_proc):
    features = Features({"label": ClassLabel(names=["a", "b"]), "small": Value("int8")})
    ds = Dataset.from_dict({"label": [0, 1] * 200, "small": [1] * 400}, features=features)
    out = ds.map(lambda r, i: {"label": 1 - r["label"]} | ({"small": 999} if i == 399 else {}), True, num_proc=num_proc)
    assert out.features == Features({"label": ClassLabel(names=["a", "b"]), "small": Value("int64")})
    assert out.to_dict() == {"label": [1, 0] * 200, "small": [1] * 399 + [999]}


@workers
def test_a_type_that_widens_in_the_last_row_loses_nothing(num_proc):
    def widen(_, i):
        last = i == 4999
        return {"x": 0.5 if last else i, "l": ["a"] if last else [], "late": None} | ({"late": "here"} if last else {})

    out = Dataset.from_dict({"n": range(5000)}).map(widen, with_indices=True, num_proc=num_proc)
    assert out.features == Features(n=Value("int64"), x=Value("float64"), l=List(Value("string")), late=Value("string"))
    assert out[4998:] == {"n": [4998, 4999], "x": [4998, 0.5], "l": [[], ["a"]], "late": [None, "here"]}


@workers
def test_mixed_kinds_become_json_with_a_warning_that_names_a_row_of_each(num_proc):
    ds = Dataset.from_dict({"n": range(3000)})

    def mixed(row):
        return {"v": "text" if row["n"] == 2500 else row["n"]}

    with pytest.warns(UserWarning, match=r"'v'.*row 0.*row 2,?500") as caught:
        out = ds.map(mixed, num_proc=num_proc)
    assert len(caught) == 1
    assert out.features["v"] == Json()
    assert out[2499:2502]["v"] == [2499, "text", 2501]
    with pytest.raises(SchemaError, match="'v'"):
        ds.map(mixed, num_proc=num_proc, on_mixed_types=None)


@workers
def test_a_row_that_returns_none_among_others_is_kept_unchanged(num_proc):
    def some(row):
        row["tags"].append(0)
        return {"m": 1} if row["n"] == 1 else None

    out = Dataset.from_dict({"n": [0, 1, 2], "tags": [[5], [5], [5]]}).map(some, num_proc=num_proc)
    assert out.to_dict() == {"n": [0, 1, 2], "tags": [[5], [5, 0], [5]], "m": [None, 1, None]}


def test_an_array_that_the_function_fills_again_is_stored_as_it_was_at_each_batch():
    buffer = np.zeros(2)

    def fill(batch):
        buffer[:] = batch["n"]
        return {"v": buffer}

    assert Dataset.from_dict({"n": range(6)}).map(fill, batched=True, batch_size=2)[:]["v"] == [0, 1, 2, 3, 4, 5]


@no_formula
def test_tensors_keep_their_dtype(run_script):
    run_script("""
        import torch, parmap
        ds = parmap.Dataset.from_dict({"n": [1, 2, 3]})
        rows = ds.map(lambda r: {"t": torch.full((2, 2), r["n"], dtype=torch.int16)}, num_proc=2)
        batches = ds.map(lambda b: {"t": torch.tensor(b["n"], dtype=torch.float32)}, batched=True, num_proc=2)
        assert rows.features["t"] == parmap.List(parmap.List(parmap.Value("int16"))), rows.features
        assert rows[2]["t"] == [[3, 3], [3, 3]]
        assert batches.features["t"] == parmap.Value("float32") and batches[:]["t"] == [1, 2, 3]
    """)


def test_a_defaultdict_grows_no_keys():
    out = Dataset.from_dict({"n": [0, 1]}).map(lambda row: collections.defaultdict(int, {f"k{row['n']}": 1}))
    assert out.to_dict() == {"n": [0, 1], "k0": [1, None], "k1": [None, 1]}


def test_rank_is_none_in_this_process_and_counts_workers_from_zero():
    ds = Dataset.from_dict({"n": range(200)})
    assert set(ds.map(lambda _, rank: {"r": rank}, with_rank=True)["r"]) == {None}
    assert set(ds.map(lambda _, rank: {"r": rank}, with_rank=True, num_proc=2)["r"]) == {0, 1}


def test_empty_datasets_and_more_workers_than_rows_work():
    ds = Dataset.from_dict({"n": [1, 2], "m": [3, 4]})
    empty = ds.select([]).map(lambda row: {"z": 1 / 0}, remove_columns="m", num_proc=4)
    assert empty.to_dict() == {"n": []}
    assert len(ds.filter(lambda row: False, num_proc=4).filter(lambda row: 1 / 0, num_proc=2)) == 0
    out = ds.map(lambda row: {"z": row["n"]}, num_proc=8, backend="multiprocessing")
    assert (out[:]["z"], out.report.num_proc) == ([1, 2], 2)
    assert len(ds.map(lambda batch: batch, batched=True, batch_size=5, drop_last_batch=True)) == 0


def test_batches_that_give_no_rows_still_give_their_columns():
    ds = Dataset.from_dict({"n": range(6)})
    keywords = {"batched": True, "batch_size": 2, "remove_columns": "n"}
    assert ds.map(lambda batch: {"m": []}, **keywords).to_dict() == {"m": []}
    assert ds.map(lambda batch: {"m": [n for n in batch["n"] if n > 3]}, **keywords).to_dict() == {"m": [4, 5]}


def fails_at_17(row):
    if row["n"] == 17:
        raise KeyError("seventeen")
    return {"m": row["n"]}


@workers
def test_the_functions_exception_keeps_its_type_and_names_the_row(num_proc):
    with pytest.raises(KeyError, match="seventeen") as caught:
        Dataset.from_dict(DATA).map(fails_at_17, num_proc=num_proc)
    assert "row 17" in caught.value.__notes__[0]
    with pytest.raises(ZeroDivisionError, match="batch of rows 15 to 19"):
        Dataset.from_dict(DATA).map(lambda b: {"m": [1 / (n - 17) for n in b["n"]]}, batched=True, batch_size=5)


def test_stop_iteration_from_the_function_is_an_error_and_not_an_end():
    with pytest.raises(RuntimeError) as caught:
        Dataset.from_dict(DATA).map(lambda row: {"m": next(iter(row["tags"][: 9 - row["n"]]))})
    assert "row 9" in caught.value.__cause__.__notes__[0]


def test_what_hf_would_convert_or_lose_is_read_back_as_it_was_returned():
    ds = Dataset.from_dict({"n": [7]})
    assert ds.map(lambda row: {"n": "007"})[0] == {"n": "007"}
    assert ds.map(lambda row: {"n": -1, "z": 1} | row)[0] == {"n": 7, "z": 1}


@workers
@pytest.mark.parametrize(
    ("function", "keywords", "message"),
    [
        (lambda row: 5 if row["n"] == 7 else {}, {}, "returned int at row 7"),
        (lambda row: {3: 1} if row["n"] == 7 else {}, {}, "key 3 at row 7"),
        (lambda row: {"v": object() if row["n"] == 7 else None}, {}, r"(?s)'v'.*row 7|row 7.*'v'"),
        (lambda row: pa.table({"v": [1, 2]}), {}, "table of 2 rows at row"),
        (lambda b: {"a": [1], "b": [1, 2]}, {"batched": True}, "unequal length at the batch of rows 0 to 22"),
        (lambda b: {"a": [1]}, {"batched": True}, "1 rows for the 23 of the batch.*remove_columns"),
        (lambda b: {"a": "x" * ROWS}, {"batched": True}, "returned str for the column 'a'"),
        (lambda b: [1], {"batched": True}, "returned list at the batch"),
        (lambda row: {"z": 1}, {"features": Features(n=Value("int64")), "remove_columns": ALL[1:]}, "column 'z'"),
        (None, {"features": Features(n=Value("int64"), z=Value("bool")), "remove_columns": ALL[1:]}, r"lists \['z'\]"),
    ],
)
def test_bad_output_names_its_place(function, keywords, message, num_proc):
    with pytest.raises(SchemaError, match=message):
        Dataset.from_dict(DATA).map(function, num_proc=num_proc, **keywords)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"input_columns": "absent"}, ValueError, "input_columns.*absent"),
        ({"remove_columns": ["absent"]}, ValueError, "remove_columns.*absent"),
        ({"function": "text"}, TypeError, "callable"),
        ({"batch_size": 2.5}, TypeError, "batch_size"),
        ({"num_proc": -1}, ValueError, "num_proc"),
        ({"disable_nullable": True}, NotImplementedError, "disable_nullable"),
        ({"keep_in_memory": True, "cache_file_name": "a.arrow"}, ValueError, "keep_in_memory"),
        ({"cache_file_name": "bare"}, ValueError, "extension"),
        ({"cache_file_name": "a.arrow", "suffix_template": "{rank}"}, ValueError, "suffix_template"),
    ],
)
def test_bad_keywords_are_named(keywords, error, message):
    with pytest.raises(error, match=message):
        Dataset.from_dict(DATA).map(**keywords)


@workers
def test_skipping_drops_just_the_failing_rows_from_every_column(num_proc):
    with pytest.warns(UserWarning, match="Skipped 1 row.*row 17.*seventeen"):
        out = Dataset.from_dict(DATA).map(fails_at_17, on_error="skip", num_proc=num_proc)
    left = [n for n in range(ROWS) if n != 17]
    assert (out[:]["n"], out[:]["m"], out[17]["text"]) == (left, left, "Row 18")
    assert [error.index for error in out.report.errors] == [17]


@workers
def test_skipping_a_batch_drops_all_its_rows(num_proc):
    def invert(batch):
        return {"m": [1 / (n - 17) for n in batch["n"]]}

    with pytest.warns(UserWarning, match="Skipped 1 batch"):
        out = Dataset.from_dict(DATA).map(invert, batched=True, batch_size=5, on_error="skip", num_proc=num_proc)
    assert out[:]["n"] == [*range(15), 20, 21, 22]
    assert [error.index for error in out.report.errors] == [15]


def test_skipping_every_row_leaves_an_empty_dataset():
    with pytest.warns(UserWarning, match="Skipped 23 rows"):
        out = Dataset.from_dict(DATA).map(lambda row: 1 / 0, on_error="skip", num_proc=2)
    assert (len(out), out.column_names) == (0, ALL)


def test_a_seed_gives_the_same_draws_on_any_workers_and_leaves_the_callers_generators():
    def draw(_):
        return {"a": random.random(), "b": np.random.rand()}

    ds, before = Dataset.from_dict({"n": range(100)}), (random.getstate(), np.random.get_state()[1].tolist())
    alone = ds.map(draw, seed=1).to_dict()
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before
    assert ds.map(draw, seed=1, num_proc=3).to_dict() == alone != ds.map(draw, seed=2).to_dict()
    assert len(set(alone["a"])) == len(set(alone["b"])) == 100


@workers
def test_async_calls_overlap(num_proc):
    async def meet(row, begun):
        begun.append(row["n"])
        while len(begun) < 10:
            await asyncio.sleep(0.001)
        return {"m": row["n"]}

    ds = Dataset.from_dict({"n": range(40)})
    out = ds.map(meet, setup=lambda: {"begun": []}, num_proc=num_proc, timeout=num_proc and 20)
    assert out[:]["m"] == list(range(40))


def test_an_async_function_runs_where_a_loop_is_running():
    async def cell():
        return Dataset.from_dict(DATA).map(wait_and_add)[:]["m"]

    assert asyncio.run(cell()) == list(range(1, ROWS + 1))


@no_formula
def test_an_async_call_that_waits_too_long_is_the_one_that_is_blamed():
    async def stall(row):
        await asyncio.sleep(600 if row["n"] == 4 else 0)
        return {}

    with pytest.raises(parmap.TaskTimeoutError, match="row 4"):
        Dataset.from_dict(DATA).map(stall, timeout=1)


def test_state_gets_a_warning_with_several_workers_and_none_with_one():
    seen = set()

    def first_time(row):
        return row["n"] not in seen and not seen.add(row["n"])

    ds = Dataset.from_dict({"n": [0, 1] * 100})
    with pytest.warns(UserWarning, match="changes .*seen.*num_proc=None"):
        ds.filter(first_time, num_proc=2)
    with warnings.catch_warnings(action="error"):
        assert ds.filter(first_time).to_dict() == {"n": [0, 1]}


def test_a_result_shares_the_columns_that_the_function_left_alone(cache_dir):
    ds = Dataset.from_dict({"big": ["x" * 1000] * 2000, "l": [[1.5] * 100] * 2000, "n": range(2000)})
    out = ds.map(lambda row: {**row, "m": len(row["l"])}, load_from_cache_file=True, num_proc=2)
    assert out[0]["m"] == 100
    assert sum(path.stat().st_size for path in cache_dir.rglob("*.segment")) < 50_000


def test_temporary_files_go_with_the_last_dataset_that_needs_them(cache_dir):
    out = Dataset.from_dict({"n": range(3000)}).map(lambda row: {"s": "x" * 1000}, num_proc=2)
    derived, copied = out.select([5]), pickle.dumps(out)
    assert out.cache_files == []
    del out
    assert list(cache_dir.rglob("*.segment"))
    assert derived.map(lambda row: {"len": len(row["s"])}, backend="loky", num_proc=1)[0]["len"] == 1000
    del derived
    assert not list(cache_dir.rglob("*.segment"))
    assert pickle.loads(copied)[2999] == {"n": 2999, "s": "x" * 1000}


def test_a_full_disk_names_the_folder_and_a_rerun_is_right(run_script, tmp_path):
    script = """
        import resource, signal, sys, parmap
        if sys.argv[1] == "full":
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))
        ds = parmap.Dataset.from_dict({"n": range(3000)})
        out = ds.map(lambda row: {"s": f"{row['n']:1000}"}, num_proc=2, load_from_cache_file=True)
        assert [int(text) for text in out["s"]] == list(range(3000))
    """
    env = {"PARMAP_CACHE_DIR": str(tmp_path / "small")}
    failed = run_script(script, "full", env=env, check=False)
    assert f"Cannot write the result to {tmp_path / 'small'}" in failed.stderr
    run_script(script, "roomy", env=env)
