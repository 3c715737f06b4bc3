"""A stream converts values as a dataset does, also once its rows are Python values."""

import json
import warnings
from datetime import date, datetime

import pytest

from parmap import Dataset, Features, Image, IterableDataset, Json, List, Value, load_dataset

ROWS = [
    {"n": 0, "j": "1", "deep": [{"k": "true"}]},
    {"n": 1, "j": 1.0, "deep": [{"k": '"é"'}, {"k": 2}]},
    {"n": 2, "j": "[1]", "deep": None},
    {"n": 3, "j": "plain", "deep": []},
]
FEATURES = Features(n=Value("int64"), j=Json(), deep=List({"k": Json()}))
with warnings.catch_warnings(action="ignore"):
    DATASET = Dataset.from_list(ROWS, on_mixed_types="use_json")

WITH_FEATURES = {
    "arrow": lambda s: s,
    "shuffled": lambda s: s.shuffle(0, buffer_size=1),
    "filtered": lambda s: s.filter(lambda row: True),
}
PREPARED = WITH_FEATURES | {
    "mapped": lambda s: s.map(lambda row: {"n": row["n"]}),
    "renamed": lambda s: s.map().rename_column("j", "k").select_columns(["n", "k", "deep"]).rename_column("k", "j"),
}
KEEPING = {
    "cast": lambda s: s.cast(FEATURES),
    "cast_column": lambda s: s.cast_column("j", Json()).cast_column("deep", FEATURES["deep"]),
    "untouched": lambda s: s.map(lambda row: {}, features=FEATURES),
    "returned": lambda s: s.map(lambda row: dict(row), features=FEATURES, remove_columns=list(FEATURES)),
    "batched": lambda s: s.map(lambda batch: dict(batch), batched=True, features=FEATURES, remove_columns="j"),
}


@pytest.mark.parametrize("prepare", PREPARED)
@pytest.mark.parametrize("step", KEEPING)
def test_a_string_in_a_json_column_stays_a_string(prepare, step):
    stream = KEEPING[step](PREPARED[prepare](DATASET.to_iterable_dataset()))
    assert list(stream) == ROWS
    assert list(stream.map()) == KEEPING[step](DATASET).to_list() == ROWS


@pytest.mark.filterwarnings("ignore:Column .* mixes")
def test_it_stays_one_in_a_batch_and_in_a_file_that_declares_no_types(tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text("\n".join(map(json.dumps, ROWS)))
    stream = load_dataset("json", data_files=str(path), split="train", streaming=True).filter(lambda row: True)
    assert list(stream.cast(FEATURES)) == ROWS
    assert list(stream.batch(4).cast_column("j", List(Json()))["j"]) == [[row["j"] for row in ROWS]]


def test_it_stays_one_inside_a_value_and_on_the_way_to_hf():
    lists = Dataset.from_dict({"x": [["1", 2], None]}, features=Features(x=Json()))
    assert lists.cast_column("x", List(Json())).to_list() == lists.to_list()
    assert list(DATASET.to_iterable_dataset().to_hf()) == ROWS


def test_a_stream_of_hf_gives_json_values_beside_media():
    images = DATASET.add_column("image", [None] * len(ROWS)).cast_column("image", Image())
    theirs = images.to_hf().to_iterable_dataset()
    assert list(IterableDataset.from_hf(theirs).remove_columns("image")) == ROWS
    assert theirs.features == images.features


@pytest.mark.parametrize("source", [DATASET, DATASET.to_iterable_dataset()], ids=["dataset", "stream"])
def test_only_the_strings_that_a_function_puts_in_are_read_as_json(source):
    rows = source.map(lambda row: {"j": "[2]"} if row["n"] == 1 else {}, features=FEATURES)
    assert [row["j"] for row in rows] == ["1", [2], "[1]", "plain"]


@pytest.mark.parametrize("prepare", WITH_FEATURES)
@pytest.mark.parametrize("batched", [False, True])
def test_the_arrow_format_keeps_json(prepare, batched):
    stream = PREPARED[prepare](DATASET.to_iterable_dataset())
    [table] = stream.with_format("arrow").iter(batch_size=4)
    assert table.equals(DATASET.with_format("arrow")[:], check_metadata=True)
    for format in ("arrow", "pandas"):
        for features in (None, FEATURES):
            mapped = stream.with_format(format).map(lambda table: table, batched=batched, features=features)
            assert list(mapped.with_format(None)) == ROWS


@pytest.mark.parametrize("prepare", WITH_FEATURES)
@pytest.mark.parametrize(
    ("values", "source", "target"),
    [
        ([datetime(2023, 5, 6)], Value("timestamp[s]"), Value("int64")),
        ([[datetime(2023, 5, 6)]], List(Value("timestamp[ms]")), List(Value("string"))),
        ([date(2023, 5, 6)], Value("date64"), Value("int64")),
        ([0.1], Value("float32"), Value("string")),
        ([1.0, "a"], Json(), Value("string")),
        ([1, "a"], Json(), Json(decode=False)),
    ],
    ids=str,
)
def test_a_cast_starts_from_the_feature_and_not_from_the_python_value(prepare, values, source, target):
    dataset = Dataset.from_dict({"x": values}, features=Features(x=source))
    stream = PREPARED[prepare](dataset.to_iterable_dataset())
    assert list(stream.cast_column("x", target)) == dataset.cast_column("x", target).to_list()
