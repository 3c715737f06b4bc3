import inspect

import datasets
import numpy as np
import pyarrow as pa
import pytest

import parmap
from parmap import ClassLabel, Dataset, SchemaError, Value, concatenate_datasets, interleave_datasets
from tests.dataset.comparing import assert_same, both

SAME = {
    "select a range": lambda lib, ds: ds.select(range(2, 9, 3)),
    "select backwards": lambda lib, ds: ds.select(range(11, -1, -1)),
    "select from a generator": lambda lib, ds: ds.select(index for index in (3, 3, 1)),
    "select from Arrow": lambda lib, ds: ds.select(pa.array([4, 2])),
    "select from a column": lambda lib, ds: ds.select(ds["group"]),
    "select nothing": lambda lib, ds: ds.select([]),
    "select from nothing": lambda lib, ds: ds.select([]).select([0]),
    "take too many": lambda lib, ds: ds.take(99),
    "shuffle with a generator": lambda lib, ds: ds.shuffle(generator=np.random.default_rng(5)),
    "sort both ways": lambda lib, ds: ds.sort(["group", "score"], reverse=[True, False], null_placement="first"),
    "split by default": lambda lib, ds: ds.train_test_split(seed=1),
    "split with both sizes": lambda lib, ds: ds.train_test_split(test_size=0.2, train_size=5, seed=1),
    "split by train size": lambda lib, ds: ds.train_test_split(train_size=0.7, shuffle=False),
    "split nothing": lambda lib, ds: ds.select([]).train_test_split(),
    "flatten one level": lambda lib, ds: ds.flatten(max_depth=2),
    "batch by a column": lambda lib, ds: ds.sort("group").batch(by_column="group"),
    "batch by two columns": lambda lib, ds: ds.sort("text").batch(by_column=["text", "group"]),
    "swap names": lambda lib, ds: ds.rename_columns({"id": "text", "text": "id"}),
    "add an array": lambda lib, ds: ds.add_column("new", np.arange(12, dtype=np.int16)),
    "add token ids": lambda lib, ds: ds.add_column("input_ids", [[1]] * 12),
    "add with a feature": lambda lib, ds: ds.add_column("new", [0, 1] * 6, feature=lib.ClassLabel(names=["a", "b"])),
    "cast to labels": lambda lib, ds: ds.cast_column("group", lib.ClassLabel(names=["x", "y", "z"])),
    "cast names to labels": lambda lib, ds: ds.take(4).cast_column("text", lib.ClassLabel(names=["c", "b", "a"])),
    "cast labels to numbers": lambda lib, ds: ds.class_encode_column("text").cast_column("text", lib.Value("int8")),
    "cast lists": lambda lib, ds: ds.cast_column("tokens", lib.LargeList(lib.Value("float32"))),
    "cast in another order": lambda lib, ds: ds.select_columns(["id", "text"]).cast(
        lib.Features({"text": lib.Value("large_string"), "id": lib.Value("uint8")})
    ),
    "concatenate with nothing": lambda lib, ds: lib.concatenate_datasets([ds.select([]), ds]),
    "concatenate nulls": lambda lib, ds: lib.concatenate_datasets(
        [lib.Dataset.from_dict({"id": [None], "tokens": [[]]}), ds]
    ),
    "interleave three": lambda lib, ds: lib.interleave_datasets(
        [ds.take(3), ds, ds.skip(7)], [0.2, 0.5, 0.3], seed=3, stopping_strategy="all_exhausted"
    ),
    "interleave with an unused one": lambda lib, ds: lib.interleave_datasets([ds.take(3), ds], [0, 1], seed=3),
}

