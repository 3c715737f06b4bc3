"""Random plans. Each is a tree of names and numbers, so that it can be built again and read in a failure."""

import random

from hypothesis import strategies as st

from parmap import concatenate_datasets, interleave_datasets, split_dataset_by_node
from tests.stream.helpers import generated, numbers

STRATEGIES = ["first_exhausted", "all_exhausted", "all_exhausted_without_replacement"]


def fail_on_fifths(row):
    if row["n"] % 5 == 0:
        raise ValueError("a fifth")
    return {"n": row["n"] + 1}


def uneven(batch):
    """Gives no row, fewer rows or more rows, and values that depend on the whole batch."""
    total = sum(batch["n"])
    return {"n": [total + i for i in range(total % 4)]}


STEPS = {
    "map": lambda stream, k: stream.map(lambda row: {"n": row["n"] * 3 + k}),
    "index": lambda stream, k: stream.map(lambda row, i: {"n": row["n"] * 100 + i}, with_indices=True),
    "seeded": lambda stream, k: stream.map(lambda row: {"n": row["n"] + random.randrange(1000)}, seed=k),
    "skipping": lambda stream, k: stream.map(fail_on_fifths, on_error="skip"),
    "batched": lambda stream, k: stream.map(uneven, batched=True, batch_size=k, drop_last_batch=k == 3),
    "filter": lambda stream, k: stream.filter(lambda row: row["n"] % (k + 1) != 0),
    "batched filter": lambda stream, k: stream.filter(
        lambda batch: [n != max(batch["n"]) for n in batch["n"]], batched=True, batch_size=k + 1
    ),
    "batch": lambda stream, k: stream.batch(k).map(lambda row: {"n": sum(row["n"])}),
    "group": lambda stream, k: (
        stream.map(lambda row: {"key": row["n"] // k})
        .batch(by_column="key")
        .map(lambda row: {"n": sum(row["n"])}, remove_columns="key")
    ),
    "rename": lambda stream, k: stream.rename_column("n", "m").rename_column("m", "n"),
    "shuffle": lambda stream, k: stream.shuffle(seed=k, buffer_size=2 * k, max_buffer_input_shards=k),
    "take": lambda stream, k: stream.take(3 * k),
    "skip": lambda stream, k: stream.skip(k),
    "repeat": lambda stream, k: stream.repeat(k % 3),
    "shard": lambda stream, k: stream.shard(2, k % 2, contiguous=k > 2),
    "node": lambda stream, k: split_dataset_by_node(stream, k % 2, 2)._derive(is_one_rank=False),
}

_sources = st.one_of(
    st.tuples(st.just("generator"), st.lists(st.integers(0, 7), min_size=1, max_size=4)),
    st.tuples(st.just("table"), st.integers(4, 16), st.integers(1, 4)),
)
_steps = st.lists(st.tuples(st.sampled_from(sorted(STEPS)), st.integers(1, 5)), max_size=4)
_chains = st.tuples(_sources, _steps)
_mixes = st.one_of(
    st.tuples(st.just("concatenate"), st.lists(_chains, min_size=2, max_size=3)),
    st.tuples(st.just("zip"), st.lists(_chains, min_size=2, max_size=2)),
    st.tuples(
        st.just("interleave"), st.lists(_chains, min_size=2, max_size=3), st.sampled_from(STRATEGIES), st.booleans()
    ),
)
plans = st.one_of(_chains, st.tuples(_mixes, _steps))


def build(plan, start=1):
    (kind, *arguments), steps = plan
    if kind == "generator":
        stream = generated(*arguments[0], start=start)
    elif kind == "table":
        stream = numbers(*arguments, start=start)
    else:
        parts = [build(part, start + 50 * index) for index, part in enumerate(arguments[0])]
        if kind == "concatenate":
            stream = concatenate_datasets(parts)
        elif kind == "zip":
            both = concatenate_datasets([parts[0], parts[1].rename_column("n", "other")], axis=1)
            stream = both.map(lambda row: {"n": (row.get("n") or 0) - (row.get("other") or 0)}, remove_columns="other")
        else:
            weights = [[0.7, 0.3], [0.2, 0.5, 0.3]][len(parts) - 2] if arguments[2] else None
            stream = interleave_datasets(parts, probabilities=weights, seed=7, stopping_strategy=arguments[1])
    for name, k in steps:
        stream = STEPS[name](stream, k)
    return stream
