"""Which rows `select`, `shuffle`, `sort` and `shard` keep, and in what order. No data moves."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from parmap.dataset.access.reading import positions
from parmap.table.arrow.arrays import ARROW_VERSION, arrow_to_numpy, without_views
from parmap.table.storage.stores import Rows, even_part
from parmap.table.table import Table

_NULL_PLACES = {"at_start": "at_start", "first": "at_start", "at_end": "at_end", "last": "at_end"}


def selected_rows(indices: Iterable[int], size: int) -> Rows:
    """Check indices. Those that count up by one become a range, which is read without a copy."""
    rows = positions(indices, size)
    if not isinstance(rows, range) and rows[-1] - rows[0] == len(rows) - 1 and (np.diff(rows) == 1).all():
        return range(int(rows[0]), int(rows[-1]) + 1)
    return rows


def choose_generator(seed: Any, generator: np.random.Generator | None) -> np.random.Generator:
    """Return the generator that HF would use."""
    if generator is not None:
        if not isinstance(generator, np.random.Generator):
            raise ValueError("The provided generator must be an instance of numpy.random.Generator")
        return generator
    if seed is None:
        # The next word of NumPy's global state: ranks that called set_seed agree, and two calls differ.
        state: Any = np.random.get_state(legacy=False)
        if state["bit_generator"] != "MT19937":  # The user has installed another, which HF cannot read.
            return np.random.default_rng(np.random.randint(1 << 53, dtype=np.int64))
        words, used = state["state"]["key"], state["state"]["pos"]
        seed = words[used % len(words)]
        np.random.random()
    return np.random.default_rng(seed)


def shuffled_rows(size: int, seed: int | None, generator: np.random.Generator | None) -> Rows:
    if seed is not None and generator is not None:
        raise ValueError("Both `seed` and `generator` were provided. Please specify just one of them.")
    return choose_generator(seed, generator).permutation(size) if size else range(0)


def sorted_rows(table: Table, names: Sequence[str], reverse: bool | Sequence[bool], null_placement: str) -> Rows:
    """Return the order of a stable sort. Only the key columns are read."""
    descending = [reverse] * len(names) if isinstance(reverse, bool | np.bool_) else list(reverse)
    if len(descending) != len(names):
        raise ValueError("`reverse` must be a bool, or a list of bools as long as `column_names`.")
    if null_placement not in _NULL_PLACES:
        raise ValueError(f"null_placement must be one of {list(_NULL_PLACES)}, not {null_placement!r}.")
    if not table.num_rows:
        return range(0)
    # Arrow reads a dot in a name as a path into a struct, so the keys go by number.
    columns = [column.cast(without_views(column.type)) for column in map(table.read, names)]
    keys = pa.table(columns, names=[f"key{index}" for index in range(len(names))])
    orders = [(f"key{index}", "descending" if down else "ascending") for index, down in enumerate(descending)]
    nulls = _NULL_PLACES[null_placement]
    try:
        if ARROW_VERSION >= 25:
            order = pc.sort_indices(keys, sort_keys=[(*it, nulls) for it in orders])
        else:
            order = pc.sort_indices(keys, sort_keys=orders, null_placement=nulls)
    except (pa.ArrowTypeError, pa.ArrowNotImplementedError) as error:
        features = {name: table.features[name] for name in names}
        raise TypeError(f"Cannot sort by {features}: {error}. Map a number or a string to sort by.") from None
    return arrow_to_numpy(order).astype(np.int64)


def shard_rows(size: int, num_shards: int, index: int, contiguous: bool) -> range:
    """Return one of `num_shards` near-equal parts. The first ones take the remainder."""
    if not 0 <= index < num_shards:
        raise ValueError(f"index should be in [0, num_shards-1], but is {index} with num_shards={num_shards}.")
    return even_part(size, num_shards, index) if contiguous else range(index, size, num_shards)
