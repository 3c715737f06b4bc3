"""The order of rows in `interleave_datasets`, as positions in the datasets laid end to end."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

STRATEGIES = ("first_exhausted", "all_exhausted", "all_exhausted_without_replacement")

# Sources are drawn this many at a time, as in HF, so that a seed gives the same rows.
_DRAWS = 1000


def interleaved_rows(
    sizes: Sequence[int], probabilities: Sequence[float] | None, seed: int | None, strategy: str
) -> NDArray[np.int64]:
    """Take turns among the sources, or draw them with these probabilities, until the strategy says to stop."""
    lengths = np.array(sizes, dtype=np.int64)
    if probabilities is None:
        if strategy == "all_exhausted" and lengths.any() and not lengths.all():
            raise ValueError(f"The dataset at position {lengths.argmin()} is empty, so it cannot be repeated.")
        rounds = lengths.min() if strategy == "first_exhausted" else lengths.max()
        sources = np.tile(np.arange(len(lengths)), rounds)
    else:
        sources = _draw(lengths, np.array(probabilities, dtype=float), seed, strategy)
    turns = _earlier_turns(sources, len(lengths))
    if strategy == "all_exhausted_without_replacement":
        fresh = turns < lengths[sources]
        sources, turns = sources[fresh], turns[fresh]
    rows: NDArray[np.int64] = (np.cumsum(lengths) - lengths)[sources] + turns % lengths[sources]
    return rows


def _draw(
    lengths: NDArray[np.int64], weights: NDArray[np.float64], seed: int | None, strategy: str
) -> NDArray[np.int64]:
    if weights.shape != lengths.shape:
        raise ValueError(f"There are {len(lengths)} datasets but {weights.size} probabilities.")
    if (weights < 0).any() or not np.isclose(weights.sum(), 1):
        raise ValueError(f"probabilities must be non-negative and sum to 1, but are {weights.tolist()}.")
    drawn = weights > 0
    if strategy != "all_exhausted_without_replacement" and (empty := drawn & (lengths == 0)).any():
        raise ValueError(f"The dataset at position {empty.argmax()} is empty, so its probability must be 0.")
    if strategy != "first_exhausted" and (never := ~drawn & ((lengths > 0) | (strategy == "all_exhausted"))).any():
        raise ValueError(
            f"The dataset at position {never.argmax()} has probability 0, so {strategy!r} would never end."
        )
    enough = np.any if strategy == "first_exhausted" else np.all
    generator = np.random.default_rng(seed)
    counts = np.zeros_like(lengths)
    blocks = [np.zeros(0, dtype=np.int64)]
    while not enough((counts >= lengths)[drawn]):
        block = generator.choice(len(lengths), size=_DRAWS, p=weights)
        blocks.append(block)
        counts += np.bincount(block, minlength=len(lengths))
    sources = np.concatenate(blocks)
    last_rows = np.flatnonzero(_earlier_turns(sources, len(lengths)) == lengths[sources] - 1)
    return sources[: last_rows[0 if strategy == "first_exhausted" else -1] + 1] if len(last_rows) else sources


def _earlier_turns(sources: NDArray[np.int64], count: int) -> NDArray[np.int64]:
    """For each turn, say how many its source had before."""
    totals = np.bincount(sources, minlength=count)
    turns = np.empty_like(sources)
    turns[np.argsort(sources, kind="stable")] = np.arange(len(sources)) - np.repeat(np.cumsum(totals) - totals, totals)
    return turns
