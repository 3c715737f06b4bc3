import datetime
import os
import pickle
from collections import defaultdict

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import parmap
from parmap import ClassLabel, Dataset, Features, SchemaError, Value
from tests.dataset.comparing import COLUMNS, assert_same

FRAME = pd.DataFrame({"n": [1, 2, 3], "text": ["a", None, "c"], "x": [0.5, np.nan, 1.0]}, index=[7, 8, 10])


@pytest.mark.parametrize(
    "make",
    [
        lambda lib: lib.Dataset.from_dict(COLUMNS),
        lambda lib: lib.Dataset.from_dict({}),
        lambda lib: lib.Dataset.from_dict({"n": []}),
        lambda lib: lib.Dataset.from_dict({"n": range(2), "a": np.ones((2, 3), np.float32), "p": pa.array(["a", "b"])}),
        lambda lib: lib.Dataset.from_dict({"d": [{"a": 1}, {"b": 2}]}),
        lambda lib: lib.Dataset.from_dict(
            {"y": ["b", "a"], "n": [1, 2]},
            lib.Features({"n": lib.Value("int8"), "y": lib.ClassLabel(names=["a", "b"])}),
        ),
        lambda lib: lib.Dataset.from_list([]),
        lambda lib: lib.Dataset.from_list([{"a": 1, "b": "x"}, {"a": 2}]),
        lambda lib: lib.Dataset.from_pandas(FRAME),
        lambda lib: lib.Dataset.from_pandas(FRAME, preserve_index=False),
        lambda lib: lib.Dataset.from_pandas(FRAME[["n"]], lib.Features({"n": lib.Value("int8")}), preserve_index=False),
        lambda lib: lib.Dataset(pa.table({"n": pa.array([1], pa.int8())})),
        lambda lib: lib.Dataset.from_generator(lambda: ({"n": n, "input_ids": [n]} for n in range(3))),
    ],
)
def test_a_new_dataset_is_what_hf_makes(make):
    ours, theirs = make(parmap), make(datasets)
    assert_same(ours, theirs)
    assert ours.split == theirs.split


def test_a_key_that_the_first_row_lacks_is_kept():
    assert Dataset.from_list([{"a": 1}, {"a": 2, "b": 3}]).to_dict() == {"a": [1, 2], "b": [None, 3]}


def test_categories_come_as_their_values():
    assert Dataset.from_pandas(pd.DataFrame({"c": pd.Categorical(["x", "y", "x"])})).sort("c")["c"] == ["x", "x", "y"]


@pytest.mark.parametrize(
    ("error", "cause", "make"),
    [
        (SchemaError, "'a': 1, 'b': 2", lambda: Dataset.from_dict({"a": [1], "b": [1, 2]})),
        (TypeError, "'a' must be a list", lambda: Dataset.from_dict({"a": "text"})),
        (TypeError, "'a' must be a list", lambda: Dataset.from_dict({"a": 1})),
        (TypeError, "name must be a string", lambda: Dataset.from_dict({0: [1]})),
        (TypeError, "from_list", lambda: Dataset.from_dict([{"a": 1}])),
        (TypeError, "row 1", lambda: Dataset.from_list([{"a": 1}, 2])),
        (SchemaError, "features", lambda: Dataset.from_dict({"a": [1]}, {"b": Value("int8")})),
        (TypeError, "from_dict", lambda: Dataset({"a": [1]})),
        (SchemaError, "column m", lambda: Dataset.from_pandas(pd.DataFrame({"m": [1, "a"]}))),
        (TypeError, "DataFrame", lambda: Dataset.from_pandas({"a": [1]})),
        (TypeError, "do not call it", lambda: Dataset.from_generator(iter([]))),
        (TypeError, "row 20", lambda: Dataset.from_generator(lambda: [{"a": 1}] * 20 + ["text"])),
        (RuntimeError, "tuples", lambda: Dataset.from_generator(dict, gen_kwargs={"a": [1], "b": [1, 2]})),
        (FileNotFoundError, "nowhere", lambda: Dataset.from_file("nowhere.arrow")),
    ],
)
def test_bad_input_is_refused_with_its_cause(error, cause, make):
    with pytest.raises(error, match=cause):
        make()


@pytest.mark.parametrize("in_memory", [False, True])
def test_from_file_opens_a_shard_of_hf_s(tmp_path, in_memory):
    theirs = datasets.Dataset.from_dict(COLUMNS).class_encode_column("text")
    theirs.save_to_disk(tmp_path)
    ours = Dataset.from_file(next(tmp_path.glob("*.arrow")), in_memory=in_memory)
    assert_same(ours, theirs)
    assert len(ours.cache_files) == (0 if in_memory else 1)


