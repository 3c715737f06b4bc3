import gc
import io
import os
import pickle
import threading
import weakref

import datasets
import numpy as np
import pyarrow as pa
import pytest
from PIL import Image as Picture

import parmap
from parmap import Audio, ClassLabel, Dataset, Features, Image, Json, List, SchemaError, Value, concatenate_datasets
from parmap.dataset.compute.map_work import MapWork
from parmap.execution.worker.runner import Runner

NUMBERS = Dataset.from_dict({"n": range(60)})


def test_a_hundred_maps_that_each_change_one_row_stay_readable():
    def bump(row, index, chosen):
        return {"n": row["n"] + 1} if index == chosen else {}

    ds, expected = NUMBERS, list(range(60))
    for step in range(100):
        ds = ds.map(bump, with_indices=True, fn_kwargs={"chosen": step * 37 % 60})
        expected[step * 37 % 60] += 1
    assert pickle.loads(pickle.dumps(ds))[:]["n"] == expected


def test_selecting_and_joining_in_turn_never_nests_too_deeply():
    ds, expected, random = NUMBERS, np.arange(60), np.random.default_rng(0)
    for _ in range(600):
        order, cut = random.permutation(60), random.integers(1, 60)
        ds, expected = concatenate_datasets([ds.select(order[:cut]), ds.select(range(cut, 60))]), expected.copy()
        expected[:cut] = expected[order[:cut]]
        if len(set(expected)) < 30:
            ds, expected = concatenate_datasets([ds, NUMBERS]).select(range(20, 80)), np.r_[expected[20:], 0:20]
    assert ds.cache_files == []
    assert pickle.loads(pickle.dumps(ds)).map(lambda row: {"m": row["n"]})[:]["m"] == expected.tolist()


def test_a_map_that_gives_many_columns_does_not_go_row_by_row(monkeypatch):
    tasks, run = [], Runner.__call__
    monkeypatch.setattr(Runner, "__call__", lambda self, task: tasks.append(task) or run(self, task))
    out = NUMBERS.map(lambda row: {f"c{i}": row["n"] + i for i in range(2000)})
    assert out[59]["c1999"] == 2058
    assert any(task.stop - task.start >= 20 for task in tasks[1:])


def test_string_views_are_shuffled():
    texts = [f"longer than a view holds: {i}" for i in range(400)]
    ds = Dataset(pa.table({"s": pa.array(texts, pa.string_view())}))
    for rows in (np.random.default_rng(0).permutation(400), [399, 0, 200, 7, 0]):
        assert ds.select(rows).map(lambda row: {"t": row["s"]})[:]["t"] == [texts[row] for row in rows]


def test_workers_without_the_disk_give_the_same_rows_and_fill_the_cache(monkeypatch, cache_dir):
    monkeypatch.setattr(MapWork, "paths", lambda self: [str(cache_dir / "elsewhere")])

    def halve_the_last(row):
        return {"m": 0.5 if row["n"] == 59 else row["n"]}

    ds = NUMBERS.shuffle(seed=0)
    out = ds.map(halve_the_last, num_proc=1, backend="loky", load_from_cache_file=True)
    again = ds.map(halve_the_last, load_from_cache_file=True)
    assert again.report.cached
    assert out.to_list() == again.to_list() == [row | halve_the_last(row) for row in ds]


@pytest.mark.parametrize("format", [None, "numpy"])
@pytest.mark.usefixtures("both_ways")
def test_media_that_the_function_ignores_is_not_fetched(format):
    ds = NUMBERS.add_column("sound", ["/no/such/file.wav"] * 60).cast_column("sound", Audio()).with_format(format)
    out = ds.map(lambda row: {"m": row["n"] + 1}).filter(lambda batch: [n < 3 for n in batch["n"]], batched=True)
    assert out.select_columns("m").to_dict() == {"m": [1, 2, 3]}


