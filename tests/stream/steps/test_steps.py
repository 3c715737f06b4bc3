"""Each step against Hugging Face datasets where the two should agree, and against a plain loop elsewhere."""

import asyncio
import copy
import pickle
import random
from collections import Counter
from itertools import count, islice

import numpy as np
import pyarrow as pa
import pytest

import parmap
from parmap import ClassLabel, Dataset, Features, IterableDataset, IterableDatasetDict, List, SchemaError, Value
from tests.stream.helpers import from_files, generated, ns, numbers, write_files

COLUMNS = {"n": list(range(23)), "text": [f"Row {n}" for n in range(23)], "group": [n // 4 for n in range(23)]}


@pytest.fixture(scope="module")
def hf():
    import datasets

    return datasets


def changed_in_place(row):
    row["text"] = row["text"].upper()
    row["new"] = 1
    return row


def changed_but_not_returned(row):
    row["text"] = "lost"
    return {"new": 1}


async def doubled_later(row):
    await asyncio.sleep(0.001 * (row["n"] % 3))
    return {"n": 2 * row["n"]}


LIKE_HF = {
    "map": lambda s: s.map(lambda row: {"lower": row["text"].lower(), "n": -row["n"]}),
    "no function": lambda s: s.map(remove_columns="text"),
    "in place": lambda s: s.map(changed_in_place, remove_columns=["group"]),
    "not returned": lambda s: s.map(changed_but_not_returned),
    "removed and returned": lambda s: s.map(lambda row: {"n": 0}, remove_columns=["n", "absent"]),
    "indices": lambda s: s.skip(2).map(lambda row, index: {"index": index}, with_indices=True),
    "input columns": lambda s: s.map(
        lambda text, n, index, by: {"x": f"{text}{n * by}{index}"},
        input_columns=["text", "n"],
        with_indices=True,
        fn_kwargs={"by": 3},
    ),
    "uncast values": lambda s: s.map(lambda row: {"any": (row["n"], {1.5}) if row["n"] % 2 else "text"}),
    "batched": lambda s: s.map(lambda b, i: {"first": [i[0]] * len(i)}, batched=True, batch_size=5, with_indices=True),
    "one batch": lambda s: s.map(lambda b: {"size": [len(b["n"])] * len(b["n"])}, batched=True, batch_size=None),
    "more rows": lambda s: s.map(lambda b: {"m": b["n"] * 2}, batched=True, batch_size=4, remove_columns=list(COLUMNS)),
    "last batch": lambda s: s.map(lambda b: b, batched=True, batch_size=5, drop_last_batch=True),
    "async": lambda s: s.map(doubled_later),
    "filter": lambda s: s.filter(lambda row: row["n"] % 3),
    "filter indices": lambda s: s.filter(lambda text, i: i % 2 == 0, with_indices=True, input_columns="text"),
    "batched filter": lambda s: s.filter(lambda b: [n != b["n"][0] for n in b["n"]], batched=True, batch_size=4),
    "take and skip": lambda s: s.skip(3).take(9).skip(1),
    "take too many": lambda s: s.take(100),
    "skip all": lambda s: s.skip(100),
    "repeat": lambda s: s.take(3).repeat(3),
    "repeat never": lambda s: s.repeat(0),
    "endless": lambda s: s.repeat(None).take(50),
    "batch": lambda s: s.batch(5),
    "whole batches": lambda s: s.batch(5, drop_last_batch=True),
    "by column": lambda s: s.batch(by_column="group"),
    "shard": lambda s: s.shard(3, 0),
    "strided shard": lambda s: s.map(lambda b: b, batched=True).shard(2, 1, contiguous=False),
    "add": lambda s: s.add_column("weight", [n / 2 for n in range(23)]),
    "rename": lambda s: s.rename_columns({"n": "m", "text": "words"}),
    "remove": lambda s: s.remove_columns(["n", "group"]),
    "select": lambda s: s.select_columns(["text", "n"]),
    "iter": lambda s: s.iter(batch_size=10),
    "iter whole": lambda s: s.map(lambda row: {"m": 1}).iter(batch_size=10, drop_last_batch=True),
    "column": lambda s: s["text"],
}


@pytest.mark.parametrize("name", LIKE_HF)
def test_a_step_gives_the_rows_of_hf(hf, name):
    theirs = list(LIKE_HF[name](hf.Dataset.from_dict(COLUMNS).to_iterable_dataset(4)))
    assert list(LIKE_HF[name](Dataset.from_dict(COLUMNS).to_iterable_dataset(4))) == theirs
    assert list(LIKE_HF[name](Dataset.from_dict(COLUMNS).to_iterable_dataset(4).with_workers(2))) == theirs


@pytest.mark.parametrize("probabilities", [None, [0.2, 0.5, 0.3]])
@pytest.mark.parametrize("strategy", ["first_exhausted", "all_exhausted", "all_exhausted_without_replacement"])
def test_interleaving_gives_the_rows_of_hf(hf, strategy, probabilities):
    def mixed(library):
        columns = [{"n": list(range(700))}, {"n": [-1, -2, -3] * 300, "x": ["a"] * 900}, {"n": [5000] * 450}]
        streams = [library.Dataset.from_dict(part).to_iterable_dataset(2) for part in columns]
        return list(library.interleave_datasets(streams, probabilities, seed=42, stopping_strategy=strategy))

    assert mixed(parmap) == mixed(hf)


@pytest.mark.parametrize("axis", [0, 1])
def test_concatenating_gives_the_rows_of_hf(hf, axis):
    def joined(library):
        short = library.Dataset.from_dict({"a": [1, 2]}).to_iterable_dataset().map(lambda row: {"c": "new"})
        long = library.Dataset.from_dict({"b": [3, 4, 5]}).to_iterable_dataset()
        return list(library.concatenate_datasets([short, long], axis=axis))

    assert joined(parmap) == joined(hf)


def test_a_stream_that_is_never_drawn_cannot_keep_an_interleave_from_ending():
    streams = [numbers(3), numbers(3, start=10)]
    mixed = parmap.interleave_datasets(streams, [1, 0], seed=0, stopping_strategy="all_exhausted")
    assert ns(mixed) == [0, 1, 2]


def test_an_empty_stream_ends_even_if_it_is_repeated_for_ever():
    assert list(generated(0).repeat(None)) == []


def test_a_shuffle_is_a_permutation_that_follows_its_seed_and_the_epoch():
    def order(seed, epoch=0):
        stream = numbers(500, 20).shuffle(seed, buffer_size=50)
        stream.set_epoch(epoch)
        return tuple(ns(stream))

    assert sorted(order(1)) == sorted(order(1, epoch=1)) == list(range(500))
    assert order(1) == order(1)
    assert len({order(1), order(2), order(1, epoch=1), order(2, epoch=1)}) == 4


def test_a_window_is_drawn_from_several_blocks_even_through_maps_and_concatenation():
    halves = [numbers(5000, 50), numbers(5000, 50, start=5000)]
    mapped = numbers(10_000, 100).map(lambda batch: batch, batched=True, batch_size=10).filter(lambda row: True)
    assert len({n // 100 for n in ns(islice(mapped.shuffle(0, buffer_size=100), 100))}) == 10
    window = ns(islice(parmap.concatenate_datasets(halves).shuffle(0, buffer_size=100), 100))
    assert Counter(n // 5000 for n in window) == {0: 50, 1: 50}


def test_a_later_shuffle_does_not_change_which_row_gets_which_index_or_value():
    stream = numbers(60, 6).add_column("added", list(range(60))).shuffle(0, buffer_size=7)
    assert all(row["added"] == row["n"] for row in stream)
    stream = numbers(60, 6).map(lambda row, index: {"index": index}, with_indices=True).shuffle(0, buffer_size=7)
    assert all(row["index"] == row["n"] for row in stream)


def test_rows_held_out_by_take_never_appear_after_skip_in_any_epoch():
    shuffled = numbers(100, 10).shuffle(3, buffer_size=20)
    held_out, train = shuffled.take(20), shuffled.skip(20).shuffle(4, buffer_size=30)
    orders = set()
    for epoch in range(3):
        held_out.set_epoch(epoch)
        train.set_epoch(epoch)
        assert sorted(ns(held_out) + ns(train)) == list(range(100))
        orders.add(tuple(ns(train)))
    assert len(orders) == 3


def test_an_unseeded_shuffle_follows_numpys_global_seed():
    orders = []
    for seed in (1, 1, 2):
        np.random.seed(seed)
        orders.append(ns(numbers(50).shuffle()))
    assert orders[0] == orders[1] != orders[2]


def test_a_seeded_map_draws_by_epoch_and_position_and_leaves_the_callers_generator_alone():
    stream = numbers(20).map(lambda row: {"n": random.random()}, seed=5)
    before = random.getstate()
    first = ns(stream)
    assert random.getstate() == before
    assert ns(stream.with_workers(2)) == first
    assert len(set(first)) == 20
    stream.set_epoch(1)
    assert not set(ns(stream)) & set(first)


@pytest.mark.parametrize("world_size", [1, 3, 4])
def test_nodes_get_equal_disjoint_shares_and_map_only_their_own_rows(world_size):
    for rank in range(world_size):
        calls = []
        stream = generated(5, 1, 9, 7).map(lambda row, calls=calls: calls.append(row["n"]))
        share = ns(parmap.split_dataset_by_node(stream, rank, world_size))
        assert share == calls == list(range(22 - 22 % world_size))[rank::world_size]


def test_nodes_stay_disjoint_when_each_shuffles_with_a_seed_of_its_own():
    shares = [ns(parmap.split_dataset_by_node(numbers(60, 6), rank, 2).shuffle(rank)) for rank in range(2)]
    assert sorted(shares[0] + shares[1]) == list(range(60))


def test_a_step_that_can_leave_ranks_with_unequal_counts_is_warned_of():
    share = parmap.split_dataset_by_node(numbers(20), 0, 2)
    with pytest.warns(RuntimeWarning, match="filter.*after split_dataset_by_node"):
        share.filter(lambda row: row["n"] > 3)
    with pytest.warns(RuntimeWarning, match="map.*after split_dataset_by_node"):
        list(share.map(lambda batch: {"n": batch["n"][:1]}, batched=True))
    with pytest.warns(RuntimeWarning, match="without a seed"):
        parmap.split_dataset_by_node(numbers(20).shuffle(), 0, 2)


@pytest.mark.filterwarnings("error")
def test_a_batched_map_that_keeps_the_count_is_not_warned_of():
    share = parmap.split_dataset_by_node(numbers(20), 0, 2)
    assert len(list(share.map(lambda batch: {"m": batch["n"]}, batched=True, batch_size=3))) == 10


@pytest.mark.parametrize("contiguous", [True, False])
@pytest.mark.parametrize("count", [2, 3, 9])
def test_shards_partition_the_rows_with_few_blocks_or_many(count, contiguous):
    joined = parmap.concatenate_datasets([generated(3, 4), numbers(9, 3, start=7)])
    for stream in (joined, joined.shuffle(0), joined.take(16)):
        assert sorted(n for index in range(count) for n in ns(stream.shard(count, index, contiguous))) == list(
            range(16)
        )


def test_a_function_is_called_only_for_the_rows_that_are_asked_for():
    calls = []
    stream = IterableDataset.from_generator(lambda: ({"n": n} for n in count())).map(lambda r: calls.append(r["n"]))
    assert ns(islice(stream, 700)) == calls == list(range(700))
    calls.clear()
    assert ns(stream.skip(5000).take(3)) == calls == [5000, 5001, 5002]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("step", "good", "place"),
    [
        (lambda s: s.map(lambda row: {"m": 1 // (300 - row["n"])}), 300, "row 300"),
        (lambda s: s.filter(lambda row: 1 // (300 - row["n"]) >= 0).map(lambda row: None), 300, "row 300"),
        (
            lambda s: s.map(lambda b: {"m": [1 // (300 - n) for n in b["n"]]}, batched=True, batch_size=7),
            294,
            "the batch of rows 294 to 300",
        ),
        (lambda s: s.map(lambda row: {"m": 1 // (300 - row["n"])}).map(batched=True, batch_size=7), 294, "row 300"),
    ],
)
def test_an_exception_comes_after_the_rows_before_it_and_names_its_row(step, good, place, workers):
    stream, rows = step(numbers(500)).with_workers(workers), []
    with pytest.raises(ZeroDivisionError) as caught:
        rows.extend(stream)
    assert ns(rows) == list(range(good))
    assert caught.value.__notes__ == [f"The function failed at {place}."]


@pytest.mark.parametrize("batched", [False, True])
def test_stop_iteration_from_a_function_does_not_end_the_stream_quietly(batched):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(numbers(5).map(lambda row: next(iter(())), batched=batched))


def test_a_function_that_refills_one_dict_gives_each_row_its_own_values():
    shared = {}
    stream = numbers(50).map(lambda row: shared.update(m=row["n"]) or shared).shuffle(0)
    assert all(row["m"] == row["n"] for row in stream)


@pytest.mark.filterwarnings("ignore:.*changes")
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("batched", [False, True])
def test_a_function_that_refills_a_list_or_an_array_gives_each_row_its_own_values(batched, workers):
    items, array = [0], np.zeros(1, int)

    def refill(n):
        items[0] = array[0] = n[0] if batched else n
        return {"list": [items], "array": [array]} if batched else {"list": items, "array": array}

    stream = numbers(60).map(refill, input_columns="n", batched=batched, batch_size=1).shuffle(0)
    rows = list(stream.with_workers(workers) if workers else stream)
    assert sorted((row["n"], row["list"][0], row["array"][0]) for row in rows) == [(n, n, n) for n in range(60)]


def test_async_calls_overlap():
    running, most = set(), []

    async def wait(row):
        running.add(row["n"])
        await asyncio.sleep(0.01)
        most.append(len(running))
        running.discard(row["n"])

    assert ns(generated(200).map(wait)) == list(range(200))
    assert max(most) > 20


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda s: s.map(lambda row: 3), SchemaError, "returned int at row 0"),
        (lambda s: s.map(lambda b: {"m": [1]}, batched=True), SchemaError, "1 rows for the 5"),
        (lambda s: s.map(lambda b: {"m": "abcde"}, batched=True), SchemaError, "str for the column 'm'"),
        (lambda s: s.map(lambda x: None, input_columns="absent"), ValueError, r"input_columns names \['absent'\]"),
        (lambda s: s.filter(lambda b: [True], batched=True), SchemaError, "1 answers for the 5 rows"),
        (lambda s: s.map("lower"), TypeError, "must be callable"),
        (lambda s: s.map(on_error="ignore"), ValueError, "on_error"),
        (lambda s: s.select_columns("absent"), ValueError, r"names \['absent'\].*columns are \['n'\]"),
        (lambda s: s.map().rename_column("absent", "m"), ValueError, r"names \['absent'\]"),
        (lambda s: s.map(lambda row: {"m": 1}).rename_column("m", "n"), ValueError, "one name"),
        (lambda s: s.add_column("m", [1, 2]), ValueError, "2 values for 'm', but the stream is longer"),
        (lambda s: s.add_column("n", [1] * 5), ValueError, "already has"),
        (lambda s: s.cast_column("absent", Value("int8")), SchemaError, r"names \['absent'\]"),
        (lambda s: s.map(lambda r: {"m": 1}).cast({"m": Value("int8")}), SchemaError, r"the columns \['n'\]"),
        (lambda s: s.map(lambda r: {"n": r["n"] * 50}).cast_column("n", Value("int8")), SchemaError, "row 3"),
        (lambda s: s.take(-1), ValueError, "n must be at least 0"),
        (lambda s: s.shuffle(buffer_size=0), ValueError, "buffer_size must be at least 1"),
        (lambda s: s.shuffle(seed="a"), TypeError, "seed must be an integer"),
        (lambda s: s.shard(2, 2), ValueError, "index should be in"),
        (lambda s: s.batch(), ValueError, "batch_size or by_column"),
        (lambda s: s[0], TypeError, "no rows by position"),
        (lambda s: parmap.interleave_datasets([s, s], [0.5, 0.6]), ValueError, "sum to 1"),
        (lambda s: parmap.concatenate_datasets([s, s], axis=1), SchemaError, r"several have \['n'\]"),
        (lambda s: parmap.concatenate_datasets([s, s.cast_column("n", Value("string"))]), SchemaError, "cast_column"),
    ],
)
def test_bad_input_gets_an_error_that_names_the_cause(make, error, message):
    with pytest.raises(error, match=message):
        list(make(numbers(5)))


@pytest.mark.parametrize("prepare", [lambda s: s, lambda s: s.map(), lambda s: s.shuffle(0, buffer_size=1)])
def test_a_cast_gives_the_values_that_a_dataset_gives(prepare):
    columns = {"a": [1, 2], "b": [0.1, None], "label": ["no", "yes"], "ids": [[1, 2], []], "same": ["x", "y"]}
    features = Features(
        a=Value("float64"),
        b=Value("float32"),
        label=ClassLabel(names=["no", "yes"]),
        ids=List(Value("int8")),
        same=Value("string"),
    )
    dataset = Dataset.from_dict(columns)
    stream = prepare(dataset.to_iterable_dataset()).cast(features)
    assert repr(list(stream)) == repr(list(dataset.cast(features)))
    assert stream.features == features


@pytest.mark.parametrize("batched", [False, True])
def test_a_maps_features_cast_their_columns_and_leave_the_others_alone(batched):
    stream = numbers(2).map(lambda rows: {"m": rows["n"]}, batched=batched, features={"m": Value("string")})
    assert list(stream) == [{"n": 0, "m": "0"}, {"n": 1, "m": "1"}]


def test_a_maps_features_leave_the_keys_in_the_rows_order_as_in_hf(hf):
    features = hf.Features(group=hf.Value("int8"), m=hf.Value("int8"), text=hf.Value("string"), n=hf.Value("int8"))
    theirs = hf.Dataset.from_dict(COLUMNS).to_iterable_dataset().map(lambda row: {"m": 1}, features=features)
    stream = Dataset.from_dict(COLUMNS).to_iterable_dataset().map(lambda row: {"m": 1}, features=features)
    assert repr(list(stream)) == repr(list(theirs))


def test_features_follow_the_steps_and_are_unknown_after_a_map(tmp_path):
    stream = from_files(write_files(tmp_path, [3])).rename_column("text", "words").filter(lambda row: True)
    assert stream.features == {"n": Value("int64"), "words": Value("string")}
    assert stream.remove_columns("words").batch(2).features == {"n": List(Value("int64"))}
    assert stream.map(lambda row: row).column_names is None
    assert repr(stream) == "IterableDataset({\n    features: ['n', 'words'],\n    num_shards: 1\n})"


def test_hashes_keep_their_digits_in_a_batch_of_python_values():
    hashes = [2**63 + 1, 1]
    stream = Dataset.from_dict({"hash": hashes}).to_iterable_dataset().map().with_format("numpy")
    assert next(stream.iter(batch_size=2))["hash"].tolist() == hashes


def test_a_format_holds_for_the_rows_and_for_functions_added_after_it():
    stream = Dataset.from_dict({"ids": [[1, 2], [3, 4]]}).to_iterable_dataset().with_format("numpy")
    rows = list(stream.map(lambda row: {"twice": row["ids"] * 2, "list": [1.5]}))
    assert [row["twice"].tolist() for row in rows] == [[2, 4], [6, 8]]
    assert isinstance(rows[0]["list"], np.ndarray)
    assert next(stream.iter(2))["ids"].shape == (2, 2)
    assert list(stream.filter(lambda b: b["ids"].sum(axis=1) > 3, batched=True).with_format(None)) == [{"ids": [3, 4]}]


@pytest.mark.parametrize(
    "build",
    [
        lambda table, _: table.with_format("numpy"),
        lambda table, _: table.with_format("numpy").map(lambda row: {"next": row["n"] + 1}),
        lambda table, _: table.with_format("numpy").map(lambda batch: {"next": batch["n"] + 1}, batched=True),
        lambda table, _: table.map(lambda row: {"next": row["n"] + 1}).with_format("numpy"),
        lambda _, generator: generator.with_format("numpy"),
    ],
)
def test_numbers_under_the_numpy_format_are_scalars_or_arrays_as_in_hf(hf, build):
    rows, kinds = [{"n": 1, "x": 0.5, "flag": True}], []
    for library in (parmap, hf):
        table = library.Dataset.from_list(rows).to_iterable_dataset()
        (row,) = build(table, library.IterableDataset.from_generator(lambda: iter(rows)))
        kinds.append({name: (isinstance(value, np.ndarray), value.item()) for name, value in row.items()})
    assert kinds[0] == kinds[1]


@pytest.mark.parametrize("source", [lambda: numbers(4), lambda: generated(4)])
def test_a_function_that_edits_the_lists_of_its_batch_loses_no_row(source):
    def drain(batch):
        return [batch["n"].pop(0) % 2 for _ in range(4)]

    def drop_first(batch):
        del batch["n"][0]

    assert ns(source().filter(drain, batched=True)) == [1, 3]
    assert ns(source().map(drop_first, batched=True)) == [1, 2, 3]
    assert ns(source().map(lambda batch: {"n": drain(batch)}, batched=True)) == [0, 1, 0, 1]
    with pytest.raises(SchemaError, match="'odd' has 4, 'n' has 0"):
        list(source().map(lambda batch: {"odd": drain(batch)}, batched=True))


@pytest.mark.parametrize("kind", [pa.table, lambda columns: pa.table(columns).to_pandas()])
def test_a_table_that_is_returned_as_one_column_is_refused(kind):
    stream = numbers(2).map(lambda batch: {"pair": kind({"a": [1, 2], "b": [3, 4]})}, batched=True)
    with pytest.raises(SchemaError, match="for the column 'pair'"):
        list(stream)


def test_an_added_column_is_the_same_in_each_pass_though_a_map_changes_it_in_place():
    stream = numbers(2).add_column("ids", [[1], [2]]).map(lambda row: row["ids"].append(0))
    assert [row["ids"] for row in stream.repeat(2)] == [[1, 0], [2, 0]] * 2


def test_a_run_of_nans_is_one_group_as_in_a_dataset():
    dataset = Dataset.from_dict({"key": [0.5, float("nan"), float("nan"), None], "n": [0, 1, 2, 3]})
    assert ns(dataset.to_iterable_dataset().batch(by_column="key")) == [[0], [1, 2], [3]]
    assert ns(dataset.batch(by_column="key")) == [[0], [1, 2], [3]]


@pytest.mark.parametrize("source", [lambda: numbers(5), lambda: generated(5)])
def test_functions_take_and_return_tables_under_a_table_format(source):
    arrow = source().with_format("arrow").map(lambda t: t.append_column("m", t["n"]).slice(1), batched=True)
    assert isinstance(next(iter(arrow)), pa.Table)
    frames = arrow.with_format("pandas").filter(lambda frame: frame["m"] % 2 == 0, batched=True)
    assert list(frames.map(lambda frame: frame.assign(m=-frame["m"])).with_format(None)) == [
        {"n": 2, "m": -2},
        {"n": 4, "m": -4},
    ]


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda stream: pickle.loads(pickle.dumps(stream))])
def test_a_copy_has_the_lambdas_and_an_epoch_of_its_own(duplicate):
    by = 3
    stream = generated(5, 5).map(lambda row: {"n": row["n"] * by}).shuffle(0)
    stream.set_epoch(2)
    twin = duplicate(stream)
    assert list(twin) == list(stream)
    twin.set_epoch(3)
    assert (stream.epoch, twin.epoch) == (2, 3)


def test_a_dict_of_streams_applies_each_step_to_every_split():
    splits = IterableDatasetDict({"train": numbers(4), "test": numbers(2, start=10)})
    result = (
        splits.map(lambda row, index, split: {"origin": f"{split}{index}"}, with_indices=True, with_split=True)
        .filter(lambda row: row["n"] % 2)
        .rename_column("n", "m")
        .cast_column("m", Value("string"))
        .shuffle(seed=0, buffer_size=1)
        .with_workers(1)
    )
    assert {name: list(stream) for name, stream in result.items()} == {
        "train": [{"m": "1", "origin": "train1"}, {"m": "3", "origin": "train3"}],
        "test": [{"m": "11", "origin": "test1"}],
    }
    assert splits.column_names == {"train": ["n"], "test": ["n"]}
    with pytest.raises(KeyError, match="Available splits"):
        splits["validation"]


def test_rows_held_out_after_a_random_filter_stay_held_out_in_each_epoch():
    sample = numbers(200).filter(lambda row: random.random() < 0.5, seed=0)
    held_out, train = ns(sample.take(40)), sample.skip(40).map(lambda row: {"noise": random.random()}, seed=0)
    first = list(train)
    for epoch in range(1, 4):
        train.set_epoch(epoch)
        assert held_out + ns(train) == ns(sample)
        assert list(train) != first


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("step", ["map", "filter"])
def test_stop_iteration_from_a_function_is_an_error_that_names_the_row(step, workers):
    stream = getattr(numbers(9), step)(lambda row: next(iter([row] * (row["n"] != 5))))
    with pytest.raises(RuntimeError, match=r"(?s)The function raised StopIteration.*row 5"):
        list(stream.with_workers(workers))


def test_stop_iteration_from_a_transform_drops_no_row_in_silence():
    dataset = Dataset.from_dict({"n": list(range(9))}).with_transform(lambda b: next(iter([b] * (5 not in b["n"]))))
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(dataset.to_iterable_dataset())


@pytest.mark.parametrize("strategy", ["first_exhausted", "all_exhausted", "all_exhausted_without_replacement"])
@pytest.mark.parametrize("probabilities", [None, [1 / 12] * 12])
def test_an_interleave_of_many_short_streams_has_a_dataset_s_rows_and_resumes_anywhere(strategy, probabilities):
    parts = [Dataset.from_dict({"n": range(10 * part, 10 * part + 3 + part % 4)}) for part in range(12)]
    keywords = {"probabilities": probabilities, "seed": 1, "stopping_strategy": strategy}
    expected = list(parmap.interleave_datasets(parts, **keywords))
    stream = parmap.interleave_datasets([part.to_iterable_dataset() for part in parts], **keywords)
    rows, states = zip(*((row, stream.state_dict()) for row in stream), strict=True)
    # A stream stops at the row that exhausts an input, and a dataset at the end of that round.
    assert len(expected) - len(parts) < len(rows)
    expected = expected[: len(rows)]
    assert list(rows) == expected
    for done in range(1, len(rows), 7):
        stream.load_state_dict(states[done - 1])
        assert list(stream) == expected[done:]
