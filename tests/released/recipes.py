"""What a release is asked to store, and what later ones must open. It uses public names only.

The stored digests cover these functions' code, so do not edit them. Add new ones.
"""

import dataclasses
import datetime
import decimal
import functools
import inspect
import re
import shutil
from pathlib import Path

import parmap
from parmap import Dataset, concatenate_datasets, interleave_datasets

LIMIT = 3
WORDS = {"a": ["x", "y"], "b": {1, 2}}
VOWELS = re.compile("[aeiou]")
LABELS = parmap.ClassLabel(names=["even", "odd"])
SCHEMA = parmap.Features(n=parmap.Value("int64"), text=parmap.Value("string"), label=LABELS)
TABLE = Dataset.from_dict({"name": ["a", "b"]})
FAILS_AT = Path("fails-at")


def numbers(count=12):
    return Dataset.from_dict({"n": list(range(count)), "text": [f"row {n}" for n in range(count)]})


def doubled(row):
    return {"double": row["n"] * 2}


def is_small(row):
    return row["n"] < LIMIT


def worded(row, suffix="!"):
    return {"words": [VOWELS.sub("", word) + suffix for word in WORDS["a"] + row["text"].split()]}


def labelled(row):
    return {"label": LABELS.str2int(SCHEMA["label"].names[row["n"] % 2])}


def looked_up(row):
    return {"name": TABLE[row["n"] % 2]["name"], "kind": repr(parmap.Value("int8"))}


def repeated(batch):
    return {"n": [n for n in batch["n"] for _ in range(2)]}


def interrupted(row):
    if FAILS_AT.exists() and row["n"] == int(FAILS_AT.read_text()):
        raise RuntimeError("interrupted")
    return {"half": row["n"] / 2}


def with_split_name(row, split):
    return {"split": split}


def counting(stops):
    for stop in stops:
        yield from ({"n": n} for n in range(stop))


class Scaler:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, row):
        return {"scaled": row["n"] * self.factor}


def typed():
    features = parmap.Features(
        label=parmap.ClassLabel(names=["no", "yes"]),
        tokens=parmap.List(parmap.Value("int32")),
        large=parmap.LargeList(parmap.Value("large_string")),
        nested={"when": parmap.Value("timestamp[us]"), "price": parmap.Value("decimal128(5, 2)")},
        free=parmap.Json(),
        image=parmap.Image(decode=False),
        audio=parmap.Audio(decode=False),
    )
    row = {
        "label": 1,
        "tokens": [1, 2],
        "large": ["a"],
        "nested": {"when": datetime.datetime(2020, 1, 2), "price": decimal.Decimal("1.50")},
        "free": {"k": [1]},
        "image": {"bytes": b"png", "path": None},
        "audio": {"bytes": b"wav", "path": None},
    }
    info = parmap.DatasetInfo(description="Of each type")
    return Dataset.from_list([row, dict.fromkeys(row)], features=features, info=info, split=parmap.Split.TRAIN)


def from_removed_files():
    """A pickle carries the bytes of files that are gone, so that it opens on any machine."""
    numbers().save_to_disk("saved", num_shards=2)
    ds = parmap.load_from_disk("saved")
    ds.to_list()
    shutil.rmtree("saved")
    return ds


def stream():
    return numbers(24).to_iterable_dataset(num_shards=4)


def generated():
    return parmap.IterableDataset.from_generator(counting, gen_kwargs={"stops": [5, 7, 9]})


STREAMS = {
    "map": lambda: stream().map(doubled).map(worded, fn_kwargs={"suffix": "?"}),
    "filter": lambda: generated().filter(is_small),
    "batched": lambda: stream().map(repeated, batched=True, batch_size=5, remove_columns="text"),
    "object": lambda: stream().map(Scaler(3)).map(functools.partial(worded, suffix=".")),
    "split": lambda: parmap.IterableDatasetDict(train=stream()).map(with_split_name, with_split=True)["train"],
    "no function": lambda: stream().map().filter().map(labelled, features=SCHEMA),
    "shuffle": lambda: stream().shuffle(1, buffer_size=4, max_buffer_input_shards=2).skip(1).take(20),
    "columns": lambda: (
        stream()
        .add_column("m", list(range(24)))
        .rename_column("n", "k")
        .select_columns(["k", "m", "text"])
        .remove_columns("text")
        .cast_column("k", parmap.Value("int8"))
    ),
    "batch": lambda: stream().batch(3).repeat(2),
    "ranks": lambda: parmap.split_dataset_by_node(stream(), 1, 3),
    "shard": lambda: stream().shard(2, 1),
    "interleave": lambda: interleave_datasets([stream().map(doubled), generated().map(doubled)], [0.5, 0.5], seed=1),
    "concatenate": lambda: concatenate_datasets([generated().map(doubled), stream().map(doubled)]),
    "side by side": lambda: concatenate_datasets([stream(), generated().rename_column("n", "m")], axis=1),
}

