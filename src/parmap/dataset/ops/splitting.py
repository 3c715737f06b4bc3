"""The rows of `train_test_split`. The generator is asked the same things as in HF, so a seed gives the same split."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from parmap.table.arrow.arrays import arrow_to_numpy
from parmap.table.features import ClassLabel
from parmap.table.storage.stores import Rows
from parmap.table.table import Table


def split_sizes(size: int, train_size: float | None, test_size: float | None) -> tuple[int, int]:
    """Return how many rows go to train and to test. Each size is a count, a fraction, or None for the rest."""
    if train_size is None and test_size is None:
        test_size = 0.25
    for name, value in (("test_size", test_size), ("train_size", train_size)):
        if value is not None and not isinstance(value, int | float | np.integer):
            raise ValueError(f"Invalid value for {name}: {value!r} of type {type(value).__name__}.")
        if value is not None and not 0 < value < (1 if isinstance(value, float) else size):
            raise ValueError(
                f"{name}={value} should be either positive and smaller than the number of samples {size} "
                "or a float in the (0, 1) range."
            )
    train = math.floor(train_size * size) if isinstance(train_size, float) else train_size
    test = math.ceil(test_size * size) if isinstance(test_size, float) else test_size
    train = size - (test or 0) if train is None else train
    test = size - train if test is None else test
    if train + test > size or (
        isinstance(train_size, float) and isinstance(test_size, float) and train_size + test_size > 1
    ):
        raise ValueError(f"train_size={train_size} and test_size={test_size} ask for more than the {size} rows.")
    if train == 0:
        raise ValueError(f"With {size} rows, test_size={test_size} and train_size={train_size}, train would be empty.")
    return int(train), int(test)


def random_split(size: int, train: int, test: int, generator: np.random.Generator) -> tuple[Rows, Rows]:
    """Return the rows of train and of test."""
    order = generator.permutation(size)
    return order[test : test + train], order[:test]


def stratified_split(
    table: Table, column: str, train: int, test: int, generator: np.random.Generator
) -> tuple[Rows, Rows]:
    """Return the rows of train and of test, each with the classes of `column` in proportion."""
    members = _members_of_each_class(table, column)
    counts = np.array([len(rows) for rows in members])
    if counts.min() < 2:
        raise ValueError(f"The least populated class in column {column!r} has only 1 member. Each needs at least 2.")
    for name, wanted in (("train_size", train), ("test_size", test)):
        if wanted < len(members):
            raise ValueError(f"{name} = {wanted} should be at least the number of classes, {len(members)}.")
    to_train = _apportion(counts, train, generator)
    to_test = _apportion(counts - to_train, test, generator)
    train_rows, test_rows = [], []
    for rows, first, second in zip(members, to_train, to_test, strict=True):
        mixed = rows[generator.permutation(len(rows))]
        train_rows.append(mixed[:first])
        test_rows.append(mixed[first : first + second])
    return generator.permutation(np.concatenate(train_rows)), generator.permutation(np.concatenate(test_rows))


def _members_of_each_class(table: Table, column: str) -> list[NDArray[np.int64]]:
    if not isinstance(table.features[column], ClassLabel):
        raise ValueError(
            f"Stratifying by column is only supported for ClassLabel column, and column {column} is "
            f"{type(table.features[column]).__name__}. Call class_encode_column({column!r}) first."
        )
    # Rows without a label are a class of their own, the last.
    stored = table.read(column, range(table.num_rows)).combine_chunks()
    labels = arrow_to_numpy(stored.fill_null(np.iinfo(np.int64).max) if stored.null_count else stored)
    order = np.argsort(labels, kind="stable")
    return np.split(order, np.flatnonzero(labels[order][1:] != labels[order][:-1]) + 1)


def _apportion(counts: NDArray[Any], total: int, generator: np.random.Generator) -> NDArray[np.int64]:
    """Share out `total` in proportion to `counts` by largest remainder, drawing lots among equals."""
    exact = total * counts / counts.sum()
    shares: NDArray[np.int64] = np.floor(exact).astype(np.int64)
    remainders = exact - shares
    for remainder in np.unique(remainders)[::-1]:
        if (left := total - int(shares.sum())) <= 0:
            break
        tied = np.flatnonzero(remainders == remainder)
        shares[generator.choice(tied, size=min(len(tied), left), replace=False)] += 1
    return shares
