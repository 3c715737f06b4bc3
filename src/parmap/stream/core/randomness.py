"""The random numbers behind the order of rows. A seed must give the same order for ever.

NumPy promises that only for the raw output of a bit generator, not for `Generator.permutation` or `.choice`.
So everything here is computed from PCG64's raw words.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from parmap.keywords import whole_number


@dataclass(frozen=True)
class Seed:
    value: int
    is_drawn: bool = False
    """The user gave none. A state then carries the value, so that another process can resume."""

    def __str__(self) -> str:
        return str(None if self.is_drawn else self.value)


def choose_seed(seed: Any, generator: Any = None) -> Seed:
    if generator is not None:
        if not isinstance(generator, np.random.Generator):
            raise ValueError(f"generator must be a numpy.random.Generator, not {type(generator).__name__}.")
        if seed is not None:
            raise ValueError("Both `seed` and `generator` were provided. Please specify just one of them.")
        return Seed(int(copy.deepcopy(generator.bit_generator).random_raw()) >> 11)
    if seed is None:
        # From NumPy's global state, as for a Dataset: ranks that called set_seed agree.
        return Seed(int(np.random.randint(1 << 53, dtype=np.int64)), is_drawn=True)
    return Seed(whole_number("seed", seed))


def _bits(seed: int, key: Sequence[int]) -> np.random.PCG64:
    return np.random.PCG64(np.random.SeedSequence(seed, spawn_key=tuple(key)))


def permutation(size: int, seed: int, key: Sequence[int]) -> list[int]:
    """Return the order of `size` things. Each key gives an independent one."""
    order: list[int] = np.argsort(_bits(seed, key).random_raw(size), kind="stable").tolist()
    return order


def choices(probabilities: Sequence[float], seed: int, epoch: int, start: int, count: int) -> list[int]:
    """Return a stretch of an endless sequence of weighted draws. In epoch 0 they are those of HF."""
    words = _bits(seed, [epoch] if epoch else []).advance(start).random_raw(count)
    edges = np.cumsum(probabilities)
    drawn: list[int] = np.searchsorted(edges / edges[-1], (words >> 11) * 2.0**-53, side="right").tolist()
    return drawn