PICKLED = {
    "typed": typed,
    "picked": lambda: numbers().shuffle(seed=0).select([3, 1, 1]).with_format("python", columns=["n"]),
    "mapped": lambda: numbers().map(worded).filter(is_small),
    "joined": lambda: concatenate_datasets([numbers(2), numbers(3).map(doubled)]),
    "files": from_removed_files,
    "splits": lambda: numbers().train_test_split(test_size=2, seed=0),
    "indexable": lambda: Dataset.from_indexable([{"n": 1}, {"n": 2}, {"n": 3}]).select([2, 0]),
    "column": lambda: numbers(3)["text"],
    "stream splits": lambda: parmap.IterableDatasetDict(train=stream().with_workers(2)),
    **{f"stream: {name}": build for name, build in STREAMS.items()},
}

KEEP = {"load_from_cache_file": True}
CACHED = {
    "map": lambda: numbers().map(doubled, **KEEP),
    "filter": lambda: numbers().filter(is_small, **KEEP),
    "globals": lambda: numbers().map(worded, fn_kwargs={"suffix": "?"}, remove_columns="text", **KEEP),
    "batched": lambda: numbers().map(repeated, batched=True, batch_size=5, remove_columns="text", **KEEP),
    "object": lambda: numbers().map(Scaler(3), **KEEP),
    "features": lambda: numbers().map(labelled, features=SCHEMA, **KEEP),
    "dataset": lambda: numbers().map(looked_up, **KEEP),
    "identity": lambda: numbers().map(remove_columns="text", **KEEP),
    "chained": lambda: numbers().map(doubled, **KEEP).filter(is_small),
    "named": lambda: numbers().map(doubled, new_fingerprint="v1", **KEEP),
}


def unfinished():
    return numbers().map(interrupted, **KEEP)


def shown(value):
    """Return all that a user can see of a dataset, a stream, a column or a dict of them, as text."""
    if isinstance(value, dict):
        return {name: shown(split) for name, split in value.items()}
    if not isinstance(value, Dataset):
        return repr(list(value))
    return repr([list(value), value.features, value.split, value.info.description])


def signatures():
    """Return the parameters of each public function and method, by its dotted name. An attribute has None."""
    from parmap.integrations import transformers

    found = {}
    modules = [parmap, parmap.features, parmap.distributed, parmap.utils, parmap.utils.logging, transformers]
    things = {f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in _names(module)}
    things |= {"Column": type(numbers()["n"]), "Report": type(numbers().map(doubled).report)}
    for path, thing in things.items():
        found[path] = _parameters(thing)
        if inspect.isclass(thing) and not path.startswith("parmap.features"):
            own = [base for base in thing.__mro__ if base.__module__.startswith("parmap")]
            for name in {name for base in own for name in vars(base) if not name.startswith("_")}:
                found[f"{path}.{name}"] = _parameters(inspect.getattr_static(thing, name))
            for field in dataclasses.fields(thing) if dataclasses.is_dataclass(thing) else ():
                found[f"{path}.{field.name}"] = None
    return dict(sorted(found.items()))


def _names(module):
    def is_own(value):
        return getattr(value, "__module__", "").startswith("parmap")

    return getattr(module, "__all__", [name for name, it in vars(module).items() if name[0] != "_" and is_own(it)])


def _parameters(thing):
    try:
        parameters = inspect.signature(getattr(thing, "__func__", thing)).parameters.values()
    except (TypeError, ValueError):
        return None
    # A marker's text holds its address.
    return [re.sub(r" at 0x\w+", "", f"{it.kind.name} {it.replace(annotation=it.empty)}") for it in parameters]