@pytest.mark.parametrize(
    ("function", "batched"),
    [
        (lambda row: {**row}, False),
        (lambda row: {"one": row["one"], "many": list(row["many"])}, False),
        (lambda batch: {name: list(values) for name, values in batch.items()}, True),
    ],
)
def test_media_that_comes_back_untouched_keeps_its_bytes(function, batched):
    buffer = io.BytesIO()
    Picture.effect_noise((8, 8), 50).save(buffer, "JPEG")
    file = {"bytes": buffer.getvalue(), "path": None}
    data = {"one": [file] * 20, "many": [[file]] * 20}
    ds = Dataset.from_dict(data, features=Features(one=Image(), many=List(Image(mode="RGB"))))
    out = ds.map(function, batched=batched, remove_columns=ds.column_names)
    assert out.with_format("arrow")[:].to_pydict() == data


def test_a_row_and_a_batch_show_their_data_and_their_arrow_table():
    rows = NUMBERS.map(lambda row: {"a": row.data["n"], "b": row.pa_table["n"].to_pylist()})
    assert rows[41] == {"n": 41, "a": 41, "b": [41]}
    batches = NUMBERS.map(lambda batch: {"a": batch.data["n"], "b": batch.pa_table["n"]}, batched=True, batch_size=7)
    assert batches[41] == {"n": 41, "a": 41, "b": 41}


@pytest.mark.parametrize("format", [None, "numpy"])
@pytest.mark.usefixtures("both_ways")
def test_a_finished_map_lets_go_of_its_input_without_a_collection(format):
    ds = Dataset.from_dict({"n": range(60)}).with_format(format)
    table = weakref.ref(ds._table)
    gc.disable()
    try:
        ds.map(lambda row: {"m": 1})
        del ds
        assert table() is None
    finally:
        gc.enable()


def test_a_filter_that_forgets_to_await_is_an_error():
    class Pending:
        def __await__(self):
            yield

    with pytest.raises(SchemaError, match="Pass the async function itself"):
        NUMBERS.filter(lambda row: Pending())


@pytest.mark.usefixtures("both_ways")
def test_warnings_point_at_the_callers_line():
    seen, unhashable = set(), threading.local()
    splits = parmap.DatasetDict(train=NUMBERS)
    with pytest.warns(UserWarning, match="'v'|Skipped|own copy|hashed") as caught:
        splits.map(lambda row: {"v": "a" if row["n"] else 1}, on_mixed_types="use_json")
        splits.map(lambda row: {"v": 1 / row["n"]}, on_error="skip")
        splits.filter(lambda row: seen.add(row["n"]), num_proc=2)
        splits.map(lambda row: {"v": bool(unhashable)}, load_from_cache_file=True)
    assert len(caught) >= 3
    assert {os.path.basename(warning.filename) for warning in caught} == {"test_map_limits.py"}


def test_features_encode_and_decode_as_in_hf():
    labels = ClassLabel(names=["neg", "pos"])
    ours = Features(label=labels, tags=List(labels), meta=Json(), inner={"n": Value("int8"), "s": Value("string")})
    theirs = datasets.Features.from_dict(ours.to_dict())
    row = {"label": "pos", "tags": ["neg", 1], "meta": {"a": [1]}, "inner": {"n": 3, "s": None}}
    batch = {name: [value, None] for name, value in row.items()}
    assert ours.encode_example(row) == theirs.encode_example(row)
    assert ours.encode_batch(batch) == theirs.encode_batch(batch)
    assert ours.decode_example(ours.encode_example(row)) == theirs.decode_example(theirs.encode_example(row))
    assert ours.decode_batch(ours.encode_batch(batch)) == theirs.decode_batch(theirs.encode_batch(batch))
    assert labels.encode_example("pos") == 1
    assert Image().decode_example(Image().encode_example(Picture.new("L", (3, 2)))).size == (3, 2)
    with pytest.raises(SchemaError, match="'maybe'"):
        labels.encode_example("maybe")
    with pytest.raises(SchemaError, match="name the columns"):
        ours.encode_example({"label": 0})