def test_polars_and_duckdb_read_and_give_datasets_through_the_arrow_stream(run_script, tmp_path):
    (tmp_path / "columns").write_bytes(pickle.dumps(COLUMNS))
    # In a script, because the threads of polars would keep every later test of this process from forking.
    done = run_script("""
        import pickle
        from pathlib import Path
        import duckdb
        import polars as pl
        from parmap import Dataset

        ds = Dataset.from_dict(pickle.loads(Path("columns").read_bytes())).shuffle(seed=0)
        frame = pl.DataFrame(ds)
        assert frame.to_dicts() == ds.to_list()
        back = Dataset(frame.with_columns(kind=pl.col("text").cast(pl.Categorical)))
        assert back.remove_columns("kind").sort("text").to_list() == ds.sort("text").to_list()
        assert back["kind"] == ds["text"]
        with duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
            totals = Dataset(database.sql('SELECT "group", count(*) AS n FROM ds GROUP BY 1 ORDER BY 1'))
        print(totals.to_dict())
    """)
    assert done.stdout.strip() == str({"group": [0, 1, 2], "n": [5, 4, 3]})


def test_features_survive_the_arrow_stream():
    ds = Dataset.from_dict({"y": [1], "j": [{"a": [1]}]}, {"y": ClassLabel(names=["a", "b"]), "j": parmap.Json()})
    assert (Dataset(ds).features, Dataset(ds)[0]) == (ds.features, ds[0])


def numbered(shards, each):
    row = {}
    for shard in shards:
        for index in range(each):
            row.update(n=shard * each + index, pid=os.getpid())
            yield row


@pytest.mark.parametrize("num_proc", [None, 2])
def test_a_generator_s_shards_come_in_order_for_any_num_proc(num_proc, cache_dir):
    ds = Dataset.from_generator(numbered, gen_kwargs={"shards": list(range(37)), "each": 150}, num_proc=num_proc)
    assert ds["n"] == list(range(37 * 150))
    assert (os.getpid() in ds.unique("pid")) == (num_proc is None)


def test_a_generator_s_late_keys_and_wider_types_are_joined():
    ds = Dataset.from_generator(lambda: [{"n": 1}] * 5000 + [{"n": 0.5, "late": "x"}])
    assert (ds[0], ds[-1]) == ({"n": 1.0, "late": None}, {"n": 0.5, "late": "x"})


def test_a_generator_may_fill_the_same_containers_again():
    def packed():
        row, ids, vector = defaultdict(dict), [], np.zeros(2)
        for n in range(200):
            ids[:], vector[:] = [n], n
            row.update(ids=ids, vector=vector)
            row["meta"]["n"] = n
            yield row

    expected = [{"ids": [n], "vector": [n, n], "meta": {"n": n}} for n in range(200)]
    assert Dataset.from_generator(packed).to_list() == expected


@pytest.mark.parametrize("num_proc", [None, 2])
def test_a_generator_s_rows_without_keys_are_kept(num_proc):
    def sparse(shards):
        for shard in shards:
            yield from [{}] * 20 + [{"n": shard}] * (shard % 2) + [{}] * 200

    ds = Dataset.from_generator(sparse, gen_kwargs={"shards": [0, 1, 2]}, num_proc=num_proc)
    assert ds["n"] == [None] * 240 + [1] + [None] * 420
    assert len(Dataset.from_generator(lambda: [{}] * 3)) == 0


def test_a_generator_is_encoded_to_its_features_even_if_it_yields_nothing():
    features = Features({"y": ClassLabel(names=["a", "b"]), "x": Value("float32")})
    assert Dataset.from_generator(lambda: [{"y": "b"}], features).to_list() == [{"y": 1, "x": None}]
    empty = Dataset.from_generator(list, features)
    assert (len(empty), empty.features) == (0, features)


def test_a_generator_runs_again_only_when_its_file_or_fingerprint_changes(tmp_path, cache_dir):
    def lines(path):
        with open(path) as file:
            yield {"text": file.read(), "run": os.urandom(8).hex()}

    def load(**keywords):
        return Dataset.from_generator(lines, gen_kwargs={"path": str(tmp_path / "in.txt")}, **keywords)

    (tmp_path / "in.txt").write_text("one")
    first = load()[0]
    assert load()[0] == first
    assert load(fingerprint="v2")[0]["run"] != first["run"]
    assert [load().map(lambda row: {"n": 1}).report.cached for _ in range(2)] == [False, True]
    (tmp_path / "in.txt").write_text("three")
    assert load()[0]["text"] == "three"


def test_a_generator_s_exception_reaches_the_caller_and_nothing_is_kept(cache_dir):
    def broken():
        yield from [{"n": 1}] * 100
        raise KeyError("gone")

    for _ in range(2):
        with pytest.raises(KeyError, match="gone"):
            Dataset.from_generator(broken)


@pytest.mark.filterwarnings("error")
def test_a_frame_that_loses_its_times_among_dates_gets_a_warning():
    day, moment = datetime.date(2020, 1, 1), datetime.datetime(2020, 1, 1, 5)
    assert Dataset.from_pandas(pd.DataFrame({"when": [day, pd.NaT]}))["when"] == [day, None]
    with pytest.warns(UserWarning, match="'when' mixes dates and datetimes"):
        Dataset.from_pandas(pd.DataFrame({"n": [1, 2], "when": [day, moment]}))
