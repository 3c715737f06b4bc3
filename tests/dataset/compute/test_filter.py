import asyncio
import json
import marshal
import pickle

import datasets
import numpy as np
import pyarrow as pa
import pytest

from parmap import Dataset, SchemaError

pytestmark = pytest.mark.usefixtures("both_ways")

DATA = {"n": list(range(23)), "text": [f"row {i}" for i in range(23)], "tags": [[i] * (i % 3) for i in range(23)]}
workers = pytest.mark.parametrize("num_proc", [None, 2])


async def is_even(row):
    await asyncio.sleep(0)
    return row["n"] % 2 == 0


def spoil(row):
    row["tags"].append(1)
    return row.pop("n") > 5 and "n" not in row


def named(n, text, tags):
    return n > 3


def matches(row):
    match row:
        case {"tags": [_, _], **rest}:
            return len(rest) == 2
    return False


CASES = {
    "no function": (None, {}),
    "one column": (lambda row: row["n"] % 3 == 0, {}),
    "the row itself": (lambda row: row, {}),
    "truthy values": (lambda row: row["tags"], {}),
    "a real dict": (lambda row: isinstance(row, dict) and len(row) == 3 and row["n"] > 4, {}),
    "json": (lambda row: '"n": 1' in json.dumps(row), {}),
    "json with options": (lambda row: '"n": 1' in json.dumps(row, indent=1, sort_keys=True), {}),
    "unpacking": (lambda row: named(**row) and {**row}["n"] < 9, {}),
    "equality": (lambda row: row == {"n": 3, "text": "row 3", "tags": []} and not row != dict(row), {}),  # noqa: SIM202
    "repr and pickle": (lambda row: "row 1" in str(row) and pickle.loads(pickle.dumps(row)) == row, {}),
    "match": (matches, {}),
    "changes do not count": (spoil, {}),
    "indices": (lambda row, i: i > 20, {"with_indices": True}),
    "input columns": (lambda text, n: text.endswith("1") or n == 0, {"input_columns": ["text", "n"]}),
    "fn_kwargs": (lambda row, least: row["n"] >= least, {"fn_kwargs": {"least": 20}}),
    "async": (is_even, {}),
    "none kept": (lambda row: False, {}),
    "batched": (lambda batch: [n % 2 for n in batch["n"]], {"batched": True, "batch_size": 4}),
    "numpy mask": (lambda batch: np.array(batch["n"]) > 7, {"batched": True, "batch_size": 4}),
    "arrow mask": (lambda batch: pa.array([n > 7 for n in batch["n"]]), {"batched": True}),
}


@workers
@pytest.mark.parametrize("case", CASES)
def test_kept_rows_are_those_of_hf(case, num_proc):
    function, keywords = CASES[case]
    theirs = datasets.Dataset.from_dict(DATA).filter(function, **keywords)
    assert Dataset.from_dict(DATA).filter(function, num_proc=num_proc, **keywords).to_list() == list(theirs)


def test_c_code_that_reads_a_dict_directly_gets_the_whole_row():
    import msgpack

    out = Dataset.from_dict(DATA).filter(lambda row: b"row 7" in msgpack.packb(row, strict_types=True))
    assert out[:]["n"] == [7]


def test_the_standard_librarys_exact_dict_code_gets_the_whole_row():
    ds = Dataset.from_dict(DATA)
    assert ds.filter(lambda row: b"row 7" in marshal.dumps(row))[:]["n"] == [7]
    assert len(ds.filter(lambda row: type(row) is dict)) == 23


@workers
@pytest.mark.parametrize(
    ("function", "batched", "message"),
    [
        (lambda batch: [True], True, "1 answers for the 23 rows of the batch of rows 0 to 22"),
        (lambda batch: True, True, "returned bool at the batch"),
        (lambda row: np.ones(2) if row["n"] == 9 else True, False, "ndarray at row 9"),
    ],
)
def test_a_bad_mask_names_its_place(function, batched, message, num_proc):
    with pytest.raises(SchemaError, match=message):
        Dataset.from_dict(DATA).filter(function, batched=batched, num_proc=num_proc)


def test_a_filter_stores_positions_and_no_values(cache_dir):
    ds = Dataset.from_dict({"big": ["x" * 1000] * 2000, "n": range(2000)})
    out = ds.filter(lambda row: row["n"] % 2, load_from_cache_file=True, num_proc=2)
    assert out[:]["n"] == list(range(1, 2000, 2))
    assert sum(path.stat().st_size for path in cache_dir.rglob("*.segment")) < 30_000


def test_a_row_whose_test_fails_is_dropped_when_skipping():
    with pytest.warns(UserWarning, match="Skipped 1 row"):
        out = Dataset.from_dict({"n": [1, 0, 2]}).filter(lambda row: 1 / row["n"], on_error="skip")
    assert (out[:]["n"], out.report.errors[0].index) == ([1, 2], 1)