REFUSED = {
    "select past the end": (IndexError, "12", lambda lib, ds: ds.select([0, 12])),
    "select a range past the end": (IndexError, "size 12", lambda lib, ds: ds.select(range(13))),
    "seed and generator": (ValueError, "Both", lambda lib, ds: ds.shuffle(1, np.random.default_rng())),
    "sort by no column": (ValueError, "nope", lambda lib, ds: ds.sort("nope")),
    "sort with too few orders": (ValueError, "reverse", lambda lib, ds: ds.sort(["id", "text"], [True])),
    "sort nulls nowhere": (ValueError, "null_placement", lambda lib, ds: ds.sort("id", null_placement="middle")),
    "shard out of range": (ValueError, "index", lambda lib, ds: ds.shard(2, 2)),
    "split all": (ValueError, "test_size", lambda lib, ds: ds.train_test_split(12)),
    "split too much": (ValueError, "train_size", lambda lib, ds: ds.train_test_split(0.6, 0.6)),
    "split leaves no train": (ValueError, "empty", lambda lib, ds: ds.train_test_split(0.99)),
    "stratify plain values": (ValueError, "ClassLabel", lambda lib, ds: ds.train_test_split(stratify_by_column="id")),
    "stratify a lone member": (
        ValueError,
        "1 member",
        lambda lib, ds: ds.class_encode_column("text").train_test_split(0.5, stratify_by_column="text"),
    ),
    "add a column twice": (ValueError, "'id'", lambda lib, ds: ds.add_column("id", list(range(12)))),
    "add a short column": (ValueError, "12", lambda lib, ds: ds.add_column("new", [1])),
    "remove no column": (ValueError, "nope", lambda lib, ds: ds.remove_columns("nope")),
    "rename onto a column": (ValueError, "already", lambda lib, ds: ds.rename_column("id", "text")),
    "rename to nothing": (ValueError, "empty", lambda lib, ds: ds.rename_column("id", "")),
    "cast some columns": (ValueError, "columns", lambda lib, ds: ds.cast(lib.Features({"id": lib.Value("int8")}))),
    "cast a fraction": (ValueError, "score", lambda lib, ds: ds.cast_column("score", lib.Value("int64"))),
    "encode lists": (ValueError, "Value", lambda lib, ds: ds.class_encode_column("tokens")),
    "batch by nothing": (ValueError, "batch_size", lambda lib, ds: ds.batch()),
    "concatenate none": (ValueError, "empty", lambda lib, ds: lib.concatenate_datasets([])),
    "concatenate splits": (ValueError, "split", lambda lib, ds: lib.concatenate_datasets([ds.train_test_split()])),
    "concatenate other types": (
        ValueError,
        "'id'",
        lambda lib, ds: lib.concatenate_datasets([ds, lib.Dataset.from_dict({"id": ["a"]})]),
    ),
    "concatenate unequal sides": (
        ValueError,
        "rows",
        lambda lib, ds: lib.concatenate_datasets([ds, lib.Dataset.from_dict({"z": [1]})], axis=1),
    ),
    "interleave for ever": (
        ValueError,
        "probability 0",
        lambda lib, ds: lib.interleave_datasets([ds, ds], [1, 0], stopping_strategy="all_exhausted"),
    ),
}


@pytest.fixture(params=["in memory", "in files"])
def pair(request, tmp_path):
    ours, theirs = both()
    if request.param == "in files":
        ours.save_to_disk(tmp_path / "saved", num_shards=2)
        ours = parmap.load_from_disk(tmp_path / "saved")
    return ours, theirs


@pytest.mark.parametrize("name", SAME)
def test_an_operation_gives_what_hf_gives(name, pair):
    assert_same(SAME[name](parmap, pair[0]), SAME[name](datasets, pair[1]))


@pytest.mark.parametrize("name", REFUSED)
def test_bad_input_is_refused_with_hf_s_error_type_and_its_cause(name):
    error, cause, operation = REFUSED[name]
    ours, theirs = both()
    with pytest.raises(error):
        operation(datasets, theirs)
    with pytest.raises(error, match=cause):
        operation(parmap, ours)


def test_each_shared_method_has_hf_s_parameters_in_order_with_its_defaults():
    def parameters(method):
        return [
            (name, str(parameter.default))
            for name, parameter in inspect.signature(method).parameters.items()
            if parameter.kind is not parameter.KEYWORD_ONLY
        ]

    shared = [name for name in dir(Dataset) if name[0] != "_" and callable(getattr(datasets.Dataset, name, None))]
    assert len(shared) > 35
    for name in shared:
        ours, theirs = parameters(getattr(Dataset, name)), parameters(getattr(datasets.Dataset, name))
        if name in ("from_csv", "from_json", "from_parquet", "from_text"):
            # They share five parameters, and take those of their own format by keyword.
            ours, theirs = ours[:1] + parameters(Dataset._read)[2:-1], theirs[:5]
        assert ours == theirs, name


