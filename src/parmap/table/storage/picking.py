"""Picks rows from stores, and keeps the nesting of stores shallow."""

import numpy as np

from parmap.table.storage.stores import Chain, Picked, Positions, RowOrder, Rows, Store, as_positions

# Selecting and joining in turn would nest without end, and reading and pickling recurse.
_DEEPEST = 6


class _Leaves:
    """The stores that hold values themselves, as far as some rows need them, laid end to end."""

    def __init__(self) -> None:
        self.starts: dict[Store, int] = {}
        self._length = 0

    def trace(self, store: Store, positions: Positions) -> Positions:
        """Translate positions in a store to positions in its leaves."""
        if isinstance(store, Picked):
            return self.trace(store.store, as_positions(store.order.pick(positions)))
        if isinstance(store, Chain):
            owners = store.owners(positions)
            order, traced = owners.argsort(kind="stable"), np.empty_like(positions)
            for group in np.split(order, np.flatnonzero(np.diff(owners[order])) + 1):
                owner = owners[group[0]]
                traced[group] = self.trace(store.stores[owner], positions[group] - store.starts[owner])
            return traced
        if store not in self.starts:
            self.starts[store] = self._length
            self._length += store.length
        return positions + self.starts[store]


class Picker:
    """Picks the same rows from several stores, working out each combined order once."""

    def __init__(self, rows: Rows) -> None:
        self._order = RowOrder(rows)
        self._combined: dict[RowOrder, RowOrder] = {}
        self._flat: dict[str, RowOrder] = {}

    def __call__(self, store: Store) -> Store:
        rows = self._order.rows
        if isinstance(rows, range) and rows == range(store.length):
            return store
        if store.depth >= _DEEPEST and len(rows):
            leaves = _Leaves()
            order = RowOrder(leaves.trace(store, as_positions(rows)))
            return Picked(Chain(leaves.starts), self._flat.setdefault(order.token, order))
        if not isinstance(store, Picked):
            return Picked(store, self._order)
        if store.order not in self._combined:
            self._combined[store.order] = RowOrder(store.order.pick(rows))
        return Picked(store.store, self._combined[store.order])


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
