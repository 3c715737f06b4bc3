"""Takes a table apart into its columns as they are stored, and the order in which it shows their rows."""

import numpy as np

from parmap.table.storage.stores import Chain, Picked, Positions, RowOrder, Store, as_positions
from parmap.table.table import Table


def without_order(table: Table) -> tuple[Table, Positions | None] | None:
    """Return a table that is read without a copy, and the rows of it that `table` shows (None: all, in order).

    Returns None if the columns differ in their order, as after a shuffle and then a map.
    """
    parts = {name: take_apart(store) for name, store in table.stores.items()}
    if all(rows is None for _, rows in parts.values()):
        return table, None
    first, order = next(iter(parts.values()))
    for store, rows in parts.values():
        if rows is None or order is None or store.length != first.length:
            return None
        if rows is not order and not np.array_equal(rows, order):
            return None
    return Table({name: store for name, (store, _) in parts.items()}, table.features, table.lineage), order


def take_apart(store: Store) -> tuple[Store, Positions | None]:
    """Return a store that is read without a copy, and the rows of it that `store` shows (None: all, in order)."""
    if isinstance(store, Picked):
        inner, order = take_apart(store.store)
        rows = store.order.rows
        if not store.length or (order is None and isinstance(rows, range) and rows.step == 1):
            return store, None
        return inner, as_positions(rows if order is None else RowOrder(order).pick(rows))
    if isinstance(store, Chain):
        parts = [take_apart(part) for part in store.stores]
        if any(order is not None for _, order in parts):
            orders, start = [], 0
            for inner, order in parts:
                orders.append(start + (np.arange(inner.length) if order is None else order))
                start += inner.length
            return Chain(inner for inner, _ in parts), np.concatenate(orders)
    return store, None