@pytest.mark.parametrize("seed", range(8))
def test_a_stratified_split_has_hf_s_rows(seed):
    labels = np.random.default_rng(seed).integers(0, 4, 41).tolist() if seed % 2 else [0, 1, 2, 3] * 10
    ours, theirs = (
        ds.shuffle(seed=0).train_test_split(test_size=0.23, stratify_by_column="label", seed=seed)
        for ds in both(
            {"id": list(range(len(labels))), "label": labels},
            lambda lib: {"id": lib.Value("int64"), "label": lib.ClassLabel(4)},
        )
    )
    assert_same(ours, theirs)


def test_without_a_seed_numpy_s_global_state_decides_as_in_hf():
    orders = []
    for ds in both():
        np.random.seed(7)
        orders.append([list(part["id"]) for part in (ds.shuffle(), ds.shuffle(), ds.train_test_split()["test"])])
    assert orders[0] == orders[1]
    assert orders[0][0] != orders[0][1]


def test_without_a_seed_another_global_bit_generator_decides_too():
    ds, usual, orders = Dataset.from_dict({"n": list(range(50))}), np.random.get_bit_generator(), []
    try:
        for _ in range(2):
            np.random.set_bit_generator(np.random.PCG64(7))
            orders.append([list(ds.shuffle()["n"]), list(ds.shuffle()["n"])])
    finally:
        np.random.set_bit_generator(usual)
    assert orders[0] == orders[1]
    assert orders[0][0] != orders[0][1]


def test_sort_takes_a_numpy_bool_for_reverse():
    assert list(Dataset.from_dict({"n": [1, 3, 2]}).sort("n", reverse=np.True_)["n"]) == [3, 2, 1]


@pytest.mark.parametrize("step", [lambda ds: ds, lambda ds: ds.shuffle(seed=1), lambda ds: ds.select([7, 6, 1, 2])])
def test_unique_gives_hf_s_values_in_hf_s_order(step, pair):
    for column in ("text", "score"):
        assert step(pair[0]).unique(column) == step(pair[1]).unique(column)


def test_unique_sees_only_the_selected_rows_when_they_are_as_many_as_all():
    assert Dataset.from_dict({"n": [1, 2, 3]}).select([1, 1, 0]).unique("n") == [2, 1]


def test_skipping_all_rows_and_an_empty_shard_give_an_empty_dataset():
    ds = Dataset.from_dict({"n": [1, 2]})
    assert ds.skip(2).to_dict() == ds.skip(5).to_dict() == ds.shard(3, 2).to_dict() == {"n": []}


def test_a_mask_or_floats_are_not_taken_for_indices():
    ds = Dataset.from_dict({"n": [1, 2]})
    with pytest.raises(TypeError, match="flatnonzero"):
        ds.select(np.array([True, False]))
    with pytest.raises(TypeError, match="integers"):
        ds.select([0.5])


def test_a_dataset_does_not_change_with_the_indices_or_features_that_it_was_given():
    indices, feature = np.array([2, 0]), ClassLabel(names=["a", "b", "c"])
    ds = Dataset.from_dict({"n": [0, 1, 2]}).select(indices).cast_column("n", feature)
    indices[:] = 1
    feature.names[0] = "changed"
    ds.features["n"].names[1] = "changed"
    assert (list(ds["n"]), ds.features["n"].names) == ([2, 0], ["a", "b", "c"])


def test_a_flattened_column_can_be_sorted_by():
    ds = Dataset.from_dict({"a": [{"b": 2}, {"b": 1}]}).flatten()
    assert ds.sort("a.b").to_dict() == {"a.b": [1, 2]}


