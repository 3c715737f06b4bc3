"""Random chains of operations give the same rows, order and features as in Hugging Face datasets."""

import tempfile

import datasets
import datasets.distributed
from hypothesis import Phase, event, given, settings
from hypothesis import strategies as st

import parmap
from tests.dataset.comparing import assert_same

ROW = st.fixed_dictionaries(
    {
        "n": st.integers(-3, 3),
        "text": st.none() | st.text("abé", max_size=2),
        "x": st.none() | st.sampled_from([0.5, -2.0, 3.25]),
        "tokens": st.none() | st.lists(st.integers(0, 9), max_size=3),
        "meta": st.none() | st.fixed_dictionaries({"k": st.integers(0, 2), "tag": st.sampled_from("uv")}),
    }
)
FIRST = {"n": 1, "text": "a", "x": 1.5, "tokens": [1], "meta": {"k": 1, "tag": "u"}}
SEEDS = st.integers(0, 99)
STRATEGIES = ["first_exhausted", "all_exhausted", "all_exhausted_without_replacement"]


def draw_step(draw, current, fresh):
    """Return the name of a step that suits the dataset, and the step as a function of a library and its dataset."""
    size, names = len(current), current.column_names
    features = current.features
    flat = [name for name in names if isinstance(features[name], datasets.Value)]
    ints = [name for name in flat if features[name].dtype.startswith("int")]
    name, seed, flag = draw(st.sampled_from(names)), draw(SEEDS), draw(st.booleans())
    count = draw(st.integers(1, size))
    indices = draw(st.lists(st.integers(0, size - 1), min_size=1, max_size=size + 3))
    strategy = STRATEGIES[seed % 3]
    steps = {
        "select": lambda lib, ds: ds.select(indices),
        "shuffle": lambda lib, ds: ds.shuffle(seed=seed),
        "shard": lambda lib, ds: ds.shard(count, seed % count, contiguous=flag),
        "take": lambda lib, ds: ds.take(count),
        "skip": lambda lib, ds: ds.skip(count - 1),
        "flatten_indices": lambda lib, ds: ds.flatten_indices(),
        "flatten": lambda lib, ds: ds.flatten(),
        "batch": lambda lib, ds: ds.batch(count, drop_last_batch=flag),
        "add_column": lambda lib, ds: ds.add_column(fresh, [index * seed % 5 for index in range(size)]),
        "rename_column": lambda lib, ds: ds.rename_column(name, fresh),
        "select_columns": lambda lib, ds: ds.select_columns(names[::-1]),
        "concatenate": lambda lib, ds: lib.concatenate_datasets([ds, ds.select(indices)]),
        "concatenate with a missing column": lambda lib, ds: lib.concatenate_datasets(
            [ds, ds.select(indices).select_columns(name)]
        ),
        "concatenate columns": lambda lib, ds: lib.concatenate_datasets(
            [ds, ds.shuffle(seed=seed).select_columns(name).rename_column(name, fresh)], axis=1
        ),
        "interleave": lambda lib, ds: lib.interleave_datasets(
            [ds, ds.select(indices)], [0.6, 0.4] if flag else None, seed, stopping_strategy=strategy
        ),
        "map": lambda lib, ds: ds.map(lambda row, index: {fresh: f"{index}{row[name]}"}, with_indices=True),
        "map batches": lambda lib, ds: ds.map(
            lambda batch: {fresh: [len(batch[name])] * len(batch[name])}, batched=True, batch_size=count
        ),
        "map to more rows": lambda lib, ds: ds.map(
            lambda batch: {key: batch[key] + batch[key][:1] for key in batch}, batched=True, batch_size=count
        ),
        "filter": lambda lib, ds: ds.filter(
            lambda row, index: index == 0 or len(str(row[name])) % 2 == flag, with_indices=True
        ),
        "node": lambda lib, ds: (
            parmap.split_dataset_by_node if lib is parmap else datasets.distributed.split_dataset_by_node
        )(ds, seed % count, count),
    }
    if size > 1:
        steps["split"] = lambda lib, ds: ds.train_test_split(min(count, size - 1), seed=seed, shuffle=flag)[
            "test" if seed % 2 else "train"
        ]
    if len(names) > 1:
        steps["remove_columns"] = lambda lib, ds: ds.remove_columns(name)
    if flat:
        keys = draw(st.lists(st.sampled_from(flat), min_size=1, max_size=2, unique=True))
        place = "at_start" if seed % 2 else "at_end"
        steps["sort"] = lambda lib, ds: ds.sort(keys, reverse=flag, null_placement=place)
        if any(value is not None for value in current[keys[0]]):
            steps["class_encode_column"] = lambda lib, ds: ds.class_encode_column(keys[0], include_nulls=flag)
    if ints:
        column, dtype = draw(st.sampled_from(ints)), draw(st.sampled_from(["int32", "float64", "string"]))
        steps["cast_column"] = lambda lib, ds: ds.cast_column(column, lib.Value(dtype))
    chosen = draw(st.sampled_from(sorted(steps)))
    return chosen, steps[chosen]


@settings(max_examples=120, phases=[Phase.generate, Phase.shrink])
@given(st.lists(ROW, max_size=12), st.booleans(), st.integers(2, 6), st.data())
def test_a_chain_of_operations_gives_what_hf_gives(rows, on_disk, length, data):
    ours, theirs = (library.Dataset.from_list([FIRST, *rows]) for library in (parmap, datasets))
    with tempfile.TemporaryDirectory() as folder:
        if on_disk:
            ours.save_to_disk(folder, num_shards=min(3, len(ours)))
            ours = parmap.load_from_disk(folder)
        for index in range(length):
            name, step = draw_step(data.draw, theirs, f"new{index}")
            event(name)
            ours, theirs = step(parmap, ours), step(datasets, theirs)
            # HF's concatenation pins the format's columns, and a later flatten then hides the new ones.
            theirs = theirs.with_format(None)
            assert_same(ours, theirs)
        assert list(ours) == list(theirs)
        assert ours[-1] == theirs[-1]
        assert ours[::2] == theirs[::2]
        assert_same(ours, ours.to_hf())
        assert_same(parmap.Dataset.from_hf(theirs), theirs)