def test_flatten_opens_translations_and_undecoded_files_but_not_decoded_ones():
    features = {"t": datasets.Translation(["en", "fr"]), "raw": parmap.Image(decode=False), "picture": parmap.Image()}
    ds = Dataset.from_dict({"t": [{"en": "a", "fr": "b"}], "raw": ["a.png"], "picture": ["b.png"]}, features)
    assert ds.flatten().column_names == ["t.en", "t.fr", "raw.bytes", "raw.path", "picture"]


def test_flatten_refuses_to_hide_a_column():
    with pytest.raises(SchemaError, match=r"a\.b"):
        Dataset.from_dict({"a": [{"b": 2}], "a.b": [3]}).flatten()


def test_a_label_outside_its_classes_is_refused():
    with pytest.raises(SchemaError, match="row 1"):
        Dataset.from_dict({"n": [1, 2]}).cast_column("n", ClassLabel(2))


def test_a_failed_cast_names_the_row_however_late_it_is(tmp_path):
    Dataset.from_dict({"n": [1] * 40_000 + [300]}).save_to_disk(tmp_path / "saved")
    with pytest.raises(SchemaError, match="40,000"):
        parmap.load_from_disk(tmp_path / "saved").cast_column("n", Value("int8"))


def test_a_cast_on_workers_stores_only_the_column_that_changes(tmp_path):
    Dataset.from_dict({"n": range(70_000), "text": ["x"] * 70_000}).save_to_disk(tmp_path / "saved")
    ds = parmap.load_from_disk(tmp_path / "saved")
    out = ds.cast({"n": Value("int32"), "text": Value("string")}, num_proc=2)
    assert list(out["n"]) == list(range(70_000))
    assert out.select_columns("text").cache_files == ds.cache_files


def test_batch_by_column_keeps_missing_keys_together():
    ds = Dataset.from_dict({"key": ["a", None, None, "a"], "n": range(4)})
    assert list(ds.batch(by_column="key")["n"]) == [[0], [1, 2], [3]]


def test_concatenation_widens_dicts_to_all_their_fields():
    parts = [Dataset.from_dict({"d": [value]}) for value in ({"a": 1, "b": None}, {"c": [2], "b": "x"})]
    assert list(concatenate_datasets(parts)["d"]) == [{"a": 1, "b": None, "c": None}, {"a": None, "b": "x", "c": [2]}]


def test_concatenation_takes_hf_s_datasets_and_keeps_a_common_format():
    ours, theirs = (ds.with_format("numpy", columns=["id"]) for ds in both())
    assert concatenate_datasets([ours, theirs])[:]["id"].tolist() == [*range(12), *range(12)]
    assert concatenate_datasets([ours, theirs.with_format(None)]).format["type"] is None


def test_interleaving_without_replacement_refuses_a_source_that_is_never_drawn():
    ds = Dataset.from_dict({"n": [1]})
    with pytest.raises(ValueError, match="never end"):
        interleave_datasets([ds, ds], [1, 0], stopping_strategy="all_exhausted_without_replacement")


def test_streams_are_combined_by_the_same_functions():
    one, other = (Dataset.from_dict({"n": values}).to_iterable_dataset() for values in ([1, 2], [3, 4]))
    assert [row["n"] for row in concatenate_datasets([one, other])] == [1, 2, 3, 4]
    assert [row["n"] for row in interleave_datasets([one, other]).take(3)] == [1, 3, 2]
    assert list(parmap.split_dataset_by_node(one, rank=1, world_size=2)) == [{"n": 2}]
    with pytest.raises(ValueError, match="to_iterable_dataset"):
        concatenate_datasets([one, Dataset.from_dict({"n": [1]})])


def test_a_keyword_that_only_hf_has_is_named():
    with pytest.raises(NotImplementedError, match="indices_cache_file_name"):
        Dataset.from_dict({"n": [1]}).shuffle(indices_cache_file_name="order.arrow")


@pytest.mark.parametrize(("kind", "values"), [("string_view", ["a", "b", None]), ("binary_view", [b"a", b"b", None])])
def test_a_column_of_views_can_be_sorted_by(kind, values):
    ds = Dataset.from_dict({"key": values[::-1]}, {"key": Value(kind)})
    assert ds.sort("key")["key"] == values
